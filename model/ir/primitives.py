"""What each scalar primitive of array IR means, on NumPy arrays. The evaluator and the constant folder share it."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ikun.model.ir.scalars import BOOL, Number, Scalar

Array = NDArray[Any]


@cache
def stored_dtype(scalar: Scalar) -> np.dtype[Any]:
    if scalar.needs_ml_dtypes:
        import ml_dtypes  # noqa: F401  (it teaches NumPy the name)
    return np.dtype(scalar.numpy_name)


@cache
def working_dtype(scalar: Scalar) -> np.dtype[Any]:
    return stored_dtype(scalar.working)


def _unsigned(a: Array) -> Array:
    return a.astype(f"u{a.itemsize}")


def _div(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0)))


def _pow(a: Array, b: Array) -> Any:
    if a.dtype.kind != "i":
        return np.power(a, b + np.zeros_like(a))  # for one exponent of 0.5 NumPy takes sqrt, which differs at -inf
    inverse = np.where(abs(a) == 1, np.power(a, b & 1), 0)
    return np.where(b < 0, inverse, np.power(a, np.maximum(b, 0)))


def _fma(a: Array, b: Array, c: Array) -> Any:
    # The product of two f32 is exact in f64.
    if a.dtype == np.float32:
        return (a.astype(np.float64) * b + c).astype(np.float32)
    if a.dtype.kind != "f":
        return a * b + c
    product = a * b
    (a1, a2), (b1, b2) = _halves(a), _halves(b)
    total = product + c
    kept = total - product
    lost = ((product - (total - kept)) + (c - kept)) + (((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2)
    return np.where(np.isfinite(lost) & (lost != 0), total + lost, total)


def _halves(a: Array) -> tuple[Array, Array]:
    """Two f64 of at most 26 bits each that add up to `a`, so that their products are exact."""
    scaled = a * ((1 << 27) + 1)
    high = scaled - (scaled - a)
    return high, a - high


def _mulhi(a: Array, b: Array) -> Any:
    if a.itemsize < 8:
        wide = f"{a.dtype.kind}8"
        return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)
    x, y, low = _unsigned(a), _unsigned(b), (1 << 32) - 1
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    high = (x >> 32) * (y >> 32) + (middle >> 32) + ((x & low) * (y >> 32) + (middle & low) >> 32)
    return (high - y * (a < 0) - x * (b < 0)).astype(a.dtype)


def _sigmoid(a: Array) -> Any:
    small = np.exp(-abs(a))
    return np.where(a < 0, small, 1) / (1 + small)


def _tf32(a: Array) -> Any:
    rounded = (np.asarray(a).view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(a), np.float32(np.nan), rounded.view(np.float32))


def _erf(a: Array) -> Any:
    return np.fromiter(map(math.erf, a.ravel().tolist()), a.dtype, a.size).reshape(a.shape)


# NumPy already gives 0 for an integer divisor of 0, wraps `MIN // -1`, and shifts everything out for a bad count.
MEANINGS: dict[str, Any] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide, "div": _div,
    "floordiv": np.floor_divide, "mod": np.remainder, "quotient": np.floor_divide, "remainder": np.remainder,
    "neg": np.negative, "abs": np.abs, "min": np.minimum, "max": np.maximum, "pow": _pow, "fma": _fma,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not, "isnan": np.isnan, "select": np.where,
    "bit_and": np.bitwise_and, "bit_or": np.bitwise_or, "bit_xor": np.bitwise_xor, "bit_not": np.invert,
    "shl": np.left_shift, "shr": np.right_shift, "mulhi": _mulhi,
    "popcount": lambda a: np.bitwise_count(_unsigned(a)).astype(a.dtype),
    "exp": np.exp, "exp2": np.exp2, "expm1": np.expm1, "log": np.log, "log2": np.log2, "log1p": np.log1p,
    "sqrt": np.sqrt, "rsqrt": lambda a: 1 / np.sqrt(a), "sin": np.sin, "cos": np.cos, "tan": np.tan, "tanh": np.tanh,
    "sigmoid": _sigmoid, "erf": _erf, "atan2": np.arctan2, "floor": np.floor, "ceil": np.ceil, "round": np.rint,
    "tf32": _tf32, "mul_add": _fma,
}  # fmt: skip


def store(a: Array, scalar: Scalar) -> Array:
    """Working values of that type in their stored form."""
    return a.astype(stored_dtype(scalar), copy=False)


def _cast(a: Array, target: Scalar) -> Array:
    dtype = working_dtype(target)
    if target is BOOL:
        return np.asarray(a != 0)
    if target.is_integer and a.dtype.kind == "f":
        wide = a.astype(np.float64)
        low, high = wide <= target.lowest, wide >= target.highest
        inside = np.where(low | high | np.isnan(wide), 0, wide).astype(dtype)
        return np.where(low, dtype.type(target.lowest), np.where(high, dtype.type(target.highest), inside))
    if target.needs_ml_dtypes and a.dtype != np.float32:
        a = _odd_float(a)  # ml_dtypes goes through f32, and would round twice
    if target.format and target.is_fp8:
        a = np.clip(a, -target.format.largest, target.format.largest)
    return store(a, target).astype(dtype, copy=False)


def _odd_float(a: Array) -> Array:
    """`a` as `f32`, rounded to odd, so that rounding it again gives what rounding `a` itself would."""
    wide = a.astype(np.float64)
    near = np.asarray(wide.astype(np.float32))
    even = (near.view(np.uint32) & 1 == 0) & (near != wide) & np.isfinite(near)
    return np.where(even, np.nextafter(near, np.where(wide > near, np.inf, -np.inf).astype(np.float32)), near)


def meaning(name: str, source: Scalar, target: Scalar) -> Callable[..., Any]:
    """The primitive as a function of working values. `source` and `target` matter to `cast` and `bitcast` alone."""
    if name == "cast":
        if source.is_fp8:
            return lambda a: a if target is source else _cast(np.asarray(a, np.float32), target)
        return lambda a: _cast(a, target)
    if name == "bitcast":
        return lambda a: store(np.asarray(a), source).view(stored_dtype(target)).astype(working_dtype(target))
    function: Callable[..., Any] = MEANINGS[name]
    return function


def fold(name: str, operands: Sequence[tuple[Number, Scalar]], result: Scalar) -> Number:
    """A primitive on constants, each with its type. For a half type the result is its `f32` working value."""
    with np.errstate(all="ignore"):
        arrays = [np.array(value, working_dtype(scalar)) for value, scalar in operands]
        number: Number = meaning(name, operands[0][1], result)(*arrays).item()
    return number
