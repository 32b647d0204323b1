"""What both front ends write in the same way: casts, constants, subscripts, folds and updates."""

import math
from collections.abc import Sequence
from typing import Any

from ikun.model.errors import GraphError
from ikun.model.importing.recording import Size, Value, example_size, node, op, same_size, size
from ikun.model.ir.node import walk
from ikun.model.ir.scalars import BOOL, F32, I64, Scalar

MOST_LISTED = 1024  # elements of a constant array that a Formula may spell out


def cast(x: Any, dtype: Scalar) -> Value:
    """A value, a number or a list of numbers as a value of that type."""
    return x if isinstance(x, Value) and x.dtype is dtype else op(f"{dtype}({{}})", x)


def operand(x: Any, dtype: Scalar) -> Any:
    """As `cast`, but a number stays a literal: it takes the type that it meets."""
    if isinstance(x, bool | int | float):
        return bool(x) if dtype is BOOL else x if dtype.is_float and not isinstance(x, bool) else int(x)
    return None if x is None else cast(x, dtype)


def widened(x: Any) -> Any:
    """A half float as `f32`."""
    return op("promote({})", x) if isinstance(x, Value) and x.dtype.is_half else x


def elementwise(text: str, operands: Sequence[Any], dtype: Scalar, result: Scalar | None = None) -> Value:
    """`text` computed in `dtype`, or in `f32` where a half float could not hold one of the scalars."""
    if dtype.is_half and not all(_fits(each, dtype) for each in operands):
        return op(text, *(operand(widened(each), F32) for each in operands), dtype=result or dtype)
    given = [operand(each, dtype) for each in operands]
    if not any(isinstance(each, Value) for each in given):
        given[0] = cast(given[0], dtype)
    return op(text, *given, dtype=result or dtype)


def _fits(x: Any, half: Scalar) -> bool:
    assert half.format
    if isinstance(x, Value):
        return bool(x.ndim) or x.dtype is half
    return not x or not math.isfinite(x) or 2.0**half.format.least_exponent <= abs(x) <= half.format.largest


def full(shape: Sequence[Size], value: Any, dtype: Scalar) -> Value:
    value = cast(operand(value, dtype), dtype)
    return op("full({}, {})", tuple(shape), value) if shape and not value.ndim else broadcast(value, shape)


def same_shape(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(same_size, first, second))


def broadcast(x: Value, shape: Sequence[Size]) -> Value:
    return x if same_shape(x.shape, shape) else op("broadcast_to({}, {})", x, tuple(shape))


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    if same_shape(x.shape, shape):
        return x
    return op("{}.reshape(" + "{}, " * len(shape) + ")", x, *shape) if shape else op("{}.reshape(1)[0]", x)


def permute(x: Value, axes: Sequence[int]) -> Value:
    axes = [axis % x.ndim for axis in axes]
    moved = [place for place, axis in enumerate(axes) if place != axis]
    if moved == [x.ndim - 2, x.ndim - 1]:
        return op("{}.T" if x.ndim == 2 else "{}.mT", x)
    if len(moved) == 2:
        return op("{}.swapaxes({}, {})", x, *moved)
    return op("permute({}" + ", {}" * len(axes) + ")", x, *axes) if moved else x


def moved(x: Value, source: int, destination: int) -> Value:
    return x if (source - destination) % x.ndim == 0 else op("moveaxis({}, {}, {})", x, source, destination)


def count(shape: Sequence[Size]) -> Size:
    return size(" * ".join(["{}"] * len(shape)) or "1", *shape)


def subscript(x: Value, items: Sequence[Any]) -> Value:
    """`x[items]`, whose items are Python's: slices, None, `...`, numbers and values."""
    texts, operands = [], []
    for item in items:
        if isinstance(item, slice):
            bounds = (item.start, item.stop, item.step)
            texts.append(":".join("" if bound is None else "{}" for bound in bounds).removesuffix(":"))
            operands += [bound for bound in bounds if bound is not None]
        else:
            texts.append("..." if item is ... else "{}")
            operands += [] if item is ... else [item]
    while texts[-1:] == [":"] and "..." not in texts:
        texts.pop()
    return x if set(texts) <= {":", "..."} else op(f"{{}}[{', '.join(texts)}]", x, *operands)


