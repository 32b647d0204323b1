"""Joins again the row folds that were stored apart for the sake of other kernels, so that a row is read once."""

from collections.abc import Iterable, Mapping

from ikun.lowering.analysis.forms import inputs_of
from ikun.lowering.array.rewrite import replace
from ikun.lowering.schedule.analysis.domain import opened
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.host.planner import Planner
from ikun.lowering.schedule.planner.choose import Kind, form_of
from ikun.model.ir.node import Node, nest

_LONGEST_CHAIN = 6


def chained(planner: Planner, first: Node, order: Iterable[Node], users: Mapping[Node, set[Node]]) -> dict[Node, Node]:
    """`first`, and the maps in `order` that can share its kernel; each with the map to compute in its place."""
    host = planner.host
    form = form_of(host, first) if host.target.gpu and not planner.pending(_captured(host, first)) else None
    if not form or form.kind is not Kind.ROWS or form.extents != first.shape:
        return {}
    chain, read = {first: first}, inputs_of(host.placement, [first])
    for node in order:
        if len(chain) == _LONGEST_CHAIN:
            break
        if node.op != "tabulate" or node in chain or host.has(node) or node.shape[: len(first.shape)] != first.shape:
            continue
        marks = {mark: chain[each] for each in chain for mark in stores_of(users, each)}
        if not read & inputs_of(host.placement, [node]) or marks.keys().isdisjoint(_captured(host, node)):
            continue
        joined = _with_own_row(host, node, {mark: each for mark, each in marks.items() if each.shape == first.shape})
        if not planner.pending(_captured(host, joined)) and form_of(host, joined) == form:
            chain[node] = joined
    return chain


def stores_of(users: Mapping[Node, set[Node]], array: Node) -> list[Node]:
    """The marks by which the compiler chose to store `array`."""
    return sorted((user for user in users[array] if user.op == "mark" and user.attr.kind == "stored"), key=hash)


def _captured(host: PlanBuilder, array: Node) -> list[Node]:
    return list(host.placement.body(array).captured)


def _with_own_row(host: PlanBuilder, array: Node, stored: Mapping[Node, Node]) -> Node:
    """`array`, computing the elements of the maps `stored` that are in its own row, rather than reading them."""
    b = host.b
    variables = [b.var(var.extent) for var in nest(array)[0]]
    rows = {mark: variables[: len(mark.shape)] for mark in stored}
    own = {b.index(mark, *row): opened(host, stored[mark], row) for mark, row in rows.items()}
    b.origins = array.origins
    return b.tabulate(variables, replace(b, [opened(host, array, variables)], own)[0])
