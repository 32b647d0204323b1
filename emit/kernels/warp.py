"""Operations across the lanes of a warp, and across a block."""

from ikun.emit.c.helpers import FOLD_NAMES
from ikun.emit.c.terms import Term, Terms
from ikun.emit.c.tree import Call, Geometry, Var, WarpPrimitive
from ikun.emit.kernels.primitives import primitive
from ikun.model.ir.monoids import neutral_value
from ikun.model.ir.scalars import I32, Scalar


def shuffle(terms: Terms, kind: str, term: Term, lane: Term, dtype: Scalar) -> Term:
    dtype = terms.c_type(dtype)
    if dtype.bytes == 8 and terms.dialect.shuffles_words:
        given = {"NAME": kind, "NATIVE": terms.dialect.warp[kind].partition("(")[0]}
        function, *_ = [terms.helpers.function("shuffle", each, **given) for each in terms.overloads(dtype)]
        return Term(Call(function, (terms.exact(term, dtype).expr, lane.expr)), dtype)
    carried = I32 if dtype.bytes < 4 else dtype
    return terms.exact(Term(WarpPrimitive(kind, (terms.exact(term, carried).expr, lane.expr)), carried), dtype)


def fold(terms: Terms, monoid: str, args: list[Term], dtype: Scalar) -> Term:
    """`fold_lanes`, or with a third operand `fold_block`."""
    dtype = terms.c_type(dtype)
    define = _block_fold if len(args) == 3 else _warp_fold
    function, *_ = [define(terms, monoid, each) for each in terms.overloads(dtype)]
    position = [Geometry("thread_index", 0)] * (len(args) == 3 and terms.dialect.slots)
    return Term(Call(function, (terms.exact(args[0], dtype).expr, *(arg.expr for arg in args[1:]), *position)), dtype)


def _warp_fold(terms: Terms, monoid: str, dtype: Scalar) -> str:
    own = Term(Var("value"), dtype)
    other = shuffle(terms, "shuffle_xor", own, Term(Var("step"), I32), dtype)
    return terms.helpers.function(
        f"warp_fold_{monoid}" if terms.helpers.defines(f"warp_fold_{monoid}", dtype) else "warp_fold",
        dtype,
        NAME=f"warp_{FOLD_NAMES[monoid]}",
        # The shuffle comes first, so that `&&` and `||` cannot skip it.
        COMBINED=terms.show(primitive(terms, monoid, [other, own], [dtype, dtype], dtype).expr),
    )


def _block_fold(terms: Terms, monoid: str, dtype: Scalar) -> str:
    dialect = terms.dialect
    neutral = terms.literal(-0.0 if monoid == "add" else neutral_value(monoid, dtype), dtype)
    return terms.helpers.function(
        "block_fold",
        dtype,
        NAME=f"block_{FOLD_NAMES[monoid]}",
        WARP=_warp_fold(terms, monoid, dtype),
        NEUTRAL=terms.show(terms.exact(neutral, dtype).expr),
        SPACE=dialect.spaces["shared"],
        BARRIER=dialect.barriers["barrier"],
        TID="tid" if dialect.slots else terms.show(Geometry("thread_index", 0)),
        MORE=", int tid" * dialect.slots,
    )
