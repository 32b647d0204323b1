"""What expanding and collapsing share."""

import keyword
from collections.abc import Container, Iterable
from typing import Any

from ikun.model.document.graph import Graph, Node
from ikun.model.elaborate.terms import Linker, Term
from ikun.model.errors import Diagnostic, GraphError, Severity
from ikun.model.formula import COMBINATORS, PRIVATE, is_built_in
from ikun.model.language.build_context import Refusal

RESERVED = frozenset({*keyword.kwlist, *COMBINATORS, "inf", "nan"})
_KEPT_KEYS = ("pos", "label", "comment", "group", "preview")


def refusal(node: Node, message: str, mend: str | None = None) -> GraphError:
    return GraphError(Diagnostic(node.id, Severity.ERROR, message, mend=mend, title=node.title))


def linked(graph: Graph) -> Linker:
    try:
        return Linker(graph)
    except Refusal as past_a_limit:
        raise GraphError(past_a_limit.message) from None


def upstream(linker: Linker, root: Term, stops: Container[Term | None] = ()) -> list[Term]:
    """Each after its inputs."""
    reached = linker.reached([root], stops)
    return [term for term in linker.terms if term in reached]


def unused_name(wish: str, taken: set[str]) -> str:
    """A name like `wish` that a Formula can use, which is then taken."""
    stem = wish if wish.isascii() and wish.isidentifier() else "v"
    name, number = stem, 1
    while name in taken or name in RESERVED or name == "np" or is_built_in(name):
        number += 1
        name = f"{stem}{number}"
    taken.add(name)
    return name


def symbol_names(terms: Iterable[Term]) -> set[str]:
    symbols = {term.data.get("name", "") for term in terms if term.kind in ("Symbol", "Size")}
    return {name for name in symbols if not name.endswith(PRIVATE)}


def kept_keys(node: Node) -> dict[str, Any]:
    return {key: node.data[key] for key in _KEPT_KEYS if key in node.data}
