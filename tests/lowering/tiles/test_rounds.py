import pytest

from tests.lowering.kit import Ptx, agrees, graph, rules, trace, warnings
from tests.model.graphs import loop, node, put, reg, sym, text

SIZES = [
    {"h": h, "w": w, "n": w * h, "p": 2, "steps": steps}
    for h, w, steps in ((1, 1, 5), (0, 4, 2), (2, 4, 0), (3, 8, 4), (33, 132, 7), (18, 29, 6), (16, 4, 9))
]
DIFFUSE = "u + 0.125 * (shift(u, -1, 0) + shift(u, 1, 0) + shift(u, -1, 1) + shift(u, 1, 1) - 4 * u)"


def repeated(step, start="f32[h, w]", wrap=lambda repeat: repeat, **others):
    u = reg(sym("start", start))
    return graph(wrap(loop(sym("steps", "i32"), put(u, text(step, u=u)))), **others)


def waves():
    now, before = reg(sym("a", "f32[h, w]")), reg(sym("b", "f32[h, w]"))
    step = text(
        "u - old + 0.25 * (shift(u, -1, 0) + shift(u, 1, 0) + roll(u, 1, 1) + roll(u, -1, 1))", u=now, old=before
    )
    both = loop(sym("steps", "i32"), put(now, step), put(before, now))
    return graph({"now": text("r[0]", r=both), "before": text("r[1]", r=both)})


CASES = {
    "clamped": repeated(DIFFUSE),
    "wrapped": repeated("roll(u, 1, 0) ^ roll(roll(u, -1, 0), 1, 1) + roll(u, -1, 1)", "u8[h, w]"),
    "corners": repeated("shift(shift(u, 1, 0), 1, 1) - 3 * shift(shift(u, -1, 0), -1, 1)", "i64[h, w]"),
    "far and one-sided": repeated("shift(u, 2, 1) + 3 * shift(u, -2, 1) + shift(u, -2, 0)", "i32[h, w]"),
    "fixed border": repeated(
        "tabulate(lambda i, j: u[i - 1, j] + u[i + 1, j] - u[i, j + 1] + i32(i - j)"
        " if 0 < i < h - 1 and j < w - 1 else u[i, j], h, w)",
        "i32[h, w]",
    ),
    "zero outside": repeated(
        "tabulate(lambda i, j: get_or(u, 0, i + 1, j - 1) + get_or(u, 1, i - 1, j), h, w)", "i16[h, w]"
    ),
    "with a source": repeated(
        "roll(u, 1, 0) + roll(u, -1, 1) * g + shift(f, 1, 1) - shift(f, -1, 0)",
        "i32[h, w]", f="i32[h, w]", g="i32[w]",
    ),
    "halves": repeated("max(shift(u, 1, 0), shift(u, -1, 1)) - 1", "f16[h, w]"),
    "flags": repeated("shift(u, 1, 0) != shift(u, -1, 1)", "bool[h, w]"),
    "line": repeated("shift(u, -1) + 2 * shift(u, 1)", "i32[n]"),
    "planes": repeated("shift(u, -1, 1) + 2 * roll(u, 1, 2)", "i32[p, h, w]"),
    "two states": waves(),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_results(name):
    assert "several rounds" in rules(CASES[name])
    agrees(CASES[name], *SIZES)


@pytest.mark.parametrize(
    "step", ["shift(u, 1, 0) + roll(u, 1, 0)", "shift(u, 1, 0) + u[h - 1 - iota(h)]", "shift(u, 1, 1) - sum(u)"]
)
def test_other_steps_take_a_launch_for_each_round(step):
    subject = repeated(step, "i32[h, w]")
    assert "several rounds" not in rules(subject)
    agrees(subject, *SIZES[2:5], devices=["cuda-sim"])


def test_launches_and_copies():
    def done(**given):
        return [step.rpartition("_")[2] for step in trace(CASES["clamped"], h=4096, w=4096, **given)]

    assert done(steps=20) == ["x4"] * 5
    assert done(steps=1) == ["x4"]
    assert done(steps=0) == ["copy"]
    assert done(steps=5, aligned=False) == ["copy", "x4", "x4"]
    assert "copy" not in trace(repeated("u * u + 1"), h=8, w=8, steps=3)


def test_rounds_touch_no_memory():
    ptx = Ptx(CASES["clamped"], h=4096, w=4096, steps=20)
    assert ptx.wide("ld.global") == ptx.count("ld.global") == 12 + 2 * 4
    assert ptx.wide("st.global") == ptx.count("st.global") == 12
    assert ptx.count("ld|st|bar|div|rem", ptx.loop) == ptx.local_bytes == 0


def test_unrolled_sets_the_rounds_for_each_launch():
    subject = repeated(DIFFUSE, wrap=lambda repeat: node("Unrolled", repeat, factor=3))
    assert warnings(subject) == []
    assert len(trace(subject, h=64, w=64, steps=9)) == 3
    agrees(subject, *SIZES, devices=["cuda-sim"])


def test_a_scan_that_ignores_its_elements_keeps_every_round():
    agrees(graph("scan(lambda u, _: shift(u, 1) + 1, x, y)", x="f16[w]", y="f32[h]"), {"h": 5, "w": 8})
