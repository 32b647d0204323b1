"""Sizes at which a graph keeps a GPU busy. Its samples are made for previews, and time only the launches."""

from ikun.lowering.explain.cost import program_cost
from ikun.lowering.pipeline import Lowering
from ikun.model.document.graph import Graph
from ikun.model.ir.program import Program
from ikun.model.ir.signature import variable
from ikun.model.samples.data import Samples

_ENOUGH_BYTES, _ENOUGH_OPERATIONS = 200e6, 4e9
_LONG = 32  # a shorter axis is taken to count taps, channels or the like, unless none is longer
_MOST_DOUBLINGS = 28


def full_sizes(graph: Graph, lowering: Lowering) -> dict[str, int]:
    """Doubles the samples' long axes until the call has far more bytes than the L2 holds, or as much arithmetic."""
    program = [stage.state for stage in lowering.stages if isinstance(stage.state, Program)][-1]
    samples = Samples(graph)
    free = {name: max(size, 1) for name, size in samples.sizes.items() if name not in samples.fixed_by}
    long = min(_LONG, max(free.values(), default=0))
    sizes = {name: size for name, size in free.items() if size >= long}
    for _ in range(_MOST_DOUBLINGS):
        cost = program_cost(program, samples.variables | {variable(name): size for name, size in sizes.items()})
        if cost.bytes >= _ENOUGH_BYTES or cost.operations >= _ENOUGH_OPERATIONS:
            break
        sizes = {name: 2 * size for name, size in sizes.items()}
    return sizes
