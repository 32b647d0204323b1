"""The files of arrays that `--inputs` reads and `ikun run -o` writes."""

import io
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ikun.cli.terminal import complain
from ikun.model.document.graph import Graph
from ikun.model.document.type_variables import choices, variants
from ikun.model.elaborate.generic import Convention, elaborate_variants
from ikun.model.errors import GraphError, RunError
from ikun.model.ir.primitives import stored_dtype
from ikun.model.ir.program import Argument
from ikun.model.ir.scalars import BOOL, U8, U16, Scalar
from ikun.model.ir.size_expr import LEADING
from ikun.model.samples.recipes import inputs_of
from ikun.runtime.calling.generic import flattened, variant_number

Outputs = Mapping[str, Any]

_PICTURES = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".bmp": "BMP",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".webp": "WEBP",
}
_CHANNELS = (1, 3, 4)


def read_inputs(path: Path, graph: Graph) -> dict[str, Any]:
    """For one compiled program: `...` becomes one axis, and the graph is narrowed to the arrays' types."""
    given = read_for_any_call(path, graph)
    if not choices(graph) and all(LEADING not in each.type.sizes for each in inputs_of(graph).values()):
        return given
    found = elaborate_variants(graph)
    convention = Convention.of([variant.program for variant in found])
    graph.data = found[variant_number(convention, given)].graph.data
    return flattened(convention, given)[0]


def read_for_any_call(path: Path, graph: Graph) -> dict[str, Any]:
    declared: dict[str, dict[tuple[str, ...], list[Scalar]]] = {}
    for each in (each for _, variant in variants(graph) for each in inputs_of(variant).values()):
        for field in each.fields:
            declared.setdefault(each.name, {}).setdefault(field.path, []).append(field.dtype)
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            arrays = {name.removesuffix(".npy"): _read_array(name, archive.read(name)) for name in archive.namelist()}
    except Exception as error:  # zipfile, each decompressor and NumPy's header parser have their own
        raise RunError(f"cannot read {path} as .npz: {getattr(error, 'strerror', None) or error}") from None
    return {name: _as_given(array, declared.get(name, {})) for name, array in arrays.items()}


def _read_array(name: str, content: bytes) -> Any:
    """NumPy saves float8_e5m2 as '<f1', which it then refuses to load."""
    header, newline, _ = content[: 1 << 16].partition(b"\n")
    stream = io.BytesIO(content)
    stream.write(header.replace(b"'<f1'", b"'|V1'") + newline)
    stream.seek(0)
    try:
        return np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError as error:
        raise ValueError(f"{name.removesuffix('.npy')!r} is not an array of numbers: {error}") from None


def _as_given(array: Any, declared: Mapping[tuple[str, ...], Sequence[Scalar]]) -> Any:
    """What was handed to `np.savez`, which stores a Python number as an array, and ml_dtypes' types as plain bytes."""
    if not array.ndim and array.dtype in (np.int64, np.float64):
        return array.item()

    def restored(dtype: Any, path: tuple[str, ...]) -> Any:
        fitting = {each for each in declared.get(path, ()) if each.needs_ml_dtypes and dtype == f"V{each.bytes}"}
        if len(fitting) > 1:
            raise RunError("a .npz does not say which 8-bit float its bytes are. Choose one with --type")
        return stored_dtype(fitting.pop()) if fitting else dtype

    return array.view(_with_scalars(array.dtype, restored))


def _with_scalars(dtype: Any, change: Callable[[Any, tuple[str, ...]], Any], path: tuple[str, ...] = ()) -> Any:
    """The same layout, with each scalar type changed."""
    if dtype.subdtype:
        return np.dtype((_with_scalars(dtype.base, change, path), dtype.shape))
    if not dtype.names:
        return change(dtype, path)
    formats = [_with_scalars(dtype[name], change, (*path, name)) for name in dtype.names]
    offsets = [dtype.fields[name][1] for name in dtype.names]
    return np.dtype({"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize})


def encoder(path: Path, outputs: Sequence[Argument]) -> Callable[[Outputs], bytes]:
    """How the outputs become the file that its extension says. Refuses what the graph's types already rule out."""
    suffix = path.suffix.lower()
    if suffix in (".npz", ""):
        return _as_npz
    if suffix != ".npy" and suffix not in _PICTURES:
        raise GraphError(f"cannot write {path}: its name must end in .npz, .npy, or one of {' '.join(_PICTURES)}")
    if len(outputs) != 1:
        raise GraphError(f"cannot write {path}: the graph has {len(outputs)} outputs, and only a .npz holds several")
    if suffix == ".npy":
        return lambda arrays: _as_npy(*arrays.values())
    node = outputs[0].fields.get(())
    if node is None or len(node.shape) not in (2, 3):
        raise _no_picture(path, "is not an array of numbers with two or three axes")
    is_deep = node.dtype is U16 and len(node.shape) == 2 and _PICTURES[suffix] in ("PNG", "TIFF")
    if not (node.dtype.is_float or node.dtype in (BOOL, U8) or is_deep):
        raise _no_picture(path, f"is {node.dtype}, and a picture holds u8, bool, or floats from 0 to 1")
    ends = (node.shape[0], node.shape[-1])
    is_first = [size.op == "const" and size.attr in _CHANNELS for size in ends] == [True, False]
    if len(node.shape) == 3 and all(size.op == "const" and size.attr not in _CHANNELS for size in ends):
        raise _no_picture(path, "has neither a first nor a last axis of 1, 3 or 4 channels")
    return partial(_as_picture, path, is_first)


def _no_picture(path: Path, why: str) -> GraphError:
    return GraphError(f"cannot write {path}: the output {why}. A .npy or .npz file holds any")


def _as_picture(path: Path, is_first: bool, outputs: Outputs) -> bytes:
    """Channels are last, unless the type says that they are first or the last axis cannot hold them."""
    from PIL import Image

    (pixels,) = outputs.values()
    shape = list(pixels.shape)
    if pixels.ndim == 3:
        pixels = pixels if shape[2] in _CHANNELS and not is_first else np.moveaxis(pixels, 0, 2)
        if pixels.shape[2] not in _CHANNELS:
            raise _no_picture(path, f"has the shape {shape}, with neither a first nor a last axis of 1, 3 or 4")
        pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    if pixels.dtype not in (np.uint8, np.uint16):
        shades = pixels.astype(np.float64) * 255
        if outside := np.count_nonzero(~((shades > -0.5) & (shades < 255.5))):
            complain([f"note: {outside:,} values are not between 0 and 1, so the picture has them as black or white"])
        pixels = np.rint(np.clip(np.nan_to_num(shades), 0, 255)).astype(np.uint8)
    content = io.BytesIO()
    try:
        Image.fromarray(pixels).save(content, _PICTURES[path.suffix.lower()], lossless=True, quality=95)
    except (OSError, ValueError, SystemError) as error:
        raise _no_picture(path, f"has the shape {shape}, which this format refuses ({error})") from None
    return content.getvalue()


def _as_npy(array: Any) -> bytes:
    array, content = np.asarray(array), io.BytesIO()
    loadable = _with_scalars(array.dtype, lambda dtype, _: "V1" if dtype.str == "<f1" else dtype)
    np.lib.format.write_array(content, array.view(loadable), allow_pickle=False)
    return content.getvalue()


def _as_npz(outputs: Outputs) -> bytes:
    """Not through `np.savez`, whose own parameters are names that an output may have."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in outputs.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _as_npy(array))
    return content.getvalue()
