"""Loops over whole arrays. A launch for each round pays only if a round is much work."""

from collections.abc import Callable, Sequence

from ikun.lowering.analysis.forms import within
from ikun.lowering.schedule.codegen.kernel_writer import Job, Write
from ikun.lowering.schedule.cpu.task import Task
from ikun.lowering.schedule.cpu.work import round_is_small
from ikun.lowering.schedule.host.planner import Planner
from ikun.model.ir.node import Node


def in_one_task(job: Job) -> None:
    nodes = [write.node for write in job.writes]
    code = Task(job, nodes)
    code.write_all(job.writes, nodes, 0)
    code.launch(f"Computes {job.targets}: one task does it all.", 1)


def may_be_one_task(planner: Planner, loop: Node) -> bool:
    host = planner.host
    staged = any(node.op == "mark" and node.attr.kind != "stored" for node in within(host.placement, [loop]))
    return not host.target.gpu and not staged and round_is_small(host, loop) != 0


def by_size(planner: Planner, loop: Node, writes: Sequence[Write], launch_rounds: Callable[[], None]) -> None:
    """Makes `writes`, the results of `loop`, in one task if its rounds are small, and else by `launch_rounds`."""
    writes = list(map(planner.allocated, writes))

    def with_launches() -> None:
        launch_rounds()
        for write in writes:
            planner.copy(write)

    small = round_is_small(planner.host, loop)
    planner.host.either(small, lambda: planner.in_one_thread(writes, [loop]), with_launches)