def along(x: Value, axis: int, item: Any) -> Value:
    """`x` with one axis subscripted."""
    axis %= x.ndim
    if axis == x.ndim - 1 and axis > 1:
        return subscript(x, [..., item])
    return subscript(x, [*[slice(None)] * axis, item])


def clamped(part: slice, length: Size) -> slice:
    """Python cuts a slice's bounds off at the ends of the axis, and a Formula does not. Numbers can be cut now."""
    bounds = (part.start, part.stop, part.step)
    step = None if part.step == 1 else part.step
    if isinstance(length, Value) or any(isinstance(bound, Value) for bound in bounds):
        if (step or 1) < 0:
            return part
        if isinstance(part.start, int) and isinstance(part.stop, int) and (part.start < 0) == (part.stop < 0):
            part = slice(0, 0) if part.start >= part.stop else part
        return slice(None if part.start == 0 else _within(part.start, length), _within(part.stop, length), step)
    taken = range(length)[part]
    if not taken:
        return slice(0, 0)
    first, last = (0, length) if taken.step > 0 else (length - 1, -1)
    return slice(None if taken.start == first else taken.start, None if taken.stop == last else taken.stop, step)


def _within(bound: Any, length: Size) -> Any:
    """A bound that is past an end in the code's examples is cut off for all sizes."""
    at, most = bound and example_size(bound), example_size(length)
    if not at or most is None or 0 < at <= most or (isinstance(bound, int) and -most <= at < 0):
        return bound
    return size("min({}, {})" if at > 0 else "max({} + {}, 0)", bound, length)


def fold(name: str, x: Value, axes: int | Sequence[int] | None, keepdims: bool = False, more: str = "") -> Value:
    """One of the language's folds. None folds all axes. `more` has further keywords."""
    if not x.ndim or axes in ((), []):
        return op(f"{name}({{}}[..., None], axis=-1{more})", x)
    axis = axes if axes is None or isinstance(axes, int) else axes[0] if len(axes) == 1 else tuple(axes)
    return op(f"{name}({{}}, axis={{}}{', keepdims=True' * bool(keepdims)}{more})", x, axis)


def positions(mask: Value) -> list[Value]:
    """For each axis, the indices at which the mask holds."""
    flat = mask if mask.ndim == 1 else op("ravel({})", mask)
    found = op("filter(lambda i: {}[i], arange({}))", flat, flat.shape[0], hint="positions")
    indices = []
    for length in mask.shape[:0:-1]:
        indices.append(op("{} % {}", found, length))
        found = op("{} // {}", found, length)
    return [found, *reversed(indices)]


def plain_indices(x: Value, items: Sequence[Any]) -> list[Any]:
    """A subscript's items as a Formula takes them: a mask as indices, and none that counts from the end."""
    plain: list[Any] = []
    for item in items:
        if isinstance(item, Value) and item.dtype is BOOL:
            plain += positions(item)
        elif isinstance(item, Value) and _may_be_negative(item):
            length = x.shape[sum(each is not None for each in plain)]
            plain.append(op("where({0} < 0, {0} + {1}, {0})", cast(item, I64), length))
        else:
            plain.append(item)
    return plain


def _may_be_negative(index: Value) -> bool:
    """By its own arithmetic. A negative index that is read from an input stops the run."""
    parts = (part for part in walk([index.typed]) if part.dtype.family == "signed")
    return any(part.op in ("sub", "neg") or (part.op == "const" and part.attr < 0) for part in parts)


def tiled(x: Value, repeats: Sequence[Size]) -> Value:
    """Whole copies of `x` side by side, that many along each of the last axes."""
    rank = max(x.ndim, len(repeats))
    sizes, repeats = [*[1] * (rank - x.ndim), *x.shape], [*[1] * (rank - len(repeats)), *repeats]
    if all(times == 1 or length == 1 for times, length in zip(repeats, sizes)):
        return broadcast(x, [count(pair) for pair in zip(repeats, sizes)])
    apart = reshape(x, [n for length in sizes for n in (1, length)])
    copies = broadcast(apart, [n for pair in zip(repeats, sizes) for n in pair])
    return reshape(copies, [count(pair) for pair in zip(repeats, sizes)])


