"""Finds the rows that a flat index is divided into, so that a loop can go along each with no division."""

from collections.abc import Sequence

from ikun.lowering.analysis.forms import evaluated
from ikun.lowering.analysis.offsets import exactly_over, flat_offset
from ikun.lowering.analysis.placement import Need
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.schedule.analysis.nest import is_load
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.model.ir.node import Node, subscripts
from ikun.model.ir.polynomial import Polynomial

_SHORTEST = 128  # to divide by a small constant costs less than a loop for each row


def divisions(host: PlanBuilder, var: Node, roots: Sequence[Node]) -> dict[Node, Need]:
    """Those of `var` that `roots` make. A load at the flat offset itself makes none."""

    def is_whole(node: Node) -> bool:
        atoms = flat_offset(host.b, *subscripts(node)).atoms if is_load(host, node) else [node]
        return all(atom is var or var not in atom.free for atom in atoms)

    needs = evaluated(host.placement, roots, is_whole)
    return {node: need for node, need in needs.items() if node.op in ("quotient", "remainder") and node.args[0] is var}


def in_rows(host: PlanBuilder, var: Node, roots: Sequence[Node]) -> tuple[Node, Node, list[Node]] | None:
    """Variables for the row and the column, and `roots` in terms of those. They may still use `var` too."""
    b, found = host.b, divisions(host, var, roots)
    lengths = (node.args[1] for node, need in found.items() if node.op == "remainder" and need is Need.ALWAYS)
    length = next((each for each in lengths if not each.free and not each.fallible), None)
    if length is None or (length.op == "const" and length.attr < _SHORTEST):
        return None
    row, column = b.var(var.extent), b.var(length)
    parts = {b.prim("quotient", var, length): row, b.prim("remainder", var, length): column}
    for node in [node for node in found if node not in parts]:
        if node.op == "quotient" and (rows := exactly_over(Polynomial.of(node.args[1]), Polynomial.of(length))):
            parts[node] = b.prim("quotient", row, rows.build(b))
    return row, column, replaced(b, roots, parts)
