"""Calls with any number of leading axes, or with one of several types, for every array library."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ikun.model.errors import RunError


def variant_for(names: Sequence[str], arrays: Sequence[Any], variants: Mapping[tuple[str, ...], Any]) -> Any:
    """The first variant that takes the types of those arrays. A list has no type, so it fits any."""
    given = tuple(_type_name(array) for array in arrays)
    for wanted, variant in variants.items():
        if all(have is None or have == want for have, want in zip(given, wanted)):
            return variant
    titles = ", ".join(map(repr, names))
    options = " or ".join(wanted[0] if len(set(wanted)) == 1 else f"({', '.join(wanted)})" for wanted in variants)
    subject = f"input {titles} must" if len(names) == 1 else f"inputs {titles} must together"
    raise RunError(f"{subject} be {options}, not {', '.join(name or 'a list' for name in given)}")


def _type_name(array: Any) -> str | None:
    dtype = getattr(array, "dtype", None)
    return None if dtype is None else str(getattr(dtype, "name", dtype)).rpartition(".")[2]


def leading_axes(names: Sequence[str], arrays: Sequence[Any], trailing: Sequence[int]) -> tuple[int, ...]:
    """The shape that `...` stands for, in arrays that have so many axes after it."""
    shapes = []
    for name, array, count in zip(names, arrays, trailing):
        if not hasattr(array, "shape") or not hasattr(array, "reshape"):
            raise RunError(f"input {name!r} must be an array, not {type(array).__name__}")
        if len(array.shape) < count:
            raise RunError(f"input {name!r} has shape {tuple(array.shape)}, but must have at least {count} axes")
        shapes.append(tuple(array.shape[: len(array.shape) - count]))
        if shapes[-1] != shapes[0]:
            raise RunError(f"input {name!r} has the leading axes {shapes[-1]}, but input {names[0]!r} has {shapes[0]}")
    return shapes[0]


def flatten_leading(array: Any, leading: tuple[int, ...]) -> Any:
    return array if len(leading) == 1 else array.reshape((math.prod(leading), *array.shape[len(leading) :]))


def restore_leading(array: Any, leading: tuple[int, ...], axes: Sequence[int]) -> Any:
    """An output with each of those axes split into the leading ones."""
    if len(leading) == 1:
        return array
    sizes = (leading if axis in axes else (length,) for axis, length in enumerate(array.shape))
    return array.reshape(tuple(length for some in sizes for length in some))


def write_back(owned: Any, flat: Any) -> Any:
    """An Owned input, once `flat` has been updated. Flattening may have copied one that is not contiguous."""
    is_contiguous = owned.is_contiguous() if hasattr(owned, "is_contiguous") else owned.flags.c_contiguous
    if flat is not owned and not is_contiguous:
        owned[...] = flat.reshape(owned.shape)
    return owned
