"""What formulas and operators mean, against NumPy."""

import math

import numpy as np
import pytest

from ikun.model.formula import parse, port_names
from ikun.model.operators import OPERATORS
from tests.model.graphs import (
    bf16,
    f16,
    f32,
    f64,
    fn,
    gives,
    i8,
    i16,
    i32,
    i64,
    node,
    op,
    program_graph,
    refused,
    run_graph,
    stops,
    sym,
    text,
    u8,
    u16,
    u32,
    u64,
)

inf, nan = math.inf, math.nan
V, K = f32([0.5, -1.5, 2.25]), i32([4, 0, 7])
M = np.arange(12, dtype=i32).reshape(3, 4)
T = np.arange(24, dtype=i32).reshape(2, 3, 4)
POINTS = np.array([(1, 2), (3, 4), (5, 6)], [("x", f32), ("y", i32)])
VALUES = {"v": V, "j": K, "a": M, "t": T, "pts": POINTS, "two": i32(2), "yes": np.True_, "h": f16(V), "d": f64(V)}


def pairs(*columns):
    return np.array(list(zip(*columns)), [(f"f{place}", column.dtype) for place, column in enumerate(columns)])


def one_tuple(*parts):
    return np.array(parts, [(f"f{place}", part.dtype, part.shape) for place, part in enumerate(parts)])


