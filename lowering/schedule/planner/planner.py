"""Walks what lies outside every map, and decides what each kernel computes and what the host does between them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product

from ikun.lowering.analysis.forms import (
    evaluated,
    folds_a_scan,
    is_long_fold,
    is_work,
    passed_axis,
    unguarded,
    within,
)
from ikun.lowering.analysis.placement import checks
from ikun.lowering.array.distribute import distributed
from ikun.lowering.plan import Copy, paths
from ikun.lowering.plan.paths import ALWAYS
from ikun.lowering.schedule import cpu
from ikun.lowering.schedule.codegen.frame import Job, Write
from ikun.lowering.schedule.codegen.plan_builder import Host, Stored
from ikun.lowering.schedule.codegen.unstage import as_map
from ikun.lowering.schedule.gpu.column_passes import column_passes
from ikun.lowering.schedule.gpu.folded_scans import folded_scans
from ikun.lowering.schedule.gpu.maps import one_by_one
from ikun.lowering.schedule.gpu.rows_and_columns import crosses, rows_and_columns
from ikun.lowering.schedule.planner.choose import Form, Kind, form_of, schedule_maps
from ikun.lowering.schedule.planner.host_checks import require_on_host
from ikun.lowering.schedule.planner.kernel_groups import SIBLINGS, Batch
from ikun.lowering.schedule.planner.lazy_arrays import LazyArrays
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, nest, whole_of
from ikun.model.ir.scalars import Scalar

_HINTS = {
    "reduce": "total",
    "prefix": "scanned",
    "positions": "positions",
    "sort": "sorted",
    "scatter": "updated",
    "part": "state",
}
_FOLDED = {"add": "sums", "mul": "products", "min": "minima", "max": "maxima", "argmin": "places", "argmax": "places"}


def _hint(node: Node) -> str:
    """A name for the buffer of a value that the user has not named."""
    element = unguarded(nest(node)[1])
    if node.op == "tabulate" and element.op == "reduce":
        return _FOLDED.get(element.attr, "folded")
    if node.op == "tabulate" and element.op == "index" and whole_of(element.args[0]).op in ("prefix", "scan"):
        return "scanned"
    if node.op == "tabulate" and element.op == "index" and element.args[0].op == "sort":
        return "order" if element.args[0].attr.positions else "sorted"
    return element.label or _HINTS.get(node.op, "stored" if node.shape else "value")


class Planner:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.stage_names: dict[Node, str] = {}
        self._lazy = LazyArrays(host, self)

    def store(self, writes: Sequence[Write]) -> None:
        """Computes each node into its target, which is allocated here if it has not been."""
        writes = [Write(self.checked(write.node), write.target) for write in writes]
        with self._lazy.shared_first([write.node for write in writes]):
            Batch(self, writes, []).run()

    def compute(self, nodes: Sequence[Node]) -> None:
        """Does all the work under `nodes` that must come before a kernel can use them."""
        with self._lazy.shared_first(nodes):
            Batch(self, [], nodes).run()

    def materialise(self, node: Node) -> Stored:
        if (stored := self.host.stored(node)) is None:
            stored = self.new_buffer(node)
            self.store([Write(node, stored)])
            self.host.scopes[-1].stored[node] = stored
        return stored

    def new_buffer(self, node: Node, dtype: Scalar | None = None) -> Stored:
        """Scratch memory holds halves as floats, but for a Pipe, which the user sees."""
        hint = self.stage_names.get(node) or node.label or _hint(node)
        usual = node.dtype if node in self.stage_names else node.dtype.working
        return Stored(self.host.declare(hint, dtype or usual))

    def allocated(self, write: Write) -> Write:
        if write.target.buffer not in self.host.counts:
            self.host.allocate(write.target.buffer, h.product(*map(self.size, write.node.shape)))
        return write

    def number(self, node: Node, is_size: bool = False) -> h.Expr:
        """Brings an integer or a bool to the host, waiting for the device only if it must."""
        host = self.host
        if host.expr(node, is_size) is None:
            self.compute([node])
        if (value := host.expr(node, is_size)) is None:
            value = host.read(self.materialise(node).buffer, node.label or ("size" if is_size else "holds"))
            host.scopes[-1].numbers[node] = value
        return value

    def size(self, node: Node) -> h.Expr:
        self.number(node, is_size=True)
        return self.host.size(node)

    def checked(self, node: Node) -> Node:
        """Makes the checks in front of `node`, and gives what is behind them."""
        while node.op == "guard":
            self.assure(node.args[0])
            node = node.args[1]
        return node

    def assure(self, ok: Node) -> None:
        """Stops the run unless `ok`. A check on sizes costs no kernel."""
        for check, path in require_on_host(self.host, ok):
            self.host.either(paths.condition([path]), partial(self._run_check, check), lambda: None)
            if path == ALWAYS:
                self.host.scopes[-1].numbers[check] = 1
        self.host.scopes[-1].numbers |= dict.fromkeys([ok, *checks(ok)], 1)

    def _run_check(self, check: Node) -> None:
        if check.op == "force":
            self.materialise(check.args[0])
            return
        self.compute([check.args[0]] if check.op == "if" else [])
        if check.op == "if" and self.host.expr(check.args[0], is_size=True) is not None:
            self.assure(check)
        else:
            self.materialise(check)
            self.host.report()

    def pending(self, nodes: Sequence[Node], given: Sequence[Node] = ()) -> list[Node]:
        """The work under `nodes` that is not yet done, other than `given` and what is under those."""
        host = self.host
        return list(filter(is_work, evaluated(host.placement, nodes, lambda n: n in given or host.is_settled(n))))

    @contextmanager
    def job(self, writes: Sequence[Write], nodes: Sequence[Node], but: Sequence[Node] = ()) -> Iterator[Job]:
        """Readies what a kernel for the loops `nodes` will read, other than `but`."""
        host = self.host
        with self._lazy.captured_by(nodes, but):
            origins = frozenset[str]().union(*(node.origins for node in nodes))
            reached = origins
            if host.program.wishes:
                inner = within(host.placement, evaluated(host.placement, [*nodes, *(w.node for w in writes)], host.has))
                reached = origins.union(*(node.origins for node in inner))
            wishes = {mark.kind: mark for mark in host.program.wishes if mark.node in reached}
            yield Job(host, self._name(writes), writes, wishes, origins)

    def _name(self, writes: Sequence[Write]) -> str:
        host = self.host
        if stage := next((self.stage_names[write.node] for write in writes if write.node in self.stage_names), None):
            return stage
        final = any(host.buffers[write.target.buffer].role != "scratch" for write in writes)
        return host.program.name if final else f"{host.program.name}_{writes[0].target.buffer}"

    def copy(self, write: Write) -> None:
        """Copies an array that the host has, or that is cheap to compute, to its target."""
        host, source, target = self.host, self.host.stored(write.node), self.allocated(write).target
        if source == target:
            return
        if source and not source.field and host.buffers[source.buffer].element is host.buffers[target.buffer].element:
            size = h.product(host.count(write.node.shape), host.buffers[target.buffer].element.bytes)
            host.steps.append(Copy(target.buffer, source.buffer, size))
        elif write.node.shape:
            self.maps([Write(as_map(host, write.node), target)])
        else:
            self.in_one_thread([write], [write.node])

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
            if job.wishes or not host.attempt(fused):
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
                own = job._replace(writes=group, name=self._name(group))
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
