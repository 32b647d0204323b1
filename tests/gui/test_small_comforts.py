import pytest
from PySide6.QtCore import QModelIndex
from PySide6.QtWidgets import QDockWidget, QFileDialog, QTextBrowser

import ikun
from ikun.gui.canvas import operations
from ikun.gui.theme import DARK, LIGHT
from ikun.model.editing.faces import CODE_COLUMNS, wrapped
from ikun.model.elaborate import elaborate
from ikun.model.errors import Severity
from tests.gui.driver import chain, graph_of


def signature(user):
    program = elaborate(user.graph).checked()
    return [each.name for each in program.inputs], [each.name for each in program.outputs]


def add(user, *texts):
    for text in texts:
        user.keys("Tab")
        user.enter(text)


def test_inputs_and_outputs_are_exported_as_they_were_made_and_can_be_reordered(user):
    user.open(chain())
    add(user, "w: f32[n]", "a: f32[n]", "mid = w * a")
    assert signature(user) == (["x", "y", "w", "a"], ["out", "mid"])
    user.keys("Escape")
    fields = lambda: user.window.docks.inspector.fields  # noqa: E731
    user.wait_until(lambda: "inputs" in fields())
    steps = user.steps
    fields()["inputs"].model().moveRow(QModelIndex(), 3, QModelIndex(), 0)  # as the list's own drop does
    fields()["outputs"].setCurrentRow(0)
    fields()["outputs"].setFocus()
    user.keys("Alt+Down")
    user.wait_until(lambda: user.steps == steps + 2)
    assert signature(user) == (["a", "x", "y", "w"], ["mid", "out"])
    (launch,) = ikun.compile(user.graph, "cuda").plan.launches
    assert list(launch.buffers) == ["a", "x", "y", "w", "mid", "out"]
    user.keys("Ctrl+1", "Ctrl+Z", "Ctrl+Z")
    user.wait_until(lambda: fields()["inputs"].names == ["x", "y", "w", "a"])
    user.window.docks.bring_up("Preview")
    samples = user.window.docks.panes.preview.samples
    user.wait_until(lambda: [name for name, setting in samples.controls if setting == "fill"] == ["x", "y", "w", "a"])


def test_an_imported_graph_takes_the_place_of_a_blank_tab_and_of_no_other(user):
    bench = user.window.bench
    blank, undone = bench.new_page(), bench.new_page()
    add(user, "x: f32[n]")
    user.keys("Ctrl+Z")
    bench.new_page(chain())
    bench.show_page(blank)
    imported = bench.new_page(chain())
    assert bench.page is imported and undone in bench.pages and blank not in bench.pages


@pytest.mark.parametrize("text", ["alpha + beta(gamma, 2) * " * 9 + "1", "x" * 200, "a\n\n  b,(c", "k\n" * 40])
def test_a_formula_is_wrapped_with_nothing_lost_or_moved(text):
    lines = wrapped(text)
    assert all(len(line) <= CODE_COLUMNS for _, line in lines)
    for offset, line in lines:
        indent = len(line) - len(line.lstrip())
        assert text[offset + indent :].startswith(line.strip(" …"))
    shown = "".join(line for _, line in lines)
    assert shown.endswith("…") or shown.replace(" ", "") == "".join(text.split())


def test_a_size_is_no_port_until_no_input_has_it(user):
    user.open(chain())
    add(user, "sum(x) / f32(n)")
    ports = lambda: [row.label for row in user.canvas.drawing.boxes[user.only("Formula")].face.rows if row.port]  # noqa: E731
    assert ports() == ["x"]
    user.document.apply("Retype", {id: user.graph[id].with_data(type="f32[m]") for id in "xy"})
    assert ports() == ["x", "n"]


def test_a_graph_with_no_output_yet_has_no_error(user):
    user.keys("Ctrl+N")
    add(user, "x: f32[n]")
    user.wait_for_compiler()
    assert [problem.severity for problem in user.document.diagnostics] == [Severity.NOTE]


