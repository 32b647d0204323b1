"""The operators that are made of others, and NumPy's names for those that we have."""

import math
from collections.abc import Callable
from functools import partial

from ikun.model.ir.node import Node
from ikun.model.ir.scalars import BOOL
from ikun.model.language.build_context import BuildContext, Refusal, unfit
from ikun.model.language.values import NONE, Leaf, Literal, Value, map_leaves, scalar_of, shape_of
from ikun.model.operators.arguments import axis_numbers, data, numbers, scalar_type
from ikun.model.operators.choice import pick
from ikun.model.operators.elements import map_elements
from ikun.model.operators.literals import carry, common_scalar, typed, whole_number
from ikun.model.operators.scalar import FLOATS, check_domain
from ikun.model.operators.sizes import elementwise
from ikun.model.operators.structure import struct
from ikun.model.operators.table import alias, call, operator

Step = Callable[..., Value]  # calls an operator by its name


@operator("logic", "where condition x y", "x where the condition holds, and y elsewhere. All three broadcast.")
def _where(ctx: BuildContext, condition: Value, x: Value, y: Value) -> Value:
    if not isinstance(condition, Leaf) or scalar_of(condition) is not BOOL:
        raise unfit(condition, "the condition must be a bool", "Compare it, as in x != 0.")
    cond = typed(ctx, condition, BOOL)
    if cond.shape or shape_of(x) == shape_of(y) == ():
        return pick(ctx, cond, x, y)
    return carry(ctx, [x, y], lambda ctx, arms: elementwise(ctx, [cond, *arms], partial(ctx.b.prim, "select")))


@operator("arithmetic", "clip x min? max?", "x, but at least min and at most max. Either may be None.")
def _clip(ctx: BuildContext, x: Value, low: Value | None, high: Value | None) -> Value:
    x = call(ctx, "max", x, low) if low else numbers(x, "the operand of clip")
    return call(ctx, "min", x, high) if high else x


@operator("arithmetic", "sign a", "-1, 0 or 1, in the operand's type; NaN for NaN.")
def _sign(ctx: BuildContext, a: Value) -> Value:
    op, scalar = partial(call, ctx), scalar_of(numbers(a, "the operand of sign"))
    if not scalar.is_float:
        return op("min", a, 1) if scalar.family == "unsigned" else op("clamp", a, -1, 1)
    return op("where", op("gt", a, 0), 1, op("where", op("lt", a, 0), -1, op("abs", a)))


@operator("arithmetic", "square a", "a * a.")
def _square(ctx: BuildContext, a: Value) -> Value:
    return call(ctx, "mul", a, a)


@operator("arithmetic", "relu a", "max(a, 0).")
def _relu(ctx: BuildContext, a: Value) -> Value:
    return call(ctx, "max", a, 0)


def _compared_with_infinity(relation: str, ctx: BuildContext, a: Value) -> Value:
    if scalar_of(numbers(a, "the operand")).is_float:
        return call(ctx, relation, call(ctx, "abs", a), math.inf)
    return call(ctx, "ne" if relation == "eq" else "eq", a, a)


operator("comparison", "isinf a", "Whether a is inf or -inf.")(partial(_compared_with_infinity, "eq"))
operator("comparison", "isfinite a", "Whether a is neither infinite nor NaN.")(partial(_compared_with_infinity, "lt"))


@operator("casts", "astype x type", "Converts to a type that is given as f16, np.float16, 'f16' or y.dtype.")
def _astype(ctx: BuildContext, x: Value, type: Value) -> Value:
    return call(ctx, scalar_type(type).name, x)


@operator("casts", "promote x", "A half float as f32, so that the literals it meets are not rounded. All else stays.")
def _promote(ctx: BuildContext, x: Value) -> Value:
    return call(ctx, x.dtype.working.name, x) if isinstance(x, Node) and x.dtype is not x.dtype.working else x


@operator(
    "casts",
    "demote x like...",
    "Undoes promote: x with the half type of the first of `like` that is not a literal, if it has one. It is rounded "
    "only when it is cast or stored.",
)
def _demote(ctx: BuildContext, x: Value, *like: Value) -> Value:
    scalar = next((each.dtype for each in like if isinstance(each, Node)), None)
    if not isinstance(x, Node) or scalar is None or not scalar.is_half or scalar.working is not x.dtype:
        return x
    return map_elements(ctx.b, x, lambda element: ctx.b.unrounded(element, scalar))


