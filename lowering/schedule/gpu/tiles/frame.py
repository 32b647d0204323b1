"""The frame round a stencil's core. Blocks of its own compute it, so the core's warps never diverge at a border."""

from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.core import Core, Range
from ikun.lowering.schedule.analysis.domain import Domain
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.model.ir import size_expr as h


class Frame:
    """All but the core's whole patches of `height` by `width`. The last blocks of the grid have a thread for each."""

    def __init__(self, core: Core, height: int, width: int) -> None:
        nest, let = core.nest, core.nest.host.let
        (top, rows), (left, columns) = _whole(core.rows, height), _whole(core.columns, width)
        self._core = let("core_top", top), let("core_rows", rows), let("core_left", left), let("core_columns", columns)
        self._job, (rows, self._length) = nest.job, map(nest.size, nest.variables[-2:])
        self._area = h.product(rows, self._length)
        self._each = let("frame_cells", h.call("sub", self._area, h.product(*self._core[1::2])))
        self.count = let("all_frame_cells", h.product(*map(nest.size, nest.variables[:-2]), self._each))

    def write(self, k: KernelWriter) -> None:
        domain, (top, rows, left, columns) = Domain(self._job), self._core
        code, block = ThreadCodegen(k, domain.elements), k.prim("sub", k.place("grid_size"), k.place("block_index"))
        # With no columns beside it, the core's rows make one run.
        has_sides = h.call("lt", columns, self._length)
        runs = h.call("select", has_sides, rows, h.call("min", rows, 1))
        run = h.call("select", has_sides, columns, h.product(rows, columns))
        between = h.largest(h.call("sub", self._length, columns), 1)
        k.narrowing.addresses(self._job.writes[0].node.shape)
        count, threads = k.info(self.count), k.mul(k.place("block_size"), k.place("block_size", 1), name="threads")
        with code.when(k.prim("le", k.cast(block, INDEX), k.ceil_div(count, threads, name="frame_blocks"))):
            k.comment("The last blocks take the frame round the core, where borders matter: a thread for each cell.")
            thread = k.add(k.mul(k.place("thread_index", 1), k.place("block_size")), k.place("thread_index"))
            number = k.add(k.mul(k.cast(k.prim("sub", block, 1), INDEX), threads), thread, name="frame_cell")
            k.leave_if(k.prim("ge", number, count))
            plane, cell = k.const(0), number
            if self.count != self._each:
                plane, cell = (k.prim(op, number, k.info(self._each)) for op in ("quotient", "remainder"))
            start = k.info(h.call("add", h.product(top, self._length), left), hint="core_start")
            passed = k.prim("quotient", k.prim("max", k.prim("sub", cell, start), 0), k.info(between, hint="between"))
            passed = k.prim("min", k.add(passed, 1), k.info(runs, hint="core_runs"))
            skipped = k.prim("select", k.prim("lt", cell, start), k.const(0, INDEX), passed, name="runs_before")
            at = k.mul(plane, k.info(self._area, hint="area")), cell, k.mul(skipped, k.info(run, hint="core_run"))
            with code.scope({domain.var: (place := k.add(*at, name="i"))}):
                code.write_all(self._job.writes, domain.elements, place)
            k.do("return")

    def leave_outside_core(self, k: KernelWriter, top: Value, first: Value) -> None:
        for at, start, count in (top, *self._core[:2]), (first, *self._core[2:]):
            begin = k.info(start)
            k.leave_if(k.prim("or", k.prim("lt", at, begin), k.prim("ge", at, k.add(begin, k.info(count)))))


def _whole(within: Range, step: int) -> Range:
    """The start and the length of the whole steps in that range."""
    start = h.product(h.ceil_div(within[0], step), step)
    return start, h.largest(h.call("sub", h.product(h.call("floordiv", within[1], step), step), start), 0)
