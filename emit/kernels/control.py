"""Branches, loops and barriers as C statements."""

from ikun.emit.c import tree
from ikun.emit.c.printer import COLUMNS
from ikun.emit.c.terms import Term
from ikun.emit.c.tree import Assign, Binary, Block, Declare, Evaluate, Literal, Var
from ikun.emit.host.cuda.assertion import string_literal
from ikun.emit.kernels.body import BRIEF, Body, Handler
from ikun.emit.kernels.inlining import Cargo
from ikun.lowering.kernel.builder import scalar_of
from ikun.lowering.kernel.ir import Op, Region, Value
from ikun.lowering.kernel.termination import may_spin
from ikun.model.ir.scalars import BOOL


def _declare_before(body: Body, op: Op, but: tuple[Value, ...] = ()) -> None:
    """Nothing waits across a loop, a barrier or a block of statements, but what is only a name for memory."""
    body.values.declare_all(lambda value: value in but or value in body.repeatable)
    if op.name != "if":  # an arm runs once, so its own stores come soon enough to declare the rest
        body.values.declare_before(body.memory.effects(op).may_change, but)


def _barrier(body: Body, op: Op) -> None:
    _declare_before(body, op)
    body.add(Evaluate(op.origins, Var(body.terms.dialect.barriers[op.name + ".device" * bool(op.attr)])))


def _return(body: Body, op: Op) -> None:
    body.values.declare_before()
    body.add(tree.Jump(op.origins, "return"))


def _fail(body: Body, op: Op) -> None:
    body.values.declare_before()
    message = tree.Unary("!", tree.Literal(string_literal(op.attr)))
    body.add(tree.Evaluate(op.origins, tree.Call("assert", (message,))))


def _comment(body: Body, op: Op) -> None:
    body.add(tree.Comment(op.origins, op.attr))


def _if(body: Body, op: Op) -> None:
    (condition,), cargo = body.take(op)
    effects = body.memory.effects(op)
    if len(op.results) != 1 or effects.writes or effects.side_effects:
        _declare_before(body, op)
    body.values.declare_before()
    results = op.results
    # The names come first, so that the arms cannot take them.
    inherited = body.destinations.get(results[0]) if len(results) == 1 else None
    names = [inherited] if inherited else [body.scope.declare(body.hints.of(op, value)) for value in results]
    arms: list[tuple[Block, list[Term], Cargo]] = []
    for region in op.regions:
        for value, name in zip(region.yields, names):
            if body.uses[value] == 1 and region.ops and region.ops[-1].results == (value,):
                body.destinations[value] = name
        with body.inside(op) as block:
            body.run(region)
            brought = Cargo(op.origins)
            arms.append((block, body.values.take(region.yields, brought, COLUMNS - body.indent - 30), brought))
            body.values.declare_before()
    if len(results) == 1 and not any(any(block) for block, _, _ in arms):
        term = body.terms.choice(condition, arms[0][1][0], arms[1][1][0], scalar_of(results[0]))
        for _, _, brought in arms:
            cargo.add(brought)
        if not inherited:
            body.scope.release(names[0])
        body.define(op, term, cargo)
        return
    # An `else` that only gives constants becomes the starting values.
    preset = not inherited and not any(arms[1][0]) and all(term.number is not None for term in arms[1][1])
    for value, name, start in zip(results, names, arms[1][1]):
        if not inherited:
            body.add(Declare(op.origins, body.terms.spell(scalar_of(value)), name, start.expr if preset else None))
        body.values.known[value] = Term(Var(name), body.terms.c_type(scalar_of(value)))
    for block, terms, brought in arms[: 1 if preset else 2]:
        given = ((name, term) for name, term in zip(names, terms) if body.terms.show(term.expr) != name)
        block += [Assign(brought.origins or body.origins, Var(name), term.expr) for name, term in given]
    then, otherwise = arms[0][0], arms[1][0]
    if not any(then):
        condition, then, otherwise = body.terms.negation(condition), otherwise, then
    inner = [statement for statement in then if statement]
    if not any(otherwise) and len(inner) == 1 and isinstance(inner[0], tree.If) and not any(inner[0].otherwise):
        condition, then = Term(Binary("&&", condition.expr, inner[0].condition), BOOL), inner[0].then
        cargo.origins |= inner[0].origins
    body.add(tree.If(cargo.origins, condition.expr, then, otherwise))


def _counted(body: Body, op: Op) -> None:
    values = body.values
    for bound in op.operands[1:]:  # C evaluates it in every round
        cargo = values.cargo(bound)
        if cargo and bound not in body.repeatable and (cargo.reads or cargo.ordered or values.width(bound) > BRIEF):
            values.declare(bound)
    _declare_before(body, op, but=tuple(bound for bound in op.operands if bound not in body.repeatable))
    (start, stop, *step), cargo = body.take(op)
    region = op.regions[0]
    counter = region.arguments[0]
    with body.inside(op) as block:
        name = body.bind(counter, body.hints.of_counter(counter, body.scope))
        if region.ops and (guard := region.ops[-1]).name == "if" and guard.attr == counter.name:
            body.run(Region(ops=region.ops[:-1]))
            _break_unless(body, guard)
        else:
            body.run(region)
    origins = cargo.origins
    advanced = Binary("+", Var(name), step[0].expr) if step else Binary("*", Var(name), Literal("2"))
    first = Declare(origins, body.terms.spell(scalar_of(counter)), name, start.expr)
    body.add(
        tree.For(
            origins, first, Binary("<", Var(name), stop.expr), Assign(origins, Var(name), advanced), block, op.attr
        )
    )


def _break_unless(body: Body, guard: Op) -> None:
    """The rounds after the first that fails then cost nothing, and the compiler keeps no predicate for each."""
    (condition,), cargo = body.take(guard)
    body.values.declare_before()
    body.add(tree.If(cargo.origins, body.terms.negation(condition).expr, [tree.Jump(guard.origins, "break")], []))
    body.run(guard.regions[0])


def _while(body: Body, op: Op) -> None:
    _declare_before(body, op)
    test, rounds = op.regions
    cargo = Cargo(op.origins)
    with body.inside(op) as block:
        body.run(test)
        (holds,) = body.values.take(test.yields, cargo, 2 * COLUMNS)
        body.values.declare_before()
        if any(block):
            leave: Block = [tree.Jump(body.origins, "break")]
            body.add(tree.If(cargo.origins, body.terms.negation(holds).expr, leave, []))
            holds = body.terms.literal(True, BOOL)
        if may_spin(op, body.makers):
            body.add(Evaluate(op.origins, tree.Call("keep_looping", ())))
        body.run(rounds)
    body.add(tree.While(cargo.origins, holds.expr, block, op.attr))


CONTROL: dict[str, Handler] = {
    **dict.fromkeys(["barrier", "warp_barrier", "fence"], _barrier),
    **dict.fromkeys(["for", "doubling"], _counted),
    "if": _if,
    "while": _while,
    "return": _return,
    "fail": _fail,
    "comment": _comment,
}
