"""Describes a kernel of products to the cost model and the Schedule view."""

from collections.abc import Sequence

from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.choice.prediction import Work
from ikun.lowering.kernel.matrix_units import PLAIN
from ikun.lowering.schedule.analysis.matrices import Contraction, Matrices
from ikun.lowering.schedule.analysis.traffic import Traffic
from ikun.lowering.schedule.gpu.products.fragments import BLOCK
from ikun.lowering.schedule.gpu.products.tilings import Sharing, Tiling, Tilings
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_SPEEDUP = 8  # of a matrix unit over a thread's own multiply-adds
_REUSE = 128


def work_of(matrices: Matrices, contractions: Sequence[tuple[Contraction, Node]]) -> Work:
    """Each of `contractions` comes with the variable of its columns."""
    nest, variables = matrices.nest, matrices.variables
    stores = [(each, matrices.indices) for each in nest.job.writes]
    traffic = Traffic(nest.host, *([var] for var in variables), [])
    # Lanes read and write their own results. A chain's layout shows its keys, so it does not say where those are.
    own = int(any(column is not matrices.column for _, column in contractions))
    traffic.add(variables, nest.elements, stores, reuse=lambda load: own if load.free <= {*variables} else _REUSE)
    work, counts = traffic.work(), []
    for each, column in contractions:
        terms = h.product(*map(nest.size, (matrices.batch, matrices.row, column, each.var)), len(each.folds))
        counts.append(terms if each.unit is PLAIN else h.call("floordiv", terms, _SPEEDUP))
    are_products = all(each.products for each, _ in contractions)
    return Work(work.accesses, h.joined("add", 0, *counts) if are_products else work.operations)


def layouts_of(matrices: Matrices, tilings: Tilings, sharing: Sharing, keys: Node | None = None) -> list[Layout]:
    """A lane holds a pair of neighbours in each 8 by 8 block of its warp's part. Metal numbers the lanes otherwise.

    A block goes along `keys`, which are then shown in place of the columns.
    """
    batch, height, width = map(matrices.nest.size, (matrices.batch, matrices.row, keys or matrices.column))

    def layout(tiling: Tiling) -> Layout:
        rows, columns, across = (
            tiling.constants.get(n, 1) for n in ("TILE_M", "KEYS" if keys else "TILE_N", "WARPS_N")
        )
        down = tiling.constants["THREADS"] // WARP // across
        by_rows = (Level.THREAD_X, BLOCK), (Level.REGISTER, rows // down // BLOCK), (Level.THREAD_Y, down)
        in_block = (Level.VECTOR, 2), (Level.THREAD_X, BLOCK // 2)
        by_columns = *in_block, (Level.REGISTER, columns // across // BLOCK), (Level.THREAD_Y, across)
        parts = sharing.splits(sharing.tiles(tiling), sharing.busy_blocks(tiling))
        axes = [Axis.of("matrix", batch, rest=Level.BLOCK_X), Axis.of("row", height, *by_rows, rest=Level.BLOCK_X)]
        if keys:
            return Layout(
                (*axes, Axis.of("key", width, *by_columns, (Level.BLOCK_Y, parts), rest=Level.LOOP)), tiling.when
            )
        axes += [Axis.of("column", width, *by_columns, rest=Level.BLOCK_X), Axis.of("part", parts, rest=Level.BLOCK_Y)]
        return Layout(tuple(axes), tiling.when)

    return list(map(layout, tilings.reachable[:-1]))


def tile_of(layout: Layout) -> list[h.Expr]:
    """A block's rows and columns."""
    return [axis.parts(Level.VECTOR, Level.REGISTER, Level.THREAD_X, Level.THREAD_Y) for axis in layout.axes[1:3]]
