"""libcuda.so.1, below the real cuda-bindings: so what those accept, and pass on, is under test too.

What each function refuses is as cuda.h has it.
"""

import ctypes
import functools
import itertools
import os
import threading
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint8, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

from ikun.emit.host.cuda.assertion import ASSERTION_ENTRY
from ikun.runtime import simulator, toolchain
from ikun.runtime.toolchain import cache
from tests.runtime.stand_ins import memory

SOURCE = """
void* (*lookup)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long flags, int* found) {
    *function = lookup(name);
    if (found) *found = !*function;
    return 0;
}
"""
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE, INVALID_DEVICE, NO_BINARY_FOR_GPU = 1, 2, 3, 100, 101, 209
NO_CONTEXT, ILLEGAL_STATE, NOT_FOUND, CAPTURING, UNJOINED, ISOLATION, UNKNOWN = 201, 401, 500, 900, 904, 905, 999
ASSERT = 710
HANDLE, OUT = c_uint64, POINTER(c_uint64)
CONTEXT = 0xC0
KERNEL_MS, LAUNCH_MS = 1.0, 9.0  # what the clock gives the GPU for a kernel, and Python for launching it

_functions = {}
_active = None
_handles = itertools.count(0x1000)  # so that one of an earlier Driver is never taken for this one's


def entry(*types, needs_context=True):
    def register(method):
        def call(*arguments):
            if _active is None:
                return NO_DEVICE
            if _active.process != os.getpid():
                return NOT_INITIALIZED
            if needs_context and not _active.contexts:
                return NO_CONTEXT
            if _active.sticky_error and needs_context and method.__name__ != "cuCtxPopCurrent":
                return _active.sticky_error
            try:
                _active.calls.append(method.__name__)
                return method(_active, *arguments) or 0
            except Exception as error:
                _active.errors.append(error)
                return UNKNOWN

        _functions[method.__name__] = ctypes.CFUNCTYPE(c_int, *types)(call)
        return method

    return register


@ctypes.CFUNCTYPE(c_void_p, c_char_p)
def _lookup(name):
    function = _functions.get(name.decode().partition("_")[0])
    return function and ctypes.cast(function, c_void_p).value


@functools.cache
def _install():
    def make(library):
        triple, object_file = toolchain.host_triple(), library.with_suffix(".o")
        toolchain.clang("-x", "c", "-c", "-o", object_file, text=SOURCE, triple=triple)
        toolchain.zig("ld.lld", "-shared", "-soname", "libcuda.so.1", object_file, "-o", library)

    library = ctypes.CDLL(str(cache.cached(SOURCE, ".so", make)), ctypes.RTLD_GLOBAL)
    c_void_p.in_dll(library, "lookup").value = ctypes.cast(_lookup, c_void_p).value


