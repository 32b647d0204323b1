"""Files in format version 1, with their answers. Every later release must open them: add to them, never change them."""

import json
from pathlib import Path

import numpy as np
import pytest

import ikun
from ikun.model.elaborate import elaborate
from ikun.model.errors import Severity
from ikun.model.language.kinds import GRAPH_KEYS, KINDS, NODE_KEYS
from ikun.model.operators import OPERATORS
from ikun.model.samples.data import Samples
from ikun.model.samples.recipes import FILLS

FOLDER = Path(__file__).parent / "version1"
FILES = {path.name.partition(".")[0]: path for path in sorted(FOLDER.glob("*.ikun.json"))}
ANSWERS = json.loads((FOLDER / "answers.json").read_text("utf-8"))  # by file and output: the type and the value
INPUTS = {
    **dict.fromkeys("xabcd", np.float32([1, -2, 3])),
    "k": np.int32([2, 0, 2]),
    "m": np.int32([[1, 2, 3], [4, 5, 6]]),
    "p": np.array([(0.5, 1), (1.5, 2), (2.5, 3)], [("a", "f4"), ("b", "i4")]),
}
ONLY_ON = {"cuda": ["cuda-sim"], "metal": ["metal-sim"]}


def numbers(value):
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return [number for item in value for number in numbers(item)] if isinstance(value, list | tuple) else [value]


@pytest.mark.parametrize("name", FILES)
def test_it_opens_whole_and_saves_the_same_bytes(name, tmp_path):
    ikun.save(graph := ikun.load(FILES[name]), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == FILES[name].read_bytes()
    elaboration = elaborate(graph)
    assert not [found for found in elaboration.diagnostics if found.severity is not Severity.NOTE]
    if name in ANSWERS:
        types = {output.name: elaboration.types[output.node] for output in elaboration.checked().outputs}
        assert types == {output: type for output, (type, _) in ANSWERS[name].items()}


@pytest.mark.parametrize(
    ("name", "on"), [(name, on) for name in ANSWERS for on in ONLY_ON.get(name, ["reference", "cuda-sim"])]
)
def test_it_gives_its_answers(name, on):
    graph = ikun.load(FILES[name])
    kernel = ikun.build(graph, on, trusted=True)
    needed = [one.name for one in kernel.signature.inputs]
    inputs = Samples(graph).arguments(needed) if name == "samples" else {key: INPUTS[key].copy() for key in needed}
    outputs = kernel(**inputs)
    for output, (_, want) in ANSWERS[name].items():
        exact = not any(isinstance(number, float) for number in numbers(want))
        assert numbers(outputs[output]) == pytest.approx(numbers(want), rel=0 if exact else 1e-5), output


def test_the_users_order_is_kept():
    program = elaborate(ikun.load(FILES["editor"])).checked()
    assert [one.name for one in (*program.inputs, *program.outputs)] == ["x", "k", "z", "a"]


def test_the_editor_draws_it_as_it_was_and_changes_nothing(user):
    user.open(ikun.load(FILES["editor"]))
    user.wait_for_compiler()
    drawing = user.canvas.drawing
    assert all(list(box.rect[:2]) == box.node.data["pos"] for box in drawing.boxes.values())
    assert "square" not in drawing.boxes and [frame.colour for frame in drawing.frames] == ["teal"]
    assert [(120, -60), (300, -60)] in [list(cable.bends) for cable in drawing.cables]
    assert user.text == FILES["editor"].read_text("utf-8")


def test_the_files_hold_all_that_the_format_has():
    """Whoever adds a kind, an operator, a choice or a key adds a file here."""
    graphs = list(map(ikun.load, FILES.values()))
    nodes = [node for graph in graphs for node in graph.nodes()]
    assert {node.kind for node in nodes} == KINDS.keys()
    assert ANSWERS["operators"].keys() | ANSWERS["numpy_operators"].keys() >= OPERATORS.keys()
    assert {key for graph in graphs for key in graph.data} == GRAPH_KEYS.keys()
    assert {key for node in nodes for key in node.data} >= NODE_KEYS.keys()
    assert {node.data.get("sample", {}).get("fill") for node in nodes} >= FILLS.keys()
    for kind in KINDS.values():
        for setting in kind.settings:
            written = [node.data.get(setting.name) for node in nodes if node.kind == kind.name]
            assert any(value is not None for value in written), (kind.name, setting.name)
            assert all(choice in written for choice in setting.choices), (kind.name, setting.name)
