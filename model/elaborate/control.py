"""The rules for Choice, Seq, Return, Trap, and loops with their Regs."""

from collections.abc import Sequence

from ikun.model.elaborate.terms import Term, updates
from ikun.model.elaborate.visitor import Scope, Visitor, label, rule
from ikun.model.ir.node import Loop, MarkKind, Node
from ikun.model.ir.scalars import BOOL
from ikun.model.ir.trampoline import Deep
from ikun.model.operators import OPERATORS
from ikun.model.operators.carried import carried
from ikun.model.operators.choice import pick
from ikun.model.operators.literals import settle, typed, zip_leaves
from ikun.model.operators.sizes import broadcast, integer, loop_vars, stretched, stretched_value
from ikun.model.operators.structure import rearranged, struct
from ikun.model.site import DIVERGES, FAILED, PANICS, Abandoned, Refusal, Site, unfit
from ikun.model.values import (
    NEVER,
    NOTHING,
    POISON,
    Derived,
    Exit,
    Function,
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
    with_leaves,
)

Arm = tuple[Value, Site]  # a value, and the branch that gathered its checks


def condition(site: Site, value: Value, what: str, port: str | None = None) -> Node:
    if value is not NEVER and not (isinstance(value, Leaf) and scalar_of(value) is BOOL):
        raise unfit(value, f"{what} must be a bool", "Compare it, as in x != 0." if is_data(value) else None, port=port)
    return typed(site, value, BOOL)


