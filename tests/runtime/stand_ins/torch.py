"""The part of PyTorch that the `cuda` device and the `torch` bundle use."""

import contextlib
import inspect
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ikun.runtime import simulator
from tests.runtime.stand_ins import memory

_DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
_DTYPES += " float8_e4m3fn float8_e5m2"
_BY_NAME = {name: np.dtype(name) for name in _DTYPES.split()}
_DYNAMIC = 7919  # stands for a size that only a run gives
current_stream, strided, waits = 0, "strided", []


def __getattr__(name):
    if name not in _BY_NAME:
        raise AttributeError(name)
    return _BY_NAME[name]


class _Device(NamedTuple):
    type: str
    index: int


def device(kind, index=0):
    return kind if isinstance(kind, _Device) else _Device(kind, index)


class Tensor(memory.DeviceArray):
    layout, requires_grad, is_nested = strided, False, False

    def __init__(self, values, on):
        self.values, self.device, self.version = values, device(on), 0
        self.dtype, self.is_cuda = _BY_NAME[values.dtype.name], self.device.type == "cuda"

    def like(self, values):
        return Tensor(values, self.device)

    def requires_grad_(self):
        self.requires_grad = True
        return self

    def data_ptr(self):
        return memory.address_of(self.values) if self.values.size else 0

    def get_device(self):
        return self.device.index

    def numel(self):
        return self.values.size

    def element_size(self):
        return self.values.itemsize

    def storage_offset(self):
        return self.data_ptr() % 256 // self.element_size()

    def to(self, on):
        if on is self.dtype:
            return self
        return Tensor(memory.on_device(self.values), on)

    def clone(self):
        return self.to(self.device)

    def is_contiguous(self):
        return self.values.flags.c_contiguous

    def stride(self):
        return [step // self.element_size() for step in self.values.strides]

    def contiguous(self):
        return self if self.values.flags.c_contiguous else self.clone()

    def detach(self):
        return self

    resolve_neg = detach

    def as_strided(self, shape, strides):
        assert self.values.flags.c_contiguous and strides == (1,)
        return self.reshape(shape)

    def view(self, dtype):
        return self.like(self.values.view(dtype))

    def resize_(self, shape):
        self.values = self.values.reshape(-1)[: int(np.prod(shape))].reshape(shape)
        return self

    def zero_(self):
        self.values[...] = 0

    def copy_(self, other):
        self.values[...] = other.values
        self.version += 1


def empty(shape, *, dtype=_BY_NAME["float32"], device):
    return Tensor(memory.poisoned(shape, dtype), device)


def tensor(values, dtype=None):
    return Tensor(np.array(values, dtype), "cpu")


def frombuffer(data, *, dtype):
    assert isinstance(data, bytearray) and data
    return Tensor(np.frombuffer(data, dtype), "cpu")


def from_dlpack(other):
    return Tensor(other.values, "cuda")


def stack(tensors, axis):
    return tensors[0].like(memory.on_device(np.stack([one.values for one in tensors], axis)))


def is_grad_enabled():
    return True


def _increment_version(one):
    one.version += 1


class _Operator:
    """Holds an operator to its declaration on every call, as `opcheck` does."""

    def __init__(self, function, mutates):
        self.function, self.mutates, self.signature = function, mutates, inspect.signature(function)
        hints = [parameter.annotation for parameter in self.signature.parameters.values()]
        assert all(hint in (Tensor, int, float, bool, device) for hint in hints)
        assert self.signature.return_annotation is not inspect.Signature.empty

    def register_fake(self, function):
        self.fake = function

    def register_autograd(self, backward, *, setup_context):
        assert not self.mutates
        self.backward, self.setup_context = backward, setup_context

    def __call__(self, *arguments):
        given = {
            name: one for name, one in self.signature.bind(*arguments).arguments.items() if isinstance(one, Tensor)
        }
        before = {name: one.values.tobytes() for name, one in given.items() if name not in self.mutates}
        result = self.function(*arguments)
        assert all(given[name].values.tobytes() == data for name, data in before.items())
        for real, fake in zip(_results(result), _results(self.fake(*arguments)), strict=True):
            assert (real.dtype, real.device, len(real.shape)) == (fake.dtype, fake.device, len(fake.shape))
            assert all(size == promised or promised == _DYNAMIC for size, promised in zip(real.shape, fake.shape))
            assert not any(np.may_share_memory(real.values, one.values) for one in given.values())
            real.made_by = self, arguments, result
        return result


def _grad(outputs, inputs, gradients):
    """Through the one operator that made the outputs."""
    operator, arguments, result = outputs[0].made_by
    context = SimpleNamespace(set_materialize_grads=lambda _: None)
    context.save_for_backward = lambda *saved: setattr(context, "saved_tensors", saved)
    operator.setup_context(ctx=context, inputs=arguments, output=result)
    given = dict(zip(map(id, outputs), gradients, strict=True))
    found = _results(operator.backward(context, *(given.get(id(one)) for one in _results(result))))
    by_argument = dict(zip(map(id, arguments), found, strict=True))
    return [by_argument[id(one)] for one in inputs]


def _results(result):
    return () if result is None else result if isinstance(result, tuple) else (result,)


def _opcheck(operator, arguments):
    assert not any(isinstance(one, Tensor) and "float8" in one.dtype.name for one in arguments), "allclose has no fp8"
    operator(*arguments)


class _Library:
    def __init__(self, source):
        self._program = simulator.Program(source, "metal")

    def __getattr__(self, entry):
        def launch(*tensors, threads, group_size):
            assert all(one.device.type == "mps" and one.numel() for one in tensors)
            assert not any(count % size for count, size in zip(threads, group_size, strict=True))
            grid = [count // size for count, size in zip(threads, group_size)]
            self._program.launch(entry, grid, group_size, [memory.at(one.data_ptr()) for one in tensors])

        return launch


library = SimpleNamespace(
    custom_op=lambda name, *, mutates_args, tags=(): lambda function: _Operator(function, mutates_args),
    get_ctx=lambda: SimpleNamespace(new_dynamic_size=lambda: _DYNAMIC),
    opcheck=_opcheck,
)
mps = SimpleNamespace(compile_shader=_Library, is_available=lambda: True)

cuda = SimpleNamespace(
    is_available=lambda: True,
    device=contextlib.nullcontext,
    current_stream=lambda: SimpleNamespace(synchronize=lambda: waits.append(current_stream)),
)
autograd = SimpleNamespace(
    grad=_grad,
    graph=SimpleNamespace(increment_version=_increment_version),
    forward_ad=SimpleNamespace(_current_level=-1),
)
Tag = SimpleNamespace(cudagraph_unsafe="cudagraph_unsafe")
_C = SimpleNamespace(_cuda_getCurrentRawStream=lambda ordinal: current_stream)
