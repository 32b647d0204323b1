"""The cells of an array that a tile reads, its halo included, kept in registers or in shared memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from ikun.lowering.kernel.builder import Operand, Unroll, element_of
from ikun.lowering.kernel.ir import INDEX, Region, Value
from ikun.lowering.schedule.analysis.taps import FARTHEST, Border, Neighbourhood, Reach, is_unrollable
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.schedule.codegen.scalar_codegen import View
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, subscripts
from ikun.model.ir.polynomial import Polynomial

_SHORT_HALO = 2


def moved(k: KernelWriter, position: Operand, by: int, name: str = "") -> Value:
    return k.add(position, by, name=name) if by >= 0 else k.prim("sub", position, -by, name=name)


def bounded(
    k: KernelWriter, position: Value, length: Value, border: Border | None, low: bool = True, name: str = ""
) -> Value:
    """The element that stands at `position`, which may be past the end, or if `low` before the start."""
    if border is Border.WRAPPED:
        position = k.cast(position, INDEX)
        inside = k.prim("lt", position, length)
        with k.inside(Region()) as beyond:  # the division is left to the few threads at a border
            beyond.yields = [k.prim("mod" if low else "remainder", position, length)]
        test = k.prim("and", k.prim("ge", position, 0), inside) if low else inside
        return k.branch(test, Region(yields=[position]), beyond, [name])[0]
    position = k.prim("max", position, 0) if low else position
    return k.prim("min", position, k.prim("sub", length, 1), name=name)


class Window:
    """Rows of `span` cells. Cell 0 is as far before the tile's first element as the taps reach."""

    def __init__(self, reads: Neighbourhood, pointer: Value, span: Value) -> None:
        self.reads, self.pointer, self.span = reads, pointer, span


class Tapping(ThreadCodegen):
    """Reads taps from windows. Bind `row` and `column` to the element's place in its tile."""

    def __init__(self, frame: KernelWriter, roots: Sequence[Node]) -> None:
        super().__init__(frame, roots)
        b = self.host.b
        self._side = b.const(2 * FARTHEST + 1)
        self.row, self.column = b.var(self._side), b.var(self._side)
        self.windows: dict[Node, Window] = {}

    def taps(self, window: Window) -> dict[Node, Node]:
        """For each load, the read of `window` that stands for it: at an element's place, and then a shift."""
        b, cells, found = self.host.b, dict[Node, Node](), {}
        for load, row, column in window.reads.reads:
            array, b.origins = subscripts(load)[0], load.origins
            if array not in cells:
                cells[array], stored = b.state(array.dtype, (self._side,) * 4), self.host.stored(array)
                self.windows[cells[array]] = window
                self.define(cells[array], View(window.pointer, self.k.const(0), stored.field if stored else None))
            down = row.shift if row else Polynomial.constant(0)
            shifts = ((shift + FARTHEST).build(b) for shift in (down, column.shift))
            found[load] = b.index(cells[array], self.row if row else b.zero, self.column, *shifts)
        return found

    def offset(self, array: Node, indices: Sequence[Node]) -> Value:
        if not (window := self.windows.get(array)):
            return super().offset(array, indices)
        k, reads = self.k, window.reads
        down, across = (Polynomial.of(shift) - FARTHEST for shift in indices[2:])
        line = k.mul(k.add(self.index(indices[0]), reads.rows.before), window.span) if reads.has_rows else 0
        cell = k.add(line, self.index(indices[1]), reads.columns.before, name="here" if reads.has_halo else "")
        if down.value is None:
            cell = k.add(cell, k.mul(self.index(down.build(self.host.b)), window.span))
        elif down.value:
            name = ("above" if down.value < 0 else "below") + (f"_{abs(down.value)}" if abs(down.value) > 1 else "")
            cell = k.prim("sub" if down.value < 0 else "add", cell, k.mul(abs(down.value), window.span), name=name)
        if across.value is None:
            return k.add(cell, self.index(across.build(self.host.b)))
        return moved(k, cell, across.value)

    @contextmanager
    def rounds(self, var: Node, start: Operand = 0, step: Operand = 1, unroll: Unroll = None) -> Iterator[Value]:
        """Unrolls every loop that may run over taps: a register cannot be picked at run time."""
        in_registers = any(isinstance(window, Registers) for window in self.windows.values())
        with super().rounds(var, start, step, "full" if in_registers and is_unrollable(var) else unroll) as counter:
            yield counter


