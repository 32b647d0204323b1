"""Opening, saving, closing and recovering documents, with the questions that keep work from being lost."""

import os
from pathlib import Path

from PySide6.QtWidgets import QFileDialog

from ikun.gui.shell import importing, recovery
from ikun.gui.shell.page import Page, fingerprint
from ikun.gui.shell.start import EXAMPLES
from ikun.gui.shell.workbench import Workbench
from ikun.gui.state import recent_files, remember_file
from ikun.gui.widgets.dialogs import ask, choose_new_file, confirm
from ikun.model.document.file import SUFFIX, load, save
from ikun.model.errors import GraphError
from ikun.model.importing.source import Source
from ikun.model.samples.files import moved_samples

GRAPH_FILTER = f"IKun graphs (*{SUFFIX});;JSON files (*.json);;All files (*)"


def usual_folder(bench: Workbench) -> Path:
    known = [bench.page.document.path if bench.page else None, *recent_files()]
    return next((path.parent for path in known if path), Path.cwd())


def _page_of(bench: Workbench, path: Path) -> Page | None:
    real = os.path.realpath(path)
    return next(
        (page for page in bench.pages if page.document.path and os.path.realpath(page.document.path) == real), None
    )


def _read(path: Path) -> Page:
    """An example, or a file in another program's format, becomes an unsaved copy."""
    on_disk = fingerprint(path)  # before reading, so that a change in between is noticed
    graph = load(path)
    if graph.converted or path.resolve().parent == EXAMPLES.resolve():
        graph.path, on_disk = None, ""
    else:
        remember_file(path.absolute())
    return Page(graph, on_disk)


def open_path(bench: Workbench, path: Path) -> None:
    """A file that cannot be read changes nothing."""
    if page := _page_of(bench, path):
        bench.show_page(page)
        return
    if path.suffix.lower() == ".py":
        importing.offer(bench, Source("", path.absolute()))
        return
    try:
        bench.add_page(_read(path))
    except GraphError as error:
        ask(bench, f"Cannot open {path.name}", more=str(error))


def open_chosen(bench: Workbench) -> None:
    for name in QFileDialog.getOpenFileNames(bench, "Open", str(usual_folder(bench)), GRAPH_FILTER)[0]:
        open_path(bench, Path(name))


def import_chosen(bench: Workbench) -> None:
    if name := QFileDialog.getOpenFileName(bench, "Import", str(usual_folder(bench)), "Python (*.py)")[0]:
        importing.offer(bench, Source("", Path(name).absolute()))


def reload(bench: Workbench, page: Page) -> None:
    document = page.document
    if document.path is None:
        return
    if document.is_modified and not confirm(bench, f"Drop your changes to {document.title} and reload it?", "Reload"):
        return
    try:
        bench.replace_page(page, _read(document.path))
    except GraphError as error:
        page.warn_of_change(f"was changed, and cannot be read: {error}", can_reload=False)


def save_page(bench: Workbench, page: Page) -> bool:
    bench.finish_typing()
    document = page.document
    if document.path is None:
        return save_page_as(bench, page)
    now = fingerprint(document.path)
    if now == page.on_disk and now and not document.is_modified:
        return True
    if now not in (page.on_disk, ""):
        text, more = f"{document.title} was changed by another program.", "Saving here would replace that version."
        answer = ask(bench, text, "Save As…", "Overwrite", "Cancel", more=more)
        if answer != "Overwrite":
            return answer != "Cancel" and save_page_as(bench, page)
    return _write(bench, page, document.path)


def save_page_as(bench: Workbench, page: Page) -> bool:
    bench.finish_typing()
    path = choose_new_file(
        bench, usual_folder(bench), "Save As", page.document.title.removesuffix(SUFFIX), GRAPH_FILTER, (SUFFIX, ".json")
    )
    if path and _page_of(bench, path) not in (None, page):
        ask(bench, f"{path.name} is open in another tab.", more="Close that tab first, or choose another name.")
        return False
    return path is not None and _write(bench, page, path)


def _write(bench: Workbench, page: Page, path: Path) -> bool:
    document = page.document
    moved, graph = {} if path == document.path else moved_samples(document.graph, path), document.graph
    if moved:
        (graph := graph.copy()).apply(moved)
    try:
        save(graph, path)
    except GraphError as error:
        cause = str(error).removeprefix("cannot save ")
        more = f"{cause}\nThe file on disk is as it was, and your work is still open."
        answer = ask(bench, f"Cannot save {path.name}", "Save As…", "Cancel", more=more)
        return answer != "Cancel" and save_page_as(bench, page)
    document.graph.path = path
    document.apply("Follow the Sample Files", moved)
    document.undo_stack.setClean()
    document.saved.emit()
    remember_file(path)
    bench.announced.emit(f"Saved {path}")
    return True


def may_close(bench: Workbench, page: Page) -> bool:
    bench.finish_typing()
    if not page.document.is_modified:
        return True
    bench.show_page(page)
    answer = ask(bench, f"Save the changes to {page.document.title}?", "Save", "Discard", "Cancel")
    return save_page(bench, page) if answer == "Save" else answer == "Discard"


def close_page(bench: Workbench, page: Page) -> None:
    if may_close(bench, page):
        bench.remove_page(page)


def offer_recovery(bench: Workbench) -> None:
    for slot in recovery.abandoned():
        try:
            graph, on_disk = slot.read()
        except GraphError:
            slot.lock.unlock()
            continue
        name = graph.path.name if graph.path else graph.name
        more = "IKun Studio stopped before it was saved. Your own file stays as it is until you save."
        answer = ask(bench, f"Recover the unsaved work on {name}?", "Recover", "Discard", "Not Now", more=more)
        if answer == "Recover":
            if graph.path and (same := _page_of(bench, graph.path)):
                if same.document.is_modified:
                    graph.path, on_disk = None, ""
                else:
                    bench.remove_page(same)
            page = bench.add_page(Page(graph, on_disk))
            page.recovery.slots.append(slot)
            page.document.undo_stack.resetClean()
            page.check_disk()
        elif answer == "Discard":
            slot.discard()
        else:
            slot.lock.unlock()
