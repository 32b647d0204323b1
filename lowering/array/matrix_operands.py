"""Puts the operands of products in the form that tiles read best."""

from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from math import prod

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import is_long_fold, is_rounded, is_short
from ikun.lowering.analysis.narrow_values import Factor, is_matrix_product, narrowed
from ikun.lowering.analysis.offsets import stride, unflatten, volume
from ikun.lowering.analysis.placement import Placement
from ikun.lowering.array.rewrite import Renamer, Substitution, replaced
from ikun.lowering.target import VECTOR_BYTES
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import MATHS, Mark, Node, nest, subscripts, walk
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.program import Program

_STORED = Rule(
    "store matrix operand",
    "An operand that takes a fold, slow maths or scattered reads is stored rounded, and not made for every tile.",
)
_CHANNELS_LAST = Rule(
    "store channels last",
    "The operands of a sum over windows are stored with its other axis last, so that tiles copy 16 bytes at a time.",
)
_GROUPED = Rule("split groups", "An axis whose groups share an operand becomes two, so that each group is a product.")
_SLOW = (MATHS - {"floor", "ceil", "round"}) | {"pow"}
_LONG_SUM, _MANY_USES = 32, 64
_WIDEST_STRIDE, _FEWEST_CHANNELS = 4, 3  # of a window


class _Grouper(Renamer):
    def __init__(self, program: Program, log: Log) -> None:
        super().__init__(program.builder)
        self._log, self._substitute = log, Substitution(self.b)

    def leaves(self, node: Node) -> bool:
        return not _group_of(node)

    def finish(self, old: Node, new: Node) -> Node:
        if not _group_of(old) or not (group := _group_of(new)):
            return new
        b, (variables, element), (var, size) = self.b, nest(new), group.args
        b.origins, at, length = new.origins, variables.index(var), var.extent
        is_even = length.op == size.op == "const" and length.attr % size.attr == 0
        outer, inner = b.var(_ceil_div(b, length, size)), b.var(size if is_even else b.prim("min", size, length))
        joined = b.prim("add", b.prim("mul", outer, size), inner)
        joined = joined if is_even else b.prim("min", joined, b.prim("sub", length, b.one))
        stand_ins = {group: b.state(var.dtype), b.prim("remainder", var, size): b.state(var.dtype)}
        bindings = dict(zip(stand_ins.values(), (outer, inner if is_even else b.prim("remainder", joined, size))))
        element = self._substitute(replaced(b, [element], stand_ins)[0], {var: joined, **bindings})
        split = b.tabulate([*variables[:at], outer, inner, *variables[at + 1 :]], element)
        split.label = new.label
        self._log.fired(_GROUPED, new.origins, group)
        # The planner stores a map straight in an output that reads it at its own offset.
        indices = *variables[:at], *stand_ins, *variables[at + 1 :]
        return Renamer(b)(b.tabulate(variables, b.index(b.mark(Mark("stored", ""), split), *indices)))


def _group_of(array: Node) -> Node | None:
    """The `var // size` of a map's variable, if that is all that one factor of a long sum has of it."""
    if array.op != "tabulate" or array.free or not array.depth:
        return None
    variables, element = nest(array)
    nests = (_levels(node) for node in walk([element], _varies) if node.op == "reduce" and node.attr == "add")
    terms = (levels[-1].args[2] for levels in nests if levels[-1].args[2].op == "mul" and _is_long(levels))
    for shared, other in (pair for term in terms for pair in (term.args, term.args[::-1])):
        for var in (var for var in variables if var in other.free & shared.free):
            uses = [node for node in walk([shared], _varies) if var in node.args]
            if len(uses) == 1 and uses[0].op == "quotient" and not uses[0].args[1].free:
                return uses[0]
    return None


def _is_long(levels: Sequence[Node]) -> bool:
    return _may_reach([level.args[0] for level in levels], _LONG_SUM)


def _may_reach(variables: Collection[Node], count: int) -> bool:
    """Whether they may have that many values together."""
    extents = [var.extent for var in variables]
    return any(extent.op != "const" for extent in extents) or prod(extent.attr for extent in extents) >= count


def _varies(node: Node) -> bool:
    return bool(node.free)


