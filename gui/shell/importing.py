"""File > Import, a dropped `.py` file and a pasted function. The dialog is the user's consent to run the code."""

from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication, QSyntaxHighlighter, QTextCursor
from PySide6.QtWidgets import QComboBox, QDialog, QFormLayout, QLineEdit, QPlainTextEdit, QPushButton

from ikun.gui.shell.workbench import Workbench
from ikun.gui.theme import code_font
from ikun.gui.widgets import Elided, column, label, row
from ikun.gui.widgets.dialogs import ask
from ikun.gui.widgets.syntax import qt_length, token_colour
from ikun.gui.worker import Worker
from ikun.model.document.graph import Graph
from ikun.model.errors import GraphError
from ikun.model.importing.source import (
    EXAMPLES,
    Definition,
    Parameter,
    Source,
    definitions,
    has_examples,
    is_importable,
)
from ikun.runtime.worker.jobs import Import
from ikun.runtime.worker.wire import Failure

_WARNING = "It can do all that you can: read and change your files, and use the network."
_ALONG_A_ROW = ("w", "b", "weight", "bias", "gamma", "beta", "scale", "gain")  # the likely type of these is a vector


class _Highlighter(QSyntaxHighlighter):
    def highlightBlock(self, text: str) -> None:
        from pygments.lexers.python import PythonLexer  # a tenth of a second, which the editor's start can spare

        for start, token, word in PythonLexer().get_tokens_unprocessed(text[:400]):
            self.setFormat(qt_length(text[:start]), qt_length(word), token_colour(token))


class ImportDialog(QDialog):
    """Pasted code can be edited here. A file that has been edited elsewhere is shown again before it runs."""

    def __init__(self, bench: Workbench, source: Source) -> None:
        super().__init__(bench, windowTitle=f"Import {source.file.name if source.file else 'Code'}")
        self._bench, self._file = bench, source.file
        self._shown = source.text()
        self._definitions: list[Definition] = []
        self._parameters: list[Parameter] = []  # those that have a field
        self._has_examples = False
        self._typed: dict[str, str] = {}  # by parameter; it outlives the fields
        self.worker = Worker(self, patience=0.0)  # its own, so that the code leaves nothing behind in the editor's
        self.code = QPlainTextEdit(self._shown, readOnly=bool(source.file), tabChangesFocus=True)
        self.names = QComboBox(editable=True, accessibleName="Function", insertPolicy=QComboBox.InsertPolicy.NoInsert)
        self.fields: dict[str, QLineEdit] = {}
        self.form, self.status, self.fault = QFormLayout(), Elided(), label(wrap=True)
        self.run_button, cancel = QPushButton("Run and Import"), QPushButton("Cancel", autoDefault=False)

        self.code.setFont(code_font())
        self.code.setAccessibleName("Code")
        self.code.setProperty("field", True)
        self.code.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        self.code.setPlaceholderText("Paste or write a NumPy function, or a PyTorch function or module.")
        _Highlighter(self.code.document())
        self.names.setCompleter(None)  # type: ignore[arg-type]
        self.names.setToolTip("A function, a module, or a class with its arguments: Block(64, 4)")
        self.fault.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.run_button.setProperty("primary", True)
        self.run_button.setDefault(True)
        self.form.addRow("Import", self.names)
        self.form.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        warning = label(f"Importing runs this code. {_WARNING}", muted=True, wrap=True)
        foot = row(self.status, cancel, self.run_button, margins=(0, 0), gap=8)
        self.setLayout(whole := column(self.code, self.form, self.fault, warning, foot, margins=(14, 14), gap=10))
        whole.setStretchFactor(self.code, 1)
        self.resize(760, 600)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)

        self.run_button.clicked.connect(self._run)
        cancel.clicked.connect(self.reject)
        self.finished.connect(self.worker.stop)
        self.names.currentTextChanged.connect(self._list_parameters)
        self.code.textChanged.connect(self._list_definitions)
        self.fault.hide()
        self._list_definitions()
        if first := next(iter(self.fields.values()), None):
            first.setFocus()
            first.selectAll()

    def _source(self) -> Source:
        return Source(self.names.currentText().strip(), self._file, "" if self._file else self.code.toPlainText())

    def _list_definitions(self) -> None:
        try:
            tree = Source("", code=self.code.toPlainText()).tree()
        except GraphError as error:
            self.status.set_text(str(error).partition(", ")[2], "red")
            return
        self.status.set_text("")
        old, self._definitions, self._has_examples = self._definitions, definitions(tree), has_examples(tree)
        if [each.name for each in old] != (names := [each.name for each in self._definitions]):
            self.names.clear()
            self.names.addItems(names)
            self.names.setCurrentIndex(len(names) - 1)  # helpers come before what uses them
        self._list_parameters()

    def _list_parameters(self) -> None:
        stem = self.names.currentText().partition("(")[0].strip()
        if (chosen := next((each for each in self._definitions if each.stem == stem), None)) is None:
            return
        if not self.code.hasFocus():
            self._show_line(chosen.line)
        if chosen.parameters == self._parameters:
            return
        self._parameters = chosen.parameters
        while self.form.rowCount() > 1:
            self.form.removeRow(1)
        self.fields = {each.name: self._field(each) for each in chosen.parameters}
        previous: QComboBox | QLineEdit = self.names
        for name, field in self.fields.items():
            self.form.addRow(label(name), field)
            self.setTabOrder(previous, previous := field)

    def _field(self, parameter: Parameter) -> QLineEdit:
        name, type, default = parameter
        unset = f"as in {EXAMPLES}()" if self._has_examples else f"the constant {default}" if default else ""
        likely = "" if unset else "f32[d]" if name in _ALONG_A_ROW else "f32[n, d]"
        field = QLineEdit(self._typed.get(name, type or likely), placeholderText=unset, accessibleName=name)
        field.setFont(code_font())
        field.textEdited.connect(lambda text: self._typed.update({name: text}))
        return field

    def _show_line(self, line: int) -> None:
        self.code.setTextCursor(QTextCursor(self.code.document().findBlockByNumber(line - 1)))
        self.code.verticalScrollBar().setValue(line - 1)

    def _run(self) -> None:
        source = self._source()
        if not source.name:
            self.status.set_text("Name a function or a module", "red")
            return
        try:
            text = source.text()
        except GraphError as error:
            self._fail(Failure(str(error)))
            return
        if self._file and text != self._shown:
            self._shown = text
            self.code.setPlainText(text)
            self.status.set_text("The file has changed. This is its new text", "yellow")
            return
        types = {name: field.text() for name, field in self.fields.items() if field.text().strip()}
        self.fault.hide()
        self.run_button.setEnabled(False)
        self.status.set_text("Running the code…", "muted")
        self.worker.ask(Import(source, types), self._open, self._fail)

    def _fail(self, failure: Failure) -> None:
        self.run_button.setEnabled(True)
        self.status.set_text("Not imported", "red")
        self.fault.setText(failure.message[:1200].replace(self._source().label + ", line", "Line"))
        self.fault.show()

    def _open(self, graph: Graph) -> None:
        self._bench.new_page(graph)
        self.accept()


def offer(bench: Workbench, source: Source) -> None:
    try:
        ImportDialog(bench, source).open()
    except GraphError as error:
        ask(bench, "Cannot import", more=str(error))


def from_clipboard(bench: Workbench) -> None:
    text = QGuiApplication.clipboard().text()
    offer(bench, Source("", code=text if is_importable(text) else ""))
