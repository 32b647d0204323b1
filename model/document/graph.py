"""The document: a networkx MultiDiGraph whose edges are keyed by port and position.

Every edit is `Graph.apply(changes)`: it is all or nothing, and returns the changes that undo it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import networkx as nx

from ikun.model.errors import Diagnostic, GraphError, Severity
from ikun.model.formula import port_names
from ikun.model.gc_pause import paused_collector
from ikun.model.language.kinds import KINDS, Port

Wired = str | None | tuple[str | None, ...]  # what is on a port: a node's id, nothing, or a list of those


class Wire(NamedTuple):
    source: str
    target: str
    port: str
    position: int = 0


@dataclass(frozen=True, slots=True)
class Node:
    """A node as a value. `data` holds its settings and optional keys, as in the file; never change it in place."""

    id: str
    kind: str
    data: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Wired] = field(default_factory=dict)

    @property
    def title(self) -> str:
        name = self.data.get("name")
        return name if self.kind == "Extension" and isinstance(name, str) and name else self.kind

    @property
    def ports(self) -> tuple[Port, ...]:
        """The kind's ports, or a Formula's free names; then any other port that has a wire."""
        known = KINDS[self.kind].ports if self.kind in KINDS else ()
        if self.kind == "Formula" and isinstance(text := self.data.get("text"), str):
            known = tuple(map(Port, port_names(text)))
        names = {port.name for port in known}
        others = (name for name in self.inputs if name not in names and any(self.sources(name)))
        return known + tuple(Port(name, many=isinstance(self.inputs[name], tuple)) for name in others)

    def sources(self, port: str) -> tuple[str | None, ...]:
        """What is on a port, in order. None is a gap in a list."""
        wired = self.inputs.get(port)
        return wired if isinstance(wired, tuple) else () if wired is None else (wired,)

    def wires(self) -> Iterator[Wire]:
        for port in self.inputs:
            for position, source in enumerate(self.sources(port)):
                if source is not None:
                    yield Wire(source, self.id, port, position)

    def with_data(self, **values: Any) -> Node:
        """This node with those keys set; None removes a key."""
        removed = {key for key, value in values.items() if value is None}
        return replace(self, data={key: value for key, value in {**self.data, **values}.items() if key not in removed})

    def with_input(self, port: str, wired: str | Sequence[str | None] | None) -> Node:
        """This node with all that is on `port` replaced."""
        inputs = {**self.inputs, port: wired if wired is None or isinstance(wired, str) else tuple(wired)}
        if wired is None or inputs[port] == ():
            del inputs[port]
        return replace(self, inputs=inputs)

    def with_sources(self, renamed: Mapping[str, str | None]) -> Node:
        """This node with its wires moved to other sources. None unwires: a list closes up."""
        node = self
        for port, wired in self.inputs.items():
            if isinstance(wired, str) and wired in renamed:
                node = node.with_input(port, renamed[wired])
            elif isinstance(wired, tuple) and any(source in renamed for source in wired):
                kept = (source for source in wired if source is None or renamed.get(source, source) is not None)
                node = node.with_input(port, [source and renamed.get(source, source) for source in kept])
        return node


Changes = Mapping[str, Node | None]  # by id: the node as it is to be, or None to remove it


class Graph:
    """`dag` is the only store, and is changed only by `apply`.

    Its edges run from a value to its user, keyed `(port, position)`. Each of its nodes has the attribute `node`, and
    for queries that node's `kind` and `data`.
    """

    def __init__(
        self,
        nodes: Iterable[Node] = (),
        data: Mapping[str, Any] | None = None,
        path: Path | None = None,
        converted: bool = False,
    ):
        self.data: dict[str, Any] = dict(data or {})  # the file's own keys: name, frames...
        self.path = path  # where imports and foreign sources are looked for
        self.converted = converted  # read from another program's format: `path` is not ours to save over
        self.dag: nx.MultiDiGraph[str] = nx.MultiDiGraph()
        self._ranks: dict[str, int] = {}  # outlives a node, so that undoing its removal restores the file's order
        given = {node.id: node for node in nodes}
        for node in given.values():
            _check_wires(node, given.__contains__)
        with paused_collector():
            self._write(given, dict.fromkeys(given))
        _check_cycles((id for id, node in given.items() if node.inputs), self.dag.predecessors)

    @property
    def name(self) -> str:
        name = self.data.get("name")
        stem = self.path.name.removesuffix(".json").removesuffix(".ikun") if self.path else ""
        return name if isinstance(name, str) and name else stem or "kernel"

    def __len__(self) -> int:
        return len(self.dag)

    def __contains__(self, id: object) -> bool:
        return id in self.dag

    def __iter__(self) -> Iterator[str]:
        return iter(self.dag)

    def __getitem__(self, id: str) -> Node:
        node: Node = self.dag.nodes[id]["node"]
        return node

    def __reduce__(self) -> tuple[Any, ...]:
        rows = [(node.id, node.kind, node.data, node.inputs) for node in self.nodes()]
        return _unpickle, (rows, self.data, self.path, self.converted)

    def nodes(self) -> list[Node]:
        """Every node, in the file's order."""
        return [self[id] for id in sorted(self.dag, key=self._ranks.__getitem__)]

    def uses(self, id: str) -> list[Wire]:
        """The wires that leave a node."""
        edges: Iterable[Any] = self.dag.out_edges(id, keys=True)
        return [Wire(id, target, *key) for _, target, key in edges]

    def copy(self) -> Graph:
        return Graph(self.nodes(), self.data, self.path, self.converted)

    def fresh_id(self, stem: str, taken: Container[str] = ()) -> str:
        """An id such as `map2` that is neither in the graph nor in `taken`."""
        stem = stem.lower().rstrip("0123456789") or "node"
        number = 1
        while (id := f"{stem}{number}") in self or id in taken:
            number += 1 + number // 16  # strides grow, so that pasting thousands of nodes stays linear
        return id

    def would_cycle(self, source: str, target: str) -> bool:
        """Whether a wire from `source` into `target` would close a loop."""
        return nx.has_path(self.dag, target, source)

    def apply(self, changes: Changes) -> dict[str, Node | None]:
        """Adds, replaces and removes nodes, and returns the changes that undo that.

        Removing a node also unwires its users. A wire to nowhere or a cycle is a GraphError, and nothing changes.
        """
        changes, dag = dict(changes), self.dag
        gone = dict.fromkeys(id for id, node in changes.items() if node is None and id in dag)
        for user in {user for id in gone for user in dag.successors(id)} - changes.keys():
            changes[user] = self[user].with_sources(gone)
        undo = {id: self[id] if id in dag else None for id in changes}
        rewired = [node for id, node in changes.items() if node and not _same_wires(node, undo[id])]
        for node in rewired:
            _check_wires(node, lambda id: changes[id] is not None if id in changes else id in dag)
        self._write(changes, undo)
        try:
            _check_cycles((node.id for node in rewired), dag.predecessors)
        except GraphError:
            self._write(undo, changes)
            raise
        return undo

    def _write(self, changes: Changes, before: Changes) -> None:
        dag, edges = self.dag, list[Wire]()
        for id, node in changes.items():
            old = before[id]
            if node is None:
                if old is not None:
                    dag.remove_node(id)
                continue
            dag.add_node(id, node=node, kind=node.kind, data=node.data)
            self._ranks.setdefault(id, len(self._ranks))
            if not _same_wires(node, old):
                if old is not None:
                    dag.remove_edges_from(list(dag.in_edges(id, keys=True)))
                edges.extend(node.wires())
        for source, target, port, position in edges:
            dag.add_edge(source, target, (port, position))


