"""What the devices' hosts add to `Host`: transfers, waiting and timing."""

import struct
from abc import abstractmethod
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from ikun.emit.host.base import Host
from ikun.runtime.calling import pool
from ikun.runtime.calling.arguments import Array


class DeviceHost(Host):
    cpu: "MemoryHost"  # runs what the plan places on the host

    @abstractmethod
    def upload(self, array: Array) -> Any:
        """A buffer with the values of a flat array. It may be that very array."""

    @abstractmethod
    def download(self, buffer: Any) -> Array:
        """A flat array with a buffer's values. It may be that very memory."""

    @abstractmethod
    def wait(self) -> None:
        """Until all that is queued is done."""

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function(self, *arguments)`, with whatever the device needs around it."""
        return function(self, *arguments)

    def finish(self) -> None:
        """After a plan's last step."""
        self.wait()

    def table(self, key: str, data: bytes, dtype: str) -> Any:
        return self.upload(np.frombuffer(data, dtype).copy())

    def copy_in(self, target: Any, source: Array, size: int, target_offset: int, source_offset: int) -> None:
        self.copy(target, self.upload(source.view(np.uint8)[source_offset:][:size].copy()), size, target_offset, 0)

    def copy_out(self, target: Array, source: Any, size: int, target_offset: int, source_offset: int) -> None:
        self.wait()
        self.cpu.copy(target, self.download(source), size, target_offset, source_offset)

    def seconds(self, work: Callable[[], object]) -> float:
        """How long the device takes over what `work` queues."""
        self.wait()
        start = perf_counter()
        work()
        self.wait()
        return perf_counter() - start


class MemoryHost(DeviceHost):
    """A host whose buffers are NumPy arrays, and whose work is done at once."""

    def allocate(self, count: int, dtype: str) -> Array:
        return pool.empty(within_reach(count), dtype)

    def upload(self, array: Array) -> Array:
        return array

    def download(self, buffer: Array) -> Array:
        return buffer

    def wait(self) -> None:
        return

    def aligned(self, buffer: Array) -> bool:
        return not buffer.ctypes.data % 16

    def zero(self, buffer: Array) -> None:
        buffer.view(np.uint8).fill(0)

    def copy(self, target: Array, source: Array, size: int, target_offset: int, source_offset: int) -> None:
        np.frombuffer(target.view(np.uint8), np.uint8, size, target_offset)[:] = np.frombuffer(
            source.view(np.uint8), np.uint8, size, source_offset
        )

    def read(self, buffer: Array, code: str) -> Any:
        return struct.unpack_from(code, buffer.view(np.uint8).data)[0]


def within_reach(count: int) -> int:
    """`count`, unless no machine could hold so many elements: libraries then raise errors of many kinds."""
    if not 0 <= count < 1 << 48:
        raise MemoryError(f"a buffer of {count} elements")
    return count
