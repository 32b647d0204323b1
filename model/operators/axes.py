"""NumPy's operators that move, add and drop axes."""

from ikun.model.language.build_context import BuildContext, Refusal
from ikun.model.language.values import Value, describe, size_text
from ikun.model.operators.arguments import axis_numbers, data, listed
from ikun.model.operators.arrays import flattened, permuted, remapped, viewed, with_new_axes
from ikun.model.operators.sizes import agree, array_shape, axis_number, normal, size
from ikun.model.operators.table import operator


@operator("arrays", "swapaxes x axis1 axis2", "Swaps two axes.")
def _swapaxes(ctx: BuildContext, x: Value, first: Value, second: Value) -> Value:
    order = list(range(len(array_shape(x, "the operand of swapaxes"))))
    i, j = axis_number(first, len(order)), axis_number(second, len(order))
    order[i], order[j] = j, i
    return permuted(ctx, x, order)


@operator("arrays", "moveaxis x source destination", "Moves an axis, or a tuple of them. The others keep their order.")
def _moveaxis(ctx: BuildContext, x: Value, source: Value, destination: Value) -> Value:
    rank = len(array_shape(x, "the operand of moveaxis"))
    old, new = axis_numbers(ctx, source, rank), axis_numbers(ctx, destination, rank)
    if len(old) != len(new):
        raise Refusal(f"moveaxis is given {len(old)} axes to move, and {len(new)} places for them")
    moved, others = dict(zip(new, old)), (axis for axis in range(rank) if axis not in old)
    return permuted(ctx, x, [moved[place] if place in moved else next(others) for place in range(rank)])


@operator("arrays", "expand_dims x axis", "A new axis of size 1 at that place in the result, or at each of a tuple.")
def _expand_dims(ctx: BuildContext, x: Value, axis: Value) -> Value:
    rank = len(array_shape(data(x, "the operand"), "the operand", 0)) + len(listed(ctx, axis, "the axis"))
    return with_new_axes(ctx, x, axis_numbers(ctx, axis, rank))


@operator("arrays", "squeeze x axis?", "Drops axes of size 1: those given, or else each whose size is written as 1.")
def _squeeze(ctx: BuildContext, x: Value, axis: Value | None) -> Value:
    b, shape = ctx.b, array_shape(data(x, "the operand of squeeze"), "the operand of squeeze", 0)
    dropped = [place for place in axis_numbers(ctx, axis, len(shape)) if axis or shape[place] is b.one]
    for length in (shape[place] for place in dropped if shape[place] is not b.one):
        if length.op == "const":
            raise Refusal(f"cannot squeeze an axis of size {size_text(length)} out of {describe(x)}")
        ctx.require(b.prim("eq", length, b.one), "the size of an axis to squeeze is not 1")
    kept = [place for place in range(len(shape)) if place not in dropped]
    return viewed(
        ctx,
        x,
        len(shape),
        tuple(shape[place] for place in kept),
        lambda at: [at[kept.index(place)] if place in kept else b.zero for place in range(len(shape))],
    )


@operator("arrays", "ravel x", "All the elements along one axis, in row-major order.")
def _ravel(ctx: BuildContext, x: Value) -> Value:
    return flattened(ctx, data(x, "the operand of ravel"))


@operator("arrays", "broadcast_to x shape", "x repeated along new leading axes, and along those of size 1.")
def _broadcast_to(ctx: BuildContext, x: Value, sizes: Value) -> Value:
    b, old = ctx.b, array_shape(data(x, "the operand of broadcast_to"), "the operand of broadcast_to", 0)
    shape = tuple(size(ctx, n) for n in listed(ctx, sizes, "the shape"))
    if len(old) > len(shape):
        raise Refusal(f"{describe(x)} has more axes than the {len(shape)} that it is broadcast to")
    new = len(shape) - len(old)
    for own, wanted in zip(old, shape[new:]):
        if own is not b.one:
            agree(ctx, [wanted, own], "the operand and the shape", [x])
    return viewed(ctx, x, len(old), shape, lambda at: [b.zero if n is b.one else i for n, i in zip(old, at[new:])])


@operator("arrays", "flip x axis?", "Reverses the order along an axis, a tuple of them, or else all.")
def _flip(ctx: BuildContext, x: Value, axis: Value | None) -> Value:
    b, shape = ctx.b, array_shape(data(x, "the operand of flip"), "the operand of flip", 0)

    def flipped(x: Value, place: int) -> Value:
        last = normal(b, b.prim("sub", shape[place], b.one))
        return remapped(ctx, x, place, shape[place], lambda index: b.prim("sub", last, index))

    for place in axis_numbers(ctx, axis, len(shape)):
        x = flipped(x, place)
    return x
