"""Kernels that were written after the schedules, each beside the time that its inputs and outputs take to move once.

They show what a user's own kernel gets. So when a rule is written with one in view, put a new kernel in its place.
"""

# ruff: noqa: C408, E501

import numpy as np
from everyday import NCHW, NHWC, neighbours, sorted_ids
from full_size import M, below, copying, offsets, row
from workloads import scatter_add

ADDED = "v = f32(x) * f32(gain) + f32(res)\n"
SCALED = "y = rms_norm(f32(x), g, 1e-6)\nscale = amax(abs(y), -1, True) / 127\n"
ROTATED = "a, z = f32({0}[..., :32]), f32({0}[..., 32:64])\nf16(np.concatenate([a * co - z * si, z * co + a * si, f32({0}[..., 64:])], -1))"
MOMENTUM = "v2 = 0.9 * v + f32(g) * scale + 1e-4 * p\n"
RATIO = "ratio = exp(new - old)\n"
CENTRED = "d = f32(x) - f32(x).mean((1, 2), keepdims=True)\n"
HUE = "hi, lo = x.max(1), x.min(1)\nnp.stack([(x[:, 1] - x[:, 2]) / (hi - lo + 1e-6), (hi - lo) / (hi + 1e-6), hi], 1)"
STRAIN = "g = einsum('nai,naj->nij', u, shape)\n(g + g.mT) / 2"
LIMITED = "a, z = q[:, 1:-1] - q[:, :-2], q[:, 2:] - q[:, 1:-1]\nq[:, 1:-1] + 0.5 * where(a * z > 0, where(abs(a) < abs(z), a, z), 0.0)"
LAPLACE = "lap = lambda a: a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2] - 4 * a[1:-1, 1:-1]\n"
X = "f32[r, c]"

