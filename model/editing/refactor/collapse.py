"""From nodes to a Formula."""

import ast
import keyword
import math
from collections import Counter
from collections.abc import Collection
from functools import cache
from itertools import count
from typing import Any

from ikun.model.document.graph import Changes, Graph, Node, Wired
from ikun.model.editing.refactor.common import RESERVED, kept_keys, linked, refusal, symbol_names, unused_name, upstream
from ikun.model.elaborate.terms import Linker, Term
from ikun.model.errors import GraphError, Severity
from ikun.model.formula import BINARY, COMPARE, METHOD, PRIVATE, UNARY, FormulaError, parse
from ikun.model.ir.trampoline import Deep, run
from ikun.model.operators import OPERATORS, Operator
from ikun.model.operators.indexing import HOLE, pattern_items

_CONSTANTS = ("Constant", "FloatConstant", "BooleanConstant", "StringConstant")
_WRITABLE = (*_CONSTANTS, "Symbol", "Extension", "Map", "Filter", "Reduce", "Choice", "Lambda", "Apply", "Wire", METHOD)
_BINARY = {name: syntax for syntax, name in BINARY.items()}
_UNARY = {name: syntax for syntax, name in UNARY.items()}
_COMPARE = {name: syntax for syntax, name in COMPARE.items()}
_LONGEST_LINE, _MOST_PARTS = 40, 8000  # in parts of an expression


def collapse_to_formula(graph: Graph, ids: Collection[str]) -> Changes:
    """The Formula takes the id and place of the last node. What text cannot say, or others use, stays on a port."""
    linker = linked(graph)
    terms = linker.root.terms
    chosen = {id for id in ids if graph[id].kind in (*_WRITABLE, "Formula") and terms[id]}
    ends = [id for id in chosen if not any(wire.target in chosen for wire in graph.uses(id))]
    ends = [id for id in ends if any(graph[id].wires())] or ends
    ends = [id for id in ends if not any(other != id and graph.would_cycle(other, id) for other in ends)]
    if len(ends) != 1:
        raise GraphError(
            f"a Formula has one result, and these nodes have {len(ends)}: select those that lead to one node"
        )
    (id,) = ends
    root = terms[id]
    assert root is not None
    writer = _Writer(graph, linker, root, chosen)
    try:
        text = writer.text()
        parse(text)
    except (RecursionError, FormulaError):
        raise refusal(
            graph[id], "as a Formula it would be too long or too deeply nested", "Select fewer nodes."
        ) from None
    trial = graph.copy()
    changes: dict[str, Node | None] = {id: Node(id, "Formula", {"text": text, **kept_keys(graph[id])}, writer.ports)}
    trial.apply(changes)
    for term in reversed(linker.terms):
        old = term.node.id
        is_written = term in writer.written and term.unit is linker.root and old != id
        if is_written and old in trial and not trial.uses(old):
            changes[old] = None
            trial.apply({old: None})
    return changes


