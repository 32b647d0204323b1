"""A fold for each element, where neighbouring elements read neighbouring or the same memory."""

from collections.abc import Callable, Sequence

from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.domain import Domain
from ikun.lowering.schedule.folding import Folds, Values
from ikun.lowering.schedule.forms import evaluated, is_long_fold
from ikun.lowering.schedule.frame import Frame, Job, Shape
from ikun.lowering.schedule.maps import THREADS, widths
from ikun.lowering.schedule.sequential import Sequential
from ikun.lowering.schedule.strip import Sink, Strip, choose_width
from ikun.lowering.schedule.whole_fold import share
from ikun.lowering.target import WARP
from ikun.model.ir import host as h
from ikun.model.ir.node import Node

_SHORTEST_SHARE = 16  # rounds for each thread, below which splitting a fold costs more than it gains
_SHARED_BYTES = 16 << 10


class _Columns:
    """Threads along x take WIDTH elements each; threads and blocks along y split the folds."""

    def __init__(self, job: Job, domain: Domain, suffix: str = "") -> None:
        self.job, self.domain, self.k = job, domain, Frame(job, suffix)
        self.code = Sequential(self.k, domain.elements)
        self.nodes = [
            node for node in evaluated(job.host.placement, domain.elements, self.code.has) if is_long_fold(node)
        ]
        self.folds = Folds(self.code, self.nodes[::-1])

    def fold(
        self, strip: Strip, count: Value, split_blocks: bool, add: Callable[[Value, Value, Values], None]
    ) -> tuple[Value, Values]:
        """Calls `add(first, round, totals)` for each round; only the threads with the block's totals go on."""
        k, folds, width = self.k, self.folds, strip.lanes_count
        strip.require_whole()
        first = k.mul(k.global_thread(), width)
        first.name = "i"
        live = k.prim("lt", first, self.code.index(self.domain.var.extent), name="live")
        totals = folds.locals(width)
        with k.loop("v", 0, width, unroll="full") as lane:
            folds.store(totals, lane, folds.neutral())
        y, height = k.place("thread_index", 1), k.place("block_size", 1)
        worker, workers = k.cast(y, INDEX), height
        if split_blocks:
            worker, workers = (
                k.add(k.mul(k.place("block_index", 1), height), worker),
                k.mul(k.place("grid_size", 1), height),
            )
        unroll = self.job.wish("unrolled", range(1, 65)) or (4 if len(strip.nodes) < 32 else None)
        with (
            self.code.when(live),
            share(k, "k", count, worker, workers, in_order=not folds.commutative, unroll=unroll) as at,
        ):
            add(first, at, totals)
        k.comment("Fold down the block, in order.")
        with self.code.when(k.prim("gt", height, 1)):
            shared = folds.shared(THREADS * strip.width, "shared_{}")
            thread = k.add(k.mul(y, k.place("block_size")), k.place("thread_index"), name="thread")
            with k.doubling("step", height, unroll=None) as step:
                turn = k.prim("remainder", y, k.mul(step, 2), name="turn")
                with k.when(k.prim("eq", turn, step)), k.loop("v", 0, width, unroll="full") as lane:
                    folds.store(shared, k.add(k.mul(lane, THREADS), thread), folds.load(totals, lane))
                k.do("barrier")
                with self.code.when(k.prim("eq", turn, 0)), k.loop("v", 0, width, unroll="full") as lane:
                    below = k.add(k.mul(lane, THREADS), thread, k.mul(step, k.place("block_size")))
                    folds.accumulate(totals, folds.load(shared, below), lane, in_order=False)
        k.leave_if(k.prim("or", k.prim("gt", y, 0), k.prim("not", live)))
        return first, totals

    def finish(self, width: int, first: Value, totals: Values) -> None:
        code, elements = self.code, self.domain.elements
        strip = Strip(code, self.domain.var, elements, self.nodes)
        strip.widen(width)
        sink = Sink(strip, self.job.writes)
        with strip.lanes(first, strip.fetch(first)) as lane:
            self.folds.define(self.folds.load(totals, lane))
            code.evaluate(elements)
            sink.put(first, lane, [code.raw(element) for element in elements])
        sink.flush(first)

    def block(self, width: int, rounds: h.Expr) -> tuple[h.Expr, h.Expr]:
        """As tall a block as it takes to keep the device busy, if the fold is long enough for that."""
        host = self.job.host
        strips = host.let("strips", h.largest(h.ceil_div(self.domain.count, width), 1))
        idle = h.ceil_div(host.target.resident_blocks * THREADS, strips)
        tall = host.let("wanted_height", h.call("ceil_pow2", h.call("min", idle, h.ceil_div(rounds, _SHORTEST_SHARE))))
        narrowest = h.call("min", h.call("ceil_pow2", strips), WARP)
        across = host.let("block_width", h.largest(h.call("floordiv", THREADS, tall), narrowest))
        return across, h.call("floordiv", THREADS, across)

    def launch(self, comment: str, width: int, block: tuple[h.Expr, h.Expr], splits: h.Expr = 1) -> None:
        grids = {each: [h.ceil_div(self.domain.count, h.product(block[0], each)), splits] for each in widths(width)}
        self.k.launch(comment, [Shape(grid, block, THREADS, {"WIDTH": each}) for each, grid in grids.items()])


