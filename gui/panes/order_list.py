"""The kernel's inputs, or its outputs, in the order of its signature."""

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QListWidget, QListWidgetItem

from ikun.gui.document import Document
from ikun.gui.widgets import guarded
from ikun.gui.widgets.icons import icon
from ikun.model.editing.interface import names_in_order, set_order

_ROW, _MOST_ROWS = 21, 12
_STEPS: dict[int, int] = {Qt.Key.Key_Up: -1, Qt.Key.Key_Down: 1}


class OrderList(QListWidget):
    def __init__(self, document: Document, kind: str) -> None:
        super().__init__(toolTip="The order in the exported function. Drag a row, or press Alt+Up or Alt+Down")
        self._document, self._kind = document, kind
        self.setDragDropMode(QListWidget.DragDropMode.InternalMove)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setIconSize(QSize(12, 12))
        self.model().rowsMoved.connect(self._store, Qt.ConnectionType.QueuedConnection)

    @property
    def names(self) -> list[str]:
        return [self.item(row).text() for row in range(self.count())]

    def refresh(self) -> None:
        names = names_in_order(self._document.graph, self._kind)
        if names != self.names:
            self.clear()
            for name in names:
                QListWidgetItem(icon("grip-vertical"), name, self).setSizeHint(QSize(0, _ROW))
        self.setFixedHeight(_ROW * min(len(names), _MOST_ROWS) + 2 * bool(names))

    def _store(self) -> None:
        with self._document.edit("Reorder") as edit:
            set_order(edit, self._kind, self.names)

    @guarded
    def keyPressEvent(self, event: QKeyEvent) -> None:
        row, step = self.currentRow(), _STEPS.get(event.key(), 0)
        if not (step and event.modifiers() & Qt.KeyboardModifier.AltModifier):
            super().keyPressEvent(event)
        elif row >= 0 and 0 <= row + step < self.count():
            self.model().moveRow(self.rootIndex(), row, self.rootIndex(), row + step + (step > 0))
