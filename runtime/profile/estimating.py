"""Estimates the steps of a call, and puts what each launch does beside the lines of its source."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import fields

import numpy as np

from ikun.emit import Compiled
from ikun.runtime import nvrtc
from ikun.runtime.profile.recording import Recording
from ikun.runtime.profile.results import KernelProfile, StepProfile, Work
from ikun.runtime.profile.sass import Function, disassemble, own_line
from ikun.runtime.profile.steps import Fill, Launch
from ikun.runtime.profile.timing import h100
from ikun.runtime.profile.timing.bounds import time_of
from ikun.runtime.profile.timing.counts import Counts


def estimate(compiled: Compiled, call: Recording) -> list[StepProfile]:
    functions = _machine_code(compiled, {step.entry for step in call.steps if isinstance(step, Launch)})
    profiles: dict[Hashable, StepProfile] = {}
    for step in call.steps:
        if isinstance(step, Fill) and step.zeroed:
            step.zeroed.zero()
        key = step.key if isinstance(step, Launch) else (step.name, isinstance(step, Fill) and step.moved)
        if key in profiles:
            profiles[key].count += 1
        elif isinstance(step, Launch):
            profiles[key] = _of_launch(compiled, Counts(functions[step.entry], step))
        else:
            time = time_of(step)
            share = _memory_share(step.moved, time.microseconds) if isinstance(step, Fill) else 0
            profiles[key] = StepProfile(step.name, time.microseconds, time.limit, share)
    return list(profiles.values())


def _machine_code(compiled: Compiled, entries: Collection[str]) -> dict[str, Function]:
    if not entries:
        return {}
    source = "\n".join(map(max, zip(*(compiled.only(entry).split("\n") for entry in entries), strict=True)))
    return disassemble(nvrtc.cubin(source, h100.ARCHITECTURE, options=["-lineinfo"]))


def _memory_share(touched: float, microseconds: float) -> float:
    return min(touched / h100.FITTED.dram_bytes_per_us / microseconds, 1)


def _of_launch(compiled: Compiled, counts: Counts) -> StepProfile:
    time, function, issued = time_of(counts), counts.function, counts.of["instructions"]
    columns = np.array([counts.of[each.name.replace("_", " ")] for each in fields(Work)]).T
    lines: dict[int, list[int]] = defaultdict(list)
    mix: dict[str, float] = defaultdict(float)
    for at in np.flatnonzero(issued).tolist():
        line = own_line(function.code[at], compiled.origins)
        lines[compiled.entries[function.name].stop - 1 if line is None else line].append(at)
        mix[function.code[at].op] += float(issued[at] / counts.total("instructions"))
    kernel = KernelProfile(
        blocks=counts.blocks,
        threads=int(np.prod(counts.launch.block)),
        registers=function.registers,
        shared_bytes=max(function.shared - 1024, 0) + counts.launch.dynamic_shared,
        occupancy=counts.resident * counts.warps / h100.WARPS_PER_SM,
        occupancy_limit=counts.fit_limit if counts.resident == counts.fitting else "the number of blocks",
        busy=time.busy,
        mix=dict(sorted(mix.items(), key=lambda item: -item[1])),
        work=Work(*columns.sum(0).tolist()),
        lines={line: Work(*columns[places].sum(0).tolist()) for line, places in sorted(lines.items())},
        notes=list(_notes(counts, mix)),
    )
    share = _memory_share(counts.footprint, time.microseconds)
    return StepProfile(function.name, time.microseconds, time.limit, share, kernel)


def _notes(counts: Counts, mix: dict[str, float]) -> Iterator[str]:
    total = counts.total
    if (local := mix.get("LDL", 0) + mix.get("STL", 0)) >= 0.001:
        yield f"{local:.1%} of the instructions use local memory: spills, or an array with a computed index."
    if total("scattered stores") > 0.1 * total("global requests"):
        yield "Each lane stores to a line of its own. The one such kernel measured took 3.3 times its estimate."
    if (partial := total("partial stores")) > 0.1 * total("sectors fetched"):
        yield f"{partial / 1e6:,.1f} M sectors are stored only in part, which costs DRAM more than whole ones."
    if (again := total("dram bytes again")) > 0.1 * total("dram bytes") + 1e6:
        yield f"{again / 1e6:,.0f} MB are read again after leaving the L2. The real caches may keep more."
    if counts.rereads > 4:
        yield (
            f"Blocks fetch a large array {counts.rereads:,.0f} times over. The model has DRAM give it once, "
            "which holds only if those that share a part run together."
        )
    if counts.spins:
        yield "Blocks wait for each other, and the model has one fitted constant for that wait."
    if mix.keys() & {"HMMA", "IMMA", "DMMA", "LDGSTS"}:
        yield "Tensor cores and cp.async are modelled from published rates, which no measurement has checked."
    if counts.strays:
        yield "Addresses left their buffers, so the made-up values may have misled this kernel."
