"""Kernels at full size, each beside a time to beat on an H100. `estimates.py` prints their tables."""

# ruff: noqa: C408, E501

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from workloads import WORKLOADS, formula, scatter_add

from ikun.model.document.graph import Graph, Node

MEASURED = Path(__file__).with_name("measured")
COPY_BYTES_PER_US = 2.99e6  # measured: the `copy` rows of measured/ceilings.json
K, M = 1 << 10, 1 << 20


@dataclass
class Row:
    name: str
    graph: Graph
    rival: str
    microseconds: float  # the rival's
    sizes: Mapping[str, float]
    inputs: Mapping[str, Any] = field(default_factory=dict)  # functions that give the arrays whose values matter


def row(
    name: str,
    outputs: str | Mapping[str, str] | list[Node],
    rival: tuple[str, float],
    sizes: Mapping[str, float],
    values: Mapping[str, Any] | None = None,
    /,
    **types: str,
) -> Row:
    """`outputs` is a formula, one for each output by name, or nodes of which the last is the output."""
    nodes = [Node(key, "Symbol", {"name": key, "type": text}) for key, text in types.items()]
    if isinstance(outputs, list):
        nodes += [*outputs, Node("out", "Export", {"name": "out"}, {"body": outputs[-1].id})]
    else:
        for key, text in ({"out": outputs} if isinstance(outputs, str) else outputs).items():
            body = formula(f"{key}_formula", text)
            nodes += [body, Node(f"{key}_export", "Export", {"name": key}, {"body": body.id})]
    return Row(name, Graph(nodes, {"name": name}), *rival, sizes, values or {})


def copying(*factors: float) -> tuple[str, float]:
    """The time that an H100 takes just to move that many bytes."""
    return "copy floor", math.prod(factors) / COPY_BYTES_PER_US


def at_tflops(who: str, rate: float, *factors: float) -> tuple[str, float]:
    return f"{who} {rate}T", math.prod(factors) / rate / 1e6


def below(top: int) -> Any:
    return lambda: np.random.default_rng(0).integers(0, top, M)


def offsets(groups: int, longest: int) -> Any:
    return lambda: np.random.default_rng(0).integers(0, longest + 1, groups + 1).cumsum()


def _workloads() -> list[Row]:
    peers, rows = json.loads((MEASURED / "peers.json").read_text()), []
    for work in WORKLOADS:
        time, peer = min((time, peer) for peer, (_, time) in peers[f"{work.name}/large"].items())
        numbers = {name: value for name, value in work.values.items() if isinstance(value, int | float)}
        spans = {name: value for name, value in work.values.items() if isinstance(value, tuple)}
        inputs = {name: lambda span=span: np.linspace(*span, 4096) for name, span in spans.items()}
        rows.append(Row(work.name, work.graph(), peer, time, {**work.gpu, **numbers}, inputs))
    return rows


X, CUBE, IMAGE = "f32[r, c]", "f32[b, r, c]", "f32[b, c, h, w]"
MAPS, SQUARE = {"b": 112, "c": 64, "h": 512, "w": 512}, {"r": 32768, "c": 32768}

