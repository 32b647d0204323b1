"""The rules for names, operators and functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ikun.model.document.node_checks import unknown
from ikun.model.elaborate.control import force, returned
from ikun.model.elaborate.terms import Term
from ikun.model.elaborate.visitor import Scope, Visitor, label, rule
from ikun.model.ir.node import MONOIDS, Node
from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import Refusal, Site, unfit
from ikun.model.language.formula import COMBINATORS, PRIVATE
from ikun.model.language.values import (
    NOTHING,
    POISON,
    Derived,
    Exit,
    Function,
    Literal,
    Text,
    Value,
    Wish,
    describe,
    leaves,
)
from ikun.model.operators import OPERATORS, Operator
from ikun.model.operators.arrays import function

MAX_NESTED_CALLS = 500
_HABITS = {
    **dict.fromkeys(["np", "numpy", "jnp", "math", "torch", "tl"], "Call an operator by its name alone, as in exp(x)."),
    "where": "Write `a if condition else b`.",
    "pi": "Write 3.141592653589793.",
}


class InputUse(NamedTuple):
    """A note: the kernel needs this input, or one that gives this size."""

    name: str


@rule("Constant", "FloatConstant", "BooleanConstant")
def _number(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Value:
    return Literal(term.data["value"])


@rule("StringConstant")
def _string(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Value:
    return Text(term.data["value"])


@rule("Symbol", "Size")
def _symbol(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Value:
    name, inputs, declares = term.data["name"], visitor.inputs, term.data.get("type") is not None
    if name in scope.bindings and not declares:
        return scope.bindings[name]
    if term.unit.module:
        if declares:
            raise Refusal(f"it needs the input '{name}' of its own file", "Make that a parameter of a Lambda.")
    elif name in inputs.declarations:
        inputs.check_agreement(name, [term] if declares else None)
        site.note(InputUse(name))
        return inputs.value(name)
    elif name in inputs.unreadable:
        raise Refusal(f"the input '{name}' has a type that cannot be read, in node '{inputs.unreadable[name]}'")
    elif name in inputs.givers:
        site.note(InputUse(name))
        return site.b.size(name)
    if term.kind == "Size":
        return NOTHING
    if name in OPERATORS:
        return OperatorFunction(OPERATORS[name], term.origins)
    if not visitor.compiling and term.free:  # a loose part of a function that is being drawn
        return POISON
    raise _unknown_name(visitor, term, scope, name)


def _unknown_name(visitor: Visitor, term: Term, scope: Scope, name: str) -> Refusal:
    known: list[str] = []
    if visitor.suggestions_left:
        visitor.suggestions_left -= 1
        known += [*OPERATORS, *(COMBINATORS if term.part is not None else ()), *term.node.inputs, *term.unit.params]
        known += [] if term.unit.module else [*visitor.inputs.declarations, *visitor.inputs.givers]
    refusal = unknown("unknown name", name, "name", known)
    if name in _HABITS and term.part is not None:
        refusal.mend, refusal.remedies = _HABITS[name], ()
    elif name in term.unit.params:
        refusal.mend = "It is a Lambda's parameter, but is used outside that Lambda. An input needs a type."
        refusal.remedies = ()
    else:
        mend = "give it a type to make it an input." if term.part is None else "wire that port, or add such an input."
        refusal.mend = f"{refusal.mend} If not, {mend}" if refusal.mend else mend.capitalize()
    return refusal


@dataclass(eq=False)
class OperatorFunction(Function):
    operator: Operator
    origins: frozenset[str]
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.monoid = self.operator.name if self.operator.name in MONOIDS else None

    def call(self, site: Site, args: Sequence[Value]) -> Deep[Value]:
        return (yield from _credited(site, self.origins, self.operator.apply(site, args, **self.settings)))


def _credited(site: Site, origins: frozenset[str], call: Deep[Value]) -> Deep[Value]:
    outer = site.b.origins
    site.b.origins = outer and outer | origins
    try:
        return (yield from call)
    finally:
        site.b.origins = outer


def _operator_settings(name: str, data: Mapping[str, Any]) -> dict[str, Any]:
    if name == "scan":
        return {"associative": data.get("associative", False)}
    return {"unpacks": data["unpacks"]} if "unpacks" in data else {}


@rule("Extension")
def _extension(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Deep[Value]:
    operator = OPERATORS[term.data["name"]]
    settings = _operator_settings(operator.name, term.data)
    if not any(term.inputs["args"]):
        return OperatorFunction(operator, term.origins, settings)
    args = yield from visitor.ports(term, "args", scope, site)
    if term.part is None and len(args) < operator.required:
        message = f"its argument '{operator.params[len(args)]}' is not wired"
        raise Refusal(message, f"Connect a node to it: the operator is {operator.signature}.", port="args")
    return (yield from operator.apply(site, args, **settings))


class Recursion(Exception):
    """The Lambda `args[0]` is inside too many calls of itself."""


@dataclass(eq=False)
class LambdaFunction(Function):
    visitor: Visitor
    term: Term
    scope: Scope
    signatures: list[tuple[Sequence[Value], Value]] = field(default_factory=list)

    def call(self, site: Site, args: Sequence[Value]) -> Deep[Value]:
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
        inner = Scope(
            {**self.scope.bindings, **dict(zip(params, args))}, self.scope.safe or site.safe, self.scope.atomic
        )
        open_calls[term] += 1
        try:
            result = returned(site, (yield self.visitor.port(term, "body", inner, site)))
        except Recursion as recursion:
            if recursion.args[0] is not term or open_calls[term] > 1:
                raise
            raise Refusal("the function calls itself, and functions cannot be recursive", "Use a Repeat.") from None
        finally:
            open_calls[term] -= 1
        self.signatures.append((args, result))
        return result


@rule("Lambda")
def _lambda(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Deep[Value]:
    if term.child("body") is None:
        return (yield from visitor.port(term, "body", scope, site))
    bindings = {name: scope.bindings[name] for name in term.free if name in scope.bindings}
    return LambdaFunction(visitor, term, scope._replace(bindings=bindings))


def arguments(values: Sequence[Value], port: str) -> Sequence[Value]:
    for value in values:
        if isinstance(value, Exit | Wish) or value is NOTHING:
            raise unfit(value, "each argument must be a value", port=port)
    return values


@rule("Apply")
def _apply(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Deep[Value]:
    func = yield visitor.port(term, "func", scope, site)
    args = arguments((yield from visitor.ports(term, "args", scope, site)), "args")
    name = term.data.get("operator")
    # In `mean(x) - mean`, the call is still the operator.
    if name and func is not POISON and (isinstance(func, OperatorFunction) or not isinstance(func, Function)):
        operator = func.operator if isinstance(func, OperatorFunction) else OPERATORS[name]
        return (yield from operator.apply(site, args, **_operator_settings(operator.name, term.data)))
    callee, inner = function(func, "what is called", "func"), site.branch()
    result: Value = yield callee.call(inner, args)
    # Arguments are evaluated first, so one that the call might not need is still checked.
    for arg in args:
        fallible = {leaf for leaf in leaves(arg) if isinstance(leaf, Node) and leaf.fallible}
        if fallible and not _surely_needs([inner.ok, *leaves(result)], fallible):
            force(site, arg)
    site.after(inner.ok)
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
def _closure(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Deep[Value]:
    body = yield visitor.port(term, "body", scope, site)
    captures = arguments((yield from visitor.ports(term, "captures", scope, site)), "captures")
    inner = function(body, "the body", "body")
    return Derived(lambda site, args: inner.call(site, [*captures, *args]))


@rule("Compose")
def _compose(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Deep[Value]:
    f, g = (yield visitor.port(term, "f", scope, site)), (yield visitor.port(term, "g", scope, site))
    outer, inner = function(f, "f", "f"), function(g, "g", "g")

    def composed(site: Site, args: Sequence[Value]) -> Deep[Value]:
        result: Value = yield outer.call(site, [(yield inner.call(site, args))])
        return result

    return Derived(composed)


@rule("Import")
def _import(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Deep[Value]:
    value: Value = yield visitor.port(term, "body", scope._replace(bindings={}), site)
    if not isinstance(value, LambdaFunction | Derived):
        return value
    return Derived(lambda site, args: _credited(site, term.origins, value.call(site, args)))


@rule("Export", "Wire")
def _export(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Deep[Value]:
    return (yield from visitor.port(term, "body", scope, site))


@rule("Module")
def _module(visitor: Visitor, site: Site, term: Term, scope: Scope) -> Value:
    names = set()
    for item in filter(None, term.inputs["items"]):
        if item.kind != "Export":
            raise Refusal(f"its items must be Exports, but '{item.node.id}' is a {item.node.kind}", port="items")
        if item.data.get("name") in names:
            raise Refusal(f"two of its Exports are named '{item.data.get('name')}'", "Rename one.", port="items")
        names.add(item.data.get("name"))
    return NOTHING


def signature_text(value: LambdaFunction) -> str:
    """How the function was called, or else its parameters."""
    calls = [f"({', '.join(map(describe, args))}) -> {describe(result)}" for args, result in value.signatures[:8]]
    return " | ".join(dict.fromkeys(calls)) or "function"