class Registers(Window):
    """A thread's window, for `height` rows of `lanes` elements."""

    def __init__(
        self,
        code: Tapping,
        reads: Neighbourhood,
        height: int,
        lanes: Value,
        width: int,
        whole: bool = False,
        wide_halo: bool = False,
    ) -> None:
        """`whole` says that no strip passes the end of a row, as must be so for an array of several rows."""
        self.code, self.k, k, host = code, code.k, code.k, code.host
        buffer = host.where(reads.array).buffer
        self.height, self._lanes = height + reads.rows.halo if reads.has_rows else 1, lanes
        self._whole = whole or width == 1 or len(reads.array.shape) > 1
        # A long halo is read in wide accesses too. Beside whole vectors, that leaves junk beyond a row's ends.
        may_be_wide = wide_halo and width > 1 and not (self._whole and reads.columns.border)
        self._long = may_be_wide and max(reads.columns[:2]) > _SHORT_HALO
        if self._long:
            before, after = (side + -side % width for side in reads.columns[:2])
            reads.columns = Reach(before, after, reads.columns.border)
        self.name = reads.array.label or buffer
        span = k.add(lanes, reads.columns.halo, name="span")
        cells = k.local(host.buffers[buffer].element, k.mul(self.height, span), f"{self.name}_cells")
        super().__init__(reads, cells, span)
        if width > 1:
            k.needs_alignment(buffer)
            if len(reads.array.shape) > 1:
                k.aligned.append(h.divides(width, host.size(reads.array.shape[-1])))

    def load(self, top: Value, first: Value, low: bool = False, sides: bool = True) -> None:
        """The cells round the strips that start at row `top`, which if `low` may be negative, and column `first`."""
        k, reach, lanes = self.k, self.reads.columns, self._lanes
        origins, k.origins = k.origins, k.origins.union(*(read.load.origins for read in self.reads.reads))
        source, length = self.code.view(self.reads.array).pointer, self.code.index(self.reads.array.shape[-1])

        beside = None
        if sides and reach.halo and self.height > 1:
            beside = self._indices(moved(k, first, -reach.before), self.span, length, reach, "columns")

        def one_by_one(cells: Value, start: Value, begin: Operand, end: Operand, low: bool) -> None:
            with k.loop("c", begin, end, unroll="full") as c:
                if beside:
                    column = k.load(beside, k.add(c, reach.before))
                else:
                    column = bounded(k, k.add(first, c), length, reach.border, low)
                self.copy(k.add(cells, c), source, k.add(start, column))

        with self._rows(top, low) as (cells, start):
            if self._whole and self._long:
                with k.loop("c", -reach.before, k.add(lanes, reach.after), lanes, unroll="full") as c:
                    column = k.prim("min", k.prim("max", k.add(first, c), 0), k.prim("sub", length, lanes))
                    k.do("load_pack", self.pointer, k.add(cells, c), source, k.add(start, column), lanes)
            elif self._whole:
                k.do("load_pack", self.pointer, cells, source, k.add(start, first), lanes)
            else:
                begin, end = (-reach.before, k.add(lanes, reach.after)) if self._long else (0, lanes)
                inside = k.prim("le", k.add(first, end), length)
                with k.when(k.prim("and", k.prim("ge", first, -begin), inside) if begin else inside) as at_border:
                    with k.loop("c", begin, end, lanes, unroll="full") if self._long else nullcontext(k.const(0)) as c:
                        k.do("load_pack", self.pointer, k.add(cells, c), source, k.add(first, c), lanes)
                    with k.inside(at_border):
                        one_by_one(cells, start, begin, end, low=begin < 0)
            if sides and reach.before and not self._long:
                one_by_one(cells, start, -reach.before, 0, low=True)
            if sides and reach.after and not self._long:
                one_by_one(cells, start, lanes, k.add(lanes, reach.after), low=False)
        k.origins = origins

    def copy(self, cell: Value, source: Value, offset: Value) -> None:
        """Sets every field that is read of one cell."""
        k, host = self.k, self.code.host
        for field in dict.fromkeys(host.where(subscripts(read.load)[0]).field for read in self.reads.reads):
            value = k.make("load", element_of(source, field), source, offset, attr=field)
            k.do("store", self.pointer, cell, value, attr=field)

    def cell(self, row: Operand, column: Operand = 0, name: str = "") -> Value:
        """Where the strip's element `column` is, in that row of the window."""
        return self.k.add(self.k.mul(row, self.span), self.reads.columns.before, column, name=name)

    @contextmanager
    def _rows(self, top: Value, low: bool) -> Iterator[tuple[Value, Value]]:
        """For each row: where its strip starts among the cells, and where the row starts in the array."""
        code, k, reads = self.code, self.k, self.reads
        if not reads.has_rows:
            yield self.cell(0), self._start([index for index in reads.indices if index])
            return
        length = reads.array.shape[reads.indices.index(None)]
        var = code.host.b.var(length)
        wrapped = self._indices(moved(k, top, -reads.rows.before), self.height, code.index(length), reads.rows, "rows")
        with k.loop("r", 0, self.height, unroll="full") as r:
            if wrapped:
                row = k.load(wrapped, r)
            else:
                position = moved(k, k.add(top, r), -reads.rows.before)
                row = bounded(k, position, code.index(length), None, low or reads.rows.before > 0)
            with code.scope({var: row}):
                yield self.cell(r, name="cell"), self._start([index or var for index in reads.indices])

    def _indices(self, start: Value, count: Operand, length: Value, reach: Reach, name: str) -> Value | None:
        """Consecutive wrapped indices, for the price of one division."""
        if reach.border is not Border.WRAPPED:
            return None
        k, indices = self.k, self.k.local(INDEX, count, name)
        k.store(indices, 0, k.prim("mod", k.cast(start, INDEX), length))
        with k.loop("at", 1, count, unroll="full") as at:
            following = k.add(k.load(indices, k.prim("sub", at, 1)), 1, name="next")
            k.store(indices, at, k.prim("select", k.prim("lt", following, length), following, k.const(0, INDEX)))
        return indices

    def _start(self, indices: Sequence[Node]) -> Value:
        start = self.code.offset(self.reads.array, indices) if indices else self.k.const(0)
        start.name = start.name or ("row_start" if indices else "")
        return start


def cell_words(reads: Neighbourhood, height: int, width: int) -> int:
    """About how many registers a thread's window takes."""
    fields = {subscripts(read.load)[0] for read in reads.reads}
    words = sum(max(field.dtype.bytes // 4, 1) for field in fields)
    return words * (height + reads.rows.halo if reads.has_rows else 1) * (width + reads.columns.halo)
