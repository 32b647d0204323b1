"""The operators that make and rearrange arrays."""

from collections.abc import Callable, Sequence
from math import prod

from ikun.model.ir.builder import Builder, Shape
from ikun.model.ir.node import Node
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import I64
from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import Refusal, Site, unfit
from ikun.model.language.types import MAX_RANK
from ikun.model.language.values import (
    Function,
    Literal,
    Struct,
    Value,
    describe,
    is_data,
    leaves,
    map_leaves,
    size_text,
)
from ikun.model.operators.elements import loop_vars, read, resized
from ikun.model.operators.literals import carry, integers, settle, zip_leaves
from ikun.model.operators.sizes import (
    agree,
    array_shape,
    at_most,
    axis_number,
    integer,
    normal,
    same_shape,
    size,
    widened,
)
from ikun.model.operators.structure import NOT_FROM_THE_END, rearranged, struct
from ikun.model.operators.table import operator


def function(value: Value, what: str, port: str | None = None) -> Function:
    if not isinstance(value, Function):
        raise unfit(value, f"{what} must be a function", "Use a Lambda, or an operator with no arguments.", port=port)
    return value


def element(b: Builder, array: Value, index: Node) -> Value:
    """One step along the first axis of a typed array."""
    return map_leaves(array, lambda node: read(b, node, [index]), -1)


def tabulated(site: Site, indices: Sequence[Node], f: Function, args: Sequence[Value]) -> Deep[Value]:
    """The array of `f(args)` over those indices."""
    inner = site.branch()
    result = settle(inner, (yield f.call(inner, args)), "the function's result")
    for node in leaves(result):
        if any(not length.free.isdisjoint(indices) for length in node.shape):
            message = (
                f"the size of the function's result, {describe(result)}, varies, and arrays are regular, not ragged"
            )
            raise Refusal(message, "Consume it inside the function, with a Reduce or sum.")
        if len(node.shape) + len(indices) > MAX_RANK:
            raise Refusal(f"an array would have more than {MAX_RANK} axes")
    return map_leaves(inner.seal(result), lambda node: site.b.tabulate(indices, node), len(indices))


def _viewed(
    site: Site, x: Value, old_rank: int, shape: Shape, source: Callable[[list[Node]], Sequence[Node]], *uses: Node
) -> Value:
    """`x` with its first `old_rank` axes replaced by `shape`. `source` maps new indices to old ones, reading `uses`."""

    def build(site: Site, array: Node) -> Node:
        indices = loop_vars(site.b, shape, [array, *uses])
        return site.b.tabulate(indices, site.b.index(array, *source(indices)))

    return rearranged(site, x, build, len(shape) - old_rank)


@operator("arrays", "iota n", "0, 1, ..., n - 1, as i64.")
def _iota(site: Site, n: Value) -> Value:
    indices = loop_vars(site.b, (size(site, n),), ())
    return site.b.tabulate(indices, indices[0])


@operator("arrays", "tabulate f n...", "The array of f(i, j...) for all i64 indices below those sizes.")
def _tabulate(site: Site, f: Value, *sizes: Value) -> Deep[Value]:
    indices = [site.b.var(size(site, n)) for n in sizes]
    return (yield from tabulated(site, indices, function(f, "the first argument of tabulate"), indices))


@operator("arrays", "full n value", "n copies of any value.")
def _full(site: Site, n: Value, value: Value) -> Value:
    if not is_data(value):
        raise unfit(value, "the value of full must be a number, an array, a tuple or a record")
    return _viewed(site, value, 0, (size(site, n),), lambda _: ())


@operator("arrays", "zip x...", "An array of tuples, from arrays of one length.")
def _zip(site: Site, *arrays: Value) -> Value:
    length = agree(site, [array_shape(x, "each operand of zip")[0] for x in arrays], "the arrays", arrays)
    cut = [rearranged(site, x, lambda site, node: resized(site.b, node, (length, *node.shape[1:]))) for x in arrays]
    return struct(cut, rank=1)


