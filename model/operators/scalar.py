"""The operators that work element by element."""

import math
import operator as python
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from ikun.model.ir.node import COMPARISONS, Node
from ikun.model.ir.scalars import BOOL, F32, F64, SCALARS, U8, Number, Scalar
from ikun.model.language.build_context import BuildContext, CastOperand, Refusal, Respell, unfit
from ikun.model.language.types import MAX_RANK, scalar_named, tuple_names
from ikun.model.language.values import (
    NEVER,
    Function,
    Leaf,
    Literal,
    Struct,
    Text,
    Untyped,
    Value,
    describe,
    leaves,
    scalar_of,
)
from ikun.model.operators.checked import converted, primitive
from ikun.model.operators.choice import MAX_EXACT_ARMS, pick
from ikun.model.operators.literals import carry, meet, rounded, settle_leaf, typed
from ikun.model.operators.sizes import broadcast, elementwise
from ikun.model.operators.table import operator

MAX_LITERAL_BITS = 4096
SMALL_POWER = 16


class TypeDomain(NamedTuple):
    """The scalar types that an operator takes, and the one to suggest in place of another."""

    text: str
    families: tuple[str, ...]
    suggested: str = "i32"


NUMBERS = TypeDomain("numbers", ("signed", "unsigned", "float"))
FLOATS = TypeDomain("floats", ("float",), "f32")
INTEGERS = TypeDomain("integers", ("signed", "unsigned"))
BITS = TypeDomain("integers or bools", ("signed", "unsigned", "bool"))
BOOLS = TypeDomain("bools", ("bool",))
ANY = TypeDomain("scalars", ("signed", "unsigned", "float", "bool"))

_SAME_IN_FLOATS = {"add", "sub", "mul", "neg", "abs", "min", "max", "clamp", "fma"}


def _refuse_fp8(name: str, operand: Node, place: int) -> NoReturn:
    message = f"{name} is given {describe(operand)}, but 8-bit floats are only for storage, casts and products"
    raise Refusal(message, "Cast it with f32().", CastOperand(place, "f32"))


def check_domain(name: str, domain: TypeDomain, operands: Sequence[Node]) -> None:
    scalar = operands[0].dtype
    if scalar.is_fp8:
        _refuse_fp8(name, operands[0], 0)
    if scalar.family in domain.families:
        return
    message = (
        f"{'/ (truediv)' if name == 'truediv' else name} needs {domain.text}, but is given {describe(operands[0])}"
    )
    if name == "truediv" and scalar.is_integer:
        mend = "On integers use // (floordiv), or cast both with f32()."
        raise Refusal(message, mend, Respell("name", "truediv", "floordiv"))
    if domain is BOOLS:
        raise Refusal(message, "Compare it, as in x != 0.")
    casts = [CastOperand(0, domain.suggested)] * (len(operands) == 1)
    raise Refusal(message, f"Cast it with {domain.suggested}().", *casts)


def _on_literals(ctx: BuildContext, args: Sequence[Value], again: Callable[..., Value]) -> Value | None:
    """Distributes an operator over Choices of literals, so that each outcome is computed exactly."""
    trees = _trees(args)
    if not trees or math.prod(tree.arms for tree in trees) > MAX_EXACT_ARMS:
        return None
    broadcast(ctx, args, "the operands")
    cond = trees[0].cond
    assert cond is not None
    arms = [arg.operands if isinstance(arg, Untyped) and arg.cond is cond else (arg, arg) for arg in args]
    outcomes = [again(ctx.trial(), *operands) for operands in zip(*arms)]
    # An outcome that is left to run time may stop the run, and a Choice on an array would evaluate it regardless.
    return pick(ctx, cond, *outcomes) if all(map(_is_known, outcomes)) else None


def _trees(args: Sequence[Value]) -> list[Untyped]:
    """The Choices of literals, if all else is a literal."""
    trees = [arg for arg in args if isinstance(arg, Untyped) and arg.cond is not None]
    return trees if all(arg in trees or isinstance(arg, Literal) for arg in args) else []


