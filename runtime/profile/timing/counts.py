"""Runs a sample of a launch's blocks, and scales what they did to the whole grid."""

import math
import statistics
from collections import defaultdict

import numpy as np

from ikun.model.ir.primitives import Array
from ikun.runtime.profile.errors import NotModelled
from ikun.runtime.profile.interpreter import traffic
from ikun.runtime.profile.interpreter.block import Interpreter, Trace
from ikun.runtime.profile.interpreter.traffic import FIRST, FROM_DRAM, FROM_L2, LINES, PARTIAL, PASSES, WRITTEN
from ikun.runtime.profile.sass import Function
from ikun.runtime.profile.steps import ADDRESS_SHIFT, Launch
from ikun.runtime.profile.timing import h100

_FEWEST, _MOST, _BUDGET = 4, 1024, 150_000  # blocks in a sample; instructions after which it stops growing
_GOLDEN = (5**0.5 - 1) / 2

# One instruction of one warp, as a multiprocessor replays it.
EVENT = np.dtype([
    ("place", "i4"),
    ("passes", "f4"),  # through the L1's banks
    ("port", "f4"),  # cycles on the link to the L2
    ("reach", "f4"),  # -1: no result to wait for; 0: shared memory; 1: L1; 2 to 3: L2, plus the chance of DRAM
])  # fmt: skip
SPINS = 4  # the reach of a poll that waits for other blocks


