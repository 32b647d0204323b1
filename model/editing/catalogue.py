"""All that can be added to a graph. An entry brings its plumbing ready wired."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import networkx as nx

from ikun.model.document.graph import Graph, Node, Wire
from ikun.model.editing import clipboard
from ikun.model.editing.arrange import laid_out, move
from ikun.model.editing.definitions import Definition, Definitions
from ikun.model.editing.edit import Edit, nodes_at, parameters, position, text_of, unused_name
from ikun.model.editing.faces import Faces
from ikun.model.editing.layout import Point
from ikun.model.editing.loop_parts import function_port
from ikun.model.editing.settings import literal, syntax_fault
from ikun.model.editing.wiring import best_row, connect, declared_sort
from ikun.model.editing.zones import names_read, open_ports
from ikun.model.formula import is_built_in
from ikun.model.language import standard
from ikun.model.language.kinds import KINDS, Family, Sort
from ikun.model.language.spellings import RENAMED
from ikun.model.operators import OPERATORS
from ikun.model.operators.table import Operator

_KEYWORDS = {
    "add": "plus", "sub": "minus", "mul": "times", "bit_not": "~", "get_index": "[] gather", "subscript": "[:] slice",
    "member": ".T .mT .shape field", "matmul": "gemm matrix product", "conv": "convolution", "var": "variance",
}  # fmt: skip
_DECLARATION = re.compile(r"(\w+)\s*:\s*(\S.*)")
_LABELLED = re.compile(r"(\w+)\s*:=(.*)")
_OUTPUT = re.compile(r"(?:->|→)\s*(\w+)|(\w+)\s*=(?!=)(.*)")


@dataclass(frozen=True)
class Entry:
    title: str
    section: str
    help: str
    nodes: tuple[Node, ...]  # the last gives the entry's value
    enters: str | None = None  # the node that takes an incoming wire, if not the last
    keywords: str = ""
    listed: bool = True  # False: found by searching only

    @property
    def root(self) -> Node:
        return self.nodes[-1]

    @property
    def is_call(self) -> bool:
        return [node.kind for node in self.nodes] == ["Import", "Apply"]

    def takes(self, sort: Sort) -> bool:
        node = next((node for node in self.nodes if node.id == self.enters), self.root)
        typed_in = {each.id for each in self.nodes if each.data.get("inline") and each.kind != "Import"}
        free = (port for port in node.ports if port.many or typed_in.issuperset(node.sources(port.name)))
        return any(port.accepts & sort for port in free)

    def gives(self, sort: Sort) -> bool:
        if self.root.kind == "Extension" or self.is_call:
            return bool(sort & (Sort.DATA | Sort.FUNCTION))
        return bool(declared_sort(self.root) & sort)


def _node(id: str, kind: str, data: dict[str, Any] | None = None, **ports: str | tuple[str, ...]) -> Node:
    return Node(id, kind, KINDS[kind].defaults() | (data or {}), ports)


def _typed_in(id: str, kind: str, **data: Any) -> Node:
    return _node(id, kind, data | {"inline": True})


def _plumbed(kind: str) -> tuple[Node, ...]:
    id, element, zero = (
        f"{kind.lower()}1",
        _node("v1", "Symbol", {"name": "v"}),
        _typed_in("value1", "Constant", value=0),
    )
    if kind == "Lambda":
        return element, _node(id, kind, body="v1")
    if kind.endswith("Map"):
        return element, _node("lambda1", "Lambda", body="v1"), _node(id, kind, f="lambda1")
    if kind == "Filter":
        test = _node("gt1", "Extension", {"name": "gt"}, args=("v1", "value1"))
        return element, zero, test, _node("lambda1", "Lambda", body="gt1"), _node(id, kind, f="lambda1")
    if kind == "Reduce":
        total, step = _node("acc1", "Symbol", {"name": "acc"}), _node("add1", "Extension", args=("acc1", "v1"))
        function = _node("lambda1", "Lambda", {"params": ["acc", "v"]}, body="add1")
        return total, element, step, function, zero, _node(id, kind, f="lambda1", init="value1")
    if kind == "Repeat":
        one, count = _typed_in("value2", "Constant", value=1), _typed_in("value3", "Constant", value=10)
        reg, step = _node("reg1", "Reg", value="value1"), _node("add1", "Extension", args=("reg1", "value2"))
        update = _node("update1", "StateUpdate", target="reg1", value="add1")
        return zero, reg, one, step, update, count, _node(id, kind, count="value3", body="update1")
    if kind == "Pipe":
        return _typed_in("value1", "StringConstant", value="stage"), _node(id, kind, metadata="value1")
    if kind == "Trap":
        return _typed_in("value1", "StringConstant", value="stopped"), _node(id, kind, body="value1")
    return (_node(id, kind),)


def _input(name: str, type: str) -> Entry:
    help = "An input of the kernel. Type  x: f32[n]  into the search to name and type it at once."
    return Entry(
        "Input", Family.INTERFACE, help, (_node(name, "Symbol", {"name": name, "type": type}),), keywords="symbol"
    )


def _looping(operator: Node) -> tuple[Node, ...]:
    """A tabulate or a scan, with a body to begin from."""
    if operator.title == "scan":
        *body, _ = _plumbed("Reduce")
        return *body, operator.with_input("args", ("lambda1", "value1"))
    index, function = _node("i1", "Symbol", {"name": "i"}), _node("lambda1", "Lambda", {"params": ["i"]}, body="i1")
    return index, function, operator.with_input("args", ("lambda1",))


def _operator(operator: Operator) -> Entry:
    node, help = (
        _node(f"{operator.name}_1", "Extension", {"name": operator.name}),
        f"{operator.signature}  {operator.help}",
    )
    nodes = _looping(node) if function_port(node) else (node,)
    others = [name for name, meaning in RENAMED.items() if meaning == operator.name and name not in OPERATORS]
    keywords = " ".join([*others, *_KEYWORDS.get(operator.name, "").split()])
    return Entry(operator.name, operator.group.capitalize(), help, nodes, keywords=keywords)


@cache
def built_in() -> tuple[Entry, ...]:
    entries = [_input("x", "f32[n]")]
    keywords = {"Export": "output", "Repeat": "loop for while", "Choice": "if select", "Reduce": "fold"}
    for name, kind in KINDS.items():
        enters = "reg1" if name == "Repeat" else None
        entries.append(Entry(name, kind.family, kind.help, _plumbed(name), enters, keywords.get(name, "")))
        if kind.gives in (Sort.CONTEXT, Sort.CONSTRAINT):
            holder, port = (
                ("WithContext", "context") if kind.gives == Sort.CONTEXT else ("WithConstraint", "constraint")
            )
            nodes = (*_plumbed(name), Node(f"{holder.lower()}1", holder, {}, {port: f"{name.lower()}1"}))
            entries.append(Entry(f"With {name}", kind.family, kind.help, nodes, listed=False))
    scatter = (
        _node("index1", "Extension", {"name": "get_index"}),
        _node("update1", "StateUpdate", {"combine": "add"}, target="index1"),
        _node("atomic1", "AtomicConstraint"),
        _node("scatter1", "WithConstraint", body="update1", constraint="atomic1"),
    )
    help = "A new array in which values are combined into the elements at the given indices, which may collide."
    entries.append(Entry("Scatter", Family.ARRAY, help, scatter, "index1", "histogram atomic"))
    families = [Family.INTERFACE, Family.ARRAY, Family.OPERATOR, *Family]  # the most used first
    return (
        *sorted(entries, key=lambda entry: families.index(Family(entry.section))),
        *map(_operator, OPERATORS.values()),
    )


def _call(definition: Definition, is_group: bool) -> Entry:
    module, symbol, names, help = definition
    nodes = (_typed_in("import1", "Import", module=module, symbol=symbol), _node("call1", "Apply", func="import1"))
    section = "Groups" if is_group else f"Library: {module}"
    return Entry(symbol, section, f"{symbol}({', '.join(names)})  {help}".strip(), nodes, keywords=module)


def entries(graph: Graph) -> list[Entry]:
    """The built-in entries, the graph's own groups, and the functions of `std` and of the files beside it."""
    definitions = Definitions(graph)
    offered = (each for each in definitions.all() if each.module != standard.MODULE or each.symbol not in OPERATORS)
    return [*built_in(), *(_call(each, each.module in definitions.modules) for each in offered)]


