"""Sample files: the input that one would make, and the path by which a graph names it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ikun.model.document.graph import Graph, Node
from ikun.model.errors import GraphError
from ikun.model.ir.scalars import SCALARS

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm")
SUFFIXES = (".npy", *PICTURE_SUFFIXES)
_SIZE_NAMES = {1: ["n"], 2: ["r", "c"], 3: ["b", "r", "c"], 4: ["b", "c", "h", "w"]}


def file_type(path: Path) -> tuple[str, list[tuple[str, int]]]:
    """The scalar type, and a likely name and the length of each axis. A picture's channels have no name."""
    try:
        return _array_type(path) if path.suffix.lower() == ".npy" else _picture_type(path)
    except Exception as error:  # each reader has exceptions of its own
        raise GraphError(f"Cannot read {path.name}: {getattr(error, 'strerror', None) or error}") from None


def _array_type(path: Path) -> tuple[str, list[tuple[str, int]]]:
    import numpy as np

    array = np.load(path, mmap_mode="r", allow_pickle=False)
    scalar = next((name for name, each in SCALARS.items() if each.numpy_name == array.dtype.name), None)
    if scalar is None:
        raise ValueError(f"there is no type for its {array.dtype} elements")
    return scalar, list(zip(_SIZE_NAMES.get(array.ndim, [f"d{axis}" for axis in range(array.ndim)]), array.shape))


def _picture_type(path: Path) -> tuple[str, list[tuple[str, int]]]:
    from PIL import Image, ImageOps

    from ikun.model.samples.images import FORMATS

    with path.open("rb") as file, Image.open(file, formats=FORMATS) as stored:
        image = ImageOps.exif_transpose(stored)
        is_grey = image.mode in ("1", "L") or image.mode.startswith(("I", "F"))
        channels = [] if is_grey else [("", 4 if image.has_transparency_data else 3)]
        return "f32", [("h", image.height), ("w", image.width), *channels]


def written_path(file: Path, graph_path: Path | None) -> str:
    """A file in or next to the graph's folder is named relative to it, so that the two can move together."""
    file = Path(os.path.abspath(file))
    folder = Path(os.path.abspath(graph_path)).parent if graph_path else None
    return Path(os.path.relpath(file, folder) if folder and file.is_relative_to(folder.parent) else file).as_posix()


def moved_samples(graph: Graph, path: Path | None) -> dict[str, Node]:
    """The inputs whose samples must name their files anew, if the graph is to live at `path`."""
    folder = graph.path.parent if graph.path else Path()

    def renamed(sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return sample
        new = {key: renamed(value) for key, value in sample.items()}
        if isinstance(old := sample.get("path"), str) and old and os.path.isfile(folder / old):
            new["path"] = written_path(folder / old, path)
        return new

    samples = ((node, renamed(node.data["sample"])) for node in graph.nodes() if "sample" in node.data)
    return {node.id: node.with_data(sample=sample) for node, sample in samples if sample != node.data["sample"]}
