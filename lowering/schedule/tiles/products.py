"""A fold over a row of one array and a column of another, as in a matrix product, for any fold and any element."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ikun.lowering.array.distribute import is_short
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.placement import Need
from ikun.lowering.schedule.folding import Folds
from ikun.lowering.schedule.forms import evaluated, is_long_fold, is_loop, needs_memory
from ikun.lowering.schedule.frame import Frame, Shape
from ikun.lowering.schedule.maps import THREADS, widths
from ikun.lowering.schedule.offsets import unflatten, volume
from ikun.lowering.schedule.sequential import Sequential
from ikun.lowering.schedule.tiles.axes import Axes, Output, all_nodes, is_load, replaced
from ikun.lowering.schedule.tiles.stager import Put, Side, Stager, contiguous_loads, name_of
from ikun.lowering.trace import Rule
from ikun.model.ir import host as h
from ikun.model.ir.builder import Builder
from ikun.model.ir.monoids import neutral
from ikun.model.ir.node import MONOIDS, Node

_PRODUCT = Rule("tile product", "A block stages rows and columns in shared memory; a thread folds a square of results.")
_SIDE = 16  # threads along each side of a block
_STAGED = 4  # elements of each operand that a thread stages for a step
_AREA = THREADS * _STAGED
_PAD = 4  # keeps rows 16-byte aligned, and puts transposed stores in different banks
_TILES, _WIDTHS = (16, 32, 64, 128), (1, 2, 4)
_NARROWEST = 16
_MOST_WORDS = 6  # that the folds of one result may carry
_FEW_TILES, _LONG_FOLD = 24, 512  # with so few tiles, a fold this long is better split


class Operands(NamedTuple):
    """The largest parts of the folds' elements that read memory, and do not depend on both the row and the column."""

    row: Node
    of_rows: list[Node]
    of_columns: list[Node]


def operands_of(axes: Axes, folds: Folds, row: Node) -> Operands | None:
    host, both = axes.host, {row, axes.column}

    def is_part(node: Node) -> bool:
        return folds.var not in node.free or not both <= node.free

    found = Operands(row, [], [])
    mixed = evaluated(host.placement, folds.elements, is_part)
    if any(is_loop(node) or node.op == "index" for node in mixed):
        return None
    needs = evaluated(host.placement, folds.elements, host.has)
    for part in dict.fromkeys(arg for node in mixed for arg in node.args if arg not in mixed):
        if folds.var in part.free and any(is_load(host, node) for node in all_nodes(host, [part])):
            if needs[part] is not Need.ALWAYS and not host.placement.safe(part):
                return None
            (found.of_columns if axes.column in part.free else found.of_rows).append(part)
        elif not both.isdisjoint(part.free) and any(element.fallible for element in folds.elements):
            return None  # past the end of an axis, it would meet the operands of another row or column
    return found if found.of_columns and any(row in part.free for part in found.of_rows) else None


def folds_of(axes: Axes) -> list[Node]:
    """The long folds, if they can run side by side, and there is no other long loop."""
    host = axes.host
    loops = [node for node in axes.nodes if (is_loop(node) and not is_short(node)) or needs_memory(node)]
    if not loops or not all(map(is_long_fold, loops)) or len({(fold.args[0].extent, fold.depth) for fold in loops}) > 1:
        return []
    extent, needs = loops[0].args[0].extent, evaluated(host.placement, axes.elements, host.has)
    if not all(map(host.has, extent.free)) or host.expr(extent, is_size=True) is None:
        return []
    sure = all(fold in needs and (needs[fold] is Need.ALWAYS or host.placement.safe(fold)) for fold in loops)
    return loops if sure else []


def _flattened(axes: Axes) -> Axes:
    """`axes` with each fold of short folds as one, so that a convolution over channels is a product too."""
    b, joined = axes.host.b, dict[Node, Node]()
    for fold in evaluated(axes.host.placement, axes.elements, axes.host.has):
        levels = [fold]
        while _continues(b, fold, levels[-1]):
            levels.append(levels[-1].args[2])
        if len(levels) > 1:
            b.origins = frozenset[str]().union(*(level.origins for level in levels))
            variables = [level.args[0] for level in levels]
            flat = b.var(volume(b, [var.extent for var in variables]))
            indices = unflatten(b, flat, [var.extent for var in variables])
            element = axes.host.substitute(levels[-1].args[2], dict(zip(variables, indices)))
            joined[fold] = b.reduce(fold.attr, flat, fold.args[1], element)
    return axes.of(replaced(b, axes.elements, joined)) if joined else axes


def _continues(b: Builder, fold: Node, level: Node) -> bool:
    """Whether the elements of `level` are short folds that `fold` could take into its own rounds."""
    if fold.op != "reduce" or fold.attr not in MONOIDS or (inner := level.args[2]).op != "reduce":
        return False
    alike = inner.attr == fold.attr and inner.args[1] is neutral(b, fold.attr, inner.args[1])
    return alike and is_short(inner) and inner.args[0].extent.attr > 0 and inner.args[0] is not level.args[0]


