"""Splits the folds of a few long rows among blocks. Blocks cannot wait for one another, so each fold takes a launch."""

from collections import Counter
from collections.abc import Callable

from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.plan import Branch, Let, Step
from ikun.lowering.plan.buffer_use import renamed
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.gpu.whole_reduction import share
from ikun.model.ir import size_expr as h
from ikun.model.ir.scalars import I64, Scalar


class Relay:
    """Launch number `step` reads the blocks' parts of the folds before that one, and leaves those of that one too.

    The last has them all, and writes the outputs. With one block along y, a single launch does everything.
    """

    def __init__(self, k: KernelWriter, rows: h.Expr, splits: h.Expr) -> None:
        self._k, self._host, self._rows, self.splits = k, k.host, rows, splits
        self._step, self._steps = k.host.variable("step"), 0
        self._slots = Counter[Scalar]()
        self._buffers: dict[Scalar, tuple[str, str]] = {}  # a launch reads the first and fills the second

    def fold(self, folds: Folds, total: Values, row: Value, sweep: Callable[[], None]) -> None:
        """Sets the variables `total` to the fold of the row. `sweep` gives each thread's part of this block's."""
        k, code = self._k, folds.code
        lane, lanes, splits = k.place("thread_index"), k.place("block_size"), k.place("grid_size", 1)
        pending = k.prim("le", k.info(self._step), self._steps, name="pending")
        places = [self._place(I64 if part.dtype is INDEX else part.dtype, row) for part in folds.parts]

        def earlier(block: Value) -> Values:
            loads = (k.load(k.pointer(before), k.add(first, block)) for before, _, first in places)
            return [k.cast(value, part.dtype) for value, part in zip(loads, folds.parts)]

        def leave(values: Callable[[], Values]) -> None:
            with k.when(k.prim("eq", lane, 0)):
                for (_, after, first), value in zip(places, values()):
                    k.store(k.pointer(after, write=True), k.add(first, k.place("block_index", 1)), value)

        def fold_parts() -> None:
            with share(k, "part", splits, lane, lanes, in_order=not folds.commutative) as part:
                folds.accumulate(total, earlier(part), in_order=False)
            leave(lambda: earlier(k.place("block_index", 1)))

        code.either(pending, sweep, fold_parts)
        folds.across_block(total, lane, lanes)
        with k.when(k.prim("and", pending, k.prim("gt", splits, 1))):
            leave(lambda: folds.load(total))
            k.do("return")
        self._steps += 1

    def _place(self, dtype: Scalar, row: Value) -> tuple[str, str, Value]:
        """The buffers for one more value, and where the row's parts of it start."""
        k, host = self._k, self._host
        if dtype not in self._buffers:
            self._buffers[dtype] = host.declare("parts", dtype), host.declare("next_parts", dtype)
            k.filled.add(self._buffers[dtype][1])
        line = k.add(k.mul(self._slots[dtype], k.place("grid_size")), row)
        self._slots[dtype] += 1
        return *self._buffers[dtype], k.mul(line, k.place("grid_size", 1), name="first_part")

    def launch(self, launch: Callable[[], None]) -> None:
        host, is_split = self._host, h.call("lt", 1, self.splits)
        for dtype, pair in self._buffers.items():
            for buffer in pair:
                count = h.product(self._rows, self.splits, self._slots[dtype])
                host.allocate(buffer, h.call("select", is_split, count, 0))
        self._k.note_filled(self._k.job.writes)
        launch()
        last, earlier = host.steps.pop(), list[Step]()
        swapped = {one: other for pair in self._buffers.values() for one, other in (pair, pair[::-1])}
        for step in range(self._steps):
            earlier += [renamed(last, swapped) if (self._steps - step) % 2 else last, Let(self._step, step + 1)]
        host.steps += [Let(self._step, 0), Branch(is_split, tuple(earlier)), last]
