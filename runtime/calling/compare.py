"""Whether a result is the interpreter's, within what rounding and the order of a fold allow."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ikun.runtime.calling.arguments import Array

_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-4, "float64": 1e-10}
_TOLERANCES |= {"float8_e4m3fn": 0.13, "float8_e5m2": 0.26}
_FEW = 0.005


class Comparison(NamedTuple):
    agrees: bool
    message: str  # the largest error, and where


class Difference(NamedTuple):
    output: str
    message: str


def parts(name: str, array: Array) -> Iterator[tuple[str, Array]]:
    """The plain arrays in an array of records or tuples, each with its dotted name."""
    array = np.asarray(array)
    if array.dtype.names is None:
        yield name, array
    for field in array.dtype.names or ():
        yield from parts(f"{name}.{field}", array[field])


def first_difference(got: Mapping[str, Array], want: Mapping[str, Array]) -> Difference | None:
    """Where the outputs `got` are not those in `want`."""
    for output, values in want.items():
        for (name, ours), (_, theirs) in zip(parts(output, got[output]), parts(output, values)):
            agrees, message = compare(ours, theirs)
            if not agrees:
                return Difference(output, f"output {name!r}: {message}")
    return None


def typical_size(values: Array) -> float:
    wide = values.astype(np.float64)
    finite = abs(wide[np.isfinite(wide)])
    return float((finite / max(finite.size, 1)).sum())


def errors_of(got: Array, want: Array, scale: float = 0.0) -> tuple[Array, Array]:
    """For each element, flat: how far off it is, and whether that is too far."""
    wide, exact = got.astype(np.float64).ravel(), want.astype(np.float64).ravel()
    with np.errstate(all="ignore"):
        same = (got == want).ravel() | (np.isnan(wide) & np.isnan(exact))
        errors = np.where(same, 0, np.nan_to_num(abs(wide - exact), nan=np.inf, posinf=np.inf))
        wrong = ~same
        if tolerance := _TOLERANCES.get(want.dtype.name):
            typical = typical_size(exact) or scale
            wrong &= np.isinf(errors) | (errors > tolerance * (abs(exact) + typical))
    return errors, wrong


def compare(got: Array, want: Array, scale: float = 0.0) -> Comparison:
    """Integers must be equal. A float may be off by a share of its own size plus that of a typical element.

    `scale` stands for that where all of `want` is 0, as when its terms cancel.
    """
    if got.shape != want.shape or got.dtype != want.dtype:
        return Comparison(False, f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}")
    errors, wrong = errors_of(got, want, scale)
    if not wrong.any() and not errors.any():
        return Comparison(True, "the same, exactly")
    count = int(wrong.sum())
    worst = int(np.where(wrong, errors, -1).argmax() if count else errors.argmax())
    place = f" at {[int(axis) for axis in np.unravel_index(worst, want.shape)]}" if want.ndim else ""
    largest = f"largest error {errors[worst]:.2g}{place}: {got.flat[worst]!s}, not {want.flat[worst]!s}"
    if not count:
        return Comparison(True, largest)
    hint = ". So few can be rounding, if floats decide a branch or an integer" if count <= _FEW * want.size else ""
    return Comparison(False, f"{count:,} of {want.size:,} differ; {largest}{hint}" if want.ndim else largest)
