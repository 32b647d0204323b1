"""Plans scratch memory by liveness."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import partial

from ikun.lowering.plan import Allocate, Branch, Fork, Plan, Release, Report, Step, While, Zero, bodies, flatten
from ikun.lowering.plan.buffer_use import renamed, touched, with_bodies
from ikun.lowering.trace import Log, Lowered, Pass, Rule

_REUSE = Rule("reuse buffer", "Scratch memory that nothing needs any more takes the next array of its size.")
_NO_WAIT = Rule("drop wait", "No kernel has a check left, so the host need not wait to see whether one failed.")
_RELEASE = Rule("release buffer", "Scratch memory is given back after its last use.")


def _carried(step: Step) -> set[str]:
    """The buffers that a loop's test makes and its body goes on to use."""
    if not isinstance(step, While):
        return set()
    return set[str]().union(*map(touched, step.test)) & set[str]().union(*map(touched, step.body))


class _Memory:
    def __init__(self, plan: Plan, log: Log) -> None:
        self._plan, self._log = plan, log
        steps = list(flatten(plan.steps))
        self._allocations = Counter(step.buffer for step in steps if isinstance(step, Allocate))
        self._released = {step.buffer for step in steps if isinstance(step, Release)}
        self._forked = set[str]().union(*(touched(step) for step in steps if isinstance(step, Fork)))

    def plan(self, steps: Sequence[Step], outer: Sequence[Set[str]] = (), top: bool = True) -> tuple[Step, ...]:
        """`outer` has the buffers that belong to the blocks round `steps`."""
        own = {step.buffer for step in steps if isinstance(step, Allocate)} - self._released
        own = {name for name in own if not any(name in others for others in outer)}
        own = {name for name in own if self._plan.buffers[name].role == "scratch"}
        steps = [
            with_bodies(step, partial(self.plan, outer=(*outer, own, _carried(step)), top=False))
            if bodies(step)
            else step
            for step in steps
        ]
        # A stream may still be at work on a buffer after the last step that names it.
        own = own - self._forked
        steps = self._reuse(steps, own)
        last = {name: at for at, step in enumerate(steps) for name in touched(step) & own}
        releases: dict[int, list[Step]] = {}
        for name, at in sorted(last.items()):
            if not top or at < len(steps) - 1:
                self._log.fired(_RELEASE, (), name)
                releases.setdefault(at, []).append(Release(name))
        return tuple(each for at, step in enumerate(steps) for each in (step, *releases.get(at, ())))

    def _reuse(self, steps: Sequence[Step], own: set[str]) -> list[Step]:
        last = {name: at for at, step in enumerate(steps) for name in touched(step)}
        free: dict[object, list[str]] = {}
        kinds, names, result = dict[str, object](), dict[str, str](), []
        for at, step in enumerate(steps):
            if (
                isinstance(step, Allocate)
                and step.buffer in own
                and not step.counter
                and self._allocations[step.buffer] == 1
            ):
                buffer = self._plan.buffers[step.buffer]
                kinds[step.buffer] = kind = (buffer.element, buffer.place, step.count)
                if last[step.buffer] == at:
                    continue
                if free.get(kind):
                    names[step.buffer] = free[kind].pop()
                    self._log.fired(_REUSE, (), step.buffer, names[step.buffer])
                    continue
            result.append(renamed(step, names) if names else step)
            for name in sorted(touched(step) & kinds.keys()):
                if last[name] == at:
                    free.setdefault(kinds[name], []).append(names.get(name, name))
        return result


def _without_idle_reports(plan: Plan, log: Log) -> Plan:
    reported = {step.buffer for step in flatten(plan.steps) if isinstance(step, Report)}
    idle = reported.difference(*(launch.buffers for launch in plan.launches))

    def kept(steps: Sequence[Step]) -> Iterator[Step]:
        for step in (with_bodies(step, kept) for step in steps):
            if isinstance(step, Branch) and not step.then and not step.otherwise:
                continue
            if not isinstance(step, Allocate | Zero | Report) or step.buffer not in idle:
                yield step

    if not idle:
        return plan
    log.fired(_NO_WAIT, (), ", ".join(sorted(idle)))
    return replace(plan, steps=tuple(kept(plan.steps)), faults=() if idle == reported else plan.faults)


def plan_memory(lowered: Lowered, log: Log) -> Lowered:
    lowered = lowered._replace(plan=_without_idle_reports(lowered.plan, log))
    memory = _Memory(lowered.plan, log)
    steps = memory.plan(lowered.plan.steps)
    used = set[str]().union(*map(touched, steps))
    buffers = {
        name: buffer for name, buffer in lowered.plan.buffers.items() if buffer.role != "scratch" or name in used
    }
    return Lowered(lowered.module, replace(lowered.plan, steps=steps, buffers=buffers))


PLAN_MEMORY = Pass("plan-memory", "Reuses and releases scratch buffers as soon as nothing needs them.", plan_memory)
