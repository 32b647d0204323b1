"""Making, moving and cutting wires, and deleting nodes."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

from ikun.model.document.graph import Graph, Node, Wire
from ikun.model.editing import frames
from ikun.model.editing.arrange import give_way, keep_clear, make_room, place_unplaced
from ikun.model.editing.definitions import Definitions
from ikun.model.editing.edit import (
    Edit,
    at,
    drawn_in,
    find,
    ids_of_kind,
    is_inline,
    is_name,
    level_of,
    parameters,
    position,
    reroutes,
    text_of,
    unused_name,
    with_inlined,
    with_reroutes,
)
from ikun.model.editing.faces import Faces, Row, unshrunk
from ikun.model.editing.interface import number_new
from ikun.model.editing.layout import Point
from ikun.model.editing.loop_parts import PART_PORTS, function_port, hidden_parts
from ikun.model.editing.loops import find_loops
from ikun.model.editing.settings import declare_type_variables, literal
from ikun.model.errors import GraphError
from ikun.model.language.kinds import KINDS, Port, Sort
from ikun.model.operators import OPERATORS

_FEW = 6
_SORT_NAMES = {
    Sort.SCALAR: "a scalar", Sort.ARRAY: "an array", Sort.FUNCTION: "a function", Sort.STRING: "a string",
    Sort.CONTEXT: "a context", Sort.CONSTRAINT: "a constraint", Sort.EXPORT: "an Export", Sort.NOTHING: "a step",
}  # fmt: skip


def declared_sort(node: Node) -> Sort:
    """What a node may give, as far as is known without types."""
    if node.kind == "Symbol" and (written := text_of(node, "type").strip()):
        return Sort.ARRAY if written.endswith("]") else Sort.SCALAR
    if node.kind == "Extension" and any(node.wires()):
        return Sort.DATA
    if node.kind == "Formula" and text_of(node, "text").startswith("lambda"):
        return Sort.FUNCTION
    return KINDS[node.kind].gives if node.kind in KINDS else Sort.STEP


def describe(sort: Sort) -> str:
    return "a value" if Sort.VALUE in sort else " or ".join(name for each, name in _SORT_NAMES.items() if each & sort)


def misfit(source: Node, target: Node, port: Port) -> str | None:
    """Why no setting or wiring upstream could make this wire right."""
    gives = KINDS[source.kind].gives if source.kind in KINDS else port.accepts
    if gives & port.accepts or (gives & Sort.DATA and port.accepts & Sort.DATA) or target.kind not in KINDS:
        return None
    return (
        f"Port {port.name} of {target.title} takes {describe(port.accepts)}, but {source.title} gives {describe(gives)}"
    )


def cycle_reason(source: Node, target: Node) -> str:
    cause = (
        "A node cannot feed itself" if source.id == target.id else f"{source.title} already depends on {target.title}"
    )
    return f"{cause}: this wire would close a cycle. For a loop, use Repeat"


def _port(node: Node, name: str) -> Port:
    return next((port for port in node.ports if port.name == name), Port(name))


def _with_source(node: Node, port: Port, place: int, source: str) -> Node:
    if not port.many:
        return node.with_input(port.name, source)
    sources = list(node.sources(port.name))
    sources += [None] * (place + 1 - len(sources))
    sources[place] = source
    return node.with_input(port.name, sources)


def connect(edit: Edit, wire: Wire) -> None:
    """Makes the wire, in place of what was on its port."""
    source, target = edit.graph[wire.source], edit.graph[wire.target]
    port = _port(target, wire.port)
    if edit.graph.would_cycle(source.id, target.id):
        raise GraphError(cycle_reason(source, target))
    if reason := misfit(source, target, port):
        raise GraphError(reason)
    edit.put(target := _with_source(target, port, wire.position, source.id))
    if port.many and target.title != "scan":
        _grow_function(edit, target, port.name)


def _grow_function(edit: Edit, mapping: Node, port: str) -> None:
    """A Map's own Lambda gains a parameter when the Map gains an array, and a tabulate's when it gains a size."""
    graph, own = edit.graph, function_port(mapping)
    for function in (graph[id] for id in mapping.sources(own or "")[:1] if id and len(graph.uses(id)) == 1):
        names = parameters(function)
        if names and len(names) == len(mapping.sources(port)) - 1 - (port == own):
            taken = {text_of(node, "name") for node in graph.nodes() if node.kind == "Symbol"}
            letters = "ijkl" if port == own else "uvwpqst"
            name = next((each for each in letters if each not in taken and each not in names), None)
            name = name or unused_name("v", [*taken, *names])
            edit.put(function.with_data(params=[*names, name]))


def _add_parameter_symbols(edit: Edit) -> None:
    """A parameter that a Lambda has gained gets a Symbol, under those of its other parameters."""
    graph = edit.graph
    for old in [old for old in edit.before.values() if old and old.kind == "Lambda" and old.id in graph]:
        function = graph[old.id]
        for name in (name for name in parameters(function) if name not in parameters(old)):
            symbols = [node for node in map(graph.__getitem__, ids_of_kind(graph, "Symbol")) if is_name(node)]
            if not any(node.id in edit.before and node.data.get("name") == name for node in symbols):
                x, y = position(graph[drawn_in(graph, function.id)]) or (0, 0)
                siblings = (position(node) for node in symbols if node.data.get("name") in parameters(old))
                place = min(filter(None, siblings), key=partial(math.dist, (x, y)), default=(x - 160, y))
                symbol = Node(graph.fresh_id(name), "Symbol", {"name": name}).with_data(group=edit.level)
                edit.put(at(symbol, *place))
                keep_clear(edit, [symbol.id])


def disconnect(edit: Edit, wires: Iterable[Wire]) -> None:
    """A list closes up, unless its places have meanings of their own, as an operator's do."""
    cut: dict[tuple[str, str], set[int]] = {}
    for wire in wires:
        cut.setdefault((wire.target, wire.port), set()).add(wire.position)
    definitions, changed = Definitions(edit.graph), dict[str, Node]()
    for (id, name), places in cut.items():
        node = changed.get(id) or edit.graph[id]
        port = _port(node, name)
        named, grows = definitions.slots(node, port) if port.many else ((), True)
        kept = len(named) if node.kind == "Extension" or not grows or hidden_parts(edit.graph, node) else 0
        sources = [None if n in places else s for n, s in enumerate(node.sources(name)) if n < kept or n not in places]
        while sources and sources[-1] is None:
            sources.pop()
        changed[id] = node.with_input(name, sources)
    edit.apply(changed)


