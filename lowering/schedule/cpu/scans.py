"""Scans and filters. Tasks fold their runs first, so that each then knows where its own starts from."""

from collections.abc import Sequence

from ikun.lowering.analysis.forms import evaluated, is_loop, streamed_scan
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.kernel.ir import INDEX, SMALL, Value
from ikun.lowering.schedule.analysis.scans import Scan
from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.cpu.accumulators import fold_run
from ikun.lowering.schedule.cpu.columns import by_strips
from ikun.lowering.schedule.cpu.grid import Grid
from ikun.lowering.schedule.cpu.lanes import Lanes
from ikun.lowering.schedule.cpu.rows import rows
from ikun.lowering.schedule.cpu.task import Task
from ikun.lowering.schedule.cpu.work import SCALAR_STEP, tasks_for, times, work
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Loop, Node
from ikun.model.ir.scalars import BOOL

_TILE, _WIDEST = 64, 256  # the elements of a Filter's tile, and the bytes of each


def whole_scan(job: Job, scan: Scan) -> None:
    host = job.host
    each = work(host, scan.elements if scan.keep else []) + SCALAR_STEP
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
    before = folds.variables(folds.neutral() if scan.keep else folds.start(), "{}_before")
    if totals:
        with k.loop("part", 0, code.number, unroll="scalar") as part:
            folds.accumulate(before, folds.load(folds.pointers(totals), part))

    def write(at: Value, results: Values) -> None:
        for read, which in scan.reads.items():
            code.define(read, results[which])
        code.write_all(job.writes, scan.elements, at)

    with code.hoisted(scan.var, folds.elements):
        if scan.keep:
            _filter(code, scan, *before)
        else:
            code.scan_run(folds, before, *code.run(code.length(scan.var)), write)
    code.launch(f"Computes {job.targets}: each task goes through its run, starting from those before it.", tasks)


def _filter(code: Task, scan: Scan, position: Value) -> None:
    k, placement, length = code.k, code.placement, code.length(scan.var)
    assert scan.keep
    start, stop = code.run(length)
    inside = evaluated(placement, scan.elements, code.has)
    if all(map(placement.safe, scan.elements)) and not any(map(is_loop, inside)):
        start = _filter_tiles(code, scan, position, start, stop)
    with k.loop("i", start, stop, unroll=code.unrolling([scan.node])) as at, code.scope({scan.var: at}):
        keep, slot = code.value(scan.keep), k.load(position)
        with code.when(keep):
            code.write_all(code.job.writes, scan.elements, slot)
        k.store(position, None, k.add(slot, k.cast(keep, INDEX)))
    if scan.kept:
        with k.when(k.prim("eq", code.number, k.prim("sub", k.place("grid_size"), 1), name="last")):
            k.store(k.pointer(scan.kept, write=True), 0, k.load(position))


def _filter_tiles(code: Task, scan: Scan, position: Value, start: Value, stop: Value) -> Value:
    """For elements that cost little and cannot fail. Gives where the rest of the run starts."""
    k, writes = code.k, code.job.writes
    assert scan.keep
    elements = {target.buffer: code.host.buffers[target.buffer].element for _, target in writes}
    is_whole = len(k.whole_buffers(writes)) == len(elements)
    if not is_whole or any(node.shape for node in scan.elements) or sum(e.bytes for e in elements.values()) > _WIDEST:
        return start
    k.comment("A whole tile is computed, and then what is kept of it is stored.")
    with code.whole_steps(start, stop, _TILE) as (first, rest):
        tiles = {buffer: k.local(element, _TILE, f"{buffer}_tile") for buffer, element in elements.items()}
        flags, count = k.local(BOOL, _TILE, "flags"), k.variable(k.const(0), "count")

        def stage(slot: Value, nodes: Sequence[Node]) -> None:
            code.evaluate(nodes)
            for (_, target), node in zip(writes, nodes):
                k.store(tiles[target.buffer], slot, code.raw(node), target.field)
            k.store(flags, slot, keep := code.value(nodes[-1]))
            k.store(count, None, k.add(k.load(count), k.cast(keep, SMALL)))

        code.each(scan.var, 0, _TILE, [*scan.elements, scan.keep], stage, base=first)
        for buffer, tile in tiles.items():
            k.do("store_kept", tile, flags, k.pointer(buffer, write=True), k.load(position), _TILE)
        k.store(position, None, k.add(k.load(position), k.load(count)))
    return rest


def column_scans(job: Job, axis: int) -> None:
    """Scans along any axis but the last. Neighbouring scans are the lanes of a vector."""
    host, grid = job.host, Grid(job, len(job.writes[0].node.shape))
    along = grid.variables[axis]
    found = streamed_scan(host.placement, grid.elements, along, host.has, is_safe=True)
    assert found
    scan, reads = found
    if scan.op == "scan" and any(state.shape for state in Loop.of(scan).states):
        rows(job, axis)
        return

    def write(lanes: Lanes) -> None:
        loop, arrays = lanes.start(scan, along)
        elements = replaced(host.b, grid.elements, {read: loop.steps[which] for read, which in reads.items()})
        with lanes.rounds(along, [scan], 0, lanes.code.length(along)):
            lanes.step(loop, arrays, elements, lambda _, nodes: grid.store(lanes.code, nodes))

    by_strips(grid, along, write)
