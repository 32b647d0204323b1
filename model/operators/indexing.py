"""Subscripts along any axis: slices, new axes and gathers."""

import re
from collections.abc import Sequence
from math import prod

from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import I64
from ikun.model.language.build_context import BuildContext, Refusal, unfit
from ikun.model.language.values import Struct, Text, Value, describe, shape_of
from ikun.model.operators.arguments import data
from ikun.model.operators.arrays import flattened, permuted, remapped, with_new_axes
from ikun.model.operators.elements import loop_vars
from ikun.model.operators.literals import whole_number
from ikun.model.operators.sizes import array_shape, at_most, axis_number, integer, normal, widened
from ikun.model.operators.structure import (
    ONLY_LITERALS_WRAP,
    gathered,
    position,
    struct,
    too_many_indices,
    tuple_part,
)
from ikun.model.operators.table import operator

HOLE = "_"  # in a subscript's pattern, stands for the next argument
_ITEM = re.compile(r"_|None|\.\.\.|_?:_?(:_?)?")


def _unwrapped(b: Builder, value: Node, depth: int = 6) -> Polynomial:
    """An integer of any type as a polynomial, if its arithmetic does not wrap."""
    if depth and value.op in ("add", "sub", "mul") and value.dtype is not I64:
        first, second = (_unwrapped(b, arg, depth - 1) for arg in value.args)
        if value.op != "mul":
            return first + second if value.op == "add" else first - second
        if prod(len(part.terms) for part in (first, second)) <= 4:
            return first * second
    return Polynomial.of(widened(b, value))


def _span(ctx: BuildContext, start: Node, stop: Node, length: Node, backwards: bool) -> Node:
    """How many elements lie from `start` up to `stop`, or down to it, once that is checked."""
    b = ctx.b
    low, high = (stop, start) if backwards else (start, stop)
    least, most = (b.const(-1), normal(b, b.prim("sub", length, b.one))) if backwards else (b.zero, length)
    first, last = widened(b, low), widened(b, high)
    valid = ctx.all(at_most(b, least, first), at_most(b, first, last), at_most(b, last, most))
    count = normal(b, b.prim("sub", last, first))
    # `x[i:i + 3]` has three elements for an `i` of any type, unless the sum wraps.
    ideal = _unwrapped(b, high) - _unwrapped(b, low)
    if len(ideal.atoms) < len(Polynomial.of(count).atoms) and all(abs(n) < 1 << 62 for n in ideal.terms.values()):
        valid, count = ctx.all(valid, b.prim("eq", count, ideal.build(b))), ideal.build(b)
    rule = "0 <= stop <= start < length" if backwards else "0 <= start <= stop <= length"
    cause = f"the slice is out of range: it needs {rule}"
    if valid is not b.true and count.free != valid.free:
        # A Map's result has this size, so the part of the check that all its elements share must stand alone.
        ctx.require(at_most(b, b.zero, count), cause)
    ctx.require(valid, cause, ONLY_LITERALS_WRAP)
    return b.zero if count.op == "const" and count.attr < 0 else count


def sliced(
    ctx: BuildContext, x: Value, axis: int, start: Value | None, stop: Value | None, step: Value | None
) -> Value:
    b, length = ctx.b, shape_of(x)[axis]
    stride = whole_number(step, "a slice's step") if step else 1
    if not 0 < abs(stride) < 1 << 62:
        raise Refusal(f"a slice's step cannot be {stride}")
    if not (start or stop) and stride == 1:
        return x

    def bound(value: Value, what: str) -> Node:
        integer(ctx, value, what)
        return position(ctx, value, length, what)

    ends = (b.zero, length) if stride > 0 else (normal(b, b.prim("sub", length, b.one)), b.const(-1))
    first = bound(start, "the start") if start else ends[0]
    count = _span(ctx, first, bound(stop, "the stop") if stop else ends[1], length, stride < 0)
    apart, origin = b.const(abs(stride)), widened(b, first)
    if apart is not b.one:
        count = b.prim("floordiv", normal(b, b.prim("add", count, b.const(abs(stride) - 1))), apart)

    def source(index: Node) -> Node:
        offset = index if apart is b.one else b.prim("mul", index, apart)
        return (
            b.prim("sub", origin, offset)
            if stride < 0
            else offset
            if origin is b.zero
            else b.prim("add", origin, offset)
        )

    return remapped(ctx, x, axis, count, source, origin)


@operator(
    "arrays",
    "slice x start stop",
    "x[start:stop] along the first axis. It needs 0 <= start <= stop <= len(x). A negative literal counts "
    "from the end.",
)
def _slice(ctx: BuildContext, x: Value, start: Value, stop: Value) -> Value:
    return _subscript(ctx, x, Text("_:_"), start, stop)


def _taken(ctx: BuildContext, x: Value, indices: dict[int, Value], in_place: bool) -> Value:
    """`x` indexed along those axes. The indices' own axes take the place of the first, or else lead the result."""
    shape, axes = shape_of(x), list(indices)
    nodes = [position(ctx, indices[axis], shape[axis], "an index") for axis in axes]
    if not in_place:
        x = permuted(ctx, x, [*axes, *(axis for axis in range(axes[-1]) if axis not in indices)])
    return gathered(ctx, x, nodes, axes[0] if in_place else 0)


