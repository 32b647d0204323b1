"""Chooses a schedule for a map from the loops in it and from how they read memory."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from ikun.lowering.analysis.cost import access_bytes, is_element
from ikun.lowering.analysis.forms import (
    evaluated,
    is_long_fold,
    is_loop,
    is_parallel_scan,
    is_short,
    needs_memory,
    within,
)
from ikun.lowering.analysis.offsets import stride
from ikun.lowering.analysis.placement import Need
from ikun.lowering.schedule import cpu
from ikun.lowering.schedule.analysis.domain import Domain, opened
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.scans import scan_of, scanned_axis
from ikun.lowering.schedule.codegen.kernel_writer import Job, Write
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.thread_codegen import may_not_end
from ikun.lowering.schedule.codegen.unstage import unstaged
from ikun.lowering.schedule.gpu.column_scans import column_scans
from ikun.lowering.schedule.gpu.columns import columns
from ikun.lowering.schedule.gpu.maps import elementwise, one_by_one
from ikun.lowering.schedule.gpu.products.matmul import TILES, Matmul
from ikun.lowering.schedule.gpu.rows import STAGE_ELEMENTS, rows
from ikun.lowering.schedule.gpu.scans import row_scans
from ikun.lowering.schedule.gpu.sorting import sort_rows, sorted_rows
from ikun.lowering.schedule.gpu.tiles import schedule_tiled
from ikun.lowering.schedule.gpu.tiles.grid import can_grant
from ikun.lowering.target import fits_locally
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Loop, Node, nest


class Kind(Enum):
    ELEMENTWISE = auto()
    ROWS = auto()
    STAGED_ROWS = auto()
    COLUMNS = auto()
    ROW_SCANS = auto()
    COLUMN_SCANS = auto()
    SORTS = auto()
    ONE_BY_ONE = auto()


class Form(NamedTuple):
    """Maps of one form can share a kernel."""

    kind: Kind
    extents: tuple[Node, ...]  # the axes that threads, or groups of them, are spread over
    inner: tuple[Node, ...] = ()  # the sizes of the folds or stages, where the schedule takes only one set


def takes_scratch(node: Node) -> bool:
    """Whether a thread that computes `node` needs more than a small array of its own."""
    if not needs_memory(node):
        return False
    if node.op in ("fold", "while", "scan"):
        rounds = [node.args[0].extent] if node.op == "scan" else []
        return not all(fits_locally([*rounds, *state.shape]) for state in Loop.of(node).states)
    return not fits_locally(node.shape)


def form_of(host: PlanBuilder, array: Node) -> Form:
    placement, rank = host.placement, len(nest(array)[0])
    extents = array.shape[:rank]
    variables = [host.b.var(extent) for extent in extents]
    # Most maps have no loop in them, and that is quickly seen.
    if rank == len(array.shape) and not any(node.bound or node.shape for node in _innards(host, array)):
        return Form(Kind.ELEMENTWISE, extents)
    element = opened(host, array, variables)
    nodes = evaluated(placement, [element], host.has)

    def level(node: Node) -> int:
        return 1 + max((axis for axis, var in enumerate(variables) if var in node.free), default=rank - 1)

    loops = [node for node in nodes if is_loop(node) or needs_memory(node)]
    deepest = max(map(level, loops), default=rank)
    in_order = Form(Kind.ONE_BY_ONE, extents[:deepest])
    scratch = [node for node in within(placement, nodes) if takes_scratch(node)]
    if element.shape:
        return in_order._replace(extents=extents)
    if host.target.gpu and any(node.op == "sort" for node in loops) and (found := sorted_rows(host, [array])):
        return Form(Kind.SORTS, extents, (host.b.const(found.indices.index(found.place)), found.closed))
    if scratch and rank > 1 and scanned_axis(host, element, variables[:-1]) is not None:
        return Form(Kind.COLUMN_SCANS, extents, (array,))
    if not host.target.gpu:
        return in_order if scratch else Form(Kind.ROWS if deepest < rank else Kind.ELEMENTWISE, extents[:deepest])
    if scratch:
        stages = [node for node in nodes if node.op == "mark" and node.attr.kind == "stage" and node.shape]
        if stages and _can_stage(host, stages, nodes, scratch) and all(level(stage) == deepest for stage in stages):
            return Form(Kind.STAGED_ROWS, extents[:deepest], tuple(size for stage in stages for size in stage.shape))
        scans = [node for node in loops if is_parallel_scan(node) and variables[-1] not in node.free]
        if len(loops) == len(scans) == 1 and deepest == rank - 1:
            return Form(Kind.ROW_SCANS, extents[:-1], (array,))
        return in_order
    folds = [node for node in nodes if is_long_fold(node)]
    nested = any(map(is_long_fold, within(placement, [node for node in loops if node.op == "fold"])))
    cooperates = not may_not_end(host, [element])
    if deepest < rank:
        if fits_locally(extents[deepest:]) and not folds and not nested:
            return in_order
        if all(map(is_short, loops)) and not any(map(is_long_fold, within(placement, loops))):
            return Form(Kind.ELEMENTWISE, extents)
        return Form(Kind.ROWS, extents[:deepest]) if cooperates else in_order
    if (folds or nested) and cooperates:
        if _runs_along(host, list(filter(is_long_fold, within(placement, loops))), variables[-1]):
            return Form(Kind.ROWS, extents)
        sure = all(nodes[fold] is Need.ALWAYS or placement.safe(fold) for fold in folds)
        alike = len({(fold.args[0].extent, fold.depth) for fold in folds}) == 1
        if sure and alike and host.knows(folds[0].args[0].extent):
            return Form(Kind.COLUMNS, extents, (folds[0].args[0].extent,))
    return Form(Kind.ELEMENTWISE, extents)


def _innards(host: PlanBuilder, array: Node) -> list[Node]:
    found: list[Node] = []
    while array.op == "tabulate":
        body, array = host.placement.body(array), array.args[1]
        found += [node for node in body.inside if node is not array or node.op != "tabulate"]
        found += evaluated(host.placement, body.captured, host.has)
    return found


def _can_stage(host: PlanBuilder, stages: Sequence[Node], nodes: dict[Node, Need], scratch: Sequence[Node]) -> bool:
    """Whether the block can fill each of `stages` together, and needs no other memory."""
    maps = [stage.args[0] for stage in stages]
    inner = {level for each in maps for level in within(host.placement, [each]) if level.op == "tabulate"}
    sure = all(
        nodes[node] is Need.ALWAYS or host.placement.safe(node)
        for node in nodes
        if node in stages or is_long_fold(node)
    )
    whole = all(len(nest(each)[0]) == len(each.shape) and all(host.knows(size) for size in each.shape) for each in maps)
    plain = not any(node.op in ("fold", "while") for node in nodes)
    return sure and whole and plain and set(scratch) <= {*stages, *inner}


def _runs_along(host: PlanBuilder, folds: Sequence[Node], last: Node) -> bool:
    """Whether memory moves less if neighbouring threads take a fold's rounds, than if they take its results."""
    moved = [0, 0]
    for fold in folds:
        for load in filter(is_element, within(host.placement, [fold])):
            if {fold.args[0], last} <= load.free:
                for side, var in enumerate((fold.args[0], last)):
                    moved[side] += access_bytes(load, stride(host.b, load, var))
    return moved[0] < moved[1]


