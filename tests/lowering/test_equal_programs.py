"""A program gets the same schedules however it is spelt."""

import pytest

from tests.lowering.kit import graph, schedules

TYPES = {"x": "f32[b, s, c]", "a": "f32[s, c]", "g": "f32[c]", "f": "f32[3, 3]", "at": "i32[s]", "p": "f32[s, 3]"}
SIZES = {"b": 64, "s": 2048, "c": 1024}
SPELLINGS = {
    "softmax": [
        "softmax(a)",
        "e = exp(a - a.max(1, keepdims=True))\ne / e.sum(1, keepdims=True)",
        "exp(log_softmax(a))",
        "exp(a - logsumexp(a)[:, None])",
        "map(lambda r: exp(r - amax(r)) / reduce(lambda t, v: t + exp(v - amax(r)), 0.0, r), a)",
        "e = exp(a.T - a.T.max(0))\n(e / e.sum(0)).T",
    ],
    "a window": [
        "tabulate(lambda i, j: np.sum(a[i : i + 3, j : j + 3] * f), s - 2, c - 2)",
        "tabulate(lambda i, j: sum(sum(tabulate(lambda u, v: a[i + u, j + v] * f[u, v], 3, 3))), s - 2, c - 2)",
        "tabulate(lambda i, j: dot(ravel(a[i : i + 3, j : j + 3]), ravel(f)), s - 2, c - 2)",
        "tabulate(lambda i, j: einsum('uv,uv->', a[i : i + 3, j : j + 3], f), s - 2, c - 2)",
        "conv(a[None], f[None, None])[0]",
    ],
    "two leading axes": [
        "x.sum((0, 1))",
        "x.sum(0).sum(0)",
        "x.sum(1).sum(0)",
        "x.reshape(-1, c).sum(0)",
        "einsum('bsc->c', x)",
        "x.transpose(2, 0, 1).reshape(c, -1).sum(1)",
        "tabulate(lambda k: np.sum(x[:, :, k]), c)",
    ],
    "variance": [
        "x.var((1, 2))",
        "((x - x.mean((1, 2), keepdims=True)) ** 2).mean((1, 2))",
        "variance(x.reshape(b, -1))",
        "map(lambda m: np.var(m), x)",
        "d = x - x.mean(2).mean(1)[:, None, None]\n(d * d).mean(2).mean(1)",
    ],
    "matrix times vector": [
        "a @ g",
        "(a * g).sum(1)",
        "einsum('sc,c->s', a, g)",
        "map(lambda r: dot(r, g), a)",
        "g @ a.T",
    ],
    "a norm": [
        "rms_norm(x, g, 1e-6)",
        "x * rsqrt((x**2).mean(-1, keepdims=True) + 1e-6) * g",
        "v = x.reshape(b * s, c)\n(v / sqrt(einsum('rc,rc->r', v, v) / f32(c) + 1e-6)[:, None] * g).reshape(b, s, c)",
    ],
    "rows by index": ["a[at]", "take(a, at, 0)", "map(lambda i: a[i], at)", "tabulate(lambda i, j: a[at[i], j], s, c)"],
    "a scan from the end": [
        "flip(cumsum(flip(x, 1), 1), 1)",
        "x[:, ::-1].cumsum(1)[:, ::-1]",
        "map(lambda m: scan(add, 0.0, m[::-1])[::-1], x)",
    ],
    "a running sum": [
        "cumsum(a - a.max(1, keepdims=True), 1)",
        "map(lambda r: scan(lambda t, v: t + (v - amax(r)), 0.0, r), a)",
    ],
    "a gathered sum": [
        "g[at].sum()",
        "reduce(lambda t, i: t + g[i], 0.0, at)",
        "reduce(lambda t, i: t + g[at[i]], 0.0, iota(s))",
        "reduce(lambda t, i: t - g[i] if i > 0 else t + g[i], 0.0, at)",
    ],
    "a count": ["(a > 0).sum(1)", "map(lambda r: len(filter(lambda v: v > 0, r)), a)", "i32(a > 0) @ ones(c, i32)"],
    "a pool": [
        "max_pool(x, (2, 2))",
        "tabulate(lambda k, i, j: np.max(x[k, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2]), b, s // 2, c // 2)",
    ],
    "a transpose": ["x.transpose(0, 2, 1)", "x.mT", "einsum('bsc->bcs', x)", "map(lambda m: m.T, x)"],
    "a centre": ["p.sum(0)", "np.stack([p[:, 0].sum(), p[:, 1].sum(), p[:, 2].sum()])", "ones(s) @ p", "p.T.sum(1)"],
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.sweep
def test_spellings_get_one_schedule(name):
    first, *others = ({text: schedules(graph(text, **TYPES), **SIZES)} for text in SPELLINGS[name])
    assert [each for each in others if [*each.values()] != [*first.values()]] == [], first
