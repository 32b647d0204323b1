"""Stores what both the host and the GPU need, where each would compute other bits for it."""

from collections import defaultdict

from ikun.lowering.array.rewrite import Renamer
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.node import MATHS, Mark, Node, walk
from ikun.model.ir.program import Program

COMPUTED_ONCE = Rule("compute on one side", "The host and the GPU would round this differently, so one computes it.")
_SIDES_DIFFER = (MATHS - {"floor", "ceil", "round"}) | {"pow", "mul_add"}


def store_shared_values(program: Program, log: Log) -> Program:
    nodes = list(walk(program.roots))
    if not any(_place(node) == "cpu" for node in nodes):
        return program
    approximate: set[Node] = set()
    for node in nodes:
        own = (node.op in _SIDES_DIFFER and node.dtype.is_float) or node.op == "foreign"
        if node.op != "mark" and (own or not approximate.isdisjoint(node.args)):
            approximate.add(node)
    places: dict[Node, set[str]] = defaultdict(set, {root: {"gpu"} for root in program.roots})
    taken = set(program.roots)  # by something that is itself on one side only
    for node in reversed(nodes):
        inside = {place} if (place := _place(node)) else places[node]
        for arg in node.args:
            places[arg] |= inside
        if len(inside) == 1 or (node.free and node in taken):
            taken.update(node.args)
    shared = {node for node in taken & approximate if len(places[node]) > 1 and not node.free}
    # A loop's results are stored already.
    return _Storer(program, {node for node in shared if node.op == "tabulate" or not node.bound}, log).program(program)


def _place(node: Node) -> str | None:
    return str(node.attr.kind) if node.op == "mark" and node.attr.kind in ("cpu", "gpu") else None


class _Storer(Renamer):
    def __init__(self, program: Program, shared: set[Node], log: Log) -> None:
        super().__init__(program.builder)
        self._shared, self._log = shared, log

    def leaves(self, node: Node) -> bool:
        return node not in self._shared

    def finish(self, old: Node, new: Node) -> Node:
        if old not in self._shared:
            return new
        stored = self.b.mark(Mark("stored", min(old.origins, default="")), new)
        self._log.fired(COMPUTED_ONCE, old.origins, new, stored)
        return stored
