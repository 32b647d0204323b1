import pytest

from tests.lowering.kit import Ptx, agrees, graph, rules
from tests.model.graphs import sym, text, under

SIZES = [{"n": n, "m": 3} for n in (0, 1, 5, 256, 2051)]
BODY = "{a: f32, b: f32, c: f32, d: f32, e: f32}[n]"
STEP = "map(lambda p: {'a': p.a + p.d, 'b': p.b * p.e, 'c': p.c, 'd': p.d - 1, 'e': p.a}, x)"
CASES = {
    "records": graph(STEP, x=BODY),
    "to plain": graph("map(lambda p, s: p.a * s + p.e, x, y)", x=BODY, y="f32[n]"),
    "from plain": graph("map(lambda s: (s, f32(s) + 1, s > 0), y)", y="i32[n]"),
    "pixels": graph(
        "map(lambda row: map(lambda p: {'r': p.b, 'g': p.g + 1, 'b': p.r}, row), x)", x="{r: u8, g: u8, b: u8}[m, n]"
    ),
    "short rows": graph("map(lambda v: v / sqrt(sum(v * v) + 1), x)", x="f32[n, 3]"),
    "listed": graph("map(lambda a, b: [a[1] * b[2], a[2] * b[0], a[0] * b[1]], x, y)", x="f16[n, 3]", y="f16[n, 3]"),
    "small matrices": graph("map(lambda a, v: map(lambda r: dot(r, v), a), x, y)", x="i32[n, 2, 4]", y="i32[n, 4]"),
    "and a neighbour": graph("map(lambda p, q: (p.a, q.b, p.c), x, x[n - 1 - iota(n)])", x=BODY),
}


@pytest.mark.parametrize("name", CASES)
def test_results(name):
    assert "stage records" in rules(CASES[name])
    agrees(CASES[name], *SIZES)


def test_in_place():
    subject = graph({"x": text(STEP, x=under("Ownership", sym("x", BODY), ownership="Owned"))})
    assert {"stage records", "write in place"} <= rules(subject)
    agrees(subject, *SIZES)


def test_device_memory_moves_16_bytes_at_a_time():
    ptx = Ptx(CASES["records"], n=1 << 24)
    assert ptx.wide("ld.global") == ptx.wide("st.global") == 5
    assert ptx.local_bytes == 0


def test_rows_that_are_looked_up_are_left_to_a_thread_for_each_strip():
    assert "stage records" not in rules(graph("table[k]", table="f32[m, 16]", k="i32[n]"))


def test_records_that_fill_a_wide_access_need_no_staging():
    assert "stage records" not in rules(graph("map(lambda p: (p.b, p.a), x)", x="{a: f32, b: f32}[n]"))
