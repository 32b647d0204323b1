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
    return getattr(importlib.import_module(f"peers.in_{library}"), workload.name, None)


def _moved(arguments: Arguments, move: Callable[[np.ndarray], Any]) -> dict[str, Any]:
    return {name: move(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}


def _bound(function: Any, arguments: Arguments) -> Callable[[], Callable[[], Any]]:
    return lambda: partial(function, *arguments.values())


def on_cpu(workload: Workload, arguments: Arguments) -> Iterator[Contender]:
    yield Contender(OURS, partial(ours, workload, arguments, "cpu"))
    yield Contender("NumPy", _bound(_peer("numpy", workload), arguments))
    yield Contender("Numba", _bound(_peer("numba", workload), arguments))


def beside_torch(workload: Workload, arguments: Arguments) -> Iterator[Contender]:
    """On the CPU, where `torch.compile` writes C++."""
    import torch

    yield Contender(OURS, partial(ours, workload, arguments, "cpu"))
    yield _compiled(workload, _moved(arguments, torch.from_numpy))


def _compiled(workload: Workload, tensors: Arguments, *wait: Callable[[Any], object]) -> Contender:
    import torch

    function = _peer("torch", workload)
    torch.compiler.reset()
    return Contender("compile", _bound(torch.compile(lambda *args: function(*args), dynamic=False), tensors), *wait)


def on_cuda(workload: Workload, arguments: Arguments, rehearse: bool = False) -> Iterator[Contender]:
    """A rehearsal has the peers on the CPU, and IKun's CUDA in the simulator."""
    import jax
    import torch
    from peers.in_torch import ONLY_COMPILED, ONLY_EAGER

    def wait(result: Any) -> None:
        if not rehearse:
            torch.cuda.synchronize()

    tensors = _moved(arguments, lambda array: torch.from_numpy(array).to("cpu" if rehearse else "cuda"))
    build = partial(ours, workload, arguments, "cuda-sim") if rehearse else partial(ours, workload, tensors, "cuda")
    yield Contender(OURS, build, wait)
    function = _peer("torch", workload)
    if workload.name not in ONLY_COMPILED:
        yield Contender("PyTorch", _bound(function, tensors), wait)
    if workload.name not in ONLY_EAGER:
        yield _compiled(workload, tensors, wait)
    if traced := _peer("jax", workload):
        constants = [at for at, value in enumerate(arguments.values()) if isinstance(value, int)]
        jitted = jax.jit(lambda *args: traced(*args), static_argnums=constants)
        yield Contender("JAX", _bound(jitted, _moved(arguments, jax.device_put)), jax.block_until_ready)
    if direct := _peer("cupy", workload):
        library = np if rehearse else importlib.import_module("cupy")
        yield Contender("CuPy", _bound(direct, _moved(arguments, library.asarray)), wait)
