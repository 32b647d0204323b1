"""Edits a Formula's text, with highlighting, completion and errors underlined. The graph follows as one types."""

import re
from collections.abc import Collection

from PySide6.QtCore import QEvent, QStringListModel, Qt, QTimer, Signal
from PySide6.QtGui import QFocusEvent, QKeyEvent, QSyntaxHighlighter, QTextCursor
from PySide6.QtWidgets import QCompleter, QListView, QPlainTextEdit, QTextEdit, QWidget

from ikun.gui.document import Document
from ikun.gui.theme import code_font, theme
from ikun.gui.widgets import guarded
from ikun.gui.widgets.syntax import fault_format, formula_formats, qt_length
from ikun.model.document.graph import Node
from ikun.model.editing.catalogue import import_calls, wire_names
from ikun.model.editing.completion import completions
from ikun.model.editing.edit import text_of
from ikun.model.editing.settings import follow_text, syntax_fault

_ENTER = (Qt.Key.Key_Return, Qt.Key.Key_Enter)


class _Highlighter(QSyntaxHighlighter):
    def highlightBlock(self, text: str) -> None:
        for start, length, style in formula_formats(text):
            self.setFormat(start, length, style)


class FormulaEditor(QPlainTextEdit):
    """Enter finishes, Shift+Enter starts a line, Tab completes, and Esc brings the old text back."""

    finished = Signal()

    def __init__(self, document: Document, id: str, parent: QWidget | None = None) -> None:
        super().__init__(parent)
        self._document, self._id = document, id
        self._start: Node | None = None  # the node before this spell of typing, which is one undo step
        self._spell = object()
        self.setProperty("field", True)
        self.setFont(code_font(11))
        self.setTabChangesFocus(True)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.document().setDocumentMargin(1)
        self.setPlainText(self._stored())
        self._highlighter = _Highlighter(self.document())
        self._popup = QListView(objectName="completions")
        self._names = QStringListModel(self)
        self.completer = QCompleter(self._names, self)
        self.completer.setWidget(self)
        self.completer.setPopup(self._popup)
        self.completer.activated.connect(self._complete)
        self._pause = QTimer(self, singleShot=True, interval=200)
        self._pause.timeout.connect(self._store_draft)
        self.document().contentsChange.connect(self._typed)
        document.analysed.connect(self._underline)
        document.meaning_changed.connect(self._follow)
        theme.changed.connect(self._highlighter.rehighlight)
        self._underline()

    @property
    def is_alive(self) -> bool:
        return self._id in self._document.graph

    def _stored(self) -> str:
        return text_of(self._document.graph[self._id], "text") if self.is_alive else ""

    def _follow(self) -> None:
        if self._start is None and self._stored() != self.toPlainText():
            self.setPlainText(self._stored())

    def _typed(self) -> None:
        if self._start is None and self.is_alive and self._stored() != self.toPlainText():
            self._start, self._spell = self._document.graph[self._id], object()
        if self._start:
            self._pause.start()

    def _store_draft(self) -> None:
        """Wires stay until the text is finished, since a name may be gone for just a moment."""
        if self.is_alive:
            self._store(self._document.graph[self._id].with_data(text=self.toPlainText()), is_draft=True)
        self._underline()

    def _store(self, node: Node, is_draft: bool, old_names: Collection[str] = ()) -> None:
        with self._document.edit("Edit Formula", self._spell) as edit:
            edit.is_draft = is_draft
            edit.put(node)
            if not is_draft:
                import_calls(edit, node.id)
                wire_names(edit, node.id, but=old_names)

    def finish(self, keep: bool = True) -> None:
        self._pause.stop()
        start, self._start = self._start, None
        if start and self.is_alive:
            node = self._document.graph[self._id].with_data(text=self.toPlainText() if keep else start.data.get("text"))
            self._store(follow_text(start, node) if keep else node, not keep, [port.name for port in start.ports])
            self._follow()
        self.finished.emit()

    def _underline(self) -> None:
        text = self.toPlainText()
        spans = [
            problem.span for problem in self._document.problems_on(self._id) if problem.span and text == self._stored()
        ]
        if not spans and (fault := syntax_fault(text)):
            spans = [fault.span or (0, len(text))]
        marks = []
        for start, end in spans:
            start, cursor = max(0, min(start, len(text) - 1)), QTextCursor(self.document())
            cursor.setPosition(qt_length(text[:start]))
            cursor.setPosition(qt_length(text[: max(end, start + 1)]), QTextCursor.MoveMode.KeepAnchor)
            marks.append(mark := QTextEdit.ExtraSelection())
            mark.cursor, mark.format = cursor, fault_format()
        self.setExtraSelections(marks)

    def _typed_so_far(self) -> tuple[str, str]:
        """The word that ends at the cursor, and the text before that."""
        cursor = self.textCursor()
        cursor.movePosition(QTextCursor.MoveOperation.Start, QTextCursor.MoveMode.KeepAnchor)
        before = cursor.selection().toPlainText()
        found = re.search(r"\b[^\W\d]\w*$", before[-80:])
        word = found[0] if found else ""
        return word, before.removesuffix(word)

    def _offer(self) -> None:
        (word, before), popup = self._typed_so_far(), self._popup
        follows_dot = bool(re.search(r"(?:[^\W\d]\w*|[)\]])\.$", before[-80:]))
        if (word and not popup.isVisible()) or (follows_dot and not word):
            self._names.setStringList(completions(self._document.graph, self.toPlainText(), before, word))
        self.completer.setCompletionPrefix(word)
        is_too_short = len(word) < 2 and not follows_dot
        if is_too_short or word in self._names.stringList() or not self.completer.completionCount():
            popup.hide()
        else:
            area = self.cursorRect()
            area.setWidth(180)
            popup.setFont(code_font(11))
            self.completer.complete(area)

    def _complete(self, name: str) -> None:
        self.insertPlainText(name[len(self._typed_so_far()[0]) :])

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QKeyEvent):
            if event.type() == QEvent.Type.ShortcutOverride and event.key() == Qt.Key.Key_Escape:
                event.accept()
                return True
            popup = self._popup
            if event.type() == QEvent.Type.KeyPress and event.key() == Qt.Key.Key_Tab and popup.isVisible():
                self._complete(popup.currentIndex().data() or self.completer.currentCompletion())
                popup.hide()
                return True
        return super().event(event)

    @guarded
    def keyPressEvent(self, event: QKeyEvent) -> None:
        popup = self._popup
        is_choosing = event.key() == Qt.Key.Key_Escape or (event.key() in _ENTER and popup.currentIndex().isValid())
        if popup.isVisible() and is_choosing:
            event.ignore()  # the completer takes it
        elif event.key() in _ENTER and event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self.insertPlainText("\n")
        elif event.key() in (*_ENTER, Qt.Key.Key_Escape):
            popup.hide()
            self.finish(keep=event.key() != Qt.Key.Key_Escape)
        else:
            super().keyPressEvent(event)
            if event.text():
                self._offer()

    @guarded
    def focusOutEvent(self, event: QFocusEvent) -> None:
        super().focusOutEvent(event)
        if event.reason() not in (Qt.FocusReason.PopupFocusReason, Qt.FocusReason.ActiveWindowFocusReason):
            self.finish()
