"""The order of a kernel's inputs and outputs in its signature."""

from collections.abc import Sequence

from ikun.model.document.graph import Graph, Node
from ikun.model.editing.edit import Edit, find, ids_of_kind, text_of

KINDS_IN_ORDER = {"inputs": "Symbol", "outputs": "Export"}


def _is_listed(graph: Graph, node: Node) -> bool:
    return bool(node.data.get("type")) if node.kind == "Symbol" else not graph.dag.out_degree(node.id)


def _rank(node: Node) -> tuple[bool, float, str]:
    order = node.data.get("order")
    return (False, order, text_of(node, "name")) if isinstance(order, int | float) else (True, 0, text_of(node, "name"))


def in_order(graph: Graph, kind: str) -> list[Node]:
    """The inputs (Symbol) or the outputs (Export), as the compiler orders them. An input may have several nodes."""
    return sorted((graph[id] for id in ids_of_kind(graph, kind) if _is_listed(graph, graph[id])), key=_rank)


def names_in_order(graph: Graph, kind: str) -> list[str]:
    return list(dict.fromkeys(text_of(node, "name") for node in in_order(graph, kind)))


def set_order(edit: Edit, kind: str, names: Sequence[str]) -> None:
    places = {name: place for place, name in enumerate(dict.fromkeys(names))}
    numbered = ((node, places.get(text_of(node, "name"))) for node in in_order(edit.graph, kind))
    edit.put(*(node.with_data(order=place) for node, place in numbered if node.data.get("order") != place))


def number_new(edit: Edit) -> None:
    """The inputs and outputs that the edit has made come last. The others keep the order that they had."""
    graph = edit.graph
    for kind in KINDS_IN_ORDER.values():
        new = set()
        for id, old in edit.before.items():
            was_listed = old is not None and (kind == "Export" or old.data.get("type"))
            if not was_listed and (node := find(graph, id)) and node.kind == kind and _is_listed(graph, node):
                new.add(id)
        if new:
            nodes = sorted(in_order(graph, kind), key=lambda node: node.id in new)
            set_order(edit, kind, [text_of(node, "name") for node in nodes])
