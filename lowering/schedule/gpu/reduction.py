"""Writes a kernel for rows and their folds, in any layout of the two axes.

| The layout | gives |
| --- | --- |
| threads along x share a row | row folds, finished by shuffles; with one row, a fold of a whole array |
| threads along y share a row | column folds: neighbouring rows are neighbours in memory, and make the vectors |
| the row's elements are on registers | a row that is read once, however many passes it takes |
| they are on blocks too | a split fold |
| the rows are on a loop | room to keep folds down the columns |
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

from ikun.lowering.analysis.forms import is_long_fold, is_loop
from ikun.lowering.analysis.offsets import unflatten, volume
from ikun.lowering.choice.layout import Layout, Level
from ikun.lowering.kernel.builder import Operand, Unroll, scalar_of
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.domain import Domain, opened
from ikun.lowering.schedule.analysis.rows import Output, Pass, Rows, row_values
from ikun.lowering.schedule.codegen.batches import add_batch
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.register_cache import RegisterCache
from ikun.lowering.schedule.codegen.scalar_codegen import Result, View
from ikun.lowering.schedule.codegen.spans import Spans
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.codegen.vector_access import Packs, Sink, Strip
from ikun.lowering.schedule.gpu.split_reduction import Partials, Relay
from ikun.lowering.schedule.gpu.threads import THREADS, Threads, between_ends, stride_over, strided
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import U32

ROW, COLUMN = 0, 1
MOST_LANES = 512
STAGE_ELEMENTS = 4096
UNROLL = 4  # loads in flight, for a thread that streams a row
_ZERO = Polynomial.constant(0)


class _Vector(NamedTuple):
    first: Value
    packs: Packs
    slot: Operand = 0  # its place in `packs`, and among the row's registers


Vectors = Callable[[], AbstractContextManager[_Vector]]
"""Loops over those that a thread has loaded together."""

Take = Callable[[Value, bool], None]
"""Uses an element, given its place among the row's registers and whether it comes after all that were taken."""


