"""Products and chains in many spellings. The tests run a few; this file runs them all.

python -m tests.lowering.products.variants [NAME...]
"""

import sys
from typing import NamedTuple

from tests.accuracy import assert_accurate
from tests.lowering.kit import DEVICES, graph, trace

TYPES = {"a": "f16[m, k]", "b": "f16[k, n]", "w": "i8[n, k]", "u": "u8[m, k]", "x": "f32[m, k]", "scale": "f16[n]"}
TYPES |= {"e": "f8e4m3[m, k]", "g": "f8e5m2[n, k]", "c": "bf16[k, m]", "d": "bf16[k, n]"}
SIDES = {"m": 72, "k": 48, "n": 80}, {"m": 3, "k": 1040, "n": 32}, {"m": 35, "k": 19, "n": 21}
BYTE_SIDES = {"m": 80, "k": 75, "n": 144}, *SIDES
LENGTHS = {"b": 2, "s": 70, "t": 135}, {"b": 1, "s": 2, "t": 600}
FEW_ROWS = {"b": 2, "s": 5, "t": 600}, {"b": 1, "s": 16, "t": 523}
EVEN_KEYS = {"b": 2, "s": 70, "t": 132}
SCORES = "z = f32(q) @ f32(k).mT * 0.2\ni = iota(s)[:, None]\nj = iota(t)\n"


class Variant(NamedTuple):
    body: object
    types: dict
    cases: tuple
    kernels: list  # what the launches' names have in them, for the first case

    @property
    def graph(self):
        return graph(self.body, **self.types)

    def check(self, devices=(*DEVICES, "cpu")):
        sizes = {name: size for name, size in self.cases[0].items() if isinstance(size, int)}
        launched = trace(self.graph, **sizes)
        assert len(launched) == len(self.kernels), launched
        assert all(part in name for part, name in zip(self.kernels, launched)), launched
        assert_accurate(self.graph, *self.cases, devices=devices)


def product(body, cases=SIDES, kernels=("mma",), **types):
    return Variant(body, types or TYPES, cases, list(kernels))


def attention(body, dtype="f16", d=32, e=None, cases=LENGTHS, kernels=("chained",), **types):
    heads = {"q": f"{dtype}[b, s, {d}]", "k": f"{dtype}[b, t, {d}]", "v": f"{dtype}[b, t, {e or d}]"}
    return Variant(body, heads | types, cases, list(kernels))


def masked(condition, scores="z", **options):
    return attention(f"{SCORES}f16(softmax(where({condition}, {scores}, -inf))) @ v", **options)


PICTURES = {"b": 2, "c": 8, "h": 9, "w": 16, "o": 40}, {"b": 1, "c": 3, "h": 7, "w": 5, "o": 5}
PACKED = ["operand", "operand", "mma"]
LONG = {"m": 70, "k": 80, "n": 100}, {"m": 17, "k": 19, "n": 300}, {"m": 1030, "k": 264, "n": 400}
GROUPED = {"q": "f16[b, 4, s, 32]", "k": "f16[b, 2, t, 32]", "v": "f16[b, 2, t, 32]"}
WEIGHTS = "p = softmax(where(j <= i, z, -inf))\n"

