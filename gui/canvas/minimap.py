"""A small map of the whole graph in the canvas's corner. It appears when part of the graph is out of view.

The view paints it: a widget over the viewport would make Qt repaint everything for each step of a pan.
"""

from PySide6.QtCore import QPointF, QRect, QRectF, QSize
from PySide6.QtGui import QPainter, QPen, QPixmap, QTransform
from PySide6.QtWidgets import QWidget

from ikun.gui.canvas.backdrop import Overview
from ikun.gui.canvas.geometry import Drawing
from ikun.gui.canvas.style import qrect
from ikun.gui.theme import theme, translucent
from ikun.model.editing.edit import Rect
from ikun.model.editing.layout import Point

_SIZE, _INSET = QSize(156, 92), 10


class Minimap:
    def __init__(self, drawing: Drawing, overview: Overview, viewport: QWidget) -> None:
        self._drawing, self._overview, self._viewport = drawing, overview, viewport
        self._visible = Rect(0, 0, 0, 0)
        self.is_wanted, self.is_shown = True, False
        self.invalidate()

    @property
    def area(self) -> QRect:
        corner = self._viewport.size() - _SIZE - QSize(_INSET, _INSET)
        return QRect(corner.width(), corner.height(), _SIZE.width(), _SIZE.height())

    def invalidate(self, geometry: bool = True) -> None:
        if geometry:
            self._bounds = self._drawing.bounds(zones=False)
        self._picture: QPixmap | None = None

    def follow(self, visible: Rect, dx: int = 0, dy: int = 0) -> None:
        """`dx` and `dy` say how far the viewport's pixels, the map's among them, were scrolled."""
        was_shown, self._visible = self.is_shown, visible
        self.is_shown = self.is_wanted and self._bounds is not None and not visible.holds(self._bounds)
        if was_shown or self.is_shown:
            self._viewport.update(self.area | self.area.translated(dx, dy))

    def _mapping(self) -> QTransform:
        """From the graph to the map's own pixels."""
        bounds, (width, height) = qrect(self._bounds or Rect(0, 0, 1, 1)), (_SIZE.width(), _SIZE.height())
        scale = min(0.2, (width - 14) / (bounds.width() or 1), (height - 14) / (bounds.height() or 1))
        mapping = QTransform.fromTranslate(width / 2, height / 2).scale(scale, scale)
        return mapping.translate(-bounds.center().x(), -bounds.center().y())

    def is_under(self, pixel: QPointF) -> bool:
        return self.is_shown and self.area.contains(pixel.toPoint())

    def point_at(self, pixel: QPointF) -> Point:
        point = self._mapping().inverted()[0].map(pixel - self.area.topLeft())
        return point.x(), point.y()

    def paint(self, painter: QPainter) -> None:
        colours, ratio = theme.colours, self._viewport.devicePixelRatioF()
        if self._picture is None:
            self._picture = QPixmap(_SIZE * ratio)
            self._picture.setDevicePixelRatio(ratio)
            self._picture.fill(colours.window)
            with QPainter(self._picture) as small:
                small.setTransform(self._mapping())
                self._overview.paint(small, cables=len(self._drawing.boxes) < 300)
        edge = QRectF(0.5, 0.5, _SIZE.width() - 1, _SIZE.height() - 1)
        painter.setWorldTransform(QTransform.fromTranslate(self.area.x(), self.area.y()))
        painter.drawPixmap(0, 0, self._picture)
        painter.setPen(QPen(colours.border, 1))
        painter.setBrush(translucent(colours.accent, 0))
        painter.drawRect(edge)
        painter.setPen(QPen(colours.accent, 1))
        painter.setBrush(translucent(colours.accent, 0.12))
        painter.drawRect(self._mapping().mapRect(qrect(self._visible)) & edge.adjusted(1, 1, -1, -1))
