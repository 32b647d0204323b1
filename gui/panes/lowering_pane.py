"""The compiler's passes as a timeline, and what each one did to this graph."""

from collections.abc import Sequence

from PySide6.QtCore import QSignalBlocker, Qt, QTimer
from PySide6.QtWidgets import QLineEdit, QSplitter, QStackedWidget, QTabBar

from ikun.gui.live import Live
from ikun.gui.panes.code_view import CodeView
from ikun.gui.panes.cost_chart import CostChart
from ikun.gui.panes.diagram_view import DiagramView
from ikun.gui.panes.find_bar import FindBar
from ikun.gui.panes.linking import Linked, light_selection
from ikun.gui.panes.pane import Pane
from ikun.gui.panes.rules_view import RulesView
from ikun.gui.panes.schedule_view import ScheduleView
from ikun.gui.panes.timeline import PassList, Scrubber
from ikun.gui.theme import theme, ui_font
from ikun.gui.widgets import Elided, action, button, column, holding, label, row
from ikun.gui.widgets.banner import Banner
from ikun.gui.widgets.icons import icon
from ikun.lowering.explain.diagram import Diagram
from ikun.lowering.explain.listing import Listing
from ikun.lowering.explain.stages import Summary
from ikun.lowering.explain.units import counted_if_any, in_seconds, joined
from ikun.lowering.target import TARGETS
from ikun.runtime.stepcheck import Verdict, conclusion
from ikun.runtime.worker.jobs import CheckSteps, SchedulesAt, StepCosts, StepGraph, StepRules, StepText
from ikun.runtime.worker.wire import Failure

_PLAY_MS, _SCHEDULE_TAB = 900, 4


