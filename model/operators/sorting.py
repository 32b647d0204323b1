"""The operators that put elements in order."""

from ikun.model.ir.node import Node, Order
from ikun.model.ir.scalars import BOOL, U8
from ikun.model.language.build_context import BuildContext
from ikun.model.language.values import Value
from ikun.model.operators.arrays import permuted
from ikun.model.operators.elements import map_elements
from ikun.model.operators.indexing import along
from ikun.model.operators.literals import carry, meet
from ikun.model.operators.reductions import ReductionNest
from ikun.model.operators.scalar import ANY, check_domain
from ikun.model.operators.sizes import array_shape, at_most, size
from ikun.model.operators.structure import struct
from ikun.model.operators.table import operator

_STABLE = "Equal elements keep their order, NaN comes last, and -0.0 equals 0.0."


def _sorted(ctx: BuildContext, name: str, x: Value, axis: int, order: Order, count: Node | None = None) -> Value:
    b, what = ctx.b, f"the operand of {name}"

    def on_node(ctx: BuildContext, nodes: list[Node]) -> Node:
        check_domain(name, ANY, nodes)
        rows, is_bool = ReductionNest(ctx, nodes[0], [axis], [count] if count else []), nodes[0].dtype is BOOL
        (var,), key = rows.inner, b.cast(rows.item, U8) if is_bool else rows.item
        result = b.tabulate(rows.outer, b.sort(order, var, count or var.extent, key))
        return map_elements(b, result, lambda item: b.cast(item, BOOL)) if is_bool and not order.positions else result

    last = len(array_shape(x, what)) - 1
    result: Value = on_node(ctx, meet(ctx, [x], what)) if order.positions else carry(ctx, [x], on_node, what)
    return result if axis == last else permuted(ctx, result, [*range(axis), last, *range(axis, last)])


@operator("arrays", "sort x axis=-1", f"The elements in ascending order along an axis. {_STABLE}")
def _sort(ctx: BuildContext, x: Value, axis: Value | None) -> Value:
    return _sorted(ctx, "sort", *along(ctx, x, axis), Order(descending=False, positions=False))


@operator("arrays", "argsort x axis=-1", f"The i64 indices that sort an axis. {_STABLE}")
def _argsort(ctx: BuildContext, x: Value, axis: Value | None) -> Value:
    return _sorted(ctx, "argsort", *along(ctx, x, axis), Order(descending=False, positions=True))


@operator(
    "arrays",
    "top_k x k",
    "(values, i64 indices) of the k greatest along the last axis, greatest first. NaN is the greatest; of equals, "
    "the first wins.",
)
def _top_k(ctx: BuildContext, x: Value, k: Value) -> Value:
    shape, count = array_shape(x, "the operand of top_k"), size(ctx, k, "k")
    ctx.require(at_most(ctx.b, count, shape[-1]), "k is more than the length of the last axis")
    return struct([_sorted(ctx, "top_k", x, len(shape) - 1, Order(True, wanted), count) for wanted in (False, True)])