@operator("arrays", "unzip x", "A tuple of arrays from an array of tuples; likewise for records.")
def _unzip(site: Site, x: Value) -> Value:
    if not isinstance(x, Struct) or not x.rank:
        raise unfit(x, "the operand of unzip must be an array of tuples or records")
    return Struct(x.names, x.items, x.is_tuple)


def permuted(site: Site, x: Value, order: Sequence[int]) -> Value:
    shape, axes = array_shape(x, "the operand"), range(len(order))
    return _viewed(site, x, len(order), tuple(shape[a] for a in order), lambda at: [at[order.index(a)] for a in axes])


@operator("arrays", "transpose x", "Swaps the first two axes.")
def _transpose(site: Site, x: Value) -> Value:
    array_shape(x, "the operand of transpose", 2)
    return permuted(site, x, (1, 0))


@operator("arrays", "permute x axis...", "Reorders the axes: axis k of the result is the k-th one given.")
def _permute(site: Site, x: Value, *axes: Value) -> Value:
    rank = len(array_shape(x, "the operand of permute"))
    order = [axis_number(axis, rank) for axis in axes]
    if sorted(order) != list(range(rank)):
        raise Refusal(f"permute must name each of the {rank} axes of {describe(x)} once, but is given {order}")
    return permuted(site, x, order)


@operator("arrays", "expand x axis", "A new axis of size 1, which broadcasts.")
def _expand(site: Site, x: Value, axis: Value) -> Value:
    if not is_data(x):
        raise unfit(x, "the operand of expand must be a number or an array")
    shape = array_shape(x, "the operand of expand", 0)
    place = axis_number(axis, len(shape) + 1)
    return _viewed(site, x, place, (*shape[:place], site.b.one), lambda at: at[:place])


def _product(b: Builder, shape: Sequence[Node]) -> Node:
    total = b.one
    for length in shape:
        total = normal(b, b.prim("mul", total, length))
    return total


