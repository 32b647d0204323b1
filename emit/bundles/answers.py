"""Known answers for a bundle's self-test: small sample inputs, and what the interpreter makes of them."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ikun.emit.launchers.interface import variables
from ikun.model.document.graph import Graph
from ikun.model.errors import GraphError, RunError
from ikun.model.evaluate import ForeignCall, OutOfBudget, evaluate
from ikun.model.ir.node import walk
from ikun.model.ir.program import Argument, Program
from ikun.model.ir.scalars import Scalar
from ikun.model.ir.signature import signature
from ikun.model.ir.structured import field_of
from ikun.model.samples.variants import accepted, generated_samples

# The longest that an axis may be, and the most elements in all: the first that works is taken.
ATTEMPTS = ((256, 4000), (32, 4000), (8, 4000), (2, 4000), (1 << 62, 100_000), (2, 100_000))
BUDGET = 300_000_000  # of the interpreter's work, so that a loop that never ends does not hold up an export
TOLERANCES = {"f8e4m3": 0.13, "f8e5m2": 0.26, "f16": 4e-3, "bf16": 3e-2, "f32": 2e-4, "f64": 1e-9}

Fields = list[dict[str, Any]]


class NoAnswers(Exception):
    pass


@dataclass(frozen=True)
class Case:
    variables: list[Any]  # in the order of `variables(signature)`
    inputs: dict[str, Fields]
    outputs: dict[str, Fields]
    outliers: float  # the share of an output's values that may differ

    def as_json(self) -> str:
        return json.dumps({"inputs": self.inputs, "outputs": self.outputs, "outliers": self.outliers}) + "\n"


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
            # A step through a narrow float, anywhere, may round the other way.
            tolerance = max((TOLERANCES.get(node.dtype.name, 0.0) for node in nodes), default=0.0)
            is_chaotic = any(node.op == "while" for node in nodes)
            is_racy = any(node.op == "scatter" and node.attr == ("set", True) for node in nodes)
            return Case(
                [samples.variables[one] for one in variables(signature(program))],
                _described(program.inputs, inputs, 0.0),
                _described(program.outputs, outputs, tolerance),
                1.0 if is_racy else 0.02 if is_chaotic else 0.0,
            )
    raise NoAnswers(reason)


def _described(arguments: Iterable[Argument], arrays: dict[str, Any], tolerance: float) -> dict[str, Fields]:
    return {
        one.name: [
            {"path": path, **_field(field_of(arrays[one.name], path), node.dtype, tolerance)}
            for path, node in one.fields.items()
        ]
        for one in arguments
    }


def _field(array: Any, dtype: Scalar, tolerance: float) -> dict[str, Any]:
    field = {"dtype": dtype.numpy_name, "shape": array.shape, "relative": 0, "absolute": 0}
    if not dtype.is_float:
        return field | {"values": np.ravel(array).tolist()}
    exact = np.ravel(array).astype(np.float64 if dtype.bytes == 8 else np.float32)
    values = [float(str(value)) for value in exact]  # the fewest digits that read back the same
    finite = sorted(abs(value) for value in values if math.isfinite(value)) or [0.0]
    field |= {"relative": tolerance, "absolute": tolerance * finite[len(finite) * 3 // 4]}
    return field | {"values": [value if math.isfinite(value) else str(value) for value in values]}
