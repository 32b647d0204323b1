"""The value of the selected node on the sample inputs, beside the controls of those."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtCore import QBuffer, Qt, QTimer, Signal
from PySide6.QtGui import QGuiApplication, QImage
from PySide6.QtWidgets import QComboBox, QSplitter, QStackedWidget, QWidget

from ikun.gui.live import Live, saved_selection
from ikun.gui.panes.pane import Pane
from ikun.gui.panes.preview_controls import ColourBar, Pickers, Rounds
from ikun.gui.panes.sample_panel import SamplePanel
from ikun.gui.panes.value_table import ValueTable
from ikun.gui.theme import code_font, theme, ui_font
from ikun.gui.widgets import Elided, action, button, column, holding, label, row
from ikun.gui.widgets.banner import Banner
from ikun.gui.widgets.dialogs import choose_new_file
from ikun.model.document.file import write_atomically
from ikun.model.editing.edit import ids_of_kind, with_preview
from ikun.model.editing.faces import node_title
from ikun.model.errors import GraphError
from ikun.runtime.worker.jobs import COLOUR_MAPS, Preview, Selection, Shown, ValueFile
from ikun.runtime.worker.wire import Failure

if TYPE_CHECKING:
    from ikun.gui.panes.plots import Plot

_SLOW_MS = 1500
_FILE_KINDS = {".png": "Picture (*.png)", ".npy": "NumPy array (*.npy)", ".csv": "Table (*.csv)"}


class PreviewPane(Pane):
    slowed = Signal()

    def __init__(self, live: Live) -> None:
        super().__init__(live)
        self.node: str | None = None
        self.shown: Shown | None = None
        self._selection, self._last_shown = Selection(), ""
        self.samples, self.banner, self.table = SamplePanel(live), Banner(), ValueTable()
        self.title, self.facts, self.flaws = Elided("text"), Elided(), label()
        self.number, self.message = label(), label(muted=True, wrap=True)
        self.views = QComboBox(toolTip="How to show the value")
        self.fields = QComboBox(toolTip="The field to show", maximumWidth=110)
        self.element = Pickers("element", "Which element of each Map round this node", self._pick)
        self.indices = Pickers("at", "The index on each leading axis", self._pick)
        self.pin = action(self, "Stay on this node", "pin", self.outdate, checkable=True)
        self.colours = QComboBox(toolTip="The colour map")
        self.rounds, self.colour_bar = Rounds(), ColourBar()
        self.copy = action(self, "Copy the Preview", "copy", self._copy)
        self.save = action(self, "Save the Preview…", "save", self._save)
        self.commands = [self.copy, self.save]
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
        top = row(self.title, self.fields, self.views, self.colours, button(self.pin), margins=(8, 2))
        middle = row(self._stack, self.colour_bar, margins=(0, 0), gap=0)
        foot = row(self.facts, self.flaws, button(self.copy), button(self.save), margins=(8, 0), gap=4)
        right = column(
            top, row(self.element, self.indices, None, margins=(6, 0)), self.banner, middle, self.rounds, foot
        )
        right.setStretchFactor(middle, 1)
        sides = QSplitter()
        sides.addWidget(self.samples)
        sides.addWidget(holding(right))
        sides.setCollapsible(1, False)
        sides.setStretchFactor(1, 1)
        sides.setSizes([190, 350])
        self.setLayout(column(sides))

        self.views.activated.connect(lambda: self._keep(view=self.views.currentText().lower()))
        self.colours.activated.connect(lambda: self._keep(colours=self.colours.currentText().lower()))
        self.rounds.moved.connect(self._scrub)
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
            self.rounds.set_playing(False)
            self.node, self._selection = node, Selection(element=self._selection.element)
        if node is None:
            live.previewer.cancel(Preview)
            self.title.set_text("")
            self._say("Select a node to see its value on the sample inputs.")
            return
        self.title.set_text(node_title(live.document.graph, node))
        if self.shown is None or self.shown.node != node:
            self.facts.set_text("Computing…")
        is_same = self.shown is not None and self.shown.node == node
        self._slow.start()
        live.previewer.ask(self._job(node), self._show, self._fail, first=True, keep_stale=is_same)

    def _job(self, node: str) -> Preview:
        saved = saved_selection(self.live.document.graph[node])
        return Preview(
            node, replace(self._selection, view=saved.view, colours=saved.colours), self.live.results.trusted
        )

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

    def rest(self) -> None:
        self.rounds.set_playing(False)
        if self.live.previewer.has(Preview):
            self.live.previewer.cancel(Preview)  # it may be at work on an endless loop
            self.outdate()

    def _selected(self) -> None:
        if self._subject() != self.node:
            self.outdate()

    def _values_changed(self) -> None:
        if not self.live.is_paused:
            self.outdate()

    def _forget(self) -> None:
        self.node, self._selection = None, Selection()
        self.pin.setChecked(False)
        self._say("")
        self.outdate()

    def _pick(self) -> None:
        picked = self.fields.currentText(), self.element.values, self.indices.values
        self._selection = Selection("auto", *picked, self._selection.round)
        self.outdate()

    def _scrub(self) -> None:
        self._selection = replace(self._selection, round=self.rounds.slider.value())
        self.outdate()

    def _keep(self, **settings: str) -> None:
        document = self.live.document
        if self.node is not None and self.node in document.graph:
            document.apply("Change the preview", {self.node: with_preview(document.graph[self.node], **settings)})
            self.outdate()

    def _with_file(self, suffix: str, use: Callable[[bytes], object]) -> None:
        """A plot is taken as it is drawn, and all else at its full size from the worker."""
        if self.shown is None or self.shown.node not in self.live.document.graph:
            return
        if suffix == ".png" and self.shown.view != "picture":
            self._stack.grab().save(buffer := QBuffer(), "PNG")
            use(bytes(buffer.data().data()))
        else:
            job = ValueFile(self._job(self.shown.node), suffix)
            self.live.previewer.ask(job, use, partial(self.banner.report, self.live))

    def _copy(self) -> None:
        clipboard = QGuiApplication.clipboard()
        if self.shown and self.shown.view in ("number", "table"):
            self._with_file(".csv", lambda text: clipboard.setText(text.decode().replace(",", "\t").rstrip()))
        else:
            self._with_file(".png", lambda content: clipboard.setImage(QImage.fromData(content)))

    def _save(self) -> None:
        from ikun.model.elaborate.overwriting import protect_inputs

        graph, is_numbers = self.live.document.graph, self.shown and self.shown.view in ("number", "table")
        suffixes = (".npy", ".csv") if is_numbers else tuple(_FILE_KINDS)
        kinds = ";;".join(map(_FILE_KINDS.__getitem__, suffixes))
        path = choose_new_file(
            self, graph.path and graph.path.parent, "Save the Preview", self.title.text, kinds, suffixes
        )

        def write(path: Path, content: bytes) -> None:
            try:
                protect_inputs([path], graph)
                write_atomically(path, content)
            except (GraphError, OSError) as error:
                self.banner.say(f"Cannot save {path.name}: {error}", "red")
            else:
                self.facts.set_text(f"Saved {path}")

        if path:
            self._with_file(path.suffix.lower(), partial(write, path))

    def _say(self, text: str) -> None:
        self.shown = None
        self.message.setText(text)
        self._stack.setCurrentWidget(self.message)
        self.banner.say("")
        self.facts.set_text("")
        for control in (self.views, self.colours, self.fields, self.indices, self.element, self.flaws, self.colour_bar):
            control.hide()
        self.rounds.offer(None, False)
        for each in self.commands:
            each.setEnabled(False)

    def _fail(self, failure: Failure) -> None:
        kept = [each for each in (self.element, self.rounds) if not each.isHidden() and self._last_shown == self.node]
        self._say("")
        for control in kept:
            control.show()  # another element or round may not fail
        self.banner.report(self.live, failure)

    def _show(self, shown: Shown | str) -> None:
        if isinstance(shown, str):
            self._say(shown)
            return
        self.shown, self._last_shown, graph = shown, shown.node, self.live.document.graph
        for each in self.commands:
            each.setEnabled(True)
        self.rounds.offer(shown.rounds, shown.node in graph and graph[shown.node].kind == "Repeat")
        self.colour_bar.show_scale(shown.data.get("scale", b""), shown.data.get("range", (0, 1)))
        colours = shown.data.get("colours", "")
        _offer(self.colours, [each.capitalize() for each in COLOUR_MAPS if colours], colours.capitalize())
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
