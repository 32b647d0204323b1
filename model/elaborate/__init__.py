"""The elaborator: from a graph to array IR, its diagnostics, and the type of every node."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from ikun.model.document import type_variables
from ikun.model.document.graph import Graph
from ikun.model.document.node_checks import MOST_STRAYS
from ikun.model.elaborate.findings import diagnostics
from ikun.model.elaborate.functions import LambdaFunction, signature_text
from ikun.model.elaborate.inputs import Inputs
from ikun.model.elaborate.interface import Interface
from ikun.model.elaborate.terms import Linker, Term, updated_regs
from ikun.model.elaborate.visitor import LexicalScope, OverBudget, Visitor, upstream
from ikun.model.errors import Diagnostic, GraphError, Severity
from ikun.model.gc_pause import paused_collector
from ikun.model.ir.builder import Builder
from ikun.model.ir.program import Program
from ikun.model.ir.trampoline import run
from ikun.model.language.build_context import Refusal, Trace
from ikun.model.language.kinds import GRAPH_KEYS, KINDS, Sort
from ikun.model.language.values import (
    NONE,
    NOTHING,
    POISON,
    Absent,
    Exit,
    Function,
    Modifier,
    Text,
    Value,
    describe,
    shape_of,
)

__all__ = ["Elaboration", "elaborate"]

_NO_OUTPUT = Diagnostic(None, Severity.ERROR, "the graph has no output", mend="Add an Export, and wire a value to it.")
_NO_OUTPUT_BUT_FUNCTIONS = replace(
    _NO_OUTPUT, mend="An Export of a function, or in a Module, is only a definition: export a Map or an Apply of it."
)


@dataclass(eq=False)
class Elaboration:
    """`program` is None when there is an error, or no output. A fault in a node that no Export reaches is a warning."""

    program: Program | None
    diagnostics: tuple[Diagnostic, ...]
    visitor: Visitor
    linker: Linker
    traces: list[Trace]

    def checked(self) -> Program:
        """The program, or a GraphError with every error."""
        if self.program is None:
            errors = [found for found in self.diagnostics if found.severity is Severity.ERROR]
            raise GraphError(errors or [_NO_OUTPUT_BUT_FUNCTIONS])
        return self.program

    @cached_property
    def visits(self) -> dict[str, list[Trace]]:
        """For each node that has a value, the visits that gave it one: a generic function's body has several."""
        by_term: dict[Term | None, list[Trace]] = {}
        for trace in self.traces:
            if trace.value is not POISON:
                by_term.setdefault(trace.term, []).append(trace)
        return {id: by_term[term] for id, term in self.linker.root.terms.items() if term and term in by_term}

    @cached_property
    def types(self) -> dict[str, str]:
        """Each node's type as text, with ` | ` between those of different calls. A node without one is absent."""
        texts = {id: dict.fromkeys(_text(trace.value) for trace in found[:8]) for id, found in self.visits.items()}
        return {id: " | ".join(options) for id, options in texts.items()}

    @cached_property
    def sorts(self) -> dict[str, Sort]:
        """What each node gives: as inferred, or else all that its kind might."""
        nodes = self.linker.root.nodes
        sorts = {id: KINDS[node.kind].gives if node.kind in KINDS else Sort.VALUE for id, node in nodes.items()}
        return sorts | {id: _sort(found[0].value) for id, found in self.visits.items() if nodes[id].kind != "Export"}


def _text(value: Value) -> str:
    return signature_text(value) if isinstance(value, LambdaFunction) else describe(value)


def _sort(value: Value) -> Sort:
    if isinstance(value, Exit):
        return _sort(value.value)
    if isinstance(value, Absent) and value is not NONE:
        return Sort.NOTHING if value is NOTHING else Sort.STEP
    if isinstance(value, Modifier):
        return KINDS[value.kind].gives
    if isinstance(value, Function | Text):
        return Sort.STRING if isinstance(value, Text) else Sort.FUNCTION
    return Sort.ARRAY if shape_of(value) else Sort.SCALAR


