"""The emitted code: one target at a time or side by side, with its PTX or SASS and its launch plan."""

from functools import partial

from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtGui import QAction, QGuiApplication
from PySide6.QtWidgets import QMenu, QSplitter, QTabBar, QToolButton, QWidget

from ikun.gui.live import Live
from ikun.gui.panes.assembly_view import AssemblyView
from ikun.gui.panes.code_view import CodeView
from ikun.gui.panes.diagram_view import DiagramView
from ikun.gui.panes.find_bar import FindBar
from ikun.gui.panes.linking import Linked, light_selection
from ikun.gui.panes.pane import Pane
from ikun.gui.widgets import Elided, action, button, column, holding, label, row
from ikun.gui.widgets.banner import Banner
from ikun.lowering.explain.diagram import Diagram
from ikun.lowering.explain.listing import Listing
from ikun.lowering.explain.units import counted
from ikun.lowering.target import TARGETS
from ikun.model.editing.edit import ids_of_kind
from ikun.runtime.worker.jobs import Compile, PlanGraph

_SLOW_MS, _NARROW = 400, 620


class Source(QWidget):
    """One target's code, under a notice if that is not the code of the graph as it stands."""

    def __init__(self, live: Live, target: str) -> None:
        super().__init__()
        self._live, self.target = live, target
        self.view, self.banner = CodeView(target), Banner()
        self._start = 0  # the top line when the first kernel is in view. A view that is left there stays there
        self.heading = holding(row(label(TARGETS[target].title, muted=True), margins=(8, 2)))
        self.setLayout(column(self.heading, self.banner, self.view))

    def refresh(self, is_same_document: bool) -> None:
        live = self._live
        code, failure = live.results.codes.get(self.target), live.results.failures.get(self.target)
        if code is None or code.source is not self.view.listing:
            if not is_same_document:
                self.view.forget_folds()
            is_edit = is_same_document and bool(self.view.listing.lines)
            was_at_start = self.view.top_line == self._start
            self.view.show_listing(code.source if code else Listing(), code.runs if code and is_edit else None)
            if code and (was_at_start or not is_edit):
                self.view.scroll_to(code.first_kernel)
            self._start = min(code.first_kernel, self.view.verticalScrollBar().maximum()) if code else 0
            light_selection(live.document, self.view)
        is_behind = live.is_paused and self.target not in live.results.current
        if is_behind:
            self.banner.say("Paused: the graph has changed since this code.", "yellow", ("Resume", self._resume))
        elif failure and not ids_of_kind(live.document.graph, "Export"):
            self.banner.say("The code appears once there is an output: select a node, press A and type “out\u00a0=”.")
        elif failure:
            self.banner.report(live, failure, "Stale code. " if code else "")
        else:
            self.banner.say("")
        self.view.set_stale(is_behind or failure is not None)

    def _resume(self) -> None:
        self._live.set_paused(False)


