"""A graph for each shape that a CPU schedule tells apart, with the rule that it needs and sizes round its tiles."""

from typing import NamedTuple

from ikun.model.document.graph import Graph
from tests.lowering.kit import graph
from tests.model.graphs import fn, loop, node, op, put, reg, sym, text, under


class Form(NamedTuple):
    graph: Graph
    sizes: list[dict]
    rule: str = ""
    vectorises: bool = True


def form(body, sizes, rule="", vectorises=True, **types):
    return Form(graph(body, **types), sizes, rule, vectorises)


def over(names, *rows):
    return [dict(zip(names.split(), row if isinstance(row, tuple) else [row])) for row in rows]


def scattered(target, value, combine="add"):
    return under("Atomic", put(text(target), text(value), combine=combine))


def mapped(parameter, count, *updates, result):
    return node("Map", fn(parameter, op("get_index", loop(count, *updates), result)), sym("x"))


def collatz():
    value, steps = reg(text("abs(v) * 7 + 1")), reg(0)
    halve = put(value, text("value // 2 if value % 2 == 0 else 3 * value + 1", value=value))
    return mapped("v", op("gt", value, 1), halve, put(steps, op("add", steps, 1)), result=1)


def follow_links():
    """The step has a check, so it runs only in the lanes that are live."""
    at, hops = reg(text("abs(v)")), reg(0)
    step = put(at, text("abs(x[at]) % (at + 1) - 1", at=at))
    return mapped("v", op("gt", at, 0), step, put(hops, op("add", hops, 1)), result=1)


def nested_repeats():
    outer, total = reg(sym("v")), reg(0)
    inner = reg(outer)
    stirred = loop(sym("rounds"), put(inner, text("(inner * 5 + outer) % 101", inner=inner, outer=outer)))
    return mapped("v", sym("rounds"), put(outer, stirred), put(total, op("add", total, outer)), result=1)


def smoothing():
    """Small rounds are one task's, and large ones launches."""
    u, rounds = reg(sym("x")), reg(0)
    smoothed = put(u, text("(roll(u, 1, 0) + shift(u, 1, 1) + amax(u[0])) % 97", u=u))
    both = loop(text("rounds < limit", rounds=rounds), smoothed, put(rounds, op("add", rounds, 1)))
    return text("both[0] + both[1]", both=both)


LENGTHS = over("n", 0, 1, 17, 4097, 20011)
SOME = LENGTHS[1:]
PICTURES = over("h w", (0, 3), (3, 0), (1, 1), (2, 3), (65, 129), (1, 5003), (1031, 2), (9, 1030))
FILLED = PICTURES[2:]
PRODUCTS = over(
    "m k n", (1, 1, 1), (3, 0, 2), (0, 3, 2), (1, 70, 9), (3, 19, 1100), (5, 257, 65), (259, 7, 130), (771, 2, 1030)
)
AFFINE = "lambda l, r: (l[0] * r[0], l[1] * r[0] + r[1])"

