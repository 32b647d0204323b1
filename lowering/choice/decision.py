"""What the scheduler weighed for one loop nest, and how it ranks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import log

from ikun.lowering.choice.layout import Evaluate, Layout
from ikun.lowering.choice.prediction import Prediction, Work, predict
from ikun.model.ir import size_expr as h

_POINTS, _SHORT, _LONG = 26, 2, 20  # powers of two: a nest's size when it is ranked, and an axis's extremes
_POINTS_OF_PRODUCTS, _MOST_VARIED, _MIDDLING = 36, 4, 1024
_LATER = 1.02  # of two that the model cannot tell apart, the earlier in the table wins
_UNHINTED = 4  # one that ignores the user's hints must be this much faster, and then there is a warning
_WORTH_A_KERNEL = 1.12  # a further kernel in the source must save this much at some size


@dataclass(eq=False)
class Candidate:
    """One way to compute a nest. Making it writes nothing; `write` does."""

    name: str  # what a Scheduled node calls it
    says: Callable[[Layout], str]  # why it is good, given its layout at the sizes of a call
    layouts: Sequence[Layout]  # one for each entry point; the last always applies
    work: Work
    write: Callable[[], None]
    when: h.Expr = 1  # the sizes that it is for
    takes_hints: bool = True
    launches: list[str] = field(default_factory=list)  # the kernels that it wrote, if it is in the plan

    def layout(self, value: Evaluate) -> Layout:
        return next((each for each in self.layouts if value(each.when)), self.layouts[-1])

    def sentence(self, value: Evaluate) -> str:
        return self.says(self.layout(value).mapped(value))

    def predicted(self, value: Evaluate) -> Prediction:
        return predict(self.layout(value), self.work, value)


@dataclass(frozen=True)
class Decision:
    """At a call, the first of `planned` whose `when` holds is run."""

    targets: tuple[str, ...]  # the buffers that are written
    origins: frozenset[str]
    candidates: Sequence[Candidate]
    planned: list[Candidate]
    refusals: Mapping[str, str]  # for each recipe that gave no candidate: why


def evaluator(values: Mapping[h.Variable, int]) -> Evaluate:
    """Any other variable has a middling size, and every buffer is aligned."""
    known: dict[int, tuple[h.Expr, int]] = {}

    def value(expr: h.Expr) -> int:
        if not isinstance(expr, h.Call):
            return expr if isinstance(expr, int) else values.get(expr, _MIDDLING) if isinstance(expr, h.Variable) else 1
        if id(expr) not in known:
            known[id(expr)] = expr, int(h.OPERATIONS[expr.operation].meaning(*map(value, expr.args)))
        return known[id(expr)][1]

    return value


def probes(extents: Iterable[h.Expr]) -> list[Evaluate]:
    """Large sizes of several shapes: all alike, and each in turn short and long. Fixed sizes have just one."""
    leaves = (leaf for extent in extents for leaf in h.leaves(extent) if isinstance(leaf, h.Variable))
    sizes = list(dict.fromkeys(leaves))
    shapes = [dict.fromkeys(sizes, 1 << _POINTS // max(len(sizes), 1))]
    if len(sizes) > 2:  # the arrays of such a nest may each lack an axis, as those of a product do
        shapes.insert(0, dict.fromkeys(sizes, 1 << _POINTS_OF_PRODUCTS // len(sizes)))
    for varied in sizes[-_MOST_VARIED:]:
        for power in (_SHORT, _LONG) if len(sizes) > 1 else (_POINTS // 2,):
            shapes.append(dict.fromkeys(sizes, 1 << (_POINTS - power) // max(len(sizes) - 1, 1)) | {varied: 1 << power})
    return list(map(evaluator, shapes))


def ranked(candidates: Sequence[Candidate], at: Sequence[Evaluate]) -> list[Candidate]:
    """In the order for the host to try them, so that at each of those sizes the first that applies is near the best.

    Those that are for some sizes only are left out unless they gain enough there.
    """
    weights = {each: _LATER**place * (1 if each.takes_hints else _UNHINTED) for place, each in enumerate(candidates)}
    costs = [
        {each: each.predicted(value).microseconds * weights[each] for each in candidates if value(each.when)}
        for value in at
    ]
    usual = costs[0]  # it counts for as much as all the odd shapes
    general = [each for each in candidates if each.when == 1]

    def regret(candidate: Candidate) -> float:
        losses = ((cost, log(cost[candidate] / min(cost.values()))) for cost in costs if candidate in cost)
        return sum(loss * (len(at) if cost is usual else 1) for cost, loss in losses)

    order: list[Candidate] = []
    while True:
        general.sort(key=regret)
        gains = (cost for cost in costs if cost[general[0]] > _WORTH_A_KERNEL * min(cost.values()))
        winners = [each for cost in gains if (each := min(cost, key=cost.__getitem__)) not in general]
        if not winners:
            return order + general
        order.append(best := min(winners, key=regret))
        costs = [cost for cost in costs if best not in cost]
