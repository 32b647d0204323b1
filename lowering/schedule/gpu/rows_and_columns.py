"""Folds along the rows of a matrix and down its columns, in one pass over it.

A group of threads takes row after row. Each thread always has the same columns, and keeps their folds in registers.
"""

from collections.abc import Callable, Mapping, Sequence

from ikun.lowering.analysis.forms import evaluated, inputs_of, is_long_fold, within
from ikun.lowering.array.rewrite import replace
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.domain import Domain
from ikun.lowering.schedule.codegen.kernel_writer import Job, LaunchConfig, Write
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.vector_access import Packs, Strip
from ikun.lowering.schedule.gpu.rows import MOST_LANES, Mode, Rows
from ikun.lowering.schedule.gpu.split_partials import Partials
from ikun.lowering.schedule.planner.choose import Form, Kind
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import MONOIDS, Node

_CROSSED = Rule("fuse rows and columns", "Folds along the rows and down the columns of a matrix read it once.")
_REGISTERS = 48  # of a thread, for its part of a row and for its columns' folds
_FEWEST_ROWS = 16  # for each group: with fewer, its partial results are as much memory as its rows


def crosses(host: PlanBuilder, rows: Form, across: Sequence[Write], columns: Form, down: Sequence[Write]) -> bool:
    """Whether `across` and `down` fold one array along its two axes."""
    if rows.kind is not Kind.ROWS or columns.kind is not Kind.COLUMNS or len(columns.extents) != 1:
        return False
    first, second = (inputs_of(host.placement, [write.node for write in writes]) for writes in (across, down))
    shape = (*rows.extents, *columns.extents)
    return columns.inner == rows.extents and any(array.shape == shape for array in first & second)


class _Crossed(Rows):
    def __init__(self, across: Job, down: Job, stored: Mapping[Node, Write]) -> None:
        super().__init__(across, 1, Mode.HELD)
        b, row = self.host.b, self.domain.var
        self.down, self.column = Domain(down), self.columns(down.writes[0].node.shape)[0]
        with self.host.scope() as scope:
            scope.stored |= {mark: write.target for mark, write in stored.items()}
            self.originals = self.down.folds
        self.is_plain = all(fold.op == "reduce" and fold.attr in MONOIDS for fold in self.originals)
        # What a column's fold reads of a row's stored results, it takes straight from that row.
        own = {b.index(mark, row): self.domain.elements[across.writes.index(write)] for mark, write in stored.items()}
        renamed = [
            self.host.substitute(f.args[-1], {f.args[0]: row, self.down.var: self.column}) for f in self.originals
        ]
        self.elements = replace(b, renamed, own) if own else renamed
        self.passes.append((self.column, self.elements))

    def suits(self) -> bool:
        nodes = evaluated(self.placement, self.elements, lambda node: self.has(node) or node in self.nodes)
        simple = not any(node.op == "mark" or is_long_fold(node) for node in within(self.placement, nodes))
        return self.is_plain and simple and self.is_uniform and not self.job.hints and self.registers() > 0

    def take_rows(self, block: Value, rows: Value) -> None:
        k, size = self.k, self.k.mul(self.k.constant("CHUNKS"), self.k.constant("WIDTH"))
        self.folding = Folds(self, self.originals)
        self.totals: Values = self.folding.locals(size, "column_{}")
        with k.loop("v", 0, size, unroll="full") as place:
            self.folding.store(self.totals, place, self.folding.neutral())
        with k.loop("first_row", block, rows, k.mul(k.place("grid_size"), k.place("block_size", 1))) as first:
            super().take_rows(first, rows)
            k.do("barrier")
        self.group = k.add(block, k.place("thread_index", 1), name="group")

    def write_outputs(self, row: Value) -> None:
        def accumulate(strip: Strip, first: Value, packs: Packs, slot: Operand, held: Operand) -> None:
            with strip.lanes(first, packs, slot):
                self.recall(place := self.k.add(held, strip.lane))
                self.evaluate(self.elements)
                values = [
                    self.k.cast(self.raw(each), part.dtype) for each, part in zip(self.elements, self.folding.parts)
                ]
                self.folding.accumulate(self.totals, values, place)

        super().write_outputs(row)
        self.sweep(self.column, self.elements, accumulate, in_order=False)

    def finish(self, chunks: int) -> None:
        k, host, width = self.k, self.host, self.width
        lanes, height = self.block(h.largest(h.call("ceil_pow2", h.ceil_div(self.down.count, width * chunks)), 8))
        busy = h.call("floordiv", host.target.resident_blocks * 128, h.product(lanes, height))
        blocks = host.let("blocks", h.clamp(h.ceil_div(self.domain.count, h.product(height, _FEWEST_ROWS)), 1, busy))
        partials = Partials(self.folding, self.down, h.product(blocks, height), always=True)

        def store(first: Value, slot: Value) -> None:
            with k.loop("v", 0, k.constant("WIDTH"), unroll="full") as lane:
                partials.store(k.add(first, lane), self.folding.load(self.totals, k.add(slot, lane)), self.group)

        self.for_each_strip(self.index(self.column.extent), store)
        comment = f"Computes {self.job.targets}, and for {self.down.job.targets} folds the columns of a group's rows."
        k.launch(comment, [LaunchConfig([blocks], [lanes, height], MOST_LANES, {"WIDTH": width, "CHUNKS": chunks})])
        partials.finish()


def rows_and_columns(across: Job, down: Job, stored: Mapping[Node, Write], apart: Callable[[], None]) -> None:
    """Plans the one pass for rows that fit in registers, and `apart` for the others."""
    host, code = across.host, _Crossed(across, down, stored)
    width = code.choose_width() if code.suits() and not host.one_launch else 0
    values = code.registers() + len(code.elements)
    chunks = next((count for count in (4, 2, 1) if 0 < count * width * values <= _REGISTERS), 0)
    if not chunks:
        apart()
        return
    host.log.fired(_CROSSED, across.origins)
    code.generate(width)

    def together() -> None:
        host.scopes[-1].stored |= {mark: write.target for mark, write in stored.items()}
        code.finish(chunks)

    fits = h.call("le", code.down.count, MOST_LANES * width * chunks)
    host.either(h.every(fits, *code.k.aligned, code.k.narrowing.condition), together, apart)
