"""The devices that a graph can be built for. Each has a module here, imported when it is first used."""

import contextlib
import platform
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from ikun.lowering.target import ARCHITECTURES
from ikun.model.errors import GraphError, RunError, did_you_mean
from ikun.runtime.devices import probe
from ikun.runtime.remote.address import FORM, Address, parse

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Device:
    name: str
    summary: str
    target: str | None  # what it compiles the graph to
    module: str
    lacks: Callable[[], str | None]  # why it cannot be used, and what to install; None if it can
    is_fast: bool = True  # whether its times say anything about a kernel
    address: Address | None = None  # of its machine, if that is not this one

    @property
    def kind(self) -> str:
        """Its name on its own machine."""
        return parse(self.name)[1] if self.address else self.name

    def ask(self, kind: type[Answer], function: Callable[..., Answer], *arguments: Any) -> Answer:
        """Calls `function` on the device's machine. The answer must be plain data, of the type `kind`."""
        if not self.address:
            return function(*arguments)
        from ikun.runtime.remote import link

        answer: Answer = link.ask(self.address, kind, function, *arguments)
        return answer

    def keep(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """As `ask`, for an answer of any type. It stays on that machine, and is good only as an argument there."""
        if not self.address:
            return function(*arguments)
        from ikun.runtime.remote import link

        return link.Kept(function, *arguments)

    def usable(self) -> "Device":
        if reason := self.lacks():
            raise RunError(f"the device {self.name!r} is not available: {reason}")
        return self

    def old_architecture(self) -> int:
        """That of an NVIDIA GPU before sm_80, which gains from a source of its own. Otherwise 0."""
        found = self.usable().ask(int, probe.cuda_architecture) if self.kind == "cuda" else 0
        return max((known for known in ARCHITECTURES.values() if known <= found < 80), default=0)

    def versions(self) -> dict[str, str]:
        """Of its machine and of itself, for a bug report."""
        return self.ask(dict[str, str], _versions, self.kind)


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
    """One of `DEVICES`, or one on another machine. Nothing is connected to yet."""
    if not isinstance(name, str):
        raise GraphError(f"A device is named by text, such as 'cuda', and not by {name!r}.")
    if not name.startswith("ssh:"):
        return _one_of(DEVICES, name, f", or {FORM} on another machine")
    address, kind = parse(name)
    there = _one_of({each.name: each for each in DEVICES.values() if each.target}, kind, " after ssh://")
    summary, lacks = f"{there.summary}, on {address.host}", partial(_lacks_there, address, there)
    return replace(there, name=name, summary=summary, lacks=lacks, address=address)


def _one_of(devices: dict[str, Device], name: str, more: str) -> Device:
    if name not in devices:
        likely = did_you_mean(name, devices)
        mend = f"Did you mean {likely!r}?" if likely else f"The devices are {', '.join(devices)}{more}."
        raise GraphError(f"There is no device {name!r}. {mend}")
    return devices[name]


def best_device() -> Device:
    """The fastest that this machine has, whatever the graph."""
    return next(DEVICES[name] for name in ("cuda", "metal", "cpu", "reference") if not DEVICES[name].lacks())


def _lacks_there(address: Address, device: Device) -> str | None:
    from ikun.runtime.remote import link

    try:
        lacks, python = link.ask(address, tuple[str | None, str], _lacks_and_python, device.name)
    except RunError as error:
        return error.message
    if not lacks:
        return None
    link.disconnect(address)  # only a new Python is sure to see what the user installs next
    return f"on {address.host}, {_as_packages(lacks, python)}"


def _lacks_and_python(name: str) -> tuple[str | None, str]:
    return DEVICES[name].lacks(), sys.executable


def _as_packages(advice: str, python: str) -> str:
    """The far side has no install of ours, so it is told to install what an extra brings."""
    from importlib import metadata

    def packages(found: re.Match[str]) -> str:
        needs = (line.partition(";") for line in metadata.requires("ikun-studio") or ())
        named = [f'"{package.strip()}"' for package, _, marker in needs if f'extra == "{found[1]}"' in marker]
        return " ".join(named) or found[0]

    with contextlib.suppress(metadata.PackageNotFoundError):
        advice = re.sub(r'(?:"ikun-studio)?\[(\w+)\]"?', packages, advice)
        advice = re.sub(r"the \w+ extra", "more packages", advice)
    return advice.replace("pip install", f"{python} -m pip install")


def _versions(name: str) -> dict[str, str]:
    import os

    import numpy as np

    facts = {
        "system": platform.platform(),
        "processor": f"{platform.machine()}, {os.cpu_count()} cores",
        "Python": platform.python_version(),
        "NumPy": np.__version__,
    }
    facts |= {package: probe.version_of(package) for package in ("ml_dtypes", "ziglang")}
    return facts | (getattr(probe, f"describe_{name}", dict)())
