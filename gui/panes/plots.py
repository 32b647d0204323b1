"""The plots, by pyqtgraph. That and NumPy are slow to load, so this is imported when a plot is first shown."""

import math
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QPointF, QRectF, Signal

from ikun.gui.theme import theme, translucent, ui_font

_FEW_POINTS = 64
FLAW_COLOURS = {"nan": "red", "inf": "orange"}


class Plot(pg.PlotWidget):  # type: ignore[misc]  # pyqtgraph has no types
    """Drag to pan, turn the wheel to zoom, double-click to fit."""

    hovered = Signal(str)

    def __init__(self) -> None:
        super().__init__(enableMenu=False)
        self._picture: dict[str, Any] | None = None
        self._subject: object = None
        self._image = pg.ImageItem(axisOrder="row-major")
        self._flaws = pg.ImageItem(axisOrder="row-major")
        self.plotItem.hideButtons()
        self.setMinimumSize(60, 40)
        self.scene().sigMouseMoved.connect(self._read_pixel)
        self.scene().sigMouseClicked.connect(lambda click: click.double() and self.plotItem.enableAutoRange())

    def _begin(self, subject: object, is_picture: bool = False) -> None:
        """Zooming lasts as long as the same `subject` is shown."""
        colours, item = theme.colours, self.plotItem
        item.clear()
        self._picture = None
        if (subject, colours.dark) == self._subject:
            return
        self._subject = subject, colours.dark
        self.setBackground(colours.panel)
        for side in ("left", "bottom"):
            item.showAxis(side, not is_picture)
            axis = item.getAxis(side)
            axis.setPen(colours.border)
            axis.setTextPen(colours.muted)
            axis.setStyle(tickFont=ui_font(10), maxTickLevel=1)
        item.showGrid(not is_picture, not is_picture, 0.25)
        item.invertY(is_picture)
        item.setAspectLocked(is_picture)
        item.enableAutoRange()

    def show_line(self, subject: object, data: dict[str, Any]) -> None:
        self._begin((subject, "line"))
        accent, y = theme.colours.accent, data["y"]
        dots = (
            {"symbol": "o", "symbolSize": 5, "symbolPen": None, "symbolBrush": accent} if len(y) <= _FEW_POINTS else {}
        )
        if np.isfinite(y).any():
            self.plotItem.plot(data["x"], y, pen=accent, connect="finite", **dots)
        for flaw, colour in FLAW_COLOURS.items():
            if len(data[flaw]):
                self.plotItem.addItem(pg.VTickGroup(data[flaw].tolist(), [0, 1], theme.colours.named(colour)))
        level = next(iter(y[np.isfinite(y)]), 0.0)
        self.plotItem.plot(data["x"][[0, -1]], [level, level], pen=None)  # keeps flaws at either end in view

    def show_histogram(self, subject: object, data: dict[str, Any]) -> None:
        self._begin((subject, "histogram"))
        accent = theme.colours.accent
        self.plotItem.plot(
            data["edges"], data["counts"], stepMode="center", fillLevel=0, pen=accent, brush=translucent(accent, 0.35)
        )

    def show_picture(self, subject: object, data: dict[str, Any]) -> None:
        self._begin((subject, "picture"), is_picture=True)
        self._picture, pixels = data, data["pixels"]
        self._image.setImage(data["rgb"], levels=(0, 255))
        layers = [self._image]
        if not np.isfinite(pixels).all():
            marks = np.zeros((*pixels.shape[:2], 4), np.uint8)
            for test, flaw in ((np.isinf, "inf"), (np.isnan, "nan")):
                marks[np.atleast_3d(test(pixels)).any(2)] = theme.colours.named(FLAW_COLOURS[flaw]).getRgb()
            self._flaws.setImage(marks, levels=(0, 255))
            layers.append(self._flaws)
        height, width = (length * stride for length, stride in zip(pixels.shape, data["strides"]))
        self.plotItem.setAspectLocked(max(height, width) <= 8 * min(height, width))
        for depth, layer in enumerate(layers):
            layer.setRect(QRectF(0, 0, width, height))
            layer.setZValue(depth)
            self.plotItem.addItem(layer)

    def _read_pixel(self, point: QPointF) -> None:
        if self._picture is not None:
            place, pixels = self._image.mapFromScene(point), self._picture["pixels"]
            row, column = math.floor(place.y()), math.floor(place.x())
            if 0 <= row < pixels.shape[0] and 0 <= column < pixels.shape[1]:
                down, across = self._picture["strides"]
                values = ", ".join(f"{value:.6g}" for value in np.atleast_1d(pixels[row, column]))
                self.hovered.emit(f"[{row * down}, {column * across}] = {values}")
            else:
                self.hovered.emit("")
