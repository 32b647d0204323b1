"""The arguments that are known while compiling: flags, words, types, and lists of axes or sizes."""

from collections.abc import Collection, Sequence

from ikun.model.ir.scalars import BOOL, SCALARS, Scalar
from ikun.model.language.build_context import BuildContext, Refusal, unfit
from ikun.model.language.types import scalar_named
from ikun.model.language.values import Function, Leaf, Literal, Struct, Text, Value, is_data
from ikun.model.operators.literals import integers, whole_number
from ikun.model.operators.sizes import axis_number


def data(value: Value, what: str) -> Value:
    if not is_data(value):
        raise unfit(value, f"{what} must be a number, an array, a tuple or a record")
    return value


def numbers(value: Value, what: str) -> Leaf:
    if not isinstance(value, Leaf):
        raise unfit(value, f"{what} must be a number or an array of numbers")
    return value


def flag(value: Value | None, what: str) -> bool:
    if value is not None and not (isinstance(value, Literal) and value.default is BOOL):
        raise unfit(value, f"{what} must be True or False")
    return value is not None and bool(value.value)


def word(value: Value | None, what: str, choices: Collection[str]) -> str:
    if not isinstance(value, Text) or value.value not in choices:
        raise Refusal(f"{what} must be one of {', '.join(map(repr, choices))}")
    return value.value


def scalar_type(value: Value) -> Scalar:
    """A type, given by its name or as its cast."""
    name = value.value if isinstance(value, Text) else value.name if isinstance(value, Function) else ""
    scalar = scalar_named(name)
    if scalar is None:
        raise unfit(value, "the type must be a scalar type", f"Use one of {' '.join(SCALARS)}, or x.dtype.")
    return scalar


def is_list(value: Value) -> bool:
    return isinstance(value, Struct) or (isinstance(value, Leaf) and bool(value.shape))


def listed(ctx: BuildContext, value: Value, what: str) -> Sequence[Value]:
    """The items of a tuple, or of a list of integers or of such lists. Anything else is the only item."""
    if not is_list(value):
        return [value]
    if isinstance(value, Struct) and value.rank:
        rows = zip(*(listed(ctx, column, what) for column in value.items))
        return [Struct(value.names, row, value.is_tuple, value.rank - 1) for row in rows]
    if isinstance(value, Struct):
        return value.items
    node = integers(ctx, value, what)
    if node.op != "stack":
        raise unfit(value, f"{what} must be a single integer, or a tuple of them")
    return [Literal(item.attr) if item.op == "const" else item for item in node.args]


def spelt_out(ctx: BuildContext, values: Sequence[Value], what: str) -> list[Value]:
    """Arguments that may be given one by one, or together in a tuple."""
    return [item for value in values for item in listed(ctx, value, what)]


def axis_numbers(ctx: BuildContext, axis: Value | None, rank: int) -> list[int]:
    """One axis, a tuple of different ones, or for None all of them."""
    if axis is None:
        return list(range(rank))
    places = [axis_number(item, rank) for item in listed(ctx, axis, "the axis")]
    if len(set(places)) < len(places):
        raise Refusal(f"an axis is named twice in {tuple(places)}")
    return places


def for_each_axis(ctx: BuildContext, value: Value, count: int, what: str, least: int) -> list[int]:
    """A literal for each of `count` axes, or one for all."""
    given = [whole_number(item, what) for item in listed(ctx, value, what)]
    if len(given) not in (1, count):
        raise Refusal(f"{what} has {len(given)} numbers for {count} ax{'i' if count == 1 else 'e'}s")
    if min(given) < least or max(given) >= 1 << 31:
        raise Refusal(f"{what} must be at least {least} and below 2 ** 31")
    return given * (count // len(given))
