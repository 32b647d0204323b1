"""Ties views to the canvas: selected nodes light their lines and boxes, and a click on those selects the nodes."""

from collections.abc import Callable, Collection, Iterable

from PySide6.QtCore import QObject

from ikun.gui.document import Document
from ikun.gui.live import Live
from ikun.gui.panes.code_view import CodeView
from ikun.gui.panes.diagram_view import DiagramView
from ikun.model.editing.edit import with_inlined


class Linked(QObject):
    def __init__(self, live: Live, parent: QObject) -> None:
        super().__init__(parent)
        self._live = live
        self._codes: dict[CodeView, bool] = {}
        self._diagrams: list[DiagramView] = []
        live.selection_changed.connect(self._light)

    def add_code(self, view: CodeView, follows: bool = True) -> None:
        """A view that `follows` scrolls to the selection's lines."""
        self._codes[view] = follows
        view.line_picked.connect(lambda line: self._pick(view.listing.origins[line]))

    def add_diagram(self, view: DiagramView) -> None:
        self._diagrams.append(view)
        view.nodes_picked.connect(self._pick)

    def _pick(self, nodes: Collection[str]) -> None:
        self._live.document.reveal(nodes)

    def _light(self) -> None:
        document = self._live.document
        nodes = with_inlined(document.graph, document.selection)
        for code, follows in self._codes.items():
            _light_lines(document, code, nodes, reveal=follows)
        for diagram in self._diagrams:
            diagram.select(nodes)


def light_selection(document: Document, view: CodeView) -> None:
    """After the view's text has changed."""
    _light_lines(document, view, with_inlined(document.graph, document.selection), reveal=False)


def _light_lines(document: Document, view: CodeView, nodes: set[str], reveal: bool) -> None:
    if nodes and (present := view.listing.nodes):
        # A Lambda, a context or a constant may have no line of its own: its neighbours stand in for it.
        dag = document.graph.dag
        nodes = (
            nodes & present or _nearest(nodes, present, dag.predecessors) or _nearest(nodes, present, dag.successors)
        )
    view.light_nodes(nodes, reveal)


def _nearest(start: set[str], wanted: frozenset[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    seen, edge = set(start), start
    while edge and not edge & wanted:
        edge = {neighbour for node in edge for neighbour in neighbours(node)} - seen
        seen |= edge
    return edge & wanted
