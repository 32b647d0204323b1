"""Decides which values stand inside the expression that uses them, and which get a variable.

Every value first waits, with an empty place in its block. Its one use takes its expression along. If something
comes between that would change what it reads, or the line would grow too long, it is declared in that place.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

from ikun.emit.c.scope import Frame, Scope
from ikun.emit.c.terms import Term, Terms
from ikun.emit.c.tree import Block, Declare, Expr, Origins, Var
from ikun.lowering.kernel.ir import Value
from ikun.model.ir.scalars import Scalar

_WORTH_A_NAME = 36  # a shorter operand reads better on a wrapped line


@dataclass(slots=True)
class Cargo:
    """What an expression brings with it."""

    origins: Origins
    reads: set[Value] = field(default_factory=set)
    ordered: bool = False  # it has an effect, or needs the other lanes: it cannot move past another or into a branch

    def add(self, other: "Cargo") -> None:
        if not other.origins <= self.origins:
            self.origins |= other.origins
        self.reads |= other.reads
        self.ordered |= other.ordered


@dataclass(slots=True)
class _Waiting:
    term: Term
    cargo: Cargo
    hint: str
    uses: int
    block: Block
    place: int
    frame: Frame
    enclosing: Origins


class Values:
    """The terms of one function's values."""

    def __init__(self, terms: Terms, scope: Scope) -> None:
        self.terms, self.scope = terms, scope
        self.known: dict[Value, Term] = {}
        self.static: set[Value] = set()
        self._waiting: dict[Value, _Waiting] = {}
        self._reading: dict[Value, _Waiting] = {}  # those among them that read memory or are ordered

    def wait(
        self, value: Value, term: Term, cargo: Cargo, hint: str, uses: int, block: Block, enclosing: Origins
    ) -> None:
        waiting = self._waiting[value] = _Waiting(
            term, cargo, hint, uses, block, len(block), self.scope.frame, enclosing
        )
        if cargo.reads or cargo.ordered:
            self._reading[value] = waiting
        block.append(None)

    def declare(self, value: Value) -> None:
        """Gives `value` its variable, if it is still waiting."""
        if waiting := self._remove(value):
            dtype = value.type
            assert isinstance(dtype, Scalar)
            name = self.scope.declare(waiting.hint, waiting.frame)
            spelt = f"{'constexpr' if value in self.static else 'const'} {self.terms.spell(dtype)}"
            waiting.block[waiting.place] = Declare(
                waiting.cargo.origins or waiting.enclosing, spelt, name, waiting.term.expr
            )
            self.known[value] = Term(Var(name), self.terms.c_type(dtype))

    def declare_all(self, keep: Callable[[Value], bool]) -> None:
        for value in [value for value in self._waiting if not keep(value)]:
            self.declare(value)

    def declare_before(self, changes: Callable[[Value], bool] | None = None, but: Container[Value] = ()) -> None:
        """Declares what is ordered, and what reads memory that `changes`."""
        for value, waiting in list(self._reading.items()):
            if value not in but and (waiting.cargo.ordered or (changes and any(map(changes, waiting.cargo.reads)))):
                self.declare(value)

    def cargo(self, value: Value) -> Cargo | None:
        waiting = self._waiting.get(value)
        return waiting.cargo if waiting else None

    def peek(self, value: Value) -> Expr:
        waiting = self._waiting.get(value)
        return (waiting.term if waiting else self.known[value]).expr

    def width(self, value: Value) -> int:
        return len(self.terms.show(self.peek(value)))

    def take(self, values: Iterable[Value], into: Cargo, room: int) -> list[Term]:
        """The terms of one op's operands. What they bring is added to `into`."""
        values = list(values)
        while sum(map(self.width, values)) > room:
            widest = max((value for value in values if value in self._waiting), key=self.width, default=None)
            if widest is None or self.width(widest) < _WORTH_A_NAME:
                break
            self.declare(widest)
        return [self._take(value, into) for value in values]

    def _take(self, value: Value, into: Cargo) -> Term:
        waiting = self._waiting.get(value)
        if waiting is None:
            return self.known[value]
        waiting.uses -= 1
        if not waiting.uses:
            self._remove(value)
        into.add(waiting.cargo)
        return waiting.term

    def _remove(self, value: Value) -> _Waiting | None:
        self._reading.pop(value, None)
        return self._waiting.pop(value, None)
