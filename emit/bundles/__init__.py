"""Export bundles: a graph as files that drop into a project and need nothing of ours."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ikun.emit.bundles.folder import Bundle, WouldOverwrite, write_bundle
from ikun.lowering.options import options_for
from ikun.model.errors import GraphError

if TYPE_CHECKING:
    from ikun.model.document.graph import Graph
    from ikun.model.evaluate import ForeignCall

__all__ = ["KINDS", "Bundle", "WouldOverwrite", "render_bundle", "write_bundle"]

KINDS = {
    "source": "The CUDA and Metal sources, and their launch plans as JSON",
    "torch": "A Python module with a PyTorch custom operator, for CUDA, MPS and CPU tensors",
    "cupy": "A Python module with one function on CuPy arrays",
    "mlx": "A Python module with one function on MLX arrays",
    "cmake": "A C++ header and a CUDA launcher, with a CMake project and an example",
}


def render_bundle(
    graph: Graph,
    kind: str,
    backward: Graph | Literal[False] | None = None,
    foreign: ForeignCall | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    arch: str | None = None,
    checks: str = "wait",
) -> Bundle:
    """The bundle's files, or a GraphError that says why this kind cannot take the graph.

    A `torch` or `mlx` bundle has the derived gradient, unless `backward` is another graph for it, or False.
    `foreign` runs a trusted graph's C code, for the known answers. `sizes`, `arch` and `checks` are as for `compile`.
    """
    from ikun.emit.bundles import cmake, generic, gradients, python_modules, source
    from ikun.emit.bundles.subject import Subject
    from ikun.model.elaborate.generic import Convention, elaborate_variants
    from ikun.model.elaborate.imports import named_files

    if kind not in KINDS:
        raise GraphError(f"There is no bundle {kind!r}. The kinds are {', '.join(KINDS)}.")
    given = None if backward is False else backward
    if given is not None and kind not in ("torch", "mlx"):
        raise GraphError("Only a torch or an mlx bundle takes a backward graph.")
    options = options_for(graph, sizes, arch, checks)
    subjects = [Subject(variant, kind, options, foreign) for variant in elaborate_variants(graph)]

    def module(subject: Subject) -> dict[str, Any]:
        if kind == "cupy":
            return python_modules.cupy(subject)
        make = (
            partial(python_modules.torch, subject, given is None)
            if kind == "torch"
            else partial(python_modules.mlx, subject)
        )
        return make([]) if backward is False else gradients.with_backward(subject, given, make)

    if kind in ("source", "cmake"):
        for subject in subjects:
            subject.name = "_".join([subject.name, *subject.types.values()])
            if Convention.of([subject.program]).leading:
                subject.notes.append("The axes written ... are one size here, called leading: give their product.")
        made = generic.for_each_variant(subjects, source.files if kind == "source" else cmake.files)
        files = {name: text for some in made.values() for name, text in some.items()}
    elif len(subjects) > 1 or Convention.of([subjects[0].program]).is_generic:
        for subject in subjects:
            subject.host_modules.append("generic")
        files = generic.one_module(subjects, generic.for_each_variant(subjects, module))
    else:
        files = python_modules.module_files(subjects[0], module(subjects[0]))
    inputs = named_files(graph) | (set() if given is None else named_files(given))
    origin, shared = os.path.abspath(graph.path) if graph.path else None, cmake.SHARED if kind == "cmake" else ()
    return Bundle(files, generic.notes_of(subjects), origin, tuple(sorted(map(str, inputs))), shared)
