"""Adding, wiring and setting nodes, with real events."""

import numpy as np
import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import (
    QDragEnterEvent,
    QDragMoveEvent,
    QDropEvent,
)
from PySide6.QtWidgets import QApplication, QLabel

from tests.gui.driver import CTRL, LEFT, PLAIN, RIGHT, value_of

EMPTY = (600, 280)
X, Y = np.float32([0, 1, 2]), np.float32([5, 3, 1])
pytestmark = pytest.mark.usefixtures("open_chain")


@pytest.mark.parametrize("opening", ["Tab", "Shift+A", "double-click"])
def test_search_adds_the_best_fuzzy_match_under_the_pointer(user, opening):
    user.hover(EMPTY)
    user.double_click(EMPTY) if opening == "double-click" else user.keys(opening)
    user.enter("sgmd")
    assert user.graph[user.only("sigmoid")].data["pos"] == list(EMPTY)
    assert (user.document.selection, user.steps, user.picker) == ({user.only("sigmoid")}, 1, None)


def test_escape_closes_the_search_and_gives_the_keys_back(user):
    user.keys("Tab", "Escape", "Ctrl+A")
    assert (user.picker, user.steps, len(user.document.selection)) == (None, 0, 6)
    user.keys("Escape")
    assert not user.document.selection


@pytest.mark.parametrize(
    ("typed", "kind", "data"),
    [
        ("w: f16[r, 4]", "Symbol", {"name": "w", "type": "f16[r, 4]"}),
        ("2.5", "FloatConstant", {"value": 2.5}),
        ("total =", "Export", {"name": "total"}),
        ("n", "Symbol", {"name": "n"}),
        ("*", "Extension", {"name": "mul"}),
        ("map", "Map", {}),
    ],
)
def test_search_reads_what_is_typed(user, typed, kind, data):
    user.keys("Tab")
    user.enter(typed)
    (node,) = map(user.graph.__getitem__, user.document.selection)
    assert node.kind == kind and data.items() <= node.data.items()


def test_an_expression_becomes_a_formula_wired_to_its_names(user):
    user.keys("Tab")
    user.enter("2 * x + y")
    assert user.graph[user.only("Formula")].inputs == {"x": "x", "y": "y"}


def test_a_formula_typed_over_its_inputs_lands_to_their_right(user):
    user.hover(user.header("x"))
    user.keys("Tab")
    user.enter("2 * x + y")
    assert all(cable.source.rect.right < cable.target.rect.left for cable in user.canvas.drawing.cables)


def test_an_assignment_becomes_a_formula_and_an_output(user):
    user.keys("Tab")
    user.enter("both = 2 * x + y")
    assert value_of(user.graph, x=X, y=Y)["both"].tolist() == (2 * X + Y).tolist() and user.steps == 1


@pytest.mark.parametrize("way", ["search", "edit", "port"])
def test_a_formula_calls_the_librarys_functions(user, way):
    user.document.select(["sub"])
    user.keys("I")
    user.enter({"search": "softmax(v)", "edit": "v + 1", "port": "f(v) + 0"}[way])
    if way == "edit":
        user.keys("Return")
        user.enter("softmax(v)")
    elif way == "port":
        user.click(user.field(user.only("Formula"), "f"))
        user.enter("std.softmax")
    weights = np.exp(np.exp(X) - Y)
    np.testing.assert_allclose(value_of(user.graph, x=X, y=Y)["out"], weights / weights.sum(), rtol=1e-5)


def test_a_repeat_after_a_node_leaves_no_stray_start_value(user):
    user.document.select(["x"])
    user.keys("A")
    user.enter("Repeat")
    assert user.graph[user.only("Reg")].inputs == {"value": "x"}
    assert all(user.graph.uses(node.id) for node in user.graph.nodes() if node.kind == "Constant")


@pytest.mark.parametrize("key", ["a", "i"])
def test_adding_after_nothing_is_plain_adding(user, key):
    user.write(key)
    user.enter("cos")
    assert user.only("cos") and user.steps == 1


def test_the_search_says_why_an_expression_is_none(user):
    user.keys("Tab")
    user.write("2 * (x +")
    assert any("never closed" in label.text() for label in user.picker.findChildren(QLabel))
    user.keys("Escape")


def test_a_graph_that_outgrows_the_view_stays_in_it(user):
    user.keys("Home")
    user.document.select(["sub"])
    for _ in range(4):
        user.keys("I")
        user.enter("tanh")
    assert user.canvas.shows_all() and 0.7 <= user.canvas.zoom < 1


