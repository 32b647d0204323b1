"""Sets a clone up, and starts the editor or the tests.

    python3 app/start.py [ARGUMENTS]         runs `ikun ARGUMENTS`: with none, the editor
    python3 app/start.py test [ARGUMENTS]    runs `pytest ARGUMENTS` on every core

It installs the system packages that are missing, makes .venv and installs the project there. What is already in place
is left alone. `test --with-sshd` also installs OpenSSH's server, switched off, for the tests of ssh:// devices.
"""

# This runs before anything is installed, so it imports only the standard library. Python 3.9 must be able to parse
# it: that is the python3 of macOS, which has to get as far as finding a newer one.
from __future__ import annotations

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
LEAST_PYTHON = (3, 11)

# Each library that Qt's wheel takes from the system, and the Debian or Ubuntu package that has it.
QT_LIBRARIES = {
    "libGL.so.1": "libgl1",
    "libEGL.so.1": "libegl1",
    "libglib-2.0.so.0": "libglib2.0-0",
    "libfontconfig.so.1": "libfontconfig1",
    "libdbus-1.so.3": "libdbus-1-3",
    "libxkbcommon.so.0": "libxkbcommon0",
}
X11_LIBRARIES = {
    "libX11-xcb.so.1": "libx11-xcb1",
    "libxcb-cursor.so.0": "libxcb-cursor0",
    "libxcb-icccm.so.4": "libxcb-icccm4",
    "libxcb-image.so.0": "libxcb-image0",
    "libxcb-keysyms.so.1": "libxcb-keysyms1",
    "libxcb-randr.so.0": "libxcb-randr0",
    "libxcb-render-util.so.0": "libxcb-render-util0",
    "libxcb-shape.so.0": "libxcb-shape0",
    "libxcb-sync.so.1": "libxcb-sync1",
    "libxcb-xfixes.so.0": "libxcb-xfixes0",
    "libxcb-xkb.so.1": "libxcb-xkb1",
    "libxkbcommon-x11.so.0": "libxkbcommon-x11-0",
}
# Debian's ssh service and socket do not start, now or at a boot, while this file exists.
SSHD_SWITCH = "/etc/ssh/sshd_not_to_be_run"


class SetupError(Exception):
    pass


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def can_make_venv() -> bool:
    return importlib.util.find_spec("ensurepip") is not None


def has_font() -> bool:
    return any(Path("/usr/share/fonts").rglob("*.[ot]t[fc]"))


def has_program(name: str) -> bool:
    return bool(shutil.which(name) or shutil.which(name, path="/usr/sbin"))


def missing_packages(testing: bool, with_sshd: bool) -> list[str]:
    """The Debian packages that this machine lacks."""
    libraries = QT_LIBRARIES | (X11_LIBRARIES if os.environ.get("DISPLAY") and not testing else {})
    is_missing = {
        "python{}.{}-venv".format(*sys.version_info): not venv_works() and not can_make_venv(),
        **{package: not loads(library) for library, package in libraries.items()},
        "fonts-dejavu-core": not has_font(),
        "openssh-client": testing and not has_program("ssh"),
        "procps": testing and not has_program("ps"),
        "openssh-server": with_sshd and not has_program("sshd"),
    }
    return [package for package, missing in is_missing.items() if missing]


