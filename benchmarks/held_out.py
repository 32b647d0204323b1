"""Kernels that were written after the schedules, each beside the time that its inputs and outputs take to move once.

They show what a user's own kernel gets. So when a rule is written with one in view, put a new kernel in its place.
"""

# ruff: noqa: C408, E501

from full_size import K, M, below, copying, offsets, row
from workloads import scatter_add

NORMED = "d = f32(x) - f32(x).mean(-1, keepdims=True)\nz = d * rsqrt((d * d).mean(-1, keepdims=True) + 1e-6)\n"
LSTM = "i, f, g, o = f32(gates[:, 0]), f32(gates[:, 1]), f32(gates[:, 2]), f32(gates[:, 3])\nc2 = sigmoid(f) * cell + sigmoid(i) * tanh(g)\n"
SIGN = "u = 0.9 * m + 0.1 * g\n"
MERGE = "w = exp(lse - lse.max(1, keepdims=True))\nf16((f32(o) * w[..., None]).sum(1) / w.sum(1)[..., None])"
BLOCKS = "v = f32(x).reshape(r, c // 32, 32)\nscale = amax(abs(v), -1, True) / 127\n"
RESPONSE = "g = sqrt((f32(x) ** 2).sum((1, 2), keepdims=True))\nf16(f32(x) * (g / (g.mean(-1, keepdims=True) + 1e-6)) + f32(x))"
VARIATION = "np.sum(abs(x[:, :, 1:] - x[:, :, :-1])) + np.sum(abs(x[..., 1:] - x[..., :-1]))"
ADVECT = "back, ahead = q - np.roll(q, 1, 1), np.roll(q, -1, 1) - q\nq - 0.1 * u * where(u > 0, back, ahead)"
WATER = "ddx = lambda a: a[1:-1, 2:] - a[1:-1, :-2]\nddy = lambda a: a[2:, 1:-1] - a[:-2, 1:-1]\ndepth[1:-1, 1:-1] - 0.05 * (ddx(depth * u) + ddy(depth * v))"
CROSS = "tabulate(lambda i, k: a[i, (k + 1) % 3] * z[i, (k + 2) % 3] - a[i, (k + 2) % 3] * z[i, (k + 1) % 3], n, 3)"
NHWC, NCHW = "f16[b, h, w, c]", "f32[b, c, h, w]"