def schedule_maps(job: Job, form: Form) -> None:
    if job.host.target.gpu and form.kind in (Kind.ELEMENTWISE, Kind.ROWS, Kind.COLUMNS, Kind.ONE_BY_ONE):
        shape = job.writes[0].node.shape
        is_nest = all(node.depth and node.shape == shape and len(nest(node)[0]) == len(shape) for node, _ in job.writes)
        if is_nest and can_grant(job, {"tiled": TILES}) and not isinstance(matmul := Matmul.of(Nest(job)), str):
            job.host.either(matmul.when, matmul.write, lambda: _schedule_form(job, form))
        else:
            schedule_tiled(job, lambda: _schedule_form(job, form))
    else:
        _schedule_form(job, form)


def _schedule_form(job: Job, form: Form) -> None:
    host, rank = job.host, len(form.extents)
    match form.kind:
        case Kind.ELEMENTWISE | Kind.ROWS | Kind.ONE_BY_ONE if not host.target.gpu:
            cpu.maps(job, rank)
        case Kind.ELEMENTWISE:
            elementwise(job)
        case Kind.ROWS:
            rows(job, rank)
        case Kind.COLUMNS:
            columns(job)
        case Kind.STAGED_ROWS:
            _staged_rows(job, form)
        case Kind.ROW_SCANS if scan := scan_of(host, (domain := Domain(job, rank)).elements):
            row_scans(job, domain, scan)
        case Kind.SORTS if found := sorted_rows(host, [write.node for write in job.writes]):
            sort_rows(job, found)
        case Kind.COLUMN_SCANS:
            variables = [host.b.var(extent) for extent in form.extents]
            axis = scanned_axis(host, opened(host, job.writes[0].node, variables), variables[:-1]) or 0
            for write in job.writes:
                (column_scans if host.target.gpu else cpu.column_scans)(job._replace(writes=[write]), axis)
        case _:
            one_by_one(job, rank)


def _staged_rows(job: Job, form: Form) -> None:
    host = job.host
    elements = Domain(job, len(form.extents)).elements
    stages = [node for node in evaluated(host.placement, elements, host.has) if node.op == "mark" and node.shape]
    fits = h.every(*(h.call("le", host.count(stage.shape), STAGE_ELEMENTS // len(stages)) for stage in stages))
    if fits == 0:
        host.log.warn(
            stages[0].attr.node, "This stage is too large for shared memory, so it is computed where it is used"
        )

    def recompute() -> None:
        for write in job.writes:
            node = unstaged(host, write.node, inner_only=True)
            schedule_maps(job._replace(writes=[Write(node, write.target)]), form_of(host, node))

    host.either(fits, lambda: rows(job, len(form.extents), staged=True), recompute)
