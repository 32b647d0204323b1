"""`ikun import`, and what a graph remembers of its source."""

import shutil

import numpy as np
import pytest

import ikun
from ikun.cli import main
from ikun.model.importing.programs import function_of
from ikun.model.importing.source import Source
from ikun.model.samples.data import Samples
from ikun.model.samples.recipes import inputs_of
from ikun.runtime.calling.compare import first_difference

NUMPY = """
import numpy as np
from scales import GAIN

print("loading")

def centre(x, w: "f32[d]", shift=1.0):
    return (x - np.mean(x, -1, keepdims=True)) * w * GAIN + shift

def other(x):
    return x

if __name__ == "__main__":
    raise SystemExit
"""
TORCH = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer, self.norm = nn.Linear(width, 3), nn.BatchNorm1d(3)

    def forward(self, x):
        return self.norm(self.layer(x))
"""


def command(*arguments):
    with pytest.raises(SystemExit) as exit:
        main([str(each) for each in arguments])
    return exit.value.code


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "first").mkdir()
    for name, text in {"code.py": NUMPY, "scales.py": "GAIN = 2", "net.py": TORCH, "bad.py": "def f(:"}.items():
        (folder / name).write_text(text)
    return folder


def test_a_numpy_function_is_found_again_after_its_folder_has_moved(folder, capsys):
    path = folder / "centre.ikun.json"
    assert command("import", f"{folder}/code.py:centre", "--input", "x=f32[n, d]", "--size", "n=3", "-o", path) == 0
    assert capsys.readouterr() == ("", "loading\n")
    graph = ikun.load(shutil.move(folder, folder.with_name("second")) / path.name)
    assert graph.data["source"] == {"name": "centre", "file": "code.py"} and graph.data["samples"] == {
        "sizes": {"n": 3}
    }
    inputs = {"x": np.float32([[1, 3]]), "w": np.float32([1, 2])}
    for got in ikun.build(graph, on="reference")(**inputs), function_of(Source.of(graph), graph)(inputs):
        assert got["out"].tolist() == [[-1, 5]]


def test_a_module_fixes_the_sizes_that_its_layers_need(folder):
    pytest.importorskip("torch")
    path = folder / "net.ikun.json"
    assert command("import", f"{folder}/net.py:Net(5)", "--input", "x=f32[batch, d]", "-o", path) == 0
    graph = ikun.load(path)
    assert graph["x"].data["type"] == "f32[batch, 5]"
    inputs = Samples(graph).arguments(inputs_of(graph))
    got, want = ikun.build(graph, on="reference")(**inputs), function_of(Source.of(graph), graph)(inputs)
    assert len(got) == 4 and got.keys() == want.keys() and first_difference(got, want) is None


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("code.py", 1, "The file has centre, other."),
        ("code.py:center", 1, "Did you mean 'centre'?"),
        ("code.py:centre", 1, "'x' of centre needs a type"),
        ("code.py:other --input x=f33[n]", 1, "'f33' is not a type"),
        ("code.py:other --input x", 2, "NAME=TYPE"),
        ("code.py:other --input x=f32 -o code.py", 1, "code.py"),
        ("code.py:GAIN", 1, "not a function or a module"),
        ("bad.py:f", 1, "bad.py, line 1"),
        ("absent.py:f", 1, "cannot read"),
    ],
)
def test_bad_arguments_are_explained(folder, monkeypatch, capsys, arguments, status, words):
    monkeypatch.chdir(folder)
    assert command("import", *arguments.split()) == status
    assert words in capsys.readouterr().err and (folder / "code.py").read_text() == NUMPY
