"""Sums of products on matrix units, with what computes their operands and what follows them.

    for batch, row, column:                          a block for each tile, a warp for each part of it
        out = epilogue(sum(left(batch, row, k) * right(batch, k, column) for k), ...)

The block goes along k a step at a time, while the operands of later steps are on their way to shared memory. When
there are few tiles, blocks also split k.
"""

from collections.abc import Iterator, Sequence

from ikun.lowering.analysis.narrow_values import Factor, Narrowed, in_floats, narrowed
from ikun.lowering.array.matrix_operands import is_window
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Layout
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.kernel.matrix_units import PLAIN
from ikun.lowering.schedule.analysis.matrices import Matrices, Product
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.products import sums_of, with_flat_folds
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.gpu.products.costs import layouts_of, tile_of, work_of
from ikun.lowering.schedule.gpu.products.fragments import Source, Tile, Warp
from ikun.lowering.schedule.gpu.products.results import Joiner, Parts, own_share, store_results
from ikun.lowering.schedule.gpu.products.staging import Corner, Staging, is_copied
from ikun.lowering.schedule.gpu.products.tilings import Sharing, Tiling, Tilings, most_splits, shared_limit
from ikun.lowering.schedule.gpu.tiles.grid import measure
from ikun.lowering.target import VECTOR_BYTES, WARP
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_ON_UNITS = Rule(
    "use matrix units", "Both operands are exactly narrow values, so warps multiply tiles of them on the matrix units."
)
TILES = (64, 128)
_NARROWEST, _FEW_ROWS, _MOST_PRODUCTS, _MOST_STAGES = 16, 32, 4, 4
_FEWEST_PLAIN = 4  # rows or columns: with no matrix unit, a tile's padding costs as much as its results
_BAND = 8  # rows of tiles that run together, so that their operands stay in the L2 cache
_SHORTEST_SHARE = 512


