"""`cuda`: the emitted source on an NVIDIA GPU, for NumPy arrays and for arrays that are already there."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.bindings import driver

from ikun.emit.host.cuda_driver import CudaHost, CudaModule, Gpu, checked
from ikun.emit.launchers.python import unfit_for_device_arrays
from ikun.model.errors import RunError
from ikun.runtime import arguments, nvrtc
from ikun.runtime.arguments import Array
from ikun.runtime.devices.cpu import CpuHost, Library
from ikun.runtime.devices.host import DeviceHost, within_reach
from ikun.runtime.kernel import PlanKernel, run_errors

if TYPE_CHECKING:
    from ikun.emit import Compiled

DLPACK_CUDA = (2, 13)  # device and managed memory


class Module(CudaModule):
    def __init__(self, compiled: "Compiled") -> None:
        super().__init__(lambda entry, *gpu: nvrtc.cubin(compiled.only(entry), *gpu), keeps_buffers=True)
        self.cpu = CpuHost(Library.of_host_kernels(compiled))


class Transfers(CudaHost, DeviceHost):
    """What every host here has, whichever library it allocates with."""

    def __init__(self, module: Module, on: Gpu, stream: int) -> None:
        super().__init__(module, on, stream)
        self.cpu = module.cpu

    def upload(self, array: Array) -> Any:
        buffer = self.allocate(array.size, array.dtype.name)
        self.copy_in(buffer, array, array.nbytes, 0, 0)
        return buffer

    def download(self, buffer: Any) -> Array:
        array = np.empty(buffer.size, buffer.dtype)
        self.copy_out(array, buffer, array.nbytes, 0, 0)
        return array

    def copy_in(self, target: Any, source: Array, size: int, target_offset: int, source_offset: int) -> None:
        if size:
            to, start = self.address(target) + target_offset, source.ctypes.data + source_offset
            checked(driver.cuMemcpyHtoDAsync(to, start, size, self.stream))
            self.wait()  # the array may be freed next

    def copy_out(self, target: Array, source: Any, size: int, target_offset: int, source_offset: int) -> None:
        if size:
            to, start = target.ctypes.data + target_offset, self.address(source) + source_offset
            checked(driver.cuMemcpyDtoHAsync(to, start, size, self.stream))
            self.wait()

    def seconds(self, work: Callable[[], object]) -> float:
        start, end = (checked(driver.cuEventCreate(0)) for _ in range(2))
        try:
            checked(driver.cuEventRecord(start, self.stream))
            work()
            checked(driver.cuEventRecord(end, self.stream))
            checked(driver.cuEventSynchronize(end))
            return float(checked(driver.cuEventElapsedTime(start, end))) / 1000
        finally:
            driver.cuEventDestroy(start)
            driver.cuEventDestroy(end)


class Memory:
    """From the driver's pool, and back to it in the order of the stream."""

    pointer = 0

    def __init__(self, size: int, dtype: str, stream: Any) -> None:
        self.size, self.dtype, self.stream = size, np.dtype(dtype), stream
        self.nbytes = size * self.dtype.itemsize
        self._free = driver.cuMemFreeAsync
        self.pointer = int(checked(driver.cuMemAllocAsync(max(self.nbytes, 1), stream)))

    def __del__(self) -> None:
        if self.pointer:
            self._free(self.pointer, self.stream)


class NumpyHost(Transfers):
    @staticmethod
    def address(buffer: Memory) -> int:
        return buffer.pointer

    def allocate(self, count: int, dtype: str) -> Memory:
        return Memory(within_reach(count), dtype, self.stream)


@functools.cache
def _host_class(library: str) -> Any:
    """For "torch" or "cupy", which the caller has imported already."""
    if library == "torch":
        from ikun.emit.host.torch_cuda import TorchCudaHost

        return type("TorchHost", (TorchCudaHost, Transfers), {})
    import cupy

    from ikun.emit.host.cupy_arrays import CupyArrays

    class CupyHost(CupyArrays, Transfers):
        @classmethod
        def beside(cls, module: CudaModule, array: Any) -> Any:
            return module.host(cls, cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr)

    return CupyHost


class _Libraries(dict[type, str | None]):
    """By an argument's type: "torch", "cupy", "other", or None if it cannot be on a GPU."""

    def __missing__(self, kind: type) -> str | None:
        homes = {base.__module__.partition(".")[0] for base in kind.__mro__}
        library = next((name for name in ("torch", "cupy") if name in homes), "other")
        return self.setdefault(kind, library if hasattr(kind, "__dlpack_device__") and "numpy" not in homes else None)


_LIBRARIES = _Libraries()


class CudaKernel(PlanKernel):
    def __init__(self, compiled: "Compiled") -> None:
        module = self._module = Module(compiled)
        super().__init__(compiled.plan, lambda: module.host(NumpyHost, 0, 0))
        self._call = self.functions.get("call")

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        for value in inputs.values():
            library = _LIBRARIES[type(value)]
            if library and (value.is_cuda if library == "torch" else value.__dlpack_device__()[0] in DLPACK_CUDA):
                break
        else:
            return super().__call__(**inputs)
        if not self._call:
            raise RunError(unfit_for_device_arrays(self.plan) or "")
        if library == "other":
            return self._call_through_dlpack(inputs, value)
        try:
            values = [inputs[name] for name in self._names]
        except KeyError:
            values = []
        if len(values) != len(inputs):
            values = arguments.in_order(inputs, self._names, self.unused_inputs)
        try:
            return _host_class(library).beside(self._module, value).run(self._call, *values)  # type: ignore[no-any-return]
        except Exception:
            with run_errors():  # entered only now: it would cost a microsecond a call
                raise

    def _call_through_dlpack(self, inputs: dict[str, Any], example: Any) -> dict[str, Any]:
        """Another library's arrays, JAX's say, borrow the allocator and the stream of one that we know."""
        known = sorted(("torch", "cupy"), key=lambda name: name not in sys.modules)
        name = next((name for name in known if name in sys.modules or importlib.util.find_spec(name)), None)
        if not name:
            raise RunError(f"arrays of the type {type(example).__name__} need PyTorch or CuPy to be installed")
        borrow = importlib.import_module(name).from_dlpack
        outputs = self(**{key: borrow(v) if _LIBRARIES[type(v)] == "other" else v for key, v in inputs.items()})
        if not hasattr(example, "__array_namespace__"):
            return outputs
        return {key: example.__array_namespace__().from_dlpack(output) for key, output in outputs.items()}


load = CudaKernel
