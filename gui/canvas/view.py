"""Shows a document's graph, and pans and zooms over it."""

from collections.abc import Callable

from PySide6.QtCore import QEvent, QPointF, QRect, QRectF, Qt, QTimer, Signal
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
from ikun.gui.canvas.boxes import Box, Cable
from ikun.gui.canvas.geometry import FEW_NODES, Drawing
from ikun.gui.canvas.minimap import Minimap
from ikun.gui.canvas.scene_items import SceneItems
from ikun.gui.canvas.style import plain_rect, qrect
from ikun.gui.document import Document, Step
from ikun.gui.theme import theme, ui_font
from ikun.gui.widgets import guarded, label
from ikun.model.editing.edit import REACH, Level, Rect, around
from ikun.model.editing.layout import Point
from ikun.model.errors import Severity

LEAST_ZOOM, MOST_ZOOM = 0.004, 3.0
_READABLE_ZOOM = 0.7
_STRIP, _STRIP_ZOOM = 260, 0.5  # the height below which the canvas is a strip, and the least zoom at which it starts
_EMPTY_HINT = (
    "Press Tab or double-click to add a node\nTry  x: f32[n]  for an input, or type any expression\n"
    "Or drop a picture or a .npy file here, or paste a Python function"
)


class GraphView(QGraphicsView):
    view_changed = Signal()

    def __init__(self, document: Document, parent: QWidget | None = None) -> None:
        super().__init__(parent)
        self.document, self.drawing = document, Drawing(document)
        scene = QGraphicsScene(-1.1 * REACH, -1.1 * REACH, 2.2 * REACH, 2.2 * REACH, self)
        scene.setItemIndexMethod(QGraphicsScene.ItemIndexMethod.NoIndex)  # only what is in view has an item
        self.scene_items, self.overview = SceneItems(scene, self.drawing), backdrop.Overview(self.drawing)
        self.minimap = Minimap(self.drawing, self.overview, self.viewport())
        self._level: Level = document.level
        self._views: dict[Level, tuple[Point, float]] = {}  # where each level was left
        self._keeps_all_in_view = True  # until the user chooses a view
        self._is_jumping = True
        self._coloured_by: object = None  # what the overview last took from the compiler
        QPixmapCache.setCacheLimit(max(QPixmapCache.cacheLimit(), 100 * 1024))
        self._overlay: Callable[[QPainter], None] | None = None
        self.message = label(wrap=True)
        self.message.setParent(self)
        self.message.setObjectName("message")
        self.message.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.message.hide()
        self._message_timer = QTimer(self, singleShot=True, interval=6000)
        self._message_timer.timeout.connect(self.message.hide)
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
        document.thumbnail_found.connect(self._show_thumbnail)
        document.laid_out.connect(self._frame_if_all)
        document.refused.connect(self.say)
        document.meaning_changed.connect(self.message.hide)
        theme.changed.connect(self._follow_theme)

    def say(self, text: str) -> None:
        """Shows why something was not done, for a few seconds."""
        self.message.setText(text)
        width = min(self.message.fontMetrics().size(0, text).width() + 30, self.width() - 40)
        self.message.setGeometry((self.width() - width) // 2, 10, width, self.message.heightForWidth(width))
        self.message.setVisible(bool(text))
        self._message_timer.start()

    def show_over(self, paint: Callable[[QPainter], None] | None) -> None:
        """Paints something over the graph, outside any gesture, until it is called again."""
        self._overlay = paint
        self.viewport().update()

    # Where the view is

    @property
    def zoom(self) -> float:
        return self.transform().m11()

    @property
    def is_detailed(self) -> bool:
        return self.drawing.is_detailed_at(self.zoom)

    def to_graph(self, pixel: QPointF) -> Point:
        point = self.viewportTransform().inverted()[0].map(pixel)
        return point.x(), point.y()

    def to_pixel(self, point: Point) -> QPointF:
        return self.viewportTransform().map(QPointF(*point))

    def visible_rect(self) -> Rect:
        return plain_rect(self.viewportTransform().inverted()[0].mapRect(QRectF(self.viewport().rect())))

    def centre(self) -> Point:
        return self.to_graph(QRectF(self.viewport().rect()).center())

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
        self.look_at(self.centre() if pixel is None else self.to_graph(pixel), self.zoom * factor, pixel)

    def frame(self, rect: Rect, most_zoom: float = 1.0) -> None:
        area, size = qrect(rect), self.viewport().size()
        fit = min(max(size.width() - 32, 1) / (area.width() or 1), max(size.height() - 32, 1) / (area.height() or 1))
        self.look_at((area.center().x(), area.center().y()), min(most_zoom, fit))

    def frame_all(self) -> None:
        self.frame(self.drawing.bounds(zones=len(self.drawing.boxes) <= FEW_NODES) or Rect(0, 0, 0, 0))
        self._keeps_all_in_view = bool(self.drawing.boxes)

    def frame_selection(self) -> None:
        rects = [frame.rect for frame in self.drawing.frames if frame.index in self.document.selected_frames]
        rects += filter(None, [self.drawing.bounds(self.document.selection)])
        if rects:
            self.frame(around(rects).grown(30), most_zoom=1.25)
        else:
            self.frame_all()

    def shows_all(self) -> bool:
        return self.visible_rect().holds(self.drawing.bounds(zones=False) or self.visible_rect())

    def hold_view(self) -> None:
        """Before the room changes: a graph that is wholly in view will stay so."""
        self._keeps_all_in_view |= self.isVisible() and bool(self.drawing.boxes) and self.shows_all()

    def show_all_if_it_fits(self, may_shrink: bool) -> None:
        """Pans, or zooms out a little, when that is enough to bring the whole of a small graph into view."""
        if len(self.drawing.boxes) <= FEW_NODES and (bounds := self.drawing.bounds()):
            wanted, visible = qrect(bounds.grown(10)), qrect(self.visible_rect())
            share = min(visible.width() / wanted.width(), visible.height() / wanted.height())
            if share > 1:
                self.ensureVisible(wanted, 0, 0)
            elif may_shrink and self.zoom * share >= _READABLE_ZOOM:
                self.frame(bounds, most_zoom=self.zoom)

    def reveal_selection(self) -> None:
        """Changes the view as little as will show the selection."""
        if rect := self.drawing.bounds(self.document.selection):
            wanted, visible = qrect(rect.grown(14, above=16)), qrect(self.visible_rect())
            if not self.is_detailed or wanted.width() > visible.width() or wanted.height() > visible.height():
                self.frame(rect.grown(30))
            elif not visible.contains(wanted):
                self.ensureVisible(wanted, 12, 4)
                self._keeps_all_in_view = False
            shown, corner = self.mapFromScene(wanted).boundingRect(), self.minimap.area
            if self.minimap.is_shown and shown.intersects(corner) and shown.width() < corner.left():
                self.pan(QPointF(corner.left() - shown.right(), 0))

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
            if self.height() < _STRIP and self.zoom < _STRIP_ZOOM and len(self.drawing.boxes) <= FEW_NODES:
                # Above a large pane, a part that can be read serves better than the whole.
                middle = qrect(self.drawing.bounds(self.document.selection) or self.visible_rect()).center()
                self.look_at((self.centre()[0], middle.y()), _STRIP_ZOOM)
                self._keeps_all_in_view = True
        else:
            self._follow_view()

    # Following the document

    def _follow_view(self, dx: int = 0, dy: int = 0) -> None:
        visible = self.visible_rect()
        if self.is_detailed:
            self.scene_items.cover(visible)
        else:
            self.scene_items.clear()
        self.minimap.follow(visible, dx, dy)
        if not self.drawing.boxes:
            self.viewport().update()  # the hint stays in the middle
        self.view_changed.emit()

    def _follow_edit(self, step: Step) -> None:
        self._keeps_all_in_view = False
        self.drawing.follow(step)
        self.redraw()

    def _follow_level(self) -> None:
        self._views[self._level] = self.centre(), self.zoom
        self._level = self.document.level
        self.scene_items.clear()
        self.drawing.rebuild()
        if self._level in self._views:
            self.look_at(*self._views[self._level])
        else:
            self.frame_all()
        self.redraw()

    def redraw(self) -> None:
        """After the drawing has changed."""
        self.overview.invalidate()
        self.minimap.invalidate()
        if self.is_detailed:
            self.scene_items.refresh(geometry=True)
        self._follow_view()
        self.viewport().update()

    def _follow_selection(self) -> None:
        self.scene_items.refresh(geometry=False)
        self.minimap.invalidate(geometry=False)
        self.viewport().update()

    def _follow_analysis(self) -> None:
        faulty = {problem.node for problem in self.document.diagnostics if problem.severity is Severity.ERROR}
        if self._coloured_by != (self.document.sorts, faulty):
            self._coloured_by = self.document.sorts, faulty
            self.overview.invalidate()
            self._follow_selection()
        else:
            self.scene_items.refresh(geometry=False)

    def _show_thumbnail(self, id: str) -> None:
        self.scene_items.refresh_node(id)

    def _frame_if_all(self, ids: frozenset[str]) -> None:
        self.say("")
        if len(ids) in (0, len(self.drawing.boxes)):
            self.frame_all()

    def _follow_theme(self) -> None:
        self.scene_items.clear()
        self.redraw()

    def shift(self, boxes: list[Box], inner: list[Cable], outer: list[Cable], dx: float, dy: float) -> None:
        """Shows boxes moved, while the document still has them where they were."""
        self.drawing.shift(boxes, inner, outer, dx, dy)
        self.scene_items.shift(boxes, inner, outer, dx, dy)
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
            backdrop.paint_areas(painter, self.drawing, area, self.document.selected_frames)
            backdrop.paint_reroutes(painter, self.drawing, list(self.scene_items.cables))
        else:
            self.overview.paint(painter)
        if not self.drawing.boxes:
            painter.save()
            painter.resetTransform()
            painter.setFont(ui_font(14))
            painter.setPen(theme.colours.muted)
            painter.drawText(self.viewport().rect(), Qt.AlignmentFlag.AlignCenter, _EMPTY_HINT)
            painter.restore()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)

    @guarded
    def drawForeground(self, painter: QPainter, rect: QRectF | QRect) -> None:
        if self._overlay:
            self._overlay(painter)
        if self.minimap.is_shown:
            painter.save()
            self.minimap.paint(painter)
            painter.restore()
