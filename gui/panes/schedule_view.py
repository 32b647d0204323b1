"""Each kernel's schedule: what was chosen and why, its layout, and the other candidates to try."""

from collections.abc import Sequence

from PySide6.QtCore import QSignalBlocker, Signal
from PySide6.QtWidgets import QComboBox, QPlainTextEdit, QSizePolicy, QStackedWidget, QTabBar, QWidget

from ikun.gui.live import Live
from ikun.gui.panes.code_view import CodeView
from ikun.gui.panes.layout_picture import COLOURINGS, LayoutPicture, WarpAccesses
from ikun.gui.panes.sizes_field import SizesField
from ikun.gui.theme import ui_font
from ikun.gui.widgets import Elided, Table, column, holding, label, row
from ikun.gui.widgets.banner import Banner
from ikun.gui.widgets.icons import icon
from ikun.lowering.explain.schedules import Option, Schedule
from ikun.lowering.explain.units import in_seconds
from ikun.runtime.worker.jobs import Schedules, SchedulesAt, Tried, TrySchedule
from ikun.runtime.worker.wire import Failure

_REFUSED = "Not usable"
_SOURCE_TAB = len(COLOURINGS) + 1


class ScheduleView(QWidget):
    outdated = Signal()

    def __init__(self, live: Live) -> None:
        super().__init__()
        self._live = live
        self.schedules: Sequence[Schedule] = ()
        self.tried: Tried | None = None
        self.kernels, self.sizes, self.banner = QComboBox(accessibleName="Kernel"), SizesField(live), Banner()
        self.sentence, self.stored = label(wrap=True), label(muted=True, wrap=True)
        self.candidates = Table(["Candidate", "Predicted", "Limited by", "How"], most_rows=4, wide=3)
        self.tabs, self.splits = QTabBar(expanding=False, usesScrollButtons=False), Elided()
        self.picture, self.pointed, self.accesses = LayoutPicture(), label(), WarpAccesses()
        self.refusals = QPlainTextEdit(readOnly=True, accessibleName=_REFUSED)
        self.source, self._views = CodeView("cuda"), QStackedWidget()
        self._lay_out()
        self.sizes.changed.connect(self.outdated)
        self.sizes.refused.connect(lambda why: self.banner.say(why, "red"))
        self.kernels.activated.connect(self._pick_kernel)
        self.candidates.currentItemChanged.connect(self._try)
        self.tabs.currentChanged.connect(self._draw)
        self.picture.pointed.connect(self._show_pointed)
        for signal in (live.values_changed, live.document_changed):
            signal.connect(self._forget_trial)
        self.show_schedules(SchedulesAt((), {}))

    def _lay_out(self) -> None:
        # In a small dock this gives way, and does not make the pane's other tabs as large as itself.
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.sentence.setFont(ui_font(12, bold=True))
        self.kernels.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.candidates.setToolTip("Click a candidate to try it. The predictions only rank them: Profile is far closer")
        for words in (self.sentence, self.stored, self.pointed):
            words.setContentsMargins(8, 3, 8, 4)
            words.setMinimumWidth(40)
        for each in COLOURINGS:
            self.tabs.addTab(f"By {each}")
        self._views.addWidget(holding(drawn := column(self.picture, self.pointed, self.accesses)))
        self.tabs.setTabToolTip(self.tabs.addTab(_REFUSED), "The recipes that do not suit this kernel, and why")
        self._views.addWidget(self.refusals)
        self._views.addWidget(self.source)
        drawn.setStretchFactor(self.picture, 1)
        bar = row(self.kernels, label("Sizes", muted=True), self.sizes, margins=(8, 4), gap=8)
        bar.setStretchFactor(self.kernels, 1)
        bar.setStretchFactor(self.sizes, 1)
        self._below = holding(column(row(self.tabs, self.splits, gap=12), self._views))
        self.setLayout(whole := column(bar, self.sentence, self.stored, self.candidates, self.banner))
        whole.addWidget(self._below, 100)
        whole.addStretch(1)

    @property
    def schedule(self) -> Schedule | None:
        return self.schedules[self.kernels.currentIndex()] if self.schedules else None

    @property
    def option(self) -> Option | None:
        at, options = self.candidates.currentIndex().row(), self.schedule.options if self.schedule else ()
        return options[at] if 0 <= at < len(options) else None

    def refresh(self) -> None:
        self._live.compiler.ask(Schedules(self._live.build, self.sizes.values), self.show_schedules, self._fail)

    def _fail(self, failure: Failure) -> None:
        self.banner.report(self._live, failure)

    def show_schedules(self, found: SchedulesAt) -> None:
        self.sizes.show_used(found.sizes)
        at, self.schedules = self.kernels.currentIndex(), found.schedules
        self.kernels.clear()
        self.kernels.addItems([", ".join(each.kernels) for each in found.schedules])
        self.kernels.setCurrentIndex(at if 0 <= at < len(found.schedules) else 0)
        self._show_schedule()

    def _pick_kernel(self) -> None:
        self._show_schedule()
        if self.schedule:
            self._live.document.reveal(self.schedule.origins)

    def _show_schedule(self) -> None:
        schedule = self.schedule
        self.sentence.setText(schedule.sentence if schedule else "No kernel runs at these sizes.")
        self.stored.setText(" ".join(schedule.stored) if schedule else "")
        self.stored.setVisible(bool(self.stored.text()))
        with QSignalBlocker(self.candidates):
            self.candidates.clear()
            for at, each in enumerate(schedule.options if schedule else ()):
                how = each.sentence if at else "chosen"
                item = self.candidates.add_row([each.name, in_seconds(each.seconds), each.limit, how])
                if not at:
                    item.setIcon(0, icon("circle-check", "green"))
                    self.candidates.setCurrentItem(item)
        refusals = schedule.refusals if schedule else {}
        self.refusals.setPlainText("\n".join(f"{name}: {why}" for name, why in refusals.items()))
        for part in (self.candidates, self._below):
            part.setVisible(self.option is not None)
        self._try()

    def _draw(self) -> None:
        option, at = self.option, self.tabs.currentIndex()
        self.splits.set_text(str(option.layout) if option else "")
        self._views.setCurrentIndex(max(at - len(COLOURINGS) + 1, 0))
        self.picture.show_layout(option.layout if option else None, COLOURINGS[at % len(COLOURINGS)])

    def _show_pointed(self) -> None:
        self.pointed.setText(self.picture.description())
        self.accesses.show_warp(self.option, self.picture.owner)

    def _forget_trial(self) -> None:
        self.tried = None
        self._live.profiler.cancel(TrySchedule)
        self.tabs.removeTab(_SOURCE_TAB)
        self.banner.say("")

    def _try(self) -> None:
        schedule, option, live = self.schedule, self.option, self._live
        self._forget_trial()
        self._draw()
        if schedule and option and option is not schedule.options[0]:
            self.banner.say(f"Trying “{option.name}”…")
            job = TrySchedule(live.build, self.sizes.values, schedule.origins, option.name)
            live.profiler.ask(job, self._show_trial, self._fail, self._show_trial)

    def _show_trial(self, tried: Tried) -> None:
        assert self.option is not None
        self.tried, self.source.language = tried, self._live.target
        self.source.show_listing(tried.source)
        self.source.scroll_to(tried.first_kernel)
        if self.tabs.count() == _SOURCE_TAB:
            self.tabs.addTab("Source")
        text = f"Trying “{self.option.name}”."
        if tried.estimates:
            now, then = map(in_seconds, tried.estimates)
            text += f" The profiler estimates {then} a call on an H100, against {now} as it is."
        self.banner.say(text, "blue", ("Keep", self._keep), ("Back", self._show_schedule))

    def _keep(self) -> None:
        assert self.tried is not None and self.option is not None
        self._live.document.adopt(f"Keep the schedule “{self.option.name}”", self.tried.changes)
