"""The devices that a graph can be built for. Each has a module here, imported when it is first used."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass

from ikun.model.errors import GraphError, did_you_mean


@dataclass(frozen=True)
class Device:
    name: str
    summary: str
    target: str | None  # what it compiles the graph to
    module: str
    lacks: Callable[[], str | None]  # why it cannot be used here, and what to install; None if it can
    is_fast: bool = True  # whether its times say anything about a kernel


def _install(extra: str) -> str:
    return f'it needs the {extra} extra: pip install "ikun-studio[{extra}]"'


def _lacks_compiler() -> str | None:
    return None if importlib.util.find_spec("ziglang") else _install("cpu")


def _lacks_simulator() -> str | None:
    return "on Windows the simulators need WSL" if sys.platform == "win32" else _lacks_compiler()


def _lacks_cuda() -> str | None:
    if sys.platform == "darwin":
        return "macOS has no CUDA"
    try:
        from cuda.bindings import driver
    except ImportError:
        return _install("cuda")
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:  # there is no libcuda
        return "it needs an NVIDIA GPU, with a driver for CUDA 13 (580 or later)"
    if status:
        return f"the NVIDIA driver reports {status.name}"
    return None if driver.cuDriverGetVersion()[1] >= 13000 else "it needs a driver for CUDA 13 (580 or later)"


def _lacks_metal() -> str | None:
    try:
        import Metal
    except ImportError:
        return _install("metal") if sys.platform == "darwin" else "it needs a Mac"
    return None if Metal.MTLCopyAllDevices() else "this Mac has no Metal device"


DEVICES = {
    device.name: device
    for device in (
        Device("reference", "the interpreter, on the graph as drawn", None, "reference", lambda: None, False),
        Device("cpu", "C++, vectorised and threaded", "cpu", "cpu", _lacks_compiler),
        Device("cuda", "an NVIDIA GPU", "cuda", "cuda", _lacks_cuda),
        Device("metal", "an Apple GPU", "metal", "metal", _lacks_metal),
        Device("cuda-sim", "the CUDA source, checked on the CPU", "cuda", "simulated", _lacks_simulator, False),
        Device("metal-sim", "the Metal source, checked on the CPU", "metal", "simulated", _lacks_simulator, False),
    )
}


def device_named(name: str) -> Device:
    if name not in DEVICES:
        likely = did_you_mean(name, DEVICES)
        mend = f"Did you mean {likely!r}?" if likely else f"The devices are {', '.join(DEVICES)}."
        raise GraphError(f"There is no device {name!r}. {mend}")
    return DEVICES[name]


def best_device() -> Device:
    """The fastest that this machine has."""
    return next(DEVICES[name] for name in ("cuda", "metal", "cpu", "reference") if not DEVICES[name].lacks())
