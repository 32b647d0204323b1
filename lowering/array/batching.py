"""Turns a map of loops over large arrays, or of scatters, inside out, so that no thread has such an array to itself."""

from collections.abc import Callable, Mapping

from ikun.lowering.analysis.forms import carries_much, is_for_host, results_of
from ikun.lowering.analysis.placement import Need, Placement
from ikun.lowering.array.demand import is_needed_alike
from ikun.lowering.array.fuse import FUSION
from ikun.lowering.array.rewrite import Rewriter, Rules, replaced
from ikun.lowering.target import fits_locally
from ikun.lowering.trace import Log
from ikun.model.ir.node import Loop, Node, Scatter, walk
from ikun.model.ir.program import Program

BATCHING = Rules()
_Join = Callable[[Rewriter, Node, Node], Mapping[Node, Node]]
"""Takes a loop and the variable of the map round it. For each of the loop's results, gives what stands for it."""


def _inside_out(rw: Rewriter, outer: Node, suits: Callable[[Placement, Node], bool], join: _Join) -> Node | None:
    """`outer` with the first loop in it that `suits` made one loop for all of its rounds."""
    placement = rw.placement

    def first(loop: Node) -> Node | None:
        var = loop.args[0]
        for node, need in reversed(placement.body(loop).inside.items()):
            regular = all(var not in size.free for own in node.args[: node.bound] for size in own.args)
            regular = regular and all(var not in size.free for size in node.shape)
            if not (suits(placement, node) and var in node.free and regular):
                continue
            if (
                need > Need.MAYBE
                or placement.safe(node)
                or is_needed_alike(rw.b, placement, loop, node, frozenset([var]))
            ):
                return node
        return None

    if not outer.depth or any(var.op == "var" for var in outer.args[0].extent.free) or not first(outer):
        return None
    var = rw.b.var(outer.args[0].extent)
    fresh = rw.b.remake(outer, [var, *outer.args[1:-1], rw.substitute(outer.args[-1], {outer.args[0]: var})])
    if not (inner := first(fresh)):
        return None
    rw.b.origins = inner.origins
    (element,) = replaced(rw.b, fresh.args[-1:], join(rw, inner, var))
    rw.b.origins = outer.origins
    return rw.b.remake(outer, [*fresh.args[:-1], element])


def _for_all(rw: Rewriter, var: Node, value: Node) -> Node:
    array = value.args[0] if value.op == "index" and value.args[1] is var else None
    if array and var not in array.free and array.shape[0] is var.extent:
        return array
    own = rw.b.var(var.extent)
    return rw.b.tabulate([own], rw.substitute(value, {var: own}))


def _is_large_host_loop(placement: Placement, node: Node) -> bool:
    return is_for_host(placement, node) and carries_much(node)


def _joined_loop(rw: Rewriter, whole: Node, var: Node) -> dict[Node, Node]:
    b, loop = rw.b, Loop.of(whole)
    turn = b.var(loop.var.extent) if loop.var else None
    states = tuple(b.state(state.dtype, (var.extent, *state.shape)) for state in loop.states)
    own = {old: b.index(new, var) for old, new in zip(loop.states, states)}
    own |= {loop.var: turn} if loop.var and turn else {}
    own |= {operand: rw.substitute(element, own) for operand, element in zip(loop.operands, loop.elements)}
    steps, condition = [rw.substitute(step, own) for step in loop.steps], None
    if loop.condition and var in (condition := rw.substitute(loop.condition, own)).free:
        # Those that have ended wait for the others.
        steps = [b.choose(condition, step, own[state]) for state, step in zip(loop.states, steps)]
        each = b.var(var.extent)
        condition = b.reduce("or", each, b.false, rw.substitute(condition, {var: each}))
    for old, new in zip(loop.states, states):
        new.label = old.label
    inits = tuple(_for_all(rw, var, init) for init in loop.inits)
    changed = {new: step for new, step, old, was in zip(states, steps, loop.states, loop.steps) if was is not old}
    nexts = (_for_all(rw, var, changed[state]) if state in changed else state for state in states)
    results = b.loop(whole.op, Loop(turn, states, inits, tuple(nexts), condition=condition))
    rounds = [b.var(turn.extent)] if turn and whole.op == "scan" else []
    return {old: b.tabulate(rounds, b.index(new, *rounds, var)) for old, new in zip(results_of(b, whole), results)}


@BATCHING.on("tabulate reduce", "join loops")
def _join_loops(rw: Rewriter, node: Node) -> Node | None:
    """A loop over large arrays for each element is one loop, whose rounds take all their arrays together."""
    return _inside_out(rw, node, _is_large_host_loop, _joined_loop)


def _joined_scatter(rw: Rewriter, node: Node, var: Node) -> dict[Node, Node]:
    b, update = rw.b, Scatter.of(node)
    fresh = {old: b.var(old.extent) for old in (var, *update.vars)}
    valid, value, *indices = (rw.substitute(arg, fresh) for arg in node.args[node.bound + 1 :])
    base, atomic = _for_all(rw, var, update.base), update.atomic and bool(update.vars)
    whole = Scatter(tuple(fresh.values()), base, valid, value, (fresh[var], *indices), update.combine, atomic)
    return {node: b.index(b.scatter(whole), var)}


@BATCHING.on("tabulate reduce", "join scatters")
def _join_scatters(rw: Rewriter, node: Node) -> Node | None:
    """A scatter for each element is one scatter, into all their arrays."""

    def is_large(_: Placement, inner: Node) -> bool:
        if inner.op != "scatter":
            return False
        update = Scatter.of(inner)
        in_order = update.atomic and inner.dtype.bytes == 8 and not rw.log.target.wide_atomics
        return not in_order and not (fits_locally(inner.shape) and fits_locally([var.extent for var in update.vars]))

    return _inside_out(rw, node, is_large, _joined_scatter)


def batch(program: Program, log: Log) -> Program:
    """On the CPU a task does better with an array of its own, which stays in its cache."""
    inner = (node for node in walk(program.roots) if node.op in ("fold", "scan", "while", "scatter") and node.free)
    if not log.target.gpu or not any(root.depth for root in program.roots) or not any(inner):
        return program
    return Rewriter(program.builder, [*BATCHING, *(FUSION if program.fused else ())], log).program(program)
