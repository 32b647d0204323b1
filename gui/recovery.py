"""Copies of unsaved work, kept in the editor's own folder and offered after a crash."""

import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from PySide6.QtCore import QLockFile, QObject, QTimer, Signal

from ikun.gui.document import Document
from ikun.gui.state import state_folder
from ikun.model.errors import GraphError
from ikun.model.file import SUFFIX, load, save, write_atomically
from ikun.model.graph import Graph

DELAY_MS = 1500


class Slot:
    """A copy, a note of the file that it belongs to, and a lock that a running editor holds."""

    def __init__(self, name: str) -> None:
        folder = state_folder() / "recovery"
        self.copy, self.note = folder / f"{name}{SUFFIX}", folder / f"{name}.origin"
        self.lock = QLockFile(str(folder / f"{name}.lock"))
        self.lock.setStaleLockTime(0)  # stale only once its process is gone

    def write(self, graph: Graph, on_disk: str) -> None:
        self.copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.lock.isLocked():
            self.lock.tryLock(0)
        write_atomically(self.note, json.dumps([graph.path and str(graph.path), on_disk]).encode())
        save(graph, self.copy)

    def read(self) -> tuple[Graph, str]:
        """The graph, with the path of the user's file, and that file's fingerprint when the work began."""
        graph, origin, on_disk = load(self.copy), None, ""
        with suppress(OSError, ValueError):  # without its note, the work comes back as an unsaved graph
            origin, on_disk = json.loads(self.note.read_bytes())
        graph.path = Path(origin) if origin else None
        return graph, on_disk

    def discard(self) -> None:
        for path in (self.copy, self.note):
            with suppress(OSError):
                path.unlink()
        self.lock.unlock()


def abandoned() -> Iterator[Slot]:
    """The copies that no running editor holds, locked for this one."""
    for path in sorted((state_folder() / "recovery").glob(f"*{SUFFIX}")):
        if (slot := Slot(path.name.removesuffix(SUFFIX))).lock.tryLock(0):
            yield slot


class RecoveryCopy(QObject):
    """Follows a document: there is a copy while it has unsaved edits, and none otherwise."""

    failed = Signal(str)

    def __init__(self, document: Document, on_disk: Callable[[], str]) -> None:
        super().__init__(document)
        self._document, self._on_disk = document, on_disk
        self.slot = Slot(secrets.token_hex(8))
        self._timer = QTimer(self, singleShot=True, interval=DELAY_MS)
        self._timer.timeout.connect(self.write)
        document.edited.connect(self._write_soon)
        document.undo_stack.cleanChanged.connect(self._write_soon)
        document.saved.connect(self.discard)

    def _write_soon(self) -> None:
        if not self._timer.isActive():  # steady editing must not put it off
            self._timer.start()

    def write(self) -> None:
        if not self._document.is_modified:
            self.discard()
            return
        try:
            self.slot.write(self._document.graph, self._on_disk())
        except (OSError, GraphError) as error:
            self.failed.emit(f"No recovery copy of {self._document.title} could be written: {error}")

    def discard(self) -> None:
        self._timer.stop()
        self.slot.discard()
