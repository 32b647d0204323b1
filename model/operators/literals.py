"""The typing of literals. A literal stays exact until it meets a typed value, whose type it then takes."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import cast

from ikun.model.ir.node import Node
from ikun.model.ir.scalars import BOOL, F32, I32, I64, U64, Number, Scalar
from ikun.model.ir.trampoline import Deep, run
from ikun.model.language.build_context import BuildContext, CastOperand, Refusal, unfit
from ikun.model.language.values import (
    NEVER,
    Leaf,
    Literal,
    Struct,
    Untyped,
    Value,
    describe,
    map_leaves,
    mention,
    scalar_of,
)
from ikun.model.operators.elements import map_elements

_DEFAULTS = (I32, I64, U64, F32)


def rounded(number: Number, scalar: Scalar) -> float:
    """The nearest value of a float type, ties to even, in one rounding; an infinity if it overflows."""
    if not number or (isinstance(number, float) and not math.isfinite(number)):
        return float(number)
    assert scalar.format
    top, bottom = abs(number).as_integer_ratio()
    scale = bottom.bit_length() - 1
    unit = max(top.bit_length() - 1 - scale, scalar.format.least_exponent) - scalar.format.fraction_bits
    dropped = unit + scale
    if dropped > 0:
        top, scale = (top + (1 << dropped - 1) - 1 + (top >> dropped & 1)) >> dropped, -unit
    size = math.inf if top * Fraction(2) ** -scale > scalar.format.largest else math.ldexp(top, -scale)
    return size if number > 0 else -size


def _constant(ctx: BuildContext, literal: Literal, scalar: Scalar) -> Node:
    number = literal.value
    if (literal.default is BOOL) != (scalar is BOOL):
        raise Refusal(f"{mention(literal)} cannot be {scalar}", "Bools and numbers do not mix; cast one of them.")
    if scalar.format:
        nearest = rounded(number, scalar)
        if math.isinf(nearest) and (nearest != number or not scalar.format.has_infinity):
            mend = f"Use a wider float type, or {'inf' if scalar.format.has_infinity else 'a cast, which saturates'}."
            raise Refusal(f"{mention(literal)} does not fit {scalar}", mend)
        return ctx.b.const(nearest, scalar)
    if isinstance(number, float):
        mend = f"Write {int(number)}, or cast" if number.is_integer() and abs(number) < 1e18 else "Cast"
        raise Refusal(
            f"the float literal {number!r} cannot become {scalar}", f"{mend} the integer it meets with f32()."
        )
    if not scalar.lowest <= number <= scalar.highest:
        message = f"{mention(literal)} does not fit {scalar}, which holds {scalar.lowest} to {scalar.highest}"
        raise Refusal(message, "Cast what it meets to a wider type.")
    return ctx.b.const(number, scalar)


def typed(ctx: BuildContext, value: Value, scalar: Scalar) -> Node:
    """A leaf that has, or can take, that scalar type."""
    if isinstance(value, Node) and value.dtype is scalar:
        return value
    if isinstance(value, Literal):
        return _constant(ctx, value, scalar)
    if isinstance(value, Untyped):
        return run(_make(ctx, value, scalar))
    if value is NEVER:
        return ctx.b.const(0, scalar)
    raise unfit(value, f"this must be {scalar}", "Nothing converts silently: add a cast.")


def _make(ctx: BuildContext, value: Literal | Untyped, scalar: Scalar) -> Deep[Node]:
    if isinstance(value, Literal):
        return _constant(ctx, value, scalar)
    if scalar not in value.made:
        if scalar is BOOL or (value.default.is_float and not scalar.is_float):
            kind = "float" if value.default.is_float else "integer"
            raise Refusal(f"{kind} literals cannot become {scalar}", "Add a cast.")
        working = value.default if value.integral and scalar.is_float else scalar
        operands = []
        for operand in value.operands:
            operands.append((yield _make(ctx, operand, working)))
        node = value.build(working, operands)
        if node.dtype is not scalar:
            node = map_elements(ctx.b, node, lambda element: ctx.b.cast(element, scalar))
        value.made[scalar] = node
    return value.made[scalar]


def settle(ctx: BuildContext, value: Value, what: str = "this") -> Value:
    """Gives each literal in the data its default type."""
    return map_leaves(value, lambda leaf: settle_leaf(ctx, leaf, what))


def settle_leaf(ctx: BuildContext, leaf: Value, what: str = "this") -> Node:
    if isinstance(leaf, Node):
        return leaf
    if isinstance(leaf, Literal | Untyped):
        return typed(ctx, leaf, I64 if leaf.default is U64 else leaf.default)
    if leaf is NEVER:
        return typed(ctx, leaf, F32)
    raise unfit(leaf, f"{what} must be a number, an array, a tuple or a record")


def common_scalar(values: Sequence[Value], what: str) -> tuple[Scalar, bool]:
    """The one scalar type of those leaves, and whether it is only the default of their literals."""
    found: Node | None = None
    default = None
    for place, value in enumerate(values):
        if isinstance(value, Node):
            if found is not None and found.dtype is not value.dtype:
                raise _differing(what, found, value, values.index(found), place)
            found = found or value
        elif isinstance(value, Literal | Untyped):
            if default is None or (default is not BOOL and _breadth(value.default) > _breadth(default)):
                default = value.default
        elif value is not NEVER:
            mend = "Take it apart first." if isinstance(value, Struct) else None
            raise unfit(value, f"each of {what} must be a number or an array of numbers", mend)
    if found is None:
        return default or F32, default is not None and default is not BOOL
    if default is F32 and not found.dtype.is_float:
        literal = next(value for value in values if isinstance(value, Literal | Untyped) and value.default is F32)
        message = f"{what} mix {describe(found)} with {mention(literal)}, and a float literal never becomes an integer"
        raise Refusal(
            message,
            f"Cast the {found.dtype} with f32(), or write a whole number.",
            CastOperand(values.index(found), "f32"),
        )
    return found.dtype, False


def _breadth(default: Scalar) -> int:
    return _DEFAULTS.index(default) if default in _DEFAULTS else len(_DEFAULTS)


def _differing(what: str, first: Node, second: Node, first_place: int, second_place: int) -> Refusal:
    casts = [(second_place, first.dtype), (first_place, second.dtype)]
    casts.sort(key=lambda option: (option[1].is_float, option[1].bytes), reverse=True)
    return Refusal(
        f"{what} have different types: {describe(first)} and {describe(second)}",
        f"Nothing converts silently: cast one, as in {casts[0][1]}(...).",
        *(CastOperand(place, scalar.name) for place, scalar in casts),
    )


def meet(ctx: BuildContext, values: Sequence[Value], what: str) -> list[Node]:
    """Those leaves, with the one scalar type that they must share."""
    scalar, _ = common_scalar(values, what)
    return [typed(ctx, value, scalar) for value in values]


def carry(
    ctx: BuildContext,
    values: Sequence[Value],
    build: Callable[[BuildContext, list[Node]], Node],
    what: str = "the operands",
    integral: bool = False,
    floating: bool = False,
) -> Leaf:
    """Runs `build`, which keeps the scalar type. If all operands are literals, it reruns once their type is known."""
    scalar, is_default = common_scalar(values, what)
    if not is_default:
        return build(ctx, [typed(ctx, value, scalar) for value in values])
    scalar = F32 if floating else scalar
    operands = cast(tuple[Literal | Untyped, ...], tuple(Literal(0) if value is NEVER else value for value in values))
    # Building once on stand-ins finds the shape, the checks and any fault.
    shape = build(ctx, [ctx.b.input("", scalar, operand.shape) for operand in operands]).shape

    def again(_: Scalar, nodes: list[Node]) -> Node:
        outer, ctx.b.origins = ctx.b.origins, ctx.origins
        try:
            return build(ctx.trial(), nodes)
        finally:
            ctx.b.origins = outer

    return Untyped(scalar, shape, operands, again, integral and not scalar.is_float)


def zip_leaves(values: Sequence[Value], join: Callable[[list[Value]], Value], what: str, axes: int = 0) -> Value:
    """Joins the matching leaves of values that have one structure."""
    first = next((value for value in values if isinstance(value, Struct)), None)
    if first is None:
        return join(list(values))
    columns: list[list[Value]] = [[] for _ in first.names]
    for value in values:
        if value is NEVER:
            fields: dict[str, Value] = dict.fromkeys(first.names, NEVER)
        elif isinstance(value, Struct) and set(value.names) == set(first.names):
            fields = dict(zip(value.names, value.items))
        elif isinstance(value, Leaf | Struct):
            raise Refusal(f"{what} have different types: {describe(first)} and {describe(value)}")
        else:
            raise unfit(value, f"each of {what} must be {describe(first)}")
        for column, name in zip(columns, first.names):
            column.append(fields[name])
    rank = max(value.rank for value in values if isinstance(value, Struct))
    items = tuple(zip_leaves(column, join, what, axes) for column in columns)
    return Struct(first.names, items, first.is_tuple, rank + axes)


def whole_number(value: Value, what: str) -> int:
    """An integer that must be known while compiling."""
    if isinstance(value, Literal) and value.default.is_integer:
        return int(value.value)
    if isinstance(value, Node) and value.op == "const" and value.dtype.is_integer:
        return int(value.attr)
    raise unfit(value, f"{what} must be an integer literal")


def integers(ctx: BuildContext, value: Value, what: str) -> Node:
    """A scalar or an array of any integer type."""
    if isinstance(value, Literal) and value.default.is_integer:
        return typed(ctx, value, I64)
    if isinstance(value, Leaf) and scalar_of(value).is_integer:
        return settle_leaf(ctx, value)
    is_mask = isinstance(value, Leaf) and scalar_of(value) is BOOL and value.shape
    mend = "A Filter keeps elements by a condition." if is_mask else "Cast it with i32() or i64()."
    if not isinstance(value, Leaf):
        mend = "Give its parts as separate arguments." if isinstance(value, Struct) and not value.rank else ""
    raise unfit(value, f"{what} must be an integer", mend or None)
