"""Paints one node, on the canvas or into a picture."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from PySide6.QtCore import QPointF, QRectF, QSizeF, Qt
from PySide6.QtGui import QColor, QFont, QFontMetricsF, QImage, QPainter, QPainterPath, QPen, QTextLayout

from ikun.gui.canvas.boxes import Box
from ikun.gui.canvas.geometry import Drawing
from ikun.gui.canvas.style import CALL_STYLE, draw_socket, node_style, sort_colour
from ikun.gui.theme import code_font, mix, theme, ui_font
from ikun.gui.widgets.icons import draw_icon
from ikun.gui.widgets.syntax import fault_format, formula_formats, qt_length
from ikun.model.editing.faces import (
    CODE_LINE,
    HEADER,
    Face,
    Role,
    Row,
    takes_text,
    text_width,
    wrapped,
)
from ikun.model.errors import Diagnostic, Severity
from ikun.model.language.kinds import Form, Sort
from ikun.runtime.worker.jobs import Thumbnail

MARGIN = 9  # sockets, the shadow and the problem badge reach this far beyond the box
_RADIUS = 6.0
_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter
_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter


class Look(NamedTuple):
    """All that a node's picture depends on, but for the theme."""

    face: Face
    style: tuple[str, str]
    type: str
    sort: Sort
    arriving: dict[str, Sort]  # by source
    problems: list[Diagnostic]
    selected: bool
    bypassed: bool
    thumbnail: Thumbnail | None


def look_of(drawing: Drawing, box: Box) -> Look:
    document = drawing.document
    arriving = {cable.source.id: document.sort_of(cable.source.node) for cable in box.cables_in}
    style = CALL_STYLE if box.node.kind == "Apply" and box.face.badge else node_style(box.node)
    if (loop := drawing.loops.get(box.id)) and box.id in loop.entries:
        style = ("blue", "variable") if box.node.kind == "Symbol" else style
    elif loop and box.node.kind == "Extension":
        style = "blue", style[1]
    return Look(
        box.face, style, document.types.get(box.id, ""), document.sort_of(box.node), arriving,
        document.problems_on(box.id), box.id in document.selection, box.node.data.get("bypass") is True,
        document.thumbnails.get(box.id),
    )  # fmt: skip


def worst(problems: Iterable[Diagnostic]) -> Severity | None:
    severities = {problem.severity for problem in problems}
    return next((severity for severity in Severity if severity in severities), None)


def field_rect(face: Face, row: Row) -> QRectF:
    """Where a row's value is shown and typed."""
    left = 15 + text_width(row.label) if row.label else 7
    right = face.width - (10 if row.top < HEADER + 8 else 7)  # the first row makes way for the output socket
    left = min(left, right - 24)
    return QRectF(left, row.top + 1.5, right - left, row.height - 3)


def paint_node(painter: QPainter, look: Look, detailed: bool = True) -> None:
    """Paints with the box's top left corner at the origin."""
    face, colours = look.face, theme.colours
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    body = QRectF(0, 0, face.width, face.height)
    painter.setPen(Qt.PenStyle.NoPen)
    for spread in (3.0, 1.5) if detailed else ():
        painter.setBrush(QColor(0, 0, 0, 34) if colours.dark else QColor(30, 40, 70, 11))
        shadow = body.adjusted(-spread, 2 - spread, spread, 2 + spread)
        painter.drawRoundedRect(shadow, _RADIUS + spread, _RADIUS + spread)
    painter.setBrush(colours.raised)
    painter.drawRoundedRect(body, _RADIUS, _RADIUS)
    painter.setOpacity(0.55 if look.bypassed else 1.0)
    _paint_header(painter, look)
    for row in () if face.collapsed else face.rows:
        if row.role is Role.THUMBNAIL:
            _paint_thumbnail(painter, QRectF(7, row.top, face.width - 14, row.height - 2), look.thumbnail)
        elif detailed:
            _paint_row(painter, look, row)
    painter.setOpacity(1.0)

    severity = worst(look.problems)
    edge = QPen(colours.red, 1.5) if severity == Severity.ERROR else QPen(mix(colours.border, colours.text, 0.08), 1)
    edge = QPen(colours.accent, 2) if look.selected else edge
    if look.bypassed:
        edge.setStyle(Qt.PenStyle.DashLine)
    painter.setPen(edge)
    painter.setBrush(Qt.BrushStyle.NoBrush)
    painter.drawRoundedRect(body, _RADIUS, _RADIUS)
    for row in face.rows:
        if row.port and not row.text:
            sort = look.arriving.get(row.source or "", row.port.accepts)
            draw_socket(painter, 0, row.middle, sort, row.source is not None, 0.75 if row.role is Role.SPARE else 1)
        elif row.port:
            draw_socket(painter, 0, row.middle, row.port.accepts, False, 0.75)
    if look.sort == Sort.EXPORT:  # only a Module takes it
        draw_socket(painter, face.width, face.output, look.sort, False, 0.6)
    else:
        draw_socket(painter, face.width, face.output, look.sort)
    if severity:
        _paint_badge(painter, QPointF(face.width - 3, 1), severity)


