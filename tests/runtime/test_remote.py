"""Kernels on another machine, through a real sshd. The far Python has only the packages that it is said to need."""

import gc
import json
import multiprocessing
import os
import pickle
import shlex
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import NoneType

import numpy as np
import pytest

import ikun
from ikun.cli import main
from ikun.model.samples.data import Samples
from ikun.runtime import measuring, nvrtc, tune
from ikun.runtime.devices import _as_packages, device_named
from ikun.runtime.remote import link, wire
from ikun.runtime.remote.address import Address, parse
from tests.model.graphs import export, graph_of, loop, put, reg, sym, text
from tests.runtime import ssh_server
from tests.runtime.graphs import GRAPHS, VECTOR, assert_close, floats, graph
from tests.runtime.ssh_server import wait_until
from tests.runtime.stand_ins import libcuda

sshd = ssh_server.sshd
DOUBLE, X = graph(VECTOR, {"y": "2 * x"}), floats(100)


def endless():
    state = reg(sym("a", "f32"))
    return graph_of(export("out", loop(text("s > 0", s=state), put(state, text("s + 1", s=state)))))


def run_there(on, code, **names):
    device_named(on).ask(NoneType, exec, code, names)


def far_id(on):
    return device_named(on).ask(int, os.getpid)


def when_running(on, folder):
    """Gives a function that waits until the far side has launched a kernel."""
    mark = folder / "launched"
    code = "from ikun.runtime.devices.cpu import CpuHost as H; launch = H.launch\n"
    run_there(on, f"{code}H.launch = lambda *all: (open({str(mark)!r}, 'w').close(), launch(*all))")
    return lambda: wait_until(mark.exists)


def assert_nothing_left(sshd):
    wait_until(lambda: not sshd.processes())
    assert not list((sshd.folder / "tmp").iterdir())


@pytest.mark.parametrize(
    ("written", "address", "device"),
    [
        ("ssh://Box/cuda", Address("Box"), "cuda"),
        ("ssh://me@corp@gpu-1.lab:2222/metal", Address("gpu-1.lab", "me@corp", 2222), "metal"),
        ("ssh://[::1]:22/cpu?python=~/my env/bin/python", Address("::1", None, 22, "~/my env/bin/python"), "cpu"),
    ],
)
def test_an_address_is_read(written, address, device):
    assert parse(written) == (address, device)


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("ssh://-v/cpu", "the host must start"),
        ("ssh://-v@far/cpu", "the user must start"),
        ("ssh://a;b/cpu", "the host"),
        ("ssh://$(b)@far/cpu", "the user"),
        ("ssh://a b/cpu", "the host"),
        ("ssh://far\n/cpu", "the host"),
        ("ssh:///cpu", "the host"),
        ("ssh://far:0/cpu", "the port"),
        ("ssh://far:-p/cpu", "the port"),
        ("ssh://far", r"write ssh://\[user@\]host"),
        ("ssh://far/cpu?pyton=x", r"\?python=PATH"),
        ("ssh://far/cpu?python=-c", "a program's name"),
        ("ssh://far/cdua", "Did you mean 'cuda'"),
        ("ssh://far/reference", "no device 'reference'"),
    ],
)
def test_a_bad_address_is_refused_before_ssh_runs(written, words):
    with pytest.raises(ikun.GraphError, match=words):
        device_named(written)


def test_host_checking_is_left_to_the_users_config():
    command = " ".join(Address("far").command("pass")).lower()
    assert not any(word in command for word in ("hostkey", "knownhosts", "checkhost", "-f"))


@pytest.mark.parametrize("name", GRAPHS)
def test_each_kind_of_plan_gives_the_interpreters_answer(sshd, name):
    subject, inputs = GRAPHS[name]
    kernel, reference = ikun.build(subject, on=sshd.address()), ikun.build(subject, on="reference")
    for size in (0, 37, 20_000):
        got, want = kernel(**inputs(size)), reference(**inputs(size))
        assert list(got) == list(want)
        for output in want:
            assert_close(got[output], want[output])
            assert got[output].flags.writeable


def test_the_user_and_the_port_are_those_of_the_address(sshd):
    on = sshd.address(
        host=f"{sshd.user}@127.0.0.1:{sshd.port}",
    )
    kernel = ikun.build(DOUBLE, on=on)
    assert kernel.device == on and (kernel(x=X)["y"] == 2 * X).all()
    assert "Permission denied" in device_named(sshd.address(host="nobody-at-all@far")).lacks()


