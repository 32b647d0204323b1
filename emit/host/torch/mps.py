"""Runs a plan on PyTorch's Metal stream."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch

from ikun.emit.host.base import Dim3, Host
from ikun.emit.host.metal.apple import require_apple_silicon
from ikun.emit.host.torch.arrays import TorchArrays


@functools.lru_cache(256)
def on_mps(data: bytes) -> Any:
    """Bytes that no kernel writes. A shader takes a struct only as a tensor, and copying one in waits for the GPU."""
    return torch.frombuffer(bytearray(data or b"\0"), dtype=torch.uint8).to("mps")


def bytes_of(tensor: Any) -> Any:
    """Of a contiguous tensor, which may have any stride on an axis of one element: `view` would refuse that."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class TorchMpsHost(TorchArrays, Host):
    def __init__(self, source: str) -> None:
        require_apple_silicon()
        self.device = torch.device("mps", 0)
        self.library = torch.mps.compile_shader(source)

    def table(self, key: str, data: bytes, dtype: str) -> Any:
        return on_mps(data)

    def aligned(self, buffer: Any) -> bool:
        return not buffer.storage_offset() * buffer.element_size() % 16

    def zero(self, buffer: Any) -> None:
        bytes_of(buffer).zero_()

    def copy(self, target: Any, source: Any, size: int, target_offset: int, source_offset: int) -> None:
        if size:
            bytes_of(target)[target_offset:][:size].copy_(bytes_of(source)[source_offset:][:size])

    def read(self, buffer: Any, code: str) -> Any:
        return struct.unpack(code, bytes(bytes_of(buffer)[: struct.calcsize(code)].tolist()))[0]

    def launch(self, entry: str, grid: Dim3, block: Dim3, buffers: Sequence[Any], info: bytes, shared: int = 0) -> None:
        tensors = [buffer if buffer.numel() else on_mps(b"") for buffer in buffers]  # an empty one has no memory
        threads = [blocks * size for blocks, size in zip(grid, block)]
        getattr(self.library, entry)(
            *tensors, *([on_mps(info)] if info else []), threads=threads, group_size=list(block)
        )
