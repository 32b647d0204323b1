"""The functions that a graph can call by name, and what the places of a list port are called."""

from ikun.model.editing.edit import is_inline
from ikun.model.graph import Graph, Node
from ikun.model.kinds import Port


def is_operator(name: str) -> bool:
    return False


def called_import(graph: Graph, node: Node) -> Node | None:
    """The Import inside an Apply: together they are drawn as one node, named after the function."""
    functions = [graph[id] for id in node.sources("func") if id] if node.kind == "Apply" else []
    return next((each for each in functions if each.kind == "Import" and is_inline(graph, each)), None)


class Definitions:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def slots(self, node: Node, port: Port) -> tuple[tuple[str, ...], bool]:
        return (port.name,), True
