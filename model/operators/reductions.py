"""The operators that fold or scan along axes."""

from collections.abc import Callable, Sequence
from functools import partial

from ikun.model.ir.monoids import neutral_value
from ikun.model.ir.node import Loop, Node
from ikun.model.ir.scalars import BOOL, U8
from ikun.model.language.build_context import BuildContext, Refusal
from ikun.model.language.values import Literal, Value
from ikun.model.operators.arguments import axis_numbers, flag, is_list, numbers
from ikun.model.operators.arrays import permuted, size_product, unflattened, with_new_axes
from ikun.model.operators.checked import on_type, primitive
from ikun.model.operators.elements import loop_vars, read
from ikun.model.operators.folds import WIDENS, summand, total_over
from ikun.model.operators.indexing import along
from ikun.model.operators.literals import carry, meet
from ikun.model.operators.scalar import ANY, BOOLS, FLOATS, TypeDomain, check_domain
from ikun.model.operators.sizes import array_shape, integer
from ikun.model.operators.table import operator


class ReductionNest:
    """The loops of a reduction: `outer` over the kept axes, `inner` over the reduced ones, and `item`, the element."""

    def __init__(
        self, ctx: BuildContext, array: Node, axes: Sequence[int], uses: Sequence[Node], flat: bool = False
    ) -> None:
        b, kept = ctx.b, [axis for axis in range(len(array.shape)) if axis not in axes]
        # Adjacent axes merge into one loop, and so one launch, unless a reduction is inside: a matmul needs its axes.
        runs: list[list[int]] = []
        for axis in sorted(axes):
            if runs and runs[-1][-1] == axis - 1 and (flat or not array.depth):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        sizes = [tuple(array.shape[axis] for axis in run) for run in runs or [[]] * flat]
        extents = tuple(each[0] if len(each) == 1 else size_product(b, each) for each in sizes)
        self.outer = loop_vars(b, tuple(array.shape[axis] for axis in kept), [array, *uses])
        self.inner = loop_vars(b, extents, [array, *uses, *self.outer])
        self.count = size_product(b, extents)
        indices = dict(zip(kept, self.outer))
        for run, var, each in zip(runs, self.inner, sizes):
            indices.update(zip(run, unflattened(b, var, each)))
        self.item = read(b, array, (indices[axis] for axis in sorted(indices)))


def _sum(monoid: str, ctx: BuildContext, rows: ReductionNest) -> Node:
    return total_over(ctx, monoid, rows.inner, summand(ctx, rows.item))


def _average(ctx: BuildContext, rows: ReductionNest, term: Node, count: Node) -> Node:
    return primitive(ctx, "truediv", total_over(ctx, "add", rows.inner, term), ctx.b.cast(count, term.dtype))


def _mean(ctx: BuildContext, rows: ReductionNest) -> Node:
    b, scalar = ctx.b, rows.item.dtype
    return b.unrounded(_average(ctx, rows, b.cast(rows.item, scalar.working), rows.count), scalar)


def _spread(is_root: bool, ctx: BuildContext, rows: ReductionNest, ddof: Node) -> Node:
    b, scalar = ctx.b, rows.item.dtype
    item = b.cast(rows.item, scalar.working)
    deviation = primitive(ctx, "sub", item, _average(ctx, rows, item, rows.count))
    count = rows.count if ddof is b.zero else b.prim("max", b.prim("sub", rows.count, ddof), b.zero)
    variance = _average(ctx, rows, primitive(ctx, "mul", deviation, deviation), count)
    return b.unrounded(primitive(ctx, "sqrt", variance) if is_root else variance, scalar)


def extreme(ctx: BuildContext, monoid: str, variables: Sequence[Node], item: Node) -> Node:
    start = ctx.b.const(neutral_value(monoid, item.dtype), item.dtype)
    for var in reversed(variables):
        item = ctx.b.reduce(on_type(monoid, item.dtype), var, start, item)
    return item


def _extreme(monoid: str, ctx: BuildContext, rows: ReductionNest) -> Node:
    return extreme(ctx, monoid, rows.inner, rows.item)


def _position(name: str, ctx: BuildContext, rows: ReductionNest) -> Node:
    b, (var,), item = ctx.b, rows.inner, rows.item
    return b.reduce(name, var, b.zero, b.cast(item, U8) if item.dtype is BOOL else item)