HELD_OUT = [
    # Transformers
    row("modulated_norm", NORMED + "bf16(z * (1 + f32(scale)[:, None]) + f32(shift)[:, None])", copying(16, 4097, 1152, 4), dict(b=16, s=4097, c=1152), x="bf16[b, s, c]", scale="bf16[b, c]", shift="bf16[b, c]"),
    row("lstm_cell", {"cell2": LSTM + "c2", "hidden": LSTM + "f16(sigmoid(o) * tanh(c2))"}, copying(16001, 1500, 18), dict(b=16001, c=1500), gates="f16[b, 4, c]", cell="f32[b, c]"),
    row("lion_step", {"p2": SIGN + "p - 1e-4 * (f32(u > 0) - f32(u < 0))", "m2": "0.99 * m + 0.01 * g"}, copying(5003, 7001, 20), dict(r=5003, c=7001), p="f32[r, c]", g="f32[r, c]", m="f32[r, c]"),
    row("capped_log_softmax", "z = 30 * tanh(f32(x) / 30)\nd = z - z.max(-1, keepdims=True)\nd - log(exp(d).sum(-1, keepdims=True))", copying(2048, 32003, 6), dict(r=2048, v=32003), x="bf16[r, v]"),
    row("merge_splits", MERGE, copying(64 * K, 8 * (128 * 2 + 4) + 256), dict(n=64 * K, parts=8, d=128), o="f16[n, parts, d]", lse="f32[n, parts]"),
    row("block_quantise", {"q": BLOCKS + "i8(round(v / scale))", "scales": BLOCKS + "f16(scale)"}, copying(14336, 4096, 3.0625), dict(r=14336, c=4096), x="f16[r, c]"),
    row("weight_norm", "g[:, None] * v / sqrt((v * v).sum(1, keepdims=True))", copying(11001, 4609, 8), dict(r=11001, c=4609), v="f32[r, c]", g="f32[r]"),
    row("factored_moments", {"rows": "(g * g).mean(1)", "columns": "(g * g).mean(0)"}, copying(8191, 12288, 4), dict(r=8191, c=12288), g="f32[r, c]"),
    row("token_shift", "f16(f32(x[:, 1:]) * mix + f32(x[:, :-1]) * (1 - mix))", copying(24, 2049, 2560, 4), dict(b=24, s=2049, c=2560), x="f16[b, s, c]", mix="f32[c]"),
    row("merge_heads", "f16(f32(x.transpose(0, 2, 1, 3)) * sigmoid(f32(gate)))", copying(8, 24, 3001, 80, 6), dict(b=8, heads=24, s=3001, d=80), x="f16[b, heads, s, d]", gate="f16[b, s, heads, d]"),
    # Vision
    row("response_norm", RESPONSE, copying(256, 28, 28, 768, 4), dict(b=256, h=28, w=28, c=768), x=NHWC),
    row("channel_shuffle", "x.transpose(0, 2, 1, 3, 4)", copying(256, 4, 58, 29, 29, 8), dict(b=256, g=4, c=58, h=29, w=29), x="f32[b, g, c, h, w]"),
    row("leaky_channels", "where(x > 0, x, x * slope[:, None, None])", copying(64, 96, 111, 111, 8), dict(b=64, c=96, h=111, w=111), x=NCHW, slope="f32[c]"),
    row("total_variation", VARIATION, copying(32, 3, 1023, 1025, 4), dict(b=32, c=3, h=1023, w=1025), x=NCHW),
    row("spatial_gate", "x * sigmoid(x.mean(1, keepdims=True) + x.max(1, keepdims=True))", copying(64, 128, 75, 75, 8), dict(b=64, c=128, h=75, w=75), x=NCHW),
    row("segment_labels", "u8(argmax(x, 1))", copying(16, 769, 769, 21 * 4 + 1), dict(b=16, c=21, h=769, w=769), x=NCHW),
    row("alpha_blend", "a = f32(top[..., 3:]) / 255\nu8(f32(top[..., :3]) * a + f32(under) * (1 - a))", copying(16, 1080, 1920, 10), dict(b=16, h=1080, w=1920), top="u8[b, h, w, 4]", under="u8[b, h, w, 3]"),
    row("dice_score", "2 * (p * f32(t)).sum((2, 3)) / (p.sum((2, 3)) + f32(t).sum((2, 3)) + 1)", copying(32, 9, 511, 511, 5), dict(b=32, c=9, h=511, w=511), p=NCHW, t="u8[b, c, h, w]"),
    row("local_peaks", "x == max_pool(x, 5, stride=1, padding=2)", copying(32, 80, 160, 160, 5), dict(b=32, c=80, h=160, w=160), x=NCHW),
    row("frame_change", "f32(abs(i32(x[1:]) - i32(x[:-1]))).mean((1, 2))", copying(121, 1080, 1922, 1), dict(t=121, h=1080, w=1922), x="u8[t, h, w]"),
    # Sparse and ragged data
    row("ragged_peak", "tabulate(lambda i: reduce(lambda a, z: max(a, z), -inf, x[ends[i] : ends[i + 1]]), m - 1)", copying(M, 50 * 4 + 8), dict(m=M + 1, stored=101 * M), {"ends": offsets(M, 100)}, x="f32[stored]", ends="i32[m]"),
    row("permute_tokens", "bf16(f32(x[order]) * weight[:, None])", copying(65537, 2048, 4), dict(n=65537, rows=256 * K, d=2048), {"order": below(256 * K)}, x="bf16[rows, d]", order="i32[n]", weight="f32[n]"),
    row("weighted_counts", scatter_add("full(100, 0.0)[ids]", "x"), copying(48 * M + 1, 8), dict(n=48 * M + 1), {"ids": below(100)}, x="f32[n]", ids="i32[n]"),
    row("pair_distances", "sqrt(((table[left] - table[right]) ** 2).sum(-1))", copying(M, 2 * 48 * 4 + 12), dict(n=M, rows=8 * M, d=48), {"left": below(8 * M), "right": lambda: below(8 * M)()[::-1]}, table="f32[rows, d]", left="i32[n]", right="i32[n]"),
    row("token_positions", "where(keep, cumsum(i32(keep), 1) - 1, 0)", copying(32 * K, 2047, 5), dict(b=32 * K, s=2047), keep="bool[b, s]"),
    # Simulation
    row("upwind_step", ADVECT, copying(301, 515, 333, 12), dict(d=301, h=515, w=333), q="f32[d, h, w]", u="f32[d, h, w]"),
    row("shallow_water", WATER, copying(6003, 7001, 16), dict(h=6003, w=7001), depth="f32[h, w]", u="f32[h, w]", v="f32[h, w]"),
    row("cross_products", CROSS, copying(16 * M + 1, 36), dict(n=16 * M + 1), a="f32[n, 3]", z="f32[n, 3]"),
    row("gradient_step", {"x2": "x + step * p", "r2": "r - step * ap", "norm": "np.sum((r - step * ap) ** 2)"}, copying(20 * M + 7, 48), dict(n=20 * M + 7), x="f64[n]", r="f64[n]", p="f64[n]", ap="f64[n]", step="f64"),
    row("path_payoff", "max(exp(cumsum(0.01 * z, 1)).mean(1) - 1, 0.0)", copying(500_001, 252, 4), dict(n=500_001, steps=252), z="f32[n, steps]"),
]  # fmt: skip
