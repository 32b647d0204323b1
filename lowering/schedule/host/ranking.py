"""Ranks the candidates for a job by their predicted times, and plans those that are best at some size."""

from collections.abc import Mapping, Sequence

from ikun.lowering.choice.decision import Candidate, Decision, probes, ranked
from ikun.lowering.choice.layout import Evaluate
from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder, UnfitError
from ikun.model.ir import size_expr as h


def choose(
    job: Job, candidates: Sequence[Candidate], refusals: Mapping[str, str] | None = None, ordered: bool = False
) -> None:
    """One of `candidates` must be for all sizes. One that turns out not to fit the target gives way to the next.

    If they are `ordered`, each is the best wherever it applies and those before it do not.
    """
    host = job.host
    for each in candidates:
        each.when = host.unless_given(each.when)
    possible = [each for each in candidates if each.when != 0]
    order = possible if ordered or len(possible) == 1 else ranked(possible, _probes(host, possible))
    if (mark := job.hints.get("scheduled")) and (named := [each for each in possible if each.name == mark.setting]):
        host.granted.add(mark)
        order = [*named, *(each for each in order if each not in named)]
    decision = Decision(tuple(write.target.buffer for write in job.writes), job.origins, candidates, [], refusals or {})
    host.log.decisions.append(decision)

    def write(candidate: Candidate) -> None:
        first, granted = len(host.kernels), set(host.granted)
        candidate.write()
        if decision.planned and not decision.planned[0].takes_hints:  # a setting that only a fallback follows is lost
            host.granted = granted
        candidate.launches = [kernel.name for kernel in host.kernels[first:]]
        decision.planned.append(candidate)

    def plan(rest: Sequence[Candidate]) -> None:
        if not rest:
            raise UnfitError
        best, *others = rest
        if not host.attempt(lambda: host.either(best.when, lambda: write(best), lambda: plan(others))):
            decision.planned[:] = [each for each in decision.planned if each not in rest]
            plan(others)

    plan(order)


def _probes(host: PlanBuilder, candidates: Sequence[Candidate]) -> list[Evaluate]:
    """Less those at which this part of the plan is not reached."""
    extents = [axis.extent for each in candidates for axis in each.layouts[0].axes]
    extents += [each.work.serial for each in candidates]
    sizes, every = {leaf for extent in extents for leaf in h.leaves(extent)}, probes(extents)
    given = [scope.assumed for scope in host.scopes if sizes.issuperset(h.leaves(scope.assumed))]
    return [value for value in every if all(map(value, given))] or every
