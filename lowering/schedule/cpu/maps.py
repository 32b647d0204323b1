"""Chooses a schedule for maps from their loops and loads, and has those for maps that need nothing special."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from ikun.lowering.analysis.forms import is_long_fold, is_loop
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.domain import flat_indices
from ikun.lowering.schedule.analysis.flat_rows import divisions
from ikun.lowering.schedule.analysis.interior import interior_of
from ikun.lowering.schedule.analysis.transposes import turned_operands
from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.cpu.grid import Grid, looped_rank
from ikun.lowering.schedule.cpu.interchange import interchanged
from ikun.lowering.schedule.cpu.panels import packed
from ikun.lowering.schedule.cpu.products import product
from ikun.lowering.schedule.cpu.rows import rows
from ikun.lowering.schedule.cpu.streaming import Stores
from ikun.lowering.schedule.cpu.task import Task
from ikun.lowering.schedule.cpu.vector_loops import TILES
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, nest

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
    # Each leaves the shapes and the sizes that it does not suit to the next.
    product(grid, lambda: interchanged(grid, lambda: _transposed(grid, lambda: _plain(grid))))


def _plain(grid: Grid) -> None:
    """A task's run may start and stop inside a row, so that any shape is shared out evenly."""
    host, job = grid.host, grid.job
    var, indices = flat_indices(host, grid.shape)
    is_flat = len(indices) == 1 or not (any(map(is_loop, grid.nodes)) or divisions(host, var, grid.at(indices)))
    code = Task(job, elements := grid.at(indices) if is_flat else grid.elements)
    start, stop = code.run(code.length(var))
    is_innermost = not any(map(is_long_fold, grid.nodes))  # a hint is for that loop
    tile, pragma = (job.hint("tiled", TILES), code.pragma()) if is_innermost else (None, None)
    counted, indices = (var, indices) if is_flat else (grid.column, grid.variables)
    stores = Stores(grid, code, is_flat)

    def store(counter: Value, nodes: Sequence[Node]) -> None:
        if not stores.stage(counter, nodes):
            grid.store(code, nodes, indices)

    def write() -> None:
        each = partial(code.each, counted, roots=elements, body=store, pragma=pragma, tile=tile)
        if is_flat:
            each(start, stop, name="i", sweep=stores.sweep(var))
            return
        with code.by_rows(start, stop, grid.column) as (row, first, last), grid.tile_at(code, row, {}, grid.column):
            along = partial(each, first, last, sweep=stores.sweep(grid.column, row, grid.variables[-2]))
            test, simpler = _inner_rows(grid)
            code.either(code.value(test) if test else None, partial(along, roots=simpler), along)

    stores.by_size(write)
    comment = f"Computes {job.targets}: each task takes a run of elements{'' if is_flat else ', row by row'}."
    code.launch(comment, h.call("min", grid.tasks, host.count(grid.shape)))


def _inner_rows(grid: Grid) -> tuple[Node | None, list[Node]]:
    """The test for the rows in which no border acts, and their elements. A load behind a test would need a mask."""
    host, b, tests, elements = grid.host, grid.host.b, list[Node](), grid.elements
    for var in grid.variables[:-1] if any(node.op == "if" for node in grid.nodes) else ():
        if inner := interior_of(host, host.has, var, elements, grid.variables, ()):
            tests += (b.prim("le", start, var) for start in inner.starts)
            tests += (b.prim("lt", var, stop) for stop in inner.stops)
            elements = inner.roots
    return reduce(partial(b.prim, "and"), tests) if tests else None, elements


def _transposed(grid: Grid, otherwise: Callable[[], None]) -> None:
    host, job, column = grid.host, grid.job, grid.column
    if any(map(is_loop, grid.nodes)):
        return otherwise()
    choices = [(row, turned_operands(grid, row)) for row in grid.variables[:-1] if grid.has_sides({row: _NARROWEST})]
    row, operands = max(choices, key=lambda choice: len(choice[1]), default=(column, []))
    staged = sum(operand.dtype.working.bytes for operand in operands)
    if not 0 < staged * _TILE**2 <= _TILE_BYTES:
        return otherwise()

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
    return host.either(grid.has_sides({column: _NARROWEST}), partial(write, False), partial(write, True))
