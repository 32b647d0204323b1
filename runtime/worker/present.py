"""Reduces an array to what one view of it needs, so that the editor never handles more than it can draw."""

import math
from typing import Any

import numpy as np

from ikun.runtime.calling.arguments import Array
from ikun.runtime.calling.describing import describe, finite_values, flaws, number_text, widened
from ikun.runtime.worker.jobs import Thumbnail

_MOST_POINTS, _MOST_MARKS, _MOST_PIXELS_ACROSS, _BINS = 4000, 300, 1024, 64
_MOST_CELLS, _MOST_COLUMNS = 200_000, 1000
_SMALL_TABLE, _LARGEST_DRAWN, _THUMBNAIL_ACROSS = 16, 1e150, 256
_COLOUR_MAPS = {  # evenly spaced colours, from the least value to the greatest
    "grey": "000000 ffffff",
    "viridis": "440154 472d7b 3b528b 2c728e 21918c 28ae80 5ec962 addc30 fde725",
    "inferno": "000004 210c4a 57106e 8a226a bc3754 e45a31 f98e09 f9cb35 fcffa4",
    "signed": "2166ac 67a9cf f7f7f7 ef8a62 b2182b",
}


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


def present(view: str, array: Array, colours: str = "auto") -> dict[str, Any]:
    match view:
        case "number":
            return {"text": number_text(array[()])}
        case "table":
            rows = array if array.ndim == 2 else array[:, None]
            cells = rows[: _MOST_CELLS // max(min(rows.shape[1], _MOST_COLUMNS), 1), :_MOST_COLUMNS]
            is_float = "float" in array.dtype.name
            return {"cells": cells.astype(np.float64) if is_float else cells, "is_cut": cells.shape != rows.shape}
        case "line":
            return _line(widened(array))
        case "histogram":
            return _histogram(_drawable(finite_values(widened(array))), "float" not in array.dtype.name)
    return picture(array, colours, _MOST_PIXELS_ACROSS)


def _drawable(values: Array) -> Array:
    """A plot's own arithmetic must not overflow."""
    return np.asarray(values.astype(np.float64).clip(-_LARGEST_DRAWN, _LARGEST_DRAWN))


def _is_coloured(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and shape[-1] in (3, 4) and min(shape[-3:-1]) > 4


def _line(values: Array, most: int = _MOST_POINTS) -> dict[str, Any]:
    """A long line keeps the lowest and the highest value of each stretch, so no spike is lost."""
    marks = {"nan": np.flatnonzero(np.isnan(values)), "inf": np.flatnonzero(np.isinf(values))}
    x, y = np.arange(len(values)), np.where(np.isfinite(values), values, np.nan)
    if len(values) > most:
        starts = x[:: -(-2 * len(values) // most)]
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


def picture(array: Array, colours: str, most_across: int) -> dict[str, Any]:
    """A large picture is thinned, but a NaN or an infinity takes over the pixel that it falls in."""
    values, is_bytes = widened(array), array.dtype == np.uint8
    strides = [-(-length // most_across) for length in values.shape[:2]]
    pixels = np.array(values[:: strides[0], :: strides[1]])
    if strides != [1, 1]:
        rows, columns, *channels = places = np.nonzero(~np.isfinite(values))
        pixels[(rows // strides[0], columns // strides[1], *channels)] = values[places]
    finite = finite_values(values)
    low, high = _drawable(np.array([finite.min(), finite.max()] if finite.size else [0, 1]))
    if values.ndim == 3 and (is_bytes or (low >= -0.01 and high <= 1.01)):
        low, high = 0.0, 255.0 if is_bytes else 1.0
    if colours not in _COLOUR_MAPS:
        is_photo = is_bytes or (low >= -0.01 and high <= 1.01 and finite.size and finite.mean() > 0.05)
        colours = "grey" if is_photo else "viridis"
    if colours == "signed" and values.ndim == 2:
        low, high = -max(abs(low), abs(high)), max(abs(low), abs(high))
    shades = np.nan_to_num((_drawable(pixels).clip(low, high) - low) / ((high - low) or 1) * 255 + 0.5).astype(np.uint8)
    data = {"pixels": pixels, "strides": strides, "rgb": shades[..., :3], "range": (float(low), float(high))}
    if values.ndim == 2:
        stops = np.frombuffer(bytes.fromhex(_COLOUR_MAPS[colours]), np.uint8).reshape(-1, 3)
        knots = np.linspace(0, 255, len(stops))
        scale = np.stack([np.interp(range(256), knots, each) for each in stops.T], 1).round().astype(np.uint8)
        data |= {"rgb": scale[shades], "scale": scale.tobytes(), "colours": colours}
    return data


def thumbnail(array: Array, colours: str) -> Thumbnail:
    """A number, a curve or a picture, of the first part along any leading axes."""
    if array.size <= 1 or array.shape in ((2,), (3,), (4,)):
        return Thumbnail(describe(array))
    text, finite = flaws(array), finite_values(widened(array))
    text = text or f"{finite.min():.3g} … {finite.max():.3g}"
    axes = axes_shown("picture", array.shape) if array.ndim > 1 and min(array.shape[-2:]) > 1 else 1
    part = array.reshape(-1) if axes == 1 and array.ndim == 2 else array
    part = part[(0,) * (part.ndim - axes)]
    if axes == 1:
        y = _line(widened(part), _THUMBNAIL_ACROSS)["y"]
        low, high = (np.nanmin(y), np.nanmax(y)) if np.isfinite(y).any() else (0.0, 0.0)
        return Thumbnail(text, curve=tuple(((y - low) / (high - low) if high > low else y * 0 + 0.5).tolist()))
    rgb = picture(part, colours, _THUMBNAIL_ACROSS)["rgb"]
    return Thumbnail(text, (rgb.shape[1], rgb.shape[0]), rgb.tobytes())