class Reduction(ThreadCodegen):
    def __init__(self, rows: Rows, layouts: Sequence[Layout], suffix: str = "", stages: Sequence[Node] = ()) -> None:
        """`stages` are Pipes that the threads of a row fill together, in shared memory."""
        super().__init__(k := KernelWriter(rows.job, suffix), rows.roots)
        self.rows, self._stages, self._later = rows, stages, rows.passes
        self._row_axis, column = layouts[0].axes
        self.along, self._is_held = column.has(Level.THREAD_X), not column.has(Level.LOOP)
        self._is_chunked = column.has(Level.REGISTER)
        self._sharing = Level.THREAD_X if self.along else Level.THREAD_Y
        names = {Level.THREAD_X: "lanes", Level.THREAD_Y: "rows_per_block"}
        names = names if self.along else {Level.THREAD_X: "block_width", Level.THREAD_Y: "block_height"}
        names |= {Level.BLOCK_Y: "splits"} | ({Level.BLOCK_X: "blocks"} if rows.down else {})
        self.threads = threads = Threads(k, layouts, names)
        self.lane, self.lanes = threads.digit(COLUMN, self._sharing), threads.parts(COLUMN, self._sharing)
        self._own_rows = threads.parts(ROW, Level.REGISTER if self.along else Level.VECTOR)
        self._has_one_row = k.number(self._own_rows) == 1
        self._most_threads = MOST_LANES if self.along or self._is_held else THREADS
        self._own: Value | None = None  # which of a thread's rows is bound, if it has several
        self._live: Value | None = None
        self._cache: RegisterCache | None = None
        self._cooperating, self._folded = True, set[Node]()
        self._partials: Partials | None = None
        splits = threads.count(Level.BLOCK_Y)
        self._relay = Relay(k, rows.count, splits) if splits != 1 and len(self._later) > 1 else None

    def write_kernel(self, comment: str) -> None:
        k, rows, threads = self.k, self.rows, self.threads
        k.narrowing.extent_fits(rows.var.extent)
        self._row_count = self.index(rows.var.extent)
        if rows.down:
            self._with_column_folds(rows.down)
        else:
            self._take_rows(threads.first(ROW) if rows.extents else k.const(0))
        # Empty rows need none of their folds, so those must not get to fail.
        may_be_idle = not rows.scalars and not rows.down and not all(map(self.placement.safe, rows.roots))
        lengths = (self.host.size(var.extent) for var in rows.vectors)
        has_work = h.call("lt", 0, h.largest(*lengths)) if may_be_idle else 1
        # Unless it is told that one block will do, the compiler spills to fit more of them.
        configs = threads.configs(self._most_threads, has_work, blocks=int(bool(self._relay)))
        launch = partial(k.launch, f"Computes {rows.job.targets}: {comment}.", configs)
        self._relay.launch(launch) if self._relay else launch()
        if self._partials:
            self._partials.finish()

    def _take_rows(self, first: Value) -> None:
        k, rows = self.k, self.rows
        if self._row_axis.parts(Level.VECTOR, Level.REGISTER, Level.THREAD_X, Level.THREAD_Y) != 1:
            if rows.is_uniform:
                k.comment("Threads past the last row repeat it, since all must take part in its folds.")
                self._live, first.name = k.prim("lt", first, self._row_count, name="live"), "slot"
                first = k.prim("min", first, k.prim("sub", self._row_count, 1 if self.along else self._own_rows))
            else:
                k.leave_if(k.prim("ge", first, self._row_count))
        self._first = first
        first.name = "row" if rows.extents else ""
        for stand_in, length in rows.lengths.items():
            with self.scope({rows.var: first}):
                rounds = self.value(length)
            self.define(stand_in, rounds)
        with self.scope({rows.var: first} if self._has_one_row else {}):
            if self._is_held:
                count = k.mul(self.threads.parts(COLUMN, Level.REGISTER), self._width)
                self._cache = RegisterCache(self, self._later[0].var, count)
            if self._has_one_row:
                self.evaluate(rows.indices)
                loops = [node for node in rows.nodes if is_loop(node) and not node.shape]
                self.evaluate(
                    [*filter(rows.is_sure, [*loops, *self._stages]), *([] if rows.is_uniform else rows.elements)]
                )
            for each in [] if self._has_one_row else list(self._later):
                self.fold_together(each.folds) if each.folds else None
            with self.when(self._live):
                self._write_scalars()
                for each in list(self._later):
                    if not each.folds:
                        k.origins = rows.job.origins
                        is_crossed = bool(rows.down) and rows.crossed[0] in each.roots
                        self._sweep(each, self._fold_down if is_crossed else lambda *_: None)

    @property
    def _width(self) -> Value:
        return self.k.constant("WIDTH") if self.threads.width > 1 else self.k.const(1)

    @contextmanager
    def _each_row(self) -> Iterator[Value | None]:
        """Binds each of the thread's rows in turn, and yields its number, if there are several."""
        k, outer = self.k, self._own
        if self._has_one_row:
            yield None
            return
        with k.loop("r" if self.along else "v", 0, self._own_rows, unroll="full") as self._own:
            row = k.add(self._first, self._own)
            with self.scope(
                {self.rows.var: k.prim("min", row, k.prim("sub", self._row_count, 1)) if self.along else row}
            ):
                yield self._own
        self._own = outer

    def fold_together(self, folds: Sequence[Node]) -> None:
        if not self._cooperating or not is_long_fold(folds[0]):
            super().fold_together(folds)
            return
        each = self.rows.folding(folds)
        together = Folds(self, folds, each.var, merges=self.rows.merges)
        totals = together.variables() if self._has_one_row else together.locals(self._own_rows)
        if not self._has_one_row:
            with self._each_row() as own:
                together.store(totals, own, together.neutral())

        def take(_: Value, in_order: bool) -> None:
            together.accumulate(totals, together.element(), self._own, in_order)

        def sweep() -> None:
            with self.invariants(folds) if self._has_one_row and not (self._is_held or each.outputs) else nullcontext():
                self._sweep(each, take, partial(self._fold_at_once, together, totals))

        if self._relay:
            total = self._relay.fold(together, totals, self._first, sweep)
        else:
            sweep()
            total = self._across_threads(together, totals)
            if self.threads.count(Level.BLOCK_Y) != 1:
                together.store(totals, None, total)
                total = []
                self._across_blocks(together, totals)
        if self._has_one_row:
            together.define(total or together.load(totals))
        else:
            self.readers |= {fold: partial(self._result, together, totals, fold) for fold in folds}

    def _result(self, folds: Folds, totals: Values, fold: Node) -> Result:
        results = folds.finish(folds.load(totals, self._own))[folds.nodes.index(fold)]
        return results[0] if fold.op == "reduce" else tuple(results)

    def _across_threads(self, folds: Folds, totals: Values) -> Values:
        """The fold of a thread's one row along x. Any other is left in `totals`."""
        if self.along and self._has_one_row:
            return folds.across_block(totals, self.lane, self.lanes)
        if self.along:
            with self._each_row() as own:
                total = folds.variables(folds.load(totals, own), "own_{}")
                folds.store(totals, own, folds.across_lanes(total, self.lane, self.lanes))
        elif self.k.number(self.lanes) != 1:
            folds.down_block(totals, self._each_row, self._most_threads * self.threads.width, for_all=bool(self._later))
        return []

    def _across_blocks(self, folds: Folds, totals: Values) -> None:
        k, splits = self.k, self.threads.count(Level.BLOCK_Y)
        partials = Partials(folds, self.rows, splits)
        with self.when(k.prim("gt", k.place("grid_size", 1), 1)):
            if self.along and self.host.target.blocks_cooperate:
                partials.finish_in_last_block(totals, self._first, self.lanes)
                return
            with self.when(self._live), self.when(k.prim("eq", self.lane, 0)), self._each_row() as own:
                partials.store(k.add(self._first, own or 0), folds.load(totals, own))
            k.do("return")
        self._partials = partials

    def _with_column_folds(self, down: Domain) -> None:
        """A group of threads takes row after row. Each always has the same columns, and keeps their folds."""
        k, threads = self.k, self.threads
        self._down = folds = Folds(self, down.folds)
        size = k.mul(threads.parts(COLUMN, Level.REGISTER), self._width)
        self._column_totals = totals = folds.locals(size, "column_{}")
        with k.loop("v", 0, size, unroll="full") as place:
            folds.store(totals, place, folds.neutral())
        group, own = threads.first(ROW, name="group"), threads.digit(ROW, Level.THREAD_Y)
        with k.loop("first_row", k.prim("sub", group, own), self._row_count, threads.step(ROW)) as first:
            self._take_rows(k.add(first, own))
            k.do("barrier")
        groups = h.product(threads.count(Level.BLOCK_X), threads.count(Level.THREAD_Y))
        self._partials = Partials(folds, down, groups, always=True)
        with (
            threads.chunks(self, COLUMN, "j", self.index(down.var.extent)) as (first, slot),
            k.loop("v", 0, self._width, unroll="full") as v,
        ):
            self._partials.store(k.add(first, v), folds.load(totals, k.add(slot, v)), group)

    def _fold_down(self, place: Value, _: bool) -> None:
        self.evaluate(self.rows.crossed)
        values = [self.k.cast(self.raw(node), part.dtype) for node, part in zip(self.rows.crossed, self._down.parts)]
        self._down.accumulate(self._column_totals, values, place)

    def _write_scalars(self) -> None:
        k, rows = self.k, self.rows
        if not rows.scalars:
            return
        writes, self._cooperating = [output.write for output in rows.scalars], False
        with self.when(k.prim("eq", k.add(self.lane, k.place("block_index", 1) if self._relay else 0), 0)):
            if self.along or self._has_one_row:
                with self._each_row() as own, self.when(own and k.prim("lt", k.add(self._first, own), self._row_count)):
                    self.write_all(writes, rows.elements, k.add(self._first, own or 0))
            else:
                strip = self._strip(Pass(rows.var, rows.elements, (), rows.scalars))
                self._one_vector(strip, _Vector(self._first, strip.fetch(self._first)), rows.scalars)
        self._cooperating = True

    def _strip(self, each: Pass) -> Strip:
        """Also finds which outputs are adjacent along the vector."""
        rows, var, width = self.rows, each.var if self.along else self.rows.var, self.threads.width
        given = {*self.readers, *(self._cache.arrays if self._cache else ())}
        width = width if not self.along or rows.is_in_vectors(each) else 1
        strip = Strip(self, var, each.roots, given)
        phase = peeled_phase(rows, each, width) if self.along and not self._is_held else None
        roots = each.roots if width > 1 or self._is_chunked else []
        around = frozenset([each.var] if not self.along and rows.is_brief(each.var) else [])
        spans = Spans(self.host, var, roots, given.__contains__, width, width > 1, phase or _ZERO, around)
        self._scattered = [out.write for out in each.outputs if not spans.contiguous(out.write.node, out.indices)]
        is_level = spans.rely([], rows.lengths.values())  # the ragged rows of one vector must be equally long
        strip.use(spans)
        self.k.aligned += [] if is_level else [0]
        if phase is None:
            strip.require_whole()
        return strip

    def _sweep(self, each: Pass, take: Take, at_once: Callable[[Strip, Vectors], bool] | None = None) -> None:
        """One pass over the row. `at_once` may take the vectors that were loaded together, and says whether it did."""
        k, rows, var, self._cooperating = self.k, self.rows, each.var, False
        self._folded.update(each.folds)
        self._later = [
            other
            for other in self._later
            if (not self._folded.issuperset(other.folds) if other.folds else other.outputs is not each.outputs)
        ]
        self._hoist(each)
        strip, in_order = self._strip(each), not rows.commutes(each)

        def use(vectors: Vectors) -> None:
            if not (at_once and not each.outputs and at_once(strip, vectors)):
                with vectors() as vector:
                    self._one_vector(strip, vector, each.outputs, take)

        def step(index: Value) -> None:
            with self._each_row() if self.along else self.scope({var: index}):
                first = index if self.along else self._first
                vector = _Vector(first, strip.fetch(first))
                use(lambda: nullcontext(vector))

        def one(at: Value) -> None:
            with self._each_row():
                take(at, in_order)
                for write, indices, value in each.outputs:
                    target = self.stored(write.target, write.node.shape, write=True)
                    k.store(target.pointer, self.offset(write.node, indices), self.raw(value), target.field)

        count = self.index(var.extent) if k.narrowing.extent_fits(var.extent) else self.value(var.extent)
        if not self.along:
            strip.divide_once(self._first)
        worker = k.add(k.mul(self.threads.digit(COLUMN, Level.BLOCK_Y), self.lanes), self.lane)
        workers = k.mul(self.threads.parts(COLUMN, Level.BLOCK_Y), self.lanes)
        with self.when(self._live if each.folds and each.outputs else None):
            if self.along and rows.is_tiny(each):
                with strided(k, "j", count, worker, workers, in_order=False, unroll=1) as at, self.scope({var: at}):
                    one(at)
            elif self._is_held:
                use(self._in_chunks(each, strip, count))
            elif self._is_chunked:
                ends = between_ends(strip, worker, workers, in_order, one) if self.along else None
                with ends or nullcontext((k.const(0), count)) as (head, whole):
                    end = k.add(head, whole, name="end")
                    stop = k.prim("sub", end, self.threads.first(COLUMN), name="stop")  # so a first chunk is inside
                    with k.loop("start", k.cast(head, scalar_of(count)), stop, self.threads.step(COLUMN)) as start:
                        use(self._in_chunks(each, strip, end, start))
            elif self.along:
                stride_over(strip, worker, workers, in_order, self._unrolling(strip, var), step, one)
            else:
                unroll = self._unrolling(strip, var)
                with strided(k, "k", count, worker, workers, in_order=in_order, unroll=unroll) as at:
                    step(at)
        self._cooperating = True

    def _unrolling(self, strip: Strip, var: Node) -> Unroll:
        if asked := self.rows.job.hint("unrolled", range(1, 65)):
            return asked
        if not self.along and self.rows.is_brief(var):
            return "full"
        return UNROLL if strip.is_light and (self._has_one_row or not self.along) else None

    def _fold_at_once(self, folds: Folds, totals: Values, strip: Strip, vectors: Vectors) -> bool:
        if folds.merges.keys().isdisjoint(folds.nodes) or not self._is_chunked:
            if not self.along or self._is_held or not (factors := strip.byte_factors(folds)):
                return False
            with vectors() as (_, packs, slot):
                words = (each for load in factors for each in (packs[load], slot))
                total = self.k.make("udot", U32, *words, strip.lanes_count, self.k.load(totals[0], self._own))
                self.k.store(totals[0], self._own, total)
            return True

        @contextmanager
        def elements() -> Iterator[None]:
            with vectors() as (first, packs, slot):
                # Across rows, a vector has one element of the row that is bound.
                own = partial(strip.readers, packs, slot, self._own or self.k.const(0))
                with strip.lanes(first, packs, slot) if self.along else self.reading(own()):
                    yield

        with self._each_row():
            add_batch(folds, totals, self._own, elements)
        return True

    def _in_chunks(self, each: Pass, strip: Strip, count: Value, start: Operand = 0) -> Vectors:
        """Loads a thread's chunks before any is used."""

        @contextmanager
        def each_strip() -> Iterator[tuple[Value, Value]]:
            with (
                self.threads.chunks(self, COLUMN, "j", count, start, is_long=bool(self.rows.one_pass)) as (index, slot),
                self.scope({} if self.along else {each.var: index}),
            ):
                yield index if self.along else self._first, slot

        is_far = partial(self.rows.is_far, each)

        @contextmanager
        def vectors() -> Iterator[_Vector]:
            with each_strip() as (first, slot):
                strip.fetch(first, packs, slot, only=lambda load: not is_far(load))
                yield _Vector(first, packs, slot)

        packs = strip.prefetch(self.threads.parts(COLUMN, Level.REGISTER), each_strip, is_far)
        if self._cache:
            whole = {load: array for load, array in packs.items() if load in strip.vectors or load not in strip.loads}
            self._cache.plan(each.roots, [root for later in self._later for root in later.roots], whole)
        return vectors

    def _one_vector(self, strip: Strip, vector: _Vector, outputs: Sequence[Output], take: Take | None = None) -> None:
        (first, packs, slot), k, outer, cache = vector, self.k, self._own, self._cache if take else None
        alike = {(out.write.node.shape, out.indices): out for out in outputs}
        groups = [[out for out in outputs if (out.write.node.shape, out.indices) == key] for key in alike]
        sinks = [Sink(strip, [out.write for out in group], self._scattered) for group in groups]
        with self.scope({strip.var: first}):
            starts = [self.offset(out.write.node, out.indices) for out in alike.values()]
        with strip.lanes(first, packs, slot):
            place = k.add(slot, strip.lane)
            self._own = outer if self.along or self._has_one_row else strip.lane
            if cache:
                cache.recall(place)
            self.evaluate(out.element for out in outputs)
            for group, sink, start in zip(groups, sinks, starts):
                apart = (
                    self.offset(group[0].write.node, group[0].indices) if group[0].write in self._scattered else None
                )
                sink.put(start, strip.lane, [self.raw(out.element) for out in group], apart)
            if take:
                take(place, True)
            if cache:
                cache.keep(place)
        self._own = outer
        for sink, start in zip(sinks, starts):
            sink.flush(start)

    def _hoist(self, each: Pass) -> None:
        """Computes before a pass what it needs of the row as a whole."""
        nodes = row_values(self.placement, each, self.has, self._has_one_row)
        if self._has_one_row:
            self.evaluate(nodes)
            return
        arrays = {
            node: self.k.local(node.dtype.working, self._own_rows, node.label or f"row_{node.op}") for node in nodes
        }
        if arrays:
            with self._each_row() as own:
                self.evaluate(nodes)
                for node, array in arrays.items():
                    self.k.store(array, own, self.value(node))
        self.readers |= {
            node: partial(lambda array: self.k.load(array, self._own), array) for node, array in arrays.items()
        }

    def home_of(self, node: Node) -> int | None:
        return None if self._cooperating else super().home_of(node)

    def compute_in_memory(self, node: Node) -> Result:
        mark = next((stage.attr for stage in self._stages if stage.args[0] is node), None)
        if not (self._cooperating and mark):
            cooperating, self._cooperating = self._cooperating, self._cooperating and node.op != "while"
            result = super().compute_in_memory(node)
            self._cooperating = cooperating
            return result
        b, k = self.host.b, self.k
        var = self.rows.column(volume(b, node.shape))
        stage = k.shared(node.dtype.working, STAGE_ELEMENTS // len(self._stages), str(mark.setting or "stage"))
        element = opened(self.host, node, unflatten(b, var, node.shape))
        self._sweep(Pass(var, [element]), lambda *_: k.store(stage, self.index(var), self.raw(element)))
        k.do("barrier")
        return View(stage, k.const(0))


def peeled_phase(rows: Rows, each: Pass, width: int) -> Polynomial | None:
    """Where a streamed pass starts in its arrays, if it takes the elements at a row's ends one by one.

    Rows of any length then get wide accesses. That pays for its code only with types of under four bytes. Both
    ends come last, which only folds in any order allow.
    """
    if not rows.extents:
        return _ZERO
    phase = rows.phase(each) if width > 4 and rows.commutes(each) else None
    return None if phase is None else Polynomial({atoms: n for atoms, n in phase.terms.items() if n % width})
