"""Replays sampled blocks on one multiprocessor: four schedulers, their pipes, the L1, and memory at a fixed latency.

The stalls and scoreboards are the ones that ptxas wrote, so loads in flight and occupancy count as they really do.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ikun.model.ir.primitives import Array
from ikun.runtime.profile.jit import jit
from ikun.runtime.profile.sass import Instruction
from ikun.runtime.profile.timing import h100
from ikun.runtime.profile.timing.counts import SPINS, Counts
from ikun.runtime.profile.timing.h100 import BRANCH_LATENCY, L1_LATENCY, L2_LATENCY, OTHER_LATENCY, SHARED_LATENCY

_BUDGET = 400_000  # events to replay, unless one wave has more
_QUEUE = 64  # cycles of work that may wait for the L1 before a warp stalls
_NEVER = 1e30
PLAIN, BARRIER, SHUFFLE, FENCE, BRANCH, COPY, COMMIT, AWAIT = range(8)
_KINDS = {
    "BAR": BARRIER, "SHFL": SHUFFLE, "MEMBAR": FENCE, "BRA": BRANCH, "BRX": BRANCH, "CALL": BRANCH, "RET": BRANCH,
    "LDGSTS": COPY, "LDGDEPBAR": COMMIT, "DEPBAR": AWAIT,
}  # fmt: skip
UNITS = ["issue", *h100.PIPES, "L1", "L2 link"]
_STATIC = np.dtype([
    *((name, "i4") for name in ("kind", "pipe", "stall", "sets", "waits", "argument")),
    ("cycles", "f4"),
    ("trips", "f4"),
])  # fmt: skip


class Replay(NamedTuple):
    """In microseconds, for the multiprocessor that gets most blocks."""

    time: float
    busy: dict[str, float]  # by unit


class Multiprocessor:
    def __init__(self, counts: Counts, fitted: h100.Fitted) -> None:
        self._counts, self._fitted, self._table = counts, fitted, _describe(counts.function.code, counts.spins)
        self._events = _joined(counts.events)
        lengths = np.array([sum(map(len, sample)) for sample in counts.events])
        waves = max(int(_BUDGET / lengths.mean() / counts.resident), 1)
        self._blocks = min(counts.blocks_per_sm, waves * counts.resident)
        self._scale = counts.blocks_per_sm * lengths.mean() / np.resize(lengths, self._blocks).sum()
        self._replays: dict[float, Replay] = {}

    def replay(self, dram_latency: float) -> Replay:
        if dram_latency not in self._replays:
            time, busy = self._run(self._events, self._counts.resident, self._blocks, dram_latency)
            self._replays[dram_latency] = Replay(time * self._scale, dict(zip(UNITS, (busy * self._scale).tolist())))
        return self._replays[dram_latency]

    def last_block(self, dram_latency: float) -> float:
        """What the block that finishes the work of all takes, beyond the time of any other."""
        if not self._counts.last:
            return 0
        last, usual = (self._run(each, 1, 1, dram_latency)[0] for each in (_joined([self._counts.last]), self._events))
        return max(last - usual, 0)

    def _run(self, events: tuple[Array, Array], resident: int, blocks: int, latency: float) -> tuple[float, Array]:
        fitted, free, busy = self._fitted, np.zeros((4, len(UNITS))), np.zeros(len(UNITS))
        constants = float(latency), fitted.issue_cycles, fitted.pass_cycles, fitted.block_start, fitted.look_back_wait
        cycles = _replay(*events, self._table, self._counts.warps, resident, blocks, free, busy, constants)
        return cycles / h100.CYCLES_PER_US, busy / h100.CYCLES_PER_US


def _joined(blocks: Sequence[Sequence[Array]]) -> tuple[Array, Array]:
    """The events of all warps, and where those of each start."""
    warps = [warp for block in blocks for warp in block]
    return np.concatenate([warp.view("V16") for warp in warps]).view(warps[0].dtype), np.cumsum([0, *map(len, warps)])


def _describe(code: Sequence[Instruction], spins: Collection[int]) -> Array:
    rows = []
    for each in code:
        pipe, cycles = h100.pipe_of(each)
        is_wait = each.op == "DEPBAR"
        sets, argument = (int(each.operands[0][2]), int(each.operands[1], 16)) if is_wait else (each.sets, 0)
        rows.append((_KINDS.get(each.op, PLAIN), pipe, each.stall, sets, each.waits, argument, cycles, 1))
    table = np.array(rows, _STATIC)
    loops = [range(each.target, at + 1) for at, each in enumerate(code) if each.op == "BRA" and each.target < at]
    for spin in spins:  # the polls and fences in the loop around it are a look-back
        for loop in sorted((loop for loop in loops if spin in loop), key=len)[:2][-1:]:
            for at in loop:
                if code[at].op == "MEMBAR" or (code[at].op == "LDG" and "STRONG" in code[at].mods):
                    table["trips"][at] = h100.LOOK_BACK_TRIPS
    return table


@jit
def _set_ready(ready: Array, first: Array, warp: int, time: float) -> None:
    """A tournament over the warps: `first[1]` is the one that is ready soonest, and of equals the lowest."""
    node, winner = warp + h100.WARPS_PER_SM, warp
    ready[node], first[node] = time, warp
    while node > 1:
        rival = ready[node ^ 1]
        if rival < time or (rival == time and node & 1):
            time, winner = rival, first[node ^ 1]
        node >>= 1
        ready[node], first[node] = time, winner


@jit
def _replay(
    events: Array,
    starts: Array,
    table: Array,
    warps: int,
    resident: int,
    blocks: int,
    free: Array,
    busy: Array,
    constants: tuple[float, float, float, float, float],
) -> float:
    """The cycles that `blocks` take, with the sampled ones used in turn. Adds those of each unit's work to `busy`."""
    dram_latency, issue_cycles, pass_cycles, block_start, spin = constants
    np.random.seed(0)
    most, samples = h100.WARPS_PER_SM, (len(starts) - 1) // warps
    times, numbers = np.zeros((2 * most + 1, 2 * most)), np.zeros((8, 2 * most), np.int64)
    ready, boards, copies = times[0], times[1 : most + 1], times[most + 1 :]
    first, at, end, commits, parked = numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]
    alive, arrived, vacant = numbers[5], numbers[6], numbers[7]
    for node in range(2 * most):
        ready[node], vacant[node] = _NEVER, node
    l1_free = link_free = now = 0.0
    started, vacancies = 0, resident
    while True:
        while vacancies and started < blocks:
            vacancies -= 1
            slot = vacant[vacancies]
            start = now + (block_start * (0.5 + np.random.random()) if started >= resident else 0)
            for w in range(warps):
                listed = started % samples * warps + w
                at[slot * warps + w], end[slot * warps + w] = starts[listed], starts[listed + 1]
                _set_ready(ready, first, slot * warps + w, start)
            alive[slot], started = warps, started + 1
        if ready[1] == _NEVER:
            return max(now, l1_free, link_free)
        w, now = first[1], ready[1]
        event, slot, scheduler = events[at[w]], w // warps, w & 3
        i = table[event["place"]]
        kind, pipe, reach = i["kind"], 1 + i["pipe"], event["reach"]
        t = max(now, free[scheduler, 0])
        if pipe and free[scheduler, pipe] > t + 2:  # let another warp have the slot
            _set_ready(ready, first, w, free[scheduler, pipe])
            continue
        free[scheduler, 0] = t + issue_cycles
        busy[0] += issue_cycles / 4
        if pipe:
            free[scheduler, pipe] = max(t, free[scheduler, pipe]) + i["cycles"]
            busy[pipe] += i["cycles"] / 4
        after, done = t + i["stall"] + BRANCH_LATENCY * (kind == BRANCH), t + OTHER_LATENCY

        passes = (event["passes"] + (kind == SHUFFLE)) * pass_cycles
        if passes:
            l1_free = max(l1_free, t) + passes
            done = l1_free + (L1_LATENCY if reach == 1 else SHARED_LATENCY)
            if event["port"]:
                link_free = max(link_free, l1_free - passes) + event["port"]
            if reach >= 2:
                is_far = np.random.random() < reach - 2 and i["trips"] == 1
                latency = dram_latency if is_far else L2_LATENCY * i["trips"]
                done = max(link_free, l1_free) + latency * (0.7 + 0.6 * np.random.random())
            after = max(after, l1_free - _QUEUE, link_free - 4 * _QUEUE if event["port"] else 0)
            busy[-2] += passes
            busy[-1] += event["port"]
        if reach == SPINS:
            done = t + spin * dram_latency * (0.7 + 0.6 * np.random.random())
        elif kind == FENCE:
            after = done = t + L2_LATENCY * i["trips"]
        elif kind == COPY:  # cp.async: a wait names how many of the latest groups may still be under way
            copies[w, commits[w] % 8], done = max(done, copies[w, commits[w] % 8]), t
        elif kind == COMMIT:
            commits[w] += 1
            done = copies[w, commits[w] % 8] = copies[w, (commits[w] - 1) % 8]
        elif kind == AWAIT:
            after, done = max(after, copies[w, (commits[w] - 1 - i["argument"]) % 8]), t
        if kind != COMMIT:
            boards[w, i["sets"]] = max(boards[w, i["sets"]], done)

        at[w] += 1
        if at[w] == end[w]:
            after = _NEVER
            alive[slot] -= 1
            if not alive[slot]:
                vacant[vacancies] = slot
                vacancies += 1
        else:
            waits = table[events[at[w]]["place"]]["waits"]
            for board in range(6 if waits else 0):
                if waits >> board & 1:
                    after = max(after, boards[w, board])
            if kind == BARRIER:
                boards[w, 6], after, parked[w] = after, _NEVER, 1
                arrived[slot] += 1
        _set_ready(ready, first, w, after)
        if arrived[slot] and arrived[slot] == alive[slot]:
            arrived[slot] = 0
            for other in range(slot * warps, slot * warps + warps):
                if parked[other]:
                    parked[other] = 0
                    _set_ready(ready, first, other, max(t + OTHER_LATENCY, boards[other, 6]))
