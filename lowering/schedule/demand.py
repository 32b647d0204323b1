"""Whether a kernel will need a value that it uses only in some arm.

An array that may fail must not be computed unless it is needed, and is too costly for each thread to compute for
itself. So a first kernel finds out whether any thread will ask for it.
"""

from functools import reduce

from ikun.lowering.placement import outside, repeated
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node, walk


def demand(b: Builder, loop: Node, value: Node) -> Node | None:
    """A bool that says whether evaluating `loop` evaluates `value`; None if only running it can tell."""
    needs: dict[Node, Node | None] = {value: b.true}

    def any_of(parts: list[Node | None]) -> Node | None:
        if b.true in parts:
            return b.true
        known = [part for part in parts if part is not None]
        wanted = [part for part in dict.fromkeys(known) if part is not b.false]
        return reduce(lambda x, y: b.prim("or", x, y), wanted or [b.false]) if len(known) == len(parts) else None

    def of(node: Node) -> Node | None:
        first = any_of([needs[arg] for arg in outside(node)]) if node.op != "mark" else needs[node.args[0]]
        later = [
            needs[arg]
            for arg in (repeated(node) if node.bound else node.args[1:] if node.op in ("if", "guard") else ())
        ]
        if first is b.true or all(part is b.false for part in later):
            return first
        if first is not b.false or None in later or node.op in ("fold", "scan", "while"):
            return None
        then, otherwise = [part for part in (*later, b.false) if part][:2]
        if node.op in ("if", "guard"):
            return b.choose(node.args[0], then, otherwise)
        found = then
        if node.op == "scatter":
            valid = node.args[node.bound + 1]
            update = any_of([needs[arg] for arg in node.args[node.bound + 2 :]])
            if needs[valid] is not b.false or update is None:
                return needs[valid] if needs[valid] is b.true else None
            found = b.choose(valid, update, b.false)
        for var in reversed(node.args[: node.bound]):
            found = b.reduce("or", var, b.false, found)
        return found

    b.origins = loop.origins
    for node in walk([loop]):
        if node not in needs:
            needs[node] = of(node) if node.serial > value.serial else b.false
    return needs[loop]