HELD_OUT = [
    # Transformers
    row("layer_scale_norm", {"sum": ADDED + "bf16(v)", "y": ADDED + "bf16(layer_norm(v, g, z, 1e-6))"}, copying(48, 1370, 1024, 8), dict(b=48, s=1370, d=1024), x="bf16[b, s, d]", res="bf16[b, s, d]", gain="bf16[d]", g="f32[d]", z="f32[d]"),
    row("norm_quantise", {"q": SCALED + "i8(round(y / scale))", "scales": SCALED + "scale[..., 0]"}, copying(7, 3333, 5120, 3), dict(b=7, s=3333, d=5120), x="f16[b, s, d]", g="f32[d]"),
    row("partial_rotary", {"q2": ROTATED.format("q"), "k2": ROTATED.format("k")}, copying(4, 40, 3001, 128, 4), dict(b=4, heads=32, shared=8, s=3001), q="f16[b, heads, s, 128]", k="f16[b, shared, s, 128]", co="f32[s, 32]", si="f32[s, 32]"),
    row("sink_softmax", "top = max(f32(x).max(-1), sink[:, None])[..., None]\ne = exp(f32(x) - top)\nbf16(e / (e.sum(-1, keepdims=True) + exp(sink[:, None, None] - top)))", copying(2, 64, 1000, 1000, 4), dict(b=2, heads=64, s=1000), x="bf16[b, heads, s, s]", sink="f32[heads]"),
    row("momentum_step", {"p2": MOMENTUM + "p - 0.1 * v2", "v2": MOMENTUM + "v2", "half": MOMENTUM + "f16(p - 0.1 * v2)"}, copying(5121, 6007, 20), dict(r=5121, c=6007), p=X, v=X, g="f16[r, c]", scale="f32"),
    row("clipped_policy", RATIO + "-(min(ratio * gain, clip(ratio, 0.8, 1.2) * gain) * f32(keep)).sum(1) / f32(keep.sum(1))", copying(8192, 4095, 13), dict(r=8192, c=4095), new=X, old=X, gain=X, keep="bool[r, c]"),
    row("gather_beams", "cache[:, beams]", copying(12, 40, 16, 301, 64, 4), dict(layers=12, b=40, heads=16, s=301, d=64), {"beams": lambda: np.random.default_rng(0).permutation(40)}, cache="f16[layers, b, heads, s, d]", beams="i64[b]"),
    row("mix_streams", "bf16(einsum('bsij,bsjd->bsid', mix, f32(x)))", copying(4, 2049, 4, 2048, 4), dict(b=4, s=2049, d=2048), mix="f32[b, s, 4, 4]", x="bf16[b, s, 4, d]"),
    row("late_interaction", "where(keep[:, None], f32(x), -inf).max(-1).sum(-1)", copying(30001, 32, 180, 2), dict(n=30001, q=32, s=180), x="f16[n, q, s]", keep="bool[n, s]"),
    row("average_heads", "f32(p).mean(1)", copying(16, 577, 577, 16 * 2 + 4), dict(b=16, heads=16, s=577), p="f16[b, heads, s, s]"),
    # Vision
    row("instance_norm_last", CENTRED + "f16(d * rsqrt((d * d).mean((1, 2), keepdims=True) + 1e-5))", copying(16, 200, 200, 128, 6), dict(b=16, h=200, w=200, c=128), x=NHWC),
    row("guidance", "f16(f32(x[0]) + 7.5 * (f32(x[1]) - f32(x[0])) - noise * sigma[:, None, None, None, None])", copying(4, 16, 21, 90, 160, 10), dict(b=4, c=16, t=21, h=90, w=160), x="f16[2, b, c, t, h, w]", noise="f32[b, c, t, h, w]", sigma="f32[b]"),
    row("blur_pool", "tabulate(lambda s, k, i, j: np.sum(x[s, k, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3] * f), b, c, (h - 1) // 2, (w - 1) // 2)", copying(64, 128, 113, 113, 5), dict(b=64, c=128, h=113, w=113), x=NCHW, f="f32[3, 3]"),
    row("hue_planes", HUE, copying(32, 720, 1280, 24), dict(b=32, h=720, w=1280), x="f32[b, 3, h, w]"),
    row("to_picture", "u8(clip(x.transpose(0, 2, 3, 1) * 127.5 + 128, 0.0, 255.0))", copying(40, 1000, 1000, 15), dict(b=40, h=1000, w=1000), x="f32[b, 3, h, w]"),
    row("erase_boxes", "inside = lambda n, k: (iota(n) >= box[:, k, None]) & (iota(n) < box[:, k + 2, None])\nwhere((inside(h, 0)[:, :, None] & inside(w, 1)[:, None])[:, None], 0.0, x)", copying(300, 3, 299, 299, 8), dict(b=300, c=3, h=299, w=299), x=NCHW, box="i64[b, 4]"),
    row("slope_gradient", {"dx": "where(x > 0, dy, dy * slope[:, None, None])", "dslope": "where(x > 0, 0.0, x * dy).sum((0, 2, 3))"}, copying(128, 64, 56, 57, 12), dict(b=128, c=64, h=56, w=57), x=NCHW, dy=NCHW, slope="f32[c]"),
    row("area_shrink", "u8(f32(x).mean((2, 4)))", copying(64, 270, 480, 3 * 17), dict(b=64, h=270, w=480), x="u8[b, h, 4, w, 4, 3]"),
    row("flow_error", "e = np.linalg.norm(a - z, axis=1)\nnp.sum(e * f32(ok)) / f32(np.sum(ok))", copying(64, 436, 1024, 17), dict(b=64, h=436, w=1024), a="f32[b, 2, h, w]", z="f32[b, 2, h, w]", ok="bool[b, h, w]"),
    row("fuse_scales", "v = relu(gain) / (relu(gain).sum() + 1e-4)\nf16(silu(v[0] * f32(x) + v[1] * f32(np.repeat(np.repeat(top, 2, 1), 2, 2))))", copying(64, 48, 48, 160, 18), dict(b=64, h=48, w=48, c=160), top=NHWC, x="f16[b, 2 * h, 2 * w, c]", gain="f32[2]"),
    # Sparse and ragged data
    row("scatter_messages", scatter_add("full(n, full(d, 0.0))[dst]", "x * weight[:, None]"), copying(64, 4, M + 2 * 100_000), dict(e=M, d=64, n=100_000), {"dst": sorted_ids(100_000, M)}, x="f32[e, d]", weight="f32[e]", dst="i32[e]", n="i32"),
    row("ragged_means", "tabulate(lambda i: f16(mean(f32(x[ends[i] : ends[i + 1]]))), m - 1)", copying(4000, 101, 384, 2), dict(m=4001, stored=410_000, d=384), {"ends": offsets(4000, 200)}, x="f16[stored, d]", ends="i32[m]"),
    row("triple_scores", "abs(nodes[head] + links[kind] - nodes[tail]).sum(-1)", copying(300_000, 2 * 200 * 4), dict(e=300_000, n=4 * M, kinds=237, d=200), {"head": below(4 * M), "tail": lambda: below(4 * M)()[::-1], "kind": below(237)}, nodes="f32[n, d]", links="f32[kinds, d]", head="i32[e]", kind="i32[e]", tail="i32[e]"),
    row("decode_codes", "tabulate(lambda i, k, j: books[k, codes[i, k], j], n, parts, 8)", copying(M + 1, 16, 33), dict(n=M + 1, parts=16), {"codes": below(256)}, books="f32[parts, 256, 8]", codes="u8[n, parts]"),
    row("jagged_diagonals", "(values * x[columns]).sum(0)", copying(4 * M, 7 * 12 + 16), dict(n=4 * M, k=7), {"columns": lambda: neighbours(4 * M, 40)() * 7 % (4 * M)}, values="f64[k, n]", columns="i32[k, n]", x="f64[n]"),
    # Simulation
    row("element_strain", STRAIN, copying(4 * M + 1, 33, 4), dict(n=4 * M + 1), u="f32[n, 4, 3]", shape="f32[n, 4, 3]"),
    row("limited_slopes", LIMITED, copying(5, 2050, 3001, 16), dict(k=5, h=2050, w=3001), q="f64[k, h, w]"),
    row("phase_field", LAPLACE + "mu = u[1:-1, 1:-1] ** 3 - u[1:-1, 1:-1] - 0.5 * lap(u)\nu[2:-2, 2:-2] + 0.01 * lap(mu)", copying(7004, 7004, 8), dict(h=7004, w=7004), u="f32[h, w]"),
    row("spin_gate", "np.stack([(x[:, 0] + x[:, 1]) * 0.70710678, (x[:, 0] - x[:, 1]) * 0.70710678], 1)", copying(4096, 2, 4096, 2, 8), dict(high=4096, low=4096), x="f32[high, 2, low, 2]"),
    row("largest_drop", "(1 - price / map(lambda r: scan(lambda m, v: max(m, v), -inf, r), price)).max(1)", copying(100_001, 1260, 4), dict(n=100_001, days=1260), price="f32[n, days]"),
]  # fmt: skip
