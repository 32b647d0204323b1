"""The values of a graph that is being written, before it is decided which of them share a node."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

FramePath = tuple[str, ...]  # the titles of the frames round a node, outermost first
_HOLE = re.compile("\0([0-9]+)\0")  # `repr` escapes this character, so no literal holds it


@dataclass(eq=False, repr=False)
class Step:
    """An expression, or a node of any other kind."""

    kind: str
    data: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Step | tuple[Step, ...]] = field(default_factory=dict)
    text: str = ""  # of an expression, with a hole for each of `operands`
    operands: tuple[Step, ...] = ()
    name: str | None = None  # gives it a node of its own, with this label
    hint: str | None = None  # what to call it if it needs a name
    frame: FramePath | None = None  # None: the innermost frame that holds all its users
    origins: set[str] = field(default_factory=set)

    def sources(self) -> Iterator[Step]:
        """What it reads, once for each use."""
        yield from (self.operands[int(place)] for place in _HOLE.findall(self.text))
        for wired in self.inputs.values():
            yield from wired if isinstance(wired, tuple) else (wired,)

    def filled(self, spell: Callable[[Step], str]) -> str:
        """Its text with the holes filled, and only the brackets that it needs."""
        return _tidy(_HOLE.sub(lambda hole: f"({spell(self.operands[int(hole[1])])})", self.text))

    @property
    def words(self) -> Words:
        return _words(self.text)


Operand: TypeAlias = "Step | bool | int | float | str | Sequence[Operand] | None"


class Words(NamedTuple):
    """What an expression has of its own, without its operands."""

    names: frozenset[str]
    parameters: frozenset[str]  # of its lambdas
    length: int


@lru_cache(4096)
def _words(text: str) -> Words:
    source = _tidy(_HOLE.sub("____", text))
    parts = list(ast.walk(ast.parse(source)))
    names = frozenset(part.id for part in parts if isinstance(part, ast.Name))
    return Words(names, frozenset(part.arg for part in parts if isinstance(part, ast.arg)), len(source))


@lru_cache(4096)
def _tidy(source: str) -> str:
    return ast.unparse(ast.parse(source.strip(), mode="eval"))


def spelt(operand: Operand, operands: list[Step]) -> str:
    """The operand as text. Each Step in it is a hole, and is added to `operands`."""
    if isinstance(operand, Step):
        if operand not in operands:
            operands.append(operand)
        return f"\0{operands.index(operand)}\0"
    if operand is None or isinstance(operand, bool | int | float | str):
        return f"({operand!r})"
    items = "".join(f"{spelt(item, operands)}, " for item in operand)
    return f"[{items}]" if isinstance(operand, list) else f"({items})"