def _write(
    painter: QPainter, area: QRectF, text: str, font: QFont, colour: QColor, align: Qt.AlignmentFlag = _LEFT
) -> None:
    painter.setFont(font)
    painter.setPen(colour)
    fitted = QFontMetricsF(font).elidedText(text[:200].replace("\n", " "), Qt.TextElideMode.ElideRight, area.width())
    painter.drawText(area, align, fitted)


def _paint_header(painter: QPainter, look: Look) -> None:
    face, colours = look.face, theme.colours
    tint = colours.named(look.style[0])
    shape = QPainterPath()
    shape.setFillRule(Qt.FillRule.WindingFill)
    shape.addRoundedRect(QRectF(0, 0, face.width, HEADER), _RADIUS, _RADIUS)
    if not face.collapsed:
        shape.addRect(QRectF(0, HEADER / 2, face.width, HEADER / 2))
    painter.fillPath(shape, mix(colours.raised, tint, 0.26 if colours.dark else 0.16))
    draw_icon(painter, look.style[1], QRectF(8, 5, 14, 14), tint)
    area = QRectF(27, 0, face.width - 34, HEADER)
    _write(painter, area, face.title, ui_font(12, bold=True), colours.text)
    if face.badge:
        area.setLeft(area.left() + QFontMetricsF(ui_font(12, bold=True)).horizontalAdvance(face.title[:200]) + 5)
        _write(painter, area, face.badge, ui_font(10), mix(tint, colours.text, 0.25), _RIGHT)


def _wordings(type: str) -> Iterator[str]:
    """A type, ever shorter: without its fields' types, its parameters, then the ends of its names."""
    yield type
    yield (type := re.sub(r": \w+", "", type))
    yield (type := type.replace(", ", ","))
    yield (type := re.sub(r".*-> ", "→ ", type))
    for kept in (6, 5, 4, 3, 2):
        yield re.sub(rf"\b(\w{{{kept}}})\w{{2,}}(?=[],}} ])", r"\1…", type)


def _fitted_type(text: str, room: float) -> tuple[str, QFont]:
    """The tooltip has all of it."""
    for wording in _wordings(text[:400]):
        for font in (code_font(11), code_font(10)):
            if QFontMetricsF(font).horizontalAdvance(wording) <= room:
                return wording, font
    return QFontMetricsF(font).elidedText(wording, Qt.TextElideMode.ElideMiddle, room), font


def _paint_row(painter: QPainter, look: Look, row: Row) -> None:
    face, colours = look.face, theme.colours
    line = QRectF(10, row.top, face.width - 20, row.height)
    if row.role is Role.OUTPUT:
        line.setLeft(5)
        sort = next(iter(look.arriving.values()), look.sort) if look.sort == Sort.EXPORT else look.sort
        text, font = _fitted_type("bypassed" if look.bypassed else look.type, line.width())
        _write(painter, line, text, font, mix(sort_colour(sort), colours.text, 0.15), _RIGHT)
        return
    if row.role is Role.SPARE:
        _write(painter, line, "+", ui_font(10), colours.muted)
        return
    is_faulty = row.port is not None and any(problem.port == row.port.name for problem in look.problems)
    field = field_rect(face, row)
    if row.setting and row.setting.form == Form.BOOLEAN:
        _write(painter, line, row.label or row.text, ui_font(11), colours.muted)
        field = QRectF(field.right() - 14, row.middle - 7, 14, 14)
    else:
        _write(painter, line, row.label, ui_font(11), colours.red if is_faulty else colours.muted)
    if not row.setting and not takes_text(row):
        return
    painter.setPen(Qt.PenStyle.NoPen if colours.dark else QPen(mix(colours.field, colours.border, 0.5), 1))
    painter.setBrush(colours.field if row.text or row.setting else mix(colours.raised, colours.field, 0.45))
    painter.drawRoundedRect(field, 3.5, 3.5)
    inside = field.adjusted(5, 0, -3, 0)
    if row.role is Role.CODE:
        _paint_code(painter, inside, row.text, [problem.span for problem in look.problems if problem.span])
    elif row.setting and row.setting.form == Form.BOOLEAN:
        if row.text == "true":
            draw_icon(painter, "check", field.adjusted(1, 1, -1, -1), colours.accent)
    elif row.port and not row.text and any(each.role is Role.CODE for each in face.rows):
        _write(painter, inside, row.label, code_font(11), colours.muted)  # left unwired, it reads that name
    else:
        if row.setting and row.setting.form == Form.CHOICE:
            draw_icon(painter, "chevron-down", QRectF(field.right() - 12, row.middle - 5, 10, 10), colours.muted)
        is_type = row.setting is not None and row.setting.form == Form.TYPE and not row.label
        _write(painter, inside, row.text, code_font(11), sort_colour(look.sort) if is_type else colours.text)


