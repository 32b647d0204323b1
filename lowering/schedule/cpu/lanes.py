"""Runs the loops of neighbouring elements in step, so that the innermost loop goes across them and vectorises."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ikun.lowering.analysis.cost import operations
from ikun.lowering.analysis.forms import evaluated, is_loop, needs_memory, within
from ikun.lowering.analysis.placement import Need
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import SMALL, Region, Value
from ikun.lowering.schedule.analysis.nest import name_of
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.scalar_codegen import Result
from ikun.lowering.schedule.cpu.task import Span, Task
from ikun.lowering.schedule.cpu.vector_loops import Body
from ikun.lowering.schedule.cpu.work import is_brief
from ikun.model.ir.node import Loop, Node

CACHED = 128  # lanes, whose totals may stay in registers
_MOST_HELD, _JAMMED, _CHEAP = 32, 4, 32


class Lanes:
    """A strip of a row. What each element carries through a loop is in an array, with a slot for each lane."""

    def __init__(self, code: Task, span: Span, padded: bool = False) -> None:
        """If `padded`, lanes past the span repeat the last: loops of a fixed length keep arrays in registers."""
        self.code, self.k, self.host = code, code.k, code.host
        self._span, self.var, self.width = span, span.var, span.room
        self._padded, self.count = padded, code.k.const(self.width) if padded else span.length
        self._states: dict[Node, Value] = {}
        self._held: dict[Node, Callable[[Value], None]] = {}  # each defines its node for a lane

    def each(self, roots: Sequence[Node], body: Body, is_final: bool = False) -> None:
        """Runs the loops under `roots` for all lanes, and then `body` for each; if `is_final`, not for the padding."""
        code, k, padded, (_, first, filled, _) = self.code, self.k, self._padded and not is_final, self._span
        self.run_loops(roots)

        def lane(slot: Value, nodes: Sequence[Node]) -> None:
            states = {state: k.load(array, slot) for state, array in self._states.items()}
            column = {self.var: k.add(first, k.prim("min", slot, k.prim("sub", filled, 1)))} if padded else {}
            with code.scope(states | column):
                for recall in self._held.values():
                    recall(slot)
                body(slot, nodes)

        var, count = (self.host.b.var(self.var.extent), self.count) if padded else (self.var, filled)
        varying, hint = [self.var, *self._states], code.pragma()
        with code.hoisted(self.var, roots, varying):
            code.each(var, 0, count, roots, lane, name="v", base=first, varying=varying, known=self._held, pragma=hint)

    def _varies(self, node: Node) -> bool:
        return self.var in node.free or not node.free.isdisjoint(self._states)

    def _known(self, node: Node) -> bool:
        return node in self._held or node in self._states or self.code.has(node)

    def loops(self, roots: Sequence[Node]) -> list[Node]:
        """Those under `roots` that can run in step, each after those that it needs."""
        needs = evaluated(self.host.placement, roots, self._known)
        sure = (node for node, need in needs.items() if need is Need.ALWAYS or self.host.placement.safe(node))
        return sorted(filter(self._can_step, sure), key=lambda node: (node.depth, node.serial))

    def _can_step(self, node: Node) -> bool:
        if node.op not in ("reduce", "fold", "while") or needs_memory(node) or not self._varies(node):
            return False
        if is_brief(self.host, node):
            return False
        if node.op == "while":
            # A lane that has ended tests its condition again, and waits for the others: that must cost little.
            inside = [each for each in within(self.host.placement, [node]) if each is not node]
            slow = any(each.op == "foreign" or (is_loop(each) and not is_brief(self.host, each)) for each in inside)
            return not slow and not node.args[-1].fallible
        start = evaluated(self.host.placement, node.args[1:2], self._known) if node.op == "reduce" else {}
        return not self._varies(node.args[0].extent) and not any(each.fallible or is_loop(each) for each in start)

    def run_loops(self, roots: Sequence[Node]) -> None:
        """Runs the loops under `roots` for all lanes, and holds their results."""
        loops = self.loops(roots)
        for loop in loops:
            if loop in self._held:
                continue
            self.k.origins = loop.origins
            if loop.op != "reduce":
                self._carry(loop)
                continue
            alike = [node for node in loops if node.op == "reduce" and node.depth == loop.depth]
            folds = self.together([node for node in alike if node.args[0].extent is loop.args[0].extent])
            self.hold_folds(folds, self.fold(folds, 0, self.code.length(folds.var)))

    def together(self, nodes: Sequence[Node]) -> Folds:
        return Folds(self.code, nodes, self.host.b.var(nodes[0].args[0].extent))

    def fold(self, folds: Folds, start: Operand, stop: Operand) -> Values:
        """Arrays with each lane's fold of those rounds."""
        code, k, totals = self.code, self.k, folds.locals(self.width)
        self.clear(folds, totals)

        def accumulate(copies: Sequence[Folds], slot: Value, roots: Sequence[Node]) -> None:
            for at, copy in enumerate(copies):
                own = roots[at * len(copy.elements) :][: len(copy.elements)]
                folds.accumulate(totals, code.element(copy, own), slot)

        with self._invariants(folds.nodes, k.prim("lt", start, stop)):
            if self.width > CACHED and sum(map(operations, within(code.placement, folds.nodes))) <= _CHEAP:
                k.comment(f"{_JAMMED} rounds at a time, so that the totals are loaded and stored less often.")
                copies = [self.together(folds.nodes) for _ in range(_JAMMED)]
                with (
                    code.whole_steps(start, stop, _JAMMED) as (first, start),
                    code.scope({copy.var: k.add(first, at) for at, copy in enumerate(copies)}),
                    self._forgetting(),
                ):
                    self.each([element for copy in copies for element in copy.elements], partial(accumulate, copies))
            with code.in_order(folds.var, folds.nodes, start, stop):
                self.each(folds.elements, partial(accumulate, [folds]))
        return totals

    def clear(self, folds: Folds, totals: Values) -> None:
        with self.k.loop("v", 0, self.count) as slot:
            folds.store(totals, slot, folds.neutral())

    def hold_folds(self, folds: Folds, totals: Values) -> None:
        self._held |= dict.fromkeys(folds.nodes, lambda _: None)
        self._held[folds.nodes[0]] = lambda slot: folds.define(folds.load(totals, slot))

    @contextmanager
    def rounds(self, var: Node, loops: Sequence[Node], start: Operand, stop: Operand) -> Iterator[None]:
        """A loop round all the lanes, whose body does the work of `loops`."""
        with self._invariants(loops, self.k.prim("lt", start, stop)), self.code.in_order(var, loops, start, stop):
            yield

    @contextmanager
    def _forgetting(self) -> Iterator[None]:
        states, held = dict(self._states), dict(self._held)
        yield
        self._states, self._held = states, held

    @contextmanager
    def _invariants(self, loops: Sequence[Node], some_round: Value | None) -> Iterator[None]:
        """Computes once what `loops` capture, into arrays where it differs between the lanes."""
        code, placement = self.code, self.host.placement
        captured = [node for loop in loops for node in code.repeated_work(loop, self._known)]
        own = [node for node in dict.fromkeys(captured) if self._varies(node) and not node.shape][:_MOST_HELD]
        with code.when(None if all(map(placement.safe, captured)) else some_round), self._forgetting():
            code.evaluate(node for node in captured if not self._varies(node))
            arrays = self._filled(own, [node.label or f"{name_of(self.host, node)}_lanes" for node in own])
            for node, array in zip(own, arrays):
                self.hold(node, partial(self.k.load, array))
            yield

    def hold(self, node: Node, result: Callable[[Value], Result]) -> None:
        """From now on, `node` is what `result` gives for a lane."""
        self._held[node] = lambda slot: self.code.define(node, result(slot))

    def _filled(self, nodes: Sequence[Node], names: Sequence[str]) -> Values:
        arrays = [self.k.local(node.dtype.working, self.width, name) for node, name in zip(nodes, names)]
        if nodes:
            self.each(nodes, partial(self._store, arrays))
        return arrays

    def _store(self, arrays: Values, slot: Value, nodes: Sequence[Node]) -> None:
        self.code.evaluate(nodes)
        for array, value in zip(arrays, list(map(self.code.value, nodes))):
            self.k.store(array, slot, value)

    def start(self, node: Node, var: Node | None) -> tuple[Loop, Values]:
        """A loop over `var` with new states and no operands, and the arrays with its starting values."""
        host = self.host
        if node.op == "prefix":
            own, init, element = node.args
            running = host.b.state(node.dtype)
            running.label = node.label or "running"
            loop = Loop(own, (running,), (init,), (host.b.prim(node.attr, running, element),))
        else:
            loop = Loop.of(node)
        states = tuple(host.b.state(state.dtype) for state in loop.states)
        renamed = dict(zip(loop.states, states)) | ({loop.var: var} if loop.var and var else {})
        renamed |= {operand: host.substitute(e, renamed) for operand, e in zip(loop.operands, loop.elements)}
        steps = tuple(host.substitute(step, renamed) for step in loop.steps)
        condition = loop.condition and host.substitute(loop.condition, renamed)
        arrays = self._filled(
            loop.inits, [state.label or step.label or "state" for state, step in zip(loop.states, loop.steps)]
        )
        return Loop(var, states, loop.inits, steps, condition=condition), arrays

    def step(self, loop: Loop, arrays: Values, also: Sequence[Node] = (), then: Body | None = None) -> None:
        """One round of a counted loop. `then` is given what stands for `also`, which may use the old states."""

        def advance(slot: Value, nodes: Sequence[Node]) -> None:
            self.code.evaluate(nodes)
            self._store(arrays, slot, nodes[: len(arrays)])
            if then:
                then(slot, nodes[len(arrays) :])

        self._states |= zip(loop.states, arrays)
        self.each([*loop.steps, *also], advance)

    def _carry(self, node: Node) -> None:
        code, k = self.code, self.k
        var = self.host.b.var(node.args[0].extent) if node.op == "fold" else None
        loop, arrays = self.start(node, var)
        if var:
            with self.rounds(var, [node], 0, code.length(var)):
                self.step(loop, arrays)
        else:
            with self._invariants([node], None):
                self._while(loop, arrays)
        self.hold(node, lambda slot: tuple(k.load(array, slot) for array in arrays))

    def _while(self, loop: Loop, arrays: Values) -> None:
        code, k = self.code, self.k
        assert loop.condition
        condition, k.has_while = loop.condition, True
        condition.label = condition.label or "live"
        going = k.variable(k.const(1), "live_lanes")  # a count, since compilers vectorise that more surely than an `or`

        def advance(slot: Value, _: Sequence[Node]) -> None:
            if all(map(code.placement.safe, loop.steps)):
                select = partial(self.host.b.prim, "select", condition)
                self._store(arrays, slot, list(map(select, loop.steps, loop.states)))
            else:
                with code.when(code.value(condition)):
                    self._store(arrays, slot, loop.steps)
            k.store(going, None, k.add(k.load(going), k.cast(code.value(condition), SMALL)))

        with k.inside(Region()) as test:
            some = k.prim("gt", k.load(going), 0)
            test.yields = [k.prim("and", some, k.prim("not", k.load(code.failed))) if code.failed else some]
        with k.inside(Region()) as body, code.scope(), self._forgetting():
            k.store(going, None, k.const(0))
            self._states |= zip(loop.states, arrays)
            self.each([condition], advance)
        k.repeat(test, body)
