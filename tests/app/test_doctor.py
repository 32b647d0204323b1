"""`ikun doctor` tells a sound device from one that is wrong, crashes, hangs or is missing."""

import json
import sys
import threading
from pathlib import Path

import pytest

from ikun.runtime import DEVICES
from ikun.runtime.doctor import examine

needs_cpu = pytest.mark.skipif(bool(DEVICES["cpu"].lacks()), reason="needs the cpu extra")

PLANTED = """
import dataclasses, os, sys, time
from ikun.model.errors import RunError
from ikun.runtime.doctor import __main__, checks
load, is_poisoned = checks.load, False

def planted(compiled, on):
    global is_poisoned
    name, source = compiled.plan.name, compiled.source
    print("a driver's own chatter")
    is_poisoned |= name == "maths"
    if is_poisoned:
        raise RunError("CUDA_ERROR_ILLEGAL_ADDRESS")
    if name == "map":
        source = source.replace("2.0f", "3.0f")
    elif name == "broadcast":
        os.abort()
    elif name == "transpose":
        time.sleep(1000)
    elif name == "sum":  # only the last variant is wrong, which no input of this size would take
        lines, last = source.split("\\n"), compiled.plan.launches[0].variants[-1].entry
        lines[compiled.entries[last][-2]] = "if (blockIdx.x + blockIdx.y + threadIdx.x + threadIdx.y == 0) out[0] = 0;"
        source = "\\n".join(lines)
    return load(dataclasses.replace(compiled, source=source), on)

checks.load = planted
__main__.main()
"""


@pytest.fixture
def planted(monkeypatch):
    monkeypatch.setattr(examine, "COMMAND", (sys.executable, "-P", "-c", PLANTED))


@needs_cpu
def test_it_goes_on_after_a_wrong_kernel_a_crash_and_a_poisoned_context(command, planted):
    names = ["map", "broadcast", "maths", "gather", "sum"]
    status, out, _ = command(f"doctor --on cuda-sim --json r.json --case {' --case '.join(names)}")
    report = json.loads(Path("r.json").read_text())
    failures = {result["case"]: result["failure"] for result in report["results"]}
    assert (status, report["passed"], list(failures)) == (1, False, names)
    assert "n = 70004" in failures["map"] and "differ" in failures["map"]
    assert "crashed" in failures["broadcast"] and "Abort" in failures["broadcast"]
    assert "ILLEGAL_ADDRESS" in failures["maths"]
    assert failures["gather"] == ""
    assert "sum_i64" in failures["sum"] and "0.0, not" in failures["sum"]
    assert all(text in out for text in ("NumPy", "Passed 1 of 5", "Failed map:", "FAILED on cuda-sim: 4 of 5"))


@needs_cpu
def test_it_goes_on_after_a_hang(planted, monkeypatch):
    def progress(report, doing):
        monkeypatch.setattr(examine, "PATIENCE", 1 if doing == "transpose" else 150)

    report = examine.examine("cuda-sim", ["transpose", "records"], progress)
    assert report.failures == {"transpose": "it did not end within 1 s"}
    assert report.results[1].entry_points > 1


@needs_cpu
def test_a_case_that_needs_what_is_not_installed_has_not_passed_or_failed(command, monkeypatch):
    script = (
        "import types, ikun.runtime.doctor.__main__ as jobs; "
        "jobs.checks.probe = types.SimpleNamespace(lacks_compiler=lambda: 'no Zig'); jobs.main()"
    )
    monkeypatch.setattr(examine, "COMMAND", (sys.executable, "-P", "-c", script))
    status, out, _ = command("doctor --on cuda-sim --case host --case map")
    assert status == 0 and "Passed 1 of 2" in out and "Not run, host: it has kernels for the CPU, and no Zig" in out
    assert command("doctor --on cuda-sim --case host")[0] == 1


def test_a_stopped_run_has_not_passed():
    stop = threading.Event()
    report = examine.examine("reference", [], lambda report, _: report.done == 2 and stop.set(), stop)
    assert (report.done, report.passed, report.failures) == (2, False, {})
    assert report.verdict.startswith("Not finished")


def test_a_missing_device_fails_and_says_what_it_needs(command):
    name = next(name for name in ("metal", "cuda") if DEVICES[name].lacks())
    status, out, _ = command(f"doctor --on {name} --json r.json")
    assert status == 1 and DEVICES[name].lacks() in out
    assert json.loads(Path("r.json").read_text())["missing"]


@pytest.mark.parametrize(
    ("options", "message"),
    [("--case mpa", "The cases are map,"), ("--json no/r.json", "no folder"), ("--json g.ikun.json", "a graph")],
)
def test_bad_options_are_refused_at_once(command, options, message):
    status, out, err = command(f"doctor --on reference {options}")
    assert (status, out) == (1, "")
    assert message in err
