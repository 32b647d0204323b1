"""A map that reads along another axis than it writes: a tile in shared memory turns the corner."""

from collections.abc import Callable, Sequence

from ikun.lowering.analysis.forms import is_long
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.nest import Nest, name_of
from ikun.lowering.schedule.analysis.transposes import turned_operands
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.codegen.vector_access import Strip, choose_width
from ikun.lowering.schedule.gpu.maps import THREADS, widths
from ikun.lowering.schedule.gpu.tiles.grid import WIDTHS, Output, block_tile, can_grant
from ikun.lowering.schedule.gpu.tiles.stager import Side, Stager, Tiles
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_TRANSPOSE = Rule("tile transpose", "What is read down columns is read along rows, into a tile in shared memory.")
_SIDES = (64, 32, 16)
_NARROWEST = 16
_SHARED_BYTES = 20 << 10  # leaves room for enough blocks on a multiprocessor


def transposed(axes: Nest, otherwise: Callable[[], None]) -> bool:
    """Schedules the job if it has this shape. `otherwise` plans it for the sizes that tiles do not suit."""
    job, host = axes.job, axes.host
    if any(map(is_long, axes.nodes)):
        return False
    choices = [(row, turned_operands(axes, row)) for row in axes.variables[:-1]]
    row, operands = max(choices, key=lambda choice: len(choice[1]), default=(axes.column, []))
    staged = sum(operand.dtype.working.bytes for operand in operands)
    fitting = [side for side in _SIDES if side * (side + 1) * staged <= host.target.shared_bytes]
    if not operands or not fitting or not can_grant(job, {"tiled": fitting, "vectorized": WIDTHS}):
        return False
    if hint := job.hint("tiled", fitting):
        _write(axes, row, operands, hint, hint)
        return True
    side = next((side for side in fitting if side * side * staged <= _SHARED_BYTES), fitting[-1])
    height, width = _short(row), _short(axes.column)
    if (height and width) or 1 in (height, width) or ((height or width) and job.hints):
        return False
    # Along an axis that is known to be short, such as the channels of a pixel, so is the tile.
    long = [var for var in (row, axes.column) if not _short(var)]
    suits = h.every(*(h.call("le", _NARROWEST, axes.size(var)) for var in long))
    other = side * side // 2 // (height or width) if height or width else side
    host.either(suits, lambda: _write(axes, row, operands, height or other, width or other), otherwise)
    return True


def _short(var: Node) -> int:
    """A power of two that covers `var`, if it is known to be short; else 0."""
    extent = var.extent
    return 1 << max(extent.attr - 1, 0).bit_length() if extent.op == "const" and extent.attr < _NARROWEST else 0


def _write(axes: Nest, row: Node, operands: Sequence[Node], rows: int, columns: int) -> None:
    job, host, column = axes.job, axes.host, axes.column
    host.log.fired(_TRANSPOSE, job.origins)
    k = KernelWriter(job, "_tiled")
    code = ThreadCodegen(k, axes.elements)
    width = min(choose_width(job, [Strip(code, row, operands)], job.writes), rows, columns)
    threads, line = min(THREADS, rows * columns // width), rows + 1
    each = rows * columns // threads
    shared = [k.shared(part.dtype.working, columns * line, f"{name_of(host, part)}_tile") for part in operands]

    with block_tile(axes, code, row, rows, columns) as (top, left):
        stager = Stager(code, operands, Side(row, rows), Side(column, columns), width, threads, each)
        with stager.slots() as slot:
            stager.fetch({row: top, column: left}, slot)
        k.comment("A spare element in each line keeps a column of the tile out of a single bank.")
        with stager.slots() as slot:
            stager.commit({row: top, column: left}, slot, Tiles(shared, column, row, line))
        k.do("barrier")
        output = Output(code, axes, axes.elements, width, operands)
        lanes = output.strip.lanes_count
        with stager.slots() as slot:
            at = k.add(k.mul(slot, threads), k.mul(k.place("thread_index"), lanes), name="at")
            r, c = k.prim("quotient", at, columns, name="r"), k.prim("remainder", at, columns, name="c")
            current, first = k.add(top, r, name="row"), k.add(left, c, name="column")
            inside = (k.prim("lt", index, code.index(var.extent)) for var, index in ((row, current), (column, first)))

            def bind(lane: Value) -> None:
                for operand, pointer in zip(operands, shared):
                    code.define(operand, k.load(pointer, k.add(k.mul(k.add(c, lane), line), r)))

            with code.when(k.prim("and", *inside)), code.scope({row: current}):
                output.write(first, bind)
    blocks = h.product(axes.bands(row, rows), h.ceil_div(axes.size(column), columns))
    comment = f"Computes {job.targets}: each block turns a {rows} by {columns} tile in shared memory."
    k.launch(comment, [LaunchConfig([blocks], [threads], threads, {"WIDTH": w}) for w in widths(width)])
