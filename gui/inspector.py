"""The inspector: every setting and port of the selected node, or else those of the frame or the graph."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import (
    QCheckBox,
    QComboBox,
    QFormLayout,
    QHBoxLayout,
    QLabel,
    QLineEdit,
    QScrollArea,
    QSizePolicy,
    QWidget,
)

from ikun.gui.canvas.editors import Store
from ikun.gui.document import Document
from ikun.gui.formula_editor import FormulaEditor
from ikun.gui.help import problem_text, summary
from ikun.gui.problems import mend_button
from ikun.gui.theme import code_font, theme, ui_font
from ikun.gui.widgets import as_html, label, tool_button
from ikun.model.editing import frames, wiring
from ikun.model.editing.edit import Edit
from ikun.model.editing.faces import Faces, Role, Row, takes_text
from ikun.model.editing.settings import read_setting, set_setting, setting_text
from ikun.model.graph import Node, Wire
from ikun.model.kinds import KINDS, NODE_KEYS, Form, Setting

_LABEL, _COMMENT = (Setting(name, Form.TEXT, "", NODE_KEYS[name], optional=True) for name in ("label", "comment"))
_ORDER = Setting("order", Form.INTEGER, None, NODE_KEYS["order"], optional=True)


class Inspector(QScrollArea):
    def __init__(self) -> None:
        super().__init__(widgetResizable=True)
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


def _caption(text: str) -> QLabel:
    caption, text = label(muted=True), text.removesuffix("_name").removeprefix("module_")
    caption.setFixedWidth(70)
    caption.setText(caption.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, caption.width()))
    return caption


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
        self._form = QFormLayout(self)
        self._form.setContentsMargins(10, 2, 10, 8)
        self._form.setVerticalSpacing(5)
        self._form.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        if len(document.selection) == 1:
            self._show_node(next(iter(document.selection)))
        elif document.selection:
            self._text(lambda: f"{len(document.selection):,} nodes").setFont(ui_font(13, bold=True))
            self._text(lambda: "Ctrl+G groups them, C frames them, and L lays them out.", muted=True)
        elif len(document.selected_frames) == 1:
            self._show_frame(next(iter(document.selected_frames)))
        else:
            self._show_graph()
        self.refresh()

    def refresh(self) -> None:
        for refresh in self._refreshers:
            refresh()

    def _text(self, read: Callable[[], str], muted: bool = False) -> QLabel:
        shown = label(muted=muted, wrap=True)
        shown.setMinimumWidth(1)

        def refresh() -> None:
            shown.setText(read()[:600])
            self._form.setRowVisible(shown, bool(shown.text()))

        self._refreshers.append(refresh)
        self._form.addRow(shown)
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
        self._form.addRow(_caption(caption), widget)

    def _show_graph(self) -> None:
        def key(name: str) -> None:
            def store(edit: Edit, text: str) -> None:
                edit.set_data(**{name: text.strip() or None})

            self._add(name, self._line(name, lambda: str(self.document.graph.data.get(name, "")), store))

        self._text(lambda: self.document.graph.name).setFont(ui_font(13, bold=True))
        self._text(lambda: str(self.document.graph.data.get("description", "")), muted=True)
        key("name")
        key("description")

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
        self._form.addRow(problems := QWidget())
        self._rebuild_on_change(
            problems, lambda: (document.problems_on(id), theme.colours), partial(self._list_problems, id)
        )
        for setting in KINDS[node.kind].settings if node.kind in KINDS else ():
            if setting.name != "associative" or node.title in ("Reduce", "scan") or setting.name in node.data:
                self._show_setting(id, setting)
        self._form.addRow(ports := QWidget())
        self._rebuild_on_change(ports, lambda: _port_rows(document, graph[id]), partial(self._list_ports, id))
        is_interface = node.kind == "Export" or (node.kind == "Symbol" and node.data.get("type"))
        for setting in (*[_ORDER] * bool(is_interface), _LABEL, _COMMENT):
            self._show_setting(id, setting)
        self._text(lambda: summary(graph, graph[id]), muted=True).setFont(ui_font(11))

    def _show_setting(self, id: str, setting: Setting) -> None:
        def read() -> str:
            return setting_text(self.document.graph[id], setting)

        def store(edit: Edit, text: str) -> None:
            set_setting(edit, id, setting.name, None if setting.optional and not text else read_setting(setting, text))

        if setting.form == Form.FORMULA:
            editor = self.fields[setting.name] = FormulaEditor(self.document, id)
            editor.setFixedHeight(84)
            editor.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
            self._form.addRow(editor)
        elif setting.form == Form.BOOLEAN:
            box = QCheckBox()
            box.clicked.connect(lambda: self._store(f"Set {setting.name}", store, str(box.isChecked())))
            self._refreshers.append(lambda: box.setChecked(read() == "true"))
            self._add(setting.name, box, setting.help)
        elif setting.form == Form.CHOICE:
            self._add(setting.name, self._choice(setting.name, setting.choices, read, store), setting.help)
        else:
            self._add(setting.name, self._line(setting.name, read, store), setting.help)

    def _rebuild_on_change(
        self, holder: QWidget, state: Callable[[], object], fill: Callable[[QFormLayout], None]
    ) -> None:
        form, shown = QFormLayout(holder), [object()]
        form.setContentsMargins(0, 0, 0, 0)
        form.setVerticalSpacing(3)

        def refresh() -> None:
            if shown != [state()]:
                shown[:] = [state()]
                while form.rowCount():
                    form.removeRow(0)
                fill(form)
                self._form.setRowVisible(holder, form.rowCount() > 0)

        self._refreshers.append(refresh)

    def _list_problems(self, id: str, form: QFormLayout) -> None:
        for problem in self.document.problems_on(id)[:4]:
            form.addRow(message := label(problem_text(problem)[:600], wrap=True))
            message.setMinimumWidth(1)
            message.setStyleSheet(f"color: {theme.colours.of_severity(problem.severity).name()}")
            for fix in problem.fixes:
                form.addRow(button := mend_button(self.document, fix))
                button.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)

    def _list_ports(self, id: str, form: QFormLayout) -> None:
        for row, source in _port_rows(self.document, self.document.graph[id])[:40]:
            assert row.port is not None
            wire, cells = Wire(row.source or "", id, row.port.name, row.position), QHBoxLayout()
            line = QLineEdit(
                row.text, placeholderText=f"← {source}" if row.source else "", readOnly=not takes_text(row)
            )
            line.setAccessibleName(row.label)
            line.editingFinished.connect(partial(self._type_into_port, wire, line))
            self.fields[row.label] = line
            cells.setSpacing(0)
            cells.addWidget(line)
            if row.position and (row.source or row.text):
                cells.addWidget(tool_button("arrow-up", "Move up", partial(self._move_up, wire)))
            if row.source:
                cells.addWidget(tool_button("x", "Disconnect", partial(self._disconnect, wire)))
            form.addRow(_caption(row.label), cells)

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
    rows = (row._replace(top=0) for row in faces.of(node.with_data(collapsed=None)).rows if row.role is Role.PORT)
    return [(row, faces.of(document.graph[row.source]).title if row.source else "") for row in rows]