def install_packages(packages: Sequence[str]) -> None:
    """A failure is not the end: most commands need no Qt, and those that do say what they lack."""
    say(f"Installing system packages with apt-get: {' '.join(packages)}")
    sudo = ["sudo"] if os.geteuid() else []
    install = ["apt-get", "install", "-qy", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=120", *packages]
    commands = [[*sudo, "env", "DEBIAN_FRONTEND=noninteractive", *install]]
    if "openssh-server" in packages:
        say(f"The SSH server will stay off, and open no port, unless you delete {SSHD_SWITCH}.")
        commands.insert(0, [*sudo, "install", "-D", "-m", "644", "/dev/null", SSHD_SWITCH])
    try:
        if sudo:
            subprocess.run(["sudo", "true"], check=True)  # so that a refusal comes once
        # One repository that is out of reach fails the update, and need not be the one that is wanted.
        subprocess.run([*sudo, "apt-get", "update", "-q"], stdout=sys.stderr, check=False)
        for command in commands:
            subprocess.run(command, stdout=sys.stderr, check=True)
    except (OSError, subprocess.CalledProcessError):
        say(f"They could not be installed. Going on without them. As root: apt-get install {' '.join(packages)}")


def in_venv(program: str) -> Path:
    return VENV / "Scripts" / f"{program}.exe" if os.name == "nt" else VENV / "bin" / program


def venv_works() -> bool:
    """An interrupted `venv` leaves no pip, and a Python that was removed leaves a dead link."""
    return in_venv("python").exists() and in_venv("pip").exists()


def run(what: str, *command: str | Path) -> None:
    say(f"{what}...")
    if subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=False).returncode:
        raise SetupError(f"this failed: {shlex.join(map(str, command))}")


def fingerprint() -> str:
    """Changes with the project's requirements, with its place, and with whatever pip installs or removes."""
    installed = [*VENV.glob("lib/*/site-packages/*.dist-info"), *VENV.glob("Lib/site-packages/*.dist-info")]
    state = [str(ROOT), *sorted(f"{path.name} {path.stat().st_mtime_ns}" for path in installed)]
    return hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + repr(state).encode()).hexdigest()


def has_cuda_12_driver() -> bool:
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return 12000 <= version.value < 13000


def install_project(testing: bool) -> None:
    if not venv_works():
        if not can_make_venv():
            raise SetupError(f"{sys.executable} cannot make an environment, since it lacks the ensurepip module")
        run(f"Making {VENV}", sys.executable, "-m", "venv", VENV)
    old_driver = ",cuda12" * has_cuda_12_driver()
    extras = ("test" if testing else "cpu,cuda,metal,profile") + old_driver
    stamp = VENV / "ikun-installed.txt"
    enough = {f"{each} {fingerprint()}" for each in (extras, f"test{old_driver}")}  # `test` takes in the others
    if not stamp.exists() or stamp.read_text("utf-8") not in enough:
        pip = in_venv("python"), "-m", "pip", "install", "--disable-pip-version-check"
        run("Installing IKun Studio and its libraries there", *pip, "-e", f".[{extras}]")
        stamp.write_text(f"{extras} {fingerprint()}", "utf-8")


def newer_python() -> str:
    for minor in range(LEAST_PYTHON[1] + 3, LEAST_PYTHON[1] - 1, -1):
        if found := shutil.which(f"python3.{minor}"):
            return found
    raise SetupError(
        "IKun Studio needs Python {}.{} or later, and this is {}.{}".format(*LEAST_PYTHON, *sys.version_info)
    )


def hand_over(*command: str | Path) -> int:
    if os.name != "nt":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)  # the child gets Ctrl+C too, and decides
    return subprocess.run(command, check=False).returncode


def main(arguments: list[str]) -> int:
    if sys.version_info < LEAST_PYTHON:
        return hand_over(newer_python(), __file__, *arguments)
    testing = arguments[:1] == ["test"]
    if has_program("apt-get") and (packages := missing_packages(testing, testing and "--with-sshd" in arguments)):
        install_packages(packages)
    install_project(testing)
    # -P keeps the current folder's own modules, such as a user's model.py, off the path.
    if not testing:
        return hand_over(in_venv("python"), "-P", "-m", "ikun", *arguments)
    os.chdir(ROOT)
    options = [argument for argument in arguments[1:] if argument != "--with-sshd"]
    return hand_over(in_venv("python"), "-P", "-m", "pytest", "-n", "auto", "--dist", "worksteal", *options)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except SetupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
