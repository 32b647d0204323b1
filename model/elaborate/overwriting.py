"""Keeps a result from replacing a file that it was made from."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from ikun.model.document.graph import Graph
from ikun.model.elaborate.imports import named_files
from ikun.model.errors import GraphError


def protect_inputs(outputs: Iterable[Path], *inputs: Graph | Path | None) -> None:
    """Raises a GraphError if an output is an input, by any name or link. A graph stands for all the files it names."""
    paths = [
        path for one in inputs if one is not None for path in ([one] if isinstance(one, Path) else named_files(one))
    ]
    for output in outputs:
        for path in paths:
            with contextlib.suppress(OSError, ValueError):  # a file that is not there cannot be lost
                if output.samefile(path):
                    raise GraphError(f"{output} is an input of this command, so it is not overwritten")
