"""Rules for folds, scans and Repeats."""

import math

from tests.conformance.generator.arrays import unless_empty
from tests.conformance.generator.core import formula, rule
from tests.conformance.generator.terms import EXACT, SMALL, UNSIGNED, Struct, Term, Type
from tests.model.graphs import loop, node, op, put, reg, text


def _summable(type, size):
    """How large the terms of a sum may be. Folds accumulate in at least f32."""
    return EXACT["f32"] / (size.most + 2) if type.is_float else math.inf


def _rounded(term):
    """A half-precision fold may keep more digits than its type has, until it is cast."""
    if term.type.is_float and term.bound > EXACT[term.type.element]:
        return formula(f"{term.type.element}(a)", term.type, term.bound * 1.01, a=term)
    return term


@rule(14, lambda type: type.is_plain and len(type.shape) < 3)
def along_axis(g, type, depth, scope):
    size = g.some_array(depth, scope).shape[0]
    axis = g.random.randrange(len(type.shape) + 1)
    whole = Type(type.element, (*type.shape[:axis], size, *type.shape[axis:]))
    names = ["sum", "sum", "amax", "amin", "argmax", "argmin", "prod", "dot"] if type.is_number else ["any", "all"]
    name = g.pick(names)
    most = _summable(type, size)
    if most < 1:
        return None
    if name.startswith("arg"):
        a = g.value(whole.of(g.scalar()), depth, scope)
        term = g.converted(Term(op(name, a.draft, axis), type.of("i64")), type.element)
    elif name == "dot" and not type.shape:
        a, b = (g.minor(whole, depth, scope, min(most, EXACT.get(type.element, most)) ** 0.5) for _ in range(2))
        call = "udot" if type.element in UNSIGNED and g.chance(0.7) else "dot"
        term = formula(f"{type.element}({call}(a, b))", type, a.bound * b.bound * size.most * 1.01, a=a, b=b)
    elif name in ("sum", "prod", "dot"):
        name = "prod" if name == "prod" else "sum"
        a = g.value(whole, depth, scope, 1 if name == "prod" else most)
        call = f"{name}(a, {axis})"
        term = _rounded(
            formula(call if type.is_float else f"{type.element}({call})", type, a.bound * size.most + 1, a=a)
        )
    else:
        a = g.value(whole, depth, scope)
        term = Term(op(name, a.draft, axis), type, a.bound)
    if name[:2] not in ("am", "ar"):
        return term
    return None if size.literal == 0 else unless_empty(g, size, term, scope)


def _monoid(g, scalar):
    if scalar == "bool":
        return g.pick(["and", "or"])
    return g.pick(["add", "add", "max", "min", *(() if scalar in EXACT else ("mul", "bit_xor", "bit_and", "bit_or"))])


def _folded(g, state, size, depth, scope):
    """The function, the start, the array, the bound of the states and the settings of a Reduce or a scan."""
    most = _summable(state, size)
    style = g.pick(["operator", "of element", "of element", "any", "any", "claimed"])
    init = g.minor(state, depth, scope, SMALL)
    if state.is_plain and style in ("operator", "of element") and most >= SMALL:
        name = _monoid(g, state.element)
        if style == "operator":
            array = item = g.value(state.rows(size), depth, scope, most)
            f = op(name)
        else:
            array = g.minor(Type(g.element(), (size, *g.pick([state.shape, ()]))), depth, scope)
            total, row = g.parameter(state), g.parameter(array.type.row, array.bound)
            item = g.value(state, max(depth, 1), scope.inner(row), most)
            f = g.function([total, row], op(name, *g.pick([(total.draft, item.draft), (item.draft, total.draft)])))
        if style == "operator" and g.chance(0.5):
            init = Term(g.number(state.element), state)
        return f, init, array, max(item.bound, SMALL) * (size.most + 1 if name == "add" else 1), {}
    if style == "claimed":
        return (
            text(_associative(g, state)),
            init,
            g.value(state.rows(size), depth, scope, SMALL),
            SMALL,
            {"associative": True},
        )
    array = g.minor(Type(g.element(), (size, *g.pick([state.shape, ()]))), depth, scope)
    total, row = g.parameter(state), g.parameter(array.type.row, array.bound)
    if not state.is_plain and not state.shape and style == "of element":
        names = [g.pick(["max", "min"]) if scalar in EXACT else _monoid(g, scalar) for scalar in state.element.fields]
        items = [g.minor(Type(scalar), depth, scope.inner(row), SMALL) for scalar in state.element.fields]
        parts = [op(name, g.member(total, at).draft, item.draft) for at, (name, item) in enumerate(zip(names, items))]
        step = g.joined(state.element, parts, SMALL)
    else:
        step = _stepped(g, total, depth, scope.inner(row, total))
    return g.function([total, row], step), init, array, SMALL, {}