@paused_collector()
def elaborate(graph: Graph) -> Elaboration:
    """Never raises for a fault of the graph: see `Elaboration.checked`."""
    try:
        linker, b = Linker(graph), Builder()
    except Refusal as refusal:
        return replace(elaborate(Graph()), diagnostics=(Diagnostic(None, Severity.ERROR, refusal.message),))
    root = linker.root
    exports = [term for node in root.exports() if (term := root.terms[node.id])]
    wired = linker.reached(exports)
    symbols = [term for term in linker.terms if term.kind == "Symbol" and term.unit is root and _declares(term)]
    visitor = Visitor(b, Inputs(b, symbols, wired), linker.standard, sum(term.weight for term in linker.terms))
    interface = Interface(visitor, exports)
    found = [
        Diagnostic(None, Severity.WARNING, f"the file keeps, but nothing uses, the unknown key '{key}'")
        for key in islice((key for key in graph.data if key not in GRAPH_KEYS), MOST_STRAYS)
    ]
    try:
        type_variables.read_choices(graph.data.get(type_variables.KEY, {}))
    except GraphError as error:
        found.append(Diagnostic(None, Severity.WARNING, f"no type variable is defined: {error}"))
    try:
        program = interface.elaborate(graph.name)
    except OverBudget as error:
        return Elaboration(None, (*found, _over_budget(graph, visitor, error, Severity.ERROR)), visitor, linker, [])
    b.origins = frozenset()
    found += diagnostics(graph, interface.traces)
    if not interface.outputs:
        is_library = interface.definitions or root.modules
        found.append(replace(_NO_OUTPUT_BUT_FUNCTIONS, severity=Severity.NOTE) if is_library else _NO_OUTPUT)
    traces = list(interface.traces)
    try:
        traces += _sweep(visitor, linker, interface.traces)
    except OverBudget as error:
        found.append(_over_budget(graph, visitor, error, Severity.WARNING))
    # An earlier fault can stop the visit before a later one upstream of an output, which is still an error.
    others = traces[len(interface.traces) :]
    needed = wired if program is None and interface.outputs else set()
    found += diagnostics(graph, (trace for trace in others if trace.term in needed))
    found += diagnostics(graph, (trace for trace in others if trace.term not in needed), Severity.WARNING)
    return Elaboration(program, _distinct(found), visitor, linker, traces)


def _declares(term: Term) -> bool:
    return "name" in term.data and term.part is None


def _over_budget(graph: Graph, visitor: Visitor, error: OverBudget, severity: Severity) -> Diagnostic:
    message = f"inlining the functions goes past the limit (the budget) of {visitor.allowance:,} nodes"
    mend = "Use a Repeat or a Reduce in place of nested calls; a function that calls itself never ends."
    if error.args[1] > 3:
        mend = "Start the Regs of these nested Repeats with typed values, such as f32(0) or i64(0)."
    return Diagnostic(error.args[0], severity, message, mend=mend, title=graph[error.args[0]].title)


def _distinct(found: Iterable[Diagnostic]) -> tuple[Diagnostic, ...]:
    by_text: dict[tuple[object, ...], Diagnostic] = {}
    for diagnostic in found:
        by_text.setdefault((diagnostic.node, diagnostic.message), diagnostic)
    return tuple(by_text.values())


def _sweep(visitor: Visitor, linker: Linker, compiled: list[Trace]) -> Iterator[Trace]:
    """Visits what the outputs did not, for its types and faults. A name that no call has bound is unknown there."""
    scopes = {trace.term: trace.scope for trace in reversed(compiled) if trace.term and trace.scope}
    own = [term for term in linker.terms if term.unit is linker.root]
    if all(term in scopes for term in own):
        return
    visitor.compiling, visitor.visits_left = False, visitor.allowance
    # A loose node that is wired from inside a function sees that function's parameters.
    inherited: dict[Term, LexicalScope] = {}
    for term in own:
        sources = [scope for child in term.children() if (scope := scopes.get(child) or inherited.get(child))]
        inherited[term] = LexicalScope(
            {name: s.bindings[name] for s in sources for name in term.free if name in s.bindings}
        )
    seen = set(compiled)
    for term in reversed(own):
        if term not in scopes:
            ctx = visitor.root_context(term)
            run(visitor.visit(term, inherited[term], ctx))
            for trace in upstream(ctx.trace.children, seen=seen):
                scopes.setdefault(trace.term, trace.scope)
                yield trace
        bound = updated_regs(term) if term.kind == "Repeat" else term.data.get("params", ())
        for child in term.children():
            if child not in scopes and child in inherited:
                outer = {**inherited[child].bindings, **scopes[term].bindings}
                inherited[child] = scopes[term]._replace(bindings=outer | dict.fromkeys(bound, POISON))
