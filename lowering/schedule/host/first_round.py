"""Spares a loop of launches the copy of its start."""

from collections.abc import Sequence

from ikun.lowering.plan import Branch, Copy, Launch, Let, Step, Swap, flatten
from ikun.lowering.plan.buffer_use import renamed, touched
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h

_FIRST_ROUND = Rule("read the start", "A loop's first round reads its start where it is, so nothing is copied.")


def skip_first_copy(
    host: PlanBuilder, since: int, body: Sequence[Step], going: h.Expr, origins: frozenset[str]
) -> None:
    """Replaces the copies among the host's steps from `since` on, which start the states of a loop over `body`."""
    spares = {step.first: step.second for step in body if isinstance(step, Swap)}
    work = [step for step in body if not isinstance(step, Swap)]
    copies = [step for step in host.steps[since:] if isinstance(step, Copy) and step.target in spares]
    sources = {copy.target: copy.source for copy in copies}
    buffers = set[str]().union(*map(touched, work))
    # A kernel's buffers must differ, and be where it runs; and the round must leave nothing but its new states.
    plain = all(isinstance(step, Launch | Let | Branch) for step in flatten(work))
    distinct = len(set(sources.values()) - buffers) == len(sources)
    here = all(host.buffers[source].place == host.place for source in sources.values())
    if not copies or not plain or not distinct or not here:
        return
    host.log.fired(_FIRST_ROUND, origins)
    names = sources | {spares[home]: home for home in sources}
    first = [renamed(step, names) for step in body if not (isinstance(step, Swap) and step.first in sources)]
    aligned = [h.Aligned(source) for source in sources.values() if host.buffers[source].role == "input"]
    host.steps[since:] = [step for step in host.steps[since:] if step not in copies]
    host.steps.append(Branch(h.every(going, *aligned), tuple(first), tuple(copies)))
