"""The geometry of the level in view: a box for each node, a cable for each wire, the zones and the frames."""

import math
from collections.abc import Collection, Iterable
from enum import Enum, auto
from typing import NamedTuple

from ikun.gui.canvas.boxes import Box, Cable
from ikun.gui.canvas.zone_areas import ZoneAreas
from ikun.gui.document import Document, Step
from ikun.model.editing import wiring
from ikun.model.editing.edit import Rect, around, has_box, level_of, nodes_at, position, reroutes
from ikun.model.editing.faces import HEADER, Faces, Role, Row
from ikun.model.editing.frames import Frame, frames_at, heading_height
from ikun.model.editing.layout import Point
from ikun.model.editing.loops import Loop
from ikun.model.editing.zones import Zone, title_area

DETAIL_ZOOM, FEW_NODES = 0.4, 150  # further out, a graph of more nodes is drawn as an overview
_SOCKET_REACH, _CABLE_REACH, _GRIP = 10.0, 6.0, 18.0
_DEFINING_KINDS = ("Module", "Export", "Lambda")  # these name the ports of the nodes that call them


class Part(Enum):
    NOTHING = auto()
    OUTPUT = auto()
    INPUT = auto()
    HEADER = auto()
    BODY = auto()
    CABLE = auto()
    BEND = auto()
    FRAME = auto()
    FRAME_CORNER = auto()
    ZONE = auto()


class Hit(NamedTuple):
    part: Part
    box: Box | None = None
    row: Row | None = None
    cable: Cable | None = None
    frame: Frame | None = None
    zone: Zone | None = None
    bend: int = 0  # the reroute that was hit, or how many come before the place


