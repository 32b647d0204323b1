"""Sample inputs for checking a graph at other sizes than those of its own samples."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TypeVar

from ikun.model.document.graph import Graph
from ikun.model.errors import RunError
from ikun.model.ir.primitives import Array
from ikun.model.samples.data import Samples

Outputs = TypeVar("Outputs")


def generated_samples(graph: Graph) -> Samples:
    """With random data in place of each file, which has sizes of its own and may be private."""

    def reads_file(sample: object) -> bool:
        return isinstance(sample, dict) and (sample.get("fill") == "file" or any(map(reads_file, sample.values())))

    nodes = (node.with_data(sample=None) if reads_file(node.data.get("sample")) else node for node in graph.nodes())
    return Samples(Graph(nodes, graph.data, graph.path))


def free_sizes(samples: Samples) -> list[str]:
    return [name for name in samples.sizes if name not in samples.fixed_by]


def accepted(
    run: Callable[[dict[str, Array]], Outputs], inputs: Mapping[str, Array]
) -> tuple[dict[str, Array], Outputs]:
    """Inputs that `run` takes, and its outputs. Random integers may be out of range as indices, or 0 as divisors: then
    milder ones are tried.
    """
    tried = dict(inputs)
    integers = {name: array for name, array in inputs.items() if array.ndim and array.dtype.kind in "iu"}
    for low, high in ((0, 1), (1, 2), (0, 0)) if integers else ():
        with contextlib.suppress(RunError):
            return tried, run(tried)
        tried = tried | {name: array % (high - low + 1) + low for name, array in integers.items()}
    return tried, run(tried)
