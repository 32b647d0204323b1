"""The kernel of a `Chain`. A block keeps some rows, and goes along the keys a tile at a time; a warp has its own rows.

The results of the first product stay in the lanes that hold them, where they are the left operand of the second.
Tiles that a mask rules out are skipped. When there are few rows, blocks and their warps also split the keys.
"""

from functools import partial

from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Layout
from ikun.lowering.kernel.builder import element_of
from ikun.lowering.kernel.ir import INDEX, Region, Value
from ikun.lowering.schedule.analysis.chains import Chain
from ikun.lowering.schedule.analysis.matrices import Contraction
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.codegen.tile_masks import TileMasks
from ikun.lowering.schedule.gpu.products.chain_folds import KeyTile, RowFolds, join_parts
from ikun.lowering.schedule.gpu.products.chain_tilings import WARPS, ChainTilings
from ikun.lowering.schedule.gpu.products.costs import layouts_of, tile_of, work_of
from ikun.lowering.schedule.gpu.products.fragments import BLOCK, Source, Tile, Warp
from ikun.lowering.schedule.gpu.products.results import Parts, own_share, store_results
from ikun.lowering.schedule.gpu.products.staging import Corner, Staging
from ikun.lowering.schedule.gpu.products.tilings import BAND, Sharing, Tiling, Tilings, in_bands
from ikun.lowering.schedule.gpu.products.totals import Operands, Share, Totals
from ikun.lowering.schedule.gpu.tiles.grid import measure
from ikun.lowering.schedule.host.ranking import choose
from ikun.model.ir import size_expr as h
from ikun.model.ir.scalars import F32

_SHORTEST_SHARE, _NARROWEST = 256, 16


def suited_sizes(chain: Chain) -> h.Expr:
    return ChainTilings(chain).when(may_be_stored=True)


def write_chain(chain: Chain) -> None:
    choose(chain.matrices.nest.job, [_candidate(chain, "chained products", 1)])


def folded_product(nest: Nest) -> list[Candidate] | str:
    """`out[i] = f(fold(product[i, j] for j))`, such as each point's nearest centre. The product is never stored."""
    if isinstance(chain := Chain.of(nest, any_fold=True), str):
        return chain
    if (when := ChainTilings(chain).when(may_be_stored=False)) == 0:
        return "a tile of what it folds does not fit on chip"
    sides = (h.call("le", _NARROWEST, nest.size(var)) for var in (chain.matrices.row, chain.key))
    return [_candidate(chain, "folded product", h.every(when, *sides))]


def _candidate(chain: Chain, name: str, when: h.Expr) -> Candidate:
    matrices, tilings = chain.matrices, Tilings(list(ChainTilings(chain).tilings()))
    host, keys = matrices.nest.host, matrices.nest.size(chain.key)

    def tiles(tiling: Tiling) -> h.Expr:
        return matrices.tiles(tiling.constants["TILE_M"], tiling.constants["TILE_N"])

    def says(layout: Layout) -> str:
        return f"a block takes {tile_of(layout)[0]} rows along the keys, with the first product in its registers"

    shortest = tilings.reachable[0].constants["KEYS"] if ChainTilings(chain).is_streamed else _SHORTEST_SHARE

    def busy_blocks(tiling: Tiling) -> int:
        """Operands that stop in registers have fewer bytes on their way, so more blocks must wait together."""
        is_waiting = _warps_along_keys(tiling) > 1 and ChainTilings(chain).passing(tiling)
        return host.target.resident_blocks * (2 if is_waiting else 1) // 2

    sharing = Sharing(tiles, busy_blocks, 0 if host.one_launch else keys, shortest)
    contractions = [(chain.first, chain.key)]
    if second := chain.second:
        contractions += [(Contraction(chain.key, [second.fold], [], [], [second]), matrices.column)]
    layouts = layouts_of(matrices, tilings, sharing, None if second else chain.key)
    write = partial(_write, chain, tilings, sharing)
    return Candidate(name, says, layouts, work_of(matrices, contractions), write, when, matrices.nest.job.allows())


def _warps_along_keys(tiling: Tiling) -> int:
    """Each of them leaves a part of its own."""
    return tiling.constants["WARPS_N"]


