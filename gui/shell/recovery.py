"""Copies of unsaved work, kept in the editor's own folder and offered after a crash."""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PySide6.QtCore import QDir, QLockFile, QObject, QTimer, Signal

from ikun.gui.state import state_folder
from ikun.model.document.file import SUFFIX, load, save, write_atomically
from ikun.model.document.graph import Graph
from ikun.model.errors import GraphError

DELAY_MS = 1500
_USER = 0 if os.name == "nt" else os.getuid()  # as `stat` gives it


class Work(NamedTuple):
    graph: Graph  # with the path of the user's file
    on_disk: str  # that file's fingerprint when the work began


def folders() -> list[Path]:
    """The second serves while the first is full or cannot be written."""
    own = state_folder().absolute() / "recovery"
    return [own, Path(QDir.tempPath(), f"ikun-recovery-{_USER}-{hashlib.sha256(bytes(own)).hexdigest()[:16]}")]


def _is_ours(folder: Path) -> bool:
    """Anyone can make a folder of that name among the temporary files."""
    return os.path.isdir(folder) and (folder == folders()[0] or folder.lstat().st_uid == _USER)


class Slot:
    """A copy, a note of the file that it belongs to, and a lock that a running editor holds."""

    def __init__(self, folder: Path, name: str) -> None:
        self.copy, self.note = folder / f"{name}{SUFFIX}", folder / f"{name}.origin"
        self.lock = QLockFile(str(folder / f"{name}.lock"))
        self.lock.setStaleLockTime(0)  # stale only once its process is gone
        self._noted = ""

    def write(self, work: Work) -> None:
        folder = self.copy.parent
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_ours(folder):
            raise PermissionError(f"{folder} is another user's")
        if not self.lock.isLocked():
            self.lock.tryLock(0)
        note = json.dumps([work.graph.path and str(work.graph.path), work.on_disk])
        if note != self._noted or not self.note.exists():
            write_atomically(self.note, note.encode())
            self._noted = note
        save(work.graph, self.copy)

    def read(self) -> Work:
        graph, origin, on_disk = load(self.copy), None, ""
        with suppress(OSError, ValueError):  # without its note, the work comes back as an unsaved graph
            origin, on_disk = json.loads(self.note.read_bytes())
        graph.path = Path(origin) if origin else None
        return Work(graph, on_disk)

    def discard(self) -> None:
        for path in (self.copy, self.note):
            with suppress(OSError):
                path.unlink()
        self.lock.unlock()


def abandoned() -> Iterator[Slot]:
    """The copies that no running editor holds, locked for this one."""
    for folder in filter(_is_ours, folders()):
        for path in sorted(folder.glob(f"*{SUFFIX}")):
            slot = Slot(folder, path.name.removesuffix(SUFFIX))
            # On a full disk no lock can be taken, and the work must be offered all the same.
            if slot.lock.tryLock(0) or not os.path.exists(slot.lock.fileName()):
                yield slot


class RecoveryCopy(QObject):
    """There is a copy while `work` returns some, and none otherwise."""

    tried = Signal(str)  # why the work has no copy, or nothing

    def __init__(self, parent: QObject, work: Callable[[], Work | None]) -> None:
        super().__init__(parent)
        self._work, name = work, secrets.token_hex(8)
        self.slots = [Slot(folder, name) for folder in folders()]
        self._timer = QTimer(self, singleShot=True, interval=DELAY_MS)
        self._timer.timeout.connect(self.write)

    def write_soon(self) -> None:
        if not self._timer.isActive():  # steady editing must not put it off
            self._timer.start()

    def write(self) -> None:
        """Into the first slot that takes it. If none does, the older copies stay, and it is tried again."""
        if (work := self._work()) is None:
            self.discard()
            return
        faults = []
        for slot in self.slots:
            try:
                slot.write(work)
            except (OSError, GraphError) as error:
                faults.append(error)
            else:
                self.discard(but=slot)
                return
        self.tried.emit(str(faults[0]))
        self._timer.start()

    def discard(self, but: Slot | None = None) -> None:
        self._timer.stop()
        for slot in self.slots:
            if slot is not but:
                slot.discard()
        self.tried.emit("")