SYNTAX = {
    "v[1]": V[1],
    "a[1, 2]": M[1, 2],
    "a[1][2]": M[1, 2],
    "a[two]": M[2],
    "v[1:]": V[1:],
    "v[:two]": V[:2],
    "v[:]": V,
    "v[3:3]": V[:0],
    "a[:, 1]": M[:, 1],
    "a[:, 1:3]": M[:, 1:3],
    "a[1:, :2]": M[1:, :2],
    "a[1, 1:]": M[1, 1:],
    "t[:, :, 1]": T[:, :, 1],
    "t[:, 1, 2]": T[:, 1, 2],
    "t[1, :, 1:3]": T[1, :, 1:3],
    "v[:, None]": V[:, None],
    "v[None]": V[None],
    "v[None, :, None]": V[None, :, None],
    "a[..., None]": M[..., None],
    "a[:, None, 1]": M[:, None, 1],
    "a[None, 1]": M[None, 1],
    "a[::2]": M[::2],
    "a[:, 1::2]": M[:, 1::2],
    "v[::-1]": V[::-1],
    "a[:, ::-3]": M[:, ::-3],
    "a[j % 3]": M[K % 3],
    "a[j % 3, j % 4]": M[K % 3, K % 4],
    "a[(j % 3)[:, None], j % 4]": M[(K % 3)[:, None], K % 4],
    "a[j % 3, 1]": M[K % 3, 1],
    "v[a % 3]": V[M % 3],
    "a[j % 3, 1:3]": M[K % 3, 1:3],
    "a[:, j % 4]": M[:, K % 4],
    "t[1, :, 0]": T[1, :, 0],
    "t[1, 1:, None, 0]": T[1, 1:, None, 0],
    "t[j % 2, :, j % 2]": T[K % 2, :, K % 2],
    "t[1, ::-1, j % 2]": T[1, ::-1, K % 2],
    "t[:, j % 2, None, 1]": T[:, K % 2, None, 1],
    "v[u8(j % 3)]": V[K % 3],
    "v[u64(two)]": V[2],
    "0 < j < 5": (K > 0) & (K < 5),
    "0 < two < 2": np.False_,
    "not yes or two == 2": np.True_,
    "+v": V,
    "j > 0 and j < 5": (K > 0) & (K < 5),
    "yes and v > 0": V > 0,
    "v if v > 0 else -v": abs(V),
    "~j & 6 | 1 ^ j << 1 >> 1": ~K & 6 | 1 ^ K << 1 >> 1,
    "~(v > 0) ^ True": V > 0,
    "p, q = (v, j)\np + f32(q)": V + f32(K),
    "(p, q), r = ((1, 2), 3)\np + q * r": i32(7),
    "p = q = v\np = p + 1\np + q": 2 * V + 1,
    "p, q, r = v\nq": V[1],
    "  p = v  # comment\r\n\r\n  p * 2\r\n": V * 2,
    "(v +\n  1)": V + 1,
    "sum(a, axis=1)": M.sum(1, dtype=i32),
    "shift(j, by=1, axis=0)": i32([0, 7, 7]),
    "mean = mean(v)\nv - mean + mean(v)": V,
    "s = sum(v)\nmap(lambda v: v - s, v)": V - V.sum(),
    "(lambda: 3)()": i32(3),
    "(lambda exp: exp(v))(neg)": -V,
    "(neg, abs)[1](v)": abs(V),
    "(neg if two > 2 else abs)(v)": abs(V),
    "{'f': neg}.f(v)": -V,
    "v * inf": V * inf,
    "isnan(v + nan)": np.ones(3, bool),
    "map(add, v, v)": V + V,
    "filter(isnan, v)": V[:0],
}
LITERALS = {
    "1": i32(1),
    "1.5": f32(1.5),
    "True": np.True_,
    "2 ** 40": i64(2**40),
    "-2147483648": i32(-(2**31)),
    "1 / 3": f32(1 / 3),
    "d * (1 / 3)": f64(V) * (1 / 3),
    "7 // 2 + 7 % -2": i32(2),
    "div(-7, 2)": i32(-3),
    "(1e8 + 1) - 1e8": f32(1),
    "2 ** -1": f32(0.5),
    "u8(j) + (300 - 100)": u8(K) + 200,
    "sqrt(4)": f32(2),
    "u64(j) + (2 ** 64 - 1)": u64(K) - 1,
    "d + sqrt(2)": f64(V) + math.sqrt(2),
    "1.0 / 0.0": f32(inf),
    "(v * 0 - inf) ** 0.5": f32([inf] * 3),
    "log(0.0)": f32(-inf),
    "sqrt(-1.0)": f32(nan),
    "max(1, 2.0) * h": f16(V) * 2,
    "min(nan, 1)": f32(nan),
    "(lambda c: c * 2)(0.1) * d": 0.2 * f64(V),
    "p, q = (0.1, 2)\np * q * d": 0.2 * f64(V),
    "1 < 2": np.True_,
    "(1 if yes else 2) / 3 * d": f64(V) * (1 / 3),
    "(0.1 if yes else 0.2) * 3 + d * 0": f64([0.1 * 3] * 3),
    "v * (1 if v > 0 else 0)": V * (V > 0),
    "1 if yes else 2.5": f32(1),
    "1 if True else 2.5": f32(1),
    "(1 if yes else 2) + (3 if yes else 4) + h": f16(V) + 4,
    "((7 if yes else 2) // (2 if yes else 4)) * v": V * 3,
    "v[:3] * [1, 2, 3]": V * f32([1, 2, 3]),
    "[1, 2.5]": f32([1, 2.5]),
    "[[1, 2], [3, 4]]": i32([[1, 2], [3, 4]]),
    "d / sum([1, 2, 1])": f64(V) / 4,
    "[0.1, 0.2, 0.3][two] + d": f64(V) + 0.3,
    "full(n, 0) + h": f16(V),
    "[v[0], 2]": f32([0.5, 2]),
    "v if two > 5 else 0": V * 0,
    "u8(300)": u8(44),
    "i8(-1.9)": i8(-1),
    "i8(1e9)": i8(127),
    "f64(0.1)": f64(0.1),
    "f16(2049)": f16(2048),
    "f16(2051)": f16(2052),
    "f16(1e-8)": f16(0),
    "f16(1e9)": f16(inf),
    "bf16(1.00390625 + 2 ** -40)": bf16(1.0078125),
    "f32(2 ** 53 + 2 ** 29 + 1)": f32(2**53 + 2**30),
    "bool(2)": np.True_,
    'bitcast(0xff800000, "f32")': f32(-inf),
    'bitcast(1.0, "u16")': u16(0x3C00),
    "u32(j) + mulhi(0x80000000, 4)": u32(K) + 2,
    "popcount(-1) + i8(j)": i8(K) + 8,
    "floor(-0.5)": f32(-1),
    "f64(0.1 if yes else 0.2)": f64(0.1),
    "f64([0.1, 0.2])": f64([0.1, 0.2]),
    "1 // 0 if two > 5 else 3": i32(3),
    "v[:3] * ([7, 8, 9] // 2)": V * f32([3, 4, 4]),
    "v * ((7 if v > 0 else 2) // (2 if yes else 4))": V * f32([3, 1, 3]),
    "u8(j)[:2] + sum([[1, 2], [3, 4]])": u8([8, 6]),
    "(100000 if yes else 2) * (100000 if two > 0 else 1)": i64(10**10),
    "(10 if yes else 2) ** (12 if two > 0 else 1)": i64(10**12),
    "(16777217 if yes else 1) == (16777216.0 if two > 0 else 2)": np.False_,
    "u8(j) + ((300 if yes else 150) - (260 if yes else 100))": u8(K) + 40,
    "(1000 if v > 0 else 2) * (1000 if j > 0 else 3)": i32([10**6, 6, 10**6]),
}
STRUCTURE = {
    "low, high = (v, -v) if v < -v else (-v, v)\nhigh - 2 * low": 3 * abs(V),
    "((v, 1) if v > 0 else (0, j))[1]": i32([1, 0, 1]),
    "(v[0], 2)": one_tuple(V[0], i32(2)),
    "(v, a)": one_tuple(V, M),
    "zip(v, j)": pairs(V, K),
    "zip(v, j)[1][1]": K[1],
    "zip(v, j)[2, 0]": V[2],
    "unzip(zip(v, a))[1]": M,
    "pts.y": POINTS["y"],
    "pts[1].x": f32(3),
    "pts['x']": POINTS["x"],
    "unzip(pts).x": POINTS["x"],
    "pts[j % 3]": POINTS[K % 3],
    "pts[1:]": POINTS[1:],
    "copy(pts)": POINTS,
    "concat(pts, pts)": np.tile(POINTS, 2),
    "roll(pts, 1, 0)": np.roll(POINTS, 1),
    "[pts[2], pts[0]]": POINTS[[2, 0]],
    "filter(lambda p: p.y > 2, pts)": POINTS[1:],
    "map(lambda p: {'x': p.x, 'y': p.y}, pts)": POINTS,
    "pts if j > 0 else {'y': 0, 'x': 0}": np.array([(1, 2), (0, 0), (5, 6)], POINTS.dtype),
    "get_or(pts, {'x': 0, 'y': -1}, j)": np.array([(0, -1), (1, 2), (0, -1)], POINTS.dtype),
    "full(2, (1, 2.0))": pairs(i32([1, 1]), f32([2, 2])),
    "full(two, v)": np.stack([V, V]),
    "len((1, 2))": i64(2),
    "transpose(full(2, pts))": np.stack([POINTS] * 2, 1),
    "reshape(pts, 1, n)": POINTS[None],
    "map(lambda r: (r, sum(r)), a)": np.array([(r, r.sum()) for r in M], [("f0", i32, 4), ("f1", i32)]),
    "map(lambda p: p[0][1] + p[1], map(lambda r: (r, sum(r)), a))": M[:, 1] + M.sum(1, dtype=i32),
    "{'p': {'q': v[0]}, 'r': 1}": np.array(((0.5,), 1), [("p", [("q", f32)]), ("r", i32)]),
    "get_or(a, -1, j, 1)": i32([-1, 1, -1]),
    "get_or(a, 9, 5)": np.full(4, 9, i32),
    "get_or(v, -v, j)": f32([-0.5, 0.5, -2.25]),
    "[v, v * 2]": np.stack([V, V * 2]),
    "len(a[0])": i64(4),
    "len(filter(lambda e: e > 0, j))": i64(2),
}
ARRAYS = {
    "iota(two)": np.arange(2),
    "iota(n) + i64(j)": np.arange(3) + K,
    "iota(len(v)) * i64(j)": np.arange(3) * K,
    "iota(0)": np.arange(0),
    "tabulate(lambda r, c: r * 10 + c, 2, n)": np.arange(2)[:, None] * 10 + np.arange(3),
    "transpose(t)": T.swapaxes(0, 1),
    "permute(t, 2, 0, 1)": T.transpose(2, 0, 1),
    "permute(t, -1, 1, 0)": T.T,
    "expand(a, 1)": M[:, None],
    "expand(a, -1)": M[..., None],
    "expand(two, 0)": i32([2]),
    "a + j[:, None]": M + K[:, None],
    "t + a": T + M,
    "reshape(t, 4, 6)": T.reshape(4, 6),
    "reshape(a, n * m)": M.ravel(),
    "reshape(t, -1, 2, 3)": T.reshape(-1, 2, 3),
    "reshape(a, two, 6)": M.reshape(2, 6),
    "concat(a, a[1:])": np.concatenate([M, M[1:]]),
    "concat(v, [9])": np.append(V, f32(9)),
    "shift(a, 1, -1)": M[:, [1, 2, 3, 3]],
    "shift(a, -two, 0)": M[[0, 0, 0]],
    "shift(j, 2 ** 63 - 1, 0)": K[[2, 2, 2]],
    "roll(a, 5, 1)": np.roll(M, 5, 1),
    "roll(a, -two, 0)": np.roll(M, -2, 0),
    "roll(j, -2 ** 63, 0)": np.roll(K, -(2**63) % 3),
    "v[1:] - v[:n - 1]": np.diff(V),
    "map(lambda s: v[s:s + 2], i32(iota(2)))": np.stack([V[:2], V[1:]]),
    "filter(lambda e: e > -9, v) + v": V + V,
    "filter(lambda r: sum(r) > 6, a)": M[1:],
    "v[:two] if yes else v[1:]": V[:2],
    "filter(lambda e: e > 0, v) if yes else v": V[V > 0],
    "reshape(v[:0], 0, 5)": np.zeros((0, 5), f32),
    "map(lambda e: v, v[:0])": np.zeros((0, 3), f32),
    "full(0, filter(lambda e: e > 9, iota(40)))": np.zeros((0, 30), i64),
    "a[:0] + 1": M[:0],
    "sum(a[:0])": np.zeros(4, i32),
}
FOLDS = {
    "sum(t, 1)": T.sum(1, dtype=i32),
    "sum(t, -1)": T.sum(2, dtype=i32),
    "prod(j + 1)": i32(40),
    "sum(v > 0)": i32(2),
    "sum(u16(a), 1)": M.sum(1, dtype=u32),
    "prod(i8(j + 100))": i32(104 * 100 * 107),
    "sum(i16(j))": i32(11),
    "mean(f32(a), 1)": f32(M).mean(1),
    "mean(v[:0])": f32(nan),
    "mean(full(70000, f16(2)))": f16(2),
    "amax(t, 1)": T.max(1),
    "amin(v)": V.min(),
    "amax(v > 0)": np.True_,
    "argmax(a % 5, 1)": (M % 5).argmax(1),
    "argmin(a % 5)": (M % 5).argmin(0),
    "argmax(j == 0)": i64(1),
    "argmax(v * 0 - inf)": i64(0),
    "any(a > 10, 1)": (M > 10).any(1),
    "all(a > 0)": (M > 0).all(0),
    "all(v[:0] > 0)": np.True_,
    "any(v[:0] > 0)": np.False_,
    "dot(v, v)": V @ V,
    "dot(i8(j + 100), i8(j + 100))": (K + 100) @ (K + 100),
    "dot(v[:3], [1, 2, 3])": V @ f32([1, 2, 3]),
    "udot(u16(j), u16(j))": u32(65),
    "udot(u64(j), u64(j))": u64(65),
    "reduce(add, 0, u8(j + 100))": u8(55),
    "reduce(add, 1, a)": M.sum(0, dtype=i32) + 1,
    "reduce(max, a[1], a)": M[2],
    "reduce(bit_xor, False, v > 0)": np.False_,
    "reduce(bit_or, 0, j)": i32(7),
    "reduce(sub, 0, a)": -M.sum(0, dtype=i32),
    "reduce(add, 0, h)": f16(1.25),
    "scan(add, 1, a)": M.cumsum(0, dtype=i32) + 1,
    "scan(mul, 1, t)": T.cumprod(0, dtype=i32),
    "scan(add, 0, v[:0])": V[:0],
    "map(lambda r: scan(add, 0, r), a)": M.cumsum(1, dtype=i32),
    "scan(sub, 0, a)": -M.cumsum(0, dtype=i32),
    "reduce(lambda s, r: s + sum(r), 0, a)": i32(66),
    "reduce(lambda s, r: s[0] + r, 0, a)": M[2] + 4,
    "reduce(lambda s, e: s + d, 0, v)": f64(V) * 3,
    "reduce(lambda c, e: c + 1, 0, v)": i32(3),
    "reduce(lambda c, e: c + 0.5, 0, j)": f32(1.5),
    "reduce(lambda c, e: e, 0, d)": f64(2.25),
    "reduce(lambda s, e: (s[0] + s[1], s[1] + e), (0, 0), d)": one_tuple(f64(-0.5), f64(1.25)),
    "reduce(lambda s, p: {'x': s.x + p.x, 'y': s.y * p.y}, 1, pts)": np.array((10, 48), POINTS.dtype),
    "scan(lambda s, e: (e, s[0]), (0, 0), j)": pairs(K, i32([0, 4, 0])),
    "reduce(lambda l, r: l if l[0] >= r[0] else r, (-inf, -1), zip(v, iota(n)), associative=True)": one_tuple(
        V[2], i64(2)
    ),
    "scan(lambda l, r: max(l, r), 5, a, associative=True)": np.maximum(M, 5),
    "map(lambda e: reduce(lambda l, r: r, -1, iota(e), associative=True), j)": i64([3, -1, 6]),
    "map(lambda e: sum(scan(lambda l, r: l + r, 0, iota(e), associative=True)), j)": i64([10, 0, 56]),
    "map(lambda e: reduce(lambda s, i: s * 2 + i, 0, iota(e)), j)": i64([11, 0, 120]),
    "map(lambda e: argmin(concat(-iota(e), [0])), j)": i64([3, 0, 6]),
    "map(lambda e: amax(iota(e)) if e > 0 else -1, j)": i64([3, -1, 6]),
    "map(lambda e: sum(map(lambda i: sum(iota(i)), iota(e))), j)": i64([4, 0, 35]),
    "map(lambda r: sum(scan(add, 0, filter(lambda e: e % 3 == 0, r))), a)": i32([3, 6, 9]),
}
SPELLINGS = {
    "k = -1\na[k, k - 1]": M[-1, -2],
    "(v, j)[-1]": K,
    "get_or(j, 9, -1)": i32(9),
    "zip(v, j)[:, 1]": K,
    "zip(v, a)[1:, 1, -1]": M[1:, -1],
    "pts[::-1, 'y']": POINTS["y"][::-1],
    "pts[None].T": POINTS[:, None],
    "pts.shape[0]": i64(3),
    "pad(pts, (0, 1))": np.array([*POINTS.tolist(), (0, 0)], POINTS.dtype),
    "concatenate([pts, flip(pts)])": np.concatenate([POINTS, POINTS[::-1]]),
    "rows, columns = a.shape\ncolumns - rows": i64(1),
    "t.reshape(t.shape[:-2], -1)": T.reshape(2, -1),
    "sum(a, keepdims=True)": M.sum(0, keepdims=True, dtype=i32),
    "sum(a, axis=None)": i32(66),
    "argmax(a)": M.argmax(0),
    "var(f32(a), ddof=1)": f32(13),
    "cumsum(u8(a) + 200)": np.cumsum(M + 200, dtype=u32),
    "np.sum(a, dtype=np.float32)": f32(66),
    "map(np.sum, t)": T.sum((1, 2), dtype=i32),
    "reduce(np.maximum, 0, j)": i32(7),
    "reduce(minimum, 9, j)": i32(0),
    "where(yes, v[:, None], [1, 2])": np.stack([V, V], 1),
    "d + where(v > 0, 0.1, np.pi)": f64(V) + np.where(V > 0, 0.1, np.pi),
    "d + np.zeros(n) + sign(-0.1)": f64(V) - 1,
    "sign(u8(j)) + u8(sign(j - 4))": u8([1, 255, 2]),
    "relu(v * nan)": V * nan,
    "isinf(j) | ~isfinite(j)": np.zeros(3, bool),
    "tril(a > 4)": np.tril(M > 4),
    "ones_like(v > 0)": np.ones(3, bool),
    "full((2, n), 7)": np.full((2, 3), 7, i32),
    "arange(two, 9, two)": np.arange(2, 9, 2),
    "arange(n, 0)": np.arange(0),
    "arange(stop=n)": np.arange(3),
    "arange(9, 0, -two)": np.arange(9, 0, -2),
    "i8(a * 10) @ i8(a * 10).T": M * 100 @ M.T,
    "(a > 4) @ (a > 4).T": i32(M > 4) @ i32(M > 4).T,
    "f8e4m3(v) @ f8e5m2(v * 0 + 2)": f32(2.5),
    "a[:, :0] @ a[:, :0].T": np.zeros((3, 3), i32),
    "einsum('ij->ji', u8(a))": u8(M.T),
    "stop_gradient(pts)": POINTS,
    "rms_norm(v * 0 + 2, epsilon=0, weight=3)": f32([3, 3, 3]),
    "softmax(f32(a[:, :2] * 0), axis=-1)": np.full((3, 2), 0.5, f32),
    "map(silu, v * 0)": V * 0,
    "{'T': 1, 'sum': 2}.T": i32(1),
    "{'sum': lambda: 5}.sum() + {'max': max}.max(1, 2)": i32(7),
    "np = {'exp': neg, 'pi': 3}\nnp.exp(np.pi)": i32(-3),
    "(lambda np: np.sum)({'sum': 4})": i32(4),
    "stack = lambda r: r * 2\nstack([1, 2])": i32([2, 4]),
    "(lambda softmax: softmax(j))(neg)": -K,
}
CASES = {
    text: want for table in (SYNTAX, LITERALS, STRUCTURE, ARRAYS, FOLDS, SPELLINGS) for text, want in table.items()
}


