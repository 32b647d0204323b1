"""A fold along each row of a product, such as each point's nearest centre. The product is never stored."""

from ikun.lowering.analysis import cost
from ikun.lowering.analysis.forms import evaluated, is_long
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.domain import Domain
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.products import folds_of, operands_of, side_by_side
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.gpu.split_reduction import Partials
from ikun.lowering.schedule.gpu.threads import THREADS, widths
from ikun.lowering.schedule.gpu.tiles.grid import Output, block_tile, tile_work
from ikun.lowering.schedule.gpu.tiles.matmul import NARROWEST, square_layout
from ikun.lowering.schedule.gpu.tiles.matmul_tile import SIDE, Square, tiles_for
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h

_FOLDED = Rule("fold product", "A block takes the squares of a product along its rows in turn, and folds each at once.")
_TILE = 64


def folded_product(nest: Nest) -> list[Candidate] | str:
    """`out[i] = f(fold(product[i, j] for j))`: a block takes the squares along its rows in turn."""
    job, host = nest.job, nest.host
    nodes = side_by_side(nest, list(filter(is_long, evaluated(host.placement, nest.elements, host.has)))[::-1])
    if not nodes or len(nodes) == sum(map(is_long, nest.nodes)):
        return "it is not a fold of folds"
    code = ThreadCodegen(KernelWriter(job, "_tiled"), nest.elements)
    outer = Folds(code, nodes, host.b.var(nodes[0].args[0].extent))
    whole = nest.of(outer.elements, outer.var)
    folds = Folds(code, inner) if outer.commutative and (inner := folds_of(whole)) else None
    operands = folds and operands_of(whole, folds, nest.column)
    if not folds or not operands or not tiles_for(folds, operands.of_rows + operands.of_columns):
        return "what it folds is not a product that can be tiled"
    sides = {nest.column: operands.of_rows, outer.var: operands.of_columns}
    blocks = h.product(nest.bands(None, 1), h.ceil_div(nest.size(nest.column), _TILE))
    can_split = len(nodes) == 1 and not host.one_launch
    splits = cost.splits(host.target, blocks, 4 * THREADS, nest.size(outer.var), _TILE) if can_split else 1
    *others, column = square_layout(whole, nest.column, _TILE).axes
    layout = Layout(
        (*others, Axis.of("column", column.extent, *column.splits[:-1], (Level.BLOCK_Y, splits), rest=Level.LOOP))
    )
    reuse = dict.fromkeys((load for load in whole.loads if load.free - set(whole.variables)), _TILE)
    suits = h.every(
        *(h.call("le", NARROWEST, nest.size(var)) for var in sides), h.call("lt", 0, host.size(folds.extent))
    )
    says = f"a block folds {_TILE} by {_TILE} squares of the product as it makes them, so the product is never stored"
    work = tile_work(whole, nest.column, reuse, h.call("min", splits, 2))

    def write() -> None:
        _write(nest, outer, Square(folds, sides, [_TILE]), blocks, splits)

    return [Candidate("folded product", lambda _: says, [layout], work, write, suits, job.allows())]


def _write(axes: Nest, outer: Folds, square: Square, blocks: h.Expr, splits: h.Expr) -> None:
    code, k, job = square.code, square.k, axes.job
    axes.host.log.fired(_FOLDED, job.origins)
    rows, columns = (code.index(var.extent) for var in (square.row, square.column))
    domain, splits = Domain(job), axes.host.let("splits", splits)
    partials = Partials(outer, domain, splits, nodes=domain.folds) if splits != 1 else None
    with block_tile(axes, code, None, 1, _TILE) as (_, top):
        top.name, results = "top", outer.locals(square.each)
        with k.loop("r", 0, square.each, unroll="full") as r:
            outer.store(results, r, outer.neutral())
        first, step = (k.mul(k.place(op, 1), _TILE) for op in ("block_index", "grid_size"))
        with k.loop("left", first, columns, step) as left:
            totals = square.fold(top, left)
            with k.loop("r", 0, square.each, unroll="full") as r, k.loop("c", 0, square.each, unroll="full") as c:
                row, column = square.index(square.row, r, "row"), square.index(square.column, c, "column")
                inside = k.prim("and", k.prim("lt", row, rows), k.prim("lt", column, columns))
                with code.when(inside), code.scope({square.row: row, square.column: column}):
                    square.define(totals, r, c)
                    outer.accumulate(results, outer.element(), r)
            k.do("barrier")
        k.comment(f"The {SIDE} threads that share a row fold their parts.")
        lane = k.prim("remainder", k.place("thread_index"), SIDE, name="lane")
        output = Output(code, axes, axes.elements, 1, outer.nodes)

        def leave(row: Value, values: Values) -> None:
            assert partials
            with code.scope({square.row: row}):
                partials.store(code.offset(job.writes[0].node, axes.variables), values)

        with k.loop("r", 0, square.each, unroll="full") as r:
            total = outer.variables(outer.load(results, r), "row_{}")
            outer.across_lanes(total, lane, SIDE)
            row = square.index(square.row, r, "row")
            with code.when(k.prim("and", k.prim("eq", lane, 0), k.prim("lt", row, rows))):
                code.either(
                    k.prim("eq", k.place("grid_size", 1), 1) if partials else None,
                    lambda: output.write(row, lambda _: outer.define(outer.load(total))),
                    lambda: leave(row, outer.load(total)),
                )
    grid = [blocks, splits if partials else 1]
    comment = f"Computes {job.targets}: a block takes {_TILE} rows, and folds them a square at a time."
    k.launch(comment, [LaunchConfig(grid, [THREADS], THREADS, {"WIDTH": width}) for width in widths(square.width)])
    if partials:
        partials.finish()
