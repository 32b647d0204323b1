"""Runs the graph on a device: compares it with the interpreter, and times it where a time means something."""

from dataclasses import replace

from ikun.emit.coverage import entry_points
from ikun.lowering.explain.plan_cost import PlanWalk
from ikun.model.errors import GraphError
from ikun.model.importing.source import Source
from ikun.model.samples.data import Samples
from ikun.runtime import measuring
from ikun.runtime.building import build_with
from ikun.runtime.checking.every_entry import Reference, check_all, device_for, interpreter, python_function
from ikun.runtime.checking.outcomes import compared, uncompared
from ikun.runtime.checking.results import Check
from ikun.runtime.devices import device_named
from ikun.runtime.worker.jobs import Build, CheckAll, KernelTime, Report, Speed
from ikun.runtime.worker.session import Session


def _reference(session: Session, against: Source | None) -> Reference:
    return python_function(against, session.graph) if against else interpreter(session.elaboration.checked())


def run(session: Session, on: str | None, skip: frozenset[str], against: Source | None) -> Report:
    program = session.elaboration.checked()
    samples, names = Samples(session.graph), [each.name for each in program.inputs]
    address = device_named(on).address if on else None
    session.report(f"Compiling on {address.host}" if address else "Compiling")
    kernel, compiled, notice = build_with(program, on, True, lambda target: session.build(Build(target, skip)).compiled)
    device, reference, entries = device_named(kernel.device), _reference(session, against), dict[str, bool]()
    session.report(f"Running on {address.host if address else device.name}")
    if compiled:
        got, launched = measuring.traced_call(kernel, samples.arguments(names))
        entries = {entry: entry in launched for entry in entry_points(compiled.plan)}
    else:
        got = kernel(**samples.arguments(names))
    if compiled or not reference.is_exact:
        session.report(f"Running {reference.name}")
        try:
            outcomes = compared(program, got, reference.run(samples.arguments(names)), {})
        except GraphError as error:  # a foreign call that only the device can make
            outcomes = uncompared(program, got, f"Not compared: {error}")
    else:
        outcomes = uncompared(program, got)
    report = Report(outcomes, None, device.name, notice, reference.name, entries)
    if not (compiled and device.is_fast):
        return report

    session.report("Timing")
    timing = measuring.time_kernel(kernel, measuring.sample_inputs(kernel, samples))
    costs = PlanWalk(session.build(Build(compiled.target, skip)).lowering.result, samples.variables).costs
    origins = {launch.name: launch.origins for launch in compiled.plan.launches}
    times = [KernelTime(name, origins[name], seconds, costs[name]) for name, (_, seconds) in timing.launches.items()]
    session.report("Measuring the device")
    speed = Speed(timing.seconds, times, measuring.device_copy_rate(device.name), measuring.launch_note(kernel, timing))
    return report._replace(speed=speed)


def check(session: Session, job: CheckAll) -> Check:
    device = (device_named(job.device) if job.device else device_for(job.build.target)).usable()
    if device.target is None:
        raise GraphError("The interpreter has no entry points. Choose a device that compiles the graph.")
    program, compiled = session.elaboration.checked(), session.build(Build(device.target, job.build.skip)).compiled
    fixed = session.build(replace(job.build, target=device.target)).compiled if job.build.fixes_sizes else None
    for found in check_all(session.graph, program, compiled, device, _reference(session, job.against), fixed):
        session.report(found)
    return found
