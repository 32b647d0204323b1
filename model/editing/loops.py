"""Loops drawn as zones: data enters at the parameters or the Regs, and the body's result leaves at the loop's node.

Only the drawing differs from the graph. A Map's `x` port shows on its parameter's box, and its Lambda's `body` port on
the Map's own.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import is_
from typing import NamedTuple

from ikun.model.document.graph import Graph, Node
from ikun.model.editing.edit import ids_of_kind, is_inline, is_name, level_of, parameters, text_of
from ikun.model.editing.loop_parts import PART_PORTS, argument_ports, hidden_parts


class Loop(NamedTuple):
    node: Node
    parts: tuple[Node, ...]  # they have no box
    entries: tuple[str, ...]  # the boxes at its left edge: its parameters' Symbols, or its Regs
    moved: dict[tuple[str, int], str]  # the entry that shows each of those ports and positions of `node`

    @property
    def ids(self) -> set[str]:
        return {self.node.id, *self.entries, *(part.id for part in self.parts)}


def find_loops(graph: Graph) -> dict[str, Loop]:
    """By the id of each loop's node, parts and entries."""
    kept: dict[str, dict[str, Loop]] = vars(graph.dag)["__networkx_cache__"]  # networkx empties it at each change
    if "loops" not in kept:
        kept["loops"] = _found_loops(graph)
    return kept["loops"]


def _found_loops(graph: Graph) -> dict[str, Loop]:
    users = {user for id in ids_of_kind(graph, *PART_PORTS) for user in graph.dag.successors(id)}
    drawn = [(graph[id], parts) for id in sorted(users) if (parts := tuple(hidden_parts(graph, graph[id])))]
    symbols = _parameter_symbols(graph, {parts[0].id: node for node, parts in drawn if node.kind != "Repeat"})
    found: dict[str, Loop] = {}
    for node, own in drawn:
        if node.kind == "Repeat":
            targets = (id for part in own for id in part.sources("target") if id and id not in found)
            entries = tuple(id for id in targets if level_of(graph, graph[id]) == level_of(graph, node))
            # A while loop's condition is worked out in the body, so it ends at the right like any result.
            inside = _downstream(graph, entries, partial(is_, node))
            moved = {("count", 0): entries[0]} if entries and inside.isdisjoint(node.sources("count")) else {}
        else:
            names = parameters(own[0])
            ports = zip(argument_ports(node, len(names)), dict.fromkeys(names))
            moved = {port: symbols[node.id, name] for port, name in ports if (node.id, name) in symbols}
            entries = tuple(moved.values())
        loop = Loop(node, own, entries, moved)
        found |= dict.fromkeys(loop.ids, loop)
    return found


def _downstream(graph: Graph, starts: tuple[str, ...], ends: Callable[[Node], bool]) -> set[str]:
    """Those nodes and all that they feed, up to and including the nodes at which the walk `ends`."""
    found, waiting = set(starts), list(starts)
    while waiting:
        users = set(graph.dag.successors(waiting.pop())) - found
        found |= users
        waiting += (id for id in users if not ends(graph[id]))
    return found


def _parameter_symbols(graph: Graph, by_function: dict[str, Node]) -> dict[tuple[str, str], str]:
    """The Symbol that stands for each parameter, by the loop's id and the parameter's name."""
    binders: dict[str, list[str]] = defaultdict(list)
    for id in ids_of_kind(graph, "Lambda") if by_function else ():
        for name in parameters(graph[id]):
            binders[name].append(id)
    named = (graph[id] for id in sorted(ids_of_kind(graph, "Symbol") if by_function else ()))
    found: dict[tuple[str, str], str] = {}
    unwired = []

    def claim(symbol: Node, function: str) -> bool:
        loop, name = by_function.get(function), text_of(symbol, "name")
        if loop is None or (loop.id, name) in found or level_of(graph, loop) != level_of(graph, symbol):
            return False
        found[loop.id, name] = symbol.id
        return True

    for symbol in named:
        if is_name(symbol) and (name := text_of(symbol, "name")) in binders and not is_inline(graph, symbol):
            reached = _readers_of(graph, symbol, name)
            if len(reached) == 1:
                claim(symbol, reached[0])
            elif not reached:
                unwired.append(symbol)
    for symbol in unwired:  # a body that is being built keeps its parameters
        any(claim(symbol, function) for function in sorted(binders[text_of(symbol, "name")]))
    return found


def _readers_of(graph: Graph, symbol: Node, name: str) -> list[str]:
    """The Lambdas that bind the name and that the Symbol reaches."""
    reached = _downstream(graph, (symbol.id,), lambda user: name in parameters(user))
    return [id for id in reached if name in parameters(graph[id])]
