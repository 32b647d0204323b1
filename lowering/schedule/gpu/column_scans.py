"""Scans along any axis but the last, where neighbouring scans are adjacent in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

from ikun.lowering.analysis import cost
from ikun.lowering.analysis.forms import is_parallel_scan, streamed_scan, within
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Axis, Layout, Level, Split
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.domain import flat_indices, opened
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.scans import in_scan_order, scanned_axis
from ikun.lowering.schedule.analysis.traffic import once_through
from ikun.lowering.schedule.codegen.kernel_writer import Job, KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.scalar_codegen import View
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.gpu.threads import Threads, strided
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h

_THREADS, _SHORTEST_RUN = 512, 32


class _Columns:
    """One kernel over the scans of a job. Threads along x take a scan each."""

    def __init__(self, job: Job, axis: int, suffix: str = "") -> None:
        host, ((self._array, self._target),) = job.host, job.writes
        others = [*self._array.shape[:axis], *self._array.shape[axis + 1 :]]
        (self.column, self._indices), self.along = flat_indices(host, others), host.b.var(self._array.shape[axis])
        self._indices.insert(axis, self.along)
        element = opened(host, self._array, self._indices)
        (self._element,), self._indices[axis] = in_scan_order(host, [element], self.along)
        # `scanned_axis` has judged it safe to run, which is harder to prove once the other axes are flattened.
        found = streamed_scan(host.placement, [self._element], self.along, host.has, is_safe=True)
        assert found
        self.scan, self._reads = found
        self.k, self.count = KernelWriter(job, suffix), host.count(others)
        self.code = ThreadCodegen(self.k, [self._element])
        self.columns, self.mine = self.code.index(self.column.extent), self.k.global_thread("column")
        self.live = self.k.prim("lt", self.mine, self.columns, name="live")

    def write(self, at: Value, states: Sequence[Value | View]) -> None:
        code, result = self.code, self.code.stored(self._target, self._array.shape, write=True)
        with code.scope({self.along: at, **{read: states[which] for read, which in self._reads.items()}}):
            self.k.store(result.pointer, code.offset(self._array, self._indices), code.raw(self._element), result.field)

    @contextmanager
    def own_run(self) -> Iterator[Value]:
        """Threads and blocks along y each have a run of the scan."""
        k, length = self.k, self.code.index(self.along.extent)
        runs = k.mul(k.place("grid_size", 1), k.place("block_size", 1))
        with strided(k, "i", length, self.run, runs, in_order=True, unroll=8) as at, self.code.scope({self.along: at}):
            yield at

    @cached_property
    def run(self) -> Value:
        k = self.k
        first = k.mul(k.cast(k.place("block_index", 1), INDEX), k.place("block_size", 1))
        return k.add(first, k.place("thread_index", 1), name="own_run")

    def before_in_block(self, folds: Folds, own: Values) -> Values:
        """Variables with the fold of the runs of the threads above this one, given the variables `own` of each."""
        k, totals = self.k, folds.shared(_THREADS, "{}_of_run")
        across, x, y = k.place("block_size"), k.place("thread_index"), k.place("thread_index", 1)
        folds.store(totals, k.add(k.mul(y, across), x), folds.load(own))
        k.do("barrier")
        k.leave_if(k.prim("not", self.live))
        before = folds.variables(name="{}_in_block")
        with k.loop("earlier", 0, y) as run:
            folds.accumulate(before, folds.load(totals, k.add(k.mul(run, across), x)))
        return before

    def place(self, line: Value) -> Value:
        """Where this thread's scan has its value, in a buffer with one for each scan on each line."""
        return self.k.add(self.k.mul(line, self.columns), self.mine)


def column_scans(nest: Nest) -> list[Candidate] | str:
    """`out[i, j] = f(scan(x[:, j])[i])`."""
    job, host, (loops, *others) = nest.job, nest.host, nest.loops
    if others or not nest.has_one_shape or (axis := scanned_axis(host, loops.element, loops.variables[:-1])) is None:
        return "it does not read one scan down each column"
    scans = _Columns(job, axis)
    is_split, length = is_parallel_scan(scans.scan), host.size(scans.along.extent)
    across, height, splits = _spread(job, scans) if is_split else (2 * WARP, 1, 1)
    run = Split(Level.LOOP, h.ceil_div(length, h.product(height, splits)))
    down = Axis("row", length, (run, Split(Level.THREAD_Y, height), Split(Level.BLOCK_Y, splits)))
    layout = Layout((down, Axis.of("column", scans.count, (Level.THREAD_X, across), rest=Level.BLOCK_X)))
    says = "neighbouring threads scan neighbouring columns" + ", and those along y split each into runs" * is_split
    work = once_through(job, [scans.scan], h.call("min", splits, 2))
    return [Candidate("column scan", lambda _: says, [layout], work, partial(_write, job, axis, layout))]


