"""Array IR as text: loops by indentation, the user's names for values, and small values written where they are used.

A line is evaluated only if something needs it, as in the IR. A name that starts with `%` is not the user's.
"""

from collections import Counter, deque
from collections.abc import Container, Iterable, Mapping, Sequence
from ctypes import c_float
from itertools import chain
from typing import NamedTuple

from ikun.lowering.explain.listing import NO_ORIGINS, Line, Listing, Origins, plain
from ikun.lowering.explain.nest import Nest, Placed, Scope
from ikun.model.ir.node import Loop, Node, Scatter
from ikun.model.ir.program import Program
from ikun.model.ir.scalars import F64, I64

_CONDITIONAL, _NOT, _COMPARISON, _SIGN, _ATOM = 1, 4, 5, 12, 14
INFIX = {
    "or": ("or", 2), "and": ("and", 3),
    "eq": ("==", 5), "ne": ("!=", 5), "lt": ("<", 5), "le": ("<=", 5), "gt": (">", 5), "ge": (">=", 5),
    "bit_or": ("|", 6), "bit_xor": ("^", 7), "bit_and": ("&", 8), "shl": ("<<", 9), "shr": (">>", 9),
    "add": ("+", 10), "sub": ("-", 10),
    "mul": ("*", 11), "truediv": ("/", 11), "floordiv": ("//", 11), "mod": ("%", 11),
}  # fmt: skip
_PREFIX = {"not": ("not ", _NOT), "neg": ("-", _SIGN), "bit_not": ("~", _SIGN)}
_LEAVES = ("const", "size", "input", "var", "state")
_INDEX_NAMES = "ijklpq"
_MOST_IN_A_LINE, _MOST_REPEATED, _MOST_IN_AN_EXCERPT = 12, 5, 24  # nodes
_LONGEST_ONE_LINE_LOOP = 50


class _Phrase(NamedTuple):
    text: str
    binding: int
    origins: Origins

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def field_name(name: str, path: Sequence[str]) -> str:
    return plain(".".join([name, *path]))


def constant(node: Node) -> str:
    value = node.attr
    if node.dtype.is_float and node.dtype is not F64:  # the fewest digits that read back as this f32
        roundings = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        value = next((near for near in roundings if c_float(near).value == value), value)
    return str(value).lower()


def program_listing(program: Program) -> Listing:
    outputs = [(each, path, node) for each in program.outputs for path, node in each.fields.items()]
    inputs = [(each, path, node) for each in program.inputs for path, node in each.fields.items()]
    hints = {node: field_name(each.name, path) for each, path, node in outputs}
    printer = _Printer([node for *_, node in inputs + outputs], hints)
    lines = [
        Line(f"input {field_name(each.name, path)}: {printer.type_of(node)}", frozenset([each.node]))
        for each, path, node in inputs
    ]
    lines += [Line(""), *printer.body(printer.nest.top), Line("")]
    for (each, path, _), placed in zip(outputs, printer.nest.roots[len(inputs) :]):
        name, value = field_name(each.name, path), printer.phrases[placed]
        text = f"output {name}" if value.text == name else f"output {name} = {value.text}"
        lines.append(Line(text, value.origins | {each.node}))
    lines += (Line(f"hint {hint.kind} {hint.setting or ''}".rstrip(), frozenset([hint.node])) for hint in program.hints)
    return Listing.of(lines)


def excerpts(nodes: Sequence[Node]) -> list[str]:
    """The top of each node. What lies deeper, or is large and in all of them, has a name: the same in each."""
    shown = [_top_of(node) for node in nodes]
    everywhere = set.intersection(*shown) if len(nodes) > 1 else set()
    expanded, weights = set(), dict[Node, int]()
    for node in sorted(set().union(*shown), key=hash):
        weight = 1 + sum(weights.get(arg, 1) for arg in node.args)
        is_large = node.bound or node.label or weight > _MOST_IN_A_LINE
        if node.free or node not in everywhere or not is_large:
            expanded.add(node)
            weights[node] = 1 if node.op in _LEAVES else weight
    hidden = {arg for node in expanded for arg in node.args} | set(nodes)
    printer = _Printer(nodes, {}, {node for node in hidden - expanded if node.op not in _LEAVES})
    return [printer.excerpt(root) for root in printer.nest.roots]


def _top_of(root: Node) -> set[Node]:
    found, pending = {root}, deque([root])
    while pending and len(found) < _MOST_IN_AN_EXCERPT:
        fresh = [arg for arg in dict.fromkeys(pending.popleft().args) if arg not in found]
        found.update(fresh)
        pending += fresh
    return found