@pytest.mark.parametrize("formula", CASES)
def test_formula(formula):
    gives(formula, CASES[formula], **VALUES)


@pytest.mark.parametrize(
    ("formula", "pattern"),
    [
        ("v[3]", "range"),
        ("v[-4]", "range"),
        ("v[-two]", "range"),
        ("v[[0, -4]]", "range"),
        ("v[-4:]", "range"),
        ("a[:, :-two]", "range"),
        ("a[:0, :9]", "range"),
        ("a[:0, two + 2]", "range"),
        ("a[:, 1:3:-1]", "range"),
        ("take_along_axis(v, j)", "range"),
        ("squeeze(a, 0)", "not 1"),
        ("pad(v, -two)", "negative"),
        ("pad(v[:two - 2], 1, 'edge')", "empty"),
        ("a[:, :0].max()", "empty"),
        ("max_pool(v, 4)", "larger"),
        ("conv(a[:2][None], a[:, None], groups=2)", "multiple of groups"),
        ("a[j]", "range"),
        ("a[0, two + 2]", "range"),
        ("len(a[7])", "range"),
        ("pts[two + 1]", "range"),
        ("v[u64(-1)]", "range"),
        ("v[2:1]", "range"),
        ("len(v[:9])", "range"),
        ("v[u8(255):u8(255) + 2]", "range"),
        ("iota(-two)", "negative"),
        ("len(full(-1, 0))", "negative"),
        ("two % j", "zero"),
        ("div(two, 0)", "zero"),
        ("1 // 0", "zero"),
        ("(500 if v > 0 else 1) * (500 if filter(lambda e: e > 0, v) > 1 else 1)", "size"),
        ("argmin(v[:0])", "empty"),
        ("amin(a[:0], 0)", "empty"),
        ("reshape(a, 5, two)", "size"),
        ("reshape(a, -1, 5)", "size"),
        ("filter(lambda e: e > 0, v) + v", "size"),
        ("map(add, v[:two + 0 * two], v)", "size"),
        ("filter(lambda e: e < 0, v) + v", "size"),
        ("p, q = v\np", "size"),
        ("v[5] if v > -9 else v[0] if v > -9 else v[7]", "range"),
        ("map(lambda e: amax(iota(e)), j)", "empty"),
    ],
)
def test_the_run_stops_and_names_the_node(formula, pattern):
    assert stops(formula, f"'formula'.*{pattern}", **VALUES).node == "formula"


