"""Folds within rows: a group of threads shares each row, and holds it in registers from one fold to the next."""

from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from itertools import groupby
from typing import NamedTuple

from ikun.lowering.kernel.builder import Operand, scalar_of
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.placement import Need
from ikun.lowering.schedule.coder import Result, View
from ikun.lowering.schedule.domain import Domain, flat_indices, opened
from ikun.lowering.schedule.folding import Folds
from ikun.lowering.schedule.forms import evaluated, is_long_fold, is_loop, is_parallel_fold, within
from ikun.lowering.schedule.frame import Frame, Job, Shape, Write
from ikun.lowering.schedule.held import Held, worth_keeping
from ikun.lowering.schedule.maps import widths
from ikun.lowering.schedule.sequential import Sequential
from ikun.lowering.schedule.strip import Packs, Sink, Strip, choose_width
from ikun.lowering.schedule.whole_fold import share
from ikun.lowering.target import WARP
from ikun.model.ir import host as h
from ikun.model.ir.node import Node

_MOST_LANES, _SMALL_BLOCK = 512, 128
_CHUNKS = 4  # vectors for each thread: enough loads in flight, and few enough registers
_MOST_HELD = 64  # registers of a thread that may hold its part of a row
STAGE_ELEMENTS = 4096


class _Variant(NamedTuple):
    width: int
    chunks: int = 1
    when: h.Expr = 1
    suffix: str = ""


class Mode(Enum):
    HELD = "_held"
    STREAMED = ""
    STAGED = "_staged"  # streamed, with the row's stages in shared memory
    WARP = "_warp"  # rows may take different paths, so each has a warp of its own and there is no barrier


