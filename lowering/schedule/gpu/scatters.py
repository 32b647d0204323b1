"""A scatter's updates on a GPU: by atomics on device memory, or into bins in shared memory first."""

from collections.abc import Callable
from functools import partial
from itertools import takewhile

from ikun.lowering.analysis import cost
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.kernel.builder import element_of
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.domain import flat_indices
from ikun.lowering.schedule.analysis.traffic import once_through
from ikun.lowering.schedule.codegen.kernel_writer import Job, KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.codegen.vector_access import Strip, choose_width, natural_width
from ikun.lowering.schedule.gpu.threads import THREADS, stride_over, widths
from ikun.lowering.schedule.host.ranking import choose
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h
from ikun.model.ir.monoids import neutral_value
from ikun.model.ir.node import Node, Scatter

_UPDATES_FOR_EACH_BIN = 4  # with fewer, clearing and adding up a private bin costs more than it saves


class _Updates:
    def __init__(self, job: Job, node: Node, suffix: str = "", outer: int = 0) -> None:
        """The first `outer` variables are `row`, and the rest `var`."""
        host, update = job.host, Scatter.of(node)
        self.row, rows = flat_indices(host, [var.extent for var in update.vars[:outer]])
        self.var, indices = flat_indices(host, [var.extent for var in update.vars[outer:]])
        valid, value, *at = (
            host.substitute(arg, dict(zip(update.vars, rows + indices))) for arg in node.args[node.bound + 1 :]
        )
        self.update = update._replace(valid=valid, value=value, indices=tuple(at))
        self.count = host.count(var.extent for var in update.vars[outer:])
        self.k = KernelWriter(job, suffix)
        self.code = ThreadCodegen(self.k, [valid, value, *at])
        self.target = self.code.stored(job.writes[0].target, node.shape, write=True)
        self.dtype = element_of(self.target.pointer)
        self.combine = {"and": "bit_and", "or": "bit_or"}.get(update.combine, update.combine)
        self.k.narrowing.extent_fits(self.var.extent)
        self.roots = [valid, host.b.guard(valid, value), *(host.b.guard(valid, index) for index in at)]

    def apply(self, make: Callable[[Value, Value], object], outer: int = 0) -> None:
        """Calls `make(offset, value)` if the present update is valid. The offset is within the `outer` axes."""
        code, update = self.code, self.update
        row, indices = code.host.b.index(update.base, *update.indices[:outer]), update.indices[outer:]
        with code.valid(update):
            make(code.offset(row, indices) if indices else self.k.const(0), code.value(update.value))

    def atomic(self, pointer: Value, offset: Value, value: Value) -> None:
        self.k.make("atomic", self.dtype, pointer, offset, self.k.cast(value, self.dtype), attr=self.combine)


