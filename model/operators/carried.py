"""Finds the types of the values that a loop carries, whose starts may be literals."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ikun.model.ir.builder import Shape
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import BOOL, F32
from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import FAILED, Abandoned, BuildContext, Refusal, unfit
from ikun.model.language.values import (
    NEVER,
    Leaf,
    Literal,
    Untyped,
    Value,
    describe,
    is_data,
    leaves,
    scalar_of,
    with_leaves,
)
from ikun.model.operators.elements import resized
from ikun.model.operators.literals import carry, common_scalar, settle, typed, zip_leaves
from ikun.model.operators.sizes import agree, broadcast_to, check_before_loop, differ, grows

Step = Callable[[BuildContext, Value], Deep[Value]]  # from the carried value to its next


class LoopState(NamedTuple):
    form: Value  # the structure in which the leaves stand
    states: tuple[Node, ...]
    inits: tuple[Node, ...]
    steps: tuple[Node, ...]


class Start(NamedTuple):
    """A note: what a carried variable holds in the first round. Previews inside a loop show that round."""

    state: Node
    value: Node


def carried(
    ctx: BuildContext, start: Value, step: Step, what: str, var: Node | None = None, tries_defaults: bool = True
) -> Deep[LoopState]:
    """Elaborates a round. `what` names the carried value in messages, and `var` is the loop's index."""
    if not is_data(start):
        raise unfit(start, f"the start of {what} must be a number, an array, a tuple or a record")
    if not all(isinstance(leaf, Node) for leaf in leaves(start)):
        # Most literals end up with their default types, and then one pass is enough.
        if tries_defaults and (found := (yield from attempt(ctx, lambda trial: _round(trial, start, step, what, var)))):
            return found
        start = yield from _inferred(ctx, start, step, var)
    return (yield from _round(ctx, start, step, what, var))


def attempt(ctx: BuildContext, build: Callable[[BuildContext], Deep[LoopState]]) -> Deep[LoopState | None]:
    """The result if nothing is refused; otherwise None, and no trace of the attempt is left."""
    trial = ctx.trial()
    try:
        result: LoopState = yield build(trial)
    except (Refusal, Abandoned):
        return None
    if trial.trace.effects & FAILED:
        return None
    ctx.adopt(trial)
    return result


def _round(ctx: BuildContext, start: Value, step: Step, what: str, var: Node | None) -> Deep[LoopState]:
    b, form = ctx.b, settle(ctx, start)
    inits = leaves(form)
    states = [b.state(init.dtype, init.shape) for init in inits]
    inner, old = ctx.branch(), with_leaves(form, states)
    new = yield step(inner, old)
    varying = {*states, *([var] if var else [])}

    def conformed(pair: list[Value]) -> Node:
        state, value = pair
        assert isinstance(state, Node)
        if value is not NEVER and not isinstance(value, Leaf):
            raise unfit(value, f"the next value of {what} must be {describe(state)}")
        stretches = not isinstance(value, Node) and not (isinstance(value, Untyped) and value.shape)
        if isinstance(value, Node) and value.dtype is not state.dtype:
            message = f"{what} starts as {describe(old)}, but its next value is {describe(new)}"
            raise Refusal(message, "Cast one of them, so that they have one type.")
        node = typed(inner, value, state.dtype)
        pairs = [] if stretches else [(n, m) for n, m in zip(state.shape, node.shape) if n is not m]
        changes = any(differ(n, m) or grows(n, m) or not varying.isdisjoint(m.free) for n, m in pairs)
        if changes or (not stretches and len(node.shape) != len(state.shape)):
            message = f"the size of {what} would vary: it starts as {describe(old)}, and becomes {describe(new)}"
            raise Refusal(message, "Start it with the shape that it keeps, such as full(n, 0.0).")
        for sizes in pairs:
            agree(inner, sizes, f"{what} and its next value")
        return resized(b, node, state.shape)

    following = zip_leaves([old, new], conformed, f"{what} and its next value")
    if var and all(state.shape for state in states):
        check_before_loop(ctx, inner, [var], states)
    steps = inner.seal(following)
    for state, init in [*zip(states, inits), *([(var, b.zero)] if var else [])]:
        ctx.note(Start(state, init))
    return LoopState(form, tuple(states), tuple(inits), tuple(leaves(steps)))


def _inferred(ctx: BuildContext, start: Value, step: Step, var: Node | None) -> Deep[Value]:
    """`start` with each literal given the type that it meets in a round. What one takes may decide another."""
    current: list[Any] = [Literal(0) if leaf is NEVER else leaf for leaf in leaves(start)]
    literal = [not isinstance(leaf, Node) for leaf in current]
    made_later = (var or ctx.b.state(F32)).level
    while True:
        probes = [_probe(ctx, leaf) for leaf in current]
        old = with_leaves(start, probes)
        try:
            new = yield step(ctx.trial(), old)
            nexts = leaves(zip_leaves([old, new], lambda pair: pair[1], ""))
        except (Refusal, Abandoned):
            nexts = []
        nexts = nexts if len(nexts) == len(probes) else [NEVER] * len(probes)
        before = list(current)
        for place, (probe, following) in enumerate(zip(probes, nexts)):
            if isinstance(probe, Untyped):
                current[place] = _retyped(ctx, current[place], probe, following)
            shape = following.shape if literal[place] and isinstance(following, Leaf) else ()
            if len(shape) > len(probe.shape) and all(v.level < made_later for n in shape for v in n.free):
                current[place] = broadcast_leaf(ctx, current[place], shape, "the start and the next value")
        is_settled = all(leaf is old_leaf for leaf, old_leaf in zip(current, before))
        is_known = all(isinstance(leaf, Node) and isinstance(new, Leaf) for leaf, new in zip(current, nexts))
        kept_shapes = all(leaf.shape == old_leaf.shape for leaf, old_leaf in zip(current, before))
        if is_settled or (is_known and (kept_shapes or len(current) == 1)):
            return with_leaves(start, current)


def _probe(ctx: BuildContext, leaf: Leaf) -> Node | Untyped:
    """A carried variable. For a literal start it is itself a literal, which remembers the types that it meets."""
    if isinstance(leaf, Node) or leaf.default is BOOL:
        return ctx.b.state(scalar_of(leaf), leaf.shape)
    return Untyped(leaf.default, leaf.shape, (), lambda scalar, _: ctx.b.state(scalar, leaf.shape))


def _retyped(ctx: BuildContext, leaf: Literal | Untyped, probe: Untyped, following: Value) -> Leaf:
    met = [following.dtype] if isinstance(following, Node) else [s for s in probe.made if s is not probe.default]
    if met and met[0] is not BOOL and (met[0].is_float or not leaf.default.is_float):
        return typed(ctx, leaf, met[0])
    if isinstance(following, Literal | Untyped) and following.default is not BOOL:
        broader, _ = common_scalar([leaf, following], "the start and the next value")
        if broader is not leaf.default:
            return Untyped(broader, leaf.shape, (leaf,), lambda _, nodes: nodes[0])
    return leaf


def broadcast_leaf(ctx: BuildContext, leaf: Value, shape: Shape, what: str) -> Leaf:
    return carry(ctx, [leaf], lambda ctx, nodes: broadcast_to(ctx, nodes[0], shape, what), what)
