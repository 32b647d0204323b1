"""The operators that join, split and repeat arrays, or put a border round one."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node
from ikun.model.ir.polynomial import Polynomial
from ikun.model.language.build_context import BuildContext, Refusal, unfit
from ikun.model.language.values import Literal, Struct, Value, describe, map_leaves, shape_of
from ikun.model.operators.arguments import is_list, listed, word
from ikun.model.operators.arrays import remapped
from ikun.model.operators.elements import loop_vars, read
from ikun.model.operators.indexing import along, sliced
from ikun.model.operators.literals import carry, whole_number, zip_leaves
from ikun.model.operators.sizes import agree, array_shape, at_most, divided, normal, size
from ikun.model.operators.structure import MAX_FIELDS, spread, struct, zero_like
from ikun.model.operators.table import call, operator


def _joined(axis: int, what: str, ctx: BuildContext, parts: list[Node]) -> Node:
    b, shapes = ctx.b, [part.shape for part in parts]
    if len(set(map(len, shapes))) > 1:
        raise Refusal(f"{what} have different shapes: {' and '.join(dict.fromkeys(map(describe, parts)))}")
    starts = [b.zero]
    for shape in shapes:
        starts.append(normal(b, b.prim("add", starts[-1], shape[axis])))
    sizes = (starts[-1] if place == axis else agree(ctx, all, what, parts) for place, all in enumerate(zip(*shapes)))
    at = loop_vars(b, tuple(sizes), parts)

    def element(first: int, stop: int) -> Node:
        if stop - first == 1:
            index = b.prim("sub", at[axis], starts[first]) if first else at[axis]
            return b.index(parts[first], *at[:axis], index, *at[axis + 1 :])
        middle = (first + stop) // 2
        return b.choose(b.prim("lt", at[axis], starts[middle]), element(first, middle), element(middle, stop))

    return b.tabulate(at, element(0, len(parts)))


def _concatenated(ctx: BuildContext, arrays: Sequence[Value], axis: Value | None, name: str) -> Value:
    for x in arrays if axis else ():
        array_shape(x, f"each operand of {name}")
    pairs, what = [along(ctx, x, axis) for x in arrays], f"the operands of {name}"
    join = partial(_joined, pairs[0][1], what)
    return zip_leaves([x for x, _ in pairs], lambda parts: carry(ctx, parts, join, what), what)


def _arrays(ctx: BuildContext, arrays: Value, name: str) -> Sequence[Value]:
    """The parts of a tuple, or the rows of a short array."""
    if isinstance(arrays, Struct) and not arrays.rank:
        return arrays.items
    count = next(iter(shape_of(arrays)), None)
    if count is None or count.op != "const" or not 0 < count.attr <= MAX_FIELDS:
        raise unfit(arrays, f"the first argument of {name} must be a tuple of arrays", f"Write {name}((a, b)).")
    return [call(ctx, "get_index", arrays, place) for place in range(count.attr)]


@operator("arrays", "concat a b", "The elements of a, then those of b.")
def _concat(ctx: BuildContext, a: Value, b: Value) -> Value:
    return _concatenated(ctx, [a, b], Literal(0), "concat")


@operator("arrays", "concatenate arrays axis=0", "Joins a tuple of arrays along an axis that they have.")
def _concatenate(ctx: BuildContext, arrays: Value, axis: Value | None) -> Value:
    return _concatenated(ctx, _arrays(ctx, arrays, "concatenate"), axis, "concatenate")


@operator("arrays", "stack arrays axis=0", "Joins a tuple of arrays of one shape along a new axis.")
def _stack(ctx: BuildContext, arrays: Value, axis: Value | None) -> Value:
    stacked = arrays if shape_of(arrays) else call(ctx, "array", *_arrays(ctx, arrays, "stack"))
    return call(ctx, "moveaxis", stacked, 0, axis or 0)


@operator(
    "arrays",
    "split x sections axis=0",
    "A tuple of that many equal parts along an axis. With a list, the parts between those positions.",
)
def _split(ctx: BuildContext, x: Value, sections: Value, axis: Value | None) -> Value:
    b, (x, place) = ctx.b, along(ctx, x, axis or Literal(0))
    if is_list(sections):
        cuts = [None, *listed(ctx, sections, "a position"), None]
        return struct([sliced(ctx, x, place, start, stop, None) for start, stop in pairwise(cuts)])
    count, length = whole_number(sections, "the number of sections"), shape_of(x)[place]
    if not 0 < count <= MAX_FIELDS:
        raise Refusal(f"the number of sections must be from 1 to {MAX_FIELDS}")
    each = divided(b, Polynomial.of(length), count)
    whole, cause = (Polynomial.of(each) * count).build(b), f"the axis does not split into {count} equal parts"
    if (Polynomial.of(length) - Polynomial.of(whole)).value:
        raise Refusal(cause)
    ctx.require(b.true if whole is length else b.prim("eq", whole, length), cause)

    def part(start: Polynomial) -> Value:
        return remapped(ctx, x, place, each, lambda index: (start + Polynomial.atom(index)).build(b))

    return struct([part(Polynomial.of(each) * number) for number in range(count)])


@operator(
    "arrays",
    "repeat_elements x repeats axis?",
    "NumPy's repeat: each element that many times in a row, along an axis or in the flattened array.",
)
def _repeat_elements(ctx: BuildContext, x: Value, repeats: Value, axis: Value | None) -> Value:
    b, (x, place), times = ctx.b, along(ctx, x, axis), size(ctx, repeats, "repeats")
    length = normal(b, b.prim("mul", shape_of(x)[place], times))
    return remapped(ctx, x, place, length, lambda index: b.prim("quotient", index, times), times)


def _edge(b: Builder, index: Node, length: Node) -> Node:
    return b.prim("min", b.prim("max", index, b.zero), b.prim("sub", length, b.one))


def _mirrored(b: Builder, index: Node, period: Node, last: Node) -> Node:
    turn = b.prim("mod", index, period)
    return b.prim("min", turn, b.prim("sub", last, turn))


def _reflect(b: Builder, index: Node, length: Node) -> Node:
    period = b.prim("max", b.prim("mul", b.const(2), b.prim("sub", length, b.one)), b.one)
    return _mirrored(b, index, period, period)


def _symmetric(b: Builder, index: Node, length: Node) -> Node:
    period = b.prim("mul", b.const(2), length)
    return _mirrored(b, index, period, b.prim("sub", period, b.one))


# Where each mode reads, for an index that may lie outside the axis.
_BORDERS: dict[str, Callable[[Builder, Node, Node], Node]] = {
    "edge": _edge,
    "reflect": _reflect,
    "symmetric": _symmetric,
    "wrap": lambda b, index, length: b.prim("mod", index, length),
}


def _widths(ctx: BuildContext, widths: Value, rank: int) -> list[tuple[Node, Node]]:
    """What is added before and after each axis."""
    rows = listed(ctx, widths, "pad_width")
    pairs = [listed(ctx, row, "pad_width") for row in rows] if any(map(is_list, rows)) else [rows]
    if len(pairs) not in (1, rank) or any(len(pair) > 2 for pair in pairs):
        raise Refusal(f"pad_width must be a number, a pair (before, after), or a pair for each of the {rank} axes")
    return [(size(ctx, pair[0], "a width"), size(ctx, pair[-1], "a width")) for pair in pairs] * (rank // len(pairs))


def bordered(
    ctx: BuildContext, array: Node, indices: Sequence[Node], outside: Sequence[tuple[bool, bool]], fill: Node
) -> Node:
    """`array[indices]`, or `fill` beyond its ends. `outside` says if each index can be below 0, and past the end."""
    b, tests = ctx.b, []
    for index, length, (below, above) in zip(indices, array.shape, outside):
        tests.append(
            ctx.all(b.prim("le", b.zero, index) if below else b.true, b.prim("lt", index, length) if above else b.true)
        )
    inside, element = ctx.all(*tests), read(b, array, indices)
    return element if inside is b.true else b.choose(inside, element, fill)


@operator(
    "arrays",
    "pad x pad_width mode='constant' constant_values?",
    "Puts a border round x. pad_width is a number, a pair (before, after), or a pair for each axis. The modes are "
    "constant (0 unless given), edge, reflect, symmetric and wrap.",
)
def _pad(ctx: BuildContext, x: Value, pad_width: Value, mode: Value | None, fill: Value | None) -> Value:
    b, old = ctx.b, array_shape(x, "the operand of pad")
    widths, how = _widths(ctx, pad_width, len(old)), word(mode, "the mode", ["constant", *_BORDERS])
    shape = tuple(normal(b, b.prim("add", b.prim("add", before, n), after)) for n, (before, after) in zip(old, widths))
    if fill is not None and (how != "constant" or shape_of(fill)):
        raise Refusal("constant_values must be a single value, and is for the mode 'constant' alone")

    def moved(index: Node, axis: int) -> Node:
        return index if widths[axis][0] is b.zero else b.prim("sub", index, widths[axis][0])

    def extended(x: Value, axis: int) -> Value:
        empty = at_most(b, shape[axis], b.zero)
        filled = at_most(b, b.one, old[axis])
        ctx.require(
            filled if b.false in (empty, filled) or filled is b.true else b.prim("or", filled, empty),
            f"an empty axis cannot be padded in the mode '{how}'",
        )
        return remapped(ctx, x, axis, shape[axis], lambda i: _BORDERS[how](b, moved(i, axis), old[axis]), *widths[axis])

    def framed(ctx: BuildContext, nodes: list[Node]) -> Node:
        array, value = nodes
        at = loop_vars(b, (*shape, *array.shape[len(shape) :]), [*nodes, *(n for pair in widths for n in pair)])
        indices = [*map(moved, at, range(len(shape))), *at[len(shape) :]]
        outside = [(before is not b.zero, after is not b.zero) for before, after in widths]
        return b.tabulate(at, bordered(ctx, array, indices, outside, value))

    if how == "constant":
        what, values = "the array and constant_values", spread(fill, x) if fill else map_leaves(x, zero_like, -len(old))
        if isinstance(values, Struct) and not isinstance(x, Struct):
            raise Refusal("constant_values must be a single value", "For a value on each side, pad twice.")
        return zip_leaves([x, values], lambda pair: carry(ctx, pair, framed, what), what)
    for axis in range(len(old)):
        x = x if widths[axis] == (b.zero, b.zero) else extended(x, axis)
    return x
