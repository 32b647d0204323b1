"""The folds along a `Chain`'s rows, as a warp carries them from one tile of keys to the next."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial, reduce
from math import e, log2
from typing import NamedTuple

from ikun.lowering.analysis.narrow_values import Factor
from ikun.lowering.array.one_pass import RunningMaximum
from ikun.lowering.kernel.builder import element_of
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.chains import Chain, is_safe_here
from ikun.lowering.schedule.analysis.nest import name_of
from ikun.lowering.schedule.codegen.monoids import Folds
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.schedule.codegen.tile_masks import TileMasks
from ikun.lowering.schedule.gpu.products.fragments import Tile
from ikun.lowering.schedule.gpu.products.results import Joiner
from ikun.lowering.schedule.gpu.products.staging import is_stored, unconverted, when_dense
from ikun.lowering.schedule.gpu.products.totals import Totals
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, subscripts, walk
from ikun.model.ir.scalars import F32, Scalar

_SMOOTH = {"add", "sub", "mul", "mul_add", "truediv", "neg", "tanh", "cast", "if", "select"}


class KeyTile(NamedTuple):
    """The results of the first products for a warp's rows from `top`, and its keys from `left` up to `stop`."""

    scores: Totals
    top: Value
    start: Value  # of the block's tile
    left: Value
    stop: Value

    @property
    def first(self) -> Tile:
        return self.scores.tile


