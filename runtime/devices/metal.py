"""`metal`: the emitted source on an Apple GPU, through PyObjC, with safe maths."""

import contextlib
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import Metal
import numpy as np
import objc

from ikun.emit.host.base import Dim3
from ikun.model.errors import RunError
from ikun.runtime.calling.arguments import Array
from ikun.runtime.calling.host import DeviceHost, MemoryHost, within_reach
from ikun.runtime.calling.kernel import PlanKernel
from ikun.runtime.devices.buffer_cache import BufferCache, Lease, shared_cache
from ikun.runtime.devices.cpu import CpuHost, Library
from ikun.runtime.devices.probe import SIMD_WIDTH, metal_device
from ikun.runtime.toolchain import CompileError

if TYPE_CHECKING:
    from ikun.emit import Compiled

COMMANDS_IN_A_BATCH = 64  # a long Repeat starts on the GPU while the rest of it is being encoded
MAX_INLINE_BYTES = 4096  # what setBytes takes


@functools.cache
def _gpu() -> tuple[Any, Any]:
    """The device and its one queue."""
    device = metal_device()
    return device, device.newCommandQueue()


class Pipelines:
    """A source's entry points, each compiled when it is first launched."""

    def __init__(self, compiled: "Compiled") -> None:
        self._compiled = compiled
        self._states: dict[str, Any] = {}

    def __getitem__(self, entry: str) -> Any:
        if entry not in self._states:
            device, source = _gpu()[0], self._compiled.only(entry)
            library = _made(device.newLibraryWithSource_options_error_(source, _options(source), None))
            function = library.newFunctionWithName_(entry)
            state = _made(device.newComputePipelineStateWithFunction_error_(function, None))
            if (width := state.threadExecutionWidth()) != SIMD_WIDTH:
                raise RunError(f"this GPU runs {entry} in SIMD groups of {width} threads, and it needs {SIMD_WIDTH}")
            self._states[entry] = state
        return self._states[entry]


def _options(source: str) -> Any:
    options = Metal.MTLCompileOptions.alloc().init()
    if options.respondsToSelector_("setMathMode:"):  # macOS 15
        options.setMathMode_(Metal.MTLMathModeSafe)
        options.setMathFloatingPointFunctions_(Metal.MTLMathFloatingPointFunctionsPrecise)
    else:
        options.setFastMathEnabled_(False)
    # The default is the version of the SDK that Python was built with, which may be years old.
    options.setLanguageVersion_(Metal.MTLLanguageVersion3_1 if "bfloat" in source else Metal.MTLLanguageVersion3_0)
    return options


def _made(result: tuple[Any, Any]) -> Any:
    made, error = result
    if made is None:
        raise CompileError(str(error.localizedDescription()))
    return made


class Memory(NamedTuple):
    """A buffer in memory that the CPU and the GPU share. `array` is valid only while `buffer` lives."""

    buffer: Any
    array: Array
    lease: Lease


