"""Sorting, searching, tables and sparse matrices."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.conformance.cases import Cases, added, fields, normal, over
from tests.model.graphs import f32, f64, fn, i32, i64, loop, node, op, put, reg, sym, text, u8, u32, u64

DATA = Cases()

_CSR = "tabulate(lambda i: dot(values[starts[i]:starts[i + 1]], x[columns[starts[i]:starts[i + 1]]]), m)"


@DATA.at(
    [(70, 90), (1, 1), (3, 2000)],
    over(_CSR, starts="i32[m + 1]", columns="i32[stored]", values="f32[stored]", x="f32[n]"),
    tolerance=1e-4,
)
def csr_product(rng, m, n):
    dense, x = normal(rng, m, n) * (rng.random((m, n)) < rng.random((m, 1)) ** 2), normal(rng, n)
    rows, columns = dense.nonzero()
    given = {
        "starts": i32(np.searchsorted(rows, range(m + 1))),
        "columns": i32(columns),
        "values": dense[rows, columns],
        "x": x,
    }
    return given, f32(f64(dense) @ x)


def _radix_sort():
    keys, bit = reg(sym("keys", "u8[n]")), reg(text("u8(0)"))
    split = """
ones = i64(keys >> bit & 1)
before = scan(add, 0, ones) - ones
n - sum(ones) + before if ones == 1 else iota(n) - before"""
    moved = added(keys, over(split, keys=keys, bit=bit), keys, "set")
    return op("get_index", loop(8, put(keys, moved), put(bit, op("add", bit, 1))), 0)


@DATA.at([1500, 0, 1], _radix_sort())
def radix_sort(rng, n):
    keys = rng.integers(256, size=n, dtype=u8)
    return {"keys": keys}, np.sort(keys)


_RUNS = """
starts = filter(lambda i: i == 0 or x[i] != x[i - 1], iota(n))
(x[starts], i32(tabulate(lambda j: get_or(starts, n, j + 1), len(starts)) - starts))"""


@DATA.at([9001, 0, 1], fields(over(_RUNS, x="i32[n]"), "values lengths"))
def run_lengths(rng, n):
    x = i32(np.cumsum(rng.random(n) < 0.2))
    values, lengths = np.unique(x, return_counts=True)
    return {"x": x}, {"values": values, "lengths": i32(lengths)}


def _search():
    low, high = reg(0), reg(sym("m"))
    middle = text("(low + high) // 2", low=low, high=high)
    is_before = over("edges[middle] < v", edges="f32[m]", middle=middle)
    halved = loop(
        op("lt", low, high),
        put(low, text("middle + 1 if is_before else low", middle=middle, is_before=is_before, low=low)),
        put(high, text("high if is_before else middle", middle=middle, is_before=is_before, high=high)),
    )
    return node("Map", fn("v", op("get_index", halved, 0)), sym("x", "f32[n]"))


@DATA.at([(1027, 100), (5, 0), (5, 1)], _search())
def search_sorted(rng, n, m):
    edges, x = np.sort(normal(rng, m)), normal(rng, n)
    return {"edges": edges, "x": x}, i64(np.searchsorted(edges, x))


def _group_by():
    rows = over("filter(lambda row: row.day <= last, sales)", sales="{shop: u8, day: i32, price: f32}[n]", last="i32")
    shop, price = (text(f"map(lambda row: row.{name}, rows)", rows=rows) for name in ("shop", "price"))
    count, total = added(text("full(7, 0)"), shop, 1), added(text("full(7, 0.0)"), shop, price)
    best = added(text("full(7, -inf)"), shop, price, "max")
    return {"count": count, "mean": text("total / f32(max(count, 1))", total=total, count=count), "best": best}


@DATA.at([5003, 3, 0], _group_by(), tolerance=1e-4)
def group_by(rng, n):
    sales = np.zeros(n, [("shop", u8), ("day", i32), ("price", f32)])
    sales["shop"], sales["day"], sales["price"] = rng.integers(7, size=n), rng.integers(30, size=n), rng.random(n)
    groups = [sales["price"][(sales["shop"] == shop) & (sales["day"] <= 20)] for shop in range(7)]
    means, bests = (
        [group.sum() / max(len(group), 1) for group in groups],
        [group.max(initial=-np.inf) for group in groups],
    )
    return {"sales": sales, "last": i32(20)}, {
        "count": i32([*map(len, groups)]),
        "mean": f32(means),
        "best": f32(bests),
    }


_SEGMENTS = """
join = lambda l, r: (l[0] or r[0], r[1] if r[0] else l[1] + r[1])
unzip(scan(join, (False, 0), zip(starts, x), associative=True))[1]"""


@DATA.at([20011, 0, 1], over(_SEGMENTS, starts="bool[n]", x="i32[n]"))
def segmented_sums(rng, n):
    starts, x = rng.random(n) < 0.001, rng.integers(-9, 10, n, i32)
    return {"starts": starts, "x": x}, i32(
        np.concatenate([part.cumsum() for part in np.split(x, np.flatnonzero(starts))])
    )


_ROLLING = """
window = lambda i: prices[i:i + width]
(tabulate(lambda i: mean(window(i)), n - width + 1), amax(scan(max, -inf, prices) - prices))"""


@DATA.at(
    [(1500, 20), (3, 3), (300, 200)],
    fields(over(_ROLLING, prices="f32[n]", width="i64"), "average drawdown"),
    tolerance=1e-4,
)
def moving_average(rng, n, width):
    prices = 100 + normal(rng, n).cumsum()
    want = {
        "average": f32(sliding_window_view(f64(prices), width).mean(1)),
        "drawdown": (np.maximum.accumulate(prices) - prices).max(),
    }
    return {"prices": prices, "width": i64(width)}, want


def _top_k():
    left, best, place = reg(sym("row")), reg(text("full(4, i64(0))")), reg(0)
    first = op("argmax", left)
    rounds = loop(
        4,
        put(best, put(op("get_index", best, place), first)),
        put(left, put(op("get_index", left, first), text("-inf"))),
        put(place, op("add", place, 1)),
    )
    return node("Map", fn("row", op("get_index", rounds, 0)), sym("scores", "f32[r, c]"))


@DATA.at([(35, 64), (2, 1500), (1, 4)], _top_k())
def top_four(rng, r, c):
    scores = normal(rng, r, c)
    return {"scores": scores}, np.argsort(-scores, 1)[:, :4]


_HAMMING = """
nearest = lambda query: map(lambda code: sum(popcount(code ^ query)), codes)
map(lambda query: {'index': argmin(nearest(query)), 'bits': u32(amin(nearest(query)))}, queries)"""


@DATA.at([(37, 200), (1, 1)], over(_HAMMING, queries="u64[q, 4]", codes="u64[n, 4]"))
def hamming_search(rng, q, n):
    queries, codes = (rng.integers(1 << 64, size=(count, 4), dtype=u64) for count in (q, n))
    bits = np.bitwise_count(queries[:, None] ^ codes).sum(2)
    return {"queries": queries, "codes": codes}, np.array(
        [*zip(bits.argmin(1), bits.min(1))], [("index", i64), ("bits", u32)]
    )


_EDITS = """
differs = lambda letter: i32(concat([True], target != letter))
best = lambda above, letter: min(above + 1, shift(above, -1, 0) + differs(letter))
step = lambda above, letter: scan(lambda left, cell: min(left + 1, cell), 1000000, best(above, letter))
map(lambda word: reduce(step, i32(iota(m + 1)), word)[m], words)"""


@DATA.at([(35, 9, 12), (2, 0, 3), (2, 3, 0)], over(_EDITS, words="u8[count, n]", target="u8[m]"))
def edit_distance(rng, count, n, m):
    def distance(word):
        row = list(range(m + 1))
        for letter in word:
            above, row = row, [row[0] + 1]
            for at, other in enumerate(target):
                row.append(min(row[-1] + 1, above[at + 1] + 1, above[at] + int(letter != other)))
        return row[-1]

    words, target = rng.integers(3, size=(count, n), dtype=u8), rng.integers(3, size=m, dtype=u8)
    return {"words": words, "target": target}, i32([*map(distance, words)])
