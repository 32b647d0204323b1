"""Works the real window as a user does: every event goes through the window system's own path."""

import time

from PySide6.QtCore import QPoint, QPointF, Qt, QTimer
from PySide6.QtGui import QKeySequence
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QMessageBox

from ikun.gui.canvas.geometry import Drawing
from ikun.gui.canvas.node_painter import field_rect
from ikun.gui.shell import files
from ikun.gui.shell.page import Page
from ikun.gui.shell.start import EXAMPLES
from ikun.gui.widgets.picker import Picker
from ikun.model.document.file import dumps, from_json
from ikun.model.editing.routing import curve_points
from ikun.model.elaborate import elaborate
from ikun.model.evaluate import evaluate

LEFT, MIDDLE, RIGHT = Qt.MouseButton.LeftButton, Qt.MouseButton.MiddleButton, Qt.MouseButton.RightButton
PLAIN, SHIFT, CTRL = (getattr(Qt.KeyboardModifier, f"{name}Modifier") for name in ("No", "Shift", "Control"))


def graph_of(*nodes, **data):
    return from_json({"format": "ikun-graph", "version": 1, "nodes": list(nodes), **data})


def chain():
    """out = exp(x) - y, and a loose neg."""
    return graph_of(
        {"id": "x", "kind": "Symbol", "name": "x", "type": "f32[n]", "pos": [0, 0]},
        {"id": "y", "kind": "Symbol", "name": "y", "type": "f32[n]", "pos": [0, 140]},
        {"id": "exp", "kind": "Extension", "name": "exp", "inputs": {"args": ["x"]}, "pos": [220, 0]},
        {"id": "sub", "kind": "Extension", "name": "sub", "inputs": {"args": ["exp", "y"]}, "pos": [440, 40]},
        {"id": "out", "kind": "Export", "name": "out", "inputs": {"body": "sub"}, "pos": [700, 40]},
        {"id": "neg", "kind": "Extension", "name": "neg", "pos": [220, 230]},
    )


def value_of(graph, **inputs):
    return evaluate(elaborate(graph).checked(), inputs)


def shapes(drawing):
    boxes = {id: (box.node, box.face, box.rect) for id, box in drawing.boxes.items()}
    leaving = {id: sorted(cable.wire for cable in box.cables_out) for id, box in drawing.boxes.items()}
    cables = sorted((cable.wire, cable.points) for cable in drawing.cables)
    return boxes, leaving, cables, drawing.frames, dict(drawing.zones())


def assert_canvas_matches_model(canvas):
    """What the canvas has come to by following edits is what it would draw afresh."""
    assert shapes(canvas.drawing) == shapes(Drawing(canvas.document))
    if canvas.is_detailed:
        assert set(canvas.drawing.boxes_in(canvas.visible_rect())) <= canvas.scene_items.nodes.keys()
        assert set(canvas.drawing.cables_in(canvas.visible_rect())) <= canvas.scene_items.cables.keys()
    assert len(canvas.scene().items()) == len(canvas.scene_items.nodes) + len(canvas.scene_items.cables)
    for box, item in canvas.scene_items.nodes.items():
        assert canvas.drawing.boxes[box.id] is box
        assert (item.pos().toTuple(), item.look.face) == (box.rect[:2], box.face)
        assert item.look.selected == (box.id in canvas.document.selection)
    for cable, item in canvas.scene_items.cables.items():
        assert cable in canvas.drawing.cables and item.isVisible()
        assert (item.path().currentPosition() + item.pos()).toTuple() == cable.points[-1]


