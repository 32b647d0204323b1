"""Finds what a map reads along another axis than it writes."""

from ikun.lowering.analysis.forms import evaluated, is_loop
from ikun.lowering.analysis.placement import Need
from ikun.lowering.schedule.analysis.nest import Nest, is_load, runs_along
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.model.ir.node import Node


def turned_operands(axes: Nest, row: Node) -> list[Node]:
    """The largest parts of the elements that read memory along `row`, and not along the columns."""
    host = axes.host
    needs = evaluated(host.placement, axes.elements, host.has)
    turned, straight = set[Node](), set[Node]()
    for node, need in reversed(needs.items()):
        uses = [arg for arg, _ in host.placement.uses(node)]
        reads = is_load(host, node) and {row, axes.column} <= node.free
        if reads and runs_along(host, node, row) and not runs_along(host, node, axes.column):
            if need is Need.ALWAYS or host.placement.safe(node):
                turned.add(node)
        elif reads or not straight.isdisjoint(uses) or node.op == "part" or is_loop(node):
            straight.add(node)
        elif not turned.isdisjoint(uses):
            (turned if need is Need.ALWAYS or host.placement.safe(node) else straight).add(node)
    found: dict[Node, None] = {}

    def stop(node: Node) -> bool:
        if node in turned and node not in straight:
            found[node] = None
        return node in found or host.has(node)

    evaluated(host.placement, axes.elements, stop)
    return sorted(found, key=hash)


def is_transposed(host: PlanBuilder, array: Node) -> bool:
    """Whether the map needs a tile to read and write in order, and so cannot be written in another kernel's pass."""
    axes = Nest.unplanned(host, [array])
    return axes.has_one_shape and any(turned_operands(axes, row) for row in axes.variables[:-1])
