"""Finds the folds over a row of one array and a column of another, and their operands."""

from typing import NamedTuple

from ikun.lowering.analysis.forms import evaluated, is_long, is_long_fold, is_loop
from ikun.lowering.analysis.placement import Need
from ikun.lowering.schedule.analysis.nest import Nest, all_nodes, is_load
from ikun.lowering.schedule.codegen.monoids import Folds
from ikun.model.ir.node import Node


class Operands(NamedTuple):
    """The largest parts of the folds' elements that read memory, and do not depend on both the row and the column."""

    row: Node
    of_rows: list[Node]
    of_columns: list[Node]


def operands_of(axes: Nest, folds: Folds, row: Node) -> Operands | None:
    host, both = axes.host, {row, axes.column}

    def is_part(node: Node) -> bool:
        return folds.var not in node.free or not both <= node.free

    found = Operands(row, [], [])
    mixed = evaluated(host.placement, folds.elements, is_part)
    if any(is_loop(node) or node.op == "index" for node in mixed):
        return None
    needs = evaluated(host.placement, folds.elements, host.has)
    for part in dict.fromkeys(arg for node in mixed for arg in node.args if arg not in mixed):
        if folds.var in part.free and any(is_load(host, node) for node in all_nodes(host, [part])):
            if needs[part] is not Need.ALWAYS and not host.placement.safe(part):
                return None
            (found.of_columns if axes.column in part.free else found.of_rows).append(part)
        elif not both.isdisjoint(part.free) and any(element.fallible for element in folds.elements):
            return None  # past the end of an axis, it would meet the operands of another row or column
    return found if found.of_columns and any(row in part.free for part in found.of_rows) else None


def folds_of(axes: Nest) -> list[Node]:
    """The long folds, if they can run side by side, and there is no other long loop."""
    return side_by_side(axes, list(filter(is_long, axes.nodes)))


def side_by_side(axes: Nest, loops: list[Node]) -> list[Node]:
    """`loops`, if they are folds of one length that every element needs; else none."""
    host = axes.host
    if not loops or not all(map(is_long_fold, loops)) or len({(fold.args[0].extent, fold.depth) for fold in loops}) > 1:
        return []
    extent, needs = loops[0].args[0].extent, evaluated(host.placement, axes.elements, host.has)
    if not host.knows(extent):
        return []
    sure = all(fold in needs and (needs[fold] is Need.ALWAYS or host.placement.safe(fold)) for fold in loops)
    return loops if sure else []