class _Printer:
    def __init__(self, roots: Iterable[Node], hints: dict[Node, str], opaque: Container[Node] = ()) -> None:
        self.nest = Nest(roots, opaque)
        self.phrases: dict[Placed, _Phrase] = {}  # how a use reads
        self._opaque = opaque
        self._names: dict[Placed, str] = {}
        self._statements: dict[Placed, list[Line]] = {}
        self._name_all(self._own_lines(), hints)
        for placed in self.nest.order:
            self._write(placed)

    def _own_lines(self) -> set[Placed]:
        """The values that get a line and a name."""
        named, weights = set(), dict[Placed, int]()
        for placed in self.nest.order:
            node = placed.node
            if node.op in _LEAVES or node in self._opaque:
                weights[placed] = 1
                continue
            weight = 1 + sum(weights[arg] for arg in placed.args)
            is_address = node.op in ("index", "part") or (node.dtype is I64 and node.op in INFIX)
            repeats = (placed.uses > 1 or placed.hoisted) and not (is_address and weight <= _MOST_REPEATED)
            if placed.inner or node.op == "table" or node.label or repeats or weight > _MOST_IN_A_LINE:
                named.add(placed)
            weights[placed] = 1 if placed in named else weight
        return named

    def _name_all(self, named: set[Placed], hints: dict[Node, str]) -> None:
        """Outer scopes choose first, and no name hides another. Numbers count by stem, so that diffs stay small."""
        given = (placed.node for placed in self.nest.order if placed.node.op in ("input", "size"))
        taken = {self.nest.top: Counter({_leaf(node): 1 for node in given})}
        for scope in self.nest.scopes:
            mine, visible, outer = taken.setdefault(scope, Counter()), [], scope.parent
            while outer is not None:
                visible.append(taken[outer])
                outer = outer.parent
            for placed in scope.members.values():
                node = placed.node
                if node.op == "var":
                    stem = min(_INDEX_NAMES, key=lambda name: sum(names[name] for names in (mine, *visible)))
                elif node.op == "state":
                    stem = plain(node.label) if node.label else "%state"
                elif placed in named or node in self._opaque:
                    stem = hints.get(node) or (plain(node.label) if node.label else _stem(node))
                else:
                    continue
                mine[stem] += 1
                number = mine[stem] + sum(names[stem] for names in visible)
                self._names[placed] = stem if number == 1 else f"{stem}#{number}"

    def _write(self, placed: Placed) -> None:
        node, name = placed.node, self._names.get(placed)
        if node.op in ("var", "state") or node in self._opaque:
            self.phrases[placed] = _Phrase(self._names[placed], _ATOM, NO_ORIGINS)
            return
        if placed.inner is not None:
            self._statements[placed] = self._loop(placed, placed.inner)
        else:
            args = [self.phrases[arg] for arg in placed.args]
            text, binding = _expression(node, args)
            phrase = _Phrase(text, binding, node.origins.union(*(arg.origins for arg in args)))
            if name is None:
                self.phrases[placed] = phrase
                return
            self._statements[placed] = [Line(text, phrase.origins)]
        self.phrases[placed] = _Phrase(self._names[placed], _ATOM, NO_ORIGINS)

    def type_of(self, node: Node, scope: Scope | None = None) -> str:
        def size(length: Node) -> str:
            placed = (scope or self.nest.top).home(length).members.get(length)
            return _leaf(length) if length.op in ("const", "size") else self.phrases[placed].text if placed else "…"

        return f"{node.dtype}[{', '.join(map(size, node.shape))}]" if node.shape else f"{node.dtype}"

    def body(self, scope: Scope, skip: Placed | None = None) -> list[Line]:
        members = (each for each in scope.members.values() if each in self._statements and each is not skip)
        return list(chain.from_iterable(map(self._assignment, members)))

    def _assignment(self, placed: Placed) -> list[Line]:
        first, *rest = self._statements[placed]
        several = placed.node.op in ("fold", "scan", "while")
        kind = "" if several else f": {self.type_of(placed.node, placed.scope)}"
        return [Line(f"{self._names[placed]}{kind} = {first.text}", first.origins), *rest]

    def excerpt(self, root: Placed) -> str:
        reached = set(_upstream(root))
        needed = (each for each in self.nest.top.members.values() if each in self._statements and each in reached)
        lines = [line.text for each in needed if each is not root for line in self._assignment(each)]
        last = [line.text for line in self._statements[root]] if root in self._statements else [self.phrases[root].text]
        return "\n".join(lines + last)

    def _loop(self, placed: Placed, inner: Scope) -> list[Line]:
        node, element = placed.node, placed.args[-1]
        head, ending = _loop_parts(node, {arg.node: self.phrases[arg] for arg in placed.args})
        counters = [var for var in placed.args[: node.bound] if var.node.op == "var"]
        spans = ", ".join(f"{self.phrases[var].text} < {self.phrases[var.args[0]].text}" for var in counters)
        title = f"{head.text} for {spans}".lstrip() if spans else head.text

        # A value whose only use is as this loop's element needs no name.
        is_only_use = (
            node.op in ("tabulate", "reduce", "prefix", "sort") and element.scope is inner and element.uses == 1
        )
        is_direct = is_only_use and element in self._statements and not element.node.label
        first = self.body(inner, skip=element if is_direct else None)
        lines = first + (self._statements[element] if is_direct else ending)
        both = head.origins | lines[0].origins
        if is_direct and not first and node.op == element.node.op == "tabulate":
            return [Line(f"{title}, {lines[0].text.removeprefix('for ')}", both), *lines[1:]]
        if len(lines) == 1 and len(title) + len(lines[0].text) < _LONGEST_ONE_LINE_LOOP:
            return [Line(f"{title}: {lines[0].text}", both)]
        return [Line(f"{title}:", head.origins), *(each.indented() for each in lines)]