@pytest.mark.parametrize(
    ("formula", "want"),
    [
        ("map(lambda e: v[9], v[:0])", V[:0]),
        ("8 // (0 if j > 9 else 2)", i32([4, 4, 4])),
        ("v[:9] if two > 5 else full(9, 1.0)", np.ones(9, f32)),
        ("map(lambda e: 8 // e if e != 0 else 0, j)", i32([2, 0, 1])),
        ("map(lambda e: e < 3 and v[e] > 0, j)", np.array([False, True, False])),
        ("map(lambda e: e >= 3 or v[e] < 0, j)", np.array([True, False, True])),
        ("map(lambda e: 0 < e < 8 // e, j)", np.zeros(3, bool)),
        ("q = map(lambda e: 8 // e, j)\nsum(q) if all(j != 0) else 0", i32(0)),
        ("map(lambda e: sum(iota(e)) if e < 9 else 0, [3, 2000000000])", i64([3, 0])),
        ("map(lambda e: sum(iota(e)) if e > 0 else 0, [3, -4])", i64([3, 0])),
        (
            "map(lambda e: (lambda q: (q if e == 4 else 0) + (q if e == 7 else 0))(28 // e) if e > 0 else 0, j)",
            i32([7, 0, 4]),
        ),
    ],
)
def test_no_error_comes_from_code_that_would_not_run(formula, want):
    gives(formula, want, **VALUES)


