"""Loops whose rounds are launches."""

from collections.abc import Mapping, Sequence

from ikun.lowering.analysis.forms import results_of, unguarded
from ikun.lowering.plan import Copy, Let, Step, Swap, While
from ikun.lowering.schedule.codegen.kernel_writer import Write
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder, Stored
from ikun.lowering.schedule.gpu.tiles.temporal_stencil import several_rounds
from ikun.lowering.schedule.host.first_round import skip_first_copy
from ikun.lowering.schedule.host.planner import Planner
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Loop, Node
from ikun.model.ir.scalars import Scalar

_ROUNDS_BETWEEN_REPORTS = 1024  # so that a long Repeat ends soon after a fault


def on_host(planner: Planner, node: Node, wanted: Sequence[Stored | None]) -> None:
    """Plans the loop, and notes where its results are. `wanted` is where the caller would like them."""
    host, loop = planner.host, Loop.of(node)
    operands = dict(zip(loop.operands, loop.elements))
    steps = {state: host.substitute(step, operands) for state, step in zip(loop.states, loop.steps)}
    counters = {} if node.op == "scan" else _counters(host, loop, steps)
    # A fold accumulates in the working type; a Repeat may keep its arrays as small as their own.
    is_repeat = node.op != "scan" and not any(loop.var in step.free for step in steps.values())
    homes: dict[Node, Stored] = {}
    since = len(host.steps)
    for state, init, target in zip(loop.states, loop.inits, wanted):
        if state in counters:
            host.steps.append(Let(counters[state], planner.number(init)))
        else:
            dtype = state.dtype if is_repeat and state.shape else state.dtype.working
            homes[state] = _start(planner, state, init, dtype, None if node.op == "scan" else target)
    changed = {state: step for state, step in steps.items() if state in homes and step is not state}
    # A spare that goes unused is dropped when memory is planned.
    writes = {state: _spare(planner, step, homes[state]) for state, step in changed.items()}
    passed_on: list[Node] = []
    in_place: list[Node] = []
    turn, count = host.variable("round"), planner.size(loop.var.extent) if loop.var else 0
    results = dict(zip(loop.states, results_of(host.b, node)))
    history = {
        s: planner.allocated(Write(array, planner.new_buffer(array, array.dtype.working))).target
        for s, array in results.items()
        if node.op == "scan"
    }
    host.report()  # a count or a start that a failed kernel left may never end
    test: list[Step] = []
    going = h.call("lt", turn, count)
    with host.scope(node.args[: node.bound]) as scope:
        scope.stored |= homes
        scope.numbers |= counters
        if loop.var:
            scope.numbers[loop.var] = turn
            host.steps.append(Let(turn, 0))
        elif loop.condition:
            with host.aside() as test:
                going = planner.number(loop.condition)
        with host.aside() as body:
            for state in counters:
                planner.checked(steps[state])
            alike = is_repeat and node.op == "fold" and not counters
            if not (rounds := alike and several_rounds(planner, node, writes, h.call("sub", count, turn))):
                passed_on = _passed_on(host, changed, homes)
                in_place = [state for state, step in changed.items() if _is_small_update(state, step, changed)]
                writes = {state: write for state, write in writes.items() if state not in passed_on + in_place}
                _round(
                    planner, list(writes.values()), {state: Write(changed[state], homes[state]) for state in in_place}
                )
            body += [Swap(homes[state].buffer, spare.buffer) for state, (_, spare) in writes.items()]
            body += [Swap(homes[state].buffer, writes[changed[state]].target.buffer) for state in passed_on]
            for state, array in history.items():
                size = host.bytes(homes[state].buffer)
                body.append(Copy(array.buffer, homes[state].buffer, size, h.product(turn, size)))
            _count_on(host, counters, steps)
            if loop.var:
                body.append(Let(turn, h.call("add", turn, rounds or 1)))
                if host.unreported:
                    host.either(h.divides(_ROUNDS_BETWEEN_REPORTS, turn), host.report, lambda: None)
            else:
                host.report()
    if loop.var and not passed_on and not in_place:
        skip_first_copy(host, since, body, going, node.origins)
    host.steps.append(While(tuple(test), going, tuple(body)))
    host.scopes[-1].stored |= {results[state]: where for state, where in (history or homes).items()}
    host.scopes[-1].numbers |= {results[state]: variable for state, variable in counters.items()}


