"""The first few of long rows. A warp reads a row once, and keeps the best so far in order, across its lanes.

With few rows, each warp takes a run of one. Their lists are then rows for further launches, until one list is left.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ikun.lowering.kernel.builder import scalar_of
from ikun.lowering.kernel.ir import INDEX, SMALL, Region, Value
from ikun.lowering.plan import Let, Swap, While
from ikun.lowering.schedule.codegen.kernel_writer import Job, LaunchConfig
from ikun.lowering.schedule.codegen.sort_keys import MOST_SELECTED
from ikun.lowering.schedule.codegen.vector_access import Strip, choose_width
from ikun.lowering.schedule.gpu.sorting.rows import SortedRows, SortKernel
from ikun.lowering.schedule.gpu.threads import THREADS, widths
from ikun.lowering.target import WARP
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.scalars import BOOL, I32, I64, U32

_TOP_K = Rule("select top k", "A warp reads a row once, and keeps the best so far in its lanes' registers.")
_WARPS, _ITEMS = 4, 8
_SHORTEST_RUN = 4096  # each run fills a list of its own, which costs about as much as reading this many


class _Lists(NamedTuple):
    """Buffers with the best of each run."""

    keys: str
    positions: str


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
        k, strip = self.k, Strip(self.code, self.var, [self.key])
        strip.widen(width := min(choose_width(self.job, [strip]), _ITEMS))
        lanes = strip.lanes_count

        def offset(item: Value) -> Value:
            chunk, within = k.prim("quotient", item, lanes), k.prim("remainder", item, lanes)
            return k.add(k.mul(k.add(k.mul(chunk, WARP), self.thread), lanes), within)

        def read(start: Value, stop: Value, keep: Callable[[Value, Value], None]) -> None:
            packs = strip.declare(k.prim("quotient", _ITEMS, lanes))
            with k.loop("item", 0, _ITEMS, lanes, unroll="full") as item:
                strip.fetch(first := k.add(start, offset(item), name="i"), packs, item, k.prim("sub", stop, first))
            with (
                k.loop("item", 0, _ITEMS, lanes, unroll="full") as item,
                strip.lanes(k.add(start, offset(item), name="i"), packs, item, checked=True) as place,
            ):
                keep(place, self.keys.of(self.code.value(self.key)))

        self._select(self.length, run, parts, lists, read, offset, lambda at: at)
        self._launch(parts, widths(width), "a warp keeps the best of a run of a row in its lanes")

    def of_lists(self, source: _Lists, listed: h.Expr, parts: h.Expr, lists: _Lists) -> None:
        """Equal keys are in the order of their positions there, so their places in the lists can stand for those."""
        k, length = self.k, self.k.info(listed)

        def offset(item: Value) -> Value:
            return k.add(k.mul(item, WARP), self.thread)

        def load(buffer: str, at: Value) -> Value:
            return k.load(k.pointer(buffer), k.add(k.mul(self.code.index(self.rows.row), length), at))

        def read(start: Value, stop: Value, keep: Callable[[Value, Value], None]) -> None:
            with (
                k.loop("item", 0, _ITEMS, unroll="full") as item,
                k.when(k.prim("lt", at := k.add(start, offset(item), name="i"), stop)),
            ):
                keep(item, load(source.keys, at))

        self._select(length, _SHORTEST_RUN, parts, lists, read, offset, lambda at: load(source.positions, at))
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
        read: Callable[[Value, Value, Callable[[Value, Value], None]], None],
        offset: Callable[[Value], Value],
        position: Callable[[Value], Value],
    ) -> None:
        """`read` gives a tile's keys by item, `offset` says where in it an item is, and `position` where in the row."""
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
                keys, left = k.local(self.keys.word, _ITEMS, "keys"), k.variable(k.const(0, U32), "left")

                def keep(item: Value, key: Value) -> None:
                    k.store(keys, item, key)
                    k.store(left, None, k.prim("bit_or", k.load(left), self._bit(item)))

                with k.loop("item", 0, _ITEMS, unroll="full") as item:
                    k.store(keys, item, self.keys.last)
                read(start, stop, keep)
                self._take_from_tile(keys, left, start, offset)
            with self._each_slot() as (slot, place), code.when(k.prim("ge", place, 0)):
                is_alone = k.prim("eq", shares, 1) if lists else None
                code.either(is_alone, lambda: finish(place, slot), lambda: leave(place, slot))

    def _bit(self, item: Value) -> Value:
        return self.k.prim("shl", self.k.const(1, U32), self.k.cast(item, U32))

    def _take_from_tile(self, keys: Value, left: Value, start: Value, offset: Callable[[Value], Value]) -> None:
        """Moves the tile's best to the list for as long as one gets in. `left` has a bit for each item still there."""
        k, none = self.k, self.k.const(0, U32)
        own, own_item = k.variable(self.keys.last, "own_key"), k.variable(k.const(0), "own_item")
        with k.inside(Region()) as test:
            k.store(own, None, self.keys.last)
            with k.loop("back", 0, _ITEMS, unroll="full") as back:
                item = k.prim("sub", _ITEMS - 1, back, name="item")
                is_left = k.prim("ne", k.prim("bit_and", k.load(left), self._bit(item)), none)
                with k.when(k.prim("and", is_left, k.prim("le", k.load(keys, item), k.load(own)))):
                    k.store(own, None, k.load(keys, item))
                    k.store(own_item, None, item)
            has_room = k.prim("lt", k.load(self._filled), self._room)
            gets_in = k.prim("or", k.prim("lt", k.load(own), k.load(self._bar)), has_room)
            test.yields = [k.make("vote", BOOL, k.prim("and", k.prim("ne", k.load(left), none), gets_in), attr="any")]
        with k.inside(Region()) as body:
            key = k.make("fold_lanes", self.keys.word, k.load(own), WARP, attr="min", name="key")
            is_best = k.prim("and", k.prim("ne", k.load(left), none), k.prim("eq", k.load(own), key))
            mine = k.cast(k.prim("select", is_best, offset(k.load(own_item)), WARP * _ITEMS), I32)
            winner = k.make("fold_lanes", I32, mine, WARP, attr="min", name="winner")
            with k.when(k.prim("eq", mine, winner)):
                k.store(left, None, k.prim("bit_xor", k.load(left), self._bit(k.load(own_item))))
            self._insert(key, k.add(start, k.cast(winner, SMALL), name="at"))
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
