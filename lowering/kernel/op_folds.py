"""What an op comes to when its operands are constants, or when it gives one of them back."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from ikun.lowering.kernel.ir import INDEX, SMALL, Op, Value
from ikun.model.ir.scalars import BOOL, Number, Scalar

Fold = Callable[[Op, Mapping[Value, Number]], Value | Number | None]

# Only for bools, offsets and lanes. The user's own numbers were folded in array IR, by the interpreter's rules.
_MEANINGS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **dict.fromkeys(["and", "bit_and"], operator.and_),
    **dict.fromkeys(["or", "bit_or"], operator.or_),
    **dict.fromkeys(["quotient", "floordiv"], lambda a, b: a // b if b else None),
    **dict.fromkeys(["remainder", "mod"], lambda a, b: a % b if b else None),
    "bit_xor": operator.xor,
    "not": operator.not_,
    "min": min,
    "max": max,
    "cast": int,
    "shl": lambda a, b: a << b if 0 <= b < 31 else None,
    "shr": lambda a, b: a >> b if 0 <= b < 31 else None,
}
_NEUTRAL = {"add": 0, "mul": 1, "and": 1, "or": 0, "bit_and": -1, "bit_or": 0, "bit_xor": 0}
_NEUTRAL_ON_THE_RIGHT = _NEUTRAL | {"sub": 0, "quotient": 1, "floordiv": 1, "div": 1, "shl": 0, "shr": 0}
_ABSORBING = {"mul": 0, "and": 0, "or": 1, "bit_and": 0}
_WITH_ITSELF = {"sub": 0, "bit_xor": 0, "eq": 1, "le": 1, "ge": 1, "ne": 0, "lt": 0, "gt": 0}


def copy(op: Op, known: Mapping[Value, Number]) -> Value:
    return op.operands[0]


def primitive(op: Op, known: Mapping[Value, Number]) -> Value | Number | None:
    name, operands, result = op.name, op.operands, op.results[0].type
    first, last = operands[0], operands[-1]
    if name == "select":
        return operands[1 if known[first] else 2] if first in known else last if operands[1] is last else None
    if name in ("cast", "bitcast") and first.type is result:
        return first
    assert isinstance(first.type, Scalar) and isinstance(result, Scalar)
    if first.type.is_float:
        return None
    left, right = known.get(first), known.get(last)
    if left is not None and right is not None and name in _MEANINGS:
        return _fitted(_MEANINGS[name](*(known[operand] for operand in operands)), result, name)
    if len(operands) != 2:
        return None
    if first is last:
        return first if name in ("min", "max", "and", "or", "bit_and", "bit_or") else _WITH_ITSELF.get(name)
    if name in _ABSORBING and _ABSORBING[name] in (left, right):
        return _ABSORBING[name]
    if right is not None and right == _NEUTRAL_ON_THE_RIGHT.get(name):
        return first
    if left is not None and left == _NEUTRAL.get(name):
        return last
    if name in ("remainder", "mod", "quotient") and (left == 0 or right == 1):
        return 0
    return None


def _fitted(number: int | None, dtype: Scalar, name: str) -> Number | None:
    """`number`, where no wrapping or rounding stands between it and a value of `dtype`."""
    if number is None or dtype.is_float:
        return None
    if dtype is BOOL:
        return bool(number) if name != "sub" else None
    limits = SMALL if dtype is INDEX else dtype
    return number if limits.lowest <= number <= limits.highest else None