def test_no_message_names_an_id(user):
    user.open(
        graph_of(
            {"id": "id_a", "kind": "Symbol", "name": "x", "type": "f32[n]"},
            {"id": "id_b", "kind": "Symbol", "name": "x", "type": "i32[n]"},
            {"id": "id_c", "kind": "Repeat", "inputs": {"body": "id_b", "count": "id_a"}},
            {"id": "id_d", "kind": "Export", "name": "out", "inputs": {"body": "id_c"}},
            {"id": "id_e", "kind": "Export", "name": "out", "inputs": {"body": "id_b"}},
        )
    )
    assert sum("'id_" in each.message for each in elaborate(user.graph).diagnostics) >= 2
    user.wait_for_compiler()
    shown = [
        user.window.docks.panes.code.source.banner.label.text(),
        *(each.message for each in user.document.diagnostics),
    ]
    assert all(shown) and not any("id_" in text for text in shown)


def test_what_is_pasted_comes_into_view(user):
    user.open(chain())
    user.keys("Ctrl+A", "Ctrl+C")
    right, bottom = user.canvas.visible_rect()[2:]
    user.hover((right - 200, bottom - 20))
    user.keys("Ctrl+V")
    assert user.canvas.visible_rect().holds(user.canvas.drawing.bounds(user.document.selection))


def test_the_start_page_has_a_search_and_the_tutorial(user):
    start = user.window.bench.start
    user.click_on(start.search)
    user.write("while loop")
    shown = [item.text() for item in map(start.gallery.item, range(start.gallery.count())) if not item.isHidden()]
    assert "mandelbrot" in shown and "saxpy" not in shown
    start.search.selectAll()
    user.enter("heat")
    assert user.document.title == "heat"
    start.search.clear()
    user.window.bench.show_page(None)
    user.click_on(start.tutorial)
    dock = user.window.findChild(QDockWidget, "tutorial")
    assert (
        "x: f32[n, d]" in dock.findChild(QTextBrowser).toPlainText() and not len(user.graph) and user.canvas.hasFocus()
    )
    dock.close()


@pytest.mark.parametrize("colours", [DARK, LIGHT])
def test_a_disabled_menu_item_can_be_read(colours):
    assert abs(colours.disabled.lightness() - colours.raised.lightness()) > 80


def test_a_large_graph_is_laid_out_and_drawn_while_the_window_goes_on(user, tmp_path, monkeypatch):
    nodes = (
        {"id": f"n{n}", "kind": "Extension", "name": "abs", "inputs": {"args": [f"n{n - 1}"] * (n > 0)}, "pos": [0, 0]}
        for n in range(200)
    )
    user.open(graph_of(*nodes))
    operations.lay_out(user.canvas)
    assert user.steps == 0 and "Laying out" in user.canvas.message.text()
    user.wait_until(lambda: user.steps == 1)
    assert len({box.rect for box in user.canvas.drawing.boxes.values()}) == 200 and user.canvas.shows_all()
    user.keys("Ctrl+Z")
    operations.lay_out(user.canvas)
    user.document.apply("Delete", {"n199": None})
    user.wait_until(lambda: "Press L again" in user.canvas.message.text())
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "large.svg"), ""))
    user.window.menus.actions["Export SVG…"].trigger()
    assert not (tmp_path / "large.svg").exists()
    user.wait_until(lambda: "Exported" in user.window.statusBar().currentMessage())
    assert (tmp_path / "large.svg").read_text().count(">abs<") == 199


def test_a_formula_is_wired_to_the_labels_and_outputs_that_it_names(user):
    user.open(chain())
    add(user, "twice := 2 * x", "both := twice + out")
    both = user.only("both")
    assert user.graph[both].inputs == {"twice": user.only("twice"), "out": "sub"}
    user.document.select([twice := user.only("twice")])
    user.keys("Return")
    user.enter("2 * x + y + both")  # `both` is downstream, so a wire from it would close a cycle
    assert user.graph[twice].inputs == {"x": "x", "y": "y"}


@pytest.mark.parametrize(("text", "port"), [("w + twice", "twice"), ("misspelt(p)", "p"), ("misspelt(twice)", "twice")])
def test_add_after_prefers_the_port_that_names_the_node_and_never_one_that_is_called(user, text, port):
    user.open(chain())
    add(user, "twice := 2 * x")
    user.keys("A")
    user.enter(f"new := {text}")
    assert user.graph[user.only("new")].inputs == {port: user.only("twice")}
