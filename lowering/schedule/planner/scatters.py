"""Scatters: the base is written first, and then updated in place."""

from ikun.lowering.plan import Zero
from ikun.lowering.schedule import cpu
from ikun.lowering.schedule.codegen.kernel_writer import Write
from ikun.lowering.schedule.gpu.scatters import scatter
from ikun.lowering.schedule.host.planner import Planner
from ikun.model.ir.node import Node, Scatter, nest
from ikun.model.ir.scalars import F32, I32, U32, Scalar


def runs_in_parallel(planner: Planner, node: Node) -> bool:
    host, update = planner.host, Scatter.of(node)
    if update.atomic and update.vars and node.dtype.bytes == 8 and not host.target.wide_atomics:
        message = f"{host.target.title} has no atomics on {node.dtype}, so these updates run in order"
        host.log.warn(min(node.origins, default=""), message, "Use a 32-bit type.")
        return False
    return all(var.extent.free <= node.free for var in update.vars)


def plan_scatter(planner: Planner, write: Write) -> Write:
    """Gives the write that it made, which may be to a buffer of a wider type than was asked for."""
    host, node, update = planner.host, write.node, Scatter.of(write.node)
    if update.atomic and update.vars and node.dtype.bytes < 4 and (host.target.gpu or node.dtype.is_float):
        write = Write(node, planner.new_buffer(node, _atomic_type(node.dtype)))
    buffer, filler = planner.allocated(write).target.buffer, nest(update.base)[1]
    with host.scope():  # the buffer will not hold the base for long
        if filler.op == "const" and repr(filler.attr) in ("0", "0.0", "False"):
            host.steps.append(Zero(buffer))
        else:
            planner.store([Write(update.base, write.target)])
    for var in update.vars:
        planner.size(var.extent)
    with planner.job([write], [node]) as job:
        (scatter if host.target.gpu else cpu.scatter)(job, node)
    return write


def _atomic_type(dtype: Scalar) -> Scalar:
    """Devices have no narrow atomics. A wider type gives the same result, once it is narrowed again."""
    return F32 if dtype.is_float else I32 if dtype.family == "signed" else U32
