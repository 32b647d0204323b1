"""`ikun.trace`: the graph of a NumPy function gives what the function gives, at sizes that it was not traced for."""

import math  # noqa: F401 (the expressions use it)
import threading
from math import sqrt  # noqa: F401

import numpy as np
import pytest
from numpy import zeros

import ikun
from ikun.model.editing.frames import frames_at
from ikun.model.importing.recording import output_names

TYPES = {"x": "f32[n, d]", "w": "f32[d]", "k": "i32[n]", "h": "f16[n, d]", "b": "u8[n, d]", "s": "f32"}


def samples(n, d):
    rng = np.random.default_rng(n)
    x = rng.normal(size=(n, d)).astype(np.float32)
    k, b = rng.integers(0, 4, n, np.int32), rng.integers(0, 256, (n, d), np.uint8)
    return {"x": x, "w": x[0] + 2, "k": k, "h": x.astype(np.float16), "b": b, "s": np.float32(1.5)}


def stencil(x):
    y = x.copy()
    y[1:-1, 1:-1] = 0.25 * (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2])
    y[0], y[3:1] = 0, 7
    y[:, -1] += 1
    y[::2] *= 2
    y[y < 0] = -1
    return y


def through_views(x):
    y = zeros(x.shape, np.float32)
    row, rest = y[0], y[1:]
    y += x
    rest[:, 0] -= row[1]
    return y, row


def scatters(x, k):
    totals, top = np.zeros((4, x.shape[1]), x.dtype), np.full(4, -np.inf, np.float32)
    np.add.at(totals, k, x)
    np.maximum.at(top, k, x[:, 0])
    y = x.copy()
    y[:, [0, 2]] = x[:, 1:3]
    y[x[:, 0] > 0] = x[0]
    return totals, top, y, np.bincount(k, minlength=5)


def accumulates(x):
    total = start = x[0, 0]
    for column in range(3):
        total += x[0, column]
    return total, start


LINES = """
    np.exp(x) * w - abs(x) ** 3 / (1 + s); -x // 0.3; x % 2; np.maximum(x, 0); np.clip(x, None, w); x.clip(-1, 1)
    x + k[:, None]; k / 2; k * 0.5; k + b[:, 0]; b * 2; h * 2; h + x; h * s; np.sqrt(k); (x > 0) + (x > 1); (x > 0) * x
    np.where(x > 0, 1, 0); np.where(k, 1.5, k); np.logical_and(k, b[:, 0]); ~(x > 0) | (x < 1); k << 2; np.floor(k)
    x.sum(); x.mean(0); x.var(-1, ddof=1); np.std(x, axis=(0, 1), keepdims=True); b.sum(1); k.mean(); (x > 0).sum(0)
    x.max(1, keepdims=True); np.argmin(x, 0); x.argmax(); np.any(k); x.cumsum(1); np.cumsum(b); np.count_nonzero(k)
    np.linalg.norm(x); np.linalg.norm(x, 1, axis=1); np.add.reduce(x); np.diff(x); np.round(x, 1); np.sort(x, 0)
    x @ w; x.T @ x; np.dot(w, w); np.outer(w, k); np.einsum('ij,kj->ik', x, x); np.tensordot(x, x, ([0], [0])); b @ b.T
    x.reshape(-1); x.reshape(x.shape[1], -1); x[None].transpose(2, 0, 1); x.mT; np.flip(x, 1); np.roll(x, 2, axis=0)
    np.concatenate([x, b], axis=1); np.stack((w, w)); np.hstack([x, x]); np.vstack([x, w]); np.pad(x, 1, mode='edge')
    np.tile(w, (2, 2)); np.repeat(x, 2, 1); np.split(x, [1, 3], 1); np.tril(x); np.trace(x, 1); x.astype(np.int8)
    x[1:, ::-1]; x[..., None, 0]; x[k]; x[-1, -2]; x[[0, -1]]; np.ones_like(b)
    x[:, np.arange(x.shape[1]) - 1]; x[np.arange(len(x)), k]; x[x > 0]; x[k > 1]; np.nonzero(b > 99)
    np.take_along_axis(x, np.argsort(x), -1); x * np.array([2.0])[0]; x[:, :3] * [1, 2, 3]; np.array([s, x[0, 0]])
    x / x.shape[-1]; x / np.sqrt(x.shape[1]); h / math.sqrt(x.shape[1]); x * sqrt(len(x)); x.sum() / float(x.size)
    np.ones((len(x), 2)); np.eye(len(x)); np.tril(np.ones((len(x), len(x)))); np.linspace(0, 1, x.shape[1])
    np.float32(k); k.astype(float).sum(); x[: min(len(x), 5)]; x[: len(x) // 2]; np.zeros(2, np.int32); max(s, 2.0)
    np.lib.stride_tricks.sliding_window_view(x, (2, 3)); np.maximum.accumulate(x, 1); np.subtract.outer(k, x)
    stencil(x); through_views(x); scatters(x, k); accumulates(x)
"""
EXPRESSIONS = [each.strip() for line in LINES.strip().split("\n") for each in line.split(";")]


