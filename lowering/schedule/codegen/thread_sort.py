"""A sort within one thread: a row of a CPU task, or a short array of a GPU thread's own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ikun.lowering.analysis.forms import is_small_sort
from ikun.lowering.kernel.builder import KernelBuilder, Operand, Unroll
from ikun.lowering.kernel.ir import INDEX, SMALL, Region, Value
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen, View
from ikun.lowering.schedule.codegen.sort_keys import DIGIT_BITS, DIGITS, MOST_SELECTED, SortKeys, comes_before
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import BOOL, I64, Scalar

Memory = Callable[[Scalar, Sequence[Node], str], View]

_LONGEST_RANKED = 96  # past this, comparing every pair takes longer than the passes of a radix sort
_LONGEST_IN_LANES = 16  # unrolled on the CPU, so that neighbouring sorts are the lanes of a vector
_CHUNK = 64


def sort_in_thread(code: ScalarCodegen, sort: Node, memory: Memory, with_positions: bool) -> list[View]:
    """Gives the sorted values and, if asked, their positions."""
    return _Sort(code, sort, memory, with_positions).write()


class _Sort:
    def __init__(self, code: ScalarCodegen, sort: Node, memory: Memory, with_positions: bool) -> None:
        self.code, self.k, self.sort, self.memory = code, code.k, sort, memory
        self.var, self.kept, self.key = sort.args
        self.keys = SortKeys(code.k, sort)
        self.types = {"sorted": self.key.dtype.working, **({"order": I64} if with_positions else {})}
        self.k.narrowing.extent_fits(self.var.extent)
        self.length, self.count = code.index(self.var.extent), code.index(self.kept)

    def write(self) -> list[View]:
        code, k, extent, kept = self.code, self.k, self.var.extent, self.kept
        if is_small_sort(self.sort) and (code.host.target.gpu or extent.attr <= _LONGEST_IN_LANES):
            return self._in_registers()
        if kept is not extent and kept.op == "const" and kept.attr <= MOST_SELECTED:
            self._allocate([kept])
            self._select()
            return self.arrays
        self._allocate([code.host.b.const(2), extent])
        result = k.variable(k.const(0, INDEX), "sorted_half")
        known = k.number(self.length)

        def in_full() -> None:
            if known is not None and known > _LONGEST_RANKED:
                self._by_radix(result)
                return
            is_short = k.prim("le", self.length, _LONGEST_RANKED) if known is None else None
            code.either(is_short, self._by_rank, lambda: self._by_radix(result))

        if kept is extent or kept.op == "const":
            in_full()
        else:
            code.either(k.prim("le", self.count, MOST_SELECTED), self._select, in_full)
        return [array._replace(offset=k.add(array.offset, k.load(result))) for array in self.arrays]

    def _allocate(self, shape: Sequence[Node]) -> None:
        self.arrays = [self.memory(dtype, shape, name) for name, dtype in self.types.items()]

    def _load(self, at: Operand) -> list[Value]:
        return [self.k.load(array.pointer, self.k.add(array.offset, at)) for array in self.arrays]

    def _store(self, at: Operand, *entry: Value) -> None:
        for array, value in zip(self.arrays, entry):
            self.k.store(array.pointer, self.k.add(array.offset, at), value)

    @contextmanager
    def _values(self, first: Operand, count: Operand, unroll: Unroll = None) -> Iterator[tuple[Value, Value]]:
        """A loop over `count` elements from `first`. Yields its counter and the element."""
        with self.k.loop("i", 0, count, unroll=unroll) as i, self.code.scope({self.var: self.k.add(first, i)}):
            yield i, self.code.value(self.key)

    def _gathered(self, first: Operand, count: Operand, room: int, unroll: Unroll = None) -> tuple[Value, Value]:
        """Local arrays with those elements, and with their keys."""
        k = self.k
        values, keys = k.local(self.key.dtype.working, room, "values"), k.local(self.keys.word, room, "keys")
        with self._values(first, count, unroll) as (i, value):
            k.store(values, i, value)
            k.store(keys, i, self.keys.of(value))
        return values, keys

    def _in_registers(self) -> list[View]:
        k, length = self.k, max(self.var.extent.attr, 1)
        k.comment("An element's place is the number of those before it. No index depends on the data.")
        (values, keys), ranks = self._gathered(0, self.length, length, "full"), k.local(SMALL, length, "ranks")
        with k.loop("i", 0, self.length, unroll="full") as i:
            k.store(ranks, i, k.cast(i, SMALL))
        with k.loop("i", 1, self.length, unroll="full") as i, k.loop("j", 0, i, unroll="full") as j:
            swapped = k.cast(k.prim("lt", k.load(keys, i), k.load(keys, j)), SMALL)
            swapped.name = "swapped"
            k.store(ranks, i, k.prim("sub", k.load(ranks, i), swapped))
            k.store(ranks, j, k.add(k.load(ranks, j), swapped))
        self._allocate([self.var.extent])
        with k.loop("place", 0, self.length, unroll="full") as place:
            self._store(place, k.load(values, 0), k.const(0, I64))
            with k.loop("i", 1, self.length, unroll="full") as i:
                is_here, entry = k.prim("eq", k.load(ranks, i), place), (k.load(values, i), k.cast(i, I64))
                self._store(place, *(k.prim("select", is_here, *pair) for pair in zip(entry, self._load(place))))
        return self.arrays

    def _by_rank(self) -> None:
        k = self.k
        k.comment("An element's place is the number of those before it. Counting them has no branch, and vectorises.")
        length = k.cast(self.length, SMALL)
        (values, keys), ranks = self._gathered(0, length, _LONGEST_RANKED), k.local(SMALL, _LONGEST_RANKED, "ranks")
        with k.loop("i", length, _LONGEST_RANKED) as i:
            k.store(keys, i, self.keys.last)
        with k.loop("first", 0, length, _LONGEST_IN_LANES) as first:
            with k.loop("v", 0, _LONGEST_IN_LANES) as v:
                k.store(ranks, k.add(first, v), k.const(0))
            with k.loop("j", 0, length) as j, k.loop("v", 0, _LONGEST_IN_LANES) as v:
                i = k.add(first, v, name="i")
                ahead = comes_before(k, (k.load(keys, j), j), (k.load(keys, i), i))
                k.store(ranks, i, k.add(k.load(ranks, i), k.cast(ahead, SMALL)))
        with k.loop("i", 0, length) as i:
            self._store(k.load(ranks, i), k.load(values, i), i)

    def _by_radix(self, source: Value) -> None:
        """Each pass moves the elements from the half of the arrays at `source` to the other."""
        k, passes = self.k, self.keys.stored.bytes
        counts = k.local(INDEX, passes * DIGITS, "counts")
        k.comment("A radix sort, from the lowest byte up. One loop counts the digits of all passes.")
        with k.loop("digit", 0, passes * DIGITS) as digit:
            k.store(counts, digit, k.const(0, INDEX))
        with self._values(0, self.length) as (i, value):
            self._store(i, value, i)
        with k.loop("i", 0, self.length) as i, k.loop("byte", 0, passes, unroll="full") as byte:
            _take_next(k, counts, k.add(k.mul(byte, DIGITS), self._digit(self._load(i)[0], byte)))
        with k.loop("byte", 0, passes) as byte:
            own, start = k.mul(byte, DIGITS, name="own"), k.load(source, name="source")
            usual = k.load(counts, k.add(own, self._digit(self._load(start)[0], byte)))
            k.comment("A byte that is the same in all keys needs no pass.")
            with k.when(k.prim("lt", usual, self.length)):
                k.store(source, None, target := k.prim("sub", self.length, start, name="target"))
                end = k.variable(target, "end")
                with k.loop("digit", own, k.add(own, DIGITS)) as digit:
                    count = k.load(counts, digit, name="count")
                    k.store(counts, digit, k.load(end))
                    k.store(end, None, k.add(k.load(end), count))
                with k.loop("i", start, k.add(start, self.length)) as i:
                    entry = self._load(i)
                    self._store(_take_next(k, counts, k.add(own, self._digit(entry[0], byte))), *entry)

    def _digit(self, value: Value, byte: Value) -> Value:
        return self.keys.digit(value, self.k.mul(byte, DIGIT_BITS))

    def _select(self) -> None:
        k, word = self.k, self.keys.word
        k.comment("The first few are kept in order. Most chunks have nothing that beats the last of them.")
        best = k.local(word, max(int(k.number(self.count) or MOST_SELECTED), 1), "best")
        filled, bar = k.variable(k.const(0, INDEX), "filled"), k.variable(self.keys.last, "bar")

        def enters(key: Value) -> Value:
            return k.prim("or", k.prim("lt", key, k.load(bar)), k.prim("lt", k.load(filled), self.count))

        with k.when(k.prim("gt", self.count, 0)), k.loop("first", 0, self.length, _CHUNK) as first:
            count = k.cast(k.prim("min", k.prim("sub", self.length, first), _CHUNK), SMALL)
            count.name = "count"
            (values, keys), least = self._gathered(first, count, _CHUNK), k.variable(self.keys.last, "least")
            with k.loop("i", 0, count) as i:
                k.store(least, None, k.prim("min", k.load(least), k.load(keys, i)))
            with (
                k.when(enters(k.load(least))),
                k.loop("i", 0, count) as i,
                k.when(enters(key := k.load(keys, i, name="key"))),
            ):
                k.store(filled, None, k.prim("min", k.add(k.load(filled), 1), self.count))
                last = k.prim("sub", k.load(filled), 1, name="last")
                self._insert(best, last, key, k.load(values, i), k.add(first, i))
                k.store(bar, None, k.load(best, last))

    def _insert(self, best: Value, last: Value, key: Value, *entry: Value) -> None:
        k = self.k
        place = k.variable(last, "place")
        with k.inside(Region()) as test:
            with k.inside(Region()) as inside:
                inside.yields = [k.prim("lt", key, k.load(best, k.prim("sub", k.load(place), 1)))]
            test.yields = k.branch(k.prim("gt", k.load(place), 0), inside, Region(yields=[k.const(False, BOOL)]))
        with k.inside(Region()) as body:
            before = k.prim("sub", at := k.load(place), 1, name="before")
            k.store(best, at, k.load(best, before))
            self._store(at, *self._load(before))
            k.store(place, None, before)
        k.repeat(test, body)
        k.store(best, k.load(place), key)
        self._store(k.load(place), *entry)


def _take_next(k: KernelBuilder, counts: Value, at: Value) -> Value:
    """A count, which then goes up by one."""
    count = k.load(counts, at, name="place")
    k.store(counts, at, k.add(count, 1))
    return count
