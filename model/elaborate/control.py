"""The rules for Choice, Seq, Return and Trap."""

from collections.abc import Sequence

from ikun.model.elaborate.terms import Term
from ikun.model.elaborate.visitor import LexicalScope, Visitor, rule
from ikun.model.ir.node import MarkKind, Node
from ikun.model.ir.scalars import BOOL
from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import PANICS, Abandoned, BuildContext, Refusal, unfit
from ikun.model.language.functions import Derived, Inlinable
from ikun.model.language.values import (
    NEVER,
    NOTHING,
    POISON,
    Exit,
    Leaf,
    Literal,
    Struct,
    Text,
    Value,
    describe,
    is_data,
    leaves,
    map_leaves,
    scalar_of,
    shape_of,
)
from ikun.model.operators.choice import pick
from ikun.model.operators.elements import loop_vars, stretched, stretched_value
from ikun.model.operators.literals import settle, typed, zip_leaves
from ikun.model.operators.sizes import broadcast
from ikun.model.operators.structure import rearranged

Arm = tuple[Value, BuildContext]  # a value, and the branch that gathered its checks


def condition(ctx: BuildContext, value: Value, what: str, port: str | None = None) -> Node:
    if value is not NEVER and not (isinstance(value, Leaf) and scalar_of(value) is BOOL):
        raise unfit(value, f"{what} must be a bool", "Compare it, as in x != 0." if is_data(value) else None, port=port)
    return typed(ctx, value, BOOL)


