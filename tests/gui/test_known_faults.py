"""Faults that other node editors have shipped."""

import gc
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from PySide6.QtCore import QEvent
from PySide6.QtWidgets import QApplication

from ikun.gui.shell import files
from ikun.model.document.file import load, save
from tests.gui.driver import assert_canvas_matches_model, chain, graph_of, value_of

X = np.float32([0, 1, 2])


def grouped(user):
    user.open(chain())
    user.document.select(["exp", "sub"])
    user.keys("Ctrl+G")
    return user.only("group")


def test_deleting_a_node_while_its_field_is_open_then_undo_and_redo(user):
    user.open(chain())
    user.click(user.field("x", "type"))
    user.write("i32")
    user.window.menus.actions["Delete"].trigger()
    for keys in ("Ctrl+Z", "Ctrl+Shift+Z", "Ctrl+Z"):
        QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
        gc.collect(0)
        user.keys(keys)
        user.canvas.viewport().repaint()
        assert_canvas_matches_model(user.canvas)
    assert "x" in user.graph and user.canvas.editors.widget is None


def test_undoing_a_wire_onto_an_occupied_port_restores_the_old_wire(user):
    user.open(chain())
    user.drag(user.output("y"), user.port("exp", "a"))
    assert user.graph["exp"].sources("args") == ("y",)
    user.keys("Ctrl+Z")
    assert user.graph["exp"].sources("args") == ("x",)


def test_undo_after_leaving_a_group_takes_back_one_step_and_shows_it(user):
    user.double_click(user.header(grouped(user)))
    user.drag(user.header("exp"), np.add(user.header("exp"), 20))
    after_first = user.text
    user.keys("M", "U")
    assert user.document.level is None
    user.keys("Ctrl+Z")
    assert user.text == after_first and "exp" in user.canvas.drawing.boxes


@pytest.mark.parametrize("keys", [["Ctrl+D"], ["Ctrl+C", "Ctrl+V"]])
def test_editing_a_copy_of_a_group_leaves_the_original(user, keys):
    grouped(user)
    user.keys(*keys, "Return")
    user.click(user.header(user.only("exp")))
    user.keys("M", "U")
    np.testing.assert_allclose(value_of(user.graph, x=X, y=X)["out"], np.exp(X) - X, rtol=1e-6)
    user.document.select([user.only("group")])
    user.keys("Return")
    user.click(user.header("exp"))
    user.keys("M")
    assert value_of(user.graph, x=X, y=X)["out"].tolist() == [0, 0, 0]


def test_a_group_that_is_cut_and_pasted_stays_one_group(user):
    grouped(user)
    count = len(user.graph)
    user.keys("Ctrl+X", "Ctrl+V")
    assert len(user.graph) == count and user.only("group")


@pytest.mark.parametrize("way", ["clear", "undo", "delete all"])
def test_the_view_leaves_a_group_that_is_gone(user, way):
    grouped(user)
    user.keys("Return")
    assert user.window.bench.page.crumbs.isVisible()
    user.command("Clear the Graph") if way == "clear" else user.keys(*{"undo": ["Ctrl+Z"]}.get(way, ["Ctrl+A", "Del"]))
    assert user.document.level is None and not user.window.bench.page.crumbs.isVisible()
    assert_canvas_matches_model(user.canvas)


def test_dying_while_saving_leaves_the_old_file(tmp_path):
    save(chain(), path := tmp_path / "mine.ikun.json")
    before = path.read_bytes()
    script = f"""
import os
from PySide6.QtWidgets import QApplication
from ikun.gui import main
from ikun.gui.shell import files
application = QApplication([])
window = main.open_window(main.Path({str(path)!r}))
window.bench.page.document.apply("Delete", {{"neg": None}})
os.fsync = lambda _: os.kill(os.getpid(), 9)
files.save_page(window.bench, window.bench.page)
"""
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, timeout=100)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert path.read_bytes() == before


def test_a_truncated_file_leaves_the_open_graph_as_it_was(user, tmp_path):
    user.open(chain())
    before = user.text
    (path := tmp_path / "cut.ikun.json").write_text(before[:200])
    files.open_path(user.window.bench, path)
    assert "not valid JSON" in user.asked[0] and user.text == before and len(user.window.bench.pages) == 1


def test_an_unknown_kind_is_drawn_and_saved_back_with_every_id(user, tmp_path):
    stranger = {"id": "odd one", "kind": "Hologram", "depth": [1, {}], "inputs": {"beam": "x"}, "pos": [200, 0]}
    source = {"id": "x", "kind": "Constant", "value": 1, "pos": [0, 0]}
    save(graph_of(source, stranger, vendor={"a": 1}), path := tmp_path / "odd.ikun.json")
    before = json.loads(path.read_bytes())
    files.open_path(user.window.bench, path)
    QApplication.processEvents()
    assert [cable.target.face.title for cable in user.canvas.drawing.cables] == ["Hologram"]
    user.click(user.header("x"))
    user.keys("Alt+Down", "Ctrl+S")
    before["nodes"][0]["pos"] = [0, 12]
    assert json.loads(path.read_bytes()) == before


def test_a_graph_lies_the_same_at_any_scale_and_font_size(tmp_path):
    script = """
import sys
from PySide6.QtWidgets import QApplication
from ikun.gui import main
from ikun.gui.shell import files
from ikun.gui.canvas import operations
application = QApplication([])
window = main.open_window(None)
operations.lay_out(window.bench.page.canvas)
print(window.devicePixelRatio(), {id: tuple(box.rect) for id, box in window.bench.page.canvas.drawing.boxes.items()})
window.bench.page.document.undo_stack.setClean()
window.close()
"""

    def laid_out(**settings):
        environment = os.environ | settings | {"IKUN_STATE": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, "-P", "-c", script], env=environment, capture_output=True, text=True, timeout=100
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split(" ", 1)

    (ratio, plain), (doubled, large) = laid_out(), laid_out(QT_SCALE_FACTOR="2", QT_FONT_DPI="144")
    assert float(doubled) >= 2 * float(ratio) and plain == large and "peak" in plain


def test_a_file_without_places_is_laid_out_and_left_unchanged_until_it_is_edited(user, tmp_path):
    graph = chain()
    graph.apply({node.id: node.with_data(pos=None) for node in graph.nodes()})
    save(graph, path := tmp_path / "bare.ikun.json")
    before = path.read_bytes()
    files.open_path(user.window.bench, path)
    boxes = list(user.canvas.drawing.boxes.values())
    assert len(boxes) == 6 and not any(a.rect.meets(b.rect) for a in boxes for b in boxes if a is not b)
    user.keys("Ctrl+S")
    assert path.read_bytes() == before and load(path)["x"].data.get("pos") is None
