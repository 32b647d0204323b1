"""Each gesture, made with real events."""

import json

import numpy as np
import pytest
from PySide6.QtCore import QEvent, QPoint, QPointF, Qt
from PySide6.QtGui import (
    QDragEnterEvent,
    QDragMoveEvent,
    QDropEvent,
    QHelpEvent,
    QNativeGestureEvent,
    QPointingDevice,
    QWheelEvent,
)
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QDialog, QTextBrowser, QToolTip

from ikun.gui import files
from ikun.model.file import save
from tests.gui.driver import CTRL, LEFT, MIDDLE, PLAIN, RIGHT, SHIFT, assert_canvas_matches_model, chain, value_of

EMPTY = (600, 280)
X, Y = np.float32([0, 1, 2]), np.float32([5, 3, 1])


@pytest.fixture(autouse=True)
def each_edit_undoes_and_redoes(user):
    user.open(chain())
    page, before = user.window.page, user.text
    yield
    user.window.show_page(page)
    assert_canvas_matches_model(user.canvas)
    after, steps = user.text, user.steps
    user.document.undo_stack.setIndex(0)
    assert user.text == before
    assert_canvas_matches_model(user.canvas)
    user.document.undo_stack.setIndex(steps)
    assert user.text == after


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
    lit = {id for id, box in user.canvas.sheet.boxes.items() if user.canvas.gesture.fitting(box)}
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
    boxes = user.canvas.sheet.boxes
    assert boxes["sub"].rect.right < boxes["neg"].rect.left and boxes["neg"].rect.right < boxes["out"].rect.left
    assert user.steps == 1


def test_list_ports_grow_and_reorder_and_a_map_gains_a_parameter(user):
    user.drag(user.output("x"), EMPTY)
    user.enter("Map")
    user.keys("Home")
    mapping = user.only("Map")
    user.drag(user.output("y"), user.port(mapping, "+"))
    assert user.graph[mapping].sources("x") == ("x", "y")
    assert user.graph[user.only("Lambda")].data["params"] == ["v", "u"] and user.only("u")
    user.drag(user.port(mapping, "x 2"), user.port(mapping, "x"))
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
    boxes = list(user.canvas.sheet.boxes.values())
    assert not any(a.rect.meets(b.rect) for a in boxes for b in boxes if a is not b)
    assert len(user.canvas.sheet.zones()) == 1


@pytest.mark.parametrize("way", ["middle", "right", "space"])
def test_pan(user, way):
    if way == "space":
        QTest.keyPress(user.window.windowHandle(), Qt.Key.Key_Space)
    before = user.canvas.centre()
    user.drag(user.header("sub"), (400, 100), {"middle": MIDDLE, "right": RIGHT, "space": LEFT}[way])
    QTest.keyRelease(user.window.windowHandle(), Qt.Key.Key_Space)
    assert user.canvas.centre() == (before[0] + 90, before[1] - 48) and user.steps == 0


def test_two_fingers_pan(user):
    before, at = user.canvas.centre(), QPointF(200, 200)
    fingers = QWheelEvent(
        at, at, QPoint(30, -20), QPoint(), Qt.MouseButton.NoButton, PLAIN, Qt.ScrollPhase.ScrollUpdate, False
    )
    QApplication.sendEvent(user.canvas.viewport(), fingers)
    assert (user.canvas.centre(), user.canvas.zoom) == ((before[0] - 30, before[1] + 20), 1)


@pytest.mark.parametrize("way", ["wheel", "pinch"])
def test_zoom_is_anchored_at_the_pointer(user, way):
    place = user.header("out")
    pixel = user.canvas.to_pixel(place)
    if way == "wheel":
        QTest.wheelEvent(user.window.windowHandle(), QPointF(user.pixel(place)), QPoint(0, 240))
    else:
        kind, device = Qt.NativeGestureType.ZoomNativeGesture, QPointingDevice.primaryPointingDevice()
        QApplication.sendEvent(
            user.canvas.viewport(), QNativeGestureEvent(kind, device, 2, pixel, pixel, pixel, 0.4, QPointF())
        )
    assert user.canvas.zoom == pytest.approx(1.4, abs=0.02)
    assert (user.canvas.to_pixel(place) - pixel).manhattanLength() <= 2


