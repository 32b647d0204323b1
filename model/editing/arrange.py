"""Where nodes go when the user does not say."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from ikun.model.editing import frames
from ikun.model.editing.edit import (
    Edit,
    Level,
    Rect,
    around,
    at,
    is_inline,
    level_of,
    nodes_at,
    position,
    reroutes,
    with_reroutes,
)  # fmt: skip
from ikun.model.editing.faces import Face, Faces
from ikun.model.editing.settings import LITERALS
from ikun.model.editing.zones import find_zones, nested_zones, zone_rects
from ikun.model.graph import Graph, Node
from ikun.model.layout import CLUSTER_MARGIN, COLUMN_GAP, ROW_GAP, Cluster, Layout, Point, layout

_MOST_ROUTED = 300  # in a larger graph, wires are left to pass behind nodes


def lay_out(edit: Edit, ids: Collection[str], framed: Iterable[tuple[frames.Frame, Collection[str]]] = ()) -> None:
    """Tidies those nodes where they are. Each of `framed` stays round the nodes given with it."""
    graph, maker, framed = edit.graph, Faces(edit.graph), list(framed)
    nodes = {node.id: node for node in graph.nodes() if node.id in ids}
    if not nodes:
        return
    faces = {id: maker.of(node) for id, node in nodes.items()}
    zones = find_zones(nodes, graph)
    widths = [min(frame.rect.right - frame.rect.left, 7 * len(frame.text) + 40, 340) for frame, _ in framed]
    clusters = [Cluster(zone.members) for zone in zones]
    clusters += [Cluster(inside, frames.heading_height(f.text, w), w) for (f, inside), w in zip(framed, widths)]
    edges = [(row.source, id) for id, face in faces.items() for row in face.rows if row.source in nodes]
    placed = layout({id: (face.width, face.height) for id, face in faces.items()}, edges, clusters)

    old, new = list(filter(None, map(position, nodes.values()))), placed.positions.values()
    dx, dy = (min((p[axis] for p in old), default=0) - min(p[axis] for p in new) for axis in (0, 1))
    rects = {id: faces[id].rect(*point) for id, point in placed.positions.items()}
    moved = []
    for id, node in nodes.items():
        routes = _detours(id, faces, rects, placed) if len(nodes) <= _MOST_ROUTED else {}
        if routes or "reroutes" in node.data:
            node = with_reroutes(node, {s: [(x + dx, y + dy) for x, y in points] for s, points in routes.items()})
        moved.append(at(node, rects[id].left + dx, rects[id].top + dy))
    edit.put(*moved)

    areas = zone_rects(zones, nested_zones(zones), rects.__getitem__, {}) if framed else {}
    parts = [(zone.members, areas[zone.owner]) for zone in zones if framed]
    for (frame, inside), width in sorted(zip(framed, widths), key=lambda pair: len(pair[0][1])):
        held = [rects[id] for id in inside] + [rect for members, rect in parts if members.issubset(inside)]
        parts.append((frozenset(inside), frames.frame_around(frame.text, around(held), width)))
        frames.put_frame(edit, replace(frame, rect=parts[-1][1].moved(dx, dy)))


def _detours(id: str, faces: dict[str, Face], rects: dict[str, Rect], placed: Layout) -> dict[str, list[Point]]:
    """Reroutes for the wires into a node that would otherwise pass behind another."""
    routes = {}
    for row in faces[id].rows:
        if row.source in rects and (lane := placed.lanes.get((row.source, id))):
            start = (rects[row.source].right, rects[row.source].top + faces[row.source].output)
            end = (rects[id].left, rects[id].top + row.middle)
            others = [rect.grown(4) for other, rect in rects.items() if other not in (id, row.source)]
            hits, points = _hits([start, *lane, end], others), lane
            for point in lane:  # keep only the points that are needed
                fewer = [each for each in points if each is not point]
                if _hits([start, *fewer, end], others) <= hits:
                    points = fewer
            routes[row.source] = points
    return routes


def handle_length(start: Point, end: Point) -> float:
    """How far a wire runs level before it turns: the reach of its Bézier handles."""
    run, rise = end[0] - start[0], abs(end[1] - start[1])
    return max(run / 2, min(rise / 3, 28.0)) if run >= 0 else min(40 - run / 3, 130.0)


def curve_points(points: Sequence[Point], steps: int = 24) -> list[Point]:
    found = []
    for (x0, y0), (x1, y1) in pairwise(points):
        reach = handle_length((x0, y0), (x1, y1))
        for step in range(steps + 1):
            t, s = step / steps, 1 - step / steps
            share = t * t * (3 - 2 * t)
            found.append((x0 + (x1 - x0) * share + 3 * reach * s * t * (s - t), y0 + (y1 - y0) * share))
    return found


def _hits(points: Sequence[Point], rects: list[Rect]) -> int:
    curve = curve_points(points)
    span = around(Rect(x, y, x, y) for x, y in curve).grown(1)
    near = (rect for rect in rects if rect.meets(span))
    return sum(any(r.left < x < r.right and r.top < y < r.bottom for x, y in curve) for r in near)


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
    block = around(moving).grown(ROW_GAP / 2)
    in_the_way = [rect for rect in taken if rect.left < block.right and block.left < rect.right]
    shift = 0.0
    for rect in sorted(in_the_way, key=lambda rect: rect.top if step > 0 else -rect.bottom):
        if block.moved(0, shift).meets(rect):
            shift = rect.bottom - block.top + ROW_GAP / 2 if step > 0 else rect.top - block.bottom - ROW_GAP / 2
    return shift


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
    edit.put(*moved)


def keep_clear(edit: Edit, ids: Collection[str], step: int = 1, margin: float = 0.0) -> None:
    """Moves nodes down (or up) together until they cover no other."""
    maker, moving, taken = Faces(edit.graph), list[Rect](), list[Rect]()
    for node in nodes_at(edit.graph, edit.level):
        if position(node):
            (moving if node.id in ids else taken).append(maker.rect(node).grown(margin if node.id in ids else 0))
    if moving:
        move(edit, ids, 0, free_shift(moving, taken, step))


def make_room(edit: Edit, id: str) -> None:
    """Slides a node right of its sources, and all that is downstream of it further right, as far as needed."""
    graph, maker = edit.graph, Faces(edit.graph)
    rect = maker.rect(graph[id])
    sources = [maker.rect(graph[each]) for each in graph.dag.predecessors(id) if position(graph[each])]
    level_with = (source.right + COLUMN_GAP - rect.left for source in sources if source.grown(ROW_GAP).meets(rect))
    push = max(level_with, default=0)
    move(edit, [id], push, 0)
    users = [maker.rect(graph[each]).left for each in graph.dag.successors(id)]
    if users and (lack := rect.right + push + COLUMN_GAP - min(users)) > COLUMN_GAP / 4:
        edge = min(users)
        beyond = {n.id for n in nodes_at(graph, edit.level) if n.id != id and (position(n) or (0, 0))[0] >= edge}
        move(edit, beyond, lack, 0)
        for frame in frames.frames_at(graph, edit.level):
            if frame.rect.right > edge:
                left = frame.rect.left + (lack if frame.rect.left >= edge - 3 * CLUSTER_MARGIN else 0)
                frames.put_frame(
                    edit, replace(frame, rect=frame.rect._replace(left=left, right=frame.rect.right + lack))
                )


def place_unplaced(edit: Edit, nodes: Iterable[Node]) -> None:
    """Finds a place for each of `nodes` that has none: a literal goes inside its port, the others beside their users."""
    graph = edit.graph
    unplaced = [node for node in nodes if position(node) is None and not is_inline(graph, node)]
    small = [n for n in unplaced if (n.kind in LITERALS or n.kind == "Extension") and not any(n.wires())]
    inlined = {node.id: node.with_data(inline=True) for node in small if len(graph.uses(node.id)) == 1}
    edit.apply(inlined)
    by_level: dict[Level, set[str]] = {}
    for node in unplaced:
        if node.id not in inlined:
            is_new = node.id in edit.before and "group" not in node.data
            if is_new and (edit.level or "inline" in node.data):
                edit.put(node := node.with_data(group=edit.level, inline=None))
            by_level.setdefault(level_of(graph, node), set()).add(node.id)
    for level, ids in by_level.items():
        lay_out(edit, ids)
        if len(ids) + len(inlined) < len(graph):
            _bring_near(edit, ids, level)


def _bring_near(edit: Edit, ids: set[str], level: Level) -> None:
    graph, maker = edit.graph, Faces(edit.graph)
    others = {node.id: maker.rect(node) for node in nodes_at(graph, level) if node.id not in ids}
    moving = [maker.rect(graph[id]) for id in ids]
    block, dx, dy = around(moving), 0.0, 0.0
    if users := [others[user] for id in ids for user in graph.dag.successors(id) if user in others]:
        dx, dy = min(users).left - COLUMN_GAP - block.right, min(users).top - block.top
    elif sources := [others[source] for id in ids for source in graph.dag.predecessors(id) if source in others]:
        dx, dy = max(sources).right + COLUMN_GAP - block.left, max(sources).top - block.top
    move(edit, ids, dx, dy + free_shift([block.moved(dx, dy)], others.values()))


def laid_out(graph: Graph) -> Graph:
    """The same graph, once every node has a place."""
    place_unplaced(Edit(graph), graph.nodes())
    return graph
