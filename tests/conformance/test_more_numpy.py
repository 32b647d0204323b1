"""Lines of NumPy that the random programs do not write, against NumPy."""

import re

import numpy as np
import pytest

import ikun
from tests.model.graphs import export, f16, f32, graph_of, same, sym, text

LINES = """
np.linalg.norm(x, axis=-1, keepdims=True); np.linalg.norm(x); np.linalg.norm(x, 1, 0); np.linalg.norm(x[0], np.inf)
np.split(x, 2, axis=-1)[1] * np.split(x, 2, -1)[0]; np.split(x, [1, -2], 1)[1]; np.split(x, 2)[1]
np.repeat(x, 3, axis=0); x.repeat(2); x.reshape(*x.shape[:-1], -1, 2); x.reshape(x.shape[:1] + (2, -1))
np.ones((*x.shape, 2), np.int32); np.full_like(x, 2, np.int8); np.where(x > 0, x, float('-inf'))
np.where(h > 0, h, np.finfo(h.dtype).min); x * np.finfo(np.float32).eps; np.full((2,), np.iinfo(np.int32).max, np.int32)
np.round(x, 2); np.round(x * 100, decimals=-1); np.nan_to_num(np.log(x) / (x * 0), nan=3); np.nan_to_num(h / 0)
np.copysign(1, x * 0); np.copysign(x, -0.0); np.copysign(h, -h)
np.arcsinh(x); np.arcsinh(x * 1e20); np.arcsinh(x * 1e-6) * 1e6; np.arccosh(x * 3); np.arccosh(x * 1e20)
"""
IN_NUMPY = {line: line for line in re.split(r"; |\n", LINES.strip())} | {
    "softmax(x, axis=0)": "np.exp(x) / np.exp(x).sum(0)",
    "log_softmax(x, 0)": "x - np.log(np.exp(x).sum(0))",
    "log_softmax(x * 100)[0]": "x[0] * 100 - np.logaddexp.reduce(x[0] * 100)",
    "logsumexp(x, axis=0, keepdims=True)": "np.log(np.exp(x).sum(0, keepdims=True))",
    "variance(x, keepdims=True)": "x.var(-1, keepdims=True)",
    "np.linalg.norm(h * 300, axis=1)": "np.linalg.norm(h.astype(np.float32) * 300, axis=1).astype(np.float16)",
}


@pytest.mark.parametrize("device", ["reference", "metal-sim"], indirect=True)
def test_they_give_what_numpy_gives(device):
    x = np.random.default_rng(0).standard_normal((4, 6)).astype(f32)
    inputs, lines = {"x": x, "h": x.astype(f16)}, dict(zip(map("y{}".format, range(99)), IN_NUMPY))
    exports = (export(name, text(line)) for name, line in lines.items())
    got = ikun.build(graph_of(*exports, sym("x", "f32[n, m]"), sym("h", "f16[n, m]")), on=device)(**inputs)
    for name, line in lines.items():
        with np.errstate(all="ignore"):
            want = np.asarray(eval(IN_NUMPY[line], {"np": np, **inputs}))
        same(got[name], want, 1e-3 if want.dtype == f16 else 1e-5)


def test_a_function_of_the_graphs_own_keeps_its_arguments():
    own = text("softmax(x, 3) + float('inf')", softmax=text("lambda a, b: a * b"), float=text("lambda word: 1"))
    assert ikun.build(graph_of(export("y", own), sym("x", "f32")), on="reference")(x=2.0)["y"] == 7
