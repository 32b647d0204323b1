"""Folds over a row of one array and a column of another, with what computes their operands and what follows them.

    for batch, row, column:                          a block for each tile, a warp for each part of it
        out = epilogue(fold(term(left(batch, row, k), right(batch, k, column)) for k), ...)

Sums of narrow products run on matrix units, and any other fold in the warps' lanes. The block goes along k a step at a
time, while the operands of later steps are on their way to shared memory. With few tiles, blocks also split k.
"""

from collections.abc import Iterator, Sequence

from ikun.lowering.analysis.narrow_values import is_matrix_product
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Layout
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.kernel.matrix_units import PLAIN
from ikun.lowering.schedule.analysis.matrices import Contraction, Matrices
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.products import folds_by_length, operands_in, terms_of, with_flat_folds
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.schedule.codegen.monoids import Folds
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.gpu.products.costs import layouts_of, tile_of, work_of
from ikun.lowering.schedule.gpu.products.fragments import Warp
from ikun.lowering.schedule.gpu.products.padding import Padding
from ikun.lowering.schedule.gpu.products.results import Joiner, Parts, own_share, store_results
from ikun.lowering.schedule.gpu.products.staging import Staging
from ikun.lowering.schedule.gpu.products.tilings import BAND, Sharing, Tiling, Tilings, in_bands, most_splits
from ikun.lowering.schedule.gpu.products.totals import Operands, Pipeline, Share, Totals
from ikun.lowering.schedule.gpu.tiles.grid import measure
from ikun.lowering.target import WARP
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_ON_UNITS = Rule(
    "use matrix units", "Both operands are exactly narrow values, so warps multiply tiles of them on the matrix units."
)
_IN_LANES = Rule("tile product", "A block stages rows and columns in shared memory; a thread folds a tile of results.")
_TILES = (16, 32, 64, 128)
_NARROWEST, _FEW_ROWS, _MOST_WORDS = 16, 32, 6
_FEWEST_PLAIN = 4  # rows or columns: with no matrix unit, a tile's padding costs as much as its results


def products(nest: Nest) -> list[Candidate] | str:
    host = nest.host
    if len(nest.shape) < 2 or not (groups := folds_by_length(nest := with_flat_folds(nest))):
        return "it is not a matrix of folds"
    if not (axes := _rows_and_columns(nest, groups[0][0])):
        return "no operand is shared along both the rows and the columns"
    matrices = Matrices.of(nest, *axes)
    found = [Contraction.of(host, folds, matrices.row, matrices.column) for folds in folds_by_length(matrices.nest)]
    if not (contractions := list(filter(None, found))) or None in found:
        return "an operand differs along both the rows and the columns"
    padding = Padding(matrices, contractions)
    pipeline = Pipeline(nest.job, list(map(padding.applied, contractions)), matrices.row, matrices.column)
    if len({(each.unit is PLAIN, each.element_bytes) for each in contractions}) > 1:
        return "its folds are of unlike types"
    if pipeline.words > _MOST_WORDS or not pipeline.has_room:
        return "its folds carry or read too much for a tile of them to fit on chip"
    return [_Matmul(matrices, pipeline, padding).candidate()]


def _rows_and_columns(nest: Nest, fold: Node) -> list[list[Node]] | None:
    """The variables that only the one side's operands have, and those that only the other's have."""
    if is_matrix_product(fold):
        sides: Sequence[Sequence[Node]] = [[factor] for factor in fold.args[2].args]
    else:
        tried = (operands_in(nest.host, terms_of(fold), fold.args[0], v, nest.column) for v in nest.variables[-2::-1])
        sides = next((operands[1:] for operands in tried if operands), [[], []])
    first, second = ([v for v in nest.variables if any(v in part.free for part in side)] for side in sides)
    owns = [v for v in first if v not in second], [v for v in second if v not in first]
    return sorted(owns, key=lambda own: nest.variables.index(own[-1])) if all(owns) else None


