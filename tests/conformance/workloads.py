"""The kernels that speed is measured on, with NumPy's answers at awkward sizes."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.conformance.cases import Cases, normal, over
from tests.model.graphs import f16, f32, f64, fn, i32, loop, node, op, put, reg, sym, text, u8, u32, under

WORKLOADS = Cases()
LENGTHS = [1027, 0, 1, 5, 40001]
MATRICES = [(67, 130), (1, 1), (3, 48), (2, 4096), (2, 20011)]
PICTURES = [(67, 130), (1, 1), (2, 7), (128, 256)]
x, y, matrix, picture = sym("x", "f32[n]"), sym("y", "f32[n]"), sym("x", "f32[r, c]"), sym("x", "f32[h, w]")


def _whole(rng, n):
    """Floats that add up to the same in any order."""
    return rng.integers(1, 9, n).astype(f32)


@WORKLOADS.at(
    LENGTHS, node("Map", fn("u v", op("add", op("mul", sym("a", "f32"), sym("u")), sym("v"))), x, y), tolerance=1e-5
)
def saxpy(rng, n):
    x, y = normal(rng, 2, n)
    return {"a": f32(2.5), "x": x, "y": y}, 2.5 * x + y


_GELU = "v = f32(x) + f32(b)\nf16(0.5 * v * (1 + tanh(0.7978845608 * (v + 0.044715 * v * v * v))))"


@WORKLOADS.at(MATRICES, over(_GELU, x="f16[r, c]", b="f16[c]"), tolerance=2e-3)
def bias_gelu(rng, r, c):
    x, b = normal(rng, r, c, dtype=f16), normal(rng, c, dtype=f16)
    v = f64(x) + b
    return {"x": x, "b": b}, f16(v * (1 + np.tanh(0.7978845608 * (v + 0.044715 * v**3))) / 2)


@WORKLOADS.at(LENGTHS, node("Reduce", op("add"), 0.0, node("Map", op("mul"), x, y)), cuda_shows="__shfl")
def dot(rng, n):
    x, y = _whole(rng, n), _whole(rng, n)
    return {"x": x, "y": y}, f32(np.dot(f64(x), y))


def _softmax():
    row = reg(sym("row"))
    weights = op("exp", op("sub", row, node("Reduce", op("max"), node("FloatConstant", value="-inf"), row)))
    return node("Map", fn("row", op("truediv", weights, node("Reduce", op("add"), 0.0, weights))), matrix)


@WORKLOADS.at(MATRICES, _softmax(), tolerance=1e-4, relative=True, cuda_shows="__shfl")
def softmax(rng, r, c):
    x = 4 * normal(rng, r, c)
    weights = np.exp(f64(x))
    return {"x": x}, f32(weights / weights.sum(1)[:, None])


def _add_rmsnorm():
    h = op("add", sym("x", "f16[r, c]"), sym("residual", "f16[r, c]"))
    scaled = over("v = f32(row)\nf16(v * rsqrt(mean(v * v) + 1e-6) * f32(weight))", weight="f16[c]")
    return {"h": h, "out": node("Map", fn("row", scaled), h)}


@WORKLOADS.at(MATRICES, _add_rmsnorm(), tolerance=2e-3)
def add_rmsnorm(rng, r, c):
    (x, residual), weight = normal(rng, 2, r, c, dtype=f16), normal(rng, c, dtype=f16)
    h = x + residual
    scale = (np.mean(f64(h) ** 2, 1) + 1e-6) ** -0.5
    return {"x": x, "residual": residual, "weight": weight}, {"h": h, "out": f16(h * scale[:, None] * weight)}


@WORKLOADS.at([*MATRICES, (0, 3), (9001, 3)], node("Reduce", op("add"), 0.0, matrix), tolerance=1e-4)
def column_sum(rng, r, c):
    x = normal(rng, r, c)
    return {"x": x}, f32(f64(x).sum(0))


@WORKLOADS.at(LENGTHS, op("scan", op("add"), 0.0, x))
def cumsum(rng, n):
    x = _whole(rng, n)
    return {"x": x}, np.cumsum(x)


def _recurrence():
    compose = text("lambda l, r: (l[0] * r[0], l[1] * r[0] + r[1])")
    steps = op("zip", sym("a", "f32[n]"), sym("b", "f32[n]"))
    return node("Map", text("lambda s: s[1]"), op("scan", compose, text("(1.0, 0.0)"), steps, associative=True))


@WORKLOADS.at(LENGTHS, _recurrence(), tolerance=1e-4)
def recurrence(rng, n):
    a, b, states = rng.random(n, f32), normal(rng, n), [0.0]
    for factor, term in zip(a.tolist(), b.tolist()):
        states.append(factor * states[-1] + term)
    return {"a": a, "b": b}, np.array(states[1:], f32)


@WORKLOADS.at(LENGTHS, node("Filter", text("lambda v: v > 0"), x))
def keep_positive(rng, n):
    x = normal(rng, n)
    return {"x": x}, x[x > 0]


_COUNTED = put(op("get_index", op("full", 256, 0), sym("x", "u8[n]")), 1, combine="add")


@WORKLOADS.at(LENGTHS, under("Atomic", _COUNTED), cuda_shows="atomicAdd")
def histogram(rng, n):
    x = rng.integers(256, size=n, dtype=u8)
    return {"x": x}, i32(np.bincount(x, minlength=256))


def binomial(x, axis):
    far, near = (f"(shift(x, -{by}, {axis}) + shift(x, {by}, {axis}))" for by in (2, 1))
    return text(f"0.0625 * {far} + 0.25 * {near} + 0.375 * x", x=x)


@WORKLOADS.at(PICTURES, binomial(binomial(picture, 1), 0), tolerance=1e-5)
def blur(rng, h, w):
    x, taps = normal(rng, h, w), np.array([1, 4, 6, 4, 1]) / 16
    return {"x": x}, f32(np.einsum("hwij,i,j", sliding_window_view(np.pad(x, 2, "edge"), (5, 5)), taps, taps))


def _heat():
    u = reg(sym("u", "f32[h, w]"))
    step = text("u + 0.2 * (shift(u, -1, 0) + shift(u, 1, 0) + shift(u, -1, 1) + shift(u, 1, 1) - 4 * u)", u=u)
    return loop(sym("steps", "i32"), put(u, step))


@WORKLOADS.at([(67, 130, 7), (1, 1, 2), (2, 7, 0), (128, 256, 20)], _heat(), tolerance=1e-5)
def heat(rng, h, w, steps):
    u = start = normal(rng, h, w)
    cross = np.array([[0, 0.2, 0], [0.2, 0.2, 0.2], [0, 0.2, 0]])
    for _ in range(steps):
        u = np.einsum("hwij,ij", sliding_window_view(np.pad(u, 1, "edge"), (3, 3)), cross)
    return {"u": start, "steps": i32(steps)}, f32(u)


@WORKLOADS.at(PICTURES, op("transpose", picture))
def transpose(rng, h, w):
    x = normal(rng, h, w)
    return {"x": x}, x.T


def _mandelbrot():
    z = {"x": reg(0.0), "y": reg(0.0)}
    count = reg(0)
    rounds = loop(
        over("count < limit and x * x + y * y <= 4", count=count, limit="i32", **z),
        put(z["x"], text("x * x - y * y + cx", **z)),
        put(z["y"], text("2 * x * y + cy", **z)),
        put(count, op("add", count, 1)),
    )
    line = node("Map", fn("cx", op("get_index", rounds, 2)), sym("re", "f32[w]"))
    return node("Map", fn("cy", line), sym("im", "f32[h]"))


@WORKLOADS.at([(41, 67), (3, 5)], _mandelbrot(), outliers=0.01)
def mandelbrot(rng, h, w):
    def rounds(c):
        z = count = 0
        while count < 40 and abs(z) <= 2:
            z, count = z * z + c, count + 1
        return count

    re, im = np.linspace(-1.9, 0.9, w, dtype=f32), np.linspace(-1.3, 1.4, h, dtype=f32)
    return {"re": re, "im": im, "limit": i32(40)}, i32([[rounds(complex(a, b)) for a in re] for b in im])


def _nbody():
    bodies = {name: sym(name, "f32[n]") for name in "xyzm"}
    pull = """
