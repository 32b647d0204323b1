"""What a backward graph promises beyond its numbers: its interface, its text, its launches and its refusals."""

import importlib
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ikun
from ikun import grad
from ikun.lowering.autodiff.checking import check_gradients
from ikun.model.elaborate import elaborate
from tests.autodiff.kit import derived, formulas, gradients, gradients_of, normal
from tests.model.graphs import export, graph_of, loop, node, program_graph, put, reg, sym, text

EXAMPLES = Path(__file__).parents[2] / "assets" / "examples"
SIGNED = np.array([-1.0, 0.0, 4.0])


def symbols(graph):
    return {each.data["name"]: each.data["type"] for each in graph.nodes() if each.data.get("type")}


@pytest.mark.parametrize(
    "formula",
    [
        "where(x > 0, sqrt(x), 0)",
        "map(lambda v: sqrt(v) if v > 0 else 0, x)",
        "where(x <= 0, 0, sqrt(x) / 2) + where(x > 1, sqrt(x) / 2, 0)",
        "where((x > 0)[:, None] & (iota(2) == 0), sqrt(x)[:, None], 0)",
        "where(flip(x > 0), flip(sqrt(x)), 0)",
        "where((x > 0)[:, None] & (iota(2) == 0), sqrt(x[:, None]) @ ones((1, 2)), 0)",
        "filter(lambda v: v > 0, sqrt(x))",
        "sqrt(x[2]) if x[0] < 0 else sum(log(x))",
        "reduce(lambda total, v: 1 * total + sqrt(v) if v > 0 else total, 0, x)",
    ],
)
def test_an_arm_that_is_not_chosen_gives_no_nan(formula):
    assert gradients_of(formula, x=SIGNED)["x"].tolist() == [0, 0, 0.25]


def test_rows_that_are_masked_out_may_hold_nan():
    x, w = np.array([[1.0, 2.0], [np.nan, np.inf], [3.0, 4.0]]), normal(2, 4)
    found = gradients_of("where(keep[:, None], x @ w, 0)", x=x, w=w, keep=np.array([True, False, True]))
    assert found["w"].tolist() == [[4] * 4, [6] * 4] and not found["x"][1].any()


def test_images_that_are_masked_out_may_hold_nan():
    x = np.array([[[1.0, 2.0, 3.0]], [[np.nan, 0.0, np.inf]]])
    body = "where(keep[:, None, None], conv(x, w), 0)"
    graph = program_graph(body, x="f64[b, 1, n]", w="f64[1, 1, 2]", keep="bool[b]")
    found = gradients(graph, {"x": x, "w": np.ones((1, 1, 2)), "keep": np.array([True, False])})
    assert found["w"].tolist() == [[[3, 5]]] and found["x"].tolist() == [[[1, 2, 1]], [[0, 0, 0]]]


def test_an_index_that_a_choice_guards_is_not_used():
    found = gradients_of(
        "map(lambda i: x[i] ** 2 if i < n else x[8 // (i - 1)], at)", x=SIGNED, at=np.array([1, 2, 5, 99])
    )
    assert found["x"].tolist() == [1, 0, 9]


def test_the_interface():
    outputs = (
        export("y", text("x[1:] * a")),
        export("kept", text("filter(lambda v: v > 0, f32(h))")),
        export("k", text("i + 1")),
    )
    graph = graph_of(*outputs, sym("x", "f32[n]"), sym("a", "f32"), sym("h", "bf16[m]"), sym("i", "i32[m]"))
    backward = derived(graph)
    assert not elaborate(backward).diagnostics
    assert symbols(backward) == {
        "x": "f32[n]",
        "a": "f32",
        "h": "bf16[m]",
        "grad_y": "f32[n - 1]",
        "grad_kept": "f32[kept_size]",
    }
    inputs = {
        "x": np.float32([1, 2, 3]),
        "a": np.float32(5),
        "h": SIGNED.astype(ml_dtypes.bfloat16),
        "i": np.int32([1, 2, 3]),
    }
    found = gradients(graph, inputs)
    assert {name: (value.dtype, value.tolist()) for name, value in found.items()} == {
        "a": (np.float32, 5), "h": (ml_dtypes.bfloat16, [0, 0, 1]), "x": (np.float32, [0, 5, 5]),
    }  # fmt: skip
    assert symbols(derived(graph, ["x"])) == {"a": "f32", "grad_y": "f32[n - 1]", "x": "f32[n]"}


