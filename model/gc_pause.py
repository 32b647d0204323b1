"""Pauses Python's cycle collector for bulk work."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from ikun.model.fork_gate import delaying_forks


@contextmanager
def paused_collector() -> Iterator[None]:
    """Building a large graph frees almost nothing, and the collector's passes over it would double the time."""
    with delaying_forks():  # or the child's collector would stay paused
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_enabled:
                gc.enable()
