"""The README's two commands. The programs that they start are recorded, not run."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ikun import start

pytest_plugins = ["pytester"]
pytestmark = pytest.mark.skipif(os.name == "nt", reason="it imitates Debian")


class Machine:
    """A Debian that has Python and no more."""

    def __init__(self, root):
        self.root, self.commands, self.packages, self.failing = root, [], set(), None

    def run(self, command, check, **options):
        command = list(map(str, command))
        self.commands.append(command)
        if self.failing in command:
            if check:
                raise subprocess.CalledProcessError(1, command)
            return subprocess.CompletedProcess(command, 1)
        if "apt-get" in command:
            self.packages.update(command)
        elif "venv" in command:
            (self.root / ".venv/lib/python/site-packages/numpy.dist-info").mkdir(parents=True, exist_ok=True)
            (self.root / ".venv/bin").mkdir()
            for program in "python", "pip":
                start.in_venv(program).touch()
        return subprocess.CompletedProcess(command, 0)

    def start(self, *arguments):
        """Gives the lines that were run, the last being the one that takes over."""
        self.commands.clear()
        start.main(list(arguments))
        return [" ".join(command) for command in self.commands]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine, package_of = Machine(tmp_path), start.QT_LIBRARIES | start.X11_LIBRARIES
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.setattr(start, "ROOT", tmp_path)
    monkeypatch.setattr(start, "VENV", tmp_path / ".venv")
    monkeypatch.setattr(start, "loads", lambda library: package_of[library] in machine.packages)
    monkeypatch.setattr(start, "can_make_venv", lambda: any(name.endswith("-venv") for name in machine.packages))
    monkeypatch.setattr(start, "has_cuda_12_driver", lambda: False)
    monkeypatch.setattr(start, "has_font", lambda: "fonts-dejavu-core" in machine.packages)
    monkeypatch.setattr(start, "has_program", lambda name: name == "apt-get" or name in programs())
    monkeypatch.setattr(start, "hand_over", lambda *command: machine.commands.append(list(map(str, command))))
    monkeypatch.setattr(subprocess, "run", machine.run)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)

    def programs():
        homes = {"ssh": "openssh-client", "sshd": "openssh-server", "ps": "procps"}
        return [name for name, package in homes.items() if package in machine.packages]

    return machine


def test_all_is_set_up_once(machine, capsys):
    *_, packages, venv, pip, editor = machine.start()
    assert packages.startswith("sudo ") and all(name in packages for name in ("-venv", "libegl1", "fonts"))
    assert "xcb" not in packages and "openssh" not in packages
    assert "libegl1" in capsys.readouterr().err
    assert "-m venv" in venv and pip.endswith("-e .[cpu,cuda,metal,profile]") and editor.endswith("-m ikun")
    assert machine.start() == [editor]
    *_, pip, tests = machine.start("test", "-k", "x")
    assert pip.endswith("-e .[test]") and tests.endswith("pytest -n auto --dist worksteal -k x")
    assert machine.start("test", "-k", "x") == [tests]
    assert machine.start() == [editor]


def test_a_screen_brings_its_libraries(machine, monkeypatch):
    machine.start()
    monkeypatch.setenv("DISPLAY", ":0")
    *_, packages, _ = machine.start()
    assert "libxcb-cursor0" in packages and "libegl1" not in packages


def test_a_driver_for_cuda_12_brings_its_compiler(machine, monkeypatch):
    machine.start("test")
    monkeypatch.setattr(start, "has_cuda_12_driver", lambda: True)
    assert machine.start()[0].endswith(",cuda12]")


def test_pip_runs_again_after_a_change_or_a_failure(machine):
    machine.start()
    (machine.root / "pyproject.toml").write_text("# more")
    machine.failing = "pip"
    with pytest.raises(start.SetupError, match="pip install"):
        machine.start()
    machine.failing = None
    assert "pip install" in machine.start()[0]
    (machine.root / ".venv/lib/python/site-packages/numpy.dist-info").rmdir()
    assert "pip install" in machine.start()[0]


def test_an_ssh_server_comes_only_on_request_and_is_switched_off_first(machine):
    machine.start("test")
    assert "openssh-client" in machine.packages and "openssh-server" not in machine.packages
    *_, switch, packages, tests = machine.start("test", "--with-sshd")
    assert switch.endswith(start.SSHD_SWITCH) and packages.endswith("openssh-server") and "sshd" not in tests[-20:]


def test_without_root_it_goes_as_far_as_it_can(machine, capsys):
    machine.failing = "sudo"
    with pytest.raises(start.SetupError, match="ensurepip"):
        machine.start()
    assert "As root: apt-get install python3." in capsys.readouterr().err
    machine.packages.add("python3-venv")
    assert machine.start()[-1].endswith("-m ikun")


def test_it_needs_nothing_installed_and_an_old_python_can_read_it():
    tree = ast.parse(Path(start.__file__).read_text("utf-8"), feature_version=(3, 9))
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names


def test_each_reason_for_a_skip_is_given_once(pytester):
    pytester.makeconftest("from tests.conftest import pytest_terminal_summary")
    skips = "import pytest\n@pytest.mark.parametrize('n', [1, 2])\ndef test(n): pytest.skip('needs a GPU')"
    pytester.makepyfile(test_a=skips, test_b=skips, test_c="import pytest; pytest.importorskip('no_such_thing')")
    lines = [
        "*why tests were skipped*",
        "   4  needs a GPU",
        "*test_a.py (2)",
        "*test_b.py (2)",
        "   1 *no_such_thing*",
    ]
    pytester.runpytest_inprocess("-p", "no:pytest-qt").stdout.fnmatch_lines(lines)
