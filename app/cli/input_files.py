"""The `--inputs` of `ikun run`: one .npz for all the inputs, or a picture or a .npy file for each of some."""

from collections.abc import Sequence
from pathlib import Path

import typer

from ikun.cli.terminal import complain
from ikun.model.document.graph import Graph
from ikun.model.samples.files import SUFFIXES
from ikun.model.samples.recipes import Input, inputs_of


def take(graph: Graph, given: Sequence[str]) -> Path | None:
    """Makes each picture or .npy file the sample of its input, which is then read as its type asks. Returns a .npz."""
    if len(given) == 1 and not given[0].lower().endswith(SUFFIXES):
        return Path(given[0])
    inputs, taken = inputs_of(graph), set[str]()
    for text in given:
        name, sign, rest = text.partition("=")
        is_named = bool(sign) and not Path(text).exists()
        file = Path(rest if is_named else text)
        if file.suffix.lower() not in SUFFIXES:
            raise _wrong(f"{file} is no picture or .npy file. A .npz holds all the inputs, and stands alone.")
        name = name if is_named else _likely([each for each in inputs.values() if each.name not in taken], file)
        if name not in inputs or name in taken:
            raise _wrong(f"{name!r} is given twice." if name in taken else f"The inputs are {', '.join(inputs)}.")
        taken.add(name)
        node = graph[inputs[name].node]
        graph.apply({node.id: node.with_data(sample={"fill": "file", "path": str(file.absolute())})})
    if taken and (rest_of_them := [name for name in inputs if name not in taken]):
        complain([f"note: the graph's samples stand for {', '.join(rest_of_them)}"])
    return None


def _likely(inputs: list[Input], file: Path) -> str:
    """The input that has the file's name, or else the only array."""
    arrays = [each.name for each in inputs if each.type.sizes]
    if file.stem in arrays or len(arrays) == 1:
        return file.stem if file.stem in arrays else arrays[0]
    raise _wrong(f"Say which input {file} is for, as in {next(iter(arrays), 'NAME')}={file}.")


def _wrong(message: str) -> typer.BadParameter:
    return typer.BadParameter(message, param_hint="--inputs")
