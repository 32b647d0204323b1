"""From a Formula to the nodes that it stands for."""

import math
from functools import cache

from ikun.model.document.graph import Changes, Graph, Node, Wired
from ikun.model.editing.refactor.common import kept_keys, linked, refusal, symbol_names, unused_name, upstream
from ikun.model.elaborate import elaborate
from ikun.model.elaborate.functions import OperatorFunction
from ikun.model.elaborate.terms import Term
from ikun.model.formula import METHOD, PRIVATE, Span
from ikun.model.language.kinds import KINDS
from ikun.model.language.values import Function
from ikun.model.operators.structure import has_field


def expand_formula(graph: Graph, id: str) -> Changes:
    """The last of the new nodes takes the Formula's id and place; the others have no `pos` yet."""
    node, linker = graph[id], linked(graph)
    root = linker.root.terms[id]
    if node.kind != "Formula" or root is None or node.data.get("bypass"):
        raise refusal(node, "only a Formula that is not bypassed can be expanded")
    if root.node.id == id and root.kind == "Formula":
        raise refusal(node, "its text has a fault", "Mend that first.")
    if root.node.id == id and root.kind == "Wire":
        root = next(root.children())
    sources = {linker.root.terms[wire.source]: wire.source for wire in node.wires()}
    if root in sources:
        return {id: None, **{w.target: graph[w.target].with_sources({id: sources[root]}) for w in graph.uses(id)}}
    parts = [term for term in upstream(linker, root, sources) if term not in sources]
    taken = symbol_names(upstream(linker, root))
    spelt = cache(lambda name: unused_name(name.rstrip(PRIVATE), taken) if name.endswith(PRIVATE) else name)
    calls_operator = _operator_calls(graph, parts)
    ids: dict[Term | None, str] = dict(sources)
    changes: dict[str, Node] = {}
    symbols: dict[str, str] = {}
    for term in parts:
        kind, data = term.kind, dict(term.data)
        is_operator = _place(term) in calls_operator
        ports = {port: wired for port, wired in term.inputs.items() if port != "func" or not is_operator}
        if kind == "Symbol" and data["name"] in symbols:
            ids[term] = symbols[data["name"]]
            continue
        called: dict[str, Wired] = {}
        if is_operator:
            kind, data["name"] = "Extension", data["operator"]
        elif kind == METHOD:
            receiver, *args = ports["args"]
            name = Node(graph.fresh_id("field", changes), "StringConstant", {"value": data["name"]})
            field = Node(
                graph.fresh_id("member", changes), "Extension", {"name": "member"}, {"args": (ids[receiver], name.id)}
            )
            changes |= {name.id: name, field.id: field}
            kind, ports, called = "Apply", {"args": tuple(args[: data["given"]])}, {"func": field.id}
        elif kind == "Symbol":
            data["name"] = spelt(data["name"])
        elif kind == "Lambda":
            data["params"] = list(map(spelt, data["params"]))
        elif kind == "FloatConstant" and not math.isfinite(data["value"]):
            data["value"] = str(data["value"])
        data = {key: value for key, value in data.items() if KINDS[kind].setting(key)}
        data |= {"label": term.label} if term.label else {}
        data |= kept_keys(node) if term is root else {key: node.data[key] for key in ["group"] if key in node.data}
        many = {port.name for port in KINDS[kind].ports if port.many}
        inputs: dict[str, Wired] = called | {
            p: tuple(ids[t] if t else None for t in w) if p in many else ids[w[0]] for p, w in ports.items()
        }
        ids[term] = id if term is root else graph.fresh_id(data["name"] if kind == "Extension" else kind, changes)
        changes[ids[term]] = Node(ids[term], kind, data, inputs)
        if kind == "Symbol":
            symbols[term.data["name"]] = ids[term]
    wired = {wire.source for new in changes.values() for wire in new.wires()}
    return {new_id: new for new_id, new in changes.items() if new_id == id or new_id in wired}


def _place(term: Term) -> tuple[str, Span | None]:
    """What tells a call from all others, in any linking of the graph."""
    return term.node.id, term.part.span if term.part and "operator" in term.data else None


def _operator_calls(graph: Graph, parts: list[Term]) -> set[tuple[str, Span | None]]:
    """The calls that mean an operator although the name may have another use, as in `mean(x) - mean` or `x.sum()`."""
    doubtful = {_place(term) for term in parts if term.kind in ("Apply", METHOD) and "operator" in term.data}
    for trace in elaborate(graph).traces if doubtful else ():
        term = trace.term
        if term and not term.unit.module and _place(term) in doubtful and trace.children:
            first = trace.children[0].value
            if term.kind == METHOD:
                is_own = has_field(first, term.data["name"])
            else:
                is_namesake = isinstance(first, OperatorFunction) and first.operator.name == term.data["operator"]
                is_own = isinstance(first, Function) and not is_namesake
            if is_own:
                doubtful.remove(_place(term))
    return doubtful
