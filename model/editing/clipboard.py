"""Copying, pasting and duplicating. A copy is a graph of its own, so on the clipboard it is a graph file's text."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count

from ikun.model.document.graph import Graph, Node
from ikun.model.editing import frames
from ikun.model.editing.arrange import laid_out
from ikun.model.editing.definitions import Definitions
from ikun.model.editing.edit import (
    Edit,
    Level,
    at,
    has_box,
    ids_of_kind,
    is_inline,
    level_of,
    position,
    reroutes,
    text_of,
    unused_name,
    with_inlined,
    with_reroutes,
)
from ikun.model.editing.layout import Point


def members(graph: Graph, module: str) -> set[str]:
    """All that is inside a group, its Module too."""
    return with_inlined(graph, (id for id, stored in graph.dag.nodes.items() if stored["data"].get("group") == module))


def copy(
    graph: Graph, ids: Collection[str], level: Level, frame_indices: Collection[int] = (), groups: bool = True
) -> Graph:
    """Those nodes of a level and the wires among them, and with `groups` the inside of each group that they call."""
    definitions, called = Definitions(graph), list[str]()
    kept = with_inlined(graph, (id for id in ids if id != level))
    waiting = list(kept) if groups and definitions.modules else []
    while waiting:
        module = definitions.group_of(graph[waiting.pop()])
        if module and module != level and module not in called:
            called.append(module)
            waiting += (inside := members(graph, module))
            kept |= inside
    nodes = [_cut_loose(node, kept) for node in graph.nodes() if node.id in kept]
    edit = Edit(Graph(node if node.data.get("group") in called else node.with_data(group=None) for node in nodes))
    for frame in frames.frames_at(graph, level):
        if frame.index in frame_indices:
            frames.add_frame(edit, frame, None)
    for module in called:
        for frame in frames.frames_at(graph, module):
            frames.add_frame(edit, frame, module)
    return edit.graph


def _cut_loose(node: Node, kept: Collection[str]) -> Node:
    """The node without its wires from outside. The others keep their places: `a - b` without `a` is not `b - _`."""
    for port in {wire.port for wire in node.wires() if wire.source not in kept}:
        sources = [source if source in kept else None for source in node.sources(port)]
        while sources and sources[-1] is None:
            sources.pop()
        node = node.with_input(port, sources)
    return node


def paste(edit: Edit, fragment: Graph, point: Point | None = None) -> tuple[dict[str, str], list[int]]:
    """Adds a copy with its top left corner at `point`. Returns the new id of each node, and the new frames.

    A group arrives as a new group, so that editing the copy leaves the original alone.
    """
    graph, nodes = edit.graph, laid_out(fragment).nodes()
    unused = _already_there(graph, fragment)
    nodes = _rename_names(graph, fragment, [node for node in nodes if node.id not in unused])
    renamed = _fresh_ids(graph, [node.id for node in nodes])

    outer_frames = frames.frames_at(fragment, None)
    corners = [
        place
        for node in nodes
        if level_of(fragment, node) is None and has_box(fragment, node) and (place := position(node))
    ]
    corners += [frame.rect[:2] for frame in outer_frames]
    dx, dy = (point[axis] - min(c[axis] for c in corners) if point and corners else 0 for axis in (0, 1))
    pasted = []
    for node in nodes:
        level, place = level_of(fragment, node), position(node)
        x, y = (0, 0) if level else (dx, dy)
        if routes := reroutes(node):
            moved = {renamed[s]: [(a + x, b + y) for a, b in points] for s, points in routes.items() if s in renamed}
            node = with_reroutes(node, moved)
        if place and has_box(fragment, node):
            node = at(node, place[0] + x, place[1] + y).with_data(group=renamed[level] if level else edit.level)
        elif not is_inline(fragment, node):
            node = node.with_data(pos=None, group=None)
        pasted.append(replace(node.with_sources(renamed), id=renamed[node.id]))
    edit.put(*pasted)

    for module in (node.id for node in nodes if node.kind == "Module"):
        for frame in frames.frames_at(fragment, module):
            frames.add_frame(edit, frame, renamed[module])
    added = [frames.add_frame(edit, replace(f, rect=f.rect.moved(dx, dy)), edit.level) for f in outer_frames]
    return renamed, added


def _fresh_ids(graph: Graph, ids: list[str]) -> dict[str, str]:
    """An id that the graph lacks stays; the others are numbered on from one counter for each stem."""
    taken, numbers, renamed = {*graph, *ids}, defaultdict[str, Iterator[int]](lambda: count(2)), {}
    for id in ids:
        stem = id.rstrip("0123456789")
        candidates = (f"{stem}{number}" for number in numbers[stem])
        renamed[id] = next(each for each in candidates if each not in taken) if id in graph else id
    return renamed


def _already_there(graph: Graph, fragment: Graph) -> set[str]:
    """The inside of each group that the graph has and does not call, as after a cut."""
    found: set[str] = set()
    for name, module in Definitions(fragment).modules.items():
        inside = members(fragment, module.id)
        if all(id in graph and graph[id] == fragment[id] for id in inside) and not any(
            node.kind == "Import" and node.data.get("module") == name for node in graph.nodes()
        ):
            found |= inside
    return found


def _rename_names(graph: Graph, fragment: Graph, nodes: list[Node]) -> list[Node]:
    """Modules and outputs get names that the graph does not use yet."""
    taken: dict[str, set[str]] = {"Module": set(), "Export": set()}
    for id in ids_of_kind(graph, *taken):
        if graph[id].kind == "Module" or not graph.uses(id):
            taken[graph[id].kind].add(text_of(graph[id], "name"))
    names, modules = dict[str, str](), dict[str, str]()
    for node in nodes:
        if node.kind == "Module" or (node.kind == "Export" and not fragment.uses(node.id)):
            old = text_of(node, "name")
            names[node.id] = new = unused_name(old, taken[node.kind])
            taken[node.kind].add(new)
            if node.kind == "Module":
                modules[old] = new
                names |= {id: new for id in node.sources("items") if id and fragment[id].data.get("name") == old}

    def rename(node: Node) -> Node:
        if node.kind == "Import" and (old := text_of(node, "module")) in modules:
            is_namesake = node.data.get("symbol") == old  # a group's function is named after it
            return node.with_data(module=modules[old], symbol=modules[old] if is_namesake else node.data.get("symbol"))
        return node.with_data(name=names[node.id]) if node.id in names else node

    return [rename(node) for node in nodes]


def duplicate(
    edit: Edit, ids: Collection[str], frame_indices: Collection[int], point: Point
) -> tuple[list[str], list[int]]:
    """As copy and paste, but the copies keep the wires that come in from outside."""
    graph = edit.graph
    renamed, added = paste(edit, copy(graph, ids, edit.level, frame_indices), point)
    copied = [id for id in sorted(ids) if id in renamed]
    wired = sorted(renamed.keys() & with_inlined(graph, copied))
    edit.put(*(replace(graph[renamed[id]], inputs=graph[id].with_sources(renamed).inputs) for id in wired))
    return [renamed[id] for id in copied], added
