"""Where the zones of a sheet lie. They are found when first drawn, and again only after an edit that bears on them."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from typing import TYPE_CHECKING

from ikun.model.editing.edit import Rect, around
from ikun.model.editing.layout import CLUSTER_MARGIN, CLUSTER_TITLE
from ikun.model.editing.zones import Zone, find_zones, nested_zones

if TYPE_CHECKING:
    from ikun.gui.canvas.geometry import Sheet


class ZoneAreas:
    """A zone goes round its members, the zones inside it, and the frames that hold a part of it."""

    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._zones: list[Zone] | None = None  # innermost first
        self._nested: dict[str, list[str]] = {}  # this and the next two by owner
        self._frames: dict[str, list[int]] = {}  # places in the sheet's list
        self._rects: dict[str, Rect] | None = None

    def invalidate(self, structure: bool) -> None:
        self._rects = None
        if structure:
            self._zones = None

    def all(self) -> list[tuple[Zone, Rect]]:
        sheet = self._sheet
        if self._zones is None:
            self._zones = find_zones({id: box.node for id, box in sheet.boxes.items()}, sheet.document.graph)
            self._nested = nested_zones(self._zones)
        if self._rects is None:
            self._frames, self._rects = self._frames_inside(self._zones), {}
            self._measure(self._zones, self._rects)
        return [(zone, self._rects[zone.owner]) for zone in reversed(self._zones)]

    def follow_drag(self, moved: set[str]) -> None:
        if self._zones and self._rects:
            self._measure([zone for zone in self._zones if not zone.members.isdisjoint(moved)], self._rects)

    def _measure(self, zones: list[Zone], rects: dict[str, Rect]) -> None:
        for zone in zones:
            parts = [self._sheet.boxes[id].rect for id in zone.members]
            parts += [rects[owner] for owner in self._nested[zone.owner]]
            parts += [self._sheet.frames[place].rect for place in self._frames.get(zone.owner, ())]
            rects[zone.owner] = around(parts).grown(CLUSTER_MARGIN, CLUSTER_TITLE)

    def _frames_inside(self, zones: list[Zone]) -> dict[str, list[int]]:
        if not zones or not self._sheet.frames:
            return {}
        zones_of, found = defaultdict(list), defaultdict(list)
        for zone in zones:
            for id in zone.members:
                zones_of[id].append(zone)
        boxes = sorted(self._sheet.boxes.values(), key=lambda box: box.rect.top)
        tops = [box.rect.top for box in boxes]
        for place, frame in enumerate(self._sheet.frames):
            band = boxes[bisect_left(tops, frame.rect.top) : bisect_right(tops, frame.rect.bottom)]
            held = {box.id for box in band if frame.rect.holds(box.rect)}
            for zone in zones_of[min(held)] if held else ():
                if held < zone.members:
                    found[zone.owner].append(place)
        return found
