"""NumPy's spellings as one types them, finds them and wires them."""

import numpy as np
import pytest

from ikun.gui.help import node_page
from ikun.model.document.graph import Graph
from ikun.model.editing import catalogue, settings, wiring
from ikun.model.editing.edit import Edit
from ikun.model.editing.faces import Faces
from ikun.model.language.standard import standard_functions
from ikun.model.operators import OPERATORS
from tests.gui.driver import graph_of, value_of

X = np.float32([[1, 2], [3, 5]])


def drawn(text, **ports):
    return graph_of(
        {"id": "x", "kind": "Symbol", "name": "x", "type": "f32[pad, n]", "pos": [0, 0]},
        {"id": "own", "kind": "Formula", "text": "lambda v: -v", "pos": [0, 120]},
        {"id": "f", "kind": "Formula", "text": text, "inputs": {"x": "x", **ports}, "pos": [200, 0]},
        {"id": "out", "kind": "Export", "name": "out", "inputs": {"body": "f"}, "pos": [750, 0]},
    )


def test_numpys_names_methods_and_keywords_complete(user):
    user.open(drawn("x"))
    user.click(user.field("f", "text"))
    for start in ("np.cumpr", "(x, ax", "1) - x.me", "(0, kee", "True) + softm"):
        user.write(start)
        user.keys("Tab")
    user.write("(x * 0)")
    user.keys("Return")
    assert user.graph["f"].data["text"] == "np.cumprod(x, axis=1) - x.mean(0, keepdims=True) + softmax(x * 0)"
    assert [port.name for port in user.graph["f"].ports] == ["x"]
    assert value_of(user.graph, x=X)["out"].tolist() == (X.cumprod(1) - X.mean(0) + 0.5).tolist()


@pytest.mark.parametrize("name", ["sort", "softmax"])
def test_editing_a_formula_keeps_the_wire_of_a_function_with_a_built_in_name(name):
    edit = Edit(drawn(f"{name}(x)", **{name: "own"}))
    settings.set_setting(edit, "f", "text", f"{name}(x) + 1")
    assert value_of(edit.graph, x=X)["out"].tolist() == (1 - X).tolist()


def test_a_size_that_is_typed_into_a_port_is_not_the_operator_of_that_name():
    edit = Edit(drawn("i64(x) * rows"))
    wiring.type_into_port(edit, "f", "rows", 0, "pad")
    assert value_of(edit.graph, x=X)["out"].tolist() == (X * 2).tolist()


def test_each_function_is_in_the_palette_once_with_named_ports_and_an_example():
    functions = {**standard_functions(), **{name: operator.params for name, operator in OPERATORS.items()}}
    entries = [entry for entry in catalogue.entries(Graph()) if entry.title in functions]
    assert sorted(entry.title for entry in entries) == sorted(functions)
    for entry in entries:
        graph = Graph([*entry.nodes[:-1], root := entry.root.with_data(collapsed=False)])  # a loop's own ports
        labels = [row.label for row in Faces(graph).of(root).rows if row.port and row.label]
        assert tuple(labels) == functions[entry.title]
        assert entry.title in node_page(graph, entry.root).partition("Example")[2]