def product(axes: Axes, otherwise: Callable[[], None]) -> bool:
    """Schedules the job if it has this shape. `otherwise` plans it for the sizes that tiles do not suit."""
    job, host = axes.job, axes.host
    if len(axes.shape) < 2 or not (nodes := folds_of(axes := _flattened(axes))):
        return False
    code = Sequential(Frame(job, "_tiled"), axes.elements)
    folds = Folds(code, nodes)
    operands = next(filter(None, (operands_of(axes, folds, row) for row in axes.variables[-2::-1])), None)
    if not operands:
        return False
    words = sum(max(part.dtype.bytes // 4, 1) for part in folds.parts)
    staged = sum(part.dtype.working.bytes for part in [*operands.of_rows, *operands.of_columns])
    if words > _MOST_WORDS or 2 * _room(_TILES[0]) * staged > host.target.shared_bytes:
        return False
    if "vectorized" in job.wishes and job.wishes["vectorized"].setting not in _WIDTHS:
        return False
    tiles = [128, 64] if words == 1 and staged <= 12 else [64]
    rows, columns, rounds = axes.size(operands.row), axes.size(axes.column), host.size(folds.extent)
    if wish := job.wish("tiled", [tile for tile in _TILES if tile <= tiles[0]]):
        tiles, suits = [wish], h.call("lt", 0, rounds)
    else:
        busy = h.call("or", h.call("le", rounds, _LONG_FOLD), h.call("le", _FEW_TILES, _blocks(axes, operands.row, 64)))
        suits = h.every(*(h.call("le", _NARROWEST, size) for size in (rows, columns)), h.call("lt", 0, rounds), busy)
    host.either(suits, _Product(axes, code, folds, operands, tiles).write, otherwise)
    return True


def _room(tile: int) -> int:
    return _AREA // tile * (tile + _PAD)


def _blocks(axes: Axes, row: Node, tile: int) -> h.Expr:
    return h.product(axes.bands(row, tile), h.ceil_div(axes.size(axes.column), tile))


class _Product:
    """A thread's results are runs of up to four rows and columns, so that it reads its operands 16 bytes at a time."""

    def __init__(self, axes: Axes, code: Sequential, folds: Folds, operands: Operands, tiles: Sequence[int]) -> None:
        self.axes, self.code, self.k, self.folds, self.tiles = axes, code, code.k, folds, tiles
        self.row, self.column = operands.row, axes.column
        self.operands = {self.row: operands.of_rows, self.column: operands.of_columns}
        self.run, self.room = min(4, tiles[-1] // _SIDE), _room(tiles[-1])
        k = self.k
        self.tile = k.constant("TILE") if len(tiles) > 1 else k.const(tiles[0])
        self.depth, self.each, self.stride = (
            (k.const(_AREA // tiles[0]), k.const(tiles[0] // _SIDE), k.const(tiles[0] + _PAD))
            if len(tiles) == 1
            else (
                k.prim("quotient", _AREA, self.tile, name="depth"),
                k.prim("quotient", self.tile, _SIDE, name="each"),
                k.add(self.tile, _PAD, name="stride"),
            )
        )
        thread = k.place("thread_index")
        self.own = {
            self.row: k.mul(k.prim("quotient", thread, _SIDE), self.run, name="own_row"),
            self.column: k.mul(k.prim("remainder", thread, _SIDE), self.run, name="own_column"),
        }
        self.names = {part: name_of(axes.host, part) for parts in self.operands.values() for part in parts}
        self.shared = {
            part: k.shared(part.dtype.working, 2 * self.room, f"{name}_tile") for part, name in self.names.items()
        }
        # Zeros past the end of the fold then add nothing, so every step can be a whole one.
        self.pads = all(node.attr == "add" and node.op == "reduce" for node in folds.nodes) and all(
            map(self._is_plain_product, folds.elements)
        )

    def _is_plain_product(self, element: Node) -> bool:
        return element.op == "mul" and all(arg in self.shared for arg in element.args)

    def write(self) -> None:
        axes, code, k, folds, job = self.axes, self.code, self.k, self.folds, self.axes.job
        axes.host.log.fired(_PRODUCT, job.origins)
        width = job.wish("vectorized", [each for each in _WIDTHS if each <= self.run]) or self.run
        k.narrowing.extent_fits(folds.extent)
        with axes.tile(code, self.row, self.tile, self.tile) as (top, left):
            self.corner = {self.row: top, self.column: left}
            totals = folds.locals(k.mul(self.each, self.each))
            with k.loop("at", 0, k.mul(self.each, self.each), unroll="full") as at:
                folds.store(totals, at, folds.neutral())
            self._fold(totals, {var: self._stager(var, width) for var in self.operands})
            self._finish(totals, width)
        busy = h.call("le", axes.host.target.resident_blocks // 8, _blocks(axes, self.row, self.tiles[0]))
        shapes = [
            Shape(
                [_blocks(axes, self.row, tile)],
                [THREADS],
                THREADS,
                {"TILE": tile, "WIDTH": each},
                1 if tile == self.tiles[-1] else busy,
                f"_{tile}" if len(self.tiles) > 1 else "",
            )
            for tile in self.tiles
            for each in widths(width)
        ]
        side = "TILE" if len(self.tiles) > 1 else self.tiles[0]
        k.launch(f"Computes {job.targets}: {side} by {side} for each block, from tiles in shared memory.", shapes)

    def _stager(self, var: Node, width: int) -> Stager:
        host, operands = self.axes.host, self.operands[var]
        sides = [Side(var, self.tile), Side(self.folds.var, self.depth)]
        along, across = sorted(sides, key=lambda side: -contiguous_loads(host, operands, side.var))
        return Stager(self.code, operands, along, across, width, THREADS, _STAGED)

    def _fold(self, totals: list[Value], stagers: Mapping[Node, Stager]) -> None:
        k, var = self.k, self.folds.var
        rounds = self.code.index(var.extent)

        def fetch(start: Value) -> None:
            for stager in stagers.values():
                stager.fetch({**self.corner, var: start})

        fetch(k.const(0, INDEX))
        with k.loop("start", 0, rounds, self.depth) as start:
            k.comment("The two halves of each tile take turns, so one barrier for each step is enough.")
            half = k.mul(k.prim("bit_and", k.prim("quotient", start, self.depth), 1), self.room, name="turn")
            for side, stager in stagers.items():
                stager.commit({**self.corner, var: start}, self._put(side, start, half))
            k.comment("The next tiles load while these are folded.")
            fetch(k.add(start, self.depth))
            k.do("barrier")
            unroll = self.axes.job.wish("unrolled", range(1, 65)) or ("full" if self.pads else 2)
            count = self.depth if self.pads else k.prim("min", k.prim("sub", rounds, start), self.depth, name="count")
            with k.loop("k", 0, count, unroll=unroll) as step, self.code.scope({var: k.add(start, step)}):
                self._step(totals, k.add(half, k.mul(step, self.stride)))

    def _put(self, side: Node, start: Value, half: Value) -> Put:
        k, var = self.k, self.folds.var

        def put(strip: Mapping[Node, Value], place: Mapping[Node, Value], values: list[Value]) -> None:
            for part, value in zip(self.operands[side], values):
                if self.pads:
                    inside = k.prim("lt", k.add(start, strip[var]), self.code.index(var.extent))
                    value = k.prim("select", inside, value, k.const(0, part.dtype.working))
                k.store(self.shared[part], k.add(half, k.mul(place[var], self.stride), place[side]), value)

        return put

    def _step(self, totals: list[Value], line: Value) -> None:
        """Folds one round into each of the thread's results."""
        code, k = self.code, self.k
        held = {part: k.local(part.dtype.working, self.each, f"{name}_part") for part, name in self.names.items()}
        with k.loop("at", 0, self.each, self.run, unroll="full") as at:
            for var, parts in self.operands.items():
                for part in parts:
                    offset = k.add(line, k.mul(at, _SIDE), self.own[var])
                    k.do("load_pack", held[part], at, self.shared[part], offset, self.run)
        with k.loop("r", 0, self.each, unroll="full") as r, k.loop("c", 0, self.each, unroll="full") as c:
            bindings = {}
            for var, at in ((self.row, r), (self.column, c)):
                bindings[var] = k.prim("min", self._index(var, at), k.prim("sub", code.index(var.extent), 1))
                bindings |= {part: k.load(held[part], at) for part in self.operands[var]}
            with code.scope(bindings):
                self.folds.accumulate(totals, self.folds.element(), k.add(k.mul(r, self.each), c))

    def _index(self, var: Node, at: Operand, name: str = "") -> Value:
        """The row or column of the thread's result number `at` along that axis."""
        k = self.k
        if self.tiles[0] <= self.run * _SIDE:
            return k.add(self.corner[var], self.own[var], at, name=name)
        runs = k.mul(k.prim("quotient", at, self.run), self.run * _SIDE)
        return k.add(self.corner[var], self.own[var], runs, k.prim("remainder", at, self.run), name=name)

    def _finish(self, totals: list[Value], width: int) -> None:
        code, k, folds = self.code, self.k, self.folds
        output = Output(code, self.axes, self.axes.elements, width, folds.nodes)
        with k.loop("r", 0, self.each, unroll="full") as r:
            row = self._index(self.row, r, "row")
            k.leave_if(k.prim("ge", row, code.index(self.row.extent)))
            with code.scope({self.row: row}), k.loop("c", 0, self.each, output.strip.lanes_count, unroll="full") as c:
                first = self._index(self.column, c, "column")
                with code.when(k.prim("lt", first, code.index(self.column.extent))):
                    output.write(first, lambda v: folds.define(folds.load(totals, k.add(k.mul(r, self.each), c, v))))
