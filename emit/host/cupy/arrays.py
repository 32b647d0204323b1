"""CuPy's arrays as a plan's buffers. `TorchArrays` says what each method is for."""

import math
from collections.abc import Sequence
from typing import Any

import cupy

from ikun.emit.host.base import Extent
from ikun.emit.host.checks import wrong_type
from ikun.model.errors import RunError


class CupyArrays:
    ordinal: int

    @staticmethod
    def address(buffer: Any) -> int:
        return int(buffer.data.ptr)

    def allocate(self, count: int, dtype: str) -> Any:
        if dtype.startswith("float8"):
            raise RunError(f"CuPy has no {dtype} arrays: pass PyTorch's or NumPy's")
        return cupy.empty(count, dtype)

    def array(self, name: str, value: Any, dtype: str) -> Any:
        if not isinstance(value, cupy.ndarray):
            raise wrong_type(name, type(value).__name__, "a CuPy array")
        if value.dtype != dtype:
            raise wrong_type(name, value.dtype, dtype)
        if value.device.id != self.ordinal:
            raise RunError(f"input {name!r} is on GPU {value.device.id}, and the current one is {self.ordinal}")
        if dtype == "bool":  # a view of bytes may hold any number, and the kernels count on 0 or 1
            value = value.view("uint8") != 0
        return value if value.flags.c_contiguous else value.copy(order="C")

    def part(self, array: Any, index: int) -> Any:
        return array[..., index].copy(order="C")

    def extent(self, array: Any) -> Extent:
        if array.flags.c_contiguous:
            return Extent(array.data.ptr, array.nbytes, False)
        return Extent(array.data.ptr, 1, any(size > 1 and not step for size, step in zip(array.shape, array.strides)))

    def apart(self, array: Any, owned: Any) -> Any:
        return array.copy() if cupy.may_share_memory(array, owned) else array

    def shaped(self, buffer: Any, shape: Sequence[int]) -> Any:
        return buffer if buffer.shape == shape else buffer[: math.prod(shape)].reshape(shape)

    def stacked(self, fields: Sequence[Any]) -> Any:
        return cupy.stack(fields, -1)

    def store(self, owned: Any, value: Any) -> Any:
        if value is not owned:
            owned[...] = value
        return owned
