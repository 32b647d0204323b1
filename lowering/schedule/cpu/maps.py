"""Chooses a schedule for maps from their loops and loads, and has those for maps that need nothing special."""

from collections.abc import Callable, Sequence
from functools import partial

from ikun.lowering.analysis.forms import evaluated, is_long_fold, is_loop
from ikun.lowering.analysis.offsets import flat_offset
from ikun.lowering.schedule.analysis.domain import flat_indices
from ikun.lowering.schedule.analysis.nest import is_load
from ikun.lowering.schedule.analysis.transposes import turned_operands
from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.cpu.grid import Grid, looped_rank
from ikun.lowering.schedule.cpu.interchange import interchanged
from ikun.lowering.schedule.cpu.panels import packed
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
    _first_that_suits(grid, product, interchanged, _transposed)


def _first_that_suits(grid: Grid, *schedules: Callable[[Grid, Callable[[], None]], bool]) -> None:
    """Each says whether the job has its shape, and leaves the sizes that it does not suit to those after it."""
    if schedules:
        otherwise = partial(_first_that_suits, grid, *schedules[1:])
        if not schedules[0](grid, otherwise):
            otherwise()
    else:
        _plain(grid)


def _plain(grid: Grid) -> None:
    """A task's run may start and stop inside a row, so that any shape is shared out evenly."""
    host, job = grid.host, grid.job
    var, indices = flat_indices(host, grid.shape)
    is_flat = _is_flat(grid, var, indices)
    code = Task(job, elements := grid.at(indices) if is_flat else grid.elements)
    k, (start, stop) = code.k, code.run(code.length(var))
    is_innermost = not any(map(is_long_fold, grid.nodes))  # a hint is for that loop
    tile, pragma = (job.hint("tiled", TILES), code.pragma()) if is_innermost else (None, None)
    each = partial(code.each, roots=elements, pragma=pragma, tile=tile)
    if is_flat:
        each(var, start, stop, body=lambda _, nodes: grid.store(code, nodes, indices), name="i")
    else:
        length = code.length(grid.column)
        with (
            k.loop("row", k.prim("quotient", start, length), k.ceil_div(stop, length, name="end_row")) as row,
            grid.tile_at(code, row, {}, grid.variables[:-1]),
        ):
            first = k.prim("max", k.prim("sub", start, before := k.mul(row, length)), 0, name="first")
            last = k.prim("min", k.prim("sub", stop, before), length, name="last")
            each(grid.column, first, last, body=lambda _, nodes: grid.store(code, nodes))
    comment = f"Computes {job.targets}: each task takes a run of elements{'' if is_flat else ', row by row'}."
    code.launch(comment, h.call("min", grid.tasks, host.count(grid.shape)))


def _is_flat(grid: Grid, var: Node, indices: Sequence[Node]) -> bool:
    """Whether one loop over all the elements needs no division."""
    host = grid.host
    if len(grid.shape) > 1 and any(map(is_loop, grid.nodes)):
        return False

    def is_whole(node: Node) -> bool:
        atoms = flat_offset(host.b, *subscripts(node)).atoms if is_load(host, node) else [node]
        return all(atom is var or var not in atom.free for atom in atoms)

    return evaluated(host.placement, grid.at(indices), is_whole).keys().isdisjoint(indices)


def _transposed(grid: Grid, _: Callable[[], None]) -> bool:
    host, job, column = grid.host, grid.job, grid.column
    if any(map(is_loop, grid.nodes)):
        return False
    choices = [(row, turned_operands(grid, row)) for row in grid.variables[:-1] if grid.has_sides({row: _NARROWEST})]
    row, operands = max(choices, key=lambda choice: len(choice[1]), default=(column, []))
    staged = sum(operand.dtype.working.bytes for operand in operands)
    if not 0 < staged * _TILE**2 <= _TILE_BYTES:
        return False

    def write(is_narrow: bool) -> None:
        side = job.hint("tiled", [side for side in range(1, 257) if staged * side**2 <= _TILE_BYTES]) or _TILE
        code, sides = Task(job, grid.elements), {row: side, column: side}
        k = code.k
        with grid.each_tile(code, sides) as spans:
            tiles = {part: packed(code, part, spans[row], spans[column]) for part in operands if not is_narrow}
            outer, inner = (column, row) if is_narrow else (row, column)
            with code.over(spans[outer], "line") as line, code.over(spans[inner], "at", code.pragma()) as at:
                for part, tile in tiles.items():
                    code.define(part, k.load(tile, k.add(k.mul(line, side), at)))
                grid.store(code, grid.elements)
        how = "goes down the few columns of" if is_narrow else "turns"
        comment = f"Computes {job.targets}: each task {how} tiles of {side} by {side}."
        code.launch(comment, h.call("min", grid.tasks, grid.tile_count(sides)))

    host.log.fired(_TRANSPOSE, job.origins)
    host.either(grid.has_sides({column: _NARROWEST}), partial(write, False), partial(write, True))
    return True
