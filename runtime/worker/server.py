"""A worker's main loop: one job at a time, from standard input to standard output."""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import sys
import threading
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, BinaryIO

from ikun.runtime.worker.wire import HEADER, Job, Progress, Update, frame

_IDLE_SECONDS = 1.0


def serve() -> None:
    # Whatever a library or a kernel prints or reads must not meet the messages.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C in a terminal is for the editor
    if sys.platform != "win32":
        # Its compilers and its ssh then end with it, and ssh asks for no password in a terminal that nobody watches.
        os.setsid()
    with contextlib.suppress(OSError):  # when Linux runs out of memory, this process should go first
        Path("/proc/self/oom_score_adj").write_text("1000")
    inbox: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()

    from ikun.runtime.worker.handlers import answer
    from ikun.runtime.worker.session import Session, failure_of

    def send(message: object) -> None:
        replies.write(frame(message))
        replies.flush()

    session = Session(lambda value: send(Progress(value)))
    gc.freeze()
    gc.set_threshold(50_000)  # a compile makes many objects and few cycles
    while True:
        request: tuple[Update, Job[Any]] = pickle.loads(_next(inbox))
        session.update(request[0])
        try:
            reply = answer(request[1], session)
        except Exception as error:
            reply = failure_of(error)
        send(reply)


def _next(inbox: SimpleQueue[bytes]) -> bytes:
    try:
        return inbox.get(timeout=_IDLE_SECONDS)
    except Empty:  # a good time to load NumPy, which the first code can do without, but a later edit may need
        importlib.import_module("ikun.model.samples.data")
        return inbox.get()


def _listen(requests: BinaryIO, inbox: SimpleQueue[bytes]) -> None:
    """Ends the process when the editor has gone, even in the middle of an endless kernel."""
    while len(header := requests.read(HEADER.size)) == HEADER.size:
        inbox.put(requests.read(HEADER.unpack(header)[0]))
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(0)