def wrapped(number, dtype):
    info = np.iinfo(dtype)
    return (number - info.min) % (1 << info.bits) + info.min


INTEGER_MEANINGS = {
    "add": lambda a, b, bits: a + b,
    "sub": lambda a, b, bits: a - b,
    "mul": lambda a, b, bits: a * b,
    "floordiv": lambda a, b, bits: a // b,
    "mod": lambda a, b, bits: a % b,
    "div": lambda a, b, bits: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "pow": lambda a, b, bits: pow(a, b, 1 << bits) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0,
    "shl": lambda a, b, bits: a << b if 0 <= b < bits else 0,
    "shr": lambda a, b, bits: a >> (b if 0 <= b < bits else bits),
    "mulhi": lambda a, b, bits: a * b >> bits,
}


def edge_pairs(dtype):
    info = np.iinfo(dtype)
    edges = {
        wrapped(n, dtype) for n in (0, 1, 2, 3, -1, -2, -7, info.bits - 1, info.bits, info.min, info.max, info.max // 3)
    }
    return [(a, b) for a in sorted(edges) for b in sorted(edges) if b]


@pytest.mark.parametrize("dtype", [i8, u8, i16, u16, i32, u32, i64, u64])
def test_integers_wrap_at_their_own_width(dtype):
    bits, operands = np.iinfo(dtype).bits, edge_pairs(dtype)
    a, b = (np.array(side, dtype) for side in zip(*operands))
    want = [[wrapped(exact(*pair, bits), dtype) for pair in operands] for exact in INTEGER_MEANINGS.values()]
    want += [
        [wrapped(exact(x), dtype) for x, _ in operands] for exact in (abs, lambda x: (x % (1 << bits)).bit_count())
    ]
    gives(
        f"[{', '.join(f'{name}(a, b)' for name in INTEGER_MEANINGS)}, abs(a), popcount(a)]",
        np.array(want, dtype),
        a=a,
        b=b,
    )


@pytest.mark.parametrize("dtype", [f32, f64])
@pytest.mark.parametrize("name", [name for name, known in OPERATORS.items() if known.group == "maths"])
def test_maths(name, dtype):
    a = dtype([0.25, 1.5, 2.5, 7])
    special = {"rsqrt": lambda x: x**-0.5, "sigmoid": lambda x: 1 / (1 + math.exp(-x)), "round": round}
    exact = special.get(name) or getattr(math, name, None) or getattr(np, name)
    a, args = a / 8 if name.startswith("arc") else a, (-2,) * (OPERATORS[name].required - 1)
    gives(f"{name}({', '.join(['a', *map(str, args)])})", dtype([exact(x, *args) for x in a.tolist()]), 1e-6, a=a)


@pytest.mark.parametrize(
    ("formula", "a", "want"),
    [
        ("clamp(a, 0, 1)", f32([-1, 0.5, 2, nan]), f32([0, 0.5, 1, nan])),
        ("a % -2 + div(a, 2)", f32([3]), f32([0.5])),
        ("a ** 3 + a ** -2 + a ** 0", f32([-2]), f32([-6.75])),
        ("fma(a, a, -1)", f32([1 + 2**-12]), f32([2**-11 + 2**-24])),
        ("fma(a, a, -1)", f64([1 + 2**-30, inf]), f64([2**-29 + 2**-60, inf])),
        ("fma(a, a, 1) + floor(a)", u8([16]), u8([17])),
        ("u8(a)", f32([-3, 255.9, 1e9, nan]), u8([0, 255, 255, 0])),
        ("i64(a)", f32([-inf, 2**63, -2.9]), i64([-(2**63), 2**63 - 1, -2])),
        ("u64(a)", f64([2.0**64, 2.0**63]), u64([2**64 - 1, 2**63])),
        ("i8(a)", i32([200, -129]), i8([-56, 127])),
        ("f32(bool(a))", f32([0, nan, -0.0, 2]), f32([0, 1, 0, 1])),
        ("bf16(a)", f64([1.00390625 + 2**-40]), np.array([1.0078125], bf16)),
        ('bitcast(a, "i16")', f16([1]), i16([0x3C00])),
        ('bitcast(a, "bf16")', u16([0x3F80]), np.array([1], bf16)),
        ("(a < roll(a, 1)) | min(a, True)", np.array([False, True]), np.array([True, True])),
    ],
)
def test_numbers(formula, a, want):
    gives(formula, want, a=a)


@pytest.mark.parametrize(
    ("formula", "ports"),
    [
        ("b * exp(a) + b", ("b", "a")),
        ("map(sum, x) - mean + inf", ("x", "mean")),
        ("t = t + u\nmap(lambda v: f(v) + t, v)", ("t", "u", "f", "v")),
        ("größe * µ", ("größe", "µ")),
        ("x +", ()),
        ("np.sum(softmax(x).T, axis=None).astype(f16) * np.pi", ("x",)),
        ("sort + np + np.where", ("sort", "np")),
    ],
)
def test_ports_follow_the_text(formula, ports):
    assert port_names(formula) == ports


@pytest.mark.parametrize("name", ["sort", "where", "stack", "pad", "relu", "softmax", "T", "std", "np", "conv"])
def test_a_name_of_the_graphs_own_wins_over_a_new_one(name):
    doubled = text("lambda r: r * 2")
    gives(text(f"{name}([j[0], 1])", **{name: doubled}), i32([8, 2]), j=K)
    gives(node("Apply", fn(name, text(f"{name}([j[0], 1])")), doubled), i32([8, 2]), j=K)
    gives(f"{name} + 1", K + 1, **{name: K})
    assert run_graph(program_graph(f"{name} + 1", x=f"i32[{name}]"), x=K)["out"] == 4


def test_a_record_named_np_wins_and_a_size_of_that_name_does_not():
    record = np.array((2, 3), [("pi", i32), ("sum", i32)])
    gives("np.pi + np.sum", i32(5), np=record)
    gives(text("np.exp(np.e)", np=text("{'exp': neg, 'e': 1}")), i32(-1))
    assert run_graph(program_graph("np.sum(i64(x)) + np", x="i32[np]"), x=K)["out"] == 14


def test_keywords_never_reach_the_wrong_parameter_of_a_users_function():
    own = text("lambda x, epsilon, weight: x")
    refused(text("rms_norm(v, weight=1, epsilon=2)", rms_norm=own), "in order", v="f32[n]")
    refused(text("clip(v, max=2)", clip=own), "in order", v="f32[n]")


def test_an_optional_port_may_be_left_empty():
    gives(op("clip", sym("j"), None, 5), np.minimum(K, 5), j=K)
    gives(op("sum", sym("a"), sym("None"), True), i32([[66]]), a=M)


def test_a_long_sum_needs_no_deep_stack():
    formula = " + ".join(["v"] * 1500)
    assert len(parse(formula).parts) > 1500
    gives(formula, V * 1500, v=V)
