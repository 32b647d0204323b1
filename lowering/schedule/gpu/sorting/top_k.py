"""The first few of each row. A warp reads a long row once, and keeps the best so far in order, across its lanes.

With few rows, each warp takes a run of one. Their lists are then rows for further launches, until one list is left.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from ikun.lowering.kernel.builder import Operand, scalar_of
from ikun.lowering.kernel.ir import INDEX, SMALL, Region, Value
from ikun.lowering.plan import Let, Swap, While
from ikun.lowering.schedule.codegen.kernel_writer import Job, LaunchConfig
from ikun.lowering.schedule.codegen.sort_keys import MOST_SELECTED
from ikun.lowering.schedule.gpu.sorting.lane_keys import LaneKeys, strip_of
from ikun.lowering.schedule.gpu.sorting.rows import SortedRows, SortKernel
from ikun.lowering.schedule.gpu.threads import THREADS, widths
from ikun.lowering.target import WARP
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.scalars import BOOL, I64

_TOP_K = Rule("select top k", "A warp reads a row once, and keeps the best so far in its lanes' registers.")
_IN_ROUNDS = Rule("top k in rounds", "A few lanes hold a short row in registers, and take out its best keys in turn.")
_WARPS, _ITEMS, _HELD = 4, 8, 16
LONGEST_HELD = WARP * _HELD
_SHORTEST_RUN = 4096  # each run fills a list of its own, which costs about as much as reading this many


class _Lists(NamedTuple):
    """Buffers with the best of each run."""

    keys: str
    positions: str


def lanes_for(length: h.Expr) -> h.Expr:
    return h.clamp(h.call("ceil_pow2", h.ceil_div(length, _HELD)), 1, WARP)


def in_rounds(job: Job, rows: SortedRows) -> None:
    """For rows that a few lanes hold whole."""
    host, kernel = job.host, SortKernel(job, rows, "_rounds")
    host.log.fired(_IN_ROUNDS, job.origins)
    k, code, strip = kernel.k, kernel.code, strip_of(kernel)
    across = host.let("lanes", lanes_for(host.size(kernel.var.extent)))
    lanes = k.const(across) if isinstance(across, int) else k.place("block_size")
    first_row = k.mul(k.cast(k.place("block_index"), INDEX), k.place("block_size", 1))
    row = k.add(first_row, k.place("thread_index", 1), name="row")
    with code.scope({rows.row: k.prim("min", row, k.prim("sub", kernel.row_count, 1), name="own_row")}):
        tile = LaneKeys(kernel, lanes, _HELD, strip.lanes_count)
        tile.read(strip, k.const(0), kernel.length)
        k.comment("Each round takes out the best key that is left. The lanes take turns to keep its position.")
        with k.loop("first", 0, kernel.count, lanes) as first, code.scope():
            at, place = k.variable(k.const(0), "at"), k.add(first, kernel.thread, name="place")
            with k.loop("turn", first, k.prim("min", k.add(first, lanes), kernel.count)) as turn:
                tile.own_best()
                k.store(at, None, k.prim("select", k.prim("eq", turn, place), tile.take()[1], k.load(at)))
            with code.when(k.prim("and", k.prim("lt", place, kernel.count), k.prim("lt", row, kernel.row_count))):
                kernel.write(place, kernel.value_at(k.load(at)), k.load(at))
    down = h.call("floordiv", THREADS, across)
    grid = [h.ceil_div(host.size(rows.row.extent), down)]
    shapes = [LaunchConfig(grid, [across, down], THREADS, {"WIDTH": width}) for width in widths(strip.width)]
    k.launch(f"Computes {job.targets}: a few lanes hold a row, and take out its best keys in turn.", shapes)


def top_k(job: Job, rows: SortedRows) -> None:
    host, first = job.host, _Selection(job, rows, "_top")
    host.log.fired(_TOP_K, job.origins)
    length, count, row_count = map(host.size, (first.var.extent, rows.sort.args[1], rows.row.extent))
    idle = h.largest(h.call("floordiv", host.target.resident_blocks * THREADS // WARP, h.largest(row_count, 1)), 1)
    run = host.let("run", h.product(h.ceil_div(length, h.product(idle, _SHORTEST_RUN)), _SHORTEST_RUN))
    if host.one_launch or (isinstance(length, int) and length <= _SHORTEST_RUN):
        first.of_values(length, 1, None)
        return
    parts, listed = host.variable("parts"), host.variable("listed")
    host.steps.append(Let(parts, h.ceil_div(length, run)))
    room = h.call("select", h.call("lt", 1, parts), h.product(row_count, parts, count), 0)
    lists, shorter = (
        _Lists(host.scratch(f"{name}_keys", first.keys.word, room), host.scratch(f"{name}_positions", I64, room))
        for name in ("best", "next")
    )
    first.of_values(run, parts, lists)
    with host.aside() as body:
        body += [Let(listed, h.product(parts, count)), Let(parts, h.ceil_div(listed, _SHORTEST_RUN))]
        _Selection(job, rows, "_merge").of_lists(lists, listed, parts, shorter)
        body += map(Swap, lists, shorter)
    host.steps.append(While((), h.call("lt", 1, parts), tuple(body)))


class _Selection(SortKernel):
    """The list ends in the last lane, so its worst entry is always there. What comes before its start beats all."""

    def __init__(self, job: Job, rows: SortedRows, suffix: str) -> None:
        super().__init__(job, rows, suffix)
        k, known = self.k, self.k.number(self.count)
        self._slots = 1 if known is not None and known <= WARP else MOST_SELECTED // WARP
        self._room = WARP * self._slots
        self._unused = k.prim("sub", self._room, k.cast(self.count, SMALL), name="unused")
        self._best, self._at = k.local(self.keys.word, self._slots, "best"), k.local(INDEX, self._slots, "best_at")
        self._filled, self._bar = k.variable(self._unused, "filled"), k.variable(self.keys.last, "bar")
        with self._each_slot() as (slot, place):
            k.store(
                self._best, slot, k.prim("select", k.prim("lt", place, 0), k.const(0, self.keys.word), self.keys.last)
            )
            k.store(self._at, slot, k.const(0, INDEX))

    @contextmanager
    def _each_slot(self) -> Iterator[tuple[Value, Value]]:
        k = self.k
        with k.loop("slot", 0, self._slots, unroll="full") as slot, self.code.scope():
            yield slot, k.prim("sub", k.add(k.mul(self.thread, self._slots), slot), self._unused, name="place")

    def of_values(self, run: h.Expr, parts: h.Expr, lists: _Lists | None) -> None:
        strip = strip_of(self)
        self._select(self.length, run, parts, lists, strip.lanes_count, lambda tile, *span: tile.read(strip, *span))
        self._launch(parts, widths(strip.width), "a warp keeps the best of a run of a row in its lanes")

    def of_lists(self, source: _Lists, listed: h.Expr, parts: h.Expr, lists: _Lists) -> None:
        """Equal keys are in the order of their positions there, so their places in the lists can stand for those."""
        k, length = self.k, self.k.info(listed)

        def load(buffer: str, at: Value) -> Value:
            return k.load(k.pointer(buffer), k.add(k.mul(self.code.index(self.rows.row), length), at))

        def read(tile: LaneKeys, start: Value, stop: Value) -> None:
            tile.gather(partial(load, source.keys), start, stop)

        self._select(length, _SHORTEST_RUN, parts, lists, 1, read, partial(load, source.positions))
        self._launch(parts, [1], "a warp keeps the best of the lists that several others left")

    def _launch(self, parts: h.Expr, choices: list[int], how: str) -> None:
        blocks = h.ceil_div(h.product(self.host.size(self.rows.row.extent), parts), _WARPS)
        shapes = [LaunchConfig([blocks], [WARP, _WARPS], WARP * _WARPS, {"WIDTH": width}) for width in choices]
        self.k.launch(f"Towards {self.job.targets}: {how}. A row's only warp writes the results.", shapes)

    def _select(
        self,
        length: Value,
        run: h.Expr,
        parts: h.Expr,
        lists: _Lists | None,
        width: Operand,
        read: Callable[[LaneKeys, Value, Value], None],
        position: Callable[[Value], Value] = lambda at: at,
    ) -> None:
        """`read` fills a tile, in runs of `width`, and `position` says where in the row an item is."""
        k, code, shares = self.k, self.code, self.k.info(parts)
        number = k.add(k.mul(k.cast(k.place("block_index"), INDEX), _WARPS), k.place("thread_index", 1), name="warp")
        row = k.prim("quotient", number, shares, name="row")
        k.leave_if(k.prim("ge", row, self.row_count))
        first = k.mul(k.prim("remainder", number, shares), k.info(run), name="first")
        stop = k.prim("min", k.add(first, k.info(run)), length, name="stop")

        def finish(place: Value, slot: Value) -> None:
            at = k.cast(position(k.load(self._at, slot)), INDEX)
            self.write(place, self.value_at(at), at)

        def leave(place: Value, slot: Value) -> None:
            assert lists
            entry = k.load(self._best, slot), position(k.load(self._at, slot))
            for buffer, value in zip(lists, entry):
                k.store(k.pointer(buffer, write=True), k.add(k.mul(number, self.count), place), value)
            k.filled.update(lists)

        with code.scope({self.rows.row: row}):
            with k.loop("start", first, stop, WARP * _ITEMS) as start, code.scope():
                read(tile := LaneKeys(self, WARP, _ITEMS, width), start, stop)
                self._take_from(tile, start)
            with self._each_slot() as (slot, place), code.when(k.prim("ge", place, 0)):
                is_alone = k.prim("eq", shares, 1) if lists else None
                code.either(is_alone, lambda: finish(place, slot), lambda: leave(place, slot))

    def _take_from(self, tile: LaneKeys, start: Value) -> None:
        """Moves the tile's best to the list for as long as one gets in."""
        k = self.k
        with k.inside(Region()) as test:
            beats = k.prim("lt", tile.own_best(), k.load(self._bar))
            gets_in = k.prim("or", beats, k.prim("lt", k.load(self._filled), self._room))
            test.yields = [k.make("vote", BOOL, k.prim("and", tile.has_any(), gets_in), attr="any")]
        with k.inside(Region()) as body:
            key, offset = tile.take()
            self._insert(key, k.add(start, offset, name="at"))
        k.repeat(test, body)

    def _insert(self, key: Value, at: Value) -> None:
        """After the entries with the same key, which all came earlier."""
        k, last, arrays = self.k, self._slots - 1, (self._best, self._at)
        k.comment("The worse entries move along by one.")
        before = [k.make("shuffle_up", scalar_of(value), value, 1) for value in (k.load(a, last) for a in arrays)]

        def stays(number: Value, own: Value) -> Value:
            return k.prim("and", k.prim("lt", number, k.load(self._filled)), k.prim("le", own, key))

        for slot in range(self._slots):
            number, own = k.add(k.mul(self.thread, self._slots), slot, name="entry"), [k.load(a, slot) for a in arrays]
            is_gap = stays(k.prim("sub", number, 1), before[0])
            is_gap = is_gap if slot else k.prim("or", k.prim("eq", self.thread, 0), is_gap)
            with k.when(k.prim("not", stays(number, own[0]))):
                for array, new, moved in zip(arrays, (key, at), before):
                    k.store(array, slot, k.prim("select", is_gap, new, moved))
            before = own
        k.store(self._filled, None, k.prim("min", k.add(k.load(self._filled), 1), self._room))
        k.store(self._bar, None, k.make("shuffle", self.keys.word, k.load(self._best, last), WARP - 1))
