import re
from random import Random

import pytest

from ikun.model.errors import RunError
from ikun.runtime import build
from tests.accuracy import assert_accurate
from tests.lowering.kit import DEVICES, Ptx, agrees, graph, inputs_of, rules, trace, warnings
from tests.model.graphs import node, sym, text, under

IMAGES = [{"h": h, "w": w, "p": 3} for h, w in ((0, 4), (3, 0), (1, 1), (2, 4), (9, 7), (35, 136), (8, 33), (20, 32))]
LINES = [{"n": n} for n in (0, 1, 2, 5, 64, 515, 1028)]
ACROSS = "a = 0.25 * (shift(x, -2, 1) + shift(x, 2, 1)) + 0.5 * (shift(x, -1, 1) + shift(x, 1, 1)) + x\n"
SEPARABLE = ACROSS + "0.25 * (shift(a, -2, 0) + shift(a, 2, 0)) + 0.5 * (shift(a, -1, 0) + shift(a, 1, 0)) + a"
WINDOW = "sum(tabulate(lambda a: sum(tabulate(lambda b: {}, 3)), 3))"
PAIRED = "map(lambda r, s: map(lambda a, b: {'u': a.u + b.v, 'v': a.v - b.u}, r, s), x, shift(shift(x, 1, 1), -1, 0))"
CLAMPED = "x[clamp(i + a - 1, 0, h - 1), clamp(j + b - 1, 0, w - 1)]"

CASES = {
    "separable": graph(SEPARABLE, x="f32[h, w]"),
    "wrapped": graph("roll(x, 1, 0) - roll(roll(x, -2, 1), -1, 0) + roll(x, 3, 1) * y", x="i32[h, w]", y="i32[h, w]"),
    "both borders": graph("roll(x, 1, 1) * shift(x, -1, 1) + shift(x, 1, 0) - roll(x, -1, 0)", x="i16[h, w]"),
    "default outside": graph(
        "tabulate(lambda i, j: get_or(x, 7, i - 1, j) + 2 * get_or(x, 7, i + 1, j + 1) + bias[j] + gain[i], h, w)",
        x="f16[h, w]", bias="f16[w]", gain="f16[h]",
    ),
    "weights in loops": graph(
        f"tabulate(lambda i, j: {WINDOW.format('k[a, b] * ' + CLAMPED)}, h, w)", x="f32[h, w]", k="f32[3, 3]"
    ),
    "one flat loop": graph(
        "tabulate(lambda i, j: amax(tabulate(lambda t: x[(i + t // 5 - 2) % h, (j + t % 5 - 2) % w], 25)), h, w)",
        x="u8[h, w]",
    ),
    "inside only": graph(
        f"tabulate(lambda i, j: {WINDOW.format('(a - b) * x[i + a, j + b]')}, h, w)", x="i64[h + 2, w + 2]"
    ),
    "fixed border": graph(
        "tabulate(lambda i, j: x[i - 1, j] - x[i, j + 1] if 0 < i and j < w - 1 else x[i, j], h, w)", x="bf16[h, w]"
    ),
    "planes": graph("shift(x, 1, 0) + shift(x, -1, 0) * shift(x, 1, 1) - shift(x, -1, 2)", x="f32[p, h, w]"),
    "two outputs": graph(
        {"dx": "shift(x, 1, 1) - shift(x, -1, 1)", "edge": "shift(x, 1, 0) > shift(x, -1, 0)"}, x="f32[h, w]"
    ),
    "records": graph(
        node("Scheduled", text(PAIRED), candidate="stencil"),
        x="{u: f32, v: f32}[h, w]",
    ),
    "mirrored border": graph(
        "tabulate(lambda i, j: x[max(i - 2, 0), j] - x[i, j + 3 if j + 3 < w else w - 1 - j] * x[i, j], h, w)",
        x="f32[h, w]",
    ),
    "colour": graph("a = shift(x, -1, 1) + shift(x, 1, 1)\nshift(a, -1, 2) - a + roll(a, 1, 2)", x="u8[p, h, w, 3]"),
    "strided": graph("max_pool(x, (3, 3), stride=2, padding=1)", x="f32[p, h + 1, w + 4]"),
    "strided and clamped": graph(
        "tabulate(lambda i, j: x[max(2 * i - 1, 0), max(2 * j - 3, 0)] - x[2 * i, min(2 * j + 2, 2 * w - 1)], h, w)",
        x="i16[2 * h, 2 * w]",
    ),
    "every other": graph(ACROSS + "(shift(a, -1, 0) - shift(a, 2, 0))[::2, ::2]", x="f32[h, w]"),
    "channels last": graph(
        f"tabulate(lambda i, j, c: {WINDOW.format('get_or(x, 0, i + a - 1, j + b - 1, c) * k[a, b, c]')}, p, h, w)",
        x="f32[p, h, w]", k="f32[3, 3, w]",
    ),
    "shifts from a list": graph(
        "at = lambda q, i, j: x[q, (i + i64([0, 1, -1][q])) % h, (j - i64([2, 0, -1][q])) % w]\n"
        "tabulate(lambda i, j: sum(tabulate(lambda q: at(q, i, j), 3)), h, w)",
        x="i32[3, h, w]",
    ),
    "same axis twice": graph("a = shift(x, 1, 1) + x + shift(x, 1, 0)\nshift(a, -1, 1) * a", x="f32[h, w]"),
}  # fmt: skip
LINE_CASES = {
    "clamped": graph("shift(x, -3) - 2 * x + shift(x, 5)", x="f32[n]"),
    "wrapped": graph("roll(x, 1) ^ roll(x, -1)", x="u8[n]"),
    "rolled twice": graph("a = roll(x, 2) - x\nroll(a, 1) * roll(a, -4)", x="i32[n]"),
    "shifted twice": graph("a = shift(x, 2) - x\nshift(a, 1) * shift(a, -1) + a", x="i32[n]"),
    "filter": graph(
        "tabulate(lambda i: sum(tabulate(lambda t: k[t] * x[i + t], 19)), n)", x="f32[n + 18]", k="f32[19]"
    ),
}

