"""Describes a kernel of products to the cost model and the Schedule view."""

from collections.abc import Mapping

from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.choice.prediction import Work
from ikun.lowering.kernel.matrix_units import PLAIN
from ikun.lowering.schedule.analysis.matrices import Matrices, Product
from ikun.lowering.schedule.analysis.traffic import Traffic
from ikun.lowering.schedule.gpu.products.fragments import BLOCK
from ikun.lowering.schedule.gpu.products.tilings import Sharing, Tiling, Tilings
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_SPEEDUP = 8  # of a matrix unit over a thread's own multiply-adds
_REUSE = 128


def work_of(matrices: Matrices, products: Mapping[Product, Node]) -> Work:
    """Each of `products` comes with the variable of its columns."""
    nest, variables = matrices.nest, matrices.variables
    stores = [(each, matrices.indices) for each in nest.job.writes]
    traffic = Traffic(nest.host, *([var] for var in variables), [])
    traffic.add(variables, nest.elements, stores, reuse=lambda load: 1 if load.free <= {*variables} else _REUSE)
    counts = []
    for product, column in products.items():
        terms = h.product(*map(nest.size, (matrices.batch, matrices.row, column, product.var)))
        counts.append(h.product(terms, 2) if product.unit is PLAIN else h.call("floordiv", terms, _SPEEDUP // 2))
    return Work(traffic.work().accesses, h.joined("add", 0, *counts))


def layouts_of(matrices: Matrices, tilings: Tilings, sharing: Sharing) -> list[Layout]:
    """A lane holds a pair of neighbours in each 8 by 8 block of its warp's part. Metal numbers the lanes otherwise."""

    def layout(tiling: Tiling) -> Layout:
        rows, columns, across = (tiling.constants.get(name, 1) for name in ("TILE_M", "TILE_N", "WARPS_N"))
        down = tiling.constants["THREADS"] // WARP // across
        by_rows = (Level.THREAD_X, BLOCK), (Level.REGISTER, rows // down // BLOCK), (Level.THREAD_Y, down)
        in_block = (Level.VECTOR, 2), (Level.THREAD_X, BLOCK // 2)
        by_columns = *in_block, (Level.REGISTER, columns // across // BLOCK), (Level.THREAD_Y, across)
        sides = zip(("matrix", "row", "column"), map(matrices.nest.size, matrices.variables), ((), by_rows, by_columns))
        axes = (Axis.of(name, size, *splits, rest=Level.BLOCK_X) for name, size, splits in sides)
        parts = sharing.splits(sharing.tiles(tiling), sharing.busy_blocks(tiling))
        return Layout((*axes, Axis.of("part", parts, rest=Level.BLOCK_Y)), tiling.when)

    return list(map(layout, tilings.reachable[:-1]))


def tile_of(layout: Layout) -> list[h.Expr]:
    """A block's rows and columns."""
    return [axis.parts(Level.VECTOR, Level.REGISTER, Level.THREAD_X, Level.THREAD_Y) for axis in layout.axes[1:3]]
