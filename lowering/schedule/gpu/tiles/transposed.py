"""A map that reads along another axis than it writes: a tile in shared memory turns the corner."""

from collections.abc import Sequence

from ikun.lowering.analysis.forms import SHORT_LOOP, is_long
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Level
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.nest import Nest, all_nodes, is_load, name_of
from ikun.lowering.schedule.analysis.rows import Rows
from ikun.lowering.schedule.analysis.transposes import turned_operands
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.spans import WIDTHS
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.codegen.vector_access import natural_width
from ikun.lowering.schedule.gpu.reduction_layouts import RowLayouts
from ikun.lowering.schedule.gpu.threads import THREADS, widths
from ikun.lowering.schedule.gpu.tiles.grid import Output, block_tile, tile_work, tiled
from ikun.lowering.schedule.gpu.tiles.stager import Side, Stager, Tiles, tile_read
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_TRANSPOSE = Rule("tile transpose", "What is read down columns is read along rows, into a tile in shared memory.")
_SIDES = (64, 32, 16)
_NARROWEST = 16
_SHARED_BYTES = 20 << 10  # leaves room for enough blocks on a multiprocessor


def transposed(nest: Nest) -> list[Candidate] | str:
    """`out[i, j] = f(x[j, i], ...)`: a block reads a tile along `i`, and writes it along `j`."""
    job, host = nest.job, nest.host
    if any(map(is_long, nest.nodes)):
        return "it has long loops"
    choices = [(row, turned_operands(nest, row)) for row in nest.variables[:-1]]
    row, operands = max(choices, key=lambda choice: len(choice[1]), default=(nest.column, []))
    staged = sum(operand.dtype.working.bytes for operand in operands)
    fitting = [side for side in _SIDES if side * (side + 1) * staged <= host.target.shared_bytes]
    if not operands or not fitting:
        return (
            "its tiles do not fit shared memory" if operands else "nothing is read along another axis than is written"
        )
    side = job.asked("tiled", fitting) or next((n for n in fitting if n * n * staged <= _SHARED_BYTES), fitting[-1])
    if row.extent.op == "const" and row.extent.attr <= SHORT_LOOP and "tiled" not in job.hints:
        return RowLayouts(Rows(job, nest.loops, short_axis=nest.variables.index(row))).across() or "its rows are ragged"
    # Along columns that are known to be few, such as the channels of a pixel, the tile is as narrow.
    length = 0 if job.asked("tiled", fitting) else _short(nest.column)
    if length == 1:
        return "its rows are too short"
    rows, columns = (side * side // 2 // length, length) if length else (side, side)
    width = min(job.asked("vectorized", WIDTHS) or natural_width(host, [(row, operands)], job.writes), rows, columns)
    threads = min(THREADS, rows * columns // width)
    lanes = min(columns // width, threads)
    down = (Level.THREAD_X, threads // lanes), (Level.REGISTER, rows * lanes // threads)
    layout = tiled(
        nest, row, down, [(Level.VECTOR, width), (Level.THREAD_X, lanes), (Level.REGISTER, columns // width // lanes)]
    )
    loads = [node for node in all_nodes(host, operands) if is_load(host, node)]

    def write() -> None:
        job.hint("tiled", fitting), job.hint("vectorized", WIDTHS)
        _write(nest, row, operands, rows, columns, width)

    long = [] if "tiled" in job.hints else [row] if length else [row, nest.column]
    suits = h.every(*(h.call("le", _NARROWEST, nest.size(var)) for var in long))
    says = f"a block turns a {rows} by {columns} tile in shared memory, so both its loads and its stores are coalesced"
    shared = [tile_read(host, part, (0, 1, rows + 1)) for part in operands]
    work = tile_work(nest, row, dict.fromkeys(loads, 1))._replace(shared=shared)
    return [
        Candidate(
            "transpose", lambda _: says, [layout], work, write, suits, job.allows(tiled=fitting, vectorized=WIDTHS)
        )
    ]


def _short(var: Node) -> int:
    """A power of two that covers `var`, if it is known to be short; else 0."""
    extent = var.extent
    return 1 << max(extent.attr - 1, 0).bit_length() if extent.op == "const" and extent.attr < _NARROWEST else 0


def _write(axes: Nest, row: Node, operands: Sequence[Node], rows: int, columns: int, width: int) -> None:
    job, host, column = axes.job, axes.host, axes.column
    host.log.fired(_TRANSPOSE, job.origins)
    k = KernelWriter(job, "_tiled")
    code = ThreadCodegen(k, axes.elements)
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