def from_text(text: str) -> Entry | None:
    """What typed text spells: a constant, `x: f32[n]` an input, `out =` an output, a name a Symbol, else a Formula."""
    text = text.strip()
    if constant := literal(text):
        return Entry(text, constant.kind, KINDS[constant.kind].help, (replace(constant, id="constant1"),))
    if labelled := _LABELLED.fullmatch(text):
        named = _node("formula1", "Formula", {"text": labelled[2].strip(), "label": labelled[1]})
        help = "A Formula with a name, by which later Formulas can read it."
        return None if syntax_fault(labelled[2].strip()) else Entry(text, "Formula", help, (named,))
    if declared := _DECLARATION.fullmatch(text):
        return replace(_input(*declared.groups()), title=text, section="Input", help="An input of the kernel.")
    if output := _OUTPUT.fullmatch(text):
        name, value = output[1] or output[2], (output[3] or "").strip()
        if not value:
            return Entry(name, "Output", "An output of the kernel.", (_node(name, "Export", {"name": name}),))
        if not syntax_fault(value):
            formula = _node(f"{name}_formula", "Formula", {"text": value})
            nodes = formula, _node(name, "Export", {"name": name}, body=formula.id)
            return Entry(text, "Output", "An output of the kernel, and the Formula that gives it.", nodes, formula.id)
    if text.isidentifier():
        return Entry(text, "Symbol", KINDS["Symbol"].help, (_node(text, "Symbol", {"name": text}),))
    if not text or syntax_fault(text):
        return None
    return Entry(text, "Formula", KINDS["Formula"].help, (_node("formula1", "Formula", {"text": text}),))


