"""Checks a backward graph by finite differences of its forward graph, for the command line and the editor."""

from collections.abc import Mapping
from typing import Any

from ikun.lowering.autodiff.checking import check_gradients
from ikun.lowering.autodiff.ties import require_tied
from ikun.model.document import type_variables
from ikun.model.document.graph import Graph
from ikun.model.elaborate import elaborate
from ikun.model.errors import GraphError, RunError
from ikun.model.evaluate import evaluate
from ikun.model.ir.program import Program
from ikun.model.samples.data import Samples
from ikun.runtime.building import build_program, refuse_foreign_code
from ikun.runtime.checking.results import Outcome
from ikun.runtime.devices.reference import call_foreign

_LONGEST_AXIS = 24  # a wrong edge stands out best in a small array, and each gradient takes several runs
_AGREES = {"right": True, "wrong": False, "unknown": None}


def check_backward(
    forward: Graph, backward: Graph, *, trusted: bool, on: str | None = None, inputs: Mapping[str, Any] | None = None,
    shrinks: bool = True,
) -> list[Outcome]:  # fmt: skip
    """An outcome for each gradient. With `on`, the backward graph runs on that device, in its own types.

    The forward graph's samples stand in for `inputs`. If it `shrinks`, their sizes are made small where they can be.
    """
    picked = {name: scalar.name for name, scalar in type_variables.picked(forward)}
    shared = {name: picked[name] for name in type_variables.choices(backward) if name in picked}
    first, second = elaborate(forward).checked(), elaborate(type_variables.narrowed(backward, shared)).checked()
    require_tied(first, second)
    for program in () if trusted else (first, second):
        refuse_foreign_code(program)
    if inputs is None:
        inputs = _samples(forward, first, shrinks)
    else:
        checker = build_program(first, "reference", trusted)
        checker(**checker.spared(inputs))  # refuses inputs of the wrong type or shape
    kernel = build_program(second, on, trusted) if on else None
    verdicts = check_gradients(first, second, inputs, call_foreign, (lambda given: kernel(**given)) if kernel else None)
    outputs = {output.name: output for output in second.outputs}
    return [
        Outcome(
            name, outputs[name].node, str(next(iter(outputs[name].fields.values())).dtype), _AGREES[outcome], detail
        )
        for name, outcome, detail in verdicts
    ]


def _samples(graph: Graph, program: Program, shrinks: bool) -> dict[str, Any]:
    names, samples = [one.name for one in program.inputs], Samples(graph)
    if shrinks:
        free = [name for name in samples.sizes if name not in samples.fixed_by]
        samples.sizes |= {name: min(samples.sizes[name], _LONGEST_AXIS) for name in free}
        try:
            evaluate(program, inputs := samples.arguments(names), call_foreign)
        except (GraphError, RunError):  # the graph needs longer axes, or a sample holds indices for them
            return Samples(graph).arguments(names)
        return inputs
    return samples.arguments(names)
