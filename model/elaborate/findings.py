"""Turns what the visits found into Diagnostics, with the edits that mend them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ikun.model.document.graph import Graph, Node
from ikun.model.elaborate.terms import Term
from ikun.model.errors import Diagnostic, Fix, Severity
from ikun.model.formula import METHOD, PRIVATE
from ikun.model.ir.node import Node as IrNode
from ikun.model.language.build_context import CastOperand, Constrain, Refusal, Remedy, Respell, Trace
from ikun.model.language.values import describe


def diagnostics(graph: Graph, traces: Iterable[Trace], worst: Severity = Severity.ERROR) -> Iterator[Diagnostic]:
    traces, callers = list(traces), dict[Trace, Trace]()
    for trace in traces:
        for note in trace.notes:
            if isinstance(note, Refusal):
                severity = worst if note.severity is Severity.ERROR else note.severity
                if trace.term and trace.term.unit.module:
                    callers = callers or _callers(traces)
                    yield _in_library(graph, trace, callers.get(trace), note, severity)
                else:
                    yield _diagnostic(graph, trace, note, severity)


def _callers(traces: list[Trace]) -> dict[Trace, Trace]:
    """For each visit of a term of another file, the visit in the user's graph that led to it."""
    callers: dict[Trace, Trace] = {}
    for caller in (trace for trace in traces if trace.term and not trace.term.unit.module):
        waiting = list(caller.children)
        while waiting:
            trace = waiting.pop()
            if trace.term and trace.term.unit.module and trace not in callers:
                callers[trace] = caller
                waiting += trace.children
    return callers


def _in_library(graph: Graph, trace: Trace, caller: Trace | None, refusal: Refusal, severity: Severity) -> Diagnostic:
    """The user cannot see the function's nodes, so the fault is told of the arguments that it was given."""
    term, title = trace.term, graph[trace.node].title
    if caller is None or caller.term.kind != "Apply" or not (function := caller.term.child("func")):
        message = f"in the module '{term.unit.module}': {refusal.message}"
        return Diagnostic(trace.node, severity, message, mend=refusal.mend, title=title)
    values = {child.term: child.value for child in caller.children}
    arguments = [values.get(each) for each in caller.term.inputs["args"]]
    body = next((child for child in reversed(caller.children) if child.term and child.term.unit.module), trace)
    names = [name.rstrip(PRIVATE) for name in body.scope.bindings if isinstance(name, str)][-len(arguments) :]

    def read_by(inner: Term | None) -> list[int]:
        read = [trace.scope.bindings.get(name) for name in inner.free] if inner else []
        return [place for place, value in enumerate(arguments[: len(names)]) if any(value is each for each in read)]

    places = read_by(term) or range(len(names))
    given = ", ".join(f"{names[place]}: {describe(value)}" for place in places if (value := arguments[place]))
    name = function.data.get("symbol") or function.data.get("name") or "the function"
    fixes, operands = dict[str, Fix](), _operands(term)
    casts = [each for each in refusal.remedies if isinstance(each, CastOperand) and each.position < len(operands)]
    reads = [(read_by(term.inputs[port][at]), cast) for cast in casts for port, at in [operands[cast.position]]]
    for read, cast in sorted(reads, key=lambda pair: len(pair[0]) > 1):  # a cast of one argument is the surest mend
        for place in read:
            is_other = isinstance(value := arguments[place], IrNode) and str(value.dtype) != str(cast.scalar)
            if is_other and (fix := _cast_on(graph, caller.term, "args", place, cast, names[place])):
                fixes.setdefault(fix.title, fix)
    span = caller.term.part.span if caller.term.part else None
    message = f"{name} with {given}: {refusal.message}" if given else f"in {name}: {refusal.message}"
    return Diagnostic(trace.node, severity, message, None, refusal.mend, tuple(fixes.values()), None, span, title)