def test_an_empty_gradient_keeps_its_shape():
    assert gradients_of("x.reshape(-1)", x=np.zeros((3, 0)))["x"].shape == (3, 0)


def test_inputs_may_have_any_name():
    ports = {"a": sym("mean", "f64[n]"), "b": sym("lambda: 2", "f64[n]"), "c": sym("max", "f64[n]")}
    graph = graph_of(export("mean", text("np.mean(a * b) * a + reduce(np.maximum, 0, c * c)", **ports)))
    found = gradients(graph, {"mean": np.ones(2), "lambda: 2": np.float64([1, 2]), "max": np.float64([1, 2])})
    assert {name: value.tolist() for name, value in found.items()} == {
        "mean": [2.5, 3.5],
        "lambda: 2": [1, 1],
        "max": [0, 8],
    }


def test_one_backward_graph_serves_all_types_and_ranks():
    graph = ikun.load(EXAMPLES / "rms_norm.ikun.json")
    backward, x, weight = ikun.build(derived(graph), on="reference"), normal(2, 3, 8, dtype="f2"), normal(8, dtype="f2")
    half, full = (backward(x=x.astype(t), weight=weight.astype(t), grad_out=x.astype(t) ** 2) for t in ("f2", "f4"))
    assert (half["grad_x"].dtype, full["grad_x"].dtype, half["grad_x"].shape) == (np.float16, np.float32, (2, 3, 8))
    np.testing.assert_allclose(half["grad_weight"], full["grad_weight"], rtol=5e-3, atol=5e-3)


def test_nodes_are_linked_to_those_they_come_from():
    squares = node("Formula", text="x * x", id="squares", label="squares")
    backward = derived(program_graph(text("sin(s)", s=squares, id="wave"), x="f32[n]"))
    links = {each.data.get("label") or each.data["name"]: set(each.data["forward"]) for each in backward.nodes()}
    assert links["grad_out"] == {"out"} and "wave" in links["grad_squares"] and "squares" in links["squares"]


