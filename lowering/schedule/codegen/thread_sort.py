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
_CHUNK, _LANES = 64, 8
_MOST_ROUNDS, _LONGEST_IN_ROUNDS = 16, 512  # a top-k this small reads its keys once for each result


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
        self.on_cpu = not code.host.target.gpu
        self.simd = f"simd {_LANES} x1" if self.on_cpu else None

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

        def by_radix() -> None:
            self._by_radix(result, self._candidates() if self.on_cpu and kept is not extent else self._all())

        def in_full() -> None:
            if known is not None and known > _LONGEST_RANKED:
                by_radix()
                return
            code.either(k.prim("le", self.length, _LONGEST_RANKED) if known is None else None, self._by_rank, by_radix)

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
        padded = self._padded(keys, length)
        with k.loop("i", 0, padded) as i:
            k.store(ranks, i, k.const(0))
        with k.loop("j", 0, length) as j:
            other = k.load(keys, j, name="other")
            with k.loop("i", 0, padded, unroll=self.simd) as i:
                ahead = comes_before(k, (other, j), (k.load(keys, i), i))
                k.store(ranks, i, k.add(k.load(ranks, i), k.cast(ahead, SMALL)))
        with k.loop("i", 0, length) as i:
            self._store(k.load(ranks, i), k.load(values, i), i)

    def _padded(self, keys: Value, length: Value) -> Value:
        """Fills the keys up to whole vectors with ones that come last, and gives that length."""
        k = self.k
        padded = k.prim("bit_and", k.add(length, _LANES - 1), -_LANES, name="padded")
        with k.loop("i", length, padded) as i:
            k.store(keys, i, self.keys.last)
        return padded

    def _all(self) -> Value:
        """Puts the elements in the first half of the arrays, and gives their number."""
        with self._values(0, self.length) as (i, value):
            self._store(i, value, i)
        return self.length

    def _candidates(self) -> Value:
        """As `_all`, but without most of those that cannot be among the first `count`."""
        k, word, values = self.k, self.keys.word, self.arrays[0]
        keys = self.memory(word, [self.code.host.b.const(2), self.var.extent], "keys")
        k.comment("The row is dealt into groups. If k groups have a key at or below a bar, so have the first k keys.")
        groups = k.prim("min", k.add(k.mul(self.count, 2), _CHUNK), self.length, name="groups")

        def least(group: Value) -> Value:
            return k.add(keys.offset, self.length, group)

        with k.loop("group", 0, groups) as group:
            k.store(keys.pointer, least(group), self.keys.last)
        with (
            k.loop("first", 0, self.length, groups) as first,
            self._values(first, k.prim("min", k.prim("sub", self.length, first), groups)) as (group, value),
        ):
            k.store(values.pointer, k.add(values.offset, first, group), value)
            k.store(keys.pointer, k.add(keys.offset, first, group), key := self.keys.of(value))
            k.store(keys.pointer, least(group), k.prim("min", k.load(keys.pointer, least(group)), key))
        bar, kept = k.variable(k.const(0, word), "bar"), k.variable(k.const(0, INDEX), "kept")
        with k.loop("bit", 0, self.keys.stored.bits) as bit:
            shift = k.cast(k.prim("sub", self.keys.stored.bits - 1, bit), word)
            trial = k.prim("bit_or", k.load(bar), k.prim("shl", k.const(1, word), shift), name="trial")
            below = k.variable(k.const(0, INDEX), "below")
            with k.loop("group", 0, groups) as group:
                is_below = k.prim("lt", k.load(keys.pointer, least(group)), trial)
                k.store(below, None, k.add(k.load(below), k.cast(is_below, INDEX)))
            k.store(bar, None, k.prim("select", k.prim("lt", k.load(below), self.count), trial, k.load(bar)))
        with k.loop("i", 0, self.length) as i:
            self._store(k.load(kept), self._load(i)[0], i)
            passes = k.prim("le", k.load(keys.pointer, k.add(keys.offset, i)), k.load(bar))
            k.store(kept, None, k.add(k.load(kept), k.cast(passes, INDEX)))
        return k.load(kept, name="candidates")

    def _by_radix(self, source: Value, length: Value) -> None:
        """Each pass moves that many elements from the half of the arrays at `source` to the other."""
        k, passes = self.k, self.keys.stored.bytes
        counts = k.local(INDEX, passes * DIGITS, "counts")
        k.comment("A radix sort, from the lowest byte up. One loop counts the digits of all passes.")
        with k.loop("digit", 0, passes * DIGITS) as digit:
            k.store(counts, digit, k.const(0, INDEX))
        with k.loop("i", 0, length) as i, k.loop("byte", 0, passes, unroll="full") as byte:
            _take_next(k, counts, k.add(k.mul(byte, DIGITS), self._digit(self._load(i)[0], byte)))
        with k.loop("byte", 0, passes) as byte:
            own, start = k.mul(byte, DIGITS, name="own"), k.load(source, name="source")
            usual = k.load(counts, k.add(own, self._digit(self._load(start)[0], byte)))
            k.comment("A byte that is the same in all keys needs no pass.")
            with k.when(k.prim("lt", usual, length)):
                k.store(source, None, target := k.prim("sub", self.length, start, name="target"))
                end = k.variable(target, "end")
                with k.loop("digit", own, k.add(own, DIGITS)) as digit:
                    count = k.load(counts, digit, name="count")
                    k.store(counts, digit, k.load(end))
                    k.store(end, None, k.add(k.load(end), count))
                with k.loop("i", start, k.add(start, length)) as i:
                    entry = self._load(i)
                    self._store(_take_next(k, counts, k.add(own, self._digit(entry[0], byte))), *entry)

    def _digit(self, value: Value, byte: Value) -> Value:
        return self.keys.digit(value, self.k.mul(byte, DIGIT_BITS))

    def _select(self) -> None:
        k, count, length = self.k, self.k.number(self.count), self.k.number(self.length)
        if not self.on_cpu or count is None or count > _MOST_ROUNDS or (length or 0) > _LONGEST_IN_ROUNDS:
            self._by_insertion()
        else:
            is_short = k.prim("le", self.length, _LONGEST_IN_ROUNDS) if length is None else None
            self.code.either(is_short, self._in_rounds, self._by_insertion)

    def _in_rounds(self) -> None:
        k, length = self.k, self.k.cast(self.length, SMALL)
        k.comment("Each round finds the least key, and takes its first element that is left. Both loops vectorise.")
        values, keys = self._gathered(0, length, _LONGEST_IN_ROUNDS)
        places, padded = k.local(SMALL, _LONGEST_IN_ROUNDS, "places"), self._padded(keys, length)
        with k.loop("i", 0, padded) as i:
            k.store(places, i, i)
        with k.loop("round", 0, k.prim("min", self.count, self.length)) as round:
            least, first = k.variable(self.keys.last, "least"), k.variable(k.const(_LONGEST_IN_ROUNDS), "first")
            with k.loop("i", 0, padded, unroll=self.simd) as i:
                k.store(least, None, k.prim("min", k.load(least), k.load(keys, i)))
            with k.loop("i", 0, padded, unroll=self.simd) as i:
                is_least = k.prim("eq", k.load(keys, i), k.load(least))
                place = k.prim("select", is_least, k.load(places, i), k.const(_LONGEST_IN_ROUNDS))
                k.store(first, None, k.prim("min", k.load(first), place))
            self._store(round, k.load(values, taken := k.load(first, name="taken")), taken)
            k.store(keys, taken, self.keys.last)
            k.store(places, taken, k.const(_LONGEST_IN_ROUNDS))

    def _by_insertion(self) -> None:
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
