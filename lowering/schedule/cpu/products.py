"""A fold over a row of one array and a column of another, as in a matrix product, for any fold and any element."""

from collections.abc import Callable

from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.nest import is_load
from ikun.lowering.schedule.analysis.products import Operands, folds_of, operands_of
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.cpu.grid import Grid
from ikun.lowering.schedule.cpu.panels import is_turned, packed
from ikun.lowering.schedule.cpu.task import Span, Task
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_PRODUCT = Rule(
    "block product", "A panel of columns is packed once for many rows; a few rows' results stay in registers."
)
_HEIGHT, _TALLEST, _DEPTH = 256, 768, 256  # with the width, the totals and a panel fit the second-level cache
_ENOUGH_TILES, _PANEL_BYTES = 16, 128 << 10
_ROWS, _ROW_BYTES = 4, 256  # 16 vectors of 512 bits
_FEWEST_ROWS, _NARROWEST, _MOST_STRIPS, _MOST_BYTES = 2, 8, 16, 32


def product(grid: Grid, otherwise: Callable[[], None]) -> None:
    """`otherwise` plans other shapes, and the sizes at which no operand is shared."""
    if len(grid.shape) < 2 or not (nodes := folds_of(grid)):
        return otherwise()
    code = Task(grid.job, grid.elements)
    folds = Folds(code, nodes)
    operands = next(filter(None, (operands_of(grid, folds, row) for row in grid.variables[-2::-1])), None)
    if not operands or not folds.commutative or any(node.fallible for node in folds.elements):
        return otherwise()
    carried = sum(part.dtype.bytes for part in folds.parts)
    sides = (operands.of_rows, operands.of_columns)
    if max(carried, *(sum(part.dtype.working.bytes for part in parts) for parts in sides)) > _MOST_BYTES:
        return otherwise()
    product = _Product(grid, code, folds, operands, min(max(_ROW_BYTES // carried // 16, 1), 4) * 16)
    is_shared = grid.has_sides({operands.row: _FEWEST_ROWS, grid.column: _NARROWEST})
    return grid.host.either(is_shared, product.write, otherwise)


class _Product:
    """Past the last row and column a tile repeats them, so that the loops in registers have fixed lengths."""

    def __init__(self, grid: Grid, code: Task, folds: Folds, operands: Operands, width: int) -> None:
        self.grid, self.code, self.folds, self.operands, self.width = grid, code, folds, operands, width

    def write(self) -> None:
        grid, code, k, folds, width, row = self.grid, self.code, self.code.k, self.folds, self.width, self.operands.row
        grid.host.log.fired(_PRODUCT, grid.job.origins)
        band = grid.job.hint("unrolled", (1, 2, 4, 8)) or _ROWS
        asked = grid.job.hint("tiled", range(band, 513, band))
        height, most = asked or _HEIGHT, asked or _TALLEST
        filled = grid.host.let("tile_rows", self._rows_in_tile(band, height, most))
        # With few rows memory is the limit, so a tile is wide and a step short: it then reads long runs.
        is_across = not any(is_turned(code, part, folds.var, grid.column) for part in self.operands.of_columns)
        strips = h.clamp(h.call("floordiv", height, filled), 1, _MOST_STRIPS) if is_across else 1
        panel = _DEPTH * width * sum(part.dtype.working.bytes for part in self.operands.of_columns)
        depth = _DEPTH if panel <= _PANEL_BYTES else _DEPTH // 2
        step = k.info(h.clamp(h.product(filled, 2), 8, depth) if is_across else depth, hint="step")
        totals, sides = folds.locals(most * width, "{}_tile"), {row: filled, grid.column: h.product(strips, width)}
        with grid.each_tile(code, sides) as spans:
            rows, columns, pitch = spans[row], spans[grid.column], k.info(filled, hint="filled_rows")
            with k.loop("at", 0, k.mul(k.ceil_div(columns.length, width), pitch, width)) as at:
                folds.store(totals, at, folds.neutral())
            with (
                code.pieces(code.span(folds.var), depth, "depth", step) as (_, terms),
                code.pieces(columns, width, "strip") as (left, strip),
            ):
                panels = {part: packed(code, part, terms, strip, pads=True) for part in self.operands.of_columns}
                with code.pieces(rows, band, "band") as (top, lines):
                    self._fold(totals, k.add(k.mul(left, pitch), k.mul(top, width)), panels, lines, terms, strip)
            with (
                code.over(rows, "r") as r,
                code.pieces(columns, width, "strip") as (left, strip),
                code.over(strip, "c") as c,
            ):
                folds.define(folds.load(totals, k.add(k.mul(left, pitch), k.mul(r, width), c)))
                grid.store(code, grid.elements)
        comment = f"Computes {grid.job.targets}: each task takes tiles of {most} by {width}, or with fewer rows."
        code.launch(comment, h.call("min", grid.tasks, grid.tile_count(sides)))

    def _rows_in_tile(self, band: int, usual: int, most: int) -> h.Expr:
        """Each tile packs its panels anew, so tiles are taller than `usual` if there are still enough to share."""
        grid, row = self.grid, self.operands.row
        rows = h.largest(grid.size(row), 1)
        wanted = h.ceil_div(_ENOUGH_TILES, h.largest(grid.tile_count({grid.column: self.width}, but=row), 1))
        down = h.largest(h.call("min", wanted, h.ceil_div(rows, usual)), h.ceil_div(rows, most))
        return h.product(h.ceil_div(rows, h.product(down, band)), band)

    def _fold(
        self, totals: Values, start: Value, panels: dict[Node, Value], rows: Span, terms: Span, strip: Span
    ) -> None:
        """Adds a panel's rounds to a few rows of the totals."""
        code, k, folds, area = self.code, self.code.k, self.folds, rows.room * self.width
        computed = [part for part in self.operands.of_rows if not is_load(code.host, part) or part.dtype.bytes < 4]
        lines, own = {part: packed(code, part, rows, terms) for part in computed}, folds.locals(area)
        lanes = code.job.hint("vectorized", (1, 2, 4, 8, 16))
        with k.loop("at", 0, area, unroll="full") as at:
            folds.store(own, at, folds.neutral())
        with code.over(terms, "k") as term, code.padded(rows, "r", "full") as (r, line):
            for part, panel in lines.items():
                code.define(part, k.load(panel, k.add(k.mul(line, terms.room), term)))
            code.evaluate(self.operands.of_rows)
            with code.padded(strip, "c", f"simd {lanes}" if lanes else "full") as (c, _):
                for part, panel in panels.items():
                    code.define(part, k.load(panel, k.add(k.mul(term, self.width), c)))
                folds.accumulate(own, folds.element(), k.add(k.mul(r, self.width), c))
        with k.loop("at", 0, area, unroll="full") as at:
            folds.accumulate(totals, folds.load(own, at), k.add(start, at))
