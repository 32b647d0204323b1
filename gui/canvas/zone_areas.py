"""Where the zones lie. They are found when first drawn, and again only after an edit that bears on them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict

from ikun.gui.canvas.boxes import Box
from ikun.model.document.graph import Graph
from ikun.model.editing.edit import Rect, around
from ikun.model.editing.frames import Frame
from ikun.model.editing.layout import CLUSTER_MARGIN, CLUSTER_TITLE
from ikun.model.editing.loops import Loop
from ikun.model.editing.zones import Zone, find_zones, nested_zones

_OVERHANG = 22


class ZoneAreas:
    """A zone goes round its members, the zones inside it, and the frames that hold a part of it."""

    def __init__(self) -> None:
        self._zones: list[Zone] | None = None  # innermost first
        self._nested: dict[str, list[str]] = {}  # these three are keyed by the node that owns the zone
        self._frames: dict[str, list[int]] = {}  # places in the list of frames
        self._rects: dict[str, Rect] | None = None

    def invalidate(self, structure: bool) -> None:
        self._rects = None
        if structure:
            self._zones = None

    def all(
        self, graph: Graph, loops: dict[str, Loop], boxes: dict[str, Box], frames: list[Frame]
    ) -> list[tuple[Zone, Rect]]:
        if self._zones is None:
            self._zones = find_zones({id: box.node for id, box in boxes.items()}, graph, loops)
            self._nested = nested_zones(self._zones)
        if self._rects is None:
            self._frames, self._rects = self._frames_inside(self._zones, boxes, frames), {}
            self._measure(self._zones, self._rects, boxes, frames)
        return [(zone, self._rects[zone.owner]) for zone in reversed(self._zones)]

    def follow_drag(self, moved: set[str], boxes: dict[str, Box], frames: list[Frame]) -> None:
        if self._zones and self._rects:
            self._measure(
                [zone for zone in self._zones if not zone.members.isdisjoint(moved)], self._rects, boxes, frames
            )

    def _measure(self, zones: list[Zone], rects: dict[str, Rect], boxes: dict[str, Box], frames: list[Frame]) -> None:
        for zone in zones:
            parts = [_inner_part(zone, boxes[id]) for id in zone.members]
            parts += [rects[owner] for owner in self._nested[zone.owner]]
            parts += [frames[place].rect for place in self._frames.get(zone.owner, ())]
            rects[zone.owner] = around(parts).grown(CLUSTER_MARGIN, CLUSTER_TITLE)

    def _frames_inside(self, zones: list[Zone], boxes: dict[str, Box], frames: list[Frame]) -> dict[str, list[int]]:
        if not zones or not frames:
            return {}
        zones_of, found = defaultdict(list), defaultdict(list)
        for zone in zones:
            for id in zone.members:
                zones_of[id].append(zone)
        downwards = sorted(boxes.values(), key=lambda box: box.rect.top)
        tops = [box.rect.top for box in downwards]
        for place, frame in enumerate(frames):
            band = downwards[bisect_left(tops, frame.rect.top) : bisect_right(tops, frame.rect.bottom)]
            held = {box.id for box in band if frame.rect.holds(box.rect)}
            for zone in zones_of[min(held)] if held else ():
                if held < zone.members:
                    found[zone.owner].append(place)
        return found


def _inner_part(zone: Zone, box: Box) -> Rect:
    """A loop's entries and its end straddle its edges, so that what enters and what leaves is seen to cross them."""
    left, top, right, bottom = box.rect
    if box.id in zone.entries:
        return Rect(left + _OVERHANG + CLUSTER_MARGIN, top, right, bottom)
    return (
        Rect(left, top, right - _OVERHANG - CLUSTER_MARGIN, bottom)
        if zone.entries and box.id == zone.owner
        else box.rect
    )