# fmt: off
VARIANTS = {
    "gated": product("f16(silu(f32(a) @ f32(b)) * (f32(a) @ f32(f16(f32(w) * f32(scale)[:, None])).T))"),
    "transposed": product("einsum('km,kn->nm', c, d)"),
    "broadcast": product("sum(tf32(x)[:, :, None] * f32(b), 1)"),
    "bytes": product("i32(u) @ i32(w).T"),
    "bytes by columns": product("i32(u).T @ i32(w)", BYTE_SIDES, u="u8[k, m]", w="i8[k, n]"),
    "fp8": product("e @ g.T"),
    "fp8 by columns": product("e.T @ g", BYTE_SIDES, e="f8e4m3[k, m]", g="f8e5m2[k, n]"),
    "words by columns": product("tf32(x).T @ tf32(y)", x="f32[k, m]", y="f32[k, n]"),
    "nested maps": product("map(lambda row: map(lambda column: dot(row * row, column), transpose(b)), a)"),
    "two lengths": product("a @ b + a[:, :17] @ b[:17]"),
    "strided": product("a[:, 1:] @ b[:-1, ::2]"),
    "short folds": product("amax(y, 2).T @ b", y="f16[k, m, 8]", b=TYPES["b"]),
    "two outputs": product({"y": "a @ b", "positive": "a @ b > 0"}),
    "nibbles": product("a @ f16((i32(w[:, iota(k) // 2]) >> (i32(iota(k)) % 2 * 4) & 15) - 8).T"),
    "gathered rows": product("a[rows] @ b", [{"m": 9, "k": 32, "n": 24, "r": 40}], rows="i32[r]", **TYPES),
    "a matrix for each group": product("tabulate(lambda i, j: dot(a[i], e[i // 20, j]), m, n)",
                                       [at | {"g": 4} for at in SIDES], ["mma", ""], a="f16[m, k]", e="f16[g, n, k]"),
    "perceptron": product("gelu(a @ b + scale) @ b.T", kernels=["chained"]),
    "batch last": product("einsum('ikc,jkc->ijc', x, y)", [{"m": 70, "k": 24, "c": 9}], PACKED,
                          x="f16[m, k, c]", y="f16[m, k, c]"),
    "rows past the end": product("tabulate(lambda i, t: (a[i, t] if keep[i] else 0) if i < m else 0, m + 9, k) @ b",
                                 keep="bool[m]", **TYPES),
    "rows of any length": product("a @ b", [{"m": 13, "k": 32, "n": n} for n in (44, 42, 41)]),
    "normalised": product("rms_norm(a, a[0], 1e-3) @ b", kernels=["", "mma"]),
    "heads": product("einsum('bhsd,hdo->bso', x, y)", [{"b": 2, "h": 3, "s": 20, "d": 16, "o": 24}],
                     x="bf16[b, h, s, d]", y="bf16[h, d, o]"),
    "odd sizes": product("a @ b", [{"m": 257, "k": 19, "n": 259}], ["a_padded", "b_padded", "mma"]),
    "odd bytes": product("i32(u) @ i32(w).T", [{"m": 256, "k": 21, "n": 257}], ["u_padded", "w_padded", "mma"]),
    "part of each row": product("a[:, :17] @ a[:, :17].T", [{"m": 20, "k": 24}, {"m": 256, "k": 21}]),
    "odd fp8": product("e @ g.T", [{"m": 256, "k": 21, "n": 256}], ["e_padded", "g_padded", "mma"]),
    "fp8 conv": product("conv(x, f)", PICTURES, PACKED, x="f8e4m3[b, c, w]", f="f8e4m3[o, c, 3]"),
    "odd gram": product("c.T @ c + c[0]", [{"m": 257, "k": 9}]),
    "scaled words": product("j = iota(k)\nfields = i32(q[:, j // 8] >> u32(j % 8 * 4) & 15) - 8\n"
                            "a @ f16(f32(fields) * f32(s[:, j // 32])).T", [at | {"c": 130, "g": 33} for at in SIDES],
                            q="u32[n, c]", s="f16[n, g]", a=TYPES["a"]),
    "long row maxima": product("amax(relu(f32(a) @ f32(b) + f32(scale)), 1)", LONG, ["chained"]),
    "long logsumexp": product("logsumexp(f32(a) @ f32(w).T * 0.01)", LONG, ["chained"]),
    "conv": product("conv(x, f, stride=2, padding=1)", PICTURES, PACKED, x="f16[b, c, h, w]", f="f16[o, c, 3, 3]"),
    "channels last": product("conv(x.transpose(0, 3, 1, 2), f.transpose(0, 3, 1, 2), padding=2, dilation=2)", PICTURES,
                             x="bf16[b, h, w, c]", f="bf16[o, 3, 3, c]"),
    "three channels": product("conv(tf32(x * 2), tf32(f), padding=2)", PICTURES, PACKED,
                              x="f32[b, 3, w]", f="f32[o, 3, 5]"),
    "byte conv": product("conv(i32(x), i32(f), padding=1)", PICTURES, PACKED, x="u8[b, c, h, w]", f="i8[o, c, 3, 3]"),
    "transposed conv": product("conv_transpose(x, f, stride=2, padding=1)", PICTURES, [*PACKED, ""],
                               x="f16[b, c, h, w]", f="f16[c, o, 4, 4]"),
    "uneven phases": product("relu(conv_transpose(x, f, stride=(2, 3), padding=(1, 4), output_padding=1))", PICTURES,
                             [*PACKED, ""], x="f16[b, c, h, w]", f="f16[c, o, 3, 5]"),
    "grouped conv": product("relu(conv(x, f, padding=1, groups=2))", PICTURES, PACKED,
                            x="f16[b, 32, h, w]", f="f16[24, 16, 3, 3]"),
    "any groups": product("conv(x, f, groups=2)", PICTURES, [*PACKED, ""], x="f16[b, 2 * c, w]", f="f16[2 * o, c, 3]"),
    "plain conv": product("conv(x, f, padding=1)", PICTURES, ["tiled"], x="f32[b, c, h, w]", f="f32[o, c, 3, 3]"),
    "plain few rows": product("relu(x @ y)", [{"k": 1040, "n": 2048}, {"k": 19, "n": 21}], ["tiled", "finish"],
                              x="f32[12, k]", y="f32[k, n]"),
    "pointwise": product("conv(x, f)", PICTURES, x="bf16[b, c, h, w]", f="bf16[o, c, 1, 1]"),
    "two convs": product("conv(relu(conv(x, f)), f.swapaxes(0, 1))", PICTURES, ["", "", "", "mma", "", "mma"],
                         x="f16[b, c, h, w]", f="f16[o, c, 3, 3]"),
    "causal": masked("j <= i"),
    "last rows": masked("j < i + (t - s + 1)", d=80),
    "sinks and a window": masked("(j < 2) | (abs(i - j) < 9)", "30 * tanh(z / 30)"),
    "threshold": attention("z = f32(i32(q) @ i32(k).mT) / 41\nf16(softmax(where(z >= 1, z, -9))) @ v", "i8",
                           v="f16[b, t, 32]"),
    "blocks": masked("i // 40 == j // 70"),
    "padded": masked("j < lengths[:, None, None] * 20 + 1", lengths="i64[b]"),
    "biased": masked("~(j > i)", "z + f32(bias)", bias="f16[s, t]", cases=[*LENGTHS, EVEN_KEYS]),
    "masked by data": masked("keep | (j == 0)", d=128, keep="bool[b, s, t]", cases=[EVEN_KEYS, *LENGTHS]),
    "relative": attention(SCORES + "f16(softmax(tabulate(lambda n: tabulate(lambda r: tabulate(lambda c: "
                          "z[n, r, c] + table[r - c] if c <= r else -inf, t), s), b))) @ v", table="f32[s]"),
    "all in halves": attention("softmax((q * 0.2) @ k.mT) @ v", "bf16"),
    "three wide": product("softmax(q @ q.T) @ v", [{"n": 33}], ["", "mma"], q="f16[n, 3]", v="f16[n, n]"),
    "floats": attention(SCORES + WEIGHTS + "p @ v", "f32", 24, 40),
    "unrounded weights": attention(SCORES + WEIGHTS + "p @ f32(v)"),
    "tf32": attention("tf32(softmax(tf32(q) @ tf32(k).mT * 0.2)) @ tf32(v)", "f32"),
    "byte scores": attention("f16(softmax(f32(q @ k.mT) * 0.01)) @ v", "i8", v="f16[b, t, 32]"),
    "sigmoid": attention(SCORES + "f16(where(j <= i, sigmoid(z), 0)) @ v"),
    "wide": attention(SCORES + "f16(softmax(z)) @ v", d=256, cases=[{"b": 1, "s": 20, "t": 70}]),
    "any head": attention(SCORES + "f16(softmax(z)) @ v", d="d",
                          cases=[{"b": 1, "s": 20, "t": 70, "d": d} for d in (72, 40, 13, 264)]),
    "grouped": attention("heads = iota(4) // 2\nf16(softmax(f32(q) @ f32(k[:, heads]).mT * 0.2)) @ v[:, heads]",
                         **GROUPED),
    "grouped decoding": attention("h = iota(4) // 2\nf16(softmax(f32(q) @ f32(k[:, h]).mT * 0.2)) @ v[:, h]",
                                  **GROUPED | {"q": "f16[b, 4, 1, 32]"}),
    "warps split keys": masked("j % 500 >= 20 * i", "z + f32(bias)", d=64, bias="f16[s, t]", cases=FEW_ROWS,
                               kernels=["few_rows", "finish"]),
    "quantised cache": attention("f16(softmax(f32(q) @ f32(k).mT * 0.02)) @ f16(f32(v) * scale[:, :, None])", d=64,
                                 k="i8[b, t, 64]", v="i8[b, t, 64]", scale="f32[b, t]", cases=[*FEW_ROWS, LENGTHS[0]],
                                 kernels=["few_rows", "finish"]),
    "few rows of floats": attention(SCORES + "softmax(z) @ v", "f32", 64, cases=FEW_ROWS,
                                    kernels=["few_rows", "finish"]),
    "few row maxima": attention(SCORES + "argmax(z, -1)", d=64, cases=FEW_ROWS[::-1], kernels=["few_rows", "finish"]),
    "paged": attention("f16(softmax(f32(q) @ f32(k[at]).mT * 0.2)) @ v[at]", k="f16[5, 32]", v="f16[5, 32]",
                       at="u8[b, t]"),
    "dropout": attention(SCORES + "f16(where(keep, softmax(z) / 0.9, 0)) @ v", keep="bool[b, s, t]",
                         cases=[EVEN_KEYS, *LENGTHS]),
    "dropout by a factor": attention(SCORES + "f16(softmax(z) * f32(keep) * 1.1) @ v", keep="bool[s, t]",
                                     cases=[EVEN_KEYS, *LENGTHS]),
    "squared scores": attention(SCORES + "f16(where(j <= i, relu(z) ** 2, 0) / f32(t)) @ v"),
    "rotated": attention("turn = lambda x: concatenate([-x[:, :, 16:], x[:, :, :16]], -1)\n"
                         "f16(softmax(f32(turn(q)) @ f32(turn(k)).mT * 0.2)) @ v", kernels=["", "", "chained"]),
    "heads moved last": attention(SCORES + "(f16(softmax(z)) @ v).transpose(1, 0, 2)"),
    "many matrices": masked("j <= i", cases=[{"b": 11, "s": 70, "t": 70}]),
    "fp8 weights": attention("f8e4m3(relu(q @ k.mT)) @ v", "f8e4m3", 64),
    "shared keys": attention("i = iota(s)[:, None]\nz = f32(q) @ f32(k).mT[:, None] * 0.2\n"
                             "f16(softmax(where(iota(t) <= i, z, -inf))) @ v[:, None]", q="f16[b, 3, s, 32]"),
    "heads inside": attention("einsum('bhst,bthd->bshd', f16(softmax(einsum('bshd,bthd->bhst', f32(q), f32(k)))), v)",
                              q="f16[b, s, 2, 32]", k="f16[b, t, 2, 32]", v="f16[b, t, 2, 32]"),
    "with its logsumexp": attention({"out": SCORES + "f16(softmax(z)) @ v", "sums": SCORES + "logsumexp(z)"},
                                    kernels=["chained"] * 2),
    "a layer": attention("y = q @ w\nq + f16(softmax(f32(y) @ f32(k @ w).mT * 0.01)) @ v @ w", w="f16[32, 32]",
                         kernels=["mma", "mma", "chained", "mma"]),
    "after a lookup": attention("x = v[:, ids] @ w\nsoftmax(where(iota(s) <= iota(s)[:, None], x @ x.mT, -inf)) @ x",
                                w="f16[32, 32]", ids="i32[s]", kernels=["mma", "chained"]),
    "nearest": attention(SCORES + "argmax(z - sum(f32(k) ** 2, -1)[:, None], -1)", kernels=["", "chained"]),
    "gated perceptron": attention("(silu(q @ k.mT) * (q @ v.mT)) @ k"),
    "gradient of keys": attention(SCORES + WEIGHTS + "f16((f32(q) @ f32(v).mT) * p).mT @ q", kernels=["chained"] * 3),
}
# fmt: on

if __name__ == "__main__":
    failed = 0
    for name in sys.argv[1:] or VARIANTS:
        try:
            VARIANTS[name].check()
            print(f"ok      {name}", flush=True)
        except Exception as error:
            failed += 1
            print(f"FAILED  {name}: {type(error).__name__}: {error}", flush=True)
    sys.exit(failed > 0)
