import subprocess
import sys
import typing

import ml_dtypes
import numpy as np
import pytest

import ikun
from ikun.cli import commands, qt
from ikun.emit.bundles import KINDS
from ikun.lowering.target import TARGETS
from ikun.runtime import DEVICES
from tests.app.conftest import SCALE
from tests.examples import example
from tests.runtime.graphs import document, node


def test_the_choices_are_those_that_exist():
    for choices, table in (commands.Target, TARGETS), (commands.Kind, KINDS):
        assert list(typing.get_args(choices)) == list(table)
    assert list(commands.ALL_DEVICES) == list(DEVICES)
    assert list(commands.TIMED_DEVICES) == [name for name, device in DEVICES.items() if device.target == name]


def test_help_and_emit_import_only_what_they_need(tmp_path):
    (tmp_path / "g.json").write_text(SCALE)
    script = "import sys, atexit, ikun.cli; atexit.register(lambda: print(*sys.modules)); ikun.cli.main()"
    for line, unwanted in (
        ("--help", {"networkx", "rich", "numpy"}),
        ("emit g.json --target cuda", {"PySide6", "jinja2"}),
    ):
        done = subprocess.run(
            [sys.executable, "-c", script, *line.split()], cwd=tmp_path, capture_output=True, check=True
        )
        assert unwanted.isdisjoint(done.stdout.decode().splitlines()[-1].split())


def test_emit_writes_the_source_and_never_over_the_graph(command, tmp_path):
    status, out, _ = command("emit g.json --target metal")
    assert (status, out) == (0, ikun.compile(ikun.load("g.json"), "metal").source)
    assert command("emit g.json --target metal -o k.metal")[:2] == (0, "")
    assert (tmp_path / "k.metal").read_text() == out
    assert command("emit g.json --target metal -o g.json")[0] == 1
    assert (tmp_path / "g.json").read_text() == SCALE


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("check missing.json", 1, "cannot read missing.json"),
        ("emit g.json --target cuda -o no/such/k.cu", 1, "cannot write"),
        ("run g.json --on reference --inputs g.json", 1, "cannot read g.json as .npz"),
        ("export g.json --as source -o g.json", 1, "cannot export"),
        ("emit g.json", 2, "--target"),
        ("emit g.json --target hip", 2, "'hip'"),
        ("emitt g.json", 2, "Did you mean"),
        ("lower g.json --after nothing", 2, "elaborate"),
        ("lower g.json --skip schedule", 2, "--skip"),
        ("run g.json --size m=4", 2, "--size"),
        ("bench g.json --on cuda-sim", 2, "'cuda-sim'"),
    ],
)
def test_a_fault_gives_a_message_and_its_status(command, line, status, message):
    code, out, err = command(line)
    assert (code, out) == (status, "")
    assert message in err


def test_check_reports_every_error_and_keeps_text_off_the_terminal(command):
    status, _, err = command(
        "check g.json", document({"x": "f32[n]"}, {"y": "xx"}, node("\x1b[2J", "Export", name="z"))
    )
    assert status == 1
    assert "unknown name 'xx'" in err
    assert r"\x1b[2J" in err
    assert "\x1b" not in err


def test_check_fails_for_a_refusal_only_if_that_target_is_named(command):
    wide = document({"x": "f64[n]"}, {"y": "x + 1"})
    status, out, _ = command("check g.json", wide)
    assert status == 0
    assert "f64" in out
    assert out.endswith("compiles for cuda, cpu\n")
    assert command("check g.json --target metal", wide)[0] == 1


def test_lower_shows_passes_costs_and_programs(command):
    status, out, _ = command("lower g.json --size n=1000000")
    assert status == 0
    assert all(word in out for word in ("n = 1,000,000", "elaborate", "schedule", " MB", " x "))
    before, after = (command(f"lower g.json --after {name}")[1] for name in ("elaborate", "schedule"))
    assert "launch" in after
    assert "launch" not in before
    assert "agrees" in command("lower g.json --verify --size n=50")[2]


def test_run_reads_and_writes_npz(command):
    np.savez("in.npz", a=2, x=np.float32([1, 2]))
    assert command("run g.json --on cuda-sim --inputs in.npz -o out.npz")[0] == 0
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {"file": 3, "y": [2, 4]}
    assert "y: float32[2]\n[2. 4.]" in command("run g.json --inputs in.npz")[1]
    assert "y: float32[7]" in command("run g.json --size n=7")[1]


