import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ikun import RunError
from ikun.runtime import build, toolchain
from ikun.runtime.calling import pool
from ikun.runtime.calling.direct import DirectKernel
from ikun.runtime.devices import cpu
from ikun.runtime.measuring import timing
from tests.runtime.graphs import GRAPHS, VECTOR, floats, graph

LARGE = 1 << 19


@pytest.fixture(scope="module")
def double():
    return build(graph(VECTOR, {"y": "2 * x"}), on="cpu")


def test_a_large_outputs_memory_is_reused_only_after_its_last_view(double):
    x = floats(LARGE)
    view = double(x=x)["y"][::2]
    address = view.ctypes.data
    other = double(x=-x)["y"]
    assert (view == 2 * x[::2]).all()
    assert not np.shares_memory(view, other)
    del view
    assert double(x=x)["y"].ctypes.data == address


def test_the_short_way_through_a_call_takes_what_the_general_way_does():
    kernel = build(graph({"a": "f32", "x": "f32[h, w]"}, {"y": "a * x", "same": "x", "total": "x.sum()"}), on="cpu")
    assert isinstance(kernel, DirectKernel)
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(3, 4)
    for given in x, x.T, x[::-1, ::2], x[:0], unaligned, x.astype(">f4"), x.tolist(), np.broadcast_to(x[0], (2, 4)):
        for a in 2, np.float32(2), np.array(2, np.float32):
            got, want = kernel(a=a, x=given), np.asarray(given)
            assert np.array_equal(got["y"], 2 * want) and got["total"].shape == () and got["total"] == want.sum()
            assert np.array_equal(got["same"], want) and not np.shares_memory(got["same"], want)
    for inputs, message in (
        ({"a": 2, "y": x}, "no input 'y'"),
        ({"b": 2, "x": x}, "'a' is missing"),
        ({"a": x, "x": x}, "one float32"),
        ({"a": 2, "x": x[0]}, "must have shape"),
        ({"a": 2, "x": x.astype(float)}, "must be float32"),
    ):
        with pytest.raises(RunError, match=message):
            kernel(**inputs)


def test_the_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(pool, "MOST_KEPT", 5 << 20)
    arrays = [pool.empty(2 << 20, "uint8") for _ in range(4)]
    del arrays
    assert 0 < sum(block.size for block in pool._blocks) <= 5 << 20


def test_measuring_the_copy_rate_keeps_no_memory(double):
    assert timing.copy_rate(double, 2 << 20) > 0
    assert not pool._blocks


def test_many_short_launches_in_a_row_each_see_the_last():
    x = floats(200_000)
    got, want = (build(GRAPHS["repeat"][0], on=on)(x=x, steps=200)["u"] for on in ("cpu", "reference"))
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_threads_may_share_a_kernel(double):
    x = floats(LARGE)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda scale: double(x=x * scale)["y"], range(8)))
    assert all((y == 2 * (x * scale)).all() for scale, y in enumerate(results))


def test_a_copy_is_shared_between_threads_with_its_offsets(double):
    source, target = np.arange(1 << 20, dtype=np.int32), np.zeros(1 << 20, np.int32)
    double.new_host().copy(target, source, 4 * 999_999, 8, 4)
    assert (target[2:][:999_999] == source[1:][:999_999]).all()
    assert not target[:2].any() and not target[1_000_001:].any()


def test_a_second_build_runs_no_compiler(double, monkeypatch):
    monkeypatch.setattr(toolchain, "zig", None)
    assert build(graph(VECTOR, {"y": "2 * x"}), on="cpu")(x=[1.0])["y"] == 2


def test_timing_counts_launches_and_leaves_an_owned_input_alone():
    inputs = GRAPHS["owned"][1](100)
    measured = timing.time_kernel(build(GRAPHS["owned"][0], on="cpu"), inputs, budget=0.001)
    assert (inputs["x"] == floats(100)).all()
    assert [count for count, _ in measured.launches.values()] == [1]


@pytest.mark.parametrize("triple", ["aarch64-linux-gnu", "aarch64-apple-macos11"])
def test_the_thread_pool_builds_for_other_machines(triple):
    assert b"forget_threads" in cpu.build_thread_pool(triple).read_bytes()


def test_a_slow_link_for_windows_says_what_it_is_doing(tmp_path, monkeypatch, caplog):
    (tmp_path / "cc").write_text("")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(toolchain, "zig_path", lambda: sys.executable)
    monkeypatch.setattr(toolchain, "SLOW_LINK", 60)
    toolchain.link(tmp_path / "a.o", tmp_path / "a.so", "x86_64-windows-gnu")
    assert not caplog.text
    (tmp_path / "cc").write_text("import time; time.sleep(0.1)")
    monkeypatch.setattr(toolchain, "SLOW_LINK", 0.01)
    toolchain.link(tmp_path / "a.o", tmp_path / "a.so", "x86_64-windows-gnu")
    assert "only the first time" in caplog.text
