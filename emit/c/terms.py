"""Expressions that know their C type, and the conversions between those types."""

import math
import struct
from dataclasses import dataclass

from ikun.emit.c.dialect import Dialect
from ikun.emit.c.helpers import Helpers, unsigned
from ikun.emit.c.printer import Printer
from ikun.emit.c.tree import Binary, Call, Cast, Conditional, Expr, Literal, Unary, Var
from ikun.lowering.kernel.ir import INDEX, SMALL
from ikun.model.ir.scalars import BF16, BOOL, F32, F64, I8, I32, I64, U8, U32, Number, Scalar


@dataclass(slots=True)
class Term:
    """The value is always right; `held` may be another type than the IR's, where C converts by itself."""

    expr: Expr
    held: Scalar
    number: Number | None = None
    unwrapped: "Term | None" = None  # equal but for the bits that wrapping drops, so arithmetic can go on from it
    opposite: Expr | None = None  # of a truth value, where that needs no `!`


def float_digits(number: float, dtype: Scalar) -> str:
    """The fewest digits that a compiler reads as that finite value."""
    if dtype is F64:
        return repr(number)
    wanted = struct.pack("f", number)
    exact = struct.unpack("f", wanted)[0]
    for digits in range(1, 9):
        short = float(f"{exact:.{digits}g}")
        # The neighbours too, since Python rounds the digits twice and a compiler once.
        near = (short, math.nextafter(short, 0), math.nextafter(short, 2 * short))
        if abs(short) < _F32_OVERFLOW and all(struct.pack("f", each) == wanted for each in near):
            return f"{short!r}f".replace("e-0", "e-")
    return f"{float(f'{exact:.9g}')!r}f"


_F32_OVERFLOW = 2.0**128 - 2.0**103