def windows(x: Value, axis: int, taps: Size, step: int = 1) -> Value:
    """Each window along an axis. The elements of a window are a new last axis."""
    starts = op(
        "arange({}) * {}" if step > 1 else "arange({})", size("({} - {}) // {} + 1", x.shape[axis], taps, step), step
    )
    taken = along(x, axis, op("{}[:, None] + arange({})", starts, taps))
    return moved(taken, axis % x.ndim + 1, -1)


def diagonal(x: Value, offset: int, first: int, second: int) -> Value:
    """The diagonal of two axes, as the last axis."""
    x = permute(
        x, [*(axis for axis in range(x.ndim) if (axis - first) % x.ndim and (axis - second) % x.ndim), first, second]
    )
    rows, columns = (size("{} - {}", n, max(by, 0)) for n, by in zip(x.shape[-2:], (-offset, offset)))
    index = op("arange({})", rows if same_size(rows, columns) else size("min({}, {})", rows, columns))
    return subscript(x, [..., *(op("{} + {}", index, by) if by > 0 else index for by in (-offset, offset))])


def scattered(x: Value, indices: Sequence[Any], new: Value, combine: str = "set") -> Value:
    """`x` with the elements or rows at those arrays of indices replaced or combined."""
    target = op("{}[" + "{}, " * len(indices) + "]" if len(indices) > 1 else "{}[{}]", x, *indices)
    update = node("StateUpdate", x, {"combine": combine}, target=target, value=cast(new, x.dtype))
    return node("WithConstraint", x, body=update, constraint=node("AtomicConstraint", None))


def with_slice(x: Value, axis: int, part: slice, new: Value) -> Value:
    """`x` with a slice along one axis replaced by an array of that slice's shape."""
    part, axis = clamped(part, x.shape[axis]), axis % x.ndim
    if part.step is not None:
        places = subscript(op("arange({})", x.shape[axis]), [part])
        return moved(scattered(moved(x, axis, 0), [places], moved(new, axis, 0)), 0, axis)
    pieces = [along(x, axis, slice(part.start))] if part.start is not None else []
    pieces += [new, along(x, axis, slice(part.stop, None))] if part.stop is not None else [new]
    return op("concatenate({}, {})", tuple(pieces), axis) if len(pieces) > 1 else new


def with_index(x: Value, axis: int, index: Size, new: Value) -> Value:
    """`x` with one index along an axis replaced by an array that lacks that axis."""
    stop = None if index == -1 else size("{} + 1", index)
    return with_slice(x, axis, slice(index, stop), op("expand_dims({}, {})", new, axis % x.ndim))


def updated(x: Value, items: Sequence[Any], new: Value, combine: str = "set") -> Value:
    """`x` after `x[items] = new`. The items are slices, indices, and masks or arrays of indices."""
    arrays = [axis for axis, item in enumerate(items) if isinstance(item, Value) and item.ndim]
    if arrays and items[arrays[0]].dtype is BOOL:
        axis, mask = arrays[0], items[arrays[0]]
        if combine == "set" and not new.ndim and all(item is mask or item == slice(None) for item in items):
            mask = subscript(mask, [..., *[None] * (x.ndim - axis - mask.ndim)])
            return op("where({}, {}, {})", mask, cast(new, x.dtype), x)
        return updated(x, plain_indices(x, items), new, combine)
    if not arrays and combine == "set":
        return _with_part(x, items, broadcast(cast(new, x.dtype), subscript(x, items).shape), 0)
    items = plain_indices(x, items)
    if not any(isinstance(item, slice) for item in items):
        return scattered(x, items, new, combine)
    # Each element's place in the flattened array, subscripted in the same way, says where its new value goes.
    places = subscript(reshape(op("arange({})", count(x.shape)), x.shape), items)
    return reshape(scattered(op("ravel({})", x), [places], new, combine), x.shape)


def _with_part(x: Value, items: Sequence[Any], new: Value, axis: int) -> Value:
    if not items:
        return new
    item, is_slice = items[0], isinstance(items[0], slice)
    if item is None:
        raise GraphError("a subscript that is assigned to cannot have None")
    inner = _with_part(along(x, axis, item), items[1:], new, axis + is_slice)
    return with_slice(x, axis, item, inner) if is_slice else with_index(x, axis, item, inner)
