"""Gradients: derives the backward graph of a graph.

`flatten` turns array IR into `terms`, `sweep` differentiates those in reverse, and `spelling` writes the result as
nodes and Formulas.
"""

from collections.abc import Iterable

from ikun.lowering.autodiff.activity import pivots
from ikun.lowering.autodiff.boundary import Boundary
from ikun.lowering.autodiff.forward import Forward
from ikun.lowering.autodiff.products import Products
from ikun.lowering.autodiff.spelling.graph import GraphSpeller
from ikun.lowering.autodiff.spelling.interface import Interface
from ikun.lowering.autodiff.sweep import differentiate
from ikun.lowering.autodiff.terms import Array, Terms, array_of
from ikun.lowering.autodiff.ties import LINKS, has_floats
from ikun.model.authoring import GraphWriter
from ikun.model.document.file import require_graph
from ikun.model.document.graph import Graph
from ikun.model.errors import GraphError, did_you_mean
from ikun.model.gc_pause import paused_collector
from ikun.model.ir.node import walk
from ikun.model.ir.program import Argument, Program

__all__ = ["grad"]


@paused_collector()
def grad(graph: Graph, inputs: Iterable[str] | None = None) -> Graph:
    """The backward graph. It gives `grad_X` for each float input `X`, or for those in `inputs`.

    It reads `grad_Y` for each float output `Y`, and the forward inputs and outputs that it needs, by name. Raises a
    GraphError that names the node if something cannot be differentiated.
    """
    require_graph(graph, "grad")
    forward = Forward(graph)
    wanted, terms = _wanted(forward.program, inputs), Terms(forward.program.builder)
    boundary = Boundary(forward, terms)
    seeds = boundary.seeds()
    roots = [value.term for value, _ in seeds]
    fields = [(argument, path, node) for argument in wanted for path, node in argument.fields.items()]
    sources, given = [boundary.source(node) for *_, node in fields], boundary.given()
    found = differentiate(Products(terms, walk(roots)), seeds, sources, pivots(roots))
    gradients = {argument.name: dict[tuple[str, ...], Array]() for argument in wanted}
    for (argument, path, node), source, term in zip(fields, sources, found):
        terms.b.origins = frozenset([argument.node])
        gradients[argument.name][path] = Array(tuple(array_of(source)[1]), terms.cast(term, node.dtype))
    keys = {key: graph.data[key] for key in ("samples", "types") if key in graph.data}
    description = f"The gradients of {graph.name}."
    writer = GraphWriter(f"{graph.name}_backward", origins_key=LINKS, description=description, **keys)
    interface = Interface(boundary, writer)
    speller = GraphSpeller(terms, interface, given)
    speller.prepare(terms.view(*array) for parts in gradients.values() for array in parts.values())
    for argument in wanted:
        interface.export(speller, argument, gradients[argument.name])
    backward = writer.graph()
    if graph.path and any(node.kind == "CrossLangCall" for node in backward.nodes()):  # its file is beside the graph
        backward.path, backward.converted = graph.path.with_name(f"{backward.name}.ikun.json"), True
    return backward


def _wanted(program: Program, names: Iterable[str] | None) -> list[Argument]:
    floats = {argument.name: argument for argument in program.inputs if has_floats(argument)}
    chosen = list(floats if names is None else dict.fromkeys([names] if isinstance(names, str) else names))
    for name in (name for name in chosen if name not in floats):
        if any(argument.name == name for argument in program.inputs):
            raise GraphError(f"the input '{name}' holds no floats, so it has no gradient")
        mend = f"Did you mean '{near}'?" if (near := did_you_mean(name, floats)) else f"It has {', '.join(floats)}."
        raise GraphError(f"the graph reads no float input '{name}'. {mend if floats else ''}".strip())
    if not chosen:
        raise GraphError("there is no float input to differentiate for")
    if not any(map(has_floats, program.outputs)):
        raise GraphError("the graph has no float output, so it has no gradient")
    return [floats[name] for name in chosen]