def rewire(edit: Edit, old: Wire, new: Wire) -> None:
    """Moves a wire's end. Within one list port, that reorders the list."""
    if (old.target, old.port) == (new.target, new.port):
        node = edit.graph[old.target]
        if old.position != new.position:
            sources = list(node.sources(old.port))
            sources += [None] * (new.position + 1 - len(sources))
            if sources[new.position] is None and not Definitions(edit.graph).slots(node, _port(node, old.port))[1]:
                sources[old.position], sources[new.position] = None, old.source
            else:
                sources.insert(new.position, sources.pop(old.position))
            while sources[-1] is None or (sources[-2:] == [None, old.source] and node.kind != "Extension"):
                sources.pop(-1 if sources[-1] is None else -2)
            edit.put(node.with_input(old.port, sources))
    else:
        connect(edit, new)
        disconnect(edit, [old])


def type_into_port(edit: Edit, id: str, name: str, place: int, text: str) -> None:
    """Puts a number, a name, an operator or an expression into a port, with no node of its own on the canvas."""
    graph, target = edit.graph, edit.graph[id]
    port, text = _port(target, name), text.strip()
    if not text:
        disconnect(edit, [wire for wire in target.wires() if (wire.port, wire.position) == (name, place)])
        return
    node = literal(text)
    if port.accepts == Sort.STRING and not (node and node.kind == "StringConstant"):
        node = Node("", "StringConstant", {"value": text})
    elif node is None:
        module, _, symbol = text.partition(".")
        if text.isidentifier():
            is_operator = text in OPERATORS and text not in _own_names(graph)
            node = Node("", "Extension" if is_operator else "Symbol", {"name": text})
        elif module.isidentifier() and symbol.isidentifier() and _names_a_function(graph, port, module, symbol):
            node = Node("", "Import", {"module": module, "symbol": symbol})
        else:
            node = Node("", "Formula", {"text": text})
    old = next((wire.source for wire in target.wires() if (wire.port, wire.position) == (name, place)), None)
    node = replace(node, id=old if old and is_inline(graph, graph[old]) else graph.fresh_id("value"))
    edit.put(node.with_data(inline=True))
    connect(edit, Wire(node.id, id, name, place))


