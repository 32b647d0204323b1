"""Runs a plan through CUDA's driver API, on one stream, with memory from whichever array library a subclass names."""

import contextlib
import ctypes
import functools
import struct
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cuda.bindings import driver

from ikun.emit.host.base import Host
from ikun.model.errors import RunError

MOST_KEPT_ELEMENTS = 1 << 16


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which comes after its status."""
    if result[0]:
        raise RunError(f"CUDA reports {result[0].name}")
    return result[-1]


class Gpu:
    """A device's primary context, which PyTorch and CuPy use too."""

    def __init__(self, ordinal: int) -> None:
        checked(driver.cuInit(0))
        self.ordinal = ordinal
        self.device = checked(driver.cuDeviceGet(ordinal))
        self.context = checked(driver.cuDevicePrimaryCtxRetain(self.device))
        self.handle = int(self.context)
        attribute = driver.CUdevice_attribute
        major = checked(
            driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self.device)
        )
        minor = checked(
            driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self.device)
        )
        self.architecture = f"sm_{major}{minor}"


gpu = functools.cache(Gpu)


class CudaModule:
    """A source's entry points, each compiled when it is first launched, and a host for each thread and stream."""

    def __init__(self, cubin: Callable[[str, str], bytes], keeps_buffers: bool) -> None:
        self._cubin = cubin  # from an entry's name and an architecture
        self.keeps_buffers = keeps_buffers  # whether small scratch may outlive a call
        self._functions: dict[tuple[str, int], Any] = {}
        self._local = threading.local()

    def function(self, entry: str, on: Gpu) -> Any:
        if (entry, on.ordinal) not in self._functions:
            module = checked(driver.cuModuleLoadData(self._cubin(entry, on.architecture)))
            self._functions[entry, on.ordinal] = checked(driver.cuModuleGetFunction(module, entry.encode()))
        return self._functions[entry, on.ordinal]

    def host(self, kind: type["CudaHost"], ordinal: int, stream: int) -> Any:
        hosts, key = self._local.__dict__, (kind, ordinal, stream)
        return hosts.get(key) or hosts.setdefault(key, kind(self, gpu(ordinal), stream))  # type: ignore[call-overload]


class CudaHost(Host):
    """Belongs to one thread, so its argument blocks need no lock. Buffers must have `nbytes`."""

    def __init__(self, module: CudaModule, on: Gpu, stream: int) -> None:
        self.module, self.gpu, self.ordinal = module, on, on.ordinal
        self.stream = driver.CUstream(stream)
        self._prepared: dict[str, tuple[Any, ...]] = {}
        self._kept: dict[tuple[str, int], Any] = {}
        self._side_streams: dict[str, tuple[Any, Any]] = {}

    @staticmethod
    @abstractmethod
    def address(buffer: Any) -> int: ...

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function(self, *arguments)` with this device's context current."""
        foreign = int(driver.cuCtxGetCurrent()[1] or 0) != self.gpu.handle
        if foreign:
            checked(driver.cuCtxPushCurrent(self.gpu.context))
        try:
            return function(self, *arguments)
        except BaseException:
            for side, _ in self._side_streams.values():  # its buffers are about to be freed
                driver.cuStreamSynchronize(side)
            self._kept.clear()  # a counter may not be back at zero
            raise
        finally:
            if foreign:
                driver.cuCtxPopCurrent()

    def launch(
        self, entry: str, grid: Sequence[int], block: Sequence[int], buffers: Sequence[Any], info: bytes
    ) -> None:
        function, pack_into, values, pointers, _ = self._prepared.get(entry) or self._prepare(entry, buffers, info)
        pack_into(values, 0, *map(self.address, buffers), info)
        result = driver.cuLaunchKernel(function, *grid, *block, 0, self.stream, pointers, 0)
        if result[0]:
            checked(result)

    def _prepare(self, entry: str, buffers: Sequence[Any], info: bytes) -> tuple[Any, ...]:
        layout = struct.Struct(f"{len(buffers)}Q{len(info)}s")
        values = (ctypes.c_uint64 * (layout.size // 8 + 1))()
        pointers = (ctypes.c_void_p * (len(buffers) + 1))(
            *range(ctypes.addressof(values), 2**64, 8)[: len(buffers) + 1]
        )
        function = self.module.function(entry, self.gpu)
        self._prepared[entry] = function, layout.pack_into, values, ctypes.addressof(pointers), pointers
        return self._prepared[entry]

    def aligned(self, buffer: Any) -> bool:
        return not self.address(buffer) % 16

    def zero(self, buffer: Any) -> None:
        if buffer.nbytes:
            checked(driver.cuMemsetD8Async(self.address(buffer), 0, buffer.nbytes, self.stream))

    def copy(self, target: Any, source: Any, size: int, target_offset: int, source_offset: int) -> None:
        if size:
            to, start = self.address(target) + target_offset, self.address(source) + source_offset
            checked(driver.cuMemcpyDtoDAsync(to, start, size, self.stream))

    def read(self, buffer: Any, code: str) -> Any:
        value = ctypes.create_string_buffer(8)
        checked(
            driver.cuMemcpyDtoHAsync(ctypes.addressof(value), self.address(buffer), struct.calcsize(code), self.stream)
        )
        self.wait()
        return struct.unpack_from(code, value.raw)[0]

    def wait(self) -> None:
        checked(driver.cuStreamSynchronize(self.stream))

    def _may_keep(self) -> bool:
        """A CUDA graph does its work later, and on any stream: it must not share what a call keeps."""
        return self.module.keeps_buffers and not (int(self.stream) and checked(driver.cuStreamIsCapturing(self.stream)))

    def scratch(self, key: str, count: int, dtype: str) -> Any:
        return self._kept_or_made(Host.scratch, key, count, dtype)

    def counter(self, key: str, count: int, dtype: str) -> Any:
        return self._kept_or_made(Host.counter, key, count, dtype)

    def _kept_or_made(self, make: Callable[..., Any], key: str, count: int, dtype: str) -> Any:
        """Beside a small launch, allocating would take as long as the launch."""
        if count > MOST_KEPT_ELEMENTS or not self._may_keep():
            return make(self, key, count, dtype)
        room = 1 << count.bit_length()
        if (key, room) not in self._kept:
            self._kept[key, room] = make(self, key, room, dtype)
        return self._kept[key, room]

    def table(self, key: str, data: bytes, dtype: str) -> Any:
        may_keep = self._may_keep()
        if may_keep and (key, 0) in self._kept:
            return self._kept[key, 0]
        buffer = self.allocate(len(data), "uint8")
        if data:
            checked(driver.cuMemcpyHtoDAsync(self.address(buffer), data, len(data), self.stream))
        return self._kept.setdefault((key, 0), buffer) if may_keep else buffer

    @contextlib.contextmanager
    def fork(self, stream: str) -> Iterator[None]:
        if stream not in self._side_streams:
            side = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._side_streams[stream] = (
                side,
                checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)),
            )
        side, event = self._side_streams[stream]
        checked(driver.cuEventRecord(event, self.stream))
        checked(driver.cuStreamWaitEvent(side, event, 0))
        outer, self.stream = self.stream, side
        try:
            yield
        finally:
            self.stream = outer

    def join(self, stream: str) -> None:
        if stream in self._side_streams:
            side, event = self._side_streams[stream]
            checked(driver.cuEventRecord(event, side))
            checked(driver.cuStreamWaitEvent(self.stream, event, 0))