class _Writer:
    """Python syntax for the terms that lead to `root`."""

    def __init__(self, graph: Graph, linker: Linker, root: Term, chosen: set[str]) -> None:
        self.root, self.ports = root, dict[str, Wired]()
        everything = upstream(linker, root)
        inside = {term.node.id for term in everything if term.unit is linker.root} & chosen
        self.written: set[Term] = set()
        self.params: set[str] = set()  # of the Lambdas that are written
        self.uses = Counter[Term | None]([root])
        for term in reversed(everything):
            if term not in self.uses:
                continue
            id, is_part = term.node.id, linker.root.terms.get(term.node.id) is not term
            # A wire from outside is never captured, so all that reads a written Lambda's parameter is written too.
            must = term is root or is_part or not self.params.isdisjoint(term.free)
            if must and (reason := self._obstacle(term)):
                raise refusal(
                    term.node, f"a Formula cannot say this: {reason}", "Leave it, or its Lambda, out of the selection."
                )
            may = term.kind in _CONSTANTS or (id in inside and all(wire.target in inside for wire in graph.uses(id)))
            if must or (may and not self._obstacle(term)):
                self.written.add(term)
                self.params.update(term.data["params"] if term.kind == "Lambda" else ())
                self.uses.update(term.children())
        self.taken = symbol_names(self.written) | {name for name in self.params if not name.endswith(PRIVATE)}
        self.spelt = cache(lambda name: name if _is_plain(name) else unused_name(name.rstrip(PRIVATE), self.taken))
        self.lines: list[str] = []
        self.known: dict[tuple[Term, frozenset[str]], tuple[ast.expr, int]] = {}

    def _obstacle(self, term: Term) -> str | None:
        if any(finding.severity is Severity.ERROR for finding in term.findings):
            return "the node has a fault"
        if term.kind not in _WRITABLE:
            return f"it is a {term.node.kind}"
        if term.kind == "Symbol" and term.data.get("type"):
            return "it declares an input"
        if term.kind == "Symbol" and not (
            _is_plain(name := term.data["name"]) or name in self.params or name == "None"
        ):
            return "its name is not a Python name"
        operator = _operator_of(term)
        for port, wired in term.inputs.items():
            gaps = [place for place, child in enumerate(wired) if child is None]
            is_default = port == "args" and operator and not operator.variadic and all(map(operator.is_optional, gaps))
            if (gaps and not is_default) or not (wired or port == "args"):
                return "a port is not wired"
        is_bare = term.kind == "Extension" and not term.inputs["args"]
        if is_bare and (term.data["name"] in RESERVED or term.data.get("associative")):
            return "that operator has no name there"
        return None

    def text(self) -> str:
        last = ast.unparse(run(self._expression(self.root, frozenset()))[0])
        return "\n".join([*self.lines, last])

    def _expression(self, term: Term, bound: frozenset[str]) -> Deep[tuple[ast.expr, int]]:
        """The syntax, and how many parts it has. `bound` has the parameters of the lambdas that it is written in."""
        key = (term, bound & term.free)
        if key in self.known:
            return self.known[key]
        size = 1
        if term not in self.written:
            name = unused_name(term.label or (term.data.get("name", "") if term.kind == "Symbol" else "a"), self.taken)
            self.ports[name], syntax = term.node.id, _name(name)
        else:
            inner, operands = bound.union(term.data["params"]) if term.kind == "Lambda" else bound, []
            for child in (
                child for port in sorted(term.inputs, key=_port_order) for child in term.inputs[port] if child
            ):
                operand, parts = yield self._expression(child, inner)
                operands.append(operand)
                size += parts
            syntax = self._syntax(term, operands)
            if size > _MOST_PARTS:
                raise FormulaError("too long")
            is_worth_a_line = self.uses[term] > 1 or size > _LONGEST_LINE or term.label
            if is_worth_a_line and size > 1 and not key[1] and term is not self.root:
                name = unused_name(term.label or "t", self.taken)
                self.lines.append(f"{name} = {ast.unparse(syntax)}")
                syntax, size = _name(name), 1
        self.known[key] = syntax, size
        return syntax, size

    def _syntax(self, term: Term, args: list[ast.expr]) -> ast.expr:
        data, claim = term.data, [ast.keyword("associative", ast.Constant(True))] * bool(term.data.get("associative"))
        match term.kind, args:
            case "Wire", [body]:
                return body
            case "Symbol", _ if data["name"] == "None" and "None" not in self.params:
                return ast.Constant(None)
            case "Symbol", _:
                return _name(self.spelt(data["name"]))
            case "Lambda", [body]:
                params = [ast.arg(self.spelt(name)) for name in data["params"]]
                return ast.Lambda(ast.arguments([], params, None, [], [], None, []), body)
            case "Choice", [cond, then, ast.Constant(value=False)]:
                return ast.BoolOp(ast.And(), [cond, then])
            case "Choice", [cond, ast.Constant(value=True), otherwise]:
                return ast.BoolOp(ast.Or(), [cond, otherwise])
            case "Choice", [cond, then, otherwise]:
                return ast.IfExp(cond, then, otherwise)
            case "Apply", [func, *rest]:
                return ast.Call(func, *_with_keywords(term, rest, claim))
            case "Method", [receiver, *_]:
                placed = _by_place(term, args)
                keywords = [ast.keyword(param, placed[place]) for param, place in data["keywords"].items()]
                method = ast.Attribute(receiver, data["name"], ast.Load())
                return ast.Call(method, args[1 : 1 + data["given"]], keywords)
            case "Extension", _:
                return _operator(data["name"], *_with_keywords(term, args, claim if data["name"] == "scan" else []))
            case "Map" | "Filter" | "Reduce", _:
                return ast.Call(_name(term.kind.lower()), args, claim)
        return _constant(data["value"])


