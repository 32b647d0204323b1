"""The calling convention for NumPy arrays and Python numbers, on every device."""

import functools
import itertools
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ikun.emit.host import checks
from ikun.emit.launchers.interface import field_name, keys_at, storage
from ikun.lowering.plan import Record
from ikun.model.errors import RunError, did_you_mean
from ikun.model.ir import structured
from ikun.model.ir.scalars import Scalar
from ikun.model.ir.signature import Field, Parameter
from ikun.runtime.calling.conversion import LISTS, as_array, is_tensor

Array = NDArray[Any]


def in_order(inputs: Mapping[str, Any], names: Sequence[str], unused: Collection[str]) -> list[Any]:
    """The value of each of `names`. The graph's `unused` inputs may be given too."""
    problems = []
    missing = [name for name in names if name not in inputs]
    for name in inputs:
        if name not in names and name not in unused:
            likely = did_you_mean(name, missing)
            problems.append(f"there is no input {name!r}" + (f" (did you mean {likely!r}?)" if likely else ""))
    problems += [f"input {name!r} is missing" for name in missing]
    if problems:
        raise RunError("; ".join(problems))
    return [inputs[name] for name in names]


def fields_of(parameter: Parameter, value: Any) -> list[Any]:
    """An input's fields, with their types checked: each an array of any strides, or if it has no axes a number."""
    fields = []
    for field in parameter.fields:
        part = _column(parameter, field, value, parameter.rank) if field.path else value
        name = field_name(parameter, field)
        if not field.shape:
            fields.append(checks.number(name, part, field.dtype.numpy_name))
            continue
        fields.append(as_array(name, part, field.dtype, len(field.shape)))
        if parameter.owned:
            _claim(name, part, fields[-1], field)
    return fields


def _column(parameter: Parameter, field: Field, value: Any, axes: int) -> Any:
    """One field of records with so many axes. As in NumPy, a list or a tuple along an axis holds whole records."""
    if axes and isinstance(value, LISTS) and not hasattr(value, "_fields"):
        return [_column(parameter, field, row, axes - 1) for row in _rows(parameter, value)]
    for depth, key in enumerate(field.path):
        keys = keys_at(parameter, field.path[:depth])
        # A signature does not tell an inner record of arrays from an inner array of records.
        has_axes = axes or len(field.shape) > parameter.rank
        if depth and has_axes and type(value) is tuple and all(isinstance(item, tuple) for item in value):
            raise _rows_or_columns(parameter)
        value = checks.member(parameter.name, value, key, keys)
    return value


def _rows(parameter: Parameter, value: Sequence[Any]) -> Sequence[Any]:
    if any(hasattr(row, "shape") and not getattr(getattr(row, "dtype", None), "names", None) for row in value):
        raise _rows_or_columns(parameter)
    return value


def _rows_or_columns(parameter: Parameter) -> RunError:
    mend = "Give a structured array, or a dict with an array for each field"
    return RunError(f"input {parameter.name!r} has a tuple or list that could hold records or columns. {mend}")


def _claim(name: str, value: Any, array: Array, field: Field) -> None:
    """Refuses an Owned input whose caller would not see what is written to `array`."""
    if not array.size:
        return
    if array is not value and as_array(name, value, field.dtype, array.ndim).ctypes.data != array.ctypes.data:
        problem = f"an array that can be written in place, and this {type(value).__name__} can only be copied"
    elif not array.flags.writeable:
        problem = "writable"
    elif _overlaps_itself(array):
        problem = "an array with its own memory for each element, not a broadcast or overlapping view"
    else:
        if array is not value and is_tensor(value):
            sys.modules["torch"].autograd.graph.increment_version(value)  # so that autograd notices the write
        return
    raise RunError(f"input {name!r} is Owned, so it must be {problem}")


def _overlaps_itself(array: Array) -> bool:
    """Two elements that overlap differ first on some axis, and by symmetry one of them may be at 0 up to there."""
    if array.flags.forc:
        return False
    starts = (array[(0,) * axis] for axis in range(array.ndim))
    return any(_overlap(start[:1], start[1:]) for start in starts)


