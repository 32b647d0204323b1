"""What a drag does, from the press to the release. The document changes once, on release."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from PySide6.QtCore import QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QPainter, QPen, QPolygonF

from ikun.gui.canvas.boxes import Cable
from ikun.gui.canvas.style import cable_path, plain_rect
from ikun.gui.canvas.view import GraphView
from ikun.gui.theme import theme, translucent
from ikun.model.editing import wiring
from ikun.model.editing.arrange import move
from ikun.model.editing.edit import Rect, around
from ikun.model.editing.frames import Frame, put_frame
from ikun.model.editing.layout import Point
from ikun.model.editing.routing import curve_points


class Gesture:
    """Until the pointer has moved a few pixels, it is a click."""

    scrolls = True  # whether the view follows the pointer past its edge

    def __init__(self, view: GraphView, start: Point, on_click: Callable[[], object] | None = None) -> None:
        self.view, self.document, self.drawing = view, view.document, view.drawing
        self.start = self.point = start
        self.has_begun, self._on_click = False, on_click

    def move_to(self, point: Point) -> None:
        if not self.has_begun and math.dist(point, self.start) * self.view.zoom > 3:
            self.has_begun = True
            self.begin()
        if self.has_begun:
            previous, self.point = self.point, point
            self.drag(previous)

    def release(self) -> None:
        if self.has_begun:
            self.drop()
        elif self._on_click:
            self._on_click()

    def begin(self) -> None:
        pass

    def drag(self, previous: Point) -> None:
        self.view.viewport().update()

    def drop(self) -> None:
        pass

    def cancel(self) -> None:
        """Takes back whatever the drag showed."""

    def paint(self, painter: QPainter) -> None:
        pass


def highlight(painter: QPainter, cable: Cable, colour: str) -> None:
    painter.strokePath(cable_path(cable.points), QPen(theme.colours.named(colour), 4.5))


class Pan(Gesture):
    scrolls = False

    def begin(self) -> None:
        self.view.viewport().setCursor(Qt.CursorShape.ClosedHandCursor)

    def drag(self, previous: Point) -> None:
        self.view.pan((QPointF(*self.point) - QPointF(*self.start)) * self.view.zoom)


class SteerByMinimap(Gesture):
    scrolls = False

    def __init__(self, view: GraphView, start: Point) -> None:
        super().__init__(view, start)
        self.move_to(start)

    def move_to(self, point: Point) -> None:
        self.view.look_at(self.view.minimap.point_at(self.view.to_pixel(point)), self.view.zoom)


class BoxSelect(Gesture):
    def __init__(self, view: GraphView, start: Point, adding: bool) -> None:
        super().__init__(view, start, None if adding else lambda: view.document.select(()))
        self._kept = (self.document.selection, self.document.selected_frames) if adding else (frozenset(), frozenset())

    def _area(self) -> QRectF:
        return QRectF(QPointF(*self.start), QPointF(*self.point)).normalized()

    def drop(self) -> None:
        area = plain_rect(self._area())
        ids, frames = (
            {box.id for box in self.drawing.boxes_in(area)},
            {f.index for f in self.drawing.frames if area.holds(f.rect)},
        )
        self.document.select(ids | self._kept[0], frames | self._kept[1])

    def paint(self, painter: QPainter) -> None:
        painter.setPen(QPen(theme.colours.accent, 0))
        painter.setBrush(translucent(theme.colours.accent, 0.12))
        painter.drawRect(self._area())
        for box in self.drawing.boxes_in(plain_rect(self._area())) if self.view.is_detailed else ():
            painter.drawRoundedRect(QRectF(box.rect.left, box.rect.top, box.face.width, box.face.height), 6, 6)


class Move(Gesture):
    """Moves the selection; a frame takes along what it holds. A loose node that is dropped on a wire joins it."""

    def begin(self) -> None:
        self._ids, self._frames = self.drawing.carried()
        self._boxes = [self.drawing.boxes[id] for id in self._ids]
        cables = list(dict.fromkeys(cable for box in self._boxes for cable in (*box.cables_in, *box.cables_out)))
        self._inner = [cable for cable in cables if cable.source.id in self._ids and cable.target.id in self._ids]
        self._outer = [
            cable for cable in cables if cable.source.id not in self._ids or cable.target.id not in self._ids
        ]
        ends = [box for box in self._boxes if not box.cables_out]
        self._loose = ends[0] if len(ends) == 1 and len(self._boxes) < 8 and not self._frames else None
        if any(cable.source.id in self._ids for cable in self._outer):
            self._loose = None
        self._under: Cable | None = None
        self._offset = (0, 0)

    def _show_at(self, offset: tuple[int, int]) -> None:
        """Whole steps, so that going back leaves no trace."""
        dx, dy, self._offset = offset[0] - self._offset[0], offset[1] - self._offset[1], offset
        if moving := {frame.index for frame in self._frames}:
            self.drawing.frames = [
                replace(f, rect=f.rect.moved(dx, dy)) if f.index in moving else f for f in self.drawing.frames
            ]
        self.view.shift(self._boxes, self._inner, self._outer, dx, dy)

    def drag(self, previous: Point) -> None:
        self._show_at((round(self.point[0] - self.start[0]), round(self.point[1] - self.start[1])))
        if self._loose:
            self._under = self.drawing.cable_for(self._loose, self.point, self._inner + self._outer)

    def cancel(self) -> None:
        self._show_at((0, 0))

    def drop(self) -> None:
        dx, dy = self._offset
        self.cancel()
        with self.document.edit("Insert Node" if self._under else "Move") as edit:
            move(edit, self._ids, dx, dy)
            for frame in self._frames:
                put_frame(edit, replace(frame, rect=frame.rect.moved(dx, dy)))
            if self._under and self._loose:
                wiring.insert(edit, self._loose.id, self._under.wire, self.document.sort_of(self._under.source.node))

    def paint(self, painter: QPainter) -> None:
        if self._under:
            highlight(painter, self._under, "accent")


class Cut(Gesture):
    def begin(self) -> None:
        self._stroke = [QPointF(*self.start)]
        self._crossed: dict[Cable, None] = {}

    def drag(self, previous: Point) -> None:
        self._stroke.append(QPointF(*self.point))
        knife = QLineF(*previous, *self.point)
        for cable in self.drawing.cables_in(
            around([Rect(*previous, *previous), Rect(*self.point, *self.point)]).grown(1)
        ):
            pieces = (QLineF(*a, *b) for a, b in pairwise(curve_points(cable.points)))
            if any(knife.intersects(piece)[0] == QLineF.IntersectionType.BoundedIntersection for piece in pieces):
                self._crossed[cable] = None
        super().drag(previous)

    def drop(self) -> None:
        with self.document.edit("Cut Wires") as edit:
            wiring.disconnect(edit, [cable.wire for cable in self._crossed])

    def paint(self, painter: QPainter) -> None:
        for cable in self._crossed:
            highlight(painter, cable, "red")
        painter.setPen(QPen(theme.colours.text, 1.5 / self.view.zoom, Qt.PenStyle.DashLine))
        painter.drawPolyline(QPolygonF(self._stroke))


class MoveReroute(Gesture):
    def __init__(self, view: GraphView, start: Point, cable: Cable, number: int) -> None:
        super().__init__(view, start)
        self._cable, self._number, self._bends = cable, number, cable.bends

    def _show(self, bends: list[Point]) -> None:
        self._cable.bends = bends
        self.view.shift([], [], [self._cable], 0, 0)

    def drag(self, previous: Point) -> None:
        self._show([self.point if number == self._number else bend for number, bend in enumerate(self._bends)])

    def cancel(self) -> None:
        self._show(self._bends)

    def drop(self) -> None:
        bends = self._cable.bends
        self.cancel()
        with self.document.edit("Move Reroute") as edit:
            wiring.set_reroutes(edit, self._cable.wire, bends)


class ResizeFrame(Gesture):
    def __init__(self, view: GraphView, start: Point, frame: Frame) -> None:
        super().__init__(view, start)
        self._frame = self._resized = frame

    def _show(self, frame: Frame) -> None:
        self._resized = frame
        self.drawing.frames = [frame if each.index == frame.index else each for each in self.drawing.frames]
        self.view.viewport().update()

    def drag(self, previous: Point) -> None:
        _, _, right, bottom = self._frame.rect.moved(self.point[0] - self.start[0], self.point[1] - self.start[1])
        left, top = self._frame.rect[:2]
        self._show(replace(self._frame, rect=Rect(left, top, max(right, left + 90), max(bottom, top + 40))))

    def cancel(self) -> None:
        self._show(self._frame)

    def drop(self) -> None:
        resized = self._resized
        self.cancel()
        with self.document.edit("Resize Frame") as edit:
            put_frame(edit, resized)
