"""Schedules for the CPU: a block is a task for one thread, and its inner loop is left for the compiler to vectorise."""

from collections.abc import Sequence

from ikun.lowering.kernel.ir import INDEX
from ikun.lowering.schedule.domain import Domain
from ikun.lowering.schedule.folding import Folds
from ikun.lowering.schedule.frame import Frame, Job, Shape
from ikun.lowering.schedule.sequential import Sequential
from ikun.lowering.schedule.whole_fold import share
from ikun.model.ir import host as h
from ikun.model.ir.node import Node

_TASK_ELEMENTS, _MOST_TASKS = 1 << 15, 64


def _tasks(count: h.Expr) -> h.Expr:
    return h.clamp(h.ceil_div(count, _TASK_ELEMENTS), 1, _MOST_TASKS)


def elementwise(job: Job) -> None:
    k, domain = Frame(job), Domain(job)
    code = Sequential(k, domain.elements)
    task = k.cast(k.place("block_index"), INDEX)
    with (
        share(k, "i", code.index(domain.var.extent), task, k.place("grid_size"), in_order=True) as at,
        code.scope({domain.var: at}),
    ):
        code.write_all(job.writes, domain.elements, at)
    k.launch(f"Computes {job.targets}: each task takes a run of elements.", [Shape([_tasks(domain.count)], [1], 1)])


def whole_fold(job: Job, nodes: Sequence[Node]) -> None:
    k = Frame(job)
    code = Sequential(k, nodes)
    folds = Folds(code, nodes)
    tasks = _tasks(job.host.size(folds.extent))
    partials, total = folds.scratch(tasks, "partial_{}"), folds.variables()
    task = k.cast(k.place("block_index"), INDEX)
    with (
        share(k, "i", code.index(folds.extent), task, k.place("grid_size"), in_order=True) as at,
        code.scope({folds.var: at}),
    ):
        folds.accumulate(total, folds.element())
    folds.store(folds.pointers(partials, write=True), task, folds.load(total))
    k.launch(f"The first step to {job.targets}: each task folds a part.", [Shape([tasks], [1], 1)])
    k = Frame(job, "_finish")
    code = Sequential(k, nodes)
    folds = Folds(code, nodes)
    total = folds.variables()
    with k.loop("part", 0, k.info(tasks, hint="parts")) as part:
        folds.accumulate(total, folds.load(folds.pointers(partials), part))
    folds.define(folds.load(total))
    code.write_all(job.writes, [write.node for write in job.writes], 0)
    k.launch(f"Computes {job.targets}: folds the parts, in order.", [Shape([1], [1], 1)])