def test_a_kernel_for_fixed_sizes_is_pickled_and_runs_there_again(sshd):
    kernel = pickle.loads(pickle.dumps(ikun.build(DOUBLE, sshd.address(), sizes={"n": 100})))
    assert kernel.device == sshd.address()
    assert_close(kernel(x=X)["y"], 2 * X)


def test_an_owned_input_is_written_in_place_even_with_strides(sshd):
    subject, inputs = GRAPHS["owned"]
    want, given = ikun.build(subject, on="reference")(**inputs(9))["x"], inputs(9)
    given["x"] = np.repeat(given["x"], 2)[::2]
    assert ikun.build(subject, on=sshd.address())(**given)["x"] is given["x"]
    assert_close(given["x"], want)


def test_errors_are_those_of_a_local_device_and_keep_the_link(sshd):
    subject, first = GRAPHS["gather"][0], far_id(sshd.address())
    for inputs in ({"k": np.int32([7])}, {"k": X}, {}):
        errors = []
        for on in ("cpu", sshd.address()):
            with pytest.raises(ikun.RunError) as caught:
                ikun.build(subject, on=on)(**inputs)
            errors.append((str(caught.value), caught.value.node))
        assert errors[0] == errors[1]
    assert far_id(sshd.address()) == first


def test_a_simulator_there_launches_the_variants_that_it_would_here(sshd):
    here, there = (ikun.build(DOUBLE, on=on) for on in ("cuda-sim", sshd.address("cuda-sim")))
    launched = [[measuring.traced_call(each, {"x": x})[1] for x in (X, X[1:])] for each in (here, there)]
    assert launched[0] == launched[1] and launched[0][0] != launched[0][1]


def test_threads_share_a_kernel(sshd):
    kernel = ikun.build(DOUBLE, on=sshd.address())
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda size: kernel(x=floats(size))["y"], range(0, 40_000, 1000)))
    assert all((y == 2 * floats(len(y))).all() for y in results) and len(results[-1]) == 39_000


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forks_child_and_a_pickled_copy_work_beside_the_original(sshd):
    on = sshd.address()
    kernel, first = ikun.build(DOUBLE, on=on), far_id(on)

    def in_child():
        assert (kernel(x=X)["y"] == 2 * X).all() and far_id(on) != first

    (child := multiprocessing.get_context("fork").Process(target=in_child)).start()
    child.join()
    copy = pickle.loads(pickle.dumps(kernel))
    assert (child.exitcode, far_id(on), copy.device) == (0, first, on)
    assert (kernel(x=X)["y"] == copy(x=X)["y"]).all()


def test_the_far_side_forgets_a_kernel_that_is_dropped(sshd):
    count = "sum(type(each).__name__ == 'DirectKernel' for each in (gc.collect(), gc.get_objects())[1])"

    def kernels_there():
        gc.collect()
        return device_named(sshd.address()).ask(int, eval, f"(lambda gc: {count})(__import__('gc'))", {})

    before, kernel = kernels_there(), ikun.build(DOUBLE, on=sshd.address())
    assert kernels_there() == before + 1
    del kernel
    assert kernels_there() == before


def test_bench_and_tune_send_no_samples_and_fetch_no_outputs(sshd, tmp_path, monkeypatch, capsys):
    on, sizes, send, receive = sshd.address(), [], wire.Channel.send, wire.Channel.receive
    first = far_id(on)

    def counted(parts):
        sizes.append(sum(map(len, parts)))
        return parts

    monkeypatch.setattr(wire.Channel, "send", lambda self, parts: send(self, counted(parts)))
    monkeypatch.setattr(wire.Channel, "receive", lambda self: counted(receive(self)))
    monkeypatch.setattr(tune, "SETTINGS", {"Vectorized": (4,)})
    monkeypatch.setattr(tune, "_INTERPRETED_A_SECOND", 4000)
    ikun.save(DOUBLE, tmp_path / "g.json")
    for command, words in (("bench", "8 MB"), ("tune", "1 schedules")):
        with pytest.raises(SystemExit, match="0"):
            main([command, str(tmp_path / "g.json"), "--on", on, "--size", "n=1000000"])
        printed = capsys.readouterr().out
        assert on in printed and words in printed
    assert max(sizes) < 100_000 and far_id(on) == first