class LoweringPane(Pane):
    def __init__(self, live: Live) -> None:
        super().__init__(live)
        self.steps: Sequence[Summary] = ()
        self.scrubber, self.passes, self.banner = Scrubber(), PassList(), Banner()
        self.graph, self.text, self.rules, self.chart = DiagramView(), CodeView("ir"), RulesView(live), CostChart()
        self.schedule = ScheduleView(live)
        self.find_bar = FindBar(lambda: [self.text])
        self.search = QLineEdit(placeholderText="Search", toolTip="Search the passes, their rules and their remarks")
        self.title, self.facts, self.summary = label(), Elided(), label(muted=True, wrap=True)
        self.tabs = QTabBar(expanding=False, usesScrollButtons=False)
        self._views, self._pages = QStackedWidget(), QStackedWidget()
        self._opened_rules: frozenset[str] = frozenset()
        self._text_position = -1
        self._checked_build = live.build
        self._has_costs = self._is_checking = False
        self._player = QTimer(self, interval=_PLAY_MS)

        self.back = action(self, "Previous Step", "step-back", lambda: self.step(-1), "F7")
        self.forward = action(self, "Next Step", "step-forward", lambda: self.step(1), "F8")
        self.play = action(self, "Play the Steps", "play", self._toggle_play, checkable=True)
        self.hide_idle = action(self, "Hide Passes That Change Nothing", "eye-off", self._filter, checkable=True)
        self.check = action(self, "Check Each Step", "shield-check", self._check)
        self.restore = action(self, "Switch Every Pass On", "undo-2", lambda: live.set_skipped(()))
        self._restore_button = button(self.restore)
        self._lay_out()

        link = Linked(live, self)
        link.add_code(self.text)
        link.add_diagram(self.graph)
        self.claim("Ctrl+F", self._find)
        self._player.timeout.connect(self._play_on)
        self.scrubber.valueChanged.connect(self._moved)
        self.scrubber.valueChanged.connect(self._leave_schedule)
        self.passes.currentRowChanged.connect(self.scrubber.setValue)
        self.passes.switched.connect(live.set_pass_enabled)
        self.chart.step_picked.connect(self.scrubber.setValue)
        self.rules.rule_opened.connect(self._open_rule)
        self.search.textChanged.connect(self._filter)
        self.search.returnPressed.connect(lambda: self.step(1, wrap=True))
        self.tabs.currentChanged.connect(self._tab_changed)
        self.schedule.outdated.connect(self.outdate)
        theme.changed.connect(self.outdate)
        live.compiled.connect(self._take_steps)
        live.document_changed.connect(self._take_steps)
        live.values_changed.connect(self._samples_changed)
        live.settings_changed.connect(self._settings_changed)
        for signal in (live.values_changed, live.document_changed):
            signal.connect(self._forget_check)
        self._take_steps()
        self.hide_idle.setChecked(True)

    def _lay_out(self) -> None:
        text = holding(column(self.text, self.find_bar))
        for title, view in (("Graph", self.graph), ("Diff", text), ("Rules", self.rules), ("Cost", self.chart)):
            self.tabs.addTab(title)
            self._views.addWidget(view)
        self.title.setFont(ui_font(12, bold=True))
        self.search.setMinimumWidth(40)
        # Its height must not follow its text, or the view below would jump at each step.
        self.summary.setFixedHeight(2 * self.summary.fontMetrics().lineSpacing() + 1)
        self.summary.setAlignment(Qt.AlignmentFlag.AlignTop)
        tools = row(self.search, self._restore_button, button(self.hide_idle), button(self.check), gap=1)
        heading = column(row(self.title, self.facts, margins=(0, 0), gap=8), self.summary, margins=(8, 2))
        sides = QSplitter(childrenCollapsible=False)
        sides.addWidget(holding(column(tools, self.passes)))
        sides.addWidget(holding(right := column(heading, self._views)))
        right.setStretchFactor(self._views, 1)
        sides.setStretchFactor(1, 1)
        sides.setSizes([158, 400])
        transport = map(button, (self.back, self.play, self.forward))
        self.tabs.addTab("Schedule")
        self._pages.addWidget(sides)
        self._pages.addWidget(self.schedule)
        bar = row(*transport, self.scrubber, self.tabs, margins=(4, 0))
        self.setLayout(whole := column(bar, self.banner, self._pages))
        whole.setStretchFactor(self._pages, 1)

    def _tab_changed(self, tab: int) -> None:
        """The schedule is that of the whole lowering, so it takes the place of the passes too."""
        self._views.setCurrentIndex(tab)
        self._pages.setCurrentIndex(int(tab == _SCHEDULE_TAB))
        self.outdate()

    def _leave_schedule(self) -> None:
        if self.tabs.currentIndex() == _SCHEDULE_TAB:
            self.tabs.setCurrentIndex(0)

    @property
    def position(self) -> int:
        return self.scrubber.value()

    def step(self, by: int, wrap: bool = False) -> bool:
        """Goes to the next pass in that direction that is listed. False if there is none."""
        listed = [at for at in range(len(self.steps)) if not self.passes.isRowHidden(at)][::by]
        ahead = [at for at in listed if (at - self.position) * by > 0] or (listed if wrap else [])
        if ahead:
            self.scrubber.setValue(ahead[0])
        return bool(ahead)

    def refresh(self) -> None:
        if not self.steps:
            self.graph.show_diagram(Diagram())
            self.text.show_listing(Listing())
            self.rules.clear()
            self.chart.show_failure("")
            self.schedule.show_schedules(SchedulesAt((), {}))
            return
        ask, build, position, steps = self.live.compiler.ask, self.live.build, self.position, self.steps
        match self.tabs.currentIndex():
            case 0:
                ask(StepGraph(build, position), self.graph.show_diagram, self._fail, keep_stale=True)
            case 1:
                ask(
                    StepText(build, position), lambda text: self._show_text(text, position), self._fail, keep_stale=True
                )
            case 2:
                job = StepRules(build, position, self._opened_rules)
                ask(job, lambda examples: self.rules.show_rules(steps[position], examples), self._fail)
            case 4:
                self.schedule.refresh()
            case 3 if not self._has_costs:
                self._has_costs = True
                ask(
                    StepCosts(build),
                    lambda found: self.chart.show_costs(steps, *found),
                    lambda failure: self.chart.show_failure(failure.message),
                )

    def _fail(self, failure: Failure) -> None:
        self.banner.report(self.live, failure)

    def _show_text(self, text: Listing, position: int) -> None:
        self.text.show_listing(text)
        light_selection(self.live.document, self.text)
        if position != self._text_position:
            self.text.reveal({line for line, mark in enumerate(text.marks) if mark != " "})
        self._text_position = position
        self.find_bar.search()

    def _take_steps(self) -> None:
        results, target = self.live.results, self.live.target
        self.steps = results.codes[target].steps if target in results.codes else ()
        self._has_costs = False
        self.scrubber.show_steps(self.steps)
        with QSignalBlocker(self.passes):
            self.passes.show_steps(self.steps)
        self.text.set_stale(target in results.failures)
        for each in (self.back, self.forward, self.play, self.check):
            each.setEnabled(bool(self.steps))
        if not self.passes.verdicts and not self._is_checking:
            self.banner.say("")
        self._filter()
        self._moved()

    def _samples_changed(self) -> None:
        self._has_costs = False
        if self._views.currentWidget() is self.chart or self.tabs.currentIndex() == _SCHEDULE_TAB:
            self.outdate()

    def _moved(self) -> None:
        live = self.live
        self.chart.set_position(self.position)
        self._opened_rules = frozenset()
        if self.steps:
            with QSignalBlocker(self.passes):
                self.passes.setCurrentRow(self.position)
            step = self.steps[self.position]
            time = in_seconds(step.seconds) if step.seconds and not step.skipped else ""
            facts = joined(
                " · ", step.effect, counted_if_any(len(step.remarks), "remark"), time, TARGETS[live.target].title
            )
            is_stale = live.target in live.results.failures
            self.title.setText(step.name)
            self.facts.set_text(*((f"stale · {facts}", "red") if is_stale else (facts, "muted")))
            self.summary.setText(step.summary)
        else:
            self.title.clear()
            self.facts.set_text("")
            self.summary.setText(f"The passes appear here once the graph compiles for {TARGETS[live.target].title}.")
        self.outdate()

    def _filter(self) -> None:
        words = self.search.text().casefold().split()
        for position, step in enumerate(self.steps):
            texts = [step.name, step.summary, *(" ".join(rule) for rule in step.rules)]
            everything = " ".join(texts + [remark.message for remark in step.remarks]).casefold() if words else ""
            is_idle = self.hide_idle.isChecked() and not (step.changed or step.skipped or step.remarks)
            is_named = words and all(word in step.name for word in words)
            self.passes.setRowHidden(position, not is_named and (is_idle or not all(w in everything for w in words)))

    def _find(self) -> None:
        if self.tabs.currentIndex() == 1 and not self.passes.hasFocus():
            self.find_bar.open()
        else:
            self.search.setFocus()

    def _open_rule(self, name: str) -> None:
        self._opened_rules |= {name}
        self.outdate()

    def _toggle_play(self) -> None:
        self.play.setIcon(icon("pause" if self.play.isChecked() else "play"))
        if not self.play.isChecked():
            self._player.stop()
            return
        if not any(step.changed for step in self.steps[self.position + 1 :]):
            self.scrubber.setValue(0)
        self._player.start()

    def _play_on(self) -> None:
        """Only the passes that did something are worth a pause."""
        ahead = [at for at, step in enumerate(self.steps) if at > self.position and step.changed]
        if ahead:
            self.scrubber.setValue(ahead[0])
        self.play.setChecked(len(ahead) > 1)

    def _check(self) -> None:
        live = self.live
        self._forget_check()
        self._is_checking = True
        self.banner.say("Running each step on the sample inputs…", offer=("Stop", self.stop_check))
        live.checker.ask(CheckSteps(live.build, live.results.trusted), self._checked, self._check_failed, self._judged)

    def stop_check(self) -> None:
        if self._is_checking:
            self._is_checking = False
            self.live.checker.cancel()
            self.banner.say("")

    def _judged(self, verdict: Verdict) -> None:
        self.passes.verdicts[verdict.stage] = verdict
        self.passes.viewport().update()

    def _checked(self, _: None) -> None:
        self._is_checking = False
        last = list(self.passes.verdicts.values())[-1]
        if last.ok and not all(verdict.was_run for verdict in self.passes.verdicts.values()):
            self.banner.say(conclusion(self.passes.verdicts.values()), "yellow", ("Dismiss", self._forget_check))
        elif last.ok:
            done = f"All {len(self.passes.verdicts)} steps agree with the interpreter on the sample inputs."
            self.banner.say(done, "green", ("Dismiss", self._forget_check))
        else:
            self.scrubber.setValue(len(self.passes.verdicts) - 1)
            self.banner.report(self.live, Failure(last.message, last.node), f"“{last.stage}” is the first to differ: ")

    def _check_failed(self, failure: Failure) -> None:
        self._is_checking = False
        self.banner.report(self.live, failure, "The steps cannot be checked: ", then=self._check)

    def _settings_changed(self) -> None:
        if self.live.build != self._checked_build:
            self._forget_check()

    def _forget_check(self) -> None:
        self._checked_build = self.live.build
        self.stop_check()
        self.banner.say("")
        self.passes.verdicts.clear()
        self.passes.skipped = self.live.results.skip
        self._restore_button.setVisible(bool(self.passes.skipped))
        self.passes.viewport().update()
