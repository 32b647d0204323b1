"""Draws a diagram. Boxes that live on glide to their new places, and the view stays where the user put it."""

from collections.abc import Collection
from itertools import pairwise

from PySide6.QtCore import QEasingCurve, QLineF, QPointF, QRectF, QSize, Qt, QVariantAnimation, Signal
from PySide6.QtGui import (
    QColor,
    QMouseEvent,
    QPainter,
    QPainterPath,
    QPaintEvent,
    QPen,
    QShowEvent,
    QTransform,
    QWheelEvent,
)
from PySide6.QtWidgets import QSizePolicy, QWidget

from ikun.gui.theme import code_font, mix, theme, translucent, ui_font
from ikun.gui.widgets import as_html, guarded
from ikun.lowering.explain.diagram import GROUP_MARGIN, GROUP_TITLE, LETTER_WIDTH, LINE_HEIGHT, PADDING, Box, Diagram

_KIND_COLOURS = {
    "input": "teal", "output": "teal", "array": "blue", "loop": "violet", "operation": "grey", "check": "orange",
    "mark": "pink", "kernel": "violet",
}  # fmt: skip
_MARK_COLOURS = {"added": "green", "removed": "red", "merged": "yellow", "rewritten": "yellow"}
_LEAST_ZOOM, _LEAST_ZOOM_WITH_TEXT, _READABLE_ZOOM, _EDGE = 0.03, 0.35, 0.9, 8
_GLIDE_MS, _LEGEND = 180, 12


