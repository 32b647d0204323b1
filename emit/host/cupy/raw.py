"""Runs a plan with CuPy alone, on its current device and stream."""

import contextlib
import functools
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy

from ikun.emit.host.base import Dim3, Faults, Host
from ikun.emit.host.cuda.assertion import ASSERTION_ENTRY, assertion_kernel
from ikun.emit.host.cupy.arrays import CupyArrays


def bytes_of(array: Any) -> Any:
    return array.reshape(-1).view(numpy.uint8)


@functools.cache
def gpu_limits(ordinal: int) -> tuple[int, int]:
    device = cupy.cuda.Device(ordinal)
    return int(device.compute_capability), device.attributes["MaxSharedMemoryPerBlockOptin"]


class CupyHost(CupyArrays, Host):
    """For one call. `kernels` has a `cupy.RawKernel` for each entry point."""

    def __init__(self, kernels: dict[str, Any]) -> None:
        self.kernels, self.ordinal = kernels, cupy.cuda.runtime.getDevice()
        self.architecture, self.most_shared = gpu_limits(self.ordinal)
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

    def launch(self, entry: str, grid: Dim3, block: Dim3, buffers: Sequence[Any], info: bytes, shared: int = 0) -> None:
        # CuPy passes a NumPy array of one element by value.
        by_value = [numpy.frombuffer(info, [("bytes", numpy.uint8, len(info))]).copy()] if info else []
        if shared:  # past 48 KB it must be asked for
            self.require_shared(entry, shared)
            self.kernels[entry].max_dynamic_shared_size_bytes = shared
        self.kernels[entry](grid, block, (*buffers, *by_value), shared_mem=shared)

    def report(self, status: Any, faults: Faults) -> None:
        if not cupy.cuda.get_current_stream().is_capturing():
            return super().report(status, faults)
        if ASSERTION_ENTRY not in self.kernels:
            source = assertion_kernel([message for message, _ in faults])
            self.kernels[ASSERTION_ENTRY] = cupy.RawKernel(source, ASSERTION_ENTRY)
        return self.launch(ASSERTION_ENTRY, (1, 1, 1), (1, 1, 1), [status], b"")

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