def _ceil_div(b: Builder, length: Node, size: Node) -> Node:
    if length.op == size.op == "const":
        return b.const(-(-length.attr // size.attr))
    size = size if size.op == "const" else b.prim("max", size, b.one)
    return b.prim("quotient", (Polynomial.of(length) + Polynomial.of(size) - 1).build(b), size)


def rounded_up(b: Builder, length: Node, step: int) -> Node:
    return (Polynomial.of(_ceil_div(b, length, b.const(step))) * step).build(b)


def _levels(fold: Node) -> list[Node]:
    """`fold`, and the sums in it that are its terms."""
    levels = [fold]
    while (inner := levels[-1].args[2]).op == "reduce" and inner.attr == "add" and not inner.args[0].extent.free:
        if inner.args[1].op != "const" or inner.args[1].attr != 0:
            break
        levels.append(inner)
    return levels


def _in_arms(nodes: Iterable[Node]) -> set[Node]:
    """What the choices among `nodes` compute only for some values of their variables."""
    choices = (node for node in nodes if node.op == "if" and node.args[0].free)
    arms = [arm for node in choices if "trap" not in (node.args[1].op, node.args[2].op) for arm in node.args[1:]]
    return set(walk(arms, _varies))


class _Storer(Renamer):
    def __init__(self, program: Program, log: Log) -> None:
        super().__init__(program.builder)
        self._log, self._placement, self._canonical = log, Placement(), Renamer(program.builder)
        self._made: set[Node] = set()
        self._in_arms = _in_arms(walk(program.roots))
        sums = [node for node in walk(program.roots) if node.op == "reduce" and node.attr == "add"]
        nests = [levels for fold in sums if len(levels := _levels(fold)) > 1] if log.target.name == "cuda" else []
        self._nests = {levels[0] for levels in nests}.difference(*(levels[1:] for levels in nests))

    def leaves(self, node: Node) -> bool:
        return not self._costly(node) and node not in self._nests

    def finish(self, old: Node, new: Node) -> Node:
        if old in self._nests:
            return self._channels_last(new) or new
        for factor in self._costly(new) if self._costly(old) else ():
            self.b.origins = factor.value.origins
            term = replaced(self.b, new.args[2:], {factor.value: self._stored(factor)})
            self._log.fired(_STORED, factor.value.origins, factor.value)
            new = self.b.remake(new, [*new.args[:2], *term])
        return new

    def _costly(self, fold: Node) -> list[Factor]:
        terms = narrowed(self._log.target, self._placement.ranges, fold.args[2:]) if is_matrix_product(fold) else None
        if not terms or (fold in self._in_arms and not self._placement.safe(fold)):
            return []
        return [factor for factor in terms[0][1:] if self._is_costly(fold, factor.value)]

    def _is_costly(self, fold: Node, value: Node) -> bool:
        nodes = list(walk([value], _varies))
        if any(var.op != "var" or var.extent.free for var in value.free) or any(map(is_window, nodes)):
            return False
        work = [node for node in nodes if node.free == value.free]
        return any(node.op in _SLOW or is_long_fold(node) for node in work) or self._is_scattered(fold, value)

    def _is_scattered(self, fold: Node, value: Node) -> bool:
        """Whether many tiles would each read `value` an element at a time: far apart, or from several places."""
        others = [var for var in fold.free - value.free if var.op == "var"]
        if is_short(fold) or not _may_reach(others, _MANY_USES):
            return False
        core, (left, right) = unguarded(self.b, value)[1], fold.args[2].args
        axes, chosen = value.free & {fold.args[0], *(left.free ^ right.free)}, _in_arms(walk([core], _varies))

        def is_near(load: Node) -> bool:
            steps = (stride(self.b, load, var) for var in axes)
            return any(step is not None and abs(step) <= _WIDEST_STRIDE for step in steps)

        return any(load in chosen or not is_near(load) for load in _loads(core) if load.free == value.free)

    def _stored(self, factor: Factor) -> Node:
        *batch, last = sorted(factor.value.free, key=lambda var: var.level)
        orders, rounded = ([*batch, last], [*batch[:-1], last, *batch[-1:]]), _rounded(self.b, factor)
        arrays = {self._canonical(self.b.tabulate(order, rounded)): order for order in orders}
        array = next(filter(self._made.__contains__, arrays), next(iter(arrays)))  # its transpose serves as well
        self._made.add(array)
        return self._read(array, arrays[array], factor.value)

    def _read(self, array: Node, indices: Sequence[Node], value: Node) -> Node:
        array.label = array.label or nest(array)[1].label or "operand"
        element = self.b.index(self.b.mark(Mark("stored", min(value.origins, default="")), array), *indices)
        return element if element.dtype is value.dtype else self.b.cast(element, value.dtype)

    def _channels_last(self, fold: Node) -> Node | None:
        """One sum in place of those over a window and its channels, with the channels innermost."""
        b, levels = self.b, _levels(fold)
        variables, term = [level.args[0] for level in levels], levels[-1].args[2]
        found = narrowed(self._log.target, self._placement.ranges, [term])
        if not found or any(node.op == "state" or (node.bound and node.free) for node in walk([term], _varies)):
            return None
        factors = found[0][1:]
        sliding = {var for load in _loads(term) for at in subscripts(load)[1] if _slides(at) for var in at.free}
        channels = [var for var in variables if var not in sliding]
        has_window = any(var in sliding and var.extent is not b.one for var in variables)
        if not (channels and has_window) or any(x.value.free <= y.value.free for x, y in (factors, factors[::-1])):
            return None
        b.origins, length, run = fold.origins, (channel := channels[-1]).extent, VECTOR_BYTES // factors[0].dtype.bytes
        if length.op == "const" and length.attr < _FEWEST_CHANNELS:
            return None
        cores = [Factor(unguarded(b, value)[1], dtype) for value, dtype in factors]
        is_ready = any(is_window(core.value) and _has_last(core, channel) for core in cores)
        is_slice = any(channel in at.free and at is not channel for x in _loads(term) for at in subscripts(x)[1])
        padded = length if is_ready or is_slice else rounded_up(b, length, run)
        reads = [self._with_last(core, channel, padded) for core in cores]
        if None in reads:
            return None
        values = (
            reduce(lambda x, cond: b.choose(cond, x, b.const(0, x.dtype)), unguarded(b, factor.value)[0][::-1], read)
            for factor, read in zip(factors, filter(None, reads))
        )
        term = replaced(b, [term], {factor.value: value for factor, value in zip(factors, values)})[0]
        variables.remove(channel)
        extents = [*(var.extent for var in variables), padded]
        flat = b.var(volume(b, extents))
        term = Substitution(b)(term, dict(zip([*variables, channel], unflatten(b, flat, extents))))
        self._log.fired(_CHANNELS_LAST, fold.origins, fold)
        return self._canonical(b.reduce("add", flat, fold.args[1], term))

    def _with_last(self, factor: Factor, channel: Node, padded: Node) -> Node | None:
        """`factor` from an array whose last axis is that of `channel`, with zeros up to the length `padded`."""
        b, (value, _), is_padded = self.b, factor, padded is not channel.extent
        if not is_padded and _has_last(factor, channel):
            return value
        array, indices = subscripts(max(_loads(value), key=lambda load: len(load.free), default=value))
        axes = {at: b.var(size) for at, size in zip(indices, array.shape) if at.free}
        order = sorted(axes, key=lambda at: channel in at.free)
        if not order or channel not in order[-1].free:
            return None
        variables, element = [axes[at] for at in order], replaced(b, [_rounded(b, factor)], axes)[0]
        if not element.free <= {*variables} or (is_padded and variables[-1].extent is not channel.extent):
            return None
        array = self._canonical(
            zero_filled(b, variables, element, padded) if is_padded else b.tabulate(variables, element)
        )
        return self._read(array, order, value) if self._placement.safe(array) else None


def zero_filled(b: Builder, variables: Sequence[Node], element: Node, length: Node) -> Node:
    """The map of `element`, with zeros that fill its rows up to that length."""
    *others, own = variables
    last = b.var(length)
    element = Substitution(b)(element, {own: b.prim("min", last, b.prim("sub", own.extent, b.one))})
    return b.tabulate(
        [*others, last], b.prim("select", b.prim("lt", last, own.extent), element, b.const(0, element.dtype))
    )


def _rounded(b: Builder, factor: Factor) -> Node:
    value = factor.value
    while value.op == "cast" and value.dtype.is_float and (value.attr or value.dtype.bytes > value.args[0].dtype.bytes):
        value = value.args[0]
    return (
        value
        if value.dtype is factor.dtype and (value.op in ("cast", "tf32") or is_rounded(value))
        else b.cast(value, factor.dtype)
    )


def _loads(value: Node) -> list[Node]:
    return [node for node in walk([value], _varies) if is_element(node) and node.free]


def _has_last(factor: Factor, var: Node) -> bool:
    """Whether `factor` is read as it is, from an array along whose last axis `var` goes."""
    value, dtype = factor
    return is_element(value) and value.dtype is dtype and var in value.args[1].free


def unguarded(b: Builder, value: Node) -> tuple[list[Node], Node]:
    """The conditions outside which `value` is 0, and what it is inside them."""
    if value.op in ("cast", "tf32"):
        conditions, inner = unguarded(b, value.args[0])
        return conditions, b.remake(value, [inner]) if conditions else value
    if value.op == "if" and value.args[2].op == "const" and value.args[2].attr == 0:
        conditions, inner = unguarded(b, value.args[1])
        return [value.args[0], *conditions], inner
    return [], value


def is_window(load: Node) -> bool:
    """Whether a stored copy of the values of `load` would repeat the array's elements."""
    return is_element(load) and any(map(_slides, subscripts(load)[1]))


def _slides(index: Node) -> bool:
    """Whether two variables move `index` by little, or so that their reaches overlap."""
    while index.op in ("shr", "quotient", "min", "max"):
        index = index.args[0]
    terms = Polynomial.of(index).terms.items()
    moves = [(abs(step), atoms[0]) for atoms, step in terms if len(atoms) == 1 and atoms[0].free]
    if len(moves) < 2:
        return False
    (short, var), (long, other) = sorted(moves, key=lambda move: move[0])[:2]
    is_within = var.op != "var" or other.op != "var" or (var.extent.op == "const" and short * var.extent.attr <= long)
    return long <= _WIDEST_STRIDE or not is_within


def store_operands(program: Program, log: Log) -> Program:
    if not log.target.gpu or not any(root.depth for root in program.roots):
        return program
    program = _Grouper(program, log).program(program)
    return _Storer(program, log).program(program)