def _is_small(value: Value) -> bool:
    """Whether its outcomes are whole numbers so small that their sums and products are exact in `i32` and `f32`."""
    if isinstance(value, Untyped):
        return all(map(_is_small, value.operands))
    return isinstance(value, Literal) and type(value.value) is int and abs(value.value) < 128


def _is_known(outcome: Value) -> bool:
    if isinstance(outcome, Node):
        return not outcome.fallible
    return isinstance(outcome, Literal) or (isinstance(outcome, Untyped) and outcome.cond is not None)


def _folded(domain: TypeDomain, exact: Callable[..., Any] | None, numbers: list[Number]) -> Literal | None:
    """What Python makes of the operator; None where it raises, and the device's rules decide."""
    kinds = {type(number) for number in numbers}
    if exact is None or (bool in kinds and (len(kinds) > 1 or "bool" not in domain.families)):
        return None
    if (float in kinds and "float" not in domain.families) or (domain is BOOLS and kinds != {bool}):
        return None
    try:
        result = exact(*numbers)
        if isinstance(result, complex):
            return None
        if type(result) is int and (float in kinds or domain is FLOATS):
            result = float(result)
    except (ArithmeticError, ValueError):
        return None
    _check_bits(result.bit_length() if isinstance(result, int) else 0)
    return Literal(result)


def _check_bits(bits: float) -> None:
    if bits > MAX_LITERAL_BITS:
        raise Refusal(f"the literal would have more than the limit of {MAX_LITERAL_BITS} bits")


def _is_tuple_of_sizes(value: Value) -> bool:
    """`+` joins two of these, as in `x.shape[:-1] + (2, -1)`."""
    if not isinstance(value, Struct) or not value.is_tuple or len(value.items) > MAX_RANK:
        return False
    return all(isinstance(item, Leaf) and not item.shape and scalar_of(item).is_integer for item in value.items)


def _pointwise(
    group: str,
    signature: str,
    domain: TypeDomain,
    exact: Callable[..., Any] | None,
    help: str,
    body: Callable[..., Node] | None = None,
) -> None:
    """`exact` is its meaning on literals; `body` builds it on scalars, where that is more than one primitive."""
    name = signature.split()[0]
    gives_bool = name in COMPARISONS or name == "isnan"

    def on_nodes(ctx: BuildContext, nodes: list[Node]) -> Node:
        check_domain(name, domain, nodes)
        return elementwise(ctx, nodes, partial(body, ctx) if body else partial(primitive, ctx, name))

    @operator(group, signature, help)
    def build(ctx: BuildContext, *args: Value) -> Value:
        if name == "add" and (shapes := [arg for arg in args if _is_tuple_of_sizes(arg)])[1:]:
            items = tuple(item for shape in shapes for item in leaves(shape))
            return Struct(tuple_names(len(items)), items, is_tuple=True)
        # A count such as `(1 if a else 0) + (1 if b else 0)` is better left a sum than made a table.
        is_tally = name not in ("pow", "shl") and len(_trees(args)) > 1 and all(map(_is_small, args))
        if not isinstance(args[0], Node) and not is_tally:
            numbers = [arg.value for arg in args if isinstance(arg, Literal)]
            known = _folded(domain, exact, numbers) if len(numbers) == len(args) else _on_literals(ctx, args, build)
            if known is not None:
                return known
        what = f"the operands of {name}"
        if stored := [arg for arg in args if isinstance(arg, Node) and arg.dtype.is_fp8]:
            _refuse_fp8(name, stored[0], args.index(stored[0]))  # before it is told to meet the other's type
        if gives_bool:
            return on_nodes(ctx, meet(ctx, args, what))
        return carry(ctx, args, on_nodes, what, integral=name not in _SAME_IN_FLOATS, floating=domain is FLOATS)


def _exact_power(base: Number, exponent: Number) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1 and exponent > 0:
        _check_bits(min(exponent, MAX_LITERAL_BITS + 1) * math.log2(abs(base)))
    return base**exponent


