"""Runs a plan on PyTorch's current CUDA stream."""

from typing import Any

import torch

from ikun.emit.host.cuda.driver import CudaHost, CudaModule, Gpu
from ikun.emit.host.torch.arrays import TorchArrays


class TorchCudaHost(TorchArrays, CudaHost):
    address = staticmethod(torch.Tensor.data_ptr)

    def __init__(self, module: CudaModule, on: Gpu, stream: int) -> None:
        super().__init__(module, on, stream)
        self.device = torch.device("cuda", on.ordinal)

    @classmethod
    def beside(cls, module: CudaModule, tensor: Any) -> Any:
        ordinal = tensor.get_device()
        # What Triton and Inductor call: torch.cuda.current_stream() builds an object, and takes as long as a launch.
        return module.host(cls, ordinal, torch._C._cuda_getCurrentRawStream(ordinal))
