"""Sums of products: `@`, einsum, dot and their like. Each is the nest of Maps round a dot that one would draw."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from functools import partial, reduce

from ikun.model.ir.node import Node
from ikun.model.language.build_context import BuildContext, Refusal, unfit
from ikun.model.language.values import Text, Value, describe, shape_of
from ikun.model.operators.arguments import numbers
from ikun.model.operators.arrays import flattened
from ikun.model.operators.checked import primitive
from ikun.model.operators.elements import loop_vars, read
from ikun.model.operators.folds import WIDENS, multiplicand, summand, total_over
from ikun.model.operators.literals import carry, meet
from ikun.model.operators.scalar import TypeDomain, check_domain
from ikun.model.operators.sizes import agree, array_shape
from ikun.model.operators.table import call, operator

Labels = Sequence[Hashable]  # one for each axis; axes with one label run together
_UNSIGNED = TypeDomain("unsigned integers", ("unsigned",), "u32")
_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


def _contracted(
    ctx: BuildContext,
    operands: Sequence[tuple[Node, Labels]],
    result: Labels,
    what: str,
    exact: Collection[Hashable] = (),
) -> Node:
    """The sum of the operands' product over the labels that `result` lacks. A size of 1 stretches unless `exact`."""
    b, arrays, found = ctx.b, [array for array, _ in operands], dict[Hashable, list[Node]]()
    for array, labels in operands:
        for label, length in zip(labels, array.shape):
            stretches = length is b.one and label not in exact and labels.count(label) == 1
            found.setdefault(label, []).extend([] if stretches else [length])
    order = [*result, *(label for label in found if label not in result)]
    at = loop_vars(b, tuple(agree(ctx, found[label] or [b.one], what, arrays) for label in order), arrays)
    index = dict(zip(order, at))
    elements = [
        read(
            b,
            array,
            (index[k] if n is not b.one or index[k].extent is n else b.zero for k, n in zip(labels, array.shape)),
        )
        for array, labels in operands
    ]
    outer, inner = at[: len(result)], at[len(result) :]
    if len(elements) == 1 and not inner:
        return b.tabulate(outer, elements[0])
    term = reduce(
        partial(primitive, ctx, "mul"),
        (multiplicand(ctx, factor) if inner else summand(ctx, factor) for factor in elements),
    )
    return b.tabulate(outer, total_over(ctx, "add", inner, term))


def factors(ctx: BuildContext, operands: Sequence[Value]) -> Sequence[Value]:
    """8-bit floats, of either kind, are multiplied as f32."""
    if not all(operand.dtype.is_fp8 for operand in operands if isinstance(operand, Node)):
        return operands
    return [call(ctx, "f32", operand) if isinstance(operand, Node) else operand for operand in operands]


def _product(ctx: BuildContext, name: str, a: Value, b: Value, first: Labels, second: Labels, result: Labels) -> Value:
    what = f"the operands of {name}"
    return carry(
        ctx,
        factors(ctx, [a, b]),
        lambda ctx, nodes: _contracted(ctx, [*zip(nodes, (first, second))], result, what, ["k"]),
        what,
    )


def _batch(count: int) -> list[Hashable]:
    """Labels for leading axes, which line up from the right as in broadcasting."""
    return list(range(-count, 0))


@operator("folds", "matmul a b", f"a @ b: the matrix product over the last two axes. The others broadcast. {WIDENS}")
def _matmul(ctx: BuildContext, a: Value, b: Value) -> Value:
    left, right = (len(array_shape(x, "each operand of @")) for x in (a, b))
    rows, columns = ["m"] * (left > 1), ["n"] * (right > 1)
    first, second = [*_batch(left - 2), *rows, "k"], [*_batch(right - 2), "k", *columns]
    return _product(ctx, "@", a, b, first, second, [*_batch(max(left, right) - 2), *rows, *columns])


