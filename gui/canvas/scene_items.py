"""The graphics items of the canvas. Only what is near the view has one, so a large graph opens and pans quickly."""

from PySide6.QtCore import QRectF
from PySide6.QtGui import QPainter
from PySide6.QtWidgets import QGraphicsItem, QGraphicsPathItem, QGraphicsScene, QStyleOptionGraphicsItem, QWidget

from ikun.gui.canvas.boxes import Box, Cable
from ikun.gui.canvas.geometry import Drawing
from ikun.gui.canvas.node_painter import MARGIN, Look, look_of, paint_node
from ikun.gui.canvas.style import cable_path, cable_pen
from ikun.gui.widgets import guarded
from ikun.model.editing.edit import Rect
from ikun.model.editing.faces import Role

_TEXT_ZOOM = 0.33  # below this, rows are too small to read


class NodeItem(QGraphicsItem):
    def __init__(self, look: Look) -> None:
        super().__init__()
        self.setCacheMode(QGraphicsItem.CacheMode.DeviceCoordinateCache)
        self._bounds = QRectF()
        self._take(look)

    def show_look(self, look: Look) -> None:
        if look != self.look:
            self.prepareGeometryChange()
            self._take(look)
            self.update()

    def _take(self, look: Look) -> None:
        self.look: Look = look
        self._bounds = QRectF(0, 0, look.face.width, look.face.height).adjusted(-MARGIN, -MARGIN, MARGIN, MARGIN)
        self.setZValue(2 if look.selected else 1)

    def boundingRect(self) -> QRectF:
        return self._bounds

    @guarded
    def paint(self, painter: QPainter, option: QStyleOptionGraphicsItem, widget: QWidget | None = None) -> None:
        paint_node(painter, self.look, painter.worldTransform().m11() >= _TEXT_ZOOM)


class SceneItems:
    def __init__(self, scene: QGraphicsScene, drawing: Drawing) -> None:
        self._scene, self._drawing = scene, drawing
        self.nodes: dict[Box, NodeItem] = {}
        self.cables: dict[Cable, QGraphicsPathItem] = {}
        self._covered: Rect | None = None

    def clear(self) -> None:
        self._keep([], [])
        self._covered = None

    def cover(self, visible: Rect) -> None:
        """Makes sure that all in `visible` has its item."""
        covered = self._covered
        if (
            covered is None
            or not covered.holds(visible)
            or covered.right - covered.left > 3 * (visible[2] - visible[0])
        ):
            self._covered = visible.grown(0.1 * (visible.right - visible.left) + MARGIN)
            self._keep(self._drawing.boxes_in(self._covered.grown(MARGIN)), self._drawing.cables_in(self._covered))

    def refresh(self, geometry: bool) -> None:
        """Brings the items up to date with the document."""
        if geometry and self._covered:
            self._keep(self._drawing.boxes_in(self._covered.grown(MARGIN)), self._drawing.cables_in(self._covered))
            self.shift(list(self.nodes), [], list(self.cables), 0, 0)
        for box, node_item in self.nodes.items():
            node_item.show_look(look_of(self._drawing, box))
        for cable, item in self.cables.items():
            self._set_pen(cable, item)

    def shift(self, boxes: list[Box], inner: list[Cable], outer: list[Cable], dx: float, dy: float) -> None:
        """Follows `Drawing.shift`."""
        if self._covered is None:
            return
        for box in boxes:
            if node_item := self.nodes.get(box):
                node_item.setPos(box.rect.left, box.rect.top)
            elif box.rect.meets(self._covered):
                self._add_node(box)
        for cables in (inner, outer):
            for cable in cables:
                if (item := self.cables.get(cable)) is None:
                    if cable.rect.meets(self._covered):
                        self._add_cable(cable)
                elif cables is inner:
                    item.moveBy(dx, dy)
                else:
                    item.setPos(0, 0)
                    item.setPath(cable_path(cable.points))

    def _keep(self, boxes: list[Box], cables: list[Cable]) -> None:
        for box in self.nodes.keys() - boxes:
            self._scene.removeItem(self.nodes.pop(box))
        for cable in self.cables.keys() - cables:
            self._scene.removeItem(self.cables.pop(cable))
        for box in boxes:
            if box not in self.nodes:
                self._add_node(box)
        for cable in cables:
            if cable not in self.cables:
                self._add_cable(cable)
        document = self._drawing.document
        in_view = frozenset(box.id for box in boxes if box.face.rows and box.face.rows[-1].role is Role.THUMBNAIL)
        if in_view != document.thumbnails_in_view:
            document.thumbnails_in_view = in_view
            document.thumbnails_wanted.emit()

    def refresh_node(self, id: str) -> None:
        if (box := self._drawing.boxes.get(id)) and (item := self.nodes.get(box)):
            item.show_look(look_of(self._drawing, box))

    def _add_node(self, box: Box) -> None:
        item = self.nodes[box] = NodeItem(look_of(self._drawing, box))
        item.setPos(box.rect.left, box.rect.top)
        self._scene.addItem(item)

    def _add_cable(self, cable: Cable) -> None:
        item = self.cables[cable] = QGraphicsPathItem(cable_path(cable.points))
        self._set_pen(cable, item)
        self._scene.addItem(item)

    def _set_pen(self, cable: Cable, item: QGraphicsPathItem) -> None:
        document = self._drawing.document
        lit = cable.source.id in document.selection or cable.target.id in document.selection
        item.setPen(cable_pen(document.sort_of(cable.source.node), lit))
