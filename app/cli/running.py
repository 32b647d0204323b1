"""`ikun run` and `ikun bench`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ikun.cli import array_files, input_files
from ikun.cli.arguments import Fixed, check_output
from ikun.cli.terminal import complain, say, table
from ikun.lowering import explain
from ikun.lowering.explain.units import in_bytes, in_seconds
from ikun.model.document.file import write_file
from ikun.model.document.graph import Graph
from ikun.model.elaborate import elaborate
from ikun.model.samples.data import Samples
from ikun.runtime import measuring
from ikun.runtime.building import build_for_any_call, build_graph
from ikun.runtime.measuring import copy_rate, time_kernel


def run(
    graph: Graph, on: str | None, given_files: Sequence[str], output: Path | None, trust: bool, fixed: Fixed
) -> None:
    inputs = input_files.take(graph, given_files)
    check_output(output, graph, inputs)
    encode = array_files.encoder(output, elaborate(graph).checked().outputs) if output else None
    given = array_files.read_for_any_call(inputs, graph) if inputs else None
    kernel, notice = build_for_any_call(graph, on, trust, fixed.options(graph))
    complain([*notice.splitlines(), f"device: {kernel.device}"])
    outputs = kernel(
        **Samples(graph).arguments(one.name for one in kernel.signature.inputs) if given is None else given
    )
    if output and encode:
        write_file(output, encode(outputs))
        return
    for name, array in outputs.items():
        axes = str(list(array.shape)) if array.ndim else ""
        say([f"{name}: {array.dtype}{axes}", *np.array2string(array, threshold=64).splitlines()])


def bench(graph: Graph, on: str | None, inputs: Path | None, trust: bool, fixed: Fixed) -> None:
    if on is not None:
        measuring.require_fast(on, "bench")
    given = array_files.read_inputs(inputs, graph) if inputs else None
    kernel, compiled, notice = build_graph(graph, on, trust, fixed.options(graph))
    measuring.require_fast(kernel.device, "bench", notice)
    complain(notice.splitlines())
    assert compiled and compiled.lowering
    placed = measuring.placed_inputs(kernel, graph, given)
    timing, variables = time_kernel(kernel, placed), measuring.variables(kernel, placed)
    cost = explain.costs(compiled.lowering.stages[-1:], variables)[0]
    rate, ceiling, about = cost.bytes / timing.seconds, copy_rate(kernel), "about " * bool(cost.guessed)
    from_python = f" on the GPU, {in_seconds(timing.call_seconds)} from Python" if timing.call_seconds else ""
    known = [*((one.size.name, variables[one.size]) for one in kernel.signature.bindings), *kernel.signature.fixed]
    rows = [
        ("device", kernel.device),
        ("sizes", ", ".join(f"{name} = {size:,}" for name, size in known) or "fixed"),
        ("a call", in_seconds(timing.seconds) + from_python),
        ("moved", f"{about}{in_bytes(cost.bytes)}, at {in_bytes(rate)}/s"),
        ("copy rate", f"{in_bytes(ceiling)}/s, of which this is {about}{rate / ceiling:.0%}"),
    ]
    launches = [(name, str(count), in_seconds(seconds)) for name, (count, seconds) in timing.launches.items()]
    say([*table(rows), "", *table([("kernel", "launches", "time"), *launches], numbers=range(1, 3))])
    if note := measuring.launch_note(kernel, timing):
        say(["", note])
