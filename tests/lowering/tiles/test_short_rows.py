import pytest

from tests.lowering.kit import Ptx, agrees, graph

NEAREST = "map(lambda p: argmin(map(lambda c: sum((p - c) ** 2), centres)), points)"


@pytest.mark.parametrize(("element", "length"), [("f32", 8), ("f16", 16), ("i32", 6), ("u8", 4)])
def test_results(element, length):
    subject = graph(NEAREST, points=f"{element}[n, {length}]", centres=f"{element}[k, {length}]")
    agrees(subject, {"n": 64, "k": 5}, {"n": 37, "k": 70})


def test_rows_are_read_16_bytes_at_a_time_and_the_loop_does_not_branch():
    ptx = Ptx(graph(f"i32({NEAREST})", points="f32[n, 8]", centres="f32[k, 8]"), n=1 << 22, k=64)
    loop = ptx.loop
    rounds = ptx.count(r"fma\.rn\.f32", loop) // (4 * 8)  # of four points each
    assert ptx.wide("ld.global", loop) == ptx.count("ld.global", loop) == 2 * rounds > 0
    assert ptx.count("bra", loop) == ptx.local_bytes == 0
