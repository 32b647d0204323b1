"""Gives a user's numbers a scalar type. A float is rounded; no value is changed in any other way."""

import numpy as np

from ikun.model.ir.primitives import Array, meaning, stored_dtype
from ikun.model.ir.scalars import F64, Scalar


def fitted(values: Array, scalar: Scalar) -> Array:
    """Raises a ValueError that names the first value which does not fit. Objects must be Python's numbers."""
    dtype = stored_dtype(scalar)
    if values.dtype == dtype:
        return values
    if values.dtype.kind == "c":
        _require(values.imag == 0, values, scalar)
        values = values.real
    if values.dtype.kind not in "biufO":
        raise ValueError(f"{values.dtype} values do not fit {scalar}")
    with np.errstate(all="ignore"):
        if scalar.format:
            largest, fraction_bits = scalar.format.largest, scalar.format.fraction_bits
            wide = values.astype(np.float64, copy=False)
            half_a_unit = 2.0 ** (np.frexp(largest)[1] - 2 - fraction_bits)
            if not -largest <= wide.min(initial=0) <= wide.max(initial=0) <= largest:  # or there is a NaN
                stays_infinite = (abs(values) == np.inf) & scalar.format.has_infinity
                _require(~(abs(wide) - largest >= half_a_unit) | stays_infinite, values, scalar)
            if not scalar.needs_ml_dtypes:
                return wide.astype(dtype)
            # A cast rounds once, where ml_dtypes would twice, but it saturates an infinity.
            return np.where(np.isinf(wide), wide.astype(dtype), meaning("cast", F64, scalar)(wide).astype(dtype))
        if values.dtype.kind in "fO":
            values = values.astype(np.promote_types(values.dtype, np.float64), copy=False)
            _require(values % 1 == 0, values, scalar)
        if values.dtype.kind != "b":
            _require((values >= scalar.lowest) & (values < scalar.highest + 1), values, scalar)
        return values.astype(dtype)


def _require(fits: Array, values: Array, scalar: Scalar) -> None:
    if not np.all(fits):
        raise ValueError(f"{values.flat[np.argmin(fits)]!s:.40} does not fit {scalar}")