class Terms:
    """Makes the terms of one kernel, whose entry points have those index types."""

    def __init__(self, dialect: Dialect, helpers: Helpers, indices: list[Scalar]) -> None:
        self.dialect, self.helpers, self.indices = dialect, helpers, indices
        self.show = Printer(dialect).show
        self.index = indices[0] if len(indices) == 1 else INDEX

    def c_type(self, dtype: Scalar) -> Scalar:
        return self.index if dtype is INDEX else I32 if dtype is SMALL else dtype

    def spell(self, dtype: Scalar) -> str:
        dtype = self.c_type(dtype)
        return "Index" if dtype is INDEX else self.dialect.types[dtype.name]

    def literal(self, number: Number, dtype: Scalar) -> Term:
        if dtype is BOOL:
            return Term(Literal("true" if number else "false"), BOOL, bool(number))
        if not dtype.is_float:
            return self._integer(int(number), I32 if abs(number) <= I32.highest else I64 if dtype is INDEX else dtype)
        if dtype.is_fp8:
            from ikun.model.ir.primitives import fold  # NumPy is slow to import, and few sources need it

            return Term(Cast(self.spell(dtype), Literal(f"{fold('bitcast', [(number, dtype)], U8):#04x}")), dtype)
        if dtype.is_half:
            return self.cast(self.literal(number, F32), F32, dtype)
        size = abs(float(number))
        finite = size < (_F32_OVERFLOW if dtype is F32 else math.inf)
        expr = Literal(float_digits(size, dtype)) if finite else Var("NAN" if size != size else "INFINITY")
        negative = size == size and math.copysign(1, number) < 0
        return Term(Unary("-", expr) if negative else expr, dtype if finite else F32, number)

    def _integer(self, number: int, dtype: Scalar) -> Term:
        dtype = self.c_type(dtype)
        if number == dtype.lowest < 0:
            return Term(Binary("-", self._integer(number + 1, dtype).expr, Literal("1")), dtype, number)
        size = abs(number)
        is_pattern = size > 0xFFFF and size % 1000 and (dtype.family == "unsigned" or (size + 1) & size == 0)
        suffix = self.dialect.long_suffix * (dtype.bytes == 8)
        if dtype.family == "unsigned":
            suffix = f"U{suffix}" if suffix else "u"
        expr = Literal(f"{size:#x}{suffix}" if is_pattern else f"{size}{suffix}")
        return Term(Unary("-", expr) if number < 0 else expr, dtype, number)

    def exact(self, term: Term, dtype: Scalar) -> Term:
        """`term` with just that C type, by C's own conversion."""
        dtype = self.c_type(dtype)
        if term.held is dtype:
            return term
        if type(term.number) is int and dtype.is_integer and dtype.bytes >= 4 and dtype is not INDEX:
            return self._integer((term.number - dtype.lowest) % (1 << dtype.bits) + dtype.lowest, dtype)
        return Term(Cast(self.spell(dtype), term.expr), dtype)

    def operands(self, terms: list[Term], dtype: Scalar) -> list[Expr]:
        """Operands on which a C operator works in `dtype`, or in `int` for a narrower type."""
        dtype = self.c_type(dtype)
        if dtype.bytes >= 4 and all(term.held is not dtype for term in terms):
            chosen = next((at for at, term in enumerate(terms) if term.number is None), 0)
            terms = [self.exact(term, dtype) if at == chosen else term for at, term in enumerate(terms)]
        return [term.expr for term in terms]

    def overloads(self, dtype: Scalar) -> list[Scalar]:
        """The types that a helper must be defined for, to take a C value of that type in every entry point."""
        return self.indices if dtype is INDEX else [dtype]

    def call(self, name: str, dtype: Scalar, *terms: Term, result: Scalar | None = None, **given: str) -> Term:
        """The built-in or helper function `name`, on operands of type `dtype`."""
        dtype = self.c_type(dtype)
        function, *_ = [self.helpers.function(name, each, **given) for each in self.overloads(dtype)]
        return Term(Call(function, tuple(self.exact(term, dtype).expr for term in terms)), result or dtype)

    def choice(self, condition: Term, then: Term, otherwise: Term, dtype: Scalar) -> Term:
        if dtype is BOOL and (then.number is not None or otherwise.number is not None):
            if otherwise.number is not None:
                first = self.negation(condition) if otherwise.number else condition
                if then.number == (not otherwise.number):
                    return first
                return Term(Binary("||" if otherwise.number else "&&", first.expr, then.expr), BOOL)
            first = condition if then.number else self.negation(condition)
            return Term(Binary("||" if then.number else "&&", first.expr, otherwise.expr), BOOL)
        if isinstance(condition.expr, Unary) and condition.expr.operator == "!":
            condition, then, otherwise = Term(condition.expr.operand, BOOL), otherwise, then
        if then.held is otherwise.held:
            return Term(Conditional(condition.expr, then.expr, otherwise.expr), then.held)
        held = I32 if dtype.is_integer and dtype.bytes < 4 else self.c_type(dtype)
        return Term(Conditional(condition.expr, *self.operands([then, otherwise], dtype)), held)

    @staticmethod
    def negation(term: Term) -> Term:
        expr = term.expr
        return Term(term.opposite or Unary("!", expr), BOOL, opposite=expr)

    def cast(self, term: Term, source: Scalar, target: Scalar) -> Term:
        if source is target or (target is INDEX and term.held.is_integer and (term.held is I32 or term.held.bytes < 4)):
            return term
        if source.is_half or source.is_fp8:
            return self.cast(self.call(f"{source}_to_float", source, term, result=F32), F32, target)
        if target is BOOL:
            return Term(Binary("!=", term.expr, self.literal(0, source).expr), BOOL)
        if target.is_half or target.is_fp8:
            # An f32 on the way would round twice, unless it keeps a trace of what it drops.
            if source is F64 or (target is BF16 and source.is_integer and source.bytes >= 4):
                term = self.call("odd_float", I64 if source is INDEX else source, term, result=F32)
            return self.call(f"float_to_{target}", F32, self.exact(term, F32), result=target)
        if source.is_float and target.is_integer:
            return self._saturated(term, source, I64 if target is INDEX else self.c_type(target))
        if target.is_float and type(term.number) is int and abs(term.number) < 1 << 24:
            return self.literal(float(term.number), target)
        if target.is_float or source is BOOL:
            return self.exact(term, target)
        if target.bytes <= source.bytes and source is not INDEX and term.unwrapped:
            term = term.unwrapped
        converted = self.exact(term, target)
        if target is I32 and term.held.bytes == 8 and term.number is None:
            return Term(converted.expr, I32, unwrapped=self.exact(term, U32))
        widens = term.held.bytes <= target.bytes and target is not INDEX and converted is not term
        return Term(converted.expr, converted.held, converted.number, term) if widens else converted

    def _saturated(self, term: Term, source: Scalar, target: Scalar) -> Term:
        if target.bytes < 4:
            whole = self._saturated(Term(Var("x"), source), source, I32)
            above = self.call("max", I32, whole, self.literal(target.lowest, I32))
            within = self.show(self.call("min", I32, above, self.literal(target.highest, I32)).expr)
            given = {"NAME": f"float_to_{target}", "TO": self.spell(target), "WITHIN": within}
            return self.call("saturate_narrow", source, term, result=target, **given)
        limits = {"LOWEST": target.lowest, "HIGHEST": target.highest}
        given = {key: self.show(self._integer(limit, target).expr) for key, limit in limits.items()}
        given |= {"BELOW": _power(target.lowest, source), "ABOVE": _power(target.highest + 1, source)}
        return self.call(
            "saturate", source, term, result=target, NAME=f"float_to_{target}", TO=self.spell(target), **given
        )

    def bitcast(self, term: Term, source: Scalar, target: Scalar) -> Term:
        if source.is_fp8 or target.is_fp8:  # C holds them as their bits
            return Term(term.expr if I8 not in (source, target) else Cast(self.spell(target), term.expr), target)
        if source is target or not (source.is_float or target.is_float):
            return self.cast(term, source, target)
        if function := self.dialect.bits_function(source, target):
            return Term(Call(function, (self.exact(term, source).expr,)), target)
        between = I64 if source.bytes == 8 else unsigned(source)
        return self.bitcast(self.bitcast(term, source, between), between, target)


def _power(number: int, dtype: Scalar) -> str:
    return f"{number}.0{'f' * (dtype is F32)}"
