"""Kernels among threads, forks and pickles."""

import copy
import multiprocessing
import operator
import os
import pickle
import signal
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest

import ikun
from ikun.model.document.file import dumps
from ikun.runtime import build, load, toolchain
from ikun.runtime.simulator import SimulatorFault
from tests.runtime.graphs import GRAPHS, VECTOR, assert_close, document, floats, graph, node

DOUBLE = graph({**VECTOR, "spare": "f32"}, {"y": "2 * x"})
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")


def pickled(thing):
    return pickle.loads(pickle.dumps(thing))


def holds_in_a_child(check):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("clone", [pickled, copy.deepcopy, copy.copy])
def test_a_copy_of_a_kernel_outlives_it(device, clone):
    kernel = clone(clone(build(DOUBLE, on=device)))
    assert kernel.device == device
    assert kernel(x=[1.0], spare=0)["y"] == 2


@pytest.mark.parametrize("on", ["reference", "cpu"])
@pytest.mark.parametrize("name", GRAPHS)
def test_every_kind_of_plan_is_pickled(name, on):
    kernel, inputs = build(GRAPHS[name][0], on=on), GRAPHS[name][1]
    got = pickled(kernel)(**inputs(70))
    for key, want in kernel(**inputs(70)).items():
        assert_close(got[key], want)


def test_a_deep_program_is_pickled():
    steps = [node(f"s{k}", "Formula", {"v": f"s{k - 1}" if k else "inx"}, text="abs(v - 1)") for k in range(1200)]
    assert pickled(build(graph({"x": "f32"}, {"y": "s1199"}, *steps), on="reference"))(x=1300)["y"] == 100


@pytest.mark.parametrize("on", ["reference", "cpu"])
def test_a_copy_runs_the_code_that_was_trusted_and_no_other(tmp_path, on):
    source = tmp_path / "f.h"
    source.write_text("float f(float v) { return 2 * v; }\n")
    call = node(
        "call", "CrossLangCall", {"args": ["inx"]}, language="c", module_path="f.h", function_name="f", type="f32"
    )
    (tmp_path / "g.ikun.json").write_text(document({"x": "f32"}, {"y": "call"}, call))
    trusted = ikun.load(tmp_path / "g.ikun.json")
    kernel = build(trusted, on=on, trusted=True)
    source.write_text("float f(float v) { return 3 * v; }\n")
    assert pickled(kernel)(x=1)["y"] == 2
    with pytest.raises(ikun.GraphError, match="trust"):
        build(pickled(trusted), on=on)


def test_graphs_sources_and_errors_keep_their_attributes():
    assert dumps(pickled(DOUBLE)) == dumps(DOUBLE)
    compiled = ikun.compile(GRAPHS["gather"][0], "cpu")
    assert (pickled(compiled).source, pickled(compiled).origins) == (compiled.source, compiled.origins)
    with pytest.raises(ikun.RunError) as run:
        load(copy.deepcopy(compiled), "cpu")(k=[9])
    with pytest.raises(ikun.GraphError) as mistyped:
        build(graph({"x": "f32", "k": "i32"}, {"y": "x + k"}))
    fault = SimulatorFault("a race")
    fault.node, fault.lines = "f", (3, 4)
    for error in run.value, mistyped.value, fault:
        again = pickled(error)
        assert (type(again), str(again), vars(again)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_a_pool_runs_a_kernel_and_reports_its_errors(method):
    kernel = build(GRAPHS["gather"][0], on="cpu")
    good, bad = partial(kernel, k=[2]), partial(kernel, k=[9])
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.map_async(operator.call, [good, good]).get(60) == [good()] * 2
        with pytest.raises(ikun.RunError, match="range") as caught:
            pool.map_async(operator.call, [bad]).get(60)
    assert caught.value.node == "formulaout"


@needs_fork
@pytest.mark.parametrize("on", ["cpu", "cuda-sim"])
def test_a_child_that_is_forked_during_a_call_can_call(on):
    kernel, x = build(DOUBLE, on=on), floats(1 << 19)
    called, done, right = threading.Event(), threading.Event(), []

    def doubles():
        return (kernel(x=x)["y"] == 2 * x).all()

    def keep_calling():
        while not done.is_set():
            called.set()
            right.append(doubles())

    (thread := threading.Thread(target=keep_calling)).start()
    try:
        called.wait()
        assert all(holds_in_a_child(doubles) for _ in range(3))
    finally:
        done.set()
        thread.join()
    assert all(right)


@needs_fork
def test_a_child_that_is_forked_during_a_build_does_not_hold_it_up(tmp_path, monkeypatch):
    """The compiler waits for the end of its input, so the child must not inherit that pipe."""
    monkeypatch.setenv("IKUN_CACHE", str(tmp_path))
    started, forked, communicate = threading.Event(), threading.Event(), subprocess.Popen.communicate

    def slowly(*arguments):
        if not started.is_set():
            started.set()
            forked.wait(0.3)
        return communicate(*arguments)

    monkeypatch.setattr(toolchain.subprocess.Popen, "communicate", slowly)
    (thread := threading.Thread(target=build, args=(DOUBLE, "cpu"))).start()
    started.wait()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        forked.set()
        assert pool.apply_async(build, (DOUBLE, "cpu")).get(60)(x=[1.0])["y"] == 2
        thread.join(30)
        assert not thread.is_alive()


AFTER_THE_END = """
import atexit, sys, threading, numpy as np, ikun
def work(on):
    threading.main_thread().join() if threading.current_thread() is not threading.main_thread() else None
    print(ikun.build(ikun.load(sys.argv[1]), on=on)(x=np.ones(1 << 19, np.float32))["y"].sum(), flush=True)
atexit.register(work, "cpu")
threading.Thread(target=work, args=("cpu",)).start()
"""


def test_a_kernel_is_built_and_run_after_the_main_script_has_ended(tmp_path):
    ikun.save(DOUBLE, tmp_path / "g.ikun.json")
    done = subprocess.run(
        [sys.executable, "-c", AFTER_THE_END, tmp_path / "g.ikun.json"], capture_output=True, text=True
    )
    assert (np.float32(done.stdout.split()).tolist(), done.stderr) == ([1 << 20] * 2, "")
