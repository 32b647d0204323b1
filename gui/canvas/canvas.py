"""The canvas: turns the pointer into gestures, and explains what it is over."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import QEvent, QPoint, QPointF, QRect, QRectF, Qt, QTimer, Signal
from PySide6.QtGui import (
    QContextMenuEvent,
    QDragEnterEvent,
    QDragLeaveEvent,
    QDragMoveEvent,
    QDropEvent,
    QEnterEvent,
    QFocusEvent,
    QHelpEvent,
    QKeyEvent,
    QMouseEvent,
    QPainter,
)
from PySide6.QtWidgets import QApplication, QToolTip, QWidget

from ikun.gui.canvas import adding, gestures
from ikun.gui.canvas.boxes import Box, Cable
from ikun.gui.canvas.editors import Editors, is_editable
from ikun.gui.canvas.geometry import Hit, Part
from ikun.gui.canvas.node_painter import field_rect
from ikun.gui.canvas.view import GraphView
from ikun.gui.canvas.wire_drag import DragFromOutput, DragFromPort
from ikun.gui.document import Document
from ikun.gui.help import tooltip
from ikun.gui.widgets import guarded
from ikun.model.editing import wiring
from ikun.model.editing.definitions import Definitions
from ikun.model.editing.layout import Point
from ikun.model.editing.library import called_function
from ikun.model.samples.files import SUFFIXES

_CURSORS = {
    Part.OUTPUT: Qt.CursorShape.CrossCursor,
    Part.INPUT: Qt.CursorShape.CrossCursor,
    Part.BEND: Qt.CursorShape.SizeAllCursor,
    Part.FRAME_CORNER: Qt.CursorShape.SizeFDiagCursor,
}
_TOGGLING = Qt.KeyboardModifier.ShiftModifier | Qt.KeyboardModifier.ControlModifier


class Canvas(GraphView):
    code_pasted = Signal()  # the clipboard holds Python, not nodes
    menu_requested = Signal(QPoint)  # on the screen
    function_requested = Signal(str)  # the node that calls it
    file_dropped = Signal(Path)  # that is no sample

    def __init__(self, document: Document, parent: QWidget | None = None) -> None:
        self.gesture: gestures.Gesture | None = None
        super().__init__(document, parent)
        self.editors = Editors(self)
        self._button = Qt.MouseButton.NoButton  # the one that began the gesture
        self._pixel: QPointF | None = None  # of the pointer, while it is over the canvas
        self._space_is_down = False
        self._explained: tuple[str, QPoint] | None = None
        self._scroller = QTimer(self, interval=16)
        self._scroller.timeout.connect(self._scroll_past_edge)
        self.setAcceptDrops(True)
        self.setAccessibleName("Canvas")
        self.viewport().setMouseTracking(True)
        document.value_found.connect(self._explain_again)
        document.about_to_change.connect(self.cancel_gesture)

    def pointer(self) -> Point:
        """Where new things go: under the pointer, or else in the middle."""
        is_inside = self._pixel is not None and self.viewport().rect().contains(self._pixel.toPoint())
        return self.to_graph(self._pixel) if self._pixel is not None and is_inside else self.centre()

    def open_box(self, box: Box) -> bool:
        """Enters the group that the node calls, or asks for its library's function to be shown."""
        graph = self.document.graph
        module = Definitions(graph).group_of(box.node)
        if module and module not in self.document.trail:
            self.document.go_to((*self.document.trail, module))
        elif box.node.kind != "Formula" and called_function(graph, box.node):
            self.function_requested.emit(box.id)
            return True
        return module is not None

    # The pointer

    def _field_under(self, hit: Hit, point: Point) -> Callable[[], None] | None:
        if hit.part is Part.BODY and hit.box and hit.row and is_editable(hit.row) and self.is_detailed:
            area = field_rect(hit.box.face, hit.row).translated(hit.box.rect.left, hit.box.rect.top)
            if area.contains(*point):
                return partial(self.editors.edit_row, hit.box, hit.row)
        return None

    @guarded
    def mousePressEvent(self, event: QMouseEvent) -> None:
        if self.gesture:
            self.cancel_gesture()
            return
        self.setFocus()
        self.editors.finish()
        self._pixel, self._button = event.position(), event.button()
        point = self.to_graph(event.position())
        if event.button() == Qt.MouseButton.RightButton:
            is_cutting = event.modifiers() & Qt.KeyboardModifier.ControlModifier
            menu = partial(self._open_menu, event.position().toPoint())
            self.gesture = gestures.Cut(self, point) if is_cutting else gestures.Pan(self, point, menu)
        elif event.button() == Qt.MouseButton.MiddleButton or self._space_is_down:
            self.gesture = gestures.Pan(self, point)
        elif self.minimap.is_under(event.position()):
            self.gesture = gestures.SteerByMinimap(self, point)
        elif event.button() == Qt.MouseButton.LeftButton:
            self.gesture = self._gesture_at(point, event.modifiers())

    def _gesture_at(self, point: Point, modifiers: Qt.KeyboardModifier) -> gestures.Gesture:
        hit, document = self.drawing.hit(point, self.zoom), self.document
        toggling = bool(modifiers & _TOGGLING)
        if hit.cable and modifiers & Qt.KeyboardModifier.AltModifier:
            return gestures.Gesture(self, point, partial(self._cut, hit.cable))
        if hit.box and hit.part is Part.OUTPUT and self.is_detailed:
            return DragFromOutput(self, point, hit.box)
        if hit.box and hit.row and hit.part is Part.INPUT and self.is_detailed:
            cable = next((cable for cable in hit.box.cables_in if cable.row == hit.row), None)
            return (
                DragFromOutput(self, point, cable.source, cable)
                if cable
                else DragFromPort(self, point, hit.box, hit.row)
            )
        if hit.cable and hit.part is Part.BEND:
            return gestures.MoveReroute(self, point, hit.cable, hit.bend)
        if hit.frame and hit.part is Part.FRAME_CORNER:
            return gestures.ResizeFrame(self, point, hit.frame)
        if not (hit.box or hit.frame or hit.zone):
            return gestures.BoxSelect(self, point, toggling)
        ids, frames = {hit.box.id} if hit.box else set(), {hit.frame.index} if hit.frame else set()
        if hit.zone:
            area = dict(self.drawing.zones())[hit.zone]
            ids, frames = (
                set(hit.zone.members),
                {frame.index for frame in self.drawing.frames if area.holds(frame.rect)},
            )
        if toggling:
            document.select(document.selection ^ ids, document.selected_frames ^ frames)
            return gestures.Move(self, point)
        if not (ids <= document.selection and frames <= document.selected_frames):
            document.select(ids, frames)
        return gestures.Move(self, point, self._field_under(hit, point) or partial(document.select, ids, frames))

    def _cut(self, cable: Cable) -> None:
        with self.document.edit("Disconnect") as edit:
            wiring.disconnect(edit, [cable.wire])

    @guarded
    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self._pixel, point = event.position(), self.to_graph(event.position())
        if self.gesture:
            self.gesture.move_to(point)
            if self.gesture.scrolls and not self._scroller.isActive():
                self._scroller.start()
        elif not self._space_is_down:
            hit = self.drawing.hit(point, self.zoom) if self.is_detailed else Hit(Part.NOTHING)
            plain = Qt.CursorShape.IBeamCursor if self._field_under(hit, point) else Qt.CursorShape.ArrowCursor
            self.viewport().setCursor(_CURSORS.get(hit.part, plain))

    def enterEvent(self, event: QEnterEvent) -> None:
        self._pixel = event.position()  # a search that closes gives the pointer back without a move

    def leaveEvent(self, event: QEvent) -> None:
        if not self.gesture and not QApplication.activePopupWidget():  # a context menu acts where it was opened
            self._pixel = None

    def _scroll_past_edge(self) -> None:
        if self.gesture and self.gesture.has_begun and (pixel := self._pixel) is not None:
            beyond = [
                min(at, 0) + max(at - size, 0) for at, size in ((pixel.x(), self.width()), (pixel.y(), self.height()))
            ]
            if any(beyond):
                self.pan(-QPointF(*(max(-25.0, min(25.0, each / 3)) for each in beyond)))
                self.gesture.move_to(self.to_graph(pixel))

    def _end_gesture(self) -> gestures.Gesture | None:
        gesture, self.gesture = self.gesture, None
        if gesture:
            self._scroller.stop()
            self.viewport().unsetCursor()
            self.viewport().update()
        return gesture

    @guarded
    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        if event.button() == self._button and (gesture := self._end_gesture()):
            gesture.release()

    def cancel_gesture(self) -> None:
        if (gesture := self._end_gesture()) and gesture.has_begun:
            gesture.cancel()

    @guarded
    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        is_plain = event.button() == Qt.MouseButton.LeftButton and not event.modifiers() & _TOGGLING
        if not is_plain or self._space_is_down or self.minimap.is_under(event.position()):
            self.mousePressEvent(event)
            return
        self.cancel_gesture()
        point = self.to_graph(event.position())
        hit = self.drawing.hit(point, self.zoom)
        if hit.box:
            if not self.open_box(hit.box) and hit.part is Part.HEADER:
                self.editors.edit_title(hit.box)
        elif hit.cable:
            bends = list(hit.cable.bends)
            bends[hit.bend : hit.bend + (hit.part is Part.BEND)] = [] if hit.part is Part.BEND else [point]
            with self.document.edit("Remove Reroute" if hit.part is Part.BEND else "Add Reroute") as edit:
                wiring.set_reroutes(edit, hit.cable.wire, bends)
        elif hit.frame:
            self.editors.edit_frame(hit.frame)
        else:
            adding.search(self, adding.Place(point))

    def _open_menu(self, pixel: QPoint) -> None:
        hit = self.drawing.hit(self.to_graph(QPointF(pixel)), self.zoom)
        if hit.box and hit.box.id not in self.document.selection:
            self.document.select([hit.box.id])
        elif hit.frame:
            self.document.select((), [hit.frame.index])
        self.menu_requested.emit(self.mapToGlobal(pixel))

    def contextMenuEvent(self, event: QContextMenuEvent) -> None:
        if event.reason() == QContextMenuEvent.Reason.Keyboard:  # the right button may yet become a drag
            self.menu_requested.emit(event.globalPos())

    def _explain(self, pixel: QPoint) -> str | None:
        """Shows the tooltip of the node at a pixel, or of a wire's source, and returns that node."""
        hit = self.drawing.hit(self.to_graph(QPointF(pixel)), self.zoom)
        box = None if self.gesture else hit.cable.source if hit.cable else hit.box
        text = tooltip(self.document, box.node, box.face, hit.row) if box else ""
        QToolTip.showText(self.mapToGlobal(pixel), text, self.viewport(), QRect(pixel, pixel).adjusted(-8, -8, 8, 8))
        self._explained = (box.id, pixel) if box else None
        return box.id if box else None

    def _explain_again(self, id: str) -> None:
        if self._explained and self._explained[0] == id and QToolTip.isVisible():
            self._explain(self._explained[1])

    @guarded
    def viewportEvent(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent) and event.type() == QEvent.Type.ToolTip:
            if id := self._explain(event.pos()):
                self.document.value_wanted.emit(id)
            return True
        return super().viewportEvent(event)

    @guarded
    def drawForeground(self, painter: QPainter, rect: QRectF | QRect) -> None:
        if self.gesture and self.gesture.has_begun:
            self.gesture.paint(painter)
        super().drawForeground(painter, rect)

    # Keys that are held; the others are the window's commands

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.ShortcutOverride and self.gesture:
            event.accept()
            return True
        return super().event(event)

    @guarded
    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() == Qt.Key.Key_Space:
            self._space_is_down = True
            self.viewport().setCursor(Qt.CursorShape.OpenHandCursor)
        elif event.key() == Qt.Key.Key_Escape:
            if not self.gesture:
                self.document.select(())
            self.cancel_gesture()
        elif event.key() in (Qt.Key.Key_A, Qt.Key.Key_I) and not (event.modifiers() or self.gesture):
            # Add After and Insert After have no node to follow. The words that come next must not act as commands.
            adding.search(self, adding.Place(self.pointer()))
        else:
            event.ignore()

    def keyReleaseEvent(self, event: QKeyEvent) -> None:
        if event.key() == Qt.Key.Key_Space and not event.isAutoRepeat():
            self._space_is_down = False
            self.viewport().unsetCursor()

    @guarded
    def focusOutEvent(self, event: QFocusEvent) -> None:
        self._space_is_down = False
        self.cancel_gesture()
        super().focusOutEvent(event)

    # Drops: from the palette, and of files

    def _drop_place(self, event: QDropEvent) -> adding.Place:
        point, entry = self.to_graph(event.position()), adding.dragged_entry(self.document.graph, event.mimeData())
        hit = self.drawing.cable_at(point, 12)
        self.show_over(None)
        if entry and hit and (cable := hit.cable) and cable.row.port:
            place = adding.Place(point, cable.source.id, (cable.wire,), cable.row.port.accepts)
            if adding.fits(self, entry, place):
                self.show_over(partial(gestures.highlight, cable=cable, colour="accent"))
                return place
        return adding.Place(point)

    @guarded
    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(
            adding.dragged_entry(self.document.graph, event.mimeData()) is not None or bool(event.mimeData().urls())
        )

    @guarded
    def dragMoveEvent(self, event: QDragMoveEvent) -> None:
        self._drop_place(event)
        event.accept()

    def dragLeaveEvent(self, event: QDragLeaveEvent) -> None:
        self.show_over(None)

    @guarded
    def dropEvent(self, event: QDropEvent) -> None:
        place = self._drop_place(event)
        self.show_over(None)
        if entry := adding.dragged_entry(self.document.graph, event.mimeData()):
            self.setFocus()
            adding.add(self, entry, place)
        for file in (Path(url.toLocalFile()) for url in event.mimeData().urls() if url.isLocalFile()):
            if file.suffix.lower() in SUFFIXES:
                self.setFocus()
                adding.add_sample(self, file, place.point)
            else:
                self.file_dropped.emit(file)
        event.accept()
