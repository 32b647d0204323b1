"""Walks what lies outside every map, and decides what each kernel computes."""

from collections.abc import Sequence

from ikun.lowering.schedule import cpu
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.codegen.kernel_writer import Write
from ikun.lowering.schedule.gpu.maps import thread_per_row
from ikun.lowering.schedule.host.planner import Planner
from ikun.lowering.schedule.host.ranking import choose
from ikun.lowering.schedule.planner.choose import schedule_nest
from ikun.lowering.schedule.planner.fusion import siblings
from ikun.lowering.schedule.planner.kernel_groups import SIBLINGS, KernelGrouper
from ikun.model.ir.node import Node


class ProgramPlanner(Planner):
    def store(self, writes: Sequence[Write]) -> None:
        writes = [Write(self.checked(write.node), write.target) for write in writes]
        with self.lazy.shared_first([write.node for write in writes]):
            KernelGrouper(self, writes, []).run()

    def compute(self, nodes: Sequence[Node]) -> None:
        with self.lazy.shared_first(nodes):
            KernelGrouper(self, [], nodes).run()

    def maps(self, writes: Sequence[Write]) -> None:
        writes = list(map(self.allocated, writes))
        with self.job(writes, [write.node for write in writes]) as job:
            for group in siblings(self.host, writes):
                if len(group) > 1:
                    self.host.log.fired(SIBLINGS, job.origins)
                nest = Nest(job._replace(writes=list(group), name=self.kernel_name(list(group))))
                nest.loops = list(group.values())
                schedule_nest(self, nest)

    def in_one_thread(self, writes: Sequence[Write], nodes: Sequence[Node]) -> None:
        with self.job(list(map(self.allocated, writes)), nodes) as job:
            choose(job, [thread_per_row(job, 0)]) if self.host.target.gpu else cpu.in_one_task(job)