def _write(job: Job, axis: int, layout: Layout) -> None:
    """Threads along y split a scan: each folds a run, and then scans it from its start.

    If the scans are so few that blocks split them too, an earlier launch folds the runs.
    """
    host, last = job.host, _Columns(job, axis)
    k, code = last.k, last.code
    if not is_parallel_scan(last.scan):
        k.leave_if(k.prim("not", last.live))
        with code.scope({last.column: last.mine}):
            code.scan_each(last.scan, last.write)
        k.launch(f"Computes {job.targets}: a thread runs each scan in order.", Threads(k, [layout]).configs(_THREADS))
        return

    names = {Level.THREAD_X: "block_width", Level.THREAD_Y: "block_height", Level.BLOCK_Y: "splits"}
    (shape,), run, y = Threads(k, [layout], names).configs(_THREADS), last.run, k.place("thread_index", 1)
    splits, height = shape.grid[1], shape.block[1]
    with code.scope({last.column: last.mine}):
        folds = Folds(code, [last.scan], last.along)
        own, running = folds.variables(name="own_{}"), folds.variables(name="running_{}")
        lines = h.call("select", h.call("lt", 1, splits), h.product(splits, last.count), 0)
        of_runs = folds.scratch(h.product(lines, height), "run_{}") if splits != 1 else []
        of_blocks = folds.scratch(lines, "block_{}") if splits != 1 else []
        k.narrowing.counts_to(h.product(lines, height))

        def fold_run() -> None:
            with code.when(k.prim("lt", y, k.prim("sub", k.place("block_size", 1), 1))), last.own_run():
                folds.accumulate(own, folds.element())

        def load_runs() -> None:
            folds.store(own, None, folds.load(folds.pointers(of_runs), last.place(run)))
            with k.loop("block", 0, k.place("block_index", 1)) as block:
                folds.accumulate(running, folds.load(folds.pointers(of_blocks), last.place(block)))

        with code.when(last.live):
            code.either(k.prim("eq", k.place("grid_size", 1), 1) if splits != 1 else None, fold_run, load_runs)
        folds.accumulate(running, folds.load(last.before_in_block(folds, own)))
        with last.own_run() as at:
            folds.accumulate(running, folds.element())
            last.write(at, folds.finish(folds.load(running))[0])
    host.either(h.call("lt", 1, splits), lambda: _fold_runs(job, axis, shape, of_runs, of_blocks), lambda: None)
    k.launch(f"Computes {job.targets}: threads along x take a scan each, and those along y split it.", [shape])


def _spread(job: Job, scans: _Columns) -> tuple[h.Expr, h.Expr, h.Expr]:
    host, length = job.host, job.host.size(scans.along.extent)
    idle = h.ceil_div(host.target.resident_blocks * _THREADS // 4, h.largest(scans.count, 1))
    wanted = h.call("ceil_pow2", h.call("min", idle, h.ceil_div(length, _SHORTEST_RUN)))
    narrowest = h.call("min", h.call("ceil_pow2", scans.count), WARP // 2)
    across = h.largest(h.call("floordiv", _THREADS, wanted), narrowest)
    height, blocks = h.call("floordiv", _THREADS, across), h.ceil_div(scans.count, across)
    each_round = _THREADS * cost.cost_of(within(host.placement, [scans.scan]), scans.scan.args[0]).time
    shortest = h.product(height, cost.shortest_share(host.target, each_round))
    splits = 1 if host.one_launch else cost.splits(host.target, blocks, 2 * _THREADS, length, shortest)
    return across, height, splits


def _fold_runs(job: Job, axis: int, shape: LaunchConfig, of_runs: Sequence[str], of_blocks: Sequence[str]) -> None:
    first = _Columns(job, axis, "_totals")
    k, code, run = first.k, first.code, first.run
    k.narrowing.counts_to(job.host.counts[of_runs[0]])
    with code.scope({first.column: first.mine}):
        folds = Folds(code, [first.scan], first.along)
        own = folds.variables(name="own_{}")
        with code.when(first.live), first.own_run():
            folds.accumulate(own, folds.element())
        total = first.before_in_block(folds, own)
        folds.store(folds.pointers(of_runs, write=True), first.place(run), folds.load(own))
        with code.when(k.prim("eq", k.place("thread_index", 1), k.prim("sub", k.place("block_size", 1), 1))):
            folds.accumulate(total, folds.load(own))
            folds.store(
                folds.pointers(of_blocks, write=True), first.place(k.place("block_index", 1)), folds.load(total)
            )
    k.launch(f"The first step to {job.targets}: each thread folds a run, and each block its threads' runs.", [shape])
