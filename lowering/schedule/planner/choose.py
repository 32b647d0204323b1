"""Chooses how to compute the maps of one kernel: by a recipe, or with their inner loops stored apart."""

from collections.abc import Sequence
from functools import partial

from ikun.lowering.analysis.forms import evaluated, takes_scratch, within
from ikun.lowering.array.distribute import distributed
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.choice.prediction import Work
from ikun.lowering.schedule import cpu
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.scans import scanned_axis
from ikun.lowering.schedule.analysis.traffic import Traffic
from ikun.lowering.schedule.codegen.kernel_writer import Job, Write
from ikun.lowering.schedule.codegen.unstage import unstaged
from ikun.lowering.schedule.gpu.maps import one_by_one, thread_per_row
from ikun.lowering.schedule.gpu.recipes import candidates_for
from ikun.lowering.schedule.gpu.reduction_layouts import RowLayouts
from ikun.lowering.schedule.gpu.sorting import sort_rows, sorted_rows
from ikun.lowering.schedule.host.planner import Planner
from ikun.lowering.schedule.host.ranking import choose
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node
from ikun.model.ir.node import nest as map_levels

_STORING = 1.15  # what each stored step is taken to lose against the ideal


def schedule_nest(planner: Planner, nest: Nest) -> None:
    """A schedule may turn out to lack the memory that some array in the nest needs. A thread for each row has it."""
    if not nest.host.attempt(partial(_on_gpu if nest.host.target.gpu else _on_cpu, planner, nest)):
        one_by_one(nest.job, nest.rank)


def _on_gpu(planner: Planner, nest: Nest) -> None:
    job = nest.job
    if _has_sort(nest) and (found := sorted_rows(nest.host, [write.node for write in job.writes])):
        sort_rows(job, found)
    elif stages := _row_stages(nest):
        _staged(planner, nest, stages)
    else:
        candidates, refusals = candidates_for(nest)
        choose(job, [*candidates, *([_apart(planner, nest)] if _may_be_stored(nest) else [])], refusals)


def _has_sort(nest: Nest) -> bool:
    return any(node.op == "sort" for each in nest.loops for node in each.outermost)


def _may_be_stored(nest: Nest) -> bool:
    """Whether there is more to the nest than one level of folds and what is made of them."""
    if nest.host.is_apart or nest.host.one_launch or not any(each.folds for each in nest.loops):
        return False
    if any(node.op == "positions" for each in nest.loops for node in each.scratch):
        return False  # a Filter's count is what bounds the memory that a thread needs for it
    levels = {(each.row_shape, each.runs_along, node.depth) for each in nest.loops for node in each.long if each.folds}
    if nest.host.target.gpu and len({fold.args[0].extent for fold in nest.rows.folds}) > 1:
        return True  # blocks cannot split folds of unlike lengths together
    return len(levels) > 1 or any(len(each.row_shape) < len(each.array.shape) or each.scratch for each in nest.loops)


def _store_apart(planner: Planner, job: Job) -> None:
    host = job.host
    stored = distributed(host.b, [write.node for write in job.writes], host.log, host.has)
    host.is_apart = True
    try:
        planner.store([Write(node, write.target) for node, write in zip(stored, job.writes)])
    finally:
        host.is_apart = False


