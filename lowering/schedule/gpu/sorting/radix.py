"""Radix sorts, from the lowest byte up: within a block if a row fits its tile, and else with two launches a byte."""

from collections.abc import Iterator
from contextlib import contextmanager

from ikun.lowering.kernel.ir import INDEX, SMALL, Value
from ikun.lowering.plan import Let, Require, Swap, While
from ikun.lowering.schedule.codegen.kernel_writer import Job, LaunchConfig
from ikun.lowering.schedule.codegen.sort_keys import DIGIT_BITS, DIGITS
from ikun.lowering.schedule.gpu.sorting.radix_tile import THREADS, Entry, RadixTile, most_items, sum_before
from ikun.lowering.schedule.gpu.sorting.rows import SortedRows, SortKernel
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Fault
from ikun.model.ir.scalars import U32

_IN_BLOCK = Rule("sort in a block", "A block radix sorts its row in registers and shared memory, so it is read once.")
_IN_PASSES = Rule("radix sort", "For each byte of the keys, blocks count the digits of their runs and then move them.")


def by_radix(job: Job, rows: SortedRows) -> None:
    kernel = SortKernel(job, rows, "_in_block")
    fits = h.call("le", job.host.size(kernel.var.extent), THREADS * most_items(kernel))
    job.host.either(fits, lambda: _in_block(kernel), lambda: _Passes(job, rows, kernel).plan())


