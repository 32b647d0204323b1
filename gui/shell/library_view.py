"""Shows a library's function as a graph."""

from ikun.gui.canvas import operations
from ikun.gui.shell import files
from ikun.gui.shell.page import Page
from ikun.gui.shell.workbench import Workbench
from ikun.model.document.graph import Graph
from ikun.model.editing import library
from ikun.model.editing.edit import Edit
from ikun.model.editing.wiring import settle
from ikun.model.language import standard
from ikun.model.samples.files import moved_samples


def open_function(bench: Workbench, page: Page, id: str) -> None:
    """A file beside the graph is opened itself. One of `std` is shown in a copy of the graph, as that node calls it, so
    that its nodes have types and values.
    """
    graph = page.document.graph
    if (function := library.called_function(graph, graph[id])) is None:
        page.canvas.say("This node calls no function of a library")
        return
    if function.path != standard.PATH:
        files.open_path(bench, function.path)
        return
    edit, title = Edit(Graph(graph.nodes(), graph.data)), f"{standard.MODULE}.{function.definition.symbol}"
    edit.apply(moved_samples(graph, None))
    edit.set_data(name=title)
    module = library.copy_in(edit, id)
    settle(edit)
    shown = Page(edit.graph, "")
    shown.document.locked = f"{title} is part of the library. Copy it in to edit it"
    shown.document.go_to((module,))

    def copy_in() -> None:
        bench.remove_page(shown)
        if page in bench.pages and id in page.document.graph:
            bench.show_page(page)
            page.document.reveal([id])
            operations.copy_function_in(page.canvas)

    shown.notice.say(
        f"{title}, as {page.document.title} calls it. It can only be read here.", "blue", ("Copy In to Edit", copy_in)
    )
    bench.add_page(shown, bench.pages.index(page) + 1)