def _apart(planner: Planner, nest: Nest) -> Candidate:
    """Each pass is then a kernel of its own, which is taken to be a good one."""
    job, host, rows = nest.job, nest.host, nest.rows
    passes = rows.passes
    lengths = [length for each in passes if (length := rows.length(each.var)) is not None]
    row = Axis.of("row", rows.count, rest=Level.BLOCK_Y)
    layout = Layout((row, Axis.of("column", h.largest(*lengths or [1]), (Level.THREAD_X, 1), rest=Level.BLOCK_X)))

    def work() -> Work:
        traffic, joined = Traffic(host, []), [*rows.crossed, *(each.element for each in rows.beside)]
        sweeps = [[root for root in each.roots if root not in joined or each.folds] for each in passes]
        scans = [[node] for node in rows.nodes if takes_scratch(node)]
        for at, roots in enumerate([*sweeps, joined, *scans, *scans]):
            traffic.add([], roots, (), rows.folds, at, lambda _: 1)
        outputs = [*rows.scalars, *(output for each in passes for output in each.outputs)]
        traffic.add([], rows.elements, [(each.write, each.indices) for each in outputs], rows.folds, 0, lambda _: 1)
        found = traffic.work(len(passes) + len(scans) + bool(joined) + bool(rows.scalars))
        return found._replace(serial=1, efficiency=1 / _STORING)

    says = "each inner loop is stored by a kernel of its own, which can use the whole device"
    return Candidate(
        "stored apart", lambda _: says, [layout], work(), partial(_store_apart, planner, job), takes_hints=job.allows()
    )


def _on_cpu(planner: Planner, nest: Nest) -> None:
    """A task keeps a row, or a strip of short columns, in its cache. Folds that read across those are stored first."""
    job, host, loops = nest.job, nest.host, nest.loops[0]
    if (
        loops.scratch
        and not loops.element.shape
        and (axis := scanned_axis(host, loops.element, loops.variables[:-1])) is not None
    ):
        cpu.column_scans(job, axis)
    elif not _may_be_stored(nest) or all(each.leads and (each.runs_along or not each.folds) for each in nest.loops):
        # The long loops alone pick the rows, or each task that has part of a row would fold all of it.
        ranks = [1 + max(each.row_axes) for each in nest.loops if each.long]
        cpu.maps(job, min(nest.rank, max(ranks, default=nest.rank)))
    else:
        axis = cpu.passed_axis(loops) if nest.has_one_shape and not job.hints else None
        fits = 0 if axis is None else cpu.has_short_columns(nest, axis)
        host.either(fits, partial(cpu.column_passes, job, axis or 0), partial(_store_apart, planner, job))


def _row_stages(nest: Nest) -> list[Node]:
    """The Pipes in a row, if the block can fill each together and needs no other memory."""
    host, loops = nest.host, nest.loops
    if not any(node.op == "mark" for each in loops for node in each.scratch) or not all(each.leads for each in loops):
        return []
    rows = nest.rows
    stages = [node for node in rows.nodes if node.op == "mark" and node.attr.kind == "stage" and node.shape]
    maps = [stage.args[0] for stage in stages]
    inner = {level for level in within(host.placement, maps) if level.op == "tabulate"}
    nodes = evaluated(host.placement, rows.roots, host.has)
    scratch = set(filter(takes_scratch, within(host.placement, nodes)))
    is_whole = all(len(map_levels(each)[0]) == len(each.shape) and all(map(host.knows, each.shape)) for each in maps)
    is_plain = not any(node.op in ("fold", "while") for node in nodes) and scratch <= {*stages, *inner}
    is_alike = len({len(each.row_axes) for each in loops}) == 1 and all(rows.var in stage.free for stage in stages)
    return stages if is_whole and is_plain and is_alike and all(map(rows.is_sure, [*stages, *rows.folds])) else []


def _staged(planner: Planner, nest: Nest, stages: Sequence[Node]) -> None:
    job, host, staged = nest.job, nest.host, RowLayouts(nest.rows).staged(stages)
    if staged.when == 0:
        message = "This stage is too large for shared memory, so it is computed where it is used"
        host.log.warn(stages[0].attr.node, message)

    def recompute() -> None:
        for write in job.writes:
            own = Write(unstaged(host, write.node, inner_only=True), write.target)
            schedule_nest(planner, Nest(job._replace(writes=[own])))

    host.either(staged.when, partial(choose, job, [staged, thread_per_row(job, nest.rank)], ordered=True), recompute)
