"""Reduce and scan, and how sums are accumulated."""

from collections.abc import Sequence
from typing import NamedTuple

from ikun.model.ir.node import MONOIDS, OPERAND, Loop, Node, subscripts
from ikun.model.ir.scalars import F32, I32, I64, U32
from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import BuildContext, unfit
from ikun.model.language.functions import function
from ikun.model.language.values import Leaf, Struct, Value, is_data, leaves, shape_of, with_leaves
from ikun.model.operators.arrays import element, permuted
from ikun.model.operators.carried import LoopState, Start, attempt, broadcast_leaf, carried
from ikun.model.operators.checked import finite, on_type, primitive
from ikun.model.operators.elements import loop_vars, read
from ikun.model.operators.literals import meet, settle, settle_leaf, zip_leaves
from ikun.model.operators.scalar import ANY, BITS, BOOLS, NUMBERS, check_domain
from ikun.model.operators.sizes import array_shape
from ikun.model.operators.structure import spread
from ikun.model.operators.table import operator

_MONOID_DOMAINS = {"add": NUMBERS, "mul": NUMBERS, "min": ANY, "max": ANY, "and": BOOLS, "or": BOOLS}
WIDENS = "Bools and narrow integers are widened to 32 bits first."


class Claim(NamedTuple):
    """A note: this loop's function is said to be associative."""

    loop: Loop
    form: Value


def fold(
    ctx: BuildContext, f: Value, init: Value, x: Value, op: str, associative: bool, ports: bool = False
) -> Deep[Value]:
    """A left fold along the first axis. `op` is "fold", or "scan" to keep every result."""
    b, step = ctx.b, function(f, "f", "f" if ports else None)
    length = array_shape(x, "x", port="x" if ports else None)[0]
    if not is_data(init):
        raise unfit(init, "init must be a number, an array, a tuple or a record", port="init" if ports else None)
    checks_each_step = ctx.safe and op == "scan" and step.monoid in ("add", "mul")
    if isinstance(x, Leaf) and isinstance(init, Leaf) and step.monoid and not checks_each_step:
        start, array = meet(ctx, [init, x], "init and the elements")
        if len(start.shape) < len(array.shape):
            check_domain(step.monoid, _MONOID_DOMAINS.get(step.monoid, BITS), [array])
            if (monoid := on_type(step.monoid, array.dtype)) in MONOIDS:
                return _with_monoid(ctx, monoid, start, array, op)
    var = b.var(length)
    current = element(b, settle(ctx, x), var)
    operand = current
    if associative:
        what = "init and the elements of an associative fold"
        init = zip_leaves([_like(ctx, init, current), current], lambda pair: meet(ctx, pair, what)[0], what)
        operand = with_leaves(current, [b.state(node.dtype, node.shape) for node in leaves(current)])
        if isinstance(init, Struct):  # the same fields in another order
            init = zip_leaves([current, init], lambda pair: pair[1], what)

    def rounds(ctx: BuildContext, start: Value) -> Deep[LoopState]:
        return carried(ctx, start, lambda inner, old: step.call(inner, [old, operand]), "the accumulator", var)

    found = None
    if not associative and (shape_of(current) or isinstance(current, Struct)):
        # The accumulator is as `init` says if that works out, and otherwise as an element.
        found = yield from attempt(ctx, lambda trial: rounds(trial, init))
        found = found or (yield from attempt(ctx, lambda trial: rounds(trial, _like(trial, init, current))))
    found = found or (yield from rounds(ctx, init))
    loop = Loop(var, found.states, found.inits, found.steps)
    if associative:
        loop = loop._replace(operands=tuple(leaves(operand)), elements=tuple(leaves(current)))
        ctx.note(Claim(loop, found.form))
        for pair in zip(loop.operands, loop.elements):
            ctx.note(Start(*pair))
    return with_leaves(found.form, ctx.loop(op, loop), int(op == "scan"))


def _like(ctx: BuildContext, init: Value, model: Value) -> Value:
    """`init` broadcast to an element."""
    what = "init and an element"
    return zip_leaves(
        [spread(init, model), model], lambda pair: broadcast_leaf(ctx, pair[0], shape_of(pair[1]), what), what
    )


def _with_monoid(ctx: BuildContext, monoid: str, init: Node, array: Node, op: str) -> Value:
    b, inner = ctx.b, array.shape[1:]
    init = settle_leaf(ctx, broadcast_leaf(ctx, init, inner, "init and an element"))
    *others, var = loop_vars(b, (*inner, array.shape[0]), [init, array])
    start, term = read(b, init, others), read(b, array, [var, *others])
    if op == "fold":
        return b.tabulate(others, _total(ctx, monoid, var, term, start))
    result = b.tabulate(others, b.prefix(monoid, var, start, term))
    return permuted(ctx, result, [len(inner), *range(len(inner))]) if inner else result


@operator("folds", "scan f init x", "Every running result of the left fold along the first axis (inclusive).")
def _scan(ctx: BuildContext, f: Value, init: Value, x: Value, associative: bool = False) -> Deep[Value]:
    return fold(ctx, f, init, x, "scan", associative)


def _total(ctx: BuildContext, monoid: str, var: Node, term: Node, start: Node | None = None) -> Node:
    """A monoid's fold of `term` over `var`; by default, a sum from 0 or a product from 1."""
    b, scalar = ctx.b, term.dtype
    start = start or b.const(monoid == "mul", scalar)
    total = b.reduce(monoid, var, start, term)
    if not ctx.safe or monoid not in ("add", "mul"):
        return total
    if scalar.is_float:
        given = b.reduce("and", var, finite(b, start), finite(b, term))
        fine = b.choose(finite(b, total), b.true, b.prim("not", given))
        return ctx.checked(fine, total, f"{monoid} made a NaN or an infinity from finite operands")
    if monoid == "add" and scalar.bytes < 8:
        wide = b.reduce(monoid, var, b.cast(start, I64), b.cast(term, I64))
        total = b.cast(wide, scalar)
        return ctx.checked(b.prim("eq", wide, b.cast(total, I64)), total, f"integer overflow in a sum of {scalar}")
    state = b.state(scalar)
    return ctx.loop("fold", Loop(var, (state,), (start,), (primitive(ctx, monoid, state, term),)))[0]


def total_over(ctx: BuildContext, monoid: str, variables: Sequence[Node], term: Node) -> Node:
    """The sum or product of `term` over all those indices, the first outermost."""
    for var in reversed(variables):
        term = _total(ctx, monoid, var, term)
    return term


def multiplicand(ctx: BuildContext, value: Node) -> Node:
    """A factor of a sum of products. A half that was computed may be rounded here."""
    if value.dtype.is_half and subscripts(value)[0].op != "input":
        return ctx.b.make("cast", (value,), OPERAND, value.dtype)
    return summand(ctx, value)


def summand(ctx: BuildContext, value: Node) -> Node:
    """A scalar in the type that its sums and products have."""
    scalar = value.dtype
    if scalar.bytes >= (2 if scalar.is_float else 4):
        return value
    return ctx.b.cast(value, F32 if scalar.is_float else U32 if scalar.family == "unsigned" else I32)
