"""Chooses a schedule for maps from their loops and loads, and has those for maps that need nothing special."""

from collections.abc import Sequence

from ikun.lowering.analysis.forms import evaluated, is_long_fold, is_loop
from ikun.lowering.analysis.offsets import flat_offset
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.domain import flat_indices
from ikun.lowering.schedule.analysis.nest import is_load, name_of
from ikun.lowering.schedule.analysis.transposes import turned_operands
from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.cpu.grid import Grid, looped_rank
from ikun.lowering.schedule.cpu.interchange import interchanged
from ikun.lowering.schedule.cpu.products import product
from ikun.lowering.schedule.cpu.rows import rows
from ikun.lowering.schedule.cpu.task import Task
from ikun.lowering.schedule.cpu.vector_loops import TILES
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, nest, subscripts

_TRANSPOSE = Rule(
    "tile transpose", "What is read down columns is read along rows, into a tile that stays in the cache."
)
_TILE, _NARROWEST, _TILE_BYTES = 64, 16, 256 << 10


def maps(job: Job, rank: int) -> None:
    """Schedules a job in which every loop depends on no more than the first `rank` axes."""
    shape = job.writes[0].node.shape
    alike = all(node.shape == shape and len(nest(node)[0]) == len(shape) for node, _ in job.writes)
    if not alike or looped_rank(shape) > rank:
        rows(job, rank)
        return
    grid = Grid(job, looped_rank(shape))
    if not product(grid) and not interchanged(grid, lambda: _plain(grid)):
        _plain(grid)


def _plain(grid: Grid) -> None:
    if not _transposed(grid) and not _flat(grid):
        _nested(grid)


def _pragma(code: Task, grid: Grid) -> str | int | None:
    """A hint is for the innermost loop."""
    return None if any(map(is_long_fold, grid.nodes)) else code.pragma()


def _tile(grid: Grid) -> int | None:
    return None if any(map(is_long_fold, grid.nodes)) else grid.job.hint("tiled", TILES)


def _flat(grid: Grid) -> bool:
    """One loop over all the elements, if no load then needs a division."""
    host, job = grid.host, grid.job
    if len(grid.shape) > 1 and any(map(is_loop, grid.nodes)):
        return False
    var, indices = flat_indices(host, grid.shape)
    elements, divided = grid.at(indices), set(indices) - {var}

    def is_flat(node: Node) -> bool:
        return is_load(host, node) and all(
            atom is var or var not in atom.free for atom in flat_offset(host.b, *subscripts(node)).atoms
        )

    if divided & evaluated(host.placement, elements, lambda node: var not in node.free or is_flat(node)).keys():
        return False
    code = Task(job, elements)
    with code.hoisted(var, elements), code.tiles(*code.run(code.length(var)), _tile(grid)) as (start, stop):
        code.each(
            var,
            start,
            stop,
            elements,
            lambda _, at: grid.store(code, at, indices),
            name="i",
            pragma=_pragma(code, grid),
        )
    tasks = h.call("min", grid.tasks, host.count(grid.shape))
    code.launch(f"Computes {job.targets}: each task takes a run of elements.", tasks)
    return True


def _nested(grid: Grid) -> None:
    """A task's run may start and stop inside a row, so that any shape is shared out evenly."""
    host, job, column = grid.host, grid.job, grid.column
    code = Task(job, grid.elements)
    k, count = code.k, host.count(grid.shape)
    start, stop = code.run(k.mul(*map(code.length, grid.variables)))
    length = code.length(column)
    with (
        k.loop("row", k.prim("quotient", start, length), k.ceil_div(stop, length, name="end_row")) as row,
        grid.tile_at(code, row, {}, grid.variables[:-1]),
        code.hoisted(column, grid.elements),
    ):
        before = k.mul(row, length)
        first = k.prim("max", k.prim("sub", start, before), 0, name="first")
        last = k.prim("min", k.prim("sub", stop, before), length, name="last")
        with code.tiles(first, last, _tile(grid)) as run:
            code.each(column, *run, grid.elements, lambda _, at: grid.store(code, at), pragma=_pragma(code, grid))
    code.launch(
        f"Computes {job.targets}: each task takes a run of elements, row by row.", h.call("min", grid.tasks, count)
    )


def _is_wide(var: Node) -> bool:
    return var.extent.op != "const" or var.extent.attr >= _NARROWEST


def _transposed(grid: Grid) -> bool:
    host, job, column = grid.host, grid.job, grid.column
    if not _is_wide(column) or any(map(is_loop, grid.nodes)):
        return False
    choices = [(row, turned_operands(grid, row)) for row in filter(_is_wide, grid.variables[:-1])]
    row, operands = max(choices, key=lambda choice: len(choice[1]), default=(column, []))
    staged = sum(operand.dtype.working.bytes for operand in operands)
    if not 0 < staged * _TILE**2 <= _TILE_BYTES:
        return False
    host.log.fired(_TRANSPOSE, job.origins)
    side = job.hint("tiled", [side for side in range(1, 257) if staged * side**2 <= _TILE_BYTES]) or _TILE
    code, sides = Task(job, grid.elements), {row: side, column: side}
    k = code.k
    tiles = [k.local(part.dtype.working, side * side, f"{name_of(host, part)}_tile") for part in operands]

    def read(r: Value, parts: Sequence[Node]) -> None:
        code.evaluate(parts)
        for tile, part in zip(tiles, parts):
            k.store(tile, k.add(k.mul(c, side), r), code.value(part))

    with grid.each_tile(code, sides) as spans:
        (top, height), (left, width) = spans[row], spans[column]
        with k.loop("c", 0, width) as c, code.scope({column: k.add(left, c)}):
            code.each(row, 0, height, operands, read, name="r", base=top)
        with (
            k.loop("r", 0, height) as r,
            k.loop("c", 0, width, unroll=code.pragma()) as c,
            code.scope({row: k.add(top, r), column: k.add(left, c)}),
        ):
            for tile, part in zip(tiles, operands):
                code.define(part, k.load(tile, k.add(k.mul(c, side), r)))
            grid.store(code, grid.elements)
    comment = f"Computes {job.targets}: each task turns tiles of {side} by {side}."
    code.launch(comment, h.call("min", grid.tasks, grid.tile_count(sides)))
    return True
