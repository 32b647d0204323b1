"""A fold over a row of one array and a column of another, as in a matrix product, for any fold and any element."""

from collections.abc import Mapping, Sequence

from ikun.lowering.analysis import cost
from ikun.lowering.analysis.forms import evaluated
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.schedule.analysis.domain import Domain
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.products import folds_of, operands_of, with_flat_folds
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.gpu.split_reduction import Partials
from ikun.lowering.schedule.gpu.threads import THREADS, widths
from ikun.lowering.schedule.gpu.tiles.grid import Output, block_tile, tile_work, tiled
from ikun.lowering.schedule.gpu.tiles.matmul_tile import SIDE, TILES, WIDTHS, Square, tiles_for
from ikun.lowering.schedule.gpu.tiles.stager import tile_read
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_PRODUCT = Rule("tile product", "A block stages rows and columns in shared memory; a thread folds a square of results.")
NARROWEST = 16


def product(nest: Nest) -> list[Candidate] | str:
    """`out[i, j] = f(fold(g(a[i, k], b[k, j]) for k))`: a block takes a square of results, and goes along `k`."""
    job, host = nest.job, nest.host
    if len(nest.shape) < 2 or not (nodes := folds_of(nest := with_flat_folds(nest))):
        return "it is not a matrix of folds of one length"
    folds = Folds(ThreadCodegen(KernelWriter(job, "_tiled"), nest.elements), nodes)
    if not (operands := next(filter(None, (operands_of(nest, folds, row) for row in nest.variables[-2::-1])), None)):
        return "no operand is shared along both the rows and the columns"
    if not (tiles := tiles_for(folds, operands.of_rows + operands.of_columns)):
        return "its folds carry too much for a square of them to fit registers"
    allowed, row = [tile for tile in TILES if tile <= tiles[0]], operands.row
    can_split = len(nodes) == 1 and not host.one_launch and "tiled" not in job.hints
    suits = h.call("lt", 0, rounds := host.size(folds.extent))
    if asked := job.asked("tiled", allowed):
        tiles = [asked]
    else:
        suits = h.every(*(h.call("le", NARROWEST, nest.size(var)) for var in (row, nest.column)), suits)
    sides = {row: operands.of_rows, nest.column: operands.of_columns}
    splits = _splits(nest, folds, sides, tiles[-1]) if can_split else 1
    busy = h.call("le", host.target.resident_blocks // 8, _blocks(nest, row, tiles[0]))
    depth = Axis.of("k", rounds, (Level.BLOCK_Y, splits), rest=Level.LOOP)
    layouts = [square_layout(nest, row, tile, depth)._replace(when=busy) for tile in tiles]
    reuse = dict.fromkeys((load for load in nest.loads if load.free - set(nest.variables)), tiles[0])

    def write() -> None:
        job.hint("tiled", allowed)
        _write(nest, Square(folds, sides, tiles), splits, busy)

    def says(layout: Layout) -> str:
        each, parts = layout.axes[-2].parts(Level.VECTOR, Level.REGISTER), layout.grid[1]
        tile = h.product(each, SIDE)
        split = f"; {parts} blocks split each fold" * (parts != 1)
        return f"a block stages a {tile}-square's operands in shared memory; a thread has {each} by {each}{split}"

    along = {row: (0, 1, 0, 0), nest.column: (0, 0, 1, 0)}
    shared = [tile_read(host, part, along[var], min(4, tiles[-1] // SIDE)) for var in sides for part in sides[var]]
    work = tile_work(nest, row, reuse, h.call("min", splits, 2))._replace(shared=shared)
    return [Candidate("tiled product", says, layouts, work, write, suits, job.allows(tiled=allowed, vectorized=WIDTHS))]


def square_layout(nest: Nest, row: Node, tile: int, *more: Axis) -> Layout:
    run = min(4, tile // SIDE)
    rest = (Level.THREAD_X, SIDE), (Level.REGISTER, tile // SIDE // run)
    return tiled(nest, row, [(Level.REGISTER, run), *rest], [(Level.VECTOR, run), *rest], *more)


def _blocks(axes: Nest, row: Node, tile: int) -> h.Expr:
    return h.product(axes.bands(row, tile), h.ceil_div(axes.size(axes.column), tile))


def _splits(axes: Nest, folds: Folds, sides: Mapping[Node, Sequence[Node]], tile: int) -> h.Expr:
    """Among how many blocks the fold of each of the smallest squares is shared."""
    host, parts = axes.host, [part for side in sides.values() for part in side]
    mixed = evaluated(host.placement, folds.elements, lambda node: node in parts or folds.var not in node.free)
    each_round = cost.Cost(tile * sum(part.dtype.bytes for part in parts), tile * tile * max(len(mixed), 1))
    shortest = cost.shortest_share(host.target, each_round.time)
    # So many registers leave room for only a few blocks on a multiprocessor.
    return cost.splits(
        host.target, _blocks(axes, next(iter(sides)), tile), 4 * THREADS, host.size(folds.extent), shortest
    )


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


def _write(axes: Nest, square: Square, splits: h.Expr, busy: h.Expr) -> None:
    code, k, job, tiles = square.code, square.k, axes.job, square.tiles
    axes.host.log.fired(_PRODUCT, job.origins)
    splits = axes.host.let("splits", splits)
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
