"""The part of PyObjC's `Metal` that the `metal` device uses. Nothing runs until its command buffer is waited for."""

import contextlib
import itertools
from types import SimpleNamespace

from ikun.runtime import simulator
from ikun.runtime.toolchain import CompileError

MTLMathModeSafe, MTLMathFloatingPointFunctionsPrecise, MTLResourceStorageModeShared = 0, 1, 0
MTLLanguageVersion3_0, MTLLanguageVersion3_1 = 196608, 196609
gpu_name, simd_width = "Apple M2", 32
buffers_made = []
_clock = itertools.count()  # each command buffer starts on a new second, and a command takes a millisecond
objc = SimpleNamespace(autorelease_pool=contextlib.nullcontext)


def MTLSizeMake(width, height, depth):
    return width, height, depth


class MTLCompileOptions:
    mode, functions, version = "fast", "fast", 0

    @classmethod
    def alloc(cls):
        return SimpleNamespace(init=cls)

    def respondsToSelector_(self, selector):
        return hasattr(self, selector.replace(":", "_"))

    def setMathMode_(self, mode):
        self.mode = mode

    def setMathFloatingPointFunctions_(self, functions):
        self.functions = functions

    def setLanguageVersion_(self, version):
        self.version = version


class _Buffer:
    def __init__(self, length):
        assert length > 0
        buffers_made.append(length)
        self.bytes = simulator.allocate(length)

    def length(self):
        return len(self.bytes)

    def contents(self):
        return SimpleNamespace(as_buffer=lambda length: self.bytes[:length].data)


class _Encoder:
    def __init__(self, commands):
        assert not commands.encoding and not commands.committed
        self.commands, self.bound, commands.encoding = commands, {}, True

    def endEncoding(self):
        self.commands.encoding = False


class _Compute(_Encoder):
    def setComputePipelineState_(self, pipeline):
        self.pipeline = pipeline

    def setBuffer_offset_atIndex_(self, buffer, offset, index):
        self.bound[index] = buffer.bytes[offset:]

    def setBytes_length_atIndex_(self, data, length, index):
        assert len(data) == length <= 4096
        self.bound[index] = bytes(data)

    def dispatchThreadgroups_threadsPerThreadgroup_(self, grid, block):
        arguments = [self.bound[index] for index in range(len(self.bound))]
        self.commands.work.append(lambda: self.pipeline.launch(grid, block, arguments))


class _Blit(_Encoder):
    def fillBuffer_range_value_(self, buffer, span, value):
        assert span[1] and not (span[0] | span[1]) % 4
        self.commands.work.append(lambda: buffer.bytes[span[0] :][: span[1]].fill(value))

    def copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(self, source, start, target, to, size):
        assert size and not (start | to | size) % 4
        self.commands.work.append(lambda: target.bytes.__setitem__(slice(to, to + size), source.bytes[start:][:size]))


class _Commands:
    def __init__(self, queue):
        self.queue, self.work, self.encoding, self.committed = queue, [], False, False

    def computeCommandEncoder(self):
        return _Compute(self)

    def blitCommandEncoder(self):
        return _Blit(self)

    def commit(self):
        assert not self.encoding and not self.committed
        self.committed, self.start = True, next(_clock)
        self.queue.append(self)

    def waitUntilCompleted(self):
        assert self.committed
        while self in self.queue:
            for work in self.queue.pop(0).work:
                work()

    def GPUStartTime(self):
        return self.start

    def GPUEndTime(self):
        return self.start + 0.001 * len(self.work)

    def error(self):
        return None


class _Device:
    def name(self):
        return gpu_name

    def supportsFamily_(self, family):
        return 1001 <= family <= 1008 and gpu_name.startswith("Apple")

    def recommendedMaxWorkingSetSize(self):
        return 8 << 30

    def newCommandQueue(self):
        queue = []
        return SimpleNamespace(commandBuffer=lambda: _Commands(queue))

    def maxBufferLength(self):
        return 1 << 30

    def newBufferWithLength_options_(self, length, options):
        return _Buffer(length)

    def newLibraryWithSource_options_error_(self, source, options, error):
        assert (options.mode, options.functions) == (MTLMathModeSafe, MTLMathFloatingPointFunctionsPrecise)
        assert "bfloat" not in source or options.version >= MTLLanguageVersion3_1
        try:
            program = simulator.Program(source, "metal")
        except CompileError as problem:
            return None, SimpleNamespace(localizedDescription=problem.__str__)
        return SimpleNamespace(newFunctionWithName_=lambda name: (program, program.entries[name])), None

    def newComputePipelineStateWithFunction_error_(self, function, error):
        program, entry = function
        pipeline = SimpleNamespace(
            maxTotalThreadsPerThreadgroup=lambda: entry.max_threads, threadExecutionWidth=lambda: simd_width
        )
        pipeline.launch = lambda *arguments: program.launch(entry.name, *arguments)
        return pipeline, None


MTLCreateSystemDefaultDevice = _Device


def MTLCopyAllDevices():
    return [_Device()]
