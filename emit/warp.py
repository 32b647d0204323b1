"""Operations across the lanes of a warp, and across a block."""

from ikun.emit.helpers import FOLD_NAMES
from ikun.emit.primitives import primitive
from ikun.emit.terms import Term, Terms
from ikun.emit.tree import Call, Geometry, Var, WarpPrimitive
from ikun.lowering.kernel.ir import INDEX
from ikun.model.ir.scalars import I32, I64, Scalar


def shuffle(terms: Terms, kind: str, term: Term, lane: Term, dtype: Scalar) -> Term:
    dtype = terms.c_type(dtype)
    in_words = dtype.bytes == 8 and terms.dialect.shuffles_words
    carried = I32 if dtype.bytes < 4 else I64 if in_words and dtype is INDEX else dtype
    expr = terms.exact(term, carried).expr
    expr = WarpPrimitive(kind, (Call("as_type<uint2>", (expr,)) if in_words else expr, lane.expr))
    if in_words:
        expr = Call(f"as_type<{terms.spell(carried)}>", (expr,))
    return terms.exact(Term(expr, carried), dtype)


def fold(terms: Terms, monoid: str, args: list[Term], dtype: Scalar) -> Term:
    """`fold_lanes`, or with a third operand `fold_block`."""
    dtype, dialect = terms.c_type(dtype), terms.dialect
    value, *rest = args
    arguments = [terms.exact(value, dtype).expr, *(arg.expr for arg in rest)]
    position = Geometry("thread_index", 0)
    for each in terms.indices if dtype is INDEX else [dtype]:
        own, other = Term(Var("value"), each), Term(Var("other"), each)
        given = {"COMBINED": terms.show(primitive(terms, monoid, [own, other], [each, each], each).expr)}
        shuffled = terms.show(shuffle(terms, "shuffle_xor", own, Term(Var("step"), I32), each).expr)
        definition = f"warp_fold_{monoid}" if terms.helpers.defines(f"warp_fold_{monoid}", each) else "warp_fold"
        function = terms.helpers.function(definition, each, NAME=f"warp_{FOLD_NAMES[monoid]}", OTHER=shuffled, **given)
        if len(args) == 3:
            given |= {"WARP": function, "SPACE": dialect.spaces["shared"], "BARRIER": dialect.barriers["barrier"]}
            given |= {"TID": "tid", "MORE": ", int tid"} if dialect.slots else {"TID": terms.show(position), "MORE": ""}
            function = terms.helpers.function("block_fold", each, NAME=f"block_{FOLD_NAMES[monoid]}", **given)
    return Term(Call(function, (*arguments, *[position] * (len(args) == 3 and dialect.slots))), dtype)