def _own_names(graph: Graph) -> set[str]:
    """The graph's parameters, inputs and sizes."""
    nodes = graph.nodes()
    inputs = (
        f"{text_of(node, 'name')} {type.partition('[')[2]}"
        for node in nodes
        if node.kind == "Symbol" and (type := text_of(node, "type"))
    )
    return {*re.findall(r"\w+", " ".join(inputs)), *(name for node in nodes for name in parameters(node))}


def _names_a_function(graph: Graph, port: Port, module: str, symbol: str) -> bool:
    """Whether `module.symbol` is an import rather than a record's field."""
    if port.accepts == Sort.FUNCTION:
        return True
    offered = Definitions(graph).of_module(module) if port.accepts & Sort.FUNCTION else ()
    return any(each.symbol == symbol for each in offered)


def best_row(graph: Graph, node: Node, source: Node, sort: Sort) -> Row | None:
    """The port that a wire from `source` most likely wants: a free one, of the source's name or the main one."""
    rows = Faces(graph).of(unshrunk(node)).rows
    fitting = [row for row in rows if row.port and row.source is None and row.port.accepts & sort]
    main = KINDS[node.kind].through if node.kind in KINDS else None
    name = text_of(source, "name")
    return min(
        fitting,
        key=lambda row: (
            bool(row.text), not row.label, not (node.kind == "Formula" and row.label == name),
            row.port is not None and row.port.name != main and sort != Sort.FUNCTION,
        ),
        default=None,
    )  # fmt: skip


def insert(edit: Edit, id: str, wire: Wire, sort: Sort) -> None:
    """Sends a wire, which carries `sort`, through a node."""
    graph = edit.graph
    inlet = (faces := Faces(graph)).inlet(id)
    if wire.source not in faces.sources(inlet.id):
        row = best_row(graph, inlet, graph[wire.source], sort)
        if row is None or row.port is None:
            raise GraphError(f"{graph[id].title} has no free port that takes {describe(sort)}")
        connect(edit, row.wire_from(wire.source))
    connect(edit, wire._replace(source=id))
    make_room(edit, id, still=[inlet.id] * (inlet.id != id))


def passed_on(node: Node) -> str | None:
    """The source whose value a dissolved node hands on."""
    port = KINDS[node.kind].through if node.kind in KINDS else None
    wires = [wire for wire in node.wires() if port in (None, wire.port)]
    return wires[0].source if wires else None


def delete(edit: Edit, ids: Collection[str], reconnect: bool = False) -> None:
    """Removes nodes; a group's Module takes its inside along. With `reconnect`, their users get their inputs."""
    graph, gone = edit.graph, set(ids)
    if modules := {id for id in ids if graph[id].kind == "Module"}:
        gone |= {node.id for node in graph.nodes() if text_of(node, "group") in modules}
        inside = (frame.index for module in modules for frame in frames.frames_at(graph, module))
        frames.remove_frames(edit, frozenset(inside))
    gone = with_inlined(graph, gone | _drop_entries(edit, gone))
    leaving = [wire for id in gone for wire in graph.uses(id) if wire.target not in gone]
    cut = []
    for wire in leaving:
        source: str | None = wire.source
        while reconnect and source in gone:
            source = passed_on(graph[source])
        if source is None or source in gone:
            cut.append(wire)
        else:
            edit.put(_with_source(graph[wire.target], _port(graph[wire.target], wire.port), wire.position, source))
    disconnect(edit, cut)
    edit.apply(dict.fromkeys(sorted(gone)))