# Operations of KernelBench's level 1. The times are the better of PyTorch and torch.compile in results/timing/H100_Modal
# of ScalingIntelligence/KernelBench (Ouyang, Guo, Mirhoseini and others; commit 423217d). A name ends in the number of
# its problem.
PUBLISHED = [
    row("irregular_8", "tabulate(lambda i, j: dot(a[i], transpose(x)[j]), m, n)", ("eager", 6380), dict(m=8205, k=2949, n=5921), a="f32[m, k]", x="f32[k, n]"),
    row("softmax_23", "softmax(x)", ("compile", 6550), dict(r=4096, c=393216), x=X),
    row("instance_norm_34", "d = x - mean(mean(x, 3), 2)[..., None, None]\nd * rsqrt(mean(mean(d * d, 3), 2) + 1e-5)[..., None, None]", ("compile", 7600), MAPS, x=IMAGE),
    row("rms_norm_36", "x / sqrt(mean(x * x, 1) + 1e-5)[:, None]", ("compile", 7840), MAPS, x=IMAGE),
    row("l1_norm_38", "x / mean(abs(x), 1)[:, None]", ("compile", 13100), dict(r=32768, c=65535), x=X),
    row("max_pool_42", "tabulate(lambda s, k, i, j: amax(amax(tabulate(lambda u, v: get_or(x, -inf, s, k, i + u - 1, j + v - 1), 4, 4))), b, c, h - 1, w - 1)", ("compile", 4330), MAPS | dict(b=32), x=IMAGE),
    row("avg_pool_45", "tabulate(lambda s, k, i, j: sum(sum(tabulate(lambda u, v: x[s, k, 11 * i + u, 11 * j + v], 11, 11))) / 121, b, c, h // 11, w // 11)", ("compile", 6340), dict(b=16, c=64, h=2048, w=2048), x=IMAGE),
    row("sum_47", "sum(x, 1)", ("eager", 3110), dict(b=128, r=4096, c=4095), x=CUBE),
    row("depthwise_82", "tabulate(lambda s, k, i, j: sum(sum(tabulate(lambda u, v: x[s, k, i + u, j + v] * f[k, u, v], 3, 3))), b, c, h - 2, w - 2)", ("compile", 2480), MAPS | dict(b=16), x=IMAGE, f="f32[c, 3, 3]"),
    row("reverse_cumsum_91", "map(lambda row: scan(add, 0, row[::-1])[::-1], x)", ("compile", 7450), SQUARE, x=X),
    row("cross_entropy_95", "mean(map(lambda row, k: logsumexp(row) - row[k], x, t))", ("compile", 292), dict(r=32768, c=4096), x=X, t="i64[r]"),
    row("triplet_99", "far = lambda u, v: sqrt(sum((u - v + 1e-6) ** 2, 1))\nmean(max(far(a, p) - far(a, q) + 1, 0))", ("compile", 1060), dict(r=32768, c=8192), a=X, p=X, q=X),
]  # fmt: skip

BLOCKS = "blocks = reshape(f32(x), r, c // 128, 128)\nscale = amax(abs(blocks), 2) / 127\n"
UNIT = "unit = x * rsqrt(mean(x * x, -1) + 1e-6)[..., None]\n"
EDGES = (
    "smooth = lambda p, axis: shift(p, -1, axis) + 2 * p + shift(p, 1, axis)\nsoft = smooth(smooth(x, 0), 1)\n"
    "gx = smooth(shift(soft, 1, 1) - shift(soft, -1, 1), 0)\ngy = smooth(shift(soft, 1, 0) - shift(soft, -1, 0), 1)\n"
    "size = sqrt(gx * gx + gy * gy)\nthick = lambda p, axis: max(max(shift(p, -1, axis), p), shift(p, 1, axis))\nthick(thick(size, 0), 1)"
)

