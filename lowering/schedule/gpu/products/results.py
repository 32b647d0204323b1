"""From the sums that lanes hold to the job's arrays: at once, or through a second launch when blocks split the sums."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.matrices import Matrices
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.codegen.tile_masks import Side
from ikun.lowering.schedule.gpu.products.fragments import BLOCK, Tile
from ikun.lowering.schedule.gpu.threads import THREADS
from ikun.lowering.schedule.gpu.tiles.grid import measure
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import I64, Scalar

Define = Callable[[Value, Value], None]
"""Defines the folds for a lane's row `r`, and for the item at that place in its tiles."""


def store_results(
    code: ScalarCodegen, matrices: Matrices, tile: Tile, top: Value, left: Value, define: Define, is_whole: bool
) -> None:
    """The epilogue, for a warp's tile at that corner. If `is_whole`, no tile passes the end of an axis."""
    k, host, job = code.k, code.host, matrices.nest.job
    rows, columns = code.index(matrices.row.extent), code.index(matrices.column.extent)
    filled = k.note_filled(job.writes)
    paired = [at for at, (_, to) in enumerate(job.writes) if to.buffer in filled and to.buffer in k.filled]
    paired = [at for at in paired if not job.writes[at].target.field]
    is_wary = any(host.buffers[write.target.buffer].role == "input" for write in job.writes)
    is_wary |= not is_whole and not all(map(host.placement.safe, matrices.nest.elements))
    k.narrowing.addresses(job.writes[0].node.shape)
    # A row's pairs of halves fill only half a sector, so lanes trade them to get four in a row.
    may_trade = host.target.name == "cuda" and all(_stored_type(code, at).bytes == 2 for at in paired)
    widths = _widths(code, matrices.run, (4, 2) if may_trade else (2,)) if paired else {1: None}

    def clamped(index: Value, end: Value) -> Value:
        return index if is_whole else k.prim("min", index, k.prim("sub", end, 1))

    def is_inside(row: Value, column: Value) -> Value | None:
        return None if is_whole else k.prim("and", k.prim("lt", row, rows), k.prim("lt", column, columns))

    def store(row: Value, results: Mapping[int, Value], widths: Sequence[tuple[int, Value | None]]) -> None:
        (width, applies), *others = widths
        with (
            k.when(applies, code.scope()(lambda: store(row, results, others))),
            code.scope(),
            tile.runs(left, width) as (own, column),
        ):
            for items in results.values() if width == 4 else ():
                k.do("trade_pairs", items, own)
            with code.scope({matrices.column: column}):  # outside the branch, so that the rows share the divisions
                offset = matrices.offset(code)
            with k.when(is_inside(row, column)):
                for at, items in results.items():
                    buffer, field = job.writes[at].target
                    if width > 1:
                        k.do("store_pack", items, own, k.pointer(buffer, write=True), offset, width)
                    else:
                        k.store(k.pointer(buffer, write=True), offset, k.load(items, own), field)

    with tile.rows(top) as (r, row), code.scope({matrices.row: clamped(row, rows)}):
        if not is_whole:  # lanes that trade leave together
            k.leave_if(k.prim("ge", k.add(top, k.mul(r, BLOCK)) if 4 in widths else row, rows))
        names = (f"{write.target.buffer}_row" for write in job.writes)
        results = {at: k.local(_stored_type(code, at), k.mul(tile.across, 2), name) for at, name in enumerate(names)}
        # Past the end a lane computes the last element again, unless that could fail or is being overwritten.
        with (
            tile.pairs(left) as (j, column),
            k.loop("e", 0, 2, unroll="full") as v,
            code.when(is_inside(row, k.add(column, v)) if is_wary else None),
            code.scope({matrices.column: clamped(k.add(column, v), columns)}),
        ):
            define(r, tile.at(r, j, v))
            code.evaluate(matrices.nest.elements)
            for items, element in zip(results.values(), matrices.nest.elements):
                k.store(items, k.add(k.mul(j, 2), v), code.raw(element))
        if wide := {at: results.pop(at) for at in paired}:
            store(row, wide, [*widths.items()])
        if results:
            store(row, results, [(1, None)])


def _stored_type(code: ScalarCodegen, at: int) -> Scalar:
    node, target = code.k.job.writes[at]
    element = code.host.buffers[target.buffer].element
    return element if isinstance(element, Scalar) else node.dtype


def _widths(code: ScalarCodegen, run: Node, tried: Sequence[int]) -> dict[int, Value | None]:
    """Those in which runs of that length may be stored, each with its condition. The last has none."""
    k, found = code.k, dict[int, Value | None]()
    for width in (*tried, 1):
        if (divides := h.divides(width, code.host.size(run))) == 1 or width == 1:
            return found | {width: None}
        if divides != 0:
            name = "has_even_rows" if width == 2 else "has_rows_of_fours"
            found[width] = k.prim("eq", k.prim("remainder", code.index(run), width), 0, name=name)
    return found


def own_share(code: ScalarCodegen, side: Side, is_split: bool) -> tuple[Value, Value]:
    """Where this block's part of a sum starts and stops, if the blocks along y split it into whole tiles."""
    k, length = code.k, code.index(side.var.extent)
    if not is_split:
        return k.const(0, INDEX), length
    share = k.mul(k.ceil_div(length, k.mul(k.place("grid_size", 1), side.length)), side.length, name="share")
    first = k.mul(k.place("block_index", 1), share, name="first")
    return first, k.prim("min", k.add(first, share), length, name="stop")


