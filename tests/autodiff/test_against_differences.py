"""Derived gradients agree with finite differences, for every kind of operation."""

from collections import Counter

import numpy as np
import pytest

import ikun
from ikun.model.operators import OPERATORS
from tests.autodiff import random_graphs
from tests.autodiff.kit import assert_right, derived, gradients, normal
from tests.autodiff.smooth_graphs import smooth_graph
from tests.model.graphs import export, graph_of, loop, node, program_graph, put, reg, sym, text, under

VALUES = {
    "x": normal(5, 7), "y": normal(5, 7)[::-1] * 0.7, "v": normal(7), "u": normal(5), "s": np.float64(0.8),
    "c": normal(3, 5, 7), "square": normal(7, 7), "at": np.array([4, 0, 4, 2, 6, 1, 1, 3, 4]), "by": np.int32(2),
}  # fmt: skip
TYPES = {
    "x": "f64[n, m]", "y": "f64[n, m]", "v": "f64[m]", "u": "f64[n]", "s": "f64", "c": "f64[k, n, m]",
    "square": "f64[m, m]", "at": "i64[p]", "by": "i32",
}  # fmt: skip

AFFINE_READS = [
    "x[1:, ::2]", "x[::-1, 5:0:-2]", "x[-1] * x[0, 3]", "x.T[None, 2:4]", "c.reshape(k * n, m) * c.reshape(-1)[:m]",
    "c.swapaxes(0, 2).reshape(m, -1)", "x.reshape(m, n) ** 2", "concatenate((x, y, x[:, :1]), 1)",
    "stack((x, y * y), 1)",
    "pad(x, ((1, 2), (0, 3)), constant_values=s)", "pad(x, 2, 'edge')", "pad(x, ((6, 1), (2, 9)), 'reflect')",
    "pad(x, 8, 'symmetric')", "pad(x, (9, 1), 'wrap')", "shift(x, -2, 0) * shift(x, 1, 1)", "shift(x, by, 1)",
    "roll(x, by, 0) * roll(x, -9, 1)", "roll(x, 3)", "einsum('ii->i', square) * v", "tril(x) + triu(y, 1)",
    "tabulate(lambda i, j: x[i // 2, j // 3], 2 * n, 3 * m)", "tabulate(lambda i: v[i % m] * u[i // m], n * m)",
    "tabulate(lambda i, j: get_or(v, s, 2 * i - 3 * j + 1), n, m)", "tabulate(lambda i: v[abs(i - 3)], m)",
    "tabulate(lambda i: v[i - 1 if i > 0 else m - 1], m)", "tabulate(lambda i: sum(v[i:i + 3] ** 2), m - 2)",
    "tabulate(lambda i, j: x[clamp(i + j - 2, 0, n - 1), min(j, 2)], n, m)", "broadcast_to(u[:, None], (k, n, m))",
    "max_pool(c, (3, 2), (2, 1), 1)", "avg_pool(c, (3, 3), 2, 1, True, False)", "max_pool(c, 2, dilation=2)",
    "map(lambda row: conv(row[None], square[:2, None, :3], 2, 1), x)",
    "map(lambda row: conv_transpose(row[None], square[None, :2, :3], 2, 1), x)",
]  # fmt: skip
OTHERS = [
    "x @ square @ v", "c @ y.T", "einsum('kij,ij,j->ki', c, x, v)", "outer(u, v) * s", "prod(x, 1)", "x.prod()",
    "c.max((0, 2)) * c.std((0, 2), ddof=1)", "c.var() + c.min()", "cumsum(x, 1) * cumprod(y, 0)", "scan(max, s, v)",
    "softmax(x) * logsumexp(y)[:, None]", "x - amax(x, 1)[:, None]", "exp(x - amax(x, 1)[:, None])",
    "e = exp(x - amax(x, 1)[:, None])\ne / sum(e, 0)", "layer_norm(x, v, v * v, s)", "rms_norm(c, v, s)",
    "v[at] * at[0:1].astype(f64)", "x[:, at]", "take_along_axis(x, argsort(y), 1)", "sort(x, 0)", "top_k(x, 3)[0]",
    "get_or(u, s, at)", "tabulate(lambda i: v[i * i % m], n)", "tabulate(lambda i: v[i * i64(by)], 3)",
    "filter(lambda e: e > 0, v) ** 2", "filter(lambda row: row[0] > 0, x)",
    "map(lambda row: prod(filter(lambda e: e > 0, row)), x)", "map(lambda i: sum(v[i:] ** 2), at)",
    "reduce(lambda a, e: a + e * e, s, v)", "reduce(lambda a, e: sin(a) * e + s, s, v)",
    "scan(lambda h, row: tanh(h @ square + row), v, x)", "scan(lambda h, row: softmax(h * row), v, x)",
    "map(lambda row: scan(lambda a, e: (a[1] * e, a[0] + e), (s, row[0]), row), x)",
    "reduce(lambda a, row: reduce(lambda b, e: cos(b + e), a, row), s, x)",
    "map(lambda i: reduce(lambda a, e: a * e + 1, s, v[:i]), at)",
    "scan(lambda l, r: (l[0] * r[0], l[1] * r[0] + r[1]), (s, s), zip(v, v * v), associative=True)",
    "reduce(lambda l, r: l @ r, square, stack((square, square.T)), associative=True)",
    "x * y if s > 0 else y", "where(u[:, None] > 0, x @ square, y)", "stop_gradient(x * y) * x",
    "exp(x - amax(x, 1)[:, None])[1:]", "scan(lambda h, row: exp(v), v, x)",
    "[s, s * s, 2.0][by] * v", "f64(f32(x) * f32(y))", "x % y + x // y + fma(x, y, s)",
]  # fmt: skip


