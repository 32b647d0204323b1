"""Groups: a selection becomes a function in a Module, called through an Import; and back."""

from collections.abc import Callable, Collection

import networkx as nx

from ikun.model.document.graph import Graph, Node, Wire
from ikun.model.editing import clipboard
from ikun.model.editing.arrange import keep_clear, make_room
from ikun.model.editing.definitions import Definitions, called_import
from ikun.model.editing.edit import (
    Edit,
    Level,
    around,
    at,
    has_box,
    ids_of_kind,
    is_inline,
    is_name,
    parameters,
    position,
    text_of,
    unused_name,
    with_inlined,
)
from ikun.model.editing.faces import Faces
from ikun.model.editing.layout import COLUMN_GAP, Point
from ikun.model.editing.settings import set_setting
from ikun.model.editing.zones import Scopes, names_read
from ikun.model.errors import GraphError
from ikun.model.formula import is_built_in
from ikun.model.language.kinds import KINDS, Sort


def _is_rigid(graph: Graph, wire: Wire) -> bool:
    """Whether the wire's user reads the source node itself, and not just its value."""
    source, target = graph[wire.source], graph[wire.target]
    gives = KINDS[source.kind].gives if source.kind in KINDS else Sort.VALUE
    return (
        not gives & Sort.VALUE
        or source.kind in ("Return", "Trap")
        or (target.kind, wire.port) in (("StateUpdate", "target"), ("Repeat", "body"))
        or (source.kind, target.kind) in (("StateUpdate", "Seq"), ("StateUpdate", "WithConstraint"), ("Choice", "Seq"))
    )


def _completed(graph: Graph, scopes: Scopes, ids: Collection[str]) -> set[str]:
    """The selection without the kernel's inputs and outputs, and with all that cannot be parted from it."""
    inside = {
        id
        for id in with_inlined(graph, ids)
        if not is_inline(graph, graph[id]) and graph[id].kind not in ("Symbol", "Export", "Module")
    }
    owners = {wire.target for id in ids_of_kind(graph, "OwnershipConstraint") for wire in graph.uses(id)}
    inside -= owners  # ownership is a part of the input
    inside -= {id for id in inside if graph[id].kind == "Reg" and (id,) in scopes.free[id]}  # its Repeat brings it
    while outside := {id for id in inside for w in graph.uses(id) if w.target not in inside and _is_rigid(graph, w)}:
        inside -= outside
    waiting = [(id, False) for id in sorted(inside)]
    while waiting:
        id, is_guarded = waiting.pop()
        node, more = graph[id], [(each, False) for each in scopes.body(id)] if id in scopes.binds else []
        for wire in node.wires():
            # Arguments are evaluated first, so what only a Choice's arm needs must stay behind the Choice.
            guarded = is_guarded or (node.kind == "Choice" and wire.port != "cond")
            is_private = all(use.target in inside for use in graph.uses(wire.source))
            if _is_rigid(graph, wire) or (guarded and is_private and graph[wire.source].kind != "Symbol"):
                more.append((wire.source, guarded))
        waiting += [(each, guarded) for each, guarded in more if each not in inside]
        inside.update(each for each, _ in more)
    return with_inlined(graph, inside)


def _always_evaluated(graph: Graph, scopes: Scopes) -> set[str]:
    """The nodes that are needed whichever way each Choice goes."""
    needed = {id for id in graph if not graph.dag.out_degree(id)}
    for id in reversed(scopes.order):
        if id in needed:
            needed.update(
                w.source for w in scopes.nodes[id].wires() if scopes.nodes[id].kind != "Choice" or w.port == "cond"
            )
    return needed


