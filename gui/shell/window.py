"""The main window: the menus, the tool bar and the status bar round the workbench."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import QByteArray, QEvent, QSize, Qt
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import QDialog, QHBoxLayout, QMainWindow, QToolBar, QToolButton, QWidget

from ikun.gui.shell import files, importing, library_view, tutorial
from ikun.gui.shell.command_search import keys_of
from ikun.gui.shell.menus import Menus
from ikun.gui.shell.page import Page
from ikun.gui.shell.workbench import Workbench
from ikun.gui.shell.workspaces import WORKSPACES
from ikun.gui.state import settings
from ikun.gui.widgets import Elided, button, column, guarded, holding, label, row
from ikun.gui.widgets.icons import application_icon, icon
from ikun.lowering.explain.units import counted_if_any, joined

_TOOLS = ("Undo", "Redo", "", "Add…", "Lay Out", "Frame All", "", "Command Palette…", "Save")
_HINTS = (  # with no node selected, with one, and with more
    ("Add…", "Lay Out", "Frame All", "Find…", "Command Palette…", "Gestures and Shortcuts"),
    ("Add After…", "Insert After…", "Connect To…", "Rename", "Thumbnail", "Bypass", "Help on This Node"),
    ("Group", "Collapse to Formula", "Add Comment Frame", "Lay Out", "Duplicate"),
)


class Window(QMainWindow):
    def __init__(self) -> None:
        super().__init__()
        self.bench = bench = Workbench()
        self.docks, self.menus = bench.docks, Menus(self.menuBar(), bench)
        self._problem_count, self._zoom = QToolButton(), label(muted=True)
        self._hint = Elided()
        self.setWindowIcon(application_icon())
        self.setAcceptDrops(True)
        self._lay_out()
        bench.page_added.connect(self._follow)
        bench.page_changed.connect(self._show_page_state)
        bench.announced.connect(lambda text: self.statusBar().showMessage(text, 6000))
        bench.tabs.tabCloseRequested.connect(lambda index: files.close_page(bench, bench.pages[index - 1]))
        bench.start.opened.connect(partial(files.open_path, bench))
        bench.start.tutorial_requested.connect(partial(tutorial.show, bench))
        bench.start.import_requested.connect(partial(importing.from_clipboard, bench))
        bench.start.open_requested.connect(partial(files.open_chosen, bench))
        self.docks.problems.counted.connect(self._count_problems)
        self._problem_count.clicked.connect(lambda: self.docks.bring_up("Problems"))

        stored = settings()
        self.resize(QSize(1600, 1000).boundedTo(self.screen().availableSize()))
        if isinstance(geometry := stored.value("geometry"), QByteArray):
            self.restoreGeometry(geometry)
        self._show_page_state()

    def _lay_out(self) -> None:
        tools, export = QToolBar(iconSize=QSize(16, 16)), QToolButton(text=" Export", icon=icon("download", "accent"))
        for title in _TOOLS:
            tools.addAction(self.menus.actions[title]) if title else tools.addSeparator()
        export.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        export.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)
        export.setMenu(self.menus.menus["Export"])
        tools.addWidget(export)
        top = QHBoxLayout(strip := QWidget(objectName="strip"))
        top.setContentsMargins(4, 0, 4, 1)
        top.addWidget(self.bench.tabs, 1, Qt.AlignmentFlag.AlignBottom)
        for name, workspace in WORKSPACES.items():
            switch, tip = button(self.menus.actions[f"{name} Workspace"]), workspace.about
            switch.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextOnly)
            switch.setObjectName("workspace")
            switch.defaultAction().setIconText(name)
            switch.defaultAction().setToolTip(f"{tip}  ({keys_of(switch.defaultAction())})")
            top.addWidget(switch)
        top.setSpacing(2)
        top.addSpacing(10)
        top.addWidget(tools)
        self.setCentralWidget(holding(whole := column(strip, self.bench)))
        whole.setStretchFactor(self.bench, 1)

        status = self.statusBar()
        self._zoom.setFixedWidth(44)
        self._problem_count.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        self._problem_count.setIconSize(QSize(13, 13))
        self._problem_count.setStyleSheet("padding: 0 4px;")
        status.setSizeGripEnabled(False)
        status.addWidget(holding(row(self._hint, margins=(8, 0))), 1)
        status.addPermanentWidget(self._problem_count)
        status.addPermanentWidget(self._zoom)

    def _follow(self, page: Page) -> None:
        page.canvas.view_changed.connect(self._show_zoom)
        page.document.selection_changed.connect(self._show_hint)
        page.canvas.file_dropped.connect(partial(files.open_path, self.bench), Qt.ConnectionType.QueuedConnection)
        page.canvas.function_requested.connect(
            partial(library_view.open_function, self.bench, page), Qt.ConnectionType.QueuedConnection
        )
        page.canvas.code_pasted.connect(partial(importing.from_clipboard, self.bench))
        page.reload_requested.connect(partial(files.reload, self.bench, page))

    def _show_page_state(self) -> None:
        shown = self.bench.page.document if self.bench.page else None
        self.setWindowTitle(f"{shown.title}{' •' * shown.is_modified} – IKun Studio" if shown else "IKun Studio")
        self._problem_count.setVisible(shown is not None)
        self._show_hint()
        self._show_zoom()

    def _show_hint(self) -> None:
        """The keys that are most useful now."""
        if self.bench.page:
            titles = _HINTS[min(2, len(self.bench.page.document.selection))]
            self._hint.set_text("  ·  ".join(f"{t.rstrip('…')}: {keys_of(self.menus.actions[t])}" for t in titles))
        else:
            self._hint.set_text("")

    def _show_zoom(self) -> None:
        self._zoom.setText(f"{self.bench.page.canvas.zoom:.0%}" if self.bench.page else "")

    def _count_problems(self, errors: int, others: int) -> None:
        counts = joined(", ", counted_if_any(errors, "error"), counted_if_any(others, "remark"))
        look = (
            ("circle-alert", "red") if errors else ("triangle-alert", "yellow") if others else ("circle-check", "green")
        )
        self._problem_count.setText(" " + (counts or "No problems"))
        self._problem_count.setIcon(icon(*look))
        self.docks.docks["Problems"].setWindowTitle(f"Problems ({errors + others:,})" if counts else "Problems")

    # The window system

    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.ActivationChange and self.isActiveWindow():
            for page in self.bench.pages:
                page.check_soon()  # not every file system reports changes
        super().changeEvent(event)

    @guarded
    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(any(url.isLocalFile() for url in event.mimeData().urls()))

    @guarded
    def dropEvent(self, event: QDropEvent) -> None:
        for url in event.mimeData().urls():
            if url.isLocalFile():
                files.open_path(self.bench, Path(url.toLocalFile()))

    @guarded
    def closeEvent(self, event: QCloseEvent) -> None:
        event.ignore()  # until every question has been answered
        if not all(files.may_close(self.bench, page) for page in list(self.bench.pages)):
            return
        stored = settings()
        stored.setValue("geometry", self.saveGeometry())
        self.bench.show_page(None)
        for page in list(self.bench.pages):
            self.bench.remove_page(page)
        self.bench.closing.emit()
        self.docks.shut_down()
        for dialog in self.findChildren(QDialog):
            dialog.close()
        event.accept()
