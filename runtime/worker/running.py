"""Runs the graph on a device: compares it with the interpreter, and times it where a time means something."""

from ikun.lowering.explain.plan_cost import PlanWalk
from ikun.model.errors import GraphError
from ikun.model.samples.data import Samples
from ikun.runtime import measuring
from ikun.runtime.building import build_program, build_with
from ikun.runtime.calling.compare import compare, parts
from ikun.runtime.devices import device_named
from ikun.runtime.worker.jobs import Build, KernelTime, Outcome, Report, Speed
from ikun.runtime.worker.present import describe, type_text
from ikun.runtime.worker.session import Session


def run(session: Session, on: str | None, skip: frozenset[str]) -> Report:
    program = session.elaboration.checked()
    samples, names = Samples(session.graph), [each.name for each in program.inputs]
    address = device_named(on).address if on else None
    session.report(f"Compiling on {address.host}" if address else "Compiling")
    kernel, compiled, notice = build_with(program, on, True, lambda target: session.build(Build(target, skip)).compiled)
    device, got, unchecked = device_named(kernel.device), None, ""
    if compiled:
        session.report(f"Running on {address.host if address else device.name}")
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
    if not (compiled and device.is_fast):
        return Report(outcomes, None, device.name, notice)

    session.report("Timing")
    timing = measuring.time_kernel(kernel, measuring.sample_inputs(kernel, samples))
    costs = PlanWalk(session.build(Build(compiled.target, skip)).lowering.result, samples.variables).costs
    origins = {launch.name: launch.origins for launch in compiled.plan.launches}
    times = [KernelTime(name, origins[name], seconds, costs[name]) for name, (_, seconds) in timing.launches.items()]
    session.report("Measuring the device")
    speed = Speed(timing.seconds, times, measuring.device_copy_rate(device.name), measuring.launch_note(kernel, timing))
    return Report(outcomes, speed, device.name, notice)
