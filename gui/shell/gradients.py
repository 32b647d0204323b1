"""Compile > Make Backward Graph, and the way from the nodes of one graph to those of the other."""

from ikun.gui.counterparts import counterpart, linked_nodes
from ikun.gui.shell.page import Page
from ikun.gui.shell.waiting import wait_for
from ikun.gui.shell.workbench import Workbench
from ikun.runtime.worker.jobs import MakeBackward


def make_backward(bench: Workbench, page: Page) -> None:
    bench.finish_typing()
    if (graph := wait_for(bench, MakeBackward(), "Make Backward Graph", "Cannot make the backward graph")) is not None:
        graph.path = None  # or Save would replace a file that is there
        made = bench.add_page(Page(graph, ""), bench.pages.index(page) + 1)
        made.document.undo_stack.resetClean()
        bench.announced.emit("Compile > Go to Linked Nodes leads from a selection to its nodes in the other graph")


def go_to_linked(bench: Workbench, page: Page) -> None:
    documents = bench.live.open_documents()
    if (other := counterpart(page.document, documents)) is None:
        bench.announced.emit("No forward or backward graph of this one is open")
        return
    linked = linked_nodes(page.document, other)
    bench.show_page(bench.pages[documents.index(other)])
    other.reveal(linked)
    if page.document.selection and not linked:
        bench.announced.emit("No node here is linked to that selection")
