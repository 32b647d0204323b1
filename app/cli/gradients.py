"""`ikun grad`."""

from collections.abc import Sequence
from pathlib import Path

import typer

from ikun.cli.arguments import check_output
from ikun.cli.terminal import say, table
from ikun.lowering.autodiff import grad
from ikun.model.document.file import dumps, load, write_file
from ikun.model.document.graph import Graph

_WORDS = {True: "right", False: "WRONG", None: "unknown"}


def run(
    graph: Graph, output: Path | None, wanted: Sequence[str], check: bool, backward: Path | None, on: str | None,
    inputs: Path | None, has_sizes: bool, trust: bool,
) -> None:  # fmt: skip
    check_output(output, graph, inputs)
    derived = load(backward) if backward else grad(graph, wanted or None)
    if check:
        _check(graph, derived, on, inputs, has_sizes, trust)
    if output:
        write_file(output, dumps(derived).encode())
    elif not check:
        typer.echo(dumps(derived), nl=False)


def _check(graph: Graph, backward: Graph, on: str | None, inputs: Path | None, has_sizes: bool, trust: bool) -> None:
    from ikun.cli.array_files import read_inputs
    from ikun.runtime.checking.gradients import check_backward

    given = read_inputs(inputs, graph) if inputs else None
    outcomes = check_backward(graph, backward, trusted=trust, on=on, inputs=given, shrinks=not has_sizes)
    say(table([(each.name, _WORDS[each.agrees], each.message) for each in outcomes]))
    if not all(each.agrees for each in outcomes):
        raise typer.Exit(1)
