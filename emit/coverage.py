"""Finds sizes that reach each entry point of a launch plan, by running the plan on a host that launches nothing."""

import contextlib
import math
import operator
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from functools import cache
from typing import Any, NamedTuple

from ikun.emit.launchers.interface import variables
from ikun.emit.launchers.python import PlanPrinter, define
from ikun.lowering import plan as plans
from ikun.lowering.explain.cost import program_cost
from ikun.lowering.plan import Plan
from ikun.model.errors import RunError
from ikun.model.ir.program import Program
from ikun.model.ir.signature import variable
from ikun.model.ir.size_expr import Aligned, Call, Expr, Variable, conjuncts, evaluate

Sizes = tuple[int, ...]  # in the order of the names that are searched
_POINTS, _MOST_BITS, _MOST_CALLS = 1200, 31, 400
_MODEST, _AMPLE = 1 << 19, 40  # a product of sizes that is quick to check; an axis that spans several tiles
_MULTIPLES = (1, 1, 4, 8, 16, 32, 64, 128)


class AsIf(Flag):
    """The host can choose kernels as if the call were harder than it is. What it takes then is right for any call."""

    UNALIGNED = auto()
    HUGE = auto()
    OLD_GPU = auto()

    def __str__(self) -> str:
        words = {"UNALIGNED": "unaligned data", "HUGE": "2^31 elements", "OLD_GPU": "an older GPU"}
        return "as for " + " and ".join(words[str(each.name)] for each in self) if self else ""


PLAIN = AsIf(0)


class Trial(NamedTuple):
    sizes: dict[str, int]
    as_if: AsIf = PLAIN
    is_edge: bool = False  # an empty or a single axis, or the first or last size that an entry point takes

    def __str__(self) -> str:
        sizes = " ".join(f"{name}={size}" for name, size in self.sizes.items()) or "fixed sizes"
        return f"{sizes}, {self.as_if}" if self.as_if else sizes


@dataclass
class Coverage:
    trials: list[Trial] = field(default_factory=list)
    missed: dict[str, str] = field(default_factory=dict)  # why no trial reaches that entry point


def entry_points(plan: Plan) -> list[str]:
    """All but those that no call can reach, because an earlier choice takes every call that they would."""
    return list(dict.fromkeys(_reachable(plan.steps, frozenset(), ())))


def _terms(choice: plans.Variant | plans.Branch, condition: Expr) -> frozenset[object]:
    terms: set[object] = {"offsets fit 32 bits" if is_32_bit_test(term) else term for term in conjuncts(condition)}
    return frozenset(terms - {1} | ({(choice.arch, choice.shared)} if plans.depends_on_gpu(choice) else set()))


def _reachable(
    steps: Sequence[plans.Step], true: frozenset[object], false: tuple[frozenset[object], ...]
) -> Iterator[str]:
    """The branches round the steps found all of `true` to hold, and each of `false` not to."""
    if any(condition <= true for condition in false):
        return
    for step in steps:
        if isinstance(step, plans.Launch):
            passed_over = [*false]
            for variant in step.variants:
                terms = _terms(variant, variant.when)
                if not any(condition <= true | terms for condition in passed_over):
                    yield variant.entry
                passed_over.append(terms)
        elif isinstance(step, plans.Branch):
            terms = _terms(step, step.condition)
            yield from _reachable(step.then, true | terms, false)
            yield from _reachable(step.otherwise, true, (*false, terms))
        else:
            for body in plans.bodies(step).values():
                yield from _reachable(body, true, false)


def is_32_bit_test(condition: Expr) -> bool:
    match condition:
        case Call("lt", (_, int(limit))):
            return limit > 1 << 30
    return False


