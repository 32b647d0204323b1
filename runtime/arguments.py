"""The calling convention for NumPy arrays and Python numbers, on every device."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ikun.emit.host import checks
from ikun.emit.launchers.python import field_name, keys_at, storage
from ikun.lowering.plan import Record
from ikun.model.errors import RunError, did_you_mean
from ikun.model.ir import structured
from ikun.model.ir.scalars import Scalar
from ikun.model.ir.signature import Parameter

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
        part = value
        for depth, key in enumerate(field.path):
            part = checks.member(parameter.name, part, key, keys_at(parameter, field.path[:depth]))
        name, dtype = field_name(parameter, field), field.dtype.numpy_name
        fields.append(_array(name, part, dtype) if field.shape else checks.number(name, part, dtype))
    if parameter.owned and not all(f.flags.writeable for f in fields if isinstance(f, np.ndarray)):
        raise RunError(f"input {parameter.name!r} is Owned, so it must be writable")
    return fields


def _array(name: str, value: Any, dtype: str) -> Array:
    if type(value) is not np.ndarray:
        value = _as_numpy(name, value, dtype)
    if value.dtype != dtype and value.dtype.newbyteorder() != dtype:
        raise checks.wrong_type(name, value.dtype, dtype)
    return value  # type: ignore[no-any-return]


def _as_numpy(name: str, value: Any, dtype: str) -> Array:
    try:
        if isinstance(value, (list, tuple)):  # its numbers take the input's type, as a literal would
            numbers = np.array(value, object)
            return np.array([checks.number(name, item, dtype) for item in numbers.flat], dtype).reshape(numbers.shape)
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise RunError(f"input {name!r} cannot be read as a NumPy array, which this device needs: {error}") from None


@functools.cache
def record_dtype(record: Record) -> np.dtype[Any]:
    formats = [dtype.numpy_name for _, dtype in record.fields]
    names = [f"f{index}" for index in range(len(formats))]
    return np.dtype({"names": names, "formats": formats, "offsets": record.offsets, "itemsize": record.bytes})


def to_buffers(value: Any, fields: Sequence[Array], elements: Sequence[Scalar | Record]) -> list[Array]:
    """An input's array fields as flat, contiguous buffers of `elements`, with no copy where they already are so."""
    if not elements or not isinstance(elements[0], Record):
        return [_flat(field, storage(element)[0]) for field, element in zip(fields, elements)]
    dtype = record_dtype(elements[0])
    if not _has_layout(value, fields, dtype):
        value = np.zeros(fields[0].shape, dtype)
        for index, field in enumerate(fields):
            value[f"f{index}"] = field
    return [value.reshape(-1).view(storage(elements[0])[0])]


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