def _drop_entries(edit: Edit, gone: set[str]) -> set[str]:
    """A Map that keeps other entries loses the parameter and the array of one that is deleted, and a Repeat the Reg's
    update. Returns those updates.
    """
    graph, faces, updates = edit.graph, Faces(edit.graph), set()
    loops = {loop.node.id: loop for id in sorted(gone) if (loop := faces.loop(graph[id])) and id in loop.entries}
    for loop in loops.values():
        if loop.node.id in gone or gone.issuperset(loop.entries):
            continue
        if loop.node.kind == "Repeat":
            updates |= {part.id for part in loop.parts if not gone.isdisjoint(part.sources("target"))}
        elif loop.node.title not in ("Reduce", "scan"):
            lost = [key for key, entry in loop.moved.items() if entry in gone]
            port, names = lost[0][0], {text_of(graph[loop.moved[key]], "name") for key in lost}
            sources = [source for place, source in enumerate(loop.node.sources(port)) if (port, place) not in lost]
            function = loop.parts[0].with_data(params=[name for name in parameters(loop.parts[0]) if name not in names])
            edit.put(loop.node.with_input(port, sources), function)
    return updates


def set_reroutes(edit: Edit, wire: Wire, points: list[Point]) -> None:
    node = edit.graph[Faces(edit.graph).box_of(wire)]
    edit.put(with_reroutes(node, reroutes(node) | {wire.source: points}))


def settle(edit: Edit) -> None:
    """Ends an edit: drops typed-in values and reroutes that lost their wire, and places what has no place."""
    graph = edit.graph
    _add_parameter_symbols(edit)
    declare_type_variables(edit)
    loosened, stale = set[str](), []
    for id, old in edit.before.items():
        node = find(graph, id)
        if old and (node is None or node.inputs != old.inputs):
            loosened.update(wire.source for wire in old.wires())
        if node and old is None:
            loosened.add(id)  # it may have been replaced as soon as it was added
        if node and (old is None or node.inputs != old.inputs):
            sources = {wire.source for wire in node.wires()}
            loosened |= sources
            if (routes := reroutes(node)).keys() - sources:
                sources = set(Faces(graph).sources(id))  # a loop's boxes show the wires of other nodes too
                stale.append(with_reroutes(node, {source: routes[source] for source in routes if source in sources}))
    edit.put(*stale)
    typed_in = [
        id for id in sorted(loosened) if id in graph and graph[id].data.get("inline") and not position(graph[id])
    ]
    edit.apply({id: None for id in typed_in if not graph.uses(id)})
    grown = [] if edit.is_draft or len(edit.before) > _FEW else _maybe_grown(edit)
    parts = set(ids_of_kind(graph, *PART_PORTS))  # any of them may have ceased to be hidden
    parts -= find_loops(graph).keys() if parts else set()
    place_unplaced(edit, [graph[id] for id in dict.fromkeys([*edit.before, *typed_in, *sorted(parts)]) if id in graph])
    for id in grown:
        give_way(edit, id)
    number_new(edit)


def _maybe_grown(edit: Edit) -> list[str]:
    """The nodes in view that stayed where they were while what they show changed."""
    graph, grown = edit.graph, []
    for id, old in edit.before.items():
        if old and (node := find(graph, id)) and position(node) == position(old):
            shown = graph[drawn_in(graph, id)]
            is_changed = node.kind == "Formula" or node.inputs != old.inputs or node.data != old.data
            if (
                is_changed
                and position(shown)
                and level_of(graph, shown) == edit.level
                and reroutes(node) == reroutes(old)
            ):
                grown.append(shown.id)
    return grown