class CodePane(Pane):
    room_wanted = Signal()  # one of `extras` was switched on in a narrow pane

    def __init__(self, live: Live) -> None:
        super().__init__(live)
        self.sources = {target: Source(live, target) for target in TARGETS}
        self.ptx = AssemblyView(live, self.sources["cuda"].view)
        self.plan = DiagramView()
        self.find_bar = FindBar(self._views)
        self.note = Elided()
        self.tabs = QTabBar(expanding=False, usesScrollButtons=False)
        self._link = Linked(live, self)
        self._document: object = None
        self._slow = QTimer(self, singleShot=True, interval=_SLOW_MS)
        self._slow.timeout.connect(self._say_slow)
        for target, source in self.sources.items():
            self.tabs.addTab(TARGETS[target].title)
            self._link.add_code(source.view)
        self._link.add_code(self.ptx.view, follows=False)
        self._link.add_diagram(self.plan)

        self.show_ptx = action(self, "PTX, SASS and Registers", "binary", self._toggle_ptx, checkable=True)
        self.show_plan = action(self, "Launch Plan", "workflow", self._arrange, checkable=True)
        self.pause = action(self, "Pause Live Updates", "pause", self._toggle_pause, "Ctrl+Shift+L", checkable=True)
        self.all_sizes = action(self, "All Sizes", "", self._toggle_sizes, checkable=True)
        self.all_sizes.setToolTip("Show the code that serves every size. Otherwise it is only for the samples' sizes.")
        self.find_text = action(self, "Find in the Code", "search", self.find_bar.open)
        self.copy = action(self, "Copy the Source", "copy", self._copy, "Ctrl+Shift+C")
        self.fold = action(self, "Fold Every Kernel", "fold-vertical", self._fold, checkable=True)
        self.beside = {
            target: action(self, f"{each.title} Side by Side", "", self._arrange, checkable=True)
            for target, each in TARGETS.items()
        }
        self.extras = [self.show_ptx, self.show_plan, *self.beside.values()]  # each takes room from the source
        for each in self.extras:
            each.triggered.connect(partial(self._ask_for_room, each))
        self.claim("Ctrl+F", self.find_bar.open)

        columns = QSplitter(childrenCollapsible=False)
        for widget in (self.sources["cuda"], self.ptx, self.sources["metal"], self.sources["cpu"]):
            columns.addWidget(widget)
        self._columns, self._rows = columns, QSplitter(Qt.Orientation.Vertical, childrenCollapsible=False)
        self._rows.addWidget(self.plan)
        self._rows.addWidget(columns)
        self._rows.setStretchFactor(1, 1)
        tools = map(button, (self.show_ptx, self.show_plan, self.fold, self.find_text, self.copy, self.pause))
        bar = row(self.tabs, self._beside_button(), self.note, button(self.all_sizes), *tools, margins=(4, 0))
        self.setLayout(layout := column(bar, self._rows, self.find_bar))
        layout.setStretchFactor(self._rows, 1)

        self.tabs.currentChanged.connect(self._arrange)
        for signal in (live.compiled, live.document_changed, live.settings_changed, live.edited):
            signal.connect(self._show_code)
        live.compiled.connect(self.outdate)
        live.values_changed.connect(self.outdate)
        self._arrange()

    @property
    def source(self) -> Source:
        return self.sources[self.live.target]

    def _beside_button(self) -> QToolButton:
        menu = QMenu(self)
        menu.addActions(list(self.beside.values()))
        made = button(action(self, "Show another target beside this one", "columns-2", lambda: made.showMenu()))
        made.setMenu(menu)
        made.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)
        made.setStyleSheet("::menu-indicator { image: none; }")
        return made

    def _views(self) -> list[CodeView]:
        shown = [self.sources[target].view for target in self.live.targets]
        return shown if self.ptx.isHidden() else [*shown, self.ptx.view]

    def _arrange(self) -> None:
        target = list(TARGETS)[self.tabs.currentIndex()]
        beside = [each for each, chosen in self.beside.items() if chosen.isChecked() and each != target]
        for each, source in self.sources.items():
            source.setVisible(each == target or each in beside)
            source.heading.setVisible(bool(beside))
            self.beside[each].setEnabled(each != target)
        self.ptx.setVisible(self.show_ptx.isChecked() and "cuda" in (target, *beside))
        self.plan.setVisible(self.show_plan.isChecked())
        self._columns.setSizes([self.width()] * self._columns.count())
        self.live.show_targets(target, beside)
        self.outdate()

    def _ask_for_room(self, extra: QAction) -> None:
        if extra.isChecked() and self.width() < _NARROW:
            self.room_wanted.emit()

    def _toggle_ptx(self) -> None:
        if self.show_ptx.isChecked() and "cuda" not in self.live.targets:
            self.tabs.setCurrentIndex(list(TARGETS).index("cuda"))
        self._arrange()

    def _toggle_sizes(self) -> None:
        if self.all_sizes.isChecked() == self.live.fixes_sizes:
            self.live.set_fixes_sizes(not self.all_sizes.isChecked())

    @property
    def _only_for(self) -> str:
        code = self.live.results.codes.get(self.live.target)
        return f"only for {code.fixed}" if code and code.fixed else ""

    def _toggle_pause(self) -> None:
        if self.pause.isChecked() != self.live.is_paused:
            self.live.set_paused(self.pause.isChecked())

    def _show_code(self) -> None:
        live = self.live
        if self._document is not live.results:
            self.fold.setChecked(False)
        for target, source in self.sources.items():
            if target in live.targets or self._document is not live.results:
                source.refresh(self._document is live.results)
        self._document = live.results
        self.pause.setChecked(live.is_paused)
        skipped = len(live.results.skip)
        notes = [f"{counted(skipped, 'pass', 'passes')} off"] * bool(skipped) + [self._only_for]
        self.note.set_text(f"  {', '.join(filter(None, notes))}".rstrip(), "yellow" if skipped else "muted")
        self.all_sizes.setChecked(not live.fixes_sizes)
        self.find_bar.search()
        if self._is_compiling:
            self._slow.start()

    @property
    def _is_compiling(self) -> bool:
        return self.live.compiler.has(Compile) and not self.live.is_paused

    def _say_slow(self) -> None:
        if self._is_compiling:
            self.note.set_text("  Compiling…", "muted")
            for target in set(self.live.targets) - self.live.results.current:
                self.sources[target].view.set_stale(True)

    def refresh(self) -> None:
        live = self.live
        if not self.ptx.isHidden():
            self.ptx.refresh()
        if self.show_plan.isChecked():
            live.compiler.ask(
                PlanGraph(live.build), self._show_plan, lambda why: self._show_plan(Diagram(note=why.message))
            )

    def _show_plan(self, diagram: Diagram) -> None:
        old_height = self.plan.sizeHint().height()
        self.plan.show_diagram(diagram)
        if (height := self.plan.sizeHint().height()) != old_height:
            height = min(height, self._rows.height() // 2)
            self._rows.setSizes([height, self._rows.height() - height])

    def _copy(self) -> None:
        if self.source.view.listing.lines:
            QGuiApplication.clipboard().setText(f"{self.source.view.listing}\n")
            notes = ["  Copied", "though stale" * self.source.view.is_stale, self._only_for]
            self.note.set_text(", ".join(filter(None, notes)), "muted")

    def _fold(self) -> None:
        for view in self._views():
            view.set_folded(view.folds, self.fold.isChecked())
