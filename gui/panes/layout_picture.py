"""A layout as a grid of elements, and what the warp under the pointer touches in memory."""

from collections.abc import Iterator
from itertools import groupby
from math import ceil, prod
from operator import add
from typing import NamedTuple

from PySide6.QtCore import QPointF, QRectF, QSize, Qt, Signal
from PySide6.QtGui import QColor, QKeyEvent, QMouseEvent, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QSizePolicy, QWidget

from ikun.gui.theme import mix, theme, ui_font
from ikun.gui.widgets import guarded
from ikun.lowering.analysis.cost import SECTOR_BYTES
from ikun.lowering.choice.layout import Axis, Layout, Level, Owner
from ikun.lowering.explain.schedules import Option
from ikun.lowering.explain.warp_accesses import BANKS, Touched, in_words, number, touched
from ikun.lowering.target import WARP

COLOURINGS = ("lane", "warp", "block")
_LEFT, _TOP, _EDGE, _ROW, _NARROWEST, _WIDEST = 64, 18, 8, 15, 5, 24
_IN_A_BLOCK = (Level.VECTOR, Level.REGISTER, Level.THREAD_X, Level.THREAD_Y)
_BLOCKS_SHOWN = 4
_HUES = ("blue", "orange", "green", "pink", "teal", "yellow", "violet", "red")
_STEPS = {Qt.Key.Key_Left: (0, -1), Qt.Key.Key_Right: (0, 1), Qt.Key.Key_Up: (-1, 0), Qt.Key.Key_Down: (1, 0)}
_CENTRED, _MIDDLE = Qt.AlignmentFlag.AlignCenter, Qt.AlignmentFlag.AlignVCenter


def _span(axis: Axis, colouring: str) -> int:
    """How much of an axis it takes to see the pattern: a warp's part, a block's, or that of a few blocks."""
    splits = [(level, number(parts)) for level, parts in axis.splits]
    inside = max((at + 1 for at, (level, parts) in enumerate(splits) if level in _IN_A_BLOCK and parts > 1), default=0)
    tile = prod(parts for _, parts in splits[:inside])
    wanted = {"lane": WARP * number(axis.parts(Level.VECTOR)), "warp": tile, "block": tile * _BLOCKS_SHOWN}[colouring]
    return max(min(wanted, number(axis.extent)), 1)


def _at_least(count: float) -> int:
    return 1 << max(ceil(count) - 1, 0).bit_length()


