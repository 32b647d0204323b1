"""The `published` and `floors` rows at sizes for a CPU, and products and attentions in `f32`."""

# ruff: noqa: C408, E501

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy the name "bfloat16")
from full_size import FLOORS, PUBLISHED, K, Row, offsets
from workloads import Sizes, Workload

from ikun.model.document.graph import Graph


@dataclass(kw_only=True)
class Reduced(Workload):
    row: Row

    def graph(self) -> Graph:
        return self.row.graph

    def arguments(self, sizes: Sizes) -> dict[str, Any]:
        return {name: self.values[name]() if callable(self.values.get(name)) else array for name, array in super().arguments(sizes).items()}  # fmt: skip


def reduced(row: Row, sizes: Sizes, values: Mapping[str, Any] | None = None, outliers: float = 0) -> Workload:
    """`sizes` replace some of the row's."""
    nodes = [row.graph[id] for id in row.graph]
    inputs = {node.data["name"]: node.data["type"] for node in nodes if node.kind == "Symbol"}
    outputs = {node.data["name"]: node for node in nodes if node.kind == "Export"}
    every = [{**row.sizes, **sizes}] * 3
    tolerance = 2e-2 if any("f16" in text for text in inputs.values()) else 1e-3
    return Reduced(row.name, inputs, outputs, *every, values=values or {}, tolerance=tolerance, outliers=outliers, row=row)  # fmt: skip


# The inputs are 30 to 70 MB. Where it can be, it is the number of rows that shrinks, and not their length.
_CHANGES = {
    "irregular_8": [dict(m=1025, k=737, n=741)],
    "softmax_23": [dict(r=32)],
    "instance_norm_34": [dict(b=1)],
    "rms_norm_36": [dict(b=1)],
    "l1_norm_38": [dict(r=256)],
    "max_pool_42": [dict(b=1, c=32)],
    "avg_pool_45": [dict(b=1, c=4)],
    "sum_47": [dict(b=4, r=1024)],
    "depthwise_82": [dict(b=1)],
    "reverse_cumsum_91": [dict(r=512), {"x": "uniform"}],
    "cross_entropy_95": [dict(r=4096), {"t": "c"}],
    "triplet_99": [dict(r=512)],
    "gated_halves": [dict(b=4)],
    "paired_lanes": [dict(s=4096), {"at": "p"}],
    "two_bit_weights": [dict(m=4096)],
    "block_quantise": [dict(r=2048), {}, 1e-3],
    "norm_backward_3d": [dict(b=2)],
    "long_logsumexp": [dict(r=128)],
    "edge_pipeline": [dict(h=1024)],
    "colour_blur": [dict(h=2048)],
    "laplace_3d": [dict(d=64)],
    "embedding": [dict(rows=32 * K, n=16 * K), {"ids": "rows"}],
    "embedding_backward": [dict(n=64 * K), {"ids": "rows", "rows": 8192}],
    "ragged_maxima": [dict(groups=512 * K + 1, n=13000 * K), {"ends": lambda: offsets(512 * K, 48)().astype("i4")}],
    "odd_rows": [dict(r=16384)],
    "channels_last": [dict(b=32)],
}
REDUCED = [reduced(row, *_CHANGES[row.name]) for row in PUBLISHED + FLOORS]


def _product(name: str, m: int, k: int, n: int) -> Workload:
    body, b = ("a @ b.T", "f32[n, k]") if name.startswith("linear") else ("a @ b", "f32[k, n]")
    return Workload(name, {"a": "f32[m, k]", "b": b}, {"out": body}, *[dict(m=m, k=k, n=n)] * 3)


def _attention(name: str, b: int, s: int, t: int, d: int) -> Workload:
    scores = "where(iota(t) <= iota(s)[:, None], z, -inf)" if name.startswith("causal") else "z"
    types = {"q": f"f32[b, s, {d}]", "k": f"f32[b, t, {d}]", "v": f"f32[b, t, {d}]"}
    body = f"z = q @ k.mT * {d**-0.5}\nsoftmax({scores}) @ v"
    return Workload(name, types, {"out": body}, *[dict(b=b, s=s, t=t)] * 3)


_SHAPES = {"square": (K, K, K), "odd": (1025, 737, 741), "deep": (256, 8 * K, 256)}
_SHAPES |= {f"{rows}_rows": (rows, 4 * K, 4 * K) for rows in (64, 16, 4, 1)}
PRODUCTS = [
    *(_product(f"{peer}:{name}", *shape) for peer in ("matmul", "linear") for name, shape in _SHAPES.items()),
    _attention("attention:64", 8, K, K, 64),
    _attention("attention:128", 4, K, K, 128),
    _attention("attention:decoding", 16, 1, 4 * K, 128),
    _attention("causal:128", 8, K, K, 128),
]
