"""Describes a kernel of products to the cost model and the Schedule view."""

from collections.abc import Callable

from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.kernel.matrix_units import PLAIN, MatrixUnit
from ikun.lowering.schedule.analysis.matrices import Matrices
from ikun.lowering.schedule.analysis.traffic import Traffic
from ikun.lowering.schedule.gpu.products.fragments import BLOCK
from ikun.lowering.schedule.gpu.products.tilings import Tiling, Tilings
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h

_SPEEDUP = 8  # of a matrix unit over a thread's own multiply-adds
_REUSE = 128


def candidate(
    name: str,
    says: Callable[[h.Expr, h.Expr], str],
    matrices: Matrices,
    tilings: Tilings,
    unit: MatrixUnit,
    write: Callable[[], None],
) -> Candidate:
    """`says` is given a tile's rows and columns."""
    nest, variables = matrices.nest, matrices.variables

    def sentence(layout: Layout) -> str:
        return says(*(axis.parts(*set(Level) - {Level.BLOCK_X}) for axis in layout.axes[1:]))

    stores = [(each, matrices.indices) for each in nest.job.writes]
    traffic = Traffic(nest.host, *([var] for var in variables))
    traffic.add(variables, nest.elements, stores, reuse=lambda load: 1 if load.free <= {*variables} else _REUSE)
    work = traffic.work()
    work = work._replace(serial=1, operations=h.call("floordiv", work.operations, 1 if unit is PLAIN else _SPEEDUP))
    return Candidate(name, sentence, [_layout(matrices, each) for each in tilings.reachable[:-1]], work, write)


def _layout(matrices: Matrices, tiling: Tiling) -> Layout:
    """A lane holds a pair of neighbours in each 8 by 8 block of its warp's part. Metal numbers the lanes otherwise."""
    rows, columns, across = (tiling.constants.get(name, 1) for name in ("TILE_M", "TILE_N", "WARPS_N"))
    down = tiling.constants["THREADS"] // WARP // across
    by_rows = (Level.THREAD_X, BLOCK), (Level.REGISTER, rows // down // BLOCK), (Level.THREAD_Y, down)
    in_block = (Level.VECTOR, 2), (Level.THREAD_X, BLOCK // 2)
    by_columns = *in_block, (Level.REGISTER, columns // across // BLOCK), (Level.THREAD_Y, across)
    axes = zip(("matrix", "row", "column"), map(matrices.nest.size, matrices.variables), ((), by_rows, by_columns))
    return Layout(tuple(Axis.of(name, size, *splits, rest=Level.BLOCK_X) for name, size, splits in axes), tiling.when)
