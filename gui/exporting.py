"""File > Export: a kernel's source, a bundle, or a picture. The compiler is imported only when it is asked for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtWidgets import QFileDialog

from ikun.gui.dialogs import ask, confirm
from ikun.gui.files import GRAPH_FILTER, choose_new_file, usual_folder
from ikun.gui.page import Page
from ikun.gui.picker import Choice, Picker
from ikun.gui.picture import save_picture
from ikun.model.errors import GraphError, RunError
from ikun.model.file import load, write_atomically

if TYPE_CHECKING:
    from ikun.gui.window import Window

SOURCES = {"cuda": ("CUDA", ".cu"), "metal": ("Metal", ".metal"), "cpu": ("C++", ".cpp")}


@contextmanager
def _reporting(window: Window, page: Page) -> Iterator[None]:
    window.finish_typing()
    try:
        yield
    except (GraphError, RunError, OSError) as error:
        if isinstance(error, GraphError) and (ids := [each.node for each in error.diagnostics if each.node]):
            page.document.reveal(ids[:1])
        ask(window, "Cannot export", more="\n".join(str(error).splitlines()[:8]))


def export_source(window: Window, page: Page, target: str) -> None:
    from ikun.emit import compile

    language, suffix = SOURCES[target]
    with _reporting(window, page):
        source, name = compile(page.document.graph, target).source, page.document.graph.name
        if path := choose_new_file(window, f"Export {language}", name, f"{language} (*{suffix})", (suffix,)):
            write_atomically(path, source.encode())
            window.statusBar().showMessage(f"Exported {path}", 6000)


def export_picture(window: Window, page: Page, suffix: str) -> None:
    with _reporting(window, page):
        if path := choose_new_file(
            window, "Export Picture", page.document.graph.name, f"Pictures (*{suffix})", (suffix,)
        ):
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
    from ikun.emit.bundles import WouldOverwrite, render_bundle, write_bundle

    with _reporting(window, page):
        start, backward = str(usual_folder(window)), None
        if with_backward:
            if not (name := QFileDialog.getOpenFileName(window, "The Backward Graph", start, GRAPH_FILTER)[0]):
                return
            backward = load(name)
        bundle = render_bundle(page.document.graph, kind, backward)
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
