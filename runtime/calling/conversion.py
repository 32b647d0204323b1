"""Reads lists and other libraries' arrays as NumPy's, or refuses what that would misread."""

import contextlib
import sys
from collections import UserList, deque
from collections.abc import Sequence
from itertools import chain
from operator import countOf
from typing import Any

import numpy as np

from ikun.emit.host import checks
from ikun.model.errors import RunError
from ikun.model.ir.fitting import fitted
from ikun.model.ir.primitives import Array, stored_dtype
from ikun.model.ir.scalars import BOOL, Scalar

LISTS = (list, tuple, range, deque, UserList)
_DLPACK_CPU = 1


def as_array(name: str, value: Any, scalar: Scalar, rank: int) -> Array:
    """An array of that type, in either byte order: a view of the value's memory wherever there can be one."""
    if type(value) is not np.ndarray:
        value = (
            _from_list(name, value, scalar, rank) if isinstance(value, LISTS) else _from_library(name, value, scalar)
        )
    dtype = stored_dtype(scalar)
    if value.dtype != dtype and (value.dtype.isnative or value.dtype.newbyteorder() != dtype):
        raise checks.wrong_type(name, value.dtype, dtype.name)
    return value  # type: ignore[no-any-return]


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _from_library(name: str, value: Any, scalar: Scalar) -> Array:
    try:
        _refuse_missing_values(name, value)
        array = _from_torch(name, value, scalar) if is_tensor(value) else _from_protocols(value)
        _refuse_missing_values(name, array)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise RunError(f"input {name!r} cannot be read as a NumPy array, which this device needs: {error}") from None
    if not array.ndim and array.dtype.kind in "OSU":  # NumPy wraps whatever it does not know
        mend = " (its toarray() is one)" if hasattr(value, "toarray") else ""
        raise checks.wrong_type(name, type(value).__name__ + mend, f"{scalar.numpy_name} in a dense array or a list")
    return np.asarray(array)


def _from_protocols(value: Any) -> Array:
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError):  # NumPy's DLPack knows no bfloat16, for one
            if not hasattr(value, "__array__") or value.__dlpack_device__()[0] != _DLPACK_CPU:
                raise
    array: Array = np.asanyarray(value)
    return array


def _from_torch(name: str, tensor: Any, scalar: Scalar) -> Array:
    """Not by DLPack, which drops the sign of a lazily negated tensor."""
    torch = sys.modules["torch"]
    if str(tensor.dtype) != f"torch.{scalar.numpy_name}":
        raise checks.wrong_type(name, tensor.dtype, scalar.numpy_name)
    tensor = tensor.detach().resolve_neg()
    if scalar.needs_ml_dtypes:
        tensor = tensor.view(getattr(torch, f"int{scalar.bits}"))
    return tensor.numpy().view(stored_dtype(scalar))  # type: ignore[no-any-return]


def _refuse_missing_values(name: str, value: Any) -> None:
    """NumPy's conversion would show what lies under a mask, and makes NaN of pandas's NA and Arrow's nulls."""
    counts = (getattr(part, "null_count", 0) for part in (value, *getattr(value, "itercolumns", tuple)()))
    has_nulls = any(isinstance(n := count() if callable(count) else count, int) and n for count in counts)
    dtypes = getattr(value, "dtypes", ())
    is_nullable = any(hasattr(dtype, "na_value") for dtype in np.ravel([getattr(value, "dtype", dtypes)]))
    if checks.is_masked(value) or has_nulls or (is_nullable and np.any(value.isna())):
        raise checks.missing_values(name)


def _from_list(name: str, value: Sequence[Any], scalar: Scalar, rank: int) -> Array:
    """Its numbers take the input's type, as literals would. No step runs Python code for each of them."""
    items, shape = value, [len(value)]
    while (kinds := _kinds(items)) and not all(issubclass(kind, int | float | np.generic) for kind in kinds):
        if len(shape) == rank or not any(issubclass(kind, LISTS) or hasattr(kind, "__len__") for kind in kinds):
            break
        if not all(issubclass(kind, LISTS) for kind in kinds):
            rows = [_row(name, item, scalar, rank - len(shape)) for item in items]
            _require_alike(name, {row.shape for row in rows}, "shapes")
            return np.array(rows, stored_dtype(scalar)).reshape(*shape, *rows[0].shape)
        _require_alike(name, set(map(len, items)), "lengths")
        shape.append(len(items[0]))
        items = list(chain.from_iterable(items))
    return _numbers(name, items, kinds, scalar).reshape(shape)


def _kinds(items: Sequence[Any]) -> set[type]:
    """Counting one type takes under half as long as filling a set."""
    is_uniform = items and countOf(map(type, items), type(items[0])) == len(items)
    return {type(items[0])} if is_uniform else set(map(type, items))


def _row(name: str, item: Any, scalar: Scalar, rank: int) -> Array:
    """An array in a list counts as the list of its numbers."""
    if isinstance(item, np.ndarray) and item.ndim and item.dtype != stored_dtype(scalar):
        _refuse_missing_values(name, item)
        item = item.tolist()
    return np.zeros(()) if isinstance(item, int | float) else as_array(name, item, scalar, rank)


def _require_alike(name: str, found: set[Any], what: str) -> None:
    if len(found) > 1:
        first, second, *_ = sorted(found)
        raise RunError(f"input {name!r} is ragged: it has rows of the {what} {first} and {second}")


def _numbers(name: str, items: Sequence[Any], kinds: set[type], scalar: Scalar) -> Array:
    dtype = stored_dtype(scalar)
    plain = {bool} if scalar is BOOL else {int, float, np.float64} if scalar.is_float else {int}
    if kinds <= {dtype.type, *plain}:
        with contextlib.suppress(OverflowError, ValueError):  # the slow way names the cause
            if scalar.is_float:
                return fitted(np.fromiter(items, np.float64, len(items)), scalar)
            return np.fromiter(items, dtype, len(items))
    if any(issubclass(kind, LISTS) for kind in kinds):
        raise RunError(f"input {name!r} is ragged, or has more axes than its type: a list stands for a number")
    return np.array([checks.number(name, item, dtype.name) for item in items], dtype)
