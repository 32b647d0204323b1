"""IKun Studio: GPU kernels from node graphs.

graph = ikun.load("scale.ikun.json")
ikun.compile(graph, "metal").source
ikun.build(graph, on="cuda")(x=array)["y"]
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ikun.model.fork_gate import delaying_forks

if TYPE_CHECKING:
    from ikun.emit import compile
    from ikun.lowering.autodiff import grad
    from ikun.model.document.file import load, save
    from ikun.model.errors import GraphError, RunError
    from ikun.model.importing.numpy_code.tracing import formula, trace
    from ikun.model.importing.programs import from_torch
    from ikun.runtime import build
    from ikun.runtime.profile.profiling import profile

__all__ = [
    "GraphError",
    "RunError",
    "build",
    "compile",
    "formula",
    "from_torch",
    "grad",
    "load",
    "profile",
    "save",
    "trace",
]

# Imported on first use, so that the command line starts without the layers that it does not need.
_HOMES = {
    "GraphError": "model.errors",
    "RunError": "model.errors",
    "load": "model.document.file",
    "save": "model.document.file",
    "trace": "model.importing.numpy_code.tracing",
    "formula": "model.importing.numpy_code.tracing",
    "from_torch": "model.importing.programs",
    "compile": "emit",
    "build": "runtime",
    "grad": "lowering.autodiff",
    "profile": "runtime.profile.profiling",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ikun' has no attribute {name!r}")
    with delaying_forks():
        globals()[name] = found = getattr(import_module(f"ikun.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return __all__
