"""Loops written so that a C++ compiler vectorises them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial, reduce

from ikun.lowering.analysis.forms import evaluated, is_loop, streamed_scan, within
from ikun.lowering.kernel.builder import Operand, Unroll, scalar_of
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.domain import opened
from ikun.lowering.schedule.analysis.interior import Interior, interior_of
from ikun.lowering.schedule.codegen.kernel_writer import Job, KernelWriter
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.scalar_codegen import View
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen, is_unbounded
from ikun.lowering.schedule.cpu.work import is_brief
from ikun.lowering.trace import Rule
from ikun.model.ir.node import Fault, Node
from ikun.model.ir.scalars import BOOL, F64, I32, I64, U32

Body = Callable[[Value, Sequence[Node]], None]
"""Writes one round of a loop, given its counter and what stands for the loop's roots there."""
Run = Callable[[Operand, Operand, Sequence[Node]], None]
"""Writes the loop between two counters, for those roots."""
Sweep = Callable[[Run, Operand, Operand, Sequence[Node]], tuple[Value, Value]]
"""Writes most of such a loop in a way of its own. Gives the counters between which it has done so."""

WIDTHS = (1, 2, 4, 8, 16, 32, 64)
_INTERLEAVED = (1, 2, 4, 8, 16)  # the factors by which Clang unrolls a loop of vectors
_SHORT_RUN = 8
TILES = range(1, 1 << 20)
_DIVISIONS, _EXACT_IN_DOUBLE = ("div", "floordiv", "mod", "quotient", "remainder"), 1 << 52
_INTERIOR = Rule("peel edges", "Away from the edges, clamps and range checks do nothing, so that loop has none.")