def _exact_shift(value: int, count: int) -> int:
    _check_bits(count if value else 0)
    return value << count


def _exact_div(a: Number, b: Number) -> Number:
    if isinstance(a, float) or isinstance(b, float):
        return a / b
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _extreme(choose: Callable[..., Number]) -> Callable[[Number, Number], Number]:
    return lambda a, b: math.nan if a != a or b != b else choose(a, b)


def _whole(to_integer: Callable[[Any], int]) -> Callable[[Number], Number]:
    return lambda a: a if isinstance(a, int) else math.copysign(to_integer(a), a)


def _exact_popcount(a: int) -> int:
    if a < 0:
        raise ValueError("the count depends on the width")
    return a.bit_count()


def _power(ctx: BuildContext, base: Node, exponent: Node) -> Node:
    scalar, k = base.dtype, exponent.attr if exponent.op == "const" else math.inf
    if not abs(k) <= SMALL_POWER or k != int(k) or (k < 0 and not scalar.is_float):
        return primitive(ctx, "pow", base, exponent)
    one = ctx.b.const(1, scalar)
    result = base if k else one
    for _ in range(abs(int(k)) - 1):
        result = primitive(ctx, "mul", result, base)
    return primitive(ctx, "truediv", one, result) if k < 0 else result


def _fma(ctx: BuildContext, a: Node, b: Node, c: Node) -> Node:
    if a.dtype.is_float:
        return primitive(ctx, "fma", a, b, c)
    return primitive(ctx, "add", primitive(ctx, "mul", a, b), c)


def _clamp(ctx: BuildContext, x: Node, low: Node, high: Node) -> Node:
    return primitive(ctx, "min", primitive(ctx, "max", x, low), high)


def _ordered(name: str, ctx: BuildContext, a: Node, b: Node) -> Node:
    return ctx.b.prim(name, *(ctx.b.cast(side, U8) if side.dtype is BOOL else side for side in (a, b)))


def _on_floats(name: str, ctx: BuildContext, a: Node) -> Node:
    """An integer is already whole, and never NaN."""
    return primitive(ctx, name, a) if a.dtype.is_float else ctx.b.false if name == "isnan" else a


_min, _max = _extreme(min), _extreme(max)

# fmt: off
_pointwise("arithmetic", "add a b", NUMBERS, python.add, "a + b. Integers wrap at their own width. Shapes are joined.")
_pointwise("arithmetic", "sub a b", NUMBERS, python.sub, "a - b.")
_pointwise("arithmetic", "mul a b", NUMBERS, python.mul, "a * b.")
_pointwise("arithmetic", "truediv a b", FLOATS, python.truediv, "a / b, for floats.")
_pointwise("arithmetic", "div a b", NUMBERS, _exact_div, "Division that truncates on integers, as in C.")
_pointwise("arithmetic", "floordiv a b", NUMBERS, python.floordiv, "a // b: rounds down, for floats too.")
_pointwise("arithmetic", "mod a b", NUMBERS, python.mod, "a % b: the remainder, with the sign of b.")
_pointwise("arithmetic", "neg a", NUMBERS, python.neg, "-a.")
_pointwise("arithmetic", "abs a", NUMBERS, abs, "The absolute value.")
_pointwise("arithmetic", "min a b", ANY, _min, "The lesser of two; NaN if either is.")
_pointwise("arithmetic", "max a b", ANY, _max, "The greater of two; NaN if either is.")
_pointwise("arithmetic", "clamp x low high", NUMBERS, lambda x, low, high: _min(_max(x, low), high),
           "min(max(x, low), high).", _clamp)
_pointwise("arithmetic", "pow a b", NUMBERS, _exact_power,
           f"a ** b. A whole literal b of up to {SMALL_POWER} is repeated multiplication.", _power)
_pointwise("arithmetic", "fma a b c", NUMBERS, lambda a, b, c: a * b + c, "a * b + c, rounded once.", _fma)

