"""The tiles for a `Chain`: as large as shared memory and registers allow, and shorter where rows are few."""

from collections.abc import Iterator
from typing import NamedTuple

from ikun.lowering.kernel.matrix_units import PLAIN, SIMDGROUP
from ikun.lowering.schedule.analysis.chains import DEEPEST, WIDEST, Chain
from ikun.lowering.schedule.gpu.products.staging import is_copied
from ikun.lowering.schedule.gpu.products.tilings import Tiling, shared_limit
from ikun.lowering.schedule.gpu.products.totals import Pipeline
from ikun.lowering.target import VECTOR_BYTES, WARP
from ikun.model.ir import size_expr as h

WARPS = 4
_MOST_COLUMNS, _MOST_WORDS = 128, 4
_FEW_ROWS, _MANY_KEYS = 16, 512
_FEWEST_TILES = 64  # with fewer, it is better to split a long first sum among blocks


class ChainTilings(NamedTuple):
    chain: Chain

    @property
    def is_streamed(self) -> bool:
        """Whether the first product goes along its sum a step at a time. If not, a block keeps its rows whole."""
        is_short = bool(self.chain.firsts) and self.chain.depth.extent.op == "const" and self.chain.fits == 1
        return not self.chain.second and not (is_short and self._tile(self._depths()[0], False))

    @property
    def _pipeline(self) -> Pipeline:
        return Pipeline(self.chain.matrices.nest.job, [self.chain.first], self.chain.matrices.row, self.chain.key)

    def when(self, may_be_stored: bool) -> h.Expr:
        """The sizes that it is for, if the first product could be stored instead, or if not."""
        matrices = self.chain.matrices
        if self.is_streamed:
            depth, keys = map(matrices.nest.size, (self.chain.depth, self.chain.key))
            are_many = h.call("le", _FEWEST_TILES, h.product(matrices.tiles(64, 1), h.ceil_div(keys, 128)))
            is_busy = h.call("or", h.call("le", depth, DEEPEST), are_many) if may_be_stored else 1
            is_light = self._pipeline.has_room and self._pipeline.words <= _MOST_WORDS
            return h.every(int(is_light), h.call("lt", 0, depth), is_busy)
        depths = [depth for depth in self._depths() if self._tile(depth, False)]
        has_room = h.call("le", self.chain.matrices.nest.size(self.chain.depth), max(depths)) if depths else 0
        return h.every(*h.conjuncts(self.chain.fits), has_room)

    def _depths(self) -> list[int]:
        """The lengths of the first products' sums that tiles are made for."""
        extent, step = self.chain.depth.extent, 4 * VECTOR_BYTES // self.chain.lefts[0].dtype.bytes
        if extent.op != "const":
            return [DEEPEST // 4, DEEPEST // 2, DEEPEST]
        return [-(-extent.attr // step) * step] if extent.attr <= DEEPEST else []

    def _tile(self, depth: int, is_tall: bool) -> Tiling | None:
        """The largest tile that fits, with one matrix instruction's rows for each warp, or two if `is_tall`."""
        matrices, unit = self.chain.matrices, self.chain.first.unit
        extent, target = matrices.column.extent, matrices.nest.host.target
        rows, threads, size = WARPS * unit.m * (1 + is_tall), WARPS * WARP, self.chain.lefts[0].dtype.bytes
        are_fast = all(each.unit not in (PLAIN, SIMDGROUP) for each in (*self.chain.firsts, self.chain.second) if each)
        widest = WIDEST if are_fast and size <= 2 and not is_tall else _MOST_COLUMNS
        columns = min(-(-extent.attr // 32) * 32 if extent.op == "const" else max(depth, 64), widest)
        is_crowded = is_tall and columns > 96 and not self.chain.is_score_plain  # a lane has few registers to spare
        for keys in ((64, 32) if are_fast and not is_crowded else (32, 16))[: 2 - is_tall]:
            tiles = [rows * depth * size] * len(self.chain.lefts) + [keys * depth * size] * len(self.chain.rights)
            tiles += [keys * columns * self.chain.second.right.dtype.bytes] if self.chain.second else []
            if sum(tiles) <= shared_limit(target) and not any(each % (threads * VECTOR_BYTES) for each in tiles):
                constants = {"TILE_M": rows, "TILE_N": columns, "KEYS": keys, "TILE_K": depth, "THREADS": threads}
                return Tiling("", 1, constants | {"STAGES": 1, "WARPS_N": 1, "WIDTH": VECTOR_BYTES // size}, sum(tiles))
        return None

    def tilings(self) -> Iterator[Tiling]:
        return self._streamed() if self.is_streamed else self._resident()

    def _streamed(self) -> Iterator[Tiling]:
        pipeline, is_fast = self._pipeline, self.chain.first.unit not in (PLAIN, SIMDGROUP)
        words, depth_bytes = pipeline.words, 128 if is_fast and pipeline.is_copied else 64
        are_few = h.call("le", self.chain.matrices.nest.size(self.chain.matrices.row), 64)
        shapes = [("_short", are_few, 64)] if is_fast else []
        is_tall = words <= 2 and pipeline.job.host.target.name == "cuda"
        for name, when, rows in *shapes, ("_tall", 1, 128 if is_tall else 64), ("_unaligned", 1, 64):
            tiling = pipeline.tiling(name, when, (rows, 128 if is_fast and words == 1 else 64), (WARPS, 1), depth_bytes)
            yield tiling._replace(constants={**tiling.constants, "KEYS": tiling.constants["TILE_N"], "TILE_N": 8})

    def _resident(self) -> Iterator[Tiling]:
        size, target = self.chain.matrices.nest.size, self.chain.matrices.nest.host.target
        short = [tiling for depth in self._depths() if (tiling := self._tile(depth, False))]
        for tiling in short:
            depth = tiling.constants["TILE_K"]
            name = f"_{depth}" * (len(short) > 1)
            fits = 1 if tiling is short[-1] else h.call("le", size(self.chain.depth), depth)
            if few := self._for_few_rows(tiling):
                yield few._replace(suffix=f"{name}_few_rows", when=h.every(fits, *h.conjuncts(few.when)))
            if not (tall := self._tile(depth, True)) or not self._has_registers(tall):
                yield tiling._replace(suffix=name, when=fits)
                continue
            rows, columns = tall.constants["TILE_M"], tall.constants["TILE_N"]
            are_many = h.call("le", target.resident_blocks // 8, self.chain.matrices.tiles(rows, columns))
            is_long = h.call("lt", 2 * tall.constants["KEYS"], size(self.chain.key))
            is_busy = h.every(h.call("lt", rows // 2, size(self.chain.matrices.row)), are_many, is_long)
            yield tiling._replace(suffix=f"{name}_short", when=h.every(fits, h.call("not", is_busy)))
            yield tall._replace(suffix=f"{name}_tall", when=fits)
        yield short[-1]._replace(suffix="_unaligned", constants={**short[-1].constants, "WIDTH": 1})

    def _for_few_rows(self, short: Tiling) -> Tiling | None:
        """The same with few rows, where the warps share out the keys. A second launch joins what they fold."""
        chain, nest, rows, unit = self.chain, self.chain.matrices.nest, _FEW_ROWS, self.chain.first.unit
        tile_bytes = rows * short.constants["TILE_K"] * chain.lefts[0].dtype.bytes
        fewest_keys = max(unit.n if unit is PLAIN else unit.m, chain.second.unit.k if chain.second else 0)
        has_keys = short.constants["KEYS"] >= WARPS * fewest_keys
        if not has_keys or tile_bytes % (WARPS * WARP * VECTOR_BYTES) or nest.host.one_launch:
            return None
        are_few = h.call("le", nest.size(chain.matrices.row), rows)
        when = h.every(are_few, h.call("le", _MANY_KEYS, nest.size(chain.key)))
        shared = short.shared - (short.constants["TILE_M"] // rows - 1) * tile_bytes * len(chain.lefts)
        return Tiling("", when, {**short.constants, "TILE_M": rows, "WARPS_N": WARPS}, shared)

    def passing(self, tiling: Tiling) -> int:
        """For each key, the elements that wait in registers on their way to shared memory."""
        chain, host, second = self.chain, self.chain.matrices.nest.host, self.chain.second
        passing = sum(not is_copied(host, x, chain.first.unit, chain.key, chain.depth) for x in chain.rights)
        waits = second and not is_copied(host, second.right, second.unit, chain.matrices.column, chain.key)
        return passing * tiling.constants["TILE_K"] + (tiling.constants["TILE_N"] if waits else 0)

    def _has_registers(self, tiling: Tiling) -> bool:
        """Whether a lane has room for its results, and for the operands that pass through it."""
        chain, second, passing = self.chain, self.chain.second, self.passing(tiling)
        rows, columns, keys = (tiling.constants[name] for name in ("TILE_M", "TILE_N", "KEYS"))
        words = (rows * (keys * len(chain.firsts) + columns) + keys * passing) // tiling.constants["THREADS"]
        is_simple = chain.maximum or not second  # else a term is any function, of any cost
        return words <= (192 if is_simple and not passing else 160)
