"""Evaluates a node by need for a whole batch of lanes; and the forms that are not loops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from math import prod
from types import GeneratorType
from typing import Any, TypeVar

import numpy as np

from ikun.model.errors import RunError
from ikun.model.evaluate.batch import (
    Demand,
    LaneValues,
    LoopFrame,
    both,
    deepened,
    either,
    gathered,
    joined,
    narrowed,
    selected,
    try_to_allocate,
    wanted,
)
from ikun.model.evaluate.broadcasts import Broadcasts, Element
from ikun.model.ir.node import MATHS, PRIMITIVES, Foreign, Node, cast_target, walk
from ikun.model.ir.primitives import Array, meaning, store, stored_dtype, working_dtype
from ikun.model.ir.scalars import Scalar
from ikun.model.ir.structured import empty, field_of
from ikun.model.ir.trampoline import Deep, run

ForeignCall = Callable[[Foreign, Scalar, list[Array]], Array]
"""Runs a CrossLangCall with that result type on 1-D arrays of one length, all in their stored forms."""

Form = Callable[["Evaluator", Node, LoopFrame, Demand], Any]  # gives a LaneValues; a generator if it needs other nodes
AnyForm = TypeVar("AnyForm", bound=Form)
FORMS: dict[str, Form] = {}

# Work is counted in additions of two elements. Keeping an element costs more, so a budget bounds memory too.
NODE_WORK, STORE_WORK = 2000, 16
_ELEMENT_WORK = dict.fromkeys(PRIMITIVES, 1) | dict.fromkeys([*MATHS, "pow", "div", "floordiv", "mod"], 8) | {"erf": 40}
_MOST_LANES, _FEWEST_LANES, _LIVE_ELEMENTS = 1 << 18, 1 << 12, 1 << 26


def form(*ops: str) -> Callable[[AnyForm], AnyForm]:
    def register(function: AnyForm) -> AnyForm:
        FORMS.update(dict.fromkeys(ops, function))
        return function

    return register


class OutOfBudget(Exception):
    """The evaluation would take more work than it was allowed."""


class UncheckedAccess(AssertionError):
    """The IR is not valid: the node `args[0]` is out of range, and no check guards it."""


class TooManyLanes(Exception):
    """Asks the loop that made `frame` to take `factor` times fewer rounds at once."""

    def __init__(self, frame: LoopFrame, factor: int) -> None:
        self.frame, self.factor = frame, factor


class Evaluator:
    forms: Mapping[str, Form] = FORMS

    def __init__(
        self,
        roots: Sequence[Node],
        inputs: Mapping[str, Any],
        foreign: ForeignCall | None = None,
        budget: int | None = None,
    ) -> None:
        """`inputs` has the inputs by name, and the sizes by theirs."""
        self.inputs, self.foreign, self.budget, self.work = inputs, foreign, budget, 0
        self.root = LoopFrame(None, 0)
        nodes = list(walk(roots))
        # A frame keeps the value of every node in a loop's body, so long bodies get fewer lanes.
        self.max_lanes = min(_MOST_LANES, max(_FEWEST_LANES, _LIVE_ELEMENTS // (len(nodes) or 1)))
        self.broadcasts = Broadcasts(nodes)
        self._sources = {node.serial: _arrays_read(node) for node in nodes if not node.free}
        self._readers = Counter(serial for sources in self._sources.values() for serial in sources)
        self._readers.update(root.serial for root in roots)

    def array(self, node: Node) -> Array:
        """The working value of a node with no free variables."""
        try:
            with np.errstate(all="ignore"):
                array = run(self.value(node, self.root, None)).array
                for size in node.shape:  # an empty array evaluates nothing, but its sizes are part of it
                    run(self.value(size, self.root, None))
                shape = self.lengths(node, self.root)
            try_to_allocate(prod(shape) * array.itemsize)  # so far it may be a view of few elements
        except MemoryError:
            raise RunError("there is not enough memory for an array of that size") from None
        if 0 in shape:  # an empty array's other axes are not kept track of
            return empty(shape, array.dtype)
        return array if array.shape == shape else array[tuple(map(slice, shape))]

    def assume(self, node: Node, array: Array) -> None:
        """Gives an input or a size its working value directly."""
        self.root.values[node.serial] = LaneValues(array)

    def spend(self, work: int) -> None:
        self.work += work
        if self.budget is not None and self.work > self.budget:
            raise OutOfBudget

    def reserve(self, frame: LoopFrame, elements: int) -> None:
        """Before making that many elements at once: has an enclosing loop take fewer rounds, if one can."""
        if elements > 2 * self.max_lanes:
            outermost, inner = None, frame
            while inner.parent is not None:
                outermost, inner = inner if len(inner.rounds) > 1 else outermost, inner.parent
            if outermost is not None:
                raise TooManyLanes(outermost, -(-elements // self.max_lanes))

    def value(self, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
        known = frame.values.get(node.serial)
        if known is not None and (known.missing is None or not wanted(demand, known.missing)):
            return known
        home = frame if not frame.variables.isdisjoint(node.free) else frame.home(node)
        if home is not frame:
            found: LaneValues | None = home.values.get(node.serial)
            if found is None or found.missing is not None:
                found = yield self.value(
                    node, home, None if demand is None else narrowed(demand, home.lanes(node.free))
                )
            if home.depth < frame.depth:
                missing = None if found.missing is None else deepened(found.missing, home.depth, frame.depth)
                found = LaneValues(deepened(found.array, home.depth, frame.depth), missing)
            frame.values[node.serial] = found
            return found
        if known is not None:  # lanes that were asked for before stay made, so that demands cannot take turns for ever
            demand = None if demand is None or known.demand is None else demand | known.demand
        made = self.forms[node.op](self, node, frame, demand)
        result: LaneValues = (yield from made) if type(made) is GeneratorType else made
        if result.missing is not None:
            result = (
                LaneValues(result.array, result.missing, demand) if result.missing.any() else LaneValues(result.array)
            )
        if self.budget is not None:
            self.spend(NODE_WORK + result.array.size * _ELEMENT_WORK.get(node.op, 0))
        frame.values[node.serial] = result
        if frame.parent is None and result.missing is None:
            self._release_sources(node)
        return result

    def _release_sources(self, node: Node) -> None:
        for serial in self._sources.pop(node.serial, ()):
            self._readers[serial] -= 1
            if not self._readers[serial]:
                self.root.values.pop(serial, None)

    def values(self, nodes: Sequence[Node], frame: LoopFrame, demand: Demand) -> Deep[tuple[list[Array], Array | None]]:
        """Their arrays, and the lanes that any of them misses."""
        arrays, missing, known = [], None, frame.values
        for node in nodes:
            batch = known.get(node.serial)
            if batch is None or batch.missing is not None:
                batch = yield self.value(node, frame, demand)
                missing = either(missing, batch.missing)
            arrays.append(batch.array)
        return arrays, missing

    def within(self, element: Element, frame: LoopFrame, demand: Demand) -> Deep[tuple[LoopFrame, Array | None]]:
        """The frame in which to evaluate the body of `element`, and the lanes that it misses."""
        arrays, missing = yield from self.values([*element.checks, *element.indices], frame, demand)
        return frame.inner(list(zip(element.variables, arrays[len(element.checks) :]))), missing

    def lengths(self, node: Node, frame: LoopFrame) -> tuple[int, ...]:
        """The node's shape, in a frame with one lane."""
        lengths = []
        for size in node.shape:
            try:
                lengths.append(max(int(run(self.value(size, frame, None)).array), 0))
            except (RunError, UncheckedAccess):  # only the size of elements that an empty array lacks can fail
                lengths.append(0)
        return tuple(lengths)

    def nothing(self, node: Node, frame: LoopFrame) -> Array:
        """A stand-in for a value that was not made."""
        return np.zeros((1,) * frame.depth + (0,) * len(node.shape), working_dtype(node.dtype))


