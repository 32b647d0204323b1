"""Small files that would take far more time or memory than their size says are refused."""

import json

import pytest

from ikun.model.document import file
from ikun.model.document.graph import Graph, Node
from ikun.model.editing.refactor import expand_formula
from ikun.model.elaborate import elaborate
from ikun.model.errors import GraphError
from tests.model.graphs import fn, node, op, program_graph, refused, seq, sym, text, when


@pytest.mark.parametrize("function", [op("neg"), text("lambda v: v")])
@pytest.mark.parametrize("double", [lambda f: node("Compose", f, f), lambda f: when(sym("c"), f, f)])
def test_functions_that_double_their_calls_and_visit_nothing(function, double):
    for _ in range(60):
        function = double(function)
    refused(node("Apply", function, sym("s")), "budget", s="f32", c="bool")


def test_a_node_with_many_wires_counts_for_more_in_each_call():
    wide = fn("v", op("sum", op("array", *[sym("v")] * 4000)))
    calls = "f(" * 150 + "s" + ")" * 150
    refused(text(calls, f=wide), "budget", s="f32")


def test_lambdas_nested_deeply_whose_parameters_are_all_read_inside():
    body = seq(*(sym(f"p{depth}") for depth in range(4000)))
    for depth in range(4000):
        body = node("Apply", fn(f"p{depth}", body), 1)
    graph = program_graph(text("b", b=body, id="formula"))
    with pytest.raises(GraphError, match="limit of 5,000,000"):
        elaborate(graph).checked()
    with pytest.raises(GraphError, match="limit of 5,000,000"):
        expand_formula(graph, "formula")


def test_long_types_count_with_the_formulas():
    types = {f"x{number}": f"({'u8,' * 5000} u8[{number}])" for number in range(51)}
    with pytest.raises(GraphError, match="formulas and types"):
        elaborate(program_graph("1", **types)).checked()


@pytest.mark.parametrize(
    ("limit", "wide"),
    [
        ("MAX_WIRES", Node("wide", "Seq", {}, {"items": ("one",) * 101})),
        ("MAX_MARKS", Node("wide", "Seq", {"pos": [[]] * 101})),
    ],
)
def test_what_would_not_open_is_not_saved(limit, wide, monkeypatch, tmp_path):
    graph = Graph([Node("one", "Constant", {"value": 1}), wide])
    monkeypatch.setattr(file, limit, 100)
    with pytest.raises(GraphError, match="limit of 100 "):
        file.loads(file.dumps(graph))
    with pytest.raises(GraphError, match=r"limit of 100 .*would not open"):
        file.save(graph, tmp_path / "g")


def test_only_the_first_unknown_keys_get_a_warning():
    strays = {f"key{number}": 0 for number in range(100)}
    nodes = [{"id": "a", "kind": "Export", "name": "a", **strays, "inputs": dict.fromkeys(strays)}]
    graph = file.loads(json.dumps({"format": "ikun-graph", "version": 1, "nodes": nodes, **strays}))
    assert sum(found.severity == "warning" for found in elaborate(graph).diagnostics) == 24
