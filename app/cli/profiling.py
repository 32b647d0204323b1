"""`ikun profile`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import typer

from ikun.cli.array_files import read_inputs
from ikun.cli.terminal import say, table
from ikun.model.document.file import load
from ikun.runtime.profile import Profile, profile, text
from ikun.runtime.profile.results import KernelProfile


def run(file: Path, sizes: Sequence[str], inputs: Path | None, with_lines: bool) -> None:
    graph = load(file)
    given = read_inputs(inputs, graph) if inputs else {}
    say(report(profile(graph, dict(map(_number, sizes)), given), with_lines))


def _number(given: str) -> tuple[str, float]:
    name, _, number = given.rpartition("=")
    try:
        return name, int(number) if number.lstrip("-").isdecimal() else float(number)
    except ValueError:
        raise typer.BadParameter(f"{given!r} is not a name, '=' and a number.", param_hint="--size") from None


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
