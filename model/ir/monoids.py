"""The neutral element of each monoid."""

import math

from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import Number, Scalar


def neutral_value(monoid: str, dtype: Scalar) -> Number:
    match monoid:
        case "min" | "argmin":
            return math.inf if dtype.is_float else dtype.highest
        case "max" | "argmax":
            return -math.inf if dtype.is_float else dtype.lowest
        case "bit_and":
            return -1 if dtype.family == "signed" else dtype.highest
    return int(monoid in ("mul", "and"))


def neutral(b: Builder, monoid: str, init: Node) -> Node:
    """What leaves unchanged a fold that starts from `init`."""
    # Adding 0.0 turns -0.0 into 0.0, which matters only if the sum may start there.
    if monoid == "add" and init.dtype.is_float and (init.op != "const" or repr(init.attr) == "-0.0"):
        return b.const(-0.0, init.dtype)
    return b.const(neutral_value(monoid, init.dtype), init.dtype)