STEPS = [
    "shift(a, -1, {axis}) + 2 * a - shift(a, {by}, {axis})",
    "roll(a, {by}, {axis}) - 3 * a",
    "max(shift(a, {by}, 0), shift(a, -1, 1)) + x",
    "shift(shift(a, {by}, 0), -1, 1) - a * bias + gain[:, None]",
    "tabulate(lambda i, j: get_or(a, 5, i + {by}, j - 1) - a[i, j], h, w)",
    "tabulate(lambda i, j: sum(tabulate(lambda t: i32(t + j) * a[clamp(i + t - 2, 0, h - 1), j], 4)), h, w)",
    "tabulate(lambda i, j: amax(tabulate(lambda t: a[i, clamp(j + t - 1, 0, w - 1)] ^ i32(i), 5)), h, w)",
]


def pipeline(seed):
    """Two to four stencils, each of the one before it."""
    rng = Random(seed)
    steps = [
        rng.choice(STEPS).format(axis=rng.randrange(2), by=rng.choice([1, 2, -2])) for _ in range(rng.randint(2, 4))
    ]
    names = ["x", *(f"a{at}" for at in range(len(steps)))]
    lines = [f"{name} = " + re.sub(r"\ba\b", last, step) for last, name, step in zip(names, names[1:], steps)]
    return graph("\n".join([*lines, names[-1]]), x="i32[h, w]", bias="i32[w]", gain="i32[h]")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sweep
def test_pipelines(seed):
    agrees(pipeline(seed), *IMAGES, devices=[DEVICES[seed % 2]])


def test_a_stencil_of_a_costly_one_keeps_it_in_registers():
    smooth = "smooth = lambda p, axis: shift(p, -1, axis) + 2 * p + shift(p, 1, axis)\n"
    size = "soft = smooth(smooth(x, 0), 1)\nsize = sqrt(smooth(soft, 0) ** 2 + smooth(soft, 1) ** 2)\n"
    subject = graph(smooth + size + "smooth(smooth(size, 0), 1)", x="f32[h, w]")
    assert len(trace(subject, h=4096, w=4096)) == 1
    ptx = Ptx(subject, h=4096, w=4096)
    assert (ptx.count("sqrt"), ptx.wide("st.global"), ptx.resources.stack) == (10 * 6, 8, 0)
    assert_accurate(subject, {"h": 19, "w": 12}, {"h": 2, "w": 7}, devices=["cuda-sim"])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_images(name):
    assert "tile stencil" in rules(CASES[name])
    agrees(CASES[name], *IMAGES)


