"""Runs a plan on CPU tensors. The system's C++ compiler builds the kernels."""

import ctypes
import os
import shlex
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ikun.emit.host.base import Host
from ikun.emit.host.torch.arrays import TorchArrays
from ikun.model.errors import RunError

CPU_FLAGS = ["-std=c++17", "-O2", "-fno-strict-aliasing", "-fno-math-errno", "-w", "-shared", "-fPIC"]


def cpu_library(source: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = os.path.join(folder, "kernels.so")
        command = [*shlex.split(os.environ.get("CXX") or "c++"), *CPU_FLAGS, "-o", path, "-x", "c++", "-"]
        try:
            built = subprocess.run(command, input=source, capture_output=True, encoding="utf-8", errors="replace")
        except OSError as error:
            raise RunError(f"CPU tensors need GCC or Clang, as `c++` or in the variable CXX: {error}") from None
        if built.returncode:
            raise RunError(f"{command[0]} could not build the kernels for the CPU:\n{built.stderr}")
        return ctypes.CDLL(path)


class TorchCpuHost(TorchArrays, Host):
    def __init__(self, source: str) -> None:
        self.device, self.library = torch.device("cpu"), cpu_library(source)

    def table(self, key: str, data: bytes, dtype: str) -> Any:
        return torch.frombuffer(bytearray(data or b"\0"), dtype=torch.uint8).clone()

    def aligned(self, buffer: Any) -> bool:
        return not buffer.data_ptr() % 16

    def zero(self, buffer: Any) -> None:
        ctypes.memset(buffer.data_ptr(), 0, buffer.nbytes)

    def copy(self, target: Any, source: Any, size: int, target_offset: int, source_offset: int) -> None:
        ctypes.memmove(target.data_ptr() + target_offset, source.data_ptr() + source_offset, size)

    def read(self, buffer: Any, code: str) -> Any:
        return struct.unpack(code, ctypes.string_at(buffer.data_ptr(), struct.calcsize(code)))[0]

    def launch(
        self,
        entry: str,
        grid: Sequence[int],
        block: Sequence[int],
        buffers: Sequence[Any],
        info: bytes,
        shared: int = 0,
    ) -> None:
        kernel, blocks = getattr(self.library, entry), grid[0]
        arguments = [*(ctypes.c_void_p(buffer.data_ptr()) for buffer in buffers), *[info] * bool(info)]
        threads = min(blocks, torch.get_num_threads())

        def run_share(first: int) -> None:
            for index in range(first, blocks, threads):
                kernel(*arguments, index, blocks)

        if threads > 1:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(run_share, range(threads)))
        elif threads:
            run_share(0)