@rule("Choice")
def _choice(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Deep[Value]:
    test = yield visitor.port(term, "cond", scope, site)
    arms = []
    for port in ("then", "else"):
        branch = site if shape_of(test) else site.branch()
        arms.append(((yield visitor.port(term, port, scope, branch)), branch))
    cond = condition(site, test, "the condition", "cond")
    if cond.shape:
        return _select(site, cond, arms[0][0], arms[1][0])
    return choose(site, cond, *arms)


def _select(site: Site, cond: Node, then: Value, otherwise: Value) -> Value:
    if not isinstance(then, Struct) and not isinstance(otherwise, Struct):
        return pick(site, cond, then, otherwise)
    b, shape = site.b, broadcast(site, [cond, then, otherwise], "the Choice's ports")
    arms = [settle(site, arm) if shape_of(arm) else arm for arm in (then, otherwise)]
    at = loop_vars(b, shape, [cond, *(leaf for arm in arms for leaf in leaves(arm) if isinstance(leaf, Node))])
    elements = [stretched_value(b, arm, at) for arm in arms]
    chosen = zip_leaves(elements, lambda pair: pick(site, stretched(b, cond, at), *pair), "the arms")
    return map_leaves(settle(site, chosen), lambda node: b.tabulate(at, node), len(at))


def choose(site: Site, cond: Node, then: Arm, otherwise: Arm) -> Value:
    """One of two values, by a scalar. Only the chosen one's checks are made."""
    b, values, branches = site.b, [then[0], otherwise[0]], [then[1], otherwise[1]]
    if POISON in values:
        raise Abandoned(POISON)
    if NOTHING in values and not any(isinstance(value, Exit) for value in values):
        for value, branch in zip(values, branches):
            force(branch, value)
        values = [NOTHING, NOTHING]
    elif all(isinstance(leaf, Node) and not leaf.shape for value in values for leaf in leaves(value)):
        # A scalar's checks stay in its arm. An array's go in front, as its size is of use without its elements.
        return _merge(site, cond, *(branch.seal(value) for value, branch in zip(values, branches)))
    if branches[0].ok is not b.true or branches[1].ok is not b.true:
        site.after(b.choose(cond, branches[0].ok, branches[1].ok))
    return _merge(site, cond, *values)


def _merge(site: Site, cond: Node, then: Value, otherwise: Value) -> Value:
    b = site.b
    if then is NEVER or otherwise is NEVER:
        return otherwise if then is NEVER else then
    if isinstance(then, Exit) or isinstance(otherwise, Exit):
        first, second = (arm if isinstance(arm, Exit) else Exit(b.false, NEVER, arm) for arm in (then, otherwise))
        leaving = first.cond if first.cond is second.cond else pick(site, cond, first.cond, second.cond)
        assert isinstance(leaving, Node)
        if NOTHING in (first.rest, second.rest):
            oks = [_staying(site, arm, b.true) for arm in (first, second)]
            site.after(b.true if oks == [b.true, b.true] else b.choose(cond, *oks))
        return Exit(leaving, _merge(site, cond, first.value, second.value), _merge(site, cond, first.rest, second.rest))
    if then is NOTHING or otherwise is NOTHING:
        return NOTHING
    if isinstance(then, Struct) or isinstance(otherwise, Struct):
        if isinstance(then, Struct) and isinstance(otherwise, Struct) and then.rank != otherwise.rank:
            raise Refusal(f"the arms have different types: {describe(then)} and {describe(otherwise)}")
        return zip_leaves([then, otherwise], lambda pair: _merge(site, cond, *pair), "the arms")
    if isinstance(then, Function) and isinstance(otherwise, Function):
        return Derived(lambda site, args: _call_either(site, cond, then, otherwise, args))
    known = isinstance(then, Text | Literal) and isinstance(otherwise, Text | Literal)
    if cond.op == "const" and known and describe(then) == describe(otherwise):
        return then if cond.attr else otherwise
    if isinstance(then, Text) and isinstance(otherwise, Text):
        raise Refusal("strings exist only while compiling, so a run-time Choice cannot pick one")
    return pick(site, cond, then, otherwise)


def _staying(site: Site, step: Exit, later: Node) -> Node:
    """The checks of a step whose value is not used, then those of `later`: all only where it does not return."""
    b, stays = site.b, site.branch()
    force(stays, step.rest)
    stays.after(later)
    return stays.ok if stays.ok is b.true or step.cond is b.false else b.choose(step.cond, b.true, stays.ok)


def _call_either(site: Site, cond: Node, then: Function, otherwise: Function, args: Sequence[Value]) -> Deep[Value]:
    first, second = site.branch(), site.branch()
    return choose(site, cond, ((yield then.call(first, args)), first), ((yield otherwise.call(second, args)), second))


def force(site: Site, value: Value) -> None:
    """Evaluates a value for its checks alone."""
    for leaf in leaves(value):
        if isinstance(leaf, Leaf) and not isinstance(leaf, Literal):
            site.after(site.b.force(typed(site, leaf, scalar_of(leaf))))


def returned(site: Site, result: Value) -> Value:
    """The value of a Lambda whose body gave `result`."""
    if not isinstance(result, Exit):
        return result
    if result.rest is NOTHING:
        raise Refusal("the function gives no value unless it reaches its Return", "End its Seq with a value.")
    return _merge(site, result.cond, result.value, result.rest)


@rule("Return")
def _return(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Deep[Value]:
    value = returned(site, (yield visitor.port(term, "value", scope, site)))
    if value is POISON or value is NOTHING:
        raise unfit(value, "what is returned must be a value", port="value")
    return Exit(site.b.true, value, NEVER)


@rule("Seq")
def _seq(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Deep[Value]:
    b, steps = site.b, []
    for place, item in enumerate(term.inputs["items"]):
        branch = site.branch()
        steps.append(((yield visitor.item(item, "items", place, scope, branch)), branch))
    if not steps:
        return NOTHING
    result, later = steps.pop()
    if result is POISON or any(value is POISON for value, _ in steps):
        return POISON
    for value, branch in reversed(steps):
        if isinstance(value, Exit):
            branch.after(_staying(site, value, later.ok))
            result = _merge(
                branch, value.cond, Exit(b.true, value.value, NEVER), NEVER if value.cond is b.true else result
            )
        else:
            force(branch, value)
            branch.after(later.ok)
        later = branch
    site.after(later.ok)
    return result


@rule("Trap")
def _trap(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Deep[Value]:
    message = yield visitor.port(term, "body", scope, site)
    if not isinstance(message, Text):
        raise unfit(message, "the message must be a string", "Wire a StringConstant.", port="body")
    site.does(PANICS, "is a Trap")
    site.after(site.b.trap(site.fault(message.value)))
    return NEVER


@rule("Reg")
def _reg(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Deep[Value]:
    if term in scope.bindings:
        return scope.bindings[term]
    value: Value = yield visitor.port(term, "value", scope, site)
    if not is_data(value):
        raise unfit(value, "a Reg must hold a number, an array, a tuple or a record", port="value")
    return marked(site, value, "register")


def marked(site: Site, value: Value, kind: MarkKind, setting: str | int | None = None) -> Value:
    """Data with a wish on each field. A single literal needs no computing, and stays as it is."""

    def mark(leaf: Value) -> Value:
        if isinstance(leaf, Literal) or not isinstance(leaf, Leaf):
            return leaf
        return rearranged(site, leaf, lambda site, node: site.mark(kind, node, setting))

    return map_leaves(value, mark)


def _loop_updates(visitor: Visitor, term: Term) -> dict[Term, Term]:
    """A Repeat's StateUpdates, by the Reg that each updates."""
    found: dict[Term, Term] = {}
    for item in updates(term.child("body")):
        target = item.child("target") if item and item.kind == "StateUpdate" else None
        if item is None:
            raise Refusal("port 'body' is not wired, or has a gap", "Connect a StateUpdate of a Reg.", port="body")
        if target is None or target.kind != "Reg":
            culprit = f"'{item.node.id}' is a {item.node.kind}"
            if item.kind == "StateUpdate":
                culprit = f"the target of '{item.node.id}' is not a Reg"
            mend = "A Return cannot stand inside a Repeat." if item.kind == "Return" else None
            raise Refusal(
                f"the body must be a StateUpdate of a Reg, or a Seq of them, but {culprit}", mend, port="body"
            )
        if target in found or target in visitor.open_regs:
            raise Refusal(f"the Reg '{target.node.id}' is updated twice", "Give each update a Reg of its own.")
        found[target] = item
    if not found:
        raise Refusal("the body updates no Reg", "Add a StateUpdate to its Seq.", port="body")
    return found


@rule("Repeat")
def _repeat(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Deep[Value]:
    b, regs = site.b, _loop_updates(visitor, term)
    starts = []
    for reg in regs:
        starts.append((yield _start(visitor, site, reg, scope)))
    before = site.trial()
    count = yield visitor.port(term, "count", scope, before)
    var = None
    if not (isinstance(count, Leaf) and scalar_of(count) is BOOL) and not before.trace.effects & FAILED:
        site.adopt(before)
        if count is not NEVER and not (isinstance(count, Leaf) and scalar_of(count).is_integer):
            raise unfit(count, "count must be an integer, or a bool to loop while it holds", port="count")
        rounds = integer(site, Literal(0) if count is NEVER else count, "count")
        var = b.var(b.const(max(rounds.attr, 0)) if rounds.op == "const" else b.prim("max", rounds, b.zero))
    conditions: list[Node] = []

    def step(inner: Site, old: Value) -> Deep[Value]:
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
    visitor.open_regs.update(regs)
    try:
        start, what = (struct(starts), "the Regs") if len(regs) > 1 else (starts[0], "the Reg")
        found = yield from carried(site, start, step, what, var)
    finally:
        visitor.open_regs.difference_update(regs)
    if var is None:
        site.does(DIVERGES, "is a while loop")
    loop = Loop(var, found.states, found.inits, found.steps, condition=None if var else conditions[-1])
    result = with_leaves(found.form, site.loop("fold" if var else "while", loop))
    body = term.child("body")
    if body and body.kind == "Seq":
        result = result if len(regs) > 1 else struct([result])
        visitor.record(body, scope, site, result)
    return result


def _start(visitor: Visitor, site: Site, reg: Term, scope: Scope) -> Deep[Value]:
    if reg.child("value") is None:
        return (yield from visitor.visit(reg, scope, site))
    return (yield from visitor.port(reg, "value", scope, site))


def update_of_reg(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Deep[Value]:
    reg = term.child("target")
    old, new = (yield visitor.port(term, "target", scope, site)), (yield visitor.port(term, "value", scope, site))
    if reg not in scope.bindings and visitor.compiling:
        raise Refusal("it updates a Reg outside any Repeat", "Wire it, or a Seq of such updates, to a Repeat's body.")
    if not is_data(new):
        raise unfit(new, "the value must be a number, an array, a tuple or a record", port="value")
    if term.data["combine"] == "set":
        return new
    return (yield from OPERATORS[term.data["combine"]].apply(site, [old, new]))