def _diagnostic(graph: Graph, trace: Trace, refusal: Refusal, severity: Severity) -> Diagnostic:
    term: Term | None = trace.term
    title = graph[trace.node].title
    if term is None:
        return Diagnostic(trace.node, severity, refusal.message, mend=refusal.mend, title=title)
    span, port, message = refusal.span, refusal.port, refusal.message
    if term.part is not None:
        text = term.node.data["text"]
        span = term.part.span
        port = term.data["name"] if term.kind == "Symbol" else None
        excerpt = " ".join(text[span[0] : span[1]].split())
        if term.kind != "Symbol" and len(excerpt) < len(text.strip()):
            message = f"in `{excerpt if len(excerpt) <= 60 else excerpt[:57] + '...'}`: {message}"
    fixes = tuple(filter(None, (_fix(graph, term, remedy) for remedy in refusal.remedies)))
    return Diagnostic(trace.node, severity, message, None, refusal.mend, fixes, port, span, title)


def _fix(graph: Graph, term: Term, remedy: Remedy) -> Fix | None:
    match remedy:
        case CastOperand():
            return _cast(graph, term, remedy)
        case Respell():
            changed = _respelt(graph, term, remedy)
            return Fix(f"Change to {remedy.new}", {changed.id: changed}) if changed else None
        case Constrain():
            return _constrained(graph, term.node, remedy.kind)


def _operands(term: Term) -> list[tuple[str, int]]:
    """The ports and positions of the values whose scalar types must agree, in the order in which they are compared."""
    if term.kind == "Choice":
        return [("then", 0), ("else", 0)]
    if term.kind == "Reduce":
        return [("init", 0), ("x", 0)]
    if term.kind in ("Extension", METHOD):
        first = term.data["name"] in ("scan", "where", "einsum")
        return [("args", place) for place in range(first, len(term.inputs["args"]))]
    return []


def _cast(graph: Graph, term: Term, cast: CastOperand) -> Fix | None:
    operands = _operands(term)
    return _cast_on(graph, term, *operands[cast.position], cast) if cast.position < len(operands) else None


def _cast_on(graph: Graph, term: Term, port: str, place: int, cast: CastOperand, name: str = "") -> Fix | None:
    node = term.node
    if term.part is not None:
        text = node.data["text"]
        span = term.part.operand_spans.get((port, place))
        if span is None:
            return None
        operand = text[span[0] : span[1]]
        changed = node.with_data(text=f"{text[: span[0]]}{cast.scalar}({operand}){text[span[1] :]}")
        return Fix(f"Cast {operand if len(operand) <= 24 else 'it'} to {cast.scalar}", {node.id: changed})
    sources = list(node.sources(port))
    added = Node(graph.fresh_id("cast"), "Extension", {"name": cast.scalar}, {"args": (sources[place],)})
    sources[place] = added.id
    changed = node.with_input(port, sources if port == "args" else added.id)
    which = name or (f"argument {place + 1}" if port == "args" else port)
    return Fix(f"Cast {which} to {cast.scalar}", {added.id: added, node.id: changed})


def _respelt(graph: Graph, term: Term, respell: Respell) -> Node | None:
    node = term.node
    if term.part is None:
        if respell.key == "kind":
            return replace(node, kind=respell.new)
        holders = [node, *(graph[wire.source] for wire in node.wires())]
        holder = next((each for each in holders if each.data.get(respell.key) == respell.old), None)
        return holder and holder.with_data(**{respell.key: respell.new})
    text, part = node.data["text"], term.part
    (start, stop), old, new = part.span, respell.old, respell.new
    if old == "truediv" and ("args", 1) in part.operand_spans and not text.startswith(old, start):
        start, stop, old, new = part.operand_spans["args", 0][1], part.operand_spans["args", 1][0], "/", "//"
    at = text.rfind(old, start, stop)
    if at < 0 or not (new.isidentifier() or new == "//"):
        return None
    return node.with_data(text=text[:at] + new + text[at + len(old) :])


def _constrained(graph: Graph, node: Node, kind: str) -> Fix:
    constraint = Node(graph.fresh_id(kind.removesuffix("Constraint")), kind)
    inputs = {"body": node.id, "constraint": constraint.id}
    wrapper = Node(graph.fresh_id("constrained"), "WithConstraint", {}, inputs)
    users = {wire.target: graph[wire.target].with_sources({node.id: wrapper.id}) for wire in graph.uses(node.id)}
    return Fix(f"Add the {kind}", {constraint.id: constraint, wrapper.id: wrapper, **users})
