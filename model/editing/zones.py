"""Which nodes make up the body of each Lambda and Repeat, and which a context reaches."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter

from ikun.model.editing.edit import Rect, around, parameters, position, text_of
from ikun.model.graph import Graph, Node
from ikun.model.layout import CLUSTER_MARGIN, CLUSTER_TITLE

Variable = str | tuple[str]  # a name, or the id of a Reg
_NONE: frozenset[Variable] = frozenset()


@dataclass(frozen=True)
class Zone:
    owner: str  # the Lambda, Repeat or WithContext, which is one of the members
    kind: str
    title: str
    members: frozenset[str]


def names_read(node: Node) -> list[str]:
    """The names that the node itself looks up in its scope."""
    if node.kind == "Symbol":
        return [] if node.data.get("type") else [text_of(node, "name")]
    return [port.name for port in node.ports if not node.sources(port.name)] if node.kind == "Formula" else []


def updated_regs(nodes: Mapping[str, Node], repeat: Node) -> list[str]:
    def wired(node: Node, port: str) -> list[Node]:
        return [nodes[source] for source in node.sources(port) if source in nodes]

    steps = [
        step for body in wired(repeat, "body") for step in (wired(body, "items") if body.kind == "Seq" else [body])
    ]
    return [target.id for step in steps for target in wired(step, "target") if target.kind == "Reg"]


class Scopes:
    """The variables that each of `nodes` depends on, of `names` and those that a Lambda or Repeat among them binds."""

    def __init__(self, nodes: Mapping[str, Node], names: Iterable[str] = ()) -> None:
        self.nodes = nodes
        self.sources = {id: [w.source for w in node.wires() if w.source in nodes] for id, node in nodes.items()}
        self.binds: dict[str, frozenset[Variable]] = {}
        for id, node in nodes.items():
            if node.kind == "Lambda":
                self.binds[id] = frozenset(parameters(node))
            elif node.kind == "Repeat":
                self.binds[id] = frozenset((reg,) for reg in updated_regs(nodes, node))
        bound = _NONE.union(names, *self.binds.values())
        self.free: dict[str, frozenset[Variable]] = dict.fromkeys(nodes, _NONE)
        for id in TopologicalSorter(self.sources).static_order() if bound else ():
            own = bound.intersection([*names_read(nodes[id]), (id,)])
            self.free[id] = own.union(*[self.free[source] for source in self.sources[id]]) - self.binds.get(id, _NONE)

    def upstream(self, start: str, belongs: Callable[[str], object]) -> set[str]:
        """`start`, and all that reaches it through nodes that belong."""
        found, stack = {start}, [start]
        while stack:
            for source in self.sources[stack.pop()]:
                if source not in found and belongs(source):
                    found.add(source)
                    stack.append(source)
        return found

    def body(self, owner: str) -> set[str]:
        return self.upstream(owner, lambda id: self.free[id] & self.binds[owner])


def find_zones(shown: Mapping[str, Node], graph: Graph) -> list[Zone]:
    """The zones among the nodes of one level, smallest first."""
    wired = {source for id in shown for source in graph.dag.predecessors(id)} - shown.keys()
    typed_in = (graph[id] for id in sorted(wired) if graph.dag.nodes[id]["data"].get("inline"))
    nodes = {**shown, **{node.id: node for node in typed_in}}  # a name typed into a port reads its scope too
    scopes = Scopes(nodes)
    members = {owner: scopes.body(owner) for owner in scopes.binds}
    _adopt_unwired_parameters(scopes, members)
    for id, node in nodes.items():
        if node.kind == "WithContext":
            members[id] = scopes.upstream(id, lambda id: nodes[id].kind not in ("WithContext", "Symbol"))

    users: dict[str, list[str]] = {}
    for id, sources in scopes.sources.items():
        for source in sources:
            if not scopes.sources[source] and (nodes[source].kind != "Symbol" or is_name(nodes[source])):
                users.setdefault(source, []).append(id)
    for inside in members.values():  # constants that serve only the zone belong to it
        leaves = {source for id in inside for source in scopes.sources[id] if source in users}
        inside.update([leaf for leaf in leaves if inside.issuperset(users[leaf])])

    zones = [
        Zone(id, nodes[id].kind, _title(nodes, nodes[id]), frozenset(filter(shown.__contains__, inside)))
        for id, inside in members.items()
    ]
    return sorted((zone for zone in zones if len(zone.members) > 1), key=lambda zone: len(zone.members))


def is_name(node: Node) -> bool:
    """Whether the node is a Symbol that is not an input."""
    return node.kind == "Symbol" and not node.data.get("type")


def _adopt_unwired_parameters(scopes: Scopes, members: dict[str, set[str]]) -> None:
    """A parameter that does not reach its Lambda yet is shown with the nearest Lambda that has it."""
    owners: dict[Variable, list[str]] = {}
    for owner, variables in scopes.binds.items():
        for variable in variables:
            owners.setdefault(variable, []).append(owner)
    housed = set[str]().union(*members.values())
    for id, node in scopes.nodes.items():
        if id not in housed and is_name(node) and (candidates := owners.get(text_of(node, "name"))):
            here = position(node) or (0, 0)
            _, nearest = min((math.dist(here, position(scopes.nodes[each]) or here), each) for each in candidates)
            members[nearest].add(id)


def _title(nodes: Mapping[str, Node], owner: Node) -> str:
    if label := text_of(owner, "label"):
        return label
    if owner.kind == "Lambda":
        return "λ " + ", ".join(parameters(owner))
    contexts = [nodes[id].kind for id in owner.sources("context") if id in nodes]
    return "each round" if owner.kind == "Repeat" else next(iter(contexts), "context")


def nested_zones(zones: list[Zone]) -> dict[str, list[str]]:
    """For each zone's owner, the owners of the zones inside it."""
    order = {zone.owner: number for number, zone in enumerate(zones)}
    return {
        zone.owner: [
            id for id in zone.members if order.get(id, number) < number and zones[order[id]].members <= zone.members
        ]
        for number, zone in enumerate(zones)
    }


def zone_rects(
    zones: list[Zone], nested: dict[str, list[str]], rect_of: Callable[[str], Rect], rects: dict[str, Rect]
) -> dict[str, Rect]:
    """Puts the zones' areas into `rects`, by owner, and returns it."""
    for zone in zones:
        parts = [*map(rect_of, zone.members), *(rects[owner] for owner in nested[zone.owner])]
        rects[zone.owner] = around(parts).grown(CLUSTER_MARGIN, CLUSTER_TITLE)
    return rects
