"""The passes in order: as a strip to scrub along, and as a list with a switch for each."""

from collections.abc import Sequence

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QPointF, QRectF, QSize, Qt, Signal
from PySide6.QtGui import QKeyEvent, QMouseEvent, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QAbstractSlider, QListWidget, QSizePolicy, QStyledItemDelegate, QStyleOptionViewItem

from ikun.gui.theme import mix, theme, ui_font
from ikun.gui.widgets import as_html, guarded
from ikun.gui.widgets.icons import draw_icon
from ikun.lowering.explain.stages import Summary
from ikun.lowering.explain.units import in_seconds
from ikun.runtime.stepcheck import Verdict

_ROW_HEIGHT, _SWITCH_WIDTH, _END = 21, 24, 8
Index = QModelIndex | QPersistentModelIndex


class Scrubber(QAbstractSlider):
    """A dot for each pass: filled if it changed the program, and violet once there are kernels."""

    def __init__(self) -> None:
        super().__init__(orientation=Qt.Orientation.Horizontal, pageStep=1, accessibleName="Step")
        self._steps: Sequence[Summary] = ()
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Preferred)
        self.setMinimumSize(40, 20)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setMouseTracking(True)

    def show_steps(self, steps: Sequence[Summary]) -> None:
        self._steps = steps
        if steps:
            self.setMaximum(len(steps) - 1)
        self.update()

    def place(self, position: int) -> QPointF:
        return QPointF(_END + (self.width() - 2 * _END) * position / max(self.maximum(), 1), self.height() / 2)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self.mouseMoveEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self._steps:
            nearest = min(range(len(self._steps)), key=lambda at: abs(self.place(at).x() - event.position().x()))
            self.setToolTip(self._steps[nearest].name)
            if event.buttons() & Qt.MouseButton.LeftButton:
                self.setValue(nearest)

    @guarded
    def paintEvent(self, event: QPaintEvent) -> None:
        colours, here = theme.colours, self.place(self.value())
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QPen(colours.border, 2))
            painter.drawLine(self.place(0), self.place(max(self.maximum(), 1)))
            painter.setPen(QPen(mix(colours.border, colours.accent, 0.55), 2))
            painter.drawLine(self.place(0), here)
            painter.setPen(Qt.PenStyle.NoPen)
            for position, step in enumerate(self._steps):
                tint = colours.violet if step.has_kernels else colours.accent
                painter.setBrush(colours.yellow if step.skipped else tint if step.changed else colours.border)
                radius = 2.8 if step.changed or step.skipped else 2
                painter.drawEllipse(self.place(position), radius, radius)
            if self._steps:
                painter.setPen(QPen(colours.text if self.hasFocus() else colours.accent, 2))
                painter.setBrush(colours.window)
                painter.drawEllipse(here, 5, 5)


class PassList(QListWidget):
    switched = Signal(str, bool)

    def __init__(self) -> None:
        super().__init__()
        self.steps: Sequence[Summary] = ()
        self.skipped: frozenset[str] = frozenset()
        self.verdicts: dict[str, Verdict] = {}
        self.setItemDelegate(_Row(self))
        self.setUniformItemSizes(True)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setMinimumSize(90, 30)
        self.setAccessibleName("Passes")

    def show_steps(self, steps: Sequence[Summary]) -> None:
        self.steps = steps
        if self.count() != len(steps):
            self.clear()
            self.addItems([step.name for step in steps])
        for position, step in enumerate(steps):
            switch = "\nThe box, or Space, switches it off and on." if step.optional else ""
            self.item(position).setToolTip(
                as_html(f"{step.summary}\n{step.effect}, {in_seconds(step.seconds)}{switch}")
            )
        self.viewport().update()

    def _switch(self, position: int) -> None:
        if 0 <= position < len(self.steps) and (step := self.steps[position]).optional:
            self.switched.emit(step.name, step.name in self.skipped)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if event.button() == Qt.MouseButton.LeftButton and event.position().x() < _SWITCH_WIDTH:
            self._switch(self.indexAt(event.position().toPoint()).row())
        super().mousePressEvent(event)

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self.mousePressEvent(event)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() == Qt.Key.Key_Space:
            self._switch(self.currentRow())
        else:
            super().keyPressEvent(event)


class _Row(QStyledItemDelegate):
    def __init__(self, passes: PassList) -> None:
        super().__init__(passes)
        self._passes = passes

    def sizeHint(self, option: QStyleOptionViewItem, index: Index) -> QSize:
        return QSize(80, _ROW_HEIGHT)

    @guarded
    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        passes, colours, area = self._passes, theme.colours, QRectF(option.rect)
        step, left, middle = passes.steps[index.row()], area.left(), area.center().y()
        is_off, is_current = step.name in passes.skipped, index.row() == passes.currentRow()
        faint = mix(colours.panel, colours.muted, 1.0 if is_current else 0.8)
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        if is_current:
            painter.fillRect(area, colours.selection)
        if step.optional:
            painter.setPen(colours.yellow if is_off else mix(colours.panel, colours.muted, 0.55))
            painter.drawRoundedRect(QRectF(left + 6.5, middle - 6, 12, 12), 3, 3)
            if not is_off:
                draw_icon(
                    painter, "check", QRectF(left + 7.5, middle - 5, 10, 10), colours.text if step.changed else faint
                )
        else:
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(faint)
            painter.drawEllipse(QPointF(left + 12.5, middle), 2, 2)

        text = area.adjusted(_SWITCH_WIDTH + 1, 0, -6, 0)
        if (verdict := passes.verdicts.get(step.name)) and verdict.was_run:
            symbol, tint = ("circle-check", colours.green) if verdict.ok else ("circle-alert", colours.red)
            draw_icon(painter, symbol, QRectF(text.right() - 12, middle - 6, 12, 12), tint)
            text.setRight(text.right() - 17)
        painter.setFont(ui_font(11))
        count = sum(step.rules.values())
        for note, tint in (
            ("off" if is_off else f"{count:,}" if count else "", faint),
            ("●" if step.remarks else "", colours.yellow),
        ):
            if note:
                painter.setPen(colours.yellow if is_off else tint)
                painter.drawText(text, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter, note)
                text.setRight(text.right() - painter.fontMetrics().horizontalAdvance(note) - 4)
        painter.setFont(ui_font())
        painter.setPen(colours.text if step.changed and not is_off else faint)
        name = painter.fontMetrics().elidedText(step.name, Qt.TextElideMode.ElideRight, int(text.width()))
        painter.drawText(text, Qt.AlignmentFlag.AlignVCenter, name)
        painter.restore()
