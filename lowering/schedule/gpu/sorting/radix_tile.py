"""One pass of a radix sort over a block's tile: a stable sort by one digit, into shared memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ikun.lowering.kernel.builder import Operand, scalar_of
from ikun.lowering.kernel.ir import SMALL, Value
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.schedule.codegen.sort_keys import DIGIT_BITS, DIGITS
from ikun.lowering.schedule.gpu.sorting.rows import SortKernel
from ikun.lowering.target import WARP
from ikun.model.ir.scalars import U32

THREADS = DIGITS  # so that each thread looks after one digit
_WARPS = THREADS // WARP
_MOST_WORDS = 32  # of a thread's registers, for its elements

Entry = list[Value]
"""A value and, if the maps need it, the position that it came from."""


def most_items(kernel: SortKernel) -> int:
    """The elements for each thread that registers and shared memory allow."""
    sizes = [kernel.keys.stored.bytes, *[U32.bytes] * kernel.rows.takes_positions]
    room = kernel.host.target.shared_bytes - (_WARPS + 3) * DIGITS * 4
    words = sum(max(size // 4, 1) for size in sizes)
    return next(n for n in (16, 8, 4) if n * THREADS * sum(sizes) <= room and n * words <= _MOST_WORDS)


def sum_before(k: KernelWriter, own: Value, name: str) -> Value:
    """The sum of `own` over the threads before this one. All must reach this together."""
    dtype, thread = scalar_of(own), k.place("thread_index")
    lane, warp = k.prim("remainder", thread, WARP, name="lane"), k.prim("quotient", thread, WARP, name="warp")
    running, by_warp = k.variable(own, name), k.shared(dtype, _WARPS, f"{name}_by_warp")
    with k.doubling("step", WARP) as step:
        earlier = k.make("shuffle_up", dtype, k.load(running), step, name="earlier")
        with k.when(k.prim("ge", lane, step)):
            k.store(running, None, k.prim("add", k.load(running), earlier))
    with k.when(k.prim("eq", lane, WARP - 1)):
        k.store(by_warp, warp, k.load(running))
    k.do("barrier")
    with k.loop("w", 0, warp) as other:
        k.store(running, None, k.prim("add", k.load(running), k.load(by_warp, other)))
    return k.prim("sub", k.load(running), own, name=f"{name}_before")


class RadixTile:
    """A warp holds a run of the tile in registers, ITEMS for each lane, with neighbours in neighbouring lanes."""

    def __init__(self, kernel: SortKernel, items: Operand) -> None:
        self._kernel, self._items = kernel, items
        self._k = k = kernel.k
        types = {"values": kernel.keys.stored, **({"positions": U32} if kernel.rows.takes_positions else {})}
        self._held = [k.local(dtype.working, items, name) for name, dtype in types.items()]
        self._sorted = [k.shared(dtype, THREADS * most_items(kernel), f"sorted_{n}") for n, dtype in types.items()]
        self._counts = k.shared(SMALL, _WARPS * DIGITS, "counts")
        self._lane = k.prim("remainder", kernel.thread, WARP, name="lane")
        self._warp = k.prim("quotient", kernel.thread, WARP, name="warp")

    @contextmanager
    def _each_item(self) -> Iterator[tuple[Value, Value]]:
        k = self._k
        with k.loop("item", 0, self._items, unroll="full") as item:
            yield item, k.add(k.mul(k.add(k.mul(self._warp, self._items), item), WARP), self._lane, name="slot")

    def load(self, count: Value, entry: Callable[[Value], Entry]) -> None:
        """Fills the registers with the tile's first `count` entries."""
        k = self._k
        with self._each_item() as (item, slot):
            k.store(self._held[0], item, k.const(0, self._kernel.keys.stored.working))
            with self._kernel.code.when(k.prim("lt", slot, count)):
                for array, value in zip(self._held, entry(slot)):
                    k.store(array, item, value)

    def entry(self, slot: Value) -> Entry:
        """Once the tile is sorted: what is in that slot."""
        return [self._k.load(array, slot) for array in self._sorted]

    def sort(self, count: Value, shift: Value, counted: Callable[[Value, Value], None] | None = None) -> None:
        """`counted` is told how many have this thread's digit, and the slot at which they will start."""
        k, thread, counts = self._k, self._kernel.thread, self._counts
        places = k.local(SMALL, self._items, "places")
        digits = self._rank_in_warp(count, shift, places)
        k.do("barrier")
        k.comment("Each thread turns its digit's counts into the slot at which each warp's elements start.")
        total = k.variable(k.const(0), "total")
        with k.loop("w", 0, _WARPS, unroll="full") as warp:
            k.store(total, None, k.add(k.load(total), k.load(counts, k.add(k.mul(warp, DIGITS), thread))))
        start = k.variable(sum_before(k, k.load(total), "in_tile"), "start")
        if counted:
            counted(k.load(total), k.load(start))
        with k.loop("w", 0, _WARPS, unroll="full") as warp:
            own = k.load(counts, at := k.add(k.mul(warp, DIGITS), thread), name="own")
            k.store(counts, at, k.load(start))
            k.store(start, None, k.add(k.load(start), own))
        k.do("barrier")
        with self._each_item() as (item, slot), k.when(k.prim("lt", slot, count)):
            place = k.add(k.load(counts, k.add(k.mul(self._warp, DIGITS), digits(item))), k.load(places, item))
            place.name = "place"
            for shared, held in zip(self._sorted, self._held):
                k.store(shared, place, k.load(held, item))
        k.do("barrier")

    def _rank_in_warp(self, count: Value, shift: Value, places: Value) -> Callable[[Value], Value]:
        """Sets `places` to how many of the warp's earlier elements have the same digit. Gives each item's digit."""
        k, counts, own = self._k, self._counts, self._k.mul(self._warp, DIGITS, name="own_counts")

        def digit_of(item: Value) -> Value:
            return self._kernel.keys.digit(k.load(self._held[0], item), shift)

        with k.loop("digit", self._lane, DIGITS, WARP, unroll="full") as digit:
            k.store(counts, k.add(own, digit), k.const(0))
        k.do("warp_barrier")
        one = k.const(1, U32)
        lower = k.prim("sub", k.prim("shl", one, k.cast(self._lane, U32)), one, name="lower_lanes")
        with self._each_item() as (item, slot):
            digit, is_inside = digit_of(item), k.prim("lt", slot, count, name="inside")
            k.comment("The lanes with the same digit, a bit at a time.")
            peers = k.variable(k.make("ballot", U32, is_inside), "peers")
            with k.doubling("bit", 1 << DIGIT_BITS) as bit:
                is_set = k.prim("ne", k.prim("bit_and", digit, bit), 0, name="is_set")
                votes = k.make("ballot", U32, is_set, name="votes")
                alike = k.prim("select", is_set, votes, k.prim("bit_not", votes))
                k.store(peers, None, k.prim("bit_and", k.load(peers), alike))
            earlier = k.load(counts, k.add(own, digit), name="earlier")
            ahead = k.cast(k.prim("popcount", k.prim("bit_and", k.load(peers), lower)), SMALL)
            ahead.name = "ahead"
            k.store(places, item, k.add(earlier, ahead))
            k.do("warp_barrier")
            with k.when(k.prim("and", is_inside, k.prim("eq", ahead, 0))):
                k.store(counts, k.add(own, digit), k.add(earlier, k.cast(k.prim("popcount", k.load(peers)), SMALL)))
            k.do("warp_barrier")
        return digit_of
