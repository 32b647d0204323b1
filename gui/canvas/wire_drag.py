"""Dragging a wire: from an output, from an empty port, or off the port that it is on."""

from functools import partial

import networkx as nx
from PySide6.QtCore import QPointF, Qt
from PySide6.QtGui import QPainter, QPen

from ikun.gui.canvas import adding
from ikun.gui.canvas.boxes import Box, Cable
from ikun.gui.canvas.gestures import Gesture
from ikun.gui.canvas.style import cable_path, cable_pen, draw_socket, sort_colour
from ikun.gui.canvas.view import GraphView
from ikun.gui.theme import theme, translucent
from ikun.model.document.graph import Wire
from ikun.model.editing import wiring
from ikun.model.editing.faces import Row
from ikun.model.editing.layout import Point
from ikun.model.language.kinds import Sort


class _WireDrag(Gesture):
    """The ports that fit light up. Over one that cannot take the wire, the reason shows."""

    sort: Sort
    wire: Wire | None = None  # what a release would make
    objection: str | None = None

    def ends(self) -> tuple[Point, Point]:
        raise NotImplementedError

    def fitting(self, box: Box) -> list[Point]:
        raise NotImplementedError

    def aim(self, source: Box, target: Box, row: Row | None, closes_cycle: bool) -> None:
        if closes_cycle:
            self.objection = wiring.cycle_reason(source.node, target.node)
        elif row is None or row.port is None:
            self.objection = f"{target.face.title} has no free port that takes {wiring.describe(self.sort)}"
        else:
            self.objection = wiring.misfit(source.node, target.node, row.port)
            self.wire = None if self.objection else row.wire_from(source.id)

    def show_objection(self) -> None:
        self.view.say(self.objection or "")
        self.view.viewport().update()

    def cancel(self) -> None:
        self.view.say("")

    def search(self, place: adding.Place) -> None:
        """The wire stays where it was dropped, while the node for its end is chosen."""
        self.view.show_over(self._paint_wire)
        adding.search(self.view, place).dismissed.connect(partial(self.view.show_over, None))

    def paint(self, painter: QPainter) -> None:
        colour = sort_colour(self.sort)
        painter.setPen(QPen(colour, 1.5))
        painter.setBrush(translucent(colour, 0.3))
        for box in self.view.scene_items.nodes:
            for socket in self.fitting(box):
                painter.drawEllipse(QPointF(*socket), 8.5, 8.5)
        self._paint_wire(painter)

    def _paint_wire(self, painter: QPainter) -> None:
        pen = QPen(theme.colours.red, 2, Qt.PenStyle.DashLine) if self.objection else cable_pen(self.sort, lit=True)
        painter.strokePath(cable_path(self.ends()), pen)
        for end in self.ends():
            draw_socket(painter, *end, self.sort)


class DragFromOutput(_WireDrag):
    def __init__(self, view: GraphView, start: Point, source: Box, lifted: Cable | None = None) -> None:
        super().__init__(view, start)
        self._source, self._lifted, self.sort = source, lifted, self.document.sort_of(source.node)
        self._end = start

    def begin(self) -> None:
        self._upstream = nx.ancestors(self.document.graph.dag, self._source.id) | {self._source.id}
        self._show_lifted(False)

    def _show_lifted(self, shown: bool) -> None:
        if self._lifted and (item := self.view.scene_items.cables.get(self._lifted)):
            item.setVisible(shown)

    def ends(self) -> tuple[Point, Point]:
        return self._source.output, self._end

    def fitting(self, box: Box) -> list[Point]:
        rows = (row for row in box.face.rows if row.owner not in self._upstream)
        return [box.socket(row) for row in rows if row.port and row.port.accepts & self.sort]

    def drag(self, previous: Point) -> None:
        self.wire, self.objection, self._end = None, None, self.point
        hit = self.drawing.hit(self.point, self.view.zoom)
        self._is_over_node = hit.box is not None
        if (box := hit.box) and (box is not self._source or hit.row):
            is_aimed = hit.row is not None and hit.row.port is not None and not box.face.collapsed
            row = hit.row if is_aimed else wiring.best_row(self.document.graph, box.node, self._source.node, self.sort)
            self.aim(self._source, box, row, (row.owner if row else box.id) in self._upstream)
            if self.wire and row and not box.face.collapsed:
                self._end = box.socket(row)
        self.show_objection()

    def cancel(self) -> None:
        super().cancel()
        self._show_lifted(True)

    def drop(self) -> None:
        self._show_lifted(True)
        if self.wire:
            with self.document.edit("Move Wire" if self._lifted else "Connect") as edit:
                if self._lifted:
                    wiring.rewire(edit, self._lifted.wire, self.wire)
                else:
                    wiring.connect(edit, self.wire)
        elif self._lifted and not self._is_over_node:
            with self.document.edit("Disconnect") as edit:
                wiring.disconnect(edit, [self._lifted.wire])
        elif not self._is_over_node:
            self.search(adding.Place(self.point, source=self._source.id))


class DragFromPort(_WireDrag):
    def __init__(self, view: GraphView, start: Point, target: Box, row: Row) -> None:
        super().__init__(view, start)
        assert row.port is not None
        self._target, self._row, self.sort = target, row, row.port.accepts
        self._end = start

    def begin(self) -> None:
        self._downstream = nx.descendants(self.document.graph.dag, self._row.owner) | {self._row.owner, self._target.id}

    def ends(self) -> tuple[Point, Point]:
        return self._end, self._target.socket(self._row)

    def fitting(self, box: Box) -> list[Point]:
        return [box.output] if box.id not in self._downstream and self.document.sort_of(box.node) & self.sort else []

    def drag(self, previous: Point) -> None:
        self.wire, self.objection, self._end = None, None, self.point
        box = self.drawing.hit(self.point, self.view.zoom).box
        self._is_over_node = box is not None
        if box and box is not self._target:
            self.aim(box, self._target, self._row, box.id in self._downstream)
            self._end = box.output if self.wire else self.point
        self.show_objection()

    def drop(self) -> None:
        if self.wire:
            with self.document.edit("Connect") as edit:
                wiring.connect(edit, self.wire)
        elif not self._is_over_node:
            into = self._row.wire_from("")
            self.search(adding.Place(self.point, into=(into,), wanted=self.sort))
