"""Adds several elements at once to folds that repair their totals, so that one repair serves them all."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain, zip_longest

from ikun.lowering.analysis.placement import Need
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.model.ir.node import Node

Elements = Callable[[], AbstractContextManager[None]]
"""Loops over those of the batch."""


def add_batch(folds: Folds, totals: Values, place: Value | None, elements: Elements) -> None:
    merges = {node: folds.merges[node] for node in folds.nodes if node in folds.merges}
    plain = [node for node in folds.nodes if node not in merges]
    before = dict(zip(folds.nodes, folds.split(folds.load(totals, place))))
    states = {state: value for node, each in merges.items() for state, value in zip(each.states, before[node])}
    with folds.code.scope(states):
        batch: dict[Node, Values] = {}
        for levels in zip_longest([plain], *(each.with_elements.levels for each in merges.values()), fillvalue=()):
            batch |= _fold_plainly(folds, list(dict.fromkeys(chain(*levels))), elements)
        folds.store(totals, place, folds.after_batch(before, batch))


def _fold_plainly(merged: Folds, nodes: Sequence[Node], elements: Elements) -> dict[Node, Values]:
    code = merged.code
    captured = (each for node in nodes for each in code.placement.body(node).captured.items())
    code.evaluate(node for node, need in captured if need is Need.ALWAYS and not node.shape)
    folds = Folds(code, nodes, merged.var)
    total = folds.variables(name="batch_{}")
    with elements():
        folds.accumulate(total, folds.element())
    folds.define(values := folds.load(total))
    return dict(zip(nodes, folds.split(values)))
