"""Where nodes go when the user does not say."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ikun.model.document.graph import Graph, Node
from ikun.model.editing import frames
from ikun.model.editing.edit import (
    Edit,
    Level,
    Rect,
    around,
    at,
    has_box,
    level_of,
    nodes_at,
    places_at,
    position,
    reroutes,
    text_of,
    with_reroutes,
)
from ikun.model.editing.faces import HEADER, LEAST_WIDTH, WIDEST, Faces
from ikun.model.editing.layout import CLUSTER_MARGIN, CLUSTER_TITLE, COLUMN_GAP, ROW_GAP, Cluster, layout
from ikun.model.editing.loop_parts import PART_PORTS, hidden_parts
from ikun.model.editing.routing import Router
from ikun.model.editing.settings import LITERALS
from ikun.model.editing.zones import Zone, find_zones, title_area

_FEW = 20
_MOST_ROUTED = 150  # in a larger graph, wires are left to pass behind nodes


def lay_out(edit: Edit, ids: Collection[str], framed: Iterable[tuple[frames.Frame, Collection[str]]] = ()) -> None:
    """Tidies those nodes where they are. Each of `framed` stays round the nodes given with it."""
    graph, maker, framed = edit.graph, Faces(edit.graph), list(framed)
    nodes = {node.id: node for node in graph.nodes() if node.id in ids and has_box(graph, node)}
    if not nodes:
        return
    faces = {id: maker.of(node) for id, node in nodes.items()}
    zones = find_zones(nodes, graph, maker.loops)
    framed = [(frame, _whole_loops(set(inside), zones)) for frame, inside in framed]
    widths = [min(frame.rect.right - frame.rect.left, 7 * len(frame.text) + 40, 340) for frame, _ in framed]
    clusters = [Cluster(zone.members, first=zone.entries) for zone in zones]
    clusters += [Cluster(inside, frames.heading_height(f.text, w), w) for (f, inside), w in zip(framed, widths)]
    edges = [(row.source, id) for id, face in faces.items() for row in face.rows if row.source in nodes]
    # A loop ends to the right of its entries, even while its body is not wired.
    edges += [(id, zone.owner) for zone in zones for id in zone.entries if not maker.users(id)]
    placed = layout({id: (face.width, face.height) for id, face in faces.items()}, edges, clusters, wrap=True)

    old, new = list(filter(None, map(position, nodes.values()))), placed.positions.values()
    dx, dy = (min((p[axis] for p in old), default=0) - min(p[axis] for p in new) for axis in (0, 1))
    rects = {id: faces[id].rect(*point) for id, point in placed.positions.items()}
    obstacles = list(rects.values())
    if framed or len(nodes) <= _MOST_ROUTED:
        outlines = [
            Outline(zone.members, partial(Rect.grown, margin=CLUSTER_MARGIN, above=CLUSTER_TITLE)) for zone in zones
        ]
        for (frame, inside), width in zip(framed, widths):
            outlines.append(Outline(frozenset(inside), partial(frames.frame_around, frame.text, least_width=width)))
        areas = _nested_areas(outlines, rects)
        obstacles += [title_area(zone, area) for zone, area in zip(zones, areas)]
        for (frame, _), area in zip(framed, areas[len(zones) :]):
            frames.put_frame(edit, replace(frame, rect=area.moved(dx, dy)))
            obstacles.append(frames.text_area(replace(frame, rect=area)))

    router, moved = Router(obstacles), []
    for id, node in sorted(nodes.items(), key=lambda pair: rects[pair[0]]):
        routes = {}
        for row in faces[id].rows if len(nodes) <= _MOST_ROUTED else ():
            if row.source in rects and row.source not in routes:
                start = rects[row.source].right, rects[row.source].top + faces[row.source].output
                points = router.route(start, (rects[id].left, rects[id].top + row.middle))
                routes[row.source] = [(x + dx, y + dy) for x, y in points]
        node = with_reroutes(node, routes) if routes or "reroutes" in node.data else node
        moved.append(at(node, rects[id].left + dx, rects[id].top + dy))
    edit.put(*moved, *_without_places(graph, moved))


def _whole_loops(inside: set[str], zones: list[Zone]) -> set[str]:
    """A frame lies within a loop's body or holds all of the loop, and never crosses its edge."""
    for zone in (zone for zone in zones if zone.entries):
        if zone.owner in inside:
            inside |= zone.members
        elif inside <= zone.members:
            inside = inside.difference(zone.entries) or inside
    return inside


def _without_places(graph: Graph, moved: list[Node]) -> list[Node]:
    """The hidden parts of a loop that has moved: they get a place beside it when they are next shown."""
    parts = (part for node in moved for part in hidden_parts(graph, node) if "pos" in part.data)
    return [part.with_data(pos=None, reroutes=None) for part in parts]


class Outline(NamedTuple):
    members: frozenset[str]
    enclose: Callable[[Rect], Rect]