class _Matmul:
    def __init__(self, matrices: Matrices, pipeline: Pipeline, padding: Padding) -> None:
        self.matrices, self.pipeline, self.contractions = matrices, pipeline, pipeline.contractions
        self.host, self.job, self._padding = matrices.nest.host, matrices.nest.job, padding
        _, self._rows, self._columns = map(matrices.nest.size, matrices.variables)
        self._depths = [matrices.nest.size(each.var) for each in self.contractions]
        self._has_units = self.contractions[0].unit is not PLAIN
        self._how = "on the matrix units" if self._has_units else "in its warps' lanes"
        can_split = len(self._depths) == 1 and not self.host.one_launch
        self._sharing = Sharing(
            self._tiles, self._busy_blocks, self._depths[0] if can_split else 0, 512 if self._has_units else 128
        )
        words, is_cuda = pipeline.words, self.host.target.name == "cuda"
        has_large = is_cuda and words <= 2 and (self._has_units or all(len(c.lefts) == 1 for c in self.contractions))
        self._allowed = _TILES[: 3 + has_large]
        self.tilings = Tilings(list(self._tilings(words, has_large)))
        self._widths = [self.tilings.reachable[0].constants["WIDTH"]]

    def _tilings(self, words: int, has_large: bool) -> Iterator[Tiling]:
        tiling, is_cuda = self.pipeline.tiling, self.host.target.name == "cuda"
        is_wide = words == 1 and (self._has_units or self.pipeline.is_copied)  # else a lane would run out of registers
        wide, warps = 128 if is_wide else 64, (2 if words <= 4 else 4, 2)
        busy = h.product(self.matrices.tiles(128, wide), most_splits(self._sharing.length, 2 * self._sharing.shortest))
        is_brief = 0 if self._has_units else h.call("le", self._depths[0], 16)
        is_thin = h.call("le", h.call("min", self._rows, self._columns), 64)
        is_small = h.joined("or", h.call("lt", busy, 100), is_thin, is_brief)
        if not (tile := self.job.asked("tiled", self._allowed)):
            depth_bytes = 256 if is_cuda and self._has_units and not self.pipeline.is_copied else 128
            yield tiling("_few_rows", h.call("le", self._rows, _FEW_ROWS), (16, 64), (1, 4), depth_bytes)
        elif tile < 64:
            yield tiling("_tiny", 1, (tile, tile), (tile // 16, tile // 16), 64)
        if tile != 128:
            depth_bytes = 128 if is_cuda and self._has_units else 64
            yield tiling("_small", is_small if has_large and not tile else 1, (64, 64), warps, depth_bytes)
        yield tiling("_large", 1, (128, wide), warps, 128 if self.pipeline.is_copied else 64)
        yield tiling("_unaligned", 1, (128 if has_large and not self._has_units else 64, 64), warps, 64)

    def _tiles(self, tiling: Tiling) -> h.Expr:
        return self.matrices.tiles(tiling.constants["TILE_M"], tiling.constants["TILE_N"])

    def _busy_blocks(self, tiling: Tiling) -> int:
        """How many fill the device. With few rows a block waits for memory, the more so with only one step ahead."""
        quarters = 1 if tiling.constants["TILE_M"] > 32 else 2 if tiling.constants["STAGES"] > 2 else 8
        return self.host.target.resident_blocks * quarters // 4

    def candidate(self) -> Candidate:
        def says(layout: Layout) -> str:
            rows, columns = tile_of(layout)
            return f"a block folds a {rows} by {columns} tile {self._how}, from operands in shared memory"

        when = h.every(
            *(h.call("lt", 0, depth) for depth in self._depths),
            h.call("le", _NARROWEST, h.largest(self._rows, self._columns)),
            1 if self._has_units else h.call("le", _FEWEST_PLAIN, h.call("min", self._rows, self._columns)),
        )
        work = work_of(self.matrices, [(each, self.matrices.column) for each in self.contractions])
        layouts = layouts_of(self.matrices, self.tilings, self._sharing)
        name = "matrix units" if self._has_units else "tiled product"
        takes_hints = self.job.allows(tiled=self._allowed, vectorized=self._widths)
        return Candidate(name, says, layouts, work, self._write, when, takes_hints)

    def _write(self) -> None:
        host, job, matrices = self.host, self.job, self.matrices
        host.log.fired(_ON_UNITS if self._has_units else _IN_LANES, job.origins)
        job.hint("tiled", self._allowed), job.hint("vectorized", self._widths)
        splits = self.tilings.splits(host, self._sharing)
        parts = Parts(matrices, splits, [], [part.dtype for part in self.pipeline.parts]) if splits != 1 else None
        k = KernelWriter(job, "_mma" if self._has_units else "_tiled")
        _Block(self, ThreadCodegen(k, matrices.nest.elements)).write(parts)
        comment = f"Computes {job.targets}: a block folds a tile {self._how}, from operands in shared memory."
        self._padding.around(lambda: self.tilings.launch(k, comment, self._tiles, lambda _: splits))
        if parts:
            parts.finish(self._join)

    def _join(self, joiner: Joiner) -> None:
        folds = Folds(joiner.code, self.contractions[0].folds)
        totals = folds.variables()
        with joiner.parts() as (_, values):
            folds.accumulate(totals, [folds.k.cast(value, part.dtype) for value, part in zip(values, folds.parts)])
        folds.define(folds.load(totals))


class _Block:
    def __init__(self, matmul: _Matmul, code: ScalarCodegen) -> None:
        self.contractions, self.matrices, self.tilings = matmul.contractions, matmul.matrices, matmul.tilings
        self.code, self.k = code, code.k
        measure(code, [*self.matrices.variables, *(each.var for each in self.contractions)])
        self.rows = self.tilings.side(code.k, self.matrices.row, "TILE_M")
        self.columns = self.tilings.side(code.k, self.matrices.column, "TILE_N")

    def write(self, parts: Parts | None) -> None:
        code, k, tilings, totals = self.code, self.k, self.tilings, list[Totals]()
        stages, across, threads = (tilings.value(k, name) for name in ("STAGES", "WARPS_N", "THREADS"))
        staging, (batch, top, left) = Staging(code, tilings), self._corner()
        warp = Warp(k, self.contractions[0].unit)
        height = k.prim("quotient", k.mul(self.rows.length, across), k.prim("quotient", threads, WARP))
        width = k.prim("quotient", self.columns.length, across, name="warp_columns")
        height.name = "warp_rows"
        rows = Share(top, k.mul(k.prim("quotient", warp.number, across), height, name="warp_top"), height)
        columns = Share(left, k.mul(k.prim("remainder", warp.number, across), width, name="warp_left"), width)
        with code.scope({self.matrices.batch: batch}):
            for each in self.contractions:
                if totals:
                    k.do("barrier")
                    staging.clear()
                depth = tilings.side(k, each.var, "TILE_K")
                operands = Operands(staging, each, self.rows, self.columns, depth, stages)
                operands.prime(top, left, *(span := own_share(code, depth, parts is not None)))
                totals.append(Totals(code, warp, operands, rows, columns))
                operands.stream(totals[-1], *span)
            tile, corner = totals[0].tile, (k.add(top, rows.offset), k.add(left, columns.offset))
            if parts:
                parts.leave(code, tile, *corner, [], totals[0].arrays)

            def define(_: Value, at: Value) -> None:
                for each in totals:
                    each.define(at)

            if not (parts and parts.is_certain):
                store_results(code, self.matrices, tile, *corner, define, self.rows.is_whole and self.columns.is_whole)

    def _corner(self) -> tuple[Value, Value, Value]:
        """This block's matrix, and its first row and column."""
        code, k = self.code, self.k
        down, across = (
            k.ceil_div(code.index(side.var.extent), side.length, name)
            for side, name in ((self.rows, "tiles_down"), (self.columns, "tiles_across"))
        )
        tile, batch = k.cast(k.place("block_index"), INDEX), k.const(0, INDEX)
        if self.matrices.batch.extent is not code.host.b.one:
            tiles = k.mul(down, across)
            batch, tile = k.prim("quotient", tile, tiles, name="batch"), k.prim("remainder", tile, tiles, name="tile")
        k.comment(f"Blocks go across the matrix in bands of {BAND} tiles, so that neighbours share operands in the L2.")
        row, column = in_bands(k, tile, down, across)
        return batch, k.mul(row, self.rows.length, name="top"), k.mul(column, self.columns.length, name="left")