def _results(graph: Graph, scopes: Scopes, inside: set[str]) -> list[str]:
    """The nodes whose values leave the group, from top to bottom."""
    leaving = [wire for id in inside for wire in graph.uses(id) if wire.target not in inside]
    results = {wire.source for wire in leaving} or {id for id in inside if not graph.uses(id)}
    bound = frozenset().union(*(scopes.binds.get(id, ()) for id in inside))
    if len({scopes.free[id] for id in results}) > 1 or any(scopes.free[w.source] & bound for w in leaving):
        raise GraphError("Cannot group: the selection is partly inside a Lambda or a Repeat and partly outside it")
    if len(results) > 1 and not results <= _always_evaluated(graph, scopes):
        raise GraphError(
            "Cannot group: a call computes all of its results, and a Choice needs one of these only at times"
        )
    downstream = set[str]().union(*(nx.descendants(graph.dag, id) for id in results)) - inside
    if between := sorted(id for id in downstream if not inside.isdisjoint(graph.dag.successors(id))):
        raise GraphError(f"Cannot group: {graph[between[0]].title} lies between selected nodes. Select it too")
    return sorted(results, key=lambda id: ((position(graph[id]) or (0, 0))[::-1], id))


def _names_from_outside(everything: dict[str, Node], nodes: dict[str, Node], results: list[str]) -> list[str]:
    """The parameters, inputs and sizes that `nodes` read by name. A Module captures nothing, so they are passed in."""
    inner = Scopes(nodes, (name for node in nodes.values() for name in names_read(node)))
    declared = {name for node in everything.values() for name in parameters(node)}
    declared |= {text_of(node, "name") for node in everything.values() if node.kind == "Symbol" and not is_name(node)}
    free = {name for id in results for name in inner.free[id] if isinstance(name, str)}
    return sorted(name for name in free if name in declared or not (is_built_in(name) or name in ("np", "None")))


def _adder(edit: Edit, level: Level) -> Callable[..., str]:
    def add(kind: str, place: Point | None, data: dict[str, object], **ports: str | list[str]) -> str:
        """A node with no place goes inside its port."""
        node = Node(edit.graph.fresh_id(kind), kind, data)
        for port, wired in ports.items():
            node = node.with_input(port, wired)
        edit.put(at(node, *place).with_data(group=level) if place else node.with_data(inline=True))
        return node.id

    return add


def group(edit: Edit, ids: Collection[str]) -> str:
    """Returns the node that calls the new group."""
    graph = edit.graph
    everything = {node.id: node for node in graph.nodes()}
    scopes = Scopes(everything)
    inside = _completed(graph, scopes, ids)
    if not inside:
        raise GraphError("Select the nodes to group. Inputs and outputs stay outside a group")
    results = _results(graph, scopes, inside)
    nodes = {id: node for id, node in everything.items() if id in inside}
    shown = [node for node in nodes.values() if not is_inline(graph, node)]
    area = around(map(Faces(graph).rect, [node for node in shown if has_box(graph, node)]))
    imported_names = (text_of(graph[id], "module") for id in ids_of_kind(graph, "Import"))
    name, module = unused_name("group", [*Definitions(graph).modules, *imported_names]), graph.fresh_id("module")
    add_inside, add_outside = _adder(edit, module), _adder(edit, edit.level)

    free = _names_from_outside(everything, nodes, results)
    taken = {*free, *(each for node in nodes.values() for each in parameters(node))}
    entering = {w.source: None for node in nodes.values() for w in node.wires() if w.source not in inside}
    arguments, symbols = dict[str, str](), dict[str, str]()
    for row, source in enumerate(sorted(entering, key=lambda id: (position(graph[id]) or (0, 0))[::-1])):
        wish = text_of(graph[source], "name") if graph[source].kind == "Symbol" else ""
        parameter = unused_name(wish or next((each for each in "abcdefgh" if each not in taken), "a"), taken)
        taken.add(parameter)
        arguments[parameter] = source
        symbols[source] = add_inside("Symbol", (area.left - 170, area.top + 68 * row), {"name": parameter})
    arguments |= {each: add_outside("Symbol", None, {"name": each}) for each in free}

    leaving = {id: [wire.target for wire in graph.uses(id) if wire.target not in inside] for id in results}
    edit.put(*(node.with_sources(symbols).with_data(group=module) for node in shown))
    right, body = area.right + COLUMN_GAP, results[0]
    if len(results) > 1:
        body, right = add_inside("Extension", (right, area.top), {"name": "tuple"}, args=results), right + 156
    function = add_inside("Lambda", (right, area.top), {"params": list(arguments)}, body=body)
    export = add_inside("Export", (right + 230, area.top), {"name": name}, body=function)
    edit.put(at(Node(module, "Module", {"name": name, "group": module}, {"items": (export,)}), right + 410, area.top))

    imported = add_outside("Import", None, {"module": name, "symbol": name})
    call = add_outside("Apply", (area.left, area.top), {}, func=imported, args=list(arguments.values()))
    for number, id in enumerate(results):
        value = call
        if len(results) > 1:
            index = add_outside("Constant", None, {"value": number})
            place = (area.left + 190, area.top + 120 * number)
            value = add_outside("Extension", place, {"name": "get_index"}, args=[call, index])
        edit.put(*(graph[user].with_sources({id: value}) for user in leaving[id]))
    make_room(edit, call)
    return call


