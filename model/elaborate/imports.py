"""Finds the files that a graph names: imported graphs and foreign sources. None may lie outside its folder."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from ikun import assets
from ikun.model.document.file import SUFFIX, load
from ikun.model.document.graph import Graph
from ikun.model.document.node_checks import unknown
from ikun.model.errors import GraphError
from ikun.model.language.build_context import Refusal

LIBRARIES = Path(assets.__file__).parent / "std"
MAX_SOURCE_BYTES = 1 << 20


def _inside(graph_path: Path | None, name: str) -> Path | None:
    """The file of that relative name in the graph's folder, if there is one."""
    if graph_path is None:
        return None
    try:
        folder = graph_path.parent.resolve()
        path = (folder / name).resolve()
        if not path.is_relative_to(folder):
            raise Refusal(f"'{name}' is outside the graph's folder", "Copy the file to beside the graph.")
        return path if path.is_file() else None
    except (OSError, ValueError, RuntimeError):
        return None


def find_file(graph_path: Path | None, module: str, known: Iterable[str]) -> Path:
    if "/" in module or "\\" in module:
        raise Refusal(f"the module '{module}' is a path, and an Import takes a name", "Put the file beside the graph.")
    bundled = {path.name.removesuffix(SUFFIX): path for path in LIBRARIES.glob(f"*{SUFFIX}")}
    is_bundled = graph_path is not None and graph_path.parent == LIBRARIES
    if path := (None if is_bundled else _inside(graph_path, module + SUFFIX)) or bundled.get(module):
        return path
    beside = [path.name.removesuffix(SUFFIX) for path in graph_path.parent.glob(f"*{SUFFIX}")] if graph_path else []
    refusal = unknown("there is no Module, file or library named", module, "module", [*known, *beside, *bundled])
    refusal.mend = refusal.mend or f"Add that Module, or put {module}{SUFFIX} beside the saved graph."
    raise refusal


def read_library(path: Path) -> Graph:
    try:
        status = path.stat()
        return _load(path, status.st_mtime_ns, status.st_size)
    except (GraphError, OSError) as error:
        raise Refusal(f"cannot import {path.name}: {error}") from None


@lru_cache(maxsize=32)
def _load(path: Path, *_version: int) -> Graph:
    return load(path)


def read_source(graph_path: Path | None, name: str) -> str:
    """The text of a CrossLangCall's file."""
    path = _inside(graph_path, name)
    if path is None:
        raise Refusal(f"there is no file '{name}' beside the graph", "Save the graph in the folder that holds it.")
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise Refusal(f"'{name}' is larger than the limit of {MAX_SOURCE_BYTES >> 20} MB")
        return path.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise Refusal(f"cannot read '{name}': {error.strerror}") from None
