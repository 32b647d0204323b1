"""A scatter's updates on a GPU: by atomics on device memory, or into bins in shared memory first."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import takewhile

from ikun.lowering.analysis import cost
from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import is_long
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.kernel.builder import element_of
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.domain import flat_indices
from ikun.lowering.schedule.analysis.nest import all_nodes, is_load
from ikun.lowering.schedule.analysis.traffic import once_through
from ikun.lowering.schedule.codegen.kernel_writer import Job, KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.spans import Spans
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.codegen.vector_access import Strip, choose_width, natural_width
from ikun.lowering.schedule.gpu.reduction_layouts import lanes_for
from ikun.lowering.schedule.gpu.threads import THREADS, Threads, stride_over, widths
from ikun.lowering.schedule.host.ranking import choose
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h
from ikun.model.ir.monoids import neutral_value
from ikun.model.ir.node import Node, Scatter, walk

_CHUNKS = 8  # updates for each thread, whose loads are in flight together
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
        loads = (
            each for each in all_nodes(host, [value, *at]) if is_load(host, each) and each.free <= {self.var, self.row}
        )
        self.ahead = [valid, *(load for load in loads if host.placement.safe(load))]  # what a thread may read early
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
    is_plain = bool(update.vars) and not any(is_long(each) for each in host.placement.body(node).inside)
    is_combined = update.atomic and update.combine != "set"
    if is_plain and is_combined and _is_by_data(update):
        layouts = [_flat(count, (Level.VECTOR, each), (Level.THREAD_X, THREADS)) for each in widths(_CHUNKS)]
        says = f"a thread takes {_CHUNKS} consecutive updates, and joins those of one element into one atomic"
        candidates = [Candidate("joined updates", lambda _: says, layouts, work, partial(_joined, job, node, layouts))]
    else:
        outer = len(update.vars) - 1 if is_plain and update.indices[-1:] == update.vars[-1:] else 0
        chunks = (Level.THREAD_X, THREADS if update.vars else 1), (Level.REGISTER, _CHUNKS if is_plain else 1)
        layout = _in_rows(job, update) if outer else _flat(count, *chunks)
        says = "neighbouring threads make neighbouring updates" + ", by atomics on device memory" * update.atomic
        candidates = [
            Candidate("direct scatter", lambda _: says, [layout], work, partial(_direct, job, node, layout, outer))
        ]
    if is_combined:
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


def _flat(count: h.Expr, *splits: tuple[Level, h.Expr]) -> Layout:
    return Layout((Axis.of("update", count, *splits, rest=Level.BLOCK_X),))


def _in_rows(job: Job, update: Scatter) -> Layout:
    """For updates of whole rows. A thread stays in one, so it finds and checks where that goes only once."""
    host, length = job.host, job.host.size(update.vars[-1].extent)
    rows, lanes = host.count(var.extent for var in update.vars[:-1]), lanes_for(length, 1, _CHUNKS)
    lanes = h.call("min", lanes, THREADS)
    row = Axis.of("row", rows, (Level.THREAD_Y, h.call("floordiv", THREADS, lanes)), rest=Level.BLOCK_X)
    blocks = Level.BLOCK_Y, cost.splits(host.target, rows, THREADS, length, THREADS * _CHUNKS)
    return Layout(
        (row, Axis.of("column", length, (Level.THREAD_X, lanes), (Level.REGISTER, _CHUNKS), blocks, rest=Level.LOOP))
    )


def _own_rows(update: Scatter) -> int:
    """How many leading axes are the updates' own variables, so that each of those rows has bins to itself."""
    axes = zip(update.vars[:-1], update.indices, update.base.shape)
    return sum(1 for _ in takewhile(lambda axis: axis[0] is axis[1] and axis[0].extent is axis[2], axes))


def _is_by_data(update: Scatter) -> bool:
    """Whether neighbouring updates go where the data says, and so gain nothing from being made side by side."""
    last = update.vars[-1]
    return any(is_element(node) and last in node.free for node in walk(update.indices[-1:], lambda n: last in n.free))


def _joined(job: Job, node: Node, layouts: Sequence[Layout]) -> None:
    """Sorted indices, as those of segments are, then take a fraction of the atomics."""
    updates = _Updates(job, node)
    k, code, pointer = updates.k, updates.code, updates.target.pointer
    threads, strip = Threads(k, layouts), Strip(code, updates.var, updates.roots)
    strip.widen(_CHUNKS)
    first, count = threads.first(0, name="i"), code.index(updates.var.extent)
    k.leave_if(k.prim("ge", first, count))
    place, total = k.variable(k.const(-1, INDEX), "place"), k.variable(k.const(0, updates.dtype), "total")

    def flush() -> None:
        with k.when(k.prim("ge", k.load(place), 0)):
            updates.atomic(pointer, k.load(place), k.load(total))

    def restart(offset: Value, value: Value) -> None:
        flush()
        k.store(place, None, offset)
        k.store(total, None, value)

    def join(offset: Value, value: Value) -> None:
        value = k.cast(value, updates.dtype)
        with k.when(k.prim("eq", offset, k.load(place)), otherwise=lambda: restart(offset, value)):
            k.store(total, None, k.prim(updates.combine, k.load(total), value))

    with strip.lanes(first, strip.fetch(first, count=k.prim("sub", count, first, name="left")), checked=True):
        updates.apply(join)
    flush()
    k.launch(f"Updates {job.targets}: a thread joins WIDTH consecutive updates where it can.", threads.configs(THREADS))


def _direct(job: Job, node: Node, layout: Layout, outer: int) -> None:
    """Neighbouring threads take neighbouring updates, which the memory system merges. `outer` axes pick a row."""
    updates, axis = _Updates(job, node, outer=outer), int(bool(outer))
    k, code, update, target = updates.k, updates.code, updates.update, updates.target
    threads, strip, count = (
        Threads(k, [layout]),
        Strip(code, updates.var, updates.roots),
        code.index(updates.var.extent),
    )
    chunks = threads.parts(axis, Level.REGISTER)
    strip.use(Spans(job.host, updates.var, [] if k.number(chunks) else updates.ahead, job.host.has, 1, dense=False))

    def make(offset: Value, value: Value) -> None:
        if update.atomic and update.vars:
            updates.atomic(target.pointer, offset, value)
        else:
            code.combine_into(target, offset, value, update.combine)

    if outer:
        k.narrowing.extent_fits(updates.row.extent)
        code.define(updates.row, row := threads.first(0, name="row"))
        k.leave_if(k.prim("or", k.prim("ge", row, code.index(updates.row.extent)), k.prim("eq", count, 0)))
        code.evaluate(root for root in updates.roots if updates.var not in root.free)
    with k.loop("start", 0, count, threads.step(axis)) if outer else nullcontext(0) as start:
        each_update = partial(threads.chunks, code, axis, "i", count, start)
        packs = strip.prefetch(chunks, each_update)
        with each_update() as (first, slot), strip.lanes(first, packs, slot):
            updates.apply(make)
    each = "one update" if k.number(chunks) else "CHUNKS updates"
    k.launch(f"Updates {job.targets}: {each} for each thread.", threads.configs(THREADS))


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
