"""The kernel of a `Chain`. A block keeps some rows, and goes along the keys a tile at a time; a warp has its own rows.

The results of the first product stay in the lanes that hold them, where they are the left operand of the second.
Tiles that a mask rules out are skipped. When there are few rows, blocks also split the keys.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import e, inf, log2

from ikun.lowering.analysis.masks import Bounds, Mask, TileBounds, masks_of
from ikun.lowering.array.one_pass import RunningMaximum
from ikun.lowering.kernel.builder import Operand, element_of
from ikun.lowering.kernel.ir import INDEX, Region, Value
from ikun.lowering.kernel.matrix_units import SIMDGROUP
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.schedule.codegen.monoids import Folds
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.gpu.products.chain import WARPS, Chain
from ikun.lowering.schedule.gpu.products.fragments import Source, Tile, Warp
from ikun.lowering.schedule.gpu.products.matmul import define_sum
from ikun.lowering.schedule.gpu.products.results import Joiner, Parts, store_results
from ikun.lowering.schedule.gpu.products.staging import Corner, Stager, stager, unconverted
from ikun.lowering.schedule.gpu.products.tilings import Tiling, Tilings
from ikun.lowering.schedule.gpu.tiles.grid import measure
from ikun.lowering.target import WARP
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import BOOL, F32, I64

_CHAINED = Rule(
    "chain products", "A product's results stay in registers, where they are folded along its rows or multiplied again."
)
_SKIPPED = Rule("skip masked tiles", "A tile is computed only if this holds of its first and last rows and keys.")
_SHORTEST_SHARE = 256


def write_chain(chain: Chain) -> None:
    matrices, tilings = chain.matrices, Tilings(list(chain.tilings()))
    host, job = matrices.nest.host, matrices.nest.job
    chain.one_pass.report(host.log)
    host.log.fired(_CHAINED, job.origins)

    def tiles(tiling: Tiling) -> h.Expr:
        return matrices.tiles(tiling.constants["TILE_M"], tiling.constants["TILE_N"])

    keys = 0 if host.one_launch else matrices.nest.size(chain.key)
    splits = tilings.splits(host, tiles, lambda _: host.target.resident_blocks // 2, keys, _SHORTEST_SHARE)
    k = KernelWriter(job, "_chained")
    block = _Block(chain, ThreadCodegen(k, matrices.nest.elements), tilings)
    of_rows = [I64 if element_of(array) is INDEX else element_of(array) for array in block.row_arrays]
    parts = Parts(matrices, splits, of_rows, [F32] * bool(chain.second)) if splits != 1 else None
    block.write(parts)
    tilings.launch(
        k,
        f"Computes {job.targets} in one pass: a block takes its rows along the keys, a tile at a time.",
        tiles,
        splits,
    )
    if parts:
        parts.finish(lambda joiner: _join(chain, joiner))


def _masks(chain: Chain) -> list[Mask]:
    """Those outside which no fold gets anything."""
    maximum, found = chain.maximum, []
    if any(element.fallible for element in chain.matrices.nest.elements):
        return []  # a skipped tile would skip its checks
    if maximum:
        found.append(masks_of(maximum.score, -inf if maximum.rate > 0 else inf))
    terms = [(fold, fold.args[2]) for fold in chain.row_folds]
    for fold, term in terms + ([(chain.second.fold, chain.second.left.value)] if chain.second else []):
        if not (maximum and fold in maximum.sums):
            nothing = {"add": 0, "max": -inf, "min": inf}.get(fold.attr)
            found.append([] if nothing is None else masks_of(term, nothing))
    return [mask for mask in found[0] if all(mask in others for others in found)]


def _decay(code: ScalarCodegen, maximum: RunningMaximum, value: Value, reference: Value, name: str) -> Value:
    k, rate = code.k, maximum.rate * (log2(e) if maximum.exponential == "exp" else 1)
    return k.make("fast_exp2", F32, k.prim("mul", k.prim("sub", value, reference), k.const(rate, F32)), name=name)


def _reference(code: ScalarCodegen, maximum: RunningMaximum, highest: Value) -> Value:
    with code.scope({maximum.fold: highest}):
        return code.value(maximum.reference(maximum.fold))


def _join(chain: Chain, joiner: Joiner) -> None:
    """Brings each block's sums to the greatest of their maxima, and folds them."""
    code, k, maximum = joiner.code, joiner.code.k, chain.maximum
    if maximum:
        highest = k.variable(code.value(maximum.fold.args[1]), "highest")
        with joiner.parts() as (of_row, _):
            k.store(highest, None, k.prim(maximum.fold.attr, k.load(highest), of_row[0]))
        code.define(maximum.fold, k.load(highest))
        reference = _reference(code, maximum, k.load(highest))
    folds = [Folds(code, [fold]) for fold in chain.row_folds]
    totals, product = [each.variables() for each in folds], k.variable(k.const(0, F32), "total")
    with joiner.parts() as (of_row, of_item):
        left = iter(of_row)
        repair = _decay(code, maximum, next(left), reference, "repair") if maximum else None

        def repaired(fold: Node, value: Value) -> Value:
            return k.prim("mul", value, repair) if maximum and repair and fold in maximum.sums else value

        for each, total in zip(folds, totals):
            values = [k.cast(repaired(each.nodes[0], next(left)), part.dtype) for part in each.parts]
            each.accumulate(total, values, in_order=False)
        if chain.second:
            k.store(product, None, k.prim("add", k.load(product), repaired(chain.second.fold, of_item[0])))
    for each, total in zip(folds, totals):
        each.define(each.load(total))
    if chain.second:
        define_sum(code, chain.second.fold, k.load(product))


