"""Reduces an array to what one view of it needs, so that the editor never handles more than it can draw."""

import math
from typing import Any

import numpy as np

from ikun.lowering.explain.units import counted_if_any, joined
from ikun.model.ir.scalars import SCALARS
from ikun.runtime.calling.arguments import Array

_MOST_POINTS, _MOST_MARKS, _MOST_PIXELS_ACROSS, _BINS = 4000, 300, 1024, 64
_MOST_CELLS, _MOST_COLUMNS = 200_000, 1000
_SMALL_TABLE, _LARGEST_DRAWN = 16, 1e150


def type_text(array: Array) -> str:
    scalar = next(name for name, each in SCALARS.items() if each.numpy_name == array.dtype.name)
    return f"{scalar}[{', '.join(map(str, array.shape))}]" if array.ndim else scalar


def number_text(value: Any) -> str:
    return f"{float(value):.6g}" if "float" in np.asarray(value).dtype.name else str(value).lower()


def describe(array: Array) -> str:
    if array.size <= 4:
        return ", ".join(map(number_text, array.flat)) or "empty"
    finite = _finite(_wide(array))
    if not finite.size:
        return "no finite value"
    with np.errstate(over="ignore"):
        return f"{finite.min():.4g} to {finite.max():.4g}, mean {finite.mean(dtype=np.float64):.4g}"


def flaws(array: Array) -> str:
    wide = _wide(array)
    nans, infinities = int(np.isnan(wide).sum()), int(np.isinf(wide).sum())
    return joined(", ", counted_if_any(nans, "NaN"), counted_if_any(infinities, "infinity", "infinities"))


def views_for(shape: tuple[int, ...]) -> list[str]:
    """The views that suit a shape, the best first."""
    if not shape:
        return ["number"]
    if not math.prod(shape):
        return ["table"]
    if len(shape) == 1:
        return ["table", "line", "histogram"] if shape[0] <= _SMALL_TABLE // 2 else ["line", "table", "histogram"]
    is_small = math.prod(shape[-2:]) <= 4 * _SMALL_TABLE or min(shape[-2:]) <= 4
    others = ["line", "histogram"]
    return ["table", "picture", *others] if is_small and not _is_coloured(shape) else ["picture", "table", *others]


def axes_shown(view: str, shape: tuple[int, ...]) -> int:
    """How many of the last axes the view draws. The user picks an index on each of the others."""
    most = {"line": 1, "table": 2, "picture": 2 + _is_coloured(shape)}.get(view, len(shape))
    return min(most, len(shape))


def present(view: str, array: Array) -> dict[str, Any]:
    match view:
        case "number":
            return {"text": number_text(array[()])}
        case "table":
            rows = array if array.ndim == 2 else array[:, None]
            cells = rows[: _MOST_CELLS // max(min(rows.shape[1], _MOST_COLUMNS), 1), :_MOST_COLUMNS]
            is_float = "float" in array.dtype.name
            return {"cells": cells.astype(np.float64) if is_float else cells, "is_cut": cells.shape != rows.shape}
        case "line":
            return _line(_wide(array))
        case "histogram":
            return _histogram(_drawable(_finite(_wide(array))), "float" not in array.dtype.name)
    return _picture(_wide(array), array.dtype == np.uint8)


def _wide(array: Array) -> Array:
    return np.asarray(array, np.float32 if array.dtype.itemsize < 4 or array.dtype == np.float32 else np.float64)


def _finite(values: Array) -> Array:
    good = np.isfinite(values)
    return values if good.all() else values[good]


def _drawable(values: Array) -> Array:
    """A plot's own arithmetic must not overflow."""
    return np.asarray(values.astype(np.float64).clip(-_LARGEST_DRAWN, _LARGEST_DRAWN))


def _is_coloured(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and shape[-1] in (3, 4) and min(shape[-3:-1]) > 4


def _line(values: Array) -> dict[str, Any]:
    """A long line keeps the lowest and the highest value of each stretch, so no spike is lost."""
    marks = {"nan": np.flatnonzero(np.isnan(values)), "inf": np.flatnonzero(np.isinf(values))}
    x, y = np.arange(len(values)), np.where(np.isfinite(values), values, np.nan)
    if len(values) > _MOST_POINTS:
        starts = x[:: -(-2 * len(values) // _MOST_POINTS)]
        x, y = starts.repeat(2), np.stack([np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)], 1).ravel()
    return {"x": x, "y": _drawable(y)} | {name: at[:: len(at) // _MOST_MARKS + 1] for name, at in marks.items()}


def _histogram(values: Array, is_whole: bool) -> dict[str, Any]:
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    if is_whole and high - low < 4 * _BINS:
        edges = low + np.arange(high - low + 2) - 0.5
    else:
        margin, shares = (max(abs(low), 1) / 2 if low == high else 0), np.linspace(0, 1, _BINS + 1)
        edges = np.maximum.accumulate((low - margin) * (1 - shares) + (high + margin) * shares)
    return {"counts": np.histogram(values, edges)[0], "edges": edges}


def _picture(values: Array, is_bytes: bool) -> dict[str, Any]:
    """A large picture is thinned, but a NaN or an infinity takes over the pixel that it falls in."""
    strides = [-(-length // _MOST_PIXELS_ACROSS) for length in values.shape[:2]]
    pixels = np.array(values[:: strides[0], :: strides[1]])
    if strides != [1, 1]:
        rows, columns, *channels = places = np.nonzero(~np.isfinite(values))
        pixels[(rows // strides[0], columns // strides[1], *channels)] = values[places]
    finite = _finite(values)
    low, high = _drawable(np.array([finite.min(), finite.max()] if finite.size else [0, 1]))
    if values.ndim == 3 and (is_bytes or 0 <= low <= high <= 1):
        low, high = 0.0, 255.0 if is_bytes else 1.0
    shades = np.nan_to_num((_drawable(pixels).clip(low, high) - low) / ((high - low) or 1) * 255).astype(np.uint8)
    is_grey = values.ndim == 3 or is_bytes or (-0.01 <= low <= high <= 1.01)
    return {"pixels": pixels, "shades": shades, "strides": strides, "is_grey": is_grey}
