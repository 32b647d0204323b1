"""Formulas that are also Python. NumPy runs the same text in f64 to give the right answer."""

import math
import re
from functools import partial

import ml_dtypes
import numpy as np

from ikun.model.ir.scalars import SCALARS
from tests.conformance.cases import Case, Cases, over
from tests.model.graphs import export, f16, f32, i32, op, put, sym, under

SPELLINGS, PRODUCTS = Cases(), Cases()
_DTYPES = {name: np.dtype(scalar.numpy_name) for name, scalar in SCALARS.items()}


def _wide(value):
    value = np.asarray(value)
    return value.astype({"b": bool, "i": np.int64, "u": np.int64}.get(value.dtype.kind, np.float64))


def _cast(name):
    top = float(ml_dtypes.finfo(_DTYPES[name]).max) if SCALARS[name].is_fp8 else None
    return lambda x: _wide(np.asarray(x if top is None else np.clip(x, -top, top)).astype(_DTYPES[name]))


def _softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _top_k(x, k):
    order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :k]
    return np.take_along_axis(x, order, -1), order


def _patches(x, size, stride, padding, dilation=1, fill=0):
    """[batch, channel, row, column, tap]"""
    x = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(x, [(size - 1) * dilation + 1] * 2, (2, 3))
    windows = windows[:, :, ::stride, ::stride, ::dilation, ::dilation]
    return windows.reshape(*windows.shape[:4], -1)


def _conv(x, weight, stride=1, padding=0, dilation=1, groups=1):
    patches = np.split(_patches(x, weight.shape[-1], stride, padding, dilation), groups, 1)
    filters = np.split(weight.reshape(*weight.shape[:2], -1), groups)
    return np.concatenate([np.einsum("bcijt,oct->boij", *pair) for pair in zip(patches, filters)], 1)


def _conv_transpose(x, weight, stride):
    spread = np.zeros((*x.shape[:2], *((n - 1) * stride + 1 for n in x.shape[2:])))
    spread[..., ::stride, ::stride] = x
    return _conv(spread, weight.swapaxes(0, 1)[..., ::-1, ::-1], padding=weight.shape[-1] - 1)


_NAMES = {name: _cast(name) for name in SCALARS} | {
    "np": np, "inf": math.inf, "tanh": np.tanh, "iota": np.arange, "where": np.where, "einsum": np.einsum,
    "softmax": _softmax, "top_k": _top_k, "conv": _conv, "conv_transpose": _conv_transpose, "sort": np.sort,
    "argsort": lambda x, axis=-1: np.argsort(x, axis, kind="stable"),
    "tf32": lambda x: _wide(((f32(x).view(np.uint32) + 0x1000) & 0xFFFFE000).view(f32)),
    "rsqrt": lambda x: x**-0.5, "relu": lambda x: np.maximum(x, 0), "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, otypes=[float])(x / 2**0.5)) / 2,
    "logsumexp": lambda x: np.logaddexp.reduce(x, -1),
    "max_pool": lambda x, size, stride, padding=0: _patches(x, size, stride, padding, fill=-np.inf).max(-1),
    "avg_pool": lambda x, size, stride, padding=0: _patches(x, size, stride, padding).mean(-1),
}  # fmt: skip


def _drawn(rng, type, sizes):
    name, _, axes = type.rstrip("]").partition("[")
    shape = [sizes[axis] if axis in sizes else int(axis) for axis in axes.split(", ")]
    values = (
        rng.standard_normal(shape) if SCALARS[name].is_float else rng.integers(0, 2 if name == "bool" else 5, shape)
    )
    return values.astype(_DTYPES[name])


def case(name, formulas, trials, change=None, tolerance=2e-5, relative=False, into=SPELLINGS, **types):
    """`formulas` maps each output's text to its scalar type. A trial has the sizes, in the order of the types."""
    size_names = list(dict.fromkeys(re.findall(r"[a-z]\w*", " ".join(t.partition("[")[2] for t in types.values()))))

    def run(rng, trial):
        sizes = dict(zip(size_names, trial, strict=True))
        given = {key: _drawn(rng, type, sizes) for key, type in types.items()}
        if change:
            change(**given)
        names, want = _NAMES | sizes | {key: _wide(value) for key, value in given.items()}, {}
        with np.errstate(all="ignore"):
            for place, (text, scalar) in enumerate(formulas.items()):
                *lines, last = text.split("\n")
                exec("\n".join(lines), names)
                want[f"out_{place}"] = np.asarray(eval(last, names)).astype(_DTYPES[scalar])
        return given, want

    inputs = {key: sym(key, type) for key, type in types.items()}
    outputs = [export(f"out_{place}", over(text, **inputs)) for place, text in enumerate(formulas)]
    into.append(Case(name, outputs, lambda rng: [run(rng, trial) for trial in trials], tolerance, relative))


def floats(*texts):
    return dict.fromkeys(texts, "f32")


MATRIX, CUBE, IMAGE = "f32[r, c]", "f32[b, r, c]", "f32[b, c, h, w]"
ROWS, CUBES = [(2, 3), (37, 130), (3, 5003)], [(2, 3, 4), (5, 33, 70)]

