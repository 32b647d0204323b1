"""The loops whose rounds are evaluated together: as many at once as memory allows."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from ikun.model.evaluate.batch import (
    Demand,
    LaneValues,
    LoopFrame,
    both,
    deepened,
    either,
    in_any_round,
    joined,
    lane_indices,
    narrowed,
    try_to_allocate,
    wanted,
    with_length,
)
from ikun.model.evaluate.core import STORE_WORK, Evaluator, TooManyLanes, UncheckedAccess, form
from ikun.model.evaluate.products import contracted, product_of
from ikun.model.ir.monoids import neutral_value
from ikun.model.ir.node import Node, Scatter
from ikun.model.ir.primitives import MEANINGS, Array, working_dtype
from ikun.model.ir.trampoline import Deep

_SPARE_ROUNDS, _PRODUCTS_FOR_AN_ADDITION = 16, 8


class TripCount(NamedTuple):
    """How many rounds a loop makes."""

    counts: Array  # in each lane
    rounds: int  # enough for every lane in demand
    missing: Array | None
    demand: Demand
    lanes: int

    def active(self, index: Array) -> Array | None:
        """Which of those rounds, on a new axis, each lane makes; None if all do."""
        return None if self.counts.size == 1 else index < self.counts[..., None]


def extent(evaluator: Evaluator, free: frozenset[Node], var: Node, frame: LoopFrame, demand: Demand) -> Deep[TripCount]:
    lanes = frame.lanes(free)
    demand = narrowed(demand, lanes)
    counts, missing, _ = yield evaluator.value(var.extent, frame, demand)
    rounds = needed = max(int(counts.max()), 0)
    if demand is not None:
        # A lane that is not in demand may hold any count. Its rounds are made only if they come cheap.
        needed = max(int(np.where(demand, counts, 0).max()), 0)
        rounds = min(rounds, needed + _SPARE_ROUNDS)
        missing = either(missing, counts > rounds)
    return TripCount(counts, rounds, missing, demand, prod(lanes))


def in_chunks(
    evaluator: Evaluator,
    var: Node,
    span: TripCount,
    frame: LoopFrame,
    body: Callable[[LoopFrame, Demand], Deep[Array | None]],
) -> Deep[Array | None]:
    """Runs `body`, which gives the lanes that it misses, for all rounds. It must change nothing until it is done."""
    evaluator.reserve(frame, span.lanes * min(span.rounds, evaluator.max_lanes))
    most = step = max(evaluator.max_lanes // span.lanes, 1)
    start, streak, missing = 0, 0, span.missing
    outer = None if span.demand is None else span.demand[..., None]
    while start < span.rounds:
        inner = frame.along(var, range(start, min(start + step, span.rounds)))
        active = span.active(inner.values[var.serial].array)
        try:
            missed = yield body(inner, both(outer, active))
        except TooManyLanes as refusal:
            if refusal.frame is not inner:
                raise
            step, streak = max(len(inner.rounds) // refusal.factor, 1), 0
            continue
        missing = either(missing, in_any_round(missed, active))
        start, streak = inner.rounds.stop, streak + 1
        if streak % 8 == 0:  # one long row must not slow all that follow
            step = min(2 * step, most)
    return missing


def tabulated(
    evaluator: Evaluator,
    free: frozenset[Node],
    variables: Sequence[Node],
    nodes: Sequence[Node],
    frame: LoopFrame,
    demand: Demand,
    guarded: bool = False,
) -> Deep[tuple[list[Array], Array | None]]:
    """The arrays of `nodes` over those variables, in a loop that depends on `free`.

    If `guarded`, the first node says where the others are needed, and is false in all padding.
    """
    if not variables:
        first, missing = yield from evaluator.values(nodes[:guarded], frame, demand)
        others, missed = yield from evaluator.values(nodes[guarded:], frame, both(demand, first[0] if first else None))
        return first + others, either(missing, both(missed, first[0]) if first and missed is not None else missed)
    var, depth = variables[0], frame.depth
    span: TripCount = yield from extent(evaluator, free, var, frame, demand)
    if not span.rounds:
        axes = (1,) * depth + (0,) * len(variables)
        return [np.zeros(axes + (0,) * len(node.shape), working_dtype(node.dtype)) for node in nodes], span.missing
    if span.rounds > evaluator.max_lanes:
        evaluator.spend(span.rounds * STORE_WORK)
        try_to_allocate(span.rounds * span.lanes)
    chunks: list[list[Array]] = []

    def body(inner: LoopFrame, demand: Demand) -> Deep[Array | None]:
        arrays, missed = yield from tabulated(evaluator, free | {var}, variables[1:], nodes, inner, demand, guarded)
        if guarded and (active := span.active(inner.values[var.serial].array)) is not None:
            arrays[0] = arrays[0] & deepened(active, depth + 1, depth + len(variables))
        chunks.append([with_length(array, depth, len(inner.rounds)) for array in arrays])
        evaluator.spend(sum(array.size for array in chunks[-1]) * (STORE_WORK if arrays[0].ndim > depth + 1 else 1))
        return missed

    missing = yield from in_chunks(evaluator, var, span, frame, body)
    return [joined(pieces, depth) for pieces in zip(*chunks)], missing


@form("tabulate")
def _tabulate(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    (array,), missing = yield from tabulated(evaluator, node.free, node.args[:1], node.args[1:], frame, demand)
    return LaneValues(array, missing)


def _accumulator(dtype: np.dtype[np.generic], monoid: str) -> np.dtype[np.generic]:
    """Float sums are made in f64, so that the reference is nearer the truth than what it is compared with."""
    return np.dtype(np.float64) if dtype.kind == "f" and monoid == "add" else dtype


def reduced(
    evaluator: Evaluator,
    loop: Node,
    monoid: str,
    var: Node,
    start: LaneValues,
    element: Node,
    frame: LoopFrame,
    demand: Demand,
) -> Deep[LaneValues]:
    span: TripCount = yield from extent(evaluator, loop.free, var, frame, demand)
    ufunc, dtype = MEANINGS[monoid], start.array.dtype
    total = start.array.astype(_accumulator(dtype, monoid))

    def body(inner: LoopFrame, demand: Demand) -> Deep[Array | None]:
        nonlocal total
        (terms,), missed = yield from evaluator.values([element], inner, demand)
        terms = with_length(terms, frame.depth, len(inner.rounds))
        if (active := span.active(inner.values[var.serial].array)) is not None:
            terms = np.where(active, terms, np.array(neutral_value(monoid, element.dtype), dtype))
        evaluator.spend(terms.size)
        total = ufunc(total, ufunc.reduce(terms, -1, total.dtype))
        return missed

    def multiply(inner: LoopFrame, demand: Demand) -> Deep[Array | None]:
        nonlocal total
        assert product
        rounds, missed = len(inner.rounds), None
        for read in product.through:
            inner, more = yield from evaluator.within(read, inner, demand)
            missed = either(missed, more)
        factors, more = yield from evaluator.values(product.factors, inner, demand)
        sums = contracted(*(with_length(factor, frame.depth, rounds) for factor in factors))
        evaluator.spend(sums.size * (1 + rounds // _PRODUCTS_FOR_AN_ADDITION))
        total = total + sums
        return either(missed, more)

    product = product_of(evaluator.broadcasts, element) if monoid == "add" and span.counts.size == 1 else None
    # Each factor is held for all its own lanes, but the products are not.
    held = max(prod(frame.lanes(product.variables(each) - {var})) for each in product.factors) if product else 0
    if product and 1 < held < span.lanes and span.demand is None:
        missing = yield from in_chunks(evaluator, var, span._replace(lanes=held), frame, multiply)
    else:
        missing = yield from in_chunks(evaluator, var, span, frame, body)
    return LaneValues(np.asarray(total).astype(dtype, copy=False), either(missing, start.missing))


@form("reduce")
def _reduce(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    var, init, element = node.args
    start: LaneValues = yield evaluator.value(init, frame, demand)
    if node.attr not in ("argmax", "argmin"):
        return (yield from reduced(evaluator, node, node.attr, var, start, element, frame, demand))
    span: TripCount = yield from extent(evaluator, node.free, var, frame, demand)
    find, beats = (np.argmax, np.greater) if node.attr == "argmax" else (np.argmin, np.less)
    worst = np.array(neutral_value(node.attr, element.dtype), working_dtype(element.dtype))
    best, where = worst, np.zeros((1,) * frame.depth, np.int64)

    def body(inner: LoopFrame, demand: Demand) -> Deep[Array | None]:
        nonlocal best, where
        (terms,), missed = yield from evaluator.values([element], inner, demand)
        if (active := span.active(inner.values[var.serial].array)) is not None:
            terms = np.where(active, terms, worst)
        places = find(terms, -1, keepdims=True)
        found = np.take_along_axis(terms, places, -1)[..., 0]
        better = beats(found, best) | ((found != found) & (best == best))
        best, where = np.where(better, found, best), np.where(better, places[..., 0] + inner.rounds.start, where)
        return missed

    missing = yield from in_chunks(evaluator, var, span, frame, body)
    return LaneValues(np.where(span.counts > 0, where, start.array), either(missing, start.missing))


def running(
    evaluator: Evaluator,
    loop: Node,
    monoid: str,
    var: Node,
    start: LaneValues,
    element: Node,
    frame: LoopFrame,
    demand: Demand,
) -> Deep[LaneValues]:
    (terms,), missing = yield from tabulated(evaluator, loop.free, [var], [element], frame, demand)
    whole = joined([start.array[..., None], terms], frame.depth)
    totals = MEANINGS[monoid].accumulate(whole, -1, _accumulator(whole.dtype, monoid))
    return LaneValues(totals[..., 1:].astype(whole.dtype, copy=False), either(missing, start.missing))


@form("prefix")
def _prefix(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    var, init, element = node.args
    start = yield evaluator.value(init, frame, demand)
    return (yield from running(evaluator, node, node.attr, var, start, element, frame, demand))


@form("positions")
def _positions(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    (keep,), missing = yield from tabulated(evaluator, node.free, node.args[:1], node.args[1:2], frame, demand, True)
    if not frame.depth:
        return LaneValues(np.flatnonzero(keep), missing)
    longest = int(np.count_nonzero(keep, -1).max())
    return LaneValues(np.argsort(~keep, -1, kind="stable")[..., :longest], missing)


@form("sort")
def _sort(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    (var, count, key), (descending, gives_positions) = node.args, node.attr
    (keys,), missing = yield from tabulated(evaluator, node.free, [var], [key], frame, demand)
    (length, kept), missed = yield from evaluator.values([var.extent, count], frame, demand)
    keys, is_padding = np.broadcast_arrays(keys, np.arange(keys.shape[-1]) >= length[..., None])
    evaluator.spend(keys.size * STORE_WORK)
    if descending:  # backwards and back again, so that equals keep their order
        order = keys.shape[-1] - 1 - np.lexsort((keys[..., ::-1], ~is_padding[..., ::-1]))[..., ::-1]
    else:
        order = np.lexsort((keys, is_padding))
    order = order[..., : max(int(kept.max()), 0)]
    return LaneValues(order if gives_positions else np.take_along_axis(keys, order, -1), either(missing, missed))


@form("scatter")
def _scatter(evaluator: Evaluator, node: Node, frame: LoopFrame, demand: Demand) -> Deep[LaneValues]:
    update, depth = Scatter.of(node), frame.depth
    base: LaneValues = yield evaluator.value(update.base, frame, demand)
    parts = [update.valid, update.value, *update.indices]
    arrays, missing = yield from tabulated(evaluator, node.free, update.vars, parts, frame, demand, True)
    shape = np.broadcast_shapes(base.array.shape[:depth] + (1,) * len(update.vars), *(array.shape for array in arrays))
    own, (valid, value, *indices) = base.array.shape[depth:], arrays
    evaluator.reserve(frame, prod(shape[:depth] + own))
    evaluator.spend(prod(shape[:depth] + own))
    result = np.array(np.broadcast_to(base.array, shape[:depth] + own), order="C")
    inside, flat = valid, np.zeros((), np.int64)
    for index, length in zip([*lane_indices(shape, depth, len(shape)), *indices], result.shape):
        inside, flat = inside & (index >= 0) & (index < length), flat * length + index
    outside = np.any(valid & ~inside, tuple(range(depth, len(shape))))
    if wanted(demand, outside):
        raise UncheckedAccess(node)
    inside = np.broadcast_to(inside, shape)
    places, values = np.broadcast_to(flat, shape)[inside], np.broadcast_to(value, shape)[inside]
    if update.combine == "set":
        result.reshape(-1)[places] = values
    else:
        totals = result.astype(_accumulator(result.dtype, update.combine) if update.vars else result.dtype, copy=False)
        MEANINGS[update.combine].at(totals.reshape(-1), places, values.astype(totals.dtype))
        result = totals.astype(result.dtype, copy=False)
    return LaneValues(result, either(either(missing, base.missing), np.asarray(outside)))
