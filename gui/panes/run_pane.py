"""Runs the graph on a device, here or on another machine, checks each of its entry points, and tunes it."""

from collections.abc import Callable, Sequence
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeySequence
from PySide6.QtWidgets import QFileDialog, QPushButton, QTreeWidgetItem

from ikun.gui.counterparts import counterpart, is_backward
from ikun.gui.document import Document
from ikun.gui.live import Live
from ikun.gui.panes.check_view import VERDICT_ICONS, CheckTable, MaskView
from ikun.gui.panes.device_picker import DevicePicker
from ikun.gui.panes.pane import Pane
from ikun.gui.panes.reference_picker import ReferencePicker
from ikun.gui.panes.tuning import TuningView
from ikun.gui.widgets import Elided, Table, action, column, label, row
from ikun.gui.widgets.banner import Banner
from ikun.gui.widgets.icons import icon
from ikun.lowering.explain.units import counted, in_bytes, in_seconds, joined
from ikun.lowering.target import TARGETS
from ikun.model.document.file import load
from ikun.model.document.graph import Graph
from ikun.model.editing.faces import without_ids
from ikun.model.errors import GraphError
from ikun.runtime.checking.results import Check, Outcome, overall
from ikun.runtime.devices import device_named
from ikun.runtime.worker.jobs import (
    CheckAll,
    CheckGradients,
    DeviceInfo,
    Devices,
    ListDevices,
    Report,
    Run,
    Speed,
    Tune,
    Tuned,
)
from ikun.runtime.worker.wire import Failure

_NODES = Qt.ItemDataRole.UserRole
_SMALL_BYTES, _TUNING_SECONDS = 32 << 20, 20.0