def choosing(plan: Plan, as_if: AsIf) -> Plan:
    """The plan with those tests false wherever they choose between kernels."""

    def denied(condition: Expr) -> Expr:
        is_alignment = isinstance(condition, Aligned)
        if (is_alignment and AsIf.UNALIGNED in as_if) or (AsIf.HUGE in as_if and is_32_bit_test(condition)):
            return 0
        return (
            Call(condition.operation, tuple(map(denied, condition.args))) if isinstance(condition, Call) else condition
        )

    def chosen(choice: plans.Variant | plans.Branch, condition: Expr) -> Expr:
        return 0 if AsIf.OLD_GPU in as_if and plans.depends_on_gpu(choice) else denied(condition)

    def rewritten(step: plans.Step) -> plans.Step:
        changes: dict[str, Any] = {name: tuple(map(rewritten, body)) for name, body in plans.bodies(step).items()}
        if isinstance(step, plans.Launch):
            changes["variants"] = tuple(replace(each, when=chosen(each, each.when)) for each in step.variants)
        elif isinstance(step, plans.Branch):
            changes["condition"] = chosen(step, step.condition)
        return replace(step, **changes)

    return replace(plan, steps=tuple(map(rewritten, plan.steps)))


def other_plans(plan: Plan, allowed: AsIf = ~PLAIN) -> dict[AsIf, Plan]:
    """Each different way in which the plan can choose, the plainest first."""
    found: dict[tuple[plans.Step, ...], tuple[AsIf, Plan]] = {}
    for as_if in sorted(map(AsIf, range(8)), key=len):
        if as_if in allowed:
            other = choosing(plan, as_if)
            found.setdefault(other.steps, (as_if, other))
    return dict(found.values())


class _Enough(Exception):
    """A loop has shown all that it launches."""


