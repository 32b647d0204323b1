"""Integer expressions that the host evaluates for a call: sizes, grids, and the choice of a kernel variant."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

LEADING = "..."
"""The size that stands for any number of leading axes in a call. A program sees them as one axis."""


class Operation(NamedTuple):
    """What an operation means, and how it reads as Python."""

    meaning: Callable[..., Any]
    python: str


OPERATIONS = {
    "add": Operation(operator.add, "({} + {})"),
    "sub": Operation(operator.sub, "({} - {})"),
    "mul": Operation(operator.mul, "({} * {})"),
    "floordiv": Operation(operator.floordiv, "({} // {})"),
    "mod": Operation(operator.mod, "({} % {})"),
    "min": Operation(min, "min({}, {})"),
    "max": Operation(max, "max({}, {})"),
    "ceil_pow2": Operation(lambda a: 1 << max(a - 1, 0).bit_length(), "(1 << max({} - 1, 0).bit_length())"),
    "eq": Operation(operator.eq, "({} == {})"),
    "ne": Operation(operator.ne, "({} != {})"),
    "lt": Operation(operator.lt, "({} < {})"),
    "le": Operation(operator.le, "({} <= {})"),
    "not": Operation(operator.not_, "(not {})"),
    "and": Operation(lambda a, b: a and b, "({} and {})"),
    "or": Operation(lambda a, b: a or b, "({} or {})"),
    "select": Operation(lambda cond, a, b: a if cond else b, "({1} if {0} else {2})"),
}
"""Values fit `i64`, truth is 0 or 1, and a divisor is never 0, so operands may be evaluated eagerly or lazily."""


@dataclass(frozen=True)
class Variable:
    """A size, a field of a scalar input (of any scalar type), or a value that the plan sets. Names are any text."""

    name: str


@dataclass(frozen=True)
class Aligned:
    """Whether that buffer's address is a multiple of 16. Only a caller's buffer can fail this."""

    buffer: str


@dataclass(frozen=True)
class Call:
    operation: str
    args: tuple["Expr", ...]


Expr = int | Variable | Aligned | Call


def call(operation: str, *args: Expr) -> Expr:
    """The expression, folded where its constants allow."""
    if all(isinstance(arg, int) for arg in args):
        return int(OPERATIONS[operation].meaning(*args))
    match operation, args:
        case ("add" | "sub" | "or", (kept, 0)) | ("add" | "or", (0, kept)):
            return kept
        case ("mul" | "floordiv" | "and", (kept, 1)) | ("mul" | "and", (1, kept)):
            return kept
        case ("mul" | "and", (_, 0) | (0, _)) | ("mod", (_, 1)):
            return 0
        case "or", (_, 1) | (1, _):
            return 1
        case "not", (Call("not", (kept,)),):
            return kept
        case "select", (int(known), then, otherwise):
            return then if known else otherwise
        case "min" | "max" | "and" | "or", (first, second) if first == second:
            return first
    return Call(operation, args)


def joined(operation: str, start: Expr, *args: Expr) -> Expr:
    for arg in args:
        start = call(operation, start, arg)
    return start


def product(*factors: Expr) -> Expr:
    return joined("mul", 1, *factors)


def every(*conditions: Expr) -> Expr:
    return joined("and", 1, *dict.fromkeys(conditions))


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Call) and condition.operation == "and":
        return [part for arg in condition.args for part in conjuncts(arg)]
    return [condition]


def largest(*values: Expr) -> Expr:
    return joined("max", *dict.fromkeys(values))


def ceil_div(dividend: Expr, divisor: Expr) -> Expr:
    return call("floordiv", call("add", dividend, call("sub", divisor, 1)), divisor)


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    return call("min", call("max", value, low), high)


def divides(divisor: Expr, value: Expr) -> Expr:
    return call("eq", call("mod", value, divisor), 0)


def evaluate(expr: Expr, values: Mapping[Variable | Aligned, Any]) -> Any:
    if isinstance(expr, Call):
        return OPERATIONS[expr.operation].meaning(*(evaluate(arg, values) for arg in expr.args))
    return expr if isinstance(expr, int) else values[expr]


def leaves(expr: Expr) -> Iterator[Variable | Aligned]:
    if isinstance(expr, Call):
        for arg in expr.args:
            yield from leaves(arg)
    elif not isinstance(expr, int):
        yield expr


def as_python(expr: Expr, spell: Callable[[Variable | Aligned], str]) -> str:
    """Python source for `expr`, with `spell` giving that of its leaves."""
    if isinstance(expr, Call):
        return OPERATIONS[expr.operation].python.format(*(as_python(arg, spell) for arg in expr.args))
    return str(expr) if isinstance(expr, int) else spell(expr)


_INFIX = {
    "or": ("or", 1), "and": ("and", 2), "eq": ("==", 4), "ne": ("!=", 4), "lt": ("<", 4), "le": ("<=", 4),
    "add": ("+", 5), "sub": ("-", 5), "mul": ("*", 6), "floordiv": ("//", 6), "mod": ("%", 6),
}  # fmt: skip


def describe(expr: Expr, tightness: int = 0) -> str:
    """`expr` for people to read, in brackets if it binds less than `tightness`."""
    match expr:
        case Variable(name):
            return "leading" if name == LEADING else name
        case Aligned(buffer):
            return f"aligned({buffer})"
        case Call("floordiv", (Call("add", (dividend, short)), divisor)) if short == call("sub", divisor, 1):
            return f"ceil({describe(dividend, 6)} / {describe(divisor, 7)})"
        case Call("min", (Call("max", (value, low)), high)):
            return f"clamp({describe(value)}, {describe(low)}, {describe(high)})"
        case Call("lt" | "le" as operation, (int(number), value)):
            text, binds = f"{describe(value, 5)} {'>' if operation == 'lt' else '>='} {number}", 4
        case Call("select", (cond, then, otherwise)):
            text, binds = f"{describe(then, 1)} if {describe(cond, 1)} else {describe(otherwise)}", 0
        case Call("not", (cond,)):
            text, binds = f"not {describe(cond, 5)}", 3
        case Call(operation, (left, right)) if operation in _INFIX:
            symbol, binds = _INFIX[operation]
            regroups = operation in ("or", "and", "add")
            text = f"{describe(left, binds + (binds == 4))} {symbol} {describe(right, binds + (not regroups))}"
        case Call(operation, args):
            return f"{operation}({', '.join(map(describe, args))})"
        case _:
            return str(expr)
    return f"({text})" if binds < tightness else text
