"""Rows that need folds, scans or arrays of their own. A task takes whole rows, which stay in its cache."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from ikun.lowering.analysis.cost import ACCESS, MATHS_CALL, operations
from ikun.lowering.analysis.forms import evaluated, is_long_fold, is_loop
from ikun.lowering.analysis.placement import Need
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.domain import Domain, opened
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.codegen.kernel_writer import Job, Write
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.register_cache import worth_keeping
from ikun.lowering.schedule.codegen.scalar_codegen import View
from ikun.lowering.schedule.cpu.accumulators import fold_run
from ikun.lowering.schedule.cpu.grid import Grid
from ikun.lowering.schedule.cpu.streaming import Stores
from ikun.lowering.schedule.cpu.task import Task
from ikun.lowering.schedule.cpu.vector_loops import TILES
from ikun.lowering.schedule.cpu.work import host_size, tasks_for, times, work
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_KEEP = Rule("keep between passes", "A costly value that two passes over a row need is stored by the first.")


class _Rows(Task):
    def __init__(self, job: Job, elements: Sequence[Node]) -> None:
        super().__init__(job, elements)
        self._elements = elements
        self._columns: dict[Node, Node] = {}
        self.stores: Stores | None = None  # if each element of the maps is a scalar
        self._kept: list[Node] = []  # for each value that a pass may have stored: its map over the row

    def _column(self, extent: Node) -> Node:
        """One variable for all passes over that extent, so that they share their nodes."""
        var = self._columns.setdefault(extent, self.host.b.var(extent))
        return self.host.b.var(extent) if self.nesting or self.has(var) else var

    def _stored(self, var: Node) -> dict[Node, View]:
        found = ((row, self.find(row)) for row in self._kept if row.args[0] is var)
        return {row.args[1]: view for row, view in found if isinstance(view, View)}

    def _recall(self, stored: dict[Node, View], var: Node) -> None:
        for node, view in stored.items():
            self.define(node, self.k.load(view.pointer, self.k.add(view.offset, self.index(var))))

    def _worth_storing(self, folds: Folds, stored: dict[Node, View]) -> list[Node]:
        host, var = self.host, folds.var
        if self.nesting or host_size(host, var.extent) is None:
            return []
        pending = evaluated(self.placement, self._elements, self.has)
        passes = [node for node in pending if node.op in ("tabulate", "reduce") and node.args[0].extent is var.extent]
        later = [same.args[-1] for node in passes if (same := host.rebound(node, var)) not in folds.nodes]

        def is_costly(node: Node) -> bool:
            inside = evaluated(self.placement, [node], lambda inner: var not in inner.free or inner in stored)
            return any(is_loop(inner) or operations(inner) >= MATHS_CALL for inner in inside)

        return list(filter(is_costly, worth_keeping(self.placement, var, folds.elements, later, stored)))

    def fold_together(self, folds: Sequence[Node]) -> None:
        if not is_long_fold(folds[0]):
            super().fold_together(folds)
            return
        var = self._column(folds[0].args[0].extent)
        alike = {fold: self.host.rebound(fold, var) for fold in folds}  # two maps number the same fold differently
        if pending := [fold for fold in dict.fromkeys(alike.values()) if not self.has(fold)]:
            self._fold(Folds(self, pending, var))
        for fold, same in alike.items():
            self.define(fold, self.result(same))

    def _fold(self, together: Folds) -> None:
        k, var, stored = self.k, together.var, self._stored(together.var)
        new = self._worth_storing(together, stored)
        views = [self.memory(node.dtype, [var.extent], f"{node.label or 'value'}_kept") for node in new]

        def element(roots: Sequence[Node]) -> Values:
            self._recall(stored, var)
            values = self.element(together, roots)
            for view, node in zip(views, roots[len(together.elements) :]):
                k.store(view.pointer, k.add(view.offset, self.index(var)), self.value(node))
            return values

        together.define(fold_run(self, together, 0, self.length(var), element, new, stored))
        for node, view in zip(new, views):
            self.host.log.fired(_KEEP, node.origins)
            self._kept.append(self.host.b.tabulate([var], node))
            self.define(self._kept[-1], view)

    def write_rows(self, writes: Sequence[Write], rows: Sequence[Node], row: Operand, down: Node) -> None:
        """Stores `rows`, one for each of `writes`, at the variable `down`. Maps over one extent share a loop."""
        groups: dict[Node | None, list[tuple[Write, Node]]] = defaultdict(list)
        for write, node in zip(writes, rows):
            groups[node.shape[0] if self.is_plain_map(node) else None].append((write, node))
        if rest := groups.pop(None, None):
            self.write_all([write for write, _ in rest], [node for _, node in rest], row)
        for extent, group in groups.items():
            assert extent
            var = self._column(extent)
            elements = [opened(self.host, node, [var]) for _, node in group]
            write_at = partial(self._write_at, [write for write, _ in group], var, row)
            innermost = not any(element.shape for element in elements)
            tile, pragma = (self.job.hint("tiled", TILES), self.pragma()) if innermost else (None, None)
            is_all = innermost and len(group) == len(self.job.writes)
            sweep = self.stores.sweep(var, row, down) if self.stores and is_all else None
            known = self._stored(var)
            self.each(var, 0, self.length(var), elements, write_at, known=known, pragma=pragma, tile=tile, sweep=sweep)

    def _write_at(self, writes: Sequence[Write], var: Node, row: Operand, at: Value, elements: Sequence[Node]) -> None:
        self._recall(self._stored(var), var)
        if not (self.stores and self.stores.stage(at, elements)):
            self.write_rows(writes, elements, self.k.add(self.k.mul(row, self.index(var.extent)), self.index(var)), var)


def _is_plain(code: Task, node: Node) -> bool:
    return not node.shape or (code.is_plain_map(node) and _is_plain(code, node.args[1]))


def rows(job: Job, rank: int) -> None:
    """Schedules a job whose first `rank` axes pick a row. This takes any form."""
    host, domain = job.host, Domain(job, rank)
    code = _Rows(job, domain.elements)

    def write() -> None:
        with code.k.loop("row", *code.run(code.index(domain.var.extent))) as row, code.scope({domain.var: row}):
            needs = evaluated(host.placement, domain.elements, code.has)
            sure = (node for node in needs if needs[node] is Need.ALWAYS and host.placement.safe(node))
            code.evaluate(filter(is_long_fold, sure))
            code.write_rows(job.writes, domain.elements, row, domain.var)

    shape = job.writes[0].node.shape
    if rank < len(shape) and Nest(job).has_one_shape and all(_is_plain(code, node) for node in domain.elements):
        code.stores = Stores(Grid(job, len(shape)), code, is_flat=False)
        code.stores.by_size(write)
    else:
        write()
    tasks = tasks_for(host, times(host, domain.extents) * (work(host, domain.elements) + ACCESS))
    code.launch(f"Computes {job.targets}: each task takes a run of rows.", h.call("min", tasks, domain.count))
