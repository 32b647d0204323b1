"""Large arrays whose memory is used again once they are freed. New pages cost as much as a streaming kernel does."""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from ikun.runtime.calling.arguments import Array

SMALLEST, MOST_KEPT = 1 << 20, 512 << 20

# Those that may be used again, lent or free, oldest first. A thread owns the block that it removes, so no lock is
# needed. Nor is a finaliser, in which a KeyboardInterrupt would be lost.
_blocks: deque["_Block"] = deque()
_dtype = functools.cache(np.dtype)


class _Block:
    def __init__(self, size: int) -> None:
        self.memory = np.empty(size + 64, np.uint8)
        self.size, self.address = size, self.memory.ctypes.data + -self.memory.ctypes.data % 64
        self.lease: Callable[[], _Lease | None] = lambda: None


class _Lease:
    """The base of an array and of all its views, so it dies with the last of them."""

    def __init__(self, block: _Block, size: int) -> None:
        self._block, block.lease = block, weakref.ref(self)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (block.address, False)}


def release() -> None:
    """Gives back all the memory that is kept for reuse."""
    _blocks.clear()


def empty(count: int, dtype: str) -> Array:
    size = count * (element := _dtype(dtype)).itemsize
    if not SMALLEST <= size <= MOST_KEPT:
        return np.empty(count, element)
    free = _take_free(size)
    lease = _Lease(block := free or _Block(size), size)
    _blocks.append(block)
    if not free:
        excess = sum([each.size for each in _blocks.copy()]) - MOST_KEPT
        with contextlib.suppress(IndexError):
            while excess > 0:
                excess -= _blocks.popleft().size
    return np.asarray(lease).view(element)


def _take_free(size: int) -> _Block | None:
    for block in reversed(_blocks.copy()):
        if size <= block.size <= size + size // 4 and not block.lease():
            try:
                _blocks.remove(block)
            except ValueError:  # another thread is taking it
                continue
            if not block.lease():  # or has taken it since
                return block
    return None
