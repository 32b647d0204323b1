"""Scans along any axis but the last, where neighbouring scans are adjacent in memory."""

from collections.abc import Sequence

from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.coder import View
from ikun.lowering.schedule.domain import flat_indices, opened
from ikun.lowering.schedule.folding import Folds
from ikun.lowering.schedule.forms import is_parallel_scan, streamed_scan
from ikun.lowering.schedule.frame import Frame, Job, Shape
from ikun.lowering.schedule.host import Host
from ikun.lowering.schedule.sequential import Sequential
from ikun.lowering.schedule.whole_fold import share
from ikun.lowering.target import WARP
from ikun.model.ir import host as h
from ikun.model.ir.node import Node

_THREADS, _SHORTEST_RUN = 512, 32


def scanned_axis(host: Host, element: Node, variables: Sequence[Node]) -> int | None:
    """The axis along which `element` reads a scan, if it reads one and needs no other memory."""
    found = (streamed_scan(host.placement, [element], var, host.has) for var in variables)
    return next((axis for axis, scan in enumerate(found) if scan), None)


def column_scans(job: Job, axis: int) -> None:
    """Threads along x take a scan each. Those along y split it: each folds a run, and then scans it from its start."""
    host, ((array, target),) = job.host, job.writes
    others = [*array.shape[:axis], *array.shape[axis + 1 :]]
    (column, indices), along = flat_indices(host, others), host.b.var(array.shape[axis])
    indices.insert(axis, along)
    element = opened(host, array, indices)
    # `scanned_axis` has judged it safe to run, which is harder to prove once the other axes are flattened.
    found = streamed_scan(host.placement, [element], along, host.has, is_safe=True)
    assert found
    scan, reads = found
    k = Frame(job)
    code = Sequential(k, [element])
    result = code.stored(target, array.shape, write=True)
    count, columns = host.count(others), code.index(column.extent)

    def write(at: Value, states: Sequence[Value | View]) -> None:
        with code.scope({along: at, **{read: states[which] for read, which in reads.items()}}):
            k.store(result.pointer, code.offset(array, indices), code.raw(element), result.field)

    mine = k.global_thread("column")
    if not is_parallel_scan(scan):
        k.leave_if(k.prim("ge", mine, columns))
        with code.scope({column: mine}):
            code.scan_each(scan, write)
        shape = Shape([h.ceil_div(count, 2 * WARP)], [2 * WARP], 2 * WARP)
        k.launch(f"Computes {job.targets}: a thread runs each scan in order.", [shape])
        return

    live, y, height = k.prim("lt", mine, columns, name="live"), k.place("thread_index", 1), k.place("block_size", 1)
    with code.scope({column: mine}):
        folds = Folds(code, [scan], along)
        length, worker = code.index(along.extent), k.cast(y, INDEX)
        own, totals = folds.variables(name="own_{}"), folds.shared(_THREADS, "{}_of_run")
        with code.when(k.prim("and", live, k.prim("lt", y, k.prim("sub", height, 1)))):
            with share(k, "i", length, worker, height, in_order=True, unroll=8) as at, code.scope({along: at}):
                folds.accumulate(own, folds.element())
            folds.store(totals, k.add(k.mul(y, k.place("block_size")), k.place("thread_index")), folds.load(own))
        k.do("barrier")
        k.leave_if(k.prim("not", live))
        running = folds.variables(name="running_{}")
        with k.loop("earlier", 0, y) as run:
            folds.accumulate(
                running, folds.load(totals, k.add(k.mul(run, k.place("block_size")), k.place("thread_index")))
            )
        with share(k, "i", length, worker, height, in_order=True, unroll=8) as at, code.scope({along: at}):
            folds.accumulate(running, folds.element())
            write(at, folds.finish(folds.load(running))[0])
    idle = h.ceil_div(host.target.resident_blocks * _THREADS // 4, h.largest(count, 1))
    wanted = h.call("ceil_pow2", h.call("min", idle, h.ceil_div(host.size(along.extent), _SHORTEST_RUN)))
    narrowest = h.call("min", h.call("ceil_pow2", count), WARP // 2)
    across = host.let("block_width", h.largest(h.call("floordiv", _THREADS, wanted), narrowest))
    shape = Shape([h.ceil_div(count, across)], [across, h.call("floordiv", _THREADS, across)], _THREADS)
    k.launch(f"Computes {job.targets}: threads along x take a scan each, and those along y split it.", [shape])