def _with_fresh_names(graph: Graph, entry: Entry) -> list[Node]:
    """Parameters and inputs get names that the graph does not use, so that nested functions shadow nothing."""
    existing = graph.nodes()
    taken = {text_of(node, "name") for node in existing if node.kind == "Symbol"}
    taken.update(name for node in existing for name in parameters(node))
    wishes = [name for node in entry.nodes for name in parameters(node)] + ["x"] * (entry.title == "Input")
    fresh: dict[str, str] = {}
    for wish in wishes:
        others = {"v": "vuwpqst", "x": "xyz", "i": "ijkl"}.get(wish, "")
        fresh[wish] = next((each for each in others if each not in taken), None) or unused_name(wish, taken)
        taken.add(fresh[wish])

    def renamed(node: Node) -> Node:
        if node.kind == "Lambda":
            return node.with_data(params=[fresh[name] for name in parameters(node)])
        return node.with_data(name=fresh.get(node.data["name"], node.data["name"])) if node.kind == "Symbol" else node

    return [renamed(node) for node in entry.nodes]


def add(edit: Edit, entry: Entry, point: Point, wanted: Sort = Sort.VALUE) -> tuple[str, str]:
    """Returns the entry's last node, and the one whose box takes an incoming wire, which is put at `point`.

    `wanted` is what the node's user takes: where that is a function, a call is added as its Import alone.
    """
    graph, nodes = edit.graph, _with_fresh_names(edit.graph, entry)
    if entry.is_call and wanted == Sort.FUNCTION:
        nodes = [nodes[0].with_data(inline=None)]
    renamed, _ = clipboard.paste(edit, laid_out(Graph(nodes)))
    root, enters = renamed[nodes[-1].id], Faces(graph).inlet(renamed[entry.enters or nodes[-1].id]).id
    x, y = position(graph[enters]) or (0, 0)
    move(edit, [id for id in renamed.values() if position(graph[id])], point[0] - x, point[1] - y)
    return root, enters


def _called(node: Node) -> set[str]:
    return set(re.findall(r"(\w+)\s*\(", text_of(node, "text"))) if node.kind == "Formula" else set()


def feed(edit: Edit, id: str, source: str, sort: Sort) -> None:
    """Wires `source` into the likeliest port of a new node, if it has one."""
    graph = edit.graph
    node, named = graph[id], _named_values(edit, id)
    if node.kind == "Formula":  # names that the graph knows mean what they say
        fitting = set(open_ports(node)) - (set() if sort == Sort.FUNCTION else _called(node))
        own = {name for name in fitting if source == named.get(name) or name == graph[source].data.get("name")}
        likely = own or fitting.difference(named, Faces(graph).sizes) or fitting
        for name in set(open_ports(node)) - likely:
            node = node.with_input(name, source)
    if (row := best_row(graph, node, graph[source], sort)) and row.port:
        connect(edit, row.wire_from(source))


def _named_values(edit: Edit, user: str) -> dict[str, str]:
    """What each name stands for in that node: the nearest Symbol so named, or else node so labelled, or output."""
    graph, (x, y), found = edit.graph, position(edit.graph[user]) or (0, 0), []
    downstream = nx.descendants(graph.dag, user) | {user}
    for node in nodes_at(graph, edit.level):
        left, top = position(node) or (x, y)
        if node.kind in ("Symbol", "Export"):
            name, source = text_of(node, "name"), node.id if node.kind == "Symbol" else node.inputs.get("body")
        else:
            name, source = text_of(node, "label"), node.id
        if name and isinstance(source, str) and source not in downstream and position(graph[source]):
            found.append((node.kind != "Symbol", node.kind == "Export", abs(left - x) + abs(top - y), name, source))
    return {name: source for *_, name, source in sorted(found, reverse=True)}


def wire_names(edit: Edit, id: str, but: Collection[str] = ()) -> None:
    """Draws the wires that a Formula's names stand for."""
    if names := [name for name in open_ports(edit.graph[id]) if name not in but]:
        named, sizes = _named_values(edit, id), Faces(edit.graph).sizes
        for name in names:
            if name in named and (name not in sizes or edit.graph[named[name]].kind == "Symbol"):
                connect(edit, Wire(named[name], id, name))


def import_calls(edit: Edit, id: str) -> None:
    """Where a Formula calls a group or a function of a file beside the graph, puts that function into the port."""
    node = edit.graph[id]
    if called := _called(node).intersection(names_read(node)):
        called -= {name for each in edit.graph.nodes() for name in parameters(each)}
        definitions = Definitions(edit.graph)
        for module, symbol, *_ in definitions.all():
            if symbol in called and (module in definitions.modules or not is_built_in(symbol)):
                called.remove(symbol)
                edit.put(function := _typed_in(edit.graph.fresh_id("import"), "Import", module=module, symbol=symbol))
                connect(edit, Wire(function.id, id, symbol))
