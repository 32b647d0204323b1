"""`ikun profile`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import typer

from ikun.cli.array_files import read_inputs
from ikun.cli.terminal import say, table
from ikun.emit import compile
from ikun.model.document.graph import Graph
from ikun.model.errors import RunError
from ikun.runtime.profile import text
from ikun.runtime.profile.full_size import full_sizes
from ikun.runtime.profile.profiling import profile_compiled
from ikun.runtime.profile.results import KernelProfile, Profile


def run(
    graph: Graph, sizes: Sequence[str], inputs: Path | None, full_size: bool, fixed: bool, with_lines: bool
) -> None:
    named = named_numbers(sizes)
    given, compiled = read_inputs(inputs, graph) if inputs else {}, compile(graph, "cuda")
    if full_size and compiled.lowering:
        named = {**full_sizes(graph, compiled.lowering), **named}
    say(report(profile_compiled(graph, compiled, named, given, fixed), with_lines))
    if not (sizes or inputs or full_size):
        say(["", "Those are the sizes of the graph's samples. Give others with --size, or try --full-size."])


def named_numbers(sizes: Sequence[str]) -> dict[str, float]:
    try:
        return dict(map(text.named_number, sizes))
    except RunError as error:
        raise typer.BadParameter(f"{error}.", param_hint="--size") from None


def report(found: Profile, with_lines: bool) -> Iterator[str]:
    yield from [text.headline(found), *found.notes, ""]
    yield from table([text.STEP_COLUMNS, *map(text.step_cells, found.steps)], numbers=range(3, 6))
    for step in found.steps:
        if step.kernel:
            yield from ["", f"{step.name}:", *(f"  {line}" for line in text.details(step.kernel))]
            yield from ["", *_lines(found, step.kernel)] if with_lines else []


def _lines(found: Profile, kernel: KernelProfile) -> list[str]:
    source, rows = found.source.split("\n"), [("line", *text.LINE_COLUMNS, "node", "source")]
    for line, work in kernel.lines.items():
        nodes = sorted(found.origins[line])
        named = nodes[0][:16] + (f" +{len(nodes) - 1}" if nodes[1:] else "") if nodes else ""
        rows.append((str(line + 1), *text.line_cells(work, kernel), named, source[line]))
    return table(rows, numbers=range(4))
