"""The calls of Check All, and a picture of where an output is wrong."""

from PySide6.QtCore import QRectF, QSize, Qt, Signal
from PySide6.QtGui import QImage, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QHeaderView, QTreeWidgetItem, QWidget

from ikun.gui.theme import mix, theme, ui_font
from ikun.gui.widgets import Table, guarded
from ikun.gui.widgets.icons import icon
from ikun.runtime.checking.results import Call, Check, Outcome

VERDICT_ICONS = {True: ("circle-check", "green"), False: ("circle-alert", "red"), None: ("equal", "muted")}


class CheckTable(Table):
    outcome_chosen = Signal(Outcome)

    def __init__(self) -> None:
        super().__init__(["Sizes", "Entry points", "Result"], most_rows=60, wide=2)
        self._calls: dict[QTreeWidgetItem, Call] = {}
        self.setAccessibleName("Calls")
        for number in (0, 1):
            self.header().setSectionResizeMode(number, QHeaderView.ResizeMode.Interactive)
        self.currentItemChanged.connect(self._choose)

    def show_check(self, check: Check, is_over: bool) -> None:
        """What needs attention comes first: calls that differ, then the entry points that none checked."""
        self._calls = {}
        self.clear()
        wrong = [call for call in check.calls if call.agrees is False]
        self._add_calls(wrong)
        for entry, why in check.unchecked.items() if is_over else ():
            self.add_row(["not checked", entry, why]).setIcon(0, icon("triangle-alert", "yellow"))
        self._add_calls([call for call in check.calls if call.agrees is not False])
        self.show()
        if is_over and wrong:
            self.setCurrentItem(next(iter(self._calls)))

    def _add_calls(self, calls: list[Call]) -> None:
        for call in calls:
            item = self.add_row([call.sizes, ", ".join(call.entries) or "–", call.message])
            item.setIcon(0, icon(*VERDICT_ICONS[call.agrees]))
            self._calls[item] = call

    def resizeEvent(self, event: QResizeEvent) -> None:
        for number in (0, 1):
            self.header().resizeSection(number, self.width() * 3 // 10)  # the result takes the rest
        super().resizeEvent(event)

    def _choose(self, item: QTreeWidgetItem | None) -> None:
        self.outcome_chosen.emit(self._calls[item].telling if item in self._calls else Outcome("", "", "", None, ""))


class MaskView(QWidget):
    """An output as a grid, red where it is wrong. It is hidden while there is none to show."""

    def __init__(self) -> None:
        super().__init__(toolTip="Red where the output is wrong. Its last axis runs across, and the others down")
        self.outcome: Outcome | None = None
        self.setFixedWidth(170)
        self.hide()

    def show_outcome(self, outcome: Outcome | None) -> None:
        self.outcome = outcome
        self.setVisible(bool(outcome and outcome.mask))
        self.update()

    def minimumSizeHint(self) -> QSize:
        return QSize(60, 50)

    @guarded
    def paintEvent(self, event: QPaintEvent) -> None:
        if self.outcome and (mask := self.outcome.mask):
            colours, image = (
                theme.colours,
                QImage(mask.cells, mask.width, mask.height, mask.width, QImage.Format.Format_Indexed8),
            )
            image.setColorTable([mix(colours.panel, colours.green, 0.22).rgb(), colours.red.rgb()])
            area = QRectF(
                8, 24, self.width() - 16, min(self.height() - 32, 28 if mask.height == 1 else self.width() - 16)
            )
            with QPainter(self) as painter:
                painter.drawImage(area, image)
                painter.setPen(colours.muted)
                painter.setFont(ui_font(11))
                caption = f"{self.outcome.name}: {self.outcome.type}"
                painter.drawText(QRectF(8, 4, area.width(), 18), Qt.AlignmentFlag.AlignVCenter, caption)
