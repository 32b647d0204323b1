"""Loops over the elements of arrays whose sizes are known to agree."""

from collections.abc import Callable, Iterable, Sequence

from ikun.model.ir.builder import Builder, Shape
from ikun.model.ir.node import Node
from ikun.model.language.build_context import Refusal
from ikun.model.language.types import MAX_RANK
from ikun.model.language.values import Value, map_leaves, shape_of


def loop_vars(b: Builder, shape: Shape, uses: Iterable[Node]) -> list[Node]:
    """Indices for a loop whose body reads `uses` and nothing else. Equal loops get the same ones, and are shared."""
    if len(shape) > MAX_RANK:
        raise Refusal(f"an array would have more than {MAX_RANK} axes")
    level = max((variable.level for node in (*shape, *uses) for variable in node.free), default=0)
    return [b.var(extent, level + 1 + axis) for axis, extent in enumerate(shape)]


def read(b: Builder, array: Node, indices: Iterable[Node]) -> Node:
    """`array[indices]`. Its origins are only the array's, since thousands of nodes may share the read."""
    outer, b.origins = b.origins, array.origins or b.origins
    element = b.index(array, *indices)
    b.origins = outer
    return element


def stretched(b: Builder, array: Node, indices: Sequence[Node], rank: int | None = None) -> Node:
    """The element that broadcasting pairs with those indices. Only the first `rank` axes of `array` take part."""
    shape = array.shape[:rank]
    if not shape:
        return array
    return read(b, array, (b.zero if n is b.one else i for n, i in zip(shape, indices[len(indices) - len(shape) :])))


def stretched_value(b: Builder, value: Value, indices: Sequence[Node]) -> Value:
    """The same for a typed array of tuples or records, whose fields keep their own axes."""
    rank = len(shape_of(value))
    return map_leaves(value, lambda node: stretched(b, node, indices, rank), -rank) if rank else value


def resized(b: Builder, array: Node, shape: Shape) -> Node:
    """`array` with that shape, to which it broadcasts, or which it has been checked to have."""
    if array.shape == shape:
        return array
    indices = loop_vars(b, shape, [array])
    return b.tabulate(indices, stretched(b, array, indices))


def map_elements(b: Builder, array: Node, change: Callable[[Node], Node]) -> Node:
    indices = loop_vars(b, array.shape, [array])
    return b.tabulate(indices, change(b.index(array, *indices)))
