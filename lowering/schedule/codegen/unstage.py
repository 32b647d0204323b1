"""Fuses again, for the schedules that give up a stage or need a view as a map."""

from collections.abc import Mapping

from ikun.lowering.array.fuse import FUSION, LONGEST_CHOICE, pick
from ikun.lowering.array.rewrite import Rewriter
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.trace import Log
from ikun.model.ir.node import Node


class _Unstager(Rewriter):
    def __init__(self, host: PlanBuilder, inner_only: bool, only: Mapping[Node, Node] | None) -> None:
        super().__init__(host.b, FUSION, Log(host.target))
        self._host, self._inner_only, self._only = host, inner_only, only

    def keeps(self, node: Node) -> bool:
        is_outer = not node.free and bool(node.depth) and node.op != "tabulate"
        return self._host.has(node) or (
            is_outer and (self._inner_only or (self._only is not None and node.op != "guard"))
        )

    def improve(self, node: Node) -> Node | None:
        if self._only is None:
            return node.args[0] if node.op == "mark" else super().improve(node)
        if node.op == "index" and node.args[0] in self._only:
            return self.b.index(self._only[node.args[0]], node.args[1])
        return super().improve(node)


def unstaged(host: PlanBuilder, node: Node, inner_only: bool = False, only: Mapping[Node, Node] | None = None) -> Node:
    """`node` with stages computed where they are used: all, those inside its loops, or `only` those, as those maps."""
    return _Unstager(host, inner_only, only)(node)


def as_map(host: PlanBuilder, array: Node) -> Node:
    """`array` as a map over its own elements."""
    b, variables = host.b, [host.b.var(size) for size in array.shape]
    b.origins = array.origins

    def element(of: Node, indices: list[Node]) -> Node:
        if host.has(of) or not indices:
            return b.index(of, *indices)
        if of.op == "tabulate":
            return element(host.substitute(of.args[1], {of.args[0]: indices[0]}), indices[1:])
        if of.op == "if":
            return b.choose(of.args[0], element(of.args[1], indices), element(of.args[2], indices))
        if of.op == "stack" and len(of.args) <= LONGEST_CHOICE:
            return pick(b, indices[0], [element(item, indices[1:]) for item in of.args])
        return b.index(of, *indices)

    return b.tabulate(variables, element(array, variables))
