"""Ties views to the canvas: selected nodes light their lines and boxes, and a click on those selects the nodes."""

from collections.abc import Collection

from PySide6.QtCore import QObject

from ikun.gui.live import Live
from ikun.gui.panes.code_view import CodeView
from ikun.gui.panes.diagram_view import DiagramView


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
        selected = self._live.selected
        for code, follows in self._codes.items():
            code.light_nodes(selected, reveal=follows)
        for diagram in self._diagrams:
            diagram.select(selected)
