"""One undoable step, and the keys that say where a node is drawn."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ikun.model.document.graph import Changes, Graph, Node
from ikun.model.editing.layout import Point
from ikun.model.editing.loop_parts import hidden_parts, is_hidden, loop_of

Level = str | None  # what the canvas shows: the inside of a group's Module, by its id, or the top
REACH = 2_000_000  # the canvas ends this far from its origin
# Keys that change how a graph is drawn and nothing else.
DRAWING_KEYS = frozenset({"pos", "comment", "inline", "collapsed", "group", "reroutes", "frames"})


class Edit:
    """Changes a graph at once, and keeps what undoes all of it. Its new nodes are drawn at `level`."""

    def __init__(self, graph: Graph, level: Level = None) -> None:
        self.graph, self.level = graph, level
        self.before: dict[str, Node | None] = {}
        self.data_before = graph.data
        self.is_draft = False  # True: more of the same is coming, so other nodes need not make way yet

    def apply(self, changes: Changes) -> None:
        for id, node in self.graph.apply(changes).items():
            self.before.setdefault(id, node)

    def put(self, *nodes: Node) -> None:
        self.apply({node.id: node for node in nodes})

    def set_data(self, **values: Any) -> None:
        """Sets keys of the file itself; None removes one."""
        removed = {key for key, value in values.items() if value is None}
        self.graph.data = {key: value for key, value in (self.graph.data | values).items() if key not in removed}

    def roll_back(self) -> None:
        self.graph.apply(self.before)
        self.graph.data = self.data_before

    def after(self) -> dict[str, Node | None]:
        return {id: find(self.graph, id) for id in self.before}


def find(graph: Graph, id: str) -> Node | None:
    return graph[id] if id in graph.dag else None


def ids_of_kind(graph: Graph, *kinds: str) -> list[str]:
    """Quicker than reading every node."""
    return [id for id, stored in graph.dag.nodes(data=True) if stored["kind"] in kinds]


class Rect(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def grown(self, margin: float, above: float = 0.0) -> "Rect":
        return Rect(self.left - margin, self.top - margin - above, self.right + margin, self.bottom + margin)

    def moved(self, dx: float, dy: float) -> "Rect":
        return Rect(self.left + dx, self.top + dy, self.right + dx, self.bottom + dy)

    def meets(self, other: "Rect") -> bool:
        return (
            self.left < other.right and other.left < self.right and self.top < other.bottom and other.top < self.bottom
        )

    def holds(self, other: "Rect") -> bool:
        return (
            self.left <= other.left
            and other.right <= self.right
            and self.top <= other.top
            and other.bottom <= self.bottom
        )


def around(rects: Iterable[Rect]) -> Rect:
    lefts, tops, rights, bottoms = zip(*rects)
    return Rect(min(lefts), min(tops), max(rights), max(bottoms))


def numbers(value: object, count: int) -> tuple[float, ...] | None:
    """`value` as so many coordinates, if it is that: a file may hold anything."""
    if isinstance(value, list | tuple) and len(value) == count:
        for number in value:
            if not isinstance(number, int | float) or not -REACH <= number <= REACH:
                return None
        return tuple(value)
    return None


def position(node: Node) -> Point | None:
    point = numbers(node.data.get("pos"), 2)
    return None if point is None else (point[0], point[1])


def at(node: Node, x: float, y: float) -> Node:
    return node.with_data(pos=[round(max(-REACH, min(REACH, number))) for number in (x, y)])


def reroutes(node: Node) -> dict[str, list[Point]]:
    """The points that the wires from each source pass through on their way into the node."""
    given = node.data.get("reroutes")
    if not isinstance(given, dict):
        return {}
    lists = {source: points for source, points in given.items() if isinstance(points, list)}
    return {source: [(p[0], p[1]) for p in points if numbers(p, 2)] for source, points in lists.items()}


def with_reroutes(node: Node, routes: dict[str, list[Point]]) -> Node:
    rounded = {source: [[round(x), round(y)] for x, y in points] for source, points in routes.items() if points}
    return node.with_data(reroutes=rounded or None)


def preview_of(node: Node) -> dict[str, Any]:
    return preview if isinstance(preview := node.data.get("preview"), dict) else {}


def with_preview(node: Node, **settings: object) -> Node:
    """None removes a setting."""
    kept = {key: value for key, value in (preview_of(node) | settings).items() if value is not None}
    return node.with_data(preview=kept or None)


def is_inline(graph: Graph, node: Node) -> bool:
    """Whether the node is drawn as text in the one port that it feeds."""
    return node.data.get("inline") is True and not any(node.wires()) and len(graph.uses(node.id)) == 1


def has_box(graph: Graph, node: Node) -> bool:
    return not is_inline(graph, node) and not is_hidden(graph, node)


def drawn_in(graph: Graph, id: str) -> str:
    """The node whose box shows this one."""
    node = graph[graph.uses(id)[0].target if is_inline(graph, graph[id]) else id]
    return loop.id if is_hidden(graph, node) and (loop := loop_of(graph, node)) else node.id


def level_of(graph: Graph, node: Node) -> Level:
    return _level(graph, node.data.get("group"))


def _level(graph: Graph, group: object) -> Level:
    return group if isinstance(group, str) and group in graph and graph[group].kind == "Module" else None


def nodes_at(graph: Graph, level: Level) -> list[Node]:
    """The nodes that have a box at that level."""
    return [node for node in graph.nodes() if level_of(graph, node) == level and has_box(graph, node)]


def places_at(graph: Graph, level: Level) -> dict[str, Point]:
    """The positions of the nodes at that level. Quicker than reading every node."""
    stores = graph.dag.nodes(data=True)
    keys = ((id, s["data"]) for id, s in stores if "pos" in s["data"] and not is_hidden(graph, s["node"]))
    found = ((id, numbers(data.get("pos"), 2)) for id, data in keys if _level(graph, data.get("group")) == level)
    return {id: (point[0], point[1]) for id, point in found if point}


def with_inlined(graph: Graph, ids: Iterable[str]) -> set[str]:
    """Those nodes, and what is drawn in their ports or hidden in their loops."""
    ids = set(ids)
    ids.update([part.id for id in ids for part in hidden_parts(graph, graph[id])])
    sources = {source for id in ids for source in graph.dag.predecessors(id)} - ids
    return ids | {source for source in sources if is_inline(graph, graph[source])}


def text_of(node: Node, key: str) -> str:
    value = node.data.get(key)
    return value if isinstance(value, str) else ""


def parameters(node: Node) -> list[str]:
    """A Lambda's parameters; none for another kind."""
    names = node.data.get("params") if node.kind == "Lambda" else None
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def is_name(node: Node) -> bool:
    """Whether the node is a Symbol that is not an input."""
    return node.kind == "Symbol" and not node.data.get("type")


def unused_name(wish: str, taken: Iterable[str]) -> str:
    taken, stem = set(taken), wish.rstrip("0123456789")
    return next(name for name in (wish, *(f"{stem}{n}" for n in range(2, len(taken) + 3))) if name not in taken)