_pointwise("comparison", "eq a b", ANY, python.eq, "a == b.")
_pointwise("comparison", "ne a b", ANY, python.ne, "a != b.")
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _pointwise("comparison", f"{_name} a b", ANY, getattr(python, _name), f"a {_sign} b.", partial(_ordered, _name))
_pointwise("comparison", "isnan a", NUMBERS, lambda a: a != a, "Whether a is NaN.", partial(_on_floats, "isnan"))
_pointwise("logic", "and a b", BOOLS, python.and_, "Both hold. It evaluates both; `and` in a Formula does not.")
_pointwise("logic", "or a b", BOOLS, python.or_, "Either holds. It evaluates both; `or` in a Formula does not.")
_pointwise("logic", "not a", BOOLS, python.not_, "a does not hold.")

_pointwise("bits", "bit_and a b", BITS, python.and_, "a & b.")
_pointwise("bits", "bit_or a b", BITS, python.or_, "a | b.")
_pointwise("bits", "bit_xor a b", BITS, python.xor, "a ^ b.")
_pointwise("bits", "bit_not a", BITS, lambda a: not a if isinstance(a, bool) else ~a, "~a.")
_pointwise("bits", "shl a count", INTEGERS, _exact_shift, "a << count; 0 if count is negative, or the width or more.")
_pointwise("bits", "shr a count", INTEGERS, python.rshift, "a >> count, keeping the sign of a signed type.")
_pointwise("bits", "popcount a", INTEGERS, _exact_popcount, "How many bits are set, in the operand's type.")
_pointwise("bits", "mulhi a b", INTEGERS, None, "The high half of the product at twice the width.")

for _name, _help in {
    "exp": "e to the power a.", "exp2": "2 to the power a.", "expm1": "exp(a) - 1, accurate near 0.",
    "log": "The natural logarithm.", "log2": "The logarithm to base 2.", "log1p": "log(1 + a), accurate near 0.",
    "sqrt": "The square root.", "sin": "The sine, in radians.", "cos": "The cosine, in radians.",
    "tan": "The tangent, in radians.", "tanh": "The hyperbolic tangent.", "erf": "The error function.",
}.items():
    _pointwise("maths", f"{_name} a", FLOATS, getattr(math, _name), _help)
_pointwise("maths", "rsqrt a", FLOATS, lambda a: 1 / math.sqrt(a), "1 / sqrt(a).")
_pointwise("maths", "sigmoid a", FLOATS, lambda a: 1 / (1 + math.exp(-a)), "1 / (1 + exp(-a)).")
_pointwise("maths", "atan2 y x", FLOATS, math.atan2, "The angle of the point (x, y), from -pi to pi.")
_pointwise("maths", "floor a", NUMBERS, _whole(math.floor), "Rounds down.", partial(_on_floats, "floor"))
_pointwise("maths", "ceil a", NUMBERS, _whole(math.ceil), "Rounds up.", partial(_on_floats, "ceil"))
_pointwise("maths", "round a", NUMBERS, _whole(round), "Rounds to the nearest; ties go to even.",
           partial(_on_floats, "round"))
# fmt: on


def _cast_literal(ctx: BuildContext, number: Number, target: Scalar) -> Node:
    result: Number
    if target.format:
        result = rounded(number, target)
        fits = not math.isinf(result) or (result == number and not target.is_fp8)
        if target.is_fp8 and not fits:
            result = math.copysign(target.format.largest, result)
    elif target is BOOL:
        result, fits = number != 0, True
    else:
        fits = target.lowest - 1 < number < target.highest + 1
        if isinstance(number, float):
            result = 0 if number != number else int(min(max(number, target.lowest), target.highest))
        else:
            result = (number - target.lowest) % (1 << target.bits) + target.lowest
    cause = f"overflow in a cast: the value does not fit {target}"
    return ctx.checked(ctx.b.const(fits or not ctx.safe, BOOL), ctx.b.const(result, target), cause)


