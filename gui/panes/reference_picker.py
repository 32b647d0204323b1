"""The choice of what a run is compared with: the interpreter, or a Python function of the user's."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QComboBox, QFileDialog

from ikun.gui.live import Live
from ikun.gui.widgets.dialogs import ask
from ikun.gui.widgets.picker import Choice, Picker
from ikun.model.errors import GraphError
from ikun.model.importing.source import Source, definitions

ANOTHER_FUNCTION = "A Python function…"


class ReferencePicker(QComboBox):
    """A function is run only once the user has picked its file, or has agreed to the code that the graph names."""

    chosen = Signal()

    def __init__(self, live: Live) -> None:
        super().__init__(toolTip="What the outputs are compared with", maximumWidth=170)
        self._live = live
        self._listed: list[Source | None] = []
        self.activated.connect(self._choose)
        live.document_changed.connect(self._fill)
        live.edited.connect(self._fill)
        self._fill()

    def _fill(self) -> None:
        current = self._live.results.against
        self._listed = list(dict.fromkeys([None, Source.of(self._live.document.graph), current]))
        self.clear()
        self.addItems([*(f"vs {each.name}" if each else "vs interpreter" for each in self._listed), ANOTHER_FUNCTION])
        self.setCurrentIndex(self._listed.index(current))

    def _choose(self, index: int) -> None:
        try:
            if index == len(self._listed):
                self._browse()
            elif (source := self._listed[index]) in (None, self._live.results.against) or self._agrees_to(source):
                self._use(source)
        except GraphError as error:
            ask(self, "Cannot compare with that function", more=str(error))
        self._fill()

    def _agrees_to(self, source: Source | None) -> bool:
        assert source is not None
        more = "The graph names this Python code, which can do anything that you can. Run it only if you trust it."
        question = f"Run {source.name} of {source.label}?"
        return ask(self, question, "Trust", "Cancel", more=more, details=source.text(), is_risky=True) == "Trust"

    def _browse(self) -> None:
        path = self._live.document.path
        name = QFileDialog.getOpenFileName(self, "Compare with", str(path.parent if path else ""), "Python (*.py)")[0]
        if not name:
            return
        sources = [Source(each.name, Path(name)) for each in definitions(Source("", Path(name)).tree())]
        if not sources:
            raise GraphError(f"{Path(name).name} defines no function that has parameters")
        if len(sources) == 1:
            self._use(sources[0])
        else:
            Picker(self, "Compare with", [Choice(each.name, partial(self._use, each)) for each in sources])

    def _use(self, source: Source | None) -> None:
        self._live.results.against = source
        self._fill()
        self.chosen.emit()
