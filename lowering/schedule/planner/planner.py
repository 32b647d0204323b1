"""Walks what lies outside every map, and decides what each kernel computes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product

from ikun.lowering.analysis.forms import folds_a_scan, is_long_fold, passed_axis, within
from ikun.lowering.array.distribute import distributed
from ikun.lowering.schedule import cpu
from ikun.lowering.schedule.codegen.kernel_writer import Write
from ikun.lowering.schedule.gpu.column_passes import column_passes
from ikun.lowering.schedule.gpu.folded_scans import folded_scans
from ikun.lowering.schedule.gpu.maps import one_by_one
from ikun.lowering.schedule.gpu.rows_and_columns import crosses, rows_and_columns
from ikun.lowering.schedule.host.planner import Planner
from ikun.lowering.schedule.planner.choose import Form, Kind, form_of, schedule_maps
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
        """Launches the fewest kernels that compute those maps."""
        host, groups = self.host, defaultdict[object, list[Write]](list)
        for write in map(self.allocated, writes):
            axis = passed_axis(host.placement, write.node)
            has_passes = axis is not None or (host.target.gpu and folds_a_scan(host.placement, write.node))
            groups[(write.node.shape, axis) if has_passes and not host.one_launch else None].append(write)
        for key, group in groups.items():
            self._by_form(group) if key is None else self._passes(group)

    def _passes(self, writes: Sequence[Write]) -> None:
        """Maps whose loops share a kernel at some sizes, and are stored first at others."""
        host, nodes = self.host, [write.node for write in writes]

        def apart() -> None:
            stored = distributed(host.b, nodes, host.log, host.has)
            own = [Write(node, write.target) for node, write in zip(stored, writes)]
            self.store(own) if set(stored).isdisjoint(nodes) else self._by_form(writes)

        with self.job(writes, nodes) as job:
            axis = passed_axis(host.placement, nodes[0])
            fused = partial(folded_scans, job, apart) if axis is None else partial(column_passes, job, axis, apart)
            if job.hints or not host.attempt(fused):
                apart()

    def _by_form(self, writes: Sequence[Write]) -> None:
        host = self.host
        with self.job(writes, [write.node for write in writes]) as job:
            groups: dict[Form, list[Write]] = defaultdict(list)
            for write in writes:
                groups[form_of(host, write.node)].append(write)
            for form in [form for form in groups if form.kind is Kind.ELEMENTWISE]:
                if any(map(is_long_fold, within(host.placement, [write.node for write in groups[form]]))):
                    continue
                if any(host.buffers[write.target.buffer].role == "input" for write in groups[form]):
                    continue  # the threads that share a fold would all read what one of them overwrites
                folding = (group for other, group in groups.items() if other.kind in (Kind.ROWS, Kind.COLUMNS))
                beside = (group for group in folding if any(write.node.shape == form.extents for write in group))
                if others := next(beside, None):
                    others += groups.pop(form)
            for across, down in product(list(groups), repeat=2):
                if across in groups and down in groups and crosses(host, across, groups[across], down, groups[down]):
                    self.crossed(groups.pop(across), groups.pop(down), {})
            for form, group in groups.items():
                if len(group) > 1:
                    host.log.fired(SIBLINGS, job.origins)
                own = job._replace(writes=group, name=self.kernel_name(group))
                if not host.attempt(partial(schedule_maps, own, form)):
                    one_by_one(own, len(form.extents))

    def crossed(self, across: Sequence[Write], down: Sequence[Write], stored: Mapping[Node, Write]) -> None:
        """Folds along the rows of a matrix and down its columns. `down` may read the marks `stored` of `across`."""
        host, writes = self.host, [self.allocated(write) for write in (*across, *down)]

        def apart() -> None:
            self.maps(across)
            host.scopes[-1].stored |= {mark: write.target for mark, write in stored.items()}
            self.maps(down)

        with self.job(writes, [write.node for write in writes], but=list(stored)) as job:
            jobs = job._replace(writes=across), job._replace(writes=down)
            if not host.attempt(partial(rows_and_columns, *jobs, stored, apart)):
                apart()

    def in_one_thread(self, writes: Sequence[Write], nodes: Sequence[Node]) -> None:
        with self.job(list(map(self.allocated, writes)), nodes) as job:
            one_by_one(job, 0) if self.host.target.gpu else cpu.in_one_task(job)