def drop_from_palette(user, title, place):
    tree = user.window.docks.palette_pane.tree
    data = tree.mimeData([next(item for item, entry in tree.entries.items() if entry.title == title)])
    pixel, viewport = user.canvas.to_pixel(place), user.canvas.viewport()
    for kind in (QDragEnterEvent, QDragMoveEvent, QDropEvent):
        QApplication.sendEvent(viewport, kind(pixel, Qt.DropAction.CopyAction, data, LEFT, PLAIN))


def test_drag_from_the_palette(user):
    drop_from_palette(user, "tanh", EMPTY)
    assert user.graph[user.only("tanh")].data["pos"] == list(EMPTY)


def test_drag_from_the_palette_onto_a_wire(user):
    drop_from_palette(user, "Map", user.wire("sub", "out"))
    assert user.graph["out"].inputs["body"] == user.only("Map")
    np.testing.assert_allclose(value_of(user.graph, x=X, y=Y)["out"], np.exp(X) - Y, rtol=1e-6)


def test_the_palette_adds_from_the_keyboard(user):
    user.click_on(user.window.docks.palette_pane.filter)
    user.enter("softmax")
    user.window.docks.palette_pane.filter.clear()
    assert user.graph[user.only("softmax")].kind == "Apply"


def test_wires_are_made_from_either_end(user):
    user.drag(user.output("y"), user.port("neg", "a"))
    user.drag(user.port("out", "body"), EMPTY)
    assert "body" not in user.graph["out"].inputs
    user.drag(user.port("out", "body"), user.output("neg"))
    assert value_of(user.graph, y=Y)["out"].tolist() == (-Y).tolist()
    assert user.steps == 3


def test_a_wire_dropped_on_a_node_finds_its_free_port(user):
    user.drag(user.output("y"), user.header("neg"))
    assert user.graph["neg"].sources("args") == ("y",)


def test_a_wire_dropped_on_the_canvas_offers_only_what_fits(user):
    user.drag(user.output("x"), EMPTY)
    offered = {choice.title for choice in user.picker.shown}
    assert {"Map", "sum", "Export"} <= offered and not offered & {"Compose", "Constant", "Trap", "GpuContext"}
    user.enter("sum")
    assert (user.graph[user.only("sum")].sources("args"), user.steps) == (("x",), 1)


def test_a_wire_from_a_port_offers_what_can_feed_it(user):
    user.drag(user.port("neg", "a"), (100, 330))
    assert not {choice.title for choice in user.picker.shown} & {"Export", "GpuContext"}
    user.enter("Input")
    assert user.graph["neg"].sources("args") == (user.only("z"),)


def test_fitting_ports_light_up_and_a_cycle_is_refused_with_the_reason(user):
    user.press(user.output("sub"))
    user.hover(EMPTY)
    lit = {id for id, box in user.canvas.drawing.boxes.items() if user.canvas.gesture.fitting(box)}
    assert lit == {"out", "neg"}
    user.hover(user.port("exp", "a"))
    assert "exp" in user.canvas.message.text() and "cycle" in user.canvas.message.text()
    user.release(user.port("exp", "a"))
    assert user.steps == 0 and user.canvas.message.isVisible()


def test_a_context_is_refused_by_a_port_for_values(user):
    user.hover(EMPTY)
    user.keys("Tab")
    user.enter("GpuContext")
    user.drag(user.output(user.only("GpuContext")), user.port("neg", "a"))
    assert "gives a context" in user.canvas.message.text() and user.steps == 1


def test_an_operand_keeps_its_place_when_the_one_before_it_goes(user):
    user.click(user.header("exp"))
    user.keys("Del")
    assert user.graph["sub"].sources("args") == (None, "y")


def test_a_node_dropped_on_a_wire_is_inserted_and_the_rest_makes_room(user):
    user.drag(user.header("neg"), user.wire("sub", "out"))
    np.testing.assert_allclose(value_of(user.graph, x=X, y=Y)["out"], Y - np.exp(X), rtol=1e-6)
    boxes = user.canvas.drawing.boxes
    assert boxes["sub"].rect.right < boxes["neg"].rect.left and boxes["neg"].rect.right < boxes["out"].rect.left
    assert user.steps == 1


