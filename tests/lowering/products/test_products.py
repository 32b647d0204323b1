import pytest

from tests.lowering.kit import Ptx, agrees, graph, rules, schedules, trace, warnings
from tests.model.graphs import node, text

SIZES = [
    {"m": m, "k": k, "n": n, "p": 2}
    for m, k, n in ((16, 1, 16), (17, 0, 20), (3, 9, 40), (68, 20, 72), (33, 35, 67))
]  # fmt: skip
PAIRS = "map(lambda r: map(lambda c: {}, {}), {})"
PLAIN = PAIRS.format("dot(r, c)", "transpose(b)", "a")
MATRICES = {"a": "f32[m, k]", "b": "f32[k, n]"}

CASES = {
    "plain": graph(PLAIN, **MATRICES),
    "both transposed": graph(PAIRS.format("dot(r, c)", "b", "transpose(a)"), a="i32[k, m]", b="i32[n, k]"),
    "gram": graph(PAIRS.format("dot(r, c)", "transpose(a)", "transpose(a)"), a="f32[k, n]"),
    "layer": graph(
        f"f16(max({PAIRS.format('dot(f32(r), f32(c) * scale)', 'b', 'a')} + bias, 0) + f32(skip))",
        a="f16[m, k]", b="bf16[n, k]", scale="f32[k]", bias="f32[n]", skip="f16[m, n]",
    ),
    "shortest paths": graph(PAIRS.format("reduce(min, 99.0, r + c)", "transpose(b)", "a"), **MATRICES),
    "distances": graph(PAIRS.format("sqrt(sum((r - c) ** 2))", "b", "a"), a="f32[m, k]", b="f32[n, k]"),
    "batches": graph(f"map(lambda a, b: {PLAIN}, x, y)", x="f32[p, m, k]", y="f32[p, k, n]"),
    "heads between": graph(
        "tabulate(lambda i, s, j: sum(tabulate(lambda t: a[i, t] * b[s, t, j], k)), m, p, n)",
        a="u8[m, k]", b="u8[p, k, n]",
    ),
    "triangle": graph(
        "tabulate(lambda i, j: sum(tabulate(lambda t: a[i, t] * b[t, j] if t <= i else 0.0, k)), m, n)", **MATRICES
    ),
    "looked up": graph(PAIRS.format("dot(r, c)", "b", "a[at % m]"), a="f32[m, k]", b="f32[n, k]", at="i64[m]"),
    "convolution": graph(
        "tabulate(lambda o, i, j: sum(tabulate(lambda t: sum(tabulate(lambda u: sum(tabulate("
        "lambda v: c[o, t, u, v] * get_or(x, 0, t, i + u - 1, j + v - 1), 3)), 2)), k)), m, p, n)",
        c="f32[m, k, 2, 3]", x="f32[k, p, n]",
    ),
    "mixed widths": graph(PAIRS.format("sum(i64(r > 0) * c)", "b", "a"), a="i8[m, k]", b="i64[n, k]"),
    "two lengths": graph("a @ b + sum(abs(a[:, : k // 2, None] - b[: k // 2]), 1)", **MATRICES),
    "two folds": graph({"out": PLAIN, "any": PAIRS.format("any(r == c)", "transpose(b)", "a")}, **MATRICES),
    "in order": graph(
        PAIRS.format("reduce(lambda s, t: t if t != 0 else s, 9, r * c, associative=True)", "b", "a"),
        a="i32[m, k]", b="i32[n, k]",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_results(name):
    assert schedules(CASES[name], m=512, k=512, n=512, p=512) == ["tiled product"]
    agrees(CASES[name], *SIZES)


def test_where_the_extreme_is():
    subject = graph(PAIRS.format("argmax(r * c)", "transpose(b)", "a"), **MATRICES)
    assert "tile product" in rules(subject)
    agrees(subject, *(sizes for sizes in SIZES if sizes["k"]))


@pytest.mark.parametrize("count", [4, 6])
def test_many_products_of_their_own_operands(count):
    subject = graph(" + ".join(f"(a + {n}) @ (b - {n})" for n in range(count)), **MATRICES)
    agrees(subject, {"m": 40, "k": 36, "n": 24}, {"m": 8, "k": 7, "n": 24})


def test_padding_makes_no_nan_of_an_infinity():
    subject = graph(PAIRS.format("dot(1 / abs(r), abs(c) + 1)", "transpose(b)", "a"), **MATRICES)
    agrees(subject, {"m": 16, "k": 3, "n": 16}, devices=["cuda-sim"])


@pytest.mark.parametrize("size", [16, 32, 128])
def test_a_tile_is_granted(size):
    subject = graph(node("Tiled", text(PLAIN), size=size), **MATRICES)
    assert warnings(subject) == []
    agrees(subject, {"m": 132, "k": 12, "n": 136}, {"m": 5, "k": 67, "n": 131})


def test_the_variant_follows_the_sizes():
    def chosen(m, k, n):
        return trace(CASES["plain"], m=m, k=k, n=n)[0].partition("_")[2]

    assert chosen(4096, 4096, 4096) == "tiled_large_x4"
    assert chosen(4096, 4097, 4096) == "tiled_unaligned_x1"
    assert chosen(512, 512, 512) == "tiled_small_x4"
    assert chosen(8, 4096, 4096) == "tiled_few_rows_x4"
    assert chosen(1 << 16, 64, 1 << 16) == "tiled_large_x4_i64"
    assert not any("tiled" in chosen(*skinny) for skinny in ((2, 4096, 4096), (4096, 4096, 1)))


@pytest.mark.parametrize("name", ["plain", "gram"])
def test_the_loop_is_nearly_all_arithmetic(name):
    ptx = Ptx(CASES[name], m=4096, k=4096, n=4096)
    loop = ptx.loop
    assert ptx.count(r"fma\.rn\.f32", loop) == 8 * 128
    assert ptx.count("ld.shared", loop) <= 8 * 16 and ptx.count("bar|bra|div|rem", loop) == 0
    assert ptx.count("cp.async.cg") > 0 == ptx.count("ld.global")
    assert ptx.local_bytes == 0
