"""This side of a connection. One serves every kernel on a machine, and is made again if it was lost between calls."""

import atexit
import contextlib
import functools
import importlib
import io
import itertools
import json
import os
import pickle
import shutil
import subprocess
import tempfile
import threading
import weakref
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ikun.emit.host.base import DeviceLost
from ikun.model.errors import GraphError, RunError
from ikun.model.fork_gate import delaying_forks
from ikun.runtime.remote import wire
from ikun.runtime.remote.address import Address

_LAYERS = ("assets", "model", "lowering", "emit", "runtime")
_MOST_LOGIN_BYTES = 1 << 20
_CLOSING_SECONDS = 2
_NOT_FOUND = (126, 127)  # a shell's statuses for a program that it cannot run
_SSH_FAILED = 255
_numbers = itertools.count()


class Kept:
    """Stands for `function(*arguments)`, which the far side computes when a request first holds this, and keeps."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments, self.number = function, arguments, next(_numbers)


class _Pickler(pickle.Pickler):
    def __init__(self, request: object) -> None:
        self.kept: list[Kept] = []
        content, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        super().__init__(content, 5, buffer_callback=buffers.append)
        self.dump(request)
        self.parts = [content.getvalue(), *(buffer.raw() for buffer in buffers)]

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, Kept):
            return None
        self.kept.append(value)
        return value.number

    def reducer_override(self, value: object) -> Any:
        """A Path goes as text: its class differs between systems, and between versions of Python."""
        return (str, (str(value),)) if isinstance(value, Path) else NotImplemented


@functools.cache
def _archive() -> bytes:
    """The code that the far side runs, so that it needs no install and cannot be of another version."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("ikun/__init__.py", "")
        archive.writestr("networkx.py", "")  # our modules import it, but no graph is ever made there
        for layer in _LAYERS:
            root = Path(importlib.import_module(f"ikun.{layer}").__path__[0])
            for file in root.rglob("*"):
                if file.is_file() and "__pycache__" not in file.parts:
                    archive.writestr(f"ikun/{layer}/{file.relative_to(root).as_posix()}", file.read_bytes())
    return content.getvalue()


