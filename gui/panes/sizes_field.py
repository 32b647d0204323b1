"""A field for sizes other than the samples'. Each document has its own, and they are not saved."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QLineEdit

from ikun.gui.document import Document
from ikun.gui.live import Live
from ikun.model.errors import RunError
from ikun.runtime.profile.text import as_typed, named_number


class SizesField(QLineEdit):
    changed = Signal()
    refused = Signal(str)

    def __init__(self, live: Live) -> None:
        super().__init__(toolTip="Sizes and scalar inputs, as in r=16384 c=4096", accessibleName="Sizes")
        self._live, self._was_refused = live, False
        self._typed: WeakKeyDictionary[Document, dict[str, float]] = WeakKeyDictionary()
        self.editingFinished.connect(self._take)
        live.document_changed.connect(lambda: self.setText(as_typed(self.values)))

    @property
    def values(self) -> dict[str, float]:
        return self._typed.get(self._live.document, {})

    def show_used(self, sizes: Mapping[str, float]) -> None:
        self.setPlaceholderText(as_typed(sizes))

    def _take(self) -> None:
        try:
            values = dict(map(named_number, self.text().replace(", ", " ").split()))
        except RunError as error:
            self._was_refused = True
            self.refused.emit(str(error))
            return
        if values != self.values or self._was_refused:
            self._typed[self._live.document], self._was_refused = values, False
            self.changed.emit()
