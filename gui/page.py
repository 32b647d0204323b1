"""One tab of the window: a document's canvas, its breadcrumbs, and its file."""

import hashlib
from functools import partial
from pathlib import Path

from PySide6.QtCore import QFileSystemWatcher, Qt, QTimer, Signal
from PySide6.QtWidgets import QFrame, QHBoxLayout, QPushButton, QToolButton, QVBoxLayout, QWidget

from ikun.gui.canvas.canvas import Canvas
from ikun.gui.document import Document
from ikun.gui.icons import icon
from ikun.gui.recovery import RecoveryCopy
from ikun.gui.widgets import plain_label, without_mnemonics
from ikun.model.editing.edit import text_of
from ikun.model.graph import Graph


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
        self.on_disk = on_disk
        self.recovery = RecoveryCopy(self.document, lambda: self.on_disk)
        self.crumbs, self.banner, self._notice = QWidget(), QFrame(), plain_label()
        QHBoxLayout(self.crumbs).setContentsMargins(6, 2, 6, 2)
        self.reload_button, self.keep_button = QPushButton("Reload"), QPushButton("Keep Mine")
        self.reload_button.clicked.connect(self.reload_requested, Qt.ConnectionType.QueuedConnection)
        self.keep_button.clicked.connect(self._keep_mine)
        self.banner.setObjectName("banner")
        row = QHBoxLayout(self.banner)
        row.setContentsMargins(10, 4, 6, 4)
        row.addWidget(self._notice, 1)
        row.addWidget(self.reload_button)
        row.addWidget(self.keep_button)
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.setSpacing(0)
        for widget in (self.banner, self.crumbs, self.canvas):
            column.addWidget(widget)
        self.banner.hide()
        self.crumbs.hide()
        self.setFocusProxy(self.canvas)

        self._watcher = QFileSystemWatcher(self)
        self._settling = QTimer(self, singleShot=True, interval=200)  # another program may be half way through writing
        self._settling.timeout.connect(self.check_disk)
        self._watcher.fileChanged.connect(self.check_soon)
        self.document.level_changed.connect(self._show_crumbs)
        self.document.meaning_changed.connect(self._show_crumbs)
        self.document.meaning_changed.connect(self.title_changed)
        self.document.undo_stack.cleanChanged.connect(self.title_changed)
        self.document.saved.connect(self._follow_save)
        self._watch()

    def retire(self) -> None:
        """The tab is closed: its recovery copy goes, and it sends no more signals."""
        self.recovery.discard()
        self._settling.stop()
        self.document.undo_stack.blockSignals(True)
        self.deleteLater()

    def _show_crumbs(self) -> None:
        document, row = self.document, self.crumbs.layout()
        assert isinstance(row, QHBoxLayout)
        self.crumbs.setVisible(bool(document.trail))
        while item := row.takeAt(0):
            if old := item.widget():
                old.hide()
                old.deleteLater()
        names = [document.graph.name, *(text_of(document.graph[id], "name") for id in document.trail)]
        for depth, name in enumerate(names if document.trail else ()):
            button = QToolButton(text=without_mnemonics(name[:40]), icon=icon("chevron-right" if depth else "house"))
            button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
            button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
            button.clicked.connect(partial(self._go_up_to, depth))
            row.addWidget(button)
        row.addStretch()

    def _go_up_to(self, depth: int) -> None:
        self.document.go_to(self.document.trail[:depth])

    def _watch(self) -> None:
        """An atomic save replaces the file, and with it what was being watched."""
        if watched := self._watcher.files():
            self._watcher.removePaths(watched)
        if self.document.path and self.on_disk:
            self._watcher.addPath(str(self.document.path))

    def _follow_save(self) -> None:
        self.on_disk = fingerprint(self.document.path)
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
        self._notice.setText(f"{self.document.title} {what}")
        self.reload_button.setVisible(can_reload)
        self.banner.show()
        if not can_reload:
            self.document.undo_stack.resetClean()  # this is now the only copy

    def _keep_mine(self) -> None:
        self.on_disk = fingerprint(self.document.path)
        self.document.undo_stack.resetClean()
        self.banner.hide()