def _write(chain: Chain, tilings: Tilings, sharing: Sharing) -> None:
    matrices, job = chain.matrices, chain.matrices.nest.job
    chain.report()
    splits = h.product(tilings.splits(job.host, sharing), tilings.chosen(_warps_along_keys))
    k = KernelWriter(job, "_chained")
    block = _Block(chain, ThreadCodegen(k, matrices.nest.elements), tilings)
    of_rows, of_items = list(map(element_of, block.folds.arrays)), [F32] * bool(chain.second)
    parts = Parts(matrices, splits, of_rows, of_items) if splits != 1 else None
    block.write(parts)
    comment = f"Computes {job.targets} in one pass: a block takes its rows along the keys, a tile at a time."
    tilings.launch(k, comment, sharing.tiles, lambda each: h.call("floordiv", splits, _warps_along_keys(each)))
    if parts:
        parts.finish(partial(join_parts, chain))


class _Block:
    def __init__(self, chain: Chain, code: ScalarCodegen, tilings: Tilings) -> None:
        self.chain, self.matrices, self.code, self.k = chain, chain.matrices, code, code.k
        k, matrices = self.k, self.matrices
        measure(code, [*matrices.variables, chain.key, chain.depth])
        names = {matrices.row: "TILE_M", matrices.column: "TILE_N", chain.key: "KEYS", chain.depth: "TILE_K"}
        self.rows, self.columns, self.keys, self.depth = (tilings.side(k, var, name) for var, name in names.items())
        self.staging, self.warp = Staging(code, tilings), Warp(k, chain.first.unit)
        self.stages = tilings.value(k, "STAGES")
        self.across = across = tilings.value(k, "WARPS_N")  # how many warps share a tile's keys
        self.warp_rows = k.prim("quotient", k.mul(self.rows.length, across), WARPS, name="warp_rows")
        self.warp_keys = k.prim("quotient", self.keys.length, across, name="warp_keys")
        self.warp_top = k.mul(k.prim("quotient", self.warp.number, across), self.warp_rows, name="warp_top")
        self.warp_part = k.prim("remainder", self.warp.number, across, name="own_part")
        self.warp_left = k.mul(self.warp_part, self.warp_keys, name="first_key")
        self.total = Tile(
            self.warp, self.warp_rows, self.columns.length if chain.second else k.const(BLOCK), "total", F32
        )
        self.masks = TileMasks(chain.masks, code, self.rows, self.keys)
        self.folds = RowFolds(chain, code, self.masks, self.total)

    def write(self, parts: Parts | None) -> None:
        code, k, matrices, second = self.code, self.k, self.matrices, self.chain.second
        with code.scope({matrices.batch: self._find_corner()}):
            self.total.cleared()
            self.folds.start()
            self._along_keys(*own_share(code, self.keys, parts is not None))
            self.folds.finish()
            if parts:
                left = self.folds.arrays, [self.total.items]
                parts.leave(code, self.total, self.own_top, self.left, *left, (self.warp_part, self.across))

            def define(r: Value, at: Value) -> None:
                self.folds.define(r)
                if second:
                    second.define(code, k.load(self.total.items, at))

            if not (parts and parts.is_certain):
                is_whole = self.rows.is_whole and self.columns.is_whole
                with self.folds.by_reciprocals(self.folds.normalisations):
                    store_results(code, matrices, self.total, self.own_top, self.left, define, is_whole)

    def _find_corner(self) -> Value:
        """Finds this block's first row and column, and gives its matrix."""
        code, k = self.code, self.k
        down = k.ceil_div(code.index(self.rows.var.extent), self.rows.length, "tiles_down")
        tile, self.left = k.cast(k.place("block_index"), INDEX), k.const(0, INDEX)
        extent, length = self.columns.var.extent, k.number(self.columns.length)
        if not (extent.op == "const" and length and extent.attr <= length):
            across = k.ceil_div(code.index(extent), self.columns.length, "tiles_across")
            self.left = k.mul(k.prim("remainder", tile, across), self.columns.length, name="left")
            tile = k.prim("quotient", tile, across, name="tile")
        if self.masks.skips:
            k.comment(f"Of {BAND} matrices, the last rows go first: under a triangular mask they have the most keys.")
            batch, row = in_bands(k, tile, code.index(self.matrices.batch.extent), down)
            row = k.prim("sub", k.prim("sub", down, 1), row)
        else:
            batch, row = k.prim("quotient", tile, down), k.prim("remainder", tile, down)
        batch.name, self.top = batch.name or "batch", k.mul(row, self.rows.length, name="top")
        self.own_top = k.add(self.top, self.warp_top, name="own_top")
        self.masks.place(self.top)
        return batch

    def _along_keys(self, first: Value, stop: Value) -> None:
        code, k, staging, second, zero = self.code, self.k, self.staging, self.chain.second, self.k.const(0, INDEX)
        operands = Operands(staging, self.chain.first, self.rows, self.keys, self.depth, self.stages)
        values = staging.add(second.right, second.unit, self.columns, self.keys) if second else None
        depth, is_streamed = code.index(self.depth.var.extent), ChainTilings(self.chain).is_streamed
        lefts, rights = ([] if is_streamed else [*each.values()] for each in (operands.lefts, operands.rights))
        # The tallest tiles fill the registers. These are the orders in which NVRTC then spills none.
        is_late = self.masks.skips and self.keys.is_whole and k.number(self.columns.length) == 128
        repeats_last = self.masks.skips or self.keys.is_whole
        # Loads into registers start a round early: in one round with their uses, NVRTC would put them off until then.
        early = values if values and not values.is_copied else None

        def corner(start: Value) -> Corner:
            return Corner(start, zero, None if self.depth.is_whole else depth)

        def of_values(start: Value) -> Corner:
            return Corner(self.left, start, None if self.keys.is_whole else stop)

        def fetch(start: Value, is_sure: bool) -> None:
            with code.when(None if is_sure else k.prim("lt", start, stop)):
                if is_streamed:
                    operands.prime(self.top, start, zero, depth)
                for each in rights:
                    each.fetch(corner(start))
                if early:
                    early.fetch(of_values(start))

        def commit(start: Value, is_sure: bool) -> None:
            with code.when(None if is_sure else k.prim("lt", start, stop)):
                for each in rights:
                    each.commit(corner(start))

        def fetch_next(start: Value) -> Value:
            following = k.load(self.masks.next_tile(k.add(start, self.keys.length), stop, "following"))
            k.store(position, None, following)
            if repeats_last:
                following = k.prim("select", k.prim("lt", following, stop), following, start, name="ahead")
            fetch(following, repeats_last)
            return following

        for each in lefts:
            each.fetch(corner(self.top))
            each.commit(corner(self.top))
        position = self.masks.next_tile(first, stop, "position")
        fetch(k.load(position), False)
        commit(k.load(position), False)
        with k.inside(Region()) as test:
            test.yields = [k.prim("lt", k.load(position), stop)]
        with k.inside(Region()) as body, code.scope():
            start = k.load(position, name="start")
            if not is_streamed:
                staging.await_all()
                k.do("barrier")
            if early:
                early.commit(of_values(start))
            elif values:
                k.comment(f"The tile of {values.name} loads during the first product, and the next keys after it.")
                values.fetch(of_values(start))
            rows, keys = Share(self.top, self.warp_top, self.warp_rows), Share(start, self.warp_left, self.warp_keys)
            scores = Totals(code, self.warp, operands, rows, keys, "scores")
            operands.stream(scores, zero, depth) if is_streamed else scores.add()
            if values and not early:
                staging.await_all()
            k.do("barrier")
            ahead = None if is_late else fetch_next(start)
            weights = scores.tile.like("weights", second.unit.operands[0]) if second else None
            self.folds.add(KeyTile(scores, self.own_top, start, k.add(start, self.warp_left), stop), weights)
            ahead = ahead or fetch_next(start)
            if second and values and weights:
                unit = second.unit
                with k.loop("inner", 0, self.warp_keys, unit.k, "full") as inner, k.also_for(second.fold.origins):
                    left = self.warp.held_left(unit, weights, inner)
                    self.warp.multiply(unit, self.total, left, Source(values), k.add(self.warp_left, inner))
            commit(ahead, repeats_last)
        k.repeat(test, body)
        staging.await_all()  # with no tile to do, a block must still not end while a copy is under way