class Matmul:
    """A job that has this shape. `write` plans it for the sizes at which `when` holds."""

    def __init__(self, matrices: Matrices, products: Sequence[Product]) -> None:
        self.matrices, self.products = matrices, products
        self.host, self.job = matrices.nest.host, matrices.nest.job
        self.sums = list(dict.fromkeys(product.var for product in products))
        _, self._rows, self._columns = map(matrices.nest.size, matrices.variables)
        self._depth = self.host.size(self.sums[0].extent)
        self._can_split = len(self.sums) == 1 and not self.host.one_launch
        self.has_units = products[0].unit is not PLAIN
        self.how = "on the matrix units" if self.has_units else "in its warps' lanes"
        self.tilings = list(self._tilings())
        self.sharing = Sharing(self._tiles, self._busy_blocks, self._depth if self._can_split else 0, _SHORTEST_SHARE)
        self.when = h.every(
            *(h.call("lt", 0, self.host.size(var.extent)) for var in self.sums),
            h.call("le", _NARROWEST, h.largest(self._rows, self._columns)),
            1 if self.has_units else h.call("le", _FEWEST_PLAIN, h.call("min", self._rows, self._columns)),
        )

    @classmethod
    def of(cls, nest: Nest) -> "Matmul | str":
        """Or else why not."""
        host = nest.host
        if len(nest.shape) < 2 or not (folds := sums_of(nest := with_flat_folds(nest))):
            return "its long loops are not all sums"
        if len(folds) > _MOST_PRODUCTS or not _on_units(nest, [fold.args[2] for fold in folds]):
            return "its terms are not products of half, tf32 or 8-bit values that this GPU has a matrix unit for"
        first, second = (factor.free.intersection(nest.variables) for factor in folds[0].args[2].args)
        if not (first - second and second - first):
            return "no operand is shared along both the rows and the columns"
        rows, columns = sorted((first - second, second - first), key=lambda own: max(map(nest.variables.index, own)))
        matrices = Matrices.of(nest, rows, columns)
        folds = sums_of(matrices.nest)
        variables = {fold.args[0].extent: host.b.var(fold.args[0].extent) for fold in folds}
        terms = [host.rebound(fold, variables[fold.args[0].extent]).args[2] for fold in folds]
        terms = [host.b.remake(term, sorted(term.args, key=lambda x: matrices.row not in x.free)) for term in terms]
        found = _on_units(nest, terms) if terms else None
        if not found or any(matrices.column in a.value.free or matrices.row in b.value.free for _, a, b in found):
            return "an operand differs along both the rows and the columns"
        return cls(matrices, [Product(f, variables[f.args[0].extent], *each) for f, each in zip(folds, found)])

    def operands(self, var: Node) -> list[tuple[Factor, Node]]:
        """Those of the sums over `var`, each once, with the variable of its outer axis."""
        own = [product for product in self.products if product.var is var]
        sides = [(each.left, self.matrices.row) for each in own], [(each.right, self.matrices.column) for each in own]
        return [operand for side in sides for operand in dict.fromkeys(side)]

    def _tilings(self) -> Iterator[Tiling]:
        host, size, is_cuda = self.host, self.products[0].left.dtype.bytes, self.host.target.name == "cuda"
        copied = all(is_copied(host, *operand, var) for var in self.sums for operand in self.operands(var))

        def tiling(name: str, when: h.Expr, tile: tuple[int, int], warps: tuple[int, int], depth_bytes: int) -> Tiling:
            rows, columns = tile

            def stage_bytes() -> int:
                lines = (
                    sum(rows if o is self.matrices.row else columns for _, o in self.operands(v)) for v in self.sums
                )
                return max(lines) * depth_bytes

            limit = shared_limit(host.target)
            while 2 * stage_bytes() > limit:
                rows, depth_bytes = max(rows, min(2 * rows, 64)), depth_bytes // 2
            width = 1 if name == "unaligned" else VECTOR_BYTES // size
            stages = min(limit // stage_bytes(), _MOST_STAGES if copied and width > 1 else 2)
            constants = {"TILE_M": rows, "TILE_N": columns, "TILE_K": depth_bytes // size, "STAGES": stages}
            constants |= {"WARPS_N": warps[1], "THREADS": warps[0] * warps[1] * WARP, "WIDTH": width}
            return Tiling(f"_{name}", when, constants, stages * stage_bytes())

        wide = 128 if len(self.products) == 1 else 64
        tile, has_large = self.job.hint("tiled", TILES), is_cuda and len(self.products) <= 2
        busy = h.product(
            self.matrices.tiles(128, wide), most_splits(self._depth, 2 * _SHORTEST_SHARE) if self._can_split else 1
        )
        is_small = h.call("or", h.call("lt", busy, 100), h.call("le", h.call("min", self._rows, self._columns), 64))
        if not tile:
            yield tiling("few_rows", h.call("le", self._rows, _FEW_ROWS), (16, 64), (1, 4), 128)
        if tile != 128 or not has_large:
            yield tiling("small", is_small if has_large and not tile else 1, (64, 64), (2, 2), 128 if is_cuda else 64)
        if tile != 64 and has_large:
            yield tiling("large", 1, (128, wide), (2, 2), 128 if copied and self.has_units else 64)
        yield tiling("unaligned", 1, (64, 64), (2, 2), 64)

    def _tiles(self, tiling: Tiling) -> h.Expr:
        return self.matrices.tiles(tiling.constants["TILE_M"], tiling.constants["TILE_N"])

    def _busy_blocks(self, tiling: Tiling) -> int:
        """How many fill the device. With few rows a block waits for memory, the more so with only one step ahead."""
        resident = self.host.target.resident_blocks
        return (
            resident // 4
            if tiling.constants["TILE_M"] > 32
            else resident // 2
            if tiling.constants["STAGES"] > 2
            else 2 * resident
        )

    def write(self) -> None:
        host, job, matrices, tilings = self.host, self.job, self.matrices, Tilings(self.tilings)
        if self.has_units:
            host.log.fired(_ON_UNITS, job.origins)
        splits = tilings.splits(host, self.sharing)
        parts = Parts(matrices, splits, [], [product.unit.total for product in self.products]) if splits != 1 else None
        k = KernelWriter(job, "_mma" if self.has_units else "_warps")
        _Block(self, ThreadCodegen(k, matrices.nest.elements), tilings).write(parts)
        comment = f"Computes {job.targets}: a block multiplies a tile {self.how}, from operands in shared memory."
        tilings.launch(k, comment, self._tiles, splits)
        if parts:
            parts.finish(self._join)

    def _join(self, joiner: Joiner) -> None:
        k = joiner.code.k
        totals = [k.variable(k.const(0, product.unit.total), "total") for product in self.products]
        with joiner.parts() as (_, parts):
            for total, part in zip(totals, parts):
                k.store(total, None, k.prim("add", k.load(total), part))
        for product, total in zip(self.products, totals):
            product.define(joiner.code, k.load(total))


def _on_units(nest: Nest, terms: Sequence[Node]) -> list[Narrowed] | None:
    """Plain floats come here for what the tiled product lacks: gathering windows, and tiles with a short side."""
    host = nest.host
    is_short = any(size.op == "const" and size.attr <= _FEW_ROWS for size in nest.shape[-2:]) and len(nest.shape) == 2
    gains = len(terms) == 1 and (is_short or any(map(is_window, nest.loads)))
    return narrowed(host.target, host.placement.ranges, terms) or (in_floats(host.target, terms) if gains else None)


class _Block:
    def __init__(self, matmul: Matmul, code: ScalarCodegen, tilings: Tilings) -> None:
        self.matmul, self.matrices, self.code, self.k = matmul, matmul.matrices, code, code.k
        measure(code, [*self.matrices.variables, *matmul.sums])
        self.stages, self.warps_across, self.threads = (
            tilings.value(code.k, name) for name in ("STAGES", "WARPS_N", "THREADS")
        )
        names = {self.matrices.row: "TILE_M", self.matrices.column: "TILE_N"} | dict.fromkeys(matmul.sums, "TILE_K")
        self.sides = {var: tilings.side(code.k, var, name) for var, name in names.items()}
        self.height, self.width, self.depth, *_ = (side.length for side in self.sides.values())
        self.staging = Staging(code, tilings)

    def write(self, parts: Parts | None) -> None:
        code, k, matrices, products = self.code, self.k, self.matrices, self.matmul.products
        batch, top, left = self._corner()
        self.warp = warp = Warp(k, products[0].unit)
        self.rows = k.prim(
            "quotient", k.mul(self.height, self.warps_across), k.prim("quotient", self.threads, WARP), name="warp_rows"
        )
        columns = k.prim("quotient", self.width, self.warps_across, name="warp_columns")
        self.corner = {matrices.row: top, matrices.column: left}
        self.own = {
            matrices.row: k.mul(k.prim("quotient", warp.number, self.warps_across), self.rows, name="warp_top"),
            matrices.column: k.mul(k.prim("remainder", warp.number, self.warps_across), columns, name="warp_left"),
        }
        with code.scope({matrices.batch: batch}):
            totals = {
                each: Tile(warp, self.rows, columns, each.fold.label or "total", each.unit.total).cleared()
                for each in products
            }
            for var in self.matmul.sums:
                if var is not self.matmul.sums[0]:
                    k.do("barrier")
                self._sum(var, {each: tile for each, tile in totals.items() if each.var is var}, parts is not None)
            tile, (top, left) = totals[products[0]], (k.add(self.corner[var], self.own[var]) for var in self.corner)
            if parts:
                parts.leave(code, tile, top, left, [], [each.items for each in totals.values()])

            def define(_: Value, at: Value) -> None:
                for product, total in totals.items():
                    product.define(code, k.load(total.items, at))

            if not (parts and parts.is_certain):
                whole = all(self.sides[var].is_whole for var in self.corner)
                store_results(code, matrices, tile, top, left, define, whole)

    def _corner(self) -> tuple[Value, Value, Value]:
        """This block's matrix, and its first row and column."""
        code, k = self.code, self.k
        down, across = (
            k.ceil_div(code.index(side.var.extent), side.length, name)
            for side, name in zip(self.sides.values(), ("tiles_down", "tiles_across"))
        )
        tile, batch = k.cast(k.place("block_index"), INDEX), k.const(0, INDEX)
        if self.matrices.batch.extent is not code.host.b.one:
            tiles = k.mul(down, across)
            batch, tile = k.prim("quotient", tile, tiles, name="batch"), k.prim("remainder", tile, tiles, name="tile")
        k.comment(
            f"Blocks go across the matrix in bands of {_BAND} tiles, so that neighbours share operands in the L2."
        )
        in_band = k.mul(across, _BAND)
        band = k.mul(k.prim("quotient", tile, in_band), _BAND, name="band")
        place = k.prim("remainder", tile, in_band, name="place")
        height = k.prim("min", k.prim("sub", down, band), _BAND, name="band_height")
        top = k.mul(k.add(band, k.prim("remainder", place, height)), self.height, name="top")
        return batch, top, k.mul(k.prim("quotient", place, height), self.width, name="left")

    def _sum(self, var: Node, totals: dict[Product, Tile], is_split: bool) -> None:
        code, k = self.code, self.k
        self.staging.clear()
        stagers = {
            (factor, outer): self.staging.add(factor, self.sides[outer], self.sides[var], self.stages)
            for factor, outer in self.matmul.operands(var)
        }
        copies, (first, stop) = self.staging.has_copies, own_share(code, self.sides[var], is_split)

        def stage_all(finish: bool, start: Value, stage: Value) -> None:
            for each in stagers.values():
                (each.commit if finish else each.fetch)(Corner(self.corner[each.outer.var], start, stop), stage)
            if copies and not finish:
                k.do("commit_copies")

        ahead = k.prim("sub", self.stages, 1)
        with k.loop("stage", 0, ahead, unroll="full") as stage:
            start = k.add(first, k.mul(stage, self.depth), name="start")
            stage_all(False, start, stage)
            stage_all(True, start, stage)
        reading, writing = k.variable(k.const(0), "reading"), k.variable(ahead, "writing")
        with k.loop("start", first, stop, self.depth, unroll=1) as start:
            if copies:
                k.do("await_copies", k.prim("sub", self.stages, 2))
            k.do("barrier")
            k.comment("A later step's operands load, into the stage that has just come free, while these multiply.")
            later = k.add(start, k.mul(ahead, self.depth), name="later")
            stage_all(False, later, k.load(writing))
            sources = {key: Source(each, self.own[key[1]], k.load(reading)) for key, each in stagers.items()}
            with k.loop("inner", 0, self.depth, self.warp.unit.k, "full") as inner:
                lefts = {
                    factor: self.warp.staged_left(self.warp.unit, source, self.rows, inner)
                    for (factor, outer), source in sources.items()
                    if outer is self.matrices.row
                }
                for (fold, _, unit, left, right), total in totals.items():
                    with k.also_for(fold.origins):
                        self.warp.multiply(unit, total, lefts[left], sources[right, self.matrices.column], inner)
            stage_all(True, later, k.load(writing))
            k.store(writing, None, k.load(reading))
            following = k.add(k.load(reading), 1, name="following")
            k.store(reading, None, k.prim("select", k.prim("lt", following, self.stages), following, 0))
        if copies:
            k.do("await_copies", 0)


def on_matrix_units(nest: Nest) -> list[Candidate] | str:
    if isinstance(matmul := Matmul.of(nest), str):
        return matmul

    def says(layout: Layout) -> str:
        rows, columns = tile_of(layout)
        return f"a block multiplies a {rows} by {columns} tile {matmul.how}, from operands in shared memory"

    matrices, tilings = matmul.matrices, Tilings(matmul.tilings)
    work = work_of(matrices, dict.fromkeys(matmul.products, matrices.column))
    layouts = layouts_of(matrices, tilings, matmul.sharing)
    name = "matrix units" if matmul.has_units else "warp product"
    return [Candidate(name, says, layouts, work, matmul.write, matmul.when, nest.job.allows(tiled=TILES))]