@operator("casts", "stop_gradient x", "x, marked as a value through which no gradient flows.")
def _stop_gradient(ctx: BuildContext, x: Value) -> Value:
    def marked(leaf: Value) -> Value:
        return ctx.mark("copy", leaf, "stop_gradient") if isinstance(leaf, Node) else leaf

    return map_leaves(data(x, "the operand of stop_gradient"), marked)


def _maths(signature: str, help: str, body: Callable[..., Value]) -> None:
    """A function of floats. `body(op, *args)` works on half floats in f32."""
    name = signature.split()[0]

    @operator("maths", signature, help)
    def build(ctx: BuildContext, *args: Value) -> Value:
        common_scalar(args, f"the operands of {name}")
        for arg in args:
            if isinstance(arg, Node):
                check_domain(name, FLOATS, [arg])
        floats = (_promote(ctx, arg) if isinstance(arg, Node) else call(ctx, "mul", arg, 1.0) for arg in args)
        return _demote(ctx, body(partial(call, ctx), *floats), *args)


def _half_exp(op: Step, a: Value) -> Value:
    """exp(abs(a)) / 2, which is finite a little further than exp is."""
    root = op("exp", op("mul", op("abs", a), 0.5))
    return op("mul", op("mul", root, 0.5), root)


def _sinh(op: Step, a: Value) -> Value:
    small = op("clamp", a, -20, 20)
    near = op("mul", op("sub", op("expm1", small), op("expm1", op("neg", small))), 0.5)
    return op("where", op("lt", op("abs", a), 20), near, op("mul", op("sign", a), _half_exp(op, a)))


def _cosh(op: Step, a: Value) -> Value:
    return op("add", _half_exp(op, a), op("truediv", 0.25, _half_exp(op, a)))


def _other_side(op: Step, a: Value) -> Value:
    return op("sqrt", op("mul", op("sub", 1, a), op("add", 1, a)))


def _hypot(op: Step, a: Value, b: Value) -> Value:
    long, short = (op(pick, op("abs", a), op("abs", b)) for pick in ("max", "min"))
    ratio = op("truediv", short, op("where", op("eq", long, 0), 1, long))
    length = op("mul", long, op("sqrt", op("fma", ratio, ratio, 1)))
    return op("where", op("or", op("isinf", a), op("isinf", b)), math.inf, length)


def _logaddexp(op: Step, a: Value, b: Value) -> Value:
    gap = op("where", op("eq", a, b), 0, op("abs", op("sub", a, b)))  # equal infinities are 0 apart
    return op("add", op("max", a, b), op("log1p", op("exp", op("neg", gap))))


def _arctanh(op: Step, a: Value) -> Value:
    return op("mul", op("sub", op("log1p", a), op("log1p", op("neg", a))), 0.5)


_maths("log10 a", "The logarithm to base 10.", lambda op, a: op("mul", op("log2", a), math.log10(2)))
_maths("reciprocal a", "1 / a.", lambda op, a: op("truediv", 1, a))
_maths("trunc a", "Rounds towards 0.", lambda op, a: op("where", op("lt", a, 0), op("ceil", a), op("floor", a)))
_maths("arcsin a", "The inverse of sin.", lambda op, a: op("atan2", a, _other_side(op, a)))
_maths("arccos a", "The inverse of cos.", lambda op, a: op("atan2", _other_side(op, a), a))
_maths("arctan a", "The inverse of tan.", lambda op, a: op("atan2", a, 1))
_maths("sinh a", "The hyperbolic sine.", _sinh)
_maths("cosh a", "The hyperbolic cosine.", _cosh)
_maths("arctanh a", "The inverse of tanh.", _arctanh)
_maths("hypot a b", "sqrt(a * a + b * b), without overflow on the way.", _hypot)
_maths("logaddexp a b", "log(exp(a) + exp(b)), without overflow on the way.", _logaddexp)


def _copysign(op: Step, a: Value, b: Value) -> Value:
    is_negative = op("lt", op("bitcast", b, f"i{scalar_of(numbers(b, 'the operand')).bits}"), 0)
    return op("where", is_negative, op("neg", op("abs", a)), op("abs", a))


