"""What several kernels need is computed once, with the same bits for all, and only where it is needed."""

import numpy as np
import pytest

import ikun
from tests.lowering.kit import agrees, graph
from tests.model.graphs import sym, text

HEADS = """heads = permute(reshape(x, t, 4, d // 4), 1, 0, 2)
x + reshape(permute(softmax(heads @ heads.mT) @ heads, 1, 0, 2), t, d)"""
LAYERS = {
    "attention": (HEADS, {}),
    "gather": ("x + softmax(x[p] @ x.T) @ x", {"p": "i32[t]"}),
    "scan": ("y = x - mean(x, 1)[:, None]\nreshape(cumsum(y / amax(abs(y), 0)), t, d) + y @ a", {"a": "f32[d, d]"}),
    "own widths": (
        "tanh(x @ a)[:, p] @ a.T + tanh(x @ b)[:, q] @ b.T",
        {"a": "f32[d, h#]", "b": "f32[d, g#]", "p": "i32[h#]", "q": "i32[g#]"},
    ),
}


def stacked(name, count):
    formula, weights = LAYERS[name]
    x = sym("x", "f32[t, d]")
    for layer in map(str, range(count)):
        x = text(formula, x=x, **{key: sym(key + layer, kind.replace("#", layer)) for key, kind in weights.items()})
    return graph(x)


@pytest.mark.parametrize("name", LAYERS)
def test_code_grows_in_step_with_the_layers(name):
    two, four = (ikun.compile(stacked(name, count), "cuda") for count in (2, 4))
    assert len(four.plan.launches) <= 2.3 * len(two.plan.launches)
    assert len(four.source) <= 2.3 * len(two.source)


def test_stacked_layers_are_right_with_an_empty_axis_too():
    agrees(stacked("attention", 2), {"t": 5, "d": 8}, {"t": 3, "d": 0}, devices=["cpu"])


def test_a_shared_array_that_no_branch_needs_does_not_fail():
    types = {"x": "f32[t, d]", "p": "i32[t]", "w": "f32[d, d]", "a": "f32[d, h]", "b": "f32[d, g]"}
    kernel = ikun.build(graph("y = x[p] @ w\n(y @ a) @ a.T + (y @ b) @ b.T", **types), on="cpu")
    given = {"x": np.ones((2, 3), "f4"), "p": np.int32([0, 7]), "w": np.ones((3, 3), "f4")}
    empty, filled = np.ones((3, 0), "f4"), np.ones((3, 1), "f4")
    assert not kernel(**given, a=empty, b=empty)["out"].any()
    for a, b in (filled, empty), (empty, filled):
        with pytest.raises(ikun.RunError, match="out of range"):
            kernel(**given, a=a, b=b)


@pytest.mark.parametrize("on", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("axis", ["0", "1", "None"])
def test_a_half_output_is_not_read_back_rounded(on, axis):
    squares = text(f"sum(x * x, {axis})")
    subject = graph({"squares": squares, "out": text("x / sqrt(s.max())", s=squares)}, x="f16[r, c]")
    found = ikun.build(subject, on=on)(x=np.full((4, 4), 300, "f2"))
    assert np.isinf(found["squares"]).all()
    assert np.allclose(found["out"], 0.25 if axis == "None" else 0.5)
