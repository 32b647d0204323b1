"""A warp's part of a scan: CHUNKS vectors for each lane, laid side by side so that its accesses are adjacent."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.scans import Scan
from ikun.lowering.schedule.codegen.kernel_writer import Job, KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.register_cache import RegisterCache, worth_keeping
from ikun.lowering.schedule.codegen.spans import WIDTHS
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.codegen.vector_access import Packs, Sink, Strip, natural_width
from ikun.lowering.schedule.gpu.threads import THREADS, widths
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Loop, Node

WARPS = THREADS // WARP
_REGISTERS = 64  # of a thread, for its elements


def vectors_of(job: Job, scan: Scan, by_group: bool) -> tuple[int, int]:
    """How wide a thread's vectors are, and how many it takes."""
    host, renamed = job.host, job.host.rebound(scan.node, scan.var)
    taken = list(renamed.args[2:] if renamed.op == "prefix" else Loop.of(renamed).elements)
    writes = () if scan.keep or scan.folds else job.writes
    width = job.asked("vectorized", WIDTHS) or natural_width(host, [(scan.var, taken)], writes)
    values = len(
        worth_keeping(host.placement, scan.var, taken, [*([scan.keep] if scan.keep else taken), *scan.elements], ())
    )
    return width, max(1, min(2 if by_group else 32 // width, _REGISTERS // (width * max(values, 1))))


def _sees_zeros(strip: Strip) -> bool:
    return strip.has_only_vectors and strip.reads_only_packs


class Tile:
    """One warp's run of elements."""

    def __init__(self, job: Job, scan: Scan, suffix: str = "", writes: bool = True, by_group: bool = False) -> None:
        """`by_group`: the threads along x take the place of the warp, and may be fewer."""
        self.job, self.scan, self.k = job, scan, KernelWriter(job, suffix)
        self.code = code = ThreadCodegen(self.k, [scan.node, *scan.elements, *scan.folds])
        self.folds = Folds(code, [scan.node], scan.var, by_position=True)
        later = [scan.keep] if scan.keep else self.folds.elements
        self._later = [*later, *scan.elements] if writes else []
        self.width, self.chunks = vectors_of(job, scan, by_group)
        job.hint("vectorized", WIDTHS)
        self._strip = self._strip_of(self.folds.elements)
        if scan.rows:
            self.k.narrowing.extent_fits(scan.rows.var.extent)
        self.k.narrowing.extent_fits(scan.var.extent)
        self.count = code.index(scan.var.extent)
        thread = self.k.place("thread_index")
        self.lane = thread if by_group else self.k.prim("remainder", thread, WARP, name="lane")
        self.warp = self.k.prim("quotient", thread, WARP, name="warp")
        self.lanes = self.k.place("block_size") if by_group else self.k.const(WARP)
        self._last_lane = self.k.const(WARP - 1)
        if by_group:
            end = self.k.mul(self.k.add(self.k.place("thread_index", 1), 1), self.lanes)
            self._last_lane = self.k.prim("remainder", self.k.prim("sub", end, 1), WARP, name="last_lane")
        self.length = WARP * self.chunks * self.width
        if scan.folds:
            self.outer = Folds(code, scan.folds, scan.var)
            self.results = self.outer.variables()

    def _strip_of(self, roots: Sequence[Node], given: Sequence[Node] = ()) -> Strip:
        strip, is_whole = Strip(self.code, self.scan.var, roots, given), bool(self.scan.rows) or self.scan.is_mirrored
        strip.widen(self.width, dense=is_whole)
        if is_whole:
            strip.require_whole()
        return strip

    def _fetch(self, strip: Strip, first: Value, packs: Packs, slot: Operand = 0) -> None:
        """Plain vectors are filled with zeros past the end. Other spans are not read there."""
        left = self.k.prim("sub", self.count, first, name="left")
        with self.code.when(None if strip.has_only_vectors else self.k.prim("gt", left, 0)):
            strip.fetch(first, packs, slot, left if strip.has_only_vectors else None)

    def shapes(self, blocks: h.Expr, block: Sequence[h.Expr] = (THREADS,)) -> list[LaunchConfig]:
        elements = self.chunks * self.width
        return [
            LaunchConfig([blocks], block, THREADS, {"WIDTH": w, "CHUNKS": elements // w}) for w in widths(self.width)
        ]

    @contextmanager
    def _chunks(self, start: Value) -> Iterator[tuple[Value, Value, Value]]:
        k, width = self.k, self._strip.lanes_count
        with k.loop("chunk", 0, k.constant("CHUNKS"), unroll="full") as chunk, self.code.scope():
            yield (
                chunk,
                k.add(start, k.mul(k.add(k.mul(chunk, self.lanes), self.lane), width), name="i"),
                k.mul(chunk, width),
            )

    def read(self, start: Value) -> Values:
        """Scans the run from `start`, and gives the variables that hold its total."""
        k, folds, strip = self.k, self.folds, self._strip
        self._held = RegisterCache(self.code, self.scan.var, k.mul(k.constant("CHUNKS"), strip.lanes_count))
        packs = strip.declare(k.constant("CHUNKS"))
        self._held.plan(folds.elements, self._later, {load: packs[load] for load in strip.vectors})
        if packs:
            with self._chunks(start) as (_, first, slot):
                self._fetch(strip, first, packs, slot)
        self._before, total = folds.locals(k.constant("CHUNKS"), "{}_before"), folds.variables(name="{}_in_warp")
        # Past the end a scan may make anything of zeros, but a filter must not count them.
        self._fills_past_end = not self.scan.keep and _sees_zeros(strip) and not self.scan.node.fallible
        with self._chunks(start) as (chunk, first, slot):
            own = folds.variables(name="own_{}")
            with strip.lanes(first, packs, slot, checked=not self._fills_past_end) as place:
                folds.extend(own, folds.element(), k.prim("eq", strip.lane, 0))
                self._held.keep(place)
            folds.scan_warp(own, self.lane)
            folds.store(self._before, chunk, folds.shuffle("shuffle_up", folds.load(own), 1))
            folds.extend(total, folds.shuffle("shuffle", folds.load(own), self._last_lane), k.prim("eq", chunk, 0))
        return total

    def write(self, start: Value, carry: Values, row: Operand = 0, live: Value | None = None) -> None:
        """Writes the run's results. The variables `carry` have the fold of all before it, and then of it too."""
        k, code, folds, scan = self.k, self.code, self.folds, self.scan
        self._held.plan([], [], {})
        strip = self._strip_of(self._later, [*self._held.arrays, *scan.reads])
        with self._chunks(start) as (chunk, first, slot):
            left = k.prim("sub", self.count, first, name="left")
            running = folds.variables(folds.load(carry), "running_{}")
            with code.when(k.prim("gt", self.lane, 0)):
                folds.accumulate(running, folds.load(self._before, chunk))
            sink = None if scan.keep or scan.folds else Sink(strip, self.job.writes)
            offset = k.add(
                k.mul(row, self.count), k.prim("sub", left, strip.lanes_count) if scan.is_mirrored else first
            )
            harmless = sink and sink.is_packed and _sees_zeros(strip) and self._fills_past_end
            with code.when(live):
                self._fetch(strip, first, packs := strip.declare())
                with strip.lanes(first, packs, checked=not harmless) as lane:
                    self._held.recall(k.add(slot, lane))
                    place = k.prim("sub", k.prim("sub", strip.lanes_count, 1), lane) if scan.is_mirrored else lane
                    self._write_element(running, sink, offset, place)
                if sink:
                    sink.flush(offset, left)
            folds.store(carry, None, folds.shuffle("shuffle", folds.load(running), self._last_lane))

    def _write_element(self, running: Values, sink: Sink | None, offset: Value, lane: Value) -> None:
        k, code, scan = self.k, self.code, self.scan
        if scan.keep:
            with code.when(code.value(scan.keep)):
                code.write_all(self.job.writes, scan.elements, position := k.load(running[0]))
                k.store(running[0], None, k.add(position, 1))
        else:
            self.folds.accumulate(running, self.folds.element())
            for read, which in scan.reads.items():
                code.define(read, k.load(running[which]))
            code.evaluate(scan.elements)
            if sink:
                sink.put(offset, lane, [code.raw(element) for element in scan.elements])
            else:
                self.outer.accumulate(self.results, self.outer.element())

    def read_block(self, tile: Value) -> tuple[Value, Values]:
        """Scans a block's runs. Gives where this warp's starts, and the fold of them all."""
        k, folds = self.k, self.folds
        start = k.mul(k.add(k.mul(tile, WARPS), self.warp), self.length, name="start")
        total, self._totals = self.read(start), folds.shared(WARPS, "{}_by_warp")
        with k.when(k.prim("eq", self.lane, 0)):
            folds.store(self._totals, self.warp, folds.load(total))
        k.do("barrier")
        block = folds.variables(folds.load(self._totals, 0), "{}_in_tile")
        with k.loop("w", 1, WARPS, unroll="full") as warp:
            folds.accumulate(block, folds.load(self._totals, warp))
        return start, folds.load(block)

    def write_block(self, tile: Value, start: Value, before: Values, row: Operand) -> None:
        k, folds = self.k, self.folds
        carry = folds.variables(before, "{}_carry")
        with k.loop("w", 0, self.warp) as warp:
            folds.accumulate(carry, folds.load(self._totals, warp))
        self.write(start, carry, row)
        if self.scan.kept:
            last = k.prim("eq", tile, k.prim("sub", k.place("grid_size"), 1))
            with k.when(k.prim("and", last, k.prim("eq", k.place("thread_index"), THREADS - 1))):
                k.store(k.pointer(self.scan.kept, write=True), 0, k.load(carry[0]))

    def tiles_along(self) -> h.Expr:
        # A filter of nothing must still write its count.
        host = self.job.host
        return host.let("tiles", h.largest(h.ceil_div(host.size(self.scan.var.extent), self.length * WARPS), 1))

    @contextmanager
    def in_row(self, number: Value, along: h.Expr) -> Iterator[tuple[Operand, Value]]:
        """The row of the tile with that number, which is bound, and the tile's place among the `along` of a row."""
        k, rows = self.k, self.scan.rows
        if not rows:
            yield 0, number
            return
        row = k.prim("quotient", number, k.info(along), name="row")
        with self.code.scope({rows.var: row}):
            yield row, k.prim("remainder", number, k.info(along), name="tile_in_row")
