"""Grouping and ungrouping keep a graph's value, or are refused."""

import os
import random
from pathlib import Path

import numpy as np
import pytest

from ikun.assets import __file__ as assets_file
from ikun.model.document.file import load
from ikun.model.document.graph import Graph, Node
from ikun.model.editing import groups
from ikun.model.editing.arrange import laid_out
from ikun.model.editing.edit import Edit, nodes_at
from ikun.model.editing.wiring import settle
from ikun.model.elaborate import elaborate
from ikun.model.errors import GraphError
from ikun.model.evaluate import evaluate
from ikun.model.samples.data import Samples

EXAMPLES = [
    path for path in sorted((Path(assets_file).parent / "examples").glob("*.json")) if "foreign" not in path.name
]


def outputs(graph, inputs):
    return {name: value.tobytes() for name, value in evaluate(elaborate(graph).checked(), inputs).items()}


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name.partition(".")[0])
def test_any_selection_of_an_example(path):
    graph, rng, made = load(path), random.Random(0), 0
    graph.data["samples"] = {
        "sizes": {name: 6 if name in "hwtr" else size for name, size in Samples(graph).sizes.items()}
    }
    inputs = (samples := Samples(graph)).arguments(samples.inputs)
    expected, ids = outputs(graph, inputs), [node.id for node in nodes_at(graph, None)]
    for trial in range(int(os.environ.get("IKUN_TEST_EXAMPLES", 6))):
        edit, start = Edit(graph), rng.randrange(len(ids))
        chosen = ids if trial == 0 else rng.sample(ids, 2) if trial % 2 else ids[start : start + rng.randint(1, 5)]
        try:
            call = groups.group(edit, chosen)
        except GraphError:
            edit.roll_back()
            continue
        settle(edit)
        assert outputs(graph, inputs) == expected, chosen
        groups.ungroup(edit, call)
        settle(edit)
        assert outputs(graph, inputs) == expected, chosen
        edit.roll_back()
        made += 1
    assert made


def guarded_read():
    return laid_out(
        Graph(
            [
                Node("x", "Symbol", {"name": "x", "type": "i32[n]"}),
                Node("read", "Formula", {"text": "x[5]"}, {"x": "x"}),
                Node("long", "Formula", {"text": "n > 5"}),
                Node("other", "Formula", {"text": "sum(x)"}, {"x": "x"}),
                Node("pick", "Choice", {}, {"cond": "long", "then": "read", "else": "other"}),
                Node("out", "Export", {"name": "out"}, {"body": "pick"}),
            ]
        )
    )


@pytest.mark.parametrize("chosen", [["pick"], ["read"], ["read", "long"], ["read", "other"]])
def test_what_a_choice_guards_stays_guarded(chosen):
    graph = guarded_read()
    try:
        groups.group(Edit(graph), chosen)
    except GraphError as error:
        assert "Choice" in str(error) and len(chosen) > 1
    else:
        assert evaluate(elaborate(graph).checked(), {"x": np.int32([1, 2])})["out"] == 3


def test_a_selection_with_a_gap_is_refused():
    graph = load(EXAMPLES[0].with_name("softmax.ikun.json"))
    with pytest.raises(GraphError, match="exp lies between"):
        groups.group(Edit(graph), ["sub", "total"])