class RowFolds:
    """A lane folds its own columns of each row. Only a running maximum is shared among the row's lanes as it goes."""

    def __init__(self, chain: Chain, code: ScalarCodegen, masks: TileMasks, total: Tile) -> None:
        self.chain, self.maximum, self.masks, self.total = chain, chain.maximum, masks, total
        self.code, self.k = code, code.k
        leader = [chain.maximum.fold] if chain.maximum else []
        self._folds = {fold: Folds(code, [fold], chain.key) for fold in (*leader, *chain.row_folds)}
        self._running = {fold: each.locals(total.own_rows, "row_{}") for fold, each in self._folds.items()}
        self.arrays = [array for arrays in self._running.values() for array in arrays]

    def start(self) -> None:
        with self.k.loop("r", 0, self.total.own_rows, unroll="full") as r:
            for fold, each in self._folds.items():
                each.store(self._running[fold], r, each.neutral())

    def add(self, tile: KeyTile, weights: Tile | None) -> None:
        """Folds a tile in, and leaves the left operand of the second product in `weights`."""
        code, k, maximum, second = self.code, self.k, self.maximum, self.chain.second
        is_inside = self.masks.is_inside(tile.start, tile.stop)
        if maximum:
            with self.by_reciprocals(_scalings(maximum.score, self.chain.key) if maximum.sums else []):
                logits = self._logits(maximum, tile, is_inside)
            references = self._raise_maximum(maximum, logits)

        def fold(is_edge: bool, paired: Collection[Node] = ()) -> None:
            with self._items(tile, is_edge, is_edge, paired=paired) as (r, at, exists):
                if maximum:
                    code.define(maximum.score, logit := k.load(logits.items, at))
                    code.define(maximum.weight, _decay(code, maximum, logit, k.load(references, r), "weight"))
                for each in self.chain.row_folds:
                    folds = self._folds[each]
                    terms = folds.select(exists, folds.element(), folds.neutral()) if exists else folds.element()
                    folds.accumulate(self._running[each], terms, r)
                if second and weights:
                    weight = k.cast(code.value(second.left.before_rounding(element_of(weights.items))), F32)
                    k.store(weights.items, at, k.prim("select", exists, weight, k.const(0, F32)) if exists else weight)

        terms = [each.args[2] for each in self.chain.row_folds] + ([second.left.value] if second else [])
        are_weights = maximum and all(unconverted(term) is maximum.weight for term in terms)
        are_sums = maximum and all(each in maximum.sums for each in self.chain.row_folds)
        is_rounded = second and not maximum and second.left.dtype.is_half
        divisions = _scalings(second.left.value, self.chain.key) if second and is_rounded else []
        is_plain = None if are_weights and are_sums else is_inside
        if loads := self._paired_loads(terms, [maximum.score] if maximum else []):
            is_plain = reduce(partial(k.prim, "and"), filter(None, [self._has_pairs(tile, loads), is_plain]))
        with self.by_reciprocals(divisions):
            code.either(is_plain, partial(fold, False, loads), partial(fold, True))

    def by_reciprocals(self, divisions: Collection[Node]) -> AbstractContextManager[None]:
        return self.code.reading({node: partial(_by_reciprocal, self.code, node) for node in divisions})

    @property
    def normalisations(self) -> list[Node]:
        """The divisions of a rescaled product by what its whole row shares."""
        second, matrices = self.chain.second, self.chain.matrices
        if not (second and self.maximum and second.fold in self.maximum.sums):
            return []
        nodes = walk(matrices.nest.elements, lambda node: matrices.column in node.free and not node.bound)
        divisions = (node for node in nodes if node.op == "truediv" and node.args[0] is second.fold)
        return [node for node in divisions if matrices.column not in node.args[1].free]

    def finish(self) -> None:
        self.k.comment("The lanes that share a row fold their parts.")
        with self.k.loop("r", 0, self.total.own_rows, unroll="full") as r:
            for fold in self.chain.row_folds:
                folds = self._folds[fold]
                self._across_row(folds, variables := folds.variables(folds.load(self._running[fold], r), "whole_{}"))
                folds.store(self._running[fold], r, folds.load(variables))

    def define(self, r: Value) -> None:
        for fold, each in self._folds.items():
            each.define(each.load(self._running[fold], r))

    def _logits(self, maximum: RunningMaximum, tile: KeyTile, is_inside: Value | None) -> Tile:
        """The terms of the maximum."""
        code, k, folds, logits = self.code, self.k, self._folds[maximum.fold], tile.first.like("logits", F32)

        def compute(is_edge: bool) -> None:
            with self._items(tile, is_edge, is_edge) as (_, at, exists):
                value = folds.element()
                k.store(logits.items, at, (folds.select(exists, value, folds.neutral()) if exists else value)[0])

        if not is_safe_here(code.host, maximum.score):  # a mask may be all that keeps a load in range
            code.either(is_inside, partial(compute, False), partial(compute, True))
            return logits

        def unmasked(paired: Collection[Node]) -> None:
            with self._unmasked(tile, maximum.score, paired) as at:
                k.store(logits.items, at, folds.element()[0])

        if loads := self._paired_loads([maximum.score]):
            code.either(self._has_pairs(tile, loads), partial(unmasked, loads), partial(unmasked, ()))
        else:
            unmasked(())
        reads = any(node.op == "index" for node in walk(mask.condition for mask in self.masks.settled))
        if is_inside:
            with code.when(k.prim("not", is_inside)), self._items(tile, True, True, reads) as (_, at, exists):
                kept = (
                    code.value(m.condition) if m.keeps else k.prim("not", code.value(m.condition))
                    for m in self.masks.settled
                )
                counts = reduce(partial(k.prim, "and"), filter(None, [exists, *kept]))
                k.store(logits.items, at, folds.select(counts, [k.load(logits.items, at)], folds.neutral())[0])
        return logits

    def _paired_loads(self, terms: Sequence[Node], given: Sequence[Node] = ()) -> dict[Node, h.Expr]:
        """Those of which a lane may read both its keys at once, such as a bias, and the sizes at which it may."""
        host, (batch, row, _), key = self.code.host, self.chain.matrices.variables, self.chain.key
        nodes = walk(terms, lambda node: key in node.free and node not in (*self.chain.first.folds, *given))
        loads = (x for x in nodes if is_stored(host, Factor(x, x.dtype)) and x.free - {batch} == {row, key})
        loads = (load for load in loads if is_safe_here(host, load))
        return {load: when for load in loads if (when := when_dense(host, load, key, _per_word(load))) != 0}

    def _has_pairs(self, tile: KeyTile, loads: Mapping[Node, h.Expr]) -> Value:
        k, keys = self.k, self.masks.keys
        for load in loads:
            k.needs_alignment(self.code.host.where(subscripts(load)[0]).buffer)
        are_even = k.info(h.call("select", h.every(*loads.values()), 1, 0), INDEX, "has_even_rows")
        is_aligned = k.prim("and", k.prim("gt", k.constant("WIDTH"), 1), k.prim("ne", are_even, 0))
        return k.prim("and", is_aligned, k.prim("le", k.add(tile.start, keys.length), tile.stop), name="has_pairs")

    def _raise_maximum(self, maximum: RunningMaximum, logits: Tile) -> Value:
        """Brings the sums to the maximum that includes this tile, and gives each row's reference."""
        code, k, folds, (running,) = self.code, self.k, self._folds[maximum.fold], self._running[maximum.fold]
        references = k.local(F32, logits.own_rows, "references")
        k.comment("Where a row's maximum rises, its sums so far are scaled down to match.")
        with k.loop("r", 0, logits.own_rows, unroll="full") as r, k.also_for(folds.origins):
            highest = folds.variables([k.load(running, r)], "new_{}")
            with logits.along(r) as at:
                folds.accumulate(highest, [k.load(logits.items, at)])
            self._across_row(folds, highest)
            reference = _reference(code, maximum, k.load(highest[0]))
            repair = _decay(code, maximum, k.load(running, r), reference, "repair")
            k.store(references, r, reference)
            k.store(running, r, k.load(highest[0]))
            for (sums,) in (self._running[fold] for fold in self.chain.row_folds if fold in maximum.sums):
                k.store(sums, r, k.prim("mul", k.load(sums, r), repair))
            if self.chain.second and self.chain.second.fold in maximum.sums:
                with self.total.along(r) as at:
                    k.store(self.total.items, at, k.prim("mul", k.load(self.total.items, at), repair))
        return references

    @contextmanager
    def _unmasked(self, tile: KeyTile, term: Node, paired: Collection[Node]) -> Iterator[Value]:
        """A loop over the places of a lane's results, in which the masks are taken to hold."""
        known = self.masks.known()
        given = {*known, *self.chain.first.folds}
        if {self.masks.rows.var, self.masks.keys.var}.intersection(walk([term], lambda node: node not in given)):
            with self._items(tile, may_pass_end=not paired, is_masked=False, paired=paired) as (_, at, _):
                yield at
        else:
            with tile.first.every() as at, self.code.scope(known):
                tile.scores.define(at)
                yield at

    @contextmanager
    def _items(
        self, tile: KeyTile, may_pass_end: bool, is_masked: bool, reads: bool = True, paired: Collection[Node] = ()
    ) -> Iterator[tuple[Value, Value, Value | None]]:
        """A loop over a lane's results of the first products: its row `r`, the item's place, and whether it has a key.

        Unless `is_masked`, the masks are taken to hold. If the block `reads` memory, its indices stay in range.
        """
        code, k, rows, keys = self.code, self.k, self.masks.rows, self.masks.keys
        known = {} if is_masked else self.masks.known()
        with tile.first.rows(tile.top) as (r, row), tile.first.pairs(tile.left, "key") as (j, pair):
            if reads and not rows.is_whole:
                row = k.prim("min", row, k.prim("sub", code.index(rows.var.extent), 1))
            with code.scope({rows.var: row}):
                packs = {load: self._load_pair(load, pair) for load in paired}
            with k.loop("e", 0, 2, unroll="full") as item:
                key, exists, at = k.add(pair, item), None, tile.first.at(r, j, item)
                if may_pass_end and not keys.is_whole:
                    exists = k.prim("lt", key, tile.stop)
                    key = k.prim("min", key, k.prim("sub", code.index(keys.var.extent), 1)) if reads else key
                loaded = {load: self._of_pair(pack, item, load.dtype) for load, pack in packs.items()}
                with code.scope({rows.var: row, keys.var: key, **known, **loaded}):
                    tile.scores.define(at)
                    yield r, at, exists

    def _load_pair(self, load: Node, key: Value) -> Value:
        """Two lanes read the same word of single bytes."""
        code, k, (array, indices), count = self.code, self.k, subscripts(load), _per_word(load)
        pair = k.local(load.dtype, count, f"{name_of(code.host, load)}_pair")
        with code.scope({self.chain.key: key if count == 2 else k.prim("bit_and", key, -count)}):
            k.do("load_pack", pair, 0, code.view(array).pointer, code.offset(array, indices), count)
        return pair

    def _of_pair(self, pair: Value, item: Value, dtype: Scalar) -> Value:
        k, value = self.k, self.k.cast(self.k.load(pair, item), dtype.working)
        if dtype.bytes > 1:
            return value
        is_second = k.prim("ne", k.prim("bit_and", self.total.warp.column, 2), 0, name="has_second_pair")
        return k.prim("select", is_second, k.cast(k.load(pair, k.add(item, 2)), dtype.working), value)

    def _across_row(self, folds: Folds, variables: list[Value]) -> None:
        for partner in self.total.warp.row_partners:
            folds.accumulate(variables, folds.shuffle("shuffle_xor", folds.load(variables), partner), in_order=False)


