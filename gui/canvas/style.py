"""The visual language of the canvas: a colour and an icon for each family, a shape and a line for each sort."""

from collections.abc import Sequence
from itertools import pairwise

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPainterPath, QPen, QPolygonF

from ikun.gui.theme import mix, theme
from ikun.model.document.graph import Node
from ikun.model.editing.catalogue import Entry
from ikun.model.editing.edit import Rect
from ikun.model.editing.layout import Point
from ikun.model.editing.routing import handle_length
from ikun.model.language.kinds import KINDS, Family, Sort
from ikun.model.operators import OPERATORS

_FAMILIES = {
    Family.VALUE: ("grey", "hash"),
    Family.INTERFACE: ("green", "arrow-right-from-line"),
    Family.OPERATOR: ("teal", "diff"),
    Family.ARRAY: ("blue", "layers"),
    Family.FUNCTION: ("violet", "square-function"),
    Family.CONTROL: ("orange", "repeat"),
    Family.CONTEXT: ("yellow", "cpu"),
    Family.CONSTRAINT: ("pink", "shield-check"),
    Family.RESOURCE: ("grey", "recycle"),
    Family.SCHEDULE: ("pink", "sliders-horizontal"),
    None: ("red", "circle-help"),
}
_KIND_ICONS = {
    "Export": "arrow-right-to-line", "Module": "package", "Import": "package", "Formula": "radical",
    "CrossLangCall": "plug", "Reduce": "sigma", "Filter": "funnel", "Choice": "split", "Reg": "binary",
    "StateUpdate": "equal", "Seq": "workflow", "Trap": "triangle-alert", "Meta": "wand-sparkles",
}  # fmt: skip
_GROUP_ICONS = {
    "comparison": "equal-not", "logic": "split", "bits": "binary", "maths": "chart-spline", "casts": "arrow-left-right",
    "structure": "braces", "arrays": "grid-3x3", "folds": "sigma",
}  # fmt: skip
CALL_STYLE = "violet", "package"
ZONE_COLOURS = {"Map": "blue", "Lambda": "violet", "Repeat": "orange", "WithContext": "yellow"}

_WIRES = {  # colour, width, dashes
    Sort.SCALAR: ("green", 1.6, None),
    Sort.ARRAY: ("blue", 3.0, None),
    Sort.FUNCTION: ("violet", 2.0, [4.0, 2.0]),
    Sort.STRING: ("orange", 1.4, None),
    Sort.CONTEXT: ("yellow", 2.0, [1.0, 1.5]),
    Sort.CONSTRAINT: ("pink", 2.0, [1.0, 1.5]),
}
_UNKNOWN_WIRE = ("grey", 1.6, None)
_TRIANGLE = [(-4.0, -5.0), (5.5, 0.0), (-4.0, 5.0)]
_OUTLINES = {
    Sort.FUNCTION: [(0.0, -6.0), (6.0, 0.0), (0.0, 6.0), (-6.0, 0.0)],
    Sort.CONTEXT: _TRIANGLE,
    Sort.CONSTRAINT: _TRIANGLE,
}


def node_style(node: Node) -> tuple[str, str]:
    """The names of its colour and its icon."""
    if node.kind == "Symbol" and not node.data.get("type"):
        return "violet", "variable"
    if node.kind == "Extension" and (operator := OPERATORS.get(node.title)):
        return "teal", _GROUP_ICONS.get(operator.group, "diff")
    colour, icon = _FAMILIES[KINDS[node.kind].family if node.kind in KINDS else None]
    return colour, _KIND_ICONS.get(node.kind, icon)


def entry_style(entry: Entry) -> tuple[str, str]:
    if entry.title == "Scatter":  # its last node only wraps it in a constraint
        return _FAMILIES[Family.ARRAY]
    return CALL_STYLE if entry.is_call else node_style(entry.root)


def sort_colour(sort: Sort) -> QColor:
    return theme.colours.named(_WIRES.get(sort, _UNKNOWN_WIRE)[0])


def cable_pen(sort: Sort, lit: bool = False) -> QPen:
    _, width, dashes = _WIRES.get(sort, _UNKNOWN_WIRE)
    colours = theme.colours
    colour = mix(sort_colour(sort), colours.text, 0.3) if lit else mix(colours.canvas, sort_colour(sort), 0.72)
    pen = QPen(colour, width, Qt.PenStyle.SolidLine, Qt.PenCapStyle.FlatCap)
    if dashes:
        pen.setDashPattern(dashes)
    return pen


def cable_path(points: Sequence[Point]) -> QPainterPath:
    path = QPainterPath(QPointF(*points[0]))
    for start, end in pairwise(points):
        reach = handle_length(start, end)
        path.cubicTo(start[0] + reach, start[1], end[0] - reach, end[1], *end)
    return path


def draw_socket(painter: QPainter, x: float, y: float, sort: Sort, filled: bool = True, scale: float = 1.0) -> None:
    """A square for an array, a diamond for a function, a triangle for a context or constraint, else a circle."""
    colour, ground = sort_colour(sort), theme.colours.canvas
    painter.setPen(QPen(ground, 1.0) if filled else QPen(colour, 1.5))
    painter.setBrush(colour if filled else ground)
    scale *= 1.0 if filled else 0.85
    if sort in _OUTLINES:
        painter.drawPolygon(QPolygonF([QPointF(x + dx * scale, y + dy * scale) for dx, dy in _OUTLINES[sort]]))
    elif sort == Sort.ARRAY:
        painter.drawRoundedRect(QRectF(x - 4.7 * scale, y - 4.7 * scale, 9.4 * scale, 9.4 * scale), 1.5, 1.5)
    else:
        painter.drawEllipse(QPointF(x, y), 4.8 * scale, 4.8 * scale)


def qrect(rect: Rect) -> QRectF:
    return QRectF(rect[0], rect[1], rect[2] - rect[0], rect[3] - rect[1])


def plain_rect(rect: QRectF) -> Rect:
    return Rect(rect.left(), rect.top(), rect.right(), rect.bottom())
