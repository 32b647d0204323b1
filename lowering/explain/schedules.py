"""What the scheduler chose for each kernel that runs at given sizes, what else it weighed, and why."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ikun.lowering.choice.decision import Candidate, Decision, evaluator
from ikun.lowering.choice.layout import Evaluate, Layout, Owner
from ikun.lowering.choice.prediction import Access
from ikun.lowering.explain.cost import Sizes
from ikun.lowering.explain.listing import Origins, plain
from ikun.lowering.explain.plan_cost import PlanWalk
from ikun.lowering.explain.units import in_bytes, in_seconds
from ikun.lowering.explain.warp_accesses import in_words, touched
from ikun.lowering.trace import Lowered, Stage


class Option(NamedTuple):
    """A candidate at those sizes: its expressions are numbers."""

    name: str
    sentence: str
    seconds: float  # predicted
    limit: str
    layout: Layout
    accesses: Sequence[tuple[Access, bool]]  # each with whether it is of shared memory


class Schedule(NamedTuple):
    """`options` start with the chosen one. A kernel that had no rival has none, and only its `sentence`."""

    kernels: tuple[str, ...]
    origins: Origins
    sentence: str
    options: Sequence[Option]
    refusals: Mapping[str, str]  # the recipes and candidates that do not apply, by their names, with the reason
    stored: Sequence[str]  # why each array that it leaves for another kernel is stored


def schedules(stages: Sequence[Stage], sizes: Sizes) -> list[Schedule]:
    """In the order of their launches. A candidate that stores parts of a nest comes before the kernels for those."""
    stage = next(stage for stage in stages if isinstance(stage.state, Lowered))
    assert isinstance(stage.state, Lowered)
    walk, log = PlanWalk(stage.state, sizes), stage.log
    value, comments = evaluator(walk.variables), {each.name: each.comment for each in stage.state.module.kernels}
    ran = {each.name: each for each in stage.state.plan.launches if walk.runs[id(each)]}

    def described(kernels: Sequence[str], options: Sequence[Option], refusals: Mapping[str, str]) -> Schedule:
        origins = Origins().union(*(ran[name].origins for name in kernels))
        written = sorted({name for kernel in kernels for name in ran[kernel].written} & log.why_stored.keys())
        stored = [
            f"{plain(name)} goes through memory ({in_bytes(walk.sizes[name])}): {log.why_stored[name]}."
            for name in written
        ]
        sentence = _as_sentence(options[0].sentence if options else comments[kernels[0]])
        return Schedule(tuple(kernels), origins, sentence, options, refusals, stored)

    found = [
        described(kernels, *_weighed(decision, chosen, value))
        for decision in log.decisions
        for chosen in decision.planned
        if (kernels := [name for name in chosen.launches if name in ran])
    ]
    decided = {name for each in found for name in each.kernels}
    found += [described([name], [], {}) for name in ran if name not in decided]
    places = {name: at for at, name in enumerate(ran)}
    return sorted(found, key=lambda each: places[each.kernels[0]])


def _weighed(decision: Decision, chosen: Candidate, value: Evaluate) -> tuple[list[Option], dict[str, str]]:
    others = [each for each in decision.candidates if each is not chosen]
    options = sorted((_option(each, value) for each in others if value(each.when)), key=lambda each: each.seconds)
    named = {each.name: each for each in reversed([_option(chosen, value), *options])}
    unfit = {each.name: "it is for other sizes" for each in others if each.name not in named}
    order = dict.fromkeys([chosen.name, *(each.name for each in options)])
    refused: dict[str, list[str]] = defaultdict(list)
    for name, why in {**unfit, **decision.refusals}.items():
        refused[why].append(name)
    return [named[name] for name in order], {", ".join(names): why for why, names in refused.items()}


def _option(candidate: Candidate, value: Evaluate) -> Option:
    def evaluated(access: Access) -> Access:
        strides = tuple(stride if stride is None else value(stride) for stride in access.strides)
        return access._replace(length=0, times=0, sweep=0, strides=strides)

    time, limit, _ = candidate.predicted(value)
    work, layout = candidate.work, candidate.layout(value).mapped(value)
    accesses = [(evaluated(each), each in work.shared) for each in (*work.accesses, *work.shared)]
    return Option(candidate.name, candidate.sentence(value), time / 1e6, limit, layout, list(dict.fromkeys(accesses)))


def _as_sentence(text: str) -> str:
    text = " ".join(text.split()).removesuffix(".")
    return f"{text[:1].upper()}{text[1:]}."


def schedule_lines(schedule: Schedule) -> Iterator[str]:
    yield f"{', '.join(schedule.kernels)}: {schedule.sentence}"
    for chosen in schedule.options[:1]:
        yield f"  layout: {chosen.layout}"
        for access, is_shared in chosen.accesses:
            yield f"  {in_words(access, touched(chosen.layout, access, Owner(0, 0, 0, 0, 0)), is_shared)}"
    width = max((len(each.name) for each in schedule.options), default=0)
    for at, each in enumerate(schedule.options):
        prediction = f"predicted {in_seconds(each.seconds)}, limited by {each.limit}"
        yield (
            f"    {each.name:{width}}  {prediction}: {each.sentence}"
            if at
            else f"  * {each.name:{width}}  {prediction}"
        )
    yield from (f"    {name} cannot be used: {why}" for name, why in schedule.refusals.items())
    yield from (f"  {why}" for why in schedule.stored)