def test_f_frames_the_selection_home_everything_and_the_minimap_moves_the_view(user):
    user.click(user.header("neg"))
    user.keys("F")
    assert user.canvas.centre() == pytest.approx((272, 264), abs=2)
    user.keys("Ctrl++", "Ctrl++", "Ctrl++")
    assert user.canvas.minimap.is_shown
    user.click_on(user.canvas.viewport(), user.canvas.minimap.area.center())
    assert user.canvas.centre() == pytest.approx((402, 149), abs=8)
    user.keys("Home")
    assert user.canvas.visible_rect().holds(user.canvas.sheet.bounds())


def test_selecting_is_no_undo_step(user):
    selection = lambda: set(user.document.selection)  # noqa: E731
    user.drag((-40, -30), (250, 60))
    assert selection() == {"x", "exp"}
    user.click(user.header("neg"), modifiers=SHIFT)
    user.click(user.header("x"), modifiers=SHIFT)
    assert selection() == {"exp", "neg"}
    user.keys("]")
    assert selection() == {"exp", "neg", "sub", "out"}
    user.click(user.header("sub"))
    user.keys("[")
    assert selection() == {"sub", "exp", "x", "y"}
    user.click(EMPTY)
    assert selection() == set()
    user.keys("Ctrl+A")
    assert (len(selection()), user.steps) == (6, 0)


def test_a_drag_is_one_step_that_compiles_nothing_and_escape_takes_it_back(user, qtbot):
    user.drag((-40, -30), (250, 60))
    with qtbot.assertNotEmitted(user.document.meaning_changed):
        user.drag(user.header("x"), (80, -28))
    assert [user.graph[id].data["pos"] for id in ("x", "exp")] == [[30, -40], [250, -40]] and user.steps == 1
    user.press(user.header("x"))
    user.hover(EMPTY)
    user.keys("Del", "Escape")
    user.release(EMPTY)
    assert user.steps == 1
    user.keys("Ctrl+Z")
    assert user.graph["x"].data["pos"] == [0, 0]
    user.keys("Ctrl+Shift+Z")
    assert user.graph["x"].data["pos"] == [30, -40]


def test_the_clipboard_holds_json_that_pastes_into_another_document(user):
    user.keys("Ctrl+A", "Ctrl+C")
    assert len(json.loads(QApplication.clipboard().text())["nodes"]) == 6
    user.keys("Ctrl+N", "Ctrl+V", "Ctrl+V")
    assert set(value_of(user.graph, x=X, y=Y)) == {"out", "out2"} and len(user.graph) == 12


def test_cut_and_paste_at_the_pointer(user):
    user.click(user.header("neg"))
    user.keys("Ctrl+X")
    assert "neg" not in user.graph
    user.hover(EMPTY)
    user.keys("Ctrl+V")
    assert user.graph["neg"].data["pos"] == list(EMPTY) and user.document.selection == {"neg"}


def test_pasting_other_text_says_why_and_changes_nothing(user):
    QApplication.clipboard().setText("hello")
    user.keys("Ctrl+V")
    assert "no nodes" in user.canvas.message.text() and user.steps == 0


def test_duplicate_keeps_the_incoming_wires(user):
    user.click(user.header("sub"))
    user.keys("Ctrl+D")
    (copy,) = user.document.selection
    assert copy != "sub" and user.graph[copy].inputs == user.graph["sub"].inputs and not user.graph.uses(copy)


def test_ctrl_delete_reconnects(user):
    user.click(user.header("exp"))
    user.keys("Ctrl+Del")
    assert user.graph["sub"].sources("args") == ("x", "y")


def test_ctrl_right_drag_cuts_wires(user):
    user.drag((390, -20), (390, 200), RIGHT, CTRL)
    assert not user.graph["sub"].inputs and user.graph["exp"].inputs and user.steps == 1


