import math

import numpy as np
import pytest

from ikun.model.document.file import dumps, load
from ikun.model.elaborate import elaborate
from ikun.model.elaborate.imports import LIBRARIES
from ikun.model.errors import Severity
from tests.model.graphs import f16, f32, f64, i32, node, run, same, text, u8, u32

X = np.random.default_rng(0).standard_normal((5, 7)).astype(f32) * 3
W = np.linspace(1, 2, 7, dtype=f32)


def call(name, arguments, **values):
    return run(text(f"f({arguments})", f=node("Import", module="std", symbol=name)), **values)


def blurred(x):
    taps = np.array([1, 4, 6, 4, 1]) / 16
    return np.lib.stride_tricks.sliding_window_view(np.pad(x, 2, "edge"), (5, 5)) @ taps @ taps


def centred(x):
    return x - x.mean(-1, keepdims=True)


MEANINGS = {
    ("softmax", "x"): lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    ("logsumexp", "x"): lambda x: np.log(np.exp(x).sum(-1)),
    ("variance", "x"): lambda x: x.var(-1),
    ("layer_norm", "x, w, 1, 1e-3"): lambda x: centred(x) / np.sqrt(x.var(-1, keepdims=True) + 1e-3) * W + 1,
    ("rms_norm", "x, w, 1e-3"): lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * W,
    ("gelu", "x"): lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    ("gelu_tanh", "x"): lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    ("silu", "x"): lambda x: x / (1 + np.exp(-x)),
}


@pytest.mark.parametrize(("x", "tolerance"), [(X, 1e-5), (X[0], 1e-5), (f16(X), 5e-3)], ids=["rows", "vector", "f16"])
@pytest.mark.parametrize(("name", "arguments"), MEANINGS)
def test_along_the_last_axis(name, arguments, x, tolerance):
    want = MEANINGS[name, arguments](f64(x)).astype(x.dtype)
    same(call(name, arguments, x=x, w=W.astype(x.dtype)), want, tolerance)


def test_logsumexp_at_the_extremes():
    x = f32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]])
    same(call("logsumexp", "x", x=x), f32([1000 + math.log(2), -np.inf, np.inf]), 1e-6)


def test_blur():
    same(call("blur", "x", x=X), f32(blurred(X)), 1e-5)


def test_histogram():
    bins = call("bin_index", "x, -4, 4, 8", x=X)
    want, _ = np.histogram(X.clip(-4, 4), 8, (-4, 4))
    same(call("histogram", "x, 8", x=u8(bins)), i32(want))


def test_hash():
    same(call("hash", "x", x=i32([0, 1, -1])), u32([0, 0x514E28B7, 0x81F16F39]))


@pytest.mark.parametrize(("name", "mean", "variance"), [("random", 0.5, 1 / 12), ("random_normal", 0, 1)])
def test_random_numbers_are_spread_and_seeds_unrelated(name, mean, variance):
    first, second = (call(name, "seed, iota(20000)", seed=i32(seed)) for seed in (0, 1))
    assert (first.mean(), first.var()) == pytest.approx((mean, variance), abs=0.03 * variance**0.5)
    assert max(abs(np.corrcoef(first[1:], other)[0, 1]) for other in (first[:-1], second[1:], second[:-1])) < 0.03


def test_the_library_is_a_clean_saved_graph():
    path = LIBRARIES / "std.ikun.json"
    assert dumps(load(path)) == path.read_text("utf-8")
    assert {found.severity for found in elaborate(load(path)).diagnostics} == {Severity.NOTE}
