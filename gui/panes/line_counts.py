"""Source with what each line costs beside it."""

from collections.abc import Iterator

from PySide6.QtCore import QPoint, QRectF, Qt
from PySide6.QtGui import QMouseEvent, QPainter, QPaintEvent, QWheelEvent
from PySide6.QtWidgets import QApplication, QWidget

from ikun.gui.panes.code_view import CodeView
from ikun.gui.theme import theme, translucent, ui_font
from ikun.gui.widgets import column, guarded, row
from ikun.runtime.profile.results import KernelProfile, Work
from ikun.runtime.profile.text import LINE_COLUMNS, LINE_HELP, line_cells

_WIDTHS, _HEADING, _GAP = (84, 116, 92), 20, 8
_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
_WELL_USED, _FEW_CONFLICTS = 0.75, 0.1  # of the sectors fetched; for each request


class LineCounts(QWidget):
    def __init__(self) -> None:
        super().__init__(toolTip=LINE_HELP)
        self.view = CodeView("cuda")
        self.view.setToolTip("")
        self.kernel: KernelProfile | None = None
        self.setLayout(layout := column(row(self.view, margins=(0, 0))))
        layout.setContentsMargins(sum(_WIDTHS) + _GAP, _HEADING, 0, 0)
        self.view.updateRequest.connect(lambda *_: self.update(0, 0, self.view.x(), self.height()))
        theme.changed.connect(self.update)

    def show_kernel(self, kernel: KernelProfile | None) -> None:
        self.kernel = kernel
        self.update()

    def rows(self) -> Iterator[tuple[int, QRectF]]:
        """Each line in view, and its part of the margin."""
        top = self.view.viewport().mapTo(self, QPoint()).y()
        for block, area in self.view.blocks_in_view():
            yield block.blockNumber(), QRectF(0, top + area.top(), self.view.x(), area.height())

    @guarded
    def paintEvent(self, event: QPaintEvent) -> None:
        colours, kernel = theme.colours, self.kernel
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), colours.panel)
            painter.fillRect(0, 0, self.width(), _HEADING, colours.window)
            painter.setFont(ui_font(11))
            painter.setPen(colours.muted)
            for title, cell in zip(LINE_COLUMNS, _cells(QRectF(0, 0, self.view.x(), _HEADING))):
                painter.drawText(cell, _RIGHT, title.capitalize())
            if kernel is None:
                return
            painter.setClipRect(0, _HEADING, self.view.x(), self.view.viewport().height())
            painter.setOpacity(0.45 if self.view.is_stale else 1)
            most = max(work.instructions for work in kernel.lines.values())
            for line, area in self.rows():
                if work := kernel.lines.get(line):
                    bar = QRectF(0, area.top() + 1, _WIDTHS[0] * work.instructions / most, area.height() - 2)
                    painter.fillRect(bar, translucent(colours.violet, 0.3))
                    for text, cell, is_bad in zip(line_cells(work, kernel), _cells(area), _faults(work)):
                        painter.setPen(colours.orange if is_bad else colours.text)
                        painter.drawText(cell, _RIGHT, text)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        for line, area in self.rows():
            if area.contains(event.position()):
                self.view.line_picked.emit(line)
                return

    def wheelEvent(self, event: QWheelEvent) -> None:
        QApplication.sendEvent(self.view.verticalScrollBar(), event)
        event.accept()


def _cells(area: QRectF) -> Iterator[QRectF]:
    for number, width in enumerate(_WIDTHS):
        yield QRectF(sum(_WIDTHS[:number]), area.top(), width - 4, area.height())


def _faults(work: Work) -> tuple[bool, bool, bool]:
    wastes_sectors = work.sectors_used < _WELL_USED * work.sectors_fetched
    return False, wastes_sectors, work.bank_conflicts > _FEW_CONFLICTS * work.shared_requests