def _check_wires(node: Node, exists: Callable[[str], bool]) -> None:
    for wire in node.wires():
        if not exists(wire.source):
            message = f"port '{wire.port}' is wired to '{wire.source}', and there is no node with that id"
            raise GraphError(Diagnostic(node.id, Severity.ERROR, message, port=wire.port, title=node.title))


def _check_cycles(starts: Iterable[str], sources: Callable[[str], Iterable[str]]) -> None:
    """Refuses a cycle upstream of those nodes. `nx.find_cycle` is quadratic when it starts from many."""
    done = set[str]()
    for start in starts:
        trail = {} if start in done else {start: iter(sources(start))}
        while trail:
            source = next(trail[next(reversed(trail))], None)
            if source is None:
                done.add(trail.popitem()[0])
            elif source in trail:
                ids = list(trail)
                cycle = ids[ids.index(source) :][::-1]
                route = " -> ".join([*cycle[:8], *["..."] * (len(cycle) > 8), cycle[0]])
                mend = "A value cannot depend on itself; a loop is a Repeat with a Reg."
                raise GraphError(Diagnostic(cycle[0], Severity.ERROR, f"the wires form a cycle: {route}", mend=mend))
            elif source not in done:
                trail[source] = iter(sources(source))


def _same_wires(node: Node, old: Node | None) -> bool:
    return node.inputs == (old.inputs if old else {})


def _unpickle(rows: list[tuple[Any, ...]], data: dict[str, Any], path: Path | None, converted: bool) -> Graph:
    return Graph((Node(*row) for row in rows), data, path, converted)