class _DryHost:
    """Notes the blocks of each entry point. Whatever the plan reads back from the device is 1."""

    def __init__(self) -> None:
        self.blocks: dict[str, int] = {}
        self.cpu, self._calls = self, 0

    def __getattr__(self, name: str) -> Callable[..., int]:
        return self._one

    def _one(self, *_: object) -> int:
        self._calls += 1
        if self._calls > _MOST_CALLS:
            raise _Enough
        return 1

    def fork(self, stream: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def launch(self, entry: str, grid: Sequence[int], *_: object) -> None:
        self.blocks[entry] = math.prod(grid)
        self._one()


class _DryRun:
    def __init__(self, plan: Plan, values: Callable[[Sizes], Mapping[Any, Any]]) -> None:
        printer = PlanPrinter(plan)
        self._run, self._buffers = define(printer.module())["run_plan"], [None] * len(printer.input_buffers)
        self._variables, self._values = variables(plan.signature), values
        self._axes = {axis for each in plan.signature.inputs for part in each.fields for axis in part.shape}
        self.launched = cache(self._launched)

    def _launched(self, sizes: Sizes) -> dict[str, int]:
        """Nothing, if the graph refuses those sizes."""
        host, values = _DryHost(), self._values(sizes)
        try:
            if any(evaluate(axis, values) < 0 for axis in self._axes):
                return {}
            self._run(host, *(values[each] for each in self._variables), *self._buffers)
        except _Enough:
            pass
        except (RunError, ArithmeticError):
            return {}
        return host.blocks


def _conditions(plan: Plan) -> Iterator[Expr]:
    """Each test that chooses between kernels."""
    for step in plans.flatten(plan.steps):
        if isinstance(step, plans.Launch):
            yield from (variant.when for variant in step.variants)
        elif isinstance(step, plans.Branch):
            yield step.condition


def _numbers(expr: Expr) -> Iterator[int]:
    if isinstance(expr, Call):
        for arg in expr.args:
            yield from _numbers(arg)
    elif isinstance(expr, int):
        yield expr


def _points(start: Sizes, thresholds: Sequence[int]) -> Iterator[Sizes]:
    """Shapes of every scale and proportion. Most are odd multiples of a vector's or a tile's width."""
    rng = random.Random(0)
    yield start
    for _ in range(_POINTS if start else 0):
        shares = [rng.expovariate(1) ** rng.choice((0.3, 1, 2)) for _ in start]
        bits, multiple = rng.uniform(0, _MOST_BITS) / sum(shares), rng.choice(_MULTIPLES)
        sizes = []
        for sample, share in zip(start, shares):
            kind, step = rng.random(), multiple if rng.random() < 0.8 else 1
            near = rng.choice(thresholds) + rng.choice((-step, 0, step)) if thresholds else sample
            sizes.append(
                sample if kind < 0.1 else max(near, 1) if kind < 0.2 else (int(2 ** (bits * share)) // step | 1) * step
            )
        yield tuple(sizes)


def find_trials(
    plan: Plan,
    program: Program,
    given: Mapping[Variable, Any],
    free: Sequence[str],
    most_work: float,
    allowed: AsIf = ~PLAIN,
    with_edges: bool = True,
) -> Coverage:
    """Varies the sizes named `free`, with the rest as `given`. `most_work` limits a trial's bytes and operations."""
    names = [name for name in free if variable(name) in variables(plan.signature)]

    def values(sizes: Sizes) -> dict[Variable, Any]:
        return {**given, **dict(zip(map(variable, names), sizes))}

    @cache
    def work(sizes: Sizes) -> float:
        if any(all(map(operator.ge, sizes, other)) for other in excessive):  # costing the program is the slow part
            return math.inf
        cost = program_cost(program, values(sizes))
        excessive.extend([sizes] * (cost.bytes + cost.operations > most_work))
        return cost.bytes + cost.operations

    excessive: list[Sizes] = []
    start, entries = tuple(given[variable(name)] for name in names), entry_points(plan)
    thresholds = sorted(
        {number for condition in _conditions(plan) for number in _numbers(condition) if 1 < number < 1 << 24}
    )
    points = sorted(set(_points(start, thresholds)), key=lambda sizes: (math.prod(sizes), sizes))
    chosen: dict[tuple[Sizes, AsIf], bool] = {}  # whether each is an edge
    reached, too_large = set[str](), dict[str, Sizes]()
    for as_if, other in other_plans(plan, allowed).items():
        launched = _DryRun(other, values).launched
        for entry in entries:
            hits = [] if entry in reached else [sizes for sizes in points if entry in launched(sizes)]
            # One block, or an axis of one or two, would leave most of a kernel's indexing untried.
            full = [sizes for sizes in hits if min(sizes, default=3) > 2 and launched(sizes)[entry] > 1]
            room = max(_MODEST, 4 * math.prod(full[0])) if full else 0
            modest = sorted(
                (sizes for sizes in full if math.prod(sizes) <= room), key=lambda sizes: -min((*sizes, _AMPLE))
            )
            tried = [*modest[:2], *full[:2], *hits[:3]]
            if (typical := next((sizes for sizes in tried if work(sizes) <= most_work), None)) is not None:
                chosen[typical, as_if] = False
                reached.update(launched(typical))
                for edge in () if as_if or not with_edges else _edges(typical, lambda sizes: entry in launched(sizes)):  # noqa: B023
                    if work(edge) <= most_work / 10:
                        chosen.setdefault((edge, as_if), True)
            elif hits:
                too_large.setdefault(entry, hits[0])
    small = tuple(min(size, 5) for size in start)
    for sizes in [(1,) * len(names), *((*small[:at], 0, *small[at + 1 :]) for at in range(len(names)))]:
        if with_edges and work(sizes) <= most_work:
            chosen.setdefault((sizes, PLAIN), True)

    found = Coverage([Trial(dict(zip(names, sizes)), as_if, is_edge) for (sizes, as_if), is_edge in chosen.items()])
    found.trials.sort(key=lambda trial: trial.is_edge)
    for entry in (entry for entry in entries if entry not in reached):
        if entry in too_large:
            found.missed[entry] = (
                f"it needs sizes too large to check, such as {Trial(dict(zip(names, too_large[entry])))}"
            )
        else:
            found.missed[entry] = "no sizes were found at which the plan chooses it"
    return found


def _edges(typical: Sizes, reaches: Callable[[Sizes], bool]) -> Iterator[Sizes]:
    """Along each axis, the least and the greatest size that still reach the entry point, if it has such limits."""
    for at, size in enumerate(typical):
        step = math.gcd(size, _MULTIPLES[-1])

        def resized(count: int) -> Sizes:
            return (*typical[:at], count * step, *typical[at + 1 :])  # noqa: B023

        for beyond in (1, (1 << 18) // step + size // step):
            if not reaches(resized(beyond)):
                within = size // step
                while abs(beyond - within) > 1:
                    middle = (beyond + within) // 2
                    within, beyond = (middle, beyond) if reaches(resized(middle)) else (within, middle)
                yield resized(within)