def _nested_areas(outlines: list[Outline], rects: dict[str, Rect]) -> list[Rect]:
    """Each outline goes round its members, and round the outlines that it holds."""
    areas: dict[int, Rect] = {}
    for number, (members, enclose) in sorted(enumerate(outlines), key=lambda pair: len(pair[1].members)):
        inner = [area for other, area in areas.items() if outlines[other].members <= members]
        areas[number] = enclose(around([*(rects[id] for id in members), *inner]))
    return [areas[number] for number in range(len(outlines))]


def tidy(edit: Edit, ids: Collection[str] = ()) -> None:
    """Lays out the given nodes, or all of the level, keeping each frame round what it holds."""
    maker = Faces(edit.graph)
    rects = {node.id: maker.rect(node) for node in nodes_at(edit.graph, edit.level)}
    chosen = set(ids or rects)
    framed, notes = [], []
    for frame in frames.frames_at(edit.graph, edit.level):
        inside = {id for id, rect in rects.items() if frame.rect.holds(rect)}
        if inside and inside <= chosen:
            framed.append((frame, inside))
        elif not inside:
            notes.append(frame)
    lay_out(edit, chosen, framed)
    taken = [maker.rect(edit.graph[id]) for id in rects]
    for note in notes:
        if lift := free_shift([note.rect], taken, step=-1):
            frames.put_frame(edit, replace(note, rect=note.rect.moved(0, lift)))


def free_shift(moving: Sequence[Rect], taken: Iterable[Rect], step: int = 1) -> float:
    """How far down (or up, if `step` is -1) rectangles must go together to clear those taken."""
    taken, parts = list(taken), moving if len(moving) <= _FEW else [around(moving)]
    barred = sorted(  # the ranges of shifts at which two would meet
        sorted((step * (rect.top - part.bottom), step * (rect.bottom - part.top)))
        for part in (each.grown(ROW_GAP / 2) for each in parts)
        for rect in taken
        if rect.left < part.right and part.left < rect.right
    )
    shift = 0.0
    for start, end in barred:
        if start < shift < end:
            shift = end + ROW_GAP / 2
    return step * shift


def move(edit: Edit, ids: Collection[str], dx: float, dy: float) -> None:
    """Moves nodes, with the reroutes of the wires among them."""
    moved = []
    for id in ids if dx or dy else ():
        node = edit.graph[id]
        if routes := reroutes(node):
            shifted = {s: [(x + dx, y + dy) for x, y in points] for s, points in routes.items() if s in ids}
            node = with_reroutes(node, routes | shifted)
        x, y = position(node) or (0, 0)
        moved.append(at(node, x + dx, y + dy))
    edit.put(*moved, *_without_places(edit.graph, moved))


def keep_clear(edit: Edit, ids: Collection[str], margin: float = 0.0) -> None:
    """Moves nodes down together until they cover no other, and have `margin` free above and below."""
    rects = map(Faces(edit.graph).rect, [edit.graph[id] for id in ids])
    if moving := [rect._replace(top=rect.top - margin, bottom=rect.bottom + margin) for rect in rects]:
        move(edit, ids, 0, free_shift(moving, _rects_in_line(edit.graph, edit.level, around(moving), ids)))


def _rects_in_line(graph: Graph, level: Level, block: Rect, but: Collection[str]) -> list[Rect]:
    """The boxes and the frames' texts that may be above or below a block, found without making every face."""
    maker, but, left = Faces(graph), set(but), block.left - WIDEST
    places = places_at(graph, level).items()
    boxes = [maker.rect(graph[id]) for id, (x, _) in places if left < x < block.right + ROW_GAP and id not in but]
    return boxes + [frames.text_area(frame) for frame in frames.frames_at(graph, level)]


def make_room(edit: Edit, id: str, still: Collection[str] = ()) -> None:
    """Slides a node right of its sources, and all from its users on further right, but for those that keep `still`."""
    graph, maker = edit.graph, Faces(edit.graph)
    rect = maker.rect(graph[id])
    sources = [maker.rect(graph[each]) for each in maker.sources(id) if position(graph[each])]
    level_with = (source.right + COLUMN_GAP - rect.left for source in sources if source.grown(ROW_GAP).meets(rect))
    push = max(level_with, default=0)
    move(edit, [id], push, 0)
    lefts = (maker.rect(graph[each]).left for each in maker.users(id))
    users = [left for left in lefts if still or left > rect.left - 2 * COLUMN_GAP]  # a wire may run backwards by choice
    if users and (lack := rect.right + push + COLUMN_GAP - min(users)) > COLUMN_GAP / 4:
        _slide_right(edit, id, min(users), lack, [id, *still])