@pytest.mark.parametrize("name", LINE_CASES)
def test_lines(name):
    assert "tile stencil" in rules(LINE_CASES[name])
    agrees(LINE_CASES[name], *LINES)


def test_doubles():
    agrees(graph(SEPARABLE, x="f64[h, w]"), *IMAGES, devices=["cuda-sim"])


def test_an_owned_array_may_take_a_stencil_of_another():
    own = under("Ownership", sym("x", "f32[h, w]"), ownership="Owned")
    subject = graph({"x": text("own + shift(y, 1, 0) - shift(y, -1, 1)", own=own)}, y="f32[h, w]")
    assert {"write in place", "tile stencil"} <= rules(subject)
    agrees(subject, *IMAGES)


def test_rows_past_the_end_raise_no_error():
    subject = graph(
        "12 // (shift(shift(x, 1, 0), 1, 1) - max(shift(x, 1, 1), shift(x, -1, 1)) + y)", x="i32[h, w]", y="i32[h, w]"
    )
    assert "tile stencil" in rules(subject)
    given = inputs_of(subject, h=3, w=8, y=0)
    given["x"][:], given["y"][2] = [[1], [2], [3]], 1
    kernel = build(subject, on="cuda-sim")
    assert (kernel(**given)["out"] == 12).all()
    given["y"][2, 5] = 0
    with pytest.raises(RunError, match="zero"):
        kernel(**given)


def test_an_array_that_was_not_needed_is_not_read():
    risky = node("Pipe", text("12 // y"), "risky")
    body = "tabulate(lambda i: x[max(i - 1, 0)] + x[i] + (q[min(i + 1, n - 1)] if x[i] > 9 else 0), n)"
    agrees(graph(text(body, q=risky), x="i32[n]", y="i32[n]"), {"n": 40})


def test_neighbours_share_loads_and_the_first_stage():
    ptx = Ptx(CASES["separable"], h=4096, w=4096)
    assert (ptx.wide("ld.global"), ptx.count("ld.global"), ptx.wide("st.global")) == (36, 36, 8)
    # For 32 elements: the first stage on 12 rows and the second on 8, not 5 + 1 stages for each.
    assert ptx.count(r"(add|mul|fma)(\.rn)?\.f32") <= 5 * 4 * (12 + 8)
    assert ptx.local_bytes == ptx.resources.shared == ptx.count(r"(div|rem)\.[su]64") == 0


@pytest.mark.parametrize("name", ["weights in loops", "one flat loop", "records"])
def test_cells_stay_in_registers(name):
    assert Ptx(CASES[name], h=4096, w=4096).local_bytes == 0


def test_the_variant_follows_size_and_alignment():
    subject = CASES["separable"]
    chosen = [trace(subject, h=64, w=64), trace(subject, h=64, w=65), trace(subject, aligned=False, h=64, w=64)]
    assert [entry.rpartition("_")[2] for (entry,) in chosen] == ["x4", "x1", "x1"]
    assert trace(subject, h=1 << 16, w=1 << 16)[0].endswith("_i64")


@pytest.mark.parametrize(
    ("hint", "tiled"), [({"kind": "Vectorized", "width": 2}, True), ({"kind": "Tiled", "size": 96}, False)]
)
def test_hints_are_granted(hint, tiled):
    settings = {key: value for key, value in hint.items() if key != "kind"}
    subject = graph(node(hint["kind"], text(SEPARABLE), **settings), x="f32[h, w]")
    assert ("tile stencil" in rules(subject), warnings(subject)) == (tiled, [])
    agrees(subject, {"h": 9, "w": 6}, devices=["cuda-sim"])
