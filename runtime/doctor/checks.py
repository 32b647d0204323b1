"""Runs one case on a device, and compares; or times it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ikun.emit import Compiled, compile
from ikun.lowering import explain, plan
from ikun.model.errors import RunError
from ikun.model.samples.data import Samples
from ikun.model.samples.recipes import with_size
from ikun.runtime import build, load, measuring
from ikun.runtime.compare import compare, parts
from ikun.runtime.devices import Device
from ikun.runtime.doctor.case import Case, Sizes, parse_sizes
from ikun.runtime.kernel import Kernel, PlanKernel

# What the first size of a case is multiplied by. A simulator is slow, and over SSH the arrays cross the link.
_GROWTH, _MODEST_GROWTH = 48, 4


class WrongAnswer(Exception):
    pass


def check(case: Case, device: Device) -> int:
    """Gives how many entry points were launched. Raises WrongAnswer, or whatever the device raises."""
    if device.target is None:
        for sizes in case.runs():
            _verify(case, sizes, build(case.graph(), device.name))
        return 0
    runs = case.runs(_GROWTH if device.is_fast and not device.address else _MODEST_GROWTH)
    return len(check_entry_points(case, compile(case.graph(), device.target), device, runs))


def check_entry_points(case: Case, compiled: Compiled, device: Device, runs: Sequence[Sizes]) -> set[str]:
    """Runs at each of the sizes, and then again without the variants that were launched, while that reaches others.

    A variant is right wherever its condition holds, though an earlier one is faster. So those for unaligned data, and
    for arrays past 2^31 elements, can be checked on ordinary inputs.
    """
    kernel = load(compiled, device.name)
    first = [(sizes, _verify(case, sizes, kernel)) for sizes in runs]
    launched = set[str]().union(*(entries for _, entries in first))
    for sizes, entries in first:
        reached = [one for one in compiled.plan.launches if any(each.entry in entries for each in one.variants)]
        while any(each.entry not in launched for launch in reached for each in launch.variants):
            rest = replace(compiled.plan, steps=tuple(_without(compiled.plan.steps, launched)))
            if not (more := _verify(case, sizes, load(replace(compiled, plan=rest), device.name)) - launched):
                break
            launched |= more
    return launched


def _without(steps: Sequence[plan.Step], entries: Collection[str]) -> Iterator[plan.Step]:
    for step in steps:
        if isinstance(step, plan.Launch):
            *others, last = step.variants
            yield replace(step, variants=(*(each for each in others if each.entry not in entries), last))
        else:
            bodies: dict[str, Any] = {name: tuple(_without(body, entries)) for name, body in plan.bodies(step).items()}
            yield replace(step, **bodies)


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
        raise WrongAnswer(f"at {where}: {fault}" + f"\nlaunched: {', '.join(sorted(launched))}" * bool(launched))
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