def test_list_ports_grow_and_reorder_and_a_map_gains_a_parameter(user):
    user.drag(user.output("x"), EMPTY)
    user.enter("Map")
    user.keys("Home")
    mapping = user.only("Map")
    user.drag(user.output("y"), user.port(user.only("v"), "+"))
    assert user.graph[mapping].sources("x") == ("x", "y")
    assert user.graph[user.graph[mapping].inputs["f"]].data["params"] == ["v", "u"]
    user.keys("Home")
    user.drag(user.port(user.only("u"), "x 2"), user.port(user.only("v"), "x"))
    assert user.graph[mapping].sources("x") == ("y", "x")


@pytest.mark.parametrize(
    ("kind", "expected"), [("Map", [0, 1, 2]), ("Filter", [1, 2]), ("Reduce", 3), ("Repeat", [10, 11, 12])]
)
def test_plumbing_comes_ready_wired(user, kind, expected):
    user.click(user.header("x"))
    user.keys("A")
    user.enter(kind)
    user.keys("A")
    user.enter("result =")
    assert value_of(user.graph, x=X, y=Y)["result"].tolist() == expected
    boxes = list(user.canvas.drawing.boxes.values())
    assert not any(a.rect.meets(b.rect) for a in boxes for b in boxes if a is not b)
    assert len(user.canvas.drawing.zones()) == 1


def test_ctrl_delete_reconnects(user):
    user.click(user.header("exp"))
    user.keys("Ctrl+Del")
    assert user.graph["sub"].sources("args") == ("x", "y")


def test_ctrl_right_drag_cuts_wires(user):
    user.drag((390, -20), (390, 200), RIGHT, CTRL)
    assert not user.graph["sub"].inputs and user.graph["exp"].inputs and user.steps == 1


def test_m_bypasses(user):
    user.click(user.header("exp"))
    user.keys("M")
    assert value_of(user.graph, x=X, y=Y)["out"].tolist() == (X - Y).tolist()


def test_a_port_takes_a_typed_number_and_lets_it_go(user):
    user.drag(user.port("sub", "b"), EMPTY)
    user.click(user.field("sub", "b"))
    user.enter("0.5")
    np.testing.assert_allclose(value_of(user.graph, x=X)["out"], np.exp(X) - 0.5, rtol=1e-6)
    assert len(user.canvas.drawing.boxes) == 6 and len(user.graph) == 7
    user.drag(user.output("y"), user.port("sub", "b"))
    assert len(user.graph) == 6


def test_settings_are_edited_on_the_node(user):
    user.click(user.field("x", "type"))
    user.enter("f16[r, c]")
    user.double_click(user.header("x"))
    user.enter("image")
    user.click(user.field("y", "type"))
    user.write("nonsense")
    user.keys("Escape")
    assert [user.graph["x"].data[key] for key in ("name", "type")] == ["image", "f16[r, c]"] and user.steps == 2


def test_a_choice_is_picked_from_a_menu_and_a_bad_number_is_refused(user):
    user.hover((560, 200))
    user.keys("Tab")
    user.enter("EffectConstraint")
    user.click(user.field(effect := user.only("EffectConstraint"), "effect"))
    user.keys("Down", "Down", "Return")
    assert user.graph[effect].data["effect"] == "ReadOnly"
    user.hover((0, 230))
    user.keys("Tab")
    user.enter("Tiled")
    user.keys("Return")
    user.enter("lots")
    assert "whole number" in user.canvas.message.text() and user.graph[user.only("Tiled")].data["size"] == 256


def test_renaming_a_parameter_renames_its_uses(user):
    user.open_example("saxpy")
    user.double_click(user.header("u"))
    user.enter("first")
    user.keys("X", "Home")
    user.click(user.field("lambda", "params"))
    user.enter("first, second")
    assert [user.graph[id].data["name"] for id in "uv"] == ["first", "second"]
    assert value_of(user.graph, a=2, x=X, y=Y)["out"].tolist() == (2 * X + Y).tolist()


def test_alt_click_cuts_one_wire(user):
    user.click(user.wire("y", "sub"), modifiers=Qt.KeyboardModifier.AltModifier)
    assert user.graph["sub"].sources("args") == ("exp",)


def test_a_click_elsewhere_closes_the_search(user):
    user.keys("Tab")
    user.click_on(user.window.statusBar())
    assert user.picker is None and user.canvas.hasFocus()


def test_a_new_parameter_gets_a_symbol_that_follows_its_name(user):
    user.open_example("saxpy")
    user.click(user.header("u"))
    user.keys("X", "Home")
    for names in ("u, v, w", "u, v, third"):
        user.click(user.field("lambda", "params"))
        user.enter(names)
    assert user.only("third") in user.canvas.drawing.zones()[0][0].members and len(user.graph) == 11
