import pytest

from tests.lowering.kit import Ptx, agrees, graph, rules, trace, warnings
from tests.model.graphs import node, text

SIZES = [{"h": h, "w": w, "p": 2} for h, w in ((0, 20), (3, 70), (16, 16), (80, 144), (67, 35))]
CASES = {
    "plain": graph("transpose(x)", x="f32[h, w]"),
    "bytes": graph("transpose(x)", x="u8[h, w]"),
    "fused": graph("transpose(f32(x) * y + bias) - z", x="f16[h, w]", y="f32[h, w]", bias="f32[w]", z="f32[w, h]"),
    "symmetric": graph("x + transpose(x)", x="i64[h, h]"),
    "last two axes": graph("permute(x, 0, 2, 1)", x="bf16[p, h, w]"),
    "all reversed": graph("permute(x, 2, 1, 0) > 0", x="i16[h, p, w]"),
    "channels last": graph("permute(x, 1, 2, 0)", x="f16[24, h, w]"),
    "turned": graph("tabulate(lambda i, j: x[j, w - 1 - i], w, h)", x="f32[h, w]"),
    "records": graph("transpose(x)", x="{a: f32, b: i32}[h, w]"),
    "two outputs": graph({"a": "transpose(x) * z", "b": "transpose(x > 1)"}, x="f32[h, w]", z="f32[w, h]"),
    "chosen": graph("tabulate(lambda i, j: x[j, i] if z[i, j] > 0 else z[i, j], w, h)", x="f32[h, w]", z="f32[w, h]"),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_results(name):
    assert "tile transpose" in rules(CASES[name])
    agrees(CASES[name], *SIZES)


def test_both_sides_move_16_bytes_at_a_time():
    ptx = Ptx(CASES["plain"], h=4096, w=4096)
    assert ptx.wide("ld.global") == ptx.count("ld.global") == ptx.wide("st.global") == ptx.count("st.global") == 4
    assert (ptx.resources.shared, ptx.local_bytes) == (64 * 65 * 4, 0)


def test_a_thread_takes_all_the_channels_of_its_pixels():
    subject = graph("permute((f32(x) - f32([1, 2, 3])) / 256, 2, 0, 1)", x="u8[h, w, 3]")
    ptx = Ptx(subject, h=4096, w=4096)
    assert (ptx.count("ld.global"), ptx.wide("st.global"), ptx.local_bytes) == (3, 6, 0)
    agrees(subject, *SIZES)


def test_narrow_arrays_and_whole_rows_need_no_tile():
    assert "tiled" not in trace(CASES["plain"], h=1 << 20, w=3)[0]
    assert "tile transpose" not in rules(graph("transpose(x)", x="f32[p, h, w]"))


def test_a_tile_is_granted():
    subject = graph(node("Tiled", text("transpose(x)"), size=16), x="f16[h, w]")
    assert "tile transpose" in rules(subject) and warnings(subject) == []
    agrees(subject, *SIZES, devices=["cuda-sim"])
