"""The list of passes, and the driver that runs and records them."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

from ikun.lowering.array.fixed_sizes import FIX_SIZES
from ikun.lowering.array.passes import ARRAY_PASSES
from ikun.lowering.kernel.passes import KERNEL_PASSES
from ikun.lowering.kernel.specialise import SPECIALISE
from ikun.lowering.options import DEFAULTS, Options
from ikun.lowering.plan.memory import PLAN_MEMORY
from ikun.lowering.schedule.planner.boundary import SCHEDULE
from ikun.lowering.target import target_named
from ikun.lowering.trace import Log, Lowered, Pass, Stage, State
from ikun.lowering.verify import verify_stage
from ikun.model.errors import Diagnostic
from ikun.model.gc_pause import paused_collector
from ikun.model.ir.program import Program

PASSES: list[Pass[Any, Any]] = [FIX_SIZES, *ARRAY_PASSES, SCHEDULE, SPECIALISE, *KERNEL_PASSES, PLAN_MEMORY]
_ELABORATE = "Links imports, expands formulas, inlines calls and infers types: the graph as plain loops."


@dataclass(frozen=True)
class Lowering:
    stages: tuple[Stage, ...]
    result: Lowered

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return list(dict.fromkeys(found for stage in self.stages for found in stage.log.diagnostics))


@paused_collector()
def lower(
    program: Program, target: str, skip: Collection[str] = (), verify: bool = False, options: Options = DEFAULTS
) -> Lowering:
    """Runs every pass but the optional ones in `skip`. `verify` checks the form of the program after each."""
    machine = replace(target_named(target), arch=options.arch if target == "cuda" else 0)
    state: State = program
    stages = [Stage("elaborate", _ELABORATE, False, False, state, Log(machine, options), 0.0, True)]
    for step in PASSES:
        before, log, start = state, Log(machine, options), perf_counter()
        skipped = step.optional and step.name in skip
        if not skipped:
            state = step.run(state, log)
        seconds, changed = perf_counter() - start, bool(log.firings) or _differ(before, state)
        stages.append(Stage(step.name, step.summary, step.optional, skipped, state, log, seconds, changed))
        if verify:
            verify_stage(stages[-1])
    assert isinstance(state, Lowered)
    return Lowering(tuple(stages), state)


def _differ(before: State, after: State) -> bool:
    if isinstance(before, Program):
        return not isinstance(after, Program) or before.roots != after.roots
    return False
