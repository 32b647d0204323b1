"""Folds of whole arrays, in one launch: each task folds a run, and the last to finish folds the results in order."""

from collections.abc import Sequence

from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.codegen.monoids import Folds
from ikun.lowering.schedule.cpu.accumulators import fold_run
from ikun.lowering.schedule.cpu.task import Task
from ikun.lowering.schedule.cpu.work import tasks_for, work
from ikun.model.ir.node import Node


def whole_fold(job: Job, nodes: Sequence[Node]) -> None:
    """Computes the folds `nodes`, and then the job's scalars, which may use them."""
    host, scalars = job.host, [write.node for write in job.writes]
    code = Task(job, [*nodes, *scalars])
    k, folds = code.k, Folds(code, nodes, host.b.var(nodes[0].args[0].extent))
    tasks, count = tasks_for(host, work(host, nodes)), code.index(folds.extent)
    if tasks == 1:
        folds.define(fold_run(code, folds, 0, count))
        code.write_all(job.writes, scalars, 0)
        code.launch(f"Computes {job.targets}: one task folds it all.", 1)
        return
    tasks = host.let("tasks", tasks)
    partials = folds.pointers(folds.scratch(tasks, "partial_{}"), write=True)
    folds.store(partials, code.number, fold_run(code, folds, *code.run(count)))
    with code.when_last(k.place("grid_size")):
        total = folds.variables(name="whole_{}")
        with k.loop("part", 0, k.place("grid_size"), unroll="scalar") as part:
            folds.accumulate(total, folds.load(partials, part))
        folds.define(folds.load(total))
        code.write_all(job.writes, scalars, 0)
    code.launch(f"Computes {job.targets}: each task folds a run, and the last to finish folds those in order.", tasks)
