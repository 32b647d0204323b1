"""Maps that are larger than what they read, such as `a[:, None] * b`. Each element is computed where it is read."""

from typing import NamedTuple

from ikun.model.ir.node import Node, nest, subscripts, walk

_MOST_MAPS = 16  # that one element is computed through: each reader does all that again


class Element(NamedTuple):
    """A read of such a map: once `checks` have passed, `body` with `variables` at `indices`."""

    checks: list[Node]
    variables: list[Node]
    indices: list[Node]
    body: Node


class Broadcasts:
    def __init__(self, nodes: list[Node]) -> None:
        """`nodes` come after their arguments."""
        self._maps: dict[Node, int] = {}  # how many of them an element goes through
        self.elements: dict[Node, Element] = {}
        for node in nodes:
            if node.op == "index" and not node.shape:
                self._note_read(node)
            elif node.op == "tabulate" and 0 < (count := self._count(node)) <= _MOST_MAPS:
                self._maps[node] = count

    def _note_read(self, read: Node) -> None:
        (array, indices), checks = subscripts(read), []
        while array.op == "guard":
            check, array = array.args
            checks.append(check)
        if array in self._maps:
            variables, body = nest(array)
            self.elements[read] = Element(checks, variables, indices, body)

    def _count(self, array: Node) -> int:
        variables, body = nest(array)
        axes = {var for var in array.free if var.op == "var"}.union(variables)
        if len(set(variables)) < len(array.shape) or len(axes) < 2:
            return 0
        own = list(walk([body], lambda node: not node.free.isdisjoint(variables) and not node.bound))
        inside = (arg for node in own for arg in (node, *node.args) if not arg.free.isdisjoint(variables))
        if any(node.bound or node.op in ("if", "guard", "foreign") for node in inside):
            return 0
        reads = [node for node in own if node.op == "index" and not node.shape]
        through = [self._maps[_unguarded(subscripts(read)[0])] for read in reads if read in self.elements]
        is_larger = len(reads) > 1 and not any(read.free >= axes for read in reads)
        return 1 + sum(through) if through or is_larger else 0


def _unguarded(array: Node) -> Node:
    while array.op == "guard":
        array = array.args[1]
    return array
