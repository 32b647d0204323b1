import pytest

from ikun.model.document.file import dumps, loads
from ikun.model.editing.refactor import collapse_to_formula, expand_formula
from ikun.model.errors import GraphError
from tests.model.formulas import CASES, VALUES, K, V
from tests.model.graphs import fn, node, op, program_graph, reg, run_graph, same, sym, text

e, j = sym("e"), sym("j")


def value(graph):
    return run_graph(loads(dumps(graph)), **VALUES)["out"]


@pytest.mark.parametrize("formula", CASES)
def test_expanding_and_collapsing_keep_the_value(formula):
    graph = program_graph(formula, **VALUES)
    before = set(graph)
    graph.apply(expand_formula(graph, "formula"))
    assert all(each.kind != "Formula" for each in graph.nodes())
    same(value(graph), CASES[formula])
    graph.apply(collapse_to_formula(graph, {"formula", *(set(graph) - before)}))
    assert set(graph) == before
    same(value(graph), CASES[formula])


@pytest.mark.parametrize(
    "formula",
    [
        "(-2) ** j - (j - 1) * -j",
        "t[1:, ..., None, ::-two, -1]",
        "softmax(f32(a @ a.T)) - sum(v, keepdims=True)",
        "conv(t, t, 2, dilation=1)[0]",
        "d = v - mean(v)\nmean(d * d)",
        "map(lambda e: e > 0 and 8 // e > 1, j[1:n])",
        "reduce(lambda l, r: {'x': l.x + r.x, 'y': r.y}, pts[0], pts, associative=True)",
    ],
)
def test_a_tidy_formula_comes_back_as_it_was(formula):
    graph = program_graph(formula, **VALUES)
    before = set(graph)
    graph.apply(expand_formula(graph, "formula"))
    graph.apply(collapse_to_formula(graph, {"formula", *(set(graph) - before)}))
    assert graph["formula"].data["text"] == formula


def test_an_expanded_lambda_captures_no_wire():
    graph = program_graph(node("Map", fn("e", text("(lambda e: e - outer)(1)", id="inner", outer=e)), j), **VALUES)
    graph.apply(expand_formula(graph, "inner"))
    same(value(graph), 1 - K)


def test_a_formula_that_is_only_a_port_leaves_a_wire():
    graph = program_graph(text("a", id="formula", a=sym("v", id="source")), **VALUES)
    graph.apply(expand_formula(graph, "formula"))
    assert graph["out"].inputs == {"body": "source"}


def test_collapsing_leaves_shared_and_unwritable_nodes_on_ports():
    shared, held = op("neg", sym("v"), id="shared", label="minus"), reg(sym("v", "f32[n]"), id="held")
    total = op("add", op("mul", shared, 2, id="mul"), held, id="total", pos=[5, 6])
    graph = program_graph(op("sub", total, shared), **VALUES)
    undo = graph.apply(collapse_to_formula(graph, ["shared", "mul", "held", "total"]))
    assert (graph["total"].data, graph["total"].inputs) == (
        {"text": "minus * 2 + a", "pos": [5, 6]},
        {"minus": "shared", "a": "held"},
    )
    assert "mul" not in graph
    same(value(graph), V * 0)
    graph.apply(undo)
    assert graph["total"].kind == "Extension"


def test_collapsing_a_lambda_takes_all_that_reads_its_parameter():
    graph = program_graph(node("Map", fn("e", op("mul", e, e), id="f"), j), **VALUES)
    graph.apply(collapse_to_formula(graph, ["f"]))
    assert graph["f"].data["text"] == "lambda e: e * e"


def test_a_long_chain_becomes_lines():
    chain = j
    for step in range(600):
        chain = op("add", chain, 1, id=f"step{step}")
    graph = program_graph(chain, **VALUES)
    graph.apply(collapse_to_formula(graph, [f"step{step}" for step in range(600)]))
    same(value(graph), K + 600)


@pytest.mark.parametrize(
    ("body", "ids", "pattern"),
    [
        (op("add", op("neg", j, id="one"), op("abs", j, id="other")), ["one", "other"], "these nodes have 2"),
        (node("Map", fn("e", reg(e), id="f"), j), ["f"], "it is a Reg"),
        (node("Map", None, j, id="map"), ["map"], "not wired"),
    ],
)
def test_what_cannot_collapse_is_refused(body, ids, pattern):
    with pytest.raises(GraphError, match=pattern):
        collapse_to_formula(program_graph(body, **VALUES), ids)


def test_a_formula_with_a_fault_is_not_expanded():
    with pytest.raises(GraphError, match="has a fault"):
        expand_formula(program_graph("1 +"), "formula")
