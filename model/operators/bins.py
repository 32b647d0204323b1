"""Which of some equal bins a number falls in."""

from functools import partial

from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import F32, F64, I32, I64, U64
from ikun.model.language.build_context import BuildContext
from ikun.model.language.values import Leaf, Literal, Value, scalar_of
from ikun.model.operators.arguments import numbers
from ikun.model.operators.literals import settle_leaf
from ikun.model.operators.sizes import elementwise
from ikun.model.operators.table import call, operator


def _of_integers(b: Builder, is_wide: bool, x: Node, low: Node, high: Node, bins: Node) -> Node:
    """Exact, for any 64-bit values."""
    prim, rises, one, count = b.prim, b.prim("le", low, high), b.const(1, U64), b.cast(bins, U64)
    x = prim("min", prim("max", x, prim("min", low, high)), prim("max", low, high))

    def distance(to: Node) -> Node:
        return b.cast(prim("select", rises, prim("sub", to, low), prim("sub", low, to)), U64)

    offset, width = distance(x), prim("max", distance(high), one)
    if not is_wide:
        return b.cast(prim("quotient", prim("mul", offset, count), width), I32)
    # The product may overflow. So the bin is estimated from the leading 32 bits, and then checked against its edges.
    unit = prim("add", prim("shr", width, b.const(32, U64)), one)
    near = prim("quotient", prim("mul", prim("quotient", offset, unit), count), prim("quotient", width, unit))
    near = prim("min", near, prim("sub", count, one))

    def reaches(bin: Node) -> Node:
        rest = prim("add", prim("mul", bin, prim("remainder", width, count)), prim("sub", count, one))
        edge = prim("add", prim("mul", bin, prim("quotient", width, count)), prim("quotient", rest, count))
        return b.cast(prim("ge", offset, edge), U64)

    return b.cast(prim("sub", prim("add", prim("add", near, reaches(near)), reaches(prim("add", near, one))), one), I32)


def _of_floats(b: Builder, x: Node, low: Node, high: Node, bins: Node) -> Node:
    prim, number = b.prim, partial(b.const, dtype=x.dtype)
    span = prim("sub", high, low)
    # A power of two is exact. It keeps the product finite, and makes the width positive.
    scale = prim("select", prim("gt", prim("abs", span), number(2.0**64)), number(2.0**-32), number(1))
    scale = prim("select", prim("lt", span, number(0)), prim("neg", scale), scale)
    product = prim("mul", prim("sub", x, low), prim("mul", b.cast(bins, x.dtype), scale))
    width = prim("mul", span, scale)
    below = prim("floor", prim("truediv", product, width))
    above = prim("add", below, number(1))
    # The quotient of a number on an edge may be rounded to just under it.
    return b.cast(prim("select", prim("ge", product, prim("mul", above, width)), above, below), I32)


def _whole(value: Leaf) -> Leaf:
    is_whole = isinstance(value, Literal) and isinstance(value.value, float) and value.value.is_integer()
    return Literal(int(value.value)) if isinstance(value, Literal) and is_whole and abs(value.value) < 2**63 else value


@operator(
    "arithmetic",
    "bin_index x low high bins",
    "The i32 number of the bin that x falls in, of that many equal ones from low to high. The outer bins take what is "
    "beyond them. Integers are binned exactly, and floats in f32, or in f64 if one is.",
)
def _bin_index(ctx: BuildContext, *args: Value) -> Value:
    b, (*given, bins) = ctx.b, (numbers(arg, "each argument of bin_index") for arg in args)
    given = [_whole(value) for value in given]
    scalars = [scalar_of(value) for value in given]
    may_be_negative = any(v.value < 0 if isinstance(v, Literal) else scalar_of(v).family == "signed" for v in given)
    if not any(scalar.is_float for scalar in scalars) and not (U64 in scalars and may_be_negative):
        working = U64 if U64 in scalars else I64
        place = partial(_of_integers, b, any(scalar.bytes == 8 for scalar in scalars[1:]))
    else:
        working, place = F64 if F64 in scalars else F32, partial(_of_floats, b)

    def clamped(x: Node, low: Node, high: Node, bins: Node) -> Node:
        count = b.prim("max", bins, b.const(1, I32))
        found = b.prim("max", place(x, low, high, count), b.const(0, I32))
        return b.prim("min", found, b.prim("sub", count, b.const(1, I32)))

    converted = [*(call(ctx, working.name, value) for value in given), call(ctx, "i32", bins)]
    return elementwise(ctx, [settle_leaf(ctx, value) for value in converted], clamped)
