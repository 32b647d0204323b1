"""A tap behind a test of its own indices reads a window with its padding filled in."""

import pytest

import ikun
from tests.lowering.kit import agrees, graph

TYPES = {"x": "f32[b, c, h, w]", "f": "f32[3, 5]", "u": "u8[h, w]", "v": "f32[w]", "fill": "f32"}
TAPS = "tabulate(lambda i, j: sum(sum(tabulate(lambda p, q: {}, 3, 5))), {})"
PADDED = {
    "pool": "max_pool(x, 5, stride=1, padding=2)",
    "strided, after a map": "max_pool(relu(x) - 9, 3, stride=2, padding=1)",
    "even": "avg_pool(x, 4, stride=1, padding=2)",
    "planes": "avg_pool(x, (3, 3, 3), stride=1, padding=1)",
    "two paddings": "max_pool(x, 3, stride=1, padding=1) - avg_pool(x, 3, stride=1, padding=1) * x",
    "a given fill": TAPS.format("get_or(x[0, 0], fill, i + p - 1, j + q - 3) * f[p, q]", "h, w"),
    "longer than the array": TAPS.format("f32(get_or(u, 7, i + p - 2, j + q - 4))", "h + 4, w + 8"),
    "one side": "p = pad(v, (3, 0))\np[:-3] + 2 * p[1:-2] + 3 * p[2:-1] + p[3:]",
}
NOT_PADDED = {
    "a narrower range": TAPS.format("x[0, 0, i, j + q - 2] if j + q - 2 >= 1 and j + q - 2 < w else 0.0", "h, w"),
    "another test": TAPS.format("x[0, 0, i, j + q] if j + q < w and p > 0 else 0.0", "h, w"),
    "a fill that varies": TAPS.format("get_or(x[0, 0], f32(i), i + p - 1, j + q - 2)", "h, w"),
}
SIZES = [{"b": 1, "c": 3, "h": 11, "w": 24}, {"b": 2, "c": 1, "h": 9, "w": 19}, {"b": 1, "c": 2, "h": 2, "w": 4}]


@pytest.mark.parametrize("name", PADDED | NOT_PADDED)
def test_only_a_test_of_the_array_s_own_ends_is_a_padding(name):
    assert ("padded_" in ikun.compile(graph((PADDED | NOT_PADDED)[name], **TYPES), "cuda").source) == (name in PADDED)


@pytest.mark.parametrize("name", PADDED | NOT_PADDED)
@pytest.mark.sweep
def test_results(name):
    agrees(graph((PADDED | NOT_PADDED)[name], **TYPES), *SIZES)


def test_an_empty_array_is_all_padding():
    agrees(graph(PADDED["longer than the array"], **TYPES), {"h": 0, "w": 4}, {"h": 3, "w": 0})
