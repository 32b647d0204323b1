"""Windows in a thread's registers: loaded from memory, or computed from other windows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import reduce
from math import prod

from ikun.lowering.kernel.builder import Operand, element_of
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.plan import Record
from ikun.lowering.schedule.analysis.padded_taps import Padding
from ikun.lowering.schedule.analysis.stencil_stages import Stage
from ikun.lowering.schedule.analysis.taps import COLUMNS, ROWS, Border, Neighbourhood, Reach, Read
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.schedule.gpu.tiles.windows import Tapping, Window, bounded, moved
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, subscripts
from ikun.model.ir.scalars import BOOL, Scalar

_SHORT_HALO = 1


class Registers(Window):
    """A thread's window, for `height` rows of `lanes` elements."""

    def __init__(
        self, code: Tapping, reads: Neighbourhood, height: int, lanes: Value, element: Scalar | Record, name: str
    ) -> None:
        self.code, self.k, self.name, k = code, code.k, name, code.k
        self.height, self._lanes = lines(reads, height), lanes
        self._own = k.mul(reads.strides[1], lanes)
        span = k.add(self._own, reads.columns.halo, name=f"{name}_span")
        super().__init__(reads, k.local(element, k.mul(reads.copies * self.height, span), f"{name}_cells"), span)

    def first_line(self, rounds: Iterable[Value]) -> Operand:
        plane: Operand = 0
        for var, at in zip(self.reads.rounds, rounds):
            plane = self.k.add(self.k.mul(plane, var.extent.attr), at)
        return self.k.mul(plane, self.height)

    def cell(self, row: Operand, column: Operand = 0, name: str = "") -> Value:
        """Where the strip's element `column` is, in that row of the window."""
        return self.k.add(self.k.mul(row, self.span), self.reads.columns.before, column, name=name)

    def copy(self, cell: Value, source: Value, offset: Value) -> None:
        """Sets every field that is read of one cell."""
        k, host = self.k, self.code.host
        for field in dict.fromkeys(host.where(subscripts(read.load)[0]).field for read in self.reads.reads):
            value = k.make("load", element_of(source, field), source, offset, attr=field)
            k.do("store", self.pointer, cell, value, attr=field)

    def repeat_rows(self, start: Value, length: Value, inside: int) -> None:
        """Gives each row beyond a border the cells of the border's. Row 0 is `start`, and row `inside` is within."""

        def repeat(row: Value, step: int) -> None:
            with self.k.loop("c", -self.reads.columns.before, self._own_and_after, unroll="full") as c:
                self.copy(self.cell(row, c), self.pointer, self.cell(moved(self.k, row, step), c))

        self._beyond("r", start, length, (0, inside), (inside + 1, self.height), repeat)

    def repeat_columns(self, cells: Value, first: Value, length: Value, inside: Operand) -> None:
        """The same along the row whose strip starts at `cells`. Its columns from 0 to before `inside` are within."""

        def repeat(column: Value, step: int) -> None:
            cell = self.k.add(cells, column)
            self.copy(cell, self.pointer, moved(self.k, cell, step))

        self._beyond("c", first, length, (-self.reads.columns.before, 0), (inside, self._own_and_after), repeat)

    @property
    def _own_and_after(self) -> Value:
        return self.k.add(self._own, self.reads.columns.after)

    def _beyond(
        self,
        name: str,
        start: Value,
        length: Value,
        before: tuple[int, int],
        after: tuple[Operand, Operand],
        repeat: Callable[[Value, int], None],
    ) -> None:
        """Goes outwards on each side, so that a cell's neighbour is already right."""
        k = self.k
        with k.loop("back", 0, before[1] - before[0], unroll="full") as back:
            at = k.prim("sub", before[1] - 1, back, name=name)
            with k.when(k.prim("lt", k.add(start, at), 0)):
                repeat(at, 1)
        with k.loop(name, *after, unroll="full") as at, k.when(k.prim("ge", k.add(start, at), length)):
            repeat(at, -1)