def _loop_parts(node: Node, phrases: Mapping[Node, _Phrase]) -> tuple[Line, list[Line]]:
    """What stands before a loop's `for`, and the lines that end its body."""

    def line(template: str, *values: Node) -> Line:
        origins = node.origins.union(*(phrases[value].origins for value in values))
        return Line(template.format(*(phrases[value].text for value in values)), origins)

    match node.op:
        case "tabulate":
            return line(""), [line("{}", node.args[1])]
        case "reduce" | "prefix":
            return line(f"{node.op} {node.attr} from {{}}", node.args[1]), [line("{}", node.args[2])]
        case "positions":
            return line("the {} positions", node.args[2]), [line("where {}", node.args[1])]
        case "sort":
            title = f"{'argsort' * node.attr.positions or 'sort'}{' descending' * node.attr.descending}"
            title += "" if node.args[1] is node.args[0].extent else ", the first {},"
            return line(title, node.args[1]), [line("{}", node.args[2])]
        case "scatter":
            update = Scatter.of(node)
            how = f"atomic {update.combine}" if update.atomic else update.combine
            place = ", ".join("{}" for _ in update.indices)
            condition = "" if update.valid.op == "const" and update.valid.attr else " if {}"
            write = line(f"[{place}] <- {{}}{condition}", *update.indices, update.value, update.valid)
            return line(f"scatter {how} into {{}}", update.base), [write]
    loop = Loop.of(node)
    kind = "loop" if loop.condition else f"associative {node.op}" if loop.operands else node.op
    starts = ", ".join("{} = {}" for _ in loop.states)
    ending = [line("{} = {}", *pair) for pair in zip(loop.operands, loop.elements)]
    ending += [line("while {}", loop.condition)] if loop.condition else []
    ending += [line("next {} = {}", *pair) for pair in zip(loop.states, loop.steps)]
    return line(f"{kind} ({starts})", *chain.from_iterable(zip(loop.states, loop.inits))), ending


def _upstream(root: Placed) -> Iterable[Placed]:
    seen, pending = {root}, [root]
    while pending:
        fresh = set(pending.pop().args) - seen
        seen |= fresh
        pending += fresh
    return seen


def _stem(node: Node) -> str:
    kind = node.attr.kind if node.op == "mark" else node.attr if node.op in ("reduce", "prefix") else node.op
    return "%" + {"tabulate": "array", "index": "element"}.get(kind, kind)


def _leaf(node: Node) -> str:
    return constant(node) if node.op == "const" else plain(node.attr) if node.op == "size" else field_name(*node.attr)


def _expression(node: Node, args: Sequence[_Phrase]) -> tuple[str, int]:
    """The text of a node that is not a loop, and how tightly it binds."""
    listed = ", ".join(arg.text for arg in args)
    if node.op in INFIX:
        symbol, binding = INFIX[node.op]
        return f"{args[0].within(binding + (binding == _COMPARISON))} {symbol} {args[1].within(binding + 1)}", binding
    if node.op in _PREFIX:
        symbol, binding = _PREFIX[node.op]
        return f"{symbol}{args[0].within(binding + 1)}", binding
    match node.op:
        case "const" | "size" | "input":
            text = _leaf(node)
            return text, _SIGN if text.startswith("-") else _ATOM
        case "index" if node.args[0].op == "index" and args[0].text.endswith("]"):
            return f"{args[0].text[:-1]}, {args[1].text}]", _ATOM
        case "index":
            return f"{args[0].within(_ATOM)}[{args[1].text}]", _ATOM
        case "part":
            return args[0].text if node.args[0].attr == 1 else f"{args[0].text}.{node.attr}", _ATOM
        case "if":
            cond, then = (arg.within(_CONDITIONAL + 1) for arg in args[:2])
            return f"{then} if {cond} else {args[2].text}", _CONDITIONAL
        case "stack":
            return f"[{listed}]", _ATOM
        case "table":
            return f"table({len(node.attr.data)} bytes)", _ATOM
        case "trap":
            return f"trap({node.attr.node!r})", _ATOM
        case "cast":
            return f"{node.dtype}({listed})", _ATOM
        case "bitcast":
            return f"bitcast({listed}, {node.dtype})", _ATOM
        case "foreign":
            return f"foreign {plain(node.attr.function)}({listed})", _ATOM
        case "mark":
            return f"{node.attr.kind}({listed}{'' if node.attr.setting is None else f', {node.attr.setting!r}'})", _ATOM
    return f"{node.op}({listed})", _ATOM
