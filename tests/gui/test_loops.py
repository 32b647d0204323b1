"""Loops are drawn as zones, and can be built and changed with no Lambda, StateUpdate or Seq in sight."""

import numpy as np
import pytest

from ikun.gui.shell.start import EXAMPLES
from ikun.model.document.file import dumps, load
from tests.gui.driver import value_of

pytestmark = pytest.mark.usefixtures("open_chain")
X, Y = np.float32([0, 1, 2]), np.float32([5, 3, 1])


def titles(user):
    return {box.face.title for box in user.canvas.drawing.boxes.values()}


def insert_after_x(user, kind):
    user.click(user.header("x"))
    user.keys("I")
    user.enter(kind)
    user.keys("Home")
    return user.only(kind)


def out(user):
    return value_of(user.graph, x=X, y=Y)["out"]


@pytest.mark.parametrize("kind", ["Map", "Filter", "Reduce", "Repeat", "scan"])
def test_data_enters_at_the_left_and_leaves_at_the_right(user, kind):
    loop = insert_after_x(user, kind)
    drawing = user.canvas.drawing
    ((zone, area),) = drawing.zones()
    (fed,) = drawing.boxes["x"].cables_out
    assert titles(user).isdisjoint({"Lambda", "StateUpdate"}) and zone.owner == loop and fed.target.id in zone.entries
    assert fed.points[-1][0] < area.left < area.right < drawing.boxes[loop].output[0] < drawing.boxes["exp"].rect.left
    assert all(cable.points[0][0] < cable.points[-1][0] for cable in drawing.cables)


def test_the_body_is_wired_to_the_end_and_the_parameter_keeps_its_data(user):
    mapping = insert_after_x(user, "Map")
    user.drag(user.port(mapping, "result"), np.add(user.port(mapping, "result"), (-20, -45)))
    assert [cable.target.id for cable in user.canvas.drawing.boxes["x"].cables_out] == [user.only("v")]
    user.drag(user.output(user.only("v")), user.port("neg", "a"))
    user.drag(user.output("neg"), user.port(mapping, "result"))
    np.testing.assert_allclose(out(user), np.exp(-X) - Y, rtol=1e-6)
    assert "neg" in user.canvas.drawing.zones()[0][0].members


def test_the_nodes_underneath_can_be_shown_and_hidden(user):
    loop = insert_after_x(user, "Repeat")
    wiring = {node.id: node.inputs for node in user.graph.nodes()}
    user.keys("X")
    boxes = user.canvas.drawing.boxes
    assert boxes[user.only("add")].rect.right < boxes[user.only("StateUpdate")].rect.left < boxes[loop].rect.left
    user.keys("X")
    assert "StateUpdate" not in titles(user) and {node.id: node.inputs for node in user.graph.nodes()} == wiring


def test_opening_a_file_changes_nothing_in_it(user):
    user.open_example("mandelbrot")
    assert user.text == dumps(load(EXAMPLES / "mandelbrot.ikun.json"))
    assert titles(user).isdisjoint({"Lambda", "StateUpdate", "Seq"})


def test_a_repeat_carries_another_value_and_can_loop_on_a_condition(user):
    loop = insert_after_x(user, "Repeat")
    user.keys("Shift+R", "A")
    user.enter("k + 1")
    user.keys("L")
    user.drag(user.output(user.only("Formula")), user.port(loop, "next Reg 2"))
    user.click(user.header(user.only("Reg 2")))
    user.keys("A")
    user.enter("k < 2")
    (condition,) = user.document.selection
    user.keys("L")
    user.drag(user.output(condition), user.port(user.only("Reg 1"), "count"))
    assert user.port(loop, "while")
    np.testing.assert_allclose(out(user), np.exp(X + 2) - Y, rtol=1e-6)


def test_deleting_an_entry_or_the_end_leaves_nothing_hidden_behind(user):
    mapping = insert_after_x(user, "Map")
    user.drag(user.output("y"), user.port(user.only("v"), "+"))
    user.document.select([user.only("u")])
    user.keys("Del")
    assert user.graph[mapping].sources("x") == ("x",) and out(user).shape == (3,)
    user.document.select([mapping, user.only("v")])
    user.keys("Ctrl+Del")
    assert len(user.graph) == 6 and user.graph["exp"].sources("args") == ("x",)


def test_a_duplicate_is_a_loop_of_its_own_with_the_same_data(user):
    mapping = insert_after_x(user, "Map")
    user.document.select([mapping, user.only("v")])
    user.keys("Ctrl+D")
    first, second = (zone for zone, _ in user.canvas.drawing.zones())
    assert first.members.isdisjoint(second.members)
    fed = {cable.target.id for cable in user.canvas.drawing.boxes["x"].cables_out}
    assert fed == {*first.entries, *second.entries}


def test_a_fault_of_a_hidden_node_shows_on_its_loop(user):
    mapping = insert_after_x(user, "Map")
    user.drag(user.port(mapping, "result"), np.add(user.port(mapping, "result"), (-20, -45)))
    user.wait_for_compiler()
    assert user.document.problems_on(mapping)
