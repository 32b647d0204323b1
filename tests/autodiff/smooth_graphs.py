"""Random Formulas in which every operation passes a gradient on, which is rare in the conformance generator's."""

from random import Random

import numpy as np

from tests.model.graphs import export, graph_of, sym, text

TYPES = {"x": "f64[n, m]", "y": "f64[n, m]", "w": "f64[m, m]", "v": "f64[m]", "s": "f64", "at": "i64[n]"}
# Each makes an f64[n, m] from others, `a` and `b`.
STEPS = [
    "a + b", "a - b", "a * b", "a / (2 + b * b)", "tanh(a)", "exp(sin(a))", "a * v", "a * s - v", "max(a, b + 0.1)",
    "relu(a) + abs(b)", "clip(a, -s, 1)", "where(a > 0.1, sqrt(a), b)", "where(v > 0, a, 0.5 * a)", "a if s > 0 else b",
    "where(at[:, None] > 1, a, 0)", "tril(a)", "a - mean(a, 1)[:, None]", "a - amax(b, 1)[:, None]", "a * sum(b, 0)",
    "a - amax(a, 0)", "exp(a - a.max())", "softmax(a)", "softmax(a.T).T", "a - logsumexp(b)[:, None]", "a * b.mean()",
    "a / sum(exp(b), 1)[:, None]", "layer_norm(a, v, v, 0.1)", "a * prod(cos(b), 1)[:, None]", "a @ w", "a @ w.T * 0.5",
    "softmax(a @ b.T) @ x", "softmax(where(iota(n) <= iota(n)[:, None], a @ b.T, -inf)) @ a", "a[:, :1] * b[-1]",
    "flip(a, 0)", "roll(a, 2, 1)", "shift(a, -1, 0)", "pad(a[1:], ((1, 0), (0, 0)))", "pad(a, 1, 'reflect')[2:, :-2]",
    "concatenate((a[:, 1:], b[:, :1]), 1)", "a.T.reshape(n, m)", "stack((a, b), 1).reshape(2 * n, m)[1::2][:n]",
    "a[at]", "take_along_axis(a, argsort(y), 1)", "sort(a, 0)", "cumsum(a, 1)", "cumprod(sin(a), 0)",
    "max_pool(a, (3, 3), 1, 1)", "avg_pool(a, (3, 3), 1, 1)", "conv(a[None], w[None, None, :1, :1])[0]",
    "scan(lambda h, r: tanh(h * r + v), v, a)", "scan(lambda h, r: sin(h @ w) + r * s, a[0], b)",
    "map(lambda r: scan(lambda h, e: h * cos(e) + e, r[0], r), a)", "reduce(lambda h, t: sin(h) * b, a, iota(2))",
    "map(lambda r, i: r * sum(r[:i % m]), a, at)", "map(lambda r: r * sum(filter(lambda e: e > 0.1, r)), a)",
    "map(lambda r, q: softmax(r) if r[0] > 0.1 else q, a, b)", "stop_gradient(a) * b",
]  # fmt: skip


def smooth_graph(seed):
    """The graph, and inputs for it."""
    random, rng = Random(seed), np.random.default_rng(seed)
    values = [sym("x", TYPES["x"]), sym("y", TYPES["y"])]
    for _ in range(random.randint(2, 7)):
        values.append(text(random.choice(STEPS), a=random.choice(values[-2:]), b=random.choice(values)))
    outputs = export("out", values[-1]), export("other", random.choice(values[2:]))
    sizes = {"n": random.randint(2, 5), "m": random.randint(2, 5)}
    shapes = {name: [sizes[size] for size in type[3:] if size in sizes] for name, type in TYPES.items()}
    inputs = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    inputs["at"] = rng.integers(0, sizes["n"], sizes["n"])
    return graph_of(*outputs, *(sym(name, type) for name, type in TYPES.items())), inputs
