"""Loops and arrays within one thread. Anything can be computed this way; the schedules use it for what they leave."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial, reduce
from math import prod

from ikun.lowering.analysis.cost import operations
from ikun.lowering.analysis.forms import (
    SHORT_LOOP,
    Known,
    evaluated,
    is_loop,
    is_parallel_fold,
    is_short,
    is_straight,
    needs_memory,
    results_of,
    streamed_scan,
    updates_in_place,
    within,
)
from ikun.lowering.analysis.placement import Need, round_variables
from ikun.lowering.analysis.ranges import counted
from ikun.lowering.kernel.builder import Operand, Unroll
from ikun.lowering.kernel.ir import INDEX, Region, Value
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, Write
from ikun.lowering.schedule.codegen.monoids import Folds
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder, UnfitError
from ikun.lowering.schedule.codegen.scalar_codegen import Result, ScalarCodegen, View
from ikun.lowering.schedule.codegen.thread_scratch import ThreadScratch
from ikun.lowering.schedule.codegen.thread_sort import sort_in_thread
from ikun.lowering.schedule.codegen.updates import Updates
from ikun.lowering.target import fits_locally
from ikun.model.ir.node import Loop, Node, Scatter
from ikun.model.ir.scalars import BOOL, I64, Scalar

_COUNTERS = "jklmpq"


def is_unbounded(host: PlanBuilder, loop: Node) -> bool:
    """Whether the rounds of `loop` may be far more than any array has elements."""
    return loop.op == "while" or (loop.op == "fold" and not host.placement.ranges.is_length(loop.args[0].extent))


def may_not_end(host: PlanBuilder, roots: Sequence[Node]) -> bool:
    """Whether such a loop here could go on after a trap."""
    fallible = [root for root in roots if root.fallible]
    nodes = list(within(host.placement, evaluated(host.placement, fallible, host.has)))
    return any(node.op == "trap" for node in nodes) and any(is_unbounded(host, node) for node in nodes)


def _at_most(size: Node) -> Node:
    return var.extent if (var := counted(size)) else size


class ThreadCodegen(ScalarCodegen):
    def __init__(self, frame: KernelWriter, roots: Sequence[Node]) -> None:
        """`roots` are what the kernel will evaluate."""
        super().__init__(frame)
        self.scratch: ThreadScratch | None = None
        self._open_loops, self._roots = 0, roots
        if may_not_end(self.host, roots):
            self.failed = frame.variable(frame.const(False, BOOL), "failed")

    @contextmanager
    def rounds(self, var: Node, start: Operand = 0, step: Operand = 1, unroll: Unroll = None) -> Iterator[Value]:
        """A loop with `var` bound."""
        extent = var.extent
        stop = self.index(extent) if self.k.narrowing.extent_fits(extent) else self.value(extent)
        if unroll is None and extent.op == "const" and extent.attr <= SHORT_LOOP and self.host.target.gpu:
            unroll = "full"
        name = _COUNTERS[self._open_loops % len(_COUNTERS)]
        self._open_loops += 1
        with self.k.loop(name, start, stop, step, unroll) as counter, self.scope({var: counter}):
            yield counter
        self._open_loops -= 1

    @contextmanager
    def _rounds_until(self, var: Node, failed: Value) -> Iterator[Value]:
        k, count = self.k, self.value(var.extent)
        turn = k.variable(k.const(0, I64), "round")
        with k.inside(Region()) as test:
            test.yields = [k.prim("and", k.prim("lt", k.load(turn), count), k.prim("not", k.load(failed)))]
        with k.inside(Region()) as body, self.scope({var: (at := k.load(turn))}):
            yield at
            k.store(turn, None, k.prim("add", at, k.const(1, I64)))
        k.repeat(test, body)

    def repeated_work(self, loop: Node, known: Known, sure: bool = True) -> list[Node]:
        """The loads and loops that each round of `loop` would repeat. If not `sure` of a round, only the safe ones."""
        placement, is_vector = self.placement, not self.host.target.gpu

        def is_work(node: Node) -> bool:
            """On a CPU, a branch or a division would also keep the loop from vectorising."""
            is_slow = is_vector and (node.op == "if" or operations(node) > 1)
            return is_slow or node.op == "index" or bool(node.shape) or is_loop(node)

        return [
            node
            for node, need in reversed(placement.body(loop).captured.items())
            if (sure and need is Need.ALWAYS) or placement.safe(node)
            if any(map(is_work, evaluated(placement, [node], known)))
        ]

    @contextmanager
    def ahead(self, nodes: Sequence[Node], variables: Sequence[Node]) -> Iterator[None]:
        """Evaluates `nodes` before the block, a loop over `variables`. If it has no round, they must not fail."""
        k, needs_round = self.k, not all(map(self.placement.safe, nodes))
        rounds = [k.prim("gt", self.value(var.extent), k.const(0, I64)) for var in variables if needs_round]
        with self.when(reduce(partial(k.prim, "and"), rounds) if rounds else None):
            self.evaluate(nodes)
            yield

    def invariants(self, loops: Sequence[Node]) -> AbstractContextManager[None]:
        """Evaluates first what every round of `loops` would."""
        variables = round_variables(loops[0])
        sure = all(var.extent.free <= loops[0].free for var in variables)
        return self.ahead([node for loop in loops for node in self.repeated_work(loop, self.has, sure)], variables)

    def unrolling(self, loops: Sequence[Node]) -> int | None:
        mark = self.k.job.hints.get("unrolled")
        if mark and any(mark.node in loop.origins for loop in loops):
            return self.k.job.hint("unrolled", range(1, 65))
        # Unrolling short loops within short loops multiplies out, and the compiler then takes seconds and spills.
        return 1 if self.host.target.gpu and is_short(loops[0]) and not is_straight(self.placement, loops[0]) else None

    def fold_together(self, folds: Sequence[Node]) -> None:
        together = Folds(self, folds)
        total = together.variables()
        unroll = self.unrolling(folds)
        # The compiler does not know that the first round of an extreme is a copy.
        is_peeled = self.host.target.gpu and not unroll and is_short(folds[0]) and all(map(_is_float_extreme, folds))
        with self.invariants(folds), self.rounds(together.var, unroll=unroll) as at:
            together.accumulate(total, together.element(), is_first=self.k.prim("eq", at, 0) if is_peeled else None)
        together.define(together.load(total))

    def memory(self, dtype: Scalar, shape: Sequence[Node], name: str) -> View:
        if fits_locally(shape):
            return View(self.k.local(dtype.working, max(prod(size.attr for size in shape), 1), name), self.k.const(0))
        if not self.scratch:
            raise UnfitError
        return self.scratch.take(self, dtype.working, shape, name)

    def on_first_need(self, node: Node, home: int) -> Result:
        k, parts = self.k, results_of(self.host.b, node)
        if not all(self.placement.safe(_at_most(size)) for part in parts for size in part.shape):
            return self._now(node)
        with self.back_in(home):
            pending = k.variable(k.const(True, BOOL), "pending")
            homes = [self._room_for(part) for part in parts]
        with self.when(k.load(pending)):
            self.define(node, self._now(node))
            for part, kept in zip(parts, homes):
                self.write(part, kept) if isinstance(kept, View) else k.store(kept, None, self.raw(part))
            k.store(pending, None, k.const(False, BOOL))
        results = tuple(kept if isinstance(kept, View) else k.load(kept) for kept in homes)
        return results[0] if parts == [node] else results

    def _now(self, node: Node) -> Result:
        if not is_parallel_fold(node):
            return self.compute_in_memory(node)
        self.fold_together([node])
        return self.result(node)

    def _room_for(self, node: Node) -> Value | View:
        name = node.label or "kept"
        if not node.shape:
            return self.k.variable(self.k.const(0, node.dtype.working), name)
        return self.memory(node.dtype, list(map(_at_most, node.shape)), name)

    def compute_in_memory(self, node: Node) -> Result:
        if node.op in ("fold", "while"):
            return self.carry(node)
        if node.op == "scan":
            return self._scan(node)
        if node.op == "mark":
            return self.result(node.args[0])
        if node.op == "sort":
            return self._sort(node)
        target = self.memory(node.dtype, node.shape, node.label or "items")
        self.write(node, target)
        return target

    def _sort(self, node: Node) -> View:
        """Defines both results, if the kernel may come to need the other."""
        nodes = within(self.placement, evaluated(self.placement, self._roots, self.host.has))
        wanted = node.attr.positions or any(each.op == "sort" and each.attr.positions for each in nodes)
        views = sort_in_thread(self, node, self.memory, wanted)
        for positions, view in zip((False, True), views):
            self.define(self.host.b.sort(node.attr._replace(positions=positions), *node.args), view)
        return views[int(node.attr.positions)]

    def write_all(self, writes: Sequence[Write], rows: Sequence[Node], row: Operand) -> None:
        """Stores `rows`, one for each of `writes`, as its row number `row`."""
        shared = evaluated(self.placement, rows, self.has)
        scalars = [
            node for node, need in shared.items() if need is Need.ALWAYS and is_loop(node) and not needs_memory(node)
        ]
        self.evaluate([*(node for node in rows if not node.shape), *(scalars if len(rows) > 1 else ())])
        for write, node in zip(writes, rows):
            self.write(node, self.stored(write.target, write.node.shape, write=True), row)

    def write(self, node: Node, target: View, row: Operand = 0) -> None:
        """Stores `node` as number `row` of the arrays of its shape that follow one another in `target`."""
        k = self.k
        k.origins = node.origins or k.origins
        if not node.shape:
            k.store(target.pointer, k.add(target.offset, row), self.raw(node), target.field)
        elif self.has(node) or node.op in ("index", "part", "mark", "sort"):
            self._copy(node.shape, self.view(node), target, row)
        elif node.op == "tabulate" and (found := streamed_scan(self.placement, node.args[1:], node.args[0], self.has)):
            self._write_scanned(node, *found, target, row)
        elif node.op == "tabulate":
            with self.invariants([node]), self.rounds(node.args[0], unroll=self.unrolling([node])) as at:
                self.write(node.args[1], target, self._row(row, node, at))
        elif node.op == "stack":
            self.evaluate(item for item in node.args if not item.shape)
            for position, item in enumerate(node.args):
                self.write(item, target, self._row(row, node, position))
        elif node.op in ("if", "guard"):
            self._write_choice(node, target, row)
        elif node.op == "trap":
            self.trap(node.attr)
            self._clear(node, target, row)
        elif node.op == "prefix":
            self.scan_each(node, lambda at, values: self._put(target, self._row(row, node, at), values[0]))
        elif node.op == "positions":
            kept = k.variable(k.const(0, INDEX), "kept")
            with self.invariants([node]), self.rounds(node.args[0]) as at, self.when(self.value(node.args[1])):
                self._put(target, self._row(row, node, k.load(kept)), at)
                k.store(kept, None, k.add(k.load(kept), 1))
        else:
            update = Scatter.of(node)
            self.write(update.base, target, row)
            self._scatter(
                update, update.vars, target._replace(offset=k.add(target.offset, k.mul(row, self._count(node.shape))))
            )

    def _write_scanned(self, node: Node, scan: Node, reads: Mapping[Node, int], target: View, row: Operand) -> None:
        """Each element is used as the scan gives it, so the scan needs no memory."""
        var, body = node.args

        def use(at: Value, states: Sequence[Value | View]) -> None:
            with self.scope({var: at, **{read: states[which] for read, which in reads.items()}}):
                self.write(body, target, self._row(row, node, at))

        others = evaluated(self.placement, [body], lambda inner: inner in reads or self.has(inner))
        loops = [inner for inner in [*others, *self.placement.body(scan).captured] if var not in inner.free]
        self.evaluate(inner for inner in loops if is_loop(inner) and self.placement.safe(inner))
        self.scan_each(scan, use)

    def _put(self, target: View, at: Value, value: Value | View) -> None:
        assert isinstance(value, Value)
        self.k.store(target.pointer, self.k.add(target.offset, at), value, target.field)

    def _row(self, row: Operand, array: Node, at: Operand) -> Value:
        at = self.k.cast(at, INDEX) if isinstance(at, Value) and at.type is I64 else at
        return self.k.add(0 if self.k.number(row) == 0 else self.k.mul(row, self.index(array.shape[0])), at)

    def _count(self, shape: Sequence[Node]) -> Value:
        return self.k.mul(*map(self.index, shape))

    def _fill(self, shape: Sequence[Node], target: View, row: Operand, element: Callable[[Value], Value]) -> None:
        k, count = self.k, self._count(shape)
        with k.loop("at", 0, count, unroll="full" if fits_locally(shape) else None) as at:
            self._put(target, k.add(k.mul(row, count), at), element(at))

    def _clear(self, node: Node, target: View, row: Operand) -> None:
        self._fill(node.shape, target, row, lambda _: self.k.const(0, node.dtype.working))

    def _copy(self, shape: Sequence[Node], source: View, target: View, row: Operand = 0) -> None:
        self._fill(
            shape, target, row, lambda at: self.k.load(source.pointer, self.k.add(source.offset, at), source.field)
        )

    def _write_choice(self, node: Node, target: View, row: Operand) -> None:
        cond, then, otherwise = node.args[0], Region(), Region()
        test = self.value(cond)
        with self.arm(then, cond, True):
            self.write(node.args[1], target, row)
        with self.arm(otherwise, cond, False):
            if node.op == "if":
                self.write(node.args[2], target, row)
            else:
                self._clear(node, target, row)
        self.k.branch(test, then, otherwise)

    def _scatter(self, update: Scatter, variables: Sequence[Node], target: View) -> None:
        if variables:
            with self.rounds(variables[0]):
                self._scatter(update, variables[1:], target)
            return
        with self.valid(update):
            self.combine_into(
                target, self.offset(update.base, update.indices), self.value(update.value), update.combine
            )

    @contextmanager
    def valid(self, update: Scatter) -> Iterator[None]:
        """The block runs if the update is to be made, with its value and indices evaluated."""
        test = self.value(update.valid)
        with self.when(None if self.k.number(test) else test):
            self.evaluate([update.value, *update.indices])
            yield

    def scan_each(self, node: Node, each: Callable[[Value, Sequence[Value | View]], None]) -> None:
        """Runs a `prefix` or a `scan`, and calls `each` with the index and the states after every round."""
        if node.op == "scan":
            self.carry(node, each)
            return
        k, (var, init, element) = self.k, node.args
        running = k.variable(self.value(init), node.label or "running")
        with self.invariants([node]), self.rounds(var, unroll=self.unrolling([node])) as at:
            total = k.prim(node.attr, k.load(running), self.value(element))
            k.store(running, None, total)
            each(at, [total])

    def _scan(self, node: Node) -> tuple[View, ...]:
        arrays = [self.host.b.part(node, which) for which in range(node.attr)]
        targets = tuple(self.memory(array.dtype, array.shape, array.label or "scanned") for array in arrays)

        def record(at: Value, states: Sequence[Value | View]) -> None:
            for array, target, state in zip(arrays, targets, states):
                if isinstance(state, View):
                    self._copy(array.shape[1:], state, target, self._row(0, array, at))
                else:
                    self._put(target, self._row(0, array, at), state)

        self.carry(node, record)
        return targets

    def carry(
        self, node: Node, each: Callable[[Value, Sequence[Value | View]], None] | None = None
    ) -> tuple[Value | View, ...]:
        """Runs a loop in order, and gives its final states."""
        k, loop = self.k, Loop.of(node)
        homes: list[Value | View] = []
        for state, init in zip(loop.states, loop.inits):
            name = state.label or "state"
            home = self.memory(state.dtype, state.shape, name) if state.shape else k.variable(self.value(init), name)
            if isinstance(home, View):
                self.write(init, home)
            homes.append(home)

        def current() -> dict[Node, Value | View]:
            return {state: home if isinstance(home, View) else k.load(home) for state, home in zip(loop.states, homes)}

        k.origins = node.origins
        if loop.var:
            stops = self.failed if is_unbounded(self.host, node) else None
            rounds = (
                self._rounds_until(loop.var, stops) if stops else self.rounds(loop.var, unroll=self.unrolling([node]))
            )
            with self.invariants([node]), rounds as at:
                self.evaluate(loop.elements)
                with self.scope(current() | {var: self.result(e) for var, e in zip(loop.operands, loop.elements)}):
                    self._step(loop, homes)
                if each:
                    each(at, list(current().values()))
        else:
            assert loop.condition
            k.has_while = True
            with k.inside(Region()) as test, self.scope(current()):
                going = self.value(loop.condition)
                test.yields = [k.prim("and", going, k.prim("not", k.load(self.failed))) if self.failed else going]
            with k.inside(Region()) as body, self.scope(current()):
                self._step(loop, homes)
            brief = len(self.placement.body(node).inside) < 40 and node.depth == 1 + max(a.depth for a in loop.inits)
            k.repeat(test, body, self.unrolling([node]) or (8 if brief and self.host.target.gpu else None))
        return tuple(current().values())

    def _step(self, loop: Loop, homes: Sequence[Value | View]) -> None:
        """Computes every new state, and only then replaces the old ones."""
        k = self.k
        changed = [
            (state, step, home) for state, step, home in zip(loop.states, loop.steps, homes) if step is not state
        ]
        self.evaluate(step for state, step, _ in changed if not updates_in_place(state, step))
        commits: list[Callable[[], None]] = []
        for state, step, home in changed:
            if isinstance(home, Value):
                commits.append(partial(k.store, home, None, self.value(step)))
            elif updates_in_place(state, step) and not self.has(step):
                commits.append(partial(Updates(self, state, step).commit, home))
            else:
                source = self.view(step)
                if any(isinstance(other, View) and other.pointer is source.pointer for other in homes):
                    self.write(step, source := self.memory(step.dtype, step.shape, "next"))
                commits.append(partial(self._copy, step.shape, source, home))
        for commit in commits:
            commit()


def _is_float_extreme(fold: Node) -> bool:
    return fold.op == "reduce" and fold.attr in ("min", "max") and fold.dtype.is_float
