"""The inspector: every setting and port of the selected node, or else those of the frame or the graph."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from PySide6.QtCore import QSizeF, Qt, QTimer
from PySide6.QtWidgets import (
    QCheckBox,
    QComboBox,
    QLabel,
    QLayout,
    QLineEdit,
    QScrollArea,
    QSizePolicy,
    QWidget,
)

from ikun.gui.canvas.editors import Store
from ikun.gui.document import Document
from ikun.gui.help import problem_text, summary
from ikun.gui.panes.order_list import OrderList
from ikun.gui.panes.problems import mend_button
from ikun.gui.theme import code_font, theme, ui_font
from ikun.gui.widgets import as_html, column, holding, label, row, tool_button
from ikun.gui.widgets.formula_editor import FormulaEditor
from ikun.model.document.graph import Node, Wire
from ikun.model.editing import frames, wiring
from ikun.model.editing.edit import Edit
from ikun.model.editing.faces import Faces, Role, Row, takes_text, unshrunk
from ikun.model.editing.interface import KINDS_IN_ORDER
from ikun.model.editing.settings import read_setting, set_setting, setting_text
from ikun.model.language.kinds import KINDS, NODE_KEYS, Form, Setting

_LABEL, _COMMENT = (Setting(name, Form.TEXT, "", NODE_KEYS[name], optional=True) for name in ("label", "comment"))


class Inspector(QScrollArea):
    def __init__(self) -> None:
        super().__init__(widgetResizable=True, minimumWidth=180)
        self._document: Document | None = None
        self._page: _Page | None = None
        self._later = QTimer(self, singleShot=True, interval=0)  # a widget must outlive the signal that it is sending
        self._later.timeout.connect(self.refresh)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setAccessibleName("Inspector")
        theme.changed.connect(self._later.start)

    def watch(self, document: Document | None) -> None:
        for each, is_watched in ((self._document, False), (document, True)):
            for signal in (each.edited, each.selection_changed, each.analysed) if each else ():
                (signal.connect if is_watched else signal.disconnect)(self._refresh_later)
        self._document = document
        self.refresh()

    def _refresh_later(self) -> None:
        self._later.start()

    def refresh(self) -> None:
        if self._page and self._page.document is self._document and self._page.subject == _subject(self._page.document):
            self._page.refresh()
            return
        self._page = _Page(self._document) if self._document else None
        self.setWidget(self._page or QWidget())

    @property
    def fields(self) -> dict[str, QWidget]:
        """By their captions."""
        return self._page.fields if self._page else {}


def _captioned(text: str, field: QWidget, *buttons: QWidget) -> QLayout:
    caption, text = label(muted=True), text.removesuffix("_name").removeprefix("module_")
    caption.setFixedWidth(70)
    caption.setText(caption.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, caption.width()))
    line = row(caption, row(field, *buttons, margins=(0, 0), gap=0), margins=(0, 0), gap=6)
    line.setStretch(1, 1)
    return line


def _fit_height(editor: FormulaEditor, extent: QSizeF) -> None:
    """A plain text's height is counted in lines."""
    editor.setFixedHeight(editor.fontMetrics().lineSpacing() * round(min(max(extent.height(), 3), 16)) + 14)


def _subject(document: Document) -> tuple[object, ...]:
    """While this stays the same, so do the page's widgets, and typing goes on undisturbed."""
    if len(document.selection) != 1:
        return len(document.selection), document.selected_frames
    node = document.graph[next(iter(document.selection))]
    return node.id, node.kind, bool(node.data.get("type"))


