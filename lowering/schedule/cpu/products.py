"""A fold over a row of one array and a column of another, as in a matrix product, for any fold and any element."""

from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.nest import name_of
from ikun.lowering.schedule.analysis.products import Operands, folds_of, operands_of
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.cpu.grid import Grid
from ikun.lowering.schedule.cpu.task import Task
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h

_PRODUCT = Rule(
    "block product", "A panel of columns is packed once for many rows; a few rows' results stay in registers."
)
_HEIGHT, _DEPTH = 256, 128  # with the width, a tile of totals fits the second-level cache and a panel the first
_ROWS, _ROW_BYTES = 4, 256  # 16 vectors of 512 bits
_NARROWEST, _MOST_BYTES = 8, 32


def product(grid: Grid) -> bool:
    """Schedules the job if it has this shape."""
    job = grid.job
    narrow = grid.column.extent.op == "const" and grid.column.extent.attr < _NARROWEST
    if len(grid.shape) < 2 or narrow or not (nodes := folds_of(grid)):
        return False
    code = Task(job, grid.elements)
    folds = Folds(code, nodes)
    operands = next(filter(None, (operands_of(grid, folds, row) for row in grid.variables[-2::-1])), None)
    if not operands or not folds.commutative or any(node.fallible for node in folds.elements):
        return False
    carried = sum(part.dtype.bytes for part in folds.parts)
    if max(carried, sum(part.dtype.working.bytes for part in operands.of_columns)) > _MOST_BYTES:
        return False
    job.host.log.fired(_PRODUCT, job.origins)
    _Product(grid, code, folds, operands, min(max(_ROW_BYTES // carried // 16, 1), 4) * 16).write()
    return True


class _Product:
    """Past the last row and column a tile repeats them, so that the loops in registers have fixed lengths."""

    def __init__(self, grid: Grid, code: Task, folds: Folds, operands: Operands, width: int) -> None:
        self.grid, self.code, self.k, self.folds, self.operands = grid, code, code.k, folds, operands
        self.row, self.column, self.width = operands.row, grid.column, width
        self.rows = grid.job.hint("unrolled", (1, 2, 4, 8)) or _ROWS
        self.height = grid.job.hint("tiled", range(self.rows, 513, self.rows)) or _HEIGHT
        lanes = grid.job.hint("vectorized", (1, 2, 4, 8, 16))
        self.pragma = f"simd {lanes}" if lanes else None

    def write(self) -> None:
        grid, code, k, folds, width = self.grid, self.code, self.k, self.folds, self.width
        totals, sides = folds.locals(self.height * width, "{}_tile"), {self.row: self.height, self.column: width}
        panels = [
            k.local(part.dtype.working, _DEPTH * width, f"{name_of(grid.host, part)}_panel")
            for part in self.operands.of_columns
        ]
        with grid.each_tile(code, sides) as self.spans:
            (top, height), (left, columns) = self.spans[self.row], self.spans[self.column]
            with k.loop("at", 0, k.mul(k.ceil_div(height, self.rows), self.rows * width)) as at:
                folds.store(totals, at, folds.neutral())
            with k.loop("first", 0, code.length(folds.var), _DEPTH) as first:
                depth = k.prim("min", k.prim("sub", code.length(folds.var), first), _DEPTH, name="depth")
                self._pack(panels, first, depth)
                with k.loop("band", 0, height, self.rows) as band:
                    self._fold(totals, panels, band, first, depth)
            with (
                k.loop("r", 0, height) as r,
                k.loop("c", 0, columns) as c,
                code.scope({self.row: k.add(top, r), self.column: k.add(left, c)}),
            ):
                folds.define(folds.load(totals, k.add(k.mul(r, width), c)))
                grid.store(code, grid.elements)
        comment = f"Computes {grid.job.targets}: each task takes tiles of {self.height} by {width}."
        code.launch(comment, h.call("min", grid.tasks, grid.tile_count(sides)))

    def _pack(self, panels: Values, first: Value, depth: Value) -> None:
        code, k, parts = self.code, self.k, self.operands.of_columns
        left, columns = self.spans[self.column]
        with k.loop("k", 0, depth) as step:
            line = k.mul(step, self.width)
            with (
                k.loop("c", 0, columns) as c,
                code.scope({self.folds.var: k.add(first, step), self.column: k.add(left, c)}),
            ):
                code.evaluate(parts)
                for panel, part in zip(panels, parts):
                    k.store(panel, k.add(line, c), code.value(part))
            with k.loop("c", columns, self.width) as c:
                for panel in panels:
                    k.store(panel, k.add(line, c), k.load(panel, k.add(line, k.prim("sub", columns, 1))))

    def _fold(self, totals: Values, panels: Values, band: Value, first: Value, depth: Value) -> None:
        """Adds a panel's rounds to a few rows of the totals."""
        code, k, folds, area = self.code, self.k, self.folds, self.rows * self.width
        (top, height), (left, columns) = self.spans[self.row], self.spans[self.column]
        own = folds.locals(area)
        with k.loop("at", 0, area, unroll="full") as at:
            folds.store(own, at, folds.neutral())
        with k.loop("k", 0, depth) as step, k.loop("r", 0, self.rows, unroll="full") as r:
            row = k.add(top, k.prim("min", k.add(band, r), k.prim("sub", height, 1)), name="row")
            with code.scope({folds.var: k.add(first, step), self.row: row}):
                code.evaluate(self.operands.of_rows)
                with k.loop("c", 0, self.width, unroll=self.pragma or "full") as c:
                    column = k.add(left, k.prim("min", c, k.prim("sub", columns, 1)))
                    loads = (k.load(panel, k.add(k.mul(step, self.width), c)) for panel in panels)
                    with code.scope({self.column: column, **dict(zip(self.operands.of_columns, loads))}):
                        folds.accumulate(own, folds.element(), k.add(k.mul(r, self.width), c))
        with k.loop("at", 0, area, unroll="full") as at:
            folds.accumulate(totals, folds.load(own, at), k.add(k.mul(band, self.width), at))
