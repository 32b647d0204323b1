"""`ikun run` and `ikun bench`."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ikun.cli import files
from ikun.cli.terminal import say, table
from ikun.emit import render
from ikun.lowering import explain
from ikun.lowering.explain.units import in_bytes, in_seconds
from ikun.lowering.pipeline import lower
from ikun.model.document.graph import Graph
from ikun.model.elaborate import elaborate
from ikun.model.errors import RunError
from ikun.model.samples.data import Samples
from ikun.runtime import best_device, build, load
from ikun.runtime.building import refuse_foreign_code, unused_inputs
from ikun.runtime.devices import DEVICES
from ikun.runtime.kernel import Kernel
from ikun.runtime.timing import copy_rate, time_kernel


def run(
    file: Path, on: str | None, inputs: Path | None, output: Path | None, sizes: Sequence[str], trust: bool
) -> None:
    graph = files.load_with_sizes(file, sizes)
    kernel = build(graph, on, trust)
    outputs = kernel(**_inputs(graph, kernel, inputs))
    if output:
        files.write(output, _as_npz(outputs), file)
        return
    for name, array in outputs.items():
        axes = str(list(array.shape)) if array.ndim else ""
        say([f"{name}: {array.dtype}{axes}", *np.array2string(array, threshold=64).splitlines()])


def bench(file: Path, on: str | None, inputs: Path | None, sizes: Sequence[str], trust: bool) -> None:
    graph, device = files.load_with_sizes(file, sizes), DEVICES[on] if on else best_device()
    device = device if device.is_fast else DEVICES["cpu"]
    program = elaborate(graph).checked()
    if not trust:
        refuse_foreign_code(program)
    lowering = lower(program, device.target or "cpu")
    kernel = load(render(*lowering.result, device.target or "cpu"), device.name)
    kernel.unused_inputs = unused_inputs(graph)
    given = _inputs(graph, kernel, inputs)
    timing, variables = time_kernel(kernel, given), kernel.variables(given)
    cost = explain.costs(lowering.stages[-1:], variables)[0]
    rate, ceiling, about = cost.bytes / timing.seconds, copy_rate(kernel), "about " * bool(cost.guessed)
    rows = [
        ("device", device.name),
        (
            "sizes",
            ", ".join(f"{one.size.name} = {variables[one.size]:,}" for one in kernel.signature.bindings) or "fixed",
        ),
        ("a call", in_seconds(timing.seconds)),
        ("moved", f"{about}{in_bytes(cost.bytes)}, at {in_bytes(rate)}/s"),
        ("copy rate", f"{in_bytes(ceiling)}/s, of which this is {about}{rate / ceiling:.0%}"),
    ]
    launches = [(name, str(count), in_seconds(seconds)) for name, (count, seconds) in timing.launches.items()]
    say([*table(rows), "", *table([("kernel", "launches", "time"), *launches], numbers=range(1, 3))])


def _inputs(graph: Graph, kernel: Kernel, path: Path | None) -> dict[str, Any]:
    if path is None:
        return Samples(graph).arguments(one.name for one in kernel.signature.inputs)
    return read_inputs(path)


def read_inputs(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: _as_given(np.asarray(archive[name])) for name in archive.files}
    except Exception as error:  # zipfile, each decompressor and NumPy's header parser have their own
        raise RunError(f"cannot read {path} as .npz: {getattr(error, 'strerror', None) or error}") from None


def _as_given(array: Any) -> Any:
    """What was handed to `np.savez`, which stores a Python number as an array and forgets that bf16 is bf16."""
    if not array.ndim and array.dtype in (np.int64, np.float64):
        return array.item()
    return array.view(_with_bfloat16(array.dtype))


def _with_bfloat16(dtype: Any) -> Any:
    if dtype.subdtype:
        return np.dtype((_with_bfloat16(dtype.base), dtype.shape))
    if dtype.names:
        formats, offsets = zip(*((_with_bfloat16(dtype[name]), dtype.fields[name][1]) for name in dtype.names))
        return np.dtype({"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize})
    if dtype != "V2":
        return dtype
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def _as_npz(outputs: Mapping[str, Any]) -> bytes:
    """Not through `np.savez`, whose own parameters are names that an output may have."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
    return content.getvalue()
