"""The part of `mlx.core` that the `mlx` bundle uses."""

import functools
import re
from types import SimpleNamespace

import numpy as np

from ikun.runtime import simulator
from tests.runtime.stand_ins import memory

_METAL_TYPES = {"bool": "bool", "float16": "half", "bfloat16": "bfloat", "float32": "float"}
_METAL_TYPES |= {f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_VECTORS = "thread_position_in_grid thread_position_in_threadgroup threadgroup_position_in_grid threadgroups_per_grid "
_VECTORS += "threads_per_grid threads_per_threadgroup grid_size grid_origin"
_SCALARS = "thread_index_in_simdgroup thread_index_in_threadgroup simdgroup_index_in_threadgroup threads_per_simdgroup"
bool_ = np.dtype(bool)


def __getattr__(name):
    if name not in _METAL_TYPES or name == "bool":
        raise AttributeError(name)
    return np.dtype(name)


class array(memory.DeviceArray):
    """Immutable."""

    dtype = property(lambda self: self.values.dtype)
    size = property(lambda self: self.values.size)

    def __init__(self, values, dtype=None):
        self.values = memory.on_device(np.asarray(values, dtype))


def zeros(shape, dtype):
    return array(np.zeros(shape, dtype))


def view(one, dtype):
    return array(one.values.view(dtype))


def concatenate(arrays):
    return array(np.concatenate([one.values for one in arrays]))


def stack(arrays, axis):
    return array(np.stack([one.values for one in arrays], axis))


def where(condition, first, second):
    return array(np.where(condition.values, first.values, second.values))


class custom_function:
    """Of one argument, which is a list."""

    last_call = None

    def __init__(self, function):
        self.function = function

    def vjp(self, rule):
        self.rule = rule

    def __call__(self, arrays):
        custom_function.last_call = self.rule, arrays, self.function(arrays)
        return custom_function.last_call[2]


def vjp(function, primals, cotangents):
    """Through the one custom function that it calls, which may be given and may give reshaped arrays."""
    outputs = function(*primals)
    rule, arrays, results = custom_function.last_call

    def among(others, one):
        return next((place for place, other in enumerate(others) if np.shares_memory(one.values, other.values)), None)

    places = [among(outputs, one) for one in results]
    given = [
        zeros(one.shape, one.dtype) if at is None else cotangents[at].reshape(one.shape)
        for one, at in zip(results, places)
    ]
    gradients = rule(arrays, given, results)
    return outputs, [gradients[among(arrays, one)].reshape(one.shape) for one in primals]


_program = functools.cache(simulator.Program)


def _metal_kernel(*, name, input_names, output_names, source, header):
    """The signature is MLX's: a short input is `constant`, and an attribute is added wherever its name occurs."""

    def run(*, inputs, output_shapes, output_dtypes, grid, threadgroup, init_value=None):
        assert output_names
        bound = re.search(r"max_total_threads_per_threadgroup\((\d+)\)\]\]\s*$", header)
        assert bound and np.prod(threadgroup) <= int(bound[1]), "the pipeline may allow fewer threads"
        buffers, arguments = [], []
        for key, one in zip(input_names, inputs, strict=True):
            space = "constant" if one.size < 8 else "device"
            buffers.append(f"const {space} {_METAL_TYPES[one.dtype.name]}{'*' if one.shape else '&'} {key}")
            arguments.append(one.values)
            if f"{key}_shape" in source:
                buffers.append(f"const constant int* {key}_shape")
                arguments.append(np.int32(one.shape))
        buffers += [
            f"device {_METAL_TYPES[dtype.name]}* {key}" for key, dtype in zip(output_names, output_dtypes, strict=True)
        ]
        parameters = [f"{text} [[buffer({slot})]]" for slot, text in enumerate(buffers)]
        for type_, attributes in ("uint3", _VECTORS), ("uint", _SCALARS):
            parameters += [f"{type_} {key}_given [[{key}]]" for key in attributes.split() if key in source]
        body = source
        for key in (_VECTORS + " " + _SCALARS).split():  # the simulator's attributes are macros, so cannot be names too
            body = body.replace(key, f"{key}_given")
        text = f"#include <metal_stdlib>\nusing namespace metal;\n{header}"
        text += f"kernel void {name}({', '.join(parameters)}) {{\n{body}}}"
        outputs = [
            array(memory.poisoned(shape, dtype)) for shape, dtype in zip(output_shapes, output_dtypes, strict=True)
        ]
        for output in outputs if init_value is not None else ():
            output.values[...] = init_value
        assert not any(threads % size for threads, size in zip(grid, threadgroup, strict=True))
        blocks = [threads // size for threads, size in zip(grid, threadgroup)]
        _program(text, "metal").launch(name, blocks, threadgroup, arguments + [one.values for one in outputs])
        return outputs

    return run


fast = SimpleNamespace(metal_kernel=_metal_kernel)
