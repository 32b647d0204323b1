"""The rules for contexts, constraints, schedules, resources, Meta and foreign calls: none changes a value."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ikun.model.elaborate.arrays import map_rule
from ikun.model.elaborate.comptime import evaluated
from ikun.model.elaborate.control import force, marked
from ikun.model.elaborate.functions import InputUse
from ikun.model.elaborate.imports import read_source
from ikun.model.elaborate.inputs import build_value
from ikun.model.elaborate.terms import Term
from ikun.model.elaborate.visitor import LexicalScope, Visitor, rule, upstream
from ikun.model.ir.node import Foreign, MarkKind, Node
from ikun.model.ir.scalars import Scalar
from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import (
    DIVERGES,
    FAILED,
    FOREIGN,
    PANICS,
    READS,
    WRITES,
    BuildContext,
    EffectNote,
    Refusal,
    Trace,
    unfit,
)
from ikun.model.language.functions import Derived, Inlinable
from ikun.model.language.kinds import KINDS, Sort
from ikun.model.language.types import Type
from ikun.model.language.values import (
    NEVER,
    NOTHING,
    POISON,
    Exit,
    Leaf,
    Literal,
    Modifier,
    Struct,
    Text,
    Value,
    describe,
    is_data,
    leaves,
    shape_of,
)
from ikun.model.operators.elements import resized
from ikun.model.operators.literals import settle_leaf, typed, zip_leaves
from ikun.model.operators.sizes import agree, differ, elementwise, integer, normal

_CONTEXT_MARKS: dict[str, MarkKind] = {
    "GpuContext": "gpu", "CpuContext": "cpu", "AsyncContext": "async", "SpatialContext": "spatial",
    "ResourceContext": "resource", "GpuMap": "gpu", "CpuMap": "cpu",
}  # fmt: skip
_SCHEDULE_MARKS: dict[str, MarkKind] = {
    "Tiled": "tiled",
    "Unrolled": "unrolled",
    "Vectorized": "vectorized",
    "Scheduled": "scheduled",
}
_ALLOWED = {
    "Pure": 0, "ReadOnly": READS, "WriteOnly": WRITES, "ReadWrite": READS | WRITES, "Panic": READS | WRITES | PANICS,
    "Diverge": READS | WRITES | PANICS | DIVERGES,
}  # fmt: skip


class InputModifier(NamedTuple):
    """A note: an ownership or a layout for an input."""

    name: str
    modifier: str


def input_behind(trace: Trace, past_layouts: bool = True) -> str | None:
    """The input that a visit gives, through any constraints and layouts."""
    wrappers = ("WithConstraint", "Wire", *("SoALayout", "AoSLayout") * past_layouts)
    while trace.term and trace.term.kind in wrappers and trace.children:
        trace = trace.children[-1]
    uses = [note.name for note in trace.notes if isinstance(note, InputUse)]
    return uses[0] if uses and not (isinstance(trace.value, Node) and trace.value.op == "size") else None


def _on_results(ctx: BuildContext, value: Value, change: Callable[[BuildContext, Value], Value]) -> Value:
    """Applies `change` to a value, to the result of a function, or to both paths of a Return."""
    if isinstance(value, Exit):
        return Exit(value.cond, _on_results(ctx, value.value, change), _on_results(ctx, value.rest, change))
    if not isinstance(value, Inlinable):
        return change(ctx, value) if is_data(value) and value is not NEVER else value

    def call(caller: BuildContext, args: Sequence[Value]) -> Deep[Value]:
        result = yield value.call(caller, args)
        inner = caller.on_behalf_of(ctx)
        with _naming_node(ctx):
            result = _on_results(inner, result, change)
        caller.adopt(inner)
        return result

    return Derived(call)


@contextmanager
def _naming_node(ctx: BuildContext) -> Iterator[None]:
    """An error during a call is reported on the caller, so its message names the node that wraps the function."""
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"in {ctx.title} '{ctx.trace.node}': {refusal.message}", refusal.mend) from None


def _with_safety(function: Inlinable, safe: bool) -> Inlinable:
    """A context round a function says whether it is checked, wherever it is called."""

    def call(caller: BuildContext, args: Sequence[Value]) -> Deep[Value]:
        inner = caller.branch()
        inner.safe = safe
        result: Value = yield function.call(inner, args)
        caller.after(inner.ok)
        return result

    return Derived(call)


@rule(*(kind.name for kind in KINDS.values() if kind.gives in (Sort.CONTEXT, Sort.CONSTRAINT)))
def _context_or_constraint(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    if term.kind != "TypeConstraint":
        return Modifier(term.kind, next(iter(term.data.values()), None))
    sizes = yield from visitor.ports(term, "sizes", scope, ctx)
    type: Type = term.data["type"]
    named = {name: value for name, value in zip(type.size_names(), sizes) if value is not NOTHING}
    return Modifier(term.kind, (type, {name: normal(ctx.b, integer(ctx, named[name], f"'{name}'")) for name in named}))


def _modifier(value: Value, sort: str) -> Modifier:
    if not isinstance(value, Modifier) or not value.kind.endswith(sort.title()):
        example = "a GpuContext" if sort == "context" else "a TypeConstraint"
        raise unfit(value, f"port '{sort}' takes a {sort}, such as {example}", port=sort)
    return value


def _hinted(ctx: BuildContext, value: Value, kind: MarkKind, setting: str | int | None = None) -> Value:
    if isinstance(value, Literal):
        ctx.warn("a literal takes no computing, so this has no effect")
    return marked(ctx, value, kind, setting)


@rule("WithContext")
def _with_context(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    context = yield visitor.port(term, "context", scope, ctx)
    kind = context.kind if isinstance(context, Modifier) else ""
    inside = scope._replace(safe=kind == "SafeContext")
    if kind == "ComptimeContext":
        return (yield from _meta(visitor, ctx, term, inside))
    body: Value = yield visitor.port(term, "body", inside, ctx)
    _modifier(context, "context")
    if isinstance(body, Inlinable):
        body = _with_safety(body, inside.safe)
    if kind == "SafeContext":
        return body
    return _on_results(ctx, body, lambda ctx, value: _hinted(ctx, value, _CONTEXT_MARKS[kind]))


@rule("Meta")
def _meta(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    inner = ctx.trial()
    body = yield visitor.port(term, "body", scope, inner)
    ctx.trace.children += inner.trace.children
    ctx.trace.notes += inner.trace.notes
    ctx.trace.effects |= inner.trace.effects & FAILED
    if body is POISON or isinstance(body, Exit):
        raise unfit(body, "the body must be a value")
    if inner.trace.effects & FOREIGN:
        raise Refusal("a CrossLangCall cannot be evaluated while compiling", "Move it out of the Meta.")
    if isinstance(body, Inlinable):
        return _on_results(ctx, body, lambda ctx, value: evaluated(visitor, ctx, value, ctx.b.true))
    return evaluated(visitor, ctx, body, inner.ok)


@rule("WithConstraint")
def _with_constraint(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    constraint = yield visitor.port(term, "constraint", scope, ctx)
    is_atomic = constraint is POISON or (isinstance(constraint, Modifier) and constraint.kind == "AtomicConstraint")
    body: Value = yield visitor.port(term, "body", scope._replace(atomic=scope.atomic or is_atomic), ctx)
    modifier = _modifier(constraint, "constraint")
    if body is POISON:
        return body
    match modifier.kind:
        case "TypeConstraint":
            if not is_data(body) and not isinstance(body, Exit):
                raise unfit(body, f"the body must be {modifier.setting[0]}", port="body")
            return _on_results(ctx, body, lambda ctx, value: _with_type(ctx, value, term, *modifier.setting))
        case "EffectConstraint":
            return _with_effect(ctx, ctx.trace.children[-1:], body, modifier.setting)
        case "OwnershipConstraint":
            name = input_behind(ctx.trace.children[-1])
            if name is None:
                raise Refusal(f"{modifier.setting} ownership is for an input, and the body is not one", port="body")
            ctx.note(InputModifier(name, modifier.setting))
        case "AtomicConstraint" if not any(child.scatters for child in term.children()):
            ctx.warn("there is no scatter in the body for the AtomicConstraint to apply to")
    return body


def _with_type(ctx: BuildContext, body: Value, term: Term, type: Type, sizes: dict[str, Node]) -> Value:
    b, found = ctx.b, dict(sizes)
    wrong = Refusal(f"the body has type {describe(body)}, not {type}", "Cast the body, or change the constraint.")
    if term.unit.module:  # a library cannot know its user's sizes: a new name stands for whatever is there
        found = {size: length for size, length in zip(type.sizes, shape_of(body)) if isinstance(size, str)} | found
    if any(name not in found for name in type.size_names()):
        raise wrong

    def field(pair: list[Value]) -> Node:
        wanted, leaf = pair
        assert isinstance(wanted, Node)
        if not isinstance(leaf, Leaf) or (isinstance(leaf, Node) and leaf.dtype is not wanted.dtype):
            raise wrong
        node = typed(ctx, leaf, wanted.dtype)
        if not isinstance(leaf, Literal):
            if len(node.shape) != len(wanted.shape) or any(map(differ, node.shape, wanted.shape)):
                raise wrong
            for lengths in zip(wanted.shape, node.shape):
                agree(ctx, lengths, f"the body and {type}")
        return resized(b, node, wanted.shape)

    model = build_value(b, type, found.__getitem__, lambda *field: b.input("", *field))
    if isinstance(model, Struct) and not (
        isinstance(body, Struct) and (body.names, body.rank) == (model.names, model.rank)
    ):
        raise wrong
    result = zip_leaves([model, body], field, "the body and the constraint")
    return body if leaves(result) == leaves(body) else result


def _with_effect(ctx: BuildContext, traces: Sequence[Trace], body: Value, effect: str) -> Value:
    forbidden = _ALLOWED["Diverge"] & ~_ALLOWED[effect]
    for trace in upstream(traces, forbidden) if forbidden else ():
        for note in trace.notes:
            if isinstance(note, EffectNote) and note.effects & forbidden:
                made = _ALLOWED["Diverge"] & (note.effects | traces[0].effects)
                least = next(name for name, allowed in _ALLOWED.items() if not made & ~allowed)
                message = f"the body is not {effect}: node '{trace.node}' {note.how}"
                raise Refusal(message, f"Its effect is {least}.")
    if not isinstance(body, Inlinable):
        return body

    def call(caller: BuildContext, args: Sequence[Value]) -> Deep[Value]:
        inner = caller.trial()
        try:
            result = yield body.call(inner, args)
        finally:
            caller.adopt(inner)
        with _naming_node(ctx):
            return _with_effect(caller, [inner.trace], result, effect)

    return Derived(call)


def _data(value: Value, port: str) -> Value:
    if not is_data(value):
        raise unfit(value, f"'{port}' must be a number, an array, a tuple or a record", port=port)
    return value


@rule("Pipe")
def _pipe(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    body, name = (yield visitor.port(term, "body", scope, ctx)), (yield visitor.port(term, "metadata", scope, ctx))
    if not isinstance(name, Text):
        raise unfit(name, "the stage's name must be a string", "Wire a StringConstant.", port="metadata")
    return _hinted(ctx, _data(body, "body"), "stage", name.value)


@rule(*_SCHEDULE_MARKS, *(f"{kind}Map" for kind in _SCHEDULE_MARKS if f"{kind}Map" in KINDS))
def _schedule(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    kind = term.kind.removesuffix("Map")
    x = yield visitor.port(term, "x", scope, ctx) if kind == term.kind else map_rule(visitor, ctx, term, scope)
    return _hinted(ctx, _data(x, "x"), _SCHEDULE_MARKS[kind], next(iter(term.data.values())))


@rule("GpuMap", "CpuMap")
def _placed_map(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    ctx.safe = False  # like any other context, it ends the reach of a SafeContext
    result = yield map_rule(visitor, ctx, term, scope._replace(safe=False))
    return marked(ctx, result, _CONTEXT_MARKS[term.kind])


@rule("SoALayout", "AoSLayout", "SoAMap")
def _layout(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    is_map = term.kind == "SoAMap"
    x = _data((yield map_rule(visitor, ctx, term, scope) if is_map else visitor.port(term, "x", scope, ctx)), "x")
    kind: MarkKind = "aos" if term.kind == "AoSLayout" else "soa"
    if not isinstance(x, Struct) or not x.rank:
        ctx.warn(f"a layout is for an array of records or tuples, so it has no effect on {describe(x)}")
        return x
    if not is_map and (name := input_behind(ctx.trace.children[-1], past_layouts=False)):
        ctx.note(InputModifier(name, kind))
        return x
    return marked(ctx, x, kind)


@rule("ResourceClone", "ResourceDrop")
def _reference(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    target = _data((yield visitor.port(term, "target", scope, ctx)), "target")
    if term.kind == "ResourceClone":
        return target
    force(ctx, target)
    return NOTHING


@rule("LifeCycle")
def _life_cycle(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    setup, cleanup = (
        (yield visitor.port(term, "setup", scope, ctx)),
        (yield visitor.port(term, "cleanup", scope, ctx)),
    )
    if cleanup is POISON or isinstance(cleanup, Exit):
        raise unfit(cleanup, "cleanup must be a step", port="cleanup")
    force(ctx, cleanup)
    is_input = input_behind(ctx.trace.children[0]) is not None
    return _on_results(ctx, setup, lambda ctx, value: value if is_input else marked(ctx, value, "release"))


@rule("CrossLangCall")
def _foreign(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    args = yield from visitor.ports(term, "args", scope, ctx)
    type, name, path = term.data["type"], term.data["function_name"], term.data["module_path"]
    if type.sizes or not isinstance(type.element, Scalar):
        raise Refusal(f"a foreign function must give a scalar, not {type}")
    if not all(part.isascii() and part.isidentifier() for part in name.split("::")):
        raise Refusal(f"'{name:.60}' is not the name of a function")
    for arg in args:
        if not isinstance(arg, Leaf) and arg is not NEVER:
            raise unfit(arg, "each argument must be a number", port="args")
    call = Foreign(ctx.trace.node, term.data["language"], name, path and read_source(term.unit.graph.path, path))
    ctx.does(READS | WRITES | FOREIGN, "calls foreign code")
    nodes = [settle_leaf(ctx, arg) for arg in args]
    return elementwise(ctx, nodes, lambda *scalars: ctx.b.foreign(call, scalars, type.element), "the arguments")
