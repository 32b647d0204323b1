"""Runs the loops of neighbouring elements in step, so that the innermost loop goes across them and vectorises."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ikun.lowering.array.distribute import is_short
from ikun.lowering.array.rewrite import Renamer
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import INDEX, Region, Value
from ikun.lowering.placement import Need
from ikun.lowering.schedule.cpu.grid import Grid
from ikun.lowering.schedule.cpu.task import Body, Task
from ikun.lowering.schedule.cpu.work import host_size
from ikun.lowering.schedule.folding import Folds, Values
from ikun.lowering.schedule.forms import evaluated, is_loop, needs_memory, within
from ikun.lowering.schedule.host import Host
from ikun.lowering.schedule.offsets import flat_offset
from ikun.lowering.schedule.tiles.axes import all_nodes, is_load
from ikun.lowering.schedule.tiles.stager import name_of
from ikun.lowering.trace import Rule
from ikun.model.ir import host as h
from ikun.model.ir.node import MONOIDS, Loop, Node, subscripts
from ikun.model.ir.scalars import BOOL

_INTERCHANGE = Rule("interchange", "Neighbouring elements run their loops in step, so that each is a lane of a vector.")
_STREAMING, _CACHED, _DIVERGING = 1024, 128, 64  # lanes: long runs of memory; a few arrays; one lane holds up the rest
_NARROWEST, _MOST_UNROLLED, _MOST_HELD, _SHORTEST_PART = 8, 160, 32, 64


class Lanes:
    """A strip of a row. What each element carries through a loop is in an array, with a slot for each lane."""

    def __init__(self, code: Task, var: Node, first: Value, count: Value, width: int) -> None:
        self.code, self.k, self.host = code, code.k, code.host
        self.var, self.first, self.count, self.width = var, first, count, width
        self._states: dict[Node, Value] = {}
        self._held: dict[Node, Callable[[Value], None]] = {}  # each defines its node for a lane

    def each(self, roots: Sequence[Node], body: Body) -> None:
        """Runs the loops under `roots` for all lanes, and then `body` for each lane."""
        code = self.code
        self._run_loops(roots)

        def lane(slot: Value, nodes: Sequence[Node]) -> None:
            with code.scope({state: self.k.load(array, slot) for state, array in self._states.items()}):
                for recall in self._held.values():
                    recall(slot)
                body(slot, nodes)

        varying = [*self._states]
        with code.hoisted(self.var, roots, varying):
            code.each(
                self.var,
                0,
                self.count,
                roots,
                lane,
                name="v",
                base=self.first,
                varying=varying,
                known=self._held,
                hint=code.hint(),
            )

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
        if node.op not in ("reduce", "fold", "while") or is_short(node) or needs_memory(node) or not self._varies(node):
            return False
        if node.op == "while":  # a lane that has ended tests its condition again
            return not any(arg.fallible for arg in node.args)
        start = evaluated(self.host.placement, node.args[1:2], self._known) if node.op == "reduce" else {}
        return not self._varies(node.args[0].extent) and not any(each.fallible or is_loop(each) for each in start)

    def _run_loops(self, roots: Sequence[Node]) -> None:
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
        code, totals = self.code, self.neutrals(folds)
        with self.rounds(folds.var, folds.elements, start, stop):
            self.each(folds.elements, lambda slot, roots: folds.accumulate(totals, code.element(folds, roots), slot))
        return totals

    def neutrals(self, folds: Folds) -> Values:
        totals = folds.locals(self.width)
        with self.k.loop("v", 0, self.count) as slot:
            folds.store(totals, slot, folds.neutral())
        return totals

    def hold_folds(self, folds: Folds, totals: Values) -> None:
        self._held |= dict.fromkeys(folds.nodes, lambda _: None)
        self._held[folds.nodes[0]] = lambda slot: folds.define(folds.load(totals, slot))

    @contextmanager
    def rounds(self, var: Node, roots: Sequence[Node], start: Operand, stop: Operand) -> Iterator[None]:
        """A loop round all the lanes. Its body will evaluate `roots`."""
        code, k = self.code, self.k
        loops = [self.host.b.tabulate([var], root) for root in roots]
        with (
            self._invariants(loops, k.prim("lt", start, stop)),
            k.loop("k", start, stop) as at,
            code.scope({var: at}),
            self._forgetting(),
        ):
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
        captured = [
            node
            for loop in loops
            for node, need in placement.body(loop).captured.items()
            if (need is Need.ALWAYS or placement.safe(node)) and node.free.isdisjoint(self._states.keys() - {node})
            if any(is_loop(each) or each.op == "index" for each in evaluated(placement, [node], self._known))
        ]
        own = [node for node in dict.fromkeys(captured) if self._varies(node) and not node.shape][:_MOST_HELD]
        with code.when(None if all(map(placement.safe, captured)) else some_round), self._forgetting():
            code.evaluate(node for node in captured if not self._varies(node))
            arrays = self._filled(own, [node.label or f"{name_of(self.host, node)}_lanes" for node in own])
            self._held |= {node: partial(self._recall, node, array) for node, array in zip(own, arrays)}
            yield

    def _recall(self, node: Node, array: Value, slot: Value) -> None:
        self.code.define(node, self.k.load(array, slot))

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
        arrays = self._filled(loop.inits, [state.label or "state" for state in loop.states])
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
            length = code.length(var)
            with (
                self._invariants([node], k.prim("gt", length, 0)),
                k.loop("k", 0, length) as at,
                code.scope({var: at}),
                self._forgetting(),
            ):
                self.step(loop, arrays)
        else:
            with self._invariants([node], None):
                self._while(loop, arrays)
        self._held[node] = lambda slot: code.define(node, tuple(k.load(array, slot) for array in arrays))

    def _while(self, loop: Loop, arrays: Values) -> None:
        code, k, b = self.code, self.k, self.host.b
        assert loop.condition
        condition, k.has_while = loop.condition, True
        condition.label = condition.label or "live"
        choose = (partial(b.prim, "select") if code.placement.safe(step) else b.choose for step in loop.steps)
        steps = [pick(condition, step, state) for pick, step, state in zip(choose, loop.steps, loop.states)]
        going = k.variable(k.const(True, BOOL), "any_live")

        def advance(slot: Value, nodes: Sequence[Node]) -> None:
            code.evaluate(nodes)
            k.store(going, None, k.prim("or", k.load(going), code.value(nodes[0])))
            self._store(arrays, slot, nodes[1:])

        with k.inside(Region()) as test:
            test.yields = [k.load(going)]
        with k.inside(Region()) as body, code.scope(), self._forgetting():
            k.store(going, None, k.const(False, BOOL))
            self._states |= zip(loop.states, arrays)
            self.each([condition, *steps], advance)
        k.repeat(test, body)


class _Unroller(Renamer):
    """Writes out short folds, so that what their rounds load can be held like any other value."""

    def __init__(self, host: Host) -> None:
        super().__init__(host.b)
        self._host = host

    def keeps(self, node: Node) -> bool:
        return not node.free or self._host.has(node)

    def improve(self, node: Node) -> Node | None:
        if node.op != "reduce" or node.attr not in MONOIDS or not is_short(node):
            return None
        var, total, element = node.args
        if len(self._host.placement.body(node).inside) * var.extent.attr > _MOST_UNROLLED:
            return None
        for at in range(var.extent.attr):
            total = self.b.prim(node.attr, total, self._host.substitute(element, {var: self.b.const(at)}))
        return total


def _strides(host: Host, loops: Sequence[Node], column: Node) -> Iterator[tuple[int | None, int | None]]:
    """For each load that moves with both a long loop and the column: how far it moves with each, if that is fixed."""
    for loop in within(host.placement, loops):
        if loop.op in ("reduce", "fold") and not is_short(loop):
            for load in within(host.placement, [loop]):
                if is_load(host, load) and {loop.args[0], column} <= load.free:
                    array, indices = subscripts(load)
                    offset = flat_offset(host.b, array, [_unclamped(index, column) for index in indices])
                    moves = [offset.split(var)[0].value or None for var in (loop.args[0], column)]
                    yield moves[0], moves[1]


def _unclamped(index: Node, column: Node) -> Node:
    while index.op in ("min", "max", "mod") and column in index.free:
        index = index.args[column not in index.args[0].free]
    return index


def in_lanes(grid: Grid) -> bool:
    """Schedules the job if its elements have long loops that read memory across them, or not at all."""
    host, job, column = grid.host, grid.job, grid.column
    if any(map(needs_memory, grid.nodes)) or not any(is_loop(node) and not is_short(node) for node in grid.nodes):
        return False
    elements = list(map(_Unroller(host), grid.elements))
    code = Task(job, elements)
    k = code.k
    loops = Lanes(code, column, k.const(0), k.const(0), 0).loops(elements)
    strides = list(_strides(host, loops, column))
    narrow = column.extent.op == "const" and column.extent.attr < _NARROWEST
    across = all(sideways is not None and abs(sideways) <= len(grid.cells) for _, sideways in strides)
    streams = across and any(along not in (1, -1) for along, _ in strides)
    if not loops or not across or code.failed or (narrow and not streams):
        return False
    host.log.fired(_INTERCHANGE, job.origins)
    diverges = any(node.op == "while" for node in all_nodes(host, elements))
    width = job.wish("tiled", range(1, _STREAMING + 1)) or (
        _DIVERGING if diverges else _STREAMING if streams else _CACHED
    )
    strips, tasks = grid.tile_count({column: width}), grid.tasks
    rounds = host_size(host, loops[0].args[0].extent) if all(loop.op == "reduce" for loop in loops) else None
    if streams and rounds is not None and len({(loop.args[0].extent, loop.depth) for loop in loops}) == 1:
        wanted = h.call(
            "min", h.call("floordiv", tasks, h.largest(strips, 1)), h.call("floordiv", rounds, _SHORTEST_PART)
        )
        if (parts := host.let("parts", h.largest(wanted, 1))) != 1:
            _split_folds(grid, code, elements, loops, width, parts)
            return True
    with grid.each_tile(code, {column: width}) as spans:
        Lanes(code, column, *spans[column], width).each(elements, lambda _, nodes: grid.store(code, nodes))
    comment = f"Computes {job.targets}: each task takes strips of {width} elements, whose loops run in step."
    code.launch(comment, h.call("min", tasks, strips))
    return True


def _split_folds(
    grid: Grid, code: Task, elements: Sequence[Node], nodes: Sequence[Node], width: int, parts: h.Expr
) -> None:
    """Where strips are too few to go round, each is folded in parts, and the last to finish folds those in order."""
    k, column = code.k, grid.column
    strips, count = grid.tile_count({column: width}), k.info(parts)
    shared = h.call("select", h.call("lt", 1, parts), strips, 0)
    with k.loop("item", *code.run(k.mul(k.info(strips, hint="strips"), count))) as item:
        strip = k.prim("quotient", item, count, name="strip")
        with grid.tile_at(code, strip, {column: width}) as spans:
            lanes = Lanes(code, column, *spans[column], width)
            folds = lanes.together(nodes)
            part = k.prim("remainder", item, count, name="part")
            totals = lanes.fold(folds, *code.run(k.cast(code.length(folds.var), INDEX), part, count))
            finishes = k.variable(k.prim("eq", count, 1), "finishes")
            with code.when(k.prim("gt", count, 1)):
                partials = folds.pointers(folds.scratch(h.product(shared, parts, width), "partial_{}"), write=True)
                with k.loop("v", 0, lanes.count) as slot:
                    folds.store(partials, k.add(k.mul(item, width), slot), folds.load(totals, slot))
                with code.when_last(count, shared, strip):
                    k.store(finishes, None, k.const(True, BOOL))
                    with k.loop("v", 0, lanes.count) as slot:
                        folds.store(totals, slot, folds.neutral())
                    with (
                        k.loop("other", k.mul(strip, count), k.mul(k.add(strip, 1), count)) as other,
                        k.loop("v", 0, lanes.count) as slot,
                    ):
                        folds.accumulate(totals, folds.load(partials, k.add(k.mul(other, width), slot)), slot)
            with code.when(k.load(finishes)):
                lanes.hold_folds(folds, totals)
                lanes.each(elements, lambda _, roots: grid.store(code, roots))
    comment = f"Computes {grid.job.targets}: each task folds some rounds for a strip of {width} elements."
    code.launch(comment, h.call("min", grid.tasks, h.product(strips, parts)))
