"""The PTX or the SASS of the CUDA source, line for line, and what each kernel takes of a multiprocessor."""

from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import QComboBox, QTabBar, QWidget

from ikun.gui.live import Live
from ikun.gui.panes.code_view import CodeView
from ikun.gui.panes.linking import light_selection
from ikun.gui.theme import theme
from ikun.gui.widgets import Elided, Table, column, row
from ikun.gui.widgets.banner import Banner
from ikun.lowering.explain.listing import Listing
from ikun.lowering.explain.units import in_bytes
from ikun.runtime.worker.jobs import Assemble, Assembled
from ikun.runtime.worker.wire import Failure

_TOOLS = {"ptx": "The portable assembly that NVRTC writes", "sass": "The machine code that the GPU runs"}


class AssemblyView(QWidget):
    def __init__(self, live: Live, source: CodeView) -> None:
        super().__init__()
        self._live, self._source = live, source
        self._asked: Assemble | None = None
        self.assembled = Assembled(Listing(), (), {}, ())
        self.view, self.banner, self.status = CodeView("ptx"), Banner(), Elided()
        self.resources = Table(["Kernel", "Regs", "Shared", "Spills"], most_rows=3)
        self.resources.setTextElideMode(Qt.TextElideMode.ElideLeft)
        self.languages = QTabBar(expanding=False, usesScrollButtons=False)
        for language, tool in _TOOLS.items():
            self.languages.setTabToolTip(self.languages.addTab(language.upper()), tool)
        self.languages.currentChanged.connect(self.refresh)
        self.architecture = QComboBox(toolTip="The architecture to compile for")
        self.architecture.addItem("sm_90")
        self.architecture.activated.connect(self.refresh)
        self.resources.itemClicked.connect(lambda item: self._go_to(item.text(0)))
        # After the selection has changed, which lights all the lines of the nodes.
        source.line_picked.connect(lambda line: QTimer.singleShot(0, self, lambda: self._light(line)))
        self.view.line_picked.connect(lambda line: QTimer.singleShot(0, self, lambda: self._light_source(line)))
        self.setLayout(
            column(row(self.languages, self.architecture, self.status, gap=6), self.banner, self.resources, self.view)
        )

    @property
    def _language(self) -> str:
        return list(_TOOLS)[self.languages.currentIndex()]

    def refresh(self) -> None:
        job = Assemble(self._source.listing, self.architecture.currentText(), self._language)
        if job != self._asked:
            self._asked = job
            self.view.set_stale(True)
            if job.source.lines:
                self.status.set_text("Compiling…")
                self._live.assembler.ask(job, self._show, self._fail)
            else:
                self._live.assembler.cancel()
                self._show(Assembled(Listing(), (), {}, ()))

    def _show(self, found: Assembled) -> None:
        is_first = not self.assembled.listing.lines or self.view.language != self._language
        self.assembled, self.view.language = found, self._language
        self.status.set_text("")
        self.banner.say("")
        self.view.show_listing(found.listing)
        if is_first:
            self.view.scroll_to(next((at for at, line in enumerate(found.listing.lines) if ".entry" in line), 0))
        light_selection(self._live.document, self.view)
        self.view.set_stale(False)
        if self.architecture.count() < len(found.architectures):
            chosen = self.architecture.currentText()
            self.architecture.clear()
            self.architecture.addItems(found.architectures)
            self.architecture.setCurrentText(chosen)
        self.resources.clear()
        for entry, (registers, shared, local, spilled) in found.resources.items():
            item = self.resources.add_row([entry, str(registers), in_bytes(shared), in_bytes(spilled)])
            item.setToolTip(3, f"{in_bytes(local)} of local memory in all")
            if spilled or local:
                item.setData(3, Qt.ItemDataRole.ForegroundRole, theme.colours.red if spilled else theme.colours.yellow)

    def _fail(self, failure: Failure) -> None:
        self._show(self.assembled._replace(listing=Listing(), source_lines=(), resources={}))
        self.status.set_text("")
        self.banner.report(self._live, failure)

    def _light(self, source_line: int) -> None:
        self.view.light([at for at, line in enumerate(self.assembled.source_lines) if line == source_line], reveal=True)

    def _light_source(self, line: int) -> None:
        if line < len(self.assembled.source_lines) and (source_line := self.assembled.source_lines[line]) is not None:
            self._source.light([source_line], reveal=True)
            self._light(source_line)

    def _go_to(self, entry: str) -> None:
        for view in (self.view, self._source):
            starts = (at for at, line in enumerate(view.listing.lines) if f" {entry}(" in f" {line}")
            view.scroll_to(next(starts, view.top_line))
