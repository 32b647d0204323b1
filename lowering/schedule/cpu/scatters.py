"""Scatters into an array that already holds its base. No atomics: tasks that could collide have bins of their own."""

from collections.abc import Sequence

from ikun.lowering.kernel.builder import element_of
from ikun.lowering.kernel.ir import INDEX
from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.codegen.scalar_codegen import View
from ikun.lowering.schedule.cpu.task import Task
from ikun.lowering.schedule.cpu.work import SCALAR_STEP, tasks_for, times, work
from ikun.model.ir import size_expr as h
from ikun.model.ir.monoids import neutral_value
from ikun.model.ir.node import Node, Scatter

_UPDATES_FOR_EACH_BIN = 8  # with fewer, clearing and adding up a task's bins costs more than the task gains
_FEW_BINS = 1024


def scatter(job: Job, node: Node) -> None:
    host, update = job.host, Scatter.of(node)
    outermost = host.size(update.vars[0].extent) if update.vars else 1
    each = work(host, [update.valid, update.value, *update.indices]) + SCALAR_STEP
    tasks = h.call("min", tasks_for(host, times(host, (var.extent for var in update.vars)) * each), outermost)
    if not update.atomic:
        _direct(job, node, tasks)
    elif update.combine == "set":
        _direct(job, node, 1)
    else:
        bins, updates = host.count(node.shape), host.count(var.extent for var in update.vars)
        worthwhile = h.call("floordiv", updates, h.product(h.largest(bins, 1), _UPDATES_FOR_EACH_BIN))
        tasks = host.let("tasks", h.largest(h.call("min", tasks, worthwhile), 1))
        always = isinstance(bins, int) and bins <= _FEW_BINS and tasks != 1
        host.either(
            1 if always else h.call("lt", 1, tasks), lambda: _private(job, node, tasks), lambda: _direct(job, node, 1)
        )


def _apply(code: Task, update: Scatter, variables: Sequence[Node], target: View) -> None:
    """Makes the task's share of the updates."""
    k = code.k
    if not variables:
        with code.valid(update):
            value = k.cast(code.value(update.value), element_of(target.pointer).working)
            code.combine_into(target, code.offset(update.base, update.indices), value, update.combine)
        return
    var, outermost = variables[0], len(variables) == len(update.vars)
    start, stop = code.run(code.length(var)) if outermost else (0, code.length(var))
    inner = code.host.b.tabulate(variables[1:], update.valid)
    hint = None if variables[1:] else code.job.hint("unrolled", range(1, 65))
    with (
        code.hoisted(var, [inner]),
        k.loop("i" if outermost else "j", start, stop, unroll=hint) as at,
        code.scope({var: at}),
    ):
        _apply(code, update, variables[1:], target)


def _direct(job: Job, node: Node, tasks: h.Expr) -> None:
    update = Scatter.of(node)
    code = Task(job, [update.valid, update.value, *update.indices])
    _apply(code, update, update.vars, code.stored(job.writes[0].target, node.shape, write=True))
    who = "one task makes the updates in order" if tasks == 1 else "each task makes a run of the updates"
    code.launch(f"Updates {job.targets}: {who}.", tasks)


def _private(job: Job, node: Node, tasks: h.Expr) -> None:
    host, update = job.host, Scatter.of(node)
    code = Task(job, [update.valid, update.value, *update.indices], "_binned")
    k, count, dtype = code.k, host.count(node.shape), node.dtype.working
    target, bins = code.stored(job.writes[0].target, node.shape, write=True), k.info(count, hint="bins")
    private = k.pointer(host.scratch("private_bins", dtype, h.product(tasks, count)), write=True)
    own = View(private, k.mul(code.number, bins, name="own"))
    with k.loop("bin", 0, bins) as at:
        nothing = -0.0 if update.combine == "add" and dtype.is_float else neutral_value(update.combine, dtype)
        k.store(private, k.add(own.offset, at), k.const(nothing, dtype))
    _apply(code, update, update.vars, own)
    with (
        code.when_last(k.place("grid_size")),
        k.loop("part", 0, k.place("grid_size")) as part,
        k.loop("bin", 0, bins) as at,
    ):
        code.combine_into(target, at, k.load(private, k.add(k.mul(k.cast(part, INDEX), bins), at)), update.combine)
    code.launch(f"Updates {job.targets}: each task fills bins of its own, and the last to finish adds them up.", tasks)
