"""Passes, and the record of what each did."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from ikun.lowering.choice.decision import Decision
from ikun.lowering.kernel.ir import Module, Op
from ikun.lowering.options import DEFAULTS, Options
from ikun.lowering.plan import Plan
from ikun.lowering.target import Target
from ikun.model.errors import Diagnostic, Severity
from ikun.model.ir.node import Node
from ikun.model.ir.program import Program


class Lowered(NamedTuple):
    module: Module
    plan: Plan


State = Program | Lowered


class Rule(NamedTuple):
    name: str
    explanation: str


class Firing(NamedTuple):
    """One use of a rule. `before` and `after` become text only when they are shown."""

    rule: Rule
    origins: frozenset[str]
    before: Node | Op | str | None = None
    after: Node | Op | str | None = None


class Remark(NamedTuple):
    """What a pass did not do, and why."""

    origins: frozenset[str]
    message: str


@dataclass
class Log:
    """What one pass is told, and tells."""

    target: Target
    options: Options = DEFAULTS
    firings: list[Firing] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    why_stored: dict[str, str] = field(default_factory=dict)  # by scratch buffer

    def fired(
        self,
        rule: Rule,
        origins: Iterable[str],
        before: Node | Op | str | None = None,
        after: Node | Op | str | None = None,
    ) -> None:
        self.firings.append(Firing(rule, frozenset(origins), before, after))

    def remark(self, origins: Iterable[str], message: str) -> None:
        self.remarks.append(Remark(frozenset(origins), message))

    def warn(self, node: str, message: str, mend: str = "") -> None:
        """A remark that is also shown on the graph node."""
        self.remark([node], message)
        self.diagnostics.append(Diagnostic(node, Severity.WARNING, message, self.target.name, mend))


Before = TypeVar("Before", bound=State)
After = TypeVar("After", bound=State)


@dataclass(frozen=True)
class Pass(Generic[Before, After]):
    """`run` never changes what it is given. The code is right without an `optional` pass."""

    name: str
    summary: str
    run: Callable[[Before, Log], After]
    optional: bool = True


@dataclass(frozen=True)
class Stage:
    """The program after one pass. The first stage, "elaborate", has the program as it was given."""

    name: str
    summary: str
    optional: bool
    skipped: bool
    state: State
    log: Log
    seconds: float
    changed: bool
