"""File > Export: a kernel's source, a bundle, or a picture. The worker compiles; the files are written here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QEventLoop, Qt, QTimer
from PySide6.QtWidgets import QFileDialog, QProgressDialog

from ikun.gui.picture import save_picture
from ikun.gui.shell.files import GRAPH_FILTER, choose_new_file, usual_folder
from ikun.gui.shell.page import Page
from ikun.gui.widgets.dialogs import ask, confirm
from ikun.gui.widgets.picker import Choice, Picker
from ikun.model.document.file import write_atomically
from ikun.model.errors import GraphError
from ikun.runtime.worker.jobs import ExportBundle, ExportSource
from ikun.runtime.worker.wire import Failure, Job, Result

if TYPE_CHECKING:
    from ikun.gui.shell.window import Window

SOURCES = {"cuda": ("CUDA", ".cu"), "metal": ("Metal", ".metal"), "cpu": ("C++", ".cpp")}
_QUICK_MS = 400  # an export that takes longer shows a dialog


def _refuse(window: Window, why: str) -> None:
    ask(window, "Cannot export", more="\n".join(why.splitlines()[:8]))


@contextmanager
def _reporting(window: Window) -> Iterator[None]:
    window.finish_typing()
    try:
        yield
    except (GraphError, OSError) as error:
        _refuse(window, str(error))


def _compiled(window: Window, page: Page, job: Job[Result]) -> Result | None:
    """Waits for the worker, while the window paints but takes no edit. None if it fails or is cancelled."""
    compiler, answers = window.docks.panes.live.compiler, list[Result | Failure]()
    dialog, pause = QProgressDialog("Compiling…", "Cancel", 0, 0, window), QEventLoop()
    dialog.setWindowTitle("Export")
    dialog.setWindowModality(Qt.WindowModality.ApplicationModal)

    def end_if_answered() -> None:
        if not compiler.has(type(job)):
            pause.quit()
            dialog.accept()

    compiler.ask(job, answers.append, answers.append)
    compiler.busy_changed.connect(end_if_answered)
    QTimer.singleShot(_QUICK_MS, pause, pause.quit)
    pause.exec(QEventLoop.ProcessEventsFlag.ExcludeUserInputEvents)
    if compiler.has(type(job)):
        dialog.exec()
    compiler.busy_changed.disconnect(end_if_answered)
    compiler.cancel(type(job))
    dialog.reset()  # or it would show itself after a while
    dialog.deleteLater()
    if not isinstance(answer := next(iter(answers), None), Failure):
        return answer
    if answer.node is not None:
        page.document.reveal([answer.node])
    _refuse(window, answer.message)
    return None


def _protect_inputs(page: Page, path: Path) -> None:
    from ikun.model.elaborate.overwriting import protect_inputs

    protect_inputs([path], page.document.graph)


def export_source(window: Window, page: Page, target: str) -> None:
    (language, suffix), name = SOURCES[target], page.document.graph.name
    with _reporting(window):
        if (source := _compiled(window, page, ExportSource(target))) is None:
            return
        if path := choose_new_file(window, f"Export {language}", name, f"{language} (*{suffix})", (suffix,)):
            _protect_inputs(page, path)
            write_atomically(path, source.encode(errors="replace"))
            window.statusBar().showMessage(f"Exported {path}", 6000)


def export_picture(window: Window, page: Page, suffix: str) -> None:
    with _reporting(window):
        name = page.document.graph.name
        if path := choose_new_file(window, "Export Picture", name, f"Pictures (*{suffix})", (suffix,)):
            _protect_inputs(page, path)
            save_picture(page.canvas.sheet, path)
            window.statusBar().showMessage(f"Exported {path}", 6000)


def choose_bundle(window: Window, page: Page) -> None:
    from ikun.emit.bundles import KINDS

    style = ("accent", "package")
    choices = [
        Choice(kind, partial(export_bundle, window, page, kind), "", style, about) for kind, about in KINDS.items()
    ]
    about = "A torch bundle whose gradient is computed by a second graph, which you choose next."
    choices.append(
        Choice("torch, with a backward graph", partial(export_bundle, window, page, "torch", True), "", style, about)
    )
    Picker(page.canvas, "Export as", choices)


def export_bundle(window: Window, page: Page, kind: str, with_backward: bool = False) -> None:
    from ikun.emit.bundles import WouldOverwrite, write_bundle

    with _reporting(window):
        start, backward = str(usual_folder(window)), None
        if with_backward:
            backward = QFileDialog.getOpenFileName(window, "The Backward Graph", start, GRAPH_FILTER)[0]
            if not backward:
                return
        job = ExportBundle(kind, backward, window.docks.panes.live.results.trusted)
        if (bundle := _compiled(window, page, job)) is None:
            return
        if not (folder := QFileDialog.getExistingDirectory(window, "Export into Folder", start)):
            return
        try:
            written = write_bundle(bundle, Path(folder))
        except WouldOverwrite as error:
            names = "\n".join(str(path) for path in error.paths)
            if not confirm(window, "Replace files that this export did not write?", "Replace", names):
                return
            written = write_bundle(bundle, Path(folder), force=True)
        window.statusBar().showMessage(f"Exported {len(written)} files to {folder}", 6000)
        if bundle.notes:
            ask(window, f"Exported {len(written)} files", more="\n".join(bundle.notes))
