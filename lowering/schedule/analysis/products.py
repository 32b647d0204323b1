"""Finds the folds over a row of one array and a column of another, and their operands."""

from collections.abc import Sequence
from typing import NamedTuple

from ikun.lowering.analysis.forms import evaluated, is_long, is_long_fold, is_loop
from ikun.lowering.analysis.offsets import unflatten, volume
from ikun.lowering.analysis.placement import Need
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.schedule.analysis.nest import Nest, all_nodes, is_load
from ikun.lowering.schedule.codegen.monoids import Folds
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.model.ir.monoids import neutral
from ikun.model.ir.node import MONOIDS, Loop, Node


class Operands(NamedTuple):
    """The largest parts of the folds' elements that read memory, and do not depend on both the row and the column."""

    row: Node
    of_rows: list[Node]
    of_columns: list[Node]


def operands_of(axes: Nest, folds: Folds, row: Node) -> Operands | None:
    return operands_in(axes.host, folds.elements, folds.var, row, axes.column)


def operands_in(host: PlanBuilder, elements: Sequence[Node], var: Node, row: Node, column: Node) -> Operands | None:
    both, found = {row, column}, Operands(row, [], [])
    mixed = evaluated(host.placement, elements, lambda node: var not in node.free or not both <= node.free)
    if any(is_loop(node) or node.op == "index" for node in mixed):
        return None
    needs = evaluated(host.placement, elements, host.has)
    for part in dict.fromkeys(arg for node in mixed for arg in node.args if arg not in mixed):
        if var in part.free and any(is_load(host, node) for node in all_nodes(host, [part])):
            if needs[part] is not Need.ALWAYS and not host.placement.safe(part):
                return None
            (found.of_columns if column in part.free else found.of_rows).append(part)
        elif not both.isdisjoint(part.free) and any(element.fallible for element in elements):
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


def folds_by_length(axes: Nest) -> list[list[Node]]:
    """The long loops, if they are folds with no long loop in them, and those of each length can run side by side."""
    loops, groups = list(filter(is_long, axes.nodes)), dict[Node, list[Node]]()
    if not all(map(is_long_fold, loops)) or any(is_long(n) for x in loops for n in all_nodes(axes.host, x.args[1:])):
        return []
    for loop in loops:
        groups.setdefault(loop.args[0].extent, []).append(loop)
    return list(groups.values()) if all(side_by_side(axes, group) for group in groups.values()) else []


def terms_of(fold: Node) -> Sequence[Node]:
    return fold.args[2:] if fold.op == "reduce" else Loop.of(fold).elements


def with_flat_folds(axes: Nest) -> Nest:
    """`axes` with each fold of folds as one, so that a convolution over channels is a product too."""
    b, joined = axes.host.b, dict[Node, Node]()
    for fold in evaluated(axes.host.placement, axes.elements, axes.host.has):
        levels = [fold]
        while _continues(axes.host, fold, levels[-1]):
            levels.append(levels[-1].args[2])
        if len(levels) > 1:
            b.origins = frozenset[str]().union(*(level.origins for level in levels))
            variables = [level.args[0] for level in levels]
            flat = b.var(volume(b, [var.extent for var in variables]))
            moving = [var for var in variables if var.extent is not b.one]
            indices = dict(zip(moving, unflatten(b, flat, [var.extent for var in moving])))
            element = axes.host.substitute(levels[-1].args[2], dict.fromkeys(variables, b.zero) | indices)
            joined[fold] = b.reduce(fold.attr, flat, fold.args[1], element)
    return axes.of(replaced(b, axes.elements, joined)) if joined else axes


def _continues(host: PlanBuilder, fold: Node, level: Node) -> bool:
    """Whether the elements of `level` are folds that `fold` could take into its own rounds."""
    if fold.op != "reduce" or fold.attr not in MONOIDS or (inner := level.args[2]).op != "reduce":
        return False
    alike = inner.attr == fold.attr and inner.args[1] is neutral(host.b, fold.attr, inner.args[1])
    var, outer = inner.args[0], level.args[0]
    return (
        alike and host.knows(var.extent) and var.extent is not host.b.zero and var is not outer and outer in inner.free
    )
