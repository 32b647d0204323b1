"""GPU buffers that are used again. Making one takes longer than most kernels run, and not every GPU has pools."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

MOST_KEPT_BYTES = 256 << 20  # between calls: the rest of the GPU's memory is for other libraries


class _Block:
    def __init__(self, size: int, buffer: Any) -> None:
        self.size, self.buffer = size, buffer


class Lease:
    """Whoever holds this may use `buffer`."""

    def __init__(self, block: _Block, give_back: Callable[[_Block], None]) -> None:
        self.buffer, self._block, self._give_back = block.buffer, block, give_back

    def __del__(self) -> None:
        self._give_back(self._block)


class BufferCache:
    """For one thread and one queue, whose order makes it safe to hand out a buffer that is still being worked on.

    A buffer must free itself when it is collected.
    """

    def __init__(self) -> None:
        self._idle: deque[_Block] = deque()  # oldest first
        self._is_in_call, self._failures = False, 0

    def lease(self, size: int, make: Callable[[int], Any]) -> Lease:
        """At least `size` bytes. `make` gives a new buffer, or None if there is no room."""
        step = max(1 << size.bit_length() >> 5, 256)  # sizes that are near each other share buffers
        room = max(-(-size // step), 1) * step
        if block := next((block for block in tuple(self._idle) if block.size == room), None):
            self._idle.remove(block)
        else:
            if (buffer := make(room)) is None:
                self._idle.clear()
                buffer = make(room)
            if buffer is None:
                raise MemoryError(f"a buffer of {size} bytes")
            block = _Block(room, buffer)
        failures = self._failures
        return Lease(block, lambda block: self._keep(block) if failures == self._failures else None)

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Inside, every buffer is kept. After a failure none is, since nobody knows what still uses it."""
        self._is_in_call = True
        try:
            yield
        except BaseException:
            self._failures += 1
            self._idle.clear()
            raise
        finally:
            self._is_in_call = False
            self._trim()

    def _keep(self, block: _Block) -> None:
        self._idle.append(block)
        if not self._is_in_call:
            self._trim()

    def _trim(self) -> None:
        with contextlib.suppress(IndexError):  # a lease may end on another thread
            while sum(block.size for block in tuple(self._idle)) > MOST_KEPT_BYTES:
                self._idle.popleft()


_caches = weakref.WeakValueDictionary[Hashable, BufferCache]()


def shared_cache(device: Hashable) -> BufferCache:
    """The one that this thread's kernels share on a device. It goes with the last of them."""
    return _caches.setdefault((device, threading.get_ident()), BufferCache())
