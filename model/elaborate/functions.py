"""The rules for names, operators and functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ikun.model.document.node_checks import unknown
from ikun.model.elaborate.control import force, returned
from ikun.model.elaborate.terms import Term
from ikun.model.elaborate.visitor import LexicalScope, Visitor, label, rule
from ikun.model.formula import COMBINATORS, METHOD, PRIVATE, is_built_in
from ikun.model.ir.node import MONOIDS, Node
from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import BuildContext, Refusal, unfit
from ikun.model.language.functions import Derived, Inlinable, function
from ikun.model.language.spellings import LIBRARIES, instead, unsupported
from ikun.model.language.standard import standard_functions
from ikun.model.language.values import (
    NONE,
    NOTHING,
    POISON,
    Exit,
    Literal,
    Modifier,
    Text,
    Value,
    describe,
    leaves,
)
from ikun.model.operators import OPERATORS, Operator
from ikun.model.operators.structure import has_field
from ikun.model.operators.table import call

MAX_NESTED_CALLS = 500


class InputUse(NamedTuple):
    """A note: the kernel needs this input, or one that gives this size."""

    name: str


@rule("Constant", "FloatConstant", "BooleanConstant")
def _number(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Value:
    return Literal(term.data["value"])


@rule("StringConstant")
def _string(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Value:
    return Text(term.data["value"])


@rule("Symbol", "Size")
def _symbol(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Value | Deep[Value]:
    name, inputs, declares = term.data["name"], visitor.inputs, term.data.get("type") is not None
    if name in scope.bindings and not declares:
        return scope.bindings[name]
    if term.unit.module:
        if declares:
            raise Refusal(f"it needs the input '{name}' of its own file", "Make that a parameter of a Lambda.")
    elif name in inputs.declarations:
        inputs.check_agreement(name, [term] if declares else None)
        ctx.note(InputUse(name))
        return inputs.value(name)
    elif name in inputs.unreadable:
        symbol = inputs.unreadable[name]
        raise Refusal(f"the input '{name}' is at fault, in node '{symbol.node.id}': {symbol.findings[0].message}")
    elif name in inputs.givers:
        ctx.note(InputUse(name))
        return ctx.b.size(name)
    if term.kind == "Size":
        return NOTHING
    if scalar := dict(term.unit.type_variables).get(name):
        return OperatorFunction(OPERATORS[scalar.name], term.origins)
    if name in OPERATORS:
        return OperatorFunction(OPERATORS[name], term.origins)
    if name == "None":
        return NONE
    if not visitor.compiling and term.free:  # a loose part of a function that is being drawn
        return POISON
    if definition := visitor.standard.get(name):
        return _imported(visitor.visit(definition, scope._replace(bindings={}), ctx), term)
    raise _unknown_name(visitor, term, scope, name)


def _unknown_name(visitor: Visitor, term: Term, scope: LexicalScope, name: str) -> Refusal:
    known: list[str] = []
    in_text, member = term.part is not None, term.data.get("member")
    if name == "np" and member:
        return Refusal(*unsupported(member, is_built_in(member)))
    if visitor.suggestions_left:
        visitor.suggestions_left -= 1
        known += [*term.node.inputs, *term.unit.params]
        known += [] if term.unit.module else [*visitor.inputs.declarations, *visitor.inputs.givers]
        if term.data.get("function", True):  # a name that is not called is hardly a slip for a function's
            known += [*OPERATORS, *standard_functions(), *(COMBINATORS if in_text else ())]
    refusal = unknown("unknown name", name, "name", known)
    if in_text and (member or name in ("pi", *LIBRARIES)) and instead(name):
        refusal.mend, refusal.remedies = instead(name), ()
    elif name in term.unit.params:
        refusal.mend = "It is a Lambda's parameter, but is used outside that Lambda. An input needs a type."
        refusal.remedies = ()
    else:
        mend = "give it a type to make it an input." if term.part is None else "wire that port, or add such an input."
        refusal.mend = f"{refusal.mend} If not, {mend}" if refusal.mend else mend.capitalize()
    return refusal


@dataclass(eq=False)
class OperatorFunction(Inlinable):
    operator: Operator
    origins: frozenset[str]
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.name = self.operator.meaning
        self.monoid = self.name if self.name in MONOIDS else None

    def call(self, ctx: BuildContext, args: Sequence[Value]) -> Deep[Value]:
        return (yield from _credited(ctx, self.origins, self.operator.apply(ctx, args, **self.settings)))


def _credited(ctx: BuildContext, origins: frozenset[str], call: Deep[Value]) -> Deep[Value]:
    outer = ctx.b.origins
    ctx.b.origins = outer and outer | origins
    try:
        return (yield from call)
    finally:
        ctx.b.origins = outer


def _operator_settings(name: str, data: Mapping[str, Any]) -> dict[str, Any]:
    if name == "scan":
        return {"associative": data.get("associative", False)}
    return {"unpacks": data["unpacks"]} if "unpacks" in data else {}


def _operands(
    visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope, operator: Operator | None
) -> Deep[list[Value | None]]:
    """The arguments, with None for each optional one that is left out."""
    values = []
    for place, child in enumerate(term.inputs["args"]):
        is_gap = child is None and operator is not None and operator.is_optional(place)
        values.append(None if is_gap else (yield visitor.item(child, "args", place, scope, ctx)))
    return values


@rule("Extension")
def _extension(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    operator = OPERATORS[term.data["name"]]
    settings = _operator_settings(operator.name, term.data)
    if not any(term.inputs["args"]):
        return OperatorFunction(operator, term.origins, settings)
    args = yield from _operands(visitor, ctx, term, scope, operator)
    if term.part is None and len(args) < operator.required:
        message = f"its argument '{operator.params[len(args)]}' is not wired"
        raise Refusal(message, f"Connect a node to it: the operator is {operator.signature}.", port="args")
    return (yield from operator.apply(ctx, args, **settings))


class Recursion(Exception):
    """The Lambda `args[0]` is inside too many calls of itself."""


@dataclass(eq=False)
class LambdaFunction(Inlinable):
    visitor: Visitor
    term: Term
    scope: LexicalScope
    signatures: list[tuple[Sequence[Value], Value]] = field(default_factory=list)

    def call(self, ctx: BuildContext, args: Sequence[Value]) -> Deep[Value]:
        term, open_calls = self.term, self.visitor.open_calls
        params = term.data["params"]
        names = [name.rstrip(PRIVATE) for name in params]
        if len(args) != len(params):
            takes = f"{len(params)} parameter{'s' * (len(params) != 1)} ({', '.join(names)})"
            raise Refusal(f"the function has {takes}, but is given {len(args)} argument{'s' * (len(args) != 1)}")
        if open_calls[term] > MAX_NESTED_CALLS:
            raise Recursion(term)
        for name, param, arg in zip(names, params, args):
            if self.visitor.compiling and not param.endswith(PRIVATE * 2):
                label(arg, name)
        inner = LexicalScope(
            {**self.scope.bindings, **dict(zip(params, args))}, self.scope.safe or ctx.safe, self.scope.atomic
        )
        open_calls[term] += 1
        try:
            result = returned(ctx, (yield self.visitor.port(term, "body", inner, ctx)))
        except Recursion as recursion:
            if recursion.args[0] is not term or open_calls[term] > 1:
                raise
            raise Refusal("the function calls itself, and functions cannot be recursive", "Use a Repeat.") from None
        finally:
            open_calls[term] -= 1
        self.signatures.append((args, result))
        return result


@rule("Lambda")
def _lambda(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    if term.child("body") is None:
        return (yield from visitor.port(term, "body", scope, ctx))
    bindings = {name: scope.bindings[name] for name in term.free if name in scope.bindings}
    return LambdaFunction(visitor, term, scope._replace(bindings=bindings))


def arguments(values: Sequence[Value | None], port: str) -> list[Value]:
    """Those that are given."""
    for value in values:
        if isinstance(value, Exit | Modifier) or value is NOTHING:
            raise unfit(value, "each argument must be a value", port=port)
    return [value for value in values if value is not None]


@rule("Apply")
def _apply(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    func = yield visitor.port(term, "func", scope, ctx)
    name = term.data.get("operator")
    operands = yield from _operands(visitor, ctx, term, scope, OPERATORS.get(name or ""))
    args = arguments(operands, "args")
    # In `mean(x) - mean`, the call is still the operator.
    if name and func is not POISON and (isinstance(func, OperatorFunction) or not isinstance(func, Inlinable)):
        operator = func.operator if isinstance(func, OperatorFunction) else OPERATORS[name]
        return (yield from operator.apply(ctx, operands, **_operator_settings(operator.name, term.data)))
    callee = function(func, "what is called", "func")
    params = (
        [param.rstrip(PRIVATE) for param in callee.term.data["params"]] if isinstance(callee, LambdaFunction) else []
    )
    keywords = term.data.get("keywords", {})
    if len(args) < len(operands) or any(key in params and params.index(key) != at for key, at in keywords.items()):
        raise Refusal("keywords are for the built-in function of this name", "Give the arguments in order.")
    return (yield from _called(ctx, callee, args))


@rule(METHOD)
def _method(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    name, operator = term.data["name"], OPERATORS[term.data["operator"]]
    receiver, *rest = operands = yield from _operands(visitor, ctx, term, scope, operator)
    if receiver is None or not has_field(receiver, name):
        return (yield from operator.apply(ctx, operands))
    if term.data["keywords"]:
        raise Refusal(f"the field '{name}' takes no keywords", "Give the arguments in order.")
    field = function(call(ctx, "member", receiver, name), "what is called")
    return (yield from _called(ctx, field, arguments(rest[: term.data["given"]], "args")))


def _called(ctx: BuildContext, callee: Inlinable, args: Sequence[Value]) -> Deep[Value]:
    inner = ctx.branch()
    result: Value = yield callee.call(inner, args)
    # Arguments are evaluated first, so one that the call might not need is still checked.
    for arg in args:
        fallible = {leaf for leaf in leaves(arg) if isinstance(leaf, Node) and leaf.fallible}
        if fallible and not _surely_needs([inner.ok, *leaves(result)], fallible):
            force(ctx, arg)
    ctx.after(inner.ok)
    return result


def _surely_needs(results: Sequence[Value], wanted: set[Node]) -> bool:
    """Whether evaluating the results reads one of `wanted`, or stops the run, whichever arms are chosen."""
    oldest = min(node.serial for node in wanted)
    roots = [node for node in results if isinstance(node, Node)]
    pending, newer = list(roots), set[Node]()
    while pending:
        node = pending.pop()
        if node.serial >= oldest and node not in newer:
            newer.add(node)
            pending += node.args
    needs = set(wanted)
    for node in sorted(newer, key=hash):
        strict, arms = (node.args[:1], node.args[1:]) if node.op == "if" else (node.args, ())
        reading = [arm in needs for arm in arms if arm.op != "trap"]
        if not needs.isdisjoint(strict) or (reading and all(reading)):
            needs.add(node)
    return not needs.isdisjoint(roots)


@rule("Closure")
def _closure(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    body = yield visitor.port(term, "body", scope, ctx)
    captures = arguments((yield from visitor.ports(term, "captures", scope, ctx)), "captures")
    inner = function(body, "the body", "body")
    return Derived(lambda ctx, args: inner.call(ctx, [*captures, *args]))


@rule("Compose")
def _compose(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    f, g = (yield visitor.port(term, "f", scope, ctx)), (yield visitor.port(term, "g", scope, ctx))
    outer, inner = function(f, "f", "f"), function(g, "g", "g")

    def composed(ctx: BuildContext, args: Sequence[Value]) -> Deep[Value]:
        result: Value = yield outer.call(ctx, [(yield inner.call(ctx, args))])
        return result

    return Derived(composed)


@rule("Import")
def _import(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    return _imported(visitor.port(term, "body", scope._replace(bindings={}), ctx), term)


def _imported(visit: Deep[Value], term: Term) -> Deep[Value]:
    value: Value = yield visit
    if not isinstance(value, LambdaFunction | Derived):
        return value
    return Derived(lambda ctx, args: _credited(ctx, term.origins, value.call(ctx, args)))


@rule("Export", "Wire")
def _export(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Deep[Value]:
    return (yield from visitor.port(term, "body", scope, ctx))


@rule("Module")
def _module(visitor: Visitor, ctx: BuildContext, term: Term, scope: LexicalScope) -> Value:
    names = set()
    for item in filter(None, term.inputs["items"]):
        if item.kind != "Export":
            raise Refusal(f"its items must be Exports, but node '{item.node.id}' is a {item.node.kind}", port="items")
        if item.data.get("name") in names:
            raise Refusal(f"two of its Exports are named '{item.data.get('name')}'", "Rename one.", port="items")
        names.add(item.data.get("name"))
    return NOTHING


def signature_text(value: LambdaFunction) -> str:
    """How the function was called, or else its parameters."""
    calls = [f"({', '.join(map(describe, args))}) -> {describe(result)}" for args, result in value.signatures[:8]]
    return " | ".join(dict.fromkeys(calls)) or "function"