class _Page(QWidget):
    def __init__(self, document: Document) -> None:
        super().__init__()
        self.document, self.subject = document, _subject(document)
        self.fields: dict[str, QWidget] = {}
        self._refreshers: list[Callable[[], object]] = []
        self._column = column(margins=(10, 4), gap=5)  # one QFormLayout for it all would clip wrapped text
        self.setLayout(self._column)
        if len(document.selection) == 1:
            self._show_node(next(iter(document.selection)))
        elif document.selection:
            self._text(lambda: f"{len(document.selection):,} nodes").setFont(ui_font(13, bold=True))
            self._text(lambda: "Ctrl+G groups them, C frames them, and L lays them out.", muted=True)
        elif len(document.selected_frames) == 1:
            self._show_frame(next(iter(document.selected_frames)))
        else:
            self._show_graph()
        self._column.addStretch()
        self.refresh()

    def refresh(self) -> None:
        for refresh in self._refreshers:
            refresh()

    def _text(self, read: Callable[[], str], muted: bool = False) -> QLabel:
        shown = label(muted=muted, wrap=True)
        shown.setMinimumWidth(1)

        def refresh() -> None:
            shown.setText(read()[:600])
            shown.setVisible(bool(shown.text()))

        self._refreshers.append(refresh)
        self._column.addWidget(shown)
        return shown

    def _store(self, title: str, store: Store, text: str) -> None:
        if self.subject == _subject(self.document) or str(self.subject[0]) in self.document.graph:
            with self.document.edit(title) as edit:
                store(edit, text)

    def _line(self, caption: str, read: Callable[[], str], store: Store) -> QLineEdit:
        line = QLineEdit()

        def finish() -> None:
            if line.isModified():
                line.setModified(False)
                self._store(f"Set {caption}", store, line.text())

        def refresh() -> None:
            if not line.isModified() and line.text() != read():
                line.setText(read())
                line.setCursorPosition(0)

        line.editingFinished.connect(finish)
        self._refreshers.append(refresh)
        return line

    def _choice(self, caption: str, choices: tuple[str, ...], read: Callable[[], str], store: Store) -> QComboBox:
        box = QComboBox()
        box.addItems(choices)
        box.textActivated.connect(partial(self._store, f"Set {caption}", store))
        self._refreshers.append(lambda: box.setCurrentIndex(box.findText(read())))
        return box

    def _add(self, caption: str, widget: QWidget, help: str = "") -> None:
        widget.setAccessibleName(caption)
        widget.setToolTip(as_html(help))
        self.fields[caption] = widget
        self._column.addLayout(_captioned(caption, widget))

    def _show_graph(self) -> None:
        def key(name: str) -> None:
            def store(edit: Edit, text: str) -> None:
                edit.set_data(**{name: text.strip() or None})

            self._add(name, self._line(name, lambda: str(self.document.graph.data.get(name, "")), store))

        self._text(lambda: self.document.graph.name).setFont(ui_font(13, bold=True))
        self._text(lambda: str(self.document.graph.data.get("description", "")), muted=True)
        key("name")
        key("description")
        for caption, kind in KINDS_IN_ORDER.items():
            listed = self.fields[caption] = OrderList(self.document, kind)
            listed.setAccessibleName(caption)
            self._refreshers.append(listed.refresh)
            self._text(partial(lambda listed, caption: caption * bool(listed.count()), listed, caption), muted=True)
            self._column.addWidget(listed)

    def _show_frame(self, index: int) -> None:
        def frame() -> frames.Frame:
            return next(
                each for each in frames.frames_at(self.document.graph, self.document.level) if each.index == index
            )

        def recolour(edit: Edit, colour: str) -> None:
            frames.put_frame(edit, replace(frame(), colour=colour))

        self._text(lambda: frame().text.partition("\n")[0] or "Frame").setFont(ui_font(13, bold=True))
        self._text(lambda: "Double-click the heading, or press F2, to edit the text.", muted=True)
        self._add("colour", self._choice("colour", frames.COLOURS, lambda: frame().colour, recolour))

    def _show_node(self, id: str) -> None:
        document, graph = self.document, self.document.graph
        node = graph[id]
        self._text(lambda: Faces(graph).of(graph[id]).title).setFont(ui_font(13, bold=True))
        self._text(lambda: document.types.get(id, "")).setFont(code_font(11))
        self._rebuild_on_change(lambda: (document.problems_on(id), theme.colours), partial(self._list_problems, id))
        for setting in KINDS[node.kind].settings if node.kind in KINDS else ():
            if setting.name != "associative" or node.title in ("Reduce", "scan") or setting.name in node.data:
                self._show_setting(id, setting)
        self._rebuild_on_change(lambda: _port_rows(document, graph[id]), partial(self._list_ports, id))
        for setting in (_LABEL, _COMMENT):
            self._show_setting(id, setting)
        self._text(lambda: summary(graph, graph[id]), muted=True).setFont(ui_font(11))

    def _show_setting(self, id: str, setting: Setting) -> None:
        def read() -> str:
            return setting_text(self.document.graph[id], setting)

        def store(edit: Edit, text: str) -> None:
            set_setting(edit, id, setting.name, None if setting.optional and not text else read_setting(setting, text))

        if setting.form == Form.FORMULA:
            editor = self.fields[setting.name] = FormulaEditor(self.document, id)
            editor.document().documentLayout().documentSizeChanged.connect(partial(_fit_height, editor))
            editor.setFixedHeight(84)
            editor.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
            self._column.addWidget(editor)
        elif setting.form == Form.BOOLEAN:
            box = QCheckBox()
            box.clicked.connect(lambda: self._store(f"Set {setting.name}", store, str(box.isChecked())))
            self._refreshers.append(lambda: box.setChecked(read() == "true"))
            self._add(setting.name, box, setting.help)
        elif setting.form == Form.CHOICE:
            self._add(setting.name, self._choice(setting.name, setting.choices, read, store), setting.help)
        else:
            self._add(setting.name, self._line(setting.name, read, store), setting.help)

    def _rebuild_on_change(self, state: Callable[[], object], rows: Callable[[], Iterator[QWidget | QLayout]]) -> None:
        shown, holder = object(), QWidget()
        self._column.addWidget(holder)

        def refresh() -> None:
            nonlocal shown, holder
            if shown != (now := state()):
                items, old = list(rows()), holder
                shown, holder = now, holding(column(*items, gap=3))
                self._column.insertWidget(self._column.indexOf(old), holder)
                holder.setVisible(bool(items))
                old.hide()
                old.deleteLater()

        self._refreshers.append(refresh)

    def _list_problems(self, id: str) -> Iterator[QWidget]:
        for problem in self.document.problems_on(id)[:4]:
            message = label(problem_text(problem)[:600], wrap=True)
            message.setMinimumWidth(1)
            message.setStyleSheet(f"color: {theme.colours.of_severity(problem.severity).name()}")
            yield message
            for fix in problem.fixes:
                button = mend_button(self.document, fix)
                button.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
                yield button

    def _list_ports(self, id: str) -> Iterator[QLayout]:
        for port, source in _port_rows(self.document, self.document.graph[id])[:40]:
            assert port.port is not None
            wire, buttons = port.wire_from(port.source or ""), []
            line = self.fields[port.label] = QLineEdit(port.text, readOnly=not takes_text(port))
            line.setPlaceholderText(f"← {source}" if port.source else "")
            line.setAccessibleName(port.label)
            line.editingFinished.connect(partial(self._type_into_port, wire, line))
            if port.position and (port.source or port.text):
                buttons.append(tool_button("arrow-up", "Move up", partial(self._move_up, wire)))
            if port.source:
                buttons.append(tool_button("x", "Disconnect", partial(self._disconnect, wire)))
            yield _captioned(port.label, line, *buttons)

    def _type_into_port(self, wire: Wire, line: QLineEdit) -> None:
        if line.isModified():
            line.setModified(False)
            self._store(
                f"Set {wire.port}", lambda edit, text: wiring.type_into_port(edit, *wire[1:], text), line.text()
            )

    def _move_up(self, wire: Wire) -> None:
        source = self.document.graph[wire.target].sources(wire.port)[wire.position] or ""
        with self.document.edit("Reorder") as edit:
            wiring.rewire(edit, wire._replace(source=source), Wire(source, wire.target, wire.port, wire.position - 1))

    def _disconnect(self, wire: Wire) -> None:
        with self.document.edit("Disconnect") as edit:
            wiring.disconnect(edit, [wire])


def _port_rows(document: Document, node: Node) -> list[tuple[Row, str]]:
    """Each port's row, and the title of the node that is wired to it."""
    faces = Faces(document.graph)
    rows = (row._replace(top=0) for row in faces.of(unshrunk(node)).rows if row.role is Role.PORT)
    return [(row, faces.of(document.graph[row.source]).title if row.source else "") for row in rows]