def _in_block(kernel: SortKernel) -> None:
    job, host, rows, k, code = kernel.job, kernel.host, kernel.rows, kernel.k, kernel.code
    host.log.fired(_IN_BLOCK, job.origins)
    tile, length = RadixTile(kernel, k.constant("ITEMS")), k.cast(kernel.length, SMALL)
    with code.scope({rows.row: k.cast(k.place("block_index"), INDEX)}):
        tile.load(length, lambda slot: [kernel.value_at(slot), slot])
        with k.loop("shift", 0, kernel.keys.stored.bits, DIGIT_BITS, unroll=1) as shift:
            tile.sort(length, shift)
            tile.load(length, tile.entry)
        with k.loop("place", kernel.thread, k.cast(kernel.count, SMALL), THREADS) as place:
            kernel.write(place, *tile.entry(place))
    most, size = most_items(kernel), host.size(kernel.var.extent)
    fits = {
        items: 1 if items == most else h.call("le", size, THREADS * items) for items in (most // 4, most // 2, most)
    }
    shapes = [
        LaunchConfig([host.size(rows.row.extent)], [THREADS], THREADS, {"ITEMS": items}, when, f"_{THREADS * items}")
        for items, when in fits.items()
    ]
    k.launch(f"Computes {job.targets}: a block radix sorts a row, with ITEMS elements for each thread.", shapes)


class _Passes:
    """Each block has a run of one row. Blocks never wait for one another, so this serves Metal too."""

    def __init__(self, job: Job, rows: SortedRows, like: SortKernel) -> None:
        self.job, self.rows, self.host, host = job, rows, job.host, job.host
        self.items, self.bits = most_items(like), like.keys.stored.bits
        length, row_count, tile = host.size(like.var.extent), host.size(rows.row.extent), THREADS * self.items
        node = min(rows.sort.origins, default="")
        fault = Fault(node, f"'{node}': a GPU sorts rows of fewer than 2^32 elements")
        host.steps += [Require(h.call("le", length, U32.highest), fault)] * (
            not isinstance(length, int) or length >> 32
        )
        # Every block adds up the counts of all the blocks of its row, so those must stay few.
        most_parts = h.largest(h.call("floordiv", host.target.resident_blocks // 2, h.largest(row_count, 1)), 1)
        self.run = host.let("run", h.product(h.ceil_div(length, h.product(most_parts, tile)), tile))
        self.parts = host.let("parts", h.ceil_div(length, self.run))
        self.blocks, self.shift = h.product(row_count, self.parts), host.variable("shift")
        types = {"values": like.keys.stored, **({"positions": U32} if rows.takes_positions else {})}
        self.sources, self.targets = (
            [host.scratch(prefix + name, dtype, h.product(row_count, length)) for name, dtype in types.items()]
            for prefix in ("", "next_")
        )
        self.counts = host.scratch("digit_counts", U32, h.product(self.blocks, DIGITS))

    def plan(self) -> None:
        host, more = self.host, h.call("lt", self.shift, self.bits)
        host.log.fired(_IN_PASSES, self.job.origins)
        self._count(is_first=True)
        host.steps.append(Let(self.shift, 0))
        with host.aside() as body:
            self._move()
            body += [*map(Swap, self.sources, self.targets), Let(self.shift, h.call("add", self.shift, DIGIT_BITS))]
            host.either(more if self.bits > DIGIT_BITS else 0, lambda: self._count(is_first=False), lambda: None)
        host.steps.append(While((), more, tuple(body)))

    @contextmanager
    def _own_run(self, kernel: SortKernel) -> Iterator[tuple[Value, Value, Value]]:
        """Binds the block's row. Yields where that starts in the buffers, and the run's start and stop within it."""
        k, block = kernel.k, kernel.k.cast(kernel.k.place("block_index"), INDEX)
        k.narrowing.counts_to(h.product(self.blocks, DIGITS))
        parts, run = k.info(self.parts), k.info(self.run)
        row = k.prim("quotient", block, parts, name="row")
        start = k.mul(k.prim("remainder", block, parts), run, name="start")
        stop = k.prim("min", k.add(start, run), kernel.length, name="stop")
        with kernel.code.scope({self.rows.row: row}):
            yield k.mul(row, kernel.length, name="row_start"), start, stop

    def _count(self, is_first: bool) -> None:
        kernel = SortKernel(self.job, self.rows, "_keys" if is_first else "_count")
        k, thread, bins = kernel.k, kernel.thread, kernel.k.shared(U32, DIGITS, "bins")
        values = k.pointer(self.sources[0], write=is_first)
        k.store(bins, thread, k.const(0, U32))
        k.do("barrier")
        with (
            self._own_run(kernel) as (row_start, start, stop),
            k.loop("i", k.add(start, thread), stop, THREADS, unroll=8) as at,
        ):
            value = kernel.value_at(at) if is_first else k.load(values, k.add(row_start, at))
            if is_first:
                k.store(values, k.add(row_start, at), value)
            digit = kernel.keys.digit(value, 0 if is_first else k.cast(k.info(self.shift), SMALL))
            k.make("atomic", U32, bins, digit, k.const(1, U32), attr="add")
        k.do("barrier")
        own = k.add(k.mul(k.cast(k.place("block_index"), INDEX), DIGITS), thread)
        k.store(k.pointer(self.counts, write=True), own, k.load(bins, thread))
        k.filled |= {self.counts, self.sources[0]}
        what = "stores its run's values, and counts their lowest digits" if is_first else "counts the digits at `shift`"
        k.launch(f"A step to {self.job.targets}: each block {what}.", [LaunchConfig([self.blocks], [THREADS], THREADS)])

    def _first_place(self, kernel: SortKernel) -> Value:
        """Where in the row the block's first element with this thread's digit goes."""
        k, block, parts = kernel.k, kernel.k.cast(kernel.k.place("block_index"), INDEX), kernel.k.info(self.parts)
        total, earlier = (k.variable(k.const(0, INDEX), name) for name in ("in_row", "in_earlier_blocks"))
        first = k.prim("sub", block, k.prim("remainder", block, parts), name="first_block")
        with k.loop("other", first, k.add(first, parts), unroll=8) as other:
            count = k.cast(k.load(k.pointer(self.counts), k.add(k.mul(other, DIGITS), kernel.thread)), INDEX)
            count.name = "count"
            k.store(total, None, k.add(k.load(total), count))
            with k.when(k.prim("lt", other, block)):
                k.store(earlier, None, k.add(k.load(earlier), count))
        return k.add(sum_before(k, k.load(total), "lower_digits"), k.load(earlier))

    def _move(self) -> None:
        kernel = SortKernel(self.job, self.rows, "_move")
        k, code, shift, size = (
            kernel.k,
            kernel.code,
            kernel.k.cast(kernel.k.info(self.shift), SMALL),
            THREADS * self.items,
        )
        tile, bases = RadixTile(kernel, self.items), k.shared(INDEX, DIGITS, "bases")
        following = k.variable(self._first_place(kernel), "next_place")

        def counted(total: Value, start: Value) -> None:
            k.store(bases, kernel.thread, k.prim("sub", k.load(following), start))
            k.store(following, None, k.add(k.load(following), total))

        def entry(position: Value) -> Entry:
            value, *moved = (k.load(k.pointer(source), k.add(row_start, position)) for source in self.sources)
            return [value, *(k.prim("select", k.prim("eq", shift, 0), k.cast(position, U32), each) for each in moved)]

        def finish(place: Value, value: Value, position: Value | None = None) -> None:
            with code.when(kernel.is_kept(place)):
                kernel.write(place, value, position)

        def pass_on(place: Value, *entry: Value) -> None:
            for target, value in zip(self.targets, entry):
                k.store(k.pointer(target, write=True), k.add(row_start, place), value)

        with self._own_run(kernel) as (row_start, start, stop), k.loop("first", start, stop, size) as first:
            count = k.cast(k.prim("min", k.prim("sub", stop, first), size), SMALL)
            count.name = "count"
            tile.load(count, lambda slot: entry(k.add(first, slot)))
            tile.sort(count, shift, counted)
            k.comment("Neighbouring slots mostly have one digit, and so go to neighbouring places.")
            with k.loop("slot", kernel.thread, count, THREADS, unroll=4) as slot:
                found = tile.entry(slot)
                place = k.add(k.load(bases, kernel.keys.digit(found[0], shift)), slot, name="place")
                is_last = k.prim("eq", shift, self.bits - DIGIT_BITS) if self.bits > DIGIT_BITS else None
                code.either(is_last, lambda: finish(place, *found), lambda: pass_on(place, *found))
        k.filled.update(self.targets)
        comment = f"Each block moves its run by the digits at `shift`. The last pass computes {self.job.targets}."
        k.launch(comment, [LaunchConfig([self.blocks], [THREADS], THREADS)])
