"""What the subcommands share: the graph with its options, and the check of an output's path."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import typer

from ikun.lowering.options import Options, options_for, sample_sizes
from ikun.model.document.file import load
from ikun.model.document.graph import Graph
from ikun.model.document.type_variables import narrowed
from ikun.model.elaborate.overwriting import protect_inputs
from ikun.model.errors import GraphError, did_you_mean


def load_graph(file: Path, types: Sequence[str] | None, sizes: Sequence[str] | None = None) -> Graph:
    """With each `NAME=TYPE` as the only choice of that type variable, and each `NAME=N` as a size of its samples."""
    graph = load(file)
    try:
        graph = narrowed(graph, {name: scalar for name, _, scalar in (given.partition("=") for given in types or ())})
    except GraphError as error:
        raise typer.BadParameter(str(error), param_hint="--type") from None
    for name, size in named_sizes(sizes).items():
        from ikun.model.samples.recipes import inputs_of, sizes_of, with_size

        if name not in (known := sizes_of(graph, inputs_of(graph))):
            hint = f"The sizes are {', '.join(known)}." if known else "This graph has no sizes."
            hint = f"Did you mean {likely}?" if (likely := did_you_mean(name, known)) else hint
            raise typer.BadParameter(f"{name!r} is not a size's name. {hint}", param_hint="--size")
        graph.data["samples"] = with_size(graph, name, size)
    return graph


def named_sizes(given: Sequence[str] | None) -> dict[str, int]:
    sizes = {}
    for text in given or ():
        name, _, number = (part.strip() for part in text.rpartition("="))
        if not name or not number.isdecimal() or len(number) > 18:
            raise typer.BadParameter(f"{text!r} is not a size's name, '=' and a number.", param_hint="--size")
        sizes[name] = int(number)
    return sizes


class Fixed(NamedTuple):
    """`--size`, `--fix-sizes`, `--arch` and `--checks`, where they say what to compile for."""

    sizes: Sequence[str] | None = None  # each as NAME=N
    all_sizes: bool = False
    arch: str | None = None
    checks: str = "wait"

    def keywords(self, graph: Graph) -> dict[str, Any]:
        """As `ikun.compile` takes them."""
        sizes = (sample_sizes(graph) if self.all_sizes else {}) | named_sizes(self.sizes)
        keywords: dict[str, Any] = {"sizes": sizes if sizes or self.all_sizes else None}
        keywords |= {"arch": self.arch, "checks": self.checks}
        try:
            options_for(graph, **keywords)
        except GraphError as error:
            raise typer.BadParameter(str(error)) from None
        return keywords

    def options(self, graph: Graph) -> Options:
        return options_for(graph, **self.keywords(graph))


def check_output(path: Path | None, *inputs: Graph | Path | None) -> None:
    """Refuses, before the work is done, an output that is among the inputs or that plainly cannot be written."""
    if path is None:
        return
    protect_inputs([path], *inputs)
    if os.path.isdir(path):
        raise GraphError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(path.parent):
        raise GraphError(f"cannot write {path}: there is no folder {path.parent}")
