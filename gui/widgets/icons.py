"""Line icons, from the Lucide set, drawn as vectors in the theme's colours."""

import json
from functools import cache, lru_cache

from PySide6.QtCore import QPoint, QRect, QRectF, QSize, Qt
from PySide6.QtGui import QColor, QIcon, QIconEngine, QPainter, QPixmap
from PySide6.QtSvg import QSvgRenderer

from ikun.gui.theme import ASSETS, theme

_FRAME = (
    "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 24 24'><g fill='none' stroke='{colour}' color='{colour}'"
    " stroke-width='2' stroke-linecap='round' stroke-linejoin='round'>{strokes}</g></svg>"
)


@cache
def _strokes() -> dict[str, str]:
    strokes: dict[str, str] = json.loads((ASSETS / "icons" / "lucide.json").read_bytes())
    return strokes


@lru_cache(maxsize=512)
def _renderer(name: str, colour: str) -> QSvgRenderer:
    return QSvgRenderer(_FRAME.format(colour=colour, strokes=_strokes()[name]).encode())


def draw_icon(painter: QPainter, name: str, area: QRectF, colour: QColor) -> None:
    _renderer(name, colour.name()).render(painter, area)


class _ThemedIcon(QIconEngine):
    """Looks its colour up whenever it is drawn, so that an icon follows a change of theme."""

    def __init__(self, name: str, colour: str) -> None:
        super().__init__()
        self._name, self._colour = name, colour

    def clone(self) -> QIconEngine:
        return _ThemedIcon(self._name, self._colour)

    def paint(self, painter: QPainter, rect: QRect, mode: QIcon.Mode, state: QIcon.State) -> None:
        colour = theme.colours.named("disabled" if mode == QIcon.Mode.Disabled else self._colour)
        draw_icon(painter, self._name, QRectF(rect), colour)

    def pixmap(self, size: QSize, mode: QIcon.Mode, state: QIcon.State) -> QPixmap:
        pixmap = QPixmap(size)
        pixmap.fill(Qt.GlobalColor.transparent)
        with QPainter(pixmap) as painter:
            self.paint(painter, QRect(QPoint(), size), mode, state)
        return pixmap


@cache
def icon(name: str, colour: str = "muted") -> QIcon:
    """`name` is a key of assets/icons/lucide.json, and `colour` a field of the theme's Colours."""
    return QIcon(_ThemedIcon(name, colour))


def application_icon() -> QIcon:
    return QIcon(str(ASSETS / "icons" / "app.svg"))
