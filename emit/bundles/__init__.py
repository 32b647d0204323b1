"""Export bundles: a graph as files that drop into a project and need nothing of ours."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ikun.emit.bundles.folder import Bundle, WouldOverwrite, write_bundle
from ikun.model.errors import GraphError

if TYPE_CHECKING:
    from ikun.model.document.graph import Graph
    from ikun.model.evaluate import ForeignCall

__all__ = ["KINDS", "Bundle", "WouldOverwrite", "render_bundle", "write_bundle"]

KINDS = {
    "source": "The CUDA and Metal sources, and their launch plans as JSON",
    "torch": "A Python module with a PyTorch custom operator, for CUDA and MPS tensors",
    "cupy": "A Python module with one function on CuPy arrays",
    "mlx": "A Python module with one function on MLX arrays",
    "cmake": "A C++ header and a CUDA launcher, with a CMake project and an example",
}


def render_bundle(graph: Graph, kind: str, backward: Graph | None = None, foreign: ForeignCall | None = None) -> Bundle:
    """The bundle's files, or a GraphError that says why this kind cannot take the graph.

    `backward` gives a `torch` operator its gradient. `foreign` runs a trusted graph's C code, for the known answers.
    """
    from ikun.emit.bundles import cmake, python_modules, source
    from ikun.emit.bundles.subject import Subject
    from ikun.model.elaborate.imports import named_files

    if kind not in KINDS:
        raise GraphError(f"There is no bundle {kind!r}. The kinds are {', '.join(KINDS)}.")
    if backward is not None and kind != "torch":
        raise GraphError("Only a torch bundle takes a backward graph.")
    subject = Subject(graph, kind, foreign)
    if kind == "torch":
        files = python_modules.torch(subject, None if backward is None else Subject(backward, kind))
    else:
        files = {"source": source.files, "cupy": python_modules.cupy, "mlx": python_modules.mlx, "cmake": cmake.files}[
            kind
        ](subject)
    inputs = named_files(graph) | (set() if backward is None else named_files(backward))
    origin, shared = os.path.abspath(graph.path) if graph.path else None, cmake.SHARED if kind == "cmake" else ()
    return Bundle(files, subject.notes, origin, tuple(sorted(map(str, inputs))), shared)
