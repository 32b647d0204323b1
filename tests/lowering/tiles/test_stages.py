import pytest

from tests.lowering.kit import Ptx, agrees, graph, rules, trace, warnings
from tests.model.graphs import inside, node, sym, text

SIZES = [{"h": h, "w": w, "n": h * w, "p": 2} for h, w in ((0, 3), (1, 1), (2, 7), (35, 67), (64, 64))]
CROSS = "shift(a, -1, 0) + 2 * shift(a, 1, 0) - shift(a, -2, 1) + 3 * shift(a, 1, 1)"


def staged(source, *steps):
    """Each step is a formula of `a`, the one before it, and `first`. All but the last are Pipes."""
    value, first = sym("x", source), None
    for number, step in enumerate(steps):
        value = text(step, a=value, **({"first": first} if "first" in step else {}))
        if number < len(steps) - 1:
            value = node("Pipe", value, f"stage{number}")
            first = first or value
    return graph(inside("Spatial", value))


CASES = {
    "separable": staged("f32[h, w]", "shift(a, -2, 1) + a + shift(a, 2, 1)", "shift(a, -2, 0) - shift(a, 1, 0)"),
    "three deep": staged("i32[h, w]", CROSS, CROSS, CROSS, f"{CROSS} + shift(first, 1, 1)"),
    "wrapped": staged("i16[h, w]", CROSS, "roll(a, 3, 0) + roll(a, -1, 1)", "roll(a, 1, 0) * roll(a, 2, 1)"),
    "default outside": staged("f16[h, w]", "a + 1", CROSS, "tabulate(lambda i, j: get_or(a, 5, i - 1, j + 2), h, w)"),
    "shrinking": staged(
        "f32[h + 2, w + 1]",
        "a * a",
        "tabulate(lambda i, j: a[i, j] - a[i, j + 1], h + 2, w)",
        "tabulate(lambda i, j: sum(tabulate(lambda t: a[i + t, j], 3)), h, w)",
    ),
    "planes": staged("u8[p, h, w]", "a + shift(a, 1, 0)", "shift(a, 1, 1) ^ shift(a, -1, 2)"),
    "line": staged("f32[n]", "a * a", "shift(a, -3) + a", "shift(a, 2) - a"),
}


@pytest.mark.parametrize("name", CASES)
def test_results(name):
    assert "stage on chip" in rules(CASES[name]) & rules(CASES[name], "metal")
    assert warnings(CASES[name]) == []
    agrees(CASES[name], *SIZES)


def test_a_fold_of_a_staged_fold_is_left_to_one_block():
    total = node("Pipe", text("sum(x)"), "total")
    agrees(graph(inside("Spatial", text("amax(x - s)", s=total)), x="i32[n]"), {"n": 70}, devices=["cuda-sim"])


def test_one_launch_with_the_tile_and_its_halo_in_shared_memory():
    assert len(trace(CASES["separable"], h=512, w=512)) == 1
    ptx = Ptx(CASES["separable"], h=512, w=512)
    assert (ptx.resources.shared, ptx.local_bytes) == ((32 + 2 + 1) * 64 * 4, 0)


@pytest.mark.parametrize("last", ["transpose(a)", "shift(a, 1, 0) + roll(a, 1, 0)", "shift(a, 99, 1)"])
def test_a_stage_that_has_no_tile_says_so(last):
    subject = staged("f32[h, w]", CROSS, last)
    assert "stage on chip" not in rules(subject)
    assert any("registers" in message for message in warnings(subject))
    agrees(subject, SIZES[3], devices=["cuda-sim"])
