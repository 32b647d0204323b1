"""Scalar primitives with their run-time checks: division by zero always, and the rest inside a SafeContext."""

import math

from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import BOOL, F32, Scalar
from ikun.model.language.build_context import BuildContext
from ikun.model.operators.literals import rounded

_ON_BOOLS = {"bit_and": "and", "bit_or": "or", "bit_xor": "ne", "bit_not": "not", "min": "and", "max": "or"}
_DIVISIONS = ("div", "floordiv", "mod")
_STAY_FINITE = {"neg", "abs", "min", "max", "floor", "ceil", "round", "sin", "cos", "tanh", "sigmoid", "erf", "atan2"}


def on_type(name: str, scalar: Scalar) -> str:
    """The primitive that does the operator's work on that type."""
    if scalar is BOOL:
        return _ON_BOOLS.get(name, name)
    return "truediv" if name == "div" and scalar.is_float else name


def primitive(ctx: BuildContext, name: str, *args: Node) -> Node:
    b, scalar = ctx.b, args[0].dtype
    name = on_type(name, scalar)
    result = b.prim(name, *args)
    if ctx.safe and result.dtype.is_float and name not in _STAY_FINITE:
        return _finite_unless_given(ctx, result, args, f"{name} made a NaN or an infinity from finite operands")
    if ctx.safe and result.dtype.is_integer:
        result = ctx.checked(_fits(b, result, *args), result, f"integer overflow in {name} of {scalar}")
    if name in _DIVISIONS and scalar.is_integer:
        divisor = args[1]
        nonzero = (
            b.const(divisor.attr != 0, BOOL) if divisor.op == "const" else b.prim("ne", divisor, b.const(0, scalar))
        )
        result = ctx.checked(nonzero, result, "integer division by zero")
    return result


def finite(b: Builder, value: Node) -> Node:
    stored = b.cast(value, value.dtype)
    return b.prim("lt", b.prim("abs", stored), b.const(math.inf, value.dtype))


def _finite_unless_given(ctx: BuildContext, result: Node, args: tuple[Node, ...], cause: str) -> Node:
    b = ctx.b
    floats = [arg for arg in args if arg.dtype.is_float]
    if any(arg.op == "const" and not math.isfinite(arg.attr) for arg in floats):
        return result
    given = ctx.all(*(finite(b, arg) for arg in floats if arg.op != "const"))
    fine = finite(b, result) if given is b.true else b.prim("or", finite(b, result), b.prim("not", given))
    return ctx.checked(fine, result, cause)


def _fits(b: Builder, result: Node, first: Node, second: Node | None = None) -> Node:
    """Whether an integer primitive did not wrap."""
    scalar, prim = result.dtype, b.prim
    signed, zero, lowest = scalar.family == "signed", b.const(0, scalar), b.const(scalar.lowest, scalar)
    second = second or first
    match result.op:
        case "add" if signed:
            return prim("eq", prim("lt", result, first), prim("lt", second, zero))
        case "sub" if signed:
            return prim("eq", prim("gt", result, first), prim("lt", second, zero))
        case "add":
            return prim("ge", result, first)
        case "sub":
            return prim("ge", first, second)
        case "mul":
            sign = prim("shr", result, b.const(scalar.bits - 1, scalar)) if signed else zero
            return prim("eq", prim("mulhi", first, second), sign)
        case "neg" | "abs" if signed:
            return prim("ne", first, lowest)
        case "neg":
            return prim("eq", first, zero)
        case "div" | "floordiv" if signed:
            return prim("or", prim("ne", first, lowest), prim("ne", second, b.const(-1, scalar)))
        case "pow":
            return _power_fits(b, result, first, second)
    return b.true


def _power_fits(b: Builder, result: Node, base: Node, exponent: Node) -> Node:
    """A power that wrapped is far from its float estimate, or has the wrong sign."""
    prim, zero, one = b.prim, b.const(0, base.dtype), b.const(1, base.dtype)
    size = prim("abs", b.cast(base, F32))
    estimate = prim("pow", size, b.cast(exponent, F32))
    near = prim("lt", prim("mul", estimate, b.const(1 - 2**-10, F32)), prim("abs", b.cast(result, F32)))
    negative = prim("and", prim("lt", base, zero), prim("eq", prim("bit_and", exponent, one), one))
    small = prim("or", prim("le", size, b.const(1, F32)), prim("le", exponent, zero))
    return prim("or", small, prim("and", near, prim("eq", prim("lt", result, zero), negative)))


def converted(ctx: BuildContext, value: Node, target: Scalar) -> Node:
    b, source = ctx.b, value.dtype
    if target is BOOL:
        return value if source is BOOL else b.prim("ne", value, b.const(0, source))
    result = b.cast(value, target)
    if not ctx.safe or source is BOOL or result is value:
        return result
    cause = f"overflow in a cast: the value does not fit {target}"
    if target.is_float:
        narrows = target.is_half or (source.is_float and source.bytes > target.bytes)
        return _finite_unless_given(ctx, result, (value,), cause) if narrows else result
    if source.is_float:
        value = b.cast(value, source.working)
        below = rounded(target.lowest - 1, value.dtype)
        low = b.prim("gt" if below < target.lowest else "ge", value, b.const(below, value.dtype))
        return ctx.checked(ctx.all(low, b.prim("lt", value, b.const(target.highest + 1, value.dtype))), result, cause)
    low = b.prim("ge", value, b.const(target.lowest, source)) if source.lowest < target.lowest else b.true
    high = b.prim("le", value, b.const(target.highest, source)) if source.highest > target.highest else b.true
    return ctx.checked(ctx.all(low, high), result, cause)
