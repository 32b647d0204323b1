"""The controls of the sample inputs. Each change is an edit of the document, so it is saved and can be undone."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import QSignalBlocker, Qt
from PySide6.QtGui import QWheelEvent
from PySide6.QtWidgets import QCheckBox, QComboBox, QFileDialog, QGridLayout, QLayout, QLineEdit, QScrollArea, QSlider

from ikun.gui.live import Live
from ikun.gui.panes.pane import Pane
from ikun.gui.theme import ui_font
from ikun.gui.widgets import Elided, as_html, column, holding, label, row, tool_button
from ikun.gui.widgets.banner import Banner
from ikun.model.document import type_variables
from ikun.model.editing.interface import names_in_order
from ikun.model.errors import GraphError
from ikun.model.ir.scalars import BOOL, I64, Scalar
from ikun.model.language.types import Type
from ikun.model.samples.files import written_path
from ikun.model.samples.recipes import FILLS, Field, Input, Recipe, inputs_of, sizes_of, with_size
from ikun.runtime.worker.jobs import CheckSamples, SampleFacts
from ikun.runtime.worker.wire import Failure

_NOTCHES, _MOST_FIELDS = 1000, 60
_SHORT_TITLES = {"deviation": "σ"}
_FILES = "Arrays and pictures (*.npy *.npz *.png *.jpg *.jpeg *.bmp *.tif *.tiff *.webp);;All files (*)"


class Entry(QLineEdit):
    """Hands on what `read` makes of its text. If that raises ValueError it turns red, and changes nothing."""

    def __init__(self, name: str, read: Callable[[str], Any], changed: Callable[[Any], None]) -> None:
        super().__init__(accessibleName=name, toolTip=name, minimumWidth=30)
        self._read, self._changed = read, changed
        self.editingFinished.connect(self._commit)

    def show_value(self, value: Any) -> None:
        if not (self.hasFocus() and self.isModified()):
            text = value if isinstance(value, str) else f"{value:g}" if isinstance(value, float) else json.dumps(value)
            self.setText(text)
            self.setCursorPosition(0)
            self._set_invalid(False)

    def _commit(self) -> None:
        if self.isModified():
            try:
                value = self._read(self.text().strip())
            except (ValueError, RecursionError):
                self._set_invalid(True)
            else:
                self.setModified(False)
                self._set_invalid(False)
                self._changed(value)

    def _set_invalid(self, invalid: bool) -> None:
        if invalid != bool(self.property("invalid")):
            self.setProperty("invalid", invalid)
            self.style().polish(self)


class Slider(QSlider):
    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()  # the wheel scrolls the panel, and must not edit what passes under it


class Choices(QComboBox):
    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()


def _number(text: str, least: float = -math.inf, whole: bool = False) -> float:
    value = float(text)
    if not (least <= value and abs(value) < 1e300) or (whole and (value % 1 or abs(value) > 2.0**64)):
        raise ValueError(text)
    return int(text) if text.lstrip("-").isdecimal() else int(value) if whole else value


def _listed(text: str) -> list[Any]:
    values: list[Any] = json.loads(text if text.startswith("[") else f"[{text}]", parse_constant=str)
    return values


class SamplePanel(Pane):
    def __init__(self, live: Live) -> None:
        super().__init__(live)
        self.controls: dict[tuple[str, str], Any] = {}  # by input (with its field) or size, and setting
        self.banner = Banner()
        self._inputs: dict[str, Input] = {}
        self._sizes: dict[str, int] = {}
        self._choices: dict[str, tuple[Scalar, ...]] = {}
        self._facts = SampleFacts({}, {})
        self._form: object = None
        self._updates: list[Callable[[], None]] = []
        self._drag: Hashable = None
        self._scroll = QScrollArea(widgetResizable=True)
        self._scroll.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self._scroll.setMinimumSize(120, 30)
        self.setLayout(column(self.banner, self._scroll))
        live.values_changed.connect(self.outdate)
        live.files_reread.connect(self.outdate)
        live.document_changed.connect(self.outdate)

    def refresh(self) -> None:
        self._read_graph()
        if self._drag is None:
            self.live.previewer.ask(CheckSamples(), self._take_facts, self._fail)

    def _read_graph(self) -> None:
        graph = self.live.document.graph
        self._inputs = inputs_of(graph)
        with contextlib.suppress(GraphError):  # the worker reports it
            self._sizes = sizes_of(graph, self._inputs)
        listed = (self._inputs.get(name) for name in names_in_order(graph, "Symbol"))
        fields = [(each, field) for each in listed if each for field in each.fields][:_MOST_FIELDS]
        form = list(self._sizes), [(each.name, field, self._recipe(each.name, field).fill) for each, field in fields]
        self._choices = type_variables.choices(graph)
        if (form, list(self._choices)) != self._form:
            self._form = form, list(self._choices)
            self._build(fields)
        for update in self._updates:
            update()

    def _take_facts(self, facts: SampleFacts) -> None:
        self._facts = facts
        self.banner.say("")
        self._read_graph()

    def _fail(self, failure: Failure) -> None:
        self._take_facts(SampleFacts({}, {}))
        self.banner.say(failure.message, "red")

    def _recipe(self, name: str, field: Field) -> Recipe:
        each = self._inputs[name]
        try:
            return each.recipe(field, self._sizes.get(name))
        except GraphError:
            return Input(name, each.node, each.type, {}).recipe(field)

    def _build(self, fields: list[tuple[Input, Field]]) -> None:
        self.controls, self._updates, self._drag = {}, [], None
        sizes = [self._size_entry(name) for name in self._sizes if name not in self._inputs]
        blocks = [*map(self._type_variable, self._choices), *([_pairs(sizes)] if sizes else [])]
        for each, field in fields:
            has_fill = field.sizes or self._recipe(each.name, field).is_given
            blocks.append((self._array if has_fill else self._scalar)(each.name, field))
        note = [] if blocks else [label("Each Symbol with a type gets a sample here.", muted=True, wrap=True)]
        if old := self._scroll.takeWidget():
            old.deleteLater()  # one of its controls may be in the middle of a signal
        self._scroll.setWidget(holding(column(*blocks, *note, None, margins=(8, 6), gap=9)))

    def _type_variable(self, name: str) -> QLayout:
        """The type that the editor shows, and all that a call may choose. An empty list removes the variable."""

        def written(scalars: Sequence[object]) -> dict[str, list[str]]:
            others = {each: list(map(str, some)) for each, some in self._choices.items()}
            return {each: some for each, some in (others | {name: list(map(str, scalars))}).items() if some}

        def store(title: str, scalars: Sequence[object]) -> None:
            with self.live.document.edit(title) as edit:
                edit.set_data(types=written(scalars) or None)

        def read(text: str) -> Sequence[Scalar]:
            try:
                return type_variables.read_choices(written(text.replace(",", " ").split())).get(name, ())
            except GraphError as error:
                self.banner.say(str(error), "red")
                raise ValueError from None

        def update() -> None:
            picker.clear()
            picker.addItems(sorted(map(str, self._choices[name])))
            picker.setCurrentText(self._choices[name][0].name)
            entry.show_value(", ".join(map(str, self._choices[name])))

        picker = self.controls[name, "type"] = Choices(accessibleName=f"The type shown for {name}")
        picker.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
        picker.textActivated.connect(
            lambda text: store("Pick a type", sorted(self._choices[name], key=lambda scalar: scalar.name != text))
        )
        entry = Entry(f"The types that a call may choose for {name}", read, partial(store, "Change a type's choices"))
        self.controls[name, "choices"] = entry
        self._updates.append(update)
        title = label(name)
        title.setFont(ui_font(12, bold=True))
        return column(row(title, picker, margins=(0, 0)), _pairs([("one of", entry)]), gap=3)

    def _size_entry(self, name: str) -> tuple[str, Entry]:
        def change(size: int) -> None:
            with self.live.document.edit("Change a sample size") as edit:
                edit.set_data(samples=with_size(edit.graph, name, min(size, I64.highest)))

        def update() -> None:
            giver = self._facts.fixed_by.get(name)
            entry.setEnabled(giver is None)
            entry.show_value(self._sizes[name] if giver is None else self._facts.sizes[name])

        entry = self.controls[name, "size"] = Entry("Sample size", partial(_number, least=0, whole=True), change)
        self._updates.append(update)
        return name, entry

    def _set(self, name: str, field: Field, **settings: Any) -> None:
        document = self.live.document
        if each := inputs_of(document.graph).get(name):
            node = document.graph[each.node].with_data(sample=each.with_settings(field.path, **settings))
            document.apply("Change a sample input", {node.id: node}, merge=self._drag)

    def _entry(self, name: str, field: Field, setting: str) -> Entry:
        readers: dict[str, Callable[[str], Any]] = {
            "seed": partial(_number, least=0, whole=True),
            "deviation": partial(_number, least=0),
            "high": lambda text: text if field.sizes and text in self._sizes else _number(text),
            "value": partial(_number, whole=not field.dtype.is_float),
            "values": _listed,
            "path": str,
            "key": str,
        }
        entry = Entry(
            setting.capitalize(), readers.get(setting, _number), lambda new: self._set(name, field, **{setting: new})
        )
        self.controls[_title(name, field), setting] = entry
        self._updates.append(lambda: entry.show_value(getattr(self._recipe(name, field), setting)))
        return entry

    def _heading(self, name: str, field: Field, control: Any) -> QLayout:
        title = Elided("text")
        title.setFont(ui_font(12, bold=True))
        title.set_text(_title(name, field))
        title.setToolTip(as_html(f"{_title(name, field)}: {Type(field.dtype, field.sizes)}"))
        return row(title, control, margins=(0, 0), gap=4)

    def _scalar(self, name: str, field: Field) -> QLayout:
        if field.dtype is BOOL:
            box = self.controls[_title(name, field), "value"] = QCheckBox(accessibleName="Value")
            box.clicked.connect(lambda: self._set(name, field, value=box.isChecked()))
            self._updates.append(lambda: box.setChecked(bool(self._recipe(name, field).value)))
            return self._heading(name, field, box)
        value, low, high = (self._entry(name, field, setting) for setting in ("value", "low", "high"))
        slider = self.controls[_title(name, field), "slider"] = Slider(
            Qt.Orientation.Horizontal, accessibleName="Value"
        )

        def span() -> tuple[float, float]:
            recipe = self._recipe(name, field)
            return recipe.low, recipe.low if isinstance(recipe.high, str) else recipe.high

        def slide(notch: int) -> None:
            least, most = span()
            exact = least + (most - least) * notch / slider.maximum()
            figures = 3 - math.floor(math.log10(abs(most - least) or 1))
            # The range is saved too: by default it would follow the value.
            self._set(
                name, field, value=round(exact, figures) if field.dtype.is_float else round(exact), low=least, high=most
            )

        def update() -> None:
            least, most = span()
            with QSignalBlocker(slider):
                slider.setMaximum(_NOTCHES if field.dtype.is_float else int(min(max(abs(most - least), 1), _NOTCHES)))
                slider.setPageStep(max(slider.maximum() // 10, 1))
                share = (self._recipe(name, field).value - least) / ((most - least) or 1)
                if not slider.isSliderDown():
                    slider.setValue(round(slider.maximum() * min(max(share, 0), 1)))

        slider.valueChanged.connect(slide)
        slider.sliderPressed.connect(lambda: setattr(self, "_drag", object()))
        slider.sliderReleased.connect(lambda: setattr(self, "_drag", None))
        self._updates.append(update)
        value.setFixedWidth(72)
        for end in (low, high):
            end.setFixedWidth(34)
            end.setAlignment(Qt.AlignmentFlag.AlignCenter)
            end.setStyleSheet(
                ":!focus { border-color: transparent; background: transparent; } * { padding: 1px 0; font-size: 10px; }"
            )
        return column(self._heading(name, field, value), row(low, slider, high, margins=(0, 0)), gap=1)

    def _array(self, name: str, field: Field) -> QLayout:
        fill = self._recipe(name, field).fill
        fills = self.controls[_title(name, field), "fill"] = Choices(accessibleName="Fill")
        fills.setMaximumWidth(92)  # or it leaves no room for the input's name
        fills.addItems([each.title for each in FILLS.values()])
        fills.setCurrentText(FILLS[fill].title)
        fills.activated.connect(lambda number: self._choose_fill(name, field, list(FILLS)[number]))
        heading = self._heading(name, field, fills)
        if fill == "file":
            path, key = (self._entry(name, field, setting) for setting in FILLS[fill].settings)
            key.setPlaceholderText("Array in an .npz")
            self._updates.append(lambda: key.setVisible(path.text().lower().endswith(".npz")))
            browse = tool_button("folder-open", "Choose a file", lambda: self._browse(name, field))
            return column(heading, row(path, browse, margins=(0, 0)), key, gap=3)
        entries = [(_SHORT_TITLES.get(each, each), self._entry(name, field, each)) for each in FILLS[fill].settings]
        return column(heading, _pairs(entries), gap=3)

    def _choose_fill(self, name: str, field: Field, fill: str) -> None:
        if fill == "file" and not self._recipe(name, field).path:
            self._browse(name, field)
            self.controls[_title(name, field), "fill"].setCurrentText(FILLS[self._recipe(name, field).fill].title)
        else:
            self._set(name, field, fill=fill)

    def _browse(self, name: str, field: Field) -> None:
        folder = self.live.document.path.absolute().parent if self.live.document.path else None
        chosen, _ = QFileDialog.getOpenFileName(self, "Choose a sample", os.fspath(folder or ""), _FILES)
        if chosen:
            self._set(name, field, fill="file", path=written_path(Path(chosen), self.live.document.path))


def _title(name: str, field: Field) -> str:
    return ".".join([name, *field.path])


def _pairs(entries: list[tuple[str, Entry]]) -> QLayout:
    """Titled entries, two to a line."""
    grid = QGridLayout()
    grid.setSpacing(4)
    for number, (title, entry) in enumerate(entries):
        line, place = divmod(number, 2)
        grid.addWidget(label(title if len(title) <= 9 else f"{title[:8]}…", muted=True), line, 2 * place)
        grid.addWidget(entry, line, 2 * place + 1)
    return grid
