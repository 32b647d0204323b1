"""A `Chain` on the CPU. A task takes a tile of rows along the keys, and keeps all of it in its caches.

The rows lie along the vectors. So the folds along a row need no work across lanes, and in both products one operand is
a scalar that is broadcast.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ikun.lowering.analysis.narrow_values import Factor
from ikun.lowering.array.one_pass import RunningMaximum
from ikun.lowering.kernel.ir import Region, Value
from ikun.lowering.schedule.analysis.chains import DEEPEST, WIDEST, Chain
from ikun.lowering.schedule.codegen.monoids import Folds
from ikun.lowering.schedule.codegen.tile_masks import Side, TileMasks
from ikun.lowering.schedule.cpu.panels import packed
from ikun.lowering.schedule.cpu.task import Span, Task
from ikun.lowering.schedule.cpu.work import tasks_for, times
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import SUMMED, Node
from ikun.model.ir.scalars import F32

_ROWS, _LINES = 64, 4  # the results in registers: 16 vectors of 512 bits
_FEWEST_ROWS = 16  # with fewer most lanes would idle, and the stored scores are no larger than the keys


def suited_sizes(chain: Chain) -> h.Expr:
    return h.every(*h.conjuncts(chain.fits), h.call("le", _FEWEST_ROWS, chain.matrices.nest.size(chain.matrices.row)))


def write_chain(chain: Chain) -> None:
    matrices, host, job = chain.matrices, chain.matrices.nest.host, chain.matrices.nest.job
    code = Task(job, matrices.nest.elements)
    tiles = h.product(matrices.nest.size(matrices.batch), h.ceil_div(matrices.nest.size(matrices.row), _ROWS))
    k, tile = code.k, _Tile(chain, code)
    k.comment("Tasks take the tiles in turn, since under a mask the later ones have more keys.")
    with k.loop("tile", code.number, k.info(tiles, hint="tiles"), k.place("grid_size")) as number:
        down = k.ceil_div(code.length(matrices.row), _ROWS, "tiles_down")
        with code.scope({matrices.batch: k.prim("quotient", number, down, name="batch")}):
            tile.write(k.mul(k.prim("remainder", number, down), _ROWS, name="top"))
    k.note_filled(job.writes)
    work = times(host, (var.extent for var in (matrices.batch, matrices.row, chain.key, chain.depth))) * 2
    comment = f"Computes {job.targets} in one pass: a task takes {_ROWS} rows along the keys, a tile at a time."
    code.launch(comment, h.call("min", tasks_for(host, work), tiles))


def _room(var: Node, most: int) -> int:
    """For all the values of `var`, in whole groups of lines."""
    return -(-var.extent.attr // _LINES) * _LINES if var.extent.op == "const" else most


class _Tile:
    """Every array with a value for each row has those of one key, term or column side by side."""

    def __init__(self, chain: Chain, code: Task) -> None:
        self.chain, self.code, self.k = chain, code, code.k
        self.row, self.column = chain.matrices.row, chain.matrices.column
        for var in (*chain.matrices.variables, chain.key, chain.depth):
            code.length(var)
        self.depth, self.width = _room(chain.depth, DEEPEST), _room(self.column, WIDEST)
        self.step = 64 if max(self.depth, self.width) <= 128 else 32  # so that it all fits a small stack
        sides = (Side(var, self.k.const(length), False) for var, length in ((self.row, _ROWS), (chain.key, self.step)))
        self.masks = TileMasks(chain.masks, code, *sides)
        leader = [chain.maximum.fold] if chain.maximum else []
        self.folds = {fold: Folds(code, [fold], chain.key) for fold in (*leader, *chain.row_folds)}

    def write(self, top: Value) -> None:
        chain, code, k = self.chain, self.code, self.k
        height = k.prim("min", k.prim("sub", code.length(self.row), top), _ROWS, name="height")
        self.rows, stop = Span(self.row, top, height, _ROWS), code.length(chain.key)
        self.masks.place(top)
        self.running = {fold: each.locals(_ROWS, "row_{}") for fold, each in self.folds.items()}
        self.total = k.local(F32, self.width * _ROWS, "total")
        with k.loop("r", 0, _ROWS) as r:
            for fold, each in self.folds.items():
                each.store(self.running[fold], r, each.neutral())
        with k.loop("at", 0, self.width * _ROWS) as at:
            k.store(self.total, at, k.const(0, F32))
        lefts = {factor: self._panel(factor, code.span(chain.depth, self.depth), self.rows) for factor in chain.lefts}
        position = self.masks.next_tile(k.const(0), stop, "start")
        with k.inside(Region()) as test:
            test.yields = [k.prim("lt", k.load(position), stop)]
        with k.inside(Region()) as body, code.scope():
            start = k.load(position)
            self.keys = Span(
                chain.key, start, k.prim("min", k.prim("sub", stop, start), self.step, name="keys"), self.step
            )
            self._add_keys(lefts, self.masks.is_inside(start, stop) if self.masks.settled else None)
            k.store(position, None, k.load(self.masks.next_tile(k.add(start, self.step), stop, "following")))
        k.repeat(test, body)
        self._store()

    def _add_keys(self, lefts: dict[Factor, Value], is_inside: Value | None) -> None:
        chain, code, k, maximum, second = self.chain, self.code, self.k, self.chain.maximum, self.chain.second
        rights = {factor: self._panel(factor, self.keys, code.span(chain.depth, self.depth)) for factor in chain.rights}
        self.scores = {first: k.local(F32, self.step * _ROWS, "scores") for first in chain.firsts}
        for first, scores in self.scores.items():
            lines, terms = (self.keys.length, self.depth), (code.length(chain.depth), 1)
            with k.also_for(first.fold.origins):
                self._multiply(scores, rights[first.right], lefts[first.left], lines, terms, adds=False)
        weights = k.local(F32, self.step * _ROWS, "weights")  # until they are weights, the terms of the maximum
        references = self._raise_maximum(maximum, weights, is_inside) if maximum else None

        def fold(is_masked: bool) -> None:
            with self._items(is_masked) as (r, at):
                if maximum and references:
                    code.define(maximum.score, k.load(weights, at))
                    code.define(maximum.reference(maximum.fold), k.load(references, r))
                for each in chain.row_folds:
                    self.folds[each].accumulate(self.running[each], self.folds[each].element(), r)
                if second:
                    k.store(weights, at, k.cast(code.value(second.left.value), F32))

        code.either(None if maximum else is_inside, partial(fold, bool(maximum) or not is_inside), partial(fold, True))
        if second:
            values = self._panel(second.right, self.keys, code.span(self.column, self.width))
            with k.also_for(second.fold.origins):
                self._multiply(
                    self.total, values, weights, (code.length(self.column), 1), (self.keys.length, self.width), True
                )

    def _raise_maximum(self, maximum: RunningMaximum, logits: Value, is_inside: Value | None) -> Value:
        """Brings the sums to the maximum that includes these keys, and gives each row's reference."""
        code, k, folds, (running,) = self.code, self.k, self.folds[maximum.fold], self.running[maximum.fold]
        repairs, references = k.local(F32, _ROWS, "repairs"), k.local(F32, _ROWS, "references")
        with k.loop("r", 0, _ROWS) as r:
            k.store(repairs, r, k.load(running, r))

        def compute(is_masked: bool) -> None:
            with self._items(is_masked) as (r, at):
                k.store(logits, at, (logit := folds.element())[0])
                folds.accumulate([running], logit, r)

        code.either(is_inside, partial(compute, False), partial(compute, True))
        k.comment("Where a row's maximum has risen, its sums so far are scaled down to match.")
        old = code.host.b.state(F32)
        with k.loop("r", 0, _ROWS) as r, code.scope({old: k.load(repairs, r), maximum.fold: k.load(running, r)}):
            k.store(references, r, code.value(maximum.reference(maximum.fold)))
            k.store(repairs, r, repair := code.value(maximum.repair(old, maximum.fold)))
            for (sums,) in (self.running[fold] for fold in self.chain.row_folds if fold in maximum.sums):
                k.store(sums, r, k.prim("mul", k.load(sums, r), repair))
        if self.chain.second and self.chain.second.fold in maximum.sums:
            with k.loop("column", 0, code.length(self.column)) as column, k.loop("r", 0, _ROWS) as r:
                at = k.add(k.mul(column, _ROWS), r)
                k.store(self.total, at, k.prim("mul", k.load(self.total, at), k.load(repairs, r)))
        return references

    def _multiply(
        self, to: Value, scalars: Value, vectors: Value, lines: tuple[Value, int], terms: tuple[Value, int], adds: bool
    ) -> None:
        """`to[line] = sum(scalars[line, term] * vectors[term])`. Each axis is a count, and its stride in `scalars`."""
        k = self.k
        with k.loop("first", 0, lines[0], _LINES) as first:
            own, start = k.local(F32, _LINES * _ROWS, "sums"), k.mul(first, _ROWS)
            with k.loop("at", 0, _LINES * _ROWS, unroll="full") as at:
                k.store(own, at, k.const(0, F32))
            with k.loop("term", 0, terms[0]) as term, k.loop("i", 0, _LINES, unroll="full") as i:
                line = k.prim("min", k.add(first, i), k.prim("sub", lines[0], 1), name="line")
                scalar = k.load(scalars, k.add(k.mul(line, lines[1]), k.mul(term, terms[1])), name="factor")
                with k.loop("r", 0, _ROWS, unroll="full") as r:
                    at, vector = k.add(k.mul(i, _ROWS), r), k.load(vectors, k.add(k.mul(term, _ROWS), r))
                    k.store(own, at, k.prim("mul_add", scalar, vector, k.load(own, at), attr=SUMMED))
            with k.loop("at", 0, _LINES * _ROWS, unroll="full") as at:
                total, place = k.load(own, at), k.add(start, at)
                k.store(to, place, k.prim("add", k.load(to, place), total) if adds else total)

    def _panel(self, factor: Factor, down: Span, across: Span) -> Value:
        return packed(self.code, factor.value, down, across, across is self.rows, F32)

    @contextmanager
    def _items(self, is_masked: bool) -> Iterator[tuple[Value, Value]]:
        """A loop over the results of the first products. Unless `is_masked`, the masks are known to hold."""
        code, k = self.code, self.k
        with (
            code.over(self.keys, "key") as key,
            code.padded(self.rows, "r") as (r, _),
            code.scope({} if is_masked else self.masks.known()),
        ):
            at = k.add(k.mul(key, _ROWS), r, name="at")
            for first, scores in self.scores.items():
                first.define(code, k.load(scores, at))
            yield r, at

    def _store(self) -> None:
        code, k, matrices, second = self.code, self.k, self.chain.matrices, self.chain.second
        with code.over(self.rows, "r") as r:
            for fold, each in self.folds.items():
                each.define(each.load(self.running[fold], r))
            with code.over(code.span(self.column), "column") as column:
                if second:
                    second.define(code, k.load(self.total, k.add(k.mul(column, _ROWS), r)))
                code.write_all(code.job.writes, matrices.nest.elements, matrices.offset(code))
