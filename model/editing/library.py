"""The functions of `std` and of the files beside a graph: which one a node calls, and copying it in as a group."""

import re
from pathlib import Path
from typing import NamedTuple

import networkx as nx

from ikun.model.document.file import load
from ikun.model.document.graph import Graph, Node, Wire
from ikun.model.editing import clipboard
from ikun.model.editing.definitions import Definition, Definitions, called_import
from ikun.model.editing.edit import Edit, ids_of_kind, is_name, level_of, parameters, text_of, unused_name
from ikun.model.editing.wiring import connect
from ikun.model.editing.zones import open_ports
from ikun.model.errors import GraphError
from ikun.model.language import standard
from ikun.model.operators import OPERATORS


class Function(NamedTuple):
    definition: Definition
    path: Path

    def read(self) -> tuple[Graph, Node]:
        """Its file, and its Export there."""
        library = load(self.path)
        exports = (library[id] for id in ids_of_kind(library, "Export"))
        return library, next(each for each in exports if text_of(each, "name") == self.definition.symbol)


def called_function(graph: Graph, node: Node) -> Function | None:
    """For a Formula, the first that it calls by name."""
    if imported := node if node.kind == "Import" else called_import(graph, node):
        module, symbols = text_of(imported, "module"), [text_of(imported, "symbol")]
    else:
        called = re.findall(r"(?<![\w.])(\w+)\s*\(", text_of(node, "text")) if node.kind == "Formula" else []
        module, symbols = standard.MODULE, [name for name in called if name not in OPERATORS and not node.sources(name)]
    definitions = Definitions(graph)
    if not symbols or module in definitions.modules:
        return None
    offered = {each.symbol: each for each in definitions.of_module(module)}
    return next((Function(offered[name], definitions.files[module]) for name in symbols if name in offered), None)


def copy_in(edit: Edit, id: str) -> str:
    """Makes a group of the function that the node calls, and has it call that instead. Returns the group's Module."""
    graph, node = edit.graph, edit.graph[id]
    if (function := called_function(graph, node)) is None:
        raise GraphError("Select a node that calls a function of a library")
    (library, export), symbol = function.read(), function.definition.symbol
    name = unused_name(symbol, [*Definitions(graph).modules, *Definitions(graph).files])
    needed = nx.ancestors(library.dag, export.id) | {export.id}
    inside = Edit(clipboard.copy(library, needed, level_of(library, export)))
    _show_parameters(inside, needed)
    module = inside.graph.fresh_id("module")
    own = (inside.graph[each] for each in inside.graph if level_of(inside.graph, inside.graph[each]) is None)
    inside.put(
        *[each if each.data.get("inline") else each.with_data(group=module, pos=None, reroutes=None) for each in own]
    )
    inside.put(inside.graph[export.id].with_data(name=name))
    inside.put(Node(module, "Module", {"name": name, "group": module}, {"items": (export.id,)}))
    renamed, _ = clipboard.paste(edit, inside.graph)
    if imported := node if node.kind == "Import" else called_import(graph, node):
        edit.put(imported.with_data(module=name, symbol=name))
    else:
        edit.put(new := Node(graph.fresh_id("import"), "Import", {"module": name, "symbol": name, "inline": True}))
        connect(edit, Wire(new.id, id, symbol))
    return renamed.get(module, module)


def _show_parameters(edit: Edit, ids: set[str]) -> None:
    """A Formula that reads the function's parameters by name gets wires from their Symbols."""
    graph = edit.graph
    nodes = [graph[id] for id in sorted(ids)]
    functions = [node for node in nodes if node.kind == "Lambda"]
    symbols = {text_of(node, "name"): node.id for node in nodes if is_name(node) and not node.data.get("inline")}
    for name in parameters(functions[0]) if len(functions) == 1 else ():
        for formula in (node for node in nodes if name in open_ports(node)):
            if name not in symbols:
                edit.put(symbol := Node(graph.fresh_id(name), "Symbol", {"name": name}))
                symbols[name] = symbol.id
            connect(edit, Wire(symbols[name], formula.id, name))
