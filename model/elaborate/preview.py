"""Any one node as the output of a program, to show its value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ikun.model.elaborate import Elaboration
from ikun.model.elaborate.inputs import argument
from ikun.model.errors import RunError
from ikun.model.evaluate import ForeignCall, UncheckedAccess, evaluate
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Loop, Node, walk
from ikun.model.ir.primitives import Array
from ikun.model.ir.program import Argument, Program
from ikun.model.ir.scalars import I64
from ikun.model.language.build_context import Refusal
from ikun.model.language.values import NEVER, Exit, is_data, leaves, map_leaves, with_leaves
from ikun.model.operators.carried import Start
from ikun.model.operators.literals import settle

MOST_ROUNDS = 10_000  # that are counted of a while loop


@dataclass(frozen=True)
class Preview:
    """A program with the output `value`. Inside Maps it also has `counts`: how many elements each of them has."""

    program: Program
    axes: int  # how many enclosing Maps an element can be chosen in, the outermost first
    first_round: bool  # the node is in a Repeat or a fold, and this is its value in the first round
    last_round: Program | None = None  # if the node is a Repeat or in one: its `value` is the last that can be chosen

    def run(self, inputs: Mapping[str, Any], foreign: ForeignCall | None = None) -> tuple[Array, tuple[int, ...]]:
        """The value, and the counts. Raises RunError."""
        try:
            outputs = evaluate(self.program, inputs, foreign)
        except UncheckedAccess:  # the checks of an enclosing Map's operands are not part of the program
            raise RunError("what this function is applied to fails a check") from None
        return outputs["value"], tuple(outputs["counts"].tolist()) if self.axes else ()


def preview(elaboration: Elaboration, id: str, element: Sequence[int] = (), round: int | None = None) -> Preview | None:
    """None for a node that has no data. An index of `element` that is missing is 0; one too large is the last.

    A Repeat, or the innermost round the node, is stopped after `round` rounds, if that is given.
    """
    trace = next(iter(elaboration.visits.get(id, ())), None)
    if trace is None:
        return None
    value = trace.value.value if isinstance(trace.value, Exit) else trace.value
    if value is NEVER or not is_data(value):
        return None
    visitor = elaboration.visitor
    b, ctx = visitor.b, visitor.root_context(trace.term)
    starts = {n.state: n.value for visit in elaboration.traces for n in visit.notes if isinstance(n, Start)}
    try:
        ctx.after(trace.ok or b.true)
        value = ctx.seal(settle(ctx, value))
    except Refusal:
        return None
    own = next((note for note in trace.notes if isinstance(note, Loop)), None)
    loops = {state: n for visit in elaboration.traces for n in visit.notes if isinstance(n, Loop) for state in n.states}
    if own and round is not None:
        value = with_leaves(value, own.states)
    around = [leaf for bound in trace.scope.bindings.values() for leaf in leaves(bound) if isinstance(leaf, Node)]
    pending, variables = [*leaves(value), *around], set[Node]()
    while pending:
        found = pending.pop().free - variables
        variables |= found
        pending += [starts[variable] for variable in found if variable in starts]
        pending += [_stopped(b, loops[variable], b.zero)[0] for variable in found if variable in loops]
    repeat = own or next(
        (loops[each] for each in sorted(variables, key=lambda each: -each.level) if each in loops), None
    )
    chosen: dict[Node, Node] = {}
    counts, ctx = list[Node](), ctx.branch()

    def choose(variable: Node) -> Node:
        if variable.op == "var":
            count = _substituted(b, variable.extent, chosen)
            ctx.require(b.prim("lt", b.zero, count), "there is no element to show")
            if variable not in starts:
                counts.append(count)
                wanted = element[len(counts) - 1] if len(counts) <= len(element) else 0
                return b.prim("min", b.const(max(wanted, 0)), b.prim("sub", count, b.one))
        return _substituted(b, starts[variable], chosen)

    for variable in sorted(variables, key=lambda variable: variable.level):
        if variable.op != "var" and variable not in starts:
            return None
        if repeat and round is not None and variable in repeat.states and variable not in chosen:
            outside = dict(chosen)  # the loop binds its states itself
            after = _stopped(b, repeat, b.const(round))
            chosen |= {state: _substituted(b, node, outside) for state, node in zip(repeat.states, after)}
        if variable not in chosen:
            chosen[variable] = choose(variable)
    outputs = [argument("value", id, ctx.seal(map_leaves(value, lambda node: _substituted(b, node, chosen))))]
    outputs += [argument("counts", id, b.guard(ctx.ok, b.stack(counts)))] if counts else []

    def program(outputs: list[Argument]) -> Program:
        roots = (node for output in outputs for node in output.fields.values())
        read = (node for node in walk(roots) if node.op in ("input", "size"))
        names = visitor.inputs.needed({node.attr if node.op == "size" else node.attr[0] for node in read})
        return Program("preview", b, tuple(map(visitor.inputs.argument, sorted(names))), tuple(outputs))

    last_round, stepped = None, set(repeat.states) if repeat and round is not None else set()
    if repeat:
        total = repeat.var.extent if repeat.var else _stopped(b, repeat, b.const(MOST_ROUNDS))[-1]
        outside = {variable: node for variable, node in chosen.items() if variable not in repeat.states}
        last = b.prim("max", b.prim("sub", _substituted(b, total, outside), b.zero if own else b.one), b.zero)
        last_round = program([argument("value", id, b.guard(ctx.ok, last))])
    return Preview(program(outputs), len(counts), len(counts) < len(variables - stepped), last_round)


def _stopped(b: Builder, loop: Loop, most: Node) -> list[Node]:
    """The states of a Repeat after at most that many rounds, and last how many it ran."""
    done = b.state(I64)
    if loop.var:
        goes_on = b.prim("lt", done, b.prim("min", most, loop.var.extent))
    else:
        goes_on = b.choose(b.prim("lt", done, most), loop.condition or b.false, b.false)
    steps = (*loop.steps, b.prim("add", done, b.one))
    return b.loop("while", Loop(None, (*loop.states, done), (*loop.inits, b.zero), steps, condition=goes_on))


def _substituted(b: Builder, root: Node, chosen: Mapping[Node, Node]) -> Node:
    new = dict(chosen)
    for node in walk([root]):
        if node not in new and not node.free.isdisjoint(chosen):
            new[node] = b.remake(node, [new.get(arg, arg) for arg in node.args])
    return new.get(root, root)
