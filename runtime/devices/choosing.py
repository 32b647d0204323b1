"""Which device a graph gets when none is named: the best that can run it."""

from collections.abc import Callable
from typing import TypeVar

from ikun.model.errors import Diagnostic, GraphError, RunError, Severity
from ikun.runtime.devices import DEVICES, Device, probe

Built = TypeVar("Built")

# The simulators come last, for a graph that calls CUDA or Metal code of its own where there is no such GPU.
_BEST_FIRST = ("cuda", "metal", "cpu", "reference", "cuda-sim", "metal-sim")


class SourceRefused(GraphError):
    """A device's compiler refused the source."""


def first_that_builds(build: Callable[[Device], Built]) -> tuple[Built, str]:
    """Also a notice of each better device that is here and was passed over, or nothing."""
    reasons: dict[str, str] = {}
    refusals: list[GraphError] = []
    for device in map(DEVICES.__getitem__, _BEST_FIRST):
        if lack := device.lacks():
            reasons |= {device.name: lack} if _is_fitted(device) else {}
            continue
        try:
            built = build(device)
        except (GraphError, RunError) as error:
            if isinstance(error, SourceRefused) and not _is_gpu(device):
                raise  # the graph's own foreign code is at fault, and no slower device will take it
            refusals += [error] if isinstance(error, GraphError) else []
            reasons |= {device.name: str(error)} if device.is_fast else {}
        else:
            return built, " ".join([f"Using {device.name}.", *_sentences(reasons)]) if reasons else ""
    gpus = {name: reason for name, reason in reasons.items() if _is_gpu(DEVICES[name])}
    notes = [Diagnostic(None, Severity.ERROR, sentence) for sentence in _sentences(gpus)]
    raise GraphError([*notes, *refusals[-1].diagnostics])


def _is_gpu(device: Device) -> bool:
    return device.name in ("cuda", "metal")


def _is_fitted(device: Device) -> bool:
    """Whether it is a GPU that this machine has, usable or not."""
    return _is_gpu(device) and (probe.has_nvidia_gpu() if device.name == "cuda" else probe.has_apple_gpu())


def _sentences(reasons: dict[str, str]) -> list[str]:
    return [f"Passed over {name}: {reason.rstrip('. ')}." for name, reason in reasons.items()]
