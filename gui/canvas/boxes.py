"""Where one node and one wire lie on the canvas."""

import math
from itertools import pairwise

from ikun.model.document.graph import Node, Wire
from ikun.model.editing.edit import Rect, around, position
from ikun.model.editing.faces import Face, Row
from ikun.model.editing.layout import Point
from ikun.model.editing.routing import curve_points


class Box:
    __slots__ = ("cables_in", "cables_out", "face", "id", "node", "rect")

    def __init__(self, node: Node, face: Face) -> None:
        self.id, self.node, self.face = node.id, node, face
        self.rect = face.rect(*(position(node) or (0, 0)))
        self.cables_in: list[Cable] = []
        self.cables_out: set[Cable] = set()

    @property
    def output(self) -> Point:
        return self.rect.right, self.rect.top + self.face.output

    def socket(self, row: Row) -> Point:
        return self.rect.left, self.rect.top + row.middle


class Cable:
    __slots__ = ("bends", "points", "rect", "row", "source", "target")

    def __init__(self, source: Box, target: Box, row: Row, bends: list[Point]) -> None:
        self.source, self.target, self.row, self.bends = source, target, row, bends
        self.route()

    def route(self) -> None:
        (x0, y0), (x1, y1) = start, end = self.source.output, self.target.socket(self.row)
        self.points = [start, *self.bends, end]
        if self.bends or x1 < x0:
            self.rect = around(Rect(x, y, x, y) for x, y in self.points).grown(60)
        else:
            self.rect = Rect(x0 - 8, y0 - 3, x1 + 8, y1 + 3) if y0 < y1 else Rect(x0 - 8, y1 - 3, x1 + 8, y0 + 3)

    @property
    def wire(self) -> Wire:
        return self.row.wire_from(self.source.id)

    def nearest(self, point: Point) -> tuple[float, int]:
        """How far the point is from the cable, and how many reroutes come before that place."""
        stretches = enumerate(map(curve_points, pairwise(self.points)))
        return min((_distance(point, a, b), number) for number, curve in stretches for a, b in pairwise(curve))


def _distance(point: Point, start: Point, end: Point) -> float:
    dx, dy = end[0] - start[0], end[1] - start[1]
    along = ((point[0] - start[0]) * dx + (point[1] - start[1]) * dy) / (dx * dx + dy * dy or 1)
    along = max(0.0, min(1.0, along))
    return math.dist(point, (start[0] + along * dx, start[1] + along * dy))