def _paint_code(painter: QPainter, area: QRectF, text: str, faults: list[tuple[int, int]]) -> None:
    painter.setPen(theme.colours.text)
    for number, (offset, line) in enumerate(wrapped(text)):
        indent = len(line) - len(line.lstrip())
        styles = list(formula_formats(line))
        for start, end in faults:
            if start <= offset + len(line) and end > offset + indent:
                first = max(indent, min(start - offset, len(line) - 1))
                styles.append((qt_length(line[:first]), max(1, qt_length(line[first : end - offset])), fault_format()))
        ranges = []
        for start, length, style in styles:
            ranges.append(span := QTextLayout.FormatRange())
            span.start, span.length, span.format = start, length, style
        layout = QTextLayout(line, code_font(11))
        layout.setFormats(ranges)
        layout.beginLayout()
        layout.createLine()
        layout.endLayout()
        layout.draw(painter, QPointF(area.left(), area.top() + 5 + number * CODE_LINE))


def _paint_thumbnail(painter: QPainter, area: QRectF, thumbnail: Thumbnail | None) -> None:
    colours, middle = theme.colours, Qt.AlignmentFlag.AlignCenter
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(colours.field)
    painter.drawRoundedRect(area, 3.5, 3.5)
    if thumbnail is None:
        return
    if not (thumbnail.pixels or thumbnail.curve):
        is_short = len(thumbnail.text) <= 12
        painter.setFont(code_font(16 if is_short else 11))
        painter.setPen(colours.text if is_short else colours.muted)
        painter.drawText(area.adjusted(4, 2, -4, -2), middle | Qt.TextFlag.TextWordWrap, thumbnail.text)
        return
    plot = area.adjusted(2, 2, -2, -14)
    if thumbnail.pixels:
        width, height = thumbnail.size
        size = QSizeF(width, height).scaled(plot.size(), Qt.AspectRatioMode.KeepAspectRatio)
        fitted = QRectF(QPointF(), plot.size() if max(width, height) > 4 * min(width, height) else size)
        fitted.moveCenter(plot.center())
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform, width > fitted.width())
        painter.drawImage(fitted, QImage(thumbnail.pixels, width, height, 3 * width, QImage.Format.Format_RGB888))
    else:
        plot, last = plot.adjusted(2, 3, -2, -1), max(len(thumbnail.curve) - 1, 1)
        points = (
            QPointF(plot.left() + plot.width() * at / last, plot.bottom() - plot.height() * y)
            for at, y in enumerate(thumbnail.curve)
            if not math.isnan(y)
        )
        painter.setPen(QPen(colours.accent, 0 if last > 64 else 1.3))
        painter.drawPolyline(list(points))
    caption = QRectF(area.left(), area.bottom() - 14, area.width(), 14)
    _write(
        painter, caption, thumbnail.text, code_font(9), colours.muted if "…" in thumbnail.text else colours.red, middle
    )


def _paint_badge(painter: QPainter, centre: QPointF, severity: Severity) -> None:
    painter.setPen(QPen(theme.colours.canvas, 1.5))
    painter.setBrush(theme.colours.of_severity(severity))
    painter.drawEllipse(centre, 8, 8)
    area, mark = QRectF(centre.x() - 8, centre.y() - 8, 16, 16), "i" if severity == Severity.NOTE else "!"
    _write(painter, area, mark, ui_font(11, bold=True), theme.colours.canvas, Qt.AlignmentFlag.AlignCenter)
