"""An example is opened, exported, and run by `ikun doctor` and `ikun run`, on each device and over SSH."""

import json
from pathlib import Path

import numpy as np
import pytest

from ikun.runtime import DEVICES
from tests.runtime import ssh_server

sshd = ssh_server.sshd


@pytest.fixture(params=["cpu", "cuda-sim", "metal-sim", "cuda", "metal", "ssh"])
def on(request):
    if reason := DEVICES["cpu" if request.param == "ssh" else request.param].lacks():
        pytest.skip(reason)
    return request.getfixturevalue("sshd").address("cpu") if request.param == "ssh" else request.param


@pytest.mark.sweep
def test_the_example_is_opened_exported_checked_and_run(on, user, ikun_command, monkeypatch, tmp_path):
    user.open_example("softmax")
    user.wait_for_compiler()
    for title, name in ("Save As…", "mine.ikun.json"), ("Export CUDA Source…", "mine.cu"):
        monkeypatch.setattr("PySide6.QtWidgets.QFileDialog.getSaveFileName", lambda *_, n=name: (str(tmp_path / n), ""))
        user.window.menus.actions[title].trigger()
    assert ikun_command("export", "mine.ikun.json", "--as", "source", "-o", "bundle")[0] == 0
    assert "__shfl" in Path("mine.cu").read_text() == Path("bundle/softmax.cu").read_text()

    status, printed = ikun_command("doctor", "--on", on, "--case", "softmax", "--json", "report.json")
    assert status == 0, printed
    report = json.loads(Path("report.json").read_text())
    assert report["device"] == on and report["results"][0]["entry_points"] > 0
    assert ("of a copy's" in printed) == (not on.endswith("-sim"))

    x = np.random.default_rng(0).standard_normal((300, 1024), np.float32)
    np.savez("in.npz", x=x)
    status, printed = ikun_command("run", "mine.ikun.json", "--on", on, "--inputs", "in.npz", "-o", "out.npz")
    assert status == 0 and f"device: {on}" in printed
    np.testing.assert_allclose(np.load("out.npz")["out"], np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-5)