def test_run_reads_bf16_and_refuses_pickles(command):
    np.savez("in.npz", x=np.array([1.5], ml_dtypes.bfloat16))
    assert (
        command("run g.json --on reference --inputs in.npz -o o.npz", document({"x": "bf16[n]"}, {"y": "x * 2"}))[0]
        == 0
    )
    assert np.load("o.npz")["y"].view(ml_dtypes.bfloat16).tolist() == [3]
    np.savez("in.npz", a=np.array([{}]))
    status, _, err = command("run g.json --on reference --inputs in.npz")
    assert status == 1
    assert "pickle" in err


def test_export_needs_force_to_replace_other_work(command, tmp_path):
    (tmp_path / "scale_cupy.py").write_text("mine")
    status, _, err = command("export g.json --as cupy -o .")
    assert (status, (tmp_path / "scale_cupy.py").read_text()) == (1, "mine")
    assert "--force" in err
    status, out, _ = command("export g.json --as cupy -o . --force")
    assert status == 0
    assert "scale_cupy.py" in out


def test_export_runs_foreign_code_only_when_trusted(command):
    call = node(
        "call", "CrossLangCall", {"args": ["inx"]}, language="c", module_path="", function_name="cosh", type="f32"
    )
    graph = document({"x": "f32"}, {"y": "call"}, call)
    assert "no known answers" in command("export g.json --as source -o a", graph)[2]
    assert "answers.json" in command("export g.json --as source -o b --trust", graph)[1]


def test_bench_reports_time_and_bytes(command, monkeypatch):
    monkeypatch.setattr("ikun.cli.running.copy_rate", lambda kernel: 1e10)
    status, out, _ = command("bench g.json --on cpu --size n=1000")
    assert status == 0
    assert all(word in out for word in ("n = 1,000", "a call", "kB, at", "10 GB/s", "scale"))


def test_draw(tmp_path):
    (tmp_path / "g.json").write_text(SCALE)
    subprocess.run([sys.executable, "-m", "ikun", "draw", "g.json", "-o", "g.svg"], cwd=tmp_path, check=True)
    assert "<svg" in (tmp_path / "g.svg").read_text()


@pytest.mark.parametrize(("line", "opened"), [("", None), ("g.json", "g.json")])
def test_with_no_command_the_editor_opens(command, monkeypatch, line, opened):
    paths = []
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")
    monkeypatch.setattr("ikun.gui.main.run", lambda path: paths.append(path and path.name) or 0)
    assert command(line)[0] == 0
    assert paths == [opened]


@pytest.mark.skipif(sys.platform != "linux", reason="only there does Qt need the system's libraries")
def test_a_missing_library_is_named_with_its_package(command, monkeypatch):
    monkeypatch.setenv("QT_QPA_PLATFORM", "xcb")
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setattr(qt, "loads", lambda library: not library.endswith(("libqxcb.so", "libxcb-cursor.so.0")))
    status, _, err = command("g.json")
    assert status == 1
    assert err.endswith("sudo apt install libxcb-cursor0\n")


@pytest.mark.skipif(sys.platform != "linux", reason="only there is a screen named")
def test_a_screen_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setenv("QT_QPA_PLATFORM", "xcb")
    monkeypatch.setenv("DISPLAY", "nowhere")
    start = "from ikun.gui.main import run; run(None)"
    done = subprocess.run([sys.executable, "-P", "-c", start], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and done.stderr.startswith("error: the editor cannot reach a screen with DISPLAY=nowh")


@pytest.mark.skipif(sys.platform != "linux", reason="only there is a screen named")
def test_with_no_screen_the_example_is_shown_as_cuda(command, monkeypatch):
    for name in "QT_QPA_PLATFORM", "DISPLAY", "WAYLAND_DISPLAY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(qt, "loads", lambda library: False)  # and Qt is not needed for that
    status, out, err = command("")
    assert (status, out) == (0, ikun.compile(example("softmax"), "cuda").source)
    assert "needs a screen" in err
    status, out, err = command("g.json")
    assert (status, out) == (1, "")
    assert "needs a screen" in err
