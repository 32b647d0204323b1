"""`cuda`: the emitted source on an NVIDIA GPU, for NumPy arrays and for arrays that are already there."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from ikun.emit.host.cuda.driver import CudaHost, CudaModule, Gpu, checked, current_gpu
from ikun.emit.launchers.interface import unfit_for_device_arrays
from ikun.model.errors import RunError
from ikun.runtime import nvrtc
from ikun.runtime.calling import arguments
from ikun.runtime.calling.arguments import Array
from ikun.runtime.calling.host import DeviceHost, within_reach
from ikun.runtime.calling.kernel import PlanKernel, run_errors
from ikun.runtime.devices.buffer_cache import Lease, shared_cache
from ikun.runtime.devices.cpu import CpuHost, Library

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
        self.refuse_capture()
        if size:
            to, start = self.address(target) + target_offset, source.ctypes.data + source_offset
            checked(driver.cuMemcpyHtoDAsync(to, start, size, self.stream))
            self.wait()  # the array may be freed next

    def copy_out(self, target: Array, source: Any, size: int, target_offset: int, source_offset: int) -> None:
        self.refuse_capture()
        if size:
            to, start = target.ctypes.data + target_offset, self.address(source) + source_offset
            checked(driver.cuMemcpyDtoHAsync(to, start, size, self.stream))
            self.wait()

    @contextlib.contextmanager
    def _events(self) -> Iterator[tuple[Any, Any]]:
        with (
            _made(driver.cuEventCreate(0), driver.cuEventDestroy) as start,
            _made(driver.cuEventCreate(0), driver.cuEventDestroy) as end,
        ):
            yield start, end

    def seconds(self, work: Callable[[], object]) -> float:
        with self._events() as (start, end):
            checked(driver.cuEventRecord(start, self.stream))
            work()
            checked(driver.cuEventRecord(end, self.stream))
            return self._between(start, end)

    def device_seconds(self, work: Callable[[], object]) -> float:
        """As `seconds`, for work that never waits. It runs as a CUDA graph, so Python's launches are not timed."""
        outer, (recording, _) = self.stream, self.side_stream("timing")  # the default stream cannot be captured
        in_graph = driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
        with self._events() as (start, end), contextlib.ExitStack() as made:
            checked(driver.cuStreamBeginCapture(recording, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            self.stream = recording
            try:
                checked(driver.cuEventRecordWithFlags(start, recording, in_graph))
                work()
                checked(driver.cuEventRecordWithFlags(end, recording, in_graph))
            finally:
                self.stream, captured = outer, driver.cuStreamEndCapture(recording)
            graph = made.enter_context(_made(captured, driver.cuGraphDestroy))
            ready = made.enter_context(_made(driver.cuGraphInstantiate(graph, 0), driver.cuGraphExecDestroy))
            checked(driver.cuGraphUpload(ready, self.stream))
            checked(driver.cuGraphLaunch(ready, self.stream))
            return self._between(start, end)

    def _between(self, start: Any, end: Any) -> float:
        self.wait()
        return float(checked(driver.cuEventElapsedTime(start, end))) / 1000


@contextlib.contextmanager
def _made(result: tuple[Any, ...], destroy: Callable[[Any], object]) -> Iterator[Any]:
    handle = checked(result)
    try:
        yield handle
    finally:
        destroy(handle)


class Allocation:
    def __init__(self, on: Gpu, pointer: int) -> None:
        self.pointer = pointer
        on.release_with(self, driver.cuMemFree, pointer)


class Memory(NamedTuple):
    lease: Lease
    size: int
    dtype: np.dtype[Any]
    nbytes: int


class NumpyHost(Transfers):
    def __init__(self, module: Module, on: Gpu, stream: int) -> None:
        super().__init__(module, on, stream)
        self._cache = shared_cache(on)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._cache.call():
            return super().run(function, *arguments)

    @staticmethod
    def address(buffer: Memory) -> int:
        return int(buffer.lease.buffer.pointer)

    def allocate(self, count: int, dtype: str) -> Memory:
        size = within_reach(count) * np.dtype(dtype).itemsize
        return Memory(self._cache.lease(size, self._new_buffer), count, np.dtype(dtype), size)

    def _new_buffer(self, size: int) -> Allocation | None:
        result = driver.cuMemAlloc(size)
        return (
            None
            if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            else Allocation(self.gpu, int(checked(result)))
        )


@functools.cache
def _host_class(library: str) -> Any:
    """For "torch" or "cupy", which the caller has imported already."""
    if library == "torch":
        from ikun.emit.host.torch.cuda import TorchCudaHost

        return type("TorchHost", (TorchCudaHost, Transfers), {})
    import cupy

    from ikun.emit.host.cupy.arrays import CupyArrays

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
        super().__init__(compiled.plan, lambda: module.host(NumpyHost, current_gpu().ordinal, 0))
        self._call = self.functions.get("call")
        self._written = {one.name for one in self.signature.inputs if one.owned}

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
        library = _lender([_LIBRARIES[type(value)] for value in inputs.values()])
        if library is None:
            raise RunError(f"arrays of the type {type(example).__name__} need CuPy, or a CUDA build of PyTorch")
        is_torch, ordinal = library.__name__ == "torch", example.__dlpack_device__()[1]
        with (library.cuda.device if is_torch else library.cuda.Device)(ordinal):
            borrowed = {key: library.from_dlpack(v) for key, v in inputs.items() if _LIBRARIES[type(v)] == "other"}
            # Such a library may count on its arrays never changing.
            copies = {key: v.clone() if is_torch else v.copy() for key, v in borrowed.items() if key in self._written}
            try:
                outputs = self(**(inputs | borrowed | copies))
            finally:
                # It knows nothing of this stream, and would hand out the inputs' memory while the kernel reads it.
                (library.cuda.current_stream if is_torch else library.cuda.get_current_stream)().synchronize()
            if not hasattr(example, "__array_namespace__"):
                return outputs
            return {key: example.__array_namespace__().from_dlpack(output) for key, output in outputs.items()}


def _lender(given: list[str | None]) -> Any:
    """PyTorch or CuPy, if either can use the GPU: first one whose arrays are given, then one that is imported."""
    for name in sorted(("cupy", "torch"), key=lambda name: (name not in given, name not in sys.modules)):
        with contextlib.suppress(ImportError):
            if (library := importlib.import_module(name)).cuda.is_available():
                return library
    return None


load = CudaKernel