def pattern_items(pattern: str) -> list[str] | None:
    """None if it is not the pattern of a subscript."""
    items = pattern.replace(" ", "").split(",")
    return items if all(map(_ITEM.fullmatch, items)) else None


def _items(pattern: Value, args: Sequence[Value]) -> list[tuple[str, list[Value | None]]]:
    """Each item of the pattern, with its index or its three bounds."""
    items = pattern_items(pattern.value) if isinstance(pattern, Text) else None
    if items is None:
        raise Refusal('the pattern must be a subscript with _ for each index or bound, such as ":, _:_, None"')
    if items.count("...") > 1:
        raise Refusal("a subscript can have only one `...`")
    if (holes := sum(item.count(HOLE) for item in items)) != len(args):
        raise Refusal(f"the pattern has {holes} places for indices and bounds, but is given {len(args)}")
    supply = iter(args)
    return [(item, [next(supply) if part == HOLE else None for part in f"{item}::".split(":")[:3]]) for item in items]


@operator(
    "arrays",
    "subscript x pattern index?...",
    'Any subscript. The pattern has _ for each further argument: x[:, 1:k] is subscript(x, ":, _:_", 1, k).',
)
def _subscript(ctx: BuildContext, x: Value, pattern: Value, *args: Value | None) -> Value:
    items = _items(pattern, [arg for arg in args if arg is not None])
    if isinstance(x, Struct) and x.is_tuple and not x.rank and len(items) == 1 and ":" in items[0][0]:
        return _tuple_slice(x, items[0][1])
    whole, rank = x, len(shape_of(data(x, "what is indexed")))
    named = sum(item not in ("None", "...") for item, _ in items)
    parts: list[Value] = []  # indices past the last axis, which pick a part of each tuple or record
    while named > rank and isinstance(x, Struct) and (index := items[-1][1][0]) and items[-1][0] == HOLE:
        parts, items, named = [index, *parts], items[:-1], named - 1
    if named > rank:
        raise too_many_indices(x, named + len(parts))
    axis, new_axes, indices = 0, list[int](), dict[int, Value]()
    for item, (first, *bounds) in items:
        if item == "None":
            new_axes.append(axis)
        elif item == HOLE and first:
            indices[axis] = first
        elif item != "...":
            x = sliced(ctx, x, axis - len(new_axes), first, *bounds)
        axis += rank - named if item == "..." else 1
    x = with_new_axes(ctx, x, new_axes)
    if indices:
        places = [place for place, (item, _) in enumerate(items) if item == HOLE]
        x = _taken(ctx, x, indices, places[-1] - places[0] < len(places))
    outer = len(shape_of(x))
    for index in parts:
        if isinstance(x, Struct) and x.rank == outer:
            x = tuple_part(ctx, x, index)
        elif len(shape_of(x)) > outer:
            x = _taken(ctx, x, {outer: index}, True)
        else:
            raise too_many_indices(whole, named + len(parts))
    return x


def _tuple_slice(whole: Struct, bounds: Sequence[Value | None]) -> Value:
    what = f"a bound of a slice of {describe(whole)}"
    start, stop, step = (None if bound is None else whole_number(bound, what) for bound in bounds)
    if step == 0 or not (items := whole.items[start:stop:step]):
        raise Refusal(f"this slice of {describe(whole)} has no part, and an empty tuple has no type")
    return struct(items)


def along(ctx: BuildContext, x: Value, axis: Value | None) -> tuple[Value, int]:
    """The array and the axis that NumPy works along: with None, the only axis of the flattened array."""
    if axis is None:
        return flattened(ctx, x), 0
    return x, axis_number(axis, len(array_shape(x, "the operand")))


@operator("arrays", "take x indices axis?", "The elements at those indices along an axis, or of the flattened array.")
def _take(ctx: BuildContext, x: Value, indices: Value, axis: Value | None) -> Value:
    x, place = along(ctx, x, axis)
    return _taken(ctx, x, {place: indices}, True)


@operator(
    "arrays",
    "take_along_axis x indices axis=-1",
    "Each row along the axis, read at its own row of indices, such as argsort gives. The other axes broadcast.",
)
def _take_along_axis(ctx: BuildContext, x: Value, indices: Value, axis: Value | None) -> Value:
    b, (x, place) = ctx.b, along(ctx, x, axis)
    shape = shape_of(x)
    if len(shape_of(indices)) != len(shape):
        raise unfit(indices, f"the indices must have as many axes as {describe(x)}", "Add an axis, as in i[:, None].")

    def counting(axis: int) -> Node:
        at = loop_vars(b, tuple(n if other == axis else b.one for other, n in enumerate(shape)), ())
        return b.tabulate(at, at[axis])

    chosen = position(ctx, indices, shape[place], "an index")
    return gathered(ctx, x, [chosen if axis == place else counting(axis) for axis in range(len(shape))])
