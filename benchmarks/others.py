"""Ten further kernels. The schedules were not written for these, so they show how far the general rules carry."""

from workloads import IMAGE, ROWS, VECTOR, Workload, formula, scatter_add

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
