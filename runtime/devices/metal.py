"""`metal`: the emitted source on an Apple GPU, through PyObjC, with safe maths."""

import contextlib
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import Metal
import numpy as np
import objc

from ikun.model.errors import RunError
from ikun.runtime.arguments import Array
from ikun.runtime.devices.cpu import CpuHost, Library
from ikun.runtime.devices.host import DeviceHost, MemoryHost, within_reach
from ikun.runtime.kernel import PlanKernel
from ikun.runtime.toolchain import CompileError

if TYPE_CHECKING:
    from ikun.emit import Compiled

COMMANDS_IN_A_BATCH = 64  # a long Repeat starts on the GPU while the rest of it is being encoded
MAX_INLINE_BYTES = 4096  # what setBytes takes


@functools.cache
def _gpu() -> tuple[Any, Any]:
    """The device and its one queue. Without a window server there may be no default device."""
    device = Metal.MTLCreateSystemDefaultDevice() or Metal.MTLCopyAllDevices()[0]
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
            self._states[entry] = _made(device.newComputePipelineStateWithFunction_error_(function, None))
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


class MetalHost(DeviceHost):
    """One queue runs command buffers in order, and Metal tracks what each command reads and writes."""

    def __init__(self, pipelines: Pipelines, cpu: MemoryHost) -> None:
        self.pipelines, self.cpu = pipelines, cpu
        self.device, self.queue = _gpu()
        self._open: Any = None
        self._encoded = 0
        self._committed: list[Any] = []

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with objc.autorelease_pool():
            return function(self, *arguments)

    def allocate(self, count: int, dtype: str) -> Memory:
        size = within_reach(count) * np.dtype(dtype).itemsize
        length = (size // 16 + 1) * 16  # never 0, and a multiple of 4 for blits
        fits = length <= self.device.maxBufferLength()
        buffer = self.device.newBufferWithLength_options_(length, Metal.MTLResourceStorageModeShared) if fits else None
        if buffer is None:
            raise MemoryError(f"a buffer of {size} bytes")
        return Memory(buffer, np.frombuffer(buffer.contents().as_buffer(length), np.uint8)[:size].view(dtype))

    def upload(self, array: Array) -> Memory:
        memory = self.allocate(array.size, array.dtype.name)
        memory.array[:] = array
        return memory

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

    def launch(
        self, entry: str, grid: Sequence[int], block: Sequence[int], buffers: Sequence[Any], info: bytes
    ) -> None:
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
    return PlanKernel(compiled.plan, lambda: MetalHost(pipelines, cpu))
