"""Visits each term once for each binding of its free names, by the rule for its kind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import GeneratorType
from typing import Any, NamedTuple, TypeVar

from ikun.model.elaborate.inputs import Inputs
from ikun.model.elaborate.terms import Term
from ikun.model.errors import Severity
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node
from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import FAILED, Abandoned, BuildContext, Refusal, Trace
from ikun.model.language.values import POISON, Struct, Value, leaves, paths

BASE_VISITS, VISITS_FOR_EACH_TERM = 30_000, 12


class LexicalScope(NamedTuple):
    bindings: Mapping[Any, Value]  # by a parameter's name, or by the term of a Reg
    safe: bool = False  # inside a SafeContext
    atomic: bool = False  # under an AtomicConstraint


Rule = Callable[
    ["Visitor", BuildContext, Term, LexicalScope], Any
]  # gives the value; a generator if it visits other terms
AnyRule = TypeVar("AnyRule", bound=Rule)
RULES: dict[str, Rule] = {}


def rule(*kinds: str) -> Callable[[AnyRule], AnyRule]:
    def register(function: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


class OverBudget(Exception):
    """Inlining has gone past its budget, at the node `args[0]`, inside `args[1]` Repeats."""


class Visitor:
    def __init__(self, b: Builder, inputs: Inputs, standard: Mapping[str, Term | None], weight: int) -> None:
        self.b, self.inputs = b, inputs
        self.standard = standard  # the functions of `std` that the graph's Symbols name
        self.allowance = self.visits_left = BASE_VISITS + VISITS_FOR_EACH_TERM * weight
        self.compile_time_work = 0
        self.suggestions_left = 100  # each searches all names
        self.open_calls: Counter[Term] = Counter()
        self.open_regs: dict[Term, Term] = {}  # with the Repeat, now being visited, that updates each
        # Repeats whose literal starts once needed other types. Trying the defaults again would multiply by depth.
        self.inferred_loops: set[Term] = set()
        self.compiling = True  # False for nodes that no output needs: they leave no mark on the program
        self._traces: dict[tuple[Any, ...], Trace] = {}

    def root_context(self, term: Term) -> BuildContext:
        return BuildContext(
            self.b, Trace(None, None, term.node.id), term.node.title, frozenset(), False, self.b.true, self.charge
        )

    def visit(self, term: Term, scope: LexicalScope, ctx: BuildContext) -> Deep[Value]:
        """The term's value. Its checks and findings go to `ctx`."""
        key = (term, scope.safe, scope.atomic and term.scatters, *map(scope.bindings.get, term.free))
        trace = self._traces.get(key)
        if trace is None:
            own = self.open(term, scope, ctx)
            trace, b, outer = own.trace, self.b, self.b.origins
            b.origins = own.origins
            try:
                if not trace.effects:
                    result = RULES[term.kind](self, own, term, scope)
                    trace.value = (yield from result) if type(result) is GeneratorType else result
            except Refusal as refusal:
                own.note(refusal.with_traceback(None), FAILED)
            except Abandoned as abandoned:
                trace.value = abandoned.value
            finally:
                b.origins = outer
            if isinstance(trace.value, Struct):  # the work was done once for each field
                self.visits_left -= len(leaves(trace.value)) // 2
            if term.label and self.compiling:
                label(trace.value, term.label)
            trace.ok = own.ok
            self._traces[key] = trace
        self.absorb(trace, ctx)
        return trace.value

    def charge(self, ctx: BuildContext, visits: int) -> None:
        self.visits_left -= visits
        if self.visits_left < 0:
            raise OverBudget(ctx.trace.node, len(set(self.open_regs.values())))

    def open(self, term: Term, scope: LexicalScope, ctx: BuildContext) -> BuildContext:
        """The context of a new visit. Findings in another file's term are reported on the node that imports it."""
        self.charge(ctx, term.weight)
        if term.unit.module:
            trace, title, origins = Trace(term, scope, ctx.trace.node), ctx.title, self.b.origins
        else:
            trace, title, origins = Trace(term, scope, term.node.id), term.node.title, term.origins
        if term.findings:
            trace.notes = tuple(term.findings)
            trace.effects = FAILED if any(finding.severity is Severity.ERROR for finding in term.findings) else 0
        return BuildContext(
            self.b, trace, title, origins if self.compiling else frozenset(), scope.safe, self.b.true, self.charge
        )

    def absorb(self, trace: Trace, ctx: BuildContext) -> None:
        ctx.trace.children.append(trace)
        ctx.trace.effects |= trace.effects
        if trace.ok is not None and trace.ok is not self.b.true:
            ctx.after(trace.ok)

    def record(self, term: Term, scope: LexicalScope, ctx: BuildContext, value: Value) -> None:
        """Records the value of a term that is not visited itself, such as the Seq in a Repeat, to show its type."""
        trace = self.open(term, scope, ctx).trace
        trace.value = value
        self.absorb(trace, ctx)

    def port(self, term: Term, port: str, scope: LexicalScope, ctx: BuildContext) -> Deep[Value]:
        """The value on a port that takes one wire."""
        return self.item(term.child(port), port, 0, scope, ctx)

    def ports(self, term: Term, port: str, scope: LexicalScope, ctx: BuildContext, least: int = 0) -> Deep[list[Value]]:
        """The values on a port that takes a list."""
        values = []
        for place, child in enumerate(term.inputs[port] or (None,) * least):
            values.append((yield self.item(child, port, place, scope, ctx)))
        return values

    def item(self, child: Term | None, port: str, place: int, scope: LexicalScope, ctx: BuildContext) -> Deep[Value]:
        return self.visit(child, scope, ctx) if child else self._unwired(ctx, port, place)

    def _unwired(self, ctx: BuildContext, port: str, place: int) -> Deep[Value]:
        where = f"place {place + 1} of port '{port}'" if place else f"port '{port}'"
        ctx.note(Refusal(f"{where} is not wired", "Connect a node to it.", port=port), FAILED)
        return POISON
        yield


def label(value: Value, name: str) -> None:
    """Offers the user's name for a value to the emitted code."""
    for path, leaf in paths(value) if isinstance(value, Struct) else [((), value)]:
        if isinstance(leaf, Node) and not leaf.label and leaf.op not in ("const", "size", "input"):
            leaf.label = "_".join([name, *path])


def upstream(roots: Iterable[Trace], having: int = 0, seen: set[Trace] | None = None) -> Iterator[Trace]:
    """Each trace once, after its children. With `having`, only those with one of those effects."""
    seen = set() if seen is None else seen
    pending = [(trace, False) for trace in roots][::-1]
    while pending:
        trace, expanded = pending.pop()
        if expanded:
            yield trace
        elif trace not in seen and (not having or trace.effects & having):
            seen.add(trace)
            pending.append((trace, True))
            pending += [(child, False) for child in reversed(trace.children)]
