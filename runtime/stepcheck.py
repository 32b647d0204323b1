"""Runs the program after each pass, and finds the first that does not give the interpreter's answer."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any, NamedTuple

from ikun.model.errors import GraphError, RunError
from ikun.model.ir.program import Program

if TYPE_CHECKING:
    from ikun.lowering.pipeline import Lowering
    from ikun.lowering.trace import State

# Windows has no simulators, but may have the GPU itself.
_DEVICES = {"cuda": ("cuda-sim", "cuda"), "metal": ("metal-sim", "metal"), "cpu": ("cpu",)}


class Verdict(NamedTuple):
    stage: str
    ok: bool
    message: str
    node: str | None = None
    was_run: bool = True


def check_steps(
    lowering: "Lowering", target: str, inputs: Mapping[str, Any], trusted: bool = False
) -> Iterator[Verdict]:
    """A verdict on each stage, up to the first that differs.

    Array IR is interpreted. Kernels are emitted and run on the target's simulator, or else on its GPU; with neither,
    only their form is verified. If the graph as drawn stops on these inputs, that is a RunError.
    """
    from ikun.emit import render
    from ikun.lowering.verify import verify_stage
    from ikun.runtime.building import build_program, load
    from ikun.runtime.devices import DEVICES

    device = next((name for name in _DEVICES[target] if not DEVICES[name].lacks()), "")

    def run(state: "State") -> dict[str, Any]:
        if isinstance(state, Program):
            kernel = build_program(state, "reference", trusted)
        else:
            kernel = load(render(*state, target), device)
        return kernel(**deepcopy({each.name: inputs[each.name] for each in kernel.signature.inputs}))

    first, *others = lowering.stages
    assert isinstance(first.state, Program)
    wanted, nodes = run(first.state), {output.name: output.node for output in first.state.outputs}
    yield Verdict(first.name, True, "the interpreter's answer")
    for stage in others:
        verdict = Verdict(stage.name, True, "changes nothing")
        if stage.changed:
            try:
                verify_stage(stage)
                if device or isinstance(stage.state, Program):
                    verdict = _judge(stage.name, run(stage.state), wanted, nodes)
                else:
                    lack = DEVICES[_DEVICES[target][0]].lacks()
                    verdict = Verdict(stage.name, True, f"is well formed, but was not run: {lack}", was_run=False)
            except (RunError, GraphError, AssertionError) as error:
                verdict = Verdict(stage.name, False, str(error), getattr(error, "node", None))
        yield verdict
        if not verdict.ok:
            return


def conclusion(verdicts: Iterable[Verdict]) -> str:
    """What a check that found no fault has shown."""
    if unrun := next((each for each in verdicts if not each.was_run), None):
        return (
            f"On the sample inputs, every step before {unrun.stage} agrees with the interpreter. "
            f"Each from there on {unrun.message}."
        )
    return "On the sample inputs, every step agrees with the interpreter."


def _judge(stage: str, got: Mapping[str, Any], wanted: Mapping[str, Any], nodes: Mapping[str, str]) -> Verdict:
    from ikun.runtime.calling.compare import first_difference

    if difference := first_difference(got, wanted):
        return Verdict(stage, False, difference.message, nodes[difference.output])
    return Verdict(stage, True, "agrees with the interpreter")