class Loaded(Registers):
    """A window of an array in memory."""

    def __init__(
        self, code: Tapping, reads: Neighbourhood, height: int, lanes: Value, width: int, in_warp: bool = False
    ) -> None:
        """`in_warp` says that no strip passes the end of a row, and that the halo is no wider than its taps."""
        k, host = code.k, code.host
        buffer, is_matrix = host.where(reads.array).buffer, len(reads.array.shape) > 1
        self.is_whole = in_warp or width == 1 or is_matrix
        # A long halo is read in wide accesses too. With no border, that leaves junk beyond a row's ends.
        is_long = not in_warp and width > 1 and max(reads.columns[:2]) > _SHORT_HALO
        self._in_vectors = is_long or reads.overruns or reads.strides[1] > 1
        self.has_whole_vectors = self._in_vectors and self.is_whole
        if self._in_vectors:
            before, after = (side + -side % width for side in reads.columns[:2])
            reads.columns = Reach(before, after, reads.columns.border)
        super().__init__(code, reads, height, lanes, host.buffers[buffer].element, reads.array.label or buffer)
        if width > 1:
            k.needs_alignment(buffer)
            k.aligned += [h.divides(width, host.size(reads.array.shape[-1]))] * is_matrix

    def load(self, top: Value, first: Value, low: bool = False, sides: bool = True, is_inside: bool = False) -> None:
        """The cells round the strips that start at row `top`, which if `low` may be negative, and column `first`.

        `is_inside` says that the array has all the columns of the window.
        """
        k, reach, lanes = self.k, self.reads.columns, self._lanes
        top, first = (k.mul(stride, at) for stride, at in zip(self.reads.strides, (top, first)))
        origins, k.origins = k.origins, k.origins.union(*(read.load.origins for read in self.reads.reads))
        source, length = self.code.view(self.reads.array).pointer, self.code.index(self.reads.array.shape[-1])
        begin, end = (-reach.before, self._own_and_after) if self._in_vectors else (0, lanes)
        wrapped = None
        if sides and (reach.halo or self._in_vectors) and self.is_whole:
            wrapped = self._wrapped(moved(k, first, -reach.before), self.span, length, reach, "columns")

        def one_by_one(cells: Value, start: Value, begin: int | Value, end: Operand) -> None:
            with k.loop("c", begin, end, unroll="full") as c:
                if wrapped:
                    column = k.load(wrapped, k.add(c, reach.before))
                elif is_inside:
                    column = k.add(first, c)
                else:
                    column = bounded(k, k.add(first, c), length, reach.border, isinstance(begin, int) and begin < 0)
                self.copy(k.add(cells, c), source, k.add(start, column))

        def in_vectors(cells: Value, start: Value, is_sure: bool) -> None:
            with k.loop("c", begin, end, lanes, unroll="full") if self._in_vectors else nullcontext(0) as c:
                column = k.add(first, c)
                if wrapped and not is_sure:
                    column = k.load(wrapped, k.add(c, reach.before))
                elif not is_sure:
                    column = k.prim("min", k.prim("max", column, 0) if begin else column, k.prim("sub", length, lanes))
                k.do("load_pack", self.pointer, k.add(cells, c), source, k.add(start, column), lanes)

        with self._rows(top, low) as (cells, start):
            if self.is_whole:
                in_vectors(cells, start, not self._in_vectors)
                if self._in_vectors and reach.border is Border.CLAMPED:
                    self.repeat_columns(cells, first, length, lanes if self.reads.overruns else self._own)
            else:
                inside = k.prim("le", k.add(first, end), length)
                inside = k.prim("and", k.prim("ge", first, -begin), inside) if begin else inside
                with k.when(inside, otherwise=lambda: one_by_one(cells, start, begin, end)):
                    in_vectors(cells, start, True)
            if sides and not self._in_vectors:
                one_by_one(cells, start, -reach.before, 0)
                one_by_one(cells, start, lanes, self._own_and_after) if reach.after else None
        k.origins = origins

    @contextmanager
    def _rows(self, top: Value, low: bool) -> Iterator[tuple[Value, Value]]:
        """For each row of each plane: where its strip starts among the cells, and where it starts in the array."""
        code, k, reads = self.code, self.k, self.reads
        var = code.host.b.var(reads.length(ROWS if reads.has_rows else COLUMNS))
        length, highest = code.index(var.extent), moved(k, top, -reads.rows.before)
        wrapped = self._wrapped(highest, self.height, length, reads.rows, "rows")
        with ExitStack() as loops:
            line = self.first_line([loops.enter_context(code.rounds(each, unroll="full")) for each in reads.rounds])
            if reads.has_rows:
                line = k.add(line, r := loops.enter_context(k.loop("r", 0, self.height, unroll="full")))
                position = moved(k, k.add(top, r), -reads.rows.before)
                row = (
                    k.load(wrapped, r) if wrapped else bounded(k, position, length, None, low or reads.rows.before > 0)
                )
                loops.enter_context(code.scope({var: row}))
            start = code.offset(reads.array, [index or var for index in reads.indices]) if reads.indices else k.const(0)
            start.name = start.name or ("row_start" if reads.indices else "")
            yield self.cell(line, name="cell"), start

    def _wrapped(self, start: Value, count: Operand, length: Value, reach: Reach, name: str) -> Value | None:
        """Consecutive wrapped indices, for the price of one division."""
        if reach.border is not Border.WRAPPED:
            return None
        k, indices = self.k, self.k.local(INDEX, count, name)
        k.store(indices, 0, k.prim("mod", k.cast(start, INDEX), length))
        with k.loop("at", 1, count, unroll="full") as at:
            following = k.add(k.load(indices, k.prim("sub", at, 1)), 1, name="next")
            k.store(indices, at, k.prim("select", k.prim("lt", following, length), following, k.const(0, INDEX)))
        return indices


