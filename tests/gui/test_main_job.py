"""From an empty document to exported code that runs."""

import os
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication, QFileDialog, QProgressDialog, QPushButton

import ikun
from ikun import runtime
from tests.gui.driver import chain, graph_of, value_of


def test_saxpy_is_wired_stepped_through_exported_and_run(user, tmp_path, monkeypatch):
    user.keys("Ctrl+N")
    user.canvas.look_at((330, 60), 1)
    for place, declaration in (((-220, -160), "a: f32"), ((-220, 120), "x: f32[n]"), ((-220, 200), "y: f32[n]")):
        user.double_click(place)
        user.enter(declaration)
    user.drag(user.output("x"), (500, 150))
    user.enter("Map")
    mapping = user.only("Map")
    user.drag(user.output("y"), user.port(user.only("v"), "+"))
    user.click(user.header(user.only("v")))
    for operator in ("mul", "add"):
        user.keys("I")
        user.enter(operator)
    user.keys("Home")
    user.drag(user.output("a"), user.port(user.only("mul"), "b"))
    user.drag(user.output(user.only("u")), user.port(user.only("add"), "b"))
    user.drag(user.output(mapping), np.add(user.output(mapping), (8, 120)))
    user.enter("Export")
    user.wait_for_compiler()
    assert not user.document.diagnostics and user.document.types[mapping] == "f32[n]"

    panes, seen = user.window.docks.panes, set()
    user.keys("Ctrl+2")
    user.wait_until(lambda: panes.lowering.steps)
    for _ in panes.lowering.steps:
        seen.add(panes.lowering.title.text())
        user.keys("F8")
    assert len(seen) > 3 and panes.lowering.position > 3
    user.keys("Ctrl+1")

    x, y = np.random.default_rng(0).standard_normal((2, 1027), np.float32)
    for target, language, suffix in (("cuda", "CUDA", "cu"), ("metal", "Metal", "metal")):
        path = tmp_path / f"saxpy.{suffix}"
        monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_, path=path: (str(path), ""))
        user.command(f"Export {language} Source")
        exported = replace(ikun.compile(user.graph, target), source=path.read_text())
        got = runtime.load(exported, f"{target}-sim")(a=2.5, x=x, y=y)["out"]
        np.testing.assert_allclose(got, 2.5 * x + y, rtol=1e-5, atol=1e-6)
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "fixed.cu"), ""))
    user.command("Export CUDA for the Current Sizes")
    assert list(panes.live.results.codes["cuda"].source.lines) == (tmp_path / "fixed.cu").read_text().splitlines()


def test_softmax_is_exported_within_twenty_gestures(user, tmp_path, monkeypatch):
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(tmp_path))
    user.keys("Ctrl+N", "Tab")
    user.enter("x: f32[rows, columns]")
    user.keys("A")
    user.enter("Map")
    mapping = user.only("Map")
    user.keys("A")
    user.enter("out =")
    user.keys("Home")
    user.click(user.header(user.only("v")))
    for text in ("exp(v - amax(v))", "e / sum(e)"):
        user.keys("I")
        user.enter(text)
    user.keys("Ctrl+E")
    user.enter("source")
    assert user.gestures <= 20 and user.graph[mapping].kind == "Map"
    assert {path.suffix for path in tmp_path.iterdir()} >= {".cu", ".metal"}
    x = np.float32([[1, 2, 3], [0, 0, 9]])
    np.testing.assert_allclose(value_of(user.graph, x=x)["out"], np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


def test_a_bundle_asks_before_it_replaces_a_strangers_file(user, tmp_path, monkeypatch):
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(tmp_path))
    (mine := tmp_path / "dot.cu").write_text("mine")
    user.open_example("dot")
    for answer, is_replaced in (("Cancel", False), ("Replace", True)):
        user.answers.append(answer)
        user.keys("Ctrl+E")
        user.enter("source")
        assert (mine.read_text() != "mine") == is_replaced


def test_no_export_replaces_a_file_that_the_graph_reads(user, tmp_path, monkeypatch):
    (mine := tmp_path / "mine.cu").write_text("mine")
    graph = chain()
    graph.apply({"y": graph["y"].with_data(sample={"fill": "file", "path": str(mine)})})
    user.open(graph)
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(mine), ""))
    user.command("Export CUDA")
    assert mine.read_text() == "mine" and "is an input" in user.asked[0]


def test_exporting_a_faulty_graph_says_why_and_selects_the_node(user):
    graph = chain()
    graph.apply({"y": graph["y"].with_data(type="i32[n]")})
    user.open(graph)
    user.command("Export CUDA")
    assert "i32" in user.asked[0] and user.document.selection == {"sub"}


