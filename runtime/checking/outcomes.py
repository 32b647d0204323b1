"""Compares a call's outputs with those expected, and finds where they differ."""

from collections.abc import Mapping

import numpy as np

from ikun.model.ir.program import Program
from ikun.runtime.calling.arguments import Array
from ikun.runtime.calling.compare import compare, errors_of, parts, typical_size
from ikun.runtime.calling.describing import describe, type_text
from ikun.runtime.checking.results import Mask, Outcome

_MOST_CELLS = 128  # along each side of a mask


def compared(
    program: Program, got: Mapping[str, Array], wanted: Mapping[str, Array], scales: dict[str, float]
) -> list[Outcome]:
    """`scales` keeps the size of each output's elements from one call to the next."""
    outcomes = []
    for output in program.outputs:
        expected = dict(parts(output.name, wanted[output.name])) if output.name in wanted else {}
        for name, have in parts(output.name, got[output.name]):
            if (want := expected.get(name)) is None:
                outcomes.append(Outcome(name, output.node, type_text(have), None, "the function has no such output"))
                continue
            want = _as_stored(want, have)
            (agrees, message), mask = compare(have, want, scale := scales.setdefault(name, typical_size(want))), None
            if not agrees and have.ndim and (have.shape, have.dtype) == (want.shape, want.dtype):
                wrong = errors_of(have, want, scale)[1].reshape(have.shape)
                message, mask = f"{message}. They lie within {_bounds(wrong)}", _mask(wrong)
            outcomes.append(Outcome(name, output.node, type_text(have), agrees, message, mask))
    return outcomes


def uncompared(program: Program, got: Mapping[str, Array], why: str = "") -> list[Outcome]:
    fields = ((output, *part) for output in program.outputs for part in parts(output.name, got[output.name]))
    return [Outcome(name, each.node, type_text(array), None, why or describe(array)) for each, name, array in fields]


def _as_stored(want: Array, have: Array) -> Array:
    """A user's function may work in wider types than the graph's outputs have."""
    with np.errstate(all="ignore"):
        narrowed = want.astype(have.dtype)
    return narrowed if "float" in have.dtype.name or np.array_equal(narrowed, want) else want


def _bounds(wrong: Array) -> str:
    spans = []
    for axis, length in enumerate(wrong.shape):
        places = np.flatnonzero(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))
        first, last = places[0], places[-1]
        spans.append(":" if last - first + 1 == length else f"{first}" if first == last else f"{first}:{last + 1}")
    return f"[{', '.join(spans)}]"


def _mask(wrong: Array) -> Mask:
    cells = wrong.reshape(-1, wrong.shape[-1])
    for axis, length in enumerate(cells.shape):
        cells = np.logical_or.reduceat(cells, np.arange(0, length, -(-length // _MOST_CELLS)), axis)
    return Mask(cells.shape[1], cells.shape[0], cells.astype(np.uint8).tobytes())
