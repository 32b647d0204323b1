"""A warp's part of a product: the fragments that its lanes load, and the results that they hold."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from ikun.lowering.kernel.builder import KernelBuilder, Operand
from ikun.lowering.kernel.ir import Value
from ikun.lowering.kernel.matrix_units import HELD_TF32, PLAIN, SIMDGROUP, Digit, MatrixUnit
from ikun.lowering.schedule.gpu.products.staging import Stager
from ikun.lowering.target import WARP
from ikun.model.ir.node import SUMMED
from ikun.model.ir.scalars import F32, Scalar

BLOCK = 8  # a lane has two neighbours in one row of each block of this many rows and columns


class Source(NamedTuple):
    """A warp's part of a staged tile: from `first` along the outer axis."""

    stager: Stager
    first: Operand = 0
    stage: Operand = 0


class Left(NamedTuple):
    """A lane's left fragments for one instruction's worth of a sum: in `items` from `start`, one every `step`."""

    items: Value
    start: Operand
    step: Operand


class Warp:
    """All the units of one kernel have the shape of result that `unit` has."""

    def __init__(self, k: KernelBuilder, unit: MatrixUnit) -> None:
        self.k, self.unit, thread = k, unit, k.place("thread_index")
        self.lane = k.prim("remainder", thread, WARP, name="lane")
        self.number = k.prim("quotient", thread, WARP, name="warp")
        self.row = self.digits(unit.result.row, "lane_row")
        self.column = self.digits(unit.result.column, "lane_column")

    @property
    def row_partners(self) -> list[int]:
        """The bits in which the lanes that share a row differ."""
        return [digit.unit << bit for digit in self.unit.result.column for bit in range(digit.base.bit_length() - 1)]

    def digits(self, digits: Sequence[Digit], name: str = "") -> Value:
        k, terms = self.k, []
        for unit, base, step in digits:
            number = k.prim("quotient", self.lane, unit) if unit > 1 else self.lane
            terms.append(k.mul(k.prim("remainder", number, base) if unit * base < WARP else number, step))
        total = k.add(*terms)
        total.name = name
        return total

    def staged_left(self, unit: MatrixUnit, source: Source, rows: Value, inner: Value, terms: int) -> Left:
        """For that many rows of a tile, and that many terms from `inner`."""
        k, stager = self.k, source.stager
        height, items = (BLOCK, terms) if unit is PLAIN else (unit.m, unit.m * terms // WARP)
        count, dtype = k.prim("quotient", rows, height), stager.dtype if unit is PLAIN else unit.operands[0]
        fragments = k.local(dtype, k.mul(count, items), f"{stager.name}_fragments")
        with k.loop("i", 0, count, unroll="full") as i:
            if unit is PLAIN:
                self._load_lines(fragments, k.mul(i, items), source, self.row, k.mul(i, height), inner, (1, terms))
            else:
                self._load(unit, fragments, k.mul(i, items), source, k.mul(i, height), inner, is_left=True)
        return Left(fragments, 0, items)

    def held_left(self, unit: MatrixUnit, tile: "Tile", inner: Value) -> Left:
        """The same from results that the lanes hold. A matrix unit takes them where they are."""
        k = self.k
        if unit is HELD_TF32:
            fragments = k.local(F32, k.mul(tile.own_rows, 2), "weight_fragments")
            with k.loop("r", 0, tile.own_rows, unroll="full") as r, k.loop("e", 0, 2, unroll="full") as e:
                at = k.add(k.mul(k.prim("quotient", r, 2), 4), k.mul(e, 2), k.prim("remainder", r, 2))
                k.store(fragments, at, k.load(tile.items, tile.at(r, k.prim("quotient", inner, BLOCK), e)))
            return Left(fragments, 0, 4)
        if unit is not PLAIN:
            start = k.prim("quotient", k.mul(inner, unit.m), WARP, name="first_item")
            return Left(tile.items, start, k.mul(tile.across, unit.m * unit.n // WARP))
        fragments = k.local(F32, k.mul(tile.own_rows, unit.k), "shared_weights")
        with k.loop("r", 0, tile.own_rows, unroll="full") as r, k.loop("term", 0, unit.k, unroll="full") as term:
            column = k.add(inner, term, name="column")
            held = k.load(tile.items, tile.at(r, k.prim("quotient", column, BLOCK), k.prim("remainder", column, 2)))
            holder = k.add(k.mul(self.row, BLOCK // 2), k.prim("quotient", k.prim("remainder", column, BLOCK), 2))
            k.store(fragments, k.add(k.mul(r, unit.k), term), k.make("shuffle", F32, held, holder))
        return Left(fragments, 0, unit.k)

    def multiply(self, unit: MatrixUnit, total: "Tile", left: Left, right: Source, inner: Value) -> None:
        """Adds one instruction's worth of the sum to `total`."""
        k, items, together = self.k, unit.k * unit.n // WARP, unit.m // unit.n
        if unit is PLAIN:
            with self.in_lanes(total, [left], [right], inner, unit.k) as (place, _, factors):
                at = total.at(*place)
                k.store(total.items, at, k.prim("mul_add", *factors, k.load(total.items, at), attr=SUMMED))
            return
        with k.loop("j", 0, total.across, together, "full") as j:
            fragments = k.local(unit.operands[1], together * items, f"{right.stager.name}_fragments")
            self._load(unit, fragments, 0, right, k.mul(j, unit.n), inner, is_left=False)
            with k.loop("i", 0, total.down, unroll="full") as i:
                for each in range(together):
                    at = k.mul(k.add(k.mul(i, total.across), j, each), unit.m * unit.n // WARP)
                    operands = left.items, k.add(k.mul(i, left.step), left.start), fragments, each * items
                    k.do("mma", total.items, at, *operands, attr=unit.name)

    @contextmanager
    def in_lanes(
        self, tile: "Tile", lefts: Sequence[Left], rights: Sequence[Source], inner: Value, terms: int
    ) -> Iterator[tuple[tuple[Value, Value, Value], Value, list[Value]]]:
        """With no matrix unit: a loop over a lane's results `r, j, e`, and some terms from `inner`, with operands."""
        k = self.k
        with k.loop("j", 0, tile.across, unroll="full") as j:
            pairs = [k.local(right.stager.dtype, 2 * terms, f"{right.stager.name}_columns") for right in rights]
            for pair, right in zip(pairs, rights):
                self._load_lines(pair, 0, right, self.column, k.mul(j, BLOCK), inner, (2, terms))
            with (
                k.loop("term", 0, terms, unroll="full") as term,
                k.loop("e", 0, 2, unroll="full") as e,
                k.loop("r", 0, tile.own_rows, unroll="full") as r,
            ):
                values = [k.load(left.items, k.add(k.mul(r, terms), term)) for left in lefts]
                for pair, right in zip(pairs, rights):
                    at = k.add(k.mul(term, 2), e) if right.stager.transposed else k.add(k.mul(e, terms), term)
                    values.append(k.load(pair, at))
                yield (r, j, e), k.add(inner, term), values

    def _load_lines(
        self, items: Value, at: Operand, source: Source, own: Value, outer: Value, inner: Value, shape: tuple[int, int]
    ) -> None:
        """Loads that many neighbouring lines and terms, in the order that the tile has them."""
        k, stager, (count, terms) = self.k, source.stager, shape
        lines, run = (count, 1) if stager.transposed else (1, min(stager.chunk, terms))
        with k.loop("e", 0, count, lines, "full") as e, k.loop("term", 0, terms, run, "full") as term:
            address = self._address(source, k.add(own, e), 0, outer, k.add(inner, term))
            k.do("load_pack", items, k.add(at, k.mul(e, terms), k.mul(term, lines)), stager.tiles, address, lines * run)

    def _load(
        self, unit: MatrixUnit, fragments: Value, at: Operand, source: Source, outer: Value, inner: Value, is_left: bool
    ) -> None:
        """Loads `unit.m` lines of the outer axis: one left fragment, or as many right ones as that makes."""
        k = self.k
        self._read(unit, fragments, at, source, outer, inner, is_left)
        if source.stager.is_unrounded:
            with k.loop("word", 0, 4, unroll="full") as word:
                k.store(fragments, place := k.add(at, word), k.prim("tf32", k.load(fragments, place)))

    def _read(
        self, unit: MatrixUnit, fragments: Value, at: Operand, source: Source, outer: Value, inner: Value, is_left: bool
    ) -> None:
        k, stager = self.k, source.stager
        if unit is SIMDGROUP:
            with k.loop("e", 0, 2, unroll="full") as e:
                place = [self.row, k.add(self.column, e)][:: 1 if is_left else -1]
                offset = stager.offset(k.add(source.first, outer, place[0]), k.add(inner, place[1]))
                k.store(fragments, k.add(at, e), k.load(stager.tiles, k.add(k.mul(source.stage, stager.area), offset)))
            return
        if unit is HELD_TF32:
            with k.loop("half", 0, 2, unroll="full") as half, k.loop("e", 0, 2, unroll="full") as e:
                offset = self._address(source, self.row, k.add(self.column, e), k.add(outer, k.mul(half, BLOCK)), inner)
                k.store(fragments, k.add(k.mul(half, 2), e), k.load(stager.tiles, offset))
            return
        if stager.transposed and stager.dtype.bytes == 4:  # too wide for `ldmatrix` to transpose
            with k.loop("word", 0, 4, unroll="full") as word:
                down, along = (k.prim(op, word, 2) for op in ("remainder", "quotient")[:: 1 if is_left else -1])
                term = k.add(self.digits([Digit(1, 4)]), k.mul(along, 4))
                offset = self._address(source, self.row, term, k.add(outer, k.mul(down, BLOCK)), inner)
                k.store(fragments, k.add(at, word), k.load(stager.tiles, offset))
            return
        form = "transposed" if stager.transposed else None
        if form and stager.dtype.bytes == 1:
            # A lane gets two terms from a matrix, and their neighbours from the next. The flip spares the banks.
            terms = self.digits([Digit(1, 2), Digit(2, 4, 4), Digit(8, 2, 2), Digit(16, 2, 16)])
            row, column = k.prim("bit_xor", terms, self.digits([Digit(4, 2, 2)])), k.const(0)
            form = "left_bytes" if is_left else "right_bytes"
        # Lanes 8 to 15 name the second matrix: for a left fragment that has the next rows, for a right one the next k.
        elif is_left != stager.transposed:
            row, column = self.digits([Digit(1, 16)]), self.digits([Digit(16, 2, stager.chunk)])
        else:
            row, column = self.digits([Digit(1, 8), Digit(16, 2, 8)]), self.digits([Digit(8, 2, stager.chunk)])
        own = (column, row) if stager.transposed else (row, column)
        offset = self._address(source, *own, outer, inner)
        k.do("load_matrices", fragments, at, stager.tiles, offset, attr=form)

    def _address(self, source: Source, own_outer: Operand, own_inner: Operand, outer: Value, inner: Value) -> Value:
        """The swizzle is an exclusive or within a span, so all of a lane's addresses follow from that of its first."""
        k, stager = self.k, source.stager
        first, span = stager.offset(k.add(source.first, own_outer), own_inner), stager.span
        first.name, (down, across) = "first", (inner, outer) if stager.transposed else (outer, inner)
        moved = k.prim("bit_xor", first, k.prim("remainder", across, span))
        ahead = k.add(k.mul(down, stager.pitch), k.mul(k.prim("quotient", across, span), span))
        return k.add(k.mul(source.stage, stager.area), moved, ahead, name="at")


class Tile:
    """A warp's `rows` by `columns` results, as fragments in row-major order.

    A lane has its own row `r` in every eight, and its own pair of columns `j` in every eight.
    """

    def __init__(self, warp: Warp, rows: Value, columns: Value, name: str, dtype: Scalar) -> None:
        k, unit = warp.k, warp.unit
        self._shape = rows, columns
        self.k, self.warp, self._bands, self._dtype = k, warp, unit.m // BLOCK, dtype
        self.down, self.across = k.prim("quotient", rows, unit.m), k.prim("quotient", columns, unit.n)
        self.own_rows = k.prim("quotient", rows, BLOCK)
        self._count = k.prim("quotient", k.mul(rows, columns), WARP, name=f"{name}_count")
        self.items = k.local(dtype, self._count, name)

    def like(self, name: str, dtype: Scalar) -> "Tile":
        return Tile(self.warp, *self._shape, name, dtype)

    def cleared(self) -> "Tile":
        with self.every() as at:
            self.k.store(self.items, at, self.k.const(0, self._dtype))
        return self

    def every(self) -> AbstractContextManager[Value]:
        """A loop over the places of the lane's items."""
        return self.k.loop("at", 0, self._count, unroll="full")

    def at(self, r: Value, j: Value, e: Operand) -> Value:
        k, bands = self.k, self._bands
        if bands == 1:
            return k.add(k.mul(k.add(k.mul(r, self.across), j), 2), e, name="at")
        fragment = k.add(k.mul(k.prim("quotient", r, bands), self.across), j)
        return k.add(k.mul(fragment, 2 * bands), k.mul(k.prim("remainder", r, bands), 2), e, name="at")

    @contextmanager
    def rows(self, top: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over the lane's rows: `r`, and the row that it is if the warp's first is `top`."""
        k = self.k
        with k.loop("r", 0, self.own_rows, unroll="full") as r:
            yield r, k.add(top, self.warp.row, k.mul(r, BLOCK), name="row")

    @contextmanager
    def pairs(self, left: Value, name: str = "column") -> Iterator[tuple[Value, Value]]:
        """The same for its pairs of columns."""
        k = self.k
        with k.loop("j", 0, self.across, unroll="full") as j:
            yield j, k.add(left, self.warp.column, k.mul(j, BLOCK), name=name)

    @contextmanager
    def runs(self, left: Value, width: int) -> Iterator[tuple[Value, Value]]:
        """A loop over runs of 1, 2 or, once lanes have traded pairs, 4: their places in a lane's row, and columns."""
        k = self.k
        if width < 4:
            with self.pairs(left) as (j, pair), k.loop("e", 0, 2, width, "full") as e:
                yield k.add(k.mul(j, 2), e), k.add(pair, e)
            return
        with k.loop("j", 0, self.across, 2, "full") as j:
            own = self.warp.digits([Digit(1, 2, BLOCK), Digit(2, 2, 4)])
            yield k.mul(j, 2), k.add(left, own, k.mul(j, BLOCK), name="column")

    @contextmanager
    def along(self, r: Value) -> Iterator[Value]:
        """A loop over the places of the lane's items in its row `r`."""
        k = self.k
        with k.loop("item", 0, k.mul(self.across, 2), unroll="full") as item:
            yield self.at(r, k.prim("quotient", item, 2), k.prim("remainder", item, 2))