def scatter(job: Job, node: Node) -> None:
    host, update = job.host, Scatter.of(node)
    count, work = host.count(var.extent for var in update.vars), once_through(job, [node])
    layout = Layout((Axis.of("update", count, (Level.THREAD_X, THREADS if update.vars else 1), rest=Level.BLOCK_X),))
    says = "a thread makes one update" + ", by an atomic on device memory" * update.atomic
    candidates = [Candidate("direct scatter", lambda _: says, [layout], work, partial(_direct, job, node))]
    if update.atomic and update.combine != "set":
        room, outer = host.target.shared_bytes * 2 // 3 // max(node.dtype.bytes, 4), _own_rows(update)
        bins, updates = host.count(node.shape[outer:]), host.count(var.extent for var in update.vars[outer:])
        few = h.call("le", bins, room)
        if outer or not isinstance(bins, int):
            few = h.every(few, h.call("le", h.product(bins, _UPDATES_FOR_EACH_BIN), updates))
        few = h.every(few, h.call("le", THREADS, updates) if outer else 1)
        width = natural_width(host, [(update.vars[-1], node.args[node.bound + 1 :])], []) if update.vars else 1
        blocks = h.clamp(h.ceil_div(count, THREADS * width), 1, host.target.resident_blocks // 2)
        splits = (Level.VECTOR, width), (Level.THREAD_X, THREADS), (Level.BLOCK_X, blocks)
        private = "the bins are few, so a block collects its updates in shared memory first"
        layout = Layout((Axis.of("update", count, *splits, rest=Level.LOOP),))
        candidates.insert(
            0,
            Candidate(
                "private bins", lambda _: private, [layout], work, partial(_private, job, node, room, outer), few
            ),
        )
    choose(job, candidates, ordered=True)


def _own_rows(update: Scatter) -> int:
    """How many leading axes are the updates' own variables, so that each of those rows has bins to itself."""
    axes = zip(update.vars[:-1], update.indices, update.base.shape)
    return sum(1 for _ in takewhile(lambda axis: axis[0] is axis[1] and axis[0].extent is axis[2], axes))


def _direct(job: Job, node: Node) -> None:
    updates = _Updates(job, node)
    k, update, target = updates.k, updates.update, updates.target
    first = k.global_thread("i")
    k.leave_if(k.prim("ge", first, updates.code.index(updates.var.extent)))

    def make(offset: Value, value: Value) -> None:
        if update.atomic and update.vars:
            updates.atomic(target.pointer, offset, value)
        else:
            updates.code.combine_into(target, offset, value, update.combine)

    # One update for each thread keeps a row's updates adjacent, which the memory system merges.
    with updates.code.scope({updates.var: first}):
        updates.apply(make)
    threads = THREADS if update.vars else 1
    k.launch(
        f"Updates {job.targets}: one update for each thread.",
        [LaunchConfig([h.ceil_div(updates.count, threads)], [threads], threads)],
    )


def _private(job: Job, node: Node, room: int, outer: int) -> None:
    """Blocks along x take the rows of the first `outer` axes; those along y, or without rows x, share the updates."""
    host, updates = job.host, _Updates(job, node, "_binned", outer)
    k, code = updates.k, updates.code
    count, rows = host.count(node.shape[outer:]), host.count(node.shape[:outer])
    strip = Strip(code, updates.var, updates.roots)
    strip.widen(choose_width(job, [strip]))
    shortest = h.largest(h.product(count, _UPDATES_FOR_EACH_BIN), THREADS * strip.width * 4)
    blocks = host.let("blocks", cost.splits(host.target, rows, 2 * THREADS, updates.count, shortest))
    # Copies of a bin lie side by side, and a lane always uses the same one: no two lanes meet in a bank.
    fitting = h.call("floordiv", room, h.call("max", count, 1))
    most = h.call("min", h.call("floordiv", h.call("ceil_pow2", h.call("add", fitting, 1)), 2), WARP)
    worthwhile = h.call("floordiv", updates.count, h.product(blocks, h.largest(count, 1), _UPDATES_FOR_EACH_BIN))
    sets = h.call("min", most, h.call("ceil_pow2", worthwhile))
    bins, copies, thread = k.info(count, hint="bins"), k.info(sets, hint="copies"), k.place("thread_index")
    size = count * most if isinstance(count, int) and isinstance(most, int) else room
    private = k.shared(updates.dtype, max(size, 1), "private_bins")
    nothing = k.const(neutral_value(updates.combine, updates.dtype), updates.dtype)
    with k.loop("slot", thread, k.mul(bins, copies), THREADS) as slot:
        k.store(private, slot, nothing)
    k.do("barrier")
    own = k.prim("bit_and", thread, k.prim("sub", copies, 1), name="own_copy")

    def update(_: Value) -> None:
        updates.apply(lambda at, value: updates.atomic(private, k.add(k.mul(at, copies), own), value), outer)

    def update_strip(first: Value) -> None:
        with strip.lanes(first, strip.fetch(first)):
            update(first)

    row = k.cast(k.place("block_index"), INDEX) if outer else k.const(0)
    with code.scope({updates.row: row}):
        axis = int(bool(outer))
        worker, workers = k.global_thread("worker", axis), k.mul(k.place("grid_size", axis), THREADS, name="workers")
        stride_over(strip, worker, workers, False, job.hint("unrolled", range(1, 65)) or 2, update_strip, update)
    k.do("barrier")
    with k.loop("bin", thread, bins, THREADS) as at:
        total = k.variable(nothing, "total")
        with k.loop("copy", 0, copies) as copy:
            staggered = k.prim("bit_and", k.add(copy, thread), k.prim("sub", copies, 1))
            k.store(
                total,
                None,
                k.prim(updates.combine, k.load(total), k.load(private, k.add(k.mul(at, copies), staggered))),
            )
        with k.when(k.prim("ne", k.load(total), nothing)):
            updates.atomic(updates.target.pointer, k.add(k.mul(row, bins), at), k.load(total))
    grid = [rows, blocks] if outer else [blocks]
    shapes = [LaunchConfig(grid, [THREADS], THREADS, {"WIDTH": each}) for each in widths(strip.width)]
    k.launch(f"Updates {job.targets}: each block collects its updates in shared memory first.", shapes)
