"""What one call does on the device: launches, fills and waits, on buffers that take little real memory."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ikun.model.ir.primitives import Array

PERIOD = 1 << 22  # bytes of values that a large buffer repeats
ADDRESS_SHIFT = 40  # an address is a buffer's number, shifted by this, plus an offset
_numbers = itertools.count(1)

Values = Callable[[int], Any]
"""Gives an array of about that many values, which repeat to the end of a buffer."""


class Buffer:
    """Device memory. Its values are made only if a kernel's branches or addresses depend on them."""

    def __init__(self, count: int, dtype: Any, values: Values = np.zeros) -> None:
        self.dtype, self.values, self.number = np.dtype(dtype), values, next(_numbers)
        self.size: int = count * self.dtype.itemsize

    @cached_property
    def data(self) -> Array:
        values = np.asarray(self.values(min(self.size, PERIOD) // self.dtype.itemsize))
        data = np.ascontiguousarray(values.astype(self.dtype, copy=False)).reshape(-1).view(np.uint8)
        return np.pad(data, (0, -len(data) % 16 if len(data) else 16))

    def zero(self) -> None:
        self.values = np.zeros
        vars(self).pop("data", None)


@dataclass
class Launch:
    entry: str
    grid: Sequence[int]
    block: Sequence[int]
    arguments: Sequence[Buffer | tuple[bytes, int]]  # anything but a buffer is its bytes and their alignment
    dynamic_shared: int = 0
    feeds_indices: bool = False  # a later launch may branch on what it stores, or take addresses from it

    @property
    def buffers(self) -> dict[int, Buffer]:
        return {each.number: each for each in self.arguments if isinstance(each, Buffer)}

    def parameters(self) -> bytes:
        packed = b""
        for each in self.arguments:
            if isinstance(each, Buffer):
                each = (each.number << ADDRESS_SHIFT).to_bytes(8, "little"), 8
            data, alignment = each
            packed += bytes(-len(packed) % alignment) + data
        return packed

    @property
    def key(self) -> Hashable:
        """Launches that differ only in which buffers they take are estimated once."""
        arguments = tuple(each.size if isinstance(each, Buffer) else each for each in self.arguments)
        return self.entry, tuple(self.grid), tuple(self.block), self.dynamic_shared, arguments


@dataclass
class Fill:
    """A memset or a copy."""

    name: str
    moved: int  # bytes read and written
    zeroed: Buffer | None = None


@dataclass
class Wait:
    """The host waits for the device."""

    name: str


Step = Launch | Fill | Wait
