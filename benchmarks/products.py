"""Products, convolutions and attention as models have them, each beside a rate to aim for or the time to move its data.

No rate here was measured. They are round numbers near those that libraries publish for `mma.sync` kernels.
"""

# ruff: noqa: C408, E501

from full_size import M, Row, at_tflops, below, copying, row


def aim(rate: float, *factors: float) -> tuple[str, float]:
    return at_tflops("aim", rate, *factors)


def attention(name: str, text: str, share: float, d: int, s: int = 4096, t: int = 4096, **types: str) -> Row:
    """Of 64 heads. `share` is the part of the scores that the mask keeps."""
    scores = f"z = f32(q) @ f32(k).mT * {d**-0.5:.4}\ni = iota(s)[:, None]\nj = iota(t)\n"
    types = dict(q=f"f16[b, s, {d}]", k=f"f16[b, t, {d}]", v=f"f16[b, t, {d}]") | types
    return row(name, scores + text, aim(300, 4, 64, s, t, d, share), dict(b=64, s=s, t=t), **types)


def masked(mask: str, scores: str = "z") -> str:
    return f"f16(softmax(where({mask}, {scores}, -inf))) @ v"


PLAIN = "f16(softmax(z)) @ v"
SQUARE = dict(m=4096, k=4096, n=4096)
GROUPED = "h = iota(32) // 4\nz = f32(q) @ f32(k[:, h]).mT * 0.088\n"
PADDED = "z = einsum('bshd,bthd->bhst', f32(q), f32(k)) * 0.125\np = softmax(where(keep[:, None, None, :], z, -inf))\neinsum('bhst,bthd->bshd', f16(p), v)"
HEADS = "heads = lambda y: y.reshape(b, s, 12, 64).transpose(0, 2, 1, 3)\nq, k, v = heads(x[:, :, 0]), heads(x[:, :, 1]), heads(x[:, :, 2])\n(f16(softmax(f32(q) @ f32(k).mT * 0.125)) @ v).transpose(0, 2, 1, 3)"
IN_MAPS = "head = lambda q, k, v: map(lambda row: f16(softmax(map(lambda key: dot(f32(row), f32(key)) * 0.125, k))) @ v, q)\nmap(head, q, k, v)"
INT4 = "j = iota(k)\na @ f16(f32(i32((w[:, j // 8] >> u32(j % 8 * 4)) & 15) - 8) * f32(scales[:, j // 128])).T"
ROTARY = (
    "turn = lambda x: f16(f32(x) * cosines + f32(concatenate([-x[:, :, 32:], x[:, :, :32]], -1)) * sines)\nz = f32(turn(q)) @ f32(turn(k)).mT * 0.125\n"
    + masked("iota(s) <= iota(s)[:, None]")
)
INT8_CACHE = "z = f32(q) @ f32(k).mT * of_k[:, None] * 0.088\nf16(softmax(z)) @ f16(f32(v) * of_v[:, :, None])"
NCHW = "f16[b, c, h, w]"

