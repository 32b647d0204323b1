"""What can go wrong, and how it is reported."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from typing import Any


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


@dataclass(frozen=True, slots=True)
class Fix:
    """A one-click mend: pass `changes` to `Graph.apply`."""

    title: str
    changes: Mapping[str, Any]  # by id: the graph node as it is to be, or None to remove it


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """One finding about a graph, from the file reader, the elaborator or a pass."""

    node: str | None  # None: about the graph as a whole
    severity: Severity
    message: str
    target: str | None = None  # the one target that it holds for
    mend: str | None = None
    fixes: tuple[Fix, ...] = ()
    port: str | None = None
    span: tuple[int, int] | None = None  # character offsets into a Formula's text
    title: str | None = None  # what the node is called on the canvas, such as "Map" or "add"

    def __str__(self) -> str:
        place = "" if self.node is None else f"{self.title or 'node'} '{self.node}': "
        target = f"on {self.target}: " if self.target else ""
        mend = f" {self.mend}" if self.mend else ""
        stop = "." if mend and not self.message.endswith((".", "?")) else ""
        return f"{place}{target}{self.message}{stop}{mend}"


class GraphError(Exception):
    """A fault of the file or the graph. Takes a message, a Diagnostic, or several."""

    def __init__(self, problem: str | Diagnostic | Iterable[Diagnostic]) -> None:
        if isinstance(problem, str):
            problem = Diagnostic(None, Severity.ERROR, problem)
        self.diagnostics = (problem,) if isinstance(problem, Diagnostic) else tuple(problem)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


class RunError(Exception):
    """A fault of the inputs or the run. `node` is the graph node that stopped it, if one did."""

    def __init__(self, message: str, node: str | None = None) -> None:
        super().__init__(message, node)
        self.message, self.node = message, node

    def __str__(self) -> str:
        is_named = self.node is None or f"'{self.node}'" in self.message
        return self.message if is_named else f"node '{self.node}': {self.message}"


def did_you_mean(word: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `word` is most likely a misspelling of."""
    allowed = 1 + len(word) // 5
    letters = set(word.casefold())
    near = (name for name in islice(candidates, 500) if abs(len(name) - len(word)) <= allowed and len(name) < 60)
    near = (name for name in near if len(word) > 2 or name[:1].casefold() == word[:1].casefold())
    near = (name for name in near if len(letters.symmetric_difference(name.casefold())) <= 2 * allowed)
    ranked = [(_edits(word.casefold(), name.casefold()), not name.startswith(word[:2]), name) for name in near]
    best = min((rank for rank in ranked if rank[2] != word), default=None)
    return best[2] if best and best[0] <= allowed and best[0] < len(word) else None


def _edits(first: str, second: str) -> int:
    """How many letters must be added, dropped, changed or swapped with a neighbour. difflib knows no swaps."""
    rows = [list(range(len(second) + 1))]
    for i, a in enumerate(first, 1):
        row = [i]
        for j, b in enumerate(second, 1):
            options = [rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (a != b)]
            if i > 1 and j > 1 and a == second[j - 2] and b == first[i - 2]:
                options.append(rows[-2][j - 2] + 1)
            row.append(min(options))
        rows.append(row)
    return rows[-1][-1]