@pytest.mark.skipif(sys.platform == "win32", reason="it holds the worker with a signal")
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_slow_export_keeps_the_window_alive_and_can_be_cancelled(user, tmp_path, monkeypatch, is_cancelled):
    user.open(chain())
    user.wait_for_compiler()
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "k.cu"), ""))
    worker = user.window.docks.panes.live.compiler.process.processId()

    def answer():
        if isinstance(dialog := QApplication.activeModalWidget(), QProgressDialog):
            timer.stop()
            os.kill(worker, signal.SIGCONT)
            if is_cancelled:
                dialog.findChild(QPushButton).click()

    timer = QTimer(interval=20, timeout=answer)
    timer.start()
    os.kill(worker, signal.SIGSTOP)
    user.command("Export CUDA")
    assert not timer.isActive() and (tmp_path / "k.cu").exists() != is_cancelled


def test_a_problem_shows_on_its_node_jumps_to_it_and_is_mended_with_a_click(user):
    graph = chain()
    graph.apply({"y": graph["y"].with_data(type="i32[n]")})
    user.open(graph)
    user.wait_for_compiler()
    assert user.canvas.scene_items.nodes[user.canvas.drawing.boxes["sub"]].look.problems
    assert user.canvas.scene_items.nodes[user.canvas.drawing.boxes["exp"]].look.type == "f32[n]"
    user.drag(user.header("sub"), np.add(user.header("sub"), 30))
    user.document.select(())
    user.window.docks.bring_up("Problems")
    problems = user.window.docks.problems
    user.wait_until(lambda: problems.visibleRegion())
    user.click_on(problems.viewport(), problems.visualItemRect(row := problems.topLevelItem(0)).center())
    assert user.document.selection == {"sub"}
    user.click_on(problems.itemWidget(row, 2))
    user.wait_for_compiler()
    user.window.docks.bring_up("Lowering")
    assert not user.document.diagnostics and user.only("f32") and user.graph["sub"].data["pos"] == [470, 70]


@pytest.fixture
def formula(user):
    x = {"id": "x", "kind": "Symbol", "name": "x", "type": "f32[n]", "pos": [0, 0]}
    text = {"id": "f", "kind": "Formula", "text": "sqrt(a * a + 1)", "inputs": {"a": "x"}, "pos": [200, 0]}
    user.open(
        graph_of(x, text, {"id": "out", "kind": "Export", "name": "out", "inputs": {"body": "f"}, "pos": [450, 0]})
    )
    user.click(user.field("f", "text"))
    return user.canvas.editors.widget


def test_a_formula_completes_and_its_ports_follow_its_text(user, formula):
    user.write("sigm")
    user.keys("Tab")
    user.write("(level) + 1")
    assert formula.toPlainText() == "sigmoid(level) + 1"
    user.wait_until(lambda: "level" in user.graph["f"].data["text"])
    user.keys("Return")
    assert user.graph["f"].inputs == {"level": "x"} and user.steps == 1 and user.canvas.hasFocus()


def test_a_formula_underlines_its_faults_and_escape_restores_it(user, formula):
    before = user.text
    user.write("a + gian")
    user.wait_until(lambda: [mark.cursor.selectedText() for mark in formula.extraSelections()] == ["gian"])
    formula.completer.popup().hide()
    user.keys("Escape")
    assert user.text == before and not user.document.undo_stack.count()


def test_a_formula_expands_and_collapses_and_keeps_its_value(user, formula):
    user.keys("Escape", "E")
    boxes = list(user.canvas.drawing.boxes.values())
    assert {box.face.title for box in boxes} == {"x", "mul", "add", "sqrt", "out"}
    assert all(cable.source.rect.right < cable.target.rect.left for cable in user.canvas.drawing.cables)
    assert value_of(user.graph, x=np.float32([0, 0.75]))["out"].tolist() == [1, 1.25]
    user.keys("Shift+E")
    assert len(user.graph) == 3 and value_of(user.graph, x=np.float32([0, 0.75]))["out"].tolist() == [1, 1.25]


def test_the_missing_atomic_constraint_is_added_from_the_keyboard_and_stands_in_the_wire(user):
    user.open_example("histogram")
    user.document.select(["with_atomic", "atomic"])
    user.keys("Ctrl+Del", "Ctrl+Shift+A", "L")
    user.wait_for_compiler()
    user.document.apply("Sample", {"x": user.graph["x"].with_data(sample={"fill": "ramp"})})
    user.keys("N", "Ctrl+.", "Return")
    user.wait_for_compiler()
    assert not user.document.diagnostics and user.only("AtomicConstraint")
    assert all(cable.source.rect.right < cable.target.rect.left for cable in user.canvas.drawing.cables)
