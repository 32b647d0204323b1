"""The launches, bytes and scratch memory of a plan at given sizes, for any target. The profiler counts instructions."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any

from ikun.lowering import plan as steps
from ikun.lowering.explain.cost import Cost, Sizes
from ikun.lowering.plan import Launch, Step
from ikun.lowering.trace import Lowered
from ikun.model.ir import size_expr

_MOST_ROUNDS = 5000  # of the host's loops


class PlanWalk:
    """After the walk, `sizes` has the bytes of each buffer, and `costs` what all the runs of each launch cost."""

    def __init__(self, lowered: Lowered, sizes: Sizes) -> None:
        self.cost = Cost()
        self.costs: dict[str, Cost] = defaultdict(Cost)
        self.runs: Counter[int] = Counter()  # by the `id` of a Launch
        self.blocks: set[int] = set()  # the `id` of each list of steps that ran
        self.launched = Counter[
            tuple[str, tuple[int, ...], tuple[int, ...], tuple[Any, ...]]
        ]()  # entry, grid, block, info
        self._plan = plan = lowered.plan
        # Buffers are taken to be aligned, and what the device would report, to be true.
        self._values: dict[size_expr.Variable | size_expr.Aligned, Any] = defaultdict(lambda: 1, sizes.items())
        self._scratch: dict[str, int] = {}
        self._rounds_left, self._reads = _MOST_ROUNDS, 0
        self.sizes = {name: len(buffer.data) for name, buffer in plan.buffers.items()}
        for parameter in plan.signature.inputs:
            arrays, names = [field for field in parameter.fields if field.shape], plan.inputs.get(parameter.name, ())
            for name, field in zip(names, arrays):
                axes = field.shape if len(names) == len(arrays) else field.shape[: parameter.rank]
                self.sizes[name] = prod(map(self._number, axes)) * plan.buffers[name].element.bytes
        self._run(plan.steps)

    @property
    def variables(self) -> dict[size_expr.Variable, Any]:
        return {name: value for name, value in self._values.items() if isinstance(name, size_expr.Variable)}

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
        self.launched[
            variant.entry, grid, block, tuple(size_expr.evaluate(each, self._values) for each in launch.values)
        ] += 1
        for total in (self.cost, self.costs[launch.name]):
            total.launches += 1
            total.bytes += sum(self.sizes[name] for name in set(launch.buffers))
