"""Whether a kernel will need a value that it uses only in some arm, or in a loop that may have no round.

An array that may fail must not be computed unless it is needed, and is too costly for each thread to compute for
itself. Often the host can tell from the sizes; if not, a first kernel finds out whether any thread will ask for it.
"""

from collections.abc import Iterable
from functools import partial, reduce

from ikun.lowering.analysis.placement import Need, Placement, outside, repeated
from ikun.lowering.array.rewrite import replaced
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node, walk


class _Demand:
    """For each node, a bool that says whether evaluating it evaluates the value; None if only running it can tell."""

    def __init__(self, b: Builder, placement: Placement, value: Node, kept: frozenset[Node], exact: bool) -> None:
        self._b, self._placement, self._kept, self._exact = b, placement, kept, exact
        self._bound: set[Node] = set()
        self.found: dict[Node, Node | None] = {value: b.true}

    def any_of(self, nodes: Iterable[Node]) -> Node | None:
        b = self._b
        parts = [part for node in nodes if (part := self.found.get(node, b.false)) is not b.false]
        known = [part for part in dict.fromkeys(parts) if part is not None]
        if b.true in known:
            return b.true
        return None if None in parts else reduce(partial(b.prim, "or"), known or [b.false])

    def of(self, node: Node) -> Node | None:
        b = self._b
        first = self.any_of(node.args if node.op == "mark" else outside(node))
        is_loop = node.bound or node.op == "scatter"
        later = self._in_rounds(node) if is_loop else self._in_arms(node) if node.op in ("if", "guard") else b.false
        if first is b.true or later is b.false:
            return first
        if first is None or later is None:
            return None
        return later if first is b.false else b.choose(first, b.true, later)

    def _in_arms(self, node: Node) -> Node | None:
        b, arms = self._b, node.args[1:]
        then, otherwise = self.any_of(arms[:1]), self.any_of(arms[1:])
        if then is None or otherwise is None or then is otherwise:
            return then and otherwise
        either, needs = self.any_of(arms), dict(self._placement.uses(node))
        if not self._exact and either and not either.free and needs[arms[0]] > Need.MAYBE:
            return either  # if it is not needed, the run fails anyway
        return b.choose(node.args[0], then, otherwise)

    def _in_rounds(self, loop: Node) -> Node | None:
        b, parts = self._b, repeated(loop)
        sure = self.any_of(part for part, need in parts.items() if need > Need.MAYBE)
        found = sure if sure is b.true else self.any_of(parts)
        if found is not sure and found is not None:
            if loop.op != "scatter" or sure is not b.false:
                return None
            found = b.choose(loop.args[loop.bound + 1], found, b.false)
        for var in reversed(loop.args[: loop.bound]):
            if found is None or found is b.false or (var.op == "state" and var in found.free):
                return found if found is b.false else None
            if var in self._kept:
                if var in self._bound:
                    return None  # two loops bind it, and a condition may be about the other's
                self._bound.add(var)
            elif var.op == "var":
                some = b.prim("gt", var.extent, b.zero)
                found = b.reduce("or", var, b.false, found) if var in found.free else b.choose(some, found, b.false)
        return found


def demand(
    b: Builder, placement: Placement, loop: Node, value: Node, kept: frozenset[Node] = frozenset(), exact: bool = False
) -> Node | None:
    """A bool that says whether evaluating `loop` evaluates `value`; None if only running it can tell.

    It says so for each value of the variables `kept`, which are bound within `loop`. Unless it is `exact`, it may
    also hold where a check fails first.
    """
    b.origins, needs = loop.origins, _Demand(b, placement, value, kept, exact)
    for node in walk([loop], lambda node: node.serial > value.serial):
        needs.found[node] = needs.of(node)
    needed = needs.found[loop]
    if needed is None or value not in walk([needed], lambda node: node.serial >= value.serial):
        return needed
    if kept:
        return None
    # A condition may use the value, but is evaluated only once it is known not to reach it: zeros can stand in.
    zeros = b.tabulate([b.var(size) for size in value.shape], b.const(0, value.dtype))
    return replaced(b, [needed], {value: zeros})[0] if all(map(placement.safe, value.shape)) else None


def is_needed_alike(b: Builder, placement: Placement, loop: Node, value: Node, variables: frozenset[Node]) -> bool:
    """Whether `loop` needs `value` for all values of those variables, or for none."""
    needed = demand(b, placement, loop, value, variables, exact=not placement.checks_itself(value))
    return needed is not None and needed.free.isdisjoint(variables)
