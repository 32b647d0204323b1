"""Runs a plan through CUDA's driver API, on one stream, with memory from whichever array library a subclass names."""

import contextlib
import ctypes
import functools
import os
import struct
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cuda.bindings import driver

from ikun.emit.host.base import DeviceLost, Dim3, Faults, Host
from ikun.emit.host.cuda.assertion import ASSERTION_ENTRY, assertion_kernel
from ikun.emit.host.cuda.nvrtc import nvrtc_for
from ikun.model.errors import RunError

MOST_KEPT_ELEMENTS = 1 << 16
# After these, cuda.h says, the context or the whole process is unusable.
STICKY_ERRORS = {214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}
STICKY_CAUSES = {
    702: ": the display's watchdog stopped a kernel that ran for too long",
    710: ": a check failed in a kernel, and the driver has printed which",
}
NOT_INITIALIZED = 3
FORKED = (
    "CUDA was initialised before this process was forked, and does not survive that. "
    'Start processes with multiprocessing.get_context("spawn")'
)


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which comes after its status."""
    status = result[0]
    if not status:
        return result[-1]
    if status == NOT_INITIALIZED:  # though cuInit was called, perhaps by another library in the parent
        raise DeviceLost(FORKED)
    if status in STICKY_ERRORS:
        cause = STICKY_CAUSES.get(status, "")
        raise DeviceLost(f"CUDA reports {status.name}{cause}. This process must restart before it can use the GPU")
    raise RunError(f"CUDA reports {status.name}")


class Gpu:
    """A device, and its primary context, which PyTorch and CuPy use too."""

    def __init__(self, ordinal: int) -> None:
        checked(driver.cuInit(0))
        self.ordinal, self.process = ordinal, os.getpid()
        self.device = checked(driver.cuDeviceGet(ordinal))
        self.driver_version = int(checked(driver.cuDriverGetVersion()))  # 12040 is CUDA 12.4
        self.capability = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.architecture = f"sm_{self.capability}"
        self.most_shared = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")

    def attribute(self, name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver.cuDeviceGetAttribute(which, self.device)))

    @functools.cached_property
    def context(self) -> int:
        """Made only for a call: it takes hundreds of megabytes."""
        return int(checked(driver.cuDevicePrimaryCtxRetain(self.device)))

    def release_with(self, owner: object, destroy: Callable[[Any], object], handle: Any) -> Any:
        """Calls `destroy(handle)` when `owner` is collected, or when the result is called."""
        finalizer = weakref.finalize(owner, self._release, destroy, handle)
        finalizer.atexit = False
        return finalizer

    def _release(self, destroy: Callable[[Any], object], handle: Any) -> None:
        """This may run on any thread, with no context, and in the middle of somebody's stream capture."""
        if self.process != os.getpid() or driver.cuCtxPushCurrent(self.context)[0]:
            return
        failed, mode = driver.cuThreadExchangeStreamCaptureMode(
            driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        destroy(handle)
        if not failed:
            driver.cuThreadExchangeStreamCaptureMode(mode)
        driver.cuCtxPopCurrent()


gpu = functools.cache(Gpu)


def current_gpu() -> Gpu:
    """The one that `torch.cuda.set_device`, or the like, chose for this thread. Otherwise the first."""
    first = gpu(0)
    if first.process != os.getpid():
        raise DeviceLost(FORKED)
    return gpu(int(checked(driver.cuCtxGetDevice()))) if int(checked(driver.cuCtxGetCurrent()) or 0) else first


class CudaModule:
    """A source's entry points, each compiled when it is first launched, and a host for each thread and stream."""

    def __init__(self, cubin: Callable[[str, str, int], bytes], keeps_buffers: bool) -> None:
        self._cubin = cubin  # from an entry's name, an architecture and the driver's major version
        self.keeps_buffers = keeps_buffers  # whether small scratch may outlive a call
        self._functions: dict[tuple[str, int], Any] = {}
        self._unloaders: list[Any] = []
        self._local = threading.local()

    def function(self, entry: str, on: Gpu, source: str = "") -> Any:
        """An entry point of the module's, or of a `source` of its own."""
        if (entry, on.ordinal) not in self._functions:
            gpu = on.architecture, on.driver_version // 1000
            cubin = nvrtc_for(*gpu).compile(source, on.architecture).cubin if source else self._cubin(entry, *gpu)
            module = checked(driver.cuModuleLoadData(cubin))
            self._unloaders.append(on.release_with(self, driver.cuModuleUnload, module))
            self._functions[entry, on.ordinal] = checked(driver.cuModuleGetFunction(module, entry.encode()))
        return self._functions[entry, on.ordinal]

    def stay_loaded(self) -> None:
        """A CUDA graph may launch the functions long after this object has gone."""
        while self._unloaders:
            self._unloaders.pop().detach()

    def host(self, kind: type["CudaHost"], ordinal: int, stream: int) -> Any:
        hosts: dict[Any, Any] = self._local.__dict__
        key = kind, ordinal, stream
        if key not in hosts:  # a cycle would keep the code loaded until the garbage collector came by
            hosts[key] = kind(weakref.proxy(self), gpu(ordinal), stream)
        return hosts[key]


class CudaHost(Host):
    """Belongs to one thread, so its argument blocks need no lock. Buffers must have `nbytes`."""

    def __init__(self, module: CudaModule, on: Gpu, stream: int) -> None:
        self.module, self.gpu, self.ordinal = module, on, on.ordinal
        self.architecture, self.most_shared = on.capability, on.most_shared
        self.stream = driver.CUstream(stream)
        self._can_be_captured, self._is_captured = bool(stream), False
        self._prepared: dict[str, tuple[Any, ...]] = {}
        self._kept: dict[tuple[str, int], Any] = {}
        self._side_streams: dict[str, tuple[Any, Any]] = {}
        self._unjoined: set[str] = set()

    @staticmethod
    @abstractmethod
    def address(buffer: Any) -> int: ...

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function(self, *arguments)` with this device's context current."""
        foreign = int(driver.cuCtxGetCurrent()[1] or 0) != self.gpu.context
        if foreign:
            checked(driver.cuCtxPushCurrent(self.gpu.context))
        try:
            self._is_captured = self._can_be_captured and bool(checked(driver.cuStreamIsCapturing(self.stream)))
            return function(self, *arguments)
        except BaseException:
            with contextlib.suppress(RunError):  # their buffers are about to be used again
                for stream in list(self._unjoined):
                    self.join(stream)
            self._kept.clear()  # a counter may not be back at zero
            raise
        finally:
            if self._is_captured:
                self.module.stay_loaded()
            if foreign:
                driver.cuCtxPopCurrent()

    def launch(self, entry: str, grid: Dim3, block: Dim3, buffers: Sequence[Any], info: bytes, shared: int = 0) -> None:
        prepared = self._prepared.get(entry) or self._prepare(entry, buffers, info, shared)
        function, pack_into, values, pointers, _ = prepared
        pack_into(values, 0, *map(self.address, buffers), info)
        result = driver.cuLaunchKernel(function, *grid, *block, shared, self.stream, pointers, 0)
        if result[0]:
            checked(result)

    def _prepare(self, entry: str, buffers: Sequence[Any], info: bytes, shared: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"{len(buffers)}Q{len(info)}s")
        values = (ctypes.c_uint64 * (layout.size // 8 + 1))()
        pointers = (ctypes.c_void_p * (len(buffers) + 1))(
            *range(ctypes.addressof(values), 2**64, 8)[: len(buffers) + 1]
        )
        function = self.module.function(entry, self.gpu)
        if shared:  # past 48 KB it must be asked for
            self.require_shared(entry, shared)
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, limit, shared))
        self._prepared[entry] = function, layout.pack_into, values, ctypes.addressof(pointers), pointers
        return self._prepared[entry]

    def compile(self, entry: str) -> None:
        """Now, and not at its first launch."""
        self.module.function(entry, self.gpu)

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
        self.refuse_capture()
        value = ctypes.create_string_buffer(8)
        checked(
            driver.cuMemcpyDtoHAsync(ctypes.addressof(value), self.address(buffer), struct.calcsize(code), self.stream)
        )
        self.wait()
        return struct.unpack_from(code, value.raw)[0]

    def report(self, status: Any, faults: Faults) -> None:
        if not self._is_captured:
            return super().report(status, faults)
        self.module.function(ASSERTION_ENTRY, self.gpu, assertion_kernel([message for message, _ in faults]))
        return self.launch(ASSERTION_ENTRY, (1, 1, 1), (1, 1, 1), [status], b"")

    def refuse_capture(self) -> None:
        if self._is_captured:
            raise RunError("a CUDA graph cannot capture this call: it waits for a size, a condition or a CpuContext")

    def wait(self) -> None:
        checked(driver.cuStreamSynchronize(self.stream))

    def _may_keep(self) -> bool:
        """A CUDA graph does its work later, and on any stream: it must not share what a call keeps."""
        return self.module.keeps_buffers and not self._is_captured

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

    def side_stream(self, name: str) -> tuple[Any, Any]:
        """A stream, and an event to order it with."""
        if name not in self._side_streams:
            side = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self.gpu.release_with(self, driver.cuStreamDestroy, side)
            event = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            self.gpu.release_with(self, driver.cuEventDestroy, event)
            self._side_streams[name] = side, event
        return self._side_streams[name]

    @contextlib.contextmanager
    def fork(self, stream: str) -> Iterator[None]:
        side, event = self.side_stream(stream)
        self._unjoined.add(stream)
        checked(driver.cuEventRecord(event, self.stream))
        checked(driver.cuStreamWaitEvent(side, event, 0))
        outer, self.stream = self.stream, side
        try:
            yield
        finally:
            self.stream = outer

    def join(self, stream: str) -> None:
        if stream in self._unjoined:  # a capture may not wait for a stream that it did not fork
            self._unjoined.remove(stream)
            side, event = self._side_streams[stream]
            checked(driver.cuEventRecord(event, side))
            checked(driver.cuStreamWaitEvent(self.stream, event, 0))
