import pytest
from pygments.token import Comment, Error, Keyword, Name, Number
from PySide6.QtGui import QGuiApplication

import ikun
from ikun.gui.panes.lexers import MetalLexer, lexer_for
from ikun.gui.theme import theme
from ikun.model.document.graph import Node
from ikun.runtime import nvrtc
from tests.examples import example
from tests.model.graphs import export, fn, graph_of, node, op, program_graph, sym, text


def line_with(view, word):
    return next(number for number, line in enumerate(view.listing.lines) if word in line)


def lit_text(view):
    return "\n".join(view.listing.lines[line] for line in view.lit)


def test_linking_both_ways_holds_through_fusion_inlining_and_formulas(studio):
    inlined = node("Apply", fn("v", op("exp", sym("v"), id="exp")), sym("x"))
    studio.open(program_graph(text("t = tanh(e)\nt * t + t", id="formula", e=op("mul", inlined, inlined)), x="f32[n]"))
    view = studio.panes.code.source.view
    for id, word, other in (("exp", "expf(", "tanhf("), ("formula", "tanhf(", "expf(")):
        view.scroll_to(0)
        studio.document.select([id])
        assert word in lit_text(view) and other not in lit_text(view)
        assert not set(view.lit).isdisjoint(block.blockNumber() for block, _ in view.blocks_in_view())
        studio.document.select([])
        assert not view.lit
        studio.click_line(view, line_with(view, word))
        assert studio.document.selection & {"exp", "formula"} == {id}


def test_a_node_with_no_line_of_its_own_lights_those_of_its_neighbours(studio):
    body = node("Map", fn("v", op("exp", sym("v")), id="lambda"), op("tanh", sym("x")))
    studio.open(program_graph(body, x="f32[n]"))
    studio.document.select(["lambda"])
    assert "expf(" in lit_text(studio.panes.code.source.view)


def test_changed_lines_flash_and_the_same_lines_stay_in_view(studio):
    studio.panes.code.all_sizes.setChecked(True)
    studio.open()
    view = studio.panes.code.source.view
    view.scroll_to(line_with(view, "sinf(") - 3)
    studio.change("sin", name="cos")
    assert view.flashing == {line_with(view, "cosf(")} == {view.top_line + 3}
    top, number = view.listing.lines[view.top_line], view.top_line
    studio.change("sin", name="floor")
    studio.document.apply("Add", {"z": Node("z", "Export", {"name": "z"}, {"body": "exp"})})
    studio.settle()
    assert view.top_line != number and view.listing.lines[view.top_line] == top


def test_an_error_leaves_the_last_good_code_marked_stale(studio):
    studio.open()
    source, good = studio.panes.code.source, studio.source
    studio.change("exp", name="epx")
    assert studio.source == good and source.view.is_stale
    assert source.banner.label.text().startswith("Stale code. “epx”: ")
    studio.user.click_on(source.banner.button)
    assert studio.document.selection == {"exp"}
    studio.change("exp", name="exp")
    assert source.banner.isHidden() and not source.view.is_stale


def test_pausing_holds_the_code_but_not_the_types(studio):
    studio.panes.code.all_sizes.setChecked(True)
    studio.open()
    pane, before = studio.panes.code, studio.source
    studio.press(pane.pause)
    assert pane.source.banner.isHidden()
    studio.change("x", type="f32[m]")
    assert (studio.source, studio.document.types["add"]) == (before, "f32[m]") and pane.source.view.is_stale
    studio.user.click_on(pane.source.banner.button)
    studio.settle()
    assert "f32[m]" in studio.source and not pane.pause.isChecked()


def test_a_target_that_refuses_says_why_and_the_others_go_on(studio):
    studio.open(program_graph("x * x", x="f64[n]"))
    pane = studio.panes.code
    for target in ("metal", "cpu"):
        pane.beside[target].trigger()
    studio.settle()
    assert all(source.isVisible() for source in pane.sources.values())
    assert "f64" in pane.sources["metal"].banner.label.text() and not pane.sources["metal"].view.listing.lines
    assert all("double" in pane.sources[target].view.toPlainText() for target in ("cuda", "cpu"))
    assert [found.target for found in studio.document.diagnostics] == ["metal"]


def test_folding_searching_and_copying(studio):
    studio.panes.code.all_sizes.setChecked(True)
    studio.open()
    pane, view = studio.panes.code, studio.panes.code.source.view
    line = line_with(view, "sinf(")
    start = next(start for start, end in view.folds.items() if start < line < end)
    studio.click_line(view, start, view._gutter)
    studio.change("sin", name="cos")
    assert not view.document().findBlockByNumber(line).isVisible()
    studio.press(pane.copy)
    assert QGuiApplication.clipboard().text() == ikun.compile(studio.document.graph, "cuda").source

    view.setFocus()
    studio.user.keys("Ctrl+F")
    studio.user.write("COSF")
    assert pane.find_bar.count.text() == "1 of 1" and view.textCursor().blockNumber() == line
    assert line in [block.blockNumber() for block, _ in view.blocks_in_view()]
    studio.user.keys("Escape")
    assert pane.find_bar.isHidden() and not view.extraSelections()