PRODUCTS = [
    # One product
    row("odd_product", "a @ b", aim(400, 2, 3001, 4099, 5003), dict(m=3001, k=4099, n=5003), a="bf16[m, k]", b="bf16[k, n]"),
    row("weight_gradient", "einsum('bsi,bso->io', f32(x), f32(dy))", aim(400, 2, 32, 2048, 768, 768), dict(b=32, s=2048, i=768, o=768), x="bf16[b, s, i]", dy="bf16[b, s, o]"),
    row("split_heads", "einsum('bsc,hdc->bhsd', x, w)", aim(400, 2, 16, 1500, 1280, 1280), dict(b=16, s=1500, c=1280, h=20, d=64), x="f16[b, s, c]", w="f16[h, d, c]"),
    row("join_heads", "einsum('bhsd,hdc->bsc', x, w)", aim(400, 2, 16, 1500, 1280, 1280), dict(b=16, s=1500, c=1280, h=20, d=64), x="f16[b, h, s, d]", w="f16[h, d, c]"),
    row("experts", "x @ w.mT", aim(400, 2, 64, 300, 2048, 1408), dict(e=64, m=300, k=2048, n=1408), x="bf16[e, m, k]", w="bf16[e, n, k]"),
    row("long_sum", "a.T @ b", copying(M, 64 + 192, 2), dict(k=M, m=64, n=192), a="f16[k, m]", b="f16[k, n]"),
    row("batch_of_48", "a @ w.T", copying(14336, 4096, 2), dict(m=48, k=4096, n=14336), a="bf16[m, k]", w="bf16[n, k]"),
    row("low_rank_update", "f16(f32(x) @ f32(w).T + 2 * (f32(x @ down.T) @ f32(up).T))", aim(400, 2, 8192, 4096, 4096 + 32), dict(m=8192, k=4096, n=4096, r=16), x="f16[m, k]", w="f16[n, k]", down="f16[r, k]", up="f16[n, r]"),
    row("normed_linear", "bf16(rms_norm(f32(x), f32(g), 1e-6)) @ w.T", aim(400, 2, 8192, 4096, 6144), dict(m=8192, k=4096, n=6144), x="bf16[m, k]", g="bf16[k]", w="bf16[n, k]"),
    row("gated_perceptron", "bf16(silu(f32(x) @ f32(gate).T) * (f32(x) @ f32(up).T)) @ down.T", aim(400, 6, 4096, 2048, 5632), dict(m=4096, k=2048, n=5632), x="bf16[m, k]", gate="bf16[n, k]", up="bf16[n, k]", down="bf16[k, n]"),
    row("perceptron", "f16(gelu(f32(x) @ f32(u).T + f32(c))) @ w.T + x", aim(300, 4, 200704, 96, 384), dict(m=200704, k=96, n=384), x="f16[m, k]", u="f16[n, k]", c="f16[n]", w="f16[k, n]"),
    row("best_match", "argmax(f32(a) @ f32(b).T, 1)", aim(200, 2, M, 1024, 64), dict(m=M, n=1024, k=64), a="f16[m, k]", b="f16[n, k]"),
    row("logits_total", "logsumexp(f32(a) @ f32(w).T)", aim(400, 2, 8192, 4096, 32000), dict(m=8192, k=4096, n=32000), a="bf16[m, k]", w="bf16[n, k]"),
    row("odd_vocabulary", "f32(x) @ f32(w)", copying(768 * 2 + 128 * 4, 50257), dict(m=128, k=768, n=50257), x="f16[m, k]", w="f16[k, n]"),
    row("small_batches", "einsum('bij,bkj->bki', x, y)", copying(4096, 100 * 72 + 60 * 72 + 6000, 2), dict(b=4096, i=100, j=72, k=60), x="bf16[b, i, j]", y="bf16[b, k, j]"),
    row("odd_batches", "p @ v", copying(768, 197, 197 + 128, 2), dict(b=768, s=197, d=64), p="f16[b, s, s]", v="f16[b, s, d]"),
    row("broadcast_sum", "sum(f32(a).T[:, None, :] * f32(b)[None], -1) * scale[:, None]", aim(400, 2, 2000, 3000, 5000), dict(m=2000, k=3000, n=5000), a="f16[k, m]", b="f16[n, k]", scale="f32[m]"),
    row("tall_and_thin", "relu(x @ w + c)", copying(M, 256 + 24, 2), dict(m=M, k=256, n=24), x="f16[m, k]", w="f16[k, n]", c="f16[n]"),
    row("triangle_update", "einsum('ikc,jkc->ijc', x, y)", copying(384, 384, 128, 6), dict(n=384, c=128), x="bf16[n, n, c]", y="bf16[n, n, c]"),
    row("tf32_linear", "tf32(x) @ tf32(w).T + c", aim(200, 2, 8192, 1024, 4096), dict(m=8192, k=1024, n=4096), x="f32[m, k]", w="f32[n, k]", c="f32[n]"),
    row("picked_rows", "a[rows] @ w.T", aim(400, 2, 8192, 4096, 2048), dict(m=8192, r=8192, k=4096, n=2048), dict(rows=below(8192)), a="f16[m, k]", w="f16[n, k]", rows="i64[r]"),
    row("half_best_match", "argmax(a @ b.T, 1)", aim(300, 2, 50000, 4096, 384), dict(m=50000, n=4096, k=384), a="f16[m, k]", b="f16[n, k]"),
    # Narrow types
    row("int8_prefill", "a @ f16(f32(w) * f32(scale))", aim(400, 2, 2048, 4096, 11008), dict(m=2048, k=4096, n=11008), a="f16[m, k]", w="i8[k, n]", scale="f16[n]"),
    row("int8_product", "i32(a) @ i32(b)", aim(800, 2, 4096**3), SQUARE, a="i8[m, k]", b="i8[k, n]"),
    row("fp8_linear", "bf16(a @ w.T * 0.5)", aim(800, 2, 4096**3), SQUARE, a="f8e4m3[m, k]", w="f8e4m3[n, k]"),
    row("fp8_weights", "a @ bf16(w).T", copying(28672, 8192), dict(m=8, k=8192, n=28672), a="bf16[m, k]", w="f8e4m3[n, k]"),
    row("int4_weights", INT4, copying(28672, 8192, 0.52), dict(m=16, k=8192, n=28672, c=1024, g=64), a="f16[m, k]", w="u32[n, c]", scales="f16[n, g]"),
    # Attention
    attention("head_40", PLAIN, 1, 40),
    attention("head_80", masked("j <= i"), 0.5, 80),
    attention("head_96", PLAIN, 1, 96, 3000, 3000),
    attention("head_256", masked("j <= i"), 0.5, 256),
    attention("sliding_window", masked("(j <= i) & (i - j < 1024)"), 0.22, 128),
    attention("soft_cap", masked("j <= i", "50 * tanh(z / 50)"), 0.5, 128),
    attention("alibi", masked("j <= i", "z + slopes[:, None, None] * f32(j - i)"), 0.5, 128, slopes="f32[b]"),
    attention("sigmoid_scores", "f16(sigmoid(z - 8)) @ v", 1, 64),
    attention("score_bias", "f16(softmax(z + f32(bias))) @ v", 1, 64, bias="f16[s, t]"),
    attention("documents", masked("(j <= i) & (of_rows[:, None] == of_keys)"), 0.5, 128, of_rows="i32[s]", of_keys="i32[t]"),
    attention("prefix_mask", masked("(j <= i) | (j < 300)"), 0.51, 64, 3001, 3001),
    attention("mask_array", masked("keep"), 1, 128, 2048, 2048, keep="bool[s, t]"),
    attention("narrow_values", masked("j <= i"), 0.5 * 160 / 192, 192, v="f16[b, t, 128]"),
    attention("keys_by_columns", "e = exp(z - amax(z, -1, keepdims=True))\nf16(f32(f16(e)) @ f32(v).mT / sum(e, -1, keepdims=True))", 1, 72, 1024, 1024, v="f16[b, 72, t]"),
    attention("squared_relu", "f16(where(j <= i, relu(z) ** 2, 0) / f32(t)) @ v", 0.5, 128),
    row("one_key_head", "bf16(softmax(einsum('bhd,btd->bht', f32(q), f32(k)) * 0.088)) @ v", copying(64, 5000, 128, 4), dict(b=64, h=48, t=5000), q="bf16[b, h, 128]", k="bf16[b, t, 128]", v="bf16[b, t, 128]"),
    row("cross_attention", "f16(softmax(f32(q) @ f32(k).mT * 0.125)) @ v", copying(320, 4096 + 77, 64, 4), dict(b=320, s=4096, t=77, d=64), q="f16[b, s, d]", k="f16[b, t, d]", v="f16[b, t, d]"),
    row("padded_keys", PADDED, aim(300, 4, 64, 12, 512, 512, 64), dict(b=64, h=12, s=512, t=512), q="f16[b, s, h, 64]", k="f16[b, t, h, 64]", v="f16[b, t, h, 64]", keep="bool[b, t]"),
    row("packed_heads", HEADS, aim(300, 4, 64, 12, 577, 577, 64), dict(b=64, s=577), x="f16[b, s, 3, 768]"),
    row("heads_in_maps", IN_MAPS, aim(300, 4, 64, 2048, 2048, 64), dict(b=64, s=2048, t=2048), q="f16[b, s, 64]", k="f16[b, t, 64]", v="f16[b, t, 64]"),
    row("image_windows", "f16(softmax(f32(q) @ f32(k).mT * 0.177 + bias)) @ v", copying(8192, 3, 49, 32, 8), dict(b=8192, h=3, s=49), q="f16[b, h, s, 32]", k="f16[b, h, s, 32]", v="f16[b, h, s, 32]", bias="f32[h, s, s]"),
    row("grouped_heads", GROUPED + "bf16(softmax(where(iota(s) <= iota(s)[:, None], z, -inf))) @ v[:, h]", aim(300, 2, 64, 4096, 4096, 128), dict(b=2, s=4096), q="bf16[b, 32, s, 128]", k="bf16[b, 8, s, 128]", v="bf16[b, 8, s, 128]"),
    row("draft_tokens", GROUPED + "bf16(softmax(where(iota(t) <= iota(s)[:, None] + t - s, z, -inf))) @ v[:, h]", copying(16, 8, 8191, 128, 4), dict(b=16, s=4, t=8191), q="bf16[b, 32, s, 128]", k="bf16[b, 8, t, 128]", v="bf16[b, 8, t, 128]"),
    attention("dropout", "f16(where(keep, softmax(z) / 0.9, 0)) @ v", 1, 64, 2048, 2048, keep="bool[b, s, t]"),
    row("all_in_halves", "softmax(q @ k.mT / 5.66) @ v", aim(200, 4, 256, 1025, 1025, 32), dict(b=256, s=1025), q="f16[b, s, 32]", k="f16[b, s, 32]", v="f16[b, s, 32]"),
    row("rotary", ROTARY, aim(300, 2, 128, 4096, 4096, 64), dict(b=128, s=4096), q="f16[b, s, 64]", k="f16[b, s, 64]", v="f16[b, s, 64]", cosines="f32[s, 64]", sines="f32[s, 64]"),
    row("int8_cache", INT8_CACHE, copying(128, 16384, 128, 2), dict(b=128, s=8, t=16384), q="f16[b, s, 128]", k="i8[b, t, 128]", v="i8[b, t, 128]", of_k="f32[b, t]", of_v="f32[b, t]"),
    row("paged_cache", "f16(softmax(f32(q) @ f32(k[at]).mT * 0.088)) @ v[at]", copying(M, 128, 4), dict(b=128, s=4, t=8192, n=M), dict(at=below(M)), q="f16[b, s, 128]", k="f16[n, 128]", v="f16[n, 128]", at="i32[b, t]"),
    row("fp8_attention", "f8e4m3(softmax(q @ k.mT * 0.125)) @ v", aim(300, 4, 64, 4096, 4096, 64), dict(b=64, s=4096, t=4096), q="f8e4m3[b, s, 64]", k="f8e4m3[b, t, 64]", v="f8e4m3[b, t, 64]"),
    # Convolutions
    row("stem", "conv(x, f, stride=2, padding=3)", aim(100, 2, 256, 112, 112, 64, 147), dict(b=256, h=224, w=224), x="f16[b, 3, h, w]", f="f16[64, 3, 7, 7]"),
    row("patches", "conv(x, f, stride=16)", aim(300, 2, 256, 196, 768, 768), dict(b=256, h=224, w=224), x="f16[b, 3, h, w]", f="f16[768, 3, 16, 16]"),
    row("audio_conv", "f16(gelu(f32(conv(x, f, stride=2, padding=1))))", aim(300, 2, 32, 1500, 768, 768, 3), dict(b=32, c=768, w=3000, o=768), x="f16[b, c, w]", f="f16[o, c, 3]"),
    row("late_conv", "relu(conv(x, f, padding=1) + bias[:, None, None])", aim(300, 2, 256, 49, 512, 512, 9), dict(b=256, c=512, h=7, w=7, o=512), x=NCHW, f="f16[o, c, 3, 3]", bias="f16[o]"),
    row("bottleneck", "conv(x, f)", copying(256, 196, 1024 + 256, 2), dict(b=256, c=1024, h=14, w=14, o=256), x=NCHW, f="f16[o, c, 1, 1]"),
    row("shortcut", "conv(x, f, stride=2)", copying(256, 784, 2 * 256 + 512, 2), dict(b=256, c=256, h=56, w=56, o=512), x=NCHW, f="f16[o, c, 1, 1]"),
    row("dilated_conv", "conv(x, f, padding=6, dilation=6)", aim(300, 2, 16, 65, 65, 256, 512, 9), dict(b=16, c=512, h=65, w=65, o=256), x=NCHW, f="f16[o, c, 3, 3]"),
    row("grouped_conv", "conv(x, f, padding=1, groups=32)", copying(128, 512, 28, 28, 4), dict(b=128, h=28, w=28), x="f16[b, 512, h, w]", f="f16[512, 16, 3, 3]"),
    row("volume_conv", "conv(x, f, padding=1)", aim(300, 2, 2, 96**3, 32, 64, 27), dict(b=2, c=32, d=96, h=96, w=96, o=64), x="bf16[b, c, d, h, w]", f="bf16[o, c, 3, 3, 3]"),
    row("upsampling_conv", "conv_transpose(x, f, stride=2, padding=1)", aim(300, 2, 32, 64, 64, 256, 128, 16), dict(b=32, c=256, h=64, w=64, o=128), x=NCHW, f="f16[c, o, 4, 4]"),
    row("strided_pixels", "conv(x.transpose(0, 3, 1, 2), f.transpose(0, 3, 1, 2), stride=2, padding=2).transpose(0, 2, 3, 1)", aim(300, 2, 64, 38, 38, 96, 192, 25), dict(b=64, h=75, w=75, c=96, o=192), x="f16[b, h, w, c]", f="f16[o, 5, 5, c]"),
    row("conv_gradient", "conv_transpose(x, f, stride=2, padding=1, output_padding=1)", aim(300, 2, 64, 28, 28, 256, 128, 9), dict(b=64, c=256, h=28, w=28, o=128), x=NCHW, f="f16[c, o, 3, 3]"),
    row("float_conv", "conv(x, f, padding=1)", aim(45, 2, 64, 56, 56, 128, 128, 9), dict(b=64, c=128, h=56, w=56, o=128), x="f32[b, c, h, w]", f="f32[o, c, 3, 3]"),
]  # fmt: skip
