"""A real `sshd` on the loopback address, with keys, config and known hosts of its own."""

import getpass
import importlib.metadata
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

from ikun.runtime import toolchain
from ikun.runtime.remote import link

SSHD = shutil.which("sshd", path=f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin")


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


class Server:
    """The host `far` is known and `stranger` is not. Both are this server."""

    def __init__(self, folder: Path):
        self.folder = folder
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        for name in ("tmp", "bin"):
            (folder / name).mkdir()
        (folder / "known_hosts").write_text(f"far {(folder / 'host_key.pub').read_text()}")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host_key\nPidFile none\nStrictModes no\n"
            f"AuthorizedKeysFile {folder}/user_key.pub\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            f"SetEnv HOME={folder} TMPDIR={folder}/tmp IKUN_CACHE={toolchain.cache_folder().parent}\n"
        )
        (folder / "config").write_text(
            f"Host far 127.0.0.1\n HostKeyAlias far\nHost stranger\n HostKeyAlias stranger\n"
            f"Host far stranger\n Port {self.port}\n"
            f"Host *\n HostName 127.0.0.1\n IdentityFile {folder}/user_key\n IdentitiesOnly yes\n IdentityAgent none\n"
            f" UserKnownHostsFile {folder}/known_hosts\n GlobalKnownHostsFile none\n BatchMode yes\n"
            " KexAlgorithms curve25519-sha256\n"
        )
        # ssh finds its config through the password file, not through HOME.
        wrapper = folder / "bin/ssh"
        wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([shutil.which("ssh"), "-F", f"{folder}/config"])} "$@"\n')
        wrapper.chmod(0o755)
        self.path = f"{folder}/bin{os.pathsep}{os.environ['PATH']}"
        self.user, self.python = getpass.getuser(), self.python_with("numpy", "ziglang", "ml_dtypes")
        if os.getuid() == 0 and sys.platform == "linux":
            Path("/run/sshd").mkdir(exist_ok=True)  # sshd needs it as root, and only its service makes it
        log = folder / "log"
        self.process = subprocess.Popen([SSHD, "-D", "-E", log, "-f", folder / "sshd_config"])
        wait_until(lambda: self.process.poll() is not None or (log.exists() and "listening" in log.read_text()))
        assert self.process.poll() is None, log.read_text()

    def python_with(self, *packages):
        """A virtual environment with those of our packages and nothing else."""
        home = self.folder / "_".join(("python", *packages))
        if not home.exists():
            venv.create(home, symlinks=True)
            (site,) = home.glob("lib/*/site-packages")
            for package in map(importlib.metadata.distribution, packages):
                for top in {file.parts[0] for file in package.files} - {".."}:
                    if not (site / top).exists():
                        (site / top).symlink_to(package.locate_file(top))
        return home / "bin/python"

    def address(self, device="cpu", host="far", python=None):
        return f"ssh://{host}/{device}?python={python or self.python}"

    def processes(self):
        """The ids and commands of what runs for this server's clients, on both sides."""
        listing = subprocess.run(["ps", "-Aww", "-o", "pid=,args="], capture_output=True, text=True, check=True).stdout
        found = (line.split(None, 1) for line in listing.splitlines() if f"{self.folder}/" in line)
        return {int(pid): command for pid, command in found if "sshd_config" not in command}

    def is_computing(self):
        """Whether a far side's main thread is running, and not waiting for a request."""
        far = [str(pid) for pid, command in self.processes().items() if "serve()" in command]
        states = [subprocess.run(["ps", "-o", "state=", "-p", pid], capture_output=True).stdout for pid in far]
        return any(state.startswith(b"R") for state in states)

    def disconnect(self):
        for address in list(link._links):
            link.disconnect(address)

    def stop(self):
        self.disconnect()
        self.process.terminate()
        self.process.wait()


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    if sys.platform == "win32" or not (SSHD and shutil.which("ssh") and shutil.which("ps")):
        pytest.skip("needs sshd: `python3 app/start.py test --with-sshd` installs it, switched off")
    server = Server(tmp_path_factory.mktemp("sshd"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", server.path)
        yield server
    server.stop()
