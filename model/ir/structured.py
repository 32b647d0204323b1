"""Arrays of tuples and records as NumPy has them, from and to one array for each field."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ikun.model.errors import RunError
from ikun.model.ir.primitives import Array

Fields = Mapping[tuple[str, ...], Array]


def field_of(array: Array, path: Sequence[str]) -> Array:
    for name in path:
        array = array[name]
    return array


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An array with no elements, whose other axes may still be longer than NumPy allows."""
    try:
        return np.zeros(shape, dtype)
    except ValueError:
        raise RunError(f"NumPy cannot hold an array of the shape {tuple(shape)}") from None


def assemble(fields: Fields, rank: int) -> Array:
    """A fresh array with `rank` axes. A plain array is the one field with an empty path."""
    if () in fields:
        return np.array(fields[()], order="C")
    result = np.zeros(next(iter(fields.values())).shape[:rank], _element_type(fields, rank))
    for path, array in fields.items():
        field_of(result, path)[...] = array
    return result


def _element_type(fields: Fields, rank: int) -> np.dtype[Any]:
    if () in fields:
        return np.dtype((fields[()].dtype, fields[()].shape[rank:]))
    names = dict.fromkeys(path[0] for path in fields)
    inner = ({path[1:]: array for path, array in fields.items() if path[0] == name} for name in names)
    return np.dtype([(name, _element_type(part, rank)) for name, part in zip(names, inner)])