def columns(job: Job) -> None:
    """Schedules maps whose long folds have one extent that the host knows, and do not need one another."""
    host, domain = job.host, Domain(job)
    main = _Columns(job, domain)
    k, code, folds = main.k, main.code, main.folds
    strip = Strip(code, domain.var, folds.elements)
    width = choose_width(job, [strip], job.writes)
    while width > 1 and THREADS * width * sum(part.dtype.bytes for part in folds.parts) > _SHARED_BYTES:
        width //= 2
    strip.widen(width)
    rounds = host.size(folds.extent)
    across, height = block = main.block(width, rounds)
    blocks = h.largest(h.ceil_div(domain.count, h.product(across, width)), 1)
    spare = h.call("floordiv", host.target.resident_blocks, blocks)
    splits = host.let(
        "splits", h.clamp(h.call("floordiv", rounds, h.product(height, _SHORTEST_SHARE)), 1, h.largest(spare, 1))
    )
    is_split = h.call("lt", 1, splits)
    partials = folds.scratch(h.call("select", is_split, h.product(splits, domain.count), 0), "partial_{}")

    def add_elements(first: Value, at: Value, totals: Values) -> None:
        with code.scope({folds.var: at}), strip.lanes(first, strip.fetch(first)) as lane:
            folds.accumulate(totals, folds.element(), lane)

    k.narrowing.extent_fits(folds.extent)
    first, totals = main.fold(strip, code.index(folds.extent), True, add_elements)
    with code.when(k.prim("eq", k.place("grid_size", 1), 1)) as otherwise:
        main.finish(width, first, totals)
        with k.inside(otherwise), k.loop("v", 0, strip.lanes_count, unroll="full") as lane:
            at = k.add(k.mul(k.place("block_index", 1), code.index(domain.var.extent)), first, lane)
            folds.store(folds.pointers(partials, write=True), at, folds.load(totals, lane))
    comment = "threads along x take WIDTH elements each, and those along y split the fold"
    main.launch(f"Computes {job.targets}: {comment}.", width, block, splits)
    host.either(is_split, lambda: _fold_partials(_Columns(job, domain, "_finish"), partials, splits), lambda: None)


def _fold_partials(last: _Columns, partials: Sequence[str], splits: h.Expr) -> None:
    k, folds, var = last.k, last.folds, last.domain.var

    def add_partial(first: Value, at: Value, totals: Values) -> None:
        part = folds.load(folds.pointers(partials), k.add(k.mul(at, last.code.index(var.extent)), first))
        folds.accumulate(totals, part, 0, in_order=False)

    nothing: list[Node] = []
    last.finish(1, *last.fold(Strip(last.code, var, nothing), k.info(splits), False, add_partial))
    last.launch(
        f"Computes {last.job.targets} from the parts, when blocks have split the fold.", 1, last.block(1, splits)
    )
