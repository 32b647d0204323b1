"""Scans and filters. Tasks fold their runs first, so that each then knows where its own starts from."""

from collections.abc import Sequence

from ikun.lowering.kernel.ir import INDEX
from ikun.lowering.schedule.cpu.accumulators import fold_run
from ikun.lowering.schedule.cpu.grid import Grid
from ikun.lowering.schedule.cpu.lanes import Lanes
from ikun.lowering.schedule.cpu.task import Task
from ikun.lowering.schedule.cpu.work import ACCESS, SCALAR_STEP, tasks_for, times, work
from ikun.lowering.schedule.folding import Folds, Values
from ikun.lowering.schedule.forms import evaluated, is_loop, streamed_scan
from ikun.lowering.schedule.frame import Job
from ikun.lowering.schedule.scans import Scan
from ikun.lowering.schedule.tiles.axes import replaced
from ikun.model.ir import host as h
from ikun.model.ir.scalars import BOOL

_WIDEST = 1024


def whole_scan(job: Job, scan: Scan) -> None:
    host = job.host
    each = work(host, scan.elements if scan.keep else []) + SCALAR_STEP
    # Two launches have twice the threads to wake.
    tasks = host.let("tasks", tasks_for(host, work(host, [scan.node]) + times(host, [scan.var.extent]) * each))
    totals: list[str] = []
    if tasks != 1:
        code = Task(job, [scan.node], "_totals")
        folds = Folds(code, [scan.node], scan.var)
        totals = folds.scratch(tasks, "run_{}")
        run = code.run(code.length(scan.var), parts=code.k.info(tasks))
        folds.store(folds.pointers(totals, write=True), code.number, fold_run(code, folds, *run))
        code.launch(f"The first step to {job.targets}: each task but the last folds its run.", h.call("sub", tasks, 1))
    code = Task(job, [scan.node, *scan.elements])
    k, folds = code.k, Folds(code, [scan.node], scan.var)
    before = folds.variables(name="{}_before")
    if totals:
        with k.loop("part", 0, code.number, unroll="scalar") as part:
            folds.accumulate(before, folds.load(folds.pointers(totals), part))
    with code.hoisted(scan.var, folds.elements):
        _filter(code, scan, folds, before, totals) if scan.keep else _scan(code, scan, folds, before)
    code.launch(f"Computes {job.targets}: each task goes through its run, starting from those before it.", tasks)


def _scan(code: Task, scan: Scan, folds: Folds, before: Values) -> None:
    k = code.k
    (start,) = folds.finish(folds.load(before))
    running = folds.variables(start, "running_{}")
    started = [] if folds.commutative else [k.const(True, BOOL)]
    run = code.run(code.length(scan.var))
    with k.loop("i", *run, unroll=code.unrolling([scan.node])) as at, code.scope({scan.var: at}):
        results = folds.combine([*folds.load(running), *started], folds.element(), in_order=True)
        folds.store(running, None, results)
        for read, which in scan.reads.items():
            code.define(read, results[which])
        code.write_all(code.job.writes, scan.elements, at)


def _filter(code: Task, scan: Scan, folds: Folds, before: Values, totals: Sequence[str]) -> None:
    k, placement, (position,) = code.k, code.placement, before
    assert scan.keep
    length, last = code.length(scan.var), k.prim("eq", code.number, k.prim("sub", k.place("grid_size"), 1), name="last")
    inside = evaluated(placement, scan.elements, code.has)
    eager = all(map(placement.safe, scan.elements)) and not any(map(is_loop, inside))
    room = h.joined("min", *(code.host.counts[write.target.buffer] for write in code.job.writes))
    end = k.variable(k.info(room, hint="room"), "end")
    if eager and totals:
        with k.when(k.prim("not", last)):
            k.store(end, None, k.add(k.load(position), folds.load(folds.pointers(totals), code.number)[0]))
    if eager:
        k.comment("Every element is written, and overwritten unless it is kept: no branch depends on the data.")
    with k.loop("i", *code.run(length), unroll=code.unrolling([scan.node])) as at, code.scope({scan.var: at}):
        keep, slot = code.value(scan.keep), k.load(position)
        with code.when(k.prim("lt", slot, k.load(end)) if eager else keep):
            code.write_all(code.job.writes, scan.elements, slot)
        k.store(position, None, k.add(slot, k.cast(keep, INDEX)))
    if scan.kept:
        with k.when(last):
            k.store(k.pointer(scan.kept, write=True), 0, k.load(position))


def column_scans(job: Job, axis: int) -> None:
    """Scans along any axis but the last. Neighbouring scans are the lanes of a vector."""
    host, grid = job.host, Grid(job, len(job.writes[0].node.shape))
    along, column = grid.variables[axis], grid.column
    found = streamed_scan(host.placement, grid.elements, along, host.has)
    assert found
    (scan, reads), code = found, Task(job, grid.elements)
    width = job.wish("tiled", range(1, _WIDEST + 1)) or _WIDEST // 2
    others = [var for var in grid.variables if var is not along]
    strips = h.product(*map(grid.size, others[:-1]), h.ceil_div(grid.size(column), width))
    with (
        code.k.loop("strip", *code.run(code.k.info(strips, hint="strips"))) as strip,
        grid.tile_at(code, strip, {column: width}, others) as spans,
    ):
        lanes = Lanes(code, column, *spans[column], width)
        loop, arrays = lanes.start(scan, along)
        elements = replaced(host.b, grid.elements, {read: loop.steps[which] for read, which in reads.items()})
        with code.k.loop("k", 0, code.length(along)) as at, code.scope({along: at}):
            lanes.step(loop, arrays, elements, lambda _, nodes: grid.store(code, nodes))
    tasks = tasks_for(host, times(host, grid.shape) * (len(grid.nodes) + 2 * ACCESS))
    code.launch(
        f"Computes {job.targets}: each task runs {width} scans in step.",
        h.joined("min", tasks, strips, host.count(grid.shape)),
    )
