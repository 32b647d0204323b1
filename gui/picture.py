"""A graph as a picture: SVG, PNG, or a thumbnail."""

import pickle
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from PySide6.QtCore import QBuffer, QIODevice, QRectF, QSize, QSizeF, Qt
from PySide6.QtGui import QImage, QImageWriter, QPaintDevice, QPainter, QPen
from PySide6.QtSvg import QSvgGenerator
from PySide6.QtWidgets import QApplication

from ikun.gui.canvas import backdrop
from ikun.gui.canvas.geometry import Drawing
from ikun.gui.canvas.node_painter import look_of, paint_node
from ikun.gui.canvas.style import ZONE_COLOURS, cable_path, cable_pen, node_style, qrect
from ikun.gui.document import Document
from ikun.gui.theme import DARK, LIGHT, mix, theme, translucent, ui_font
from ikun.model.document.file import write_file
from ikun.model.document.graph import Graph
from ikun.model.editing.edit import Rect
from ikun.model.editing.faces import HEADER
from ikun.model.errors import GraphError
from ikun.runtime.worker.jobs import Thumbnail

_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")  # Qt writes them all the same
_PNG_SCALE, _MOST_PIXELS, _LONGEST_SIDE = 2.0, 40e6, 16_000


def _area(drawing: Drawing) -> Rect:
    return (drawing.bounds() or Rect(0, 0, 200, 100)).grown(24)


def _fit(painter: QPainter, size: QSize, area: Rect, most_scale: float) -> float:
    """Clears the picture and centres the area in it. Returns the scale."""
    scale = min(most_scale, size.width() / qrect(area).width(), size.height() / qrect(area).height())
    painter.fillRect(QRectF(0, 0, size.width(), size.height()), theme.colours.canvas)
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.translate(size.width() / 2, size.height() / 2)
    painter.scale(scale, scale)
    painter.translate(-qrect(area).center())
    return scale


def _paint(device: QPaintDevice, size: QSize, drawing: Drawing, most_scale: float) -> None:
    with QPainter(device) as painter:
        scale = _fit(painter, size, area := _area(drawing), most_scale)
        backdrop.paint_areas(painter, drawing, area)
        backdrop.paint_reroutes(painter, drawing, list(drawing.cables))
        for cable in drawing.cables:
            painter.strokePath(cable_path(cable.points), cable_pen(drawing.document.sort_of(cable.source.node)))
        for box in drawing.boxes.values():
            painter.translate(box.rect.left, box.rect.top)
            paint_node(painter, look_of(drawing, box)._replace(selected=False), detailed=scale > 0.25)
            painter.translate(-box.rect.left, -box.rect.top)


def thumbnail(drawing: Drawing, size: QSize) -> QImage:
    """Text would be too small to read, so this shows the graph's shape alone, in bold colours."""
    image, colours = QImage(size, QImage.Format.Format_RGB32), theme.colours
    with QPainter(image) as painter:
        pixel = size.width() / 250 / _fit(painter, size, _area(drawing).grown(20), size.width() / 900)
        painter.setPen(Qt.PenStyle.NoPen)
        for zone, rect in drawing.zones():
            painter.setBrush(translucent(colours.named(ZONE_COLOURS[zone.kind]), 0.14))
            painter.drawRoundedRect(qrect(rect), 4 * pixel, 4 * pixel)
        for cable in drawing.cables:
            painter.strokePath(cable_path(cable.points), QPen(mix(colours.canvas, colours.muted, 0.8), pixel))
        for box in drawing.boxes.values():
            tint, body = colours.named(node_style(box.node)[0]), qrect(box.rect)
            for area, share in (
                (body, 0.42 if colours.dark else 0.3),
                (QRectF(body.topLeft(), QSizeF(body.width(), HEADER)), 0.9),
            ):
                painter.setBrush(mix(colours.canvas, tint, share))
                painter.drawRoundedRect(area, 1.5 * pixel, 1.5 * pixel)
    return image


def save_picture(drawing: Drawing, path: Path) -> None:
    """The kind of picture follows from the file's name."""
    extent, buffer = qrect(_area(drawing)).size(), QBuffer()
    buffer.open(QIODevice.OpenModeFlag.WriteOnly)
    if path.suffix.lower() == ".svg":
        generator = QSvgGenerator()
        generator.setOutputDevice(buffer)
        generator.setTitle(drawing.document.graph.name)
        generator.setDescription("An IKun graph")
        generator.setResolution(96)
        generator.setSize(extent.toSize())
        generator.setViewBox(QRectF(0, 0, extent.width(), extent.height()))
        _paint(generator, extent.toSize(), drawing, 1.0)
        text = _NOT_XML.sub("", bytes(buffer.data().data()).decode(errors="replace"))
        family = ui_font().family()  # a viewer elsewhere may lack it
        content = text.replace(f'font-family="{family}"', f'font-family="{family}, DejaVu Sans, sans-serif"').encode()
    elif path.suffix.lower() == ".png":
        fitting = (_MOST_PIXELS / (extent.width() * extent.height())) ** 0.5
        scale = min(_PNG_SCALE, fitting, _LONGEST_SIDE / max(extent.width(), extent.height()))
        image = QImage((extent * scale).toSize().expandedTo(QSize(1, 1)), QImage.Format.Format_RGB32)
        _paint(image, image.size(), drawing, scale)
        QImageWriter(buffer, b"png").write(image)
        content = bytes(buffer.data().data())
    else:
        raise GraphError(f"cannot draw to {path}: the name must end in .svg or .png")
    write_file(path, content)


def draw(
    graph: Graph, path: Path, dark: bool = False, trail: tuple[str, ...] = (), thumbnails: Mapping[str, Thumbnail] = {}
) -> None:
    """Writes a picture of the graph, with its types and problems. It needs no screen.

    `trail` leads to the group to draw, and `thumbnails` are those that have been computed.
    """
    from ikun.model.elaborate import elaborate  # the editor itself leaves this to its worker

    application = QApplication.instance() or QApplication(["ikun", "-platform", "offscreen"])
    document, found = Document(graph.copy(), application), elaborate(graph)
    document.set_analysis(found.types, found.sorts, found.diagnostics)
    document.trail, document.thumbnails = trail, dict(thumbnails)
    before, theme.colours = theme.colours, DARK if dark else LIGHT
    try:
        save_picture(Drawing(document), path)
    finally:
        theme.colours = before
        document.setParent(None)


if __name__ == "__main__":  # for the editor, which sends the arguments of `draw`
    try:
        draw(*pickle.load(sys.stdin.buffer))
    except GraphError as error:
        sys.exit(str(error))
