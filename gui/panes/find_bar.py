"""Search in one or more code views."""

from collections.abc import Callable, Sequence

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeyEvent, QTextCursor
from PySide6.QtWidgets import QLineEdit, QTextEdit, QWidget

from ikun.gui.panes.code_view import CodeView
from ikun.gui.theme import theme, translucent
from ikun.gui.widgets import label, row, tool_button

_MOST_MATCHES = 2000


class FindBar(QWidget):
    def __init__(self, views: Callable[[], Sequence[CodeView]]) -> None:
        super().__init__()
        self._views = views
        self._matches: list[tuple[CodeView, QTextCursor]] = []
        self._current = 0
        self.field = QLineEdit(placeholderText="Find")
        self.count = label(muted=True)
        self.field.textChanged.connect(lambda: self.search(jump=True))
        previous = tool_button("chevron-up", "Previous match", lambda: self.step(-1))
        following = tool_button("chevron-down", "Next match", lambda: self.step(1))
        self.setLayout(row(self.field, self.count, previous, following, tool_button("x", "Close", self.dismiss), gap=4))
        self.hide()

    def open(self) -> None:
        selected = next((text for view in self._views() if (text := view.textCursor().selectedText())), "")
        self.show()
        self.field.setText(selected[:80] or self.field.text())
        self.field.selectAll()
        self.field.setFocus()
        self.search()

    def dismiss(self) -> None:
        self.hide()
        self.search()
        self._views()[0].setFocus()

    def search(self, jump: bool = False) -> None:
        """Call it again when the text has changed."""
        word = "" if self.isHidden() else self.field.text()
        if not word and not self._matches:
            self.count.clear()
            return
        self._matches = []
        for view in self._views():
            found = view.document().find(word)
            while not found.isNull() and len(self._matches) < _MOST_MATCHES:
                self._matches.append((view, found))
                found = view.document().find(word, found)
        below = (at for at, (view, found) in enumerate(self._matches) if found.blockNumber() >= view.top_line)
        self._current = next(below, 0)
        self._mark(jump)

    def step(self, by: int) -> None:
        self._current = (self._current + by) % max(len(self._matches), 1)
        self._mark(jump=True)

    def _mark(self, jump: bool) -> None:
        marks: dict[CodeView, list[QTextEdit.ExtraSelection]] = {view: [] for view in self._views()}
        for number, (view, found) in enumerate(self._matches):
            mark = QTextEdit.ExtraSelection()
            mark.cursor = found
            mark.format.setBackground(translucent(theme.colours.yellow, 0.55 if number == self._current else 0.2))
            marks.setdefault(view, []).append(mark)
        for view, some in marks.items():
            view.setExtraSelections(some)
        self.count.setText(f"{self._current + 1} of {len(self._matches)}" if self._matches else "No match")
        if jump and self._matches:
            view, found = self._matches[self._current]
            view.unfold_at(found.blockNumber())
            caret = QTextCursor(found)
            caret.clearSelection()
            view.setTextCursor(caret)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self.step(-1 if event.modifiers() & Qt.KeyboardModifier.ShiftModifier else 1)
        elif event.key() == Qt.Key.Key_Escape:
            self.dismiss()
        else:
            super().keyPressEvent(event)
