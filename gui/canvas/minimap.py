"""A small map of the whole graph in the canvas's corner. It appears when part of the graph is out of view."""

from PySide6.QtCore import QPointF, QRectF, Qt, Signal
from PySide6.QtGui import QMouseEvent, QPainter, QPaintEvent, QPen, QPixmap, QTransform
from PySide6.QtWidgets import QWidget

from ikun.gui.canvas.backdrop import Overview
from ikun.gui.canvas.sheet import Sheet
from ikun.gui.canvas.style import qrect
from ikun.gui.theme import theme, translucent
from ikun.gui.widgets import guarded
from ikun.model.editing.edit import Rect


class Minimap(QWidget):
    pointed_at = Signal(QPointF)

    def __init__(self, sheet: Sheet, overview: Overview, parent: QWidget) -> None:
        super().__init__(parent)
        self._sheet, self._overview = sheet, overview
        self._visible = Rect(0, 0, 0, 0)
        self.is_wanted = True
        self.setFixedSize(156, 92)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setAttribute(Qt.WidgetAttribute.WA_NoMousePropagation)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.setAccessibleName("Minimap")
        self.hide()
        self.invalidate()

    def invalidate(self, geometry: bool = True) -> None:
        if geometry:
            self._bounds = self._sheet.bounds(zones=False)
        self._picture: QPixmap | None = None
        self.update()

    def follow(self, visible: Rect) -> None:
        self._visible = visible
        if not self.underMouse():
            self.setVisible(self.is_wanted and self._bounds is not None and not visible.holds(self._bounds))
        self.update()

    def _mapping(self) -> QTransform:
        bounds = qrect(self._bounds or Rect(0, 0, 1, 1))
        scale = min(0.2, (self.width() - 14) / (bounds.width() or 1), (self.height() - 14) / (bounds.height() or 1))
        mapping = QTransform.fromTranslate(self.width() / 2, self.height() / 2).scale(scale, scale)
        return mapping.translate(-bounds.center().x(), -bounds.center().y())

    @guarded
    def paintEvent(self, event: QPaintEvent) -> None:
        colours = theme.colours
        if self._picture is None:
            self._picture = QPixmap(self.size() * self.devicePixelRatioF())
            self._picture.setDevicePixelRatio(self.devicePixelRatioF())
            self._picture.fill(colours.window)
            with QPainter(self._picture) as painter:
                painter.setTransform(self._mapping())
                self._overview.paint(painter, cables=len(self._sheet.boxes) < 300)
        with QPainter(self) as painter:
            painter.drawPixmap(0, 0, self._picture)
            painter.setPen(QPen(colours.border, 1))
            painter.drawRect(self.rect().adjusted(0, 0, -1, -1))
            painter.setPen(QPen(colours.accent, 1))
            painter.setBrush(translucent(colours.accent, 0.12))
            painter.drawRect(self._mapping().mapRect(qrect(self._visible)) & QRectF(self.rect()).adjusted(1, 1, -2, -2))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self.mouseMoveEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if event.buttons() & Qt.MouseButton.LeftButton:
            self.pointed_at.emit(self._mapping().inverted()[0].map(event.position()))
