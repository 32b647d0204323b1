"""Loops whose rounds are launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ikun.lowering.plan import Copy, Let, Step, Swap, While
from ikun.lowering.schedule.forms import is_long_fold, within
from ikun.lowering.schedule.frame import Write
from ikun.lowering.schedule.host import Stored
from ikun.lowering.schedule.sequential import updates_in_place
from ikun.lowering.schedule.tiles.first_round import skip_first_copy
from ikun.lowering.schedule.tiles.rounds import several_rounds
from ikun.lowering.target import fits_locally
from ikun.model.ir import host as h
from ikun.model.ir.node import Loop, Node

if TYPE_CHECKING:
    from ikun.lowering.schedule.planner import Planner


def is_for_host(planner: Planner, node: Node) -> bool:
    """Whether a round has enough parallel work to be worth a launch; if not, one thread runs the whole loop."""
    loop = Loop.of(node)
    single = {step for state, step in zip(loop.states, loop.steps) if updates_in_place(state, step)}
    inside = [each for each in within(planner.host.placement, [node]) if each is not node and each not in single]
    arrays = [each for each in inside if each.shape and each.op not in ("index", "state")]
    return any(is_long_fold(each) or each.op == "mark" for each in inside) or not all(
        fits_locally(a.shape) for a in arrays
    )


def on_host(planner: Planner, node: Node, wanted: Sequence[Stored | None]) -> list[Stored]:
    """Plans the loop, and says where its results are. `wanted` is where the caller would like them."""
    host, loop = planner.host, Loop.of(node)
    steps = [host.substitute(step, dict(zip(loop.operands, loop.elements))) for step in loop.steps]
    # A fold accumulates in the working type; a Repeat may keep its arrays as small as their own.
    is_repeat = not any(loop.var in step.free for step in steps)
    homes, spares, since = [], [], len(host.steps)
    for state, init, target in zip(loop.states, loop.inits, wanted):
        dtype = state.dtype if is_repeat and state.shape else state.dtype.working
        buffer = host.buffers[target.buffer] if target and node.op != "scan" else None
        in_output = buffer and buffer.role == "output" and buffer.element is dtype
        homes.append(target if target and in_output else planner.new_buffer(state, dtype))
        spares.append(planner.allocated(Write(state, Stored(host.declare(f"next_{homes[-1].buffer}", dtype)))).target)
        planner.compute([init] if init.depth else [])
        with host.scope():  # the buffer will not hold `init` for long
            planner.store([Write(init, homes[-1])])
    turn = host.variable("round")
    count = planner.size(loop.var.extent) if loop.var else 0
    history = [host.b.part(node, which) for which in range(node.attr)] if node.op == "scan" else []
    scanned = [planner.allocated(Write(array, planner.new_buffer(array))).target for array in history]
    host.report()  # a count or a start that a failed kernel left may never end
    test: list[Step] = []
    going = h.call("lt", turn, count)
    with host.scope(node.args[: node.bound]) as scope:
        scope.stored |= zip(loop.states, homes)
        if loop.var:
            scope.numbers[loop.var] = turn
            host.steps.append(Let(turn, 0))
        elif loop.condition:
            with host.aside() as test:
                going = planner.number(loop.condition)
        with host.aside() as body:
            changed = [at for at, state in enumerate(loop.states) if steps[at] is not state]
            writes = {loop.states[at]: Write(steps[at], spares[at]) for at in changed}
            counted = is_repeat and node.op == "fold"
            if not (rounds := counted and several_rounds(planner, node, writes, h.call("sub", count, turn))):
                planner.store(list(writes.values()))
            body += [Swap(homes[at].buffer, spares[at].buffer) for at in changed]
            for home, array in zip(homes, scanned):
                size = host.bytes(home.buffer)
                body.append(Copy(array.buffer, home.buffer, size, h.product(turn, size)))
            if loop.var:
                body.append(Let(turn, h.call("add", turn, rounds or 1)))
            else:
                host.report()
    if loop.var:
        skip_first_copy(host, since, body, going, node.origins)
    host.steps.append(While(tuple(test), going, tuple(body)))
    return scanned or homes
