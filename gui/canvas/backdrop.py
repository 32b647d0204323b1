"""What lies behind the nodes: the grid, frames, zones and reroutes. Also the whole graph as seen from afar."""

import math
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache

from PySide6.QtCore import QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPainterPath, QPen, QPolygonF

from ikun.gui.canvas.boxes import Box, Cable
from ikun.gui.canvas.geometry import Drawing
from ikun.gui.canvas.node_painter import worst
from ikun.gui.canvas.style import ZONE_COLOURS, cable_pen, node_style, qrect, sort_colour
from ikun.gui.theme import mix, theme, translucent, ui_font
from ikun.model.editing.edit import Rect
from ikun.model.editing.frames import TITLE_HEIGHT, Frame
from ikun.model.editing.layout import CLUSTER_MARGIN
from ikun.model.editing.zones import Zone
from ikun.model.errors import Severity
from ikun.model.language.kinds import Sort

_GRID = 24
_GAP, _MOST_GAPS = 13, 40  # between a zone and a node that is not in it
_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter


def paint_grid(painter: QPainter, area: Rect, zoom: float) -> None:
    pitch = _GRID * 2 ** max(0, math.ceil(math.log2(20 / (_GRID * zoom))))
    across, down = (range(int(area[axis] // pitch), int(area[axis + 2] // pitch) + 2) for axis in (0, 1))
    column = QPolygonF([QPointF(0, row * pitch) for row in down])
    column.translate(across[0] * pitch, 0)
    pen = QPen(mix(theme.colours.grid, theme.colours.text, 0.1), 0)
    painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)
    painter.setPen(pen)
    for _ in across:
        painter.drawPoints(column)
        column.translate(pitch, 0)


def _paint_area(painter: QPainter, outline: QPainterPath, fill: QColor, edge: QPen) -> None:
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.setPen(edge)
    painter.setBrush(fill)
    painter.drawPath(outline)


@lru_cache(maxsize=256)
def _outline(rect: Rect, outsiders: tuple[Rect, ...] = ()) -> QPainterPath:
    """It goes round the nodes that stand in the rectangle and do not belong to it."""
    outline, gaps = QPainterPath(), QPainterPath()
    outline.addRoundedRect(qrect(rect), 10, 10)
    gaps.setFillRule(Qt.FillRule.WindingFill)
    for each in outsiders:
        gaps.addRoundedRect(qrect(each.grown(_GAP)), _GAP, _GAP)
    return outline.subtracted(gaps) if outsiders else outline


def paint_areas(painter: QPainter, drawing: Drawing, area: Rect, selected: Collection[int] = ()) -> None:
    """The frames and the zones in `area`, the smaller over the larger. `selected` are indices of frames."""
    area = area.grown(2)
    found: list[tuple[Frame | Zone, Rect]] = [(frame, frame.rect) for frame in drawing.frames if frame.rect.meets(area)]
    found += [(zone, rect) for zone, rect in drawing.zones() if rect.meets(area)]
    wired = [box for box in drawing.boxes_in(area.grown(2 * _GAP)) if box.cables_in or box.cables_out] if found else []
    for each, rect in sorted(found, key=lambda pair: pair[1].left - pair[1].right):
        if isinstance(each, Frame):
            _paint_frame(painter, each, each.index in selected)
        else:
            outsiders = tuple(box.rect for box in wired if box.id not in each.members and box.rect.meets(rect))
            _paint_zone(painter, each, qrect(rect), _outline(rect, outsiders[:_MOST_GAPS]))


def _paint_frame(painter: QPainter, frame: Frame, is_selected: bool) -> None:
    colours, rect = theme.colours, qrect(frame.rect)
    tint = colours.named(frame.colour)
    edge = QPen(colours.accent, 2) if is_selected else QPen(translucent(tint, 0.3), 1)
    is_plain = frame.colour == "grey" and not colours.dark
    fill = translucent(colours.raised, 0.5) if is_plain else translucent(tint, 0.055)
    _paint_area(painter, _outline(frame.rect), fill, edge)
    corner = rect.bottomRight() - QPointF(5, 5)
    for reach in (3, 7):
        painter.drawLine(corner - QPointF(reach, 0), corner - QPointF(0, reach))
    title, _, comment = frame.text.partition("\n")
    inside = rect.adjusted(CLUSTER_MARGIN, 9, -CLUSTER_MARGIN, 0)
    painter.setFont(ui_font(13, bold=True))
    painter.setPen(mix(tint, colours.text, 0.4))
    title = painter.fontMetrics().elidedText(title, Qt.TextElideMode.ElideRight, int(inside.width()))
    painter.drawText(inside, Qt.AlignmentFlag.AlignLeft, title)
    painter.setFont(ui_font(12))
    painter.setPen(mix(colours.muted, colours.text, 0.2))
    painter.drawText(inside.adjusted(0, TITLE_HEIGHT - 6, 0, 0), Qt.TextFlag.TextWordWrap, comment)


def _paint_zone(painter: QPainter, zone: Zone, rect: QRectF, outline: QPainterPath) -> None:
    tint = theme.colours.named(ZONE_COLOURS[zone.kind])
    _paint_area(painter, outline, translucent(tint, 0.08 if zone.entries else 0.06), QPen(translucent(tint, 0.42), 1))
    painter.setFont(ui_font(11, bold=True))
    painter.setPen(tint)
    painter.drawText(QRectF(rect.left() + CLUSTER_MARGIN, rect.top() + 5, rect.width() - 20, 18), _LEFT, zone.title)


def paint_reroutes(painter: QPainter, drawing: Drawing, cables: list[Cable]) -> None:
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.setPen(Qt.PenStyle.NoPen)
    for cable in cables:
        for bend in cable.bends:
            painter.setBrush(cable_pen(drawing.document.sort_of(cable.source.node)).color())
            painter.drawEllipse(QPointF(*bend), 4, 4)


class Overview:
    """Every box as a plain rectangle and every cable as a straight line, drawn in a few batches."""

    def __init__(self, drawing: Drawing) -> None:
        self._drawing = drawing
        self.invalidate()

    def invalidate(self) -> None:
        """Each half is gathered when it is next drawn: the minimap of a large graph needs no lines."""
        self._rects: dict[Box, QRectF] = {}
        self._lines: dict[Cable, QLineF] = {}
        self._rects_by_colour: dict[str, list[QRectF]] = defaultdict(list)
        self._lines_by_sort: dict[Sort, list[QLineF]] = defaultdict(list)

    def shift(self, boxes: list[Box], cables: list[Cable]) -> None:
        """Follows a drag. The batches hold these very rectangles and lines."""
        for box in boxes if self._rects else ():
            self._rects[box].moveTo(box.rect.left, box.rect.top)
        for cable in cables if self._lines else ():
            self._lines[cable].setLine(*cable.points[0], *cable.points[-1])

    def _gather_rects(self) -> None:
        self._rects = {box: qrect(box.rect) for box in self._drawing.boxes.values()}
        for box, rect in self._rects.items():
            problems = self._drawing.document.problems_on(box.id)
            is_faulty = problems and worst(problems) == Severity.ERROR
            self._rects_by_colour["red" if is_faulty else node_style(box.node)[0]].append(rect)

    def _gather_lines(self) -> None:
        self._lines = {cable: QLineF(*cable.points[0], *cable.points[-1]) for cable in self._drawing.cables}
        for box in self._drawing.boxes.values():
            if box.cables_out:
                lines = [self._lines[cable] for cable in box.cables_out]
                self._lines_by_sort[self._drawing.document.sort_of(box.node)] += lines

    def paint(self, painter: QPainter, cables: bool = True) -> None:
        if not self._rects:
            self._gather_rects()
        if cables and not self._lines:
            self._gather_lines()
        colours, boxes = theme.colours, self._drawing.boxes
        painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)
        painter.setPen(QPen(colours.border, 0))
        painter.setBrush(Qt.BrushStyle.NoBrush)
        painter.drawRects([qrect(frame.rect) for frame in self._drawing.frames])
        for sort, lines in self._lines_by_sort.items() if cables else ():
            painter.setPen(QPen(mix(colours.canvas, sort_colour(sort), 0.45), 0))
            painter.drawLines(lines)
        painter.setPen(Qt.PenStyle.NoPen)
        for name, rects in self._rects_by_colour.items():
            painter.setBrush(colours.red if name == "red" else mix(colours.canvas, colours.named(name), 0.62))
            painter.drawRects(rects)
        if selected := [self._rects[boxes[id]] for id in self._drawing.document.selection if id in boxes]:
            painter.setBrush(mix(colours.accent, colours.text, 0.55))
            painter.drawRects(selected)
