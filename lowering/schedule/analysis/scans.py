"""Finds the scan or the Filter that maps read element by element."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import evaluated, is_long, is_parallel_scan, reads_scan_from_end, streamed_scan
from ikun.lowering.analysis.placement import Need, outside
from ikun.lowering.array.fuse import unfiltered
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.schedule.analysis.domain import Domain, opened
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.thread_codegen import may_not_end
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import I64


class Scan(NamedTuple):
    """A scan, and what is made of each of its elements."""

    node: Node
    var: Node
    elements: Sequence[Node]  # one for each of the job's writes
    reads: Mapping[Node, int]  # the nodes in them that stand for the scan's results at `var`
    keep: Node | None = None  # for a filter: the scan counts this, and says where each kept element goes
    kept: str | None = None  # for a filter: the buffer for how many were kept
    rows: Domain | None = None  # if each of those has a scan of its own
    folds: Sequence[Node] = ()  # if the elements are those of these folds, and are not written
    is_mirrored: bool = False  # whether the element for `var` is written that far from the end

    def tile_count(self, along: h.Expr) -> h.Expr:
        return h.product(self.rows.count if self.rows else 1, along)


def in_scan_order(host: PlanBuilder, elements: list[Node], var: Node) -> tuple[list[Node], Node]:
    """If `elements` read a scan from its end: those that read it at `var`, and their place. A GPU writes backwards."""
    nodes = evaluated(host.placement, elements, lambda node: var not in node.free) if host.target.gpu else ()
    mirrors = [node.args[1] for node in nodes if reads_scan_from_end(node, var) and not host.has(node.args[0])]
    if not mirrors:
        return elements, var
    return replaced(host.b, elements, {var: mirrors[0]} | dict.fromkeys(mirrors, var)), mirrors[0]


def scan_of(host: PlanBuilder, rows: Sequence[Node]) -> Scan | None:
    """The one scan that the vectors `rows` are made from, element by element."""
    if not all(row.op == "tabulate" and len(row.shape) == 1 and row.shape == rows[0].shape for row in rows):
        return None
    var = host.b.var(rows[0].shape[0])
    elements, place = in_scan_order(host, [opened(host, row, [var]) for row in rows], var)
    found = streamed_scan(host.placement, elements, var, host.has)
    if not found or not is_parallel_scan(found[0]) or may_not_end(host, [found[0], *elements]):
        return None
    return Scan(found[0], var, elements, found[1], is_mirrored=place is not var)


def filter_of(host: PlanBuilder, vectors: Sequence[Node]) -> Scan | None:
    """The one filter that `vectors` are made from, element by element."""
    b = host.b
    if not all(each.op == "tabulate" and each.shape == vectors[0].shape[:1] for each in vectors):
        return None
    slot = b.var(vectors[0].shape[0])
    if not (found := unfiltered(host.substitute, slot, [opened(host, vector, [slot]) for vector in vectors])):
        return None
    var, keep, elements = found
    counting = b.prefix("add", var, b.zero, b.cast(keep, I64))
    return None if may_not_end(host, [keep, *elements]) else Scan(counting, var, elements, {}, keep)


def scanned_axis(host: PlanBuilder, element: Node, variables: Sequence[Node]) -> int | None:
    """The axis along which `element` reads a scan, if it reads one and needs no other memory."""
    found = (streamed_scan(host.placement, in_scan_order(host, [element], var)[0], var, host.has) for var in variables)
    return next((axis for axis, scan in enumerate(found) if scan), None)


def folded_scan(domain: Domain) -> Scan | None:
    """The one scan that all the long loops in the elements of `domain` are folds of."""
    host, folds = domain.job.host, domain.folds
    needs = evaluated(host.placement, domain.elements, host.has)
    if not folds or any(
        fold.op != "reduce" or needs[fold] is not Need.ALWAYS or fold.depth != folds[0].depth for fold in folds
    ):
        return None
    var = host.b.var(folds[0].args[0].extent)
    if any(fold.args[0].extent is not var.extent for fold in folds) or not host.knows(var.extent):
        return None
    elements = [host.rebound(fold, var).args[2] for fold in folds]
    found = streamed_scan(host.placement, elements, var, host.has)
    rest = evaluated(
        host.placement, [*domain.elements, *(f.args[1] for f in folds)], lambda n: n in folds or host.has(n)
    )
    if (
        not found
        or not is_parallel_scan(scan := found[0])
        or any(map(is_long, rest))
        or may_not_end(host, domain.elements)
    ):
        return None
    loads = filter(is_element, host.placement.body(scan).inside)
    is_along = all(scan.args[0] in load.args[1].free for load in loads) and domain.var in scan.free
    if (
        not is_along
        or any(start.fallible for start in outside(scan))
        or any(fold.depth > scan.depth + 1 for fold in folds)
    ):
        return None
    return Scan(scan, var, elements, found[1], rows=domain, folds=folds)
