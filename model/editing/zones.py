"""Which nodes make up the body of each Lambda and Repeat, and which a context reaches."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter

from ikun.model.document.graph import Graph, Node
from ikun.model.editing.edit import Rect, is_name, parameters, position, text_of
from ikun.model.editing.loops import Loop
from ikun.model.formula import free_names

Variable = str | tuple[str]  # a name, or the id of a Reg
_MOST_NESTED = 24  # zones that overlap more deeply than this, on average, would explain nothing and cost much
_NONE: frozenset[Variable] = frozenset()


@dataclass(frozen=True)
class Zone:
    owner: str  # the member that ends it: a loop, a Lambda or a WithContext
    kind: str  # "Map" for any loop over elements, or else the owner's
    title: str
    members: frozenset[str]
    entries: tuple[str, ...] = ()  # of a loop: the members at which data enters


def names_read(node: Node) -> list[str]:
    """The names that the node itself looks up in its scope."""
    if node.kind == "Symbol":
        return [] if node.data.get("type") else [text_of(node, "name")]
    return (
        [name for name in sorted(free_names(text_of(node, "text"))) if not node.sources(name)]
        if node.kind == "Formula"
        else []
    )


def open_ports(node: Node) -> list[str]:
    """The ports of a Formula that have no wire."""
    return [port.name for port in node.ports if not node.sources(port.name)] if node.kind == "Formula" else []


def updated_regs(nodes: Mapping[str, Node], repeat: Node) -> list[str]:
    def wired(node: Node, port: str) -> list[Node]:
        return [nodes[source] for source in node.sources(port) if source and source in nodes]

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
        self.order = list(TopologicalSorter(self.sources).static_order())
        for id in self.order if bound else ():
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


def find_zones(shown: Mapping[str, Node], graph: Graph, loops: Mapping[str, Loop]) -> list[Zone]:
    """The zones among the nodes of one level, smallest first."""
    drawn = [loop for id, loop in loops.items() if id == loop.node.id and id in shown]
    if not drawn and not any(node.kind in ("Lambda", "Repeat", "WithContext") for node in shown.values()):
        return []
    nodes = {**shown, **{part.id: part for loop in drawn for part in loop.parts}}
    wired = {source for id in nodes for source in graph.dag.predecessors(id)} - nodes.keys()
    typed_in = (graph[id] for id in sorted(wired) if graph.dag.nodes[id]["data"].get("inline"))
    nodes |= {node.id: node for node in typed_in}  # a name typed into a port reads its scope too
    scopes = Scopes(nodes)
    members, budget = {}, _MOST_NESTED * len(nodes)
    for owner in scopes.binds:
        members[owner] = scopes.body(owner)
        if (budget := budget - len(members[owner])) < 0:
            return []
    by_binder = {loop.node.id if loop.node.kind == "Repeat" else loop.parts[0].id: loop for loop in drawn}
    for id, loop in by_binder.items():
        members[id].update(filter(shown.__contains__, loop.entries))
    _adopt_unwired_parameters(scopes, members)
    for id, node in nodes.items():
        if node.kind == "WithContext":
            members[id] = scopes.upstream(id, lambda id: nodes[id].kind not in ("WithContext", "Symbol"))

    _complete(scopes, members)
    zones = []
    for id, inside in members.items():
        boxes = frozenset(filter(shown.__contains__, inside))
        if folded := by_binder.get(id):
            end, entries = folded.node, tuple(filter(shown.__contains__, folded.entries))
            kind = "Repeat" if end.kind == "Repeat" else "Map"
            zones.append(Zone(end.id, kind, _loop_title(folded), boxes | {end.id}, entries))
        else:
            zones.append(Zone(id, nodes[id].kind, _title(nodes, nodes[id]), boxes))
    return sorted((zone for zone in zones if len(zone.members) > 1), key=lambda zone: len(zone.members))


def _complete(scopes: Scopes, members: dict[str, set[str]]) -> None:
    """A zone also takes in the zones that end in it, and the constants and functions that serve it alone."""
    users: dict[str, list[str]] = {id: [] for id in scopes.order}
    constant: set[str] = set()
    for id in scopes.order:
        for source in scopes.sources[id]:
            users[source].append(id)
        if scopes.nodes[id].kind != "Symbol" and not scopes.free[id] and constant.issuperset(scopes.sources[id]):
            constant.add(id)
    movable = constant | {id for id in scopes.binds if scopes.nodes[id].kind == "Lambda"}
    for owner in filter(members.__contains__, scopes.order):
        inside = members[owner]
        waiting = list(inside)
        while waiting:
            id = waiting.pop()
            more = {source for source in scopes.sources[id] if source in movable and inside.issuperset(users[source])}
            more = more.union(members.get(id, ())) - inside
            inside |= more
            waiting += more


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
            _, nearest = min(
                (math.dist(here, position(scopes.nodes[each]) or (math.inf, 0)), each) for each in candidates
            )
            members[nearest].add(id)


def _loop_title(loop: Loop) -> str:
    if loop.node.kind == "Repeat":
        return "each round"
    is_fold = loop.node.title in ("Reduce", "scan")
    return "for each " + ", ".join(parameters(loop.parts[0])[is_fold:])


def _title(nodes: Mapping[str, Node], owner: Node) -> str:
    if label := text_of(owner, "label"):
        return label
    if owner.kind == "Lambda":
        return "λ " + ", ".join(parameters(owner))
    contexts = [nodes[id].kind for id in owner.sources("context") if id and id in nodes]
    return "each round" if owner.kind == "Repeat" else next(iter(contexts), "context")


def nested_zones(zones: list[Zone]) -> dict[str, list[str]]:
    """For each zone's owner, the owners of the zones inside it."""
    order = {zone.owner: number for number, zone in enumerate(zones)}
    return {zone.owner: [id for id in zone.members if order.get(id, n) < n] for n, zone in enumerate(zones)}


def title_area(zone: Zone, area: Rect) -> Rect:
    return Rect(area.left, area.top, area.left + 30 + 7 * len(zone.title), area.top + 24)