def test_reroutes_are_added_moved_and_removed(user, qtbot):
    with qtbot.assertNotEmitted(user.document.meaning_changed):
        user.double_click(place := user.wire("y", "sub"))
        user.drag(place, (360, 190))
        assert user.graph["sub"].data["reroutes"] == {"y": [[360, 190]]}
        user.double_click((360, 190))
    assert "reroutes" not in user.graph["sub"].data and user.steps == 3


def test_a_comment_frame_is_written_moved_with_its_nodes_and_resized(user):
    user.drag((-40, -30), (250, 60))
    user.keys("C")
    user.enter("Grow")
    (frame,) = user.canvas.sheet.frames
    assert frame.text == "Grow"
    user.drag((150, frame.rect.top + 10), (160, frame.rect.top - 10))
    assert user.graph["exp"].data["pos"] == [230, -20] and user.graph["y"].data["pos"] == [0, 140]
    corner = np.subtract(user.canvas.sheet.frames[0].rect[2:], 5)
    user.drag(tuple(corner), tuple(corner + 20))
    assert user.canvas.sheet.frames[0].rect[2:] == tuple(corner + 25)
    user.keys("Del")
    assert not user.canvas.sheet.frames and "exp" in user.graph


def test_l_lays_out_the_selection_or_all(user):
    user.drag(user.header("out"), (60, 250))
    user.drag((180, -30), (560, 100))
    user.keys("L")
    assert user.graph["sub"].data["pos"] != [440, 40] and user.graph["y"].data["pos"] == [0, 140]
    user.keys("Ctrl+Shift+A", "L")
    assert all(cable.source.rect.right < cable.target.rect.left for cable in user.canvas.sheet.cables)


def test_group_enter_and_leave_by_the_breadcrumbs(user):
    user.drag((180, -30), (560, 100))
    user.keys("Ctrl+G")
    call = user.only("group")
    assert set(user.canvas.sheet.boxes) == {"x", "y", "neg", "out", call}
    np.testing.assert_allclose(value_of(user.graph, x=X, y=Y)["out"], np.exp(X) - Y, rtol=1e-6)
    user.keys("F2")
    user.enter("gap")
    assert "gap" in [entry.title for entry in user.window.docks.palette_pane.tree.entries.values()]
    user.double_click(user.header(call))
    assert {"exp", "sub"} <= set(user.canvas.sheet.boxes) and "out" not in user.canvas.sheet.boxes
    QApplication.processEvents()
    user.click_on(user.window.page.crumbs.layout().itemAt(0).widget())
    user.click(user.header(call))
    user.keys("Ctrl+Shift+G")
    assert user.only("exp") and call not in user.graph
    np.testing.assert_allclose(value_of(user.graph, x=X, y=Y)["out"], np.exp(X) - Y, rtol=1e-6)


def test_m_bypasses(user):
    user.click(user.header("exp"))
    user.keys("M")
    assert value_of(user.graph, x=X, y=Y)["out"].tolist() == (X - Y).tolist()


def test_find_goes_to_a_node_that_is_out_of_view(user):
    user.canvas.look_at((9000, 9000), 1)
    user.keys("Ctrl+F")
    user.enter("neg")
    assert user.document.selection == {"neg"} and user.canvas.visible_rect().holds(user.canvas.sheet.boxes["neg"].rect)


def test_f1_explains_the_node(user):
    user.click(user.header("sub"))
    user.keys("F1")
    assert "sub(a, b)" in user.canvas.findChild(QDialog).findChild(QTextBrowser).toPlainText()


def test_right_click_offers_commands_for_the_node(user):
    user.click(user.header("neg"), RIGHT)
    menu = QApplication.activePopupWidget()
    QTest.mouseClick(menu, LEFT, pos=menu.actionGeometry(user.window.menus.actions["Delete"]).center())
    assert "neg" not in user.graph


