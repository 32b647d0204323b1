"""Folds within rows: a group of threads shares each row, and holds it in registers from one fold to the next."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from enum import Enum
from functools import partial
from itertools import groupby
from typing import NamedTuple

from ikun.lowering.analysis import cost
from ikun.lowering.analysis.forms import evaluated, is_long_fold, is_loop, within
from ikun.lowering.analysis.offsets import stride
from ikun.lowering.analysis.placement import Need
from ikun.lowering.kernel.builder import Operand, scalar_of
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.domain import Domain, flat_indices, opened
from ikun.lowering.schedule.codegen.kernel_writer import Job, KernelWriter, LaunchConfig, Write
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.register_cache import RegisterCache, worth_keeping
from ikun.lowering.schedule.codegen.scalar_codegen import Result, View
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.codegen.vector_access import Packs, Sink, Strip, choose_width
from ikun.lowering.schedule.gpu.maps import elementwise, widths
from ikun.lowering.schedule.gpu.split_rows import Relay
from ikun.lowering.schedule.gpu.whole_reduction import share
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, subscripts

MOST_LANES, _SMALL_BLOCK = 512, 128
_CHUNKS = 4  # vectors for each thread: enough loads in flight, and few enough registers
_MOST_HELD = 64  # registers of a thread that may hold its part of a row
STAGE_ELEMENTS = 4096


_EachStrip = Callable[[Strip, Value, Packs, Operand, Operand], None]
"""Takes a strip, its first index, its loads, and where it starts in those and in the held values."""


class Variant(NamedTuple):
    lanes: h.Expr
    width: int
    chunks: int = 1
    when: h.Expr = 1
    suffix: str = ""


class Mode(Enum):
    HELD = "_held"
    STREAMED = ""
    STAGED = "_staged"  # streamed, with the row's stages in shared memory
    WARP = "_warp"  # rows may take different paths, so each has a warp of its own and there is no barrier


class Rows(ThreadCodegen):
    LANE_AXIS = 0  # of a block: the threads along it share a row

    def __init__(self, job: Job, rank: int, mode: Mode) -> None:
        self.job, self.mode, self.domain = job, mode, Domain(job, rank)
        super().__init__(KernelWriter(job, "" if mode is Mode.WARP else mode.value), self.domain.elements)
        self.lane = self.k.place("thread_index", self.LANE_AXIS)
        self.lanes = self.k.const(WARP) if mode is Mode.WARP else self.k.place("block_size", self.LANE_AXIS)
        self._columns: dict[tuple[Node, ...], tuple[Node, list[Node]]] = {}
        self._cooperating = True
        self.held: RegisterCache | None = None
        self.width = 1
        self._relay: Relay | None = None
        self.nodes = evaluated(self.placement, self.domain.elements, self.has)
        self.folds = sorted(filter(is_long_fold, self.nodes), key=lambda node: node.depth)
        self.stages = [node for node in self.nodes if node.op == "mark" and node.shape and mode is Mode.STAGED]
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
        return self.host.size(var.extent) if self.host.knows(var.extent) else None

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
        block = k.mul(k.cast(k.place("block_index"), INDEX), k.place("block_size", 1 - self.LANE_AXIS))
        self.take_rows(block, rows)

    def take_rows(self, block: Value, rows: Value) -> None:
        """Computes this thread's row, given the number of its block's first."""
        k = self.k
        row, live = k.add(block, k.place("thread_index", 1 - self.LANE_AXIS), name="row"), None
        if self.mode is Mode.WARP:
            k.leave_if(k.prim("ge", row, rows))
        elif self.mode is not Mode.STAGED:
            k.comment("Threads past the last row repeat it, since all must take part in its folds.")
            live, row.name = k.prim("lt", row, rows, name="live"), "slot"
            row = k.prim("min", row, k.prim("sub", rows, 1), name="row")
        with self.scope({self.domain.var: row}):
            if self.mode is Mode.HELD:
                self.held = RegisterCache(self, self.passes[0][0], k.mul(k.constant("CHUNKS"), k.constant("WIDTH")))
            loops = [node for node in self.nodes if is_loop(node) and not node.shape]
            sure = filter(self.is_sure, [*loops, *self.stages])
            self.evaluate([*sure, *(element for _, element in self.outputs.get((), []))])
            with self.when(live):
                self.write_outputs(row)

    def is_sure(self, node: Node) -> bool:
        return self.nodes[node] is Need.ALWAYS or self.placement.safe(node)

    @property
    def is_uniform(self) -> bool:
        """Whether all rows reach each fold, once, and with one length: only then may they share a barrier."""
        others = [node for node in self.nodes if is_loop(node) and not is_long_fold(node)]
        nested = any(map(is_long_fold, within(self.placement, others)))
        ragged = any(self.length(var) is None for var, _ in self.passes)
        return all(map(self.is_sure, self.folds)) and not nested and not ragged

    def write_outputs(self, row: Value) -> None:
        for shape, outputs in self.outputs.items():
            self._write_row(shape, outputs, row) if shape else self._write_scalars(outputs, row)

    def _write_scalars(self, outputs: Sequence[tuple[Write, Node]], row: Value) -> None:
        k = self.k
        with self.when(k.prim("eq", k.add(self.lane, k.place("block_index", 1) if self._relay else 0), 0)):
            self.write_all([write for write, _ in outputs], [element for _, element in outputs], row)

    def _write_row(self, shape: tuple[Node, ...], outputs: Sequence[tuple[Write, Node]], row: Value) -> None:
        k, var, elements = self.k, self.columns(shape)[0], [element for _, element in outputs]
        k.origins = self.job.origins

        def write(strip: Strip, first: Value, packs: Packs, slot: Operand, held: Operand) -> None:
            sink = Sink(strip, [write for write, _ in outputs])
            start = k.add(k.mul(row, self.index(var.extent)), first)
            with strip.lanes(first, packs, slot):
                self.recall(k.add(held, strip.lane))
                self.evaluate(elements)
                sink.put(start, strip.lane, [self.raw(element) for element in elements])
                if self.held:
                    self.held.keep(k.add(held, strip.lane))
            sink.flush(start)

        self.sweep(var, elements, write, in_order=False)

    def fold_together(self, folds: Sequence[Node]) -> None:
        if not self._cooperating or not is_long_fold(folds[0]):
            super().fold_together(folds)
            return
        together = self._together(folds)
        total = together.variables()

        def accumulate(strip: Strip, first: Value, packs: Packs, slot: Operand, held: Operand) -> None:
            if not self.held:
                strip.fold(together, total, first, packs, slot)
                return
            with strip.lanes(first, packs, slot):
                self.recall(place := self.k.add(held, strip.lane))
                together.accumulate(total, together.element())
                self.held.keep(place)

        def sweep() -> None:
            with nullcontext() if self.held else self.invariants(folds):
                self.sweep(together.var, together.elements, accumulate, in_order=not together.commutative)

        if self._relay:
            self._relay.fold(together, total, self.index(self.domain.var), sweep)
        else:
            sweep()
            self.across_row(together, total)
        together.define(together.load(total))

    def across_row(self, folds: Folds, total: Values) -> None:
        """Gives each of a row's threads the fold of the variables `total` of them all."""
        folds.across_block(total, self.lane, self.lanes)

    def home_of(self, node: Node) -> int | None:
        return None if self._cooperating else super().home_of(node)

    def compute_in_memory(self, node: Node) -> Result:
        mark = next((stage.attr for stage in self.stages if stage.args[0] is node), None)
        if not (self._cooperating and mark):
            cooperating, self._cooperating = self._cooperating, self._cooperating and node.op != "while"
            result = super().compute_in_memory(node)
            self._cooperating = cooperating
            return result
        k = self.k
        var, indices = self.columns(node.shape)
        element = opened(self.host, node, indices)
        stage = k.shared(node.dtype.working, STAGE_ELEMENTS // len(self.stages), str(mark.setting or "stage"))

        def fill(strip: Strip, first: Value, packs: Packs, slot: Operand, held: Operand) -> None:
            with strip.lanes(first, packs, slot):
                k.store(stage, self.index(var), self.raw(element))

        self.sweep(var, [element], fill, in_order=False)
        k.do("barrier")
        return View(stage, k.const(0))

    def recall(self, place: Value) -> None:
        if self.held:
            self.held.recall(place)

    def sweep(self, var: Node, roots: Sequence[Node], each: _EachStrip, in_order: bool) -> None:
        """One pass over the row: calls `each` for every strip of this thread."""
        k, self._cooperating = self.k, False
        strip = Strip(self, var, roots, self.held.arrays if self.held else ())
        strip.widen(1 if self.length(var) is None else self.width)
        strip.require_whole()
        count = self.index(var.extent) if k.narrowing.extent_fits(var.extent) else self.value(var.extent)
        if self.held:
            self._sweep_held(self.held, strip, count, each)
        else:
            unroll = self.job.hint("unrolled", range(1, 65)) or (_CHUNKS if len(strip.nodes) < 32 else None)
            lane, lanes = k.cast(self.lane, scalar_of(count)), self.lanes
            if self._relay:
                lane, lanes = (
                    k.add(k.mul(k.place("block_index", 1), lanes), lane),
                    k.mul(k.place("grid_size", 1), lanes),
                )
            with share(k, "j", count, lane, lanes, strip.lanes_count, in_order=in_order, unroll=unroll) as first:
                each(strip, first, strip.fetch(first), 0, 0)
        self._cooperating = True

    def _sweep_held(self, held: RegisterCache, strip: Strip, count: Value, each: _EachStrip) -> None:
        chunks, for_each_strip = self.k.constant("CHUNKS"), partial(self.for_each_strip, count)
        # The row's loads are all issued before any is used, so that they are in flight together.
        packs = {} if held.arrays else strip.declare(chunks)
        done = next((each for each in self.passes if set(each[1]) <= set(strip.roots)), None)
        self.passes = [each for each in self.passes if each is not done]
        held.plan(strip.roots, [root for _, later in self.passes for root in later], packs)
        if packs:
            for_each_strip(lambda first, slot: strip.fetch(first, packs, slot))
            for_each_strip(lambda first, slot: each(strip, first, packs, slot, slot))
        else:
            for_each_strip(lambda first, slot: each(strip, first, strip.fetch(first), 0, slot))

    def for_each_strip(self, count: Value, action: Callable[[Value, Value], object]) -> None:
        """Calls `action(first, slot)` for each strip that this thread holds."""
        k, width = self.k, self.k.constant("WIDTH")
        with k.loop("chunk", 0, k.constant("CHUNKS"), unroll="full") as chunk:
            first = k.mul(k.add(k.mul(chunk, self.lanes), self.lane), width, name="j")
            with self.when(k.prim("lt", first, count)):
                action(first, k.mul(chunk, width))

    def launch(self, variants: Sequence[Variant], comment: str) -> None:
        count = self.domain.count
        if () not in self.outputs and not all(map(self.placement.safe, self.domain.elements)):
            # Empty rows need none of their folds, so those must not get to fail.
            count = h.call("select", h.call("lt", 0, h.largest(*map(self.host.count, self.outputs))), count, 0)
        blocks = {lanes: self.block(lanes) for lanes in dict.fromkeys(variant.lanes for variant in variants)}
        threads, shapes = _SMALL_BLOCK if self.mode is Mode.WARP else MOST_LANES, []
        for lanes, width, chunks, when, suffix in variants:
            grid = [h.ceil_div(count, blocks[lanes][1]), self._relay.splits if self._relay else 1]
            constants = {"WIDTH": width, "CHUNKS": chunks}
            # Unless it is told that one block will do, the compiler spills to fit more of them.
            shapes.append(
                LaunchConfig(grid, blocks[lanes], threads, constants, when, suffix, blocks=int(bool(self._relay)))
            )
        self.k.launch(f"Computes {self.job.targets}: {comment}.", shapes)

    def block(self, lanes: h.Expr) -> tuple[h.Expr, h.Expr]:
        """A group of more than a warp has the block to itself, since it needs the barrier."""
        lanes = {Mode.WARP: WARP, Mode.STAGED: h.largest(lanes, 2 * WARP)}.get(self.mode, lanes)
        lanes = self.host.let("lanes", lanes)
        several = h.call("floordiv", _SMALL_BLOCK, lanes)
        return lanes, self.host.let("rows_per_block", h.call("select", h.call("lt", WARP, lanes), 1, several))

    def launch_streamed(self) -> None:
        width, host = self.choose_width(), self.host
        longest = h.largest(*(self.length(var) or 1 for var, _ in self.passes)) if self.passes else 1
        if self.mode is Mode.STREAMED and self.folds and "tiled" not in self.job.hints and not host.one_launch:
            self._split(longest, width)
        self.generate(width)
        tile = self.job.hint("tiled", [width << power for power in range(10)]) if self.mode is Mode.STREAMED else None
        who = "the lanes of a warp" if self.mode is Mode.WARP else "the threads along x"
        lanes = tile // width if tile else lanes_for(longest, width)
        launch = partial(self.launch, [Variant(lanes, each) for each in widths(width)])
        if self._relay:
            self._relay.launch(partial(launch, f"{who} stream a row; blocks along y split it, a fold a launch"))
        else:
            launch(f"{who} share a row, and stream it")

    def _split(self, longest: h.Expr, width: int) -> None:
        """A few long rows would leave most of the device idle."""
        target = self.host.target
        passes = [cost.cost_of(within(self.placement, Strip(self, *each).nodes), each[0]) for each in self.passes]
        time = sum(each.time for each in passes)
        # With more than one block to a row, a block must have one row.
        shortest = max(cost.shortest_share(target, time, len(passes) ** 2), MOST_LANES * width * _CHUNKS)
        if (splits := cost.splits(target, self.domain.count, MOST_LANES, longest, shortest)) != 1:
            self._relay = Relay(self.k, self.domain.count, self.host.let("splits", splits))


def _is_given(var: Node, held: Sequence[Node], node: Node) -> bool:
    return var not in node.free or node in held


def lanes_for(length: h.Expr, width: int) -> h.Expr:
    """How many threads share a row. A group of fewer than 8 would read too little at a time."""
    few = h.call("min", h.call("ceil_pow2", h.ceil_div(length, width)), 8)
    return h.clamp(h.call("ceil_pow2", h.ceil_div(length, width * _CHUNKS)), few, MOST_LANES)


def _are_tiny(probe: Rows) -> h.Expr:
    """Whether rows whose lengths come from data are so short on average that a thread for each reads them better."""
    host, ragged = probe.host, [fold for fold in probe.folds if probe.length(fold.args[0]) is None]
    if set(probe.outputs) != {()} or len(ragged) != len(probe.folds) or probe.job.hints:
        return 0
    arrays = [
        subscripts(load)[0]
        for fold in ragged
        for load in filter(cost.is_element, host.placement.body(fold).inside)
        if stride(host.b, load, fold.args[0]) == 1
    ]
    sizes = [h.product(host.count(each.shape), each.dtype.bytes) for each in arrays if all(map(host.knows, each.shape))]
    return h.call("le", h.largest(*sizes), h.product(probe.domain.count, cost.SECTOR_BYTES)) if sizes else 0


def rows(job: Job, rank: int, staged: bool = False) -> None:
    """Schedules a job whose first `rank` axes pick a row."""
    host = job.host
    probe = Rows(job, rank, Mode.STAGED if staged else Mode.STREAMED)
    if not staged and not probe.is_uniform:
        host.either(_are_tiny(probe), lambda: elementwise(job), lambda: Rows(job, rank, Mode.WARP).launch_streamed())
        return
    registers, width = probe.registers(), probe.choose_width()
    # For each width, the vectors that a thread may hold.
    options = [
        (width, chunks)
        for chunks in (_CHUNKS, 2 * _CHUNKS, 4 * _CHUNKS)
        if 0 < chunks * width * registers <= _MOST_HELD
    ]
    if not options or "tiled" in job.hints or "unrolled" in job.hints:
        probe.launch_streamed()
        return
    held, length, (_, most) = Rows(job, rank, Mode.HELD), probe.length(probe.passes[0][0]) or 0, options[-1]
    held.generate(width)
    variants = [
        Variant(lanes_for(length, width), width, chunks, h.call("le", length, MOST_LANES * width * chunks), suffix)
        for (_, chunks), suffix in zip(options, ("", "_long", "_longest"))
    ]
    variants[-1] = variants[-1]._replace(when=1)
    fits = h.call("le", length, MOST_LANES * width * most)
    if width > 1:
        # Each load of one element takes a register of its own, so a thread holds fewer of them.
        narrow = min(width, _CHUNKS)
        variants.append(Variant(lanes_for(length, narrow), 1, narrow * _CHUNKS))
        wide = h.every(fits, *held.k.aligned, held.k.narrowing.condition)
        fits = h.call("or", h.call("le", length, MOST_LANES * narrow * _CHUNKS), wide)
    comment = "the threads along x share a row, and each holds CHUNKS vectors of it in registers"
    host.either(fits, lambda: held.launch(variants, comment), probe.launch_streamed)
