"""Scans and filters. Tasks fold their runs first, so that each then knows where its own starts from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ikun.lowering.analysis.forms import evaluated, is_loop, streamed_scan
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.kernel.ir import INDEX, Value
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
from ikun.model.ir.node import Loop
from ikun.model.ir.scalars import BOOL

_CHAINS, _STAGGER = 4, 16  # staggered, so that the runs do not all fall in the same sets of the cache


def whole_scan(job: Job, scan: Scan) -> None:
    host = job.host
    each = work(host, scan.elements if scan.keep else []) + SCALAR_STEP
    tasks = host.let("tasks", tasks_for(host, work(host, [scan.node]) + times(host, [scan.var.extent]) * each))
    if scan.node.op == "scan" and tasks != 1:
        _in_chains(job, scan, tasks)
        return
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
    before = _earlier_runs(folds, totals, code.number)
    with code.hoisted(scan.var, folds.elements):
        if scan.keep:
            _filter(code, scan, folds, before, totals)
        else:
            running = folds.variables(folds.finish(folds.load(before))[0], "running_{}")
            with k.loop("i", *code.run(code.length(scan.var)), unroll=code.unrolling([scan.node])) as at:
                _advance(code, scan, folds, running, None, at)
    code.launch(f"Computes {job.targets}: each task goes through its run, starting from those before it.", tasks)


def _earlier_runs(folds: Folds, totals: Sequence[str], count: Value) -> Values:
    """Variables with the fold of the first `count` runs."""
    before = folds.variables(name="{}_before")
    if totals:
        with folds.k.loop("part", 0, count, unroll="scalar") as part:
            folds.accumulate(before, folds.load(folds.pointers(totals), part))
    return before


def _advance(code: Task, scan: Scan, folds: Folds, running: Values, slot: Value | None, at: Value) -> None:
    """Takes in the element `at`, and writes its results."""
    started = [] if folds.commutative else [code.k.const(True, BOOL)]
    with code.scope({scan.var: at}):
        results = folds.combine([*folds.load(running, slot), *started], folds.element(), in_order=True)
        folds.store(running, slot, results)
        for read, which in scan.reads.items():
            code.define(read, results[which])
        code.write_all(code.job.writes, scan.elements, at)


def _in_chains(job: Job, scan: Scan, tasks: h.Expr) -> None:
    """The user's function cannot be vectorised. A task takes several runs by turns, so no step waits for the last."""
    host, count = job.host, job.host.size(scan.var.extent)
    is_shared, runs = h.call("lt", 1, tasks), h.product(tasks, _CHAINS)
    share = host.let("share", h.call("select", is_shared, h.call("add", h.ceil_div(count, runs), _STAGGER), count))

    @contextmanager
    def by_turns(code: Task, folds: Folds) -> Iterator[tuple[Value, Value]]:
        k, length = code.k, code.k.info(share)
        with (
            code.hoisted(scan.var, folds.elements),
            k.loop("j", 0, length, unroll=code.unrolling([scan.node])) as step,
            k.loop("chain", 0, _CHAINS, unroll="full") as chain,
        ):
            at = k.add(k.mul(k.add(k.mul(code.number, _CHAINS), chain), length), step, name="i")
            with code.when(k.prim("lt", at, code.length(scan.var))):
                yield chain, at

    code = Task(job, [scan.node], "_totals")
    k, folds = code.k, Folds(code, [scan.node], scan.var)
    totals, own = folds.scratch(runs, "run_{}"), folds.locals(_CHAINS)
    with k.loop("chain", 0, _CHAINS, unroll="full") as chain:
        folds.store(own, chain, folds.neutral())
    with by_turns(code, folds) as (chain, at), code.scope({scan.var: at}):
        folds.accumulate(own, folds.element(), chain)
    with k.loop("chain", 0, _CHAINS, unroll="full") as chain:
        folds.store(
            folds.pointers(totals, write=True), k.add(k.mul(code.number, _CHAINS), chain), folds.load(own, chain)
        )
    code.launch(
        f"The first step to {job.targets}: each task folds {_CHAINS} runs.", h.call("select", is_shared, tasks, 0)
    )

    code = Task(job, [scan.node, *scan.elements])
    k, folds = code.k, Folds(code, [scan.node], scan.var)
    first = k.mul(code.number, _CHAINS, name="first_run")
    before, running = _earlier_runs(folds, totals, first), folds.locals(_CHAINS, "running_{}")[:-1]
    with k.loop("chain", 0, _CHAINS, unroll="full") as chain, code.scope():
        folds.store(running, chain, folds.finish(folds.load(before))[0])
        with code.when(k.prim("gt", k.place("grid_size"), 1)):
            folds.accumulate(before, folds.load(folds.pointers(totals), k.add(first, chain)))
    with by_turns(code, folds) as (chain, at):
        _advance(code, scan, folds, running, chain, at)
    code.launch(
        f"Computes {job.targets}: each task goes through {_CHAINS} runs, starting from those before them.", tasks
    )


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
