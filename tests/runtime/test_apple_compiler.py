"""Whole Metal sources, as they are exported, under Apple's own compiler. The `metal` device compiles them in parts."""

import subprocess
import sys
from pathlib import Path

import pytest

import ikun
import ikun.assets
from ikun.emit.bundles import render_bundle
from tests.runtime.graphs import GRAPHS

METAL = ["xcrun", "-sdk", "macosx", "metal"]
EXAMPLES = sorted(Path(ikun.assets.__file__).with_name("examples").glob("*.ikun.json"))


def test_apples_compiler_takes_every_whole_source(tmp_path):
    if sys.platform != "darwin" or subprocess.run([*METAL, "--version"], capture_output=True).returncode:
        pytest.skip("needs Xcode's Metal compiler")
    subjects = {name: subject for name, (subject, _) in GRAPHS.items()} | {
        path.stem: ikun.load(path) for path in EXAMPLES
    }
    logs = {}
    for name, subject in subjects.items():
        for file, text in render_bundle(subject, "source").files.items():
            if file.endswith(".metal"):
                (tmp_path / file).write_text(text, "utf-8")
                command = [*METAL, "-std=metal3.1", "-fno-fast-math", file, "-o", "out.metallib"]
                done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
                logs[name] = done.returncode and done.stderr
    assert len(logs) > len(GRAPHS)
    assert not {name: log for name, log in logs.items() if log != 0}
