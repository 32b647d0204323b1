"""What the subcommands read and write, besides the graph itself."""

import os
from collections.abc import Sequence
from pathlib import Path

import typer

from ikun.model.document.file import load, write_atomically
from ikun.model.document.graph import Graph
from ikun.model.document.type_variables import narrowed
from ikun.model.elaborate.overwriting import protect_inputs
from ikun.model.errors import GraphError, did_you_mean


def load_with_types(file: Path, types: Sequence[str]) -> Graph:
    """The graph, with each `NAME=TYPE` as the only choice of that type variable."""
    graph = load(file)
    try:
        return narrowed(graph, {name: scalar for name, _, scalar in (given.partition("=") for given in types)})
    except GraphError as error:
        raise typer.BadParameter(str(error), param_hint="--type") from None


def load_with_sizes(file: Path, sizes: Sequence[str], types: Sequence[str] = ()) -> Graph:
    """The same, with each `NAME=N` as the size of its samples."""
    graph = load_with_types(file, types)
    for given in sizes:
        from ikun.model.samples.recipes import inputs_of, sizes_of, with_size

        name, _, number = given.rpartition("=")
        known = sizes_of(graph, inputs_of(graph))
        if name not in known or not number.isdecimal() or len(number) > 18:
            hint = f"The sizes are {', '.join(known)}." if known else "This graph has no sizes."
            hint = f"Did you mean {likely}?" if name not in known and (likely := did_you_mean(name, known)) else hint
            raise typer.BadParameter(f"{given!r} is not a size's name, '=' and a number. {hint}", param_hint="--size")
        graph.data["samples"] = with_size(graph, name, int(number))
    return graph


def check_output(path: Path | None, *inputs: Graph | Path | None) -> None:
    """Refuses, before the work is done, an output that is among the inputs or that plainly cannot be written."""
    if path is None:
        return
    protect_inputs([path], *inputs)
    if os.path.isdir(path):
        raise GraphError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(path.parent):
        raise GraphError(f"cannot write {path}: there is no folder {path.parent}")


def write(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise GraphError(f"cannot write {path}: {error.strerror or error}") from None
