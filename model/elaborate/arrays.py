"""The rules for Map, Filter, Reduce and scatters."""

from ikun.model.elaborate.control import condition
from ikun.model.elaborate.loops import update_of_reg
from ikun.model.elaborate.terms import Term
from ikun.model.elaborate.visitor import LexicalScope, Visitor, rule
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Loop, Node, Scatter
from ikun.model.ir.scalars import BOOL, U8, U32
from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import READS, WRITES, BuildContext, Constrain, Refusal, unfit
from ikun.model.language.functions import function
from ikun.model.language.values import POISON, Value, is_data, leaves, map_leaves
from ikun.model.operators.arrays import element, tabulated
from ikun.model.operators.checked import on_type, primitive
from ikun.model.operators.elements import loop_vars, map_elements, read
from ikun.model.operators.folds import fold
from ikun.model.operators.literals import meet, settle, zip_leaves
from ikun.model.operators.scalar import ANY, BITS, NUMBERS, check_domain
from ikun.model.operators.sizes import agree, array_shape, broadcast, broadcast_to
from ikun.model.operators.structure import OUT_OF_RANGE, index_arrays, places, spread


@rule("Map")
def map_rule(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    f = yield visitor.port(term, "f", scope, ctx)
    arrays = yield from visitor.ports(term, "x", scope, ctx, least=1)
    body = function(f, "f", "f")
    var = ctx.b.var(agree(ctx, [array_shape(x, "x", port="x")[0] for x in arrays], "the arrays", arrays))
    return (yield from tabulated(ctx, [var], body, [element(ctx.b, settle(ctx, x), var) for x in arrays]))


@rule("Filter")
def _filter(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    f, x = (yield visitor.port(term, "f", scope, ctx)), (yield visitor.port(term, "x", scope, ctx))
    b, test, inner = ctx.b, function(f, "f", "f"), ctx.branch()
    var, x = b.var(array_shape(x, "x", port="x")[0]), settle(ctx, x)
    keep = condition(inner, (yield test.call(inner, [element(b, x, var)])), "the result of f", "f")
    if keep.shape:
        raise unfit(keep, "the result of f must be a single bool", "Fold it with any or all.", port="f")
    positions = b.positions(var, b.guard(inner.ok, keep))
    kept = b.var(positions.shape[0])
    return map_leaves(x, lambda node: b.tabulate([kept], b.index(node, b.index(positions, kept))))


@rule("Reduce")
def _reduce(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    values = []
    for port in ("f", "init", "x"):
        values.append((yield visitor.port(term, port, scope, ctx)))
    f, init, x = values
    return (yield from fold(ctx, f, init, x, "fold", term.data.get("associative", False), ports=True))


@rule("StateUpdate")
def _state_update(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    target = term.child("target")
    if target and target.kind == "Reg":
        return (yield from update_of_reg(visitor, ctx, term, scope))
    if not target or target.kind != "Extension" or target.data.get("name") != "get_index":
        old = yield visitor.port(term, "target", scope, ctx)
        yield visitor.port(term, "value", scope, ctx)
        raise unfit(old, "the target must be a Reg, or get_index(array, indices)", port="target")
    array, *indices = yield from visitor.ports(target, "args", scope, ctx, least=1)
    value, combine = (yield visitor.port(term, "value", scope, ctx)), term.data["combine"]
    if not indices:
        raise Refusal("the target's get_index has no index", port="target")
    if POISON in (array, *indices) or not is_data(value):
        raise unfit(POISON if is_data(value) else value, "the value must be a number or an array", port="value")
    nodes = index_arrays(ctx, array, indices)
    if any(node.shape for node in nodes) and not scope.atomic and visitor.compiling:
        message = "it scatters with an array of indices, which may collide, and has no AtomicConstraint"
        raise Refusal(message, "Put it under a WithConstraint with an AtomicConstraint.", Constrain("AtomicConstraint"))
    ctx.does(*((WRITES, "scatters") if combine == "set" else (READS | WRITES, f"scatters with {combine}")))
    return _scatter(ctx, array, nodes, value, combine)


def _scatter(ctx: BuildContext, array: Value, indices: list[Node], value: Value, combine: str) -> Value:
    b, outer, what = ctx.b, broadcast(ctx, indices, "the indices"), "the array and the scattered value"
    first = leaves(array)[0]
    is_whole = len(leaves(array)) == 1 and len(first.shape) == len(indices)
    if not outer:
        ctx.require(places(ctx, first.shape, indices, ())[1], OUT_OF_RANGE)

    def field(pair: list[Value]) -> Node:
        base, new = meet(ctx, pair, what)
        new = broadcast_to(ctx, new, (*outer, *base.shape[len(indices) :]), what)
        if combine != "set":
            check_domain(combine, NUMBERS if combine == "add" else BITS if "bit" in combine else ANY, [base])
        elif outer and not is_whole:
            return _last_writer_wins(ctx, base, indices, new)
        variables = loop_vars(b, new.shape, [base, new, *indices])
        found, valid = places(ctx, base.shape, indices, variables[: len(outer)])
        valid = b.true if valid is b.true or not outer else b.check(valid, ctx.fault(OUT_OF_RANGE))
        at = (*found, *variables[len(outer) :])
        update = Scatter(
            tuple(variables), base, valid, read(b, new, variables), at, on_type(combine, base.dtype), bool(outer)
        )
        return _checked_sums(ctx, update) if ctx.safe and combine == "add" else _apply(b, update)

    return zip_leaves([array, spread(value, array)], field, what)


def _apply(b: Builder, update: Scatter) -> Node:
    if update.atomic and update.base.dtype.is_fp8:  # atomics have no 8-bit floats, so their bits are set
        codes = map_elements(b, update.base, lambda old: b.bitcast(old, U8))
        codes = b.scatter(update._replace(base=codes, value=b.bitcast(update.value, U8)))
        return map_elements(b, codes, lambda code: b.bitcast(code, update.base.dtype))
    if update.combine != "ne":
        return b.scatter(update)
    # Exclusive or of bools is no monoid of the IR: it is done on integers.
    base, value = map_elements(b, update.base, lambda old: b.cast(old, U32)), b.cast(update.value, U32)
    bits = b.scatter(update._replace(base=base, value=value, combine="bit_xor"))
    return map_elements(b, bits, lambda bit: b.cast(bit, BOOL))


def _checked_sums(ctx: BuildContext, update: Scatter) -> Node:
    """A scatter that adds, inside a SafeContext: one update at a time, each with its check."""
    b = ctx.b

    def updated(array: Node, variables: tuple[Node, ...]) -> Node:
        if variables:
            state = b.state(array.dtype, array.shape)
            return ctx.loop("fold", Loop(variables[0], (state,), (array,), (updated(state, variables[1:]),)))[0]
        total = primitive(ctx, "add", b.index(array, *update.indices), update.value)
        return b.scatter(Scatter((), array, update.valid, b.guard(update.valid, total), update.indices, "set", False))

    return updated(update.base, update.vars)


def _last_writer_wins(ctx: BuildContext, base: Node, indices: list[Node], new: Node) -> Node:
    """Sets rows or records, never mixing two updates in one: finds each place's last update, and gathers that."""
    b, count = ctx.b, len(indices)
    outer = new.shape[: len(new.shape) - len(base.shape) + count]
    variables = loop_vars(b, outer, [*base.shape[:count], *indices])
    found, valid = places(ctx, base.shape, indices, variables)
    number = variables[0]
    for variable in variables[1:]:
        number = b.prim("add", b.prim("mul", number, variable.extent), variable)
    nobody = b.tabulate(loop_vars(b, base.shape[:count], ()), b.const(-1))
    checked = b.check(valid, ctx.fault(OUT_OF_RANGE))
    writers = b.scatter(Scatter(tuple(variables), nobody, checked, number, tuple(found), "max", True))
    ctx.after(b.force(writers))
    at = loop_vars(b, base.shape, [base, new, writers])
    writer = rest = b.index(writers, *at[:count])
    source = []
    for length in outer[:0:-1]:
        source.append(b.prim("remainder", rest, length))
        rest = b.prim("quotient", rest, length)
    written = b.index(new, rest, *source[::-1], *at[count:])
    return b.tabulate(at, b.choose(b.prim("lt", writer, b.zero), b.index(base, *at), written))
