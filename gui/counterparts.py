"""Which open graphs are each other's forward and backward graph, and which of their nodes belong together."""

from collections.abc import Sequence

from ikun.gui.document import Document
from ikun.model.document.graph import Graph

_SUFFIX, _PREFIX, _LINKS = "_backward", "grad_", "forward"


def is_backward(graph: Graph) -> bool:
    """Whether its outputs are all gradients."""
    names = [str(node.data.get("name")) for node in graph.nodes() if node.kind == "Export"]
    return bool(names) and all(name.startswith(_PREFIX) for name in names)


def counterpart(document: Document, documents: Sequence[Document]) -> Document | None:
    """The backward graph of `NAME` is `NAME_backward`. Of several, it is the one in the nearest tab."""
    name, place = document.graph.name, documents.index(document) if document in documents else 0
    nearest = sorted(documents, key=lambda other: abs(documents.index(other) - place - 0.1))
    if is_backward(document.graph) and name.endswith(_SUFFIX):
        return next((other for other in nearest if other.graph.name + _SUFFIX == name), None)
    return next((other for other in nearest if other.graph.name == name + _SUFFIX), None)


def linked_nodes(document: Document, other: Document) -> set[str]:
    """The nodes of `other` that are derived from the selection of `document`, or that it is derived from."""

    def sources(graph: Graph, id: str) -> set[str]:
        listed = graph[id].data.get(_LINKS)
        return set(map(str, listed)) if isinstance(listed, list) else set()

    if other.graph.name + _SUFFIX == document.graph.name:
        return set[str]().union(*(sources(document.graph, id) for id in document.selection if id in document.graph))
    return {id for id in other.graph if not sources(other.graph, id).isdisjoint(document.selection)}
