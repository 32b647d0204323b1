"""Which tiles of keys some masks rule out for a tile of rows, and which they leave whole."""

from functools import partial, reduce
from typing import NamedTuple

from ikun.lowering.analysis.masks import Bounds, Mask, TileBounds
from ikun.lowering.kernel.ir import INDEX, Region, Value
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.trace import Rule
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import BOOL

_SKIPPED = Rule("skip masked tiles", "A tile is computed only if this holds of its first and last rows and keys.")


class Side(NamedTuple):
    """An axis of a tile."""

    var: Node
    length: Value
    is_whole: bool  # tiles are known to cover the axis exactly


class TileMasks:
    def __init__(self, masks: list[Mask], code: ScalarCodegen, rows: Side, keys: Side) -> None:
        host = code.host
        self.code, self.k, self.rows, self.keys = code, code.k, rows, keys
        self._ends = {
            side.var: Bounds(host.b.var(side.var.extent), host.b.var(side.var.extent)) for side in (rows, keys)
        }
        for (first, last), name in zip(self._ends.values(), ("row", "key")):
            first.label, last.label = f"first_{name}", f"last_{name}"
        bounds = TileBounds(host.b, host.placement, self._ends)
        self.settled = [mask for mask in masks if bounds.kept([mask]).low is not host.b.false]
        """Those that can be known to hold all over a tile."""
        self._may_count, self._surely_counts = bounds.kept(masks).high, bounds.kept(self.settled).low
        self.skips = self._may_count is not host.b.true
        if self.skips:
            origins = frozenset[str]().union(*(mask.condition.origins for mask in masks))
            host.log.fired(_SKIPPED, origins, masks[0].condition, self._may_count)

    def place(self, top: Value) -> None:
        """Gives the first row."""
        self._top = top

    def known(self) -> dict[Node, Value]:
        """What the settled masks' conditions are inside them."""
        return {mask.condition: self.k.const(mask.keeps, BOOL) for mask in self.settled}

    def next_tile(self, start: Value, stop: Value, name: str) -> Value:
        """A variable with the first key of the first tile from `start` on that is not ruled out."""
        k = self.k
        position = k.variable(k.cast(start, INDEX), name)
        if self.skips:
            with k.inside(Region()) as test:
                is_ruled_out = k.prim("not", self._of_tile(self._may_count, k.load(position)))
                test.yields = [k.prim("and", k.prim("lt", k.load(position), stop), is_ruled_out)]
            with k.inside(Region()) as body:
                k.store(position, None, k.add(k.load(position), self.keys.length))
            k.repeat(test, body)
        return position

    def is_inside(self, start: Value, stop: Value) -> Value | None:
        """Whether the tile from `start` has all its keys, and the settled masks hold. None if that is always so."""
        k, tests = self.k, [self._of_tile(self._surely_counts, start)] if self.settled else []
        tests += [] if self.keys.is_whole else [k.prim("le", k.add(start, self.keys.length), stop)]
        if not tests:
            return None
        holds = reduce(partial(k.prim, "and"), tests)
        holds.name = "is_inside"
        return holds

    def _of_tile(self, bound: Node, start: Value) -> Value:
        code, k, ends = self.code, self.k, dict[Node, Value]()
        for side, first in ((self.rows, self._top), (self.keys, start)):
            stop = k.add(first, side.length)
            stop = stop if side.is_whole else k.prim("min", stop, code.index(side.var.extent))
            ends |= zip(self._ends[side.var], (first, k.prim("sub", stop, 1)))
        with code.scope(ends):
            return code.value(bound)