def _stepped(g, state, depth, scope):
    """A loop's next state. It mostly depends on the last, so that a round that is lost or misplaced shows."""
    new = g.value(state.type, max(depth, 1), scope, SMALL)
    if not state.type.is_plain or g.chance(0.3):
        return new
    sources = (
        ["a * 3 + b", "b - a"]
        if state.type.is_integer
        else [g.wrapped("a * 2 + b")]
        if state.type.is_float
        else ["a ^ b"]
    )
    return formula(g.pick(sources), state.type, a=state, b=new)


def _associative(g, state):
    """Functions that are associative and, but for one, do not commute."""
    sources = ["r", "l"]
    if state.is_plain:
        zero = "False" if state.element == "bool" else "0"
        sources += [f"l if r == {zero} else r", f"r if l == {zero} else l", "max(l, r)"] * 2
    elif not state.shape:
        struct = state.element
        left, right = ([struct.part(side, at) for at in range(len(struct.fields))] for side in "lr")
        sources.append(struct.join([left[0], *right[1:]]))
        if struct.fields[0] not in EXACT:
            sources += [f"r if {right[0]} > {left[0]} else l"] * 3
        if len(set(struct.fields)) == 1 and Type(struct.fields[0]).is_integer:
            affine = [f"{left[0]} * {right[0]}", *(f"{a} * {right[0]} + {b}" for a, b in zip(left[1:], right[1:]))]
            sources += [struct.join(affine)] * 6
    return f"lambda l, r: {g.pick(sources)}"


@rule(8, lambda type: len(type.shape) < 3)
def reduce(g, type, depth, scope):
    f, init, array, bound, settings = _folded(g, type, g.some_array(depth, scope).shape[0], depth, scope)
    return _rounded(Term(node("Reduce", f, init.draft, array.draft, **settings), type, bound))


@rule(6, lambda type: bool(type.shape))
def scan(g, type, depth, scope):
    f, init, array, bound, settings = _folded(g, type.row, type.shape[0], depth, scope)
    return _rounded(Term(op("scan", f, init.draft, array.draft, **settings), type, bound))


@rule(0.7, lambda type: type.is_plain and len(type.shape) < 2)
def tuple_fold(g, type, depth, scope):
    state = Type(Struct((type.element, g.pick([type.element, g.scalar()])), g.chance(0.3)))
    whole = scan(g, type.of(state.element), depth, scope) if type.shape else reduce(g, state, depth, scope)
    return g.member(whole, 0)


@rule(0.7, lambda type: type.is_plain and type.is_number and not type.shape)
def best_by_choice(g, type, depth, scope):
    if g.is_real:  # a near tie may go either way
        return None
    whole = Type(type.element, (g.some_array(depth, scope).shape[0],))
    a, b, z = g.value(whole, depth, scope), g.minor(whole, depth, scope), g.minor(type, depth, scope)
    call = f"reduce(lambda m, p: p if p[0] {g.pick('<>')} m[0] else m, (z, z), zip(a, b))[{g.pick('01')}]"
    return formula(call, type, max(a.bound, b.bound, z.bound), a=a, b=b, z=z)


@rule(5)
def repeat(g, type, depth, scope):
    others = [g.pick([Type(g.element()), type.of(g.scalar())]) for _ in range(g.pick([0, 0, 1, 2]))]
    regs = [Term(reg(g.minor(each, depth, scope, SMALL).draft), each) for each in (type, *others)]
    rounds = g.pick([3, 0, 1, 2, 5, 9])
    if g.chance(0.6):
        rounds = text("i32(a) % 7 - 1", a=g.minor(Type(g.integer()), depth, scope).draft)
    counter = Term(reg(0), Type("i32"))
    is_while = g.chance(0.4)
    inner = scope.inner(*[counter] * is_while, *regs[::-1])
    updates = [put(each.draft, _stepped(g, each, depth if each is regs[0] else 0, inner).draft) for each in regs]
    if is_while:
        updates.append(put(counter.draft, op("add", counter.draft, 1)))
        holds = g.minor(Type("bool"), depth, inner)
        rounds = text(g.pick(["i < n", "i < n and holds", "(holds or i < 1) and i < n"]), i=counter.draft, n=rounds)
        rounds.ports |= {"holds": holds.draft} if "holds" in rounds.data["text"] else {}
    draft = loop(rounds, *updates)
    return Term(op("get_index", draft, 0) if updates[1:] else draft, type)
