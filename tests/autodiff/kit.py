"""Runs a graph's derived backward graph."""

import numpy as np

import ikun
from ikun import grad
from ikun.lowering.autodiff.checking import check_gradients
from ikun.model.document.file import dumps, loads
from ikun.model.elaborate import elaborate
from ikun.model.evaluate import evaluate
from tests.model.graphs import program_graph


def normal(*shape, dtype=np.float64):
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape).astype(dtype)


def derived(graph, names=None):
    """The backward graph, through its file."""
    return loads(dumps(grad(graph, names)))


def formulas(graph):
    return "\n".join(node.data["text"] for node in graph.nodes() if node.kind == "Formula")


def gradients(graph, inputs, weights=None, on=None):
    """By the input's name. The weights are ones unless they are given."""
    results, backward = evaluate(elaborate(graph).checked(), inputs), derived(graph)
    offered = (
        results | inputs | {f"grad_{name}": (weights or {}).get(name, np.ones_like(y)) for name, y in results.items()}
    )
    kernel = ikun.build(backward, on=on or "reference")
    found = kernel(**{one.name: offered[one.name] for one in kernel.signature.inputs})
    return {name.removeprefix("grad_"): value for name, value in found.items()}


def gradients_of(body, **inputs):
    inputs = {name: np.asarray(value) for name, value in inputs.items()}
    return gradients(program_graph(body, **inputs), inputs)


def assert_right(graph, **inputs):
    """Every gradient agrees with finite differences."""
    verdicts = check_gradients(elaborate(graph).checked(), elaborate(derived(graph)).checked(), inputs)
    assert verdicts and all(verdict.outcome == "right" for verdict in verdicts), verdicts
