"""The folds of a square of results, from operands that a block stages in shared memory a step at a time."""

from collections.abc import Mapping, Sequence

from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.nest import name_of
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.gpu.threads import THREADS
from ikun.lowering.schedule.gpu.tiles.grid import measure
from ikun.lowering.schedule.gpu.tiles.stager import Side, Stager, Tiles, contiguous_loads
from ikun.model.ir.node import Node

SIDE = 16  # threads along each side of a block
TILES, WIDTHS = (16, 32, 64, 128), (1, 2, 4)
_STAGED = 4  # elements of each operand that a thread stages for a step
_AREA = THREADS * _STAGED
_PAD = 4  # keeps rows 16-byte aligned, and puts transposed stores in different banks
_MOST_WORDS = 6  # that the folds of one result may carry


def _room(tile: int) -> int:
    return _AREA // tile * (tile + _PAD)


def tiles_for(folds: Folds, operands: Sequence[Node]) -> list[int]:
    """The sides of the squares that registers and shared memory allow, the largest first."""
    job = folds.k.job
    words = sum(max(part.dtype.bytes // 4, 1) for part in folds.parts)
    staged = sum(part.dtype.working.bytes for part in operands)
    if words > _MOST_WORDS or 2 * _room(TILES[0]) * staged > job.host.target.shared_bytes:
        return []
    return [128, 64] if words == 1 and staged <= 12 else [64]


class Square:
    """A thread's results are runs of up to four rows and columns, so that it reads its operands 16 bytes at a time."""

    def __init__(self, folds: Folds, operands: Mapping[Node, Sequence[Node]], tiles: Sequence[int]) -> None:
        """`operands` has those of the row's variable, then the column's. With several `tiles`, TILE is a constant."""
        self.code = code = folds.code
        self.k, self.folds, self.operands, self.tiles = code.k, folds, operands, tiles
        self.row, self.column = operands
        measure(code, [*operands, folds.var])
        self.corner: dict[Node, Value] = {}
        self.run, self.room = min(4, tiles[-1] // SIDE), _room(tiles[-1])
        k = self.k
        self.tile = k.constant("TILE") if len(tiles) > 1 else k.const(tiles[0])
        self.depth, self.each, self.stride = (
            (k.const(_AREA // tiles[0]), k.const(tiles[0] // SIDE), k.const(tiles[0] + _PAD))
            if len(tiles) == 1
            else (
                k.prim("quotient", _AREA, self.tile, name="depth"),
                k.prim("quotient", self.tile, SIDE, name="each"),
                k.add(self.tile, _PAD, name="stride"),
            )
        )
        self.width = k.job.hint("vectorized", [each for each in WIDTHS if each <= self.run]) or self.run
        thread = k.place("thread_index")
        self.own = {
            self.row: k.mul(k.prim("quotient", thread, SIDE), self.run, name="own_row"),
            self.column: k.mul(k.prim("remainder", thread, SIDE), self.run, name="own_column"),
        }
        self.names = {part: name_of(code.host, part) for parts in self.operands.values() for part in parts}
        self.shared = {
            part: k.shared(part.dtype.working, 2 * self.room, f"{name}_tile") for part, name in self.names.items()
        }
        # Zeros past the end of the fold then add nothing, so every step can be a whole one.
        self.pads = all(node.attr == "add" and node.op == "reduce" for node in folds.nodes) and all(
            map(self._is_plain_product, folds.elements)
        )

    def _is_plain_product(self, element: Node) -> bool:
        return element.op == "mul" and all(arg in self.shared for arg in element.args)

    def fold(self, top: Value, left: Value, split: bool = False) -> Values:
        """For each value that the folds carry, an array of the thread's results in the square at that corner.

        If `split`, the blocks along y each fold a run of the rounds.
        """
        k, folds = self.k, self.folds
        self.corner = {self.row: top, self.column: left}
        totals = folds.locals(k.mul(self.each, self.each))
        with k.loop("at", 0, k.mul(self.each, self.each), unroll="full") as at:
            folds.store(totals, at, folds.neutral())
        self._fold(totals, {var: self._stager(var) for var in self.operands}, split)
        return totals

    def define(self, totals: Values, row: Value, *column: Value) -> None:
        """Gives the folds the values of one of the thread's results."""
        self.folds.define(self.folds.load(totals, self.k.add(self.k.mul(row, self.each), *column)))

    def _stager(self, var: Node) -> Stager:
        host, operands = self.code.host, self.operands[var]
        sides = [Side(var, self.tile), Side(self.folds.var, self.depth)]
        along, across = sorted(sides, key=lambda side: -contiguous_loads(host, operands, side.var))
        return Stager(self.code, operands, along, across, self.width, THREADS, _STAGED)

    def _fold(self, totals: Values, stagers: Mapping[Node, Stager], split: bool) -> None:
        k, var = self.k, self.folds.var
        first, rounds = k.const(0, INDEX), self.code.index(var.extent)
        if split:
            run = k.mul(k.ceil_div(rounds, k.mul(k.place("grid_size", 1), self.depth)), self.depth, name="run")
            first = k.mul(k.place("block_index", 1), run, name="first")
            rounds = k.prim("min", k.add(first, run), rounds, name="stop")

        def fetch(start: Value, slot: Value) -> None:
            for stager in stagers.values():
                stager.fetch({**self.corner, var: start}, slot)

        with stagers[self.row].slots() as slot:
            fetch(first, slot)
        with k.loop("start", first, rounds, self.depth) as start:

            def in_fold(place: Mapping[Node, Value]) -> Value:
                return k.prim("lt", k.add(start, place[var]), rounds)

            k.comment("The two halves of each tile take turns, so one barrier for each step is enough.")
            half = k.mul(k.prim("bit_and", k.prim("quotient", start, self.depth), 1), self.room, name="turn")
            with stagers[self.row].slots() as slot:
                for side, stager in stagers.items():
                    pointers = [self.shared[part] for part in self.operands[side]]
                    tiles = Tiles(pointers, var, side, self.stride, half)
                    stager.commit({**self.corner, var: start}, slot, tiles, in_fold if self.pads else None)
                k.comment("The next tiles load while these are folded.")
                fetch(k.add(start, self.depth), slot)
            k.do("barrier")
            unroll = k.job.hint("unrolled", range(1, 65)) or ("full" if self.pads else 2)
            count = self.depth if self.pads else k.prim("min", k.prim("sub", rounds, start), self.depth, name="count")
            with k.loop("k", 0, count, unroll=unroll) as step, self.code.scope({var: k.add(start, step)}):
                self._step(totals, k.add(half, k.mul(step, self.stride)))

    def _step(self, totals: Values, line: Value) -> None:
        """Folds one round into each of the thread's results."""
        code, k = self.code, self.k
        held = {part: k.local(part.dtype.working, self.each, f"{name}_part") for part, name in self.names.items()}
        with k.loop("at", 0, self.each, self.run, unroll="full") as at:
            for var, parts in self.operands.items():
                for part in parts:
                    offset = k.add(line, k.mul(at, SIDE), self.own[var])
                    k.do("load_pack", held[part], at, self.shared[part], offset, self.run)
        with k.loop("r", 0, self.each, unroll="full") as r, k.loop("c", 0, self.each, unroll="full") as c:
            bindings = {}
            for var, at in ((self.row, r), (self.column, c)):
                bindings[var] = k.prim("min", self.index(var, at), k.prim("sub", code.index(var.extent), 1))
                bindings |= {part: k.load(held[part], at) for part in self.operands[var]}
            with code.scope(bindings):
                self.folds.accumulate(totals, self.folds.element(), k.add(k.mul(r, self.each), c))

    def index(self, var: Node, at: Operand, name: str = "") -> Value:
        """The row or column of the thread's result number `at` along that axis."""
        k = self.k
        if self.tiles[0] <= self.run * SIDE:
            return k.add(self.corner[var], self.own[var], at, name=name)
        runs = k.mul(k.prim("quotient", at, self.run), self.run * SIDE)
        return k.add(self.corner[var], self.own[var], runs, k.prim("remainder", at, self.run), name=name)
