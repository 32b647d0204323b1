"""IKun and each peer, ready to be called on a workload's inputs."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from workloads import Workload

import ikun

OURS = "IKun"
Arguments = Mapping[str, Any]


class Contender(NamedTuple):
    name: str
    prepare: Callable[[], Callable[[], Any]]  # compiles what it can before the first call
    wait: Callable[[Any], object] = lambda result: None  # until the device has made that result


def as_arrays(result: Any) -> list[np.ndarray]:
    """A contender's outputs on the host, in order."""
    outputs = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else [result]
    outputs = [x.float() if str(getattr(x, "dtype", "")) == "torch.bfloat16" else x for x in outputs]
    moved = (np.asarray(x.cpu() if hasattr(x, "cpu") else x.get() if hasattr(x, "get") else x) for x in outputs)
    return [structured_to_unstructured(array) if array.dtype.names else array for array in moved]


def ours(workload: Workload, arguments: Arguments, device: str) -> Callable[[], Any]:
    kernel, given = ikun.build(workload.graph(), on=device), dict(arguments)
    for parameter in kernel.signature.inputs:
        array = given[parameter.name]
        if len(parameter.fields) > 1 and isinstance(array, np.ndarray):
            given[parameter.name] = array.view([(field.path[0], array.dtype) for field in parameter.fields])[..., 0]
    return partial(kernel, **given)


def _peer(library: str, workload: Workload) -> Any:
    """Workloads whose names differ only after a colon share one."""
    return getattr(importlib.import_module(f"peers.in_{library}"), workload.name.partition(":")[0], None)


def _moved(arguments: Arguments, move: Callable[[np.ndarray], Any]) -> dict[str, Any]:
    return {name: move(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}


def _bound(function: Any, arguments: Arguments) -> Callable[[], Any]:
    return partial(function, *arguments.values())


def on_cpu(workload: Workload, arguments: Arguments) -> Iterator[Contender]:
    yield Contender(OURS, partial(ours, workload, arguments, "cpu"))
    yield Contender("NumPy", lambda: _bound(_peer("numpy", workload), arguments))
    yield Contender("Numba", lambda: _bound(_peer("numba", workload), arguments))


def beside_torch(workload: Workload, arguments: Arguments) -> Iterator[Contender]:
    """On the CPU, where `torch.compile` writes C++."""
    import torch

    yield Contender(OURS, partial(ours, workload, arguments, "cpu"))
    torch.compiler.reset()
    yield Contender("compile", partial(_compiled, workload, _moved(arguments, _tensor)))


def beside_library(workload: Workload, arguments: Arguments) -> Iterator[Contender]:
    """On the CPU: NumPy's OpenBLAS, or else PyTorch's own kernel."""
    yield Contender(OURS, partial(ours, workload, arguments, "cpu"))
    if function := _peer("numpy", workload):
        yield Contender("library", partial(_bound, function, arguments))
    else:
        yield Contender("library", partial(_bound, _peer("torch", workload), _moved(arguments, _tensor)))


def _tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))


def _compiled(workload: Workload, tensors: Arguments, mode: str = "default") -> Callable[[], Any]:
    """Called once already, to see that it compiles: PyTorch has several ways of running eagerly without a word."""
    import torch
    from torch._dynamo.utils import counters

    function, graphs = _peer("torch", workload), counters["stats"]["unique_graphs"]
    call = _bound(torch.compile(lambda *args: function(*args), dynamic=False, mode=mode), tensors)
    with torch._dynamo.config.patch(suppress_errors=False):
        call()
    if counters["stats"]["unique_graphs"] == graphs:
        raise RuntimeError("torch.compile compiled nothing, and ran the function eagerly")
    return call


def _with_cuda_graphs(workload: Workload, tensors: Arguments) -> Callable[[], Any]:
    import torch

    own = {name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in tensors.items()}
    for value in own.values():
        if isinstance(value, torch.Tensor):
            torch._dynamo.mark_static_address(value)  # or each replay would first copy it
    compiled = _compiled(workload, own, "reduce-overhead")

    def call() -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled()

    call()  # the first call warmed up, and this one records
    return call


def _jitted(workload: Workload, arguments: Arguments, platform: str) -> Callable[[], Any]:
    import jax

    device = jax.devices(platform)[0]  # left to itself, JAX takes the CPU if it finds no GPU
    traced = _peer("jax", workload)
    constants = [at for at, value in enumerate(arguments.values()) if isinstance(value, int)]
    jitted = jax.jit(lambda *args: traced(*args), static_argnums=constants)
    return _bound(jitted, _moved(arguments, lambda array: jax.device_put(array, device)))


def _has_peer(library: str, workload: Workload) -> bool:
    """If the library is missing, the contender is still entered, so that its failure is reported."""
    try:
        return _peer(library, workload) is not None
    except ImportError:
        return True


def on_cuda(
    workload: Workload, arguments: Arguments, rehearse: bool = False, small: bool = False
) -> Iterator[Contender]:
    """A rehearsal has the peers on the CPU, and IKun's CUDA in the simulator."""
    import torch
    from peers.in_torch import ONLY_COMPILED, ONLY_EAGER

    def wait(result: Any) -> None:
        if not rehearse:
            torch.cuda.synchronize()

    def in_cupy() -> Callable[[], Any]:
        library = np if rehearse else importlib.import_module("cupy")
        return _bound(_peer("cupy", workload), _moved(arguments, library.asarray))

    tensors = _moved(arguments, lambda array: torch.from_numpy(array).to("cpu" if rehearse else "cuda"))
    build = partial(ours, workload, arguments, "cuda-sim") if rehearse else partial(ours, workload, tensors, "cuda")
    yield Contender(OURS, build, wait)
    if workload.name not in ONLY_COMPILED:
        yield Contender("PyTorch", partial(_bound, _peer("torch", workload), tensors), wait)
    if workload.name not in ONLY_EAGER:
        torch.compiler.reset()
        yield Contender("compile", partial(_compiled, workload, tensors), wait)
        if small:
            yield Contender("graphs", partial(_with_cuda_graphs, workload, tensors), wait)
    if _has_peer("jax", workload):
        jitted = partial(_jitted, workload, arguments, "cpu" if rehearse else "gpu")
        yield Contender("JAX", jitted, lambda result: importlib.import_module("jax").block_until_ready(result))
    if _has_peer("cupy", workload):
        yield Contender("CuPy", in_cupy, wait)
