"""Choosing between two leaves."""

from ikun.model.ir.node import Node
from ikun.model.language.build_context import BuildContext, Refusal
from ikun.model.language.values import Leaf, Literal, Untyped, Value, describe, shape_of
from ikun.model.operators.elements import loop_vars, read, resized
from ikun.model.operators.literals import carry
from ikun.model.operators.sizes import differ, elementwise

MAX_EXACT_ARMS = 16


def pick(ctx: BuildContext, cond: Node, then: Value, otherwise: Value) -> Leaf:
    """A scalar `cond` evaluates one arm; an array selects between whole values."""
    # A literal takes the type of the other arm, shape and all.
    stretches = [not isinstance(arm, Node) or arm.op == "const" for arm in (then, otherwise)]

    def build(ctx: BuildContext, arms: list[Node]) -> Node:
        if cond.shape:
            return elementwise(
                ctx, [cond, *arms], lambda *parts: ctx.b.prim("select", *parts), "the condition and the arms"
            )
        for place, (arm, other) in enumerate((arms, arms[::-1])):
            if stretches[place] and not arm.shape:
                arms[place] = resized(ctx.b, arm, other.shape)
        return _either(ctx, cond, *arms)

    result = carry(ctx, [then, otherwise], build, "the arms")
    if isinstance(result, Untyped):
        counts = [1 if isinstance(arm, Literal) else arm.arms for arm in result.operands]
        if all(counts) and sum(counts) <= MAX_EXACT_ARMS and (cond.shape or shape_of(then) == shape_of(otherwise)):
            result.cond, result.arms = cond, sum(counts)
    return result


def _either(ctx: BuildContext, cond: Node, then: Node, otherwise: Node) -> Node:
    b = ctx.b
    if then.shape == otherwise.shape:
        return cond if then is b.true and otherwise is b.false else b.choose(cond, then, otherwise)
    if len(then.shape) != len(otherwise.shape) or any(map(differ, then.shape, otherwise.shape)):
        message = f"the arms have different shapes or sizes: {describe(then)} and {describe(otherwise)}"
        raise Refusal(message, "Both arms of a Choice must have one type.")
    # Comparing the sizes would evaluate the arm that was not chosen, so the size is chosen too.
    shape = tuple(n if n is m else b.choose(cond, n, m) for n, m in zip(then.shape, otherwise.shape))
    indices = loop_vars(b, shape, [cond, then, otherwise])
    return b.tabulate(indices, b.choose(cond, read(b, then, indices), read(b, otherwise, indices)))
