"""The folds of a `Contraction` for one tile: its operands in shared memory, and its results in a warp's lanes."""

from collections.abc import Sequence
from typing import NamedTuple

from ikun.lowering.analysis.narrow_values import Factor
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import SMALL, Value
from ikun.lowering.kernel.matrix_units import PLAIN
from ikun.lowering.schedule.analysis.matrices import Contraction
from ikun.lowering.schedule.codegen.kernel_writer import Job, KernelWriter
from ikun.lowering.schedule.codegen.monoids import Folds, Part
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.codegen.tile_masks import Side
from ikun.lowering.schedule.gpu.products.fragments import BLOCK, Left, Source, Tile, Warp
from ikun.lowering.schedule.gpu.products.staging import Corner, Staging, is_copied
from ikun.lowering.schedule.gpu.products.tilings import Tiling, shared_limit
from ikun.lowering.target import VECTOR_BYTES, WARP
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_MOST_STAGES = 4


class Share(NamedTuple):
    """Along one axis: where a block's tile starts, where a warp's part starts in that, and its length."""

    start: Value
    offset: Operand
    length: Value


class Pipeline(NamedTuple):
    """Contractions that a block goes along a step at a time, one after another."""

    job: Job
    contractions: Sequence[Contraction]
    row: Node
    column: Node

    @property
    def parts(self) -> list[Part]:
        """What the folds carry."""
        code = ThreadCodegen(KernelWriter(self.job), [])
        return [part for each in self.contractions for part in Folds(code, each.folds, each.var).parts]

    @property
    def words(self) -> int:
        """How many registers one result takes."""
        return sum(max(part.dtype.bytes // 4, 1) for part in self.parts)

    @property
    def is_copied(self) -> bool:
        """Whether no operand stops in registers on its way."""
        return all(
            is_copied(self.job.host, factor, each.unit, outer, each.var)
            for each in self.contractions
            for factors, outer in ((each.lefts, self.row), (each.rights, self.column))
            for factor in factors
        )

    @property
    def has_room(self) -> bool:
        """Whether shared memory holds two short steps of a small tile. Those of a few products can be shorter still."""
        is_short = 2 * self._stage_bytes(64, 64, 64) <= shared_limit(self.job.host.target)
        return is_short or (self.words <= 4 and all(each.products for each in self.contractions))

    def _stage_bytes(self, rows: int, columns: int, depth_bytes: int) -> int:
        def line(each: Contraction) -> int:
            left, right = (sum(factor.dtype.bytes for factor in side) for side in (each.lefts, each.rights))
            return (rows * left + columns * right) // each.element_bytes

        return max(map(line, self.contractions)) * depth_bytes

    def tiling(
        self, name: str, when: h.Expr, tile: tuple[int, int], warps: tuple[int, int], depth_bytes: int
    ) -> Tiling:
        """With as many stages as fit."""
        (rows, columns), size = tile, self.contractions[0].element_bytes
        limit, width = shared_limit(self.job.host.target), 1 if name == "_unaligned" else VECTOR_BYTES // size
        while 2 * (stage := self._stage_bytes(rows, columns, depth_bytes)) > limit:
            rows, depth_bytes = max(rows, min(2 * rows, 64)), depth_bytes // 2
        stages = min(limit // stage, _MOST_STAGES if self.is_copied and width * size >= 4 else 2)
        constants = {"TILE_M": rows, "TILE_N": columns, "TILE_K": depth_bytes // size, "STAGES": stages}
        constants |= {"WARPS_N": warps[1], "THREADS": warps[0] * warps[1] * WARP, "WIDTH": width}
        return Tiling(name, when, constants, stages * stage)


class Operands:
    """While one step of the folds is worked on, the next `stages - 1` are on their way to shared memory."""

    def __init__(
        self, staging: Staging, contraction: Contraction, rows: Side, columns: Side, depth: Side, stages: Operand = 1
    ) -> None:
        self.contraction, self.sides, self.depth = contraction, (rows, columns), depth.length
        self._k, self._staging, self._stages, self._is_whole = staging.k, staging, stages, depth.is_whole
        self.lefts, self.rights = (
            {factor: staging.add(factor, contraction.unit, side, depth, stages) for factor in factors}
            for factors, side in ((contraction.lefts, rows), (contraction.rights, columns))
        )

    def _stage(self, top: Value, left: Value, start: Value, stop: Value, stage: Value, finish: bool) -> None:
        end = None if self._is_whole else stop
        with self._staging.code.when(self._k.prim("lt", start, stop)):
            for stagers, outer in ((self.lefts, top), (self.rights, left)):
                for each in stagers.values():
                    (each.commit if finish else each.fetch)(Corner(outer, start, end), stage)
        if self._staging.has_copies and not finish:
            self._k.do("commit_copies")

    def prime(self, top: Value, left: Value, first: Value, stop: Value) -> None:
        """Starts the first steps on their way."""
        k = self._k
        with k.loop("stage", 0, k.prim("sub", self._stages, 1), unroll="full") as stage:
            start = k.add(first, k.mul(stage, self.depth), name="start")
            for finish in (False, True):
                self._stage(top, left, start, stop, stage, finish)

    def stream(self, totals: "Totals", first: Value, stop: Value) -> None:
        """Folds all the steps, once they are primed."""
        k, stages, corner = self._k, self._stages, (totals.rows.start, totals.columns.start)
        ahead = k.prim("sub", stages, 1)
        reading, writing = k.variable(k.const(0), "reading"), k.variable(ahead, "writing")
        with k.loop("start", first, stop, self.depth, unroll=1) as start:
            if self._staging.has_copies:
                k.do("await_copies", k.prim("sub", stages, 2))
            k.do("barrier")
            k.comment("A later step's operands load, into the stage that has just come free, while these are folded.")
            later = k.add(start, k.mul(ahead, self.depth), name="later")
            self._stage(*corner, later, stop, k.load(writing), False)
            totals.add(k.load(reading), (start, stop))
            self._stage(*corner, later, stop, k.load(writing), True)
            k.store(writing, None, k.load(reading))
            following = k.add(k.load(reading), 1, name="following")
            k.store(reading, None, k.prim("select", k.prim("lt", following, stages), following, 0))
        if self._staging.has_copies:
            k.do("await_copies", 0)


class Totals:
    """A warp's results: a tile for each value that the folds carry."""

    def __init__(
        self, code: ScalarCodegen, warp: Warp, operands: Operands, rows: Share, columns: Share, name: str = ""
    ) -> None:
        self._code, self._warp, self._operands, self.rows, self.columns = code, warp, operands, rows, columns
        var, nodes, _, _, products = operands.contraction
        self.folds = folds = Folds(code, nodes, var)
        types = [product.unit.total for product in products] or [part.dtype for part in folds.parts]
        self._tiles = [
            Tile(warp, rows.length, columns.length, name or part.name, t) for part, t in zip(folds.parts, types)
        ]
        self.tile, self.arrays = self._tiles[0], [tile.items for tile in self._tiles]
        with self.tile.every() as at:
            folds.store(self.arrays, at, folds.neutral())

    def define(self, at: Value) -> None:
        self.folds.define(self.folds.load(self.arrays, at))

    def add(self, stage: Operand = 0, step: tuple[Value, Value] | None = None) -> None:
        """Folds in the operands of that stage. `step` has their first term, and where the folds stop."""
        k, contraction, depth = self._code.k, self._operands.contraction, self._operands.depth
        unit = contraction.unit
        if contraction.products or not step:  # the zeros past the end add nothing
            with k.loop("inner", 0, depth, unit.k, 2 if unit is PLAIN else "full") as inner:
                lefts, rights = self._fragments(stage, inner, unit.k)
                for product, total in zip(contraction.products, self._tiles):
                    with k.also_for(product.fold.origins):
                        self._warp.multiply(product.unit, total, lefts[product.left], rights[product.right], inner)
            return
        count = k.cast(k.prim("min", k.prim("sub", *step[::-1]), depth), SMALL)
        count.name, whole = "count", k.prim("bit_and", count, -unit.k, name="in_fours")
        for first, stop, terms in (0, whole, unit.k), (whole, count, 1):
            with k.loop("inner", first, stop, terms, unroll=1) as inner:
                self._fold(stage, step[0], inner, terms)

    def _fragments(self, stage: Operand, inner: Value, terms: int) -> tuple[dict[Factor, Left], dict[Factor, Source]]:
        operands, rows = self._operands, self.rows
        unit, sources = operands.contraction.unit, {f: Source(s, rows.offset, stage) for f, s in operands.lefts.items()}
        lefts = {f: self._warp.staged_left(unit, source, rows.length, inner, terms) for f, source in sources.items()}
        return lefts, {f: Source(stager, self.columns.offset, stage) for f, stager in operands.rights.items()}

    def _fold(self, stage: Operand, start: Value, inner: Value, terms: int) -> None:
        code, k, warp, (lefts, rights) = self._code, self._code.k, self._warp, self._fragments(stage, inner, terms)
        with warp.in_lanes(self.tile, [*lefts.values()], [*rights.values()], inner, terms) as ((r, j, e), term, values):
            bindings = {part: k.cast(value, part.dtype.working) for (part, _), value in zip([*lefts, *rights], values)}
            owns = (warp.row, k.mul(r, BLOCK)), (warp.column, k.mul(j, BLOCK), e)
            for side, share, own in zip(self._operands.sides, (self.rows, self.columns), owns):
                last = k.prim("sub", code.index(side.var.extent), 1)
                bindings[side.var] = k.prim("min", k.add(share.start, share.offset, *own), last)
            with code.scope({self.folds.var: k.add(start, term), **bindings}):
                self.folds.accumulate(self.arrays, self.folds.element(), self.tile.at(r, j, e))