@rule("Choice")
def _choice(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    test = yield visitor.port(term, "cond", scope, ctx)
    arms = []
    for port in ("then", "else"):
        branch = ctx if shape_of(test) else ctx.branch()
        arms.append(((yield visitor.port(term, port, scope, branch)), branch))
    cond = condition(ctx, test, "the condition", "cond")
    if cond.shape:
        if any(isinstance(value, Exit) for value, _ in arms):
            raise Refusal("an array as the condition cannot choose whether to Return", "Fold it with any or all.")
        return _select(ctx, cond, arms[0][0], arms[1][0])
    return choose(ctx, cond, *arms)


def _select(ctx: BuildContext, cond: Node, then: Value, otherwise: Value) -> Value:
    if not isinstance(then, Struct) and not isinstance(otherwise, Struct):
        return pick(ctx, cond, then, otherwise)
    if not shape_of(then) and not shape_of(otherwise) and cond.shape in map(shape_of, leaves(then) + leaves(otherwise)):
        # `(a, b) if a < b else (b, a)` is a pair of arrays, and not an array with such a pair in each place.
        return zip_leaves([then, otherwise], lambda pair: pick(ctx, cond, *pair), "the arms")
    b, shape = ctx.b, broadcast(ctx, [cond, then, otherwise], "the condition and the arms")
    arms = [settle(ctx, arm) if shape_of(arm) else arm for arm in (then, otherwise)]
    at = loop_vars(b, shape, [cond, *(leaf for arm in arms for leaf in leaves(arm) if isinstance(leaf, Node))])
    elements = [stretched_value(b, arm, at) for arm in arms]
    chosen = zip_leaves(elements, lambda pair: pick(ctx, stretched(b, cond, at), *pair), "the arms")
    return map_leaves(settle(ctx, chosen), lambda node: b.tabulate(at, node), len(at))


def choose(ctx: BuildContext, cond: Node, then: Arm, otherwise: Arm) -> Value:
    """One of two values, by a scalar. Only the chosen one's checks are made."""
    b, values, branches = ctx.b, [then[0], otherwise[0]], [then[1], otherwise[1]]
    if POISON in values:
        raise Abandoned(POISON)
    if NOTHING in values and not any(isinstance(value, Exit) for value in values):
        for value, branch in zip(values, branches):
            force(branch, value)
        values = [NOTHING, NOTHING]
    elif all(isinstance(leaf, Node) and not leaf.shape for value in values for leaf in leaves(value)):
        # A scalar's checks stay in its arm. An array's come before the choice, since its size may be read alone.
        return _merge(ctx, cond, *(branch.seal(value) for value, branch in zip(values, branches)))
    if branches[0].ok is not b.true or branches[1].ok is not b.true:
        ctx.after(b.choose(cond, branches[0].ok, branches[1].ok))
    return _merge(ctx, cond, *values)


def _merge(ctx: BuildContext, cond: Node, then: Value, otherwise: Value) -> Value:
    b = ctx.b
    if then is NEVER or otherwise is NEVER:
        return otherwise if then is NEVER else then
    if isinstance(then, Exit) or isinstance(otherwise, Exit):
        first, second = (arm if isinstance(arm, Exit) else Exit(b.false, NEVER, arm) for arm in (then, otherwise))
        leaving = first.cond if first.cond is second.cond else pick(ctx, cond, first.cond, second.cond)
        assert isinstance(leaving, Node)
        if NOTHING in (first.rest, second.rest):
            oks = [_staying(ctx, arm, b.true) for arm in (first, second)]
            ctx.after(b.true if oks == [b.true, b.true] else b.choose(cond, *oks))
        return Exit(leaving, _merge(ctx, cond, first.value, second.value), _merge(ctx, cond, first.rest, second.rest))
    if then is NOTHING or otherwise is NOTHING:
        return NOTHING
    if isinstance(then, Struct) or isinstance(otherwise, Struct):
        if isinstance(then, Struct) and isinstance(otherwise, Struct) and then.rank != otherwise.rank:
            raise Refusal(f"the arms have different types: {describe(then)} and {describe(otherwise)}")
        return zip_leaves([then, otherwise], lambda pair: _merge(ctx, cond, *pair), "the arms")
    if isinstance(then, Inlinable) and isinstance(otherwise, Inlinable):
        return Derived(lambda ctx, args: _call_either(ctx, cond, then, otherwise, args))
    known = isinstance(then, Text | Literal) and isinstance(otherwise, Text | Literal)
    if cond.op == "const" and known and describe(then) == describe(otherwise):
        return then if cond.attr else otherwise
    if isinstance(then, Text) and isinstance(otherwise, Text):
        raise Refusal("strings exist only while compiling, so a run-time Choice cannot pick one")
    return pick(ctx, cond, then, otherwise)


def _staying(ctx: BuildContext, step: Exit, later: Node) -> Node:
    """The checks of a step whose value is not used, then those of `later`: all only where it does not return."""
    b, stays = ctx.b, ctx.branch()
    force(stays, step.rest)
    stays.after(later)
    return stays.ok if stays.ok is b.true or step.cond is b.false else b.choose(step.cond, b.true, stays.ok)


def _call_either(
    ctx: BuildContext, cond: Node, then: Inlinable, otherwise: Inlinable, args: Sequence[Value]
) -> Deep[Value]:
    first, second = ctx.branch(), ctx.branch()
    return choose(ctx, cond, ((yield then.call(first, args)), first), ((yield otherwise.call(second, args)), second))


def force(ctx: BuildContext, value: Value) -> None:
    """Evaluates a value for its checks alone."""
    for leaf in leaves(value):
        if isinstance(leaf, Leaf) and not isinstance(leaf, Literal):
            ctx.after(ctx.b.force(typed(ctx, leaf, scalar_of(leaf))))


def returned(ctx: BuildContext, result: Value) -> Value:
    """The value of a Lambda whose body gave `result`."""
    if not isinstance(result, Exit):
        return result
    if result.rest is NOTHING:
        raise Refusal("the function gives no value unless it reaches its Return", "End its Seq with a value.")
    try:
        return _merge(ctx, result.cond, result.value, result.rest)
    except Refusal as refusal:
        raise Refusal(
            f"the function's Returns and its last value must agree: {refusal.message}", refusal.mend
        ) from None


@rule("Return")
def _return(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    value = returned(ctx, (yield visitor.port(term, "value", scope, ctx)))
    if value is POISON or value is NOTHING:
        raise unfit(value, "what is returned must be a value", port="value")
    return Exit(ctx.b.true, value, NEVER)


@rule("Seq")
def _seq(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    b, steps = ctx.b, []
    for place, item in enumerate(term.inputs["items"]):
        branch = ctx.branch()
        steps.append(((yield visitor.item(item, "items", place, scope, branch)), branch))
    if not steps:
        return NOTHING
    result: Value
    result, later = steps.pop()
    if result is POISON or any(value is POISON for value, _ in steps):
        return POISON
    for value, branch in reversed(steps):
        if isinstance(value, Exit):
            branch.after(_staying(ctx, value, later.ok))
            result = _merge(
                branch, value.cond, Exit(b.true, value.value, NEVER), NEVER if value.cond is b.true else result
            )
        else:
            force(branch, value)
            branch.after(later.ok)
        later = branch
    ctx.after(later.ok)
    return result


@rule("Trap")
def _trap(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    message = yield visitor.port(term, "body", scope, ctx)
    if not isinstance(message, Text):
        raise unfit(message, "the message must be a string", "Wire a StringConstant.", port="body")
    ctx.does(PANICS, "is a Trap")
    ctx.after(ctx.b.trap(ctx.fault(message.value)))
    return NEVER


def marked(ctx: BuildContext, value: Value, kind: MarkKind, setting: str | int | None = None) -> Value:
    """Puts a hint on each field of the data. A single literal needs no computing, and stays as it is."""

    def mark(leaf: Value) -> Value:
        if isinstance(leaf, Literal) or not isinstance(leaf, Leaf):
            return leaf
        return rearranged(ctx, leaf, lambda ctx, node: ctx.mark(kind, node, setting))

    return map_leaves(value, mark)