def _arrays_read(node: Node) -> set[int]:
    """The arrays outside all loops that computing `node` reads."""
    found, seen, pending = set(), set(), list(node.args)
    while pending:
        arg = pending.pop()
        if arg.serial not in seen:
            seen.add(arg.serial)
            if arg.free:
                pending += arg.args
            elif arg.shape and arg.op != "input":
                found.add(arg.serial)
    return found


@form("const")
def _const(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> LaneValues:
    return LaneValues(np.array(node.attr, working_dtype(node.dtype)))


@form("table")
def _table(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> LaneValues:
    stored = np.frombuffer(node.attr.data, stored_dtype(node.dtype)).reshape(node.attr.shape)
    return LaneValues(stored.astype(working_dtype(node.dtype), copy=False))


@form("size")
def _size(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> LaneValues:
    return LaneValues(np.array(evaluator.inputs[node.attr], np.int64))


@form("input")
def _input(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> LaneValues:
    name, path = node.attr
    array = field_of(np.asarray(evaluator.inputs[name]), path)
    return LaneValues(store(array, node.dtype).astype(working_dtype(node.dtype), copy=False))


@form(*PRIMITIVES)
def _primitive(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    arrays, missing = yield from evaluator.values(node.args, frame, demand)
    return LaneValues(np.asarray(meaning(node.op, node.args[0].dtype, cast_target(node))(*arrays)), missing)


@form("mark")
def _mark(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    return evaluator.value(node.args[0], frame, demand)


@form("force")
def _force(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    forced = yield evaluator.value(node.args[0], frame, demand)
    return LaneValues(np.ones((1,) * frame.depth, bool), forced.missing)


@form("trap")
def _trap(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> LaneValues:
    if demand is None or demand.any():
        raise RunError(node.attr.message, node.attr.node)
    return LaneValues(evaluator.nothing(node, frame), np.ones((1,) * frame.depth, bool))


@form("if", "guard")
def _choose(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    test: LaneValues = yield evaluator.value(node.args[0], frame, demand)
    known = None if test.missing is None else ~test.missing
    arms = []
    for arm, lanes in zip(node.args[1:], (test.array, None)):
        chosen = both(known, ~test.array if lanes is None else lanes)
        assert chosen is not None
        count = np.count_nonzero(chosen)
        if count == chosen.size:
            result: LaneValues = yield evaluator.value(arm, frame, demand)
            return result
        if count:
            arms.append((chosen, (yield evaluator.value(arm, frame, both(demand, chosen)))))
    missing = test.missing
    for chosen, batch in arms:
        missing = either(missing, None if batch.missing is None else batch.missing & chosen)
    if len(arms) == 2:
        return LaneValues(selected(test.array, arms[0][1].array, arms[1][1].array), missing)
    if node.op == "guard" and wanted(demand, both(known, ~test.array)):
        raise AssertionError(f"{node} is guarded by a check that failed without a trap")
    missing = either(missing, ~test.array if node.op == "guard" else None)
    return LaneValues(arms[0][1].array if arms else evaluator.nothing(node, frame), missing)


@form("stack")
def _stack(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    items, missing = yield from evaluator.values(node.args, frame, demand)
    return LaneValues(joined([deepened(item, frame.depth, frame.depth + 1) for item in items], frame.depth), missing)


@form("index")
def _index(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    if element := evaluator.broadcasts.elements.get(node):
        inner, missing = yield from evaluator.within(element, frame, demand)
        value: LaneValues = yield evaluator.value(element.body, inner, demand)
        return LaneValues(value.array, either(missing, value.missing))
    # `x[i][j]` is read in one step: `x[i]` alone might be a whole row for every lane.
    base, steps = node, []
    while base.op == "index":
        base, step = base.args
        steps.append(step)
    (array, *indices), missing = yield from evaluator.values([base, *steps[::-1]], frame, demand)
    depth = frame.depth
    for place, (index, length) in enumerate(zip(indices, array.shape[depth:])):
        low, high = (index.min(), index.max()) if index.size > 1 else (index.item(),) * 2
        if low < 0 or high >= length:
            outside = (index < 0) | (index >= length)
            if wanted(demand, outside):
                raise UncheckedAccess(node)
            missing, indices[place] = either(missing, outside), np.where(outside, 0, index)
            if not length:
                return LaneValues(evaluator.nothing(node, frame), missing)
    if node.shape and (lanes := max(index.size for index in indices)) > 1:
        evaluator.reserve(frame, lanes * prod(array.shape[depth + len(indices) :]))
    return LaneValues(np.asarray(gathered(array, indices, depth)), missing)


@form("foreign")
def _foreign(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    args, missing = yield from evaluator.values(node.args, frame, demand)
    if evaluator.foreign is None:
        raise RunError(f"CrossLangCall '{node.attr.node}': foreign code runs only with consent (trust)", node.attr.node)
    lanes = np.broadcast_shapes((1,) * frame.depth, *(arg.shape for arg in args))
    mask = narrowed(demand, lanes)
    asked = np.ones(lanes, bool) if mask is None else np.broadcast_to(mask, lanes)
    result = np.zeros(lanes, working_dtype(node.dtype))
    if asked.any():
        given = [store(np.broadcast_to(array, lanes)[asked], arg.dtype) for array, arg in zip(args, node.args)]
        result[asked] = evaluator.foreign(node.attr, node.dtype, given)
    return LaneValues(result, either(missing, None if mask is None else ~asked))
