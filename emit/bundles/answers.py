"""Known answers for a bundle's self-test: small sample inputs, and what the interpreter makes of them."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ikun.emit.coverage import AsIf, find_trials
from ikun.emit.launchers.interface import variables
from ikun.lowering.plan import Plan
from ikun.model.document.graph import Graph
from ikun.model.errors import GraphError, RunError
from ikun.model.evaluate import ForeignCall, OutOfBudget, evaluate
from ikun.model.ir.node import walk
from ikun.model.ir.program import Argument, Program
from ikun.model.ir.scalars import Scalar
from ikun.model.ir.signature import signature
from ikun.model.ir.structured import field_of
from ikun.model.samples.data import Samples
from ikun.model.samples.variants import accepted, free_sizes, generated_samples

# The longest that an axis may be, and the most elements in all: the first that works is taken.
ATTEMPTS = ((256, 4000), (32, 4000), (8, 4000), (2, 4000), (1 << 62, 100_000), (2, 100_000))
BUDGET = 300_000_000  # of the interpreter's work, so that a loop that never ends does not hold up an export
TOLERANCES = {"f8e4m3": 0.13, "f8e5m2": 0.26, "f16": 4e-3, "bf16": 3e-2, "f32": 2e-4, "f64": 1e-9}
_MOST_WORK = 6e6  # bytes and operations of each further case
_PERIOD, _MOST_KEPT = 251, 500  # a prime, so that rows of no usual length are alike; values of an output

Fields = list[dict[str, Any]]


class NoAnswers(Exception):
    pass


@dataclass(frozen=True)
class Case:
    variables: list[Any]  # in the order of `variables(signature)`
    inputs: dict[str, Fields]
    outputs: dict[str, Fields]
    outliers: float  # the share of an output's values that may differ
    arguments: dict[str, Any] = field(default_factory=dict)  # the inputs and the outputs as arrays
    results: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Fields] = field(default_factory=dict)  # gradients of outputs
    gradients: dict[str, Fields] = field(default_factory=dict)  # those of inputs that follow from them
    title: str = ""
    offset: int = 0  # the elements by which each input array starts past an aligned address
    more: Sequence["Case"] = ()  # for the entry points that the small sizes do not reach
    untested: Sequence[str] = ()  # those that no case does

    def as_data(self) -> dict[str, Any]:
        first = {"inputs": self.inputs, "outputs": self.outputs, "outliers": self.outliers}
        others = {"title": self.title, "offset": self.offset, "more": [each.as_data() for each in self.more]}
        others |= {"weights": self.weights, "gradients": self.gradients}
        return first | {key: value for key, value in others.items() if value}

    def as_json(self) -> str:
        return json.dumps(self.as_data()) + "\n"


def known_case(graph: Graph, program: Program, foreign: ForeignCall | None) -> Case:
    nodes = list(walk(program.roots))
    if any(node.op == "foreign" and not (foreign and node.attr.language == "c") for node in nodes):
        raise NoAnswers("the interpreter runs a CrossLangCall only if it is in C, and trusted")
    reason, run = "the sample inputs are too large", partial(evaluate, program, foreign=foreign, budget=BUDGET)
    for longest, most in ATTEMPTS:
        try:
            samples = generated_samples(graph)
            samples.sizes |= {
                name: min(size, longest) for name, size in samples.sizes.items() if name not in samples.fixed_by
            }
            samples.sizes |= program.sizes
            if sum(samples.field(one.name, path).size for one in program.inputs for path in one.fields) > most:
                continue
            inputs, outputs = accepted(run, samples.arguments(one.name for one in program.inputs))
        except (GraphError, RunError) as error:
            reason = f"on the sample inputs, {error}"
            continue
        except OutOfBudget:
            raise NoAnswers("the sample inputs take the interpreter too long") from None
        if sum(output.size for output in outputs.values()) <= 4 * most:
            is_chaotic = any(node.op == "while" for node in nodes)
            is_racy = any(node.op == "scatter" and node.attr == ("set", True) for node in nodes)
            return Case(
                _variables(samples, program),
                described_arrays(program.inputs, inputs, 0.0),
                described_arrays(program.outputs, outputs, tolerance_of(program)),
                1.0 if is_racy else 0.02 if is_chaotic else 0.0,
                inputs,
                outputs,
            )
    raise NoAnswers(reason)


def tolerance_of(program: Program) -> float:
    """A step through a narrow float, anywhere, may round the other way."""
    return max((TOLERANCES.get(node.dtype.name, 0.0) for node in walk(program.roots)), default=0.0)


def widened(case: Case, graph: Graph, program: Program, plans: Sequence[Plan], foreign: ForeignCall | None) -> Case:
    """With a further case for each other entry point. Those may be large, so each input repeats a short run of values,
    and every so many of the outputs are kept.
    """
    samples = generated_samples(graph)
    samples.sizes |= program.sizes
    given, run = samples.variables, partial(evaluate, program, foreign=foreign, budget=BUDGET)
    found = [
        find_trials(plan, program, given, free_sizes(samples), _MOST_WORK, AsIf.UNALIGNED, False) for plan in plans
    ]
    trials = {str(trial): trial for coverage in found for trial in coverage.trials}
    more, untested = [], list({entry: None for coverage in found for entry in coverage.missed})
    for title, trial in trials.items():
        samples.sizes |= trial.sizes
        try:
            arguments = samples.arguments(one.name for one in program.inputs)
            inputs, outputs = accepted(run, {one.name: _repeating(one, arguments[one.name]) for one in program.inputs})
        except (GraphError, RunError, OutOfBudget):
            untested.append(f"those for {title}")
            continue
        described = described_arrays(program.inputs, inputs, 0.0, _first_period)
        wanted = described_arrays(program.outputs, outputs, tolerance_of(program), _spread)
        scalars, offset = _variables(samples, program), int(AsIf.UNALIGNED in trial.as_if)
        more.append(Case(scalars, described, wanted, case.outliers, title=title, offset=offset))
    return replace(case, more=more, untested=untested)


def _variables(samples: Samples, program: Program) -> list[Any]:
    return [samples.variables[one] for one in variables(signature(program))]


def _repeating(argument: Argument, array: Any) -> Any:
    array = np.array(array)
    for values in (field_of(array, path) for path in argument.fields):
        values[...] = np.resize(values.reshape(-1)[:_PERIOD], values.shape)
    return array


def _whole(count: int) -> slice:
    return slice(0, count, 1)


def _first_period(count: int) -> slice:
    return slice(0, _PERIOD, 1)


def _spread(count: int) -> slice:
    """It ends on the last element, where a kernel's ragged edge is."""
    step = count // _MOST_KEPT | 1
    return slice((count - 1) % step, count, step)