class DiagramView(QWidget):
    """Drag to pan, turn the wheel to zoom, double-click to fit or to read."""

    nodes_picked = Signal(frozenset)

    def __init__(self) -> None:
        super().__init__()
        self.diagram = Diagram()
        self.selection: Collection[str] = ()
        self._chosen_view: QTransform | None = None  # None: fitted
        self._extent, self._focus = QRectF(), QPointF()
        self._before: dict[str, QPointF] = {}  # where each box was on screen
        self._pressed: QPointF | None = None
        self._has_dragged = self._is_zoomed_in = self._is_unfolded = False
        self._given, self._note_area = self.diagram, QRectF()
        self._glide = QVariantAnimation(self, startValue=0.0, endValue=1.0, duration=_GLIDE_MS)
        self._glide.setEasingCurve(QEasingCurve.Type.OutCubic)
        self._glide.valueChanged.connect(lambda: self.update())
        self.setMouseTracking(True)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.setMinimumHeight(40)
        theme.changed.connect(self.update)

    def sizeHint(self) -> QSize:
        return QSize(300, round(self._extent.height()) + 2 * _EDGE + _LEGEND)

    def show_diagram(self, diagram: Diagram) -> None:
        self._given, view = diagram, self.view()
        diagram = diagram.unfolded if diagram.unfolded and self._is_unfolded else diagram
        self._before = {key: view.map(area.topLeft()) for key, area in self._areas().items()}
        self.diagram, self._extent = diagram, QRectF()
        self._glide.stop()
        areas = self._areas()
        for area in (*areas.values(), *self._group_areas(areas).values()):
            self._extent |= area
        changed = [areas[box.key].center() for box in diagram.boxes if box.mark]
        if changed:
            middle = sum(changed, QPointF()) / len(changed)
            self._focus = min(changed, key=lambda place: (place - middle).manhattanLength())
        elif areas and not any(area.contains(self._focus) for area in areas.values()):
            self._focus = min(
                (area.center() for area in areas.values()), key=lambda place: (place - self._focus).manhattanLength()
            )
        if not self.view().mapRect(self._extent).intersects(self.rect()):
            self._chosen_view = None
        view = self.view()
        has_moved = (self._before.get(key, now := view.map(area.topLeft())) != now for key, area in areas.items())
        if view.m11() >= _LEAST_ZOOM_WITH_TEXT and any(has_moved):
            self._glide.start()
        self.update()

    def select(self, nodes: Collection[str]) -> None:
        self.selection = nodes
        self.update()

    def view(self) -> QTransform:
        if self._chosen_view is not None or self._extent.isEmpty():
            return self._chosen_view or QTransform()
        room, extent = QRectF(self.rect()).adjusted(_EDGE, _EDGE, -_EDGE, -_EDGE - _LEGEND), self._extent
        zoom = min(room.width() / extent.width(), room.height() / extent.height(), 1.0)
        zoom = max(zoom, _READABLE_ZOOM if self._is_zoomed_in else _LEAST_ZOOM)
        # What is too large shows the part that changed.
        spare_x, spare_y = max(extent.width() - room.width() / zoom, 0), max(extent.height() - room.height() / zoom, 0)
        towards = self._focus - extent.center()
        middle = extent.center() + QPointF(_within(towards.x(), spare_x / 2), _within(towards.y(), spare_y / 2))
        return QTransform(zoom, 0, 0, zoom, *(room.center() - middle * zoom).toPoint().toTuple())

    def screen_area(self, box: Box) -> QRectF:
        return self.view().mapRect(QRectF(box.x, box.y, *box.size))

    def _areas(self) -> dict[str, QRectF]:
        areas = {box.key: QRectF(box.x, box.y, *box.size) for box in self.diagram.boxes}
        if self._glide.state() == QVariantAnimation.State.Running:
            to_scene, left = self.view().inverted()[0], 1 - self._glide.currentValue()
            for key in areas.keys() & self._before.keys():
                areas[key].translate((to_scene.map(self._before[key]) - areas[key].topLeft()) * left)
        return areas

    def _group_areas(self, areas: dict[str, QRectF]) -> dict[str, QRectF]:
        groups = {key: QRectF() for key in self.diagram.groups}
        for box in self.diagram.boxes:
            if box.group in groups:
                groups[box.group] |= areas[box.key]
        group_of = {box.key: box.group for box in self.diagram.boxes}
        for (source, target), lane in self.diagram.lanes.items():
            if group_of[source] == group_of[target] and group_of[source] in groups:
                groups[group_of[source]] |= QRectF(*lane[0], 1, 1)
        for key, area in groups.items():
            area.adjust(-GROUP_MARGIN, -GROUP_MARGIN - GROUP_TITLE, GROUP_MARGIN, GROUP_MARGIN)
            area.setWidth(max(area.width(), len(self.diagram.groups[key]) * LETTER_WIDTH + 2 * GROUP_MARGIN))
        return groups

    @guarded
    def paintEvent(self, event: QPaintEvent) -> None:
        colours, areas, view = theme.colours, self._areas(), self.view()
        seen = view.inverted()[0].mapRect(QRectF(self.rect()))
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), colours.panel)
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setTransform(view)
            painter.setFont(code_font(11))
            for key, area in self._group_areas(areas).items():
                tint = colours.violet if self.diagram.groups[key].startswith("kernel") else colours.grey
                painter.setPen(translucent(tint, 0.45))
                painter.setBrush(translucent(tint, 0.07))
                painter.drawRoundedRect(area, 7, 7)
                painter.setPen(tint)
                painter.drawText(area.topLeft() + QPointF(GROUP_MARGIN, GROUP_TITLE), self.diagram.groups[key])
            if view.m11() < _LEAST_ZOOM_WITH_TEXT:
                self._paint_from_afar(painter, areas)
            else:
                self._paint_arrows(painter, areas, seen)
                for box in self.diagram.boxes:
                    if seen.intersects(areas[box.key]):
                        self._paint_box(painter, box, areas[box.key])
            painter.resetTransform()
            self._paint_legend(painter)

    def _paint_from_afar(self, painter: QPainter, areas: dict[str, QRectF]) -> None:
        """Boxes this small are specks of colour, and curves between them would look straight."""
        colours, boxes = theme.colours, self.diagram.boxes
        painter.setPen(QPen(colours.border, 0))
        painter.drawLines(
            [QLineF(areas[key].center(), areas[box.key].center()) for box in boxes for key in box.sources]
        )
        for box in boxes:
            colour = mix(colours.panel, _tint(box), 1.0 if box.mark else 0.6)
            painter.fillRect(areas[box.key], colour if box.origins.isdisjoint(self.selection) else colours.accent)

    def _paint_arrows(self, painter: QPainter, areas: dict[str, QRectF], seen: QRectF) -> None:
        colours = theme.colours
        gone = {box.key for box in self.diagram.boxes if box.mark == "removed"}
        lanes = {} if self._glide.state() == QVariantAnimation.State.Running else self.diagram.lanes
        pens = (
            QPen(mix(colours.panel, colours.muted, 0.75), 1),
            QPen(translucent(colours.red, 0.5), 1, Qt.PenStyle.DashLine),
        )
        for box in self.diagram.boxes:
            for source in box.sources:
                start, end = areas[source], areas[box.key]
                if seen.intersects(start | end):
                    way = [QPointF(*point) for point in lanes.get((source, box.key), ())]
                    points = [QPointF(start.right(), start.center().y()), *way, QPointF(end.left(), end.center().y())]
                    path = QPainterPath(points[0])
                    for first, second in pairwise(points):
                        reach = QPointF(max(abs(second.x() - first.x()) / 2, 6), 0)
                        path.cubicTo(first + reach, second - reach, second)
                    painter.strokePath(path, pens[source in gone or box.key in gone])

    def _paint_box(self, painter: QPainter, box: Box, area: QRectF) -> None:
        colours, is_gone, tint = theme.colours, box.mark == "removed", _tint(box)
        outline = QPen(tint if box.mark else mix(colours.panel, tint, 0.6), 1.5 if box.mark and not is_gone else 1)
        outline.setStyle(Qt.PenStyle.DashLine if is_gone else Qt.PenStyle.SolidLine)
        is_selected = not box.origins.isdisjoint(self.selection)
        painter.setPen(QPen(colours.accent, 2) if is_selected and not box.mark else outline)
        painter.setBrush(colours.selection if is_selected else mix(colours.panel, tint, 0.07 if is_gone else 0.17))
        radius = 10 if box.kind in ("input", "output") else 4
        painter.drawRoundedRect(area, radius, radius)
        for number, text in enumerate(box.lines):
            painter.setPen(colours.muted if number or is_gone else colours.text)
            line = QRectF(area.left(), area.top() + PADDING / 2 + number * LINE_HEIGHT, area.width(), LINE_HEIGHT)
            painter.drawText(line, Qt.AlignmentFlag.AlignCenter, text)

    def _paint_legend(self, painter: QPainter) -> None:
        marks = [box.mark for box in self.diagram.boxes]
        entries = [(f"● {marks.count(mark)} {mark}", tint) for mark, tint in _MARK_COLOURS.items() if mark in marks]
        painter.setFont(ui_font(11))
        is_cropped = not self._extent.isEmpty() and not QRectF(self.rect()).contains(self.view().mapRect(self._extent))
        if is_cropped or self.view().m11() < 0.6:
            entries.append(("Double-click to fit" if is_cropped else "Double-click to read", "muted"))
        if self.diagram.note:
            entries.append((self.diagram.note, "accent" if self._given.unfolded else "muted"))
        left = _EDGE
        for text, tint in entries:
            area = QRectF(left - 4, self.height() - 19, painter.fontMetrics().horizontalAdvance(text) + 10, 17)
            painter.fillRect(area, translucent(theme.colours.panel, 0.85))
            painter.setPen(theme.colours.named(tint))
            painter.drawText(area, Qt.AlignmentFlag.AlignCenter, text)
            left, self._note_area = left + round(area.width()), area

    def _box_at(self, point: QPointF) -> Box | None:
        place = self.view().inverted()[0].map(point)
        return next((box for box in self.diagram.boxes if QRectF(box.x, box.y, *box.size).contains(place)), None)

    def _pan(self, by: QPointF) -> None:
        self._chosen_view = self.view() * QTransform.fromTranslate(by.x(), by.y())
        self.update()

    def showEvent(self, event: QShowEvent) -> None:
        self._chosen_view, self._is_zoomed_in = None, False

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._pressed, self._has_dragged = event.position(), False

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self._pressed is None:
            box = self._box_at(event.position())
            self.setCursor(Qt.CursorShape.PointingHandCursor if box else Qt.CursorShape.OpenHandCursor)
            self.setToolTip(as_html(f"{box.title}\n{box.detail}\n{box.mark}".strip()) if box else "")
        elif self._has_dragged or (event.position() - self._pressed).manhattanLength() > 4:
            self._pan(event.position() - self._pressed)
            self._pressed, self._has_dragged = event.position(), True

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        if not self._has_dragged and self._given.unfolded and self._note_area.contains(event.position()):
            self._is_unfolded, self._chosen_view = not self._is_unfolded, None
            self.show_diagram(self._given)
        elif not self._has_dragged and (box := self._box_at(event.position())):
            self.nodes_picked.emit(box.origins)
        self._pressed = None

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self._is_zoomed_in = self._chosen_view is None and not self._is_zoomed_in
        self._chosen_view = None
        self.update()

    def wheelEvent(self, event: QWheelEvent) -> None:
        """As on the canvas: a wheel zooms, and two fingers pan."""
        if not event.pixelDelta().isNull() and not event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            self._pan(QPointF(event.pixelDelta()))
            return
        view, at = self.view(), event.position()
        factor = min(max(view.m11() * 1.0015 ** event.angleDelta().y(), _LEAST_ZOOM), 2.5) / view.m11()
        self._chosen_view = view * QTransform(factor, 0, 0, factor, at.x() * (1 - factor), at.y() * (1 - factor))
        self.update()


def _tint(box: Box) -> QColor:
    return theme.colours.named(_MARK_COLOURS.get(box.mark) or _KIND_COLOURS[box.kind])


def _within(value: float, reach: float) -> float:
    return min(max(value, -reach), reach)
