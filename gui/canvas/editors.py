"""Typing on the canvas. An editor lies over its field only while it is in use: nodes hold no widgets."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from PySide6.QtCore import QEvent, QObject, QRect, QRectF, Qt, Signal
from PySide6.QtGui import QFocusEvent, QKeyEvent
from PySide6.QtWidgets import QCompleter, QLineEdit, QMenu, QPlainTextEdit, QWidget

from ikun.gui.canvas.boxes import Box
from ikun.gui.canvas.node_painter import field_rect
from ikun.gui.canvas.style import qrect
from ikun.gui.canvas.view import GraphView
from ikun.gui.theme import code_font
from ikun.gui.widgets import guarded
from ikun.gui.widgets.formula_editor import FormulaEditor
from ikun.model.document.graph import Graph
from ikun.model.editing import groups
from ikun.model.editing.definitions import Definitions
from ikun.model.editing.edit import Edit, text_of
from ikun.model.editing.faces import CODE_COLUMNS, HEADER, NAMED_BY, Role, Row, takes_text
from ikun.model.editing.frames import Frame, put_frame
from ikun.model.editing.settings import set_setting, type_setting
from ikun.model.editing.wiring import settle, type_into_port
from ikun.model.errors import GraphError
from ikun.model.language.kinds import Form
from ikun.model.operators import OPERATORS

Store = Callable[[Edit, str], object]
_LEGIBLE_ZOOM = 0.9  # an editor is never smaller than at this zoom


def is_editable(row: Row) -> bool:
    return row.setting is not None or takes_text(row)


class Editors(QObject):
    """Enter or a click elsewhere keeps what was typed, Esc drops it, and Tab goes on to the node's next field."""

    typed = Signal()  # `draft` has changed

    def __init__(self, view: GraphView) -> None:
        super().__init__(view)
        self._view, self._document = view, view.document
        self.widget: QLineEdit | QPlainTextEdit | None = None
        self._area = QRectF()
        self._store: Store | None = None
        self._title = ""  # of the undo step
        self._go_on: Callable[[int], object] | None = None
        self._text = ""
        view.view_changed.connect(self._place)
        view.document.level_changed.connect(self._drop)
        view.document.edited.connect(self._follow_edit)

    def edit_title(self, box: Box) -> None:
        """Renames an input, an output, a group or a Module, changes an operator, and labels any other node."""
        id, key = box.id, NAMED_BY.get(box.node.kind, "label")
        module = Definitions(self._document.graph).group_of(box.node)
        if (
            (level := self._document.level)
            and key == "name"
            and id in (level, *self._document.graph[level].sources("items")[:1])
        ):
            module = level
        text = text_of(self._document.graph[module], "name") if module else text_of(box.node, key)

        def store(edit: Edit, text: str) -> None:
            if module:
                groups.rename(edit, module, text.strip() or text_of(edit.graph[module], "name"))
            elif key == "label":
                set_setting(edit, id, key, text.strip() or None)
            else:
                type_setting(edit, id, key, text)

        line = QLineEdit(text, placeholderText=key)
        if box.node.kind == "Extension":
            line.setCompleter(completer := QCompleter(sorted(OPERATORS), line))
            completer.activated.connect(self.finish, Qt.ConnectionType.QueuedConnection)
        self._open(line, QRectF(box.rect.left + 22, box.rect.top + 2, box.face.width - 25, HEADER - 4), "Rename", store)
        self._go_on = partial(self._step, id, -1)

    def edit_row(self, box: Box, row: Row) -> None:
        id, setting, port = box.id, row.setting, row.port
        area = field_rect(box.face, row).translated(box.rect.left, box.rect.top)
        if port:
            line = QLineEdit(row.text)
            self._open(
                line,
                area,
                f"Set {row.label}",
                lambda e, text: type_into_port(e, row.owner, port.name, row.position, text),
            )
        elif setting is None:
            return
        elif setting.form == Form.BOOLEAN:
            self._choose(id, setting.name, "false" if row.text == "true" else "true")
        elif setting.form == Form.CHOICE:
            menu = QMenu(self._view)
            menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
            for choice in setting.choices:
                menu.addAction(choice, partial(self._choose, id, setting.name, choice))
            menu.popup(self._view.mapToGlobal(self._view.mapFromScene(area.bottomLeft())))
        elif row.role is Role.CODE:
            self._open(editor := FormulaEditor(self._document, id), area)
            editor.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
            editor.finished.connect(self._drop)
        else:
            self._open(
                QLineEdit(row.text), area, f"Set {setting.name}", lambda e, t: type_setting(e, id, setting.name, t)
            )
        self._go_on = partial(self._step, id, box.face.rows.index(row))

    def edit_first(self, box: Box) -> None:
        rows = [row for row in box.face.rows if is_editable(row)]
        if rows and box.node.kind not in ("Symbol", "Export"):
            self.edit_row(box, next((row for row in rows if not row.setting or not row.setting.optional), rows[0]))
        else:
            self.edit_title(box)

    def edit_frame(self, frame: Frame) -> None:
        editor = QPlainTextEdit(frame.text)
        editor.setProperty("field", True)
        editor.setPlaceholderText("A title, then Shift+Enter and a comment")
        area = qrect(frame.rect).adjusted(6, 5, -6, 0)
        area.setHeight(90)
        self._open(editor, area, "Edit Frame", lambda edit, text: put_frame(edit, replace(frame, text=text.strip())))

    def _choose(self, id: str, name: str, text: str) -> None:
        with self._document.edit(f"Set {name}") as edit:
            type_setting(edit, id, name, text)

    def _step(self, id: str, number: int, step: int) -> None:
        if box := self._view.drawing.boxes.get(id):
            rows = box.face.rows[number + 1 :] if step > 0 else box.face.rows[: max(number, 0)][::-1]
            typed = (row for row in rows if is_editable(row) and not (row.setting and row.setting.form == Form.BOOLEAN))
            if row := next(typed, None):
                self.edit_row(box, row)

    def _open(
        self, widget: QLineEdit | QPlainTextEdit, area: QRectF, title: str = "", store: Store | None = None
    ) -> None:
        self.finish()
        self._view.ensureVisible(area, 10, 10)
        self.widget, self._area, self._title, self._store, self._go_on = widget, area, title, store, None
        self._text = self._typed()
        widget.setParent(self._view)
        widget.setStyleSheet("padding: 0 2px;")
        widget.setAttribute(Qt.WidgetAttribute.WA_NoMousePropagation)
        widget.textChanged.connect(self._place)
        if store:
            widget.installEventFilter(self)
            widget.textChanged.connect(self.typed)
        self._place()
        widget.show()
        widget.setFocus()
        widget.selectAll()

    def _typed(self) -> str:
        widget = self.widget
        return widget.text() if isinstance(widget, QLineEdit) else widget.toPlainText() if widget else ""

    def _place(self) -> None:
        """Over its field, and as large as its text needs."""
        if widget := self.widget:
            zoom = max(self._view.zoom, _LEGIBLE_ZOOM)
            widget.setFont(code_font(round(11.5 * zoom)))
            metrics, lines = widget.fontMetrics(), self._typed().split("\n")
            if isinstance(widget, FormulaEditor):
                lines = [line[:CODE_COLUMNS] for line in lines for _ in range(1 + len(line) // (CODE_COLUMNS - 6))]
            width = max(self._area.width() * zoom, max(map(metrics.horizontalAdvance, lines)) + 26)
            height = max(self._area.height() * zoom, metrics.lineSpacing() * len(lines) + (8 if len(lines) > 1 else 5))
            area = QRect(self._view.mapFromScene(self._area.topLeft()), QRectF(0, 0, width, height).toRect().size())
            widget.setGeometry(area & self._view.rect() if self._view.rect().contains(area.topLeft()) else area)

    def _follow_edit(self) -> None:
        if not isinstance(self.widget, FormulaEditor) or not self.widget.is_alive:
            self._drop()  # what it was editing may be gone

    def finish(self) -> None:
        """Keeps what was typed."""
        if isinstance(self.widget, FormulaEditor):
            self.widget.finish()
        elif self.widget and self._store:
            text, store = self._typed(), self._store
            self._drop()
            if text != self._text:
                with self._document.edit(self._title) as edit:
                    store(edit, text)

    def draft(self) -> Graph | None:
        """A copy of the graph with what is being typed, if that would change it."""
        if self.widget and self._store and self._typed() != self._text:
            with suppress(GraphError):
                self._store(edit := Edit(self._document.graph.copy(), self._document.level), self._typed())
                settle(edit)
                return edit.graph
        return None

    def _drop(self) -> None:
        widget, self.widget = self.widget, None
        if widget:
            widget.removeEventFilter(self)
            if widget.hasFocus():
                self._view.setFocus()
            widget.hide()
            widget.deleteLater()
            self.typed.emit()

    @guarded
    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if isinstance(event, QFocusEvent) and event.lostFocus():
            if event.reason() not in (Qt.FocusReason.PopupFocusReason, Qt.FocusReason.ActiveWindowFocusReason):
                self.finish()
        elif isinstance(event, QKeyEvent) and isinstance(watched, QWidget):
            return self._take_key(event)
        return False

    def _take_key(self, event: QKeyEvent) -> bool:
        key, go_on = event.key(), self._go_on
        if event.type() == QEvent.Type.ShortcutOverride and key == Qt.Key.Key_Escape:
            event.accept()
        elif event.type() != QEvent.Type.KeyPress:
            return False
        elif key == Qt.Key.Key_Escape:
            self._drop()
        elif key in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            if isinstance(self.widget, QPlainTextEdit) and event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
                self.widget.insertPlainText("\n")
            else:
                self.finish()
        elif key in (Qt.Key.Key_Tab, Qt.Key.Key_Backtab):
            self.finish()
            if go_on:
                go_on(1 if key == Qt.Key.Key_Tab else -1)
        else:
            return False
        return True
