"""The language's scalar operations in C, where overflow, promotion and rounding mean other things."""

from ikun.emit.c.helpers import unsigned
from ikun.emit.c.terms import Term, Terms
from ikun.emit.c.tree import Binary, Cast, Unary
from ikun.lowering.kernel.ir import INDEX, SMALL
from ikun.model.ir.scalars import BOOL, I32, I64, U32, U64, Scalar

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITE = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_RING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
_CLOSED = {"bit_and": "&", "bit_or": "|", "bit_xor": "^", "quotient": "/", "remainder": "%", "shr": ">>"}
_FLOAT = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "div": "/"}
_LOGIC = dict.fromkeys(["and", "min", "mul"], "&&") | dict.fromkeys(["or", "max", "add"], "||")
_HELPERS = {"floordiv": "floor_div", "mod": "floor_mod", "shl": "shift_left", "shr": "shift_right"}


def primitive(terms: Terms, name: str, args: list[Term], types: list[Scalar], result: Scalar) -> Term:
    """`name` on `args`, which have those types in the IR."""
    if name in ("cast", "bitcast"):
        return (terms.cast if name == "cast" else terms.bitcast)(args[0], types[0], result)
    if name == "select":
        return terms.choice(args[0], args[1], args[2], result)
    if name in _COMPARISONS:
        return _comparison(_COMPARISONS[name], args[0], args[1], types[0])
    if name == "isnan":
        return terms.call(name, types[0], *args, result=BOOL) if types[0].is_float else terms.literal(False, BOOL)
    if result is BOOL:
        if name in _LOGIC:
            return _logic(_LOGIC[name], args[0], args[1])
        return terms.negation(args[0]) if name == "not" else args[0]
    return (_float if result.is_float else _integer)(terms, name, args, result)


def _logic(operator: str, left: Term, right: Term) -> Term:
    opposite = None
    if left.opposite and right.opposite:
        opposite = Binary("||" if operator == "&&" else "&&", left.opposite, right.opposite)
    return Term(Binary(operator, left.expr, right.expr), BOOL, opposite=opposite)


def _comparison(operator: str, left: Term, right: Term, dtype: Scalar) -> Term:
    if left.number is not None and right.number is None:
        operator, left, right = _MIRRORED.get(operator, operator), right, left
    ordered = not dtype.is_float or operator in ("==", "!=")
    opposite = Binary(_OPPOSITE[operator], left.expr, right.expr) if ordered else None
    return Term(Binary(operator, left.expr, right.expr), BOOL, opposite=opposite)


def _binary(terms: Terms, operator: str, left: Term, right: Term, dtype: Scalar) -> Term:
    """A C operator that works in `dtype`, or in `int` for a narrower one."""
    if operator == "+" and left.number is not None and right.number is None and not dtype.is_float:
        left, right = right, left
    if operator in "+-" and right.number is not None and isinstance(right.expr, Unary):
        operator, right = "+" if operator == "-" else "-", Term(right.expr.operand, right.held, -right.number)
    if operator in ("<<", ">>"):
        operands = [*terms.operands([left], dtype), right.expr]
    else:
        operands = terms.operands([left, right], dtype)
    return Term(Binary(operator, *operands), terms.c_type(dtype) if dtype.bytes >= 4 else I32)


def _float(terms: Terms, name: str, args: list[Term], dtype: Scalar) -> Term:
    if name in _FLOAT:
        return _binary(terms, _FLOAT[name], args[0], args[1], dtype)
    if name == "neg":
        return Term(Unary("-", args[0].expr), args[0].held)
    if name in ("min", "max"):
        bounds = [arg for arg in args if arg.number is not None and arg.number == arg.number]
        if bounds:  # one comparison, where the bound is known not to be NaN
            other = args[0] if args[1] is bounds[-1] else args[1]
            return terms.call("at_most" if name == "min" else "at_least", dtype, other, bounds[-1])
        return terms.call(f"{name}_nan", dtype, *args)
    return terms.call(_HELPERS.get(name, name), dtype, *args)


