"""libcuda.so.1, below the real cuda-bindings: so what those accept, and pass on, is under test too."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint8, c_uint64, c_void_p

from ikun.runtime import simulator, toolchain
from tests.runtime.stand_ins import memory

SOURCE = """
void* (*lookup)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long flags, int* found) {
    *function = lookup(name);
    if (found) *found = !*function;
    return 0;
}
"""
NO_DEVICE, NO_CONTEXT, NOT_FOUND, CAPTURING, UNKNOWN = 100, 201, 500, 900, 999
HANDLE, OUT = c_uint64, POINTER(c_uint64)
CONTEXT = 0xC0

_functions = {}
_active = None


def entry(*types, needs_context=True):
    def register(method):
        def call(*arguments):
            if _active is None:
                return NO_DEVICE
            if needs_context and _active.contexts[-1:] != [CONTEXT]:
                return NO_CONTEXT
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

    library = ctypes.CDLL(str(toolchain.cached(SOURCE, ".so", make)), ctypes.RTLD_GLOBAL)
    c_void_p.in_dll(library, "lookup").value = ctypes.cast(_lookup, c_void_p).value


class Driver:
    """One GPU. It runs a launch at once, on the source that `knows` gave for a cubin with that entry point."""

    def __init__(self):
        self.calls, self.errors, self.launches, self.contexts = [], [], [], []
        self.capturing = set()
        self._entries, self._objects, self._allocations = {}, [None], {}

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

    def _new(self, out, thing=None):
        self._objects.append(thing)
        out[0] = 0x1000 + len(self._objects) - 1

    @entry(c_uint, needs_context=False)
    def cuInit(self, flags):
        assert flags == 0

    @entry(POINTER(c_int), needs_context=False)
    def cuDriverGetVersion(self, out):
        out[0] = 13000

    @entry(POINTER(c_int), c_int, needs_context=False)
    def cuDeviceGet(self, out, ordinal):
        out[0] = ordinal

    @entry(POINTER(c_int), c_int, c_int, needs_context=False)
    def cuDeviceGetAttribute(self, out, attribute, device):
        out[0] = {75: 9, 76: 0}[attribute]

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
        pass

    @entry(HANDLE)
    def cuModuleUnload(self, module):
        pass

    @entry(HANDLE)
    def cuStreamDestroy(self, module):
        pass

    @entry(OUT, c_void_p)
    def cuModuleLoadData(self, out, image):
        header = ctypes.string_at(image, 64)
        assert header.startswith(b"\x7fELF")
        self._new(out, ctypes.string_at(image, int.from_bytes(header[40:48], "little")))  # up to the section table

    @entry(OUT, HANDLE, c_char_p)
    def cuModuleGetFunction(self, out, module, name):
        return (
            self._new(out, name.decode()) if b".text." + name + b"\0" in self._objects[module - 0x1000] else NOT_FOUND
        )

    @entry(HANDLE, *[c_uint] * 7, HANDLE, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(self, function, *arguments):
        *sizes, shared, stream, parameters, extra = arguments
        assert not shared and not extra
        name = self._objects[function - 0x1000]
        self.launches.append((name, stream))
        self.launch(name, sizes[:3], sizes[3:], parameters)

    def launch(self, name, grid, block, parameters):
        program, launch = self._entries[name]
        count = len(launch.buffers)
        buffers = [memory.at(c_uint64.from_address(parameters[index]).value) for index in range(count)]
        info = [ctypes.string_at(parameters[count], launch.info.bytes)] if launch.info else []
        program.launch(name, grid, block, buffers + info)

    @entry(OUT, c_size_t, HANDLE)
    def cuMemAllocAsync(self, out, size, stream):
        assert size
        array = memory.allocate(size)
        out[0] = memory.address_of(array)
        self._allocations[out[0]] = array

    @entry(HANDLE, HANDLE, needs_context=False)
    def cuMemFreeAsync(self, address, stream):
        self._allocations.pop(address, None)

    @entry(HANDLE, c_uint8, c_size_t, HANDLE)
    def cuMemsetD8Async(self, address, value, size, stream):
        memory.at(address, size)[:] = value

    @entry(HANDLE, HANDLE, c_size_t, HANDLE)
    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        memory.at(target, size)[:] = memory.at(source, size)

    @entry(HANDLE, c_void_p, c_size_t, HANDLE)
    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        ctypes.memmove(memory.address_of(memory.at(target, size)), source, size)

    @entry(c_void_p, HANDLE, c_size_t, HANDLE)
    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        ctypes.memmove(target, memory.address_of(memory.at(source, size)), size)

    @entry(HANDLE)
    def cuStreamSynchronize(self, stream):
        return CAPTURING if stream in self.capturing else 0

    @entry(HANDLE, POINTER(c_int))
    def cuStreamIsCapturing(self, stream, out):
        out[0] = stream in self.capturing

    @entry(OUT, c_uint)
    def cuStreamCreate(self, out, flags):
        self._new(out, "stream")

    @entry(OUT, c_uint)
    def cuEventCreate(self, out, flags):
        self._new(out, "event")

    @entry(HANDLE, HANDLE)
    def cuEventRecord(self, event, stream):
        assert self._objects[event - 0x1000] == "event"

    @entry(HANDLE, HANDLE, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        assert self._objects[event - 0x1000] == "event"

    @entry(HANDLE)
    def cuEventSynchronize(self, event):
        assert self._objects[event - 0x1000] == "event"

    @entry(HANDLE)
    def cuEventDestroy(self, event):
        self._objects[event - 0x1000] = None

    @entry(POINTER(c_float), HANDLE, HANDLE)
    def cuEventElapsedTime(self, out, start, end):
        out[0] = 100.0


def has_real_driver():
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "lookup")
    except OSError:
        return False
