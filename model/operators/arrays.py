"""The operators that make and rearrange arrays."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from operator import eq

from ikun.model.ir.builder import Builder, Shape
from ikun.model.ir.node import Node
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import BuildContext, Refusal, unfit
from ikun.model.language.functions import Inlinable, function
from ikun.model.language.types import MAX_RANK
from ikun.model.language.values import (
    NONE,
    Literal,
    Struct,
    Value,
    describe,
    is_data,
    leaves,
    map_leaves,
    shape_of,
    size_text,
)
from ikun.model.operators.arguments import data, listed, spelt_out
from ikun.model.operators.elements import loop_vars, read, resized
from ikun.model.operators.literals import settle
from ikun.model.operators.sizes import (
    agree,
    array_shape,
    axis_number,
    check_before_loop,
    integer,
    normal,
    size,
)
from ikun.model.operators.structure import rearranged, struct
from ikun.model.operators.table import operator


def element(b: Builder, array: Value, index: Node) -> Value:
    """One step along the first axis of a typed array."""
    return map_leaves(array, lambda node: read(b, node, [index]), -1)


def tabulated(ctx: BuildContext, indices: Sequence[Node], f: Inlinable, args: Sequence[Value]) -> Deep[Value]:
    """The array of `f(args)` over those indices."""
    inner = ctx.branch()
    result = settle(inner, (yield f.call(inner, args)), "the function's result")
    for node in leaves(result):
        if any(not length.free.isdisjoint(indices) for length in node.shape):
            message = (
                f"the size of the function's result, {describe(result)}, varies, and arrays are regular, not ragged"
            )
            raise Refusal(message, "Consume it inside the function, with a Reduce or sum.")
        if len(node.shape) + len(indices) > MAX_RANK:
            raise Refusal(f"an array would have more than {MAX_RANK} axes")
    if all(node.shape for node in leaves(result)):
        check_before_loop(ctx, inner, indices)
    return map_leaves(inner.seal(result), lambda node: ctx.b.tabulate(indices, node), len(indices))


def viewed(
    ctx: BuildContext,
    x: Value,
    old_rank: int,
    shape: Shape,
    source: Callable[[list[Node]], Sequence[Node]],
    *uses: Node,
) -> Value:
    """`x` with its first `old_rank` axes replaced by `shape`. `source` maps new indices to old ones, reading `uses`."""

    def build(ctx: BuildContext, array: Node) -> Node:
        indices = loop_vars(ctx.b, shape, [array, *uses])
        return ctx.b.tabulate(indices, ctx.b.index(array, *source(indices)))

    return rearranged(ctx, x, build, len(shape) - old_rank)


def remapped(
    ctx: BuildContext, x: Value, axis: int, length: Node, source: Callable[[Node], Node], *uses: Node
) -> Value:
    """`x` with one axis of that length, read at `source(index)`."""
    shape = (*shape_of(x)[:axis], length)
    return viewed(ctx, x, axis + 1, shape, lambda at: [*at[:-1], source(at[-1])], *uses)


def with_new_axes(ctx: BuildContext, x: Value, places: Collection[int]) -> Value:
    """`x` with an axis of size 1 at each of those places in the result."""
    if not places:
        return x
    old, axes = iter(shape_of(x)), range(max(places) + 1)
    shape = tuple(ctx.b.one if axis in places else next(old) for axis in axes)
    return viewed(ctx, x, len(axes) - len(places), shape, lambda at: [at[a] for a in axes if a not in places])


@operator("arrays", "iota n", "0, 1, ..., n - 1, as i64.")
def _iota(ctx: BuildContext, n: Value) -> Value:
    indices = loop_vars(ctx.b, (size(ctx, n),), ())
    return ctx.b.tabulate(indices, indices[0])


@operator("arrays", "tabulate f n...", "The array of f(i, j...) for all i64 indices below those sizes.")
def _tabulate(ctx: BuildContext, f: Value, *sizes: Value) -> Deep[Value]:
    indices = [ctx.b.var(size(ctx, n)) for n in sizes]
    return (yield from tabulated(ctx, indices, function(f, "the first argument of tabulate"), indices))


@operator("arrays", "full n value", "n copies of any value. n may be a tuple of sizes.")
def _full(ctx: BuildContext, n: Value, value: Value) -> Value:
    if not is_data(value):
        raise unfit(value, "the value of full must be a number, an array, a tuple or a record")
    return viewed(ctx, value, 0, tuple(size(ctx, each) for each in listed(ctx, n, "the size")), lambda _: ())


@operator("arrays", "zip x...", "An array of tuples, from arrays of one length.")
def _zip(ctx: BuildContext, *arrays: Value) -> Value:
    length = agree(ctx, [array_shape(x, "each operand of zip")[0] for x in arrays], "the arrays", arrays)
    cut = [rearranged(ctx, x, lambda ctx, node: resized(ctx.b, node, (length, *node.shape[1:]))) for x in arrays]
    return struct(cut, rank=1)


@operator("arrays", "unzip x", "A tuple of arrays from an array of tuples; likewise for records.")
def _unzip(ctx: BuildContext, x: Value) -> Value:
    if not isinstance(x, Struct) or not x.rank:
        raise unfit(x, "the operand of unzip must be an array of tuples or records")
    return Struct(x.names, x.items, x.is_tuple)


def permuted(ctx: BuildContext, x: Value, order: Sequence[int]) -> Value:
    shape, axes = shape_of(x), range(len(order))
    return viewed(ctx, x, len(order), tuple(shape[a] for a in order), lambda at: [at[order.index(a)] for a in axes])


@operator("arrays", "transpose x", "Swaps the first two axes.")
def _transpose(ctx: BuildContext, x: Value) -> Value:
    array_shape(x, "the operand of transpose", 2)
    return permuted(ctx, x, (1, 0))


@operator(
    "arrays",
    "permute x axis?...",
    "Reorders the axes: axis k of the result is the k-th one given. With none, reverses them.",
)
def _permute(ctx: BuildContext, x: Value, first: Value | None, *others: Value) -> Value:
    rank = len(array_shape(data(x, "the operand of permute"), "the operand of permute", 0))
    if first is None and not others:
        return permuted(ctx, x, range(rank)[::-1])
    order = [axis_number(axis, rank) for axis in spelt_out(ctx, [first or NONE, *others], "the axis")]
    if sorted(order) != list(range(rank)):
        raise Refusal(f"permute must name each of the {rank} axes of {describe(x)} once, but is given {order}")
    return permuted(ctx, x, order)


@operator("arrays", "expand x axis", "A new axis of size 1, which broadcasts.")
def _expand(ctx: BuildContext, x: Value, axis: Value) -> Value:
    if not is_data(x):
        raise unfit(x, "the operand of expand must be a number or an array")
    return with_new_axes(ctx, x, [axis_number(axis, len(shape_of(x)) + 1)])


def size_product(b: Builder, shape: Sequence[Node]) -> Node:
    total = b.one
    for length in shape:
        total = normal(b, b.prim("mul", total, length))
    return total


def unflattened(b: Builder, flat: Node, shape: Shape) -> list[Node]:
    """The indices of the element at a place in row-major order."""
    indices = []
    for length in shape[:0:-1]:
        indices.append(b.prim("remainder", flat, length))
        flat = b.prim("quotient", flat, length)
    return [flat, *indices[::-1]] if shape else []


def _reshaped(ctx: BuildContext, x: Value, shape: Shape) -> Value:
    b, old = ctx.b, shape_of(x)

    # The axes that stay, at either end, keep their indices.
    first = sum(1 for _ in takewhile(bool, map(eq, old, shape)))
    last = sum(1 for _ in takewhile(bool, map(eq, old[first:][::-1], shape[first:][::-1])))

    def source(at: list[Node]) -> list[Node]:
        end = len(at) - last
        flat = at[first] if first < end else b.zero
        for index, length in zip(at[first + 1 : end], shape[first + 1 :]):
            flat = b.prim("add", b.prim("mul", flat, length), index)
        return [*at[:first], *unflattened(b, flat, old[first : len(old) - last]), *at[end:]]

    return viewed(ctx, x, len(old), shape, source)


def flattened(ctx: BuildContext, x: Value) -> Value:
    return x if len(shape_of(x)) == 1 else _reshaped(ctx, x, (size_product(ctx.b, shape_of(x)),))


def _remaining_size(b: Builder, old: Shape, given: Sequence[Node]) -> Node:
    """What a reshape's -1 stands for. Sizes on both sides cancel, so that it is a plain size where it can be."""
    total, known = (
        Polynomial.of(size_product(b, [*(Counter(x) - Counter(y)).elements()])) for x, y in ((old, given), (given, old))
    )
    if len(known.terms) == 1:
        ((atoms, times),) = known.terms.items()
        for atom in atoms:
            factor, rest = total.split(atom)
            total, known = (total, known) if rest.terms else (factor, known.split(atom)[0])
        if known.value and (total.value is not None or all(each % times == 0 for each in total.terms.values())):
            return Polynomial.total((own, each // times) for own, each in total.terms.items()).build(b)
    return total.build(b) if known.value == 0 else b.prim("floordiv", total.build(b), known.build(b))


@operator(
    "arrays",
    "reshape x shape...",
    "The same elements in row-major order with other sizes, given one by one or as a tuple. One may be the literal -1.",
)
def _reshape(ctx: BuildContext, x: Value, *given: Value) -> Value:
    sizes = spelt_out(ctx, given, "the size")
    b, old = ctx.b, array_shape(x, "the operand of reshape", 0)
    if not is_data(x):
        raise unfit(x, "the operand of reshape must be an array")
    total = size_product(b, old)
    open_place = sizes.index(Literal(-1)) if Literal(-1) in sizes else None
    shape = [size(ctx, n) for place, n in enumerate(sizes) if place != open_place]
    if open_place is not None:
        shape.insert(open_place, _remaining_size(b, old, shape))
    wanted = size_product(b, shape)
    if (Polynomial.of(total) - Polynomial.of(wanted)).value:
        raise Refusal(f"cannot reshape {describe(x)} to the sizes [{', '.join(map(size_text, shape))}]")
    if wanted is not total:
        ctx.require(b.prim("eq", wanted, total), "the new shape's size differs from the number of elements")
    return _reshaped(ctx, x, tuple(shape))


def _moved(ctx: BuildContext, x: Value, by: Value, axis: int, source: Callable[[Node, Node, Node], Node]) -> Value:
    """`x` with one axis read at `source(index, by, length)`."""
    offset, length = integer(ctx, by, "the distance"), shape_of(x)[axis]
    return remapped(ctx, x, axis, length, lambda index: source(index, offset, length), offset)


def _is_small(offset: Node) -> bool:
    """Whether adding it to an index cannot wrap."""
    return (
        abs(offset.attr) < 1 << 62 if offset.op == "const" else offset.op == "cast" and offset.args[0].dtype.bytes < 8
    )


@operator("arrays", "shift x by axis?", "Element i is x[i + by] along the axis, clamped at the ends.")
def _shift(ctx: BuildContext, x: Value, by: Value, axis: Value | None = None) -> Value:
    b = ctx.b

    def source(index: Node, offset: Node, length: Node) -> Node:
        if not _is_small(offset):
            offset = b.prim("min", offset, length)
        return b.prim("min", b.prim("max", b.prim("add", index, offset), b.zero), b.prim("sub", length, b.one))

    rank = len(array_shape(x, "what is moved"))
    if axis is None and rank > 1:
        raise Refusal(f"{describe(x)} has several axes, and none is given", "Add the axis as the third argument.")
    return _moved(ctx, x, by, axis_number(axis or Literal(0), rank), source)


@operator(
    "arrays",
    "roll x by axis?",
    "Element i is x[i - by] along the axis, or else in the flattened array, wrapping round. Both may be tuples.",
)
def _roll(ctx: BuildContext, x: Value, by: Value, axis: Value | None = None) -> Value:
    b = ctx.b

    def source(index: Node, offset: Node, length: Node) -> Node:
        return b.prim(
            "mod", b.prim("sub", index, offset if _is_small(offset) else b.prim("mod", offset, length)), length
        )

    shape = array_shape(x, "what is moved")
    rolled = x if axis else flattened(ctx, x)
    distances = listed(ctx, by, "the distance")
    axes = [axis_number(each, len(shape)) for each in listed(ctx, axis, "the axis")] if axis else [0]
    if len(distances) != len(axes) and 1 not in (len(distances), len(axes)):
        raise Refusal(f"roll is given {len(distances)} distances for {len(axes)} axes")
    for turn in range(max(len(distances), len(axes))):
        rolled = _moved(ctx, rolled, distances[turn % len(distances)], axes[turn % len(axes)], source)
    return rolled if shape_of(rolled) == shape else _reshaped(ctx, rolled, shape)


@operator("arrays", "copy x", "The same value: an explicit copy, which the compiler removes where it can.")
def _copy(ctx: BuildContext, x: Value) -> Value:
    if not is_data(x):
        raise unfit(x, "the operand of copy must be a number, an array, a tuple or a record")
    return x if isinstance(x, Literal) else rearranged(ctx, x, lambda ctx, node: ctx.mark("copy", node))
