"""The estimated time of each launch on an H100, and what each line of its source costs."""

from PySide6.QtCore import QSignalBlocker, Qt, QTimer
from PySide6.QtWidgets import QCheckBox, QPushButton

from ikun.gui.live import Live
from ikun.gui.panes.line_counts import LineCounts
from ikun.gui.panes.linking import Linked, light_selection
from ikun.gui.panes.pane import Pane
from ikun.gui.panes.sizes_field import SizesField
from ikun.gui.panes.tuning import TuningView
from ikun.gui.theme import ui_font
from ikun.gui.widgets import Elided, Table, action, column, label, row
from ikun.gui.widgets.banner import Banner
from ikun.lowering.explain.listing import Listing
from ikun.runtime.profile import text
from ikun.runtime.profile.results import Profile, StepProfile
from ikun.runtime.worker.jobs import Estimate, TuneByEstimate, Tuned
from ikun.runtime.worker.wire import Failure

_CALM_MS, _TUNING_SECONDS = 300, 30.0


class ProfilePane(Pane):
    """Its sizes are its own, since the samples' are too small to keep a GPU busy. With none typed, it picks some."""

    def __init__(self, live: Live) -> None:
        super().__init__(live)
        self.profile: Profile | None = None
        self.sizes = SizesField(live)
        self.fixed = QCheckBox("Fixed", toolTip="Estimate the source for these sizes alone, not that for all sizes")
        self.tune_button = QPushButton("Tune", toolTip="Look for a schedule that is estimated to be faster")
        self.status, self.banner, self.tuning = Elided(), Banner(), TuningView(live)
        self.headline, self.details = label(wrap=True), label(muted=True, wrap=True)
        self.steps = Table([title.capitalize() for title in text.STEP_COLUMNS], most_rows=5)
        self.lines = LineCounts()
        self.commands = [action(self, "Profile", "cpu", self.outdate, "Ctrl+Shift+Return")]
        self._calm = QTimer(self, singleShot=True, interval=_CALM_MS)

        self.headline.setFont(ui_font(12, bold=True))
        self.steps.setTextElideMode(Qt.TextElideMode.ElideLeft)  # entry points differ at their ends
        for words in (self.headline, self.details):
            words.setContentsMargins(8, 3, 8, 4)
            words.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        bar = row(
            label("Sizes", muted=True), self.sizes, self.fixed, self.tune_button, self.status, margins=(8, 4), gap=8
        )
        bar.setStretchFactor(self.sizes, 2)
        bar.setStretchFactor(self.status, 1)
        self.setLayout(whole := column(bar, self.tuning, self.banner, self.headline, self.steps, self.details))
        whole.addWidget(self.lines, 1)

        Linked(live, self).add_code(self.lines.view)
        self.sizes.changed.connect(self._sizes_changed)
        self.fixed.toggled.connect(self._sizes_changed)
        self.sizes.refused.connect(lambda why: self.banner.say(why, "red"))
        self.tune_button.clicked.connect(lambda: self.stop() if self.is_tuning else self._tune())
        self.steps.currentItemChanged.connect(lambda: self._show_step(go_there=True))
        self.steps.itemActivated.connect(lambda: live.document.reveal(self.step.nodes if self.step else ()))
        self._calm.timeout.connect(self.outdate)
        live.document_changed.connect(self._document_changed)
        live.values_changed.connect(self._graph_changed)
        live.settings_changed.connect(self._calm.start)
        self._clear()

    @property
    def step(self) -> StepProfile | None:
        row = self.steps.currentIndex().row()
        return self.profile.steps[row] if self.profile and row >= 0 else None

    @property
    def is_tuning(self) -> bool:
        return self.live.profiler.has(TuneByEstimate)

    def refresh(self) -> None:
        live = self.live
        if not (live.is_paused and self.profile):
            self.status.set_text("Estimating…", "muted")
            live.profiler.ask(
                Estimate(live.results.skip, self.sizes.values, self.fixed.isChecked()), self._show, self._fail
            )

    def _sizes_changed(self) -> None:
        self._make_stale()
        self.outdate()

    def _document_changed(self) -> None:
        self._make_stale()
        self._clear()
        self.outdate()

    def _graph_changed(self) -> None:
        self._make_stale()
        self._calm.start()

    def _make_stale(self) -> None:
        self.stop()
        self.tuning.clear()
        self.live.profiler.cancel(Estimate)
        self._set_stale(True)
        self.status.set_text("Stale" if self.profile else "", "yellow")

    def _set_stale(self, is_stale: bool) -> None:
        self.lines.view.set_stale(is_stale)
        self.headline.setEnabled(not is_stale)
        self.tune_button.setEnabled(not is_stale)

    def _clear(self) -> None:
        self.profile = None
        self.banner.say("")
        self.headline.setText("Estimates the CUDA's time on an H100 from its machine code. Nothing is measured.")
        self.sizes.show_used({})
        self.steps.clear()
        self.lines.view.show_listing(Listing())
        self._show_step(go_there=False)

    def _fail(self, failure: Failure) -> None:
        self.stop()
        self._make_stale()
        self.banner.report(self.live, failure)

    def _show(self, profile: Profile) -> None:
        shown, self.profile = self.step, profile
        self.status.set_text("")
        self.banner.say(" ".join(profile.notes))
        self.headline.setText(text.headline(profile))
        self.sizes.show_used(profile.sizes)
        self.lines.view.show_listing(Listing(profile.source.split("\n")[:-1], profile.origins))
        light_selection(self.live.document, self.lines.view)
        self._set_stale(False)
        names, times = [step.name for step in profile.steps], [s.microseconds * s.count for s in profile.steps]
        is_same = shown is not None and shown.name in names
        with QSignalBlocker(self.steps):
            self.steps.clear()
            items = [self.steps.add_row(list(text.step_cells(step))) for step in profile.steps]
            if items:
                self.steps.setCurrentItem(
                    items[names.index(shown.name) if shown and is_same else times.index(max(times))]
                )
        self._show_step(go_there=not is_same)

    def _show_step(self, go_there: bool) -> None:
        kernel = self.step.kernel if self.step else None
        self.steps.setVisible(self.profile is not None)
        self.details.setText(" ".join(text.details(kernel)) if kernel else "")
        self.details.setVisible(kernel is not None)
        self.lines.show_kernel(kernel)
        if kernel and go_there:
            dearest = max(kernel.lines, key=lambda line: kernel.lines[line].instructions)
            self.lines.view.unfold_at(dearest)
            self.lines.view.centre_on(dearest)

    def _tune(self) -> None:
        assert self.profile is not None
        self.tuning.clear()
        self.tuning.begin()
        self.tune_button.setText("Stop")
        self.status.set_text("Starting…", "muted")
        self.live.profiler.ask(
            TuneByEstimate(self.profile.sizes, _TUNING_SECONDS), self._tuned, self._fail, self._tried
        )

    def _tried(self, tuned: Tuned) -> None:
        self.tuning.advance(tuned)
        self.status.set_text(self.tuning.status)

    def _tuned(self, tuned: Tuned) -> None:
        self._tried(tuned)
        self.stop()

    def stop(self) -> None:
        if self.is_tuning:
            self.live.profiler.stop()
        self.tune_button.setText("Tune")
        self.tuning.conclude()
