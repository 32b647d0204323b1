"""The devices that a graph can be built for. Each has a module here, imported when it is first used."""

from collections.abc import Callable
from dataclasses import dataclass

from ikun.model.errors import GraphError, did_you_mean
from ikun.runtime.devices import probe


@dataclass(frozen=True)
class Device:
    name: str
    summary: str
    target: str | None  # what it compiles the graph to
    module: str
    lacks: Callable[[], str | None]  # why it cannot be used here, and what to install; None if it can
    is_fast: bool = True  # whether its times say anything about a kernel


DEVICES = {
    device.name: device
    for device in (
        Device("reference", "the interpreter, on the graph as drawn", None, "reference", lambda: None, False),
        Device("cpu", "C++, vectorised and threaded", "cpu", "cpu", probe.lacks_compiler),
        Device("cuda", "an NVIDIA GPU", "cuda", "cuda", probe.lacks_cuda),
        Device("metal", "an Apple GPU", "metal", "metal", probe.lacks_metal),
        Device("cuda-sim", "the CUDA source, checked on the CPU", "cuda", "simulated", probe.lacks_simulator, False),
        Device("metal-sim", "the Metal source, checked on the CPU", "metal", "simulated", probe.lacks_simulator, False),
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
