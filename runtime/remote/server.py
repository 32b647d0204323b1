"""The far side's main loop: one request at a time, from standard input to standard output."""

import io
import json
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from ikun.emit.host.base import DeviceLost
from ikun.model.errors import GraphError, RunError
from ikun.runtime.remote import wire


class _Unpickler(pickle.Unpickler):
    def __init__(self, parts: list[Any], kept: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(parts[0]), buffers=parts[1:])
        self._kept = kept

    def persistent_load(self, number: int) -> Any:
        return self._kept[number]


def serve() -> None:
    # Whatever a library or a kernel prints or reads must not meet the messages.
    channel = wire.Channel(os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.environ.setdefault(
        "IKUN_CACHE", str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ikun-studio").expanduser())
    )
    inbox: SimpleQueue[list[Any]] = SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    threading.Thread(target=_watch, args=(channel,), daemon=True).start()
    channel.write(wire.GREETING)
    kept: dict[int, Any] = {}
    while True:
        channel.send(_answer(inbox.get(), kept))


def _answer(parts: list[Any], kept: dict[int, Any]) -> list[Any]:
    """The reply's first part is JSON: a value, or the kind of an error, its message and its node."""
    try:
        released, keep_as = json.loads(parts[0].tobytes())
        for number in released:
            kept.pop(number, None)
        function, arguments = _Unpickler(parts[1:], kept).load()
        value = function(*arguments)
        if keep_as is not None:
            kept[keep_as], value = value, None
        value, arrays = value if isinstance(value, wire.Reply) else (value, [])
        return [json.dumps([None, value], default=wire.plain).encode(), *arrays]
    except Exception as error:
        return [json.dumps([_failure(error), None]).encode()]


def _failure(error: Exception) -> tuple[str, str, str | None]:
    match error:
        case GraphError():
            return "graph", str(error), None
        case DeviceLost():
            return "machine", error.message, error.node
        case RunError():
            return "run", error.message, error.node
        case MemoryError():
            return "machine", "it is out of memory", None
        case ModuleNotFoundError(name="ml_dtypes"):
            return "machine", f"this graph's types need ml_dtypes: {sys.executable} -m pip install ml_dtypes", None
    *frames, cause = traceback.format_exception(error)
    return "machine", "".join([cause, *frames]).strip(), None


def _listen(channel: wire.Channel, inbox: SimpleQueue[list[Any]]) -> None:
    """Ends the process when the other side has gone, even in the middle of an endless kernel."""
    try:
        while True:
            if parts := channel.receive():
                inbox.put(parts)
            del parts  # or the inputs would stay in memory until the next message
    except wire.Malformed as error:
        os.write(2, f"a request could not be read: {error}\n".encode())
    finally:
        _end()


def _watch(channel: wire.Channel) -> None:
    """A link that is cut, and not closed, gives no end of file for hours."""
    reads, silent = -1, 0
    while silent < wire.SILENCE_SECONDS:
        time.sleep(1)
        reads, silent = channel.reads, silent + 1 if channel.reads == reads else 0
    _end()


def _end() -> None:
    os.killpg(0, signal.SIGKILL)  # `bootstrap` gave this process and its compilers a group of their own