def rename(edit: Edit, module: str, name: str) -> None:
    """Renames a group: its Module, its function and every call."""
    old = edit.graph[module]
    set_setting(edit, module, "name", name)
    for id in old.sources("items"):
        if id and edit.graph[id].data.get("name") == old.data.get("name"):
            set_setting(edit, id, "name", name)


def ungroup(edit: Edit, id: str) -> list[str]:
    """Replaces a call of a group with a copy of its nodes, and returns those. The group itself stays."""
    graph, call = edit.graph, edit.graph[id]
    module, imported = Definitions(graph).group_of(call), called_import(graph, call)
    exports = [graph[each] for each in graph[module].sources("items") if each] if module and imported else []
    bodies = [e.sources("body") for e in exports if imported and e.data.get("name") == imported.data.get("symbol")]
    function = next((graph[each] for body in bodies for each in body if each), None)
    if function is None or function.kind != "Lambda" or not any(function.wires()):
        raise GraphError("Select a group whose Lambda has a body")
    if call.data.get("bypass"):
        raise GraphError("Cannot ungroup a call that is bypassed")
    arguments = dict(zip(parameters(function), call.sources("args")))
    ids = nx.ancestors(graph.dag, function.id)
    scopes = Scopes({node.id: node for node in graph.nodes()})
    inner = {each for node in ids for each in parameters(graph[node])}
    outer = set(parameters(function)).union(*(scopes.free[each] for each in arguments.values() if each))
    if clash := sorted(inner & outer):
        raise GraphError(f"Cannot ungroup: '{clash[0]}' names a parameter both inside and outside. Rename one")

    symbols = {each for each in ids if is_name(graph[each]) and graph[each].data.get("name") in parameters(function)}
    fragment = clipboard.copy(graph, ids - symbols, module, groups=False)
    renamed, _ = clipboard.paste(edit, fragment, position(call))
    sources = {**renamed, **{each: arguments.get(text_of(graph[each], "name")) for each in symbols}}
    for old, new in renamed.items():
        node = graph[new]
        for port in graph[old].inputs:
            wired = [sources.get(each) if each else None for each in graph[old].sources(port)]
            node = node.with_input(
                port, wired if isinstance(graph[old].inputs[port], tuple) else next(iter(wired), None)
            )
        for name in names_read(graph[old]) if node.kind == "Formula" else ():
            node = node.with_input(name, arguments.get(name))
        edit.put(node)
    result = sources[next(function.wires()).source]
    edit.put(*(graph[user].with_sources({id: result}) for user in list(graph.dag.successors(id))))
    edit.apply({id: None})
    added = [each for each in renamed.values() if position(graph[each])]
    if result in added:
        make_room(edit, result)
    keep_clear(edit, added)
    return added
