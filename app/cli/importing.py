"""`ikun import`."""

import contextlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from ikun.cli.arguments import check_output, named_sizes
from ikun.model.document.file import dumps, save
from ikun.model.errors import GraphError
from ikun.model.importing.programs import import_source
from ikun.model.importing.source import Source, definitions


def run(target: str, inputs: Sequence[str], sizes: Sequence[str], output: Path | None) -> None:
    source, types, numbers = source_named(target), _types(inputs), named_sizes(sizes)
    check_output(output, source.file)
    with contextlib.redirect_stdout(sys.stderr):  # what the code prints is no part of the graph
        graph = import_source(source, types, numbers)
    if output is None:
        sys.stdout.write(dumps(graph))
    else:
        graph.data["source"] = source.as_json(output.parent)
        save(graph, output)


def source_named(target: str) -> Source:
    parts = re.fullmatch(r"(.+?\.py):(.+)|((?:[A-Za-z]:)?[^:]+)(?::(.*))?", target, re.DOTALL)
    file, name = (parts[1] or parts[3], parts[2] or parts[4]) if parts else (target, None)
    if not name:
        names = [each.stem for each in definitions(Source("", Path(file)).tree())]
        if len(names) != 1:
            raise GraphError(
                f"say what to import, as in {file}:NAME. The file has {', '.join(names) or 'no function'}."
            )
        name = names[0]
    return Source(name, Path(file).absolute())


def _types(given: Sequence[str]) -> dict[str, str]:
    pairs = {}
    for text in given:
        if not (parts := re.fullmatch(r"\s*(\w+)\s*=\s*(.+)", text)):
            raise typer.BadParameter(f'{text!r} is not NAME=TYPE, such as x="f32[n, d]".', param_hint="--input")
        pairs[parts[1]] = parts[2].strip("'\"")
    return pairs
