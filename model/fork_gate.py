"""Makes a fork wait for work that its child could not live with.

A child has none of the other threads. What they held stays held there for ever: the lock of a module that was being
imported, a pipe to a compiler, the state of the simulator.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_WAIT = 30  # seconds: the work may itself be waiting for the thread that forks

_gate = threading.RLock()  # held during a fork
_inside: set[int] = set()  # threads


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Any number of threads may be inside, and uses may nest. It also serves as a decorator."""
    thread = threading.get_ident()
    if thread in _inside:
        yield
        return
    try:
        with _gate:
            _inside.add(thread)
        yield
    finally:
        _inside.discard(thread)


def _close() -> None:
    _gate.acquire()
    deadline = time.monotonic() + _LONGEST_WAIT
    while _inside - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)


def _open_in_child() -> None:
    global _gate
    _gate = threading.RLock()
    _inside.intersection_update({threading.get_ident()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close, after_in_parent=lambda: _gate.release(), after_in_child=_open_in_child)
