"""Runs a plan with CuPy alone, on its current device and stream."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy

from ikun.emit.host.base import Host
from ikun.emit.host.cupy_arrays import CupyArrays


def bytes_of(array: Any) -> Any:
    return array.reshape(-1).view(numpy.uint8)


class CupyHost(CupyArrays, Host):
    """For one call. `kernels` has a `cupy.RawKernel` for each entry point."""

    def __init__(self, kernels: dict[str, Any]) -> None:
        self.kernels, self.ordinal = kernels, cupy.cuda.runtime.getDevice()
        self.streams: dict[str, Any] = {}

    def table(self, key: str, data: bytes, dtype: str) -> Any:
        return cupy.asarray(numpy.frombuffer(data, numpy.uint8))

    def aligned(self, buffer: Any) -> bool:
        return not self.address(buffer) % 16

    def zero(self, buffer: Any) -> None:
        buffer.fill(0)

    def copy(self, target: Any, source: Any, size: int, target_offset: int, source_offset: int) -> None:
        if size:
            bytes_of(target)[target_offset:][:size] = bytes_of(source)[source_offset:][:size]

    def read(self, buffer: Any, code: str) -> Any:
        return struct.unpack(code, bytes_of(buffer)[: struct.calcsize(code)].get().tobytes())[0]

    def launch(
        self, entry: str, grid: Sequence[int], block: Sequence[int], buffers: Sequence[Any], info: bytes
    ) -> None:
        # CuPy passes a NumPy array of one element by value.
        by_value = [numpy.frombuffer(info, [("bytes", numpy.uint8, len(info))]).copy()] if info else []
        self.kernels[entry](grid, block, (*buffers, *by_value))

    @contextlib.contextmanager
    def fork(self, stream: str) -> Iterator[None]:
        if stream not in self.streams:
            self.streams[stream] = cupy.cuda.Stream(non_blocking=True)
        self.streams[stream].wait_event(cupy.cuda.get_current_stream().record())
        with self.streams[stream]:
            yield

    def join(self, stream: str) -> None:
        if stream in self.streams:
            cupy.cuda.get_current_stream().wait_event(self.streams.pop(stream).record())