def _operator_of(term: Term) -> Operator | None:
    return OPERATORS.get(term.data.get("name" if term.kind == "Extension" else "operator", ""))


def _by_place(term: Term, args: list[ast.expr]) -> dict[int, ast.expr]:
    return dict(zip((place for place, child in enumerate(term.inputs["args"]) if child), args))


def _with_keywords(
    term: Term, args: list[ast.expr], others: list[ast.keyword]
) -> tuple[list[ast.expr], list[ast.keyword]]:
    """An operator's arguments are named from its first gap on, and so are all but the first of its optional ones."""
    operator, placed = _operator_of(term), _by_place(term, args)
    if operator is None or operator.variadic or len(term.inputs["args"]) > len(operator.params):
        return args, others
    first_gap = next(place for place in count() if place not in placed)
    plain = (
        min(first_gap, operator.required + 1)
        if term.kind == "Extension" and operator.name not in ("arange", "clip")
        else first_gap
    )
    return args[:plain], [
        *(ast.keyword(operator.params[place], arg) for place, arg in placed.items() if place >= plain),
        *others,
    ]


def _subscript(array: ast.expr, pattern: str, args: list[ast.expr]) -> ast.expr | None:
    """None if the pattern does not fit its arguments."""
    items = pattern_items(pattern)
    if items is None or pattern.count(HOLE) != len(args) or set(items) == {HOLE}:
        return None
    supply = iter(args)

    def written(item: str) -> ast.expr:
        if ":" in item:
            return ast.Slice(*(next(supply) if bound else None for bound in item.split(":")))
        return next(supply) if item == HOLE else ast.Constant(None if item == "None" else ...)

    first, *rest = map(written, items)
    return ast.Subscript(array, ast.Tuple([first, *rest], ast.Load()) if rest else first, ast.Load())


def _port_order(port: str) -> int:
    return ("func", "f", "init", "x", "args", "cond", "then", "else", "body").index(port)


def _is_plain(name: str) -> bool:
    return name.isidentifier() and name not in RESERVED


def _name(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _constant(value: Any) -> ast.expr:
    if isinstance(value, int | float) and repr(value).startswith("-"):
        return ast.UnaryOp(ast.USub(), _constant(-value))
    return _name(repr(value)) if isinstance(value, float) and not math.isfinite(value) else ast.Constant(value)


def _operator(name: str, args: list[ast.expr], keywords: list[ast.keyword]) -> ast.expr:
    name = {"and": "bit_and", "or": "bit_or"}.get(name, name)  # the keywords would skip the second operand
    binary, unary, relation = _BINARY.get(name), _UNARY.get(name), _COMPARE.get(name)
    match name, args:
        case _, []:
            return _name(name)
        case _, [left, right] if binary:
            return ast.BinOp(left, binary(), right)
        case _, [operand] if unary:
            return ast.UnaryOp(unary(), operand)
        case _, [left, right] if relation:
            return ast.Compare(left, [relation()], [right])
        case "tuple" | "array", _:
            return (ast.Tuple if name == "tuple" else ast.List)(args, ast.Load())
        case "record", _ if len(args) % 2 == 0:
            return ast.Dict(list(args[::2]), args[1::2])
        case "member", [record, ast.Constant(value=str(field))] if field.isidentifier() and not keyword.iskeyword(
            field
        ):
            return ast.Attribute(record, field, ast.Load())
        case "get_index", [array, first, *rest] if rest or not isinstance(first, ast.Tuple):
            return ast.Subscript(array, ast.Tuple([first, *rest], ast.Load()) if rest else first, ast.Load())
        case "slice", [array, start, stop]:
            return ast.Subscript(array, ast.Slice(start, stop), ast.Load())
        case "subscript", [array, ast.Constant(value=str(pattern)), *rest] if found := _subscript(array, pattern, rest):
            return found
    return ast.Call(_name(name), args, keywords)
