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
NHWC, NCHW = "f16[b, h, w, c]", "f32[b, c, h, w]"

EVERYDAY = [
    # Transformers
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
    row("csr_matvec", "tabulate(lambda i: dot(values[ends[i] : ends[i + 1]], x[columns[ends[i] : ends[i + 1]]]), m - 1)", copying(2 * M, 20 * 8 + 12), dict(m=2 * M + 1, stored=41 * M, n=2 * M), {"ends": offsets(2 * M, 40), "columns": neighbours(2 * M, 500)}, values="f32[stored]", columns="i32[stored]", ends="i32[m]", x="f32[n]"),
    row("embedding_bag", "f32(table[ids]).mean(1)", copying(64 * K, 26 * 96 * 2 + 26 * 4 + 96 * 4), dict(n=64 * K, bag=26, rows=8 * M, d=96), {"ids": below(8 * M)}, table="f16[rows, d]", ids="i32[n, bag]"),
    row("segment_sum", scatter_add("full(groups, 0.0)[ids]", "x"), copying(16 * M, 8), dict(n=16 * M, groups=100_000), {"ids": sorted_ids(6250, M)}, x="f32[n]", ids="i32[n]", groups="i32"),
    row("padded_mean", "(f32(x) * f32(iota(s) < lengths[:, None])[..., None]).sum(1) / f32(lengths)[:, None]", copying(512, 383, 768, 2), dict(b=512, s=383, d=768), {"lengths": below(383)}, x="f16[b, s, d]", lengths="i64[b]"),
    row("paged_gather", "cache[pages].transpose(0, 3, 1, 2, 4)", copying(32, 257, 16, 8, 128, 4), dict(b=32, p=257, total=16 * K, slots=16, heads=8, d=128), {"pages": below(16 * K)}, cache="bf16[total, slots, heads, d]", pages="i32[b, p]"),
    # Simulation
    row("periodic_wave", WAVE, copying(401, 403, 405, 16), dict(d=401, h=403, w=405), u="f32[d, h, w]", old="f32[d, h, w]", speed="f32[d, h, w]"),
    row("lattice_boltzmann", BOLTZMANN, copying(9, 2049, 4097, 8), dict(h=2049, w=4097), f="f32[9, h, w]"),
    row("jacobi_residual", "r = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1] - f[1:-1, 1:-1]\nsqrt(np.sum(r * r))", copying(6001, 6001, 16), dict(h=6001, w=6001), u="f64[h, w]", f="f64[h, w]"),
    row("element_forces", "einsum('nij,nj->ni', stress, normal)", copying(8 * M + 3, 15, 4), dict(n=8 * M + 3), stress="f32[n, 3, 3]", normal="f32[n, 3]"),
]  # fmt: skip
