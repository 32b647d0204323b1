"""From counts to microseconds: the multiprocessors' time with DRAM under load, or a bound of the whole chip."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ikun.runtime.profile.steps import Fill, Wait
from ikun.runtime.profile.timing import h100
from ikun.runtime.profile.timing.counts import Counts
from ikun.runtime.profile.timing.h100 import FITTED, Fitted
from ikun.runtime.profile.timing.multiprocessor import Multiprocessor

_SATURATED = 0.8  # a launch whose busiest unit works less than this share of the time is limited by latency
_IDLE_LATENCY = 512  # cycles: the power of two below that of an idle DRAM


class Time(NamedTuple):
    microseconds: float
    limit: str
    busy: dict[str, float]  # for how many of them each unit works


def time_of(step: Counts | Fill | Wait, fitted: Fitted = FITTED) -> Time:
    if isinstance(step, Counts):
        return _of_launch(step, fitted)
    if isinstance(step, Wait):
        return Time(h100.HOST_WAIT_US, "host wait", {})
    moving = step.moved / (fitted.dram_bytes_per_us if step.moved > h100.L2_BYTES else h100.L2_BYTES_PER_US)
    return Time(h100.LAUNCH_US + moving, "DRAM" if moving > h100.LAUNCH_US else "launch", {})


def _of_launch(counts: Counts, fitted: Fitted) -> Time:
    multiprocessor, total = Multiprocessor(counts, fitted), counts.total

    def at_latency(latency: float) -> float:
        """Between two replays, at latencies that are powers of two."""
        below = 1 << min(int(math.log2(latency)), 14)
        first, second = multiprocessor.replay(below).time, multiprocessor.replay(2 * below).time
        return first + max(second - first, 0) * (latency / below - 1)

    chip = {
        "DRAM": total("dram bytes") / fitted.dram_bytes_per_us + total("partial stores") * fitted.partial_store_us,
        "L2": total("l2 bytes") / h100.L2_BYTES_PER_US,
        "atomics": max(counts.hottest, total("atomic turns") / h100.L2_SLICES) * fitted.atomic_us,
    }
    running = max(_under_load(at_latency, chip["DRAM"], fitted), *chip.values())
    busy, tail = chip | multiprocessor.replay(_IDLE_LATENCY).busy, multiprocessor.last_block(_IDLE_LATENCY)
    busiest = max(busy, key=busy.__getitem__)
    cause = busiest if busy[busiest] > _SATURATED * running else "latency"
    parts = {cause: running, "last block": tail, "launch": h100.LAUNCH_US}
    return Time(float(sum(parts.values())), max(parts, key=parts.__getitem__), busy | {"last block": tail})


def _under_load(at_latency: Callable[[float], float], dram: float, fitted: Fitted) -> float:
    """The time at which the DRAM's load gives the very latency at which the multiprocessors take that time."""
    low, high = dram, 0.0
    for _ in range(40):
        time = (low + high) / 2 if high else max(2 * low, at_latency(fitted.dram_latency))
        latency = fitted.dram_latency * (1 + fitted.queueing * dram / max(time - dram, 1e-9))
        low, high = (time, high) if at_latency(latency) > time else (low, time)
    return high or low
