"""Large arrays whose memory is used again once they are freed. New pages cost as much as a streaming kernel does."""

import contextlib
from collections import deque

import numpy as np

from ikun.runtime.arguments import Array

SMALLEST, MOST_KEPT = 1 << 20, 512 << 20

# Oldest first. Only single calls change it, so it needs no lock, which a finaliser could not safely take.
_free: deque["_Block"] = deque()


class _Block:
    def __init__(self, size: int) -> None:
        self.memory = np.empty(size + 64, np.uint8)
        self.size, self.address = size, self.memory.ctypes.data + -self.memory.ctypes.data % 64


class _Lease:
    """The base of an array and of all its views, so it dies with the last of them."""

    def __init__(self, block: _Block, size: int) -> None:
        self._block, self._free = block, _free
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (block.address, False)}

    def __del__(self) -> None:
        self._free.append(self._block)
        while sum([block.size for block in self._free.copy()]) > MOST_KEPT:
            with contextlib.suppress(IndexError):
                self._free.popleft()


def release() -> None:
    """Gives back all the memory that is kept for reuse."""
    _free.clear()


def empty(count: int, dtype: str) -> Array:
    size = count * np.dtype(dtype).itemsize
    if not SMALLEST <= size <= MOST_KEPT:
        return np.empty(count, dtype)
    for block in reversed(_free.copy()):
        if size <= block.size <= size + size // 4:
            with contextlib.suppress(ValueError):  # another thread took it
                _free.remove(block)
                break
    else:
        block = _Block(size)
    return np.asarray(_Lease(block, size)).view(dtype)