class _Block:
    def __init__(self, chain: Chain, code: ScalarCodegen, tilings: Tilings) -> None:
        self.chain, self.matrices, self.maximum, self.code, self.k = chain, chain.matrices, chain.maximum, code, code.k
        k, matrices = self.k, self.matrices
        measure(code, [*matrices.variables, chain.key, chain.first.var])
        self.rows, self.columns, self.keys, self.depth = (
            tilings.side(k, var, name)
            for var, name in zip(
                (matrices.row, matrices.column, chain.key, chain.first.var), ("TILE_M", "TILE_N", "KEYS", "DEPTH")
            )
        )
        self.pool, self.threads, self.warp = tilings.pool(k), tilings.value(k, "THREADS"), Warp(k, chain.first.unit)
        self.warp_rows = k.prim("quotient", self.rows.length, WARPS, name="warp_rows")
        self.warp_top = k.mul(self.warp.number, self.warp_rows, name="warp_top")
        self.total = Tile(self.warp, self.warp_rows, self.columns.length if chain.second else k.const(8), "total", F32)
        leader = [chain.maximum.fold] if chain.maximum else []
        self.folds = {fold: Folds(code, [fold], chain.key) for fold in (*leader, *chain.row_folds)}
        self.running = {fold: each.locals(self.total.own_rows, "row_{}") for fold, each in self.folds.items()}
        self.row_arrays = [array for arrays in self.running.values() for array in arrays]
        self._bound_masks()

    def _bound_masks(self) -> None:
        host, masks = self.code.host, _masks(self.chain)
        self.ends = {
            var: Bounds(host.b.var(var.extent), host.b.var(var.extent)) for var in (self.rows.var, self.keys.var)
        }
        for (first, last), name in zip(self.ends.values(), ("row", "key")):
            first.label, last.label = f"first_{name}", f"last_{name}"
        bounds = TileBounds(host.b, host.placement, self.ends)
        self.may_count = bounds.kept(masks).high
        self.settled = [mask for mask in masks if bounds.kept([mask]).low is not host.b.false]
        self.surely_counts = bounds.kept(self.settled).low
        if self.may_count is not host.b.true:
            host.log.fired(
                _SKIPPED,
                frozenset[str]().union(*(mask.condition.origins for mask in masks)),
                masks[0].condition,
                self.may_count,
            )

    def write(self, parts: Parts | None) -> None:
        code, k, matrices, second = self.code, self.k, self.matrices, self.chain.second
        batch = self._corner()
        self.first_key, self.stop = k.const(0, INDEX), code.index(self.keys.var.extent)
        if parts:
            share = k.mul(
                k.ceil_div(self.stop, k.mul(k.place("grid_size", 1), self.keys.length)), self.keys.length, name="share"
            )
            self.first_key = k.mul(k.place("block_index", 1), share, name="first")
            self.stop = k.prim("min", k.add(self.first_key, share), self.stop, name="stop")
        with code.scope({matrices.batch: batch}):
            self.total.cleared()
            with k.loop("r", 0, self.total.own_rows, unroll="full") as r:
                for fold, each in self.folds.items():
                    each.store(self.running[fold], r, each.neutral())
            self._along_keys()
            self._join_lanes()
            if parts:
                parts.leave(code, self.total, self.own_top, self.left, self.row_arrays, [self.total.items])

            def define(r: Value, at: Value) -> None:
                for fold, each in self.folds.items():
                    each.define(each.load(self.running[fold], r))
                if second:
                    define_sum(code, second.fold, k.load(self.total.items, at))

            if not (parts and parts.is_certain):
                is_whole = self.rows.is_whole and self.columns.is_whole
                store_results(code, matrices, self.total, self.own_top, self.left, define, is_whole)

    def _corner(self) -> Value:
        """Finds this block's first row and column, and gives its matrix."""
        code, k = self.code, self.k
        down = k.ceil_div(code.index(self.rows.var.extent), self.rows.length, "tiles_down")
        tile, self.left = k.cast(k.place("block_index"), INDEX), k.const(0, INDEX)
        extent, length = self.columns.var.extent, k.number(self.columns.length)
        if not (extent.op == "const" and length and extent.attr <= length):
            across = k.ceil_div(code.index(extent), self.columns.length, "tiles_across")
            self.left = k.mul(k.prim("remainder", tile, across), self.columns.length, name="left")
            tile = k.prim("quotient", tile, across, name="tile")
        band = k.prim("remainder", tile, down)
        if self.may_count is not code.host.b.true:
            k.comment("The last rows go first: under a triangular mask they have the most keys.")
            band = k.prim("sub", k.prim("sub", down, 1), band)
        self.top = k.mul(band, self.rows.length, name="top")
        self.own_top = k.add(self.top, self.warp_top, name="own_top")
        return k.prim("quotient", tile, down, name="batch")

    def _along_keys(self) -> None:
        code, k, (_, _, unit, left, right), second = self.code, self.k, self.chain.first, self.chain.second
        lefts = stager(code, left, self.rows, self.depth, self.threads)
        rights = stager(code, right, self.keys, self.depth, self.threads)
        values = stager(code, second.right, self.columns, self.keys, self.threads) if second else None
        stagers = [each for each in (lefts, rights, values) if each]
        self._place(stagers)
        copies, depth_stop = (
            any(each.is_asynchronous for each in stagers),
            None if self.depth.is_whole else code.index(self.depth.var.extent),
        )

        def meet() -> None:
            if copies:
                k.do("commit_copies")
                k.do("await_copies", 0)
            k.do("barrier")

        def if_any(start: Value, step: Callable[[Corner], None]) -> None:
            with code.when(k.prim("lt", start, self.stop)):
                step(Corner(start, k.const(0), depth_stop))

        lefts.fetch(corner := Corner(self.top, k.const(0), depth_stop))
        lefts.commit(corner)
        position = self._next_tile(self.first_key, "start")
        if_any(k.load(position), lambda corner: (rights.fetch(corner), rights.commit(corner))[0])
        with k.inside(Region()) as test:
            test.yields = [k.prim("lt", k.load(position), self.stop)]
        with k.inside(Region()) as body, code.scope():
            start = k.load(position)
            meet()
            corner = Corner(self.left, start, None if self.keys.is_whole else self.stop)
            if values:
                k.comment(
                    f"The tile of {values.name} loads during the first product, and the next of {rights.name} after it."
                )
                values.fetch(corner)
            scores = Tile(self.warp, self.warp_rows, self.keys.length, "scores").cleared()
            with (
                k.loop("inner", 0, self.depth.length, unit.k, "full") as inner,
                k.also_for(self.chain.first.fold.origins),
            ):
                fragments = self.warp.left_fragments(Source(lefts, self.warp_top), self.warp_rows, inner)
                self.warp.multiply(unit, scores, fragments, Source(rights), inner)
            if values:
                values.commit(corner)
            meet()
            following = k.load(self._next_tile(k.add(start, self.keys.length), "following"))
            if_any(following, rights.fetch)
            weights = self._fold_tile(scores, start)
            if second and values and weights:
                items = k.prim("quotient", k.mul(self.keys.length, second.unit.m), WARP)
                with (
                    k.loop("inner", 0, self.keys.length, second.unit.k, "full") as inner,
                    k.also_for(second.fold.origins),
                ):
                    first = k.prim("quotient", k.mul(inner, second.unit.m), WARP, name="first_item")
                    self.warp.multiply(second.unit, self.total, weights, Source(values), inner, first, items)
            if_any(following, rights.commit)
            k.store(position, None, following)
        k.repeat(test, body)
        if copies:  # with no tile to do, a block must still not end while a copy is under way
            k.do("commit_copies")
            k.do("await_copies", 0)

    def _place(self, stagers: Sequence[Stager]) -> None:
        end: Operand = 0
        for each in stagers:
            end = each.place(self.pool, end)

    def _of_tile(self, bound: Node, start: Value) -> Value:
        """A bound of the masks, for this block's rows and the keys from `start`."""
        code, k, ends = self.code, self.k, dict[Node, Value]()
        for side, first in ((self.rows, self.top), (self.keys, start)):
            stop = k.add(first, side.length)
            stop = stop if side.is_whole else k.prim("min", stop, code.index(side.var.extent))
            ends |= zip(self.ends[side.var], (first, k.prim("sub", stop, 1)))
        with code.scope(ends):
            return code.value(bound)

    def _next_tile(self, start: Value, name: str) -> Value:
        """A variable with the first key of the first tile from `start` on that the masks do not rule out."""
        k = self.k
        position = k.variable(k.cast(start, INDEX), name)
        if self.may_count is not self.code.host.b.true:
            with k.inside(Region()) as test:
                is_left = k.prim("lt", k.load(position), self.stop)
                test.yields = [k.prim("and", is_left, k.prim("not", self._of_tile(self.may_count, k.load(position))))]
            with k.inside(Region()) as body:
                k.store(position, None, k.add(k.load(position), self.keys.length))
            k.repeat(test, body)
        return position

    def _fold_tile(self, scores: Tile, start: Value) -> Value | None:
        """Adds a tile to the row folds, and gives the left fragments of the second product."""
        code, k, maximum, second = self.code, self.k, self.maximum, self.chain.second
        tests = [self._of_tile(self.surely_counts, start)] if self.settled else []
        tests += [] if self.keys.is_whole else [k.prim("le", k.add(start, self.keys.length), self.stop)]
        is_inside = k.prim("and", *tests) if len(tests) > 1 else next(iter(tests), None)
        if is_inside:
            is_inside.name = "is_inside"
        given: dict[Node, Callable[[Value, Value], Value]] = {}
        if maximum:
            logits, references = self._raise_maximum(maximum, scores, start, is_inside)
            given[maximum.score] = lambda r, at: k.load(logits, at)
            given[maximum.weight] = lambda r, at: _decay(
                code, maximum, k.load(logits, at), k.load(references, r), "weight"
            )
        weights = k.local(second.unit.operands[0], scores.count, "weights") if second else None

        def fold(is_edge: bool) -> None:
            with self._items(scores, start, is_edge) as (r, at, exists):
                for node, read in given.items():
                    code.define(node, read(r, at))
                for each in self.chain.row_folds:
                    folds = self.folds[each]
                    terms = folds.select(exists, folds.element(), folds.neutral()) if exists else folds.element()
                    folds.accumulate(self.running[each], terms, r)
                if second and weights:
                    weight = self._weight(second.left.value)
                    k.store(weights, at, k.prim("select", exists, weight, k.const(0, F32)) if exists else weight)

        terms = [each.args[2] for each in self.chain.row_folds] + ([second.left.value] if second else [])
        are_weights = maximum and all(unconverted(term) is maximum.weight for term in terms)
        are_sums = maximum and all(each in maximum.sums for each in self.chain.row_folds)
        code.either(None if are_weights and are_sums else is_inside, lambda: fold(False), lambda: fold(True))
        return weights

    def _weight(self, node: Node) -> Value:
        """A left operand of the second product. Storing it in a half does its last rounding."""
        second = self.chain.second
        assert second
        if node.op == "cast" and node.dtype is second.left.dtype and second.unit is not SIMDGROUP:
            node = node.args[0] if node.args[0].dtype.working is F32 else node
        return self.k.cast(self.code.value(node), F32)

    def _raise_maximum(
        self, maximum: RunningMaximum, scores: Tile, start: Value, is_inside: Value | None
    ) -> tuple[Value, Value]:
        """Brings the sums to the maximum that includes this tile. Gives the tile's scores, and each row's reference."""
        code, k, folds, (running,) = self.code, self.k, self.folds[maximum.fold], self.running[maximum.fold]
        logits, references = k.local(F32, scores.count, "logits"), k.local(F32, scores.own_rows, "references")

        def score(is_edge: bool) -> None:
            with self._items(scores, start, is_edge) as (_, at, exists):
                value = folds.element()
                k.store(logits, at, (folds.select(exists, value, folds.neutral()) if exists else value)[0])

        code.either(is_inside, lambda: score(False), lambda: score(True))
        k.comment("Where a row's maximum rises, its sums so far are scaled down to match.")
        with k.loop("r", 0, scores.own_rows, unroll="full") as r, k.also_for(folds.origins):
            highest = folds.variables([k.load(running, r)], "new_{}")
            with k.loop("j", 0, scores.across, unroll="full") as j, k.loop("e", 0, 2, unroll="full") as v:
                folds.accumulate(highest, [k.load(logits, scores.at(r, j, v))])
            self._across_row(folds, highest)
            reference = _reference(code, maximum, k.load(highest[0]))
            repair = _decay(code, maximum, k.load(running, r), reference, "repair")
            k.store(references, r, reference)
            k.store(running, r, k.load(highest[0]))
            for (sums,) in (self.running[fold] for fold in self.chain.row_folds if fold in maximum.sums):
                k.store(sums, r, k.prim("mul", k.load(sums, r), repair))
            if self.chain.second and self.chain.second.fold in maximum.sums:
                with k.loop("j", 0, self.total.across, unroll="full") as j, k.loop("e", 0, 2, unroll="full") as v:
                    at = self.total.at(r, j, v)
                    k.store(self.total.items, at, k.prim("mul", k.load(self.total.items, at), repair))
        return logits, references

    @contextmanager
    def _items(self, scores: Tile, start: Value, is_edge: bool) -> Iterator[tuple[Value, Value, Value | None]]:
        """A loop over a lane's results of the first product: its row `r`, the item's place, and whether it has a key.

        Away from an edge, every key exists and the masks are known to hold.
        """
        code, k = self.code, self.k
        with (
            scores.rows(self.own_top) as (r, row),
            scores.pairs(start, "key") as (j, pair),
            k.loop("e", 0, 2, unroll="full") as v,
        ):
            key, exists = k.add(pair, v), None
            if not self.rows.is_whole:
                row = k.prim("min", row, k.prim("sub", code.index(self.rows.var.extent), 1))
            if is_edge and not self.keys.is_whole:
                exists = k.prim("lt", key, self.stop)
                key = k.prim("min", key, k.prim("sub", code.index(self.keys.var.extent), 1))
            known = {} if is_edge else {mask.condition: k.const(mask.keeps, BOOL) for mask in self.settled}
            with code.scope({self.rows.var: row, self.keys.var: key, **known}):
                define_sum(code, self.chain.first.fold, k.load(scores.items, at := scores.at(r, j, v)))
                yield r, at, exists

    def _across_row(self, folds: Folds, variables: list[Value]) -> None:
        for partner in self.warp.row_partners:
            folds.accumulate(variables, folds.shuffle("shuffle_xor", folds.load(variables), partner), in_order=False)

    def _join_lanes(self) -> None:
        k = self.k
        k.comment("The lanes that share a row fold their parts.")
        with k.loop("r", 0, self.total.own_rows, unroll="full") as r:
            for fold in self.chain.row_folds:
                folds = self.folds[fold]
                self._across_row(folds, variables := folds.variables(folds.load(self.running[fold], r), "whole_{}"))
                folds.store(self.running[fold], r, folds.load(variables))