class Grid:
    """The corner of the nest that fits a picture. A cell may stand for many elements, and is then the first of them.

    It has the two axes that threads, or else blocks, share out, with any others at 0. One alone is wrapped into rows.
    """

    def __init__(self, layout: Layout, colouring: str, room: QSize) -> None:
        self.layout, self.axes = layout, _drawn_axes(layout)
        most_rows, most_columns = max(room.height() // _ROW, 1), max(room.width() // _NARROWEST, 1)
        spans, extents = [_span(axis, colouring) for axis in self.axes], [number(axis.extent) for axis in self.axes]
        if len(self.axes) == 1:
            self.columns = min(_at_least(spans[0]), 128, _at_least(most_columns + 1) // 2)
            across = self._stride(self.axes[0], colouring, spans[0] / (self.columns * most_rows))
            self.strides = self.columns * across, across
            self.rows = min(most_rows, ceil(extents[0] / self.strides[0]))
        else:
            down = self._stride(self.axes[0], colouring, spans[0] / most_rows)
            self.strides = down, self._stride(self.axes[1], colouring, spans[1] / most_columns)
            wanted = max(ceil(spans[1] / self.strides[1]), room.width() // _WIDEST)
            self.columns = min(most_columns, wanted, ceil(extents[1] / self.strides[1]))
            self.rows = min(most_rows, ceil(extents[0] / self.strides[0]))
        self.width = min(room.width() / max(self.columns, 1), _WIDEST)
        self.owners = [[self._owner(0, column) for column in range(self.columns)]] * bool(self.rows)
        for row in range(1, self.rows):
            if self.axes[1:] and (start := self._owner(row, 0)):  # two axes have different digits, so theirs add up
                self.owners.append([each and Owner(*map(add, start, each)) for each in self.owners[0]])
            else:
                self.owners.append([self._owner(row, column) for column in range(self.columns)])

    def _stride(self, axis: Axis, colouring: str, wanted: float) -> int:
        """The elements for a cell. It is never so many that a warp or a block would be passed over."""
        corner, stride = {each.name: 0 for each in self.layout.axes}, 1
        while colouring != "lane" and stride < wanted:
            owner = self.layout.owner(corner | {axis.name: stride}, number)
            if owner.block or getattr(owner, colouring):
                break
            stride *= 2
        return stride

    def index(self, row: int, column: int) -> dict[str, int]:
        places = row * self.strides[0], column * self.strides[1]
        return dict(zip((axis.name for axis in self.axes), places if self.axes[1:] else [sum(places)]))

    def _owner(self, row: int, column: int) -> Owner | None:
        index = self.index(row, column)
        if any(index[axis.name] >= number(axis.extent) for axis in self.axes):
            return None
        return self.layout.owner({axis.name: index.get(axis.name, 0) for axis in self.layout.axes}, number)

    def area(self, row: int, column: int, columns: int = 1) -> QRectF:
        return QRectF(_LEFT + column * self.width, _TOP + row * _ROW, columns * self.width - 1, _ROW - 1)


def _drawn_axes(layout: Layout) -> tuple[Axis, ...]:
    def interest(axis: Axis) -> tuple[bool, bool]:
        return number(axis.parts(*_IN_A_BLOCK)) > 1, number(axis.parts(Level.BLOCK_X, Level.BLOCK_Y)) > 1

    long = [axis for axis in layout.axes if number(axis.extent) > 1] or layout.axes[-1:]
    best = sorted(long, key=interest)[-2:]
    return tuple(axis for axis in long if axis in best)


class _Run(NamedTuple):
    """Neighbouring cells that look alike."""

    area: QRectF
    owner: Owner


class LayoutPicture(QWidget):
    pointed = Signal()

    def __init__(self) -> None:
        super().__init__(mouseTracking=True, focusPolicy=Qt.FocusPolicy.StrongFocus, accessibleName="Layout")
        self.grid: Grid | None = None
        self.cell = 0, 0
        self._layout: Layout | None = None
        self._colouring, self._is_pointed_at = COLOURINGS[0], False
        self.setMinimumSize(160, _TOP + 4 * _ROW)
        theme.changed.connect(self.update)

    @property
    def owner(self) -> Owner | None:
        grid, (row, column) = self.grid, self.cell
        return grid.owners[row][column] if grid and grid.rows and grid.columns else None

    def show_layout(self, layout: Layout | None, colouring: str) -> None:
        self._layout, self._colouring, self._is_pointed_at = layout, colouring, False
        room = QSize(self.width() - _LEFT - _EDGE, self.height() - _TOP)
        self.grid, self.cell = Grid(layout, colouring, room) if layout and layout.axes else None, (0, 0)
        self.pointed.emit()
        self.update()

    def description(self) -> str:
        if not (self.grid and (owner := self.owner)):
            return ""
        index = ", ".join(f"{name} {at:,}" for name, at in self.grid.index(*self.cell).items())
        register = owner.register * number(self.grid.layout.parts(Level.VECTOR)) + owner.slot
        thread = f"block {owner.block:,}, thread {owner.thread} (warp {owner.warp}, lane {owner.lane})"
        return f"At {index}: {thread}, register {register}" + f", round {owner.step:,}" * bool(owner.step)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.show_layout(self._layout, self._colouring)

    def point_at(self, row: int, column: int) -> None:
        grid = self.grid
        if grid and 0 <= row < grid.rows and 0 <= column < grid.columns and grid.owners[row][column]:
            self.cell, self._is_pointed_at = (row, column), True
            self.pointed.emit()
            self.update()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self.grid:
            place = event.position() - QPointF(_LEFT, _TOP)
            self.point_at(int(place.y() // _ROW), int(place.x() // self.grid.width))

    def leaveEvent(self, event: object) -> None:
        self._is_pointed_at = False
        self.update()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if step := _STEPS.get(Qt.Key(event.key())):
            self.point_at(self.cell[0] + step[0], self.cell[1] + step[1])
        else:
            super().keyPressEvent(event)

    def _runs(self, grid: Grid) -> Iterator[_Run]:
        def look(owner: Owner | None) -> object:
            if owner is None or self._colouring == "block":
                return owner and owner.block + 1
            return owner._replace(slot=0, thread=owner.thread if self._colouring == "lane" else owner.warp)

        for row, owners in enumerate(grid.owners):
            column = 0
            for _, (first, *more) in groupby(owners, look):
                if first:
                    yield _Run(grid.area(row, column, len(more) + 1), first)
                column += len(more) + 1

    def _colour(self, owner: Owner, pointed: Owner | None) -> QColor:
        colours, is_near = theme.colours, True
        if pointed:
            is_near = owner.block == pointed.block and (self._colouring == "block" or owner.warp == pointed.warp)
        hue = colours.named(_HUES[getattr(owner, self._colouring) % len(_HUES)])
        return mix(colours.panel, hue, 0.5 if is_near else 0.18)

    @guarded
    def paintEvent(self, event: QPaintEvent) -> None:
        colours, grid, pointed = theme.colours, self.grid, self.owner if self._is_pointed_at else None
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), colours.panel)
            if not grid:
                return
            painter.setFont(ui_font(10))
            digit = painter.fontMetrics().horizontalAdvance("0")
            for area, owner in self._runs(grid):
                painter.fillRect(area, self._colour(owner, pointed))
                if len(text := str(getattr(owner, self._colouring))) * digit < area.width():
                    painter.setPen(colours.text)
                    painter.drawText(area, _CENTRED, text)
                if pointed and self._colouring == "lane" and owner[:2] == pointed[:2]:
                    painter.setPen(colours.text)
                    painter.drawRect(area.adjusted(0, 0, -1, -1))
            self._paint_ticks(painter, grid)
            if self.owner:
                painter.fillRect(grid.area(*self.cell).adjusted(0, _ROW - 4, 0, 0), colours.text)

    def _paint_ticks(self, painter: QPainter, grid: Grid) -> None:
        painter.setPen(theme.colours.muted)
        for row in range(0, grid.rows, 1 if grid.rows <= 8 else 4):
            place = QRectF(0, _TOP + row * _ROW, _LEFT - 6, _ROW)
            title = f"{grid.axes[0].name} " if grid.axes[1:] and not row else ""
            painter.drawText(place, Qt.AlignmentFlag.AlignRight | _MIDDLE, f"{title}{row * grid.strides[0]:,}")
        for column in range(0, grid.columns, _at_least(80 / grid.width)):
            title = "" if column else f"{grid.axes[-1].name} "
            painter.drawText(round(_LEFT + column * grid.width), _TOP - 5, f"{title}{column * grid.strides[1]:,}")


class WarpAccesses(QWidget):
    """For each array, the sectors that the warp fetches, filled as far as it uses them, and the depth of each bank."""

    _MOST, _LINE, _BOX = 6, 18, 5

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[tuple[str, Touched | None, bool]] = []
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Fixed)
        theme.changed.connect(self.update)

    def show_warp(self, option: Option | None, owner: Owner | None) -> None:
        rows = {}
        for access, is_shared in option.accesses if option and owner else ():
            found = touched(option.layout, access, owner) if option and owner else None
            text = in_words(access, found, is_shared)
            rows[text] = text, found, is_shared
        self.rows = list(rows.values())[: self._MOST]
        self.setFixedHeight((len(self.rows) + 1) * self._LINE * bool(self.rows))
        self.update()

    @guarded
    def paintEvent(self, event: QPaintEvent) -> None:
        colours, strip = theme.colours, BANKS * self._BOX
        sectors, banks = self.width() - 2 * (strip + _EDGE), self.width() - strip - _EDGE
        with QPainter(self) as painter:
            painter.setFont(ui_font(11))
            painter.setPen(colours.muted)
            titles = [(_EDGE, "One instruction of its warp"), (sectors, "Sectors"), (banks, "Banks")]
            for left, title in titles if any(found for _, found, _ in self.rows) else titles[:1]:
                painter.drawText(QRectF(left, 0, self.width(), self._LINE), _MIDDLE, title)
            painter.setPen(colours.text)
            for row, (text, found, is_shared) in enumerate(self.rows, 1):
                room = (sectors if found else self.width()) - 2 * _EDGE
                shown = painter.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, room)
                painter.drawText(QRectF(_EDGE, row * self._LINE, room, self._LINE), _MIDDLE, shown)
                if found:
                    used = [] if is_shared else [count / SECTOR_BYTES for count in found.sectors.values()][:BANKS]
                    self._paint_bars(painter, sectors, row, used, sum(used) < 0.75 * len(used))
                    depths = [depth / max(*found.banks, 1) for depth in found.banks]
                    self._paint_bars(painter, banks, row, depths, found.conflicts > 0)

    def _paint_bars(self, painter: QPainter, left: int, row: int, shares: list[float], is_bad: bool) -> None:
        colours, height = theme.colours, self._LINE - 5
        for at, share in enumerate(shares):
            box = QRectF(left + at * self._BOX, row * self._LINE + 2, self._BOX - 1, height)
            painter.fillRect(box, colours.border)
            painter.fillRect(box.adjusted(0, height * (1 - share), 0, 0), colours.orange if is_bad else colours.green)
