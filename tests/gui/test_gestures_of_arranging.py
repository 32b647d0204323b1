"""Moving about, selecting, copying, tidying and grouping, with real events."""

import json

import numpy as np
import pytest
from PySide6.QtCore import QEvent, QPoint, QPointF, Qt
from PySide6.QtGui import (
    QHelpEvent,
    QNativeGestureEvent,
    QPointingDevice,
    QWheelEvent,
)
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QDialog, QTextBrowser, QToolTip

from ikun.gui.shell import files
from ikun.gui.theme import theme
from ikun.model.document.file import save
from tests.gui.driver import LEFT, MIDDLE, PLAIN, RIGHT, SHIFT, chain, value_of

EMPTY = (600, 280)
X, Y = np.float32([0, 1, 2]), np.float32([5, 3, 1])
pytestmark = pytest.mark.usefixtures("open_chain")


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
    assert user.canvas.visible_rect().holds(user.canvas.drawing.bounds())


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
    (frame,) = user.canvas.drawing.frames
    assert frame.text == "Grow"
    user.drag((150, frame.rect.top + 10), (160, frame.rect.top - 10))
    assert user.graph["exp"].data["pos"] == [230, -20] and user.graph["y"].data["pos"] == [0, 140]
    corner = np.subtract(user.canvas.drawing.frames[0].rect[2:], 5)
    user.drag(tuple(corner), tuple(corner + 20))
    assert user.canvas.drawing.frames[0].rect[2:] == tuple(corner + 25)
    user.keys("Del")
    assert not user.canvas.drawing.frames and "exp" in user.graph


def test_l_lays_out_the_selection_or_all(user):
    user.drag(user.header("out"), (60, 250))
    user.drag((180, -30), (560, 100))
    user.keys("L")
    assert user.graph["sub"].data["pos"] != [440, 40] and user.graph["y"].data["pos"] == [0, 140]
    user.keys("Ctrl+Shift+A", "L")
    assert all(cable.source.rect.right < cable.target.rect.left for cable in user.canvas.drawing.cables)


def test_group_enter_and_leave_by_the_breadcrumbs(user):
    user.drag((180, -30), (560, 100))
    user.keys("Ctrl+G")
    call = user.only("group")
    assert set(user.canvas.drawing.boxes) == {"x", "y", "neg", "out", call}
    np.testing.assert_allclose(value_of(user.graph, x=X, y=Y)["out"], np.exp(X) - Y, rtol=1e-6)
    user.keys("F2")
    user.enter("gap")
    assert "gap" in [entry.title for entry in user.window.docks.palette_pane.tree.entries.values()]
    user.double_click(user.header(call))
    assert {"exp", "sub"} <= set(user.canvas.drawing.boxes) and "out" not in user.canvas.drawing.boxes
    QApplication.processEvents()
    user.click_on(user.window.bench.page.crumbs.layout().itemAt(0).widget())
    user.click(user.header(call))
    user.keys("Ctrl+Shift+G")
    assert user.only("exp") and call not in user.graph
    np.testing.assert_allclose(value_of(user.graph, x=X, y=Y)["out"], np.exp(X) - Y, rtol=1e-6)


def test_find_goes_to_a_node_that_is_out_of_view(user):
    user.canvas.look_at((9000, 9000), 1)
    user.keys("Ctrl+F")
    user.enter("neg")
    assert user.document.selection == {"neg"} and user.canvas.visible_rect().holds(
        user.canvas.drawing.boxes["neg"].rect
    )


def test_f1_explains_the_node(user):
    user.click(user.header("sub"))
    user.keys("F1")
    assert "sub(a, b)" in user.canvas.findChild(QDialog).findChild(QTextBrowser).toPlainText()


def test_right_click_offers_commands_for_the_node(user):
    user.click(user.header("neg"), RIGHT)
    menu = QApplication.activePopupWidget()
    QTest.mouseClick(menu, LEFT, pos=menu.actionGeometry(user.window.menus.actions["Delete"]).center())
    assert "neg" not in user.graph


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
    assert {box.face.height for box in user.canvas.drawing.boxes.values()} == {24}


def test_a_zone_is_dragged_by_its_title(user):
    user.open_example("saxpy")
    before, ((zone, rect),) = (
        {id: box.rect for id, box in user.canvas.drawing.boxes.items()},
        user.canvas.drawing.zones(),
    )
    user.drag((rect.left + 30, rect.top + 14), (rect.left + 30, rect.top + 54))
    assert {id for id, box in user.canvas.drawing.boxes.items() if box.rect != before[id]} == zone.members


def test_a_zone_goes_round_a_node_that_is_not_in_it(user):
    user.open_example("host_and_device")
    drawing, canvas = user.canvas.drawing, user.canvas
    zone, rect = next((zone, rect) for zone, rect in drawing.zones() if zone.kind == "WithContext")
    outsider = next(box for box in drawing.boxes.values() if box.node.kind == "Export")
    user.document.apply("Move", {outsider.id: outsider.node.with_data(pos=[rect.right - 60, rect.top + 30])})
    canvas.look_at((rect.right, rect.top), 1.0)
    picture = canvas.grab().toImage()

    def is_tinted(x, y):
        return all(picture.pixelColor(canvas.to_pixel((x + d, y)).toPoint()) != theme.colours.canvas for d in (0, 1))

    assert outsider.id not in zone.members
    assert is_tinted(rect.right - 30, rect.top + 8) and not is_tinted(rect.right - 30, rect.top + 23)


def test_neighbours_give_way_to_a_node_that_grows(user):
    user.double_click(user.header("exp"))
    user.enter("an_operator_with_a_very_long_name")
    boxes = user.canvas.drawing.boxes
    assert boxes["exp"].rect.right > 440 and boxes["exp"].rect.right < boxes["sub"].rect.left and user.steps == 1


def test_the_group_of_another_file_is_in_the_search(user, tmp_path):
    user.document.select(["exp", "sub"])
    user.keys("Ctrl+G")
    save(user.graph, tmp_path / "tools.ikun.json")
    save(chain(), path := tmp_path / "mine.ikun.json")
    files.open_path(user.window.bench, path)
    user.document.select(["x"])
    user.keys("A")
    user.enter("tools group")
    user.keys("Return")
    user.enter("1")
    user.keys("A")
    user.enter("less =")
    np.testing.assert_allclose(value_of(user.graph, x=X, y=Y)["less"], np.exp(X) - 1, rtol=1e-6)


def test_hovering_shows_the_type_and_the_value(user):
    def rest_on_exp():
        pixel = user.canvas.to_pixel(user.header("exp")).toPoint()
        event = QHelpEvent(QEvent.Type.ToolTip, pixel, user.canvas.mapToGlobal(pixel))
        QApplication.sendEvent(user.canvas.viewport(), event)

    user.wait_for_compiler()
    rest_on_exp()
    user.wait_until(lambda: user.document.value_texts.get("exp"))
    rest_on_exp()  # on a busy machine, the first tooltip may have timed out
    assert "f32[n]" in QToolTip.text() and "mean" in QToolTip.text()
    user.document.value_texts["exp"] = "newer"
    user.document.value_found.emit("exp")
    assert "newer" in QToolTip.text()
    QToolTip.hideText()
