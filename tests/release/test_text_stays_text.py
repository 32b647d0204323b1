"""Awkward text in every place where a user can put text, through everything that is made from a graph."""

import re
import runpy
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from PySide6.QtCore import Qt
from PySide6.QtGui import Qt as QtText
from PySide6.QtWidgets import QAbstractItemView, QLabel, QWidget

import ikun
from ikun.emit.bundles import KINDS, render_bundle, write_bundle
from ikun.gui import help
from ikun.model.document.file import dumps, loads
from ikun.runtime import nvrtc
from tests.model.graphs import export, fn, graph_of, node, op, sym, text, when
from tests.runtime.stand_ins import cudart

MARKUP = "<img src=x><b>bold</b>&amp;"
TEXTS = [
    'a"b\'\'\'c""" */ #error */ /* ??/',
    "line\n#error\rraise 1\u2028\x85\x0c\x1b[2J\\\nend\\",
    "${x} $<1:x> ]] ) ; @x@ {{ 1 }} {% x %} {x} %s %n `x` [red]x[/red] \\N",
    MARKUP,
    "größe 数据 µ \u202eשלום 😀",
    "../../outside",
]
WORDS = ["int", "NULL", "threadIdx", "kernel", "None", "self", "M_PI", "__global__", "1st", "info", "_", "lambda"]
NOT_IN_NAMES = "\0\ud800"
X = np.float32([1, 2, 3])


def branch(words, place):
    """`words` names an input, a parameter, a field, a stage, a definition and an output, which is 2 * x + 1."""
    notes = {"label": words + NOT_IN_NAMES, "comment": words + NOT_IN_NAMES}
    x = sym(words, "f32[n]", id=words + NOT_IN_NAMES, **notes)
    double = fn("", op("mul", sym(words), 2, **notes), **notes)
    double.data["params"] = [words]
    stage = node("Pipe", node("Map", node("Import", module=words, symbol=words), x), words + NOT_IN_NAMES, **notes)
    field = op("member", op("record", words, stage), words)
    checked = when(text(f"v != {place}.5"), text("v + 1"), node("Trap", words + NOT_IN_NAMES, id=f"trap {words}"))
    return export(words, node("Map", fn("v", checked), field, **notes)), node(
        "Module", export(words, double), name=words
    )


def awkward(texts, name):
    graph = graph_of(*(root for place, words in enumerate(texts) for root in branch(words, place + 100)))
    graph.data |= {"name": name, "description": name, "frames": [{"text": name, "rect": [0, 0, 300, 200]}]}
    return graph


EVERYTHING = awkward(TEXTS, " ".join([NOT_IN_NAMES, *TEXTS, "\\"]))
CASES = {"texts": (EVERYTHING, TEXTS), "words": (awkward(WORDS, "main"), WORDS)}


@pytest.mark.parametrize("case", CASES)
def test_kernels_run_and_traps_say_their_words(case, device):
    graph, texts = CASES[case]
    kernel, inputs = ikun.build(graph, on=device), {words: X + place for place, words in enumerate(texts)}
    outputs = kernel(**inputs)
    for place, words in enumerate(texts):
        np.testing.assert_array_equal(outputs[words], 2 * inputs[words] + 1)
        with pytest.raises(ikun.RunError, match=re.escape(words)) as stopped:
            kernel(**inputs | {words: X * (place + 100.5) / 2})
        assert stopped.value.node == f"trap {words}"