case(
    "folds_of_rows",
    floats(
        "(x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)",
        "np.take_along_axis(x, x.argmax(1)[:, None], 1) * np.outer(x[:, 0], x[0])",
        "softmax(gelu(x)) + logsumexp(x)[:, None]",
    ),
    ROWS,
    x=MATRIX,
)
case(
    "folds_of_several_axes",
    floats("x.max() + np.sum(x * x) + x.std()", "x.mean(axis=(0, 2)) + np.min(x, (-1, 0))"),
    CUBES,
    x=CUBE,
)
case(
    "views",
    floats("x.T + np.moveaxis(x.mT, 0, -1) + np.swapaxes(x, 0, 2)")
    | {"x.reshape(x.shape[0], -1).astype(np.float16)": "f16"},
    CUBES,
    tolerance=2e-7,
    x=CUBE,
)
case(
    "subscripts_and_joins",
    floats(
        "x[:, :-1] - x[:, 1:] + x[-1, -2] + x[..., -1:]",
        "np.where(x > 0, np.sign(x) * np.pi, np.clip(x, -0.5, None)) + relu(np.square(x) - 1)",
        "np.concatenate([x, 2 * x, x[:, :1]], axis=1)",
        "np.stack([np.tril(x), np.triu(x, 1), np.ones_like(x)], -1)",
        "np.pad(x, ((1, 0), (2, 1))) + np.pad(x, ((0, 1), (1, 2)), mode='edge')",
        "np.pad(x, 2, mode='reflect')[::-1, ::2]",
    ),
    ROWS,
    x=MATRIX,
)
case(
    "running_folds",
    floats("np.flip(np.cumsum(np.flip(x, 1), 1), 1) + np.cumprod(1 + x / 64, axis=0)"),
    ROWS,
    tolerance=1e-4,
    x=MATRIX,
)
case("einsum", floats("einsum('bij,bkj->bik', x, x) + einsum('bij->bi', x)[..., None]"), CUBES, x=CUBE)
case("matrix_and_vector", floats("(x @ v) @ x + v @ v"), ROWS, tolerance=1e-4, x=MATRIX, v="f32[c]")


def awkward(x):
    x.flat[::7], x.flat[1::11], x.flat[2::13], x.flat[3::17], x.flat[4::19] = 1.5, np.nan, -0.0, 0.0, -np.inf


SORTS = [(3, 0), (1, 1), (300, 5), (7, 33), (5, 1025), (1, 70001)]
case("sort_awkward_floats", {"sort(x)": "f32", "argsort(x)": "i64"}, SORTS, awkward, 0, x=MATRIX)
case("argsort_few_keys", {"argsort(e)": "i64"}, [(0,), (9,), (40001,)], e="i32[n]")
case("median_down_columns", {"sort(x, axis=0)[r // 2]": "f16"}, [(9, 130), (130, 9)], tolerance=0, x="f16[r, c]")
case("top_two", {"top_k(x, 2)[1]": "i64"}, [(1, 2), (1031, 8), (65, 256)], awkward, x=MATRIX)
case("top_fifty", floats("best, at = top_k(x, 50)\nsoftmax(best) + f32(at)"), [(1, 50), (3, 50257)], x=MATRIX)

case(
    "pools_and_a_depthwise_filter",
    floats("max_pool(x, 3, stride=2, padding=1)", "avg_pool(x, 2, stride=2)", "conv(x, f, padding=1, groups=4)"),
    [(1, 3, 3), (2, 17, 66)],
    x="f32[b, 4, h, w]",
    f="f32[4, 1, 3, 3]",
)


def extremes(x):
    x.flat[:6] = 448, 465, -1e9, np.nan, 2**-10, 1.0625


case("narrow_casts", floats("f32(f8e4m3(x)) + f32(f8e5m2(x * 256))", "tf32(x)"), ROWS, extremes, 1e-7, True, x=MATRIX)
case("fp8_input", floats("f32(x) * 2"), ROWS, tolerance=0, x="f8e4m3[r, c]")

SIDES = [(1, 1, 1), (5, 0, 3), (128, 64, 128), (129, 72, 200), (67, 33, 131), (16, 4104, 24)]
large = partial(case, into=PRODUCTS)


def gemm(name, text, gives, operand, tolerance, b="[k, n]", **more):
    large(f"product_{name}", {text: gives}, SIDES, None, tolerance, a=f"{operand}[m, k]", b=operand + b, **more)