def _logarithm_if_large(op: Step, a: Value, small: Callable[[Value], Value]) -> Value:
    """arcsinh and arccosh are log(2 a) long before a * a overflows."""
    return op("where", op("gt", a, 1e9), op("add", op("log", op("max", a, 1)), math.log(2)), small(op("min", a, 1e9)))


def _arcsinh(op: Step, a: Value) -> Value:
    def small(a: Value) -> Value:
        square = op("mul", a, a)
        return op("log1p", op("add", a, op("truediv", square, op("add", 1, op("sqrt", op("add", square, 1))))))

    def signed(value: Value) -> Value:  # unlike abs, this has a gradient at 0
        return op("where", op("lt", a, 0), op("neg", value), value)

    return signed(_logarithm_if_large(op, signed(a), small))


def _arccosh(op: Step, a: Value) -> Value:
    def small(a: Value) -> Value:
        above = op("sub", a, 1)
        return op("log1p", op("add", above, op("mul", op("sqrt", above), op("sqrt", op("add", a, 1)))))

    return _logarithm_if_large(op, a, small)


_maths("copysign a b", "The magnitude of a, with the sign of b.", _copysign)
_maths("arcsinh a", "The inverse of sinh.", _arcsinh)
_maths("arccosh a", "The inverse of cosh.", _arccosh)


@operator("maths", "around a decimals=0", "Rounds to that many decimal places, as NumPy's round does.")
def _around(ctx: BuildContext, a: Value, decimals: Value | None) -> Value:
    op, places = partial(call, ctx), whole_number(decimals or Literal(0), "decimals")
    if not places or (places > 0 and not scalar_of(numbers(a, "the operand")).is_float):
        return op("round", a)
    if abs(places) > 30:
        raise Refusal("decimals must be from -30 to 30")
    first, second = ("mul", "truediv")[:: 1 if places > 0 else -1]
    scale = 10.0 ** abs(places)
    return _demote(ctx, op(second, op("round", op(first, _promote(ctx, a), scale)), scale), a)


@operator(
    "arithmetic",
    "nan_to_num x nan=0 posinf? neginf?",
    "x with those numbers in place of NaN and the infinities: by default 0, and the type's largest and least.",
)
def _nan_to_num(ctx: BuildContext, x: Value, nan: Value | None, high: Value | None, low: Value | None) -> Value:
    op, format = partial(call, ctx), scalar_of(numbers(x, "the operand of nan_to_num")).format
    if format is None:
        return x
    finite = op("where", op("eq", x, math.inf), high or format.largest, x)
    finite = op("where", op("eq", x, -math.inf), low or -format.largest, finite)
    return op("where", op("isnan", x), nan or 0, finite)


@operator(
    "casts",
    "limits type",
    "NumPy's finfo and iinfo: a record of the literals min and max, and for a float type eps and tiny too.",
)
def _limits(ctx: BuildContext, type: Value) -> Value:
    scalar = scalar_type(type)
    found: dict[str, float] = {"min": scalar.lowest, "max": scalar.highest}
    if format := scalar.format:
        found = {"min": -format.largest, "max": format.largest, "eps": 2.0**-format.fraction_bits}
        found["tiny"] = 2.0**format.least_exponent
    return struct(list(map(Literal, found.values())), list(found))


@operator(
    "folds",
    "vector_norm x ord? axis? keepdims=False",
    "np.linalg.norm: the root of the sum of squares along an axis, a tuple of them, or all. Along one axis, ord may be "
    "1 for the sum of magnitudes, or inf for the largest.",
)
def _vector_norm(ctx: BuildContext, x: Value, ord: Value | None, axis: Value | None, keepdims: Value | None) -> Value:
    op, rank = partial(call, ctx), len(numbers(x, "the operand of norm").shape)
    wide, along = _promote(ctx, x), (axis or NONE, keepdims or NONE)
    order = 2 if ord is None else ord.value if isinstance(ord, Literal) else None
    if order not in (1, 2, math.inf) or (ord and len(axis_numbers(ctx, axis, rank)) != 1):
        raise Refusal("ord must be 1, 2 or inf, and is for a norm along one axis", "Matrix norms are not supported.")
    if order == 2:
        return _demote(ctx, op("sqrt", op("sum", op("square", wide), *along)), x)
    return op("sum" if order == 1 else "amax", op("abs", x), *along)


alias("minimum", "min")
alias("maximum", "max")
