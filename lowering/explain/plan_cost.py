"""What kernels and their launch plan cost at given sizes: the plan is walked, and a few threads of each launch."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any

from ikun.lowering import plan as steps
from ikun.lowering.explain.cost import Cost, Sizes, integer_result
from ikun.lowering.kernel.ir import INDEX, SMALL, Op, Region, Value
from ikun.lowering.plan import Launch, Step
from ikun.lowering.trace import Lowered
from ikun.model.ir import size_expr
from ikun.model.ir.node import PRIMITIVES
from ikun.model.ir.scalars import BOOL

_MOST_ROUNDS = 5000  # of the host's loops
_THREADS_SAMPLED = (0.0, 0.37, 0.71)  # how far through the grid, and through the block


class PlanWalk:
    """After the walk, `sizes` has the bytes of each buffer, and `costs` what all the runs of each launch cost."""

    def __init__(self, lowered: Lowered, sizes: Sizes) -> None:
        self.cost = Cost()
        self.costs: dict[str, Cost] = defaultdict(Cost)
        self.runs: Counter[int] = Counter()  # by the `id` of a Launch
        self.blocks: set[int] = set()  # the `id` of each list of steps that ran
        self._plan = plan = lowered.plan
        self._entries = {entry.name: (kernel, entry) for kernel in lowered.module.kernels for entry in kernel.entries}
        # Buffers are taken to be aligned, and what the device would report, to be true.
        self._values: dict[size_expr.Variable | size_expr.Aligned, Any] = defaultdict(lambda: 1, sizes.items())
        self._scratch: dict[str, int] = {}
        self._work: dict[Any, tuple[int, int, bool]] = {}
        self._rounds_left, self._reads = _MOST_ROUNDS, 0
        self.sizes = {name: len(buffer.data) for name, buffer in plan.buffers.items()}
        for parameter in plan.signature.inputs:
            arrays, names = [field for field in parameter.fields if field.shape], plan.inputs.get(parameter.name, ())
            for name, field in zip(names, arrays):
                axes = field.shape if len(names) == len(arrays) else field.shape[: parameter.rank]
                self.sizes[name] = prod(map(self._number, axes)) * plan.buffers[name].element.bytes
        self._run(plan.steps)

    def _number(self, expr: size_expr.Expr) -> int:
        return int(size_expr.evaluate(expr, self._values))

    def _run(self, block: Sequence[Step]) -> None:
        self.blocks.add(id(block))
        for step in block:
            match step:
                case steps.Let():
                    self._values[step.variable] = size_expr.evaluate(step.value, self._values)
                case steps.Allocate():
                    buffer = self._plan.buffers[step.buffer]
                    self.sizes[step.buffer] = max(self._number(step.count), 0) * buffer.element.bytes
                    if buffer.role == "scratch":
                        self._scratch[step.buffer] = self.sizes[step.buffer]
                        self.cost.scratch = max(self.cost.scratch, sum(self._scratch.values()))
                case steps.Release():
                    self._scratch.pop(step.buffer, None)
                case steps.Zero():
                    self.cost.bytes += self.sizes[step.buffer]
                case steps.Copy():
                    self.cost.bytes += 2 * self._number(step.bytes)
                case steps.Read():
                    self._reads, self.cost.guessed = self._reads + 1, True
                    counts = (size // self._plan.buffers[name].element.bytes for name, size in self.sizes.items())
                    self._values[step.variable] = max(1, *counts)
                case steps.Branch():
                    self._run(step.then if self._number(step.condition) else step.otherwise)
                case steps.While():
                    self._loop(step)
                case steps.Fork():
                    self._run(step.steps)
                case Launch():
                    self._launch(step)

    def _loop(self, loop: steps.While) -> None:
        reads = self._reads
        self._run(loop.test)
        asks_device = self._reads > reads
        while self._number(loop.condition):
            self._run(loop.body)
            self._run(loop.test)
            self._rounds_left -= 1
            if asks_device or self._rounds_left <= 0:
                self.cost.guessed = True
                break

    def _launch(self, launch: Launch) -> None:
        variant = next(variant for variant in launch.variants if self._number(variant.when))
        grid, block = (tuple(map(self._number, axes)) for axes in (variant.grid, variant.block))
        if min(grid) <= 0:
            return
        self.runs[id(launch)] += 1
        fields = launch.info.fields if launch.info else ()
        info = {name: self._number(value) for (name, kind), value in zip(fields, launch.values) if not kind.is_float}
        key = (variant.entry, grid, block)
        if key not in self._work:
            kernel, entry = self._entries[variant.entry]
            threads = [_Thread(grid, block, share, {**entry.constants}, info) for share in _THREADS_SAMPLED]
            for thread in threads:
                thread.run(kernel.body, prod(grid) * prod(block))
            operations, addressing = (sum(thread.counts[kind] for thread in threads) // len(threads) for kind in (0, 1))
            self._work[key] = operations, addressing, any(thread.guessed for thread in threads)
        for total in (self.cost, self.costs[launch.name]):
            total.launches += 1
            total.bytes += sum(self.sizes[name] for name in set(launch.buffers))
            total.operations += self._work[key][0]
            total.addressing += self._work[key][1]
            total.guessed |= self._work[key][2]


class _Thread:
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
