"""The part of CuPy that the `cuda` device and the `cupy` bundle use."""

import contextlib
import functools
from types import SimpleNamespace

import numpy as np

from ikun.runtime import simulator
from tests.runtime.stand_ins import memory


class ndarray(memory.DeviceArray):
    device = SimpleNamespace(id=0)
    dtype = property(lambda self: self.values.dtype)
    size = property(lambda self: self.values.size)
    strides = property(lambda self: self.values.strides)
    flags = property(lambda self: self.values.flags)
    data = property(lambda self: SimpleNamespace(ptr=memory.address_of(self.values) if self.size else 0))

    def __setitem__(self, index, other):
        self.values[index] = other.values

    def copy(self, order="C"):
        return asarray(self.values)

    def view(self, dtype):
        return ndarray(self.values.view(dtype))

    def fill(self, value):
        self.values.fill(value)

    def get(self):
        return self.values.copy()


def asarray(values, dtype=None):
    return ndarray(memory.on_device(np.asarray(values, dtype)))


array = asarray


def from_dlpack(other):
    return ndarray(other.values)


def empty(shape, dtype):
    return ndarray(memory.poisoned(shape, dtype))


def stack(arrays, axis):
    return asarray(np.stack([one.values for one in arrays], axis))


def may_share_memory(first, second):
    return np.may_share_memory(first.values, second.values)


_program = functools.cache(simulator.Program)


class RawKernel:
    """`grid` counts blocks, strides are ignored, and of NumPy's arrays only one of one element can be passed."""

    def __init__(self, code, name, options=()):
        self.code, self.name, self.max_dynamic_shared_size_bytes = code, name, 48 << 10

    def __call__(self, grid, block, arguments, shared_mem=0):
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= Device.attributes["MaxSharedMemoryPerBlockOptin"]
        assert 'extern "C"' in self.code and all(isinstance(part, tuple) for part in (grid, block, arguments))
        assert all(isinstance(one, ndarray) or one.size == 1 for one in arguments)
        passed = [memory.at(one.data.ptr) if isinstance(one, ndarray) else one.tobytes() for one in arguments]
        if _streams[-1].is_capturing():
            _streams[-1].captured.append(self.name)
        else:
            _program(self.code, "cuda").launch(self.name, grid, block, passed, shared_mem)


class Device(contextlib.nullcontext):
    compute_capability, attributes = "90", {"MaxSharedMemoryPerBlockOptin": 227 << 10}


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.captured = id(self), None

    def is_capturing(self):
        return self.captured is not None

    def __enter__(self):
        _streams.append(self)

    def __exit__(self, *_):
        _streams.pop()

    def synchronize(self):
        waits.append(self)

    def record(self):
        return ("event", self)

    def wait_event(self, event):
        assert event[1] is not self


_streams, waits = [Stream()], []
cuda = SimpleNamespace(
    Stream=Stream,
    Device=Device,
    get_current_stream=lambda: _streams[-1],
    is_available=lambda: True,
    runtime=SimpleNamespace(getDevice=int),
)
