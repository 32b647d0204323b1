"""Maps that use folds down their own columns, as a softmax over channels does. A short column is read only once."""

from collections.abc import Callable, Sequence

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import is_long_fold
from ikun.lowering.analysis.placement import Need
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule import cpu
from ikun.lowering.schedule.analysis.domain import opened
from ikun.lowering.schedule.codegen.kernel_writer import Job, LaunchConfig, Write
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.vector_access import Packs, Strip
from ikun.lowering.schedule.gpu.maps import THREADS
from ikun.lowering.schedule.gpu.rows import MOST_LANES, Mode, Rows
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_ONE_READ = Rule("fuse column passes", "A column that is folded and then mapped stays at hand, and is read once.")
_HELD = 32  # values in a thread's registers
_NARROWEST = 16  # neighbouring columns, for their loads to fill sectors
_LONGEST_CACHED = 256  # rows of a CPU task's strip


def column_passes(job: Job, axis: int, apart: Callable[[], None]) -> None:
    """Plans maps of one shape, for which `passed_axis` is `axis`. `apart` plans them for long or few columns."""
    host, shape = job.host, job.writes[0].node.shape
    code = _Columns(job, axis) if host.target.gpu else None
    longest = MOST_LANES // _NARROWEST * code.chunks if code else _LONGEST_CACHED
    fits = h.every(h.call("le", _NARROWEST, host.size(shape[-1])), h.call("le", host.size(shape[axis]), longest))

    def together() -> None:
        host.log.fired(_ONE_READ, job.origins)
        code.finish() if code else cpu.column_passes(job, axis)

    host.either(fits if longest else 0, together, apart)


def _turned(host: PlanBuilder, array: Node, axis: int) -> Node:
    """`array` with `axis` last."""
    variables = [host.b.var(size) for size in array.shape]
    element, host.b.origins = opened(host, array, variables), array.origins
    return host.b.tabulate([*variables[:axis], *variables[axis + 1 :], variables[axis]], element)


class _Columns(Rows):
    """As for rows, but the threads along y share a column, and those along x take neighbouring ones."""

    LANE_AXIS = 1

    def __init__(self, job: Job, axis: int) -> None:
        turned = [Write(_turned(job.host, node, axis), target) for node, target in job.writes]
        super().__init__(job._replace(writes=turned), len(turned[0].node.shape) - 1, Mode.HELD)
        self._writes, self._axis = job.writes, axis
        first = Strip(self, *self.passes[0]).nodes
        self._loads = [node for node, need in reversed(first.items()) if is_element(node) and need is Need.ALWAYS]
        registers = self.registers() if self.is_uniform else 0
        self.chunks = _HELD // max(registers, len(self._loads)) if registers else 0

    def fold_together(self, folds: Sequence[Node]) -> None:
        """The column's loads are all issued before any is used, so that they are in flight together."""
        if (held := self.held) and not held.arrays and self._loads and is_long_fold(folds[0]):

            def load(strip: Strip, first: Value, packs: Packs, slot: Operand, place: Operand) -> None:
                with strip.lanes(first, packs, slot):
                    held.keep(self.k.add(place))

            self.passes.insert(0, (var := self.passes[0][0], self._loads))
            self.sweep(var, self._loads, load, in_order=False)
        super().fold_together(folds)

    def across_row(self, folds: Folds, total: Values) -> None:
        k, across, parts = self.k, self.k.place("block_size"), folds.shared(MOST_LANES, "{}_by_thread")
        folds.store(parts, k.add(k.mul(self.lane, across), k.place("thread_index")), folds.load(total))
        k.do("barrier")
        folds.store(total, None, folds.neutral())
        with k.loop("part", 0, self.lanes) as part:
            values = folds.load(parts, k.add(k.mul(part, across), k.place("thread_index")))
            folds.accumulate(total, values, in_order=False)

    def write_outputs(self, row: Value) -> None:
        ((shape, outputs),) = self.outputs.items()
        var, elements = self.columns(shape)[0], [element for _, element in outputs]
        indices = [*self.domain.indices[: self._axis], var, *self.domain.indices[self._axis :]]

        def write(strip: Strip, first: Value, packs: Packs, slot: Operand, held: Operand) -> None:
            with strip.lanes(first, packs, slot):
                self.recall(self.k.add(held))
                self.evaluate(elements)
                for (node, target), element in zip(self._writes, elements):
                    view = self.stored(target, node.shape, write=True)
                    self.k.store(view.pointer, self.offset(node, indices), self.raw(element), view.field)

        self.sweep(var, elements, write, in_order=False)

    def finish(self) -> None:
        host, length = self.host, self.host.size(self._writes[0].node.shape[self._axis])
        self.generate(1)
        self.k.note_filled(self._writes)
        lanes = host.let("lanes", h.call("ceil_pow2", h.ceil_div(length, self.chunks)))
        across = host.let("block_width", h.largest(h.call("floordiv", THREADS, lanes), _NARROWEST))
        # Empty columns need none of their folds, so those must not get to fail.
        grid = [h.ceil_div(self.domain.count, across), h.call("min", length, 1)]
        comment = f"Computes {self.job.targets}: the threads along y share a column, and hold it in registers."
        self.k.launch(comment, [LaunchConfig(grid, [across, lanes], MOST_LANES, {"WIDTH": 1, "CHUNKS": self.chunks})])
