import pytest

from tests.lowering.kit import Ptx, agrees, graph, schedules, trace

POINTS = {"a": "f32[m, k]", "b": "f32[n, k]"}
DISTANCES = "map(lambda c: sum((p - c) ** 2), b)"
CASES = {
    "nearest": graph(f"map(lambda p: argmin({DISTANCES}), a)", **POINTS),
    "how far": graph(f"map(lambda p, s: sqrt(amin({DISTANCES}) / f32(k)) + s, a, start)", start="f32[m]", **POINTS),
    "two layers": graph(
        "map(lambda p: dot(max(map(lambda c: dot(p, c), transpose(b)) + bias, 0), v), a)",
        a="i32[m, k]", b="i32[k, n]", bias="i32[n]", v="i32[n]",
    ),
    "batches": graph(
        f"map(lambda a, b: map(lambda p: amax({DISTANCES}), a), x, y)", x="f16[2, m, k]", y="f16[2, n, k]"
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_results(name):
    assert schedules(CASES[name], m=2052, n=68, k=4) == ["folded product"]
    agrees(CASES[name], {"m": 2052, "n": 68, "k": 4}, {"m": 2050, "n": 17, "k": 19}, devices=["cuda-sim"])
    agrees(CASES[name], {"m": 2050, "n": 67, "k": 2}, {"m": 6, "n": 3, "k": 5}, devices=["metal-sim"])


def test_one_launch_whose_loop_reads_wide_and_spills_nothing():
    sizes = {"m": 1 << 20, "n": 256, "k": 128}
    assert len(trace(CASES["nearest"], **sizes)) == 1
    ptx = Ptx(CASES["nearest"], **sizes)
    assert ptx.count("cp.async.cg") > 0 == ptx.count("ld.global")
    assert 2 * ptx.wide("ld.shared") == ptx.count("ld.shared") > 0  # the others are for a sum's last few terms
    assert ptx.local_bytes == 0


def test_few_rows_take_another_schedule():
    assert "chained" not in trace(CASES["nearest"], m=8, n=1 << 20, k=128)[0]
