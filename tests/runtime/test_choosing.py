"""The device that a graph gets when none is named."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

import ikun
from ikun.cli import main
from ikun.runtime import DEVICES, building, measuring, nvrtc
from ikun.runtime.devices import probe
from ikun.runtime.measuring.timing import Timing
from ikun.runtime.toolchain import CompileError
from tests.model.graphs import export, graph_of, node, sym
from tests.runtime.graphs import VECTOR, graph

DOUBLE = graph(VECTOR, {"y": "2 * x"})


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """Has no GPU. Gives a function that fits one, which may lack something."""

    def fit(name, lacks=None, is_fitted=True):
        monkeypatch.setitem(DEVICES, name, replace(DEVICES[name], lacks=lambda: lacks))
        monkeypatch.setattr(probe, {"cuda": "has_nvidia_gpu", "metal": "has_apple_gpu"}[name], lambda: is_fitted)

    monkeypatch.setattr(building, "_warned", set())
    for name in ("cuda", "metal"):
        fit(name, "there is none", False)
    return fit


def built_with_warnings(subject, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernels = [ikun.build(subject, **options) for _ in range(2)]
    assert all(each.filename == __file__ for each in caught)
    return kernels[0], [str(each.message) for each in caught]


def calling(language, function, folder, source):
    (folder / "own.h").write_text(source)
    settings = {"language": language, "module_path": "own.h", "function_name": function, "type": "f32"}
    ikun.save(graph_of(export("y", node("CrossLangCall", sym("x", "f32"), **settings))), folder / "g.json")
    return ikun.load(folder / "g.json")


def test_with_no_gpu_the_cpu_is_taken_without_a_word():
    kernel, said = built_with_warnings(DOUBLE)
    assert (kernel.device, said) == ("cpu", [])


def test_a_gpu_that_cannot_be_used_is_named_once_with_its_mend(machine):
    machine("cuda", "the driver is too old: install a later one")
    kernel, said = built_with_warnings(DOUBLE)
    assert (kernel.device, said) == (
        "cpu",
        ["Using cpu. Passed over cuda: the driver is too old: install a later one."],
    )
    assert not built_with_warnings(DOUBLE, on="reference")[1]


def test_a_mac_takes_its_gpu_but_for_f64(machine, stand_in):
    stand_in("Metal")
    machine("metal")
    kernel, said = built_with_warnings(DOUBLE)
    assert (kernel.device, said) == ("metal", [])
    kernel, (said,) = built_with_warnings(graph({"x": "f64[n]"}, {"y": "2 * x"}))
    assert kernel.device == "cpu" and "Passed over metal" in said and "f64" in said
    assert kernel(x=np.ones(2))["y"].tolist() == [2, 2]


def test_a_source_that_the_gpus_compiler_refuses_goes_to_the_cpu(machine, driver, monkeypatch):
    def refuse(*_):
        raise CompileError("invalid value for --gpu-architecture")

    machine("cuda")
    driver.knows(ikun.compile(DOUBLE, "cuda"))
    assert ikun.build(DOUBLE).device == "cuda"
    monkeypatch.setattr(nvrtc, "cubin", refuse)
    kernel, (said,) = built_with_warnings(DOUBLE)
    assert kernel.device == "cpu" and "--gpu-architecture" in said


def test_a_call_of_cuda_code_with_no_gpu_takes_the_simulator(tmp_path):
    subject = calling("cuda", "f", tmp_path, "__device__ float f(float v) { return v + 1; }")
    kernel, (said,) = built_with_warnings(subject, trusted=True)
    assert (kernel.device, kernel(x=1.0)["y"]) == ("cuda-sim", 2) and "Passed over cpu" in said


def test_foreign_code_that_does_not_compile_is_an_error_and_no_reason_to_interpret(tmp_path):
    with pytest.raises(ikun.GraphError, match="cpu source does not compile"):
        ikun.build(calling("c", "f", tmp_path, "float f(float v) { return w; }"), trusted=True)


def test_when_nothing_can_run_the_graph_the_error_says_why_the_gpu_cannot(machine, monkeypatch, tmp_path):
    machine("cuda", "install a driver")
    monkeypatch.setitem(DEVICES, "cuda-sim", replace(DEVICES["cuda-sim"], lacks=lambda: "it needs WSL"))
    with pytest.raises(ikun.GraphError, match=r"(?s)install a driver.*cuda"):
        ikun.build(calling("cuda", "f", tmp_path, "__device__ float f(float v) { return v; }"), trusted=True)


@pytest.mark.parametrize(("given", "words"), [(np.sin, "not a ufunc"), ("g.ikun.json", r"ikun.load\(path\)")])
def test_only_a_graph_is_built(given, words):
    with pytest.raises(ikun.GraphError, match=words):
        ikun.build(given)


@pytest.mark.filterwarnings("error")
def test_the_command_says_it_in_plain_lines_beside_its_output(machine, tmp_path, capsys):
    machine("cuda", "install a driver")
    ikun.save(DOUBLE, tmp_path / "g.json")
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(tmp_path / "g.json")])
    out, err = capsys.readouterr()
    assert err == "Using cpu. Passed over cuda: install a driver.\ndevice: cpu\n" and out.startswith("y: float32")


@pytest.mark.parametrize(("seconds", "launches", "is_noted"), [(6e-6, 1, True), (50e-6, 1, False), (50e-6, 10, True)])
def test_a_time_near_that_of_empty_launches_is_said_to_be_pythons(monkeypatch, seconds, launches, is_noted):
    monkeypatch.setattr(measuring, "_launch_seconds", lambda device: 5e-6)
    note = measuring.launch_note(ikun.build(DOUBLE, on="cpu"), Timing(seconds, {"kernel": (launches, seconds)}))
    assert ("mostly Python's" in note) == is_noted


@pytest.mark.parametrize(("from_python", "is_noted"), [(9e-6, True), (3e-6, False)])
def test_a_gpus_own_time_is_set_beside_pythons_where_launching_is_most_of_it(from_python, is_noted):
    note = measuring.launch_note(ikun.build(DOUBLE, on="cpu"), Timing(2e-6, {"kernel": (1, 2e-6)}, from_python))
    assert ("From Python a call takes 9" in note) == is_noted == bool(note)