FORMS = {
    "flat": form("x * y + 1", PICTURES, x="i16[h, w]", y="i16[h, w]"),
    "broadcast": form(
        "x * y[:, None] + z", over("p h w", (2, 3, 5), (7, 1, 300), (0, 2, 2)), x="f32[p, h, w]", y="f32[h]", z="f32[w]"
    ),
    "channels": form("shift(x, 1, 1) * [1, 2, 3]", PICTURES, "peel edges", x="u8[h, w, 3]"),
    "clamped": form("shift(shift(x, 3, 1), -2, 1) - shift(x, -1, 0)", PICTURES, "peel edges", x="f32[h, w]"),
    "wrapped": form("roll(x, 2, 1) + roll(x, -1, 1) * roll(x, 1, 0)", PICTURES, "peel edges", x="i8[h, w]"),
    "far shift": form(
        "shift(x, by, 0) + roll(x, by, 0)",
        over("n by", (300, 7), (300, -299), (300, 1000), (5, -(2**31)), (0, 1)),
        "peel edges",
        x="f32[n]",
        by="i32",
    ),
    "zero border": form(
        "tabulate(lambda i: get_or(x, 9, i - 2) + get_or(x, 7, 3 + i) + (1 if i == 4 else get_or(x, 0, n - i)), n + 2)",
        LENGTHS,
        "peel edges",
        x="i32[n]",
    ),
    "strided window": form(
        "tabulate(lambda i: get_or(x, 9, 2 * i - 3) - get_or(x, 7, 2 * i + 2) + get_or(x, 5, n - 3 * i), n // 2 + 2)",
        over("n", 0, 1, 2, 3, 4, 5, 6, 301, 302, 303),
        "peel edges",
        x="i32[n]",
    ),
    "padded pool": form(
        "max_pool(x, 3, stride=2, padding=1)",
        over("b c h w", (1, 1, 1, 1), (1, 2, 2, 5), (2, 1, 7, 70), (1, 3, 8, 69)),
        "peel edges",
        x="i32[b, c, h, w]",
    ),
    "concat": form(
        "concat(x, concat(y, x))",
        over("n m", (0, 0), (0, 70), (900, 1), (333, 444)),
        "peel edges",
        x="f32[n]",
        y="f32[m]",
    ),
    "gather": form("x[abs(y) % i32(n)] + x[abs(y + 1) % i32(n)]", SOME, x="f32[n]", y="i32[n]"),
    "permuted": form(
        "permute(x, 2, 1, 0) + 1",
        over("p h w", (65, 3, 130), (3, 2, 70), (1, 1, 1), (2, 0, 5), (129, 1, 64)),
        "tile transpose",
        x="f64[p, h, w]",
    ),
    "whole folds": form("(sum(x * x), amax(x), amin(y), any(y > 3), sum(y))", SOME, x="f32[n]", y="i8[n]"),
    "places": form("(argmax(x), sum(x), argmin(y), argmax(y > 2), amin(x))", SOME, x="f64[n]", y="i16[n]"),
    "folds over all axes": form(
        "(np.sum(x * y[:, None] + z[:, None, None]), np.argmax(x[0, 1:, 1:] - y[1:, None]))",
        over("p h w", (1, 2, 2), (3, 5, 70), (2, 3, 5003), (40, 50, 3)),
        x="i32[p, h, w]",
        y="i32[h]",
        z="i32[p]",
    ),
    "fold of a stencil": form("sum(abs(shift(x, 1, 0) - x))", LENGTHS, "peel edges", x="f32[n]"),
    "claimed fold": form(
        f"reduce({AFFINE}, (3, 1), zip(x | 1, y), associative=True)", LENGTHS, "", False, x="i32[n]", y="i32[n]"
    ),
    "row passes": form(
        "map(lambda row: tanh(row) / (1 + sum(abs(tanh(row)))) + amax(tanh(row)), x)",
        FILLED,
        "keep between passes",
        x="f32[h, w]",
    ),
    "folds in a claimed fold": form(
        "steps = lambda row: map(lambda v: (v | 1, amax(row * v)), row)\n"
        f"map(lambda row: row + reduce({AFFINE}, (3, 1), steps(row), associative=True)[1], x)",
        over("h w", (2, 3), (3, 70)),
        x="i32[h, w]",
    ),
    "row places": form("argmin(x, 1)", FILLED, x="f16[h, w]"),
    "row filter": form("map(lambda row: sum(scan(add, 0, filter(lambda v: v > 0, row))), x)", PICTURES, x="i32[h, w]"),
    "column folds": form("zip(argmax(x), sum(x), amin(x))", FILLED, "interchange", x="f32[h, w]"),
    "middle axis": form(
        "sum(x * x, 1)", over("p h w", (3, 500, 9), (2, 0, 4), (2, 130, 1025)), "interchange", x="i32[p, h, w]"
    ),
    "columns in order": form(
        "map(lambda column: reduce(lambda a, v: a * 3 - v, 1, column), transpose(x))",
        PICTURES,
        "interchange",
        x="i32[h, w]",
    ),
    "window": form(
        "tabulate(lambda i: sum(tabulate(lambda j: y[j] * get_or(x, 0.0, i + j - 2), m)), n)",
        over("n m", (0, 3), (5, 0), (3, 9), (300, 5), (129, 140)),
        "interchange",
        x="f32[n]",
        y="f32[m]",
    ),
    "heavy taps": form(
        "tabulate(lambda i: sum(tabulate(lambda j: sin(get_or(x, 0.0, i + j)) * exp(f32(j) / 9), 13)), n)",
        LENGTHS[:4],
        "interchange",
        x="f32[n]",
    ),
    "all pairs": form(
        "map(lambda v: amax(y * v - y * y), x)",
        over("n m", (1, 1), (0, 4), (130, 77)),
        "interchange",
        x="f32[n]",
        y="f32[m]",
    ),
    "turned rows": form(
        "map(lambda p: argmax(map(lambda q: dot(p, q), y)), x)",
        over("n m d", (70, 9, 5), (1, 1, 0), (65, 3, 128), (5, 4, 129)),
        "interchange",
        x="f32[n, d]",
        y="f32[m, d]",
    ),
    "while": form(collatz(), LENGTHS[:4], "interchange", x="i32[n]"),
    "while with a check": form(follow_links(), over("n", 5, 700), "interchange", x="i32[n]"),
    "nested repeats": form(
        nested_repeats(), over("n rounds", (70, 5), (3, 0)), "interchange", x="i32[n]", rounds="i32"
    ),
    "shortest sums": form(
        "map(lambda row: map(lambda column: reduce(min, 99, row + column), transpose(y)), x)",
        PRODUCTS,
        "block product",
        x="i32[m, k]",
        y="i32[k, n]",
    ),
    "rows by rows": form(
        "max(sum(f32(x)[:, None] * f32(y), 2) + bias, 0)",
        PRODUCTS,
        "block product",
        x="f16[m, k]",
        y="f16[n, k]",
        bias="f32[n]",
    ),
    "array repeat": form(
        smoothing(), over("h w limit", (1, 1, 2), (5, 7, 0), (9, 70, 5), (300, 301, 3)), x="i32[h, w]", limit="i32"
    ),
    "scan": form("scan(max, -3, x - y) * y", LENGTHS, x="i32[n]", y="i32[n]"),
    "claimed scan": form(
        f"unzip(scan({AFFINE}, (3, 1), zip(x | 1, y), associative=True))[1]", LENGTHS, "", False, x="i32[n]", y="i32[n]"
    ),
    "column scans": form("scan(add, 1, x) * x", PICTURES, x="i32[h, w]"),
    "filter": form(
        "map(lambda p: p[0] + p[1], filter(lambda p: p[0] > 2, zip(x, y)))", LENGTHS, x="i32[n]", y="i32[n]"
    ),
    "filter of doubles": form("filter(lambda v: v > 1, f64(x))", LENGTHS, x="i32[n]"),
    "filter of bytes": form("filter(lambda v: v > 1, x)", LENGTHS, x="u8[n]"),
    "filter of records": form("filter(lambda p: p[1] > 1, zip(x, y))", LENGTHS, x="f16[n]", y="i16[n]"),
    "filter that guards": form("map(lambda v: 12 // v, filter(lambda v: v != 0, x))", LENGTHS, x="i32[n]"),
    "filter of nothing": form("filter(lambda v: v > 9, x)", LENGTHS, x="i32[n]"),
    "few bins": form(scattered("full(5, 1.0)[abs(x)]", "y"), LENGTHS, "", False, x="i32[n]", y="f32[n]"),
    "rows into bins": form(
        scattered("start[abs(x)]", "y", "max"),
        over("n m w", (0, 5, 3), (3, 5, 70), (2000, 5, 19)),
        x="i32[n]",
        y="i8[n, w]",
        start="i8[m, w]",
    ),
    "half bins": form(scattered("full(5, f16(0))[abs(x)]", "y"), LENGTHS, "", False, x="i32[n]", y="f16[n]"),
}