def join_parts(chain: Chain, joiner: Joiner) -> None:
    """When blocks have split the keys: brings each one's sums to the greatest of their maxima, and folds them."""
    code, k, maximum = joiner.code, joiner.code.k, chain.maximum
    if maximum:
        highest = k.variable(code.value(maximum.fold.args[1]), "highest")
        with joiner.parts() as (of_row, _):
            k.store(highest, None, k.prim(maximum.fold.attr, k.load(highest), of_row[0]))
        code.define(maximum.fold, k.load(highest))
        reference = _reference(code, maximum, k.load(highest))
    folds = [Folds(code, [fold]) for fold in chain.row_folds]
    totals, product = [each.variables() for each in folds], k.variable(k.const(0, F32), "product")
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
        chain.second.define(code, k.load(product))


def _per_word(load: Node) -> int:
    return max(4 // load.dtype.bytes, 2)


def _scalings(term: Node, key: Node) -> list[Node]:
    """The divisions by one number for each row that lead to `term` through smooth functions only."""
    nodes = list(walk([term], lambda node: bool(node.free) and not node.bound))
    steps = (x for x in nodes if x.op not in _SMOOTH or not (x.dtype.working is F32 or (x is term and x.dtype.is_fp8)))
    rough = set(walk(steps, nodes.__contains__))
    return [node for node in nodes if node.op == "truediv" and node not in rough and key not in node.args[1].free]


def _by_reciprocal(code: ScalarCodegen, division: Node) -> Value:
    """A division takes longer than an exponential, and the sum that it divides is far less exact than this."""
    k, (dividend, divisor) = code.k, map(code.value, division.args)
    return k.prim("mul", dividend, k.prim("truediv", k.const(1, F32), divisor, name="reciprocal"))


def _decay(code: ScalarCodegen, maximum: RunningMaximum, value: Value, reference: Value, name: str) -> Value:
    k, rate = code.k, maximum.rate * (log2(e) if maximum.exponential == "exp" else 1)
    return k.make("fast_exp2", F32, k.prim("mul", k.prim("sub", value, reference), k.const(rate, F32)), name=name)


def _reference(code: ScalarCodegen, maximum: RunningMaximum, highest: Value) -> Value:
    with code.scope({maximum.fold: highest}):
        return code.value(maximum.reference(maximum.fold))
