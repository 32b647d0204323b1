"""A fold over a row of one array and a column of another, as in a matrix product, for any fold and any element."""

from collections.abc import Callable

from ikun.lowering.analysis import cost
from ikun.lowering.analysis.forms import evaluated
from ikun.lowering.schedule.analysis.domain import Domain
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.products import folds_of, operands_of, with_flat_folds
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.gpu.maps import THREADS, widths
from ikun.lowering.schedule.gpu.split_partials import Partials
from ikun.lowering.schedule.gpu.tiles.grid import Output, block_tile
from ikun.lowering.schedule.gpu.tiles.matmul_tile import TILES, Square, tiles_for
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_PRODUCT = Rule("tile product", "A block stages rows and columns in shared memory; a thread folds a square of results.")
NARROWEST = 16
_FEW_TILES, _LONG_FOLD = 24, 512  # with so few tiles, folds this long must be split


def product(axes: Nest, otherwise: Callable[[], None]) -> bool:
    """Schedules the job if it has this shape. `otherwise` plans it for the sizes that tiles do not suit."""
    job, host = axes.job, axes.host
    if len(axes.shape) < 2 or not (nodes := folds_of(axes := with_flat_folds(axes))):
        return False
    folds = Folds(ThreadCodegen(KernelWriter(job, "_tiled"), axes.elements), nodes)
    operands = next(filter(None, (operands_of(axes, folds, row) for row in axes.variables[-2::-1])), None)
    if not operands or not (tiles := tiles_for(folds, operands.of_rows + operands.of_columns)):
        return False
    can_split = len(nodes) == 1 and not host.one_launch and "tiled" not in job.hints
    rows, columns, rounds = axes.size(operands.row), axes.size(axes.column), host.size(folds.extent)
    if hint := job.hint("tiled", [tile for tile in TILES if tile <= tiles[0]]):
        tiles, suits = [hint], h.call("lt", 0, rounds)
    else:
        busy = h.call("or", h.call("le", rounds, _LONG_FOLD), h.call("le", _FEW_TILES, _blocks(axes, operands.row, 64)))
        wide = h.every(*(h.call("le", NARROWEST, size) for size in (rows, columns)))
        suits = h.every(wide, h.call("lt", 0, rounds), 1 if can_split else busy)
    sides = {operands.row: operands.of_rows, axes.column: operands.of_columns}
    host.either(suits, lambda: _write(axes, Square(folds, sides, tiles), can_split), otherwise)
    return True


def _blocks(axes: Nest, row: Node, tile: int) -> h.Expr:
    return h.product(axes.bands(row, tile), h.ceil_div(axes.size(axes.column), tile))


def _splits(axes: Nest, square: Square) -> h.Expr:
    """Among how many blocks the fold of each of the smallest squares is shared."""
    host, folds, tile = axes.host, square.folds, square.tiles[-1]
    parts = [part for side in square.operands.values() for part in side]
    mixed = evaluated(host.placement, folds.elements, lambda node: node in parts or folds.var not in node.free)
    each_round = cost.Cost(tile * sum(part.dtype.bytes for part in parts), tile * tile * max(len(mixed), 1))
    shortest = cost.shortest_share(host.target, each_round.time)
    # So many registers leave room for only a few blocks on a multiprocessor.
    return cost.splits(host.target, _blocks(axes, square.row, tile), 4 * THREADS, host.size(folds.extent), shortest)


def _leave_parts(axes: Nest, square: Square, totals: Values, splits: h.Expr) -> Partials:
    code, k, domain = square.code, square.k, Domain(axes.job)
    partials = Partials(square.folds, domain, splits, nodes=domain.folds)
    with k.when(k.prim("gt", k.place("grid_size", 1), 1)):
        with k.loop("r", 0, square.each, unroll="full") as r, k.loop("c", 0, square.each, unroll="full") as c:
            place = {
                square.row: square.index(square.row, r, "row"),
                axes.column: square.index(axes.column, c, "column"),
            }
            inside = (k.prim("lt", at, code.index(var.extent)) for var, at in place.items())
            with code.when(k.prim("and", *inside)), code.scope(place):
                values = square.folds.load(totals, k.add(k.mul(r, square.each), c))
                partials.store(code.offset(axes.job.writes[0].node, axes.variables), values)
        k.do("return")
    return partials


def _write(axes: Nest, square: Square, can_split: bool) -> None:
    code, k, job, tiles = square.code, square.k, axes.job, square.tiles
    axes.host.log.fired(_PRODUCT, job.origins)
    splits = axes.host.let("splits", _splits(axes, square)) if can_split else 1
    with block_tile(axes, code, square.row, square.tile, square.tile) as (top, left):
        totals = square.fold(top, left, splits != 1)
        partials = _leave_parts(axes, square, totals, splits) if splits != 1 else None
        output = Output(code, axes, axes.elements, square.width, square.folds.nodes)
        with k.loop("r", 0, square.each, unroll="full") as r:
            row = square.index(square.row, r, "row")
            k.leave_if(k.prim("ge", row, code.index(square.row.extent)))
            with code.scope({square.row: row}), k.loop("c", 0, square.each, output.strip.lanes_count, "full") as c:
                first = square.index(square.column, c, "column")
                with code.when(k.prim("lt", first, code.index(square.column.extent))):
                    output.write(first, lambda lane: square.define(totals, r, c, lane))
    busy = h.call("le", axes.host.target.resident_blocks // 8, _blocks(axes, square.row, tiles[0]))
    shapes = [
        LaunchConfig(
            [_blocks(axes, square.row, tile), splits],
            [THREADS],
            THREADS,
            {"TILE": tile, "WIDTH": width},
            when=1 if tile == tiles[-1] else busy,
            suffix=f"_{tile}" if len(tiles) > 1 else "",
            # One block then folds while the other waits at its barrier. Other folds would have to spill for that.
            blocks=2 if square.pads and len(square.shared) == 2 and tile == TILES[-1] and width > 1 else 0,
        )
        for tile in tiles
        for width in widths(square.width)
    ]
    side = "TILE" if len(tiles) > 1 else tiles[0]
    k.launch(f"Computes {job.targets}: {side} by {side} for each block, from tiles in shared memory.", shapes)
    if partials:
        partials.finish()
