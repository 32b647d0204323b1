"""Kernels of several fields, each beside the time that its inputs and outputs take to move once."""

# ruff: noqa: C408, E501

import numpy as np
from full_size import K, M, below, copying, offsets, row
from workloads import scatter_add


def sorted_ids(groups: int, count: int) -> object:
    return lambda: np.sort(np.random.default_rng(0).integers(0, groups, count))


def neighbours(count: int, reach: int) -> object:
    """Indices near their own place, as a mesh that is numbered well has."""
    return lambda: (np.arange(8 * M) // 7 + np.random.default_rng(0).integers(-reach, reach, 8 * M)) % count


ROTARY = "a, z = f32(x[..., : d // 2]), f32(x[..., d // 2 :])\nco, si = cosines[:, None], sines[:, None]\nbf16(np.concatenate([a * co - z * si, z * co + a * si], -1))"
GROUP_NORM = "v = f32(x).reshape(b, 32, c // 32, h, w)\nd = v - v.mean((2, 3, 4), keepdims=True)\nf16(silu((d * rsqrt((d * d).mean((2, 3, 4), keepdims=True) + 1e-5)).reshape(b, c, h, w) * g[:, None, None]))"
MOMENTS = "m2 = 0.9 * m + 0.1 * f32(g)\nv2 = 0.999 * v + 0.001 * f32(g) ** 2\n"
ROW_SCALE = "scale = amax(abs(f32(x)), -1, True) / 448\n"
BILINEAR = (
    "at = lambda i, n: clip((f32(i) + 0.5) / 2 - 0.5, 0.0, f32(n - 1))\n"
    "mix = lambda f, p, n: f(i64(p)) * (1 - p + floor(p)) + f(min(i64(p) + 1, n - 1)) * (p - floor(p))\n"
    "tabulate(lambda s, k, i, j: mix(lambda u: mix(lambda v: x[s, k, u, v], at(j, w), w), at(i, h), h), b, c, 2 * h, 2 * w)"
)
WAVE = "side = lambda axis: (4 / 3) * (np.roll(u, 1, axis) + np.roll(u, -1, axis)) - (np.roll(u, 2, axis) + np.roll(u, -2, axis)) / 12\n2 * u - old + speed * (side(0) + side(1) + side(2) - 7.5 * u)"
BOLTZMANN = (
    "ex, ey = [0, 1, 0, -1, 0, 1, -1, -1, 1], [0, 0, 1, 0, -1, 1, 1, -1, -1]\nweight = f32([16, 4, 4, 4, 4, 1, 1, 1, 1]) / 36\n"
    "g = tabulate(lambda q, i, j: f[q, (i - i64(ey[q])) % h, (j - i64(ex[q])) % w], 9, h, w)\n"
    "cx, cy = f32(ex)[:, None, None], f32(ey)[:, None, None]\nrho = g.sum(0)\nux, uy = (g * cx).sum(0) / rho, (g * cy).sum(0) / rho\ncu = 3 * (cx * ux + cy * uy)\n"
    "g + 1.2 * (weight[:, None, None] * rho * (1 + cu + cu * cu / 2 - 1.5 * (ux * ux + uy * uy)) - g)"
)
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

EVERYDAY = [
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
    row("rotary_halves", ROTARY, copying(4, 4099, 40, 128, 4), dict(b=4, s=4099, heads=40, d=128), x="bf16[b, s, heads, d]", cosines="f32[s, d // 2]", sines="f32[s, d // 2]"),
    row("head_norm", "bf16(f32(x) * rsqrt(np.mean(f32(x) ** 2, -1, keepdims=True) + 1e-6) * f32(g))", copying(8, 2047, 56, 96, 4), dict(b=8, s=2047, heads=56, d=96), x="bf16[b, s, heads, d]", g="bf16[d]"),
    row("masked_softmax", "f16(softmax(where(keep[:, None, None, :], f32(x) * 0.125, -inf)))", copying(24, 12, 577, 577, 4), dict(b=24, heads=12, s=577, t=577), x="f16[b, heads, s, t]", keep="bool[b, t]"),
    row("softmax_backward", "p * (dy - (p * dy).sum(-1, keepdims=True))", copying(16, 16, 511, 511, 12), dict(b=16, heads=16, s=511, t=511), p="f32[b, heads, s, t]", dy="f32[b, heads, s, t]"),
    row("split_heads", "x.transpose(2, 0, 3, 1, 4)", copying(16, 1500, 3, 20, 64, 4), dict(b=16, s=1500, heads=20, d=64), x="f16[b, s, 3, heads, d]"),
    row("loss_gradient", "bf16(softmax(f32(z)) - f32(iota(v) == t[:, None]))", copying(4096, 50257, 4), dict(r=4096, v=50257), z="bf16[r, v]", t="i64[r]"),
    row("adam_step", {"p2": MOMENTS + "p - 1e-3 * (m2 / (sqrt(v2) + 1e-8) + 0.01 * p)", "m2": MOMENTS + "m2", "v2": MOMENTS + "v2"}, copying(4097, 11007, 26), dict(r=4097, c=11007), p="f32[r, c]", g="bf16[r, c]", m="f32[r, c]", v="f32[r, c]"),
    row("token_quantise", {"q": ROW_SCALE + "f8e4m3(f32(x) / scale)", "scales": ROW_SCALE + "scale"}, copying(4, 4096, 7168, 3), dict(b=4, s=4096, d=7168), x="bf16[b, s, d]"),
    row("router_top_2", {"weights": "top_k(softmax(x), 2)[0]", "experts": "top_k(softmax(x), 2)[1]"}, copying(M, 60 * 4 + 24), dict(n=M, e=60), x="f32[n, e]"),
    row("bias_gradient", "np.sum(f32(dy), (0, 1))", copying(33, 1023, 3072, 2), dict(b=33, s=1023, d=3072), dy="bf16[b, s, d]"),
    row("greedy_token", "argmax(f32(z) / heat[:, None], -1)", copying(1024, 151936, 2), dict(b=1024, v=151936), z="bf16[b, v]", heat="f32[b]"),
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
    row("group_norm_silu", GROUP_NORM, copying(32, 320, 96, 96, 4), dict(b=32, c=320, h=96, w=96), x="f16[b, c, h, w]", g="f32[c]"),
    row("batch_moments", {"means": "x.mean((0, 2, 3))", "variances": "x.var((0, 2, 3))"}, copying(128, 256, 55, 55, 4), dict(b=128, c=256, h=55, w=55), x=NCHW),
    row("global_pool", "f16(f32(x).mean((1, 2)))", copying(1024, 50, 2048, 2), dict(b=1024, h=7, w=7, c=2048), x=NHWC),
    row("pixel_shuffle", "x.transpose(0, 1, 4, 2, 5, 3)", copying(8, 16, 4, 540, 480, 4), dict(b=8, c=16, h=540, w=480), x="f16[b, c, 2, 2, h, w]"),
    row("bilinear_double", BILINEAR, copying(16, 64, 127, 127, 20), dict(b=16, c=64, h=127, w=127), x=NCHW),
    row("stem_pool", "max_pool(relu(x), 3, stride=2, padding=1)", copying(128, 64, 112, 112, 5), dict(b=128, c=64, h=112, w=112), x=NCHW),
    row("depthwise_last", "tabulate(lambda s, i, j, k: f16(sum(sum(tabulate(lambda u, v: f32(get_or(x, 0, s, i + u - 1, j + v - 1, k)) * f32(f[u, v, k]), 3, 3)))), b, h, w, c)", copying(256, 56, 56, 144, 4), dict(b=256, h=56, w=56, c=144), x=NHWC, f="f16[3, 3, c]"),
    row("to_grey", "u8(f32(x) @ f32([0.299, 0.587, 0.114]))", copying(48, 1080, 1921, 4), dict(b=48, h=1080, w=1921), x="u8[b, h, w, 3]"),
    row("integral_image", "x.cumsum(1).cumsum(2)", copying(24, 1081, 1920, 8), dict(b=24, h=1081, w=1920), x="f32[b, h, w]"),
    row("channel_softmax", "e = exp(x - x.max(1, keepdims=True))\ne / e.sum(1, keepdims=True)", copying(16, 19, 513, 513, 8), dict(b=16, c=19, h=513, w=513), x=NCHW),
    # Sparse and ragged data
    row("ragged_peak", "tabulate(lambda i: reduce(lambda a, z: max(a, z), -inf, x[ends[i] : ends[i + 1]]), m - 1)", copying(M, 50 * 4 + 8), dict(m=M + 1, stored=101 * M), {"ends": offsets(M, 100)}, x="f32[stored]", ends="i32[m]"),
    row("permute_tokens", "bf16(f32(x[order]) * weight[:, None])", copying(65537, 2048, 4), dict(n=65537, rows=256 * K, d=2048), {"order": below(256 * K)}, x="bf16[rows, d]", order="i32[n]", weight="f32[n]"),
    row("weighted_counts", scatter_add("full(100, 0.0)[ids]", "x"), copying(48 * M + 1, 8), dict(n=48 * M + 1), {"ids": below(100)}, x="f32[n]", ids="i32[n]"),
    row("pair_distances", "sqrt(((table[left] - table[right]) ** 2).sum(-1))", copying(M, 2 * 48 * 4 + 12), dict(n=M, rows=8 * M, d=48), {"left": below(8 * M), "right": lambda: below(8 * M)()[::-1]}, table="f32[rows, d]", left="i32[n]", right="i32[n]"),
    row("token_positions", "where(keep, cumsum(i32(keep), 1) - 1, 0)", copying(32 * K, 2047, 5), dict(b=32 * K, s=2047), keep="bool[b, s]"),
    row("csr_matvec", "tabulate(lambda i: dot(values[ends[i] : ends[i + 1]], x[columns[ends[i] : ends[i + 1]]]), m - 1)", copying(2 * M, 20 * 8 + 12), dict(m=2 * M + 1, stored=41 * M, n=2 * M), {"ends": offsets(2 * M, 40), "columns": neighbours(2 * M, 500)}, values="f32[stored]", columns="i32[stored]", ends="i32[m]", x="f32[n]"),
    row("embedding_bag", "f32(table[ids]).mean(1)", copying(64 * K, 26 * 96 * 2 + 26 * 4 + 96 * 4), dict(n=64 * K, bag=26, rows=8 * M, d=96), {"ids": below(8 * M)}, table="f16[rows, d]", ids="i32[n, bag]"),
    row("segment_sum", scatter_add("full(groups, 0.0)[ids]", "x"), copying(16 * M, 8), dict(n=16 * M, groups=100_000), {"ids": sorted_ids(6250, M)}, x="f32[n]", ids="i32[n]", groups="i32"),
    row("padded_mean", "(f32(x) * f32(iota(s) < lengths[:, None])[..., None]).sum(1) / f32(lengths)[:, None]", copying(512, 383, 768, 2), dict(b=512, s=383, d=768), {"lengths": below(383)}, x="f16[b, s, d]", lengths="i64[b]"),
    row("paged_gather", "cache[pages].transpose(0, 3, 1, 2, 4)", copying(32, 257, 16, 8, 128, 4), dict(b=32, p=257, total=16 * K, slots=16, heads=8, d=128), {"pages": below(16 * K)}, cache="bf16[total, slots, heads, d]", pages="i32[b, p]"),
    # Simulation
    row("upwind_step", ADVECT, copying(301, 515, 333, 12), dict(d=301, h=515, w=333), q="f32[d, h, w]", u="f32[d, h, w]"),
    row("shallow_water", WATER, copying(6003, 7001, 16), dict(h=6003, w=7001), depth="f32[h, w]", u="f32[h, w]", v="f32[h, w]"),
    row("cross_products", CROSS, copying(16 * M + 1, 36), dict(n=16 * M + 1), a="f32[n, 3]", z="f32[n, 3]"),
    row("gradient_step", {"x2": "x + step * p", "r2": "r - step * ap", "norm": "np.sum((r - step * ap) ** 2)"}, copying(20 * M + 7, 48), dict(n=20 * M + 7), x="f64[n]", r="f64[n]", p="f64[n]", ap="f64[n]", step="f64"),
    row("path_payoff", "max(exp(cumsum(0.01 * z, 1)).mean(1) - 1, 0.0)", copying(500_001, 252, 4), dict(n=500_001, steps=252), z="f32[n, steps]"),
    row("periodic_wave", WAVE, copying(401, 403, 405, 16), dict(d=401, h=403, w=405), u="f32[d, h, w]", old="f32[d, h, w]", speed="f32[d, h, w]"),
    row("lattice_boltzmann", BOLTZMANN, copying(9, 2049, 4097, 8), dict(h=2049, w=4097), f="f32[9, h, w]"),
    row("jacobi_residual", "r = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1] - f[1:-1, 1:-1]\nsqrt(np.sum(r * r))", copying(6001, 6001, 16), dict(h=6001, w=6001), u="f64[h, w]", f="f64[h, w]"),
    row("element_forces", "einsum('nij,nj->ni', stress, normal)", copying(8 * M + 3, 15, 4), dict(n=8 * M + 3), stress="f32[n, 3, 3]", normal="f32[n, 3]"),
]  # fmt: skip
