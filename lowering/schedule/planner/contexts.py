"""What each context does to the plan."""

from collections.abc import Sequence

from ikun.lowering.analysis.forms import evaluated, is_parallel_fold, needs_memory, within
from ikun.lowering.plan import Allocate, Branch, Launch, Release, Step, While
from ikun.lowering.schedule.codegen.kernel_writer import Write
from ikun.lowering.schedule.codegen.plan_builder import Stored
from ikun.lowering.schedule.codegen.thread_codegen import may_not_end
from ikun.lowering.schedule.codegen.unstage import as_map, unstaged
from ikun.lowering.schedule.gpu.recipes import whole_array
from ikun.lowering.schedule.gpu.tiles.stages import stages_on_chip
from ikun.lowering.schedule.host.planner import Planner
from ikun.lowering.schedule.host.streams import can_fork, forked
from ikun.lowering.schedule.planner.chains import plan_chain
from ikun.model.ir.node import CONTEXTS, Mark, Node, walk


def enter(planner: Planner, node: Node, wanted: Stored | None) -> Stored:
    """Plans what is inside the context `node`, and says where the result is."""
    host, inner = planner.host, node.args[0]
    mark: Mark = node.attr
    if mark.kind in ("cpu", "gpu"):
        outer, host.place = host.place, "host" if mark.kind == "cpu" else "device"
        result = planner.materialise(inner)
        host.place = outer
        return result
    if stored := host.stored(inner):
        return stored
    write = Write(inner, wanted or planner.new_buffer(node))
    if mark.kind == "chained":
        plan_chain(planner, mark, write)
        return write.target
    spatial = mark.kind == "spatial" and host.target.gpu
    if spatial:  # its reach ends at other contexts
        planner.compute([each for each in planner.pending([inner]) if each.op == "mark" and each.attr.kind in CONTEXTS])
    with host.aside() as steps:
        if spatial:
            was_one, host.one_launch = host.one_launch, True
            _as_one_launch(planner, mark, write)
            host.one_launch = was_one
        elif mark.kind == "resource":
            planner.allocated(write)
            with host.scope():
                planner.store([write])
        else:
            planner.store([write])
    if spatial and _launches(steps) > 1:
        message = "This cannot be one launch: a later step needs all the results of an earlier one"
        raise host.refusal(mark.node, message, "Take the scan, Filter, scatter or Repeat out of the SpatialContext.")
    if mark.kind == "spatial" and not spatial:
        host.log.warn(mark.node, "The CPU has no launches to save, so this runs as it would without the context")
    if mark.kind == "resource":
        made = [step.buffer for step in steps if isinstance(step, Allocate) and step.buffer != write.target.buffer]
        made = [buffer for buffer in made if Release(buffer) not in steps]  # by a context within this one
        steps += [Release(buffer) for buffer in made if host.buffers[buffer].role == "scratch"]
    if mark.kind == "async":
        if host.target.gpu and can_fork(steps):
            steps = list(forked(steps, host.stream_names.fresh("stream")))
        else:
            why = "the host must wait for it" if host.target.gpu else "the CPU has no streams"
            host.log.warn(mark.node, f"This runs in turn with the rest: {why}")
    host.steps += steps
    return write.target


def _launches(steps: Sequence[Step]) -> int:
    """The most on any path; a loop counts as many."""
    count = 0
    for step in steps:
        if isinstance(step, Branch):
            count += max(_launches(step.then), _launches(step.otherwise))
        elif isinstance(step, While):
            count += 2 * _launches(step.body) + _launches(step.test)
        else:
            count += isinstance(step, Launch)
    return count


def _as_one_launch(planner: Planner, mark: Mark, write: Write) -> None:
    host = planner.host
    if stages_on_chip(planner, write):
        return
    for stage in (
        node for node in walk([write.node]) if node.op == "mark" and node.attr.kind == "stage" and not host.has(node)
    ):
        host.log.warn(stage.attr.node, "This stage is kept in registers: each thread computes the part that it needs")
    node = planner.checked(unstaged(host, write.node))
    whole = as_map(host, node) if node.shape else node
    work = [each for each in planner.pending([whole]) if each is not whole or is_parallel_fold(each)]
    planner.allocated(write)
    levels = [whole]
    while levels[-1].op == "tabulate":
        levels.append(levels[-1].args[1])
    inner = within(host.placement, evaluated(host.placement, [whole], host.has))
    plain = not any(needs_memory(each) for each in inner if each not in levels) and not may_not_end(host, [whole])
    if not work or not plain or not all(map(is_parallel_fold, work)):
        with host.scope():
            planner.store([Write(node, write.target)])
        return
    # Folds of whole arrays have the rest wait for them, which only the threads of one block can do.
    with planner.job([Write(whole, write.target)], []) as job:
        whole_array(job)
