"""The layouts that a nest of rows and folds may take. `reduction` writes them all."""

from collections.abc import Callable, Sequence
from functools import cached_property

from ikun.lowering.analysis import cost
from ikun.lowering.analysis.forms import Known, evaluated, is_loop, results_of, within
from ikun.lowering.analysis.offsets import stride
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.choice.prediction import Work
from ikun.lowering.schedule.analysis.nest import all_nodes, is_load
from ikun.lowering.schedule.analysis.rows import Rows
from ikun.lowering.schedule.analysis.traffic import Traffic
from ikun.lowering.schedule.codegen.spans import WIDTHS
from ikun.lowering.schedule.codegen.vector_access import natural_width
from ikun.lowering.schedule.gpu.reduction import (
    COLUMN,
    MOST_LANES,
    ROW,
    STAGE_ELEMENTS,
    UNROLL,
    Reduction,
    peeled_phase,
)
from ikun.lowering.schedule.gpu.threads import THREADS, widths
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, subscripts

_SMALL_BLOCK = 128
_VECTORS = 4  # for each thread of a row: enough loads in flight, and few enough registers
_MOST_HELD = 64  # registers of a thread that may hold its part of a row
_TINY = 16  # a run of lanes is too many for such a row
_CACHED = 1024  # elements of a row
_REPAIR = 8  # operations for each element, where folds are repaired
_LIGHT, _IN_FLIGHT = 6, 16  # operations for each byte loaded; registers of a thread that wait for loads
_RAGGED_CHUNKS, _OWN_ROWS = 8, 4
_FEWEST_ROWS = 16  # for a group that folds down columns: with fewer, its parts are as much memory as its rows
_SHARED_BYTES = 24 << 10
_UNROLLS = range(1, 65)


def lanes_for(length: h.Expr, width: int, vectors: int = _VECTORS) -> h.Expr:
    """How many threads share a row. A group of fewer than 8 would read too little at a time."""
    few = h.call("min", h.call("ceil_pow2", h.ceil_div(length, width)), 8)
    return h.clamp(h.call("ceil_pow2", h.ceil_div(length, width * vectors)), few, MOST_LANES)