def _overlap(first: Array, second: Array) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=100_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def check_apart(owned: Sequence[tuple[str, Array]]) -> None:
    """Refuses named fields of Owned inputs that share memory: one result would replace the other."""
    for (name, field), (other_name, other) in itertools.combinations(owned, 2):
        if _overlap(field, other):
            raise RunError(f"inputs {name!r} and {other_name!r} are both Owned, so they must not share memory")


def canonical(field: Array) -> Array:
    """With every true byte as 1. NumPy takes any but 0 for true, and Pillow gives 255; kernels add up the bytes."""
    if field.dtype.kind == "b" and field.view(np.uint8).max(initial=0) > 1:
        return np.asarray(field.view(np.uint8) != 0)
    return field


@functools.cache
def record_dtype(record: Record) -> np.dtype[Any]:
    formats = [dtype.numpy_name for _, dtype in record.fields]
    names = [f"f{index}" for index in range(len(formats))]
    return np.dtype({"names": names, "formats": formats, "offsets": record.offsets, "itemsize": record.bytes})


def to_buffers(value: Any, fields: Sequence[Array], elements: Sequence[Scalar | Record]) -> list[Array]:
    """An input's array fields as flat, contiguous buffers of `elements`, with no copy where they already are so."""
    fields = [canonical(field) for field in fields]
    if not elements or not isinstance(elements[0], Record):
        return [_flat(field, storage(element)[0]) for field, element in zip(fields, elements)]
    dtype = record_dtype(elements[0])
    if not _has_layout(value, fields, dtype):
        value = np.zeros(fields[0].shape, dtype)
        for index, field in enumerate(fields):
            value[f"f{index}"] = field
    return [np.asarray(value).reshape(-1).view(storage(elements[0])[0])]


def _flat(array: Array, dtype: str) -> Array:
    flat = np.asarray(array, dtype).ravel()
    return flat if flat.flags.aligned else flat.copy()


def _has_layout(value: Any, fields: Sequence[Array], dtype: np.dtype[Any]) -> bool:
    if not isinstance(value, np.ndarray) or not value.flags.c_contiguous or value.itemsize != dtype.itemsize:
        return False
    start, alignment = value.ctypes.data, max(field.itemsize for field in fields)
    return start % alignment == 0 and all(
        field.shape == value.shape and field.dtype.isnative and field.ctypes.data - start == offset
        for field, (_, offset, *_) in zip(fields, (dtype.fields or {}).values())
    )


def from_buffers(buffers: Sequence[Array], shapes: Sequence[Sequence[int]], element: Scalar | Record) -> list[Array]:
    """An output's fields, as views of the start of its flat buffers."""
    if isinstance(element, Record):
        records = shaped(buffers[0].view(record_dtype(element)), shapes[0])
        return [records[name] for name in records.dtype.names or ()]
    return list(map(shaped, buffers, shapes))


def shaped(buffer: Array, shape: Sequence[int]) -> Array:
    """The start of a flat buffer."""
    count = math.prod(shape)
    return buffer[:count].reshape(shape) if count else structured.empty(shape, buffer.dtype)


def packed_dtype(parameter: Parameter, element: Scalar | Record) -> np.dtype[Any] | None:
    """The dtype that `assemble` would give, if a buffer of such records needs no copy to have it."""
    if not isinstance(element, Record) or any(len(field.shape) > parameter.rank for field in parameter.fields):
        return None
    dtype = assemble(parameter, [np.empty((0,) * parameter.rank, f.dtype.numpy_name) for f in parameter.fields]).dtype
    return dtype if dtype.itemsize == element.bytes else None


def assemble(parameter: Parameter, fields: Sequence[Array]) -> Array:
    """One array from its fields: structured, if they are a record's or a tuple's."""
    if not parameter.fields[0].path:
        return fields[0]
    return structured.assemble({field.path: values for field, values in zip(parameter.fields, fields)}, parameter.rank)


def store(fields: Sequence[Array], values: Sequence[Array]) -> None:
    """Leaves an Owned output's values in the input's fields, unless they were computed there."""
    for field, value in zip(fields, values):
        if field.ctypes.data != value.ctypes.data or field.strides != value.strides:
            field[...] = value
