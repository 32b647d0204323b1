"""The benchmark's graphs are the kernels that its peers compute, and it notices when they are not."""

import importlib
import sys
from pathlib import Path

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
