"""Python's signal handlers run during a kernel, and one that raises stops it."""

import contextlib
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

from ikun.runtime import build
from ikun.runtime.devices import cpu
from tests.runtime.graphs import graph, node

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows stops a kernel only between blocks")

# Never ends for an element below 9.
ENDLESS = graph(
    {"x": "f32[n]"},
    {"y": "map"},
    node("v", "Symbol", name="v"),
    node("r", "Reg", {"value": "v"}),
    node("next", "Formula", {"r": "r"}, text="sin(r) + 1"),
    node("update", "StateUpdate", {"target": "r", "value": "next"}),
    node("test", "Formula", {"r": "r"}, text="r < 9"),
    node("loop", "Repeat", {"count": "test", "body": "update"}),
    node("f", "Lambda", {"body": "loop"}, params=["v"]),
    node("map", "Map", {"f": "f", "x": ["inx"]}),
)
# Spends most of its time in the C library.
FOLD = graph({"n": "i64"}, {"y": "reduce(lambda a, i: pow(a, f64(0.5)) + f64(i % 2), f64(0), iota(n))"})


@contextlib.contextmanager
def signalled(handler, number=signal.SIGINT):
    """Sends the signal again and again, so that one comes while the kernel runs."""

    def send():
        while not done.wait(0.05):
            os.kill(os.getpid(), number)

    def in_a_kernel_only(_, frame):
        if "ikun" in frame.f_globals.get("__name__", "") and frame.f_code.co_name in ("launch", "run"):
            handler()

    done, sender, before = threading.Event(), threading.Thread(target=send), signal.signal(number, in_a_kernel_only)
    sender.start()
    try:
        yield
    finally:
        done.set()
        sender.join()
        signal.signal(number, before)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("on", ["cpu", "cuda-sim", "metal-sim"])
def test_an_endless_loop_is_stopped_and_the_kernel_stays_usable(on):
    kernel = build(ENDLESS, on=on)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt), signalled(interrupt):
            kernel(x=np.ones(20_000, np.float32))
        assert (kernel(x=np.full(20_000, 10, np.float32))["y"] == 10).all()


@pytest.mark.parametrize("stuck", [slice(None), slice(-1, None)])
def test_no_thread_runs_on_after_an_interrupt(monkeypatch, stuck):
    monkeypatch.setattr(cpu, "CORES", 4)
    kernel, x = build(ENDLESS, on="cpu"), np.full(1 << 20, 10, np.float32)
    x[stuck] = 1
    with pytest.raises(KeyboardInterrupt), signalled(interrupt):
        kernel(x=x)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.05


@pytest.mark.parametrize("on", ["cpu", "cuda-sim"])
def test_any_signal_can_stop_a_fold_on_one_thread(on):
    def give_up():
        raise TimeoutError

    kernel = build(FOLD, on=on)
    with pytest.raises(TimeoutError), signalled(give_up, signal.SIGUSR1):
        kernel(n=1 << 50)
    assert kernel(n=3)["y"] == 1


@pytest.mark.parametrize("on", ["cpu", "cuda-sim"])
def test_a_handler_that_does_not_raise_leaves_the_result_right(on):
    kernel, handled, n = build(FOLD, on=on), [], 1000
    want = kernel(n=n)["y"]  # it has long settled
    with signalled(lambda: handled.append(True)):
        while len(handled) < 3:
            n *= 2
            assert kernel(n=n)["y"] == want
