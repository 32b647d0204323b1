"""Maps that read one sort in each row, element by element, and what every kernel for them shares."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ikun.lowering.analysis.forms import evaluated, needs_memory, same_sort, within
from ikun.lowering.analysis.placement import Need
from ikun.lowering.array.rewrite import Renamer
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.domain import flat_indices, opened
from ikun.lowering.schedule.codegen.kernel_writer import Job, KernelWriter
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.sort_keys import SortKeys
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen, may_not_end
from ikun.model.ir.node import Node, nest
from ikun.model.ir.scalars import I64


class SortedRows(NamedTuple):
    """`for row: for place: out[indices] = element(sorted[place], order[place])`, where the sort is the row's."""

    sort: Node
    row: Node  # runs over all the other axes
    place: Node
    indices: Sequence[Node]
    elements: Sequence[Node]  # one for each map
    reads: Mapping[Node, bool]  # the nodes in them that read the sort, and whether each takes a position
    closed: Node  # the same for all maps that read this sort, whether its values or its positions

    @property
    def takes_positions(self) -> bool:
        return any(self.reads.values())


def sorted_rows(host: PlanBuilder, maps: Sequence[Node]) -> SortedRows | None:
    shape = maps[0].shape
    if any(each.shape != shape or len(nest(each)[0]) != len(shape) for each in maps):
        return None
    variables = [host.b.var(size) for size in shape]
    nodes = evaluated(host.placement, [opened(host, each, variables) for each in maps], host.has)
    reads = _reads(nodes)
    if not reads or (along := (first := next(iter(reads))).args[1]) not in variables:
        return None
    sort = first.args[0]
    alike = all(read.args[1] is along and same_sort(read.args[0], sort) for read in reads)
    is_sure = any(nodes[read] is Need.ALWAYS for read in reads) or host.placement.safe(sort)
    in_step = along.extent is sort.shape[0] and {var for var in variables if var not in sort.free} == {along}
    if not (alike and is_sure and in_step and host.knows(sort.args[0].extent)):
        return None
    axis = variables.index(along)
    row, indices = flat_indices(host, [*shape[:axis], *shape[axis + 1 :]])
    indices.insert(axis, along)
    elements = [opened(host, each, indices) for each in maps]
    reads = _reads(evaluated(host.placement, elements, host.has))
    sort = next(iter(reads)).args[0]
    rest = evaluated(host.placement, [*elements, sort.args[2]], lambda node: node in reads or host.has(node))
    if any(map(needs_memory, within(host.placement, rest))) or may_not_end(host, elements):
        return None
    closed = host.b.tabulate([row], host.b.sort(sort.attr._replace(positions=True), *sort.args))
    return SortedRows(sort, row, along, indices, elements, reads, Renamer(host.b)(closed))


def _reads(nodes: Mapping[Node, Need]) -> dict[Node, bool]:
    arrays = {node: node.args[0] for node in nodes if node.op == "index" and node.args[0] in nodes}
    return {node: array.attr.positions for node, array in arrays.items() if array.op == "sort"}


class SortKernel:
    """One kernel of a sort. Bind `rows.row` before asking for values or writing results."""

    def __init__(self, job: Job, rows: SortedRows, suffix: str) -> None:
        self.job, self.host, self.rows = job, job.host, rows
        self.k = k = KernelWriter(job, suffix)
        self.var, kept, self.key = rows.sort.args
        self.code = code = ThreadCodegen(k, [self.key, *rows.elements])
        self.keys = SortKeys(k, rows.sort)
        k.narrowing.addresses([rows.row.extent, self.var.extent])
        self.row_count, self.length, self.count = map(code.index, (rows.row.extent, self.var.extent, kept))
        self.thread = k.place("thread_index")

    def value_at(self, position: Value) -> Value:
        with self.code.scope({self.var: position}):
            return self.code.value(self.key)

    def write(self, place: Value, value: Value, position: Value | None = None) -> None:
        """Applies the maps to the element that ends up at `place`, and stores their results."""
        code, k, rows = self.code, self.k, self.rows
        given = {read: k.cast(position, I64) if position and wanted else value for read, wanted in rows.reads.items()}
        with code.scope({rows.place: place, **given}):
            code.evaluate(rows.elements)
            for (array, target), element in zip(self.job.writes, rows.elements):
                view = code.stored(target, array.shape, write=True)
                k.store(view.pointer, code.offset(array, rows.indices), code.raw(element), view.field)
        k.note_filled(self.job.writes)

    def is_kept(self, place: Value) -> Value | None:
        return None if self.rows.sort.args[1] is self.var.extent else self.k.prim("lt", place, self.count)
