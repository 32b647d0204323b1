"""NumPy's operators that fill an array, or a part of one."""

import math
from functools import partial

from ikun.model.ir.node import Node
from ikun.model.ir.scalars import I64
from ikun.model.language.build_context import BuildContext, Refusal
from ikun.model.language.values import Literal, Value
from ikun.model.operators.arguments import numbers
from ikun.model.operators.carried import broadcast_leaf
from ikun.model.operators.elements import loop_vars, stretched
from ikun.model.operators.literals import carry, meet, typed
from ikun.model.operators.sizes import array_shape, at_most, integer, normal
from ikun.model.operators.structure import zero_like
from ikun.model.operators.table import call, operator


@operator(
    "arrays",
    "arange start stop? step=1",
    "start, start + step, ... up to but not including stop; with one argument, from 0 up to that. Integers give i64. "
    "Floats must be literals, and give literals.",
)
def _arange(ctx: BuildContext, start: Value, stop: Value | None, step: Value | None) -> Value:
    b, given = ctx.b, (start, stop, step or Literal(1)) if stop else (Literal(0), start, step or Literal(1))
    literals = [each.value for each in given if isinstance(each, Literal)]
    if len(literals) == 3 and any(isinstance(number, float) for number in literals):
        return _float_range(ctx, *literals)
    first, last, stride = (integer(ctx, each, "each argument of arange") for each in given)
    if stride is b.zero:
        raise Refusal("the step of arange cannot be 0")
    ctx.require(b.true if stride.op == "const" else b.prim("ne", stride, b.zero), "the step of arange is 0")
    count = normal(b, b.prim("sub", last, first))
    if count.op == stride.op == "const":
        count = b.const(min(-(-count.attr // stride.attr), I64.highest))
    elif stride.op != "const":
        count = b.prim("neg", b.prim("floordiv", b.prim("neg", count), stride))
    else:
        apart = abs(stride.attr)
        count = normal(b, b.prim("add", count if stride.attr > 0 else b.prim("neg", count), b.const(apart - 1)))
        count = count if apart == 1 else b.prim("floordiv", count, b.const(min(apart, I64.highest)))
    # A range that runs the wrong way is empty.
    if count.op == "const":
        count = b.const(max(count.attr, 0))
    elif at_most(b, b.zero, count) is not b.true:
        count = b.prim("max", count, b.zero)
    (index,) = loop_vars(b, (count,), [first, stride])
    offset = index if stride is b.one else b.prim("mul", index, stride)
    return b.tabulate([index], offset if first is b.zero else b.prim("add", first, offset))


def _float_range(ctx: BuildContext, start: float, stop: float, step: float) -> Value:
    b = ctx.b
    if (
        not step
        or not all(abs(number) < 1e300 for number in (start, stop, step))
        or abs((stop - start) / step) > 1 << 60
    ):
        raise Refusal(f"arange cannot count from {start} to {stop} in steps of {step}")
    (index,) = loop_vars(b, (b.const(max(math.ceil((stop - start) / step), 0)),), ())

    def build(ctx: BuildContext, nodes: list[Node]) -> Node:
        scalar = nodes[0].dtype
        first, stride = (typed(ctx, Literal(number), scalar.working) for number in (start, step))
        value = b.prim("add", first, b.prim("mul", b.cast(index, scalar.working), stride))
        return b.tabulate([index], b.unrounded(value, scalar))

    return carry(ctx, [Literal(0.0)], build)


@operator("arrays", "zeros shape", "An array of the literal 0.0: f32, unless it meets another float type.")
def _zeros(ctx: BuildContext, shape: Value) -> Value:
    return call(ctx, "full", shape, 0.0)


@operator("arrays", "ones shape", "An array of the literal 1.0: f32, unless it meets another float type.")
def _ones(ctx: BuildContext, shape: Value) -> Value:
    return call(ctx, "full", shape, 1.0)


@operator("arrays", "full_like x fill_value", "An array with the type and shape of x, filled with that value.")
def _full_like(ctx: BuildContext, x: Value, value: Value) -> Value:
    model, what = numbers(x, "the first argument"), "the array and the value"
    return broadcast_leaf(ctx, meet(ctx, [model, value], what)[1], model.shape, what)


@operator("arrays", "zeros_like x", "An array of zeros with the type and shape of x.")
def _zeros_like(ctx: BuildContext, x: Value) -> Value:
    return _full_like(ctx, x, zero_like(x))


@operator("arrays", "ones_like x", "An array of ones with the type and shape of x.")
def _ones_like(ctx: BuildContext, x: Value) -> Value:
    return _full_like(ctx, x, Literal(True if zero_like(x) == Literal(False) else 1))


def _triangle(keeps: str, ctx: BuildContext, x: Value, k: Value | None) -> Value:
    b, shape = ctx.b, array_shape(numbers(x, "the operand"), "the operand")
    offset = integer(ctx, k or Literal(0), "k")

    def build(ctx: BuildContext, nodes: list[Node]) -> Node:
        at = loop_vars(b, shape if len(shape) > 1 else shape * 2, [*nodes, offset])
        row, column = at[-2:]
        kept = b.prim(keeps, column, row) if offset is b.zero else b.prim(keeps, b.prim("sub", column, row), offset)
        return b.tabulate(at, b.prim("select", kept, stretched(b, nodes[0], at), nodes[1]))

    return carry(ctx, [x, zero_like(x)], build)


for _name, _test, _side in (("tril", "le", "above"), ("triu", "ge", "below")):
    _help = f"Zeroes what is {_side} the k-th diagonal of the last two axes."
    operator("arrays", f"{_name} x k=0", _help)(partial(_triangle, _test))