def _slide_right(edit: Edit, id: str, edge: float, distance: float, still: Collection[str]) -> None:
    """From `edge` on, all that is level with the node's part of the graph moves. The frames that span it grow."""
    graph, places = edit.graph, places_at(edit.graph, edit.level)
    linked, waiting = {id}, [id]
    while waiting:
        current = waiting.pop()
        waiting += (more := {*graph.dag.predecessors(current), *graph.dag.successors(current)} - linked)
        linked |= more
    maker, by_height = (
        Faces(graph),
        sorted((linked & places.keys()).difference(still) | {id}, key=lambda each: places[each][1]),
    )
    band = around(maker.rect(graph[each]) for each in (by_height[0], *by_height[-8:])).grown(3 * ROW_GAP)
    beyond = {each for each, (x, y) in places.items() if x >= edge and band.top < y < band.bottom}
    move(edit, beyond.difference(still), distance, 0)
    for frame in frames.frames_at(graph, edit.level):
        left, top, right, bottom = frame.rect
        if right > edge and top < band.bottom and band.top < bottom:
            left += distance if left >= edge - 3 * CLUSTER_MARGIN else 0
            frames.put_frame(edit, replace(frame, rect=Rect(left, top, right + distance, bottom)))


def give_way(edit: Edit, id: str) -> None:
    """After a node has grown: what it now covers moves further right or further down, and its frame grows too."""
    graph, maker = edit.graph, Faces(edit.graph)
    rect = maker.rect(graph[id])
    places = places_at(graph, edit.level).items()
    near = [other for other, (x, y) in places if rect.left - WIDEST < x < rect.right + ROW_GAP and y < rect.bottom]
    for other in sorted(set(near) - {id}):
        covered = maker.rect(graph[other])
        if rect._replace(right=rect.right + ROW_GAP).meets(covered):
            if covered.left - rect.left > max(0, covered.top - rect.top):
                _slide_right(edit, id, covered.left, rect.right + COLUMN_GAP - covered.left, [id])
            elif covered.top > rect.top:
                keep_clear(edit, [other])
    core = Rect(rect.left, rect.top, rect.left + LEAST_WIDTH, rect.top + 2 * HEADER)
    for frame in frames.frames_at(graph, edit.level):
        if frame.rect.holds(core) and not frame.rect.holds(rect):
            frames.put_frame(edit, replace(frame, rect=around([frame.rect, rect.grown(CLUSTER_MARGIN)])))


def inline_literals(edit: Edit, nodes: Iterable[Node]) -> set[str]:
    """Those of `nodes` that are a literal or a bare operator, and have one user, go inside its port."""
    small = [node for node in nodes if (node.kind in LITERALS or node.kind == "Extension") and not any(node.wires())]
    inlined = {
        node.id: node.with_data(inline=True, group=None)
        for node in small
        if len(edit.graph.uses(node.id)) == 1 and not text_of(node, "label")
    }
    edit.apply(inlined)
    return set(inlined)


def place_unplaced(edit: Edit, nodes: Iterable[Node]) -> None:
    """Places each of `nodes` that has no place: a literal inside its port, the others beside their users."""
    graph = edit.graph
    unplaced = [node for node in nodes if position(node) is None and has_box(graph, node)]
    inlined = inline_literals(edit, unplaced)
    by_level: dict[Level, set[str]] = {}
    for node in unplaced:
        if node.id not in inlined:
            is_new = (node.id in edit.before or node.kind in PART_PORTS) and "group" not in node.data
            if is_new and (edit.level or "inline" in node.data):
                edit.put(node := node.with_data(group=edit.level, inline=None))
            by_level.setdefault(level_of(graph, node), set()).add(node.id)
    for level, ids in by_level.items():
        lay_out(edit, ids)
        if len(ids) + len(inlined) < len(graph):
            _bring_near(edit, ids, level)


def _bring_near(edit: Edit, ids: set[str], level: Level) -> None:
    graph, maker = edit.graph, Faces(edit.graph)
    block, dx, dy = around(maker.rect(graph[id]) for id in ids), 0.0, 0.0
    others = places_at(graph, level).keys() - ids
    users = [maker.rect(graph[each]) for id in ids for each in maker.users(id) if each in others]
    sources = [maker.rect(graph[each]) for id in ids for each in maker.sources(id) if each in others]
    if users:
        dx, dy = min(users).left - COLUMN_GAP - block.right, min(users).top - block.top
        lack = max(
            (rect.right + COLUMN_GAP - block.left - dx for rect in sources if rect.right < min(users).left), default=0
        )
        if lack > 0 and level == edit.level:  # they stand in a wire that is too short for them
            user = next(each for id in sorted(ids) for each in maker.users(id) if each in others)
            _slide_right(edit, user, min(users).left, lack, ids)
            dx += lack
    elif sources:
        dx, dy = max(sources).right + COLUMN_GAP - block.left, max(sources).top - block.top
    block = block.moved(dx, dy)
    move(edit, ids, dx, dy + free_shift([block], _rects_in_line(graph, level, block, ids)))


def laid_out(graph: Graph) -> Graph:
    """The same graph, once every node has a place."""
    place_unplaced(Edit(graph), graph.nodes())
    return graph