class Computed(Registers):
    """A window of a stage, which the thread computes from the windows before it."""

    def __init__(self, code: Tapping, reads: Neighbourhood, height: int, lanes: Value) -> None:
        super().__init__(code, reads, height, lanes, reads.array.dtype.working, reads.array.label)

    def compute(self, stage: Stage, element: Node, variables: Sequence[Node], top: Value, first: Value) -> None:
        """`element` is the stage's, as it reads windows. `variables` are those of the tile's axes."""
        code, k, (rows, columns) = self.code, self.k, (self.reads.rows, self.reads.columns)
        (*row, column), origins, k.origins = variables, k.origins, element.origins
        length, highest = code.index(column.extent), moved(k, top, -rows.before)
        k.comment(f"{self.name}, with the halo that is read of it.")
        with k.loop("r", 0, self.height, unroll="full") as r:
            cells, place = self.cell(r, name="cell"), {code.row: moved(k, r, -rows.before)}
            place |= {
                var: bounded(k, k.add(highest, r), code.index(var.extent), rows.border, name="row") for var in row
            }
            with k.loop("c", -columns.before, self._own_and_after, unroll="full") as c:
                at = bounded(k, k.add(first, c), length, columns.border, name="column")
                with code.scope(place | {code.column: c, column: at}):
                    k.store(self.pointer, k.add(cells, c), code.value(element))
            if stage.repeats_columns:
                self.repeat_columns(cells, first, length, self._lanes if row else 1)
        if stage.repeats_rows:
            self.repeat_rows(highest, code.index(row[0].extent), rows.before)
        k.origins = origins


class Padded(Registers):
    """A window of an array with its padding, made from that of the array itself."""

    def __init__(self, code: Tapping, padding: Padding, reads: Mapping[Node, Read], height: int, lanes: Value) -> None:
        group, b = padding.group, code.host.b
        array, self._padding = b.state(padding.inside.dtype, group.array.shape), padding
        self.loads = {choice: b.index(array, *subscripts(read.load)[1]) for choice, read in reads.items()}
        own = replace(group, reads=[read._replace(load=self.loads[choice]) for choice, read in reads.items()])
        name = f"padded_{group.array.label or code.host.where(group.array).buffer}"
        super().__init__(code, own, height, lanes, array.dtype.working, name)

    def fill(self, source: Loaded, top: Value, first: Value) -> None:
        code, k, reads, padding = self.code, self.k, self.reads, self._padding
        origins, k.origins = k.origins, k.origins.union(*(choice.origins for choice in self.loads))

        def cells(line: Value, tests: list[Value], begin: Operand, end: Operand, *sides: str) -> None:
            """Where the window is loaded in vectors, each is all inside the array or all outside."""
            with k.loop("c", begin, end, unroll="full") as c:
                at = k.prim("bit_and", c, k.prim("neg", self._lanes)) if source.has_whole_vectors else c
                column = k.add(k.mul(reads.strides[COLUMNS], first), at)
                ends = {"ge": k.const(0), "lt": code.index(reads.length(COLUMNS))}
                inside = _all(k, [*tests, *(k.prim(side, column, ends[side]) for side in sides)], "inside")
                with code.scope({padding.item: k.load(source.pointer, cell := self.cell(line, c, "cell"))}):
                    arms = map(code.value, (padding.inside, padding.outside))
                    k.store(self.pointer, cell, k.prim("select", inside, *arms))

        with ExitStack() as loops:
            line = self.first_line([loops.enter_context(code.rounds(each, unroll="full")) for each in reads.rounds])
            tests = list(map(code.value, padding.plane_tests))
            if reads.has_rows:
                line = k.add(line, r := loops.enter_context(k.loop("r", 0, self.height, unroll="full")))
                row = moved(k, k.add(k.mul(reads.strides[ROWS], top), r), -reads.rows.before, "row")
                tests += [k.prim("ge", row, 0)] * bool(reads.rows.before)
                tests.append(k.prim("lt", row, code.index(reads.length(ROWS))))
            tests = [_all(k, tests, "row_inside")] if tests else []
            sure = self._own if source.is_whole and not reads.overruns else k.const(0)
            cells(k.add(line), tests, -reads.columns.before, 0, "ge", *["lt"] * reads.overruns)
            cells(k.add(line), tests, 0, sure)
            cells(k.add(line), tests, sure, self._own_and_after, "lt")
        k.origins = origins


def _all(k: KernelWriter, tests: Sequence[Value], name: str) -> Value:
    return reduce(lambda a, b: k.prim("and", a, b, name=name * (b is tests[-1])), tests or [k.const(True, BOOL)])


def lines(reads: Neighbourhood, height: int) -> int:
    """Those of each plane of a window."""
    return height * reads.strides[0] + reads.rows.halo if reads.has_rows else 1


def cell_words(reads: Neighbourhood, height: int, width: int) -> int:
    """About how many registers a thread's window takes."""
    fields = {subscripts(read.load)[0] for read in reads.reads}
    words = sum(max(field.dtype.bytes // 4, 1) for field in fields)
    cells = reads.copies * lines(reads, height) * (width * reads.strides[1] + reads.columns.halo)
    # The compiler drops the cells between dilated taps.
    taps = reads.copies * sum(prod(tap.shifts for tap in read.taps) for read in reads.reads)
    return words * (min(cells, taps * height * width) if reads.strides != (1, 1) else cells)
