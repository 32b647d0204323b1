"""A bound on the work of a plan on any target: follows a few threads of each launch through its kernel IR."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any

from ikun.lowering.explain.cost import integer_result
from ikun.lowering.explain.plan_cost import PlanWalk
from ikun.lowering.kernel.ir import INDEX, SMALL, Op, Region, Value
from ikun.model.ir.node import PRIMITIVES
from ikun.model.ir.scalars import BOOL

THREADS_SAMPLED = (0.0, 0.37, 0.71)  # how far through the grid, and through the block


def work_of(lowered, sizes):
    """The plan's cost, with its operations on values and on indices."""
    walk = PlanWalk(lowered, sizes)
    entries = {entry.name: (kernel, entry) for kernel in lowered.module.kernels for entry in kernel.entries}
    for (name, grid, block, values), times in walk.launched.items():
        kernel, entry = entries[name]
        fields = kernel.info.fields if kernel.info else ()
        info = {field: int(value) for (field, kind), value in zip(fields, values) if not kind.is_float}
        threads = [Thread(grid, block, share, {**entry.constants}, info) for share in THREADS_SAMPLED]
        for thread in threads:
            thread.run(kernel.body, prod(grid) * prod(block) * times)
        walk.cost.operations += sum(thread.counts[0] for thread in threads) // len(threads)
        walk.cost.addressing += sum(thread.counts[1] for thread in threads) // len(threads)
        walk.cost.guessed |= any(thread.guessed for thread in threads)
    return walk.cost


class Thread:
    """Follows one thread's integers, to learn which way it branches and how often it loops."""

    def __init__(
        self, grid: Sequence[int], block: Sequence[int], share: float, constants: dict[str, int], info: dict[str, int]
    ) -> None:
        self.counts = [0, 0]  # operations on values, and on indices
        self.guessed = False
        self._known: dict[Value, int | None] = {}
        self._given: dict[str, Any] = {
            "grid_size": grid,
            "block_size": block,
            "block_index": [int(length * share) for length in grid],
            "thread_index": [int(length * share) for length in block],
            "constant": constants,
            "load_info": defaultdict(lambda: None, info),
        }

    def run(self, region: Region, times: int) -> bool:
        """Counts `region` that many times. False if the thread leaves the kernel in it."""
        known = self._known
        for op in region.ops:
            operands = [known.get(operand) for operand in op.operands]
            if op.name == "return" or (op.regions and not self._enter(op, operands, times)):
                return False
            if op.name in self._given:
                known[op.results[0]] = self._given[op.name][op.attr]
            elif op.name == "const":
                known[op.results[0]] = op.attr if isinstance(op.attr, int) else None
            elif op.name in PRIMITIVES or op.name == "copy":
                known[op.results[0]] = integer_result(op.name, operands)
                on_indices = all(operand.type in (INDEX, SMALL, BOOL) for operand in op.operands)
                if op.name != "copy":
                    self.counts[on_indices] += times * (2 if op.name in ("fma", "mul_add") else 1)
            elif op.name in ("udot", "atomic", "foreign"):
                self.counts[0] += times
        return True

    def _enter(self, op: Op, operands: list[int | None], times: int) -> bool:
        if op.name == "if":
            if operands[0] is None:
                for arm in op.regions:
                    self.run(arm, times)
                return True
            taken = op.regions[0 if operands[0] else 1]
            goes_on = self.run(taken, times)
            self._known.update(zip(op.results, map(self._known.get, taken.yields)))
            return goes_on
        rounds = 1 if op.name == "call" else None
        if op.name in ("for", "doubling"):
            self._known[op.regions[0].arguments[0]] = operands[0]
            start, stop, step = [*operands, 2][:3]
            if start is not None and stop is not None and step:
                doublings = (max(stop - 1, 0) // max(start, 1)).bit_length()
                rounds = doublings if op.name == "doubling" else max(-((start - stop) // step), 0)
        self.guessed |= rounds is None
        for region in op.regions:
            self.run(region, times * (1 if rounds is None else rounds))
        return True
