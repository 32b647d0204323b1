"""A library's node can be opened, copied in and mended."""

import numpy as np
import pytest
from PySide6.QtWidgets import QDialog, QTextBrowser

from ikun.model.document.file import save
from ikun.model.editing import library
from ikun.model.editing.edit import Edit, has_box, position
from ikun.model.editing.wiring import settle
from ikun.model.elaborate import elaborate
from ikun.model.language.standard import standard_functions
from ikun.model.operators import OPERATORS
from tests.gui.driver import value_of
from tests.model.graphs import export, fn, graph_of, node, sym, text

X = np.float32([[0, 1, 2]])


def calling(user, symbol="softmax", type="f32[r, c]"):
    user.keys("Ctrl+N", "Tab")
    user.enter(f"scores: {type}")
    for typed in (symbol, "out ="):
        user.keys("A")
        user.enter(typed)
    user.document.select([call := user.only(symbol)])
    return call


def test_a_function_of_std_opens_with_its_types_and_is_copied_in_to_be_edited(user):
    call, page = calling(user), user.window.bench.page
    before = value_of(user.graph, scores=X)["out"]
    user.double_click(user.header(call))
    user.wait_until(lambda: user.document.title == "std.softmax")
    user.wait_for_compiler()
    body = user.only("Formula")
    assert user.document.types[body] == "f32[r, c]"
    user.document.select([body])
    user.keys("Del")
    assert body in user.graph and "Copy it in" in user.canvas.message.text()

    user.click_on(user.window.bench.page.notice.button)
    assert user.window.bench.pages == [page] and user.document.level
    assert np.array_equal(value_of(user.graph, scores=X)["out"], before)
    user.document.select([user.only("Formula")])
    user.keys("Return")
    user.enter("x + 1")
    assert np.array_equal(value_of(user.graph, scores=X)["out"], X + 1)


def test_every_function_of_std_can_be_copied_into_a_formula():
    for name in standard_functions().keys() - OPERATORS.keys():  # in a Formula, an operator of that name comes first
        parameters = standard_functions()[name]
        edit = Edit(graph_of(text(f"{name}({', '.join(parameters)})", id="call")))
        module = library.copy_in(edit, "call")
        settle(edit)
        inside = [each for each in edit.graph.nodes() if each.id != "call" and has_box(edit.graph, each)]
        assert all(position(each) and each.data["group"] == module for each in inside), name
        assert edit.graph[edit.graph["call"].inputs[name]].data["module"] == name


def test_a_function_of_a_file_beside_the_graph_opens_that_file(user, tmp_path):
    save(graph_of(export("twice", fn("v", text("2 * v")))), path := tmp_path / "mine.ikun.json")
    call = node("Apply", node("Import", module="mine", symbol="twice", inline=True), sym("x", "f32"), id="call")
    user.open(graph_of(export("out", call), path=tmp_path / "g.ikun.json"))
    user.document.select(["call"])
    user.keys("Return")
    user.wait_until(lambda: user.document.path == path)


def test_f1_shows_the_functions_own_help(user):
    calling(user, "gelu_tanh")
    user.keys("F1")
    (dialog,) = [each for each in user.window.findChildren(QDialog) if each.isVisible()]
    page = dialog.findChild(QTextBrowser).toPlainText()
    assert dialog.windowTitle() == "gelu_tanh" and "gelu_tanh(x)" in page and "0.044715" in page and "Apply" not in page


def test_a_fault_inside_is_told_of_the_callers_port_and_mended_by_a_cast(user):
    call = calling(user, type="i32[r, c]")
    user.wait_for_compiler()
    (problem,) = user.document.problems_on(call)
    assert problem.message.startswith("softmax with x: i32[r, c]: ") and "'" not in problem.message
    user.keys("Ctrl+.")
    user.enter("Cast x to f32")
    assert value_of(user.graph, scores=np.int32(X))["out"].sum() == pytest.approx(1)


def test_the_cast_in_a_formula_goes_round_the_argument_at_fault():
    inputs = sym("a", "f32[n, m]"), sym("wide", "f64[m]")
    graph = graph_of(export("out", text("1 + layer_norm(a, wide, a, 1e-5)", id="f")), *inputs)
    (problem,) = elaborate(graph).diagnostics
    graph.apply(problem.fixes[0].changes)
    assert graph["f"].data["text"] == "1 + layer_norm(a, f32(wide), a, 1e-5)" and not elaborate(graph).diagnostics
