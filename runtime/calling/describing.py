"""An array in a few words."""

from typing import Any

import numpy as np

from ikun.lowering.explain.units import counted_if_any, joined
from ikun.model.ir.scalars import SCALARS
from ikun.runtime.calling.arguments import Array


def type_text(array: Array) -> str:
    scalar = next(name for name, each in SCALARS.items() if each.numpy_name == array.dtype.name)
    return f"{scalar}[{', '.join(map(str, array.shape))}]" if array.ndim else scalar


def number_text(value: Any) -> str:
    return f"{float(value):.6g}" if "float" in np.asarray(value).dtype.name else str(value).lower()


def describe(array: Array) -> str:
    if array.size <= 4:
        return ", ".join(map(number_text, array.flat)) or "empty"
    finite = finite_values(widened(array))
    if not finite.size:
        return "no finite value"
    with np.errstate(over="ignore"):
        return f"{finite.min():.4g} to {finite.max():.4g}, mean {finite.mean(dtype=np.float64):.4g}"


def flaws(array: Array) -> str:
    wide = widened(array)
    nans, infinities = int(np.isnan(wide).sum()), int(np.isinf(wide).sum())
    return joined(", ", counted_if_any(nans, "NaN"), counted_if_any(infinities, "infinity", "infinities"))


def widened(array: Array) -> Array:
    return np.asarray(array, np.float32 if array.dtype.itemsize < 4 or array.dtype == np.float32 else np.float64)


def finite_values(values: Array) -> Array:
    good = np.isfinite(values)
    return values if good.all() else values[good]
