"""After any sequence of edits the canvas matches the model, and undo and redo give the same bytes."""

import os

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from PySide6.QtGui import QGuiApplication

from ikun.gui.canvas import adding, operations
from ikun.gui.canvas.canvas import Canvas
from ikun.gui.document import Document
from ikun.gui.shell.start import example_paths
from ikun.model.document.file import dumps, load, loads
from ikun.model.editing import catalogue, wiring
from ikun.model.editing.edit import has_box, position
from ikun.model.editing.settings import type_setting
from tests.gui.driver import assert_canvas_matches_model

OPERATIONS = [
    operations.delete, lambda canvas: operations.delete(canvas, reconnect=True), operations.cut, operations.copy,
    operations.paste, operations.duplicate, operations.lay_out, operations.group, operations.ungroup,
    operations.expand_formula, operations.collapse_to_formula, operations.add_frame, operations.edit_or_enter,
    operations.leave_group, operations.select_all, lambda canvas: operations.nudge(canvas, 1, 0),
    lambda canvas: operations.toggle(canvas, "bypass"), lambda canvas: operations.toggle(canvas, "collapsed"),
    lambda canvas: operations.select_linked(canvas, upstream=True), operations.toggle_loop_nodes, operations.add_reg,
]  # fmt: skip
TEXTS = st.sampled_from(["", "2", "-0.0", "x", "v", "add", "a + b", "a +", "f32[n]", "<b>", "std.gelu", "p, q", "true"])
PICK = st.integers(0, 1000)


def pick(items, number):
    items = list(items)
    return items[number % len(items)]


class Editing(RuleBasedStateMachine):
    canvas = None

    @initialize(path=st.sampled_from(example_paths()))
    def open(self, path):
        QGuiApplication.clipboard().clear()
        self.document = Document(load(path))
        self.canvas = Canvas(self.document)
        self.canvas.resize(500, 300)
        self.canvas.frame_all()
        self.original = dumps(self.document.graph)

    def boxes(self):
        return [self.canvas.drawing.boxes[id] for id in sorted(self.canvas.drawing.boxes)]

    def ports(self):
        return [(box, row) for box in self.boxes() for row in box.face.rows if row.port]

    def cables(self):
        return sorted(self.canvas.drawing.cables, key=lambda cable: cable.wire)

    @rule(operation=st.sampled_from(OPERATIONS), chosen=st.lists(PICK, max_size=4))
    def operate(self, operation, chosen):
        if chosen and self.boxes():
            self.document.select(pick(self.boxes(), number).id for number in chosen)
        operation(self.canvas)

    @rule(entry=PICK, cable=st.none() | PICK)
    def add(self, entry, cable):
        place = adding.Place((entry % 300, entry % 170))
        if cable is not None and self.cables():
            wire = pick(self.cables(), cable).wire
            place = place._replace(source=wire.source, into=(wire,))
        entries = [each for each in catalogue.entries(self.document.graph) if len(each.nodes) > 1 or entry % 2]
        adding.add(self.canvas, pick(entries, entry // 2), place)

    @rule(source=PICK, port=PICK, cable=st.none() | PICK)
    def wire(self, source, port, cable):
        if not self.ports():
            return
        _, row = pick(self.ports(), port)
        with self.document.edit("Wire") as edit:
            if cable is not None and self.cables():
                old = pick(self.cables(), cable).wire
                wiring.rewire(edit, old, row.wire_from(old.source))
            else:
                wiring.connect(edit, row.wire_from(pick(self.boxes(), source).id))

    @rule(cable=PICK, cutting=st.booleans())
    def cut_or_reroute(self, cable, cutting):
        if not self.cables():
            return
        wire = pick(self.cables(), cable).wire
        with self.document.edit("Wire") as edit:
            wiring.disconnect(edit, [wire]) if cutting else wiring.set_reroutes(edit, wire, [(cable, 5)])

    @rule(field=PICK, text=TEXTS)
    def type(self, field, text):
        if fields := [(box, row) for box in self.boxes() for row in box.face.rows if row.port or row.setting]:
            box, row = pick(fields, field)
            with self.document.edit("Type") as edit:
                if row.port:
                    wiring.type_into_port(edit, row.owner, row.port.name, row.position, text)
                else:
                    type_setting(edit, box.id, row.setting.name, text)

    @rule(steps=st.integers(-3, 2))
    def undo_or_redo(self, steps):
        self.document.undo_stack.setIndex(max(0, self.document.undo_stack.index() + steps))

    @invariant()
    def everything_is_drawn(self):
        graph = self.document.graph
        assert_canvas_matches_model(self.canvas)
        assert all(position(node) or not has_box(graph, node) for node in graph.nodes())
        assert self.document.selection <= self.canvas.drawing.boxes.keys()

    def teardown(self):
        if self.canvas is None:
            return
        self.canvas.editors.finish()
        self.canvas.grab()
        graph, stack = self.document.graph, self.document.undo_stack
        final, steps = dumps(graph), stack.index()
        assert dumps(loads(final)) == final
        stack.setIndex(0)
        assert dumps(graph) == self.original
        assert_canvas_matches_model(self.canvas)
        stack.setIndex(steps)
        assert dumps(graph) == final
        assert_canvas_matches_model(self.canvas)


def test_any_sequence_of_edits(qtbot):
    """IKUN_TEST_EXAMPLES asks for a longer, random run."""
    asked = os.environ.get("IKUN_TEST_EXAMPLES")
    options = {"max_examples": int(asked or 15), "derandomize": not asked, "database": None, "deadline": None}
    options |= {} if asked else {"phases": [Phase.generate]}  # shrinking takes minutes
    run_state_machine_as_test(
        Editing, settings=settings(stateful_step_count=25, suppress_health_check=list(HealthCheck), **options)
    )
