"""The error bound lets right results pass, and catches those that lose precision."""

import numpy as np
import pytest

from ikun.model.elaborate import elaborate
from ikun.model.evaluate import evaluate
from tests.accuracy import ErrorBound, assert_accurate, random_inputs
from tests.model.graphs import export, graph_of, node, program_graph, sym, text

MATRICES, HALVES = {"a": "f32[m, k]", "b": "f32[k, n]"}, {"a": "f16[m, k]", "b": "f16[k, n]"}


@pytest.mark.parametrize(
    ("right", "wrong", "types"),
    [
        ("a @ b", "tf32(a) @ tf32(b)", MATRICES),
        ("a @ b", "a[:, 1:] @ b[1:]", HALVES),
        ("f32(a) @ f32(b)", "f32(f16(a @ b))", HALVES),
        ("sum(a, 1)", "reduce(lambda s, v: f16(s + v), f16(0), a.T)", HALVES),
        ("var(a + 100, 1)", "mean((a + 100) ** 2, 1) - mean(a + 100, 1) ** 2", MATRICES),
        ("softmax(a)", "softmax(a) * 1.0001", MATRICES),
        ("a - amax(a, 1, keepdims=True) == 0", "a - amax(a, 1, keepdims=True) < 0", MATRICES),
        ("argmax(a @ b, 1)", "argmax((a @ b)[:, 1:], 1)", MATRICES),
    ],
)
def test_a_result_that_loses_precision_is_out_of_bounds(right, wrong, types):
    graph = program_graph(right, **types)
    inputs = random_inputs(graph, m=33, k=500, n=20)
    bound = ErrorBound(graph, inputs)
    assert bound.violation(evaluate(elaborate(graph).checked(), inputs)) is None
    assert "out of bounds" in bound.violation(evaluate(elaborate(program_graph(wrong, **types)).checked(), inputs))
    assert bound.counts()["elements undecided"] == 0


def test_a_comparison_that_rounding_decides_may_go_either_way():
    graph = program_graph("x / 3 * 3 > y", x="f32[n]", y="f32[n]")
    bound = ErrorBound(graph, {"x": np.float32([1, 1]), "y": np.float32([1, 0.999])})
    assert bound.counts() == {"elements bounded": 1, "elements undecided": 1}
    assert [bound.violation({"out": np.array([first, True])}) for first in (False, True)] == [None, None]
    assert bound.violation({"out": np.array([True, False])})


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_only_a_mask_may_hide_a_nan_in_the_other_factor(dtype):
    types = {"a": f"{dtype}[m, m]", "v": f"{dtype}[m, n]"}
    masked = program_graph("where(arange(m)[:, None] >= arange(m), a, 0) @ v", **types)
    clean = random_inputs(masked, m=9, n=4)
    inputs = {"a": np.tril(clean["a"]), "v": clean["v"].copy()}
    inputs["v"][5, 2] = np.nan
    seen, unseen = (evaluate(elaborate(masked).checked(), each)["out"] for each in (inputs, clean))
    skipped = np.concatenate([unseen[:3], seen[3:]])
    bound = ErrorBound(masked, inputs)
    assert bound.violation({"out": seen}) is None and bound.violation({"out": skipped}) is None
    assert "4 of out" in bound.violation({"out": unseen})
    skipped[0, 2] += 1
    assert "1 of out" in bound.violation({"out": skipped})
    assert ErrorBound(program_graph("a @ v", **types), inputs).violation({"out": np.vstack([unseen[:3], seen[3:]])})


def test_a_pipe_may_be_rounded_to_the_nearest_half():
    rounded = text("a == 1", a=node("Pipe", text("x + x * 0.00001"), "pass"))
    bound = ErrorBound(graph_of(export("out", rounded), sym("x", "f16[n]")), {"x": np.float16([1, 2])})
    assert [bound.violation({"out": np.array([first, False])}) for first in (False, True)] == [None, None]
    assert bound.violation({"out": np.array([True, True])})


def test_devices_are_accurate_over_several_blocks():
    formulas = {"product": "x @ x.T", "norm": "layer_norm(h, 1.5, 0.1, 1e-5)", "total": "x.sum()", "soft": "softmax(h)"}
    exports = (export(name, text(formula)) for name, formula in formulas.items())
    graph = graph_of(*exports, sym("x", "f32[n, d]"), sym("h", "bf16[n, d]"))
    assert_accurate(graph, {"n": 150, "d": 70}, {"n": 2, "d": 40000})
