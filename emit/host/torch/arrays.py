"""PyTorch's tensors as a plan's buffers."""

from collections.abc import Sequence
from typing import Any

import torch

from ikun.emit.host.base import Extent
from ikun.emit.host.checks import wrong_type
from ikun.model.errors import RunError


class TorchArrays:
    device: Any  # a torch.device, with its index

    def allocate(self, count: int, dtype: str) -> Any:
        return torch.empty(count, dtype=getattr(torch, dtype), device=self.device)

    def array(self, name: str, value: Any, dtype: str) -> Any:
        """An input, checked and contiguous."""
        if not isinstance(value, torch.Tensor):
            raise wrong_type(name, type(value).__name__, "a tensor, as the other inputs are")
        if value.dtype is not getattr(torch, dtype):
            raise wrong_type(name, value.dtype, dtype)
        if value.device != self.device:
            raise RunError(f"input {name!r} is on {value.device}, and another is on {self.device}")
        if value.layout is not torch.strided or value.is_nested:
            raise wrong_type(name, "a sparse or nested one", "a dense tensor")
        if type(value) is not torch.Tensor and value.numel() and not value.data_ptr():  # it only wraps other tensors
            raise wrong_type(name, type(value).__name__, "a plain tensor")
        if dtype == "bool":  # a view of bytes may hold any number, and the kernels count on 0 or 1
            value = value.view(torch.uint8) != 0
        return value.resolve_neg().contiguous()  # `z.conj().imag` keeps its sign in a flag

    def part(self, array: Any, index: int) -> Any:
        """One field of an array of records."""
        return array[..., index].contiguous()

    def extent(self, array: Any) -> Extent:
        if array.is_contiguous():
            return Extent(array.data_ptr(), array.nbytes, False)
        return Extent(
            array.data_ptr(), 1, any(size > 1 and not step for size, step in zip(array.shape, array.stride()))
        )

    def apart(self, array: Any, owned: Any) -> Any:
        """`array`, or a copy if writing to `owned` would change it."""
        distance = array.data_ptr() - owned.data_ptr()
        return array.clone() if -array.nbytes < distance < owned.nbytes else array

    def shaped(self, buffer: Any, shape: Sequence[int]) -> Any:
        """The start of a buffer as an output."""
        return buffer if buffer.shape == shape else buffer.resize_(shape)

    def stacked(self, fields: Sequence[Any]) -> Any:
        return torch.stack(fields, -1)

    def store(self, owned: Any, value: Any) -> Any:
        """Leaves an output in the caller's array."""
        if value is owned:
            torch.autograd.graph.increment_version(owned)  # so that autograd notices the write
        else:
            owned.detach().copy_(value)
        return owned
