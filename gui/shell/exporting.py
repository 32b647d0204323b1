"""File > Export: a kernel's source, a bundle, or a picture. The worker compiles; the files are written here."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from PySide6.QtCore import QProcess
from PySide6.QtWidgets import QFileDialog

from ikun.gui.canvas.geometry import FEW_NODES
from ikun.gui.document import Document
from ikun.gui.picture import save_picture
from ikun.gui.shell.files import GRAPH_FILTER, usual_folder
from ikun.gui.shell.page import Page
from ikun.gui.shell.waiting import wait_for
from ikun.gui.shell.workbench import Workbench
from ikun.gui.theme import theme
from ikun.gui.widgets.dialogs import ask, choose_new_file, confirm
from ikun.gui.widgets.picker import Choice, Picker
from ikun.model.document.file import write_atomically
from ikun.model.errors import GraphError
from ikun.runtime.worker.jobs import ExportBundle, ExportSource

_REFUSAL = "Cannot export"
SOURCES = {"cuda": ("CUDA", ".cu"), "metal": ("Metal", ".metal"), "cpu": ("C++", ".cpp")}


@contextmanager
def _reporting(bench: Workbench) -> Iterator[None]:
    bench.finish_typing()
    try:
        yield
    except (GraphError, OSError) as error:
        ask(bench, _REFUSAL, more=str(error))


def _protect_inputs(page: Page, path: Path) -> None:
    from ikun.model.elaborate.overwriting import protect_inputs

    protect_inputs([path], page.document.graph)


def export_source(bench: Workbench, page: Page, target: str, fixes_sizes: bool = False) -> None:
    (language, suffix), name = SOURCES[target], page.document.graph.name
    with _reporting(bench):
        if (source := wait_for(bench, ExportSource(target, fixes_sizes), "Export", _REFUSAL)) is None:
            return
        if path := choose_new_file(
            bench, usual_folder(bench), f"Export {language}", name, f"{language} (*{suffix})", (suffix,)
        ):
            _protect_inputs(page, path)
            write_atomically(path, source.encode(errors="replace"))
            bench.announced.emit(f"Exported {path}")


def export_picture(bench: Workbench, page: Page, suffix: str) -> None:
    with _reporting(bench):
        name = page.document.graph.name
        if path := choose_new_file(
            bench, usual_folder(bench), "Export Picture", name, f"Pictures (*{suffix})", (suffix,)
        ):
            _protect_inputs(page, path)
            if len(page.canvas.drawing.boxes) > FEW_NODES:
                _draw_apart(bench, page.document, path)
            else:
                save_picture(page.canvas.drawing, path)
                bench.announced.emit(f"Exported {path}")


def _draw_apart(bench: Workbench, document: Document, path: Path) -> None:
    """A large picture takes seconds, so another process draws it. Closing the window waits for that."""
    process = QProcess(bench)

    def ended() -> None:
        if process.exitStatus() == QProcess.ExitStatus.NormalExit and process.exitCode() == 0:
            bench.announced.emit(f"Exported {path}")
        else:
            said = bytes(process.readAllStandardError().data()).decode(errors="replace").strip()
            ask(bench, _REFUSAL, more=said.rpartition("\n")[2] or process.errorString())
        process.deleteLater()

    process.finished.connect(ended)
    bench.closing.connect(process.waitForFinished)
    process.start(sys.executable, ["-P", "-m", "ikun.gui.picture"])
    process.write(pickle.dumps((document.graph, path, theme.colours.dark, document.trail, document.thumbnails)))
    process.closeWriteChannel()
    bench.announced.emit(f"Drawing {path.name}…")


def choose_bundle(bench: Workbench, page: Page, fixes_sizes: bool = False) -> None:
    from ikun.emit.bundles import KINDS

    style, export = ("accent", "package"), partial(export_bundle, bench, page, fixes_sizes=fixes_sizes)
    choices = [Choice(kind, partial(export, kind), "", style, about) for kind, about in KINDS.items()]
    about = "A torch bundle whose gradient is not derived, but is a graph of your own, which you choose next."
    choices.append(Choice("torch, with a backward graph", partial(export, "torch", True), "", style, about))
    Picker(page.canvas, "Export as", choices)


def export_bundle(
    bench: Workbench, page: Page, kind: str, with_backward: bool = False, fixes_sizes: bool = False
) -> None:
    from ikun.emit.bundles import WouldOverwrite, write_bundle

    with _reporting(bench):
        start, backward = str(usual_folder(bench)), None
        if with_backward:
            backward = QFileDialog.getOpenFileName(bench, "The Backward Graph", start, GRAPH_FILTER)[0]
            if not backward:
                return
        job = ExportBundle(kind, backward, bench.live.results.trusted, fixes_sizes)
        if (bundle := wait_for(bench, job, "Export", _REFUSAL)) is None:
            return
        if not (folder := QFileDialog.getExistingDirectory(bench, "Export into Folder", start)):
            return
        try:
            written = write_bundle(bundle, Path(folder))
        except WouldOverwrite as error:
            names = "\n".join(str(path) for path in error.paths)
            if not confirm(bench, "Replace files that this export did not write?", "Replace", names):
                return
            written = write_bundle(bundle, Path(folder), force=True)
        bench.announced.emit(f"Exported {len(written)} files to {folder}")
        if bundle.notes:
            ask(bench, f"Exported {len(written)} files", more="\n".join(bundle.notes))
