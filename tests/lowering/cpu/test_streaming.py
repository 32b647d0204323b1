"""Results that exceed the cache go straight to memory, and are the same."""

import numpy as np
import pytest

from ikun import RunError, build, compile
from ikun.lowering.schedule.cpu import streaming
from ikun.runtime import toolchain
from ikun.runtime.calling import pool
from tests.lowering.cpu.forms import over
from tests.lowering.kit import agrees, graph, rules
from tests.model.graphs import fn, node, sym, text, when

NORM = {"sum": "x + y", "scaled": "f32(x + y) * amax(f32(x + y), 1, keepdims=True)"}
STREAMED = {
    "flat": graph("x * 3 + 1", x="u8[h, w]"),
    "two widths": graph(NORM, x="f16[h, w]", y="f16[h, w]"),
    "kept values": graph("e = exp2(x - amax(x, 1, keepdims=True))\ne * amax(e, 1, keepdims=True)", x="f32[h, w]"),
    "planes": graph("x[:, None] * i32(arange(5))[:, None] - sum(x, 1)[:, None, None]", x="i32[h, w]"),
    "gathered rows": graph("x[i64(x[:, 0] & 1023) % h]", x="i32[h, w]"),
    "stencil": graph("shift(x, 2, 1) - shift(x, -1, 1) * shift(x, 1, 0)", x="f32[h, w]"),
    "zero border": graph("np.pad(x, 2) + 1", x="i16[h, w]"),
    "joined": graph("np.concatenate([x, x + 1], 1)", x="f64[h, w]"),
    "records": graph("map(lambda v: {'a': v, 'b': v + 1, 'c': v * 2}, x[0])", x="i32[h, w]"),
}


@pytest.fixture
def tiny_cache(monkeypatch, many_tasks):
    monkeypatch.setattr(streaming, "_CACHE_BYTES", 256)
    monkeypatch.setattr(streaming, "_FEWEST_TILES", 0)
    monkeypatch.setattr(pool, "SMALLEST", 1)  # its arrays start on a line


@pytest.mark.parametrize("name", STREAMED)
@pytest.mark.usefixtures("tiny_cache")
def test_rows_and_runs_that_start_anywhere_in_a_line(name):
    assert "stream stores" in rules(STREAMED[name], "cpu")
    agrees(STREAMED[name], *over("h w", (1, 5003), (67, 131), (9, 1024), (300, 3), (3, 333)), devices=["cpu"])


@pytest.mark.usefixtures("tiny_cache")
def test_a_fault_in_a_tile_stops_the_run():
    checked = when(text("v > 0"), sym("v"), node("Trap", "not positive"))
    subject = graph(node("Map", fn("v", checked), sym("x")), x="i32[n]")
    assert "stream stores" in rules(subject, "cpu")
    with pytest.raises(RunError, match="not positive"):
        build(subject, on="cpu")(x=np.int32(np.arange(5000) != 2600))


def test_a_result_that_does_exceed_the_cache():
    x = np.arange(2049 * 4099, dtype=np.int32).reshape(2049, -1)
    got = build(graph("x - x[0]", x="i32[h, w]"), on="cpu")(x=x)["out"]
    np.testing.assert_array_equal(got, x - x[0])


def test_what_would_not_gain_keeps_its_plain_stores():
    owned = node("WithConstraint", sym("x"), node("OwnershipConstraint", ownership="Owned"))
    for subject in (
        graph("exp(x)", x="f32[n]"),
        graph("x[at]", x="f32[n]", at="i32[m]"),
        graph("x + 1", x="f32[1000]"),
        graph({"x": text("a + 1", a=owned)}, x="f32[n]"),
    ):
        assert "stream stores" not in rules(subject, "cpu")


def test_clang_keeps_the_streaming_stores_of_every_result():
    source = compile(STREAMED["two widths"], "cpu").source
    flags = ("-x", "c++", "-march=x86-64-v4", "-mprefer-vector-width=512", "-O3", "-S", "-o", "-")
    assembly = toolchain.clang(*flags, text=source, triple="x86_64-linux-gnu")
    assert assembly.count("vmovnt") >= 128 * (2 + 4) // 64 and "prefetch" in assembly
