"""Runs a plan with MLX. Its arrays cannot be written, so a buffer is a slot that each launch puts a new array in."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from ikun.emit.host.base import Dim3, Host
from ikun.emit.host.checks import wrong_type
from ikun.emit.host.metal.apple import require_apple_silicon

SHORTEST = 8  # MLX puts a shorter input in the `constant` address space, which the kernels do not expect


class MlxKernel(NamedTuple):
    run: Any  # from mx.fast.metal_kernel
    uses: str  # for each buffer: "r" read, "w" written, "u" both, "f" a fault's number, which outlives later launches


@dataclass
class Slot:
    shape: tuple[int, ...]
    dtype: Any
    array: Any = None  # None until it is written
    zeroed: bool = False
    given: bool = False

    def flat(self) -> Any:
        """With at least SHORTEST elements."""
        count = math.prod(self.shape)
        if self.array is None:
            return mx.zeros(max(count, SHORTEST), self.dtype)
        flat = self.array.reshape(-1)
        return flat if flat.size >= SHORTEST else mx.concatenate([flat, mx.zeros(SHORTEST - flat.size, self.dtype)])


def mlx_dtype(name: str) -> Any:
    return mx.bool_ if name == "bool" else getattr(mx, name)


def constant_bytes(data: bytes) -> Slot:
    words = memoryview(data + bytes(-len(data) % 8 + 8 * SHORTEST)).cast("I")
    return Slot((len(words),), mx.uint32, mx.array(words.tolist(), mx.uint32))


class MlxHost(Host):
    def __init__(self, kernels: dict[str, MlxKernel]) -> None:
        require_apple_silicon()
        self.kernels = kernels

    def allocate(self, count: int, dtype: str) -> Slot:
        return Slot((count,), mlx_dtype(dtype))

    def table(self, key: str, data: bytes, dtype: str) -> Slot:
        return constant_bytes(data)

    def aligned(self, buffer: Slot) -> bool:
        return not buffer.given  # which may be a slice: MLX does not say where it starts

    def zero(self, buffer: Slot) -> None:
        buffer.array, buffer.zeroed = None, True

    def copy(self, target: Slot, source: Slot, size: int, target_offset: int, source_offset: int) -> None:
        old, new = (mx.view(slot.flat(), mx.uint8) for slot in (target, source))
        parts = [old[:target_offset], new[source_offset : source_offset + size], old[target_offset + size :]]
        target.array = mx.view(mx.concatenate(parts), target.dtype)

    def read(self, buffer: Slot, code: str) -> Any:
        return struct.unpack_from(code, bytes(mx.view(buffer.flat()[:SHORTEST], mx.uint8).tolist()))[0]

    def launch(self, entry: str, grid: Dim3, block: Dim3, buffers: Sequence[Any], info: bytes, shared: int = 0) -> None:
        run, uses = self.kernels[entry]
        read = [slot for slot, use in zip(buffers, uses) if use in "ru"]
        written = [(slot, use) for slot, use in zip(buffers, uses) if use != "r"]
        arrays = run(
            inputs=[slot.flat() for slot in [*read, constant_bytes(info)]],
            output_shapes=[(max(math.prod(slot.shape), SHORTEST),) for slot, _ in written],
            output_dtypes=[slot.dtype for slot, _ in written],
            grid=tuple(blocks * size for blocks, size in zip(grid, block)),
            threadgroup=tuple(block),
            init_value=0 if any(slot.zeroed for slot, _ in written) else None,
        )
        for (slot, use), array in zip(written, arrays):
            slot.array = array if use != "f" or slot.array is None else mx.where(slot.array != 0, slot.array, array)

    def array(self, name: str, value: Any, dtype: str) -> Slot:
        if not isinstance(value, mx.array):
            raise wrong_type(name, type(value).__name__, "an MLX array")
        if value.dtype != mlx_dtype(dtype):
            raise wrong_type(name, value.dtype, dtype)
        if dtype == "bool":  # a view of bytes may hold any number, and the kernels count on 0 or 1
            value = mx.view(value, mx.uint8) != 0
        return Slot(tuple(value.shape), value.dtype, value, given=True)

    def part(self, array: Slot, index: int) -> Slot:
        return Slot(array.shape[:-1], array.dtype, array.array[..., index], given=True)

    def shaped(self, buffer: Slot, shape: Sequence[int]) -> Any:
        return buffer.flat()[: math.prod(shape)].reshape(shape)

    def stacked(self, fields: Sequence[Any]) -> Any:
        return mx.stack(fields, axis=-1)
