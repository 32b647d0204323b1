"""The nodes that only tie a loop together. While the loop is drawn as a zone, they have no box of their own."""

from ikun.model.document.graph import Graph, Node
from ikun.model.language.kinds import KINDS

PART_PORTS = {"Lambda": {"body"}, "StateUpdate": {"target", "value"}, "Seq": {"items"}}
_FUNCTION_PORTS = {name: "f" for name, kind in KINDS.items() if kind.port("f") and kind.port("x")}
_OPERATORS = ("tabulate", "scan")  # their first argument is the function
LOOP_KINDS = frozenset({*_FUNCTION_PORTS, "Extension", "Repeat"})


def function_port(node: Node) -> str | None:
    """The port whose first wire is the function that the node calls for each element."""
    if node.kind == "Extension":
        return "args" if node.data.get("name") in _OPERATORS else None
    return _FUNCTION_PORTS.get(node.kind)


def argument_ports(node: Node, count: int) -> list[tuple[str, int]]:
    """For each of the first `count` parameters of that function, the port and position that feed it."""
    if node.kind == "Extension":
        return [("args", place) for place in range(1, 1 + (min(count, 2) if node.title == "scan" else count))]
    fixed = {"Reduce": [("init", 0), ("x", 0)], "Filter": [("x", 0)]}
    return fixed[node.kind][:count] if node.kind in fixed else [("x", place) for place in range(count)]


def loop_parts(graph: Graph, node: Node) -> list[Node]:
    """A Map's Lambda, or a Repeat's StateUpdates and their Seq. None unless all serve this loop alone."""
    port = "body" if node.kind == "Repeat" else function_port(node)
    if port is None or not (first := next(iter(node.sources(port)), None)):
        return []
    parts = [graph[first]]
    if node.kind == "Repeat":
        steps = parts[0].sources("items") if parts[0].kind == "Seq" else (first,)
        updates = [graph[id] for id in steps if id and graph[id].kind == "StateUpdate"]
        regs = {id for update in updates for id in update.sources("target") if id and graph[id].kind == "Reg"}
        parts = [*parts[: parts[0].kind == "Seq"], *updates] if steps and len(regs) == len(steps) else []
    elif parts[0].kind != "Lambda":
        return []
    return parts if all(_is_plain(graph, part) for part in parts) else []


def _is_plain(graph: Graph, part: Node) -> bool:
    has_more = any(part.data.get(key) for key in ("label", "comment", "bypass", "inline"))
    return not has_more and part.inputs.keys() <= PART_PORTS[part.kind] and graph.dag.out_degree(part.id) == 1


def hidden_parts(graph: Graph, node: Node) -> list[Node]:
    """Those parts, unless the user has asked to see them: the loop's `collapsed` is then false."""
    return loop_parts(graph, node) if node.kind in LOOP_KINDS and node.data.get("collapsed") is not False else []


def loop_of(graph: Graph, part: Node) -> Node | None:
    """The loop that the node is a part of, hidden or not."""
    user = part
    while user.kind in PART_PORTS and (id := next(graph.dag.successors(user.id), None)):
        user = graph[id]
        if any(each.id == part.id for each in loop_parts(graph, user)):
            return user
    return None


def is_hidden(graph: Graph, node: Node) -> bool:
    loop = loop_of(graph, node) if node.kind in PART_PORTS else None
    return loop is not None and loop.data.get("collapsed") is not False