class RunPane(Pane):
    def __init__(self, live: Live) -> None:
        super().__init__(live)
        self.report: Report | None = None
        self.check: Check | None = None
        self.is_running = False
        self._passed_over = ""  # why a GPU that is here cannot be used
        self._has_changed = False  # since the run began
        self.devices, self.against = DevicePicker(), ReferencePicker(live)
        self.button, self.status, self.banner = QPushButton("Run"), Elided(), Banner()
        self.outcomes = Table(["Output", "Type", "Result"], most_rows=4, wide=2)
        self.times = Table(["Kernel", "Time", "Moves", "Of a copy"], most_rows=12)
        self.note = label(muted=True, wrap=True)
        self.run = action(self, "Run", "play", self._run, "Ctrl+Return")
        self.run.setShortcuts([self.run.shortcut(), QKeySequence("Ctrl+Enter")])
        self.tune = action(self, "Tune", "gauge", self._tune)
        self.check_all = action(self, "Check All", "shield-check", self._check_all, "Ctrl+Alt+Return")
        self.check_button = QPushButton("Check All", toolTip="Run at sizes that reach every entry point, and compare")
        self.calls, self.where = CheckTable(), MaskView()
        self.check_gradients = action(self, "Check Gradients", "shield-check", self._check_gradients)
        self.gradients_button = QPushButton("Check Gradients", toolTip="Compare them with finite differences")
        self.commands = [self.run, self.check_all, self.check_gradients, self.tune]
        self.tuning = TuningView(live)
        self.tune_button = QPushButton("Tune", toolTip="Look for a faster schedule on this device, at the sample sizes")
        self._task: Callable[[], None] = self._run

        self.button.setProperty("primary", True)
        self.times.setTextElideMode(Qt.TextElideMode.ElideLeft)  # kernels' names differ at their ends
        self.note.setMargin(8)
        self.note.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.note.setAlignment(Qt.AlignmentFlag.AlignTop)
        self.note.setMinimumSize(40, 16)
        bar = row(
            self.devices,
            self.against,
            self.button,
            self.check_button,
            self.gradients_button,
            self.tune_button,
            None,
            margins=(6, 4),
            gap=6,
        )
        results = column(self.outcomes, self.calls, self.times, self.note)
        results.setStretchFactor(self.note, 1)
        results.setStretchFactor(self.calls, 100)
        verdict, below = row(self.status, margins=(8, 3)), row(results, self.where, margins=(0, 0))
        self.setLayout(whole := column(bar, verdict, self.tuning, self.banner, below))
        whole.setStretchFactor(below, 1)

        self.button.clicked.connect(lambda: self.stop() if self.is_running else self._run())
        self.check_button.clicked.connect(self.check_all.trigger)
        self.gradients_button.clicked.connect(self.check_gradients.trigger)
        self.calls.outcome_chosen.connect(self._explain)
        self.outcomes.itemClicked.connect(lambda item: self.where.show_outcome(self._outcome_of(item)))
        self.tune_button.clicked.connect(self.tune.trigger)
        self.devices.chosen.connect(self._reset)
        self.against.chosen.connect(self._reset)
        self.devices.advised.connect(self.banner.say)
        for table in (self.outcomes, self.times):
            table.itemClicked.connect(self._reveal)
            table.itemActivated.connect(self._reveal)
        live.document_changed.connect(self._reset)
        live.values_changed.connect(self._graph_changed)
        self._reset()

    @property
    def device(self) -> DeviceInfo | None:
        return self.devices.device

    @property
    def _counterpart(self) -> Document | None:
        return counterpart(self.live.document, self.live.open_documents())

    def refresh(self) -> None:
        if not self.device and not self.live.runner.has(ListDevices):
            self.live.runner.ask(ListDevices(), self._take_devices, self._fail)

    def _take_devices(self, found: Devices) -> None:
        self._passed_over, was_asked_to_run = found.notice, self.is_running
        self.devices.offer(found.all, found.best)
        self.is_running = False
        self._reset()
        if was_asked_to_run:
            self._task()

    def _reset(self) -> None:
        self.stop()
        self._clear()
        self.devices.show_default()
        device = self.device
        self.status.set_text(device.summary if device else "", "muted")
        self.note.setText(
            "Run compares the outputs on the sample inputs with the interpreter's. Check All does so at sizes "
            "that reach every entry point of the source in the Code pane."
        )
        if device and device.lacks:
            self.banner.say(f"This machine cannot use {device.name}: {device.lacks}", "yellow")
        elif not self.devices.is_chosen:
            self.banner.say(self._passed_over, "yellow")
        self._set_running(False)
        self.outdate()

    def _clear(self) -> None:
        self.report = self.check = None
        self.where.show_outcome(None)
        self.banner.say("")
        self.note.clear()
        self.tuning.clear()
        for table in (self.outcomes, self.calls, self.times):
            table.clear()
            table.hide()

    def _set_running(self, running: bool) -> None:
        device, self.is_running = self.device, running
        self.button.setText("Stop" if running else "Run")
        self.button.setEnabled(not (device and device.lacks))
        self.check_all.setEnabled(not running and self.button.isEnabled())
        self.check_button.setEnabled(self.check_all.isEnabled())
        self.check_gradients.setEnabled(not running)
        self.gradients_button.setEnabled(not running)
        self.gradients_button.setVisible(is_backward(self.live.document.graph) or self._counterpart is not None)
        self.tune.setEnabled(not running and (device is None or (device.is_fast and not device.lacks)))
        self.tune_button.setEnabled(self.tune.isEnabled())

    def _begin(self, task: Callable[[], None]) -> DeviceInfo | None:
        """The device to do `task` on. If the devices are not yet known, `task` is called again once they are."""
        if not self.devices.finish_typing():
            return None
        device, self._task = self.device, task
        if device and device.lacks:
            return None
        self._clear()
        self._set_running(True)
        self._has_changed = False
        self.status.set_text("Starting…", "muted")
        self.refresh()
        return device

    def _named(self, device: DeviceInfo) -> str | None:
        return device.name if self.devices.is_chosen else None

    def _ran_on(self, device: str, notice: str) -> None:
        self.devices.show_device(device)
        self.banner.say(notice, "yellow")

    def _run(self) -> None:
        if self.live.runner.has(Tune) or self.live.runner.has(CheckAll):
            self.stop()
        if device := self._begin(self._run):
            results = self.live.results
            job = Run(self._named(device), results.skip, results.trusted, results.against)
            self.live.runner.ask(job, self._show, self._fail, lambda doing: self.status.set_text(f"{doing}…"))

    def _check_all(self) -> None:
        if device := self._begin(self._check_all):
            job = CheckAll(self._named(device), self.live.build, self.live.results.trusted, self.live.results.against)
            self.live.runner.ask(job, self._checked, self._fail, self._check_advanced)

    def _check_advanced(self, check: Check) -> None:
        self.status.set_text(f"Checking on {check.device}: {len(check.calls)} of {check.planned} calls…")
        self.calls.show_check(check, is_over=False)

    def _checked(self, check: Check) -> None:
        self._set_running(False)
        self.check = check
        self.calls.show_check(check, is_over=True)
        is_whole = check.agrees and not check.unchecked
        self.status.set_text(check.summary, "green" if is_whole else "red" if check.agrees is False else "yellow")
        if self._has_changed:
            self._graph_changed()

    def _check_gradients(self) -> None:
        if other := self._counterpart:
            self._check_with(other.graph.copy())
        elif is_backward(self.live.document.graph):
            self._check_with_file()
        else:
            self._check_with(None)

    def _check_with_file(self) -> None:
        document = self.live.document
        title = f"The {'Forward' if is_backward(document.graph) else 'Backward'} Graph"
        folder = str(document.path.parent) if document.path else ""
        if path := QFileDialog.getOpenFileName(self, title, folder, "Graphs (*.json)")[0]:
            try:
                self._check_with(load(path))
            except GraphError as error:
                self.banner.say(str(error), "red")

    def _check_with(self, other: Graph | None) -> None:
        """None is the derived backward graph."""
        self.stop()
        if self.device is None:  # the list of devices would clear the result when it came
            self._begin(partial(self._check_with, other))
            return
        self._clear()
        self._set_running(True)
        self._task, self._has_changed = partial(self._check_with, other), False
        self.status.set_text("Taking finite differences…", "muted")
        job = CheckGradients(
            other, is_backward(self.live.document.graph) and other is not None, self.live.results.trusted
        )
        self.live.runner.ask(job, partial(self._gradients_checked, other), self._fail)

    def _gradients_checked(self, other: Graph | None, outcomes: list[Outcome]) -> None:
        self._set_running(False)
        self.report = Report(outcomes, None, "reference", "", "finite differences", {})
        self._list(outcomes)
        verdicts = {each.agrees for each in outcomes}
        if False in verdicts:
            self.status.set_text("Differs from finite differences", "red")
        elif None in verdicts:
            self.status.set_text("Finite differences cannot tell on these samples", "yellow")
        else:
            self.status.set_text("Agrees with finite differences", "green")
        checked = "The derived backward graph was checked." if other is None else f"The other graph was {other.name}."
        self.banner.say(checked, "blue", ("Choose a file…", self._check_with_file))
        self.note.setText("Both graphs ran in the interpreter, in f64, on the forward graph's samples at small sizes.")
        if self._has_changed:
            self._graph_changed()

    def _list(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            item = self.outcomes.add_row([outcome.name, outcome.type, outcome.message])
            item.setIcon(0, icon(*VERDICT_ICONS[outcome.agrees]))
            item.setData(0, _NODES, [outcome.node])
        self.outcomes.show()

    def _explain(self, outcome: Outcome) -> None:
        self.where.show_outcome(outcome)
        self.note.setText(outcome.message if outcome.agrees is False else "")

    def _outcome_of(self, item: QTreeWidgetItem) -> Outcome | None:
        return self.report.outcomes[self.outcomes.indexOfTopLevelItem(item)] if self.report else None

    def _tune(self) -> None:
        if device := self._begin(self._tune):
            self.tuning.begin()
            self.note.setText(
                "Each schedule is compiled, checked and timed. Other work on the device upsets the times."
            )
            job = Tune(self._named(device), _TUNING_SECONDS, self.live.results.trusted)
            self.live.runner.ask(job, self._tuned, self._fail, self._tuning_advanced)

    def _tuning_advanced(self, tuned: Tuned) -> None:
        self._ran_on(tuned.device, tuned.notice)
        self.tuning.advance(tuned)
        self.status.set_text(self.tuning.status)

    def _tuned(self, tuned: Tuned) -> None:
        self._set_running(False)
        self._tuning_advanced(tuned)
        self.tuning.conclude()

    def stop(self) -> None:
        if self.is_running:
            self._set_running(False)
            self.live.runner.stop()
            self.status.set_text("Stopped", "muted")
            self.tuning.conclude()

    def _graph_changed(self) -> None:
        self._has_changed = True
        if self.live.runner.has(Tune) or self.tuning.tuned:
            self.stop()
            self.tuning.clear()
            self.status.set_text("The graph or its samples have changed: tune again", "yellow")
        elif self.report or self.check:
            self.status.set_text("The graph or its samples have changed since this run", "yellow")

    def _fail(self, failure: Failure) -> None:
        self._set_running(False)
        self.tuning.conclude()
        self.status.set_text("" if failure.untrusted else "Failed", "red")
        self.banner.report(self.live, failure, then=self._task)
        if self.banner.toolTip() and not failure.untrusted:  # the banner has only its start
            self.note.setText(without_ids(self.live.document.graph, failure.message[:2000]))
        if failure.node is not None:
            self.live.document.reveal([failure.node])

    def _show(self, report: Report) -> None:
        self._ran_on(report.device, report.notice)
        self._set_running(False)
        self.report, speed = report, report.speed
        self._list(report.outcomes)
        agrees, launched = overall(each.agrees for each in report.outcomes), sum(report.entries.values())
        verdict = {True: f"Agrees with {report.against}", False: f"Differs from {report.against}", None: "Ran"}[agrees]
        share = f"{launched} of {counted(len(report.entries), 'entry point')} ran" if report.entries else ""
        # Green is kept for a run that leaves untried no kernel of the source that is on screen.
        is_shown = device_named(report.device).target == self.live.target and not self.live.fixes_sizes
        is_whole = agrees and is_shown and launched == len(report.entries)
        colour = "red" if agrees is False else "green" if is_whole else "text"
        unseen = (
            ""
            if is_shown
            else f"The {TARGETS[self.live.target].title} in the Code pane did not run: Check All runs it."
        )
        timed = f"{in_seconds(speed.seconds)} a call" if speed else ""
        self.status.set_text(joined(" · ", f"{verdict} on {report.device}", share, timed), colour)
        self.where.show_outcome(next((outcome for outcome in report.outcomes if outcome.mask), None))
        no_time = "No time is shown: on this device it would say nothing of the kernel's speed."
        self.note.setText(
            joined("\n", joined(" ", _entries_text(report), unseen), self._show_speed(speed) if speed else no_time)
        )
        if self._has_changed:
            self._graph_changed()

    def _show_speed(self, speed: Speed) -> str:
        """Returns the notes on it."""
        for kernel in speed.kernels:
            cost, seconds = kernel.cost, max(kernel.seconds, 1e-9)
            name = kernel.name if cost.launches <= 1 else f"{kernel.name} × {cost.launches:,}"
            share = "?" if cost.guessed else f"{cost.bytes / seconds / speed.bytes_per_second:.0%}"
            item = self.times.add_row([name, in_seconds(seconds), f"{in_bytes(cost.bytes / seconds)}/s", share])
            item.setData(0, _NODES, sorted(kernel.origins))
        notes = [f"A plain copy moves {in_bytes(speed.bytes_per_second)}/s here."]
        if speed.caveat:
            notes.append(speed.caveat)
        elif sum(kernel.cost.bytes for kernel in speed.kernels) < _SMALL_BYTES:
            notes.append("These samples are small enough to stay in the caches, so a kernel may beat the copy.")
        self.times.show()
        return " ".join(notes)

    def _reveal(self, item: QTreeWidgetItem) -> None:
        self.live.document.reveal(item.data(0, _NODES))


def _entries_text(report: Report) -> str:
    ran = [entry for entry, has_run in report.entries.items() if has_run]
    return f"Launched: {', '.join(ran[:12]) or 'nothing'}{'…' * (len(ran) > 12)}." if report.entries else ""
