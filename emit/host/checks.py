"""Checks of arguments that are the same for every array library."""

import math
import struct
from collections.abc import Sequence
from typing import Any

from ikun.model.errors import RunError

_INTEGER_RANGES = {
    **{f"int{bits}": range(-(1 << bits - 1), 1 << bits - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": range(1 << bits) for bits in (8, 16, 32, 64)},
}
_FLOAT_FORMATS = {"float16": struct.Struct("<e"), "float32": struct.Struct("<f"), "float64": struct.Struct("<d")}
# The bits of the fraction, the least exponent and the largest value.
_FLOAT8_FORMATS = {"float8_e4m3fn": (3, -6, 448), "float8_e5m2": (2, -14, 57344)}


def wrong_type(name: str, given: object, wanted: str) -> RunError:
    return RunError(f"input {name!r} must be {wanted}, not {given}")


def wrong_shape(
    name: str, given: Sequence[int], declared: str, wanted: object = None, since: str = "", fixed: str = ""
) -> RunError:
    needs = "" if wanted is None else f", which is {wanted}{since and ': '}{since}"
    needs += f". The kernel is built for {fixed}" * bool(fixed)
    return RunError(f"input {name!r} has shape {tuple(given)}, but must have shape {declared}{needs}")


def missing_values(name: str) -> RunError:
    return RunError(f"input {name!r} has masked or missing values, which a kernel cannot skip. Fill or drop them first")


def is_masked(value: Any) -> bool:
    mask = getattr(value, "mask", None)
    return str(getattr(mask, "dtype", "")) == "bool" and bool(mask.any())  # type: ignore[union-attr]


def number(name: str, value: Any, dtype: str) -> Any:
    """`value` as a Python number that a scalar of `dtype` holds. An array with no axes must have that very type."""
    if not isinstance(value, (int, float)):
        if is_masked(value):
            raise missing_values(name)
        if getattr(value, "shape", None) != () or not hasattr(value, "dtype"):
            given = f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
            raise wrong_type(name, given, f"one {dtype}")
        if str(getattr(value.dtype, "name", value.dtype)).rpartition(".")[2] != dtype:
            raise wrong_type(name, value.dtype, dtype)
        value = value.item()
    if isinstance(value, bool) != (dtype == "bool") or (isinstance(value, float) and dtype in _INTEGER_RANGES):
        raise wrong_type(name, repr(value), dtype)
    try:
        if layout := _FLOAT_FORMATS.get(dtype):
            return layout.unpack(layout.pack(float(value)))[0]
        if dtype == "bfloat16":
            return struct.unpack("<f", struct.pack("<I", bfloat16_bits(value) << 16))[0]
        if dtype in _FLOAT8_FORMATS:
            return _rounded_to_float8(float(value), dtype)
        if dtype == "bool" or int(value) in _INTEGER_RANGES[dtype]:
            return value
    except OverflowError:
        pass
    raise RunError(f"input {name!r} is out of range for {dtype}")


def bfloat16_bits(value: float) -> int:
    if math.isfinite(value) and value:
        unit = 2.0 ** max(math.frexp(value)[1] - 8, -133)
        value = math.copysign(round(value / unit) * unit, value)
    return int.from_bytes(struct.pack("<f", value)[2:], "little")


def _rounded_to_float8(value: float, dtype: str) -> float:
    fraction_bits, least, largest = _FLOAT8_FORMATS[dtype]
    if math.isnan(value) or (math.isinf(value) and dtype == "float8_e5m2"):
        return value
    unit = 2.0 ** (max(math.frexp(value)[1] - 1, least) - fraction_bits)
    if abs(rounded := round(value / unit) * unit) > largest:
        raise OverflowError
    return math.copysign(rounded, value)


def float8_bits(value: float, dtype: str) -> int:
    fraction_bits, least, _ = _FLOAT8_FORMATS[dtype]
    size, sign = abs(_rounded_to_float8(value, dtype)), 0x80 * (math.copysign(1, value) < 0)
    if not math.isfinite(size):
        return 0x7F if math.isnan(size) else sign | 0x7C
    exponent = math.frexp(max(size, 2.0**least))[1] - 1
    return sign | ((exponent - least << fraction_bits) + int(math.ldexp(size, fraction_bits - exponent)))


def member(name: str, value: Any, key: str, keys: Sequence[str]) -> Any:
    """One field of a record or tuple with the fields `keys`: by name from whatever has names, else by place."""
    if isinstance(value, tuple) and not set(keys).isdisjoint(getattr(value, "_fields", ())):
        value = dict(zip(value._fields, value))  # type: ignore[attr-defined]
    given = tuple(value.keys()) if hasattr(value, "keys") else getattr(getattr(value, "dtype", None), "names", None)
    if isinstance(value, tuple) and len(value) == len(keys):
        return value[keys.index(key)]
    if given is None and getattr(value, "shape", None) == (len(keys),):
        return value[keys.index(key)]
    if set(given or ()) != set(keys):
        has = f"one with {', '.join(map(repr, given))}" if given else getattr(value, "dtype", type(value).__name__)
        has = f"a tuple of {len(value)}" if isinstance(value, tuple) else has
        raise wrong_type(name, has, f"a record with the fields {', '.join(map(repr, keys))}")
    return value[key]


def without_field_axis(name: str, shape: Sequence[int], fields: int) -> Sequence[int]:
    if tuple(shape[-1:]) != (fields,):
        raise RunError(
            f"input {name!r} has shape {tuple(shape)}, but its last axis must hold a record's {fields} fields"
        )
    return tuple(shape[:-1])
