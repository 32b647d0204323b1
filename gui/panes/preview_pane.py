"""The value of the selected node on the sample inputs, beside the controls of those."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from PySide6.QtCore import QSignalBlocker, Qt, QTimer, Signal
from PySide6.QtWidgets import QComboBox, QSpinBox, QSplitter, QStackedWidget, QWidget

from ikun.gui.live import Live
from ikun.gui.panes.pane import Pane
from ikun.gui.panes.sample_panel import SamplePanel
from ikun.gui.panes.value_table import ValueTable
from ikun.gui.theme import code_font, theme, ui_font
from ikun.gui.widgets import Elided, action, button, column, holding, label, row
from ikun.gui.widgets.banner import Banner
from ikun.model.editing.edit import ids_of_kind
from ikun.model.editing.faces import node_title
from ikun.runtime.worker.jobs import Preview, Selection, Shown
from ikun.runtime.worker.wire import Failure

if TYPE_CHECKING:
    from ikun.gui.panes.plots import Plot

_LARGEST_INDEX, _SLOW_MS = (1 << 31) - 1, 1500


class Pickers(QWidget):
    """A spin box for each of some indices."""

    def __init__(self, title: str, tip: str, changed: Callable[[], None]) -> None:
        super().__init__(toolTip=tip)
        self.boxes: list[QSpinBox] = []
        self._changed = changed
        self._row = row(label(title, muted=True), margins=(2, 0), gap=3)
        self.setLayout(self._row)
        self.hide()

    @property
    def values(self) -> tuple[int, ...]:
        return tuple(box.value() for box in self.boxes)

    def offer(self, lengths: Sequence[int], values: Sequence[int]) -> None:
        while len(self.boxes) < len(lengths):
            self.boxes.append(box := QSpinBox(accessibleName=self.toolTip()))
            box.valueChanged.connect(self._changed)
            self._row.addWidget(box)
        for number, (box, value) in enumerate(zip(self.boxes, [*values, *[0] * len(self.boxes)])):
            with QSignalBlocker(box):
                box.setVisible(number < len(lengths))
                box.setMaximum(min(lengths[number] - 1, _LARGEST_INDEX) if number < len(lengths) else 0)
                if box.value() != value:
                    box.setValue(value)
        self.setVisible(bool(lengths))


class PreviewPane(Pane):
    slowed = Signal()

    def __init__(self, live: Live) -> None:
        super().__init__(live)
        self.node: str | None = None
        self.shown: Shown | None = None
        self._selection = Selection()
        self.samples, self.banner, self.table = SamplePanel(live), Banner(), ValueTable()
        self.title, self.facts, self.flaws = Elided("text"), Elided(), label()
        self.number, self.message = label(), label(muted=True, wrap=True)
        self.views = QComboBox(toolTip="How to show the value")
        self.fields = QComboBox(toolTip="The field to show", maximumWidth=110)
        self.element = Pickers("element", "Which element of each Map round this node", self._pick)
        self.indices = Pickers("at", "The index on each leading axis", self._pick)
        self.pin = action(self, "Stay on this node", "pin", self.outdate, checkable=True)
        self._stack = QStackedWidget()
        self._slow = QTimer(self, singleShot=True, interval=_SLOW_MS)
        self._slow.timeout.connect(self._say_slow)

        self.title.setFont(ui_font(12, bold=True))
        self.number.setFont(code_font(26))
        self.number.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        for widget in (self.message, self.number):
            widget.setAlignment(Qt.AlignmentFlag.AlignCenter)
            widget.setMargin(8)
            widget.setMinimumSize(40, 20)
        for page in (self.message, self.number, self.table):
            self._stack.addWidget(page)
        controls = row(
            self.title, self.element, self.indices, self.fields, self.views, button(self.pin), margins=(8, 2)
        )
        right = column(controls, self.banner, self._stack, row(self.facts, self.flaws, margins=(8, 2), gap=8))
        right.setStretchFactor(self._stack, 1)
        sides = QSplitter()
        sides.addWidget(self.samples)
        sides.addWidget(holding(right))
        sides.setCollapsible(1, False)
        sides.setStretchFactor(1, 1)
        sides.setSizes([205, 350])
        self.setLayout(column(sides))

        self.views.activated.connect(self._choose_view)
        self.fields.activated.connect(self._pick)
        live.selection_changed.connect(self._selected)
        live.document_changed.connect(self._forget)
        live.values_changed.connect(self._values_changed)
        live.files_reread.connect(self._values_changed)
        theme.changed.connect(self.outdate)
        self._say("")

    @cached_property
    def plot(self) -> "Plot":
        from ikun.gui.panes.plots import Plot

        plot = Plot()
        plot.hovered.connect(lambda text: self.facts.set_text(text or (self.shown.facts if self.shown else "")))
        self._stack.addWidget(plot)
        return plot

    def _subject(self) -> str | None:
        """The pinned node, or the one that is selected, or the one that was, or else an output."""
        document = self.live.document
        if len(document.selection) == 1 and not (self.pin.isChecked() and self.node in document.graph):
            return next(iter(document.selection))
        if self.node in document.graph:
            return self.node
        loose = [id for id in ids_of_kind(document.graph, "Export") if not document.graph.dag.out_degree(id)]
        return min(loose, key=lambda id: ("preview" not in document.graph[id].data, id), default=None)

    def refresh(self) -> None:
        live, node = self.live, self._subject()
        if node != self.node:
            self.node, self._selection = node, Selection(element=self._selection.element)
        if node is None:
            live.previewer.cancel(Preview)
            self.title.set_text("")
            self._say("Select a node to see its value on the sample inputs.")
            return
        saved = live.document.graph[node].data.get("preview")
        job = Preview(
            node,
            replace(self._selection, view=str(saved.get("view")) if isinstance(saved, dict) else "auto"),
            live.results.trusted,
        )
        self.title.set_text(node_title(live.document.graph, node))
        if self.shown is None or self.shown.node != node:
            self.facts.set_text("Computing…")
        is_same = self.shown is not None and self.shown.node == node
        self._slow.start()
        live.previewer.ask(job, self._show, self._fail, first=True, keep_stale=is_same)

    @property
    def is_slow(self) -> bool:
        return self.live.previewer.has(Preview) and not self._slow.isActive()

    def _say_slow(self) -> None:
        if self.is_slow:
            self.banner.say("This is taking a while…", offer=("Stop", self.stop))
            self.slowed.emit()

    def stop(self) -> None:
        if self.is_slow:
            self.live.previewer.stop()
            self._say("")
            self.banner.say("The preview was stopped.", offer=("Try again", self.refresh))

    def _selected(self) -> None:
        if self._subject() != self.node:
            self.outdate()

    def _values_changed(self) -> None:
        if not self.is_in_view:
            self.live.previewer.cancel()  # it may be at work on an endless loop
        if not self.live.is_paused:
            self.outdate()

    def _forget(self) -> None:
        self.node, self._selection = None, Selection()
        self.pin.setChecked(False)
        self._say("")
        self.outdate()

    def _pick(self) -> None:
        self._selection = Selection("auto", self.fields.currentText(), self.element.values, self.indices.values)
        self.outdate()

    def _choose_view(self) -> None:
        document = self.live.document
        if self.node is not None and self.node in document.graph:
            node = document.graph[self.node].with_data(preview={"view": self.views.currentText().lower()})
            document.apply("Change the preview", {node.id: node})
            self.outdate()

    def _say(self, text: str) -> None:
        self.shown = None
        self.message.setText(text)
        self._stack.setCurrentWidget(self.message)
        self.banner.say("")
        self.facts.set_text("")
        for control in (self.views, self.fields, self.indices, self.element, self.flaws):
            control.hide()

    def _fail(self, failure: Failure) -> None:
        has_elements = not self.element.isHidden()
        self._say("")
        self.element.setVisible(has_elements)  # another element may not fail
        self.banner.report(self.live, failure)

    def _show(self, shown: Shown | str) -> None:
        if isinstance(shown, str):
            self._say(shown)
            return
        self.shown = shown
        self.banner.say("In the loop's first round." * shown.is_first_round)
        self.facts.set_text(f"{shown.facts} · only the start is listed" if shown.data.get("is_cut") else shown.facts)
        self.flaws.setText(shown.flaws)
        self.flaws.setStyleSheet(f"color: {theme.colours.named('red' if 'NaN' in shown.flaws else 'orange').name()}")
        self.flaws.setVisible(bool(shown.flaws))
        _offer(self.views, [view.capitalize() for view in shown.views], shown.view.capitalize())
        _offer(self.fields, shown.fields, shown.field)
        self.element.offer(shown.elements, self._selection.element)
        self.indices.offer(shown.axes, self._selection.indices)
        page: QWidget
        if shown.view == "number":
            page = self.number
            self.number.setText(shown.data["text"])
        elif shown.view == "table":
            page = self.table
            self.table.show_cells(shown.data["cells"])
        else:
            page = plot = self.plot
            draw = {"line": plot.show_line, "histogram": plot.show_histogram, "picture": plot.show_picture}[shown.view]
            draw((shown.node, shown.field, shown.facts.partition(" · ")[0]), shown.data)
        self._stack.setCurrentWidget(page)


def _offer(box: QComboBox, choices: Sequence[str], chosen: str) -> None:
    if [box.itemText(number) for number in range(box.count())] != list(choices):
        box.clear()
        box.addItems(choices)
    box.setCurrentText(chosen)
    box.setVisible(len(choices) > 1)