def _is_small_update(state: Node, step: Node, steps: Mapping[Node, Node]) -> bool:
    """Whether `step` is a scatter into `state` that is cheaper to make in place than in a copy."""
    scatter = unguarded(step)
    if scatter.op != "scatter" or scatter.args[scatter.bound] is not state or state in steps.values():
        return False
    variables, parts = scatter.args[: scatter.bound], scatter.args[scatter.bound + 1 :]
    regular = all(var.extent.free <= scatter.free for var in variables)
    return regular and (len(variables) < len(state.shape) or all(part.free.isdisjoint(steps) for part in parts))


def _round(planner: Planner, writes: Sequence[Write], in_place: Mapping[Node, Write]) -> None:
    """The scatters `in_place` come last, and what they take from those states is stored before any changes."""
    host, b, staged, scatters = planner.host, planner.host.b, dict[Node, Stored](), list[Write]()
    for step, home in in_place.values():
        scatter = planner.checked(step)
        b.origins, variables, parts = scatter.origins, scatter.args[: scatter.bound], list(scatter.args)
        valid = parts[scatter.bound + 1]
        for at, part in enumerate(parts):
            if at > scatter.bound and not part.free.isdisjoint(in_place):
                zero = b.const(0, part.dtype)
                array = b.tabulate(variables, part if part is valid or valid is b.true else b.choose(valid, part, zero))
                staged[array] = staged.get(array) or planner.new_buffer(array)
                parts[at] = b.index(array, *variables)
        scatters.append(Write(b.remake(scatter, parts), home))
    planner.store([*writes, *map(Write, staged, staged.values())])
    host.scopes[-1].stored |= staged
    for write in scatters:
        with host.scope():  # the buffer holds the state again from here on
            planner.store([write])


def _start(planner: Planner, state: Node, init: Node, dtype: Scalar, wanted: Stored | None) -> Stored:
    """The buffer that holds `state`, filled with its first value."""
    buffer = planner.host.buffers[wanted.buffer] if wanted else None
    in_output = buffer and buffer.role == "output" and buffer.element is dtype
    home = wanted if wanted and in_output else planner.new_buffer(state, dtype)
    planner.allocated(Write(state, home))
    planner.compute([init] if init.depth and init.op != "tabulate" else [])
    with planner.host.scope():  # the buffer will not hold `init` for long
        planner.store([Write(init, home)])
    return home


def _spare(planner: Planner, step: Node, home: Stored) -> Write:
    host = planner.host
    spare = host.declare(f"next_{home.buffer}", host.buffers[home.buffer].element)
    return Write(step, Stored(host.allocate(spare, host.counts[home.buffer])))


def _passed_on(host: PlanBuilder, steps: Mapping[Node, Node], homes: Mapping[Node, Stored]) -> list[Node]:
    """The states that take another's old value, and so can take its old buffer."""

    def element(state: Node) -> object:
        return host.buffers[homes[state].buffer].element

    takers = {step: state for state, step in steps.items() if step in steps and steps[step] not in steps}
    return [state for old, state in takers.items() if element(old) is element(state)]


def _counters(host: PlanBuilder, loop: Loop, steps: Mapping[Node, Node]) -> dict[Node, h.Variable]:
    """The states that the host can keep for itself, which then cost no launch and no wait."""
    known = [state for state, init in zip(loop.states, loop.inits) if host.expr(init) is not None]
    while True:
        with host.scope([*loop.states, *([loop.var] if loop.var else [])]) as scope:
            scope.numbers |= {var: h.Variable("") for var in (*known, loop.var) if var}
            kept = [state for state in known if _next(host, state, steps[state]) is not None]
        if kept == known:
            return {state: host.variable(state.label or "counter") for state in known}
        known = kept


def _next(host: PlanBuilder, state: Node, step: Node) -> h.Expr | None:
    step = unguarded(step)
    # No loop of launches lasts long enough for small steps to wrap 64 bits.
    small = step.op in ("add", "sub") and step.args[0] is state and step.args[1].op == "const"
    return host.expr(step, is_size=small and abs(step.args[1].attr) < 1 << 16)


def _count_on(host: PlanBuilder, counters: Mapping[Node, h.Variable], steps: Mapping[Node, Node]) -> None:
    """Every counter's next value comes from the old values of all."""
    values = {state: value for state in counters if (value := _next(host, state, steps[state])) is not None}
    if len(values) > 1:
        nexts = {state: host.variable(f"next_{counters[state].name}") for state in values}
        host.steps += [Let(nexts[state], value) for state, value in values.items()]
        values = {**nexts}
    host.steps += [Let(counters[state], value) for state, value in values.items()]