class Driver:
    """Two GPUs with no memory pools. A launch runs at once, on the source that `knows` gave for that entry point."""

    def __init__(self):
        self.calls, self.errors, self.launches = [], [], []
        self.version, self.capability, self.room, self.sticky_error = 13000, (9, 0), 1 << 30, 0
        self.process, self.most_shared = os.getpid(), 227 << 10
        self.capturing = {}  # by stream: the work so far, which streams that were forked from it share
        self.objects, self.allocations = {}, {}
        self._entries, self._thread, self._now = {}, threading.local(), 0.0

    @property
    def contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def alive(self, kind):
        return sum(thing.kind == kind for thing in self.objects.values())

    def __enter__(self):
        global _active
        _install()
        _active = self
        return self

    def __exit__(self, *_):
        global _active
        _active = None
        assert not self.errors, self.errors

    def knows(self, compiled):
        program = simulator.Program(compiled.source, "cuda")
        for launch in compiled.plan.launches:
            self._entries |= {variant.entry: (program, launch) for variant in launch.variants}

    def _new(self, out, kind, **parts):
        out[0] = next(_handles)
        self.objects[out[0]] = SimpleNamespace(kind=kind, context=self.contexts[-1], **parts)

    def _get(self, handle, kind):
        thing = self.objects[handle]
        assert (thing.kind, thing.context) == (kind, self.contexts[-1])
        return thing

    def _destroy(self, handle, kind):
        if handle in self.objects:
            self._get(handle, kind)
            del self.objects[handle]

    def _queue(self, stream, work):
        self.capturing[stream].append(work) if stream in self.capturing else work()

    @entry(c_uint, needs_context=False)
    def cuInit(self, flags):
        assert flags == 0

    @entry(POINTER(c_int), needs_context=False)
    def cuDriverGetVersion(self, out):
        out[0] = self.version

    @entry(POINTER(c_int), c_int, needs_context=False)
    def cuDeviceGet(self, out, ordinal):
        out[0] = ordinal
        return INVALID_DEVICE * (ordinal > 1)

    @entry(c_void_p, c_int, c_int, needs_context=False)
    def cuDeviceGetName(self, out, length, device):
        ctypes.memmove(out, b"Stand-in\0", 9)

    @entry(POINTER(c_size_t), c_int, needs_context=False)
    def cuDeviceTotalMem(self, out, device):
        out[0] = self.room

    @entry(POINTER(c_int), c_int, c_int, needs_context=False)
    def cuDeviceGetAttribute(self, out, attribute, device):
        out[0] = {16: 132, 75: self.capability[0], 76: self.capability[1], 97: self.most_shared, 115: 0}[attribute]

    @entry(OUT, c_int, needs_context=False)
    def cuDevicePrimaryCtxRetain(self, out, device):
        out[0] = CONTEXT + device

    @entry(OUT, needs_context=False)
    def cuCtxGetCurrent(self, out):
        out[0] = self.contexts[-1] if self.contexts else 0

    @entry(HANDLE, needs_context=False)
    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    @entry(OUT)
    def cuCtxPopCurrent(self, out):
        out[0] = self.contexts.pop()

    @entry(POINTER(c_int))
    def cuCtxGetDevice(self, out):
        out[0] = self.contexts[-1] - CONTEXT

    @entry(POINTER(c_int), needs_context=False)
    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self._thread.mode = getattr(self._thread, "mode", 0), mode[0]

    @entry(OUT, c_void_p)
    def cuModuleLoadData(self, out, image):
        header = ctypes.string_at(image, 64)
        assert header.startswith(b"\x7fELF")
        cubin = ctypes.string_at(image, int.from_bytes(header[40:48], "little"))  # up to the section table
        if b"release 13." in cubin and self.version < 13000:
            return NO_BINARY_FOR_GPU
        return self._new(out, "module", cubin=cubin)

    @entry(HANDLE)
    def cuModuleUnload(self, module):
        self._destroy(module, "module")

    @entry(OUT, HANDLE, c_char_p)
    def cuModuleGetFunction(self, out, module, name):
        if b".text." + name + b"\0" not in self._get(module, "module").cubin:
            return NOT_FOUND
        return self._new(out, "function", name=name.decode(), module=module, most_shared=48 << 10)

    @entry(HANDLE, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute != 8 or value > self.most_shared:
            return INVALID_VALUE
        self._get(function, "function").most_shared = value
        return 0

    @entry(HANDLE, *[c_uint] * 7, HANDLE, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(self, handle, *arguments):
        *sizes, shared, stream, parameters, extra = arguments
        assert not extra
        function = self._get(handle, "function")
        if shared > function.most_shared:
            return INVALID_VALUE
        self.launches.append((function.name, stream))
        values = self._values(function.name, parameters)  # which are copied at once

        def work():
            self._get(function.module, "module")
            self._run(function.name, sizes[:3], sizes[3:], shared, *values)

        return self._queue(stream, work)

    def launch(self, name, grid, block, shared, parameters):
        self._run(name, grid, block, shared, *self._values(name, parameters))

    def _values(self, name, parameters):
        if name == ASSERTION_ENTRY:
            return [c_uint64.from_address(parameters[0]).value], []
        launch = self._entries[name][1]
        count = len(launch.buffers)
        addresses = [c_uint64.from_address(parameters[index]).value for index in range(count)]
        return addresses, [ctypes.string_at(parameters[count], launch.info.bytes)] if launch.info else []

    def _run(self, name, grid, block, shared, addresses, info):
        if name != ASSERTION_ENTRY:
            self._entries[name][0].launch(name, grid, block, [*map(memory.at, addresses), *info], shared)
        elif memory.at(addresses[0], 4).any():
            self.sticky_error = ASSERT
        self._now += KERNEL_MS

    @entry(OUT, c_size_t)
    def cuMemAlloc(self, out, size):
        if not 0 < size <= self.room - sum(array.nbytes for array in self.allocations.values()):
            return OUT_OF_MEMORY if size else INVALID_VALUE
        array = memory.allocate(size)
        out[0] = memory.address_of(array)
        self.allocations[out[0]] = array
        return 0

    @entry(HANDLE)
    def cuMemFree(self, address):
        self.allocations.pop(address, None)

    @entry(HANDLE, c_uint8, c_size_t, HANDLE)
    def cuMemsetD8Async(self, address, value, size, stream):
        self._queue(stream, lambda: memory.at(address, size).fill(value))

    @entry(HANDLE, HANDLE, c_size_t, HANDLE)
    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._queue(stream, lambda: np.copyto(memory.at(target, size), memory.at(source, size)))

    @entry(HANDLE, c_void_p, c_size_t, HANDLE)
    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self._queue(stream, lambda: ctypes.memmove(memory.address_of(memory.at(target, size)), source, size))

    @entry(c_void_p, HANDLE, c_size_t, HANDLE)
    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self._queue(stream, lambda: ctypes.memmove(target, memory.address_of(memory.at(source, size)), size))

    @entry(HANDLE)
    def cuStreamSynchronize(self, stream):
        return CAPTURING if stream in self.capturing else 0

    @entry(HANDLE, POINTER(c_int))
    def cuStreamIsCapturing(self, stream, out):
        out[0] = stream in self.capturing

    @entry(HANDLE, c_int)
    def cuStreamBeginCapture(self, stream, mode):
        if stream in (0, 1) or stream in self.capturing:
            return ILLEGAL_STATE if stream in self.capturing else CAPTURING
        self.capturing[stream] = []
        return 0

    @entry(HANDLE, OUT)
    def cuStreamEndCapture(self, stream, out):
        work = self.capturing.pop(stream)
        if any(other is work for other in self.capturing.values()):
            return UNJOINED
        return self._new(out, "graph", work=work)

    @entry(OUT, HANDLE, c_uint64)
    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._new(out, "executable", work=self._get(graph, "graph").work)

    @entry(HANDLE, HANDLE)
    def cuGraphUpload(self, executable, stream):
        self._get(executable, "executable")

    @entry(HANDLE, HANDLE)
    def cuGraphLaunch(self, executable, stream):
        for work in self._get(executable, "executable").work:
            work()

    @entry(HANDLE)
    def cuGraphDestroy(self, graph):
        self._destroy(graph, "graph")

    @entry(HANDLE)
    def cuGraphExecDestroy(self, executable):
        self._destroy(executable, "executable")

    @entry(OUT, c_uint)
    def cuStreamCreate(self, out, flags):
        self._new(out, "stream")

    @entry(HANDLE)
    def cuStreamDestroy(self, stream):
        self._destroy(stream, "stream")

    @entry(OUT, c_uint)
    def cuEventCreate(self, out, flags):
        self._new(out, "event", time=None, stream=None, capture=None)

    @entry(HANDLE, HANDLE)
    def cuEventRecord(self, handle, stream):
        """In a capture this only orders streams."""
        event = self._get(handle, "event")
        event.stream, event.capture = stream, self.capturing.get(stream)
        event.time = self._now + LAUNCH_MS * len(self.launches) if event.capture is None else None

    @entry(HANDLE, HANDLE, c_uint)
    def cuEventRecordWithFlags(self, handle, stream, flags):
        event = self._get(handle, "event")
        assert flags == 1 and stream in self.capturing
        self._queue(stream, lambda: setattr(event, "time", self._now))

    @entry(HANDLE, HANDLE, c_uint)
    def cuStreamWaitEvent(self, stream, handle, flags):
        event = self._get(handle, "event")
        if event.capture is None:
            return ISOLATION if stream in self.capturing else 0
        if stream in self.capturing:  # a join
            del self.capturing[event.stream]
        else:
            self.capturing[stream] = event.capture
        return 0

    @entry(HANDLE)
    def cuEventDestroy(self, event):
        self._destroy(event, "event")

    @entry(POINTER(c_float), HANDLE, HANDLE)
    def cuEventElapsedTime(self, out, start, end):
        out[0] = self._get(end, "event").time - self._get(start, "event").time


def has_real_driver():
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "lookup")
    except OSError:
        return False
