import signal
import subprocess
import sys

from PySide6.QtCore import Qt

import ikun
from ikun.lowering.options import sample_sizes
from ikun.runtime.worker.jobs import Compile
from tests.examples import example
from tests.model.graphs import export, graph_of, node, program_graph, sym


def emitted(studio, target="cuda"):
    graph = studio.document.graph
    return ikun.compile(
        graph, target, sizes=sample_sizes(graph) if studio.live.fixes_sizes else None
    ).source.removesuffix("\n")


def test_an_edit_gives_new_types_and_the_code_that_the_command_line_would(studio):
    studio.open()
    assert studio.document.types["add"] == "f32[n]"
    studio.change("x", type="f16[rows, 4]")
    assert studio.document.types["add"] == "f16[rows, 4]"
    assert studio.source == emitted(studio)
    studio.user.keys("Ctrl+Z")
    studio.settle()
    assert studio.source == emitted(studio) and "rows" not in studio.source


def test_moving_a_node_or_changing_a_sample_compiles_nothing(studio, qtbot):
    studio.open()
    with qtbot.assertNotEmitted(studio.live.compiled):
        studio.change("exp", wait=False, pos=[5, 500])
        studio.change("x", wait=False, sample={"seed": 3})
        assert not studio.live.compiler.has(Compile)
        studio.settle()


def test_the_code_follows_the_sample_sizes_until_all_sizes_are_asked_for(studio):
    studio.open()
    code, document = studio.panes.code, studio.document
    assert "f32[1000]" in studio.source and "only for n = 1,000" in code.note.text
    with document.edit("Resize") as edit:
        edit.set_data(samples={"sizes": {"n": 4096}})
    studio.settle()
    assert "f32[4096]" in studio.source and studio.source.count("__global__") == 1
    studio.press(code.all_sizes)
    assert studio.source == emitted(studio) and "f32[n]" in studio.source and "only" not in code.note.text


def test_stale_results_are_dropped(studio):
    studio.open()
    shown = []
    connection = studio.live.compiled.connect(lambda: shown.append(studio.source))
    for name in ("cos", "tan", "tanh"):
        studio.change("sin", wait=False, name=name)
    studio.settle()
    studio.live.disconnect(connection)
    assert shown == [emitted(studio)]


def test_only_the_target_in_view_is_lowered(studio):
    studio.open(example("softmax"))
    assert list(studio.live.results.codes) == ["cuda"]
    studio.click_tab(studio.panes.code.tabs, "Metal")
    assert studio.source == emitted(studio, "metal")
    assert list(studio.live.results.codes) == ["cuda", "metal"]


def test_a_killed_worker_comes_back_with_nothing_lost(studio):
    studio.open()
    lowering, compiler = studio.panes.lowering, studio.live.compiler
    studio.live.set_pass_enabled("fuse", False)
    lowering.scrubber.setValue(3)
    studio.change("exp", name="cos")

    studio.change("sin", wait=False, name="tanh")
    first = compiler.process.processId()
    compiler.process.kill()  # in the middle of a job
    compiler.process.waitForFinished()
    studio.settle()
    assert compiler.process.processId() != first
    assert "tanhf" in studio.source and "cosf" in studio.source and not studio.live.results.failures

    source = studio.source
    compiler.process.kill()  # while idle
    compiler.process.waitForFinished()
    studio.click_tab(lowering.tabs, "Diff")
    assert "tanh(" in str(lowering.text.listing)
    assert (studio.source, lowering.position, studio.live.results.skip) == (source, 3, {"fuse"})
    assert studio.user.steps == 2


def test_each_document_keeps_its_own_results(studio):
    studio.open()
    first, good = studio.user.window.bench.page, studio.source
    studio.change("exp", name="nonsense")
    studio.open(program_graph("tanh(x)", x="f32[n]"))
    assert "tanhf" in studio.source and studio.panes.code.source.banner.isHidden()
    studio.user.window.bench.show_page(first)
    studio.settle()
    assert studio.source == good and "nonsense" in studio.panes.code.source.banner.label.text()


def test_a_foreign_source_is_read_again_when_the_user_comes_back(studio, tmp_path, qapp):
    (source := tmp_path / "f.c").write_text("float f(float v) { return v * 17.0f; }")
    call = node("CrossLangCall", sym("x", "f32"), language="c", module_path="f.c", function_name="f", type="f32")
    studio.open(graph_of(export("out", call), path=tmp_path / "g.ikun.json"))
    assert "17.0f" in studio.source
    source.write_text("float f(float v) { return v * 19.0f; }")
    qapp.applicationStateChanged.emit(Qt.ApplicationState.ApplicationActive)
    studio.settle()
    assert "19.0f" in studio.source


def test_a_false_claim_of_associativity_gets_a_counter_example(studio):
    studio.open(program_graph("reduce(lambda a, b: a - b, 0.0, x, associative=True)", x="f32[n]"))
    assert any("but is not" in found.message for found in studio.document.diagnostics)


def test_the_worker_imports_no_qt_and_ends_with_its_editor():
    script = "import sys, ikun.runtime.worker.handlers, ikun.runtime.worker.running; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "PySide6" not in done.stdout
    ended = subprocess.run([sys.executable, "-m", "ikun.runtime.worker"], input=b"", timeout=60)
    assert ended.returncode == -signal.SIGKILL  # it ends its whole process group, with any compiler that it started
