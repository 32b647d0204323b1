"""The loops that carry state: round by round for all lanes at once, or in log steps where that is allowed."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ikun.model.evaluate.batch import (
    Demand,
    LaneValues,
    LoopFrame,
    both,
    deepened,
    either,
    gathered,
    in_any_round,
    joined,
    narrowed,
    selected,
    wanted,
    with_length,
)
from ikun.model.evaluate.core import Evaluator, form
from ikun.model.evaluate.parallel import TripCount, extent, reduced, running, tabulated
from ikun.model.ir.node import MONOIDS, Loop, Node
from ikun.model.ir.primitives import Array
from ikun.model.ir.trampoline import Deep

_FEWEST_TO_PACK = 1024


def _results(arrays: Sequence[Array], missing: Array | None) -> LaneValues:
    """The value of a loop with several results, for `part` to read."""
    whole = np.empty(len(arrays), object)
    for place, array in enumerate(arrays):
        whole[place] = np.asarray(array)
    return LaneValues(whole, missing)


@form("part")
def _part(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    whole = yield evaluator.value(node.args[0], frame, demand)
    return LaneValues(whole.array[node.attr], whole.missing)


def _monoid_term(loop: Loop, state: Node, step: Node) -> Node | None:
    """The `term` of a step that is `monoid(state, term)`, where no state is in `term`."""
    if step.op not in MONOIDS or state not in step.args or state.shape:
        return None
    term = step.args[step.args[0] is state]
    # A Repeat that adds the same float again and again must round as it is drawn.
    return term if term.free.isdisjoint(loop.states) and (loop.var in term.free or not term.dtype.is_float) else None


@form("fold", "scan")
def _fold(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    loop = Loop.of(node)
    assert loop.var is not None
    states, missing = yield from evaluator.values(loop.inits, frame, demand)
    terms = [term for pair in zip(loop.states, loop.steps) if (term := _monoid_term(loop, *pair))]
    if loop.operands:
        states, missed = yield from _in_log_steps(evaluator, node, loop, states, frame, demand)
    elif len(terms) == len(states):
        whole, missed = running if node.op == "scan" else reduced, None
        for place, (step, term) in enumerate(zip(loop.steps, terms)):
            result = yield whole(evaluator, node, step.op, loop.var, LaneValues(states[place]), term, frame, demand)
            states[place], missed = result.array, either(missed, result.missing)
    else:
        states, missed = yield from _in_order(evaluator, node, loop, states, frame, demand)
    return _results(states, either(missing, missed))


def _in_order(
    evaluator: Evaluator, node: Node, loop: Loop, states: list[Array], frame: LoopFrame, demand: Demand
) -> Deep[tuple[list[Array], Array | None]]:
    assert loop.var is not None
    span: TripCount = yield from extent(evaluator, node.free, loop.var, frame, demand)
    depth, missing = frame.depth, span.missing
    history: list[list[Array]] = [[] for _ in states]
    if node.op == "scan":
        evaluator.reserve(frame, span.lanes * span.rounds * max(prod(state.shape[depth:]) for state in states) // 64)
    for count in range(span.rounds):
        index = np.array(count, np.int64, ndmin=depth)
        active = None if span.counts.size == 1 else index < span.counts
        inner = frame.inner([(loop.var, index), *zip(loop.states, states)])
        steps, missed = yield from evaluator.values(loop.steps, inner, both(span.demand, active))
        evaluator.spend(500)
        if missed is not None:
            missing = either(missing, both(missed, active))
        states = steps if active is None else [selected(active, *pair) for pair in zip(steps, states)]
        for kept, state in zip(history, states) if node.op == "scan" else ():
            kept.append(deepened(state, depth, depth + 1))
    if node.op == "fold":
        return states, missing
    empties = (deepened(state, depth, depth + 1)[(slice(None),) * depth + (slice(0),)] for state in states)
    return [joined(kept, depth) if kept else empty for kept, empty in zip(history, empties)], missing


def _in_log_steps(
    evaluator: Evaluator, node: Node, loop: Loop, inits: list[Array], frame: LoopFrame, demand: Demand
) -> Deep[tuple[list[Array], Array | None]]:
    """After each step, every place holds the fold of twice as many elements up to itself."""
    assert loop.var is not None
    depth = frame.depth
    span: TripCount = yield from extent(evaluator, node.free, loop.var, frame, demand)
    elements, missing = yield from tabulated(evaluator, node.free, [loop.var], loop.elements, frame, demand)
    rows = [joined([deepened(init, depth, depth + 1), rest], depth) for init, rest in zip(inits, elements)]
    outer, stride = None if span.demand is None else span.demand[..., None], 1

    def cut(row: Array, start: int, stop: int | None) -> Array:
        return row[(slice(None),) * depth + (slice(start, stop),)]

    while stride <= span.rounds:
        evaluator.spend(sum(row.size for row in rows))
        pieces = [[cut(row, 0, stride)] for row in rows]
        for start in range(stride, span.rounds + 1, evaluator.max_lanes):
            stop = min(start + evaluator.max_lanes, span.rounds + 1)
            sides = [
                *(cut(row, start - stride, stop - stride) for row in rows),
                *(cut(row, start, stop) for row in rows),
            ]
            inner = frame.inner(list(zip((*loop.states, *loop.operands), sides)), range(1))
            active = span.active(np.arange(start - 1, stop - 1).reshape((1,) * depth + (-1,)))
            steps, missed = yield from evaluator.values(loop.steps, inner, both(outer, active))
            missing = either(missing, in_any_round(missed, active))
            for piece, step in zip(pieces, steps):
                piece.append(with_length(step, depth, stop - start))
        rows, stride = [joined(piece, depth) for piece in pieces], 2 * stride
    if node.op == "scan":
        return [cut(row, 1, None) for row in rows], missing
    return [gathered(row, [np.asarray(np.clip(span.counts, 0, span.rounds))], depth) for row in rows], missing


@form("while")
def _while(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    loop, lanes = Loop.of(node), frame.lanes(node.free)
    demand = narrowed(demand, lanes)
    states, missing = yield from evaluator.values(loop.inits, frame, demand)
    states, missed = yield _until_done(evaluator, loop, states, frame, demand, None if missing is None else ~missing)
    return _results(states, either(missing, missed))


def _until_done(
    evaluator: Evaluator, loop: Loop, states: list[Array], frame: LoopFrame, demand: Demand, active: Array | None
) -> Deep[tuple[list[Array], Array | None]]:
    """Runs until no lane in demand goes on. When most lanes are done, the rest go on by themselves."""
    assert loop.condition is not None
    missing, may_pack = None, True
    while True:
        inner = frame.inner(list(zip(loop.states, states)))
        holds, missed, _ = yield evaluator.value(loop.condition, inner, both(demand, active))
        if missed is not None:
            missing, holds = either(missing, both(missed, active)), holds & ~missed
        active = holds if active is None else active & holds
        if not wanted(demand, active):
            return states, either(missing, active)
        count = np.count_nonzero(active)
        if may_pack and active.size >= _FEWEST_TO_PACK and 2 * count <= active.size:
            if packed := (yield from _packed(evaluator, loop, states, frame, demand, active)):
                return packed[0], either(missing, packed[1])
            may_pack = False
        everywhere = count == active.size
        steps, missed = yield from evaluator.values(loop.steps, inner, demand if everywhere else both(demand, active))
        evaluator.spend(500)
        states = steps if everywhere else [selected(active, *pair) for pair in zip(steps, states)]
        if missed is not None:
            missing, active = either(missing, missed & active), active & ~missed


def _captured(loop: Loop) -> list[Node] | None:
    """The values from outside a `while` that may differ between lanes; None unless it is all plain scalar code."""
    assert loop.condition is not None
    found, seen, pending = [], set[Node](), [loop.condition, *loop.steps, *loop.states]
    while pending:
        node = pending.pop()
        if node.free and node not in seen:
            seen.add(node)
            is_outside = node.free.isdisjoint(loop.states)
            if node.shape and (is_outside or node.op != "index"):
                return None
            if node.bound and not (is_outside and node.op == "reduce"):
                return None
            if is_outside:
                found.append(node)
            else:
                pending += node.args
    return found


def _packed(
    evaluator: Evaluator, loop: Loop, states: list[Array], frame: LoopFrame, demand: Demand, active: Array
) -> Deep[tuple[list[Array], Array | None] | None]:
    """The loop's results, from running the active lanes alone. None if packing them would copy arrays."""
    captured = _captured(loop)
    if captured is None:
        return None
    values, missed = yield from evaluator.values(captured, frame, np.zeros((1,) * frame.depth, bool))
    if wanted(active, missed):
        return None
    lanes = np.broadcast_shapes(active.shape, *(array.shape for array in (*values, *states)))
    if demand is not None:
        lanes = np.broadcast_shapes(lanes, demand.shape)
    chosen = np.broadcast_to(active, lanes)

    def pack(array: Array) -> Array:
        return array.reshape(1) if array.size == 1 else np.broadcast_to(array, lanes)[chosen]

    variables = frozenset(variable for node in captured for variable in node.free)
    known = {node.serial: LaneValues(pack(array)) for node, array in zip(captured, values)}
    line = LoopFrame(evaluator.root, 1, variables, known)
    finals, missed = yield _until_done(
        evaluator, loop, list(map(pack, states)), line, demand if demand is None else pack(demand), None
    )
    results = [np.array(np.broadcast_to(state, lanes)) for state in states]
    for result, final in zip(results, finals):
        result[chosen] = final
    missing = np.zeros(lanes, bool)
    missing[chosen] = False if missed is None else missed
    return results, missing
