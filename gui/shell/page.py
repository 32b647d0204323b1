"""One tab of the window: a document's canvas, its breadcrumbs, and its file."""

import hashlib
import os
from functools import partial
from pathlib import Path

from PySide6.QtCore import QFileSystemWatcher, Qt, QTimer, Signal
from PySide6.QtWidgets import QToolButton, QWidget

from ikun.gui.canvas.canvas import Canvas
from ikun.gui.document import Document
from ikun.gui.shell.recovery import RecoveryCopy, Work
from ikun.gui.state import shows_minimap
from ikun.gui.widgets import column, holding, row, without_mnemonics
from ikun.gui.widgets.banner import Banner
from ikun.gui.widgets.icons import icon
from ikun.model.document.graph import Graph
from ikun.model.editing.edit import text_of


def fingerprint(path: Path | None) -> str:
    """Of a file's content; empty when there is no file."""
    try:
        if path is None or not path.is_file():
            return ""
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


class Page(QWidget):
    reload_requested = Signal()
    title_changed = Signal()

    def __init__(self, graph: Graph, on_disk: str) -> None:
        """`on_disk` is the fingerprint of the file that the graph came from."""
        super().__init__()
        self.document = Document(graph, self)
        self.canvas = Canvas(self.document)
        self.canvas.minimap.is_wanted = shows_minimap()
        self.on_disk = on_disk
        self.recovery = RecoveryCopy(self, self._unsaved_work)
        self.banner, self.recovery_banner, self.notice = Banner(), Banner(), Banner()
        self._crumb_row = row(margins=(6, 2), gap=6)
        self.crumbs = holding(self._crumb_row)
        self.crumbs.hide()
        self.setLayout(column(self.notice, self.recovery_banner, self.banner, self.crumbs, self.canvas))
        self.setFocusProxy(self.canvas)

        self._watcher = QFileSystemWatcher(self)
        self._settling = QTimer(self, singleShot=True, interval=200)  # another program may be half way through writing
        self._settling.timeout.connect(self.check_disk)
        self._watcher.fileChanged.connect(self.check_soon)
        self._watcher.directoryChanged.connect(self.check_soon)
        self.document.level_changed.connect(self._show_crumbs)
        self.document.meaning_changed.connect(self._show_crumbs)
        self.document.meaning_changed.connect(self.title_changed)
        self.document.undo_stack.cleanChanged.connect(self.title_changed)
        self.document.saved.connect(self._follow_save)
        for signal in (self.document.edited, self.document.undo_stack.cleanChanged, self.canvas.editors.typed):
            signal.connect(self.recovery.write_soon)
        self.recovery.tried.connect(self._show_recovery_fault)
        self._watch()

    def retire(self) -> None:
        """The tab is closed: its recovery copy goes, and it sends no more signals."""
        self.recovery.discard()
        self._settling.stop()
        self.document.undo_stack.blockSignals(True)
        self.deleteLater()

    def _unsaved_work(self) -> Work | None:
        if (draft := self.canvas.editors.draft()) is not None:
            return Work(draft, self.on_disk)
        return Work(self.document.graph, self.on_disk) if self.document.is_modified else None

    def _show_recovery_fault(self, cause: str) -> None:
        self.recovery_banner.say(cause and f"No recovery copy can be written, so save often: {cause}", "red")

    def _show_crumbs(self) -> None:
        document, crumbs = self.document, self._crumb_row
        self.crumbs.setVisible(len(document.trail) > bool(document.locked))
        while item := crumbs.takeAt(0):
            if old := item.widget():
                old.hide()
                old.deleteLater()
        names = [document.graph.name, *(text_of(document.graph[id], "name") for id in document.trail)]
        for depth, name in enumerate(names if document.trail else ()):
            symbol = icon("chevron-right" if depth else "house")
            button = QToolButton(text=f" {without_mnemonics(name[:40])}", icon=symbol)
            button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
            button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
            button.clicked.connect(partial(self._go_up_to, depth))
            crumbs.addWidget(button)
        crumbs.addStretch()

    def _go_up_to(self, depth: int) -> None:
        self.document.go_to(self.document.trail[:depth])

    def _watch(self) -> None:
        """An atomic save replaces the file, and with it what was being watched."""
        if watched := self._watcher.files() + self._watcher.directories():
            self._watcher.removePaths(watched)
        if (path := self.document.path) and not self._watcher.addPath(str(path)):
            self._watcher.addPath(os.path.dirname(os.path.realpath(path)))  # it is gone, and may come back

    def _follow_save(self) -> None:
        self.on_disk = fingerprint(self.document.path)
        self.recovery.discard()
        self.banner.hide()
        self._watch()
        self.title_changed.emit()

    def check_soon(self) -> None:
        self._settling.start()

    def check_disk(self) -> None:
        """Another program's change is loaded at once only when no edit or undo history would be lost."""
        now = fingerprint(self.document.path)
        self._watch()
        if now == self.on_disk:
            self.banner.hide()
            return
        is_untouched = (
            not self.document.is_modified and not self.document.undo_stack.count() and not self.canvas.editors.widget
        )
        if now and is_untouched and self.banner.isHidden():
            self.reload_requested.emit()
        else:
            self.warn_of_change(
                "was changed by another program." if now else "is no longer on disk.", can_reload=bool(now)
            )

    def warn_of_change(self, what: str, can_reload: bool) -> None:
        reload = ("Reload", self.reload_requested.emit) if can_reload else None
        self.banner.say(f"{self.document.title} {what}", "yellow", reload, ("Keep Mine", self._keep_mine))
        if not can_reload:
            self.document.undo_stack.resetClean()  # this is now the only copy

    def _keep_mine(self) -> None:
        self.on_disk = fingerprint(self.document.path)
        self.document.undo_stack.resetClean()
        self.banner.hide()