class VectorLoops(ThreadCodegen):
    def __init__(self, job: Job, roots: Sequence[Node], suffix: str = "") -> None:
        super().__init__(k := KernelWriter(job, suffix), roots)
        self.job = job
        self.nesting = 0  # how many of `each`'s loops are open
        self._lanes: set[Node] = set()  # the variables that differ between the lanes of the innermost
        self._fault = k.variable(k.const(U32.highest, U32), "fault") if any(root.fallible for root in roots) else None
        self._traps = 0

    def trap(self, fault: Fault) -> None:
        """Notes the fault for the end of the task: a store to the status would keep the loop from vectorising."""
        if self._fault is None:
            super().trap(fault)
            return
        k, self._traps = self.k, self._traps + 1
        k.store(self._fault, None, k.prim("min", k.load(self._fault), k.const(self.host.fault_code(fault), U32)))
        if self.failed:
            k.store(self.failed, None, k.const(True, BOOL))

    def _primitive(self, node: Node) -> Value:
        """No processor divides vectors of integers, but doubles give the same results for all but the largest."""
        if node.op not in _DIVISIONS or not node.dtype.is_integer or node.args[1].op == "const":
            return super()._primitive(node)
        dividends = self.ranges.interval(node.args[0])
        if node.free.isdisjoint(self._lanes) or max(-dividends.low, dividends.high) >= _EXACT_IN_DOUBLE:
            return super()._primitive(node)
        k, (dividend, divisor) = self.k, map(self.value, node.args)
        ratio = k.prim("truediv", k.cast(dividend, F64), k.cast(divisor, F64))
        # Through a wider type, so that the one quotient that does not fit wraps.
        wide = I32 if max(-dividends.low, dividends.high) <= I32.highest else I64
        rounded = k.prim("floor", ratio) if node.op in ("floordiv", "mod") else ratio
        result = k.cast(k.cast(rounded, wide), node.dtype)
        if node.op in ("mod", "remainder"):
            result = k.prim("sub", dividend, k.prim("mul", result, divisor))
        zero, is_proven = k.const(0, node.dtype), node.op in ("quotient", "remainder")
        return result if is_proven else k.prim("select", k.prim("eq", divisor, zero), zero, result)

    def length(self, var: Node) -> Value:
        return self.index(var.extent) if self.k.narrowing.extent_fits(var.extent) else self.value(var.extent)

    @contextmanager
    def in_order(self, var: Node, loops: Sequence[Node], start: Operand, stop: Operand) -> Iterator[None]:
        """The rounds of `loops`, with `var` bound. If they could be as good as endless, a fault ends them."""
        if self.failed and any(is_unbounded(self.host, loop) for loop in loops):
            with self._rounds_until(var, self.failed):
                yield
            return
        with self.k.loop("k", start, stop) as at, self.scope({var: at}):
            yield

    def unrolling(self, loops: Sequence[Node]) -> int | None:
        """A brief loop is written out, so that the one round it can vectorise."""
        brief = all(is_brief(self.host, loop) for loop in loops)
        return super().unrolling(loops) or (loops[0].args[0].extent.attr if brief else None) or None

    def pragma(self, default: Unroll = None) -> Unroll:
        """The attribute of a loop over elements: the user's hints, if they have any."""
        width = self.job.hint("vectorized", WIDTHS)
        rounds = self.job.hint("unrolled", _INTERLEAVED if width else range(1, 65))
        if not width and not rounds:
            return default
        if not width and rounds not in _INTERLEAVED:
            return rounds
        return " ".join(["simd", *([str(width)] if width else []), *([f"x{rounds}"] if rounds else [])])

    def hoisted(self, var: Node, roots: Sequence[Node], varying: Collection[Node] = ()) -> AbstractContextManager[None]:
        """Evaluates first what every round over `var` would. A map inside it may be empty, and then needs nothing."""
        work = (
            self.repeated_work(self.host.b.tabulate([var], root), self.has, root.op != "tabulate") for root in roots
        )
        return self.ahead([node for nodes in work for node in nodes if node.free.isdisjoint(varying)], [var])

    def each(
        self,
        var: Node,
        start: Operand,
        stop: Operand,
        roots: Sequence[Node],
        body: Body,
        *,
        name: str = "j",
        base: Operand = 0,
        varying: Collection[Node] = (),
        known: Collection[Node] = (),
        pragma: Unroll = None,
        tile: int | None = None,
        sweep: Sweep | None = None,
    ) -> None:
        """Runs `body` for each counter from `start` to `stop`, in any order, with `var` at `base` plus the counter.

        `body` binds the states in `varying`, and defines the nodes in `known`. What no round changes is done first.
        """
        k, innermost = self.k, not any(root.shape for root in roots)

        def round_at(counter: Value, nodes: Sequence[Node]) -> None:
            self.nesting += 1
            outer, self._lanes = self._lanes, {var, *varying} if innermost else set()
            with self.scope({var: k.add(base, counter, name="column")}), self._own_fault(nodes):
                body(counter, nodes)
            self.nesting, self._lanes = self.nesting - 1, outer

        def run(first: Operand, last: Operand, nodes: Sequence[Node], is_thin: bool = False) -> None:
            with k.loop(name, first, last, unroll="scalar" if is_thin else pragma) as counter:
                round_at(counter, nodes)

        def edges(low: Value, high: Value, inner: Interior | None) -> None:
            k.comment("The edges, before that and after it.")
            skipped, is_thin = k.prim("sub", high, low, name="skipped"), not inner or inner.is_most
            before, after = (bool(inner.starts), bool(inner.stops)) if inner and not sweep else (True, True)
            if is_thin and before and after:
                with k.loop("edge", start, k.prim("sub", stop, skipped), unroll="scalar") as edge:
                    beyond = k.add(edge, skipped)
                    same = k.cast(edge, scalar_of(beyond))
                    round_at(k.prim("select", k.prim("lt", edge, low), same, beyond, name=name), roots)
                return
            for first, last, is_there in (start, low, before), (high, stop, after):
                if is_there:
                    run(first, last, roots, is_thin)

        with self.hoisted(var, roots, varying), self.tiles(start, stop, tile) as (start, stop):
            traps = self._traps
            if inner := interior_of(self.host, self.has, var, roots, varying, known) if innermost else None:
                self.host.log.fired(_INTERIOR, k.origins)
            low, high = self._bounds(inner, start, stop, base) if inner else (k.add(start), k.add(stop))
            if sweep:
                low, high = sweep(run, low, high, inner.roots if inner else roots)
            else:
                run(low, high, inner.roots if inner else roots)
            if inner or sweep:
                edges(low, high, inner)
            if self.failed and self._fault and self._traps > traps:
                k.store(self.failed, None, k.prim("ne", k.load(self._fault), k.const(U32.highest, U32)))

    def _bounds(self, inner: Interior, start: Operand, stop: Operand, base: Operand) -> tuple[Value, Value]:
        """The counters between which the interior lies."""
        k = self.k

        def counter(bound: Node) -> Value:
            return self.raw(bound) if k.number(base) == 0 else k.prim("sub", self.raw(bound), base)

        low = k.add(start)
        if inner.starts:
            latest = reduce(partial(k.prim, "max"), map(counter, inner.starts))
            low = k.prim("max", k.prim("min", latest, stop), start, name="inner_start")
        earliest = reduce(partial(k.prim, "min"), map(counter, inner.stops), k.add(stop))
        return low, k.prim("max", earliest, low, name="inner_stop")

    @contextmanager
    def _own_fault(self, roots: Sequence[Node]) -> Iterator[None]:
        """Gives a round a fault of its own. What the loop carries is then one plain minimum, which vectorises."""
        k, outer, failed = self.k, self._fault, self.failed
        nodes = within(self.placement, evaluated(self.placement, roots, self.has)) if failed else ()
        if outer is None or any(is_unbounded(self.host, node) for node in nodes):
            yield
            return
        traps, self.failed = self._traps, None
        self._fault = own = k.variable(k.const(U32.highest, U32), "own_fault")
        yield
        self._fault, self.failed = outer, failed
        if self._traps > traps:
            k.store(outer, None, k.prim("min", k.load(outer), k.load(own)))

    @contextmanager
    def tiles(self, start: Operand, stop: Operand, size: int | None) -> Iterator[tuple[Operand, Operand]]:
        """Splits a run into tiles, if there is a `size`."""
        if size is None:
            yield start, stop
            return
        with self.k.loop("tile", start, stop, size) as first, self.scope():
            yield first, self.k.prim("min", self.k.add(first, size), stop, name="tile_end")

    @contextmanager
    def by_rows(self, start: Operand, stop: Operand, column: Node) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over the rows of a run, which may start and stop inside one. Gives a row and its part of the run."""
        k, length = self.k, self.k.prim("max", self.length(column), 1, name="length")
        with k.loop("row", k.prim("quotient", start, length), k.ceil_div(stop, length, name="end_row")) as row:
            first = k.prim("max", k.prim("sub", start, before := k.mul(row, length)), 0, name="first")
            yield row, first, k.prim("min", k.prim("sub", stop, before), length, name="last")

    @contextmanager
    def whole_steps(self, start: Operand, stop: Operand, size: int) -> Iterator[tuple[Value, Value]]:
        """A loop over the whole tiles in a run. Gives where each starts, and where the rest of the run does."""
        k = self.k
        count = k.prim("quotient", k.prim("max", k.prim("sub", stop, start), 0), size)
        with k.loop("tile", start, rest := k.add(start, k.mul(count, size), name="rest"), size) as first, self.scope():
            yield first, rest

    def element(self, folds: Folds, roots: Sequence[Node]) -> list[Value]:
        """The element of `folds`, computed as `roots`, which stand for their elements."""
        self.evaluate(roots)
        for element, root in zip(folds.elements, roots):
            if element is not root:
                self.define(element, self.raw(root))
        return folds.element()

    def write(self, node: Node, target: View, row: Operand = 0) -> None:
        if not self.is_plain_map(node):
            super().write(node, target, row)
            return
        k, var = self.k, self.host.b.var(node.shape[0])
        element = opened(self.host, node, [var])

        def write_at(_: Value, roots: Sequence[Node]) -> None:
            self.write(roots[0], target, k.add(k.mul(row, self.index(var.extent)), self.index(var)))

        self.each(var, 0, self.length(var), [element], write_at, pragma=None if element.shape else self.pragma())

    def scan_each(self, node: Node, each: Callable[[Value, Sequence[Value | View]], None]) -> None:
        if node.op != "prefix" or not node.dtype.is_float:
            super().scan_each(node, each)
            return
        folds = Folds(self, [node])
        with self.invariants([node]):
            self.scan_run(folds, folds.variables(folds.start()), 0, self.length(folds.var), each)

    def scan_run(
        self,
        folds: Folds,
        total: Values,
        start: Operand,
        stop: Operand,
        each: Callable[[Value, Values], None] | None = None,
        element: Callable[[], Values] | None = None,
    ) -> None:
        """Takes those elements into the variables `total`, in order, and calls `each` with the results so far.

        A slow step would wait for the last. So a few elements are scanned apart, while earlier ones are under way.
        """
        k, unroll = self.k, self.unrolling(folds.nodes)
        is_slow = not folds.commutative or any(part.dtype.is_float for part in folds.parts)
        has_loops = any(is_loop(node) for fold in folds.nodes for node in self.placement.body(fold).inside)

        def step(at: Value, own: Values) -> None:
            with self.scope({folds.var: at}):
                folds.accumulate(own, (element or folds.element)())
                if each:
                    so_far = folds.load(total)
                    each(at, so_far if own is total else folds.combine(so_far, folds.load(own), in_order=True))

        if is_slow and not unroll and not has_loops:
            with self.whole_steps(start, stop, _SHORT_RUN) as (first, start):
                own = folds.variables(name="{}_in_tile")
                with k.loop("j", 0, _SHORT_RUN, unroll="full") as at:
                    step(k.add(first, at), own)
                folds.accumulate(total, folds.load(own))
        with k.loop("i", start, stop, unroll=unroll) as at:
            step(at, total)

    def is_plain_map(self, node: Node) -> bool:
        """Whether `node` is a map whose elements can be computed in any order."""
        is_map = node.op == "tabulate" and not self.has(node)
        return is_map and not streamed_scan(self.placement, node.args[1:], node.args[0], self.has)