@operator(
    "folds",
    "dot a b",
    f"The sum of products along the last axis of a, and the only or second last axis of b, as in NumPy. {WIDENS}",
)
def _dot(ctx: BuildContext, a: Value, b: Value) -> Value:
    first: list[Hashable] = [("a", axis) for axis in range(len(shape_of(a)))]
    second: list[Hashable] = [("b", axis) for axis in range(len(shape_of(b)))]
    if first and second:
        first[-1] = second[-min(len(second), 2)] = "k"
    return _product(ctx, "dot", a, b, first, second, [label for label in (*first, *second) if label != "k"])


@operator("folds", "udot a b", "The dot product of two unsigned vectors, summed in u32 (u64 for u64).")
def _udot(ctx: BuildContext, a: Value, b: Value) -> Value:
    vectors = meet(ctx, [a, b], "the operands of udot")
    check_domain("udot", _UNSIGNED, vectors)
    for vector in vectors:
        if len(vector.shape) != 1:
            raise Refusal(f"udot takes vectors, but is given {describe(vector)}", "For matrices, use a @ b.")
    return _product(ctx, "udot", vectors[0], vectors[1], "k", "k", "")


@operator("folds", "outer a b", f"The matrix of a[i] * b[j], with both flattened first. {WIDENS}")
def _outer(ctx: BuildContext, a: Value, b: Value) -> Value:
    a, b = (flattened(ctx, numbers(x, "each operand of outer")) for x in (a, b))
    return _product(ctx, "outer", a, b, "m", "n", "mn")


def _labelled(subscripts: str, operands: Sequence[Value]) -> tuple[list[Labels], Labels]:
    """The labels of each operand's axes, and those of the result's."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(re.fullmatch(_TERM, term) for term in (*terms, right)):
        raise Refusal(f"cannot read the subscripts '{subscripts:.60}'", 'They are written like "bij,bjk->bik".')
    if len(terms) != len(operands):
        raise Refusal(f"the subscripts are for {len(terms)} arrays, but einsum is given {len(operands)}")

    def labels(term: str, leading: int) -> list[Hashable]:
        before, _, after = term.partition("...")
        return [*before, *_batch(leading), *after]

    spare = [len(shape_of(x)) - len(term.replace("...", "")) for term, x in zip(terms, operands)]
    for term, x, count in zip(terms, operands, spare):
        if count < 0 or (count and "..." not in term):
            raise Refusal(f"the subscripts '{term}' do not fit the axes of {describe(x)}")
    uses = Counter(left.replace(",", "").replace(".", ""))
    right = right if arrow else "..." + "".join(sorted(letter for letter in uses if uses[letter] == 1))
    for letter in right.replace(".", ""):
        if letter not in uses or right.count(letter) > 1:
            raise Refusal(f"the result's '{letter}' must be in an operand, and in the result only once")
    if max(spare) and "..." not in right:
        raise Refusal("the operands have axes under `...`, so the result needs it too")
    return [labels(term, count) for term, count in zip(terms, spare)], labels(right, max(spare))


@operator(
    "folds",
    "einsum subscripts operand...",
    'Sums of products in Einstein\'s notation, as in einsum("bij,bkj->bik", a, b). More than two operands are '
    f"multiplied in pairs, from the left. {WIDENS}",
)
def _einsum(ctx: BuildContext, subscripts: Value, *operands: Value) -> Value:
    if not isinstance(subscripts, Text):
        raise unfit(subscripts, 'the first argument of einsum must be a string, such as "ij,jk->ik"')
    what = "the operands of einsum"
    labels, result = _labelled(subscripts.value, [numbers(x, f"each of {what}") for x in operands])

    def build(ctx: BuildContext, nodes: list[Node]) -> Node:
        (array, own), *rest = zip(nodes, labels)
        while len(rest) > 1:
            # An operand that shares an axis goes first, so that no outer product is made on the way.
            other = rest.pop(next((place for place, (_, its) in enumerate(rest) if set(its) & set(own)), 0))
            needed = {*result, *(label for _, later in rest for label in later)}
            kept = [label for label in dict.fromkeys([*own, *other[1]]) if label in needed]
            array, own = _contracted(ctx, [(array, own), other], kept, what), kept
        return _contracted(ctx, [(array, own), *rest], result, what)

    return carry(ctx, factors(ctx, operands) if operands[1:] else operands, build, what)
