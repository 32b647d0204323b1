"""Rules for choices, calls, what can stop a run, and the nodes that change no value."""

from tests.conformance.generator.core import formula, rule
from tests.conformance.generator.scalars import index_arithmetic
from tests.conformance.generator.terms import SMALL, STAND_IN, Term, Type
from tests.model.graphs import inside, loop, node, op, put, reg, seq, sym, text, under, when


def _condition(g, depth, scope):
    return g.value(Type("bool"), g.pick([1, 1, max(depth, 1)]), scope).draft


@rule(5)
def shared(g, type, depth, scope):
    known = [term for term in scope.terms if term.type == type]
    return g.pick(known) if known else None


@rule(4)
def choice(g, type, depth, scope):
    cond = _condition(g, depth, scope)
    arms = g.value(type, depth, scope), g.minor(type, depth, scope)
    then, otherwise = arms[:: g.pick([1, -1])]
    return Term(when(cond, then.draft, otherwise.draft), type, max(then.bound, otherwise.bound))


def _fallible(g, depth, scope):
    """A term that can fail, and the condition under which it does not."""
    kind = g.pick(["index", "index", "gather", "divide", "trap", "slice", "extreme"])
    if kind == "divide":
        type = Type(g.integer())
        a, b = g.minor(type, depth, scope), g.minor(type, depth, scope)
        return formula(g.pick(["a // b", "a % b"]), type, a=a, b=b), text("b != 0", b=b.draft)
    if kind == "trap":
        ok, a = _condition(g, depth, scope), g.minor(g.pick([Type(g.scalar()), g.some_array(-1, scope)]), depth, scope)
        trap = node("Trap", "stopped")
        draft = g.pick([when(ok, a.draft, trap), seq(when(ok, seq(), trap), a.draft)])
        return Term(draft, a.type, a.bound), ok
    indices = [term for term in scope.bound if term.below]
    if indices and g.chance(0.7):
        a, i = g.minor(Type(g.scalar(), (g.pick(indices).below,)), depth, scope), index_arithmetic(g, indices)
        return formula("a[i]", a.type.row, a.bound, a=a, i=i), text("0 <= i < len(a)", a=a.draft, i=i)
    a = g.minor(g.some_array(depth, scope, element=g.scalar()), depth, scope)
    if kind == "extreme":
        return formula("amax(a)", a.type.row, a.bound, a=a), text("len(a) > 0", a=a.draft)
    i = g.minor(Type(g.integer(), (g.size(-1, scope),) * (kind == "gather")), depth, scope)
    if kind == "slice":
        type = a.type.row.rows(g.literal_size(2))
        return formula("a[i64(i) : i64(i) + 2]", type, a.bound, a=a, i=i), text(
            "0 <= i64(i) < len(a) - 1", a=a.draft, i=i.draft
        )
    ok = "all((0 <= i64(i)) & (i64(i) < len(a)))" if i.type.shape else "0 <= i64(i) < len(a)"
    type = Type(a.type.element, (*i.type.shape, *a.type.shape[1:]))
    return formula("a[i]", type, a.bound, a=a, i=i), text(ok, a=a.draft, i=i.draft)


def _using(g, term, type, depth, scope):
    """A term of that type, which has every reason to use `term`."""
    inner = scope.inner(term)
    if term.type.shape and term.type.shape != type.shape and term.type.is_plain and g.chance(0.7):
        flat = g.converted(term, "i32")
        inner = inner.inner(
            formula("sum(" * len(term.type.shape) + "a" + ")" * len(term.type.shape), Type("i32"), a=flat)
        )
    body, last = g.value(type, depth, inner), inner.bound[-1]
    if type.is_number and last.type.shape in ((), type.shape) and g.chance(0.7):
        pair = g.tamed(body, SMALL), g.tamed(g.converted(last, type.element), SMALL)
        return Term(op("add", *(each.draft for each in pair)), type, 2 * SMALL)
    return body


@rule(4)
def guarded(g, type, depth, scope):
    term, ok = _fallible(g, depth - 1, scope)
    then, otherwise = _using(g, term, type, depth, scope), g.minor(type, depth, scope)
    draft, state, once = when(ok, then.draft, otherwise.draft), reg(otherwise.draft), op("i32", ok)
    if g.chance(0.4):  # a loop that has no round guards as well
        step = g.function([g.parameter(type), g.parameter(Type("i64"))], then)
        draft = g.pick([loop(once, put(state, then.draft)), node("Reduce", step, otherwise.draft, op("iota", once))])
    return Term(draft, type, max(then.bound, otherwise.bound))


@rule(12)
def hazard(g, type, depth, scope):
    if not g.may_stop or len(g.hazards) > 1:
        return None
    if g.chance(0.15):
        body = g.value(type, depth, scope)
        g.hazards[draft := inside("Safe", body.draft)] = body.draft
        return Term(text("a", a=draft), type, body.bound)
    term, ok = _fallible(g, depth - 1, scope)
    if not term.type.is_plain:
        return None
    stand_in = op(term.type.element, sym(STAND_IN, "i32"))
    for size in reversed(term.type.shape):
        stand_in = op("full", size.draft, stand_in)
    g.hazards[draft := text("a", a=term.draft)] = when(ok, term.draft, stand_in)
    return _using(g, Term(draft, term.type, max(term.bound, 1)), type, depth, scope)


@rule(3)
def call(g, type, depth, scope):
    given = g.value(g.pick([type, Type(g.element()), g.some_array(depth, scope)]), depth, scope)
    parameter = g.parameter(given.type, given.bound)
    body = _using(g, parameter, type, depth, scope)
    style, bound = g.pick(["apply", "closure", "compose", "return"]), body.bound
    if style == "return":
        early = g.minor(type, depth, scope.inner(parameter))
        leave = when(_condition(g, 0, scope.inner(parameter)), node("Return", early.draft), seq())
        body, bound = seq(leave, body.draft), max(bound, early.bound)
    if style == "closure":
        unused = g.parameter(Type("i32"))
        return Term(node("Apply", node("Closure", g.function([parameter, unused], body), given.draft), 0), type, bound)
    f = g.function([parameter], body)
    return Term(
        node("Apply", node("Compose", f, text("lambda a: a")) if style == "compose" else f, given.draft), type, bound
    )


@rule(7)
def wish(g, type, depth, scope):
    a = g.value(type, depth + g.pick([0, 1]), scope)
    wishes = [
        *[lambda: node("Pipe", a.draft, g.name("stage"))] * 4,
        *[lambda: inside(g.pick(["Gpu", "Cpu", "Async", "Resource", "Spatial"]), a.draft)] * 4,
        lambda: node("Tiled", a.draft, size=g.pick([32, 96, 256, 7, 1024])),
        lambda: node("Unrolled", a.draft, factor=g.pick([2, 3, 8])),
        lambda: node("Vectorized", a.draft, width=g.pick([1, 2, 4, 8])),
        lambda: reg(a.draft),
        lambda: op("copy", a.draft),
    ]
    if type.shape:
        wishes.append(lambda: node("LifeCycle", a.draft, node("ResourceDrop", node("ResourceClone", a.draft))))
    if type.is_declarable:
        wishes.append(lambda: under("Type", a.draft, type=str(type)))
    if type.shape and not type.is_plain:
        wishes += [lambda: node(g.pick(["SoALayout", "AoSLayout"]), op("copy", a.draft))] * 5
    return Term(g.pick(wishes)(), type, a.bound)