gemm("f16", "a @ b", "f16", "f16", 2e-3)
gemm("bf16_to_f32", "f32(a) @ f32(b).T", "f32", "bf16", 1e-4, b="[n, k]")
gemm("epilogue", "f16(gelu(f32(a) @ f32(b) + f32(bias)))", "f16", "f16", 2e-3, bias="f16[n]")
gemm("tf32", "tf32(a) @ tf32(b)", "f32", "f32", 1e-4)
gemm("f32", "a @ b", "f32", "f32", 1e-5)
gemm("i8", "a @ b.T", "i32", "i8", 0, b="[n, k]")
gemm("fp8", "a @ b.T", "f32", "f8e4m3", 2e-3, b="[n, k]")
gemm("gated", "f16(silu(f32(a) @ f32(b)) * (f32(a) @ f32(up)))", "f16", "f16", 2e-3, up="f16[k, n]")
gemm("with_its_norm", "p = f32(a) @ f32(b)\np * rsqrt((p * p).sum() + 1)", "f32", "f16", 2e-4)
large("product_batched", {"a.mT @ b": "f16"}, [(3, 2, 40, 70, 33)], None, 2e-3, a="f16[y, z, k, m]", b="f16[z, k, n]")
large(
    "product_dequantised", floats("f32(a) @ f32(f16(f32(w) * f32(scale)))"), [(1, 128, 64), (70, 136, 130)], None, 1e-4,
    a="f16[m, k]", w="i8[k, n]", scale="f16[n]",
)  # fmt: skip
large(
    "two_layers", {"relu(x @ u) @ w": "f16"}, [(300, 200)], None, 4e-3, x="f16[m, 64]", u="f16[64, n]", w="f16[n, 64]"
)

PICTURES = [(1, 3, 9, 9, 5), (2, 32, 18, 35, 40)]
large(
    "conv_f16", {"relu(conv(x, f, padding=1))": "f16"}, PICTURES, None, 2e-3, x="f16[b, c, h, w]", f="f16[o, c, 3, 3]"
)
large("conv_strided", floats("conv(x, f, stride=2, padding=2, dilation=2)"), PICTURES, x=IMAGE, f="f32[o, c, 3, 3]")
large("conv_transposed", floats("conv_transpose(x, f, stride=2)"), [(2, 17, 6, 9, 20)], x=IMAGE, f="f32[c, o, 3, 3]")


def attention(name, scores, trials, change=None, d=64, **more):
    text = f"z = f32(q) @ f32(k).mT * {d**-0.5}\nf16(softmax({scores})) @ v"
    heads = {"q": f"f16[b, s, {d}]", "k": f"f16[b, t, {d}]", "v": f"f16[b, t, {d}]"}
    large(f"attention_{name}", {text: "f16"}, trials, change, 4e-3, **heads, **more)


def late_keys(allowed, **_):
    """The first row is -inf until its last key. The second has no key at all, and is NaN."""
    allowed[:2], allowed[:, -1], allowed[1:2] = False, True, False


def rising(q, k, **_):
    """The maximum rises from tile to tile, far past the range of exp."""
    q[..., 0], k[..., 0] = 8, np.linspace(-120, 120, k.shape[1])


LENGTHS = [(1, 1, 1), (2, 128, 128), (3, 70, 333), (2, 1, 4099)]
attention("plain", "z", LENGTHS)
attention("wide", "z", LENGTHS[1:3], rising, d=128)
attention("causal", "where(iota(t) <= iota(s)[:, None], z, -inf)", LENGTHS)
attention("window", "where(abs(iota(t) - iota(s)[:, None]) < 40, 30 * tanh(z / 30), -inf)", [(2, 200, 200)])
attention("masked", "where(allowed, z, -inf)", LENGTHS[1:3], late_keys, allowed="bool[s, t]")


def far_from_zero(x):
    x += 10000


def infinities(x):
    x[0, :-1], x[1], x[2, 5], x[3, -2] = -np.inf, -np.inf, np.inf, np.nan


LONG = [(5, 8), (5, 40001), (4, 200000)]
large("long_softmax", floats("softmax(30 * x)"), LONG, infinities, 1e-4, x=MATRIX)
large("long_variance", floats("x.var(1)"), LONG, far_from_zero, 2e-3, x=MATRIX)

_HALVES = f16([[-256, 256], [0, 0]])
SPELLINGS.add(
    "half_norms",
    over("rms_norm(x, 1, 1e-8) + layer_norm(x, 1, 0, 1e-12) + sqrt(mean(x * x, 1, True))", x="f16[r, c]"),
    ({"x": _HALVES}, f16([[254, 258], [0, 0]])),
)
_STAMPS = 17 * 10**17 + np.int64([-1, 0, 14 * 10**15, 15 * 10**15 - 1, 15 * 10**15, 60 * 10**15])
SPELLINGS.add(
    "bins_of_timestamps",
    over("bin_index(x, x[1], x[-1], 4000)", x="i64[n]"),
    ({"x": _STAMPS}, i32([0, 0, 933, 999, 1000, 3999])),
)
SPELLINGS.add(
    "philox",
    over("stack(philox(seed, iota(1)))[:, 0]", seed="u64"),
    ({"seed": np.uint64(0)}, np.uint32([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])),
)
_CODES = np.arange(256, dtype=np.uint8)
_SCATTERED = under("Atomic", put(over("zeros_like(x)[255 - iota(256)]", x="f8e5m2[256]"), sym("x", "f8e5m2[256]")))
SPELLINGS.add(
    "scatter_of_fp8", op("bitcast", _SCATTERED, "u8"), ({"x": _CODES.view(ml_dtypes.float8_e5m2)}, _CODES[::-1])
)