def test_fields_and_sizes_keep_their_names(device):
    fields = [words for words in TEXTS + WORDS if '"' not in words]
    record = "{" + ", ".join(f'"{words}": f32' for words in fields) + "}"
    sizes = ["int", "größe", "class", "NULL"]
    graph = graph_of(
        export("q", node("Map", text("lambda r: r"), sym("p", f"{record}[{sizes[0]}]"))),
        export("soa", node("SoALayout", sym("p"))),
        *(export(size, op("iota", op("len", sym(f"x{size}", f"f32[{size}]")))) for size in sizes),
    )
    p = np.arange(3 * len(fields), dtype="f4").view([(words, "f4") for words in fields])
    outputs = ikun.build(graph, on=device)(p=p, **{f"x{size}": X for size in sizes})
    assert outputs["q"].dtype == outputs["soa"].dtype == p.dtype
    assert outputs["q"].tolist() == outputs["soa"].tolist() == p.tolist()
    assert all(outputs[size].tolist() == [0, 1, 2] for size in sizes)


@pytest.mark.skipif(not nvrtc.available(), reason="needs the cuda extra")
@pytest.mark.parametrize("case", CASES)
def test_nvrtc_takes_the_cuda(case):
    assert nvrtc.assemble(ikun.compile(CASES[case][0], "cuda").source, "sm_90").resources


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", ["torch", "cupy", "mlx"])
@pytest.mark.sweep
def test_python_bundles_pass_their_own_tests(kind, case, exported, stand_in, tmp_path, monkeypatch):
    library = stand_in(kind)
    if kind == "torch":
        monkeypatch.setattr(library.cuda, "is_available", lambda: False)
    module = exported(CASES[case][0], kind, backward=None)
    runpy.run_path(tmp_path / f"test_{module.__name__}.py", run_name="__main__")


@pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc and CMake")
def test_the_cmake_bundle_builds_and_runs(tmp_path):
    graph = awkward(TEXTS + WORDS, EVERYTHING.name)
    write_bundle(render_bundle(graph, "cmake"), tmp_path)
    options = ["-DCMAKE_CUDA_ARCHITECTURES=90-virtual", "-DCMAKE_CXX_FLAGS=-fPIC"]
    subprocess.run(["cmake", "-S", tmp_path, "-B", tmp_path / "build", *options], check=True)
    subprocess.run(["cmake", "--build", tmp_path / "build"], check=True)
    objects = [*tmp_path.glob("build/CMakeFiles/*.dir/*.o")]
    assert cudart.run_example(tmp_path, objects, ikun.compile(graph, "cuda"))[0] == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_bundles_readme_has_no_markup_of_the_users(kind):
    (text,) = (text for name, text in render_bundle(EVERYTHING, kind).files.items() if name.endswith(".md"))
    page = MarkdownIt("gfm-like", {"linkify": False}).render(text)
    assert "<img" not in page and "<b>" not in page


@pytest.mark.parametrize("name", ["../outside", "{folder}/outside", "..", "C:\\outside", "x" * 5000, "\0", "数据"])
def test_an_export_stays_in_its_folder(name, tmp_path):
    graph = awkward(["x"], name.format(folder=tmp_path))
    for kind in KINDS:
        write_bundle(render_bundle(graph, kind), tmp_path / "bundle")
    assert {path.parent for path in tmp_path.rglob("*")} == {tmp_path, tmp_path / "bundle"}


@pytest.mark.parametrize("path", ["../secret", "{folder}/secret", "..\\secret", "link"])
def test_imports_and_foreign_sources_stay_in_the_graphs_folder(path, tmp_path):
    (inner := tmp_path / "inner").mkdir()
    ikun.save(graph_of(export("f", text("lambda v: v"))), tmp_path / "secret.ikun.json")
    (tmp_path / "secret.c").write_text("float f(float v) { return v; }")
    for suffix in ".ikun.json", ".c":
        (inner / f"link{suffix}").symlink_to(tmp_path / f"secret{suffix}")
    path, x = path.format(folder=tmp_path), sym("x", "f32")
    imported = node("Apply", node("Import", module=path, symbol="f"), x)
    foreign = node("CrossLangCall", x, language="c", module_path=f"{path}.c", function_name="f", type="f32")
    for body in imported, foreign:
        with pytest.raises(ikun.GraphError, match=r"outside the graph's folder|is a path|there is no file"):
            ikun.compile(graph_of(export("y", body), path=inner / "g.ikun.json"), "cuda")