@pytest.mark.parametrize(
    ("formula", "types", "wanted"),
    [
        ("a @ b", {"a": "f32[m, k]", "b": "f32[k, n]"}, ["grad_out @ b.T", "a.T @ grad_out"]),
        ("softmax(x)", {"x": "f32[n, d]"}, ["(grad_out - sum(grad_out * out, -1)[:, None]) * out"]),
        ("x + b", {"x": "f32[n, d]", "b": "f32[d]"}, ["sum(grad_out, 0)"]),
        ("x.reshape(n, 4, 8)[1:]", {"x": "f32[n, 32]"}, ["reshape(pad(grad_out, ((1, 0), (0, 0), (0, 0))), n, 32)"]),
        ("cumsum(x, 0)", {"x": "f32[n]"}, ["flip(cumsum(flip(grad_out, 0), 0), 0)"]),
    ],
)
def test_it_reads_like_a_derivation(formula, types, wanted):
    assert formulas(derived(program_graph(formula, **types))).split("\n") == wanted


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "softmax", "linear_relu", "conv_strided"])
def test_it_takes_no_more_launches_than_one_written_by_hand(name, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    pair = importlib.import_module("gradients").PAIRS[name]
    forward, by_hand = pair.graphs()
    ours, theirs = (ikun.compile(each, "cuda", sizes=pair.sizes, arch="sm_90") for each in (grad(forward), by_hand))
    assert len(ours.plan.launches) <= len(theirs.plan.launches)
    assert ("mma.sync" in ours.source) == ("mma.sync" in theirs.source)


def test_attention_stores_no_score_matrix():
    types = {"q": "f16[4, 1000, 64]", "k": "f16[4, 3000, 64]", "v": "f16[4, 3000, 64]"}
    backward = grad(program_graph("f16(softmax(f32(q) @ f32(k).mT * 0.125)) @ v", **types))
    lengths = re.findall(r"allocate \w+: \w+\[(\d+)\]", ikun.compile(backward, "cuda", arch="sm_90").source)
    assert max(map(int, lengths)) < 1000 * 3000


def test_an_associative_scan_has_a_parallel_gradient():
    backward = derived(ikun.load(EXAMPLES / "recurrence.ikun.json"))
    assert len(scans := re.findall(r"scan\(.*", formulas(backward))) and all(
        "associative=True" in each for each in scans
    )


def test_a_long_chain_does_not_overflow_the_stack():
    value = sym("x", "f64[n]")
    for _ in range(1100):
        value = node("Extension", value, name="sin")
    assert 0 < gradients(graph_of(export("y", value)), {"x": np.ones(1)})["x"][0] < 1e-3


def test_what_cannot_be_differentiated_names_its_node():
    value = reg(sym("x", "f32"))
    halving = loop(text("v > 1", v=value), put(value, text("v / 2", v=value)), id="halving")
    call = node(
        "CrossLangCall", sym("x", "f32"), language="c", module_path="", function_name="cbrtf", type="f32", id="root"
    )
    for body, message in (halving, "Repeat 'halving'.*Give it a count"), (call, "CrossLangCall 'root'.*cbrtf"):
        with pytest.raises(ikun.GraphError, match=message):
            grad(graph_of(export("y", body)))
        stopped = derived(graph_of(export("y", text("stop_gradient(y) * x", y=body))))
        assert body.kind in {each.kind for each in stopped.nodes()}


@pytest.mark.parametrize(
    ("formula", "names", "message"),
    [("x * f32(i)", ["i"], "'i' holds no floats"), ("x", ["xs"], "no float input 'xs'"), ("x", [], "no float input to"),
     ("x > 0", None, "no float output"), ("x + grad_out", None, "'grad_out' would be the name of a gradient")],
)  # fmt: skip
def test_bad_requests(formula, names, message):
    with pytest.raises(ikun.GraphError, match=message):
        grad(program_graph(formula, x="f32[n]", i="i32[n]", grad_out="f32[n]"), names)


@pytest.mark.parametrize(
    ("formula", "outcome"),
    [
        ("2 * x * grad_out", "right"),
        ("-grad_out * 7", "wrong"),
        ("2.01 * x * grad_out", "wrong"),
        ("2 * x * grad_out / 0", "wrong"),
        ("2 * x * grad_out * f32(iota(n) > 0)", "wrong"),
        ("x[1:]", "wrong"),
    ],
)
def test_the_check_judges_a_backward_graph_that_is_written_by_hand(formula, outcome):
    forward = elaborate(program_graph("x * x", x="f32[n]")).checked()
    backward = elaborate(
        graph_of(export("grad_x", text(formula)), sym("x", "f32[n]"), sym("grad_out", "f32[n]"))
    ).checked()
    assert [verdict.outcome for verdict in check_gradients(forward, backward, {"x": normal(500)})] == [outcome]


def test_the_check_does_not_guess_where_the_forward_graph_is_not_finite():
    forward = elaborate(program_graph("log(-abs(x))", x="f32[n]")).checked()
    backward = elaborate(graph_of(export("grad_x", sym("x", "f32[n]")))).checked()
    assert check_gradients(forward, backward, {"x": normal(5)})[0].outcome == "unknown"
