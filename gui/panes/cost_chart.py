"""The cost after each step: a row of bars for each measure."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from PySide6.QtCore import QRectF, Qt, Signal
from PySide6.QtGui import QMouseEvent, QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from ikun.gui.theme import mix, theme, ui_font
from ikun.gui.widgets import as_html, guarded
from ikun.lowering.explain.cost import Cost
from ikun.lowering.explain.stages import Summary
from ikun.lowering.explain.units import in_bytes, in_count

_LABEL_WIDTH, _EDGE, _FOOTER = 128, 8, 18


class Measure(NamedTuple):
    title: str
    of: Callable[[Cost], int]
    text: Callable[[float], str]
    lighter: Callable[[Cost], int] = lambda _: 0  # the part of the bar that is drawn pale
    is_of_kernels: bool = True  # whether it is also counted once there are kernels


MEASURES = (
    Measure("Launches", lambda cost: cost.launches, in_count),
    Measure("Bytes moved", lambda cost: cost.bytes, in_bytes),
    Measure(
        "Operations", lambda cost: cost.operations + cost.addressing, in_count, lambda cost: cost.addressing, False
    ),
    Measure("Scratch memory", lambda cost: cost.scratch, in_bytes),
)


class CostChart(QWidget):
    step_picked = Signal(int)

    def __init__(self) -> None:
        super().__init__()
        self.costs: Sequence[Cost] = ()
        self.position = 0
        self._steps: Sequence[Summary] = ()
        self._caption = ""
        self.setMouseTracking(True)
        theme.changed.connect(self.update)

    def show_costs(self, steps: Sequence[Summary], costs: Sequence[Cost], sizes: Mapping[str, int]) -> None:
        self._steps, self.costs = steps, costs
        at = ", ".join(f"{name} = {size:,}" for name, size in sizes.items())
        guess = " A count that depends on the data is guessed." if any(cost.guessed for cost in costs) else ""
        self._caption = f"Estimated{at and ' at '}{at}.{guess} Pale: work on indices."
        self.update()

    def show_failure(self, message: str) -> None:
        self.costs, self._caption = (), message
        self.update()

    def set_position(self, position: int) -> None:
        self.position = position
        self.update()

    def _slot(self, position: int) -> QRectF:
        width = (self.width() - _LABEL_WIDTH - _EDGE) / len(self.costs)
        return QRectF(_LABEL_WIDTH + position * width, 0, width, self.height() - _FOOTER)

    @guarded
    def paintEvent(self, event: QPaintEvent) -> None:
        colours, height = theme.colours, (self.height() - _FOOTER - 4) / len(MEASURES)
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), colours.panel)
            painter.setPen(colours.muted)
            painter.setFont(ui_font(11))
            caption = painter.fontMetrics().elidedText(
                self._caption, Qt.TextElideMode.ElideRight, self.width() - 2 * _EDGE
            )
            painter.drawText(_EDGE, self.height() - 5, caption)
            if self.position < len(self.costs):
                painter.fillRect(self._slot(self.position), mix(colours.panel, colours.selection, 0.7))
                for number, measure in enumerate(MEASURES):
                    self._paint_row(
                        painter, measure, QRectF(_EDGE, 4 + number * height, self.width() - 2 * _EDGE, height)
                    )

    def _paint_row(self, painter: QPainter, measure: Measure, area: QRectF) -> None:
        colours, values = theme.colours, [measure.of(cost) for cost in self.costs]
        now, before, middle = values[self.position], values[max(self.position - 1, 0)], area.center().y()
        painter.setFont(ui_font(11))
        painter.setPen(colours.muted)
        painter.drawText(_EDGE, round(middle - 3), measure.title)
        is_counted = measure.is_of_kernels or not self._steps[self.position].has_kernels
        if is_counted and now != before:
            painter.setPen(colours.green if now < before else colours.orange)
            right = QRectF(_EDGE, middle - 1, _LABEL_WIDTH - 2 * _EDGE, 16)
            painter.drawText(right, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter, _change(before, now))
        painter.setFont(ui_font(13, bold=True))
        painter.setPen(colours.text)
        painter.drawText(_EDGE, round(middle + 12), measure.text(now) if is_counted else "See Profile")

        floor, scale = round(area.bottom() - 3), (area.height() - 9) / max(*values, 1)
        painter.fillRect(QRectF(_LABEL_WIDTH, floor, area.right() - _LABEL_WIDTH, 1), colours.border)
        for position, (value, cost, step) in enumerate(zip(values, self.costs, self._steps)):
            slot, tint = self._slot(position), colours.violet if step.has_kernels else colours.accent
            strength = 1.0 if position == self.position else 0.7
            for amount, share in ((value, 0.35), (value - measure.lighter(cost), strength)):
                tall = max(round(amount * scale), amount > 0)
                bar = QRectF(slot.left() + 1, floor - tall, max(slot.width() - 2, 1), tall)
                painter.fillRect(bar, mix(colours.panel, tint, share))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self.mouseMoveEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self.setToolTip(as_html(self._caption))
        for position, (step, cost) in enumerate(zip(self._steps, self.costs)):
            if self._slot(position).contains(event.position()):
                measures = (each for each in MEASURES if each.is_of_kernels or not step.has_kernels)
                figures = (f"{measure.title}: {measure.text(measure.of(cost))}" for measure in measures)
                self.setToolTip("\n".join([f"After {step.name}", *figures]))
                if event.buttons() & Qt.MouseButton.LeftButton:
                    self.step_picked.emit(position)


def _change(before: int, now: int) -> str:
    if not before:
        return "new"
    return f"× {in_count(now / before)}" if now >= 2 * before else f"{now / before - 1:+.0%}".replace("-", "−")