class _Rows(Sequential):
    def __init__(self, job: Job, rank: int, mode: Mode) -> None:
        self.job, self.mode, self.domain = job, mode, Domain(job, rank)
        super().__init__(Frame(job, "" if mode is Mode.WARP else mode.value), self.domain.elements)
        self.lane = self.k.place("thread_index")
        self.lanes = self.k.const(WARP) if mode is Mode.WARP else self.k.place("block_size")
        self._columns: dict[tuple[Node, ...], tuple[Node, list[Node]]] = {}
        self._cooperating = True
        self.held: Held | None = None
        self.width = 1
        self.nodes = evaluated(self.placement, self.domain.elements, self.has)
        self.folds = sorted(filter(is_long_fold, self.nodes), key=lambda node: node.depth)
        self.stages = [node for node in self.nodes if node.op == "mark" and node.shape]
        self.outputs: dict[tuple[Node, ...], list[tuple[Write, Node]]] = {}
        for write, row in zip(job.writes, self.domain.elements):
            element = opened(self.host, row, self.columns(row.shape)[1])
            self.outputs.setdefault(row.shape, []).append((write, element))
        # Each pass over a row, in order: its variable, and what it computes there.
        self.passes = [(self.columns(shape)[0], [e for _, e in rows]) for shape, rows in self.outputs.items() if shape]
        for _, siblings in groupby(self.folds[::-1], lambda node: (node.depth, node.args[0].extent)):
            together = self._together(list(siblings))
            self.passes.insert(0, (together.var, together.elements))

    def columns(self, extents: tuple[Node, ...]) -> tuple[Node, list[Node]]:
        """One variable for all passes over those extents, so that they share their nodes."""
        if extents not in self._columns:
            self._columns[extents] = flat_indices(self.host, extents)
        return self._columns[extents]

    def _together(self, folds: Sequence[Node]) -> Folds:
        return Folds(self, folds, self.columns((folds[0].args[0].extent,))[0])

    def length(self, var: Node) -> h.Expr | None:
        own = any(not self.host.has(free) for free in var.extent.free)
        return None if own or self.host.expr(var.extent, is_size=True) is None else self.host.size(var.extent)

    def registers(self) -> int:
        """How many values for each element would stay in registers; 0 if the row is not worth holding."""
        variables = {var for var, _ in self.passes}
        if len(variables) != 1 or self.stages or not all(node.op == "reduce" for node in self.folds):
            return 0
        var, held, most = variables.pop(), list[Node](), 0
        for at, (_, now) in enumerate(self.passes):
            later = [root for _, roots in self.passes[at + 1 :] for root in roots]
            held += worth_keeping(self, var, now, later, held)
            live = evaluated(self.placement, later, partial(_is_given, var, held))
            most = max(most, sum(node in later or any(node in user.args for user in live) for node in held))
        return most if self.length(var) is not None else 0

    def choose_width(self) -> int:
        strips = [Strip(self, var, roots) for var, roots in self.passes if self.length(var) is not None]
        writes = [write for shape, rows in self.outputs.items() if shape for write, _ in rows]
        width = choose_width(self.job, strips, writes) if strips else 1
        fixed = [length for var, _ in self.passes if isinstance(length := self.length(var), int)]
        while any(length % width for length in fixed):
            width //= 2
        return width

    def generate(self, width: int) -> None:
        k, domain, self.width = self.k, self.domain, width
        rows = self.index(domain.var.extent)
        k.narrowing.extent_fits(domain.var.extent)
        block = k.mul(k.cast(k.place("block_index"), INDEX), k.place("block_size", 1))
        row = k.add(block, k.place("thread_index", 1), name="row")
        live = None
        if self.mode is Mode.WARP:
            k.leave_if(k.prim("ge", row, rows))
        elif domain.rank and self.mode is not Mode.STAGED:
            k.comment("Threads past the last row repeat it, since a shuffle needs the whole warp.")
            live, row.name = k.prim("lt", row, rows, name="live"), "slot"
            row = k.prim("min", row, k.prim("sub", rows, 1), name="row")
        with self.scope({domain.var: row}):
            if self.mode is Mode.HELD:
                self.held = Held(self, self.passes[0][0], k.mul(k.constant("CHUNKS"), k.constant("WIDTH")))
            scalars = self.outputs.get((), [])
            loops = [
                node for node, need in self.nodes.items() if is_long_fold(node) or (is_loop(node) and not node.shape)
            ]
            sure = [
                node for node in [*loops, *self.stages] if self.nodes[node] is Need.ALWAYS or self.placement.safe(node)
            ]
            self.evaluate([*sure, *(element for _, element in scalars)])
            for shape, outputs in self.outputs.items():
                with self.when(live):
                    self._write_row(shape, outputs, row) if shape else self._write_scalars(outputs, row)

    def _write_scalars(self, outputs: Sequence[tuple[Write, Node]], row: Value) -> None:
        with self.when(self.k.prim("eq", self.lane, 0)):
            self.write_all([write for write, _ in outputs], [element for _, element in outputs], row)

    def _write_row(self, shape: tuple[Node, ...], outputs: Sequence[tuple[Write, Node]], row: Value) -> None:
        k, var, elements = self.k, self.columns(shape)[0], [element for _, element in outputs]
        k.origins = self.job.origins

        def write(strip: Strip, first: Value, packs: Packs, slot: Operand) -> None:
            sink = Sink(strip, [write for write, _ in outputs])
            start = k.add(k.mul(row, self.index(var.extent)), first)
            with strip.lanes(first, packs, slot) as place:
                self._recall(place)
                self.evaluate(elements)
                sink.put(start, strip.lane, [self.raw(element) for element in elements])
            sink.flush(start)

        self._sweep(var, elements, write, in_order=False)

    def fold_together(self, folds: Sequence[Node]) -> None:
        if not self._cooperating or not is_long_fold(folds[0]):
            super().fold_together(folds)
            return
        together = self._together(folds)
        total = together.variables()

        def accumulate(strip: Strip, first: Value, packs: Packs, slot: Operand) -> None:
            if not self.held:
                strip.fold(together, total, first, packs, slot)
                return
            with strip.lanes(first, packs, slot) as place:
                self._recall(place)
                together.accumulate(total, together.element())
                self.held.keep(place)

        with self.invariants(folds):
            self._sweep(together.var, together.elements, accumulate, in_order=not together.commutative)
        together.across_block(total, self.lane, self.lanes)
        together.define(together.load(total))

    def compute_in_memory(self, node: Node) -> Result:
        if not (self._cooperating and node in self.stages):
            cooperating, self._cooperating = self._cooperating, self._cooperating and node.op != "while"
            result = super().compute_in_memory(node)
            self._cooperating = cooperating
            return result
        k = self.k
        var, indices = self.columns(node.shape)
        element = opened(self.host, node.args[0], indices)
        stage = k.shared(node.dtype.working, STAGE_ELEMENTS // len(self.stages), str(node.attr.setting or "stage"))

        def fill(strip: Strip, first: Value, packs: Packs, slot: Operand) -> None:
            with strip.lanes(first, packs, slot):
                k.store(stage, self.index(var), self.raw(element))

        self._sweep(var, [element], fill, in_order=False)
        k.do("barrier")
        return View(stage, k.const(0))

    def _recall(self, place: Value) -> None:
        if self.held:
            self.held.recall(place)

    def _sweep(
        self, var: Node, roots: Sequence[Node], each: Callable[[Strip, Value, Packs, Operand], None], in_order: bool
    ) -> None:
        """One pass over the row: calls `each` for every strip of this thread."""
        k, self._cooperating = self.k, False
        if self.held:
            self.passes = [(v, later) for v, later in self.passes if not set(later) <= set(roots)]
            self.held.plan(roots, [root for _, later in self.passes for root in later])
        strip = Strip(self, var, roots, self.held.ready if self.held else ())
        strip.widen(1 if self.length(var) is None else self.width)
        strip.require_whole()
        count = self.index(var.extent) if k.narrowing.extent_fits(var.extent) else self.value(var.extent)
        if self.held:
            self._sweep_held(strip, count, each)
        else:
            unroll = self.job.wish("unrolled", range(1, 65)) or (_CHUNKS if len(strip.nodes) < 32 else None)
            lane = k.cast(self.lane, scalar_of(count))
            with share(k, "j", count, lane, self.lanes, strip.lanes_count, in_order=in_order, unroll=unroll) as first:
                each(strip, first, strip.fetch(first), 0)
        self._cooperating = True

    def _sweep_held(self, strip: Strip, count: Value, each: Callable[[Strip, Value, Packs, Operand], None]) -> None:
        k, chunks, width = self.k, self.k.constant("CHUNKS"), self.k.constant("WIDTH")

        def for_each_strip(action: Callable[[Value, Value], object]) -> None:
            with k.loop("chunk", 0, chunks, unroll="full") as chunk:
                first = k.mul(k.add(k.mul(chunk, self.lanes), k.cast(self.lane, INDEX)), width, name="j")
                with self.when(k.prim("lt", first, count)):
                    action(first, k.mul(chunk, width))

        # All loads are issued before any is used, so that they are in flight together.
        packs = strip.declare(chunks)
        if packs:
            for_each_strip(lambda first, slot: strip.fetch(first, packs, slot))
        for_each_strip(lambda first, slot: each(strip, first, packs, slot))

    def launch(self, lanes: h.Expr, variants: Sequence[_Variant], comment: str) -> None:
        host, warps = self.host, self.mode is Mode.WARP
        lanes = host.let("lanes", WARP if warps else h.largest(lanes, 2 * WARP) if self.mode is Mode.STAGED else lanes)
        several = h.call("floordiv", _SMALL_BLOCK, lanes)
        rows = host.let("rows_per_block", h.call("select", h.call("lt", WARP, lanes), 1, several))
        grid, threads = [h.ceil_div(self.domain.count, rows)], _SMALL_BLOCK if warps else _MOST_LANES
        shapes = [
            Shape(grid, [lanes, rows], threads, {"WIDTH": width, "CHUNKS": chunks}, when, suffix)
            for width, chunks, when, suffix in variants
        ]
        self.k.launch(f"Computes {self.job.targets}: {comment}.", shapes)

    def launch_streamed(self) -> None:
        self.generate(width := self.choose_width())
        longest = h.largest(*(self.length(var) or 1 for var, _ in self.passes)) if self.passes else 1
        tile = self.job.wish("tiled", [width << power for power in range(10)]) if self.mode is Mode.STREAMED else None
        who = "the lanes of a warp" if self.mode is Mode.WARP else "the threads along x"
        variants = [_Variant(each) for each in widths(width)]
        self.launch(tile // width if tile else _lanes(longest, width), variants, f"{who} share a row, and stream it")


def _is_given(var: Node, held: Sequence[Node], node: Node) -> bool:
    return var not in node.free or node in held


def _lanes(length: h.Expr, width: int) -> h.Expr:
    """How many threads share a row. A group of fewer than 8 would read too little at a time."""
    few = h.call("min", h.call("ceil_pow2", h.ceil_div(length, width)), 8)
    return h.clamp(h.call("ceil_pow2", h.ceil_div(length, width * _CHUNKS)), few, _MOST_LANES)


def rows(job: Job, rank: int, staged: bool = False) -> None:
    """Schedules a job whose first `rank` axes pick a row."""
    host = job.host
    probe = _Rows(job, rank, Mode.STAGED if staged else Mode.STREAMED)
    uniform = all(probe.nodes[node] is Need.ALWAYS or host.placement.safe(node) for node in probe.folds)
    in_order = [node for node in probe.nodes if node.op == "fold" and not is_parallel_fold(node)]
    ragged = any(probe.length(var) is None for var, _ in probe.passes)
    if not staged and (not uniform or ragged or any(map(is_long_fold, within(host.placement, in_order)))):
        _Rows(job, rank, Mode.WARP).launch_streamed()
        return
    registers, width = probe.registers(), probe.choose_width()
    # For each width, the vectors that a thread may hold.
    options = [(width, chunks) for chunks in (_CHUNKS, 2 * _CHUNKS) if 0 < chunks * width * registers <= _MOST_HELD]
    if not options or "tiled" in job.wishes or "unrolled" in job.wishes:
        probe.launch_streamed()
        return
    length = probe.length(probe.passes[0][0]) or 0
    fits = h.call("le", length, _MOST_LANES * width * options[-1][1])
    host.either(fits, lambda: _launch_held(job, rank, length, options), probe.launch_streamed)


def _launch_held(job: Job, rank: int, length: h.Expr, options: list[tuple[int, int]]) -> None:
    code, (width, most) = _Rows(job, rank, Mode.HELD), options[-1]
    code.generate(width)
    variants = [_Variant(width, most, 1, "_long" if most > _CHUNKS else "")]
    if most > _CHUNKS:
        variants.insert(0, _Variant(width, _CHUNKS, h.call("le", length, _MOST_LANES * width * _CHUNKS)))
    if width > 1:
        variants.append(_Variant(1, most * width))
    comment = "the threads along x share a row, and each holds CHUNKS vectors of it in registers"
    code.launch(_lanes(length, width), variants, comment)
