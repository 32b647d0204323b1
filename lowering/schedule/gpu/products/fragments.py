"""A warp's part of a product: the fragments that its lanes load, and the results that they hold."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import gcd
from typing import NamedTuple

from ikun.lowering.kernel.builder import KernelBuilder, Operand
from ikun.lowering.kernel.ir import Value
from ikun.lowering.kernel.matrix_units import SIMDGROUP, Digit, MatrixUnit
from ikun.lowering.schedule.gpu.products.staging import Stager
from ikun.lowering.target import WARP
from ikun.model.ir.scalars import F32, Scalar

BLOCK = 8  # a lane has two neighbours in one row of each block of this many rows and columns


class Source(NamedTuple):
    """A warp's part of a staged tile: from `first` along the outer axis."""

    stager: Stager
    first: Operand = 0
    stage: Operand = 0


class Warp:
    def __init__(self, k: KernelBuilder, unit: MatrixUnit) -> None:
        self.k, self.unit, thread = k, unit, k.place("thread_index")
        self.lane = k.prim("remainder", thread, WARP, name="lane")
        self.number = k.prim("quotient", thread, WARP, name="warp")
        self.row = self._digits(unit.result.row, "lane_row")
        self.column = self._digits(unit.result.column, "lane_column")

    @property
    def row_partners(self) -> list[int]:
        """The bits in which the lanes that share a row differ."""
        return [digit.unit << bit for digit in self.unit.result.column for bit in range(digit.base.bit_length() - 1)]

    def _digits(self, digits: Sequence[Digit], name: str = "") -> Value:
        k, terms = self.k, []
        for unit, base, step in digits:
            number = k.prim("quotient", self.lane, unit) if unit > 1 else self.lane
            terms.append(k.mul(k.prim("remainder", number, base) if unit * base < WARP else number, step))
        total = k.add(*terms)
        total.name = name
        return total

    def left_fragments(self, source: Source, rows: Value, inner: Value) -> Value:
        """Those of that many rows, for one instruction's worth of the sum from `inner`."""
        k, unit = self.k, self.unit
        items, count = unit.m * unit.k // WARP, k.prim("quotient", rows, unit.m)
        fragments = k.local(self._dtype(source), k.mul(count, items), f"{source.stager.name}_fragments")
        with k.loop("i", 0, count, unroll="full") as i:
            self._load(fragments, k.mul(i, items), source, k.mul(i, unit.m), inner, is_left=True)
        return fragments

    def multiply(
        self, unit: MatrixUnit, total: "Tile", left: Value, right: Source, inner: Value, left_start: Operand = 0,
        left_step: Operand | None = None,
    ) -> None:  # fmt: skip
        """Adds one instruction's worth of the sum to `total`. `left` has a fragment every `left_step` items."""
        k, items, together = self.k, unit.k * unit.n // WARP, unit.m // unit.n
        step = unit.m * unit.k // WARP if left_step is None else left_step
        with k.loop("j", 0, total.across, together, "full") as j:
            fragments = k.local(self._dtype(right), together * items, f"{right.stager.name}_fragments")
            self._load(fragments, 0, right, k.mul(j, unit.n), inner, is_left=False)
            with k.loop("i", 0, total.down, unroll="full") as i:
                for each in range(together):
                    at = k.mul(k.add(k.mul(i, total.across), j, each), unit.m * unit.n // WARP)
                    operands = left, k.add(k.mul(i, step), left_start), fragments, each * items
                    k.do("mma", total.items, at, *operands, attr=unit.name)

    def _dtype(self, source: Source) -> Scalar:
        return F32 if self.unit is SIMDGROUP else source.stager.dtype

    def _load(self, fragments: Value, at: Operand, source: Source, outer: Value, inner: Value, is_left: bool) -> None:
        """Loads `unit.m` lines of the outer axis: one left fragment, or as many right ones as that makes."""
        k, stager = self.k, source.stager
        base = k.mul(source.stage, stager.area)
        if self.unit is SIMDGROUP:
            with k.loop("e", 0, 2, unroll="full") as v:
                place = [self.row, k.add(self.column, v)][:: 1 if is_left else -1]
                offset = stager.offset(k.add(source.first, outer, place[0]), k.add(inner, place[1]))
                k.store(fragments, k.add(at, v), k.load(stager.tiles, k.add(base, offset)))
            return
        # Lanes 8 to 15 name the second matrix: for a left fragment that has the next rows, for a right one the next k.
        if is_left != stager.transposed:
            row, column = self._digits([Digit(1, 16)]), self._digits([Digit(16, 2, stager.chunk)])
        else:
            row, column = self._digits([Digit(1, 8), Digit(16, 2, 8)]), self._digits([Digit(8, 2, stager.chunk)])
        # The swizzle is an exclusive or within a span, so all of a lane's addresses follow from that of its first.
        span = gcd(int(k.number(stager.pitch) or 0), 8 * stager.chunk)
        own = (k.add(source.first, column), row) if stager.transposed else (k.add(source.first, row), column)
        first, (down, across) = stager.offset(*own), (inner, outer) if stager.transposed else (outer, inner)
        first.name = "first"
        moved = k.prim("bit_xor", first, k.prim("remainder", across, span))
        ahead = k.add(k.mul(down, stager.pitch), k.mul(k.prim("quotient", across, span), span))
        offset = k.add(base, moved, ahead, name="at")
        k.do("load_matrices", fragments, at, stager.tiles, offset, attr="transposed" if stager.transposed else None)


class Tile:
    """A warp's `rows` by `columns` results, as fragments in row-major order.

    A lane has its own row `r` in every eight, and its own pair of columns `j` in every eight.
    """

    def __init__(self, warp: Warp, rows: Value, columns: Value, name: str, dtype: Scalar | None = None) -> None:
        k, unit = warp.k, warp.unit
        self.k, self.warp, self._bands = k, warp, unit.m // BLOCK
        self.down, self.across = k.prim("quotient", rows, unit.m), k.prim("quotient", columns, unit.n)
        self.own_rows = k.prim("quotient", rows, BLOCK)
        self.count = k.prim("quotient", k.mul(rows, columns), WARP, name=f"{name}_items")
        self.items = k.local(dtype or unit.total, self.count, name)

    def cleared(self) -> "Tile":
        with self.k.loop("at", 0, self.count, unroll="full") as at:
            self.k.store(self.items, at, self.k.const(0, self.warp.unit.total))
        return self

    def at(self, r: Value, j: Value, v: Operand) -> Value:
        k, bands = self.k, self._bands
        if bands == 1:
            return k.add(k.mul(k.add(k.mul(r, self.across), j), 2), v, name="at")
        fragment = k.add(k.mul(k.prim("quotient", r, bands), self.across), j)
        return k.add(k.mul(fragment, 2 * bands), k.mul(k.prim("remainder", r, bands), 2), v, name="at")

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