def check(*bodies):
    symbols = [sym(name, type, id=name) for name, type in TYPES.items()]
    graph = graph_of(*(export(f"y{place}", body) for place, body in enumerate(bodies)), *symbols)
    assert_right(graph, **VALUES)
    return derived(graph)


@pytest.mark.parametrize("formula", AFFINE_READS)
def test_an_affine_read_has_a_gradient_with_no_scatter(formula):
    assert all(each.kind != "StateUpdate" for each in check(text(formula)).nodes())


@pytest.mark.parametrize("formula", OTHERS)
def test_formula(formula):
    check(text(formula))


@pytest.mark.parametrize("name", [name for name, each in OPERATORS.items() if each.group == "maths"])
def test_maths(name):
    operands = ["1.1 + sigmoid(x)" if name == "arccosh" else "0.9 * sigmoid(x)", "y"][: OPERATORS[name].required]
    check(text(f"{name}({', '.join(operands)}) * x"))


@pytest.mark.parametrize("combine", ["set", "add", "min", "max"])
def test_scatter(combine):
    values = text("sin(v[at] * f64(iota(p)))")
    many = under("Atomic", put(text("v[at]"), values, combine=combine))
    rows = under("Atomic", put(text("square[at]"), text("outer(w, v)", w=values), combine=combine))
    check(
        many, rows, put(text("x[by]"), text("v * s"), combine=combine), put(text("x[1, by]"), sym("s"), combine=combine)
    )


def test_counted_repeats():
    a, b, t = reg(sym("x")), reg(sym("s")), reg(0)
    changed = put(text("a[t, t]", a=a, t=t), text("b * b", b=b))
    steps = (
        put(a, text("tanh(shift(a, 1, 1) * y)", a=changed)),
        put(b, text("a.mean() + b", a=a, b=b)),
        put(t, text("t + 1", t=t)),
    )
    inner = reg(sym("e"))
    each = node(
        "Map",
        node("Lambda", loop(sym("i"), put(inner, text("sin(r) * s", r=inner))), params=["e", "i"]),
        text("v[at]"),
        sym("at"),
    )
    check(text("r[0] * r[1]", r=loop(text("by + 1"), *steps)), each)


def test_a_gradient_goes_round_a_while_loop():
    value, rounds = reg(text("abs(e)")), reg(0)
    halving = loop(text("r > 0.1", r=value), put(value, text("r / 2", r=value)), put(rounds, text("r + 1", r=rounds)))
    check(node("Map", node("Lambda", text("e * f64(last[1])", last=halving), params=["e"]), sym("v")))


def test_a_table_is_computed_again():
    graph = program_graph(text("x[:, None] * table", table=node("Meta", text("sin(f64(iota(20000)))"))), x="f64[n]")
    assert_right(graph, x=normal(3))
    assert any(each.kind == "Meta" for each in derived(graph).nodes())


def test_records_and_tuples():
    p = np.zeros(4, [("a", "f8"), ("count", "i4"), ("pair", [("f0", "f8"), ("f1", "f8", (2,))])])
    p["a"], p["count"], p["pair"]["f0"], p["pair"]["f1"] = normal(4), 3, normal(4)[::-1], normal(4, 2)
    body = "map(lambda e: {'s': e.a * e.pair[0] * f64(e.count), 't': (e.count, e.pair[1] * e.a)}, p)"
    assert_right(program_graph(body, p="{a: f64, count: i32, pair: (f64, f64[2])}[n]"), p=p)


def test_a_second_derivative():
    first = derived(program_graph("softmax(sin(x) @ w)", x="f64[n, m]", w="f64[m, m]"))
    assert_right(first, x=normal(3, 4), w=normal(4, 4), out=normal(3, 4), grad_out=normal(3, 4)[::-1])


def test_random_graphs():
    counts = sum((random_graphs.outcomes(random_graphs.example(seed).graph(), seed) for seed in range(16)), Counter())
    assert counts["right"] > 25 and counts["unknown"] < 5


@pytest.mark.parametrize("seed", range(10))
def test_random_smooth_graphs(seed):
    graph, inputs = smooth_graph(seed)
    assert_right(graph, **inputs)


@pytest.mark.parametrize("device", ["cpu", "cuda-sim", "metal-sim"])
def test_on_a_device(device):
    if lacking := ikun.runtime.DEVICES[device].lacks():
        pytest.skip(lacking)
    bodies = ["max_pool(x, (2, 2), 1) ** 2", "cumprod(v)[at]", "scan(lambda h, row: tanh(shift(h, 1) * row), v, y)"]
    symbols = [sym(name, type.replace("f64", "f32")) for name, type in TYPES.items()]
    graph = graph_of(*(export(f"y{place}", text(body)) for place, body in enumerate(bodies)), *symbols)
    inputs = {name: value.astype("f4") if value.dtype == "f8" else value for name, value in VALUES.items()}
    want = gradients(graph, inputs)
    for name, got in gradients(graph, inputs, on=device).items():
        np.testing.assert_allclose(got, want[name], rtol=1e-3, atol=1e-4)
