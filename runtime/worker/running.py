"""Runs the graph on a device: compares it with the interpreter, and times it where a time means something."""

from functools import cache

import numpy as np

from ikun.emit import compile
from ikun.lowering.explain.plan_cost import PlanWalk
from ikun.model.document.graph import Graph, Node
from ikun.model.errors import GraphError
from ikun.model.samples.data import Samples
from ikun.runtime.building import build_program, load
from ikun.runtime.compare import compare, parts
from ikun.runtime.devices import device_named
from ikun.runtime.timing import copy_rate, time_kernel
from ikun.runtime.worker.jobs import Build, KernelTime, Outcome, Report, Speed
from ikun.runtime.worker.present import describe, type_text
from ikun.runtime.worker.session import Session

_CHAINS, _LINKS = 8, 24  # of the kernel that finds the arithmetic roof


def run(session: Session, device_name: str, skip: frozenset[str]) -> Report:
    device, program = device_named(device_name), session.elaboration.checked()
    samples, names = Samples(session.graph), [each.name for each in program.inputs]
    got, unchecked = None, ""
    if device.target is not None:
        session.report("Compiling")
        lowering, compiled = session.build(Build(device.target, skip))
        kernel = load(compiled, device.name)
        session.report(f"Running on {device.name}")
        got = kernel(**samples.arguments(names))
    session.report("Running the interpreter")
    try:
        wanted = build_program(program, "reference", trusted=True)(**samples.arguments(names))
    except GraphError as error:  # a foreign call that only the device can make
        if got is None:
            raise
        wanted, unchecked = got, f"Not compared: {error}"

    outcomes = []
    nodes = {each.name: each.node for each in program.outputs}
    for output, values in wanted.items():
        for (name, want), (_, have) in zip(parts(output, values), parts(output, (got or wanted)[output])):
            agrees, message = (None, unchecked or describe(want)) if got is None or unchecked else compare(have, want)
            outcomes.append(Outcome(name, nodes[output], type_text(have), agrees, message))
    if not device.is_fast:
        return Report(outcomes, None)

    session.report("Timing")
    timing = time_kernel(kernel, samples.arguments(names))
    costs = PlanWalk(lowering.result, samples.variables).costs
    origins = {launch.name: launch.origins for launch in compiled.plan.launches}
    times = [KernelTime(name, origins[name], seconds, costs[name]) for name, (_, seconds) in timing.launches.items()]
    session.report("Measuring the device")
    return Report(outcomes, Speed(timing.seconds, times, *_roofs(device.name)))


@cache
def _roofs(device: str) -> tuple[float, float]:
    """The bytes a second of a copy, and the operations a second of a kernel that only multiplies and adds."""
    lines = [f"v{chain} = x + {chain}" for chain in range(_CHAINS)]
    lines += [f"v{chain} = v{chain} * x + 0.25" for _ in range(_LINKS) for chain in range(_CHAINS)]
    text = "\n".join([*lines, " + ".join(f"v{chain}" for chain in range(_CHAINS))])
    graph = Graph(
        [
            Node("x", "Symbol", {"name": "x", "type": "f32[n]"}),
            Node("f", "Formula", {"text": text}, {"x": "x"}),
            Node("y", "Export", {"name": "y"}, {"body": "f"}),
        ]
    )
    kernel = load(compile(graph, str(device_named(device).target)), device)
    count = 1 << (20 if device == "cpu" else 25)
    seconds = time_kernel(kernel, {"x": np.full(count, 0.5, np.float32)}, budget=0.1).seconds
    return copy_rate(kernel), count * 2 * _CHAINS * (_LINKS + 1) / seconds