def test_numpy_means_what_it_does():
    entries = ", ".join(f"{text!r}: {text}" for text in EXPRESSIONS)
    function = eval(f"lambda {', '.join(TYPES)}: {{{entries}}}")
    kernel = ikun.build(ikun.trace(function, **TYPES), on="reference")
    for sizes in (4, 6), (7, 5):
        got, wanted = kernel(**samples(*sizes)), output_names(function(**samples(*sizes)))
        assert got.keys() == wanted.keys()
        for name, want in wanted.items():
            want = np.asarray(want)
            narrowed = np.float32 if want.dtype == np.float64 and "astype(float)" not in name else want.dtype
            assert (name, got[name].dtype, got[name].shape) == (name, narrowed, want.shape)
            np.testing.assert_allclose(got[name], want, 2e-3 if "h" in name else 1e-4, 1e-5, err_msg=name)
    assert np is __import__("numpy") and zeros is np.zeros and "len" not in globals()


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(q: "f32[t, d]", k: "f32[t, d]", v, temperature=1.0):  # noqa: F821
    """Attends to all."""
    scores = q @ k.T / np.sqrt(q.shape[-1])
    shares = softmax(scores / temperature)
    return shares @ v


def test_the_graph_has_the_users_names_and_a_frame_for_each_helper():
    graph = ikun.trace(attention, v="f32[t, e]")
    assert {node.id: node.data.get("text") or node.data.get("type") for node in graph.nodes()} == {
        "q": "f32[t, d]",
        "k": "f32[t, d]",
        "v": "f32[t, e]",
        "scores": "q @ k.T / sqrt(f32(d))",
        "ratio": "scores / 1.0",
        "weights": "exp(ratio - amax(ratio, axis=-1, keepdims=True))",
        "shares": "weights / sum(weights, axis=-1, keepdims=True)",
        "product": "shares @ v",
        "out": None,
    }
    assert [frame.text for frame in frames_at(graph, None)] == ["softmax"]
    assert (graph.name, graph.data["description"]) == ("attention", "Attends to all.")
    assert all("pos" in node.data for node in graph.nodes())
    assert "f64" not in ikun.compile(graph, "metal").source


def test_an_input_that_is_written_to_is_an_output():
    def step(weights, slope, rate, /, *, count):
        weights -= rate * slope[:count]

    graph = ikun.trace(step, weights="f32[count]", slope="f32[m]", rate=0.5, count="i32")
    got = ikun.build(graph, on="reference")(weights=np.float32([1, 2]), slope=np.float32([2, 2, 9]), count=2)
    assert {name: value.tolist() for name, value in got.items()} == {"weights": [0, 1]}


def test_names_that_a_formula_reads_otherwise_keep_their_meaning():
    graph = ikun.trace(lambda sum, nan: np.sum(sum) * nan + sum.size, sum="f32[inf, lambda]", nan="f32")
    assert ikun.build(graph, on="reference")(sum=np.ones((2, 3), np.float32), nan=10)["out"] == 66


def test_a_formula_reaches_the_rest_of_the_language_in_a_trace_and_outside():
    def smooth(x):
        level = ikun.formula("scan(lambda last, v: last + rate * (v - last), 0.0, x)", x=x, rate=0.5)
        top, where = ikun.formula("top_k(level, 2)", level=level)
        return {"level": level, "top": top * 2, "where": where}

    x = np.float32([4, 0, 8])
    for got in smooth(x), ikun.build(ikun.trace(smooth, x="f32[n]"), on="reference")(x=x):
        assert [each.tolist() for each in got.values()] == [[2, 1, 4.5], [9, 4], [2, 0]]


def test_only_the_traced_code_sees_numpy_replaced():
    from numpy import ones

    seen = []

    def function(x):
        thread = threading.Thread(target=lambda: seen.append((type(np.zeros(2)), isinstance(1.5, float), int("3"))))
        thread.start(), thread.join()
        return ones(len(x))

    assert ikun.trace(function, x="f32[n]")["filled"].data["text"] == "full((n,), f32(1))" and ones is np.ones
    assert seen == [(np.ndarray, True, 3)]


def writes_through_a_transpose(x):
    turned = x.T
    turned += 1
    return x


def stores_in_a_constant(x):
    table = np.arange(3.0)
    table += x[0, :3]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"test_trace.py, line \d+, in `\(lambda x: x if.*np.where\(condition"),
        (lambda x: [x[i] for i in range(len(x))], "a size that has a name"),
        (lambda x: np.median(x), "np.median cannot be traced. Sort"),
        (lambda x: np.linalg.inv(x), "np.linalg.inv cannot be traced"),
        (lambda x: x + x.T, "sizes.*differ: n and d"),
        (lambda x: np.sum(x, where=x > 0), "np.sum cannot be traced with these arguments.*where"),
        (lambda x: x.astype(complex), "no type for complex128"),
        (lambda x: x * np.arange(2000.0), "Make it a parameter"),
        (lambda x: 1 // 0, "ZeroDivisionError"),
        (lambda x: None, "returns no array"),
        (lambda y: y, "has no parameter 'x'"),
        (lambda x, y: y, "'y' .* needs a type"),
        (writes_through_a_transpose, "shares memory"),
        (stores_in_a_constant, "cannot be stored in a NumPy array"),
    ],
)
def test_what_cannot_be_traced_is_named(function, words):
    with pytest.raises(ikun.GraphError, match=words):
        ikun.trace(function, x="f32[n, d]")
