"""The elements that a kernel writes, in terms of variables of the kernel's own."""

from collections.abc import Sequence
from functools import cached_property

from ikun.lowering.analysis.forms import evaluated, is_long_fold
from ikun.lowering.analysis.offsets import unflatten, volume
from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.model.ir.builder import credit
from ikun.model.ir.node import Node, nest

_AXES = ("column", "row", "plane")


def opened(host: PlanBuilder, array: Node, indices: Sequence[Node]) -> Node:
    """What the maps round `array` give at `indices`."""
    variables, body = [], array
    for _ in indices:
        assert body.op == "tabulate"
        variables.append(body.args[0])
        body = body.args[1]
    element = host.substitute(body, dict(zip(variables, indices)))
    if element.op not in ("const", "var"):
        credit(element, array.origins)
    return element


def flat_indices(host: PlanBuilder, extents: Sequence[Node]) -> tuple[Node, list[Node]]:
    """One variable that runs over all of `extents`, and the index along each in terms of it."""
    flat = host.b.var(volume(host.b, extents))
    indices = unflatten(host.b, flat, extents)
    for index, name in zip(indices[::-1], _AXES if len(extents) > 1 else ()):
        index.label = name
    return flat, indices


class Domain:
    """The first `rank` axes of a job's arrays, which they share, as one."""

    def __init__(self, job: Job, rank: int | None = None) -> None:
        self.job, host = job, job.host
        host.b.origins = job.origins
        self.extents = job.writes[0].node.shape[
            : min(len(nest(w.node)[0]) for w in job.writes) if rank is None else rank
        ]
        self.var, self.indices = flat_indices(host, self.extents)
        self.count = host.count(self.extents)
        self.elements = [opened(host, write.node, self.indices) for write in job.writes]

    @property
    def rank(self) -> int:
        return len(self.extents)

    @cached_property
    def folds(self) -> list[Node]:
        """The long folds that the elements need, each after those that it needs."""
        host = self.job.host
        return list(filter(is_long_fold, reversed(evaluated(host.placement, self.elements, host.has))))
