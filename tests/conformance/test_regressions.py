"""Generated graphs that the compiler once got wrong or crashed on, shrunk. Each is compared with the interpreter."""

from pathlib import Path

import pytest

import ikun
from ikun.runtime import DEVICES
from tests.conformance.generator.check import COMPILED, check

FILES = sorted(Path(__file__).with_name("regressions").glob("*.ikun.json"))
TRIALS = [({"n": 5, "m": 4, "k": 2}, 53685), ({"n": 64, "m": 33, "k": 4}, 8978), ({"n": 0, "m": 2, "k": 1}, 51167)]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name.partition(".")[0])
def test_agrees_with_the_interpreter(path):
    devices = [device for device in (*COMPILED, "cuda", "metal") if not DEVICES[device].lacks()]
    assert check(ikun.load(path), TRIALS, devices=devices)["trials"] >= 2  # one may be too long to interpret