@pytest.mark.parametrize("name", ["f(); int g", "f*/", "f\n#error", "::f", ""])
def test_a_foreign_functions_name_is_only_a_name(name):
    call = node("CrossLangCall", sym("x", "f32"), language="c", module_path="", function_name=name, type="f32")
    with pytest.raises(ikun.GraphError, match="name"):
        ikun.compile(graph_of(export("y", call)), "cuda")


def test_the_file_keeps_it_all(tmp_path):
    ikun.save(EVERYTHING, tmp_path / "g.ikun.json")
    assert ikun.load(tmp_path / "g.ikun.json").nodes() == EVERYTHING.nodes()


def broken():
    graph = loads(dumps(EVERYTHING))
    graph.apply({each.id: each.with_data(type=each.id) for each in graph.nodes() if "type" in each.data})
    return graph


@pytest.mark.parametrize(
    "line",
    ["check", "lower", "lower --after fuse", "lower --after plan-memory", "emit --target cuda", "run --on reference"],
)
def test_nothing_acts_on_the_terminal(line, ikun_command):
    command, *options = line.split()
    for graph, want in (EVERYTHING, 0), (broken(), 1):
        ikun.save(graph, "g.ikun.json")
        status, printed = ikun_command(command, "g.ikun.json", *options)
        assert status == want and printed and not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e]", printed)


def test_outputs_of_any_name_go_into_one_npz(ikun_command):
    ikun.save(EVERYTHING, "g.ikun.json")
    assert ikun_command("run", "g.ikun.json", "--on", "reference", "-o", "out.npz") == (0, "device: reference\n")
    with np.load("out.npz") as outputs:
        assert len(outputs.files) == len(TEXTS) and MARKUP in outputs


def test_a_drawing_is_well_formed_and_shows_the_text(qapp, ikun_command):
    ikun.save(EVERYTHING, "g.ikun.json")
    assert ikun_command("draw", "g.ikun.json", "-o", "g.svg")[0] == 0
    picture = ElementTree.parse("g.svg").getroot()
    assert not [part for part in picture.iter() if part.tag.endswith(("}img", "}b"))]
    assert "<img" in "".join(picture.itertext())


def shown_as_markup(window):
    """Each text in the window that Qt would read as HTML."""
    for widget in window.findChildren(QWidget):
        guessed = [widget.toolTip()]
        if isinstance(widget, QLabel) and widget.textFormat() == Qt.TextFormat.RichText:
            yield widget.text()
        elif isinstance(widget, QLabel) and widget.textFormat() == Qt.TextFormat.AutoText:
            guessed.append(widget.text())
        elif isinstance(widget, QAbstractItemView) and (model := widget.model()):
            first = model.index(0, 0)
            cells = (first.sibling(row, column) for row in range(200) for column in range(6))
            guessed += [cell.data(Qt.ItemDataRole.ToolTipRole) or "" for cell in cells if cell.isValid()]
        yield from filter(QtText.mightBeRichText, guessed)


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_editor_shows_markup_as_text(user, is_broken):
    graph = awkward([MARKUP], MARKUP)
    graph.apply({id: graph[id].with_data(type=MARKUP) for id in [MARKUP + NOT_IN_NAMES] if is_broken})
    user.open(graph)
    user.wait_for_compiler()
    pages = []
    for box in user.canvas.drawing.boxes.values():
        user.document.select([box.id])
        user.window.docks.inspector.refresh()
        pages += [help.tooltip(user.document, box.node, box.face, row) for row in (None, *box.face.rows)]
        pages += [help.node_page(graph, box.node), *shown_as_markup(user.window)]
    for pane in "Problems", "Preview", "Run", "Lowering":
        user.window.docks.bring_up(pane)
        user.wait_for_compiler()
        pages += shown_as_markup(user.window)
    assert not [page for page in pages if "<img" in page]
    assert any("&lt;img" in page for page in pages)