def described_arrays(
    arguments: Iterable[Argument],
    arrays: dict[str, Any],
    tolerance: float,
    kept: Callable[[int], slice] = _whole,
) -> dict[str, Fields]:
    return {
        one.name: [
            {"path": path, **_field(field_of(arrays[one.name], path), node.dtype, tolerance, kept)}
            for path, node in one.fields.items()
        ]
        for one in arguments
    }


def _field(array: Any, dtype: Scalar, tolerance: float, kept: Callable[[int], slice]) -> dict[str, Any]:
    entry = {"dtype": dtype.numpy_name, "shape": array.shape, "relative": 0, "absolute": 0}
    part = kept(array.size)
    entry |= {"start": part.start, "step": part.step} if part.step > 1 else {}
    array = np.ravel(array)[part]
    if not dtype.is_float:
        return entry | {"values": np.ravel(array).tolist()}
    exact = np.ravel(array).astype(np.float64 if dtype.bytes == 8 else np.float32)
    values = [float(str(value)) for value in exact]  # the fewest digits that read back the same
    finite = sorted(abs(value) for value in values if math.isfinite(value)) or [0.0]
    entry |= {"relative": tolerance, "absolute": tolerance * finite[len(finite) * 3 // 4]}
    return entry | {"values": [value if math.isfinite(value) else str(value) for value in values]}