@pytest.mark.skipif(not nvrtc.available(), reason="needs the cuda extra")
def test_ptx_and_sass_are_linked_to_the_source_and_tell_the_registers(studio):
    studio.panes.code.all_sizes.setChecked(True)
    studio.open(program_graph("sqrt(x)", x="f32[n]"))
    pane, view = studio.panes.code, studio.panes.code.source.view
    studio.press(pane.show_ptx)
    assert ".target sm_90" in pane.ptx.view.listing.lines
    assert all(
        0 < registers < 256 and spilled == 0 for registers, _, _, spilled in pane.ptx.assembled.resources.values()
    )
    assert pane.ptx.resources.topLevelItemCount() == studio.source.count("__global__")
    studio.click_line(view, line_with(view, "sqrtf("))
    assert "sqrt.rn.f32" in lit_text(pane.ptx.view) and "ld.global" not in lit_text(pane.ptx.view)
    studio.document.select([])
    studio.click_line(pane.ptx.view, line_with(pane.ptx.view, "sqrt.rn.f32"))
    assert "sqrtf(" in lit_text(view) and "formula" in studio.document.selection
    pane.ptx.architecture.setFocus()
    studio.user.keys("Up")
    studio.settle()
    assert f".target {pane.ptx.architecture.currentText()}" in pane.ptx.view.listing.lines
    assert ".target sm_90" not in pane.ptx.view.listing.lines
    studio.click_tab(pane.ptx.languages, "SASS")
    studio.document.select([])
    studio.click_line(pane.ptx.view, line_with(pane.ptx.view, "MUFU.RSQ"))
    assert "sqrtf(" in lit_text(view) and "LDG" not in lit_text(pane.ptx.view)
    pane.ptx.languages.setCurrentIndex(0)


def test_the_launch_plan_shows_kernels_and_buffers(studio):
    studio.open(program_graph(op("sin", node("Pipe", op("exp", sym("x"), id="exp"), "first")), x="f32[n]"))
    pane = studio.panes.code
    studio.press(pane.show_plan)
    first, _ = [box for box in pane.plan.diagram.boxes if box.kind == "kernel"]
    studio.user.click_on(pane.plan, pane.plan.screen_area(first).center().toPoint())
    assert first.title == "first" and "exp" in studio.document.selection


def test_the_code_is_coloured_in_the_theme(studio):
    studio.open()
    view = studio.panes.code.source.view
    view.scroll_to(line := line_with(view, "sinf("))
    for mode in ("light", "dark"):
        theme.use(mode)
        view.grab()
        spans = view.document().findBlockByNumber(line).layout().formats()
        words = {
            view.listing.lines[line][span.start :][: span.length]: span.format.foreground().color() for span in spans
        }
        assert words["sinf"] == theme.colours.blue


def test_odd_text_keeps_its_lines_and_its_colours(studio, tmp_path):
    (tmp_path / "f.c").write_text("/* a\u2029\n if <b>\U0001f600 */ float f(float v) { return v; }", encoding="utf-8")
    call = node("CrossLangCall", sym("x", "f32"), language="c", module_path="f.c", function_name="f", type="f32")
    studio.open(graph_of(export("out", call), path=tmp_path / "g.ikun.json"))
    view = studio.panes.code.source.view
    view.scroll_to(line := line_with(view, "<b>"))
    view.grab()
    comment = view.document().findBlockByNumber(line).layout().formats()[0]
    assert view.blockCount() == len(view.listing.lines)
    end = view.listing.lines[line].index("*/") + 2
    assert (comment.start, comment.length, comment.format.foreground().color()) == (0, end, theme.colours.muted)


def test_the_metal_lexer():
    line = "kernel void f(device half4* x [[buffer(0)]]) { x[0] = precise::tanh(1.5e-3f); } // device"
    tokens = [(word, token) for token, word in MetalLexer().get_tokens(line)]
    expected = [
        ("kernel", Keyword), ("device", Keyword), ("half4", Keyword.Type), ("[[buffer(0)]]", Comment.Preproc),
        ("precise", Name.Builtin), ("tanh", Name.Function), ("1.5e-3f", Number), ("// device", Comment.Single),
    ]  # fmt: skip
    assert [each for each in expected if each not in tokens] == []


@pytest.mark.parametrize("target", ["cuda", "metal", "cpu"])
def test_the_lexers_read_all_of_an_emitted_source(target):
    source = ikun.compile(example("add_rmsnorm"), target).source
    tokens = list(lexer_for(target).get_tokens(source))
    assert "".join(word for _, word in tokens) == source and not any(token is Error for token, _ in tokens)
