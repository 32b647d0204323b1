"""The known-answer graphs. Between them they reach every schedule: test_doctor_coverage.py holds that.

The answers come from NumPy alone, so a fault that the compiler and the interpreter share still shows.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from numpy import float16 as f16
from numpy import float32 as f32
from numpy import float64 as f64
from numpy import int32 as i32
from numpy import uint32 as u32

from ikun.runtime.doctor.case import Case, Term, formula, node


def scatter(target: str, value: str, combine: str = "add") -> Term:
    return node("WithConstraint", node("StateUpdate", target, value, combine=combine), node("AtomicConstraint"))


def repeat(count: str, start: str, step: str) -> Term:
    """`count` and `step` are formulas of the state `s`."""
    state = node("Reg", start)
    return node("Repeat", formula(count, **{"s": state} if "s" in count else {}), _update(state, step))


def _update(state: Term, step: str) -> Term:
    return node("StateUpdate", state, formula(step, s=state))


def each(parameter: str, body: Term, array: str) -> Term:
    return node("Map", node("Lambda", body, params=[parameter]), [array])


def staged(first: str, then: str) -> Term:
    """`then` is a formula of the stage `s`."""
    return formula(then, s=node("Pipe", first, "'stage'"))


def within(context: str, body: Term | str) -> Term:
    return node("WithContext", node(f"{context}Context"), body)


def owned(name: str, update: str) -> Term:
    array = node("WithConstraint", name, node("OwnershipConstraint", ownership="Owned"))
    return node("Export", formula(update, **{name: array}), name=name)


def _softmax(a: Any, axis: int) -> Any:
    weights = np.exp(f64(a))
    return f32(weights / weights.sum(axis, keepdims=True))


def _shift(a: Any, by: int, axis: int) -> Any:
    return a.take(np.arange(a.shape[axis]) + by, axis, mode="clip")


def _cross(a: Any) -> Any:
    return _shift(a, -1, 0) + _shift(a, 1, 0) - _shift(a, -1, 1) + 2 * _shift(a, 1, 1)


def _pooled(a: Any) -> Any:
    return np.max([_shift(_shift(a, down, 0), across, 1) for down in (-1, 0, 1) for across in (-1, 0, 1)], 0)


def _rounds(count: int, step: Callable[[Any], Any], state: Any) -> Any:
    for _ in range(count):
        state = step(state)
    return state


def _last_nonzero(values: Any) -> Any:
    return np.append(i32(9), values)[np.maximum.accumulate((values != 0) * np.arange(1, len(values) + 1))]


def _in_order(a: Any) -> Any:
    rows = [np.zeros_like(a[0])]
    for row in a:
        rows.append(abs(rows[-1] - row))
    return np.array(rows[1:])


def _swapped(points: Any) -> Any:
    return np.stack([points["w"], points["u"] + points["v"], points["u"]], 1).view(points.dtype)[:, 0]


def _nearest(left: Any, right: Any) -> Any:
    return ((right**2).sum(0) - 2 * left @ right).argmin(1)


def _updated(function: Any, start: Any, places: Any, values: Any) -> Any:
    function.at(start := start.copy(), places, values)
    return start


def _greatest(a: Any) -> Any:
    places = np.argsort(-a, kind="stable")[:, :5]
    return np.take_along_axis(a, places, 1), places


def _nibble_sums(codes: Any, query: Any) -> Any:
    return np.dot(f32(codes & 15) + f32(codes >> 4) - 16, f32(query))


def _prefixes(a: Any) -> Any:
    return (a * (np.arange(a.shape[1]) < (abs(a[:, :1]) * a.shape[1] // 4))).sum(1)


def _bags(a: Any) -> Any:
    return np.array([a[int(row[0] > 0) :][: int(abs(row[1]))].sum(0) for row in a])


def _on_units(total: str, *families: list[str]) -> list[Term]:
    """A product for each pair of types in a family, and so for each matrix instruction."""
    pairs = (pair for family in families for pair in product(family, repeat=2))
    texts = (f"{total}({a}({total}(left[:72, :64]))) @ {total}({b}({total}(right[:64, :80])))" for a, b in pairs)
    return [node("Scheduled", text, candidate="matrix units") for text in texts]


def _products(count: int) -> Callable[..., Any]:
    return lambda left, right: (left[:72] @ right,) * count


def _byte_products(left: Any, right: Any) -> Any:
    lefts, rights = ([each.astype(i32), each.astype(i32) % 256] for each in (left[:72], right))
    return tuple(a @ b for a, b in product(lefts, rights))


def _convolution(left16: Any, right16: Any) -> Any:
    padded, weights = np.pad(f32(right16), ((0, 0), (1, 1))), f32(left16).reshape(72, 32, 3)
    return f16(sum(weights[..., u] @ padded[:32, u : u + 80] for u in range(3)))


def _attention(left16: Any, right16: Any) -> Any:
    a, b = left16.astype(f32), right16.astype(f32)
    is_seen = np.tri(len(a), len(b.T), max(len(b.T) - len(a), 0), bool)
    return f16(_softmax(np.where(is_seen, a @ b / 32, -np.inf), 1) @ (b.T + 5))


def _decoding(left16: Any, right16: Any) -> Any:
    a, b = left16.astype(f32), right16.astype(f32)
    return f16(_softmax(a @ b / 64, 1) @ (b.T + 5))


_SOFTMAX = "map(lambda row: exp(row - amax(row)) / sum(exp(row - amax(row))), a)"
_CROSS = "shift({0}, -1, 0) + shift({0}, 1, 0) - shift({0}, -1, 1) + 2 * shift({0}, 1, 1)".format
_LAST = "lambda l, r: r if r != 0 else l"
_PRODUCT = "map(lambda row: map(lambda column: dot(row, column), transpose({1})), {0})".format
_NEAREST = "map(lambda row: argmin(map(lambda c: sum((row - c) ** 2), transpose(right))), left)"
_ATTENTION = """b = right16[:32]
z = where(iota(p) <= iota(m)[:, None] + max(p - m, 0), f32(left16[:, :32]) @ f32(b) / 32, -inf)
f16(softmax(z)) @ (b.T + 5)"""
_DECODING = "f16(softmax(f32(left16[:4, :64]) @ f32(right16[:64]) / 64)) @ (right16[:64].T + 5)"
_BAGS = "map(lambda row: sum(a[i64(row[0] > 0) + iota(min(i64(abs(row[1])), r - 1))]), a)"
_CONVOLUTION = "conv(right16[None, :32, :80], left16[:72, :96].reshape(72, 32, 3), padding=1)[0]"
_SWAPPED = "map(lambda p: {'u': p.w, 'v': p.u + p.v, 'w': p.u}, points)"
_NIBBLE = "(f32(codes[i, j // 2] >> u8(j % 2 * 4) & 15) - 8)"
_ROWS = "r=68 c=516, r=300 c=47, r=5 c=4100, r=3 c=12000, r=2 c=32000, r=2 c=70004"
_COLUMNS = "r=132 c=260, r=67 c=131, r=9001 c=4"
_PRODUCTS = "m=264 k=40 p=136, m=67 k=19 p=35, m=24 k=1032 p=24, m=4 k=4104 p=8, m=1416 k=40 p=1416, m=1 k=300 p=20"
_UNITS = "m=72 k=64 p=80"
_SORTED = "r=68 c=300, r=300 c=20, r=3 c=1000, r=3 c=2000, r=2 c=4000, r=2 c=20000"
_BINS = "n=70004 b=30011, n=300004 b=52"

# fmt: off
CASES = {case.name: case for case in (
    Case("map", "2 * x + y", lambda x, y: 2 * x + y),
    Case("broadcast", "f16(tanh(f32(halves) / 8 + f32(bias) / 4))",
         lambda halves, bias: f16(np.tanh(f32(halves) / 8 + f32(bias) / 4)), "r=132 c=264, r=67 c=131"),
    Case("maths", "sin(x) + exp(y / 4) * log(x * x + 1) / sqrt(y + 5)",
         lambda x, y: np.sin(x) + np.exp(y / 4) * np.log(x * x + 1) / np.sqrt(y + 5)),
    Case("in-place", owned("x", "x - 2 * y"), lambda x, y: x - 2 * y),
    Case("gather", "x[places] + f32(ints // 3)", lambda x, places, ints: x[places] + f32(ints // 3)),
    Case("bounds-check", "x[places // 2 + 600]",
         lambda x, places: x[places // 2 + 600] if len(x) > 1200 else "out of range"),
    Case("sum", "dot(x, y) + 1", lambda x, y: x @ y + 1),
    Case("folds", ["argmax(x * f32(places))", "sum(longs)", "x * 2"],
         lambda x, places, longs: ((x * f32(places)).argmax(), longs.sum(), x * 2)),
    Case("short-fold", "sum(query[:100])", lambda query: u32(query[:100].sum()), "c=300"),
    Case("fold-in-order", "reduce(lambda s, v: abs(s - v), 0.0, x)", lambda x: _in_order(x)[-1], "n=1027"),
    Case("softmax", _SOFTMAX, lambda a: _softmax(a, 1), f"{_ROWS}, r=300 c=12"),
    Case("row-sums", "map(lambda row: udot(row, query), codes)", lambda codes, query: u32(codes) @ query, _ROWS),
    Case("row-chain", ["a - amax(a, 1)[:, None]", "sum(a - amax(a, 1)[:, None])"],
         lambda a: (a - a.max(1)[:, None], (a - a.max(1)[:, None]).sum(0)),
         f"{_ROWS}, r=9001 c=3, r=260 c=8196, r=260 c=16388"),
    Case("row-variances", "var(a, 1)", lambda a: f32(f64(a).var(1)), "r=68 c=516, r=2 c=32000, r=2 c=70004"),
    Case("variance", "var(x)", lambda x: f32(f64(x).var())),
    Case("column-variances", "var(a, 0)", lambda a: f32(f64(a).var(0)), _COLUMNS),
    Case("bit-fields", f"sum(tabulate(lambda i, j: {_NIBBLE} * f32(query[j // 2]), r, 2 * c), 1)", _nibble_sums,
         "r=68 c=516, r=8196 c=264, r=2 c=70000"),
    Case("ragged-rows", "map(lambda row: sum(row[:min(i64(abs(row[0])) * c // 4, c)]), a)", _prefixes,
         "r=132 c=260, r=700 c=5"),
    Case("ragged-planes", node("Scheduled", _BAGS, candidate="streamed columns"), _bags, "r=132 c=260, r=67 c=131"),
    Case("staged-rows", each("row", staged("row * row", "s - roll(s, 1)"), "a"),
         lambda a: a * a - np.roll(a * a, 1, 1), "r=132 c=260, r=67 c=131, r=2 c=5000"),
    Case("column-sums", "sum(a)", lambda a: a.sum(0), _COLUMNS),
    Case("column-passes", "a - sum(a)", lambda a: a - a.sum(0), "c=260 r=132, c=131 r=67, c=4 r=9001"),
    Case("rows-and-columns", ["sum(a, 1)", "sum(a)"], lambda a: (a.sum(1), a.sum(0)),
         "r=132 c=260, r=9001 c=3, r=2 c=40000, r=260 c=8196, r=260 c=16388"),
    Case("scan", "scan(add, 0.0, x) * y", lambda x, y: x.cumsum() * y),
    Case("scan-in-order", f"scan({_LAST}, 9, ints, associative=True)", lambda ints: _last_nonzero(ints)),
    Case("filter", "filter(lambda v: v > 0, x)", lambda x: x[x > 0]),
    Case("row-scans", "map(lambda row: scan(add, 0.0, row), a)", lambda a: a.cumsum(1), _ROWS),
    Case("reversed-scans", "flip(cumsum(flip(a, 1), 1), 1)", lambda a: a[:, ::-1].cumsum(1)[:, ::-1],
         "r=132 c=260, r=2 c=40000"),
    Case("folded-scans", "map(lambda row: amax(scan(add, 0.0, row)), a)", lambda a: a.cumsum(1).max(1),
         "r=132 c=260, r=2 c=40000, r=3 c=5001"),
    Case("column-scans", "scan(add, 0.0, a)", lambda a: a.cumsum(0), _COLUMNS),
    Case("column-recurrence", "scan(lambda s, row: abs(s - row), 0.0, a)", _in_order, "c=1028 r=35"),
    Case("row-filters", "map(lambda row: sum(scan(add, 0.0, filter(lambda v: v > 0, row))), a)",
         lambda a: (a.clip(0).cumsum(1) * (a > 0)).sum(1), "r=700 c=20"),
    Case("histogram", scatter("full(256, 0)[octets]", "1"), lambda octets: i32(np.bincount(octets, minlength=256))),
    Case("scatter", scatter("totals[slots]", "x"), lambda x, totals, slots: _updated(np.add, totals, slots, x), _BINS),
    Case("scatter-rows", scatter("full(4, full(c, 0.0))[iota(r) % 4]", "a"),
         lambda a: _updated(np.add, np.zeros_like(a[:4]), np.arange(len(a)) % 4, a),
         "r=132 c=260, r=9 c=131, r=4100 c=36"),
    Case("scatter-bytes", scatter("levels[slots]", "octets", "max"),
         lambda octets, levels, slots: _updated(np.maximum, levels, slots, octets), _BINS),
    Case("stencil", _CROSS("a"), _cross),
    Case("colour-stencil", _CROSS("pixels"), lambda pixels: _cross(pixels), "r=132 c=264, r=67 c=131"),
    Case("padded-pool", "max_pool(a, (3, 3), stride=1, padding=1)", _pooled, "r=260 c=264, r=67 c=131"),
    Case("strided-pool", "max_pool(a, (3, 3), stride=2, padding=1)", lambda a: _pooled(a)[::2, ::2],
         "r=36 c=264, r=67 c=131"),
    Case("coarsened", "max(a[:, :1], triples[:, 0]) * min(a[:, 1:2], triples[:, 1]) - triples[:, 2] * x",
         lambda a, triples, x: np.maximum(a[:, :1], triples[:, 0]) * np.minimum(a[:, 1:2], triples[:, 1])
         - triples[:, 2] * x, "r=19 c=2 n=300"),
    Case("stencil-pipeline", f"s = {_CROSS('a')}\n{_CROSS('s')}", lambda a: _cross(_cross(a))),
    Case("channels-first", "permute(pixels, 2, 0, 1)", lambda pixels: pixels.transpose(2, 0, 1),
         "r=36 c=272, r=67 c=131"),
    Case("staged-stencil", within("Spatial", staged(_CROSS("a"), _CROSS("s"))), lambda a: _cross(_cross(a))),
    Case("repeated-stencil", repeat("6", "a", _CROSS("s")), lambda a: _rounds(6, _cross, a)),
    Case("repeat-until", repeat("amax(s) < 30", "x", "s * 2 + 1"), lambda x: x * 8 + 7),
    Case("repeat-in-map", each("v", repeat("s < 50", "v", "s + 7"), "ints"), lambda ints: 50 + (ints - 50) % 7),
    Case("transpose", "transpose(a)", lambda a: a.T, "r=132 c=260, r=67 c=131, r=4 c=700, r=701 c=3"),
    Case("records", _SWAPPED, _swapped),
    Case("short-rows", "map(lambda v: v * sum(v), triples)", lambda triples: triples * triples.sum(1)[:, None]),
    Case("product", _PRODUCT("left", "right"), lambda left, right: left @ right, _PRODUCTS),
    Case("half-product", _PRODUCT("left16", "right16"),
         lambda left16, right16: f16(np.dot(f32(left16), f32(right16))), f"{_PRODUCTS}, m=257 k=19 p=259"),
    Case("bf16-tf32-products", _on_units("f32", ["bf16"], ["tf32"]), _products(2), _UNITS),
    Case("byte-products", _on_units("i32", ["i8", "u8"]), _byte_products, _UNITS),
    Case("fp8-products", _on_units("f32", ["f8e4m3", "f8e5m2"]), _products(4), _UNITS),
    Case("convolution", node("Scheduled", _CONVOLUTION, candidate="matrix units"), _convolution, "m=72 k=96 p=80"),
    Case("tf32-chain", "tf32(relu(tf32(left[:72, :32]) @ tf32(right[:32, :64]))) @ tf32(right[:64, :80])",
         lambda left, right: np.maximum(left[:, :32] @ right[:32, :64], 0) @ right, _UNITS),
    Case("attention", _ATTENTION, _attention, "m=70 k=32 p=135, m=16400 k=32 p=136, m=2 k=32 p=600, m=1 k=32 p=20"),
    Case("decoding", _DECODING, _decoding, "m=4 k=64 p=600, m=4 k=64 p=24, m=4 k=64 p=3"),
    Case("nearest", _NEAREST, _nearest,
         "m=16 k=4 p=600, m=2052 k=4 p=68, m=67 k=131 p=131, m=6 k=3 p=5, m=2 k=3 p=70000"),
    Case("sort", ["sort(a)", "argsort(a)"], lambda a: (np.sort(a), np.argsort(a, kind="stable")), _SORTED),
    Case("top-k", ["top_k(a, 5)[0]", "top_k(a, 5)[1]"], _greatest, "r=68 c=516, r=300 c=20, r=2 c=20000"),
    Case("streams", formula("amax(x) * s", s=within("Async", "x + y")), lambda x, y: x.max() * (x + y)),
    Case("host", formula("top * y", top=within("Cpu", "amax(x)")), lambda x, y: x.max() * y),
)}
# fmt: on

# The cases whose speed memory bounds, at sizes that no cache holds.
TIMED = {
    "map": "n=33554432",
    "sum": "n=33554432",
    "softmax": "r=8192 c=4096",
    "scan": "n=33554432",
    "transpose": "r=8192 c=4096",
}
