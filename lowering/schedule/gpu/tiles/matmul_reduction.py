"""A fold along each row of a product, such as each point's nearest centre. The product is never stored."""

from collections.abc import Callable

from ikun.lowering.analysis import cost
from ikun.lowering.analysis.forms import evaluated, is_long
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.domain import Domain
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.products import folds_of, operands_of, side_by_side
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.gpu.maps import THREADS, widths
from ikun.lowering.schedule.gpu.split_partials import Partials
from ikun.lowering.schedule.gpu.tiles.grid import Output, block_tile
from ikun.lowering.schedule.gpu.tiles.matmul import NARROWEST
from ikun.lowering.schedule.gpu.tiles.matmul_tile import SIDE, Square, tiles_for
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h

_FOLDED = Rule("fold product", "A block takes the squares of a product along its rows in turn, and folds each at once.")
_TILE = 64
_FEWEST_ROWS = 32 * _TILE  # several folds are not split among blocks, so fewer rows would leave the device idle


def folded_product(axes: Nest, otherwise: Callable[[], None]) -> bool:
    """Schedules the job if it has this shape. `otherwise` plans it for the sizes that tiles do not suit."""
    job, host = axes.job, axes.host
    nodes = side_by_side(axes, list(filter(is_long, evaluated(host.placement, axes.elements, host.has)))[::-1])
    if not nodes or len(nodes) == sum(map(is_long, axes.nodes)) or job.hints:
        return False
    code = ThreadCodegen(KernelWriter(job, "_tiled"), axes.elements)
    outer = Folds(code, nodes, host.b.var(nodes[0].args[0].extent))
    whole = axes.of(outer.elements, outer.var)
    if not outer.commutative or not (inner := folds_of(whole)):
        return False
    folds = Folds(code, inner)
    operands = operands_of(whole, folds, axes.column)
    if not operands or not tiles_for(folds, operands.of_rows + operands.of_columns):
        return False
    suits = h.every(
        1 if len(nodes) == 1 else h.call("le", _FEWEST_ROWS, host.count(axes.shape)),
        *(h.call("le", NARROWEST, axes.size(var)) for var in (axes.column, outer.var)),
        h.call("lt", 0, host.size(folds.extent)),
    )
    sides = {axes.column: operands.of_rows, outer.var: operands.of_columns}
    host.either(suits, lambda: _write(axes, outer, Square(folds, sides, [_TILE])), otherwise)
    return True


def _write(axes: Nest, outer: Folds, square: Square) -> None:
    code, k, job = square.code, square.k, axes.job
    axes.host.log.fired(_FOLDED, job.origins)
    rows, columns = (code.index(var.extent) for var in (square.row, square.column))
    host, blocks = axes.host, h.product(axes.bands(None, 1), h.ceil_div(axes.size(axes.column), _TILE))
    splits = 1 if host.one_launch else cost.splits(host.target, blocks, 4 * THREADS, axes.size(square.column), _TILE)
    domain, splits = Domain(job), host.let("splits", splits)
    partials = Partials(outer, domain, splits, nodes=domain.folds) if len(outer.nodes) == 1 and splits != 1 else None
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