def _axis_fold(signature: str, domain: TypeDomain, body: Callable[..., Node], help: str) -> None:
    name = signature.split()[0]
    needs_element, gives_index = name in ("amax", "amin", "argmax", "argmin"), name.startswith("arg")

    @operator("folds", signature, help)
    def build(ctx: BuildContext, x: Value, axis: Value | None, keepdims: Value | None, *more: Value | None) -> Value:
        b, shape = ctx.b, array_shape(x, f"the operand of {name}", int(axis is not None))
        if gives_index and axis and is_list(axis):
            raise Refusal(f"{name} takes one axis, or None for the flattened array")
        axes, keeps = axis_numbers(ctx, axis, len(shape)), flag(keepdims, "keepdims")
        extras = [integer(ctx, value or Literal(0), "ddof") for value in more]
        for length in (shape[place] for place in axes if needs_element):
            filled = b.const(length.attr > 0, BOOL) if length.op == "const" else b.prim("lt", b.zero, length)
            ctx.require(filled, f"{name} of an empty axis")

        def on_node(ctx: BuildContext, nodes: list[Node]) -> Node:
            check_domain(name, domain, nodes)
            rows = ReductionNest(ctx, nodes[0], axes, extras, flat=gives_index)
            return b.tabulate(rows.outer, body(ctx, rows, *extras))

        what = f"the operands of {name}"
        if gives_index:
            result: Value = on_node(ctx, meet(ctx, [x], what))
        else:
            result = carry(ctx, [x], on_node, what, floating=domain is FLOATS)
        return with_new_axes(ctx, result, axes if keeps else [])


_FIRST, _ALL = "x axis=0 keepdims=False", "x axis? keepdims=False ddof=0"
_AXES = "along an axis, a tuple of them, or for None all"
_axis_fold(f"sum {_FIRST}", ANY, partial(_sum, "add"), f"The sum {_AXES}. {WIDENS}")
_axis_fold(f"prod {_FIRST}", ANY, partial(_sum, "mul"), f"The product {_AXES}. {WIDENS}")
_axis_fold(f"mean {_FIRST}", FLOATS, _mean, f"The mean of floats {_AXES}.")
_axis_fold(f"var {_ALL}", FLOATS, partial(_spread, False), f"The variance {_AXES}. It divides by the count less ddof.")
_axis_fold(f"std {_ALL}", FLOATS, partial(_spread, True), "The standard deviation: the square root of var.")
for _monoid, _word in {"max": "greatest", "min": "least"}.items():
    _axis_fold(
        f"a{_monoid} {_FIRST}", ANY, partial(_extreme, _monoid), f"The {_word}, or NaN, {_AXES}. None may be empty."
    )
for _name, _word in {"argmax": "greatest", "argmin": "least"}.items():
    _help = f"The i64 index of the first {_word}, or of the first NaN, along an axis; for None, in the flattened array."
    _axis_fold(f"{_name} {_FIRST}", ANY, partial(_position, _name), _help)
_axis_fold(f"any {_FIRST}", BOOLS, partial(_extreme, "max"), f"Whether any holds {_AXES}.")
_axis_fold(f"all {_FIRST}", BOOLS, partial(_extreme, "min"), f"Whether all hold {_AXES}.")


def _running(monoid: str, ctx: BuildContext, x: Value, axis: Value | None) -> Value:
    x, place = along(ctx, numbers(x, "the operand"), axis)

    def build(ctx: BuildContext, nodes: list[Node]) -> Node:
        check_domain("a scan", ANY, nodes)
        b, rows = ctx.b, ReductionNest(ctx, nodes[0], [place], ())
        (var,), term = rows.inner, summand(ctx, rows.item)
        start = b.const(monoid == "mul", term.dtype)
        if not ctx.safe:
            return b.tabulate(rows.outer, b.prefix(monoid, var, start, term))
        state = b.state(term.dtype)
        loop = Loop(var, (state,), (start,), (primitive(ctx, monoid, state, term),))
        return b.tabulate(rows.outer, ctx.loop("scan", loop)[0])

    result = carry(ctx, [x], build)
    last = len(result.shape) - 1
    return result if place == last else permuted(ctx, result, [*range(place), last, *range(place, last)])


for _name, _monoid, _word in (("cumsum", "add", "sum"), ("cumprod", "mul", "product")):
    _help = f"The running {_word} along an axis, or else of the flattened array. {WIDENS}"
    operator("folds", f"{_name} x axis?", _help)(partial(_running, _monoid))