@operator(
    "arrays", "reshape x n...", "The same elements in row-major order with other sizes. One may be the literal -1."
)
def _reshape(site: Site, x: Value, *sizes: Value) -> Value:
    b, old = site.b, array_shape(x, "the operand of reshape", 0)
    if not is_data(x):
        raise unfit(x, "the operand of reshape must be an array")
    total = _product(b, old)
    open_place = sizes.index(Literal(-1)) if Literal(-1) in sizes else None
    shape = [size(site, n) for place, n in enumerate(sizes) if place != open_place]
    if open_place is not None:
        known = _product(b, shape)
        if total.op == known.op == "const":
            shape.insert(open_place, b.const(total.attr // max(known.attr, 1)))
        else:
            shape.insert(open_place, total if known is b.one else b.prim("floordiv", total, known))
    wanted = _product(b, shape)
    if (Polynomial.of(total) - Polynomial.of(wanted)).value:
        raise Refusal(f"cannot reshape {describe(x)} to the sizes [{', '.join(map(size_text, shape))}]")
    if wanted is not total:
        site.require(b.prim("eq", wanted, total), "the new shape's size differs from the number of elements")

    def source(at: list[Node]) -> list[Node]:
        flat = at[0]
        for index, length in zip(at[1:], shape[1:]):
            flat = b.prim("add", b.prim("mul", flat, length), index)
        indices = []
        for length in old[:0:-1]:
            indices.append(b.prim("remainder", flat, length))
            flat = b.prim("quotient", flat, length)
        return [flat, *indices[::-1]] if old else []

    return _viewed(site, x, len(old), tuple(shape), source)


def _unwrapped(b: Builder, value: Node, depth: int = 6) -> Polynomial:
    """An integer of any type as a polynomial, if its arithmetic does not wrap."""
    if depth and value.op in ("add", "sub", "mul") and value.dtype is not I64:
        first, second = (_unwrapped(b, arg, depth - 1) for arg in value.args)
        if value.op != "mul":
            return first + second if value.op == "add" else first - second
        if prod(len(part.terms) for part in (first, second)) <= 4:
            return first * second
    return Polynomial.of(widened(b, value))


@operator("arrays", "slice x start stop", "x[start:stop] along the first axis. It needs 0 <= start <= stop <= len(x).")
def _slice(site: Site, x: Value, start: Value, stop: Value) -> Value:
    b, length = site.b, array_shape(x, "what is sliced")[0]
    first, last = integer(site, start, "the start"), integer(site, stop, "the stop")
    valid = site.all(at_most(b, b.zero, first), at_most(b, first, last), at_most(b, last, length))
    count = normal(b, b.prim("sub", last, first))
    # `x[i:i + 3]` has three elements for an `i` of any type, unless the sum wraps.
    ideal = _unwrapped(b, integers(site, stop, "the stop")) - _unwrapped(b, integers(site, start, "the start"))
    if len(ideal.atoms) < len(Polynomial.of(count).atoms) and all(abs(n) < 1 << 62 for n in ideal.terms.values()):
        valid, count = site.all(valid, b.prim("eq", count, ideal.build(b))), ideal.build(b)
    site.require(valid, "the slice is out of range: it needs 0 <= start <= stop <= length", NOT_FROM_THE_END)
    count = b.zero if count.op == "const" and count.attr < 0 else count
    return _viewed(site, x, 1, (count,), lambda at: at if first is b.zero else [b.prim("add", first, at[0])], first)


@operator("arrays", "concat a b", "The elements of a, then those of b.")
def _concat(site: Site, a: Value, b: Value) -> Value:
    for x in (a, b):
        array_shape(x, "each operand of concat")
    what = "the operands of concat"
    return zip_leaves([a, b], lambda parts: carry(site, parts, _joined, what), what)


def _joined(site: Site, parts: list[Node]) -> Node:
    b, (first, second) = site.b, parts
    split, inner = first.shape[0], same_shape(site, parts, "the operands of concat", 1)
    indices = loop_vars(b, (normal(b, b.prim("add", split, second.shape[0])), *inner), parts)
    head, *rest = indices
    later = b.index(second, b.prim("sub", head, split), *rest)
    return b.tabulate(indices, b.choose(b.prim("lt", head, split), b.index(first, *indices), later))


def _moved(site: Site, x: Value, by: Value, axis: Value | None, source: Callable[[Node, Node, Node], Node]) -> Value:
    """`x` with one axis read at `source(index, by, length)`."""
    shape = array_shape(x, "what is moved")
    if axis is None and len(shape) > 1:
        raise Refusal(f"{describe(x)} has several axes, and none is given", "Add the axis as the third argument.")
    place, offset = axis_number(axis or Literal(0), len(shape)), integer(site, by, "the distance")
    return _viewed(
        site, x, place + 1, shape[: place + 1], lambda at: [*at[:-1], source(at[-1], offset, shape[place])], offset
    )


def _is_small(offset: Node) -> bool:
    """Whether adding it to an index cannot wrap."""
    return (
        abs(offset.attr) < 1 << 62 if offset.op == "const" else offset.op == "cast" and offset.args[0].dtype.bytes < 8
    )


@operator("arrays", "shift x by axis?", "Element i is x[i + by] along the axis, clamped at the ends.")
def _shift(site: Site, x: Value, by: Value, axis: Value | None = None) -> Value:
    b = site.b

    def source(index: Node, offset: Node, length: Node) -> Node:
        if not _is_small(offset):
            offset = b.prim("min", offset, length)
        return b.prim("min", b.prim("max", b.prim("add", index, offset), b.zero), b.prim("sub", length, b.one))

    return _moved(site, x, by, axis, source)


@operator("arrays", "roll x by axis?", "Element i is x[i - by] along the axis, wrapping round, as in NumPy.")
def _roll(site: Site, x: Value, by: Value, axis: Value | None = None) -> Value:
    b = site.b

    def source(index: Node, offset: Node, length: Node) -> Node:
        return b.prim(
            "mod", b.prim("sub", index, offset if _is_small(offset) else b.prim("mod", offset, length)), length
        )

    return _moved(site, x, by, axis, source)


@operator("arrays", "copy x", "The same value: an explicit copy, which the compiler removes where it can.")
def _copy(site: Site, x: Value) -> Value:
    if not is_data(x):
        raise unfit(x, "the operand of copy must be a number, an array, a tuple or a record")
    return x if isinstance(x, Literal) else rearranged(site, x, lambda site, node: site.mark("copy", node))
