"""A fold for each element, where neighbouring elements read neighbouring or the same memory."""

from ikun.lowering.analysis import cost
from ikun.lowering.analysis.forms import is_loop, within
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.domain import Domain
from ikun.lowering.schedule.codegen.kernel_writer import Job, KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.vector_access import Sink, Strip, choose_width
from ikun.lowering.schedule.gpu.maps import THREADS, widths
from ikun.lowering.schedule.gpu.split_partials import Partials
from ikun.lowering.schedule.gpu.tiles.short_rows import RowReader
from ikun.lowering.schedule.gpu.whole_reduction import share
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h

_FEWEST_ROUNDS = 4  # for each thread: as many loads as it keeps in flight
_SHARED_BYTES = 16 << 10


def columns(job: Job) -> None:
    """Schedules maps whose long folds have one extent that the host knows, and do not need one another.

    Threads along x take WIDTH elements each; threads and blocks along y split the folds.
    """
    host, domain, k = job.host, Domain(job), KernelWriter(job)
    code = RowReader(k, domain.elements)
    folds = Folds(code, domain.folds)
    strip = Strip(code, domain.var, folds.elements)
    width = choose_width(job, [strip], job.writes)
    while width > 1 and THREADS * width * sum(part.dtype.bytes for part in folds.parts) > _SHARED_BYTES:
        width //= 2
    strip.widen(width)
    code.width = width
    strip.require_whole()
    each_round = THREADS * width * cost.cost_of(within(host.placement, strip.nodes), folds.var).time
    shortest = max(cost.shortest_share(host.target, each_round), _FEWEST_ROUNDS)
    across, height, splits = _spread(job, domain.count, host.size(folds.extent), width, shortest)
    partials = Partials(folds, domain, splits)

    first = k.mul(k.global_thread(), strip.lanes_count)
    first.name = "i"
    live = k.prim("lt", first, code.index(domain.var.extent), name="live")
    strip.divide_once(first)
    totals = _fold_share(strip, folds, first, live)
    _fold_down_block(strip, folds, totals)
    k.leave_if(k.prim("or", k.prim("gt", k.place("thread_index", 1), 0), k.prim("not", live)))
    with k.when(k.prim("gt", k.place("grid_size", 1), 1)):
        with strip.each_lane() as lane:
            partials.store(k.add(first, lane), folds.load(totals, lane))
        k.do("return")
    results = Strip(code, domain.var, domain.elements, folds.nodes)
    results.widen(width)
    sink = Sink(results, job.writes)
    with results.lanes(first, results.fetch(first)) as lane:
        folds.define(folds.load(totals, lane))
        code.evaluate(domain.elements)
        sink.put(first, lane, [code.raw(element) for element in domain.elements])
    sink.flush(first)

    grids = {each: [h.ceil_div(domain.count, h.product(across, each)), splits] for each in widths(width)}
    shapes = [LaunchConfig(grid, [across, height], THREADS, {"WIDTH": each}) for each, grid in grids.items()]
    k.launch(f"Computes {job.targets}: threads along x take WIDTH elements each; those along y split the fold.", shapes)
    partials.finish()


def _spread(job: Job, count: h.Expr, rounds: h.Expr, width: int, shortest: int) -> tuple[h.Expr, h.Expr, h.Expr]:
    """A block's width and height, and the blocks along y: what keeps the device busy, if the fold is long enough."""
    host, resident = job.host, job.host.target.resident_blocks
    strips = host.let("strips", h.largest(h.ceil_div(count, width), 1))
    wanted = h.call("min", h.ceil_div(resident * THREADS, strips), h.ceil_div(rounds, shortest))
    narrowest = h.call("min", h.call("ceil_pow2", strips), WARP)
    across = host.let("block_width", h.largest(h.call("floordiv", THREADS, h.call("ceil_pow2", wanted)), narrowest))
    height = host.let("block_height", h.call("floordiv", THREADS, across))
    splits = cost.splits(host.target, h.ceil_div(strips, across), THREADS, rounds, h.product(height, shortest))
    return across, height, 1 if host.one_launch else host.let("splits", splits)


def _fold_share(strip: Strip, folds: Folds, first: Value, live: Value) -> Values:
    """This thread's part of the folds: an array of WIDTH for each value that they carry."""
    k, code, totals = strip.k, strip.code, folds.locals(strip.lanes_count)
    with strip.each_lane() as lane:
        folds.store(totals, lane, folds.neutral())
    height = k.place("block_size", 1)
    worker = k.add(k.mul(k.place("block_index", 1), height), k.cast(k.place("thread_index", 1), INDEX))
    workers = k.mul(k.place("grid_size", 1), height)
    unroll = k.job.hint("unrolled", range(1, 65)) or (
        4 if len(strip.nodes) < 32 and not any(map(is_loop, strip.nodes)) else None
    )
    k.narrowing.extent_fits(folds.extent)
    with (
        code.when(live),
        share(k, "k", code.index(folds.extent), worker, workers, in_order=not folds.commutative, unroll=unroll) as at,
        code.scope({folds.var: at}),
        strip.lanes(first, strip.fetch(first)) as lane,
    ):
        folds.accumulate(totals, folds.element(), lane)
    return totals


def _fold_down_block(strip: Strip, folds: Folds, totals: Values) -> None:
    k, y, across = strip.k, strip.k.place("thread_index", 1), strip.k.place("block_size")
    k.comment("Fold down the block, in order.")
    shared = folds.shared(THREADS * strip.width, "shared_{}")
    thread = k.add(k.mul(y, across), k.place("thread_index"), name="slot")
    with k.doubling("step", k.place("block_size", 1), unroll=None) as step:
        turn = k.prim("bit_and", y, k.prim("sub", k.mul(step, 2), 1), name="turn")
        with k.when(k.prim("eq", turn, step)), strip.each_lane() as lane:
            folds.store(shared, k.add(k.mul(lane, THREADS), thread), folds.load(totals, lane))
        k.do("barrier")
        with strip.code.when(k.prim("eq", turn, 0)), strip.each_lane() as lane:
            below = k.add(k.mul(lane, THREADS), thread, k.mul(step, across))
            folds.accumulate(totals, folds.load(shared, below), lane, in_order=False)