dx = x - px
dy = y - py
dz = z - pz
r = rsqrt(dx * dx + dy * dy + dz * dz + 0.01)
s = m * r * r * r
(sum(s * dx), sum(s * dy), sum(s * dz))"""
    pulls = node("Map", fn("px py pz", text(pull.strip(), **bodies)), *(bodies[axis] for axis in "xyz"))
    return {f"a{axis}": node("Map", text(f"lambda a: a[{place}]"), pulls) for place, axis in enumerate("xyz")}


@WORKLOADS.at([37, 1, 600], _nbody(), tolerance=1e-4)
def nbody(rng, n):
    places, m = normal(rng, n, 3), rng.random(n, f32)
    apart = f64(places) - places[:, None]
    pulls = f32(np.einsum("ijk,j,ij->ki", apart, m, ((apart**2).sum(2) + 0.01) ** -1.5))
    return dict(zip("xyzm", [*places.T, m])), dict(zip(["ax", "ay", "az"], pulls))


_SCORES = node("Map", fn("row", op("udot", sym("row"), sym("query", "u8[d]"))), sym("vectors", "u8[m, d]"))


@WORKLOADS.at([(33, 512), (1, 1), (5, 7), (9, 1030)], _SCORES, cuda_shows="__dp4a")
def udot_scores(rng, m, d):
    vectors, query = rng.integers(256, size=(m, d), dtype=u8), rng.integers(256, size=d, dtype=u8)
    return {"vectors": vectors, "query": query}, np.dot(u32(vectors), query)


_FIELDS = ["x", "y", "z", "vx", "vy", "vz"]
_MOVED = "{'x': p.x + p.vx * dt, 'y': p.y + vy * dt, 'z': p.z + p.vz * dt, 'vx': p.vx, 'vy': vy, 'vz': p.vz}"
particle_step = fn("p", over(f"vy = p.vy - 9.81 * dt\n{_MOVED}", dt="f32"))
particle_state = sym("state", "{" + ", ".join(f"{name}: f32" for name in _FIELDS) + "}[n]")


@WORKLOADS.at(LENGTHS[:4], node("Map", particle_step, particle_state), tolerance=1e-5)
def particles(rng, n):
    state = normal(rng, n, 6)
    speeds = state[:, 3:] - f32([0, 9.81 * 0.01, 0])
    moved, record = np.hstack([state[:, :3] + 0.01 * speeds, speeds]), [(name, f32) for name in _FIELDS]
    return {"state": state.ravel().view(record), "dt": f32(0.01)}, moved.ravel().view(record)


_NEAREST = over("lambda p: i32(argmin(map(lambda c: sum((p - c) ** 2), centres)))", centres="f32[k, 8]")


@WORKLOADS.at([(300, 7), (1, 1), (130, 64)], node("Map", _NEAREST, sym("points", "f32[n, 8]")))
def nearest_centre(rng, n, k):
    points, centres = (f32(rng.integers(-4, 5, (count, 8))) for count in (n, k))  # exact, so ties go to the first
    return {"points": points, "centres": centres}, i32(np.square(points[:, None] - centres).sum(2).argmin(1))


_ROW = node("Map", fn("column", op("dot", sym("row"), sym("column"))), op("transpose", sym("b", "f32[k, n]")))
_SHAPES = [(33, 70, 129), (1, 1, 1), (3, 0, 2), (128, 64, 128)]


@WORKLOADS.at(_SHAPES, node("Map", fn("row", _ROW), sym("a", "f32[m, k]")), tolerance=1e-4)
def matmul(rng, m, k, n):
    a, b = normal(rng, m, k), normal(rng, k, n)
    return {"a": a, "b": b}, f32(f64(a) @ b)
