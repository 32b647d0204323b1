"""Finds the files that a graph names. Imported graphs and foreign sources must lie in its folder."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from ikun import assets
from ikun.model.document.file import MAX_BYTES, SUFFIX, loads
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
        with path.open("rb") as file:
            return _library(path, file.read(MAX_BYTES + 1))
    except (GraphError, OSError) as error:
        raise Refusal(f"cannot import {path.name}: {error}") from None


@lru_cache(maxsize=32)
def _library(path: Path, content: bytes) -> Graph:
    """By content, since a file can change and keep its size and its time."""
    graph = loads(content)
    graph.path = path
    return graph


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


def named_files(graph: Graph) -> set[Path]:
    """The real path of the graph's file, of the modules that it imports at any depth, and of their foreign sources and
    sample files, whether or not an Export reaches them. Some may not exist. No fault of the graph is an error here.
    """
    found = {graph.path} if graph.path else set()
    pending, imported = [graph], set()
    while pending:
        each = pending.pop()
        nodes, folder = each.nodes(), each.path.parent if each.path else Path()
        names = [node.data.get("module_path") for node in nodes if node.kind == "CrossLangCall"]
        names += [name for node in nodes for name in _sample_paths(node.data.get("sample"))]
        found.update(folder / name for name in names if isinstance(name, str) and name)
        modules = {str(node.data.get("module", "")) for node in nodes if node.kind == "Import"}
        for module in modules - {str(node.data.get("name")) for node in nodes if node.kind == "Module"}:
            with contextlib.suppress(Refusal):
                if (path := find_file(each.path, module, ())) not in imported:
                    imported.add(path)
                    pending.append(read_library(path))
    real = set()
    for path in found | imported:
        with contextlib.suppress(OSError, ValueError):  # a name that no file can have
            real.add(Path(os.path.realpath(path)))
    return real


def _sample_paths(sample: object) -> Iterator[object]:
    if isinstance(sample, Mapping):
        yield sample.get("path")
        fields = sample.get("fields")
        for inner in fields.values() if isinstance(fields, Mapping) else ():
            yield from _sample_paths(inner)
