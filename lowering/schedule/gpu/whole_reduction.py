"""Folds of whole arrays. The grid depends only on the size, so a result has the same bits on every run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from ikun.lowering.analysis.offsets import unflatten
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.domain import opened
from ikun.lowering.schedule.codegen.kernel_writer import Job, KernelWriter, LaunchConfig, Write
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.codegen.vector_access import Sink, Strip, choose_width
from ikun.lowering.schedule.gpu.maps import THREADS, widths
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import BOOL, U32

_UNROLL = 4


@contextmanager
def share(
    k: KernelWriter,
    name: str,
    count: Value,
    worker: Value,
    workers: Operand,
    width: Operand = 1,
    *,
    in_order: bool,
    unroll: int | None = None,
) -> Iterator[Value]:
    """Loops over one worker's part of `count` elements, `width` at a time.

    Workers take turns, so that their reads are adjacent; but `in_order`, each has a run of its own.
    """
    if not in_order:
        start, stop, step = k.mul(worker, width), count, k.mul(workers, width)
    else:
        run = k.mul(k.ceil_div(count, k.mul(workers, width)), width, name="run")
        start = k.mul(worker, run, name="start")
        stop, step = k.prim("min", k.add(start, run), count, name="stop"), k.mul(width)
    with k.loop(name, start, stop, step, unroll) as at:
        yield at


def whole_fold(job: Job, nodes: Sequence[Node]) -> None:
    """Computes the folds `nodes` and, on the way, the job's maps; then its scalars, which may use the folds."""
    host, maps = job.host, [write for write in job.writes if write.node.shape]
    k = KernelWriter(job)
    code = ThreadCodegen(k, [*nodes, *(write.node for write in job.writes)])
    folds = Folds(code, nodes, host.b.var(nodes[0].args[0].extent) if maps else None)
    beside = {write: opened(host, write.node, unflatten(host.b, folds.var, write.node.shape)) for write in maps}
    strip = Strip(code, folds.var, [*folds.elements, *beside.values()])
    strip.widen(width := choose_width(job, [strip], maps))
    tile = job.hint("tiled", [width * WARP << power for power in range(6)])
    threads = tile // width if tile else THREADS
    unroll = job.hint("unrolled", range(1, 65)) or (_UNROLL if len(strip.nodes) < 64 else None)
    enough = h.ceil_div(host.size(folds.extent), threads * width * _UNROLL)
    blocks = host.let("blocks", h.clamp(enough, 1, host.target.resident_blocks))
    partials = folds.scratch(blocks, "partial_{}")
    thread, total = k.place("thread_index"), folds.variables()
    _fold_share(code, strip, folds, total, beside, unroll)
    k.comment("Fold across the block.")
    folds.across_block(total, thread, threads)
    shapes = [LaunchConfig([blocks], [threads], threads, {"WIDTH": each}) for each in widths(width)]
    if host.target.blocks_cooperate:
        with code.when(k.prim("gt", k.place("grid_size"), 1)):
            pointers = folds.pointers(partials, write=True)
            _leave_unless_last(folds, pointers, total)
            _fold_partials(folds, total, k.place("grid_size"), threads, partial(folds.load_fresh, pointers))
        _finish(job, code, folds, total)
        k.launch(f"Computes {job.targets}: each block folds a part, and the last to finish folds the parts.", shapes)
        return
    with k.when(k.prim("eq", thread, 0)):
        folds.store(folds.pointers(partials, write=True), k.place("block_index"), folds.load(total))
    k.launch(f"The first step to {job.targets}: each block folds a part.", shapes)
    k = KernelWriter(job, "_finish")
    code = ThreadCodegen(k, nodes)
    folds = Folds(code, nodes)
    total = folds.variables()
    _fold_partials(folds, total, k.info(blocks, hint="parts"), THREADS, partial(folds.load, folds.pointers(partials)))
    _finish(job, code, folds, total)
    k.launch(f"Computes {job.targets}: one block folds the parts, in order.", [LaunchConfig([1], [THREADS], THREADS)])


def stride_over(
    strip: Strip,
    in_order: bool,
    unroll: int | None,
    each_strip: Callable[[Value], None],
    each_left: Callable[[Value], None],
    axis: int = 0,
) -> None:
    """Shares the strips among the blocks along `axis`. The few elements that fill no strip are given one at a time."""
    k, code, width = strip.k, strip.code, strip.lanes_count
    count = code.index(strip.var.extent)
    k.narrowing.extent_fits(strip.var.extent)
    worker, workers = (
        k.global_thread("worker", axis),
        k.mul(k.place("grid_size", axis), k.place("block_size"), name="workers"),
    )
    whole = count if strip.is_whole else k.prim("sub", count, k.prim("remainder", count, width), name="whole")
    with share(k, "i", whole, worker, workers, width, in_order=in_order, unroll=unroll) as first:
        each_strip(first)
    if not strip.is_whole:
        k.comment("The last thread takes the elements that do not fill a vector.")
        is_last = k.prim("eq", worker, k.prim("sub", workers, 1))
        with k.when(is_last), k.loop("i", whole, count) as at, code.scope({strip.var: at}):
            each_left(at)


def _fold_share(
    code: ThreadCodegen, strip: Strip, folds: Folds, total: Values, beside: Mapping[Write, Node], unroll: int | None
) -> None:
    def each_strip(first: Value) -> None:
        if not beside:
            strip.fold(folds, total, first, strip.fetch(first))
            return
        sink = Sink(strip, list(beside))
        with strip.lanes(first, strip.fetch(first)) as lane:
            folds.accumulate(total, folds.element())
            sink.put(first, lane, list(map(code.raw, beside.values())))
        sink.flush(first)

    def each_left(at: Value) -> None:
        folds.accumulate(total, folds.element())
        code.write_all(list(beside), list(beside.values()), at)

    stride_over(strip, not folds.commutative, unroll, each_strip, each_left)


def _leave_unless_last(folds: Folds, partials: Values, total: Values) -> None:
    k = folds.k
    tickets = k.pointer(k.host.scratch("tickets", U32, 1, counter=True), write=True)
    is_last = k.shared(BOOL, 1, "is_last")
    k.comment("Publish this block's part and take a ticket: the block with the last ticket sees every part.")
    with k.when(k.prim("eq", k.place("thread_index"), 0)):
        folds.store(partials, k.place("block_index"), folds.load(total))
        k.do("fence")
        ticket = k.make("atomic", U32, tickets, 0, k.const(1, U32), attr="add", name="ticket")
        last = k.prim("eq", ticket, k.cast(k.prim("sub", k.place("grid_size"), 1), U32), name="last")
        k.do("fence")
        k.store(is_last, 0, last)
        with k.when(last):
            k.do("atomic_store", tickets, 0, k.const(0, U32))
    k.do("barrier")
    k.leave_if(k.prim("not", k.load(is_last, 0)))
    folds.store(total, None, folds.neutral())


def _fold_partials(folds: Folds, total: Values, count: Value, threads: int, load: Callable[[Value], Values]) -> None:
    thread = folds.k.place("thread_index")
    with share(folds.k, "part", count, thread, threads, in_order=not folds.commutative) as part:
        folds.accumulate(total, load(part), in_order=False)
    folds.across_block(total, thread, threads)


def _finish(job: Job, code: ThreadCodegen, folds: Folds, total: Values) -> None:
    with code.when(code.k.prim("eq", code.k.place("thread_index"), 0)):
        folds.define(folds.load(total))
        scalars = [write for write in job.writes if not write.node.shape]
        code.write_all(scalars, [write.node for write in scalars], 0)