def test_a_port_takes_a_typed_number_and_lets_it_go(user):
    user.drag(user.port("sub", "b"), EMPTY)
    user.click(user.field("sub", "b"))
    user.enter("0.5")
    np.testing.assert_allclose(value_of(user.graph, x=X)["out"], np.exp(X) - 0.5, rtol=1e-6)
    assert len(user.canvas.sheet.boxes) == 6 and len(user.graph) == 7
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
    user.click(user.field("lambda", "params"))
    user.enter("first, second")
    assert [user.graph[id].data["name"] for id in "uv"] == ["first", "second"]
    assert value_of(user.graph, a=2, x=X, y=Y)["out"].tolist() == (2 * X + Y).tolist()


def test_the_keyboard_alone_selects_connects_moves_and_disconnects(user):
    user.keys("Ctrl+F")
    user.enter("out")
    assert user.document.selection == {"out"}
    user.keys("Left", "Left")
    assert user.document.selection == {"exp"}
    user.keys("W")
    user.enter("neg")
    assert user.graph["neg"].sources("args") == ("exp",)
    user.keys("Alt+Up", "Alt+Up")
    assert user.graph["exp"].data["pos"] == [220, -24] and user.steps == 2
    user.keys("Shift+W")
    user.enter("neg")
    assert not user.graph["neg"].inputs
    user.keys("I")
    user.enter("sqrt")
    assert user.graph["sub"].sources("args") == (user.only("sqrt"), "y")


def test_the_command_palette_runs_any_command(user):
    user.command("select all")
    user.command("shrink")
    assert {box.face.height for box in user.canvas.sheet.boxes.values()} == {24}


def test_alt_click_cuts_one_wire(user):
    user.click(user.wire("y", "sub"), modifiers=Qt.KeyboardModifier.AltModifier)
    assert user.graph["sub"].sources("args") == ("exp",)


def test_a_zone_is_dragged_by_its_title(user):
    user.open_example("saxpy")
    before, ((zone, rect),) = {id: box.rect for id, box in user.canvas.sheet.boxes.items()}, user.canvas.sheet.zones()
    user.drag((rect.left + 30, rect.top + 14), (rect.left + 30, rect.top + 54))
    assert {id for id, box in user.canvas.sheet.boxes.items() if box.rect != before[id]} == zone.members


def test_neighbours_give_way_to_a_node_that_grows(user):
    user.double_click(user.header("exp"))
    user.enter("an_operator_with_a_very_long_name")
    boxes = user.canvas.sheet.boxes
    assert boxes["exp"].rect.right > 440 and boxes["exp"].rect.right < boxes["sub"].rect.left and user.steps == 1


def test_a_click_elsewhere_closes_the_search(user):
    user.keys("Tab")
    user.click_on(user.window.statusBar())
    assert user.picker is None and user.canvas.hasFocus()


def test_a_new_parameter_gets_a_symbol_that_follows_its_name(user):
    user.open_example("saxpy")
    for names in ("u, v, w", "u, v, third"):
        user.click(user.field("lambda", "params"))
        user.enter(names)
    assert user.only("third") in user.canvas.sheet.zones()[0][0].members and len(user.graph) == 11


def test_the_group_of_another_file_is_in_the_search(user, tmp_path):
    user.document.select(["exp", "sub"])
    user.keys("Ctrl+G")
    save(user.graph, tmp_path / "tools.ikun.json")
    save(chain(), path := tmp_path / "mine.ikun.json")
    files.open_path(user.window, path)
    user.document.select(["x"])
    user.keys("A")
    user.enter("tools group")
    user.keys("Return")
    user.enter("1")
    user.keys("A")
    user.enter("less =")
    np.testing.assert_allclose(value_of(user.graph, x=X, y=Y)["less"], np.exp(X) - 1, rtol=1e-6)


def test_hovering_shows_the_type_and_the_value(user):
    user.wait_for_compiler()
    pixel = user.canvas.to_pixel(user.header("exp")).toPoint()
    QApplication.sendEvent(
        user.canvas.viewport(), QHelpEvent(QEvent.Type.ToolTip, pixel, user.canvas.mapToGlobal(pixel))
    )
    user.wait_until(lambda: user.document.value_texts.get("exp"))
    assert "f32[n]" in QToolTip.text() and "mean" in QToolTip.text()
    QToolTip.hideText()
