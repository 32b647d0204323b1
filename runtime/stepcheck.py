"""Runs the program after each pass, and finds the first that does not give the interpreter's answer."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any, NamedTuple

from ikun.model.errors import GraphError, RunError
from ikun.model.ir.program import Program

if TYPE_CHECKING:
    from ikun.lowering.pipeline import Lowering
    from ikun.lowering.trace import State

_DEVICES = {"cuda": "cuda-sim", "metal": "metal-sim", "cpu": "cpu"}


class Verdict(NamedTuple):
    stage: str
    ok: bool
    message: str
    node: str | None = None


def check_steps(
    lowering: "Lowering", target: str, inputs: Mapping[str, Any], trusted: bool = False
) -> Iterator[Verdict]:
    """A verdict on each stage, up to the first that differs.

    Array IR is interpreted, and kernels are emitted and run on the target's simulator. If the graph as drawn stops on
    these inputs, or a simulator is missing, that is a RunError.
    """
    from ikun.emit import render
    from ikun.lowering.verify import verify_stage
    from ikun.runtime.building import build_program, load
    from ikun.runtime.devices import DEVICES

    def run(state: "State") -> dict[str, Any]:
        if isinstance(state, Program):
            kernel = build_program(state, "reference", trusted)
        else:
            kernel = load(render(*state, target), _DEVICES[target])
        return kernel(**deepcopy({each.name: inputs[each.name] for each in kernel.signature.inputs}))

    first, *others = lowering.stages
    assert isinstance(first.state, Program)
    wanted, nodes = run(first.state), {output.name: output.node for output in first.state.outputs}
    yield Verdict(first.name, True, "the interpreter's answer")
    for stage in others:
        if not isinstance(stage.state, Program) and (lack := DEVICES[_DEVICES[target]].lacks()):
            raise RunError(f"the steps from {stage.name!r} on cannot be run: {lack}")
        verdict = Verdict(stage.name, True, "changes nothing")
        if stage.changed:
            try:
                verify_stage(stage)
                verdict = _judge(stage.name, run(stage.state), wanted, nodes)
            except (RunError, GraphError, AssertionError) as error:
                verdict = Verdict(stage.name, False, str(error), getattr(error, "node", None))
        yield verdict
        if not verdict.ok:
            return


def _judge(stage: str, got: Mapping[str, Any], wanted: Mapping[str, Any], nodes: Mapping[str, str]) -> Verdict:
    from ikun.runtime.compare import first_difference

    if difference := first_difference(got, wanted):
        return Verdict(stage, False, difference.message, nodes[difference.output])
    return Verdict(stage, True, "agrees with the interpreter")