def test_samples_made_there_are_those_made_here(sshd):
    kernel = ikun.build(DOUBLE, on=sshd.address())
    inputs, x = measuring.sample_inputs(kernel, Samples(DOUBLE)), Samples(DOUBLE).arguments("x")["x"]
    assert not measuring.difference(kernel, inputs, {"y": 2 * x})
    assert "differ" in measuring.difference(kernel, inputs, {"y": x})


def test_an_unknown_host_key_is_refused_and_not_learnt(sshd):
    known = (sshd.folder / "known_hosts").read_text()
    with pytest.raises(ikun.RunError, match="Host key verification failed"):
        ikun.build(DOUBLE, on=sshd.address(host="stranger"))
    assert (sshd.folder / "known_hosts").read_text() == known


def test_what_the_far_side_lacks_is_named_with_its_command(sshd):
    empty, plain = sshd.python_with(), sshd.python_with("numpy")
    assert f'{empty} -m pip install "numpy>=2"' in device_named(sshd.address(python=empty)).lacks()
    assert f'{plain} -m pip install "ziglang==' in device_named(sshd.address(python=plain)).lacks()
    if sys.platform == "linux":
        advice = device_named(sshd.address("cuda", python=plain)).lacks()
        assert f'{plain} -m pip install "cuda-bindings' in advice and "ikun-studio[cuda]" not in advice
    on = sshd.address(python=sshd.python_with("numpy", "ziglang"))
    assert (ikun.build(DOUBLE, on=on)(x=X)["y"] == 2 * X).all()
    with pytest.raises(ikun.RunError, match="-m pip install ml_dtypes"):
        ikun.build(GRAPHS["narrow"][0], on=on)


def test_advice_for_the_far_side_names_the_packages_of_each_extra(monkeypatch):
    needs = ["numpy>=2", 'new>=13; sys_platform != "darwin" and extra == "cuda"', 'old<13; extra == "cuda12"']
    monkeypatch.setattr("importlib.metadata.requires", lambda _: needs)
    advice = _as_packages('it needs the cuda extra: pip install "ikun-studio[cuda]", or "ikun-studio[cuda12]"', "py")
    assert advice == 'it needs more packages: py -m pip install "new>=13", or "old<13"'


def test_the_pythons_path_stays_text(sshd):
    odd = "./no such; touch made $(touch made) 'python"
    assert "?python=PATH" in device_named(sshd.address(python=odd)).lacks()
    assert not (sshd.folder / "made").exists() and not Path("made").exists()


def test_a_login_may_print_and_the_home_folder_is_not_imported_from(sshd):
    sshd.disconnect()
    (sshd.folder / "tempfile.py").write_text("raise SystemExit('imported from the home folder')")
    chatty = sshd.folder / "chatty"
    chatty.write_text(
        f'#!/bin/sh\nprintf Welcome\ncd\nunset IKUN_CACHE XDG_CACHE_HOME\nexec {shlex.quote(str(sshd.python))} "$@"\n'
    )
    chatty.chmod(0o755)
    assert device_named(sshd.address(python=chatty)).versions()["NumPy"] == np.__version__
    ikun.build(DOUBLE, on=sshd.address(python=chatty))
    assert any((sshd.folder / ".cache/ikun-studio/kernels").iterdir())


