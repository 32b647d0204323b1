import json
from pathlib import Path

import jsonschema
import pytest

from ikun.model.document.file import dumps
from ikun.model.document.schema import schema
from ikun.model.elaborate import elaborate
from ikun.model.language.kinds import KINDS
from ikun.model.reference import generated
from ikun.model.reference.usage import KIND_EXAMPLES, example_graph

REPOSITORY = Path(__file__).parents[2]
VALIDATOR = jsonschema.Draft202012Validator(schema())


def test_the_generated_files_are_current():
    stale = [path for path, text in generated().items() if (REPOSITORY / path).read_text("utf-8") != text]
    assert not stale, "run: python -m ikun.model.reference"


@pytest.mark.parametrize("kind", KINDS)
def test_each_kinds_example_uses_it_cleanly_and_fits_the_schema(kind, tmp_path):
    graph = example_graph(KIND_EXAMPLES[kind])
    graph.path = tmp_path / "example.ikun.json"
    (tmp_path / "cube.h").write_text("float cube(float v) { return v * v * v; }")
    assert kind in {node.kind for node in graph.nodes()}
    assert elaborate(graph).diagnostics == ()
    VALIDATOR.validate(json.loads(dumps(graph)))


@pytest.mark.parametrize(
    "node",
    [
        {"kind": "Mapp"},
        {"kind": "Tiled"},
        {"kind": "Tiled", "size": 0},
        {"kind": "Extension", "name": "sqroot"},
        {"kind": "Map", "inputs": {"g": "a"}},
        {"kind": "Map", "inputs": {"f": ["a"]}},
    ],
)
def test_the_schema_refuses(node):
    VALIDATOR.check_schema(VALIDATOR.schema)
    assert not VALIDATOR.is_valid({"format": "ikun-graph", "version": 1, "nodes": [{"id": "a", **node}]})