def _integer(terms: Terms, name: str, args: list[Term], dtype: Scalar) -> Term:
    first, last = args[0], args[-1]
    plain = dtype is INDEX or dtype is SMALL
    if name == "fma":
        return _integer(terms, "add", [_integer(terms, "mul", args[:2], dtype), last], dtype)
    if name in ("shl", "shr") and not plain and not (last.number is not None and 0 <= last.number < dtype.bits):
        return _promoted(terms, _HELPERS[name], args, dtype)
    if name in ("quotient", "remainder") and dtype is U32 and last.number is None and terms.dialect.careful_division:
        name = "floordiv" if name == "quotient" else "mod"
    if name in ("div", "floordiv", "mod"):
        truncates = dtype.family == "unsigned" or (name == "div" and not terms.dialect.careful_division)
        if truncates and last.number is not None and last.number > 0:
            return _binary(terms, "%" if name == "mod" else "/", first, last, dtype)
        return _promoted(terms, "divide" if name == "div" else _HELPERS[name], args, dtype)
    if name in _CLOSED:
        narrower = plain and first.held is I32 and last.held is I32
        return _binary(terms, _CLOSED[name], first, last, I32 if narrower else dtype)
    if name in _RING or name in ("neg", "bit_not"):
        return _ring(terms, name, args, dtype) if plain or dtype in (U32, U64) else _wrapped(terms, name, args, dtype)
    if name in ("min", "max"):
        return terms.call(name, dtype if dtype.bytes >= 4 or first.held is last.held is dtype else I32, *args)
    if name == "popcount":
        bits = terms.cast(first, dtype, unsigned(dtype))
        counted = terms.call(name, U64 if dtype.bytes == 8 else U32, bits)
        return Term(Cast(terms.spell(dtype), counted.expr), terms.c_type(dtype))
    if name == "mulhi" and dtype.bytes < 4:
        product = _binary(terms, "*", _as_int(first), _as_int(last), U32 if dtype.family == "unsigned" else I32)
        return terms.exact(_binary(terms, ">>", product, terms.literal(dtype.bits, I32), product.held), dtype)
    if name == "mulhi":
        return terms.call(name, I64 if dtype is INDEX else dtype, *args)
    if name == "abs" and dtype.family == "unsigned":
        return first
    return _promoted(terms, f"wrapping_{name}", args, dtype) if name in ("abs", "pow") else first


def _as_int(term: Term) -> Term:
    """A narrow integer as the `int` that C makes of it unasked."""
    return Term(term.expr, I32, term.number) if term.held.bytes < 4 else term


def _promoted(terms: Terms, helper: str, args: list[Term], dtype: Scalar) -> Term:
    if dtype.bytes >= 4:
        return terms.call(helper, dtype, *args)
    return terms.exact(terms.call(helper, I32, *map(_as_int, args)), dtype)


def _ring(terms: Terms, name: str, args: list[Term], dtype: Scalar) -> Term:
    if name in _RING:
        return _binary(terms, _RING[name], args[0], args[1], dtype)
    operand = terms.operands(args, dtype)[0]
    return Term(Unary("-" if name == "neg" else "~", operand), terms.c_type(dtype) if dtype.bytes >= 4 else I32)


def _wrapped(terms: Terms, name: str, args: list[Term], dtype: Scalar) -> Term:
    """Signed overflow is undefined in C, so a run of such operations works in unsigned and converts once."""
    if name == "bit_not" and dtype.family == "signed":
        return _ring(terms, name, args, dtype)
    bare = [arg if name == "shl" and at else arg.unwrapped or arg for at, arg in enumerate(args)]
    if name in ("mul", "shl"):
        fits_int = (
            name == "mul" and dtype.bytes == 1 and all(arg.held.bytes == 1 or arg.number is not None for arg in bare)
        )
    else:  # a line holds too few terms for their sum to overflow
        fits_int = dtype.bytes < 4 and all(arg.held is not U32 for arg in bare)
    inner = _ring(terms, name, bare, dtype if fits_int else U64 if dtype.bytes == 8 else U32)
    return Term(Cast(terms.spell(dtype), inner.expr), dtype, unwrapped=inner)