# Kernels whose only needed cost is to move their inputs and outputs once.
FLOORS = [
    row("gated_halves", "f16(silu(f32(x[:, :, : d // 2])) * f32(x[:, :, d // 2 :]))", copying(16, 2048, 4096, 3), dict(b=16, s=2048, d=4096), x="f16[b, s, d]"),
    row("paired_lanes", "tabulate(lambda i, h, j: x[i, h, j ^ 1] * t[at[i], j], s, heads, d)", copying(16384, 32, 128, 4), dict(s=16384, heads=32, d=128, p=4096), {"at": below(4096)}, x="f16[s, heads, d]", t="f16[p, d]", at="i32[s]"),
    row("two_bit_weights", "j = iota(k)\nmap(lambda row: dot(f32((row[j // 16] >> u32(j % 16 * 2)) & 3) - 1, f32(v)), w)", ("issue floor", 65536 * 8192 * 3 / 30e6), dict(m=65536, k=8192, words=512), w="u32[m, words]", v="f16[k]"),
    row("block_quantise", {"q": BLOCKS + "reshape(i8(round(blocks / scale[..., None])), r, c)", "scales": BLOCKS + "scale"}, copying(16384, 8192, 3), dict(r=16384, c=8192), x="bf16[r, c]"),
    row("norm_backward_3d", {"dx": UNIT + "g = dy * w\n(g - unit * mean(g * unit, -1)[..., None]) * rsqrt(mean(x * x, -1) + 1e-6)[..., None]", "dw": UNIT + "sum(sum(dy * unit, 1))"}, copying(8, 1024, 4096, 12), dict(b=8, s=1024, d=4096), x="f32[b, s, d]", dy="f32[b, s, d]", w="f32[d]"),
    row("long_logsumexp", "logsumexp(f32(x))", copying(4096, 128257, 2), dict(r=4096, c=128257), x="bf16[r, c]"),
    row("edge_pipeline", EDGES, copying(8192, 8192, 8), dict(h=8192, w=8192), x="f32[h, w]"),
    row("colour_blur", "box = lambda p, axis: shift(p, -1, axis) + p + shift(p, 1, axis)\nu8(box(box(u16(x), 0), 1) // 9)", copying(8192, 8192, 6), dict(h=8192, w=8192), x="u8[h, w, 3]"),
    row("laplace_3d", "x + 0.1 * (shift(x, 1, 0) + shift(x, -1, 0) + shift(x, 1, 1) + shift(x, -1, 1) + shift(x, 1, 2) + shift(x, -1, 2) - 6 * x)", copying(512**3, 8), dict(d=512, h=512, w=512), x="f32[d, h, w]"),
    row("embedding", "table[ids]", copying(M // 8, 1024, 4), dict(rows=M // 4, d=1024, n=M // 8), {"ids": below(M // 4)}, table="bf16[rows, d]", ids="i32[n]"),
    row("embedding_backward", scatter_add("full(rows, full(d, 0.0))[ids]", "grad"), copying(M // 2, 256, 4), dict(n=M // 2, d=256, rows=8192), {"ids": below(8192)}, grad="f32[n, d]", ids="i32[n]", rows="i32"),
    row("ragged_maxima", "tabulate(lambda i: reduce(max, -inf, x[ends[i] : ends[i + 1]]), groups - 1)", copying(4 * M, 26, 4), dict(groups=4 * M + 1, n=100 * M), {"ends": offsets(4 * M, 48)}, x="f32[n]", ends="i32[groups]"),
    row("odd_rows", "layer_norm(x, g, 0, 1e-5)", copying(65536, 1001, 4), dict(r=65536, c=1001), x="f16[r, c]", g="f16[c]"),
    row("channels_last", "permute(f16(x), 0, 2, 3, 1)", copying(256, 3, 512, 512, 3), dict(b=256, c=3, h=512, w=512), x="u8[b, c, h, w]"),
]  # fmt: skip

SCORES = "z = f32(q) @ f32(k).mT * {}\n"
PLAIN, CAUSAL = "f16(softmax(z)) @ v", "f16(softmax(where(iota(t) <= iota(s)[:, None], z, -inf))) @ v"


def attention(name: str, text: str, rival: tuple[str, float], d: int, **sizes: int) -> Row:
    return row(
        name, SCORES.format(d**-0.5) + text, rival, sizes, q=f"f16[b, s, {d}]", k=f"f16[b, t, {d}]", v=f"f16[b, t, {d}]"
    )


# Work for matrix units. FA2 is FlashAttention-2's published rate, and the convolutions' times are KernelBench's.
MATRIX = [
    row("square", "a @ b", at_tflops("aim", 500, 2, 4096**3), dict(m=4096, k=4096, n=4096), a="f16[m, k]", b="f16[k, n]"),
    row("linear_gelu", "bf16(gelu(f32(a) @ f32(w).T + f32(bias)))", at_tflops("aim", 500, 2, 8192, 4096, 11008), dict(m=8192, k=4096, n=11008), a="bf16[m, k]", w="bf16[n, k]", bias="bf16[n]"),
    row("few_rows", "a @ w.T", copying(28672, 8192, 2), dict(m=16, k=8192, n=28672), a="f16[m, k]", w="f16[n, k]"),
    row("few_rows_i8", "a @ f16(f32(w) * f32(scale)[:, None]).T", copying(28672, 8192), dict(m=16, k=8192, n=28672), a="f16[m, k]", w="i8[n, k]", scale="f16[n]"),
    row("conv_55", "conv(tf32(x), tf32(f))", ("eager", 4120), dict(b=8, c=64, h=512, w=1024, o=128), x="f32[b, c, h, w]", f="f32[o, c, 3, 3]"),
    row("pointwise_87", "conv(tf32(x), tf32(f))", ("eager", 4660), dict(b=16, c=64, h=1024, w=1024, o=128), x="f32[b, c, h, w]", f="f32[o, c, 1, 1]"),
    attention("attention_64", PLAIN, at_tflops("FA2", 321, 4, 128, 4096**2, 64), 64, b=128, s=4096, t=4096),
    attention("attention_128", PLAIN, at_tflops("FA2", 368, 4, 64, 4096**2, 128), 128, b=64, s=4096, t=4096),
    attention("causal_128", CAUSAL, at_tflops("FA2", 319, 2, 64, 4096**2, 128), 128, b=64, s=4096, t=4096),
    attention("decoding", PLAIN, copying(32, 65536, 128, 4), 128, b=32, s=1, t=65536),
]  # fmt: skip

SETS = {"workloads": _workloads(), "published": PUBLISHED, "floors": FLOORS, "matrix": MATRIX}
