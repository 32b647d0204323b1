"""The progress of a search for a faster schedule, and the offer of what it found."""

from PySide6.QtWidgets import QProgressBar, QWidget

from ikun.gui.live import Live
from ikun.gui.widgets import column
from ikun.gui.widgets.banner import Banner
from ikun.lowering.explain.units import counted, in_seconds
from ikun.model.editing.faces import node_title
from ikun.runtime.worker.jobs import Tuned

_NOTCHES = 100


class TuningView(QWidget):
    def __init__(self, live: Live) -> None:
        super().__init__()
        self._live = live
        self.tuned: Tuned | None = None
        self.bar, self.banner = QProgressBar(maximum=_NOTCHES, textVisible=False), Banner()
        self.caveat = Banner()
        self.bar.setFixedHeight(4)
        self.bar.setStyleSheet("* { border: none; background: palette(base); } ::chunk { background: palette(link); }")
        self.setLayout(column(self.bar, self.banner, self.caveat))
        self.clear()

    def clear(self) -> None:
        self.tuned = None
        self.bar.hide()
        self.banner.say("")
        self.caveat.say("")

    def begin(self) -> None:
        self.bar.setValue(0)
        self.bar.show()

    def advance(self, tuned: Tuned) -> None:
        self.tuned = tuned
        self.bar.setValue(round(_NOTCHES * tuned.done))

    @property
    def status(self) -> str:
        tuned = self.tuned
        return f"{counted(tuned.trials, 'schedule')} tried · best {in_seconds(tuned.best)} a call" if tuned else ""

    def conclude(self) -> None:
        """Offers the best so far, so a search that is stopped is not lost."""
        tuned, graph = self.tuned, self._live.document.graph
        self.bar.hide()
        self.caveat.say(tuned.caveat if tuned else "", "yellow")
        if tuned and tuned.choices:
            choices = ", ".join(f"{kind} {setting} on {node_title(graph, id)}" for id, kind, setting in tuned.choices)
            gain = f"{tuned.untuned / tuned.best:.2f} times as fast at these sizes"
            checked = tuned.checked and f" Checked against {tuned.checked}."
            self.banner.say(f"{choices}: {gain}.{checked}", "green", ("Apply", self._apply))
        elif tuned:
            self.banner.say("No schedule that was tried beats the compiler's own at these sizes.")

    def _apply(self) -> None:
        assert self.tuned is not None
        document, changes = self._live.document, self.tuned.changes
        added = changes.keys() - set(document.graph)
        self.clear()
        document.adopt("Apply the tuned schedule", changes)
        document.reveal(added or changes)