class RowLayouts:
    def __init__(self, rows: Rows) -> None:
        self.rows, self.job, self.host, self.passes = rows, rows.job, rows.host, rows.passes
        self.lengths = [rows.length(each.var) for each in self.passes]
        self.is_ragged = None in self.lengths
        self.length = h.largest(*(self._mean_length() if each is None else each for each in self.lengths or [1]))
        self.is_regular = rows.is_regular
        can_hold = len({each.var for each in self.passes if not rows.is_tiny(each)}) == 1
        can_hold &= all(fold.op == "reduce" for fold in rows.folds)
        self.registers = rows.registers() if can_hold and rows.is_uniform and not self.is_ragged else 0

        names = self._arrays(lambda load: rows.var in load.free) or "the row"
        self._read = f"{names} {'are' if ' and ' in names else 'is'} read"

    def along(self) -> list[Candidate]:
        """Threads along x share a row."""
        rows, width = self.rows, self._width(along=True)
        if rows.down:
            return self._held_along(width)
        if not rows.is_uniform:
            layouts = [self._along(each, WARP, rows_per_block=_SMALL_BLOCK // WARP) for each in widths(width)]
            says = "rows may take different paths, so each has a warp of its own"
            is_long = h.call("le", WARP, self.length) if rows.scalars and rows.extents and not self.is_ragged else 1
            return [
                self._candidate("warp per row", layouts, lambda _: says, "the lanes of a warp share a row", is_long)
            ]
        return [*self._held_along(width), self._streamed_along(width), *self._several_rows(width)]

    def across(self) -> list[Candidate]:
        """Threads along x take neighbouring rows, and those along y share one."""
        rows = self.rows
        if self.is_ragged and not rows.lengths:
            return RowLayouts(level).across() if (level := rows.in_ragged_planes()) else []
        if not (self.is_regular or rows.lengths) or rows.down or not rows.extents:
            return []
        width = self._width(along=False)
        if self.is_ragged:
            layouts = [self._across(each, _SMALL_BLOCK, 1, rest=Level.LOOP) for each in widths(width)]
            says = "neighbouring threads take neighbouring results, and each runs their ragged fold"
            return [self._candidate("streamed columns", layouts, lambda _: says, says)]
        if not rows.folds:
            is_plain = not any(map(is_loop, rows.nodes)) and all(rows.is_brief(each.var) for each in self.passes)
            layouts = [self._across(each, THREADS, 1, rest=Level.LOOP) for each in widths(width if is_plain else 1)]
            says = "a thread takes whole columns, whose elements share its short folds and its loads"
            return [self._candidate("thread per column", layouts, lambda _: says, says)]
        carried = sum(each.dtype.working.bytes for fold in rows.folds for each in results_of(self.host.b, fold))
        while width > 1 and THREADS * width * carried > _SHARED_BYTES:
            width //= 2
        return [*self._held_across(width), self._streamed_across(width)]

    def streamed(self) -> list[Candidate]:
        """For rows in one pass. A short row is still in the cache for a second, and needs no repairs."""
        along, across = self._streamed_along(self._width(along=True)), self.across()[-1:]
        along.when = h.call("le", _CACHED, self.length)
        # Columns that are gone over again cannot be split, so they must fill the device by themselves.
        for each in across if len(self.passes) > 1 else ():
            each.when = h.call("le", 8 * self.host.target.resident_blocks, self.rows.count)
        return [along, *across]

    def staged(self, stages: Sequence[Node]) -> Candidate:
        width = self._width(along=True)
        lanes = h.largest(lanes_for(self.length, width), 2 * WARP)
        layouts = [self._along(each, lanes, rows_per_block=1) for each in widths(width)]
        fits = h.every(*(h.call("le", self.host.count(stage.shape), STAGE_ELEMENTS // len(stages)) for stage in stages))
        says = "a block takes a row, and keeps the row's Pipes in shared memory"
        return self._candidate("staged row", layouts, lambda _: says, says, fits, "_staged", stages)

    def _along(
        self,
        width: int,
        lanes: h.Expr,
        *more: tuple[Level, h.Expr],
        rows_per_block: h.Expr | None = None,
        own_rows: int = 0,
        rest: Level = Level.LOOP,
    ) -> Layout:
        rows, rows_per_block = self.rows, rows_per_block or self._height(lanes)
        own = [(Level.REGISTER, own_rows)] * bool(own_rows)
        row = Axis.of(
            "row", rows.count, *own, (Level.THREAD_Y, rows_per_block if rows.extents else 1), rest=Level.BLOCK_X
        )
        column = Axis.of("column", self.length, (Level.VECTOR, width), (Level.THREAD_X, lanes), *more, rest=rest)
        return Layout((row, column._replace(splits=column.splits[:-1]) if rest is Level.REGISTER else column))

    def _held_along(self, width: int) -> list[Candidate]:
        rows, length = self.rows, self.length
        while isinstance(length, int) and length % width:
            width //= 2
        most = _MOST_HELD // max(self.registers, 1)
        most = 1 << most.bit_length() >> 1
        if not self.registers or most < width or not rows.extents:
            return []
        most = min(most, _MOST_HELD // 2) if rows.down else most  # the loads of the next row need as many again
        usual = min(_VECTORS * max(width, _VECTORS), _MOST_HELD // 2, most)
        layouts: list[Layout] = []
        for longest in dict.fromkeys([usual, most]):
            for each in widths(width):
                # Each load of one element takes a register of its own, so a thread holds fewer of them.
                held = min(longest, _VECTORS**2) if each == 1 and longest != most and not rows.down else longest
                fits = 1 if held == most else h.call("le", length, MOST_LANES * held)
                layout = self._held(
                    each, held // each, 2 * WARP if longest != usual else 8 if each > 1 and not rows.down else 16
                )
                layout = self._looped(layout, next(iter(layouts), None)) if rows.down else layout
                layouts.append(layout._replace(when=fits))

        def says(layout: Layout) -> str:
            down = ", and each keeps its columns' folds as it goes from row to row" * bool(rows.down)
            return f"{_threads(layout.block[0])} a row in registers, so {self._read} once{down}"

        fits = h.call("le", length, MOST_LANES * most)
        fits = fits if isinstance(length, int) or rows.down else h.every(h.call("lt", _TINY, length), fits)
        comment = "the threads along x share a row, and each holds CHUNKS vectors of it in registers"
        return [self._candidate("row in registers", layouts, says, comment, fits, "_held")]

    def _held(self, width: int, chunks: int, run: int) -> Layout:
        """With a `run` of lanes side by side that is known when compiling, so is the distance between their chunks."""
        runs = h.call("ceil_pow2", h.ceil_div(self.length, width * chunks * run))
        if isinstance(self.length, int):
            lanes = lanes_for(self.length, width, chunks)
            vectors = h.largest(h.ceil_div(self.length, h.product(lanes, width)), 1)
            return self._along(width, lanes, (Level.REGISTER, vectors), rest=Level.REGISTER)
        height = 1 if run > WARP else self._height(h.product(run, runs))
        return self._along(
            width, run, (Level.REGISTER, chunks), (Level.THREAD_X, runs), rows_per_block=height, rest=Level.REGISTER
        )

    @staticmethod
    def _height(lanes: h.Expr) -> h.Expr:
        """A group of more than a warp has the block to itself, since it needs the barrier."""
        return h.call("select", h.call("lt", WARP, lanes), 1, h.call("floordiv", _SMALL_BLOCK, lanes))

    def _looped(self, layout: Layout, first: Layout | None) -> Layout:
        """With only as many blocks as fill the device, each of which takes many rows.

        Each group of threads leaves a part to be finished, so there are as many as in the kernel's `first` layout.
        """
        (lanes, height), count = layout.block, self.rows.count
        threads = h.call("min", h.product(lanes, height), MOST_LANES)
        busy = h.call("floordiv", self.host.target.resident_blocks * _SMALL_BLOCK, threads)
        blocks = h.clamp(h.ceil_div(count, h.product(height, _FEWEST_ROWS)), 1, busy)
        if first and first.block != layout.block:
            height, blocks = 1, first.axes[ROW].parts(Level.THREAD_Y, Level.BLOCK_X)
        row = Axis.of("row", count, (Level.THREAD_Y, height), (Level.BLOCK_X, blocks), rest=Level.LOOP)
        return Layout((row, layout.axes[COLUMN]))

    def _streamed_along(self, width: int) -> Candidate:
        rows, job, target = self.rows, self.job, self.host.target
        tiles = [width << power for power in range(0 if rows.extents else 5, 10)]
        tile, splits = job.asked("tiled", tiles), h.product()
        vectors = _VECTORS**2 if rows.one_pass else _VECTORS  # there, each exchange between threads costs a repair
        lanes = tile // width if tile else lanes_for(self.length, width, vectors) if rows.extents else THREADS
        if (
            self.is_ragged
            and not tile
            and all(fold.op == "reduce" for fold in rows.folds)
            and set(self.lengths) == {None}
        ):
            lanes = h.clamp(h.call("ceil_pow2", h.ceil_div(self.length, _RAGGED_CHUNKS)), 1, WARP)
            layouts = [self._along(1, lanes, (Level.REGISTER, _RAGGED_CHUNKS))]
        else:
            if not rows.extents and not self.host.one_launch:
                splits = h.clamp(h.ceil_div(self.length, h.product(lanes, width * UNROLL)), 1, target.resident_blocks)
            elif rows.folds and not (tile or self.is_ragged or self.host.one_launch):
                # With more than one block to a row, a block must have one row.
                shortest = cost.shortest_share(target, self._time_of_a_column(), len(self.passes) ** 2)
                splits = cost.splits(
                    target, rows.count, MOST_LANES, self.length, max(shortest, MOST_LANES * width * _VECTORS)
                )
            layouts = [self._along(each, lanes, *self._chunks(each), (Level.BLOCK_Y, splits)) for each in widths(width)]

        def says(layout: Layout) -> str:
            what = "a row" if rows.extents else "the array"
            blocks = f", in each of {layout.grid[1]} blocks" * (layout.grid[1] != 1)
            again = f"; {self._read} in each of {len(self.passes)} passes" * (
                len(self.passes) > 1 and bool(rows.extents)
            )
            return f"{_threads(layout.block[0], 'stream')} {what}{blocks}{again}"

        comment = "the threads along x stream a row" if rows.extents else "each block folds a part"
        comment += "; blocks along y split it" * (splits != 1 and bool(rows.extents))
        return self._candidate("streamed row" if rows.extents else "whole array", layouts, says, comment, tiles=tiles)

    def _chunks(self, width: int) -> list[tuple[Level, h.Expr]]:
        """A thread makes several loads before it uses any. The compiler would not: it cannot count the rounds."""
        rows = self.rows
        if not all(map(rows.commutes, self.passes)) or self.job.hints:
            return []
        if rows.one_pass:  # moments go over their batch twice, so all of it stays in registers
            return [(Level.REGISTER, 8 if width == 1 else 2 if width > 4 and not rows.one_pass.maxima else 4)]
        # With much arithmetic, that of other warps hides the wait.
        is_light = all(each.operations <= _LIGHT * each.bytes for each in self._costs)
        loads = {load for load in self._loads() if rows.is_far(self.passes[0], load)}
        if not (self.is_regular and is_light and loads):
            return []
        words = sum(-(-load.dtype.bytes * width // 4) for load in loads)
        most = _IN_FLIGHT // (2 if width == 1 and all(load.dtype.bytes >= 4 for load in loads) else 1)
        return [(Level.REGISTER, max(1 << (most // words).bit_length() >> 1, 2))]

    def _several_rows(self, width: int) -> list[Candidate]:
        """What all rows read is then loaded, and converted, once for several."""
        rows = self.rows
        if (
            not self.is_regular
            or len(self.passes) > 1
            or rows.beside
            or not rows.extents
            or not (shared := self._arrays(lambda load: rows.var not in load.free))
        ):
            return []
        layouts = [
            self._along(each, WARP, rows_per_block=_SMALL_BLOCK // WARP, own_rows=_OWN_ROWS) for each in widths(width)
        ]
        says = f"a warp streams {_OWN_ROWS} rows side by side, which share its loads of {shared}"
        is_busy = h.call("le", self.host.target.resident_blocks * _OWN_ROWS * 2, rows.count)
        when = h.every(is_busy, h.call("le", WARP * width, self.length))
        return [
            self._candidate(
                "several rows a warp", layouts, lambda _: says, "a warp streams ROWS rows side by side", when, "_rows"
            )
        ]

    def _across(self, width: int, wide: h.Expr, tall: h.Expr, *more: tuple[Level, h.Expr], rest: Level) -> Layout:
        row = Axis.of("row", self.rows.count, (Level.VECTOR, width), (Level.THREAD_X, wide), rest=Level.BLOCK_X)
        column = Axis.of("column", self.length, (Level.THREAD_Y, tall), *more, rest=rest)
        return Layout((row, column._replace(splits=column.splits[:-1]) if rest is Level.REGISTER else column))

    def _held_across(self, width: int) -> list[Candidate]:
        held = _MOST_HELD // 2 // max(self.registers, 1)
        if not self.registers or (held := 1 << held.bit_length() >> 1) < width:
            return []
        layouts, narrowest = [], cost.SECTOR_BYTES // 2  # neighbouring rows, for their loads to fill sectors
        for each in widths(width):
            tall = h.call("min", h.call("ceil_pow2", h.ceil_div(self.length, held // each)), MOST_LANES)
            wide = h.largest(h.call("floordiv", THREADS, tall), max(narrowest // each, 1))
            layouts.append(self._across(each, wide, tall, (Level.REGISTER, held // each), rest=Level.REGISTER))

        def says(layout: Layout) -> str:
            return f"{_threads(layout.block[1])} a column in registers, so {self._read} once"

        fits = h.every(
            h.call("le", self.length, MOST_LANES // narrowest * held),
            h.call("le", narrowest, self.host.size(self.rows.extents[-1])),
        )
        comment = "the threads along y share a column, and each holds CHUNKS elements of WIDTH columns in registers"
        return [self._candidate("column in registers", layouts, says, comment, fits, "_held")]

    def _streamed_across(self, width: int) -> Candidate:
        """The block's shape and the splits are what keeps the device busy, if the folds are long enough."""
        target, length = self.host.target, self.length
        shortest = max(cost.shortest_share(target, THREADS * width * self._time_of_a_column()), UNROLL)
        strips = h.largest(h.ceil_div(self.rows.count, width), 1)
        wanted = h.call("min", h.ceil_div(target.resident_blocks * THREADS, strips), h.ceil_div(length, shortest))
        can_split = len(self.passes) == 1 and not self.host.one_launch
        narrowest = h.call("min", h.call("ceil_pow2", strips), WARP if can_split else max(WARP // width, 8))
        wide = h.largest(h.call("floordiv", THREADS, h.call("ceil_pow2", wanted)), narrowest)
        tall = h.call("floordiv", THREADS, wide)
        splits = (
            cost.splits(target, h.ceil_div(strips, wide), THREADS, length, h.product(tall, shortest))
            if can_split
            else 1
        )
        layouts = [
            self._across(
                each,
                wide,
                tall,
                *self._chunks(1 if self.rows.one_pass else each),
                (Level.BLOCK_Y, splits),
                rest=Level.LOOP,
            )
            for each in widths(width)
        ]

        def says(layout: Layout) -> str:
            sharing = h.product(layout.block[1], layout.grid[1])
            return f"neighbouring threads take neighbouring results, and {_threads(sharing, 'run')} each fold"

        comment = "threads along x take WIDTH results each; those along y split the fold"
        return self._candidate("streamed columns", layouts, says, comment)

    def _candidate(
        self,
        name: str,
        layouts: Sequence[Layout],
        says: Callable[[Layout], str],
        comment: str,
        when: h.Expr = 1,
        suffix: str = "",
        stages: Sequence[Node] = (),
        tiles: Sequence[int] = (),
    ) -> Candidate:
        rows, job, column = self.rows, self.job, layouts[0].axes[COLUMN]
        is_along, is_held = column.has(Level.THREAD_X), not column.has(Level.LOOP)

        def write() -> None:
            if rows.one_pass:
                rows.one_pass.report(self.host.log)
            job.hint("tiled", tiles)
            job.hint("vectorized", WIDTHS)
            Reduction(rows, layouts, suffix, stages).write_kernel(comment)

        width = layouts[0].parts(Level.VECTOR)
        is_peeled = (
            is_along
            and not is_held
            and isinstance(width, int)
            and all(peeled_phase(rows, each, width) is not None for each in self.passes)
        )
        aligned = 1 if is_peeled else h.divides(width, self.length if is_along else self.host.size(rows.extents[-1]))
        shown = [
            each._replace(when=h.every(each.when, aligned)) if each.parts(Level.VECTOR) != 1 else each
            for each in layouts
        ]
        takes_hints = job.allows(tiled=tiles, vectorized=WIDTHS, unrolled=() if is_held else _UNROLLS)
        if rows.one_pass:
            name, plain = f"{name}, one pass", says

            def says(layout: Layout) -> str:
                return f"{plain(layout)}; the folds run side by side, and are repaired as they go"

        return Candidate(name, says, shown, self._work(layouts[0], is_held), write, when, takes_hints)

    def _work(self, layout: Layout, is_held: bool) -> Work:
        rows, seen = self.rows, set[Node]()
        traffic = Traffic(self.host, [rows.var], [each.var for each in self.passes])
        traffic.sharing = sharing = layout.axes[COLUMN].parts(Level.THREAD_X, Level.THREAD_Y)
        traffic.own = layout.axes[ROW].parts(Level.VECTOR, Level.REGISTER)
        traffic.dense = self.passes[0].var if self.passes and layout.axes[COLUMN].parts(Level.VECTOR) != 1 else None
        traffic.lengths = {each.var: self.length for each, known in zip(self.passes, self.lengths) if known is None}
        for at, each in enumerate(self.passes):
            stores = [(output.write, output.indices) for output in each.outputs]
            traffic.add(
                [rows.var, each.var], each.roots, stores, {*rows.folds, *seen}, 0 if is_held or not rows.extents else at
            )
            seen.update(evaluated(self.host.placement, each.roots, self.host.has) if is_held else ())
        traffic.add([rows.var], rows.elements, [(output.write, output.indices) for output in rows.scalars], rows.folds)
        # Each thread has its own indices to find, and its part of each fold to pass on.
        threads = layout.parts(Level.THREAD_X, Level.THREAD_Y, Level.BLOCK_X, Level.BLOCK_Y)
        exchanges = h.product(
            threads,
            h.call("min", h.call("sub", sharing, 1), 5),
            3 * len(rows.folds) + 4 * _REPAIR * bool(rows.one_pass),
        )
        launches = h.call("select", h.call("lt", 1, layout.grid[1]), 1 + len(rows.folds), 1 + bool(rows.down))
        repairs = h.product(rows.count, self.length, _REPAIR * bool(rows.one_pass))
        return traffic.work(launches, h.joined("add", exchanges, h.product(threads, 20), repairs))

    def _width(self, along: bool) -> int:
        rows = self.rows
        passes = [each for each in self.passes if not along or rows.is_in_vectors(each)]
        outputs = [output for each in passes for output in each.outputs] + ([] if along else rows.scalars)
        walks = [(each.var if along else rows.var, each.roots) for each in passes]
        width = self.job.asked("vectorized", WIDTHS) or natural_width(
            self.host, walks, [output.write for output in outputs]
        )
        whole = (
            [rows.length(each.var) for each in passes if peeled_phase(rows, each, width) is None]
            if along
            else [rows.count]
        )
        while any(isinstance(length, int) and length % width for length in whole):
            width //= 2
        return width if passes else 1

    def _loads(self) -> list[Node]:
        return [
            node
            for each in self.passes
            for node in all_nodes(self.host, each.roots)
            if is_load(self.host, node) and each.var in node.free
        ]

    def _arrays(self, is_wanted: Known) -> str:
        """The names of those that the passes read by such loads."""
        names = (self.host.where(subscripts(load)[0]).buffer for load in self._loads() if is_wanted(load))
        return " and ".join(dict.fromkeys(names))

    def _mean_length(self) -> h.Expr:
        """Of ragged rows, if between them they go once through the arrays that they read in order."""
        host, columns = self.host, [each.var for each in self.passes]
        arrays = [
            subscripts(load)[0] for load in self._loads() if any(stride(host.b, load, var) == 1 for var in columns)
        ]
        counts = [host.count(each.shape) for each in arrays if all(map(host.knows, each.shape))]
        rows = host.count(self.rows.extents[: -1 if self.rows.has_ragged_planes else None])
        return h.ceil_div(h.largest(*counts), h.largest(rows, 1)) if counts else WARP * _VECTORS

    @cached_property
    def _costs(self) -> list[cost.Cost]:
        """Of one column of one row, in each pass."""
        placement, folds = self.host.placement, self.rows.folds
        return [
            cost.cost_of(
                within(placement, evaluated(placement, each.roots, lambda n: n in folds or self.host.has(n))), each.var
            )
            for each in self.passes
        ]

    def _time_of_a_column(self) -> float:
        return sum(each.time for each in self._costs)


def _threads(count: h.Expr, verb: str = "") -> str:
    if not verb:
        return "one thread keeps" if count == 1 else f"{count} threads share and keep"
    return f"one thread {verb}s" if count == 1 else f"{count} threads {verb}"
