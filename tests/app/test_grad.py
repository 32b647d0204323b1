from pathlib import Path

import numpy as np
import pytest

import ikun
from tests.runtime.graphs import document

SQUARE = document({"a": "f32", "x": "f32[n]"}, {"y": "a * x * x"}, name="square")


def test_it_writes_the_backward_graph(command):
    assert command("grad g.json --for x -o back.json", SQUARE) == (0, "", "")
    found = ikun.build(ikun.load("back.json"), on="reference")(a=3, x=np.float32([1, 2]), grad_y=np.float32([1, 1]))
    assert {name: value.tolist() for name, value in found.items()} == {"grad_x": [6, 12]}
    assert command("grad g.json --for x", SQUARE)[1] == Path("back.json").read_text()
    assert command("grad g.json -o g.json", SQUARE)[0] == 1 and Path("g.json").read_text() == SQUARE


@pytest.mark.parametrize("options", ["", "--on reference", "--size n=300", "--inputs in.npz"])
def test_check_tells_a_right_gradient_from_a_wrong_one(command, options):
    np.savez("in.npz", a=np.float32(2), x=np.float32([1, 2, 3]))
    status, out, _ = command(f"grad g.json --check {options}", SQUARE)
    assert status == 0 and [line.split()[:2] for line in out.splitlines()] == [["grad_a", "right"], ["grad_x", "right"]]
    Path("back.json").write_text(document({"grad_y": "f32[n]"}, {"grad_x": "-grad_y * 7"}))
    status, out, _ = command(f"grad g.json --check --backward back.json {options}", SQUARE)
    assert status == 1 and out.split()[:2] == ["grad_x", "WRONG"]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("grad g.json --for z", 1, "no float input 'z'"),
        ("grad g.json --backward g.json", 2, "needs --check"),
        ("grad g.json --check --backward g.json", 1, "output 'y' must be one of 'grad_a', 'grad_x'"),
        ("grad g.json --check --inputs in.npz", 1, "'x'"),
    ],
)
def test_a_bad_request_is_explained(command, line, status, message):
    np.savez("in.npz", a=np.float32(2))
    ended, _, err = command(line, SQUARE)
    assert ended == status and message in err


def test_export_can_leave_the_gradient_out(command):
    for option, has_gradient in ("", True), ("--no-backward", False):
        assert command(f"export g.json --as mlx -o . {option}", SQUARE)[0] == 0
        assert ("custom_function" in Path("square_mlx.py").read_text()) == has_gradient
