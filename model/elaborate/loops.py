"""The rules for Repeat and its Regs."""

from ikun.model.elaborate.control import condition, marked
from ikun.model.elaborate.terms import Term, updates
from ikun.model.elaborate.visitor import LexicalScope, Visitor, label, rule
from ikun.model.ir.node import Loop, Node
from ikun.model.ir.scalars import BOOL
from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import DIVERGES, FAILED, Abandoned, BuildContext, Refusal, unfit
from ikun.model.language.values import (
    NEVER,
    POISON,
    Leaf,
    Literal,
    Struct,
    Untyped,
    Value,
    is_data,
    leaves,
    scalar_of,
    with_leaves,
)
from ikun.model.operators import OPERATORS
from ikun.model.operators.carried import carried
from ikun.model.operators.sizes import integer
from ikun.model.operators.structure import struct


@rule("Reg")
def _reg(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    if term in scope.bindings:
        return scope.bindings[term]
    value: Value = yield visitor.port(term, "value", scope, ctx)
    if not is_data(value):
        raise unfit(value, "a Reg must hold a number, an array, a tuple or a record", port="value")
    return marked(ctx, value, "register")


def _loop_updates(visitor: Visitor, term: Term) -> dict[Term, Term]:
    """A Repeat's StateUpdates, by the Reg that each updates."""
    found: dict[Term, Term] = {}
    for item in updates(term.child("body")):
        target = item.child("target") if item and item.kind == "StateUpdate" else None
        if item is None:
            raise Refusal("port 'body' is not wired, or has a gap", "Connect a StateUpdate of a Reg.", port="body")
        if target is None or target.kind != "Reg":
            culprit = f"node '{item.node.id}' is a {item.node.kind}"
            if item.kind == "StateUpdate":
                culprit = f"the target of node '{item.node.id}' is not a Reg"
            mend = "A Return cannot stand inside a Repeat." if item.kind == "Return" else None
            raise Refusal(
                f"the body must be a StateUpdate of a Reg, or a Seq of them, but {culprit}", mend, port="body"
            )
        if target in found or visitor.open_regs.get(target, term) is not term:
            raise Refusal(f"the Reg '{target.node.id}' is updated twice", "Give each update a Reg of its own.")
        found[target] = item
    if not found:
        raise Refusal("the body updates no Reg", "Add a StateUpdate to its Seq.", port="body")
    return found


@rule("Repeat")
def _repeat(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    b, regs = ctx.b, _loop_updates(visitor, term)
    starts = []
    for reg in regs:
        starts.append((yield _start(visitor, ctx, reg, scope)))
    before = ctx.trial()
    count = yield visitor.port(term, "count", scope, before)
    var = None
    if not (isinstance(count, Leaf) and scalar_of(count) is BOOL) and not before.trace.effects & FAILED:
        ctx.adopt(before)
        if count is not NEVER and not (isinstance(count, Leaf) and scalar_of(count).is_integer):
            raise unfit(count, "count must be an integer, or a bool to loop while it holds", port="count")
        rounds = integer(ctx, Literal(0) if count is NEVER else count, "count")
        var = b.var(b.const(max(rounds.attr, 0)) if rounds.op == "const" else b.prim("max", rounds, b.zero))
    conditions: list[Node] = []

    def step(inner: BuildContext, old: Value) -> Deep[Value]:
        if any(isinstance(leaf, Untyped) for leaf in leaves(old)):
            visitor.inferred_loops.add(term)
        olds = old.items if len(regs) > 1 and isinstance(old, Struct) else (old,)
        inside = scope._replace(bindings={**scope.bindings, **dict(zip(regs, olds))})
        for reg, value in zip(regs, olds):
            visitor.record(reg, inside, inner, value)
            if reg.label and visitor.compiling:
                label(value, reg.label)
        test, news = inner.branch(), []
        holds = (yield visitor.port(term, "count", inside, test)) if var is None else Literal(True)
        for update in regs.values():
            news.append((yield visitor.visit(update, inside, inner)))
        cond = condition(test, holds, "count", "count")
        if cond.shape:
            raise unfit(cond, "count must be a single bool", "Fold it with any or all.", port="count")
        conditions.append(b.guard(test.ok, cond))
        if POISON in news:
            raise Abandoned(POISON)
        return struct(news) if len(regs) > 1 else news[0]

    if POISON in starts:
        return POISON
    outer, visitor.open_regs = visitor.open_regs, visitor.open_regs | dict.fromkeys(regs, term)
    try:
        start, what = (struct(starts), "the Regs") if len(regs) > 1 else (starts[0], "the Reg")
        found = yield from carried(ctx, start, step, what, var, tries_defaults=term not in visitor.inferred_loops)
    finally:
        visitor.open_regs = outer
    if var is None:
        ctx.does(DIVERGES, "is a while loop")
    loop = Loop(var, found.states, found.inits, found.steps, condition=None if var else conditions[-1])
    ctx.note(loop)  # for previews, which stop it after any round
    result = with_leaves(found.form, ctx.loop("fold" if var else "while", loop))
    body = term.child("body")
    if body and body.kind == "Seq":
        result = result if len(regs) > 1 else struct([result])
        visitor.record(body, scope, ctx, result)
    return result


def _start(visitor: Visitor, ctx: BuildContext, reg: Term, scope: LexicalScope) -> Deep[Value]:
    if reg.child("value") is None:
        return (yield from visitor.visit(reg, scope, ctx))
    return (yield from visitor.port(reg, "value", scope, ctx))


def update_of_reg(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    reg = term.child("target")
    old = yield visitor.port(term, "target", scope, ctx)
    new: Value = yield visitor.port(term, "value", scope, ctx)
    if reg not in scope.bindings and visitor.compiling:
        raise Refusal("it updates a Reg outside any Repeat", "Wire it, or a Seq of such updates, to a Repeat's body.")
    if not is_data(new):
        raise unfit(new, "the value must be a number, an array, a tuple or a record", port="value")
    if term.data["combine"] == "set":
        return new
    return (yield from OPERATORS[term.data["combine"]].apply(ctx, [old, new]))