def _cast(target: Scalar, ctx: BuildContext, value: Value) -> Value:
    if isinstance(value, Literal):
        return _cast_literal(ctx, value.value, target)
    if (spread := _on_literals(ctx, [value], partial(_cast, target))) is not None:
        return spread
    if value is NEVER:
        return typed(ctx, value, target)
    if not isinstance(value, Leaf):
        raise unfit(value, f"the operand of {target} must be a number or an array of numbers")
    scalar = scalar_of(value)
    node = typed(ctx, value, F64 if isinstance(value, Untyped) and scalar.is_float and target is F64 else scalar)
    if node.dtype is target is target.working:
        return node

    def convert(element: Node) -> Node:
        element = ctx.b.cast(element, F32) if element.dtype.is_fp8 else element
        return (_to_fp8 if target.is_fp8 else converted)(ctx, element, target)

    return elementwise(ctx, [node], convert)


def _to_fp8(ctx: BuildContext, value: Node, target: Scalar) -> Node:
    """A SafeContext stops where the cast saturates, which is from halfway to the next value that might have been."""
    b, result = ctx.b, ctx.b.cast(value, target)
    if not ctx.safe:
        return result
    assert target.format
    largest, wide = target.format.largest, F64 if value.dtype is F64 else F32
    halfway = largest + 2.0 ** (math.frexp(largest)[1] - target.format.fraction_bits - 2)
    beyond = "ge" if math.isinf(rounded(halfway, target)) else "gt"
    saturates = b.prim(beyond, b.prim("abs", b.cast(value, wide)), b.const(halfway, wide))
    return ctx.checked(b.prim("not", saturates), result, f"overflow in a cast: the value does not fit {target}")


for _scalar in SCALARS.values():
    _how = "An integer wraps; a float truncates and saturates, with NaN as 0."
    _how = "It rounds to even." if _scalar.is_float else "True unless x is 0." if _scalar is BOOL else _how
    if _scalar.format and _scalar.is_fp8:
        _how = f"It rounds to even, saturates at {_scalar.format.largest:g} and keeps NaN. Cast it back for arithmetic."
    operator("casts", f"{_scalar} x", f"Converts to {_scalar}. {_how}")(partial(_cast, _scalar))


@operator("casts", "tf32 x", "The f32 rounded to 10 bits of fraction, ties away from zero, as matrix units take it.")
def _tf32(ctx: BuildContext, value: Value) -> Value:
    if not isinstance(value, Leaf):
        raise unfit(value, "the operand of tf32 must be a number or an array of numbers")
    if isinstance(value, Node) and value.dtype is not F32:
        raise Refusal(f"tf32 needs f32, but is given {describe(value)}", "Cast it with f32().", CastOperand(0, "f32"))
    return elementwise(ctx, [typed(ctx, value, F32)], partial(primitive, ctx, "tf32"))


@operator("bits", "bitcast x type", 'The same bits as another type of the same width: bitcast(x, "u32").')
def _bitcast(ctx: BuildContext, value: Value, name: Value) -> Value:
    if not isinstance(name, Text | Function):
        raise unfit(name, 'the type must be a string, such as "u32"')
    written = name.value if isinstance(name, Text) else name.name
    target = scalar_named(written)
    if target is None or target is BOOL:
        raise Refusal(
            f"'{written or 'this function'}' is not a type to bitcast to", f"Use one of {' '.join(list(SCALARS)[1:])}."
        )
    if isinstance(value, Literal) and value.default is not BOOL:
        family = "f" if value.default.is_float else "i" if value.value < 0 else "u"
        value = typed(ctx, value, SCALARS.get(f"{family}{target.bits}", value.default))
    if not isinstance(value, Leaf):
        raise unfit(value, "the operand of bitcast must be a number or an array of numbers")
    node = settle_leaf(ctx, value)
    if node.dtype.bytes != target.bytes or node.dtype is BOOL:
        raise Refusal(f"bitcast needs types of one width, but is given {node.dtype} and {target}", "Cast it first.")
    return elementwise(ctx, [node], lambda element: ctx.b.bitcast(element, target))