class _Connection:
    """One run of `ssh`. Whatever interrupts a message closes it, which stops the far side too."""

    def __init__(self, address: Address) -> None:
        self.address, self.is_open, self._has_started = address, True, False
        self._kept: set[int] = set()
        self._released: deque[int] = deque()
        self._sending, self._closed = threading.Lock(), threading.Event()
        ssh = shutil.which("ssh")
        if not ssh:
            raise RunError("there is no ssh on this machine's PATH: install OpenSSH's client")
        self._script = Path(__file__).with_name("bootstrap.py").read_bytes() + b"\nmain(%d)\n" % len(_archive())
        command = [ssh, *address.command(f"import sys; exec(sys.stdin.buffer.read({len(self._script)}))")]
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._ssh = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        assert self._ssh.stdin and self._ssh.stdout
        self._pipes = self._ssh.stdout, self._ssh.stdin
        self._channel = wire.Channel(*self._pipes)  # type: ignore[arg-type]

    @property
    def is_alive(self) -> bool:
        return self.is_open and self._ssh.poll() is None

    def start(self) -> None:
        with self._closing_on_failure(f"cannot start on {self.address.host}"):
            self._channel.write(self._script + _archive())
            heard = bytearray()
            while not heard.endswith(wire.GREETING):
                if not (more := self._pipes[0].read(4096)):
                    raise EOFError
                if len(heard := heard + more) > _MOST_LOGIN_BYTES:
                    raise wire.Malformed("the login prints without end")
        self._has_started = True
        threading.Thread(target=self._beat, name="ikun-heartbeat", daemon=True).start()

    def ask(self, read: Callable[[Any, list[Any]], Any], request: object, keep_as: int | None = None) -> Any:
        pickled = _Pickler(request)
        for kept in pickled.kept:
            if kept.number not in self._kept:
                self.ask(lambda *_: None, (kept.function, kept.arguments), kept.number)
                self._kept.add(kept.number)
                weakref.finalize(kept, self._released.append, kept.number).atexit = False
        released = [self._released.popleft() for _ in range(len(self._released))]
        self._kept.difference_update(released)
        with self._closing_on_failure(f"lost the link to {self.address.host}"):
            with self._sending:
                self._channel.send([json.dumps([released, keep_as]).encode(), *pickled.parts])
            first, *arrays = self._channel.receive() or [b""]
            try:
                failure, value = json.loads(bytes(first))
            except (ValueError, TypeError, RecursionError):
                raise wire.Malformed("it does not start with a result in JSON") from None
            if failure is None:
                return read(value, arrays)
            kind, message, node = wire.typed(failure, tuple[str, str, str | None])
        if kind == "graph":
            raise GraphError(message)
        if kind == "run":
            raise RunError(message, node)
        self.close()  # its state is unknown, and what the user now installs there is seen only by a new Python
        raise DeviceLost(f"on {self.address.host}: {message}", node)

    @contextlib.contextmanager
    def _closing_on_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            raise DeviceLost(f"{what}: {self._last_words()}") from None
        except wire.Malformed as error:
            self.close()
            raise DeviceLost(f"the reply from {self.address.host} is malformed: {error}") from None
        except BaseException:
            self.close()
            raise

    def _last_words(self) -> str:
        """Closes, and says why `ssh` or the far side ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._ssh.wait(_CLOSING_SECONDS)
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2000, 0))
        said = "\n".join(self._log.read().decode(errors="replace").strip().splitlines())
        self.close()
        if self._ssh.returncode in _NOT_FOUND:
            return f"{said}. Install Python 3.11 or later there, or name one: end the address with ?python=PATH"
        if self._ssh.returncode == _SSH_FAILED and not self._has_started:
            return f"{said.rstrip('.')}. See whether {self.address.login} works in a terminal"
        return said or f"ssh ended with status {self._ssh.returncode}"

    def _beat(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # closed: the next request says why
            while not self._closed.wait(wire.HEARTBEAT_SECONDS):
                with self._sending:
                    self._channel.send([])

    def close(self) -> None:
        """The far side ends when its input does."""
        self._closed.set()
        self._ssh.terminate()
        try:
            self._ssh.wait(_CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            self._ssh.kill()
            self._ssh.wait()
        self.disown()

    def disown(self) -> None:
        self.is_open = False
        self._ssh.poll()  # in a fork's child, this marks it as not ours to wait for
        for file in (*self._pipes, self._log):
            file.close()


class _Link:
    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.connection: _Connection | None = None


_links: dict[Address, _Link] = {}


def request(
    address: Address, read: Callable[[Any, list[Any]], Any], function: Callable[..., Any], *arguments: Any
) -> Any:
    """Calls `function` there. `read` takes the reply's JSON and arrays of bytes, and may raise `wire.Malformed`."""
    link = _links.get(address) or _links.setdefault(address, _Link())
    with link.turn:
        if not (link.connection and link.connection.is_alive):
            if link.connection:
                link.connection.close()
            with delaying_forks():  # a child can close only the pipes that it knows of
                link.connection = _Connection(address)
            link.connection.start()
        return link.connection.ask(read, (function, arguments))


def ask(address: Address, kind: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """As `request`, for an answer that is plain data of the type `kind`."""
    return request(address, lambda value, _: wire.typed(value, kind), function, *arguments)


def disconnect(address: Address) -> None:
    """After any call that is under way."""
    if link := _links.get(address):
        with link.turn:
            if link.connection:
                link.connection.close()


@atexit.register
def _close_all() -> None:
    for link in list(_links.values()):
        if link.connection:
            link.connection.close()


def _leave_to_parent() -> None:
    """A fork's child makes connections of its own, and must not keep its parent's open."""
    for link in _links.values():
        if link.connection:
            link.connection.disown()
    _links.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