class Parts:
    """What each of `splits` blocks along y has folded, and the launch that joins it."""

    def __init__(
        self, matrices: Matrices, splits: h.Expr, of_rows: Sequence[Scalar], of_items: Sequence[Scalar]
    ) -> None:
        """A block leaves values of those types for each of its rows, and for each of its items."""
        host = matrices.nest.host
        self._matrices, self._splits = matrices, splits
        self._is_split = h.call("lt", 1, splits)
        batch, rows, columns = map(matrices.nest.size, matrices.variables)
        lines = h.call("select", self._is_split, h.product(splits, batch, rows), 0)
        self._count = h.product(lines, columns)
        self._of_rows, self._of_items = (
            [host.scratch(name, I64 if dtype is INDEX else dtype, count) for dtype in types]
            for name, types, count in (("row_parts", of_rows, lines), ("parts", of_items, self._count))
        )

    def leave(
        self,
        code: ScalarCodegen,
        tile: Tile,
        top: Value,
        left: Value,
        of_rows: Sequence[Value],
        of_items: Sequence[Value],
        in_block: tuple[Operand, Operand] = (0, 1),
    ) -> None:
        """If the launch splits the folds, stores a warp's local arrays and ends the kernel.

        `in_block` says which of its block's parts the warp has, and of how many.
        """
        k, (batch, rows, columns) = code.k, (code.index(var.extent) for var in self._matrices.variables)
        k.narrowing.counts_to(self._count)
        own, count = in_block
        with code.when(k.prim("gt", k.mul(k.place("grid_size", 1), count), 1) if self._is_split != 1 else None):
            part = k.add(k.mul(k.place("block_index", 1), count), own)
            plane = k.add(k.mul(part, batch), code.index(self._matrices.batch), name="plane")
            with tile.rows(top) as (r, row), code.when(k.prim("lt", row, rows)):
                line = k.add(k.mul(plane, rows), row, name="line")
                with code.when(k.prim("eq", k.add(left, tile.warp.column), 0)):
                    for buffer, values in zip(self._of_rows, of_rows):
                        k.store(k.pointer(buffer, write=True), line, k.load(values, r))
                with (
                    tile.pairs(left) as (j, pair),
                    k.loop("e", 0, 2, unroll="full") as v,
                    code.when(k.prim("lt", column := k.add(pair, v), columns)),
                ):
                    for buffer, values in zip(self._of_items, of_items):
                        at = k.add(k.mul(line, columns), column)
                        k.store(k.pointer(buffer, write=True), at, k.load(values, tile.at(r, j, v)))
            k.do("return")

    @property
    def is_certain(self) -> bool:
        """Whether every launch splits the folds."""
        return self._is_split == 1

    def finish(self, join: Callable[["Joiner"], None]) -> None:
        """Plans the second launch. `join` defines the folds for a thread's element."""
        self._matrices.nest.host.either(self._is_split, lambda: self._write(join), lambda: None)

    def _write(self, join: Callable[["Joiner"], None]) -> None:
        matrices, job = self._matrices, self._matrices.nest.job
        k = KernelWriter(job, "_finish")
        code = ThreadCodegen(k, matrices.nest.elements)
        measure(code, matrices.variables)
        k.narrowing.counts_to(self._count)
        batch, rows, columns = (code.index(var.extent) for var in matrices.variables)
        lines, item = k.mul(batch, rows, name="lines"), k.global_thread("item")
        k.leave_if(k.prim("ge", item, k.mul(lines, columns)))
        line = k.prim("quotient", item, columns, name="line")
        row, column = k.prim("remainder", line, rows, name="row"), k.prim("remainder", item, columns, name="column")
        at = k.prim("quotient", line, rows, name="batch"), row, column
        with code.scope(dict(zip(matrices.variables, at))):
            pointers = [[k.pointer(buffer) for buffer in buffers] for buffers in (self._of_rows, self._of_items)]
            join(Joiner(code, k.info(self._splits, INDEX), pointers, [(lines, line), (k.mul(lines, columns), item)]))
            k.narrowing.addresses(job.writes[0].node.shape)
            code.write_all(job.writes, matrices.nest.elements, matrices.offset(code))
        k.note_filled(job.writes)
        config = LaunchConfig([h.ceil_div(matrices.tiles(1, 1), THREADS)], [THREADS], THREADS)
        k.launch(f"Computes {job.targets} from the parts, when blocks have split the sums.", [config])


class Joiner:
    """A thread of the second launch."""

    def __init__(
        self, code: ScalarCodegen, splits: Value, pointers: list[list[Value]], places: list[tuple[Value, Operand]]
    ) -> None:
        self.code, self._splits, self._pointers, self._places = code, splits, pointers, places

    @contextmanager
    def parts(self) -> Iterator[list[list[Value]]]:
        """A loop over the blocks: what each left for the thread's row, and for its item."""
        k = self.code.k
        with k.loop("part", 0, self._splits, unroll=8) as part, self.code.scope():
            offsets = [k.add(k.mul(part, count), own) for count, own in self._places]
            yield [[k.load(pointer, at) for pointer in pointers] for pointers, at in zip(self._pointers, offsets)]
