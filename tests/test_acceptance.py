"""benchmarks/acceptance.py, rehearsed from a checkout with only the libraries that a GPU machine has."""

import importlib.metadata
import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from ikun.runtime import DEVICES

SCRIPT = Path(__file__).parents[1] / "benchmarks/acceptance.py"
LIBRARIES = "numpy ml_dtypes networkx jinja2 markupsafe ziglang"

pytestmark = pytest.mark.skipif(bool(DEVICES["cuda-sim"].lacks()), reason="needs the simulators")


@pytest.fixture
def acceptance(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (site,) = tmp_path.glob("bare/lib/*/site-packages")
    for library in map(importlib.metadata.distribution, LIBRARIES.split()):
        for top in {file.parts[0] for file in library.files} - {".."}:
            (site / top).symlink_to(library.locate_file(top))

    def run(options):
        command = [tmp_path / "bare/bin/python", SCRIPT, "--on", "cuda-sim", "--jobs", "1", *options.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout, done.stderr, file=sys.stderr)
        return done.returncode, json.loads((tmp_path / "acceptance.json").read_text())

    return run


@pytest.mark.slow
def test_each_part_runs_or_says_that_it_has_not(acceptance):
    status, record = acceptance("--most 1 --elements 20000")
    assert {name: part["status"] for name, part in record["parts"].items()} == {
        **dict.fromkeys(["doctor", "conformance", "large", "random"], "passed"),
        **dict.fromkeys(["sanitizer", "bundles", "benchmarks"], "not run"),
    }
    assert (status, record["passed"]) == (3, False)


def test_it_goes_on_after_a_failure(acceptance, tmp_path):
    next(tmp_path.glob("bare/lib/*/site-packages/jinja2")).unlink()
    status, record = acceptance("--part bundles --part random --most 1")
    assert (status, [part["status"] for part in record["parts"].values()]) == (1, ["failed", "passed"])
    assert "jinja2" in record["parts"]["bundles"]["checks"]["torch softmax"]["failure"]


def test_what_finds_no_time_has_not_passed(acceptance):
    status, record = acceptance("--part random --seconds 0")
    assert (status, record["parts"]["random"]["counts"]) == (3, {"not run": 300})
