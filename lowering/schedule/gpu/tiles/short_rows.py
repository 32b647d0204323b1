"""Reads the short rows that a brief fold runs over, such as a point's coordinates, in wide accesses."""

from collections.abc import Sequence

from ikun.lowering.analysis.forms import is_short
from ikun.lowering.analysis.placement import Need
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.schedule.codegen.scalar_codegen import Result, View
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.model.ir.node import Node, subscripts


class RowReader(ThreadCodegen):
    """Set `width` once the kernel has a WIDTH: a row that is a multiple of it is then read that many at a time."""

    def __init__(self, frame: KernelWriter, roots: Sequence[Node]) -> None:
        super().__init__(frame, roots)
        self.width = 1

    def fold_together(self, folds: Sequence[Node]) -> None:
        for fold in filter(is_short, folds):
            for node, need in self.placement.body(fold).inside.items():
                if need is Need.ALWAYS and self._runs_over_row(node, fold.args[0]):
                    self.define(node.args[0], View(self._read_row(node), self.k.const(0)))
        super().fold_together(folds)

    def _runs_over_row(self, load: Node, var: Node) -> bool:
        if load.op != "index" or load.shape or load.args[1] is not var or self.width == 1:
            return False
        row, array = load.args[0], subscripts(load)[0]
        if row is array or var in row.free or self.find(row) or not self.from_host(array):
            return False
        whole = row.shape[0] is var.extent and var.extent.attr > 0 and var.extent.attr % self.width == 0
        return whole and not self.host.where(array).field

    def _read_row(self, load: Node) -> Value:
        k, (array, indices) = self.k, subscripts(load.args[0])
        buffer, length, lanes = self.host.where(array).buffer, array.shape[-1].attr, k.constant("WIDTH")
        k.needs_alignment(buffer)
        row = k.local(self.host.buffers[buffer].element, length, load.args[0].label or f"{buffer}_row")
        start = self.offset(array, indices)
        with k.loop("at", 0, length, lanes, unroll="full") as at:
            k.do("load_pack", row, at, self.view(array).pointer, k.add(start, at), lanes)
        return row

    def _compute(self, node: Node) -> Result:
        if (
            node.op == "index"
            and node.args[0].op == "index"
            and isinstance(row := self.find(node.args[0]), View)
            and not node.shape
        ):
            return self._load(node, row, self.k.add(row.offset, self.index(node.args[1])))
        return super()._compute(node)
