"""A tile of a row's keys in the registers of a group of lanes, which takes the best of them out one at a time."""

from collections.abc import Callable

from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import SMALL, Value
from ikun.lowering.schedule.codegen.vector_access import Strip, choose_width
from ikun.lowering.schedule.gpu.sorting.rows import SortKernel
from ikun.model.ir.scalars import I32, U32


def strip_of(kernel: SortKernel) -> Strip:
    strip = Strip(kernel.code, kernel.var, [kernel.key])
    strip.widen(min(choose_width(kernel.job, [strip]), 8))
    return strip


class LaneKeys:
    """A lane has that many `items`, in runs of `width`. `_left` has a bit for each that is still there."""

    def __init__(self, kernel: SortKernel, lanes: Operand, items: int, width: Operand) -> None:
        k, last = kernel.k, kernel.keys.last
        self._kernel, self._k, self._lanes, self._items, self._width = kernel, k, lanes, items, width
        self._keys, self._left = k.local(kernel.keys.word, items, "keys"), k.variable(k.const(0, U32), "left")
        self._own, self._item = k.variable(last, "own_key"), k.variable(k.const(0), "own_item")
        with k.loop("item", 0, items, unroll="full") as item:
            k.store(self._keys, item, last)

    def offset(self, item: Value) -> Value:
        """Where in the tile that item is."""
        k = self._k
        run, within = k.prim("quotient", item, self._width), k.prim("remainder", item, self._width)
        return k.add(k.mul(k.add(k.mul(run, self._lanes), self._kernel.thread), self._width), within)

    def read(self, strip: Strip, start: Value, stop: Value) -> None:
        k, kernel, width = self._k, self._kernel, self._width
        packs = strip.declare(k.prim("quotient", self._items, width))
        with k.loop("item", 0, self._items, width, unroll="full") as item:
            strip.fetch(first := k.add(start, self.offset(item), name="i"), packs, item, k.prim("sub", stop, first))
        with (
            k.loop("item", 0, self._items, width, unroll="full") as item,
            strip.lanes(k.add(start, self.offset(item), name="i"), packs, item, checked=True) as place,
        ):
            self._keep(place, kernel.keys.of(kernel.code.value(kernel.key)))

    def gather(self, key_at: Callable[[Value], Value], start: Value, stop: Value) -> None:
        k = self._k
        with (
            k.loop("item", 0, self._items, unroll="full") as item,
            k.when(k.prim("lt", at := k.add(start, self.offset(item), name="i"), stop)),
        ):
            self._keep(item, key_at(at))

    def _keep(self, item: Value, key: Value) -> None:
        self._k.store(self._keys, item, key)
        self._k.store(self._left, None, self._k.prim("bit_or", self._k.load(self._left), self._bit(item)))

    def _bit(self, item: Value) -> Value:
        return self._k.prim("shl", self._k.const(1, U32), self._k.cast(item, U32))

    def has_any(self) -> Value:
        return self._k.prim("ne", self._k.load(self._left), self._k.const(0, U32))

    def own_best(self) -> Value:
        """Finds the first of the lane's least keys."""
        k = self._k
        k.store(self._own, None, self._kernel.keys.last)
        with k.loop("back", 0, self._items, unroll="full") as back:
            item = k.prim("sub", self._items - 1, back, name="item")
            is_left = k.prim("ne", k.prim("bit_and", k.load(self._left), self._bit(item)), k.const(0, U32))
            with k.when(k.prim("and", is_left, k.prim("le", k.load(self._keys, item), k.load(self._own)))):
                k.store(self._own, None, k.load(self._keys, item))
                k.store(self._item, None, item)
        return k.load(self._own)

    def take(self) -> tuple[Value, Value]:
        """After `own_best`: takes out the best of all the lanes, and gives its key and its offset."""
        k, own = self._k, self._k.load(self._own)
        key = k.make("fold_lanes", self._kernel.keys.word, own, self._lanes, attr="min", name="key")
        is_best = k.prim("and", self.has_any(), k.prim("eq", own, key))
        mine = k.cast(k.prim("select", is_best, self.offset(k.load(self._item)), k.mul(self._lanes, self._items)), I32)
        winner = k.make("fold_lanes", I32, mine, self._lanes, attr="min", name="winner")
        with k.when(k.prim("eq", mine, winner)):
            k.store(self._left, None, k.prim("bit_xor", k.load(self._left), self._bit(k.load(self._item))))
        return key, k.cast(winner, SMALL)
