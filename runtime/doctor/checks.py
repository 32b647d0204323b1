"""Runs one case on a device, and compares; or times it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ikun.emit import Compiled, compile
from ikun.emit.coverage import entry_points, other_plans
from ikun.lowering import explain
from ikun.model.errors import RunError
from ikun.model.samples.data import Samples
from ikun.model.samples.recipes import with_size
from ikun.runtime import build, load, measuring
from ikun.runtime.calling.compare import compare, parts
from ikun.runtime.calling.kernel import Kernel, PlanKernel
from ikun.runtime.devices import Device, probe
from ikun.runtime.doctor.case import Case, Sizes, parse_sizes

# What the first size of a case is multiplied by. A simulator is slow, and over SSH the arrays cross the link.
_GROWTH, _MODEST_GROWTH = 48, 4


_Reason: Any = str | None


class CannotRun(Exception):
    """The device may be sound, and still lack what this case needs."""


def require_host_compiler(compiled: Compiled, device: Device) -> None:
    if compiled.host_source and (reason := device.ask(_Reason, probe.lacks_compiler)):
        raise CannotRun(f"it has kernels for the CPU, and {reason}")


def check(case: Case, device: Device) -> int:
    """Gives how many entry points were launched. A wrong answer is a RunError."""
    if device.target is None:
        for sizes in case.runs():
            _verify(case, sizes, build(case.graph(), device.name))
        return 0
    runs = case.runs(_GROWTH if device.is_fast and not device.address else _MODEST_GROWTH)
    return len(check_entry_points(case, compile(case.graph(), device.target), device, runs))


def check_entry_points(case: Case, compiled: Compiled, device: Device, runs: Sequence[Sizes]) -> set[str]:
    """Runs at each of the sizes. While a kernel has entry points left, the host then chooses as it would for unaligned
    data, for arrays past 2^31 elements and for an older GPU.
    """
    require_host_compiler(compiled, device)
    kernel = load(compiled, device.name)
    first = [(sizes, _verify(case, sizes, kernel)) for sizes in runs]
    launched = set[str]().union(*(entries for _, entries in first))
    reachable = set(entry_points(compiled.plan))
    variants = [{each.entry for each in launch.variants} & reachable for launch in compiled.plan.launches]
    for as_if, other in other_plans(compiled.plan).items():
        if as_if and any(names - launched for names in variants):
            kernel = load(replace(compiled, plan=other), device.name)
            for sizes, entries in first:
                if any(names & entries and names - launched for names in variants):
                    launched |= _verify(case, sizes, kernel)
    return launched


def _verify(case: Case, sizes: Sizes, kernel: Kernel) -> set[str]:
    """Gives the entry points that were launched."""
    inputs, launched = case.inputs(sizes), set[str]()
    answers = case.answers(inputs)  # first, since a call may write to an Owned input
    try:
        outputs, launched = (
            measuring.traced_call(kernel, inputs) if isinstance(kernel, PlanKernel) else (kernel(**inputs), set())
        )
    except RunError as error:
        fault = "" if isinstance(answers, str) and answers in str(error) else str(error)
    else:
        fault = f"the run did not stop with {answers!r}" if isinstance(answers, str) else _difference(outputs, answers)
    if fault:
        where = ", ".join(f"{name} = {size}" for name, size in sizes.items())
        raise RunError(f"at {where}: {fault}" + f"\nlaunched: {', '.join(sorted(launched))}" * bool(launched))
    return launched


def _difference(outputs: Mapping[str, Any], answers: Mapping[str, Any]) -> str:
    for output, answer in answers.items():
        for (name, got), (_, want) in zip(parts(output, outputs[output]), parts(output, answer), strict=True):
            if got.dtype == want.dtype and np.array_equal(got, want):
                continue
            agrees, message = compare(got, want)
            # Whole numbers have met no rounding, and a tolerance would hide an element missing from a long sum.
            if not agrees or np.array_equal(want, np.round(want)):
                return f"{name}: {message}"
    return ""


def rates(case: Case, sizes: str, device: Device) -> tuple[float, float]:
    """The bytes a second that the case's plan moves, as `ikun bench` counts them, and those of a plain copy."""
    graph = case.graph()
    for name, size in parse_sizes(sizes).items():
        graph.data["samples"] = with_size(graph, name, size)
    compiled, samples = compile(graph, device.target or "cpu"), Samples(graph)
    assert compiled.lowering
    kernel, (cost,) = load(compiled, device.name), explain.costs(compiled.lowering.stages[-1:], samples.variables)
    seconds = measuring.time_kernel(kernel, measuring.sample_inputs(kernel, samples), 0.1).seconds
    return cost.bytes / seconds, measuring.copy_rate(kernel)