class User:
    """Places are points of the graph, not pixels."""

    def __init__(self, window):
        self.window, self.gestures = window, 0
        self.answers, self.asked = [], []
        self._answerer = QTimer(interval=5, timeout=self._answer)
        self._answerer.start()

    def _answer(self):
        if isinstance(box := QApplication.activeModalWidget(), QMessageBox):
            self.asked.append(box.text())
            wanted = self.answers.pop(0) if self.answers else None
            next((button for button in box.buttons() if button.text() == wanted), box.escapeButton()).click()
            self.window.activateWindow()

    def leave(self):
        self._answerer.stop()

    @property
    def canvas(self):
        return self.window.bench.page.canvas

    @property
    def document(self):
        return self.window.bench.page.document

    @property
    def graph(self):
        return self.document.graph

    @property
    def text(self):
        return dumps(self.graph)

    @property
    def steps(self):
        return self.document.undo_stack.index()

    @property
    def picker(self):
        return next((each for each in self.window.findChildren(Picker) if each.isVisible()), None)

    def open(self, graph):
        self.window.bench.add_page(Page(graph, ""))
        QApplication.processEvents()
        self.canvas.look_at((400, 130), 1.0)

    def open_example(self, name):
        files.open_path(self.window.bench, EXAMPLES / f"{name}.ikun.json")
        QApplication.processEvents()

    def wait_until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            QTest.qWait(3)

    def wait_for_compiler(self):
        self.wait_until(lambda: self.document.is_analysis_current and not self.window.docks.panes.live.compiler.is_busy)

    def only(self, title):
        """The id of the one box with that title."""
        (id,) = [id for id, box in self.canvas.drawing.boxes.items() if box.face.title == title]
        return id

    def _row(self, id, label):
        box = self.canvas.drawing.boxes[id]
        rows = [row for row in box.face.rows if row.port or row.setting]
        return box, next(
            row for row in rows if label in (row.label or "+" * bool(row.port), row.setting and row.setting.name)
        )

    def header(self, id):
        rect = self.canvas.drawing.boxes[id].rect
        return rect.left + 50, rect.top + 12

    def output(self, id):
        return self.canvas.drawing.boxes[id].output

    def port(self, id, label):
        box, row = self._row(id, label)
        return box.socket(row)

    def field(self, id, label):
        box, row = self._row(id, label)
        return (field_rect(box.face, row).center() + QPointF(*box.rect[:2])).toTuple()

    def wire(self, source, target):
        cable = next(cable for cable in self.canvas.drawing.boxes[target].cables_in if cable.source.id == source)
        return curve_points(cable.points)[12]

    def pixel(self, place):
        pixel = self.canvas.to_pixel(place).toPoint()
        assert self.canvas.rect().contains(pixel), f"{place} is out of view"
        return self.canvas.viewport().mapTo(self.window, pixel)

    def hover(self, place):
        QTest.mouseMove(
            self.window.windowHandle(), self.pixel(place) + QPoint(1, 0)
        )  # Qt drops a move to the same pixel
        QTest.mouseMove(self.window.windowHandle(), self.pixel(place))

    def press(self, place, button=LEFT, modifiers=PLAIN):
        self.gestures += 1
        self.hover(place)
        QTest.mousePress(self.window.windowHandle(), button, modifiers, self.pixel(place))

    def release(self, place, button=LEFT, modifiers=PLAIN):
        self.hover(place)
        QTest.mouseRelease(self.window.windowHandle(), button, modifiers, self.pixel(place))

    def click(self, place, button=LEFT, modifiers=PLAIN):
        self.press(place, button, modifiers)
        self.release(place, button, modifiers)

    def double_click(self, place):
        self.gestures += 1
        self.hover(place)
        QTest.mouseDClick(self.window.windowHandle(), LEFT, PLAIN, self.pixel(place))

    def drag(self, start, end, button=LEFT, modifiers=PLAIN):
        first, last, handle = self.pixel(start), self.pixel(end), self.window.windowHandle()
        self.press(start, button, modifiers)
        for share in (0.3, 0.7, 1.0):
            QTest.mouseMove(handle, first + (last - first) * share)
        QTest.mouseRelease(handle, button, modifiers, last)

    def click_on(self, widget, pixel: QPoint | None = None):
        self.gestures += 1
        place = widget.mapTo(self.window, widget.rect().center() if pixel is None else pixel)
        QTest.mouseClick(self.window.windowHandle(), LEFT, PLAIN, place)
        QApplication.processEvents()

    def _keyboard(self):
        self._typed_into = QApplication.activePopupWidget() or self.window  # its handle is valid while this is held
        return self._typed_into.windowHandle()

    def keys(self, *shortcuts):
        for shortcut in shortcuts:
            self.gestures += 1
            combination = QKeySequence(shortcut)[0]
            QTest.keyClick(self._keyboard(), combination.key(), combination.keyboardModifiers())

    def write(self, text):
        for letter in text:
            QTest.keyClick(self._keyboard(), letter)

    def enter(self, text):
        """Types the text and presses Enter: one gesture."""
        self.write(text)
        self.keys("Return")

    def command(self, title):
        self.keys("Ctrl+K")
        self.enter(title)