class MetalHost(DeviceHost):
    """One queue runs command buffers in order, and Metal tracks what each command reads and writes."""

    def __init__(self, pipelines: Pipelines, cpu: MemoryHost) -> None:
        self.pipelines, self.cpu = pipelines, cpu
        self.device, self.queue = _gpu()
        self._open: Any = None
        self._encoded = 0
        self._committed: list[Any] = []
        self._spans: list[tuple[float, float]] | None = None  # while timing: when the GPU worked on each command buffer
        self._cache = shared_cache(self.device)
        self._constants: dict[tuple[str, bytes], Memory] = {}

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with objc.autorelease_pool(), self._cache.call():
            try:
                return function(self, *arguments)
            except BaseException:
                self._open, self._encoded, self._committed = None, 0, []
                raise

    def allocate(self, count: int, dtype: str, cache: BufferCache | None = None) -> Memory:
        size = within_reach(count) * np.dtype(dtype).itemsize
        lease = (cache or self._cache).lease(size, self._new_buffer)
        contents = np.frombuffer(lease.buffer.contents().as_buffer(lease.buffer.length()), np.uint8)
        return Memory(lease.buffer, contents[:size].view(dtype), lease)

    def _new_buffer(self, length: int) -> Any:
        fits = length <= self.device.maxBufferLength()
        return self.device.newBufferWithLength_options_(length, Metal.MTLResourceStorageModeShared) if fits else None

    def upload(self, array: Array) -> Memory:
        # The CPU writes at once, and a command that is queued may still use a buffer that the plan has released.
        is_busy = self._open is not None or self._committed
        memory = self.allocate(array.size, array.dtype.name, BufferCache() if is_busy else None)
        memory.array[:] = array
        return memory

    def table(self, key: str, data: bytes, dtype: str) -> Memory:
        if (key, data) not in self._constants:
            self._constants[key, data] = self.upload(np.frombuffer(data, dtype))
        return self._constants[key, data]

    def download(self, buffer: Memory) -> Array:
        return buffer.array.copy()

    def compile(self, entry: str) -> None:
        """Now, and not at its first launch."""
        self.pipelines[entry]

    def aligned(self, buffer: Memory) -> bool:
        return True

    @contextlib.contextmanager
    def _encoder(self, blit: bool) -> Iterator[Any]:
        self._open = self._open or self.queue.commandBuffer()
        encoder = self._open.blitCommandEncoder() if blit else self._open.computeCommandEncoder()
        try:
            yield encoder
        finally:
            encoder.endEncoding()
        self._encoded += 1
        if self._encoded == COMMANDS_IN_A_BATCH:
            self._commit()

    def _commit(self) -> None:
        if self._open is not None:
            self._open.commit()
            self._committed.append(self._open)
        self._open, self._encoded = None, 0

    def wait(self) -> None:
        self._commit()
        committed, self._committed = self._committed, []
        for commands in committed:
            commands.waitUntilCompleted()
            if commands.error() is not None:
                raise RunError(f"Metal reports: {commands.error().localizedDescription()}")
            if self._spans is not None:
                self._spans.append((commands.GPUStartTime(), commands.GPUEndTime()))

    def device_seconds(self, work: Callable[[], object]) -> float:
        """As `seconds`, without the gaps in which the GPU waits for Python."""
        self.wait()
        spans = self._spans = []
        try:
            whole = self.seconds(work)
        finally:
            self._spans = None
        busy = reached = 0.0
        for start, end in sorted(spans):  # they may overlap
            busy, reached = busy + max(end - max(start, reached), 0), max(end, reached)
        return busy or whole  # a virtual machine's GPU may keep no times

    def zero(self, buffer: Memory) -> None:
        with self._encoder(blit=True) as encoder:
            encoder.fillBuffer_range_value_(buffer.buffer, (0, buffer.buffer.length()), 0)

    def copy(self, target: Memory, source: Memory, size: int, target_offset: int, source_offset: int) -> None:
        if (size | target_offset | source_offset) % 4:  # which macOS cannot blit
            self.wait()
            self.cpu.copy(target.array, source.array, size, target_offset, source_offset)
        elif size:
            with self._encoder(blit=True) as encoder:
                encoder.copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(
                    source.buffer, source_offset, target.buffer, target_offset, size
                )

    def read(self, buffer: Memory, code: str) -> Any:
        self.wait()
        return struct.unpack_from(code, buffer.array.view(np.uint8).data)[0]

    def launch(self, entry: str, grid: Dim3, block: Dim3, buffers: Sequence[Any], info: bytes, shared: int = 0) -> None:
        pipeline = self.pipelines[entry]
        if block[0] * block[1] * block[2] > (limit := pipeline.maxTotalThreadsPerThreadgroup()):
            raise RunError(f"this GPU runs {entry} with at most {limit} threads in a group, and it needs {block}")
        with self._encoder(blit=False) as encoder:
            encoder.setComputePipelineState_(pipeline)
            for slot, memory in enumerate(buffers):
                encoder.setBuffer_offset_atIndex_(memory.buffer, 0, slot)
            if len(info) > MAX_INLINE_BYTES:
                encoder.setBuffer_offset_atIndex_(self.upload(np.frombuffer(info, np.uint8)).buffer, 0, len(buffers))
            elif info:
                encoder.setBytes_length_atIndex_(info, len(info), len(buffers))
            encoder.dispatchThreadgroups_threadsPerThreadgroup_(Metal.MTLSizeMake(*grid), Metal.MTLSizeMake(*block))

    @contextlib.contextmanager
    def fork(self, stream: str) -> Iterator[None]:
        """A command buffer of its own, which Metal overlaps with others that touch other buffers."""
        self._commit()
        yield
        self._commit()


def load(compiled: "Compiled") -> PlanKernel:
    pipelines, cpu = Pipelines(compiled), CpuHost(Library.of_host_kernels(compiled))
    threads = threading.local()

    def host() -> MetalHost:
        if not hasattr(threads, "host"):
            threads.host = MetalHost(pipelines, cpu)
        return threads.host  # type: ignore[no-any-return]

    return PlanKernel(compiled.plan, host)
