"""The context in which a node's array IR is built: its builder, the run-time checks so far, and its findings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ikun.model.errors import Severity
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Fault, Loop, Mark, MarkKind, Node
from ikun.model.language.values import NEVER, NOTHING, POISON, Absent, Exit, Value, map_leaves, mention

READS, WRITES, PANICS, DIVERGES, FOREIGN, FAILED = (1 << bit for bit in range(6))


class CastOperand(NamedTuple):
    position: int
    scalar: str


class Respell(NamedTuple):
    """Replace a name: the node's setting of that key, or the word in a Formula."""

    key: str
    old: str
    new: str


class Constrain(NamedTuple):
    kind: str


Remedy = CastOperand | Respell | Constrain


class Refusal(Exception):
    """An error or warning about the node being elaborated. If it is raised, the node's value becomes POISON."""

    def __init__(
        self,
        message: str,
        mend: str | None = None,
        *remedies: Remedy,
        port: str | None = None,
        span: tuple[int, int] | None = None,
        severity: Severity = Severity.ERROR,
    ) -> None:
        super().__init__(message)
        self.message, self.mend, self.remedies = message, mend, remedies
        self.port, self.span, self.severity = port, span, severity


class Abandoned(Exception):
    """An operand has no value, for a reason that is already reported, so this node has none either."""

    def __init__(self, value: Absent) -> None:
        self.value = value


def unfit(value: Value, wanted: str, mend: str | None = None, *remedies: Remedy, port: str | None = None) -> Exception:
    """What to raise when `value` is not as `wanted` says, such as "x must be an array"."""
    if value is POISON or value is NEVER:
        return Abandoned(value)
    if isinstance(value, Exit):
        mend = "A Return stands last in a Lambda, or as an arm of a Choice that is a Seq's item; never in a Repeat."
        return Refusal("a Return cannot stand here", mend, port=port)
    if value is NOTHING:
        mend = "An empty Seq, a Choice with one as an arm, and a ResourceDrop can only be steps in a Seq."
    return Refusal(f"{wanted}, but it is {mention(value)}", mend, *remedies, port=port)


@dataclass(slots=True, eq=False, repr=False)  # a repr would unfold the DAG
class Trace:
    """One visit of one node. Together the traces are a DAG of all that was elaborated."""

    term: Any
    scope: Any
    node: str  # the node of the user's graph on which its findings are reported
    value: Value = POISON
    ok: Node | None = None
    effects: int = 0  # its own and those upstream
    children: list[Trace] = field(default_factory=list)
    notes: tuple[Any, ...] = ()


@dataclass(slots=True, eq=False)
class BuildContext:
    """Values carry no guards while they are built. `ok` collects their checks in order, and `seal` applies it."""

    b: Builder
    trace: Trace
    title: str
    origins: frozenset[str]
    safe: bool
    ok: Node
    charge: Callable[[BuildContext, int], None]  # counts visits against the budget for inlining

    def branch(self) -> BuildContext:
        """A context for conditional code, which collects its checks apart from this one's."""
        return BuildContext(self.b, self.trace, self.title, self.origins, self.safe, self.b.true, self.charge)

    def trial(self) -> BuildContext:
        """A context for a speculative attempt. Its findings are dropped unless it is passed to `adopt`."""
        return replace(self, trace=Trace(None, None, self.trace.node), ok=self.b.true)

    def on_behalf_of(self, other: BuildContext) -> BuildContext:
        """A `trial` whose marks and run-time errors name the node of `other`."""
        return replace(self, trace=Trace(None, None, other.trace.node), title=other.title, ok=self.b.true)

    def adopt(self, trial: BuildContext) -> None:
        self.trace.children += trial.trace.children
        self.trace.notes += trial.trace.notes
        self.trace.effects |= trial.trace.effects
        self.after(trial.ok)

    def note(self, note: object, effects: int = 0) -> None:
        self.trace.notes += (note,)
        self.trace.effects |= effects

    def warn(self, message: str, mend: str | None = None) -> None:
        self.note(Refusal(message, mend, severity=Severity.WARNING))

    def does(self, effects: int, how: str) -> None:
        self.note(EffectNote(effects, how), effects)

    def fault(self, cause: str) -> Fault:
        return Fault(self.trace.node, f"{self.title} '{self.trace.node}': {cause}")

    def after(self, ok: Node) -> None:
        """All that is built from here on runs only once `ok` has passed."""
        known = self.ok
        if ok is known or ok is self.b.true or (known.op == "guard" and ok in known.args):
            return
        self.ok = ok if ok.op == "guard" and ok.args[0] is known else self.b.guard(known, ok)

    def require(self, cond: Node, cause: str, mend: str | None = None) -> None:
        """Stops the run unless `cond` holds."""
        if cond is not self.b.true:
            self._warn_if_certain(cond, cause, mend)
            self.after(self.b.check(cond, self.fault(cause)))

    def checked(self, cond: Node, value: Node, cause: str, mend: str | None = None) -> Node:
        """The scalar `value` if `cond` holds; else the run stops."""
        if cond is self.b.true:
            return value
        self._warn_if_certain(cond, cause, mend)
        return self.b.choose(cond, value, self.b.trap(self.fault(cause), value.dtype))

    def _warn_if_certain(self, cond: Node, cause: str, mend: str | None) -> None:
        if cond is self.b.false:
            self.warn(f"this stops the run whenever it is evaluated: {cause}", mend)

    def all(self, *conditions: Node) -> Node:
        result = self.b.true
        for cond in conditions:
            if cond is self.b.false:
                return cond
            if cond is not self.b.true:
                result = cond if result is self.b.true else self.b.prim("and", result, cond)
        return result

    def seal(self, value: Value) -> Value:
        """A typed value behind the checks that were gathered here."""
        return value if self.ok is self.b.true else map_leaves(value, lambda node: self.b.guard(self.ok, node))

    def loop(self, op: str, loop: Loop) -> list[Node]:
        """Builds the loop and gives its results. Only this node is its origin, so warnings about it appear here."""
        outer, self.b.origins = self.b.origins, self.b.origins & {self.trace.node}
        results = self.b.loop(op, loop)
        self.b.origins = outer
        return results

    def mark(self, kind: MarkKind, value: Node, setting: str | int | None = None) -> Node:
        return self.b.mark(Mark(kind, self.trace.node, setting), value)


class EffectNote(NamedTuple):
    """Records a side effect, for the message of an EffectConstraint."""

    effects: int
    how: str