def test_cuda_runs_there_on_the_stand_in_driver(sshd):
    if sys.platform != "linux" or not nvrtc.available() or libcuda.has_real_driver():
        pytest.skip("the stand-in driver is for Linux with cuda-bindings and no real driver")
    bindings = ("cuda-bindings", "cuda-pathfinder", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime")
    on = sshd.address("cuda", python=sshd.python_with("numpy", "ziglang", *bindings))  # the stand-in needs ziglang
    subject, inputs = GRAPHS["filter"]
    compiled = ikun.compile(subject, "cuda")
    install = "import sys; sys.path.append(root); from tests.runtime.stand_ins import libcuda\n"
    install += "libcuda.Driver().__enter__().knows(compiled)"
    run_there(on, install, root=str(Path(__file__).parents[2]), compiled=replace(compiled, lowering=None))
    kernel = ikun.build(subject, on=on)
    assert_close(kernel(**inputs(500))["kept"], ikun.build(subject, on="reference")(**inputs(500))["kept"])
    assert device_named(on).versions()["architecture"].startswith("sm_")


def reply(value, *arrays):
    return [json.dumps([None, value]).encode(), *arrays]


class Answering:
    """In place of the channel's other end."""

    def __init__(self, monkeypatch, parts):
        received = [np.frombuffer(part, np.uint8).copy() for part in parts]
        monkeypatch.setattr(wire.Channel, "send", lambda *_: None)
        monkeypatch.setattr(wire.Channel, "receive", lambda _: received)
        monkeypatch.setattr(link._Connection, "close", lambda _: setattr(self, "closed", True))


@pytest.mark.parametrize(
    "parts",
    [
        [],
        [pickle.dumps({"y": X})],
        [b"[" * 100_000],
        [b"[[1, 2], null]"],
        reply("done"),
        reply([[[[100]]], []]),
        reply([[[[100]]], []], X.tobytes()[1:]),
        reply([[[[99]]], []], X[1:].tobytes()),
        reply([[[[10, 10]]], []], X.tobytes()),
        reply([[[[100.0]]], []], X.tobytes()),
        reply([[[[100]]], []], X.tobytes(), b"more"),
    ],
    ids=lambda parts: str([part[:24] for part in parts[:1]]),
)
def test_a_malformed_reply_is_a_run_error_that_closes_the_link(sshd, monkeypatch, parts):
    kernel = ikun.build(DOUBLE, on=sshd.address())
    Answering(monkeypatch, reply([[[[100]]], []], X.tobytes()))
    assert (kernel(x=X)["y"] == X).all()
    far = Answering(monkeypatch, parts)
    with pytest.raises(ikun.RunError, match="reply from far is malformed"):
        kernel(x=X)
    assert far.closed


@pytest.mark.parametrize("stream", [b"Last login: today", b"IKUN\x01\0\0\0" + b"\xff" * 8, b"IKUN" + b"\xff" * 4])
def test_bytes_that_are_no_message_are_malformed(tmp_path, stream):
    (tmp_path / "stream").write_bytes(stream)
    with (tmp_path / "stream").open("rb", 0) as file, pytest.raises(wire.Malformed):
        wire.Channel(file, file).receive()


@pytest.mark.parametrize("ending", ["ssh dies", "the far side crashes", "the link goes silent", "Ctrl-C"])
def test_an_endless_kernel_ends_with_its_link_and_the_next_call_connects_again(sshd, tmp_path, ending):
    sshd.disconnect()
    on = sshd.address()
    kernel, far, running = ikun.build(endless(), on=on), far_id(on), when_running(on, tmp_path)
    ssh = link._links[device_named(on).address].connection._ssh
    if ending == "the link goes silent":
        run_there(on, "from ikun.runtime.remote import wire; wire.SILENCE_SECONDS = 1")

    def end():
        running()
        if ending == "the link goes silent":
            ssh.send_signal(signal.SIGSTOP)
            wait_until(lambda: far not in sshd.processes())
            ssh.send_signal(signal.SIGCONT)
        elif ending == "Ctrl-C":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        else:
            os.kill(*{"ssh dies": (ssh.pid, signal.SIGKILL), "the far side crashes": (far, signal.SIGSEGV)}[ending])

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        ThreadPoolExecutor() as other,
        pytest.raises(KeyboardInterrupt if ending == "Ctrl-C" else ikun.RunError) as caught,
    ):
        other.submit(end)
        kernel(a=1.0)
    signal.signal(signal.SIGINT, handler)
    assert ("SIGSEGV" in str(caught.value)) == (ending == "the far side crashes")
    assert_nothing_left(sshd)
    if ending == "ssh dies":
        assert kernel(a=-1.0)["out"] == -1


def test_killing_this_side_in_mid_kernel_leaves_nothing(sshd, tmp_path):
    sshd.disconnect()
    ikun.save(endless(), tmp_path / "g.json")
    command = [sys.executable, "-m", "ikun", "run", tmp_path / "g.json", "--on", sshd.address()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == f"device: {sshd.address()}\n"
        wait_until(sshd.is_computing)
        process.kill()
    assert_nothing_left(sshd)
