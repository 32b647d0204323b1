"""GPU schedules that work a tile at a time, for maps whose elements share loads or read across the grain."""

from collections.abc import Callable

from ikun.lowering.analysis.forms import is_short
from ikun.lowering.schedule.analysis.nest import Nest, all_nodes, is_load
from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.gpu.tiles.matmul import product
from ikun.lowering.schedule.gpu.tiles.matmul_reduction import folded_product
from ikun.lowering.schedule.gpu.tiles.records import is_interleaved, records
from ikun.lowering.schedule.gpu.tiles.stencil import stencil
from ikun.lowering.schedule.gpu.tiles.transposed import transposed
from ikun.model.ir.node import nest, subscripts


def schedule_tiled(job: Job, plain: Callable[[], None]) -> None:
    """Plans the maps of `job` with tiles if their loads call for that, and else by calling `plain`."""
    if _is_plain(job):
        plain()
        return
    shape = job.writes[0].node.shape
    if all(node.shape == shape and len(nest(node)[0]) == len(shape) for node, _ in job.writes):
        axes = Nest(job)
        if stencil(axes) or product(axes, plain) or folded_product(axes, plain) or transposed(axes, plain):
            return
    if not records(job):
        plain()


def _is_plain(job: Job) -> bool:
    """Whether every access is at the maps' own variables, in order. Most maps are so, and it is quickly seen."""
    host, buffers = job.host, {target.buffer for _, target in job.writes}
    for array, _ in job.writes:
        variables = nest(array)[0]
        for node in all_nodes(host, [array]):
            if is_short(node):  # it may run over a short row, with the very variable of the map's last axis
                return False
            if is_load(host, node):
                source, indices = subscripts(node)
                if indices != [var for var in variables if var in indices]:
                    return False
                buffers.add(host.where(source).buffer)
    return not any(is_interleaved(host, buffer) for buffer in buffers)
