"""Shows a document's graph, and pans and zooms over it."""

from PySide6.QtCore import QEvent, QPointF, QRect, QRectF, Qt, Signal
from PySide6.QtGui import (
    QInputDevice,
    QNativeGestureEvent,
    QPainter,
    QPixmapCache,
    QResizeEvent,
    QTransform,
    QWheelEvent,
)
from PySide6.QtWidgets import QGraphicsScene, QGraphicsView, QWidget

from ikun.gui.canvas import backdrop
from ikun.gui.canvas.geometry import FEW_NODES, Box, Cable, Sheet
from ikun.gui.canvas.minimap import Minimap
from ikun.gui.canvas.scene_items import Stage
from ikun.gui.canvas.style import plain_rect, qrect
from ikun.gui.document import Document, Step
from ikun.gui.theme import theme, ui_font
from ikun.gui.widgets import guarded
from ikun.model.editing.edit import REACH, Level, Rect, around
from ikun.model.editing.layout import Point
from ikun.model.errors import Severity

LEAST_ZOOM, MOST_ZOOM = 0.004, 3.0
_READABLE_ZOOM = 0.7
_EMPTY_HINT = "Press Tab or double-click to add a node\nTry  x: f32[n]  for an input, or type any expression"


class GraphView(QGraphicsView):
    view_changed = Signal()

    def __init__(self, document: Document, parent: QWidget | None = None) -> None:
        super().__init__(parent)
        self.document, self.sheet = document, Sheet(document)
        scene = QGraphicsScene(-1.1 * REACH, -1.1 * REACH, 2.2 * REACH, 2.2 * REACH, self)
        scene.setItemIndexMethod(QGraphicsScene.ItemIndexMethod.NoIndex)  # the stage keeps few items
        self.stage, self.overview = Stage(scene, self.sheet), backdrop.Overview(self.sheet)
        self.minimap = Minimap(self.sheet, self.overview, self.viewport())
        self._level: Level = document.level
        self._views: dict[Level, tuple[Point, float]] = {}  # where each level was left
        self._keeps_all_in_view = True  # until the user chooses a view
        self._is_jumping = True
        self._coloured_by: object = None  # what the overview last took from the compiler
        QPixmapCache.setCacheLimit(max(QPixmapCache.cacheLimit(), 100 * 1024))
        self.setScene(scene)
        self.setInteractive(False)
        self.setFrameShape(QGraphicsView.Shape.NoFrame)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setTransformationAnchor(QGraphicsView.ViewportAnchor.NoAnchor)
        self.setViewportUpdateMode(QGraphicsView.ViewportUpdateMode.SmartViewportUpdate)
        self.setRenderHint(QPainter.RenderHint.Antialiasing)
        self.viewport().setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.viewport().setAutoFillBackground(False)
        document.edited.connect(self._follow_edit)
        document.level_changed.connect(self._follow_level)
        document.selection_changed.connect(self._follow_selection)
        document.analysed.connect(self._follow_analysis)
        document.revealed.connect(self.reveal_selection)
        theme.changed.connect(self._follow_theme)

    # Where the view is

    @property
    def zoom(self) -> float:
        return self.transform().m11()

    @property
    def is_detailed(self) -> bool:
        return self.sheet.is_detailed_at(self.zoom)

    def to_sheet(self, pixel: QPointF) -> Point:
        point = self.viewportTransform().inverted()[0].map(pixel)
        return point.x(), point.y()

    def to_pixel(self, point: Point) -> QPointF:
        return self.viewportTransform().map(QPointF(*point))

    def visible_rect(self) -> Rect:
        return plain_rect(self.viewportTransform().inverted()[0].mapRect(QRectF(self.viewport().rect())))

    def centre(self) -> Point:
        return self.to_sheet(QRectF(self.viewport().rect()).center())

    def look_at(self, point: Point, zoom: float, pixel: QPointF | None = None) -> None:
        """Shows a point of the graph at a pixel of the view, by default the middle one."""
        self._is_jumping, self._keeps_all_in_view = True, False
        zoom = max(LEAST_ZOOM, min(MOST_ZOOM, zoom))
        self.setTransform(QTransform.fromScale(zoom, zoom))
        self.pan((QRectF(self.viewport().rect()).center() if pixel is None else pixel) - self.to_pixel(point))
        self._is_jumping = False
        self.viewport().update()
        self._follow_view()

    def pan(self, pixels: QPointF) -> None:
        self._keeps_all_in_view = False
        self.horizontalScrollBar().setValue(self.horizontalScrollBar().value() - round(pixels.x()))
        self.verticalScrollBar().setValue(self.verticalScrollBar().value() - round(pixels.y()))

    def pan_by_key(self, dx: int, dy: int) -> None:
        self.pan(QPointF(-dx, -dy) * 120)

    def zoom_by(self, factor: float, pixel: QPointF | None = None) -> None:
        self.look_at(self.centre() if pixel is None else self.to_sheet(pixel), self.zoom * factor, pixel)

    def frame(self, rect: Rect, most_zoom: float = 1.0) -> None:
        area, size = qrect(rect), self.viewport().size()
        fit = min(max(size.width() - 32, 1) / (area.width() or 1), max(size.height() - 32, 1) / (area.height() or 1))
        self.look_at((area.center().x(), area.center().y()), min(most_zoom, fit))

    def frame_all(self) -> None:
        self.frame(self.sheet.bounds(zones=len(self.sheet.boxes) <= FEW_NODES) or Rect(0, 0, 0, 0))
        self._keeps_all_in_view = bool(self.sheet.boxes)

    def frame_selection(self) -> None:
        rects = [frame.rect for frame in self.sheet.frames if frame.index in self.document.selected_frames]
        rects += filter(None, [self.sheet.bounds(self.document.selection)])
        if rects:
            self.frame(around(rects).grown(30), most_zoom=1.25)
        else:
            self.frame_all()

    def shows_all(self) -> bool:
        return self.visible_rect().holds(self.sheet.bounds(zones=False) or self.visible_rect())

    def show_all_if_it_fits(self, may_shrink: bool) -> None:
        """Pans, or zooms out a little, when that is enough to bring the whole of a small graph into view."""
        if len(self.sheet.boxes) <= FEW_NODES and (bounds := self.sheet.bounds()):
            wanted, visible = qrect(bounds.grown(10)), qrect(self.visible_rect())
            share = min(visible.width() / wanted.width(), visible.height() / wanted.height())
            if share > 1:
                self.ensureVisible(wanted, 0, 0)
            elif may_shrink and self.zoom * share >= _READABLE_ZOOM:
                self.frame(bounds, most_zoom=self.zoom)

    def reveal_selection(self) -> None:
        """Changes the view as little as will show the selection."""
        if rect := self.sheet.bounds(self.document.selection):
            wanted, visible = qrect(rect.grown(14, above=16)), qrect(self.visible_rect())
            if not self.is_detailed or wanted.width() > visible.width() or wanted.height() > visible.height():
                self.frame(rect.grown(30))
            elif not visible.contains(wanted):
                self.ensureVisible(wanted, 12, 4)
                self._keeps_all_in_view = False

    @guarded
    def wheelEvent(self, event: QWheelEvent) -> None:
        is_touchpad = (
            event.deviceType() == QInputDevice.DeviceType.TouchPad or event.phase() != Qt.ScrollPhase.NoScrollPhase
        )
        if is_touchpad and not event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            self.pan(QPointF(event.angleDelta()) / 2 if event.pixelDelta().isNull() else QPointF(event.pixelDelta()))
        else:
            self.zoom_by(1.18 ** (event.angleDelta().y() / 120), event.position())

    @guarded
    def viewportEvent(self, event: QEvent) -> bool:
        if isinstance(event, QNativeGestureEvent) and event.gestureType() == Qt.NativeGestureType.ZoomNativeGesture:
            self.zoom_by(1 + event.value(), event.position())
            return True
        return super().viewportEvent(event)

    @guarded
    def scrollContentsBy(self, dx: int, dy: int) -> None:
        super().scrollContentsBy(dx, dy)
        if not self._is_jumping:
            self._follow_view(dx, dy)

    @guarded
    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        if self._keeps_all_in_view:
            self.frame_all()
        else:
            self._follow_view()

    # Following the document

    def _follow_view(self, dx: int = 0, dy: int = 0) -> None:
        visible = self.visible_rect()
        if self.is_detailed:
            self.stage.cover(visible)
        else:
            self.stage.clear()
        self.minimap.follow(visible, dx, dy)
        if not self.sheet.boxes:
            self.viewport().update()  # the hint stays in the middle
        self.view_changed.emit()

    def _follow_edit(self, step: Step) -> None:
        self._keeps_all_in_view = False
        self.sheet.follow(step)
        self.redraw()

    def _follow_level(self) -> None:
        self._views[self._level] = self.centre(), self.zoom
        self._level = self.document.level
        self.stage.clear()
        self.sheet.rebuild()
        if self._level in self._views:
            self.look_at(*self._views[self._level])
        else:
            self.frame_all()
        self.redraw()

    def redraw(self) -> None:
        """After the sheet has changed."""
        self.overview.invalidate()
        self.minimap.invalidate()
        if self.is_detailed:
            self.stage.refresh(geometry=True)
        self._follow_view()
        self.viewport().update()

    def _follow_selection(self) -> None:
        self.stage.refresh(geometry=False)
        self.minimap.invalidate(geometry=False)
        self.viewport().update()

    def _follow_analysis(self) -> None:
        faulty = {problem.node for problem in self.document.diagnostics if problem.severity is Severity.ERROR}
        if self._coloured_by != (self.document.sorts, faulty):
            self._coloured_by = self.document.sorts, faulty
            self.overview.invalidate()
            self._follow_selection()
        else:
            self.stage.refresh(geometry=False)

    def _follow_theme(self) -> None:
        self.stage.clear()
        self.redraw()

    def shift(self, boxes: list[Box], inner: list[Cable], outer: list[Cable], dx: float, dy: float) -> None:
        """Shows boxes moved, while the document still has them where they were."""
        self.sheet.shift(boxes, inner, outer, dx, dy)
        self.stage.shift(boxes, inner, outer, dx, dy)
        if self.is_detailed:
            self.overview.invalidate()
        else:
            self.overview.shift(boxes, inner + outer)
        self.viewport().update()

    @guarded
    def drawBackground(self, painter: QPainter, rect: QRectF | QRect) -> None:
        area = plain_rect(QRectF(rect))
        painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)
        painter.fillRect(qrect(area.grown(2 / self.zoom)), theme.colours.canvas)  # a scaled screen has part pixels
        if self.is_detailed:
            backdrop.paint_grid(painter, area, self.zoom)
            backdrop.paint_areas(painter, self.sheet, area, self.document.selected_frames)
            backdrop.paint_reroutes(painter, self.sheet, list(self.stage.cables))
        else:
            self.overview.paint(painter)
        if not self.sheet.boxes:
            painter.save()
            painter.resetTransform()
            painter.setFont(ui_font(14))
            painter.setPen(theme.colours.muted)
            painter.drawText(self.viewport().rect(), Qt.AlignmentFlag.AlignCenter, _EMPTY_HINT)
            painter.restore()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)

    @guarded
    def drawForeground(self, painter: QPainter, rect: QRectF | QRect) -> None:
        if self.minimap.is_shown:
            painter.save()
            self.minimap.paint(painter)
            painter.restore()