class Counts:
    """`of` has each count of the whole grid, by name, for each place in the code."""

    def __init__(self, function: Function, launch: Launch) -> None:
        self.function, self.launch = function, launch
        self.blocks, threads = math.prod(launch.grid), math.prod(launch.block)
        self.warps, self.blocks_per_sm = -(-threads // 32), -(-self.blocks // h100.SMS)
        shared = max(function.shared, 1024) + launch.dynamic_shared  # the first kilobyte is the system's
        self.fitting, self.fit_limit = h100.resident_blocks(function.registers, shared, threads)
        if not self.fitting:
            raise NotModelled(f"{launch.entry}: one block has more {self.fit_limit} than a multiprocessor")
        self.resident = min(self.fitting, self.blocks_per_sm)
        self._l1_bytes = h100.L1_BYTES - self.resident * shared
        running = min(self.blocks, self.resident * h100.SMS)
        cache_lines = self._l1_bytes // 128 // self.resident, h100.L2_BYTES // 128 // running
        interpreter = Interpreter(function, launch, cache_lines)

        traces = self._sample(interpreter)
        self.sampled, scale = len(traces), self.blocks / len(traces)
        self.of: dict[str, Array] = defaultdict(lambda: np.zeros(len(function.code)))
        self.spins = {at for trace in traces for at, count in trace.memory.spins.items() if count}
        self.strays = sum(trace.memory.strays for trace in traces)
        self._share_sectors(traces, scale)
        self.events = [self._tally(trace, scale) for trace in traces]
        self.hottest = self._hottest_kilobyte(traces)
        # The block with the last ticket may finish the work of all.
        has_tickets = traces[0].memory.tickets and not self.spins and self.blocks > 1
        self.last = self._tally(interpreter.run(self.blocks - 1), 0) if has_tickets else None

    def total(self, name: str) -> float:
        return float(self.of[name].sum())

    def _sample(self, interpreter: Interpreter) -> list[Trace]:
        """Blocks spread over the grid: few if they are alike, many if their lengths differ."""
        (x, y, z), traces, lengths, steps = self.launch.grid, [], [], 0
        for i in range(min(self.blocks, _MOST)):
            row, column = int((0.4 + i * _GOLDEN) % 1 * y * z), int((0.4 + i * (2**0.5 - 1)) % 1 * x)
            traces.append(trace := interpreter.run(i if self.blocks <= _FEWEST else row * x + column))
            lengths.append(trace.issued())
            steps += trace.length
            alike = len(traces) >= _FEWEST and np.std(lengths) < 0.015 * np.mean(lengths) * len(traces) ** 0.5
            if alike or steps > _BUDGET * (4 if len(traces) > _FEWEST else 1):
                break
        return traces

    def _share_sectors(self, traces: list[Trace], scale: float) -> None:
        """Of the sectors that a block touches first, the share that comes from the L2, and from DRAM, by buffer.

        Blocks that touch more than a buffer holds must share it: DRAM gives it once, and a small one stays in the L1.
        """
        counts, written = defaultdict(list), set()
        for request in (request for trace in traces for request in trace.requests.values() if request.buffer):
            counts[request.buffer].append(request.counts)
            if request.kind != traffic.LOAD:
                written.add(request.buffer)
        sizes = {number: buffer.size for number, buffer in self.launch.buffers.items() if number in counts}
        first = {number: 32 * scale * np.array(counts[number])[..., FIRST].sum(dtype=float) for number in sizes}
        touched = {number: min(size, first[number]) for number, size in sizes.items()}
        self.footprint = float(sum(touched.values()))
        # How often the grid fetches an array that is too large for the L2.
        self.rereads = max((first[number] / size for number, size in sizes.items() if size > h100.L2_BYTES), default=0)
        self._l2_share, self._dram_share = defaultdict[int, float](float), defaultdict[int, float](float)
        for number, size in sizes.items():
            stays = number not in written and size <= self._l1_bytes / 2
            self._l2_share[number] = min(1, size * h100.SMS / max(first[number], 1)) if stays else 1
            self._dram_share[number] = touched[number] / max(first[number], 1) * (self.footprint > h100.L2_BYTES)

    def _add(self, name: str, places: Array, amounts: Array) -> None:
        self.of[name] += np.bincount(places, amounts, len(self.function.code))

    def _tally(self, trace: Trace, scale: float) -> list[Array]:
        """Adds a block to the totals, and gives each of its warps' events."""
        places, masks = trace.steps()
        events = np.zeros((self.warps, trace.length), EVENT)
        events["place"], events["reach"] = places, -1
        self._add("instructions", places, np.bitwise_count(masks) * float(scale))
        groups, read = defaultdict(list), set()
        for step, request in trace.requests.items():
            if request.repeats_poll:
                events["reach"][:, step] = SPINS
            else:
                groups[request.buffer, request.kind].append(step)
            if request.kind == traffic.LOAD:
                read.add(request.buffer)
        for (number, kind), listed in groups.items():
            steps, c = np.array(listed), np.array([trace.requests[step].counts for step in listed]).T.astype(float)
            made, is_store = c[PASSES] > 0, kind == traffic.STORE
            l2 = c[FIRST] * self._l2_share[number] + c[FROM_L2] + c[FROM_DRAM]
            dram = c[FIRST] * self._dram_share[number] + c[FROM_DRAM]
            if kind in (traffic.STORE, traffic.ATOMIC):
                l2 = c[WRITTEN]
                if number in read:  # an update in place: the load brought it in, and it must go back
                    dram = np.maximum(dram, l2 * self._dram_share[number])
            reach = np.where(l2 < 0.25, min(number, 1), 2 + np.minimum(dram / np.maximum(l2, 0.25), 1))
            events["passes"][:, steps] = c[PASSES]
            events["port"][:, steps] = np.maximum(l2 / 2, np.minimum(c[LINES], l2))  # 64 bytes, or one line, a cycle
            events["reach"][:, steps] = np.where(made & (not is_store), reach, -1)
            added = {"shared requests": made, "shared passes": c[PASSES], "bank conflicts": c[traffic.CONFLICTS]}
            if number:
                added = {
                    "global requests": made,
                    "global passes": c[PASSES],
                    "sectors fetched": c[traffic.SECTORS],
                    "sectors used": c[traffic.BYTES] / 32,
                    "l2 bytes": 32 * l2,
                    "dram bytes": 32 * dram,
                    "dram bytes again": 32 * c[FROM_DRAM],
                    "partial stores": c[PARTIAL] * self._dram_share[number],
                    "scattered stores": (c[LINES] >= 16) * is_store,
                    "atomic turns": c[WRITTEN] * (kind == traffic.ATOMIC),
                }
            for name, amounts in added.items():
                self._add(name, places[steps], amounts.sum(0) * scale)
        ran = (masks >> warp & 1 == 1 for warp in range(self.warps))
        return [own if steps.all() else own[steps] for own, steps in zip(events, ran)]

    def _hottest_kilobyte(self, traces: list[Trace]) -> float:
        """The atomic turns of the kilobyte that gets most, if most blocks go there."""
        hot = [trace.memory.atomic_turns for trace in traces]
        common = max((statistics.median(turns.get(kilobyte, 0) for turns in hot) for kilobyte in hot[0]), default=0)
        written = {kilobyte << 10 >> ADDRESS_SHIFT for kilobyte in hot[0]}
        room = sum(-(-buffer.size // 1024) for number, buffer in self.launch.buffers.items() if number in written)
        return max(common * self.blocks * (len(traces) > 1), self.total("atomic turns") / max(room, 1))
