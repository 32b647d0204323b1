"""An array as a table, with NaN and infinity marked."""

import math
from typing import Any

from PySide6.QtCore import QAbstractTableModel, QModelIndex, Qt
from PySide6.QtWidgets import QHeaderView, QTableView

from ikun.gui.panes.timeline import Index
from ikun.gui.theme import code_font, theme, translucent

_Role = Qt.ItemDataRole
_TOP = QModelIndex()
_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter


class _Cells(QAbstractTableModel):
    cells: Any = None

    def rowCount(self, parent: Index = _TOP) -> int:
        return 0 if self.cells is None else int(self.cells.shape[0])

    def columnCount(self, parent: Index = _TOP) -> int:
        return 0 if self.cells is None else int(self.cells.shape[1])

    def data(self, index: Index, role: int = _Role.DisplayRole) -> Any:
        if role == _Role.TextAlignmentRole:
            return _RIGHT
        if role not in (_Role.DisplayRole, _Role.ToolTipRole, _Role.BackgroundRole):
            return None
        value = self.cells[index.row(), index.column()].item()
        if role == _Role.BackgroundRole:
            flaw = theme.colours.red if math.isnan(value) else theme.colours.orange
            return None if math.isfinite(value) else translucent(flaw, 0.35)
        return f"{value:.5g}" if isinstance(value, float) and role == _Role.DisplayRole else str(value).lower()

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole) -> Any:
        return str(section) if role == _Role.DisplayRole else None


class ValueTable(QTableView):
    def __init__(self) -> None:
        super().__init__()
        self._cells = _Cells(self)
        self.setModel(self._cells)
        self.setFont(code_font(11))
        self.setShowGrid(False)
        self.setStyleSheet(
            "QHeaderView::section, QTableCornerButton::section { border: none; background: transparent; }"
        )
        self.setCornerButtonEnabled(False)
        self.setMinimumSize(60, 40)
        self.verticalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.verticalHeader().setMinimumSectionSize(16)
        self.verticalHeader().setDefaultSectionSize(20)
        self.horizontalHeader().setDefaultAlignment(_RIGHT)
        self.horizontalHeader().setDefaultSectionSize(84)

    def show_cells(self, cells: Any) -> None:
        """The scroll position holds while the shape does."""
        model = self._cells
        self.horizontalHeader().setVisible(cells.shape[1] > 1)
        if model.cells is not None and model.cells.shape == cells.shape:
            model.cells = cells
            self.viewport().update()
        else:
            model.beginResetModel()
            model.cells = cells
            model.endResetModel()