class Drawing:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.boxes: dict[str, Box] = {}
        self.cables: dict[Cable, None] = {}
        self.frames: list[Frame] = []
        self.loops: dict[str, Loop] = {}
        self._sizes = frozenset[str]()
        self.areas = ZoneAreas()
        self.rebuild()

    def rebuild(self) -> None:
        graph = self.document.graph
        faces = Faces(graph)
        self.boxes = {node.id: Box(node, faces.of(node)) for node in nodes_at(graph, self.document.level)}
        self.cables, self.loops, self._sizes = {}, faces.loops, faces.sizes
        for box in self.boxes.values():
            self._lay_cables(box)
        self._changed(structure=True)

    def follow(self, step: Step) -> None:
        """Catches up with an edit, touching only what it concerns."""
        graph = self.document.graph
        concerned = [node for node in (*step.nodes.values(), *step.nodes_before.values()) if node]
        kinds = {node.kind for node in concerned}
        if "Module" in kinds and step.alters_meaning:
            self.rebuild()
            return
        ids, faces = dict.fromkeys(step.nodes), Faces(graph)
        if step.alters_meaning:
            ids |= dict.fromkeys(wire.source for node in concerned for wire in node.wires())
            if not kinds.isdisjoint(_DEFINING_KINDS):
                ids |= dict.fromkeys(box.id for box in self.boxes.values() if box.node.kind == "Apply")
            if "Symbol" in kinds and faces.sizes != self._sizes:
                self._sizes = faces.sizes
                ids |= dict.fromkeys(box.id for box in self.boxes.values() if box.node.kind == "Formula")
        nodes = {id: graph[id] for id in ids if id in graph}
        for id, node in list(nodes.items()):
            if id not in self.boxes or node.data.get("inline") or level_of(graph, node) != self.document.level:
                nodes |= {user: graph[user] for user in graph.dag.successors(id) if user not in nodes}
        # Each box of a loop shows ports of its other nodes, so they are all made again together.
        old_loops, self.loops = self.loops, faces.loops
        changed = [
            id for id in old_loops.keys() | self.loops.keys() if id in nodes or old_loops.get(id) != self.loops.get(id)
        ]
        in_loops = {
            each for id in changed for loops in (old_loops, self.loops) if id in loops for each in loops[id].ids
        }
        nodes |= {id: graph[id] for id in sorted(in_loops) if id in graph}
        shown = {id: n for id, n in nodes.items() if level_of(graph, n) == self.document.level and has_box(graph, n)}
        count = len(self.boxes)
        for id in ids | nodes:
            if box := self.boxes.get(id):
                for cable in box.cables_in:
                    cable.source.cables_out.discard(cable)
                    del self.cables[cable]
                box.cables_in = []
                if id not in shown:
                    del self.boxes[id]
        for id, node in shown.items():
            face = faces.of(node)
            box = self.boxes.get(id) or self.boxes.setdefault(id, Box(node, face))
            box.node, box.face, box.rect = node, face, face.rect(*(position(node) or (0, 0)))
        for id in shown:
            for cable in self.boxes[id].cables_out:
                cable.route()
        for id in shown:
            self._lay_cables(self.boxes[id])
        is_regrouped = old_loops.keys() != self.loops.keys() or not all(
            id in shown or id in in_loops for id in step.nodes
        )
        self._changed(structure=step.alters_meaning or count != len(self.boxes) or is_regrouped)

    def _lay_cables(self, box: Box) -> None:
        bends = reroutes(box.node)
        for row in box.face.rows:
            if row.source is not None and (source := self.boxes.get(row.source)):
                cable = Cable(source, box, row, bends.get(row.source, []))
                box.cables_in.append(cable)
                source.cables_out.add(cable)
                self.cables[cable] = None

    def _changed(self, structure: bool) -> None:
        self.frames = frames_at(self.document.graph, self.document.level)
        self.areas.invalidate(structure)

    def shift(self, boxes: Iterable[Box], inner: Iterable[Cable], outer: Iterable[Cable], dx: float, dy: float) -> None:
        """Moves boxes for the length of a drag. Both ends of the `inner` cables move, and one end of the `outer`."""
        for box in boxes:
            box.rect = box.rect.moved(dx, dy)
        for cable in inner:
            if cable.bends:
                cable.bends = [(x + dx, y + dy) for x, y in cable.bends]
            cable.route()
        for cable in outer:
            cable.route()
        self.areas.follow_drag({box.id for box in boxes}, self.boxes, self.frames)

    def zones(self) -> list[tuple[Zone, Rect]]:
        """Outermost first."""
        return self.areas.all(self.document.graph, self.loops, self.boxes, self.frames)

    def is_detailed_at(self, zoom: float) -> bool:
        return zoom >= DETAIL_ZOOM or len(self.boxes) <= FEW_NODES

    def bounds(self, ids: Collection[str] | None = None, zones: bool = True) -> Rect | None:
        """Of those nodes, or of everything."""
        if ids is not None:
            rects = [self.boxes[id].rect for id in ids if id in self.boxes]
        else:
            rects = [box.rect for box in self.boxes.values()] + [frame.rect for frame in self.frames]
            rects += [Rect(x, y, x, y) for cable in self.cables for x, y in cable.bends]
            rects += [rect for _, rect in self.zones()] if zones else []
        return around(rects) if rects else None

    def selected_boxes(self) -> list[Box]:
        boxes = (self.boxes[id] for id in self.document.selection if id in self.boxes)
        return sorted(boxes, key=lambda box: (box.rect, box.id))

    def selected_frames(self) -> list[Frame]:
        return [frame for frame in self.frames if frame.index in self.document.selected_frames]

    def carried(self) -> tuple[set[str], list[Frame]]:
        """The selection, with all that its frames hold."""
        chosen = self.selected_frames()
        held = (box.id for frame in chosen for box in self.boxes_in(frame.rect) if frame.rect.holds(box.rect))
        frames = [frame for frame in self.frames if any(each.rect.holds(frame.rect) for each in chosen)]
        return {*held, *(box.id for box in self.selected_boxes())}, frames

    def cable_for(self, box: Box, point: Point, but: Collection[Cable]) -> Cable | None:
        """The wire under a dragged node that the node could join."""
        middle = (box.rect.left + box.rect.right) / 2, (box.rect.top + box.rect.bottom) / 2
        hit = self.cable_at(point, 12, but) or self.cable_at(middle, min(box.face.height / 2, 28), but)
        if hit is None or (cable := hit.cable) is None or cable.row.port is None:
            return None
        graph = self.document.graph
        has_port = wiring.best_row(
            graph, Faces(graph).inlet(box.id), cable.source.node, self.document.sort_of(cable.source.node)
        )
        if has_port and not wiring.misfit(box.node, cable.target.node, cable.row.port):
            return None if graph.would_cycle(box.id, cable.row.owner) else cable
        return None

    def boxes_in(self, area: Rect) -> list[Box]:
        left, top, right, bottom = area
        boxes = self.boxes.values()
        return [box for box in boxes if (r := box.rect)[0] < right and left < r[2] and r[1] < bottom and top < r[3]]

    def cables_in(self, area: Rect) -> list[Cable]:
        left, top, right, bottom = area
        return [
            cable
            for cable in self.cables
            if (r := cable.rect)[0] < right and left < r[2] and r[1] < bottom and top < r[3]
        ]

    def hit(self, point: Point, zoom: float = 1.0) -> Hit:
        """What is at a point, from the top down. Small things keep their reach in pixels as the view zooms out."""
        x, y = point
        spot, scale = Rect(x, y, x, y), 1 / max(0.6, min(1.0, zoom))
        boxes = sorted(self.boxes_in(spot.grown(_SOCKET_REACH * scale)), key=lambda b: b.id in self.document.selection)
        for box in reversed(boxes):
            sockets = [(math.dist(point, box.socket(row)), row) for row in box.face.rows if row.port]
            distance, row = min(sockets, key=lambda pair: pair[0], default=(math.inf, None))
            if math.dist(point, box.output) < _SOCKET_REACH * scale:
                return Hit(Part.OUTPUT, box)
            if distance < _SOCKET_REACH * scale:
                return Hit(Part.INPUT, box, row)
            if box.rect.holds(spot):
                depth = y - box.rect.top
                rows = (row for row in box.face.rows if row.top <= depth < row.top + row.height)
                row = next((row for row in rows if row.role is not Role.OUTPUT), None)
                return Hit(Part.HEADER, box) if depth <= HEADER else Hit(Part.BODY, box, row)
        return (
            self.cable_at(point, _CABLE_REACH * scale)
            or self._frame_at(spot)
            or self._zone_at(spot, zoom)
            or Hit(Part.NOTHING)
        )

    def cable_at(self, point: Point, reach: float, but: Collection[Cable] = ()) -> Hit | None:
        cables = [cable for cable in self.cables_in(Rect(*point, *point).grown(reach)) if cable not in but]
        for cable in cables:
            for number, bend in enumerate(cable.bends):
                if math.dist(point, bend) < 1.4 * reach:
                    return Hit(Part.BEND, cable=cable, bend=number)
        near = ((cable.nearest(point), cable) for cable in cables[:200])
        (distance, number), closest = min(near, key=lambda pair: pair[0], default=((math.inf, 0), None))
        return Hit(Part.CABLE, cable=closest, bend=number) if distance < reach else None

    def _zone_at(self, spot: Rect, zoom: float) -> Hit | None:
        """Only a zone's title is a handle: the rest is canvas."""
        for zone, rect in self.zones() if self.is_detailed_at(zoom) else ():
            if title_area(zone, rect).holds(spot):
                return Hit(Part.ZONE, zone=zone)
        return None

    def _frame_at(self, spot: Rect) -> Hit | None:
        for frame in reversed(self.frames):
            left, top, right, bottom = frame.rect
            if Rect(right - _GRIP, bottom - _GRIP, right + 4, bottom + 4).holds(spot):
                return Hit(Part.FRAME_CORNER, frame=frame)
            if frame.rect.holds(spot) and spot.top < top + heading_height(frame.text, right - left) + 6:
                return Hit(Part.FRAME, frame=frame)
        return None
