"""The functions that a graph can call by name, and what the places of a list port are called."""

from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from ikun import assets
from ikun.model.document.file import SUFFIX, loads
from ikun.model.document.graph import Graph, Node
from ikun.model.editing.edit import ids_of_kind, is_inline, parameters, text_of
from ikun.model.editing.loop_parts import hidden_parts
from ikun.model.editing.settings import syntax_fault
from ikun.model.errors import GraphError
from ikun.model.formula import PRIVATE, parse
from ikun.model.language.kinds import Port
from ikun.model.operators import OPERATORS

_LARGEST_NEIGHBOUR, _MOST_NEIGHBOURS = 200_000, 60  # of the files beside a graph that are read for the palette


class Definition(NamedTuple):
    module: str
    symbol: str
    parameters: tuple[str, ...]
    help: str


def called_import(graph: Graph, node: Node) -> Node | None:
    """The Import inside an Apply: together they are drawn as one node, named after the function."""
    functions = [graph[id] for id in node.sources("func") if id] if node.kind == "Apply" else []
    return next((each for each in functions if each.kind == "Import" and is_inline(graph, each)), None)


def _parameters_of(node: Node) -> tuple[str, ...] | None:
    """None if the node is not plainly a function."""
    if node.kind == "Formula" and not syntax_fault(text := text_of(node, "text")):
        root = parse(text).parts[parse(text).root]
        return tuple(name.partition(PRIVATE)[0] for name in root.data["params"]) if root.kind == "Lambda" else None
    return tuple(parameters(node)) if node.kind == "Lambda" else None


def _exported(graph: Graph, module: str, exports: list[Node]) -> list[Definition]:
    bodies = ((export, _parameters_of(graph[id])) for export in exports for id in export.sources("body") if id)
    return [
        Definition(module, text_of(e, "name"), names, text_of(e, "comment")) for e, names in bodies if names is not None
    ]


@lru_cache(maxsize=256)
def _read(path: Path, content: bytes) -> list[Definition]:
    """By content, since a file can change and keep its time."""
    try:
        graph = loads(content)
    except GraphError:
        return []
    return _exported(graph, path.name.removesuffix(SUFFIX), [node for node in graph.nodes() if node.kind == "Export"])


def _in_file(path: Path) -> list[Definition]:
    try:
        is_small = path.is_file() and path.stat().st_size < _LARGEST_NEIGHBOUR
        return _read(path, path.read_bytes()) if is_small else []
    except (OSError, ValueError):
        return []


class Definitions:
    """Make a new one after an edit."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._of_file = cache(_in_file)

    @cached_property
    def modules(self) -> dict[str, Node]:
        ids = ids_of_kind(self.graph, "Module")
        return {text_of(self.graph[id], "name"): self.graph[id] for id in ids}

    @cached_property
    def files(self) -> dict[str, Path]:
        """By module name. A file beside the graph comes before a bundled library."""
        own = self.graph.path
        beside = sorted(own.parent.glob(f"*{SUFFIX}"))[:_MOST_NEIGHBOURS] if own else []
        paths = [*sorted((Path(assets.__file__).parent / "std").glob(f"*{SUFFIX}")), *beside]
        return {path.name.removesuffix(SUFFIX): path for path in paths if path != own}

    def of_module(self, name: str) -> list[Definition]:
        if module := self.modules.get(name):
            return _exported(self.graph, name, [self.graph[id] for id in module.sources("items") if id])
        return self._of_file(self.files[name]) if name in self.files else []

    def all(self) -> list[Definition]:
        return [each for name in {**self.modules, **self.files} for each in self.of_module(name)]

    def group_of(self, node: Node) -> str | None:
        """The Module of the group that a node calls or imports."""
        imported = node if node.kind == "Import" else called_import(self.graph, node)
        module = self.modules.get(text_of(imported, "module")) if imported else None
        return module.id if module and module.data.get("group") == module.id else None

    def slots(self, node: Node, port: Port) -> tuple[tuple[str, ...], bool]:
        """The names of a list port's first places, and whether it takes more."""
        if (
            port.many
            and node.title != "scan"
            and (parts := hidden_parts(self.graph, node))
            and port.name in ("x", "args")
        ):
            first = ("f", "n") if node.kind == "Extension" else ("x",)
            return (*first, *(f"{first[-1]} {n}" for n in range(2, len(parameters(parts[0])) + 1))), True
        if node.kind == "Extension" and port.name == "args":
            operator = OPERATORS.get(text_of(node, "name"))
            if operator and operator.name == "record":  # both of its parameters repeat
                return operator.params * max(1, (len(node.sources("args")) + 1) // 2), True
            return (operator.params, operator.variadic) if operator else ((port.name,), True)
        if node.kind == "Apply" and port.name == "args":
            for function in (self.graph[id] for id in node.sources("func") if id):
                known = self.of_module(text_of(function, "module")) if function.kind == "Import" else []
                found = next((each.parameters for each in known if each.symbol == function.data.get("symbol")), None)
                if found is not None:
                    return found, False
        return (port.name,), True
