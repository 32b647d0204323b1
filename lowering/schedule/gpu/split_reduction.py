"""Folds that several blocks share. Each block leaves its part in memory, and the parts are then folded in order.

The grid depends only on the sizes, so a result has the same bits on every run.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.plan import Branch, Let, Step
from ikun.lowering.plan.buffer_use import renamed
from ikun.lowering.schedule.analysis.domain import Domain
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.gpu.threads import THREADS, strided
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import BOOL, I64, U32, Scalar

_PARTS_FOR_A_THREAD, _FEWEST_ACROSS = 8, 8


class Partials:
    """For folds whose results only give the elements of `domain`. With one block along y, that finishes them itself."""

    def __init__(
        self, folds: Folds, domain: Domain, splits: h.Expr, always: bool = False, nodes: Sequence[Node] = ()
    ) -> None:
        """With `always`, even a single part goes through the second launch.

        `nodes` stand for the folds in the elements of `domain`, if their own do not.
        """
        self._nodes = nodes or folds.nodes
        self._folds, self._domain, self._splits = folds, domain, splits
        self._is_split = 1 if always else h.call("lt", 1, splits)
        count = h.call("select", self._is_split, h.product(splits, domain.count), 0)
        self._buffers = folds.scratch(splits if domain.count == 1 else count, "partial_{}")

    def store(self, element: Value, values: Values, part: Value | None = None) -> None:
        folds = self._folds
        folds.store(
            folds.pointers(self._buffers, write=True),
            self._place(folds, part or folds.k.place("block_index", 1), element),
            values,
        )

    def _place(self, folds: Folds, part: Value, element: Operand) -> Value:
        k = folds.k
        return k.add(k.mul(part, folds.code.index(self._domain.var.extent)), element)

    def finish_in_last_block(self, total: Values, element: Value, lanes: Value) -> None:
        """For blocks that have one element each. All leave but the last, whose variables `total` get the whole fold."""
        folds, k, thread = self._folds, self._folds.k, self._folds.k.place("thread_index")
        most = 1 if self._domain.count == 1 else k.host.target.resident_blocks
        tickets = k.pointer(k.host.scratch("tickets", U32, most, counter=True), write=True)
        is_last, splits = k.shared(BOOL, 1, "is_last"), k.place("grid_size", 1)
        k.comment("Publish this block's part and take a ticket: the block with the last ticket sees every part.")
        with k.when(k.prim("eq", thread, 0)):
            self.store(element, folds.load(total))
            k.do("fence")
            ticket = k.make("atomic", U32, tickets, element, k.const(1, U32), attr="add", name="ticket")
            last = k.prim("eq", ticket, k.cast(k.prim("sub", splits, 1), U32), name="last")
            k.do("fence")
            k.store(is_last, 0, last)
            with k.when(last):
                k.do("atomic_store", tickets, element, k.const(0, U32))
        k.do("barrier")
        k.leave_if(k.prim("not", k.load(is_last, 0)))
        folds.store(total, None, folds.neutral())
        with strided(k, "part", splits, thread, lanes, in_order=not folds.commutative) as part:
            values = folds.load_fresh(folds.pointers(self._buffers, write=True), self._place(folds, part, element))
            folds.accumulate(total, values, in_order=False)
        folds.store(total, None, folds.across_block(total, thread, lanes))

    def finish(self) -> None:
        """Plans a second launch, once the first is planned."""
        self._folds.k.host.either(self._is_split, self._fold_parts, lambda: None)

    def _fold_parts(self) -> None:
        domain, host = self._domain, self._domain.job.host
        job = domain.job._replace(writes=[write for write in domain.job.writes if write.node.shape == domain.extents])
        k = KernelWriter(job, "_finish")
        code = ThreadCodegen(k, domain.elements)
        folds, element, y = (
            Folds(code, self._nodes, merges=self._folds.merges),
            k.global_thread("i"),
            k.place("thread_index", 1),
        )
        live, total = k.prim("lt", element, code.index(domain.var.extent), name="live"), folds.variables()
        parts, height = k.info(self._splits, hint="parts"), k.place("block_size", 1)
        with code.when(live), strided(k, "part", parts, y, height, in_order=not folds.commutative, unroll=4) as part:
            values = folds.load(folds.pointers(self._buffers), self._place(folds, part, element))
            folds.accumulate(total, values, in_order=False)
        folds.down_block(total, nullcontext, THREADS, for_all=False)
        with code.when(k.prim("and", live, k.prim("eq", y, 0))), code.scope({domain.var: element}):
            folds.define(folds.load(total))
            code.write_all(job.writes, domain.elements, element)
        k.note_filled(job.writes)
        tallest = h.call("floordiv", THREADS, h.call("min", h.call("ceil_pow2", domain.count), _FEWEST_ACROSS))
        wanted = h.call("ceil_pow2", h.ceil_div(self._splits, _PARTS_FOR_A_THREAD))
        tall = host.let("block_height", h.call("min", wanted, tallest))
        wide = h.call("floordiv", THREADS, tall)
        config = LaunchConfig([h.ceil_div(domain.count, wide)], [wide, tall], THREADS)
        k.launch(f"Computes {job.targets} from the parts, when blocks have split the fold.", [config])


class Relay:
    """For rows that are gone over again after a fold. Blocks cannot wait for one another, so each fold takes a launch.

    The same kernel is launched with `step` 0, 1, ... It takes the folds before that step from their parts, computes
    its parts of the next, and leaves. The last launch writes the outputs. With one block along y, one launch does all.
    """

    def __init__(self, k: KernelWriter, rows: h.Expr, splits: h.Expr) -> None:
        self._k, self._host, self._rows, self.splits = k, k.host, rows, splits
        self._step, self._steps = k.host.variable("step"), 0
        self._slots = Counter[Scalar]()
        self._buffers: dict[Scalar, tuple[str, str]] = {}  # a launch reads the first and fills the second

    def fold(self, folds: Folds, total: Values, row: Value, sweep: Callable[[], None]) -> Values:
        """The fold of the row. `sweep` sets the variables `total` to each thread's part of this block's."""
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
            with strided(k, "part", splits, lane, lanes, in_order=not folds.commutative) as part:
                folds.accumulate(total, earlier(part), in_order=False)
            leave(lambda: earlier(k.place("block_index", 1)))

        code.either(pending, sweep, fold_parts)
        whole = folds.across_block(total, lane, lanes)
        with k.when(k.prim("and", pending, k.prim("gt", splits, 1))):
            leave(lambda: whole)
            k.do("return")
        self._steps += 1
        return whole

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
