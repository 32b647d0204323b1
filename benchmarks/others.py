"""Further kernels. The schedules were not written for these, so they show how far the general rules carry."""

from workloads import IMAGE, ROWS, VECTOR, Workload, formula, repeat, scatter_add

OTHERS = [
    Workload("layer_norm", {"x": "f32[r, c]", "gain": "f32[c]", "bias": "f32[c]"},
             {"out": "centred = x - mean(x, 1)[:, None]\n"
                     "centred * rsqrt(mean(centred * centred, 1) + 1e-5)[:, None] * gain + bias"}, **ROWS),
    Workload("column_logsumexp", {"x": "f32[r, c]"}, {"out": "amax(x) + log(sum(exp(x - amax(x))))"}, **ROWS),
    Workload("swiglu", {"x": "f32[r, 2 * c]"},
             {"out": "map(lambda row: row[:c] * sigmoid(row[:c]) * row[c:], x)"},
             {"r": 32, "c": 256}, {"r": 4096, "c": 2048}, {"r": 16384, "c": 2048}),
    Workload("variance", {"x": "f32[n]"}, {"out": "mean((x - mean(x)) ** 2)"}, **VECTOR),
    Workload("row_cumsum", {"x": "f32[r, c]"}, {"out": "map(lambda row: scan(add, 0.0, row), x)"},
             **ROWS, values={"x": "uniform"}),
    Workload("greyscale", {"picture": "u8[h, w, 3]"}, {"out": "sum(f32(picture) * [0.299, 0.587, 0.114], 2)"}, **IMAGE),
    Workload("fir_filter", {"x": "f32[n]", "taps": "f32[m]"},
             {"out": "tabulate(lambda i: dot(x[i:i + m], taps), n - m + 1)"},
             {"n": 1 << 14, "m": 33}, {"n": 1 << 22, "m": 33}, {"n": 1 << 24, "m": 33}),
    Workload("lookup", {"table": "f32[m]", "keys": "i32[n]", "x": "f32[n]"}, {"out": "table[keys] * x"},
             *({**VECTOR[size], "m": 4096} for size in VECTOR), values={"keys": "m"}),
    Workload("segment_sum", {"keys": "i32[n]", "x": "f32[n]", "start": "f32[m]"},
             {"out": formula("sums", "bins", bins="scattered")},
             *({**VECTOR[size], "m": 1000} for size in VECTOR), values={"keys": "m"},
             nodes=scatter_add("start[keys]", "x")),
    Workload("city_block", {"a": "f32[m, d]", "b": "f32[n, d]"}, {"out": "sum(abs(a[:, None] - b), 2)"},
             *({"m": size, "n": size, "d": 64} for size in (64, 1024, 4096))),
]  # fmt: skip


def _sizes(names: str, *rows: tuple[int, ...]) -> list[dict[str, int]]:
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


_PICTURES = _sizes("b c h w", (2, 4, 8, 8), (16, 256, 56, 56), (64, 256, 56, 56))
_SOFTMAX = "e = exp(s - amax(s, 1)[:, None])\np = e / sum(e, 1)[:, None]\n"

# These have only a PyTorch peer.
MORE = [
    Workload("cross_entropy", {"x": "f32[r, c]", "labels": "i64[r]"},
             {"out": "map(lambda row, t: amax(row) + log(sum(exp(row - amax(row)))) - row[t], x, labels)"},
             *_sizes("r c", (32, 256), (512, 32000), (4096, 32000)), values={"labels": "c"}),
    Workload("batch_norm", {"x": "f32[b, c, h, w]"},
             {"out": "d = x - mean(mean(mean(x, 3), 2), 0)[:, None, None]\n"
                     "d * rsqrt(mean(mean(mean(d * d, 3), 2), 0) + 1e-5)[:, None, None]"}, *_PICTURES),
    Workload("channel_softmax", {"s": "f32[b, c, n]"}, {"out": _SOFTMAX + "p"},
             *_sizes("b c n", (2, 21, 64), (3, 21, 1 << 18), (12, 21, 1 << 18))),
    Workload("max_pool", {"x": "f32[b, c, h, w]"},
             {"out": "window = lambda plane, i, j: tabulate(lambda p, q: plane[2 * i + p, 2 * j + q], 2, 2)\n"
                     "tabulate(lambda n, k, i, j: amax(amax(window(x[n, k], i, j))), b, c, h // 2, w // 2)"},
             *_PICTURES),
    Workload("decode_attention", {"query": "f32[b, d]", "keys": "f32[b, t, d]", "values": "f32[b, t, d]"},
             {"out": "s = sum(keys * query[:, None], 2) * 0.1\n" + _SOFTMAX + "sum(p[:, :, None] * values, 1)"},
             *_sizes("b t d", (2, 32, 16), (32, 2048, 128), (128, 4096, 128))),
    Workload("embedding_bag", {"table": "f32[m, d]", "ids": "i64[n, k]"}, {"out": "mean(table[ids], 1)"},
             *_sizes("m d n k", (99, 16, 8, 4), (1 << 16, 128, 4096, 32), (1 << 20, 128, 16384, 32)),
             values={"ids": "m"}),
    Workload("drawdown", {"x": "f32[r, c]"},
             {"out": "map(lambda row: amax(scan(max, -inf, row) - row), x)"}, **ROWS),
    Workload("quantise_groups", {"x": "f32[r, g, 32]"},
             {"out": "i8(round(x * (127 / amax(abs(x), 2))[:, :, None]))"},
             *_sizes("r g", (32, 8), (4096, 128), (16384, 128)), outliers=1e-3),
    Workload("sinkhorn", {"x": "f32[r, c]"}, {"out": formula("result", "last", last="loop")},
             *_sizes("r c", (32, 32), (2048, 2048), (4096, 4096)), values={"x": "uniform"},
             nodes=repeat("5", u=("x", "v = u / sum(u, 1)[:, None]\nv / sum(v)"))),
    Workload("picture_smoothing", {"x": "f32[h, w, 3]"},
             {"out": "(x + shift(x, 1, 0) + shift(x, -1, 0) + shift(x, 1, 1) + shift(x, -1, 1)) * 0.2"},
             *_sizes("h w", (32, 32), (2048, 2048), (4096, 4096))),
]  # fmt: skip
