"""The values of a graph that is being written, before it is decided which of them share a node."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from ikun.model.ir.scalars import SCALARS

FramePath = tuple[str, ...]  # the titles of the frames round a node, outermost first
_HOLE = re.compile("\0([0-9]+)\0")  # `repr` escapes this character, so no literal holds it
_NOUNS = {
    "Add": "total", "Sub": "difference", "Mult": "scaled", "Div": "ratio", "MatMult": "product", "Pow": "power",
    "Compare": "mask", "BitAnd": "both", "BitOr": "either", "IfExp": "chosen", "where": "chosen", "Lambda": "function",
    "arange": "index", "clip": "clipped", "pad": "padded", "concatenate": "joined", "sum": "total",
    "conv_transpose": "spread", "take_along_axis": "picked", "full": "filled", "amax": "top", "amin": "least",
    "einsum": "product", "conv": "filtered", "stack": "stacked",
}  # fmt: skip
# What only rearranges or converts its operand is called as that is.
_VIEWS = frozenset(
    [
        "",
        *"reshape swapaxes permute moveaxis expand_dims squeeze broadcast_to ravel promote stop_gradient copy".split(),
        *SCALARS,
    ]
)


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

    def called(self, depth: int = 3) -> str:
        """Its name or hint, or else a word for what it computes."""
        if given := self.name or self.hint:
            return given
        word, operand = (self.words.outermost, self.operands[:1]) if self.text else (self.kind.lower(), ())
        if word in _NOUNS or not operand or not depth:
            return _NOUNS.get(word) or (word if not self.text else "value" if word in _VIEWS else f"{word}_value")
        inner = operand[0].called(depth - 1)
        return inner if word in _VIEWS else f"{word}_{inner}" if len(inner) < 10 else f"{word}_value"

    @property
    def words(self) -> Words:
        return _words(self.text)


Operand: TypeAlias = "Step | bool | int | float | str | Sequence[Operand] | None"


class Words(NamedTuple):
    """What an expression has of its own, without its operands."""

    names: frozenset[str]
    parameters: frozenset[str]  # of its lambdas
    length: int
    outermost: str  # the function or the operator that is applied last


@lru_cache(4096)
def _words(text: str) -> Words:
    source = _tidy(_HOLE.sub("____", text))
    parts = list(ast.walk(ast.parse(source)))
    names = frozenset(part.id for part in parts if isinstance(part, ast.Name))
    parameters = frozenset(part.arg for part in parts if isinstance(part, ast.arg))
    match parts[2]:
        case ast.Call(func=ast.Name(id=outermost) | ast.Attribute(attr=outermost)):
            pass
        case ast.BinOp(op=root) | ast.UnaryOp(op=root) | (ast.Compare() | ast.IfExp() | ast.Lambda() as root):
            outermost = type(root).__name__
        case _:
            outermost = ""
    return Words(names, parameters, len(source), outermost if outermost in _NOUNS or not outermost.istitle() else "")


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
