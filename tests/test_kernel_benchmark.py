"""The benchmark's graphs are the kernels that its peers compute, and it notices when they are not."""

import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ikun


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("kernels")


def beside_numpy(kernels, peer=None):
    def contenders(workload, arguments):
        function = peer or getattr(importlib.import_module("peers.in_numpy"), workload.name)
        yield kernels.Contender(kernels.OURS, lambda: kernels.ours(workload, arguments, "cpu"))
        yield kernels.Contender("NumPy", lambda: lambda: function(*arguments.values()))

    return contenders


def test_every_workload_agrees_with_numpy_and_lowers_for_cuda(kernels):
    for workload in kernels.WORKLOADS + kernels.OTHERS:
        assert len(kernels.checked_race(workload, workload.small, beside_numpy(kernels)).calls) == 2
        assert not ikun.compile(workload.graph(), "cuda").diagnostics


@pytest.mark.parametrize("wrong", [lambda a, x, y: a * x, lambda a, x, y: np.nan * x, lambda a, x, y: x[1:]])
def test_a_wrong_result_is_not_timed(kernels, wrong):
    with pytest.raises(kernels.WrongResult):
        kernels.checked_race(kernels.WORKLOADS[0], kernels.WORKLOADS[0].small, beside_numpy(kernels, wrong))


@pytest.mark.parametrize(("ratio", "misses"), [(3.0, False), (2.9, True), (np.nan, True)])
def test_check_fails_on_a_missed_target(kernels, monkeypatch, ratio, misses):
    monkeypatch.setattr(kernels, "cpu_targets", lambda *_: [kernels.Target("lead", ratio, 3, 6)])
    monkeypatch.setattr(kernels.os, "environ", dict(kernels.os.environ))
    monkeypatch.setattr(sys, "argv", ["kernels.py", "--on", "cpu", "--check"])
    assert kernels.main() == misses


@pytest.mark.parametrize("peer", [lambda: importlib.import_module("not_installed"), lambda: lambda: np.zeros(1)])
def test_check_fails_if_a_peer_is_left_out(kernels, monkeypatch, tmp_path, peer):
    def contenders(workload, arguments):
        yield from beside_numpy(kernels)(workload, arguments)
        yield kernels.Contender("Numba", peer)

    def targets(workloads, *_):
        kernels.checked_race(workloads[0], workloads[0].small, contenders)
        return [kernels.Target("lead", 9, 3, 6)]

    monkeypatch.setattr(kernels, "cpu_targets", targets)
    monkeypatch.setattr(kernels.os, "environ", dict(kernels.os.environ))
    monkeypatch.setattr(sys, "argv", ["kernels.py", "--on", "cpu", "--check", "--json", str(tmp_path / "out.json")])
    assert kernels.main() == 1
    assert json.loads((tmp_path / "out.json").read_text())["absent"] == ["Numba on saxpy"]


def test_eager_pytorch_does_not_pass_for_torch_compile(kernels, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    with pytest.raises(kernels.WrongResult):
        kernels.checked_race(kernels.WORKLOADS[0], kernels.WORKLOADS[0].small, kernels.beside_torch)
    assert kernels.absent[-1] == "compile on saxpy"


def test_jax_on_the_cpu_is_no_peer_of_a_gpu(kernels, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(devices=lambda platform: {"cpu": ["cpu:0"]}[platform]))
    with pytest.raises(KeyError, match="gpu"):
        importlib.import_module("contenders")._jitted(kernels.WORKLOADS[0], {}, "gpu")
