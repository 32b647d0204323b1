"""No command's output replaces a file that the command reads."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.graphs import document, node

CALL = node("c", "CrossLangCall", language="cuda", module_path="g.cu", function_name="f", type="f32")
SAMPLE = node("s", "Symbol", name="s", type="f32[n]", sample={"fill": "file", "path": "sample.npz"})
GRAPH = document({"x": "f32[n]"}, {"y": "x * 2"}, CALL, SAMPLE, node("i", "Import", module="near", name="y"), name="g")
COMMANDS = {
    "emit g.json --target cuda -o": ".cu",
    "run g.json --on reference --inputs in.npz -o": ".npz",
    "tune g.json --on cpu --inputs in.npz -o": ".json",
    "draw g.json -o": ".png",
}


@pytest.fixture
def inputs(command):
    """The files that GRAPH names, with their contents."""
    Path("g.json").write_text(GRAPH)
    Path("g.cu").write_text("__device__ float f() { return 1; }")
    Path("near.ikun.json").write_text(document({}, {"y": "1"}, node("i", "Import", module="far", name="y")))
    Path("far.ikun.json").write_text(document({}, {"y": "1"}))
    np.savez("sample.npz", s=np.float32([1]))
    return {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("line", COMMANDS)
def test_an_input_is_refused_by_any_name_before_the_work(command, inputs, line, monkeypatch):
    monkeypatch.setattr("ikun.lowering.pipeline.PASSES", None)  # compiling would raise
    np.savez("in.npz", x=np.float32([1, 2]))
    if "in.npz" in line:
        inputs[Path("in.npz")] = Path("in.npz").read_bytes()
    for number, (path, content) in enumerate(inputs.items()):
        soft, hard = (Path(f"{kind}{number}{COMMANDS[line]}") for kind in ("soft", "hard"))
        soft.symlink_to(path)
        hard.hardlink_to(path)
        for name in path, f"../{Path.cwd().name}/{path}", soft, hard:
            status, _, err = command(f"{line} {name}", GRAPH)
            assert (status, path.read_bytes()) == (1, content)
            assert "is an input of this command" in err


def test_force_does_not_let_a_bundle_replace_an_input(command, inputs):
    status, _, err = command("export g.json --as source -o . --force", GRAPH)
    assert status == 1
    assert "g.cu is an input of this command" in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == inputs


def test_nor_an_input_of_the_backward_graph(command):
    backward = json.loads(document({"grad_y": "f32[n]"}, {"grad_x": "grad_y * 2"}))
    Path("g_torch.py").write_text(text := json.dumps(backward))
    forward = document({"x": "f32[n]"}, {"y": "x * 2"}, name="g")
    status, _, err = command("export g.json --as torch --backward g_torch.py -o . --force", forward)
    assert (status, Path("g_torch.py").read_text()) == (1, text)
    assert "is an input of this command" in err


@pytest.mark.parametrize(("output", "why"), [("out.txt", ".npz"), (".", "is a folder"), ("no/o.npz", "no folder")])
def test_an_output_that_cannot_be_written_is_refused_before_the_work(command, monkeypatch, output, why):
    monkeypatch.setattr("ikun.lowering.pipeline.PASSES", None)
    status, _, err = command(f"run g.json --on cpu -o {output}")
    assert status == 1
    assert why in err
