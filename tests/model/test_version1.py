"""Files in format version 1, with their answers. Every later release must open them: add to them, never change them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from ikun.model.elaborate import elaborate
from ikun.model.file import dumps, load, loads
from tests.model.graphs import f32, i32, run_graph, same

FOLDER = Path(__file__).parent / "version1"
ANSWERS = json.loads((FOLDER / "answers.json").read_text("utf-8"))
INPUTS = {
    "x": f32([1, -2, 3]),
    "k": i32([2, 0, 2]),
    "m": i32([[1, 2, 3], [4, 5, 6]]),
    "p": np.array([(0.5, 1), (1.5, 2), (2.5, 3)], [("a", f32), ("b", i32)]),
}


def numbers(value):
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return [number for item in value for number in numbers(item)] if isinstance(value, list | tuple) else [value]


@pytest.mark.parametrize("name", ANSWERS)
def test_it_opens_whole_and_gives_its_answers(name):
    path = FOLDER / f"{name}.ikun.json"
    graph = load(path)
    assert dumps(graph) == path.read_text("utf-8")
    elaboration, outputs = elaborate(graph), run_graph(graph, **INPUTS)
    types = {output.name: elaboration.types[output.node] for output in elaboration.checked().outputs}
    assert types == {output: type for output, (type, _) in ANSWERS[name].items()}
    for output, (_, want) in ANSWERS[name].items():
        assert numbers(outputs[output]) == pytest.approx(numbers(want), rel=1e-5), output


def test_the_file_in_the_manual_runs():
    (text,) = re.findall(
        r"```json\n(.*?)```", (Path(__file__).parents[2] / "docs/language.md").read_text("utf-8"), re.S
    )
    assert dumps(loads(text)) == text
    same(run_graph(loads(text), **INPUTS)["y"], f32([2, -4, 6]))
