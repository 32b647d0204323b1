"""Gives each thread a few consecutive elements, so that it reads and writes memory 16 bytes at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import Known, evaluated, is_long, is_loop, is_straight, unguarded, within
from ikun.lowering.analysis.offsets import stride
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.codegen.kernel_writer import Job, Write
from ikun.lowering.schedule.codegen.monoids import Folds
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.schedule.codegen.spans import WIDTHS, Span, Spans, period, vector_width
from ikun.lowering.target import VECTOR_BYTES
from ikun.model.ir.node import Node, subscripts
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import U8, U32

Packs = Mapping[Node, Value]
"""For each load that is made in wide accesses, the local array that holds its span."""

WIDEST_STRIDE = 4
_WIDEST_SPAN = 4 * VECTOR_BYTES  # of one thread. With more, a warp's access touches too many lines of the cache


def natural_width(host: PlanBuilder, passes: Iterable[tuple[Node, Sequence[Node]]], writes: Iterable[Write]) -> int:
    """For passes that each evaluate some roots along a variable, and then make those writes."""
    buffers, least, most = [write.target.buffer for write in writes], 1, WIDTHS[-1]
    for var, roots in passes:
        nodes = evaluated(host.placement, roots, lambda node: var not in node.free)  # noqa: B023
        for node in within(host.placement, (each for each in nodes if not is_long(each))):
            if is_element(node) and (stored := host.stored(subscripts(node)[0])):
                is_packed = period(at := node.args[1]) and at.op in ("quotient", "shr")
                step = 0 if is_packed else abs(stride(host.b, node, var) or 0)
                is_in_every_round = all(root.free <= node.free for root in roots) and not any(map(is_long, nodes))
                if step > 1 and step * node.dtype.bytes <= _WIDEST_SPAN and is_in_every_round:
                    most = min(most, max(_WIDEST_SPAN >> (step * node.dtype.bytes - 1).bit_length(), 2))
                if 0 < step <= WIDEST_STRIDE:
                    buffers.append(stored.buffer)
                # Fields that are packed into a word are unpacked by constant shifts if a thread has the whole word.
                elif is_packed and node.dtype.is_integer and period(at) <= WIDTHS[-1]:
                    least = max(least, period(at))
    return min(vector_width([host.buffers[buffer].element.bytes for buffer in buffers], least), most)


def choose_width(job: Job, strips: Iterable["Strip"], writes: Iterable[Write] = ()) -> int:
    return job.hint("vectorized", WIDTHS) or natural_width(job.host, [(s.var, s.roots) for s in strips], writes)


class Strip:
    """The values of `roots` for WIDTH consecutive values of `var`, from a multiple of WIDTH."""

    def __init__(self, code: ScalarCodegen, var: Node, roots: Sequence[Node], given: Iterable[Node] = ()) -> None:
        """`given` nodes will be bound by the schedule, so what is under them does not count."""
        self.code, self.k, self.host, self.var, self.roots = code, code.k, code.host, var, roots
        self._given = set(given)
        self.nodes = evaluated(self.host.placement, roots, lambda node: var not in node.free or node in self._given)
        self.width, self.lanes_count = 1, self.k.const(1)
        self.lane = self.k.const(0)  # within `lanes`: which element of the strip it is
        self.spans = Spans(self.host, var, [], self._given.__contains__, 1, dense=False)
        self._divided: dict[Value, dict[Node, Value]] = {}

    def widen(self, width: int, dense: bool = False) -> None:
        """Settles on `width`, with wide accesses for the loads of consecutive elements."""
        if width > 1:
            self.use(Spans(self.host, self.var, self.roots, self._given.__contains__, width, dense))

    def use(self, spans: Spans) -> None:
        """Gives the kernel the conditions under which those spans are right. Dense ones need whole strips."""
        self.spans, self.width = spans, spans.width
        if spans.width > 1:
            self.lanes_count = self.k.constant("WIDTH")
            self.k.aligned += spans.conditions
            for span in spans.found:
                self.k.needs_alignment(span.buffer)

    def require_whole(self) -> None:
        """Leaves extents that are not a multiple of the width to the variant that has a width of 1."""
        if self.width > 1 and not self.is_whole:
            is_testable = self.spans.rely([(Polynomial.of(self.var.extent), self.width)])
            self.k.aligned += self.spans.conditions if is_testable else [0]

    @property
    def is_whole(self) -> bool:
        """Whether the extent is known to be a multiple of the width."""
        return self.spans.is_multiple(Polynomial.of(self.var.extent))

    @property
    def reads_only_packs(self) -> bool:
        """Whether elements past the end may be computed: they then see zeros, and do no harm."""
        rest = self.spans.evaluated(self.loads) if self.width > 1 else self.nodes
        return not any(node.fallible or is_loop(node) or node.op in ("index", "quotient", "remainder") for node in rest)

    @property
    def loads(self) -> list[Node]:
        return [load for span in self.spans.found for load in span.picks]

    @property
    def vectors(self) -> list[Node]:
        """The loads whose packs hold just their own elements."""
        return [load for span in self.spans.found if not span.extents and not span.rounds for load in span.picks]

    @property
    def has_only_vectors(self) -> bool:
        return not any(span.extents or span.rounds or span.guards for span in self.spans.found)

    @property
    def is_light(self) -> bool:
        """Whether a loop over strips is worth unrolling."""
        loops = filter(is_loop, self.nodes)
        return len(self.nodes) < 32 and all(is_straight(self.host.placement, loop) for loop in loops)

    def declare(self, strips: Operand = 1) -> Packs:
        """Room for the loads of that many strips."""
        packs = dict[Node, Value]()
        for span in self.spans.found:
            count = self.k.mul(strips, self.lanes_count, self._vectors(span) * span.copies)
            array = self.k.local(self.host.buffers[span.buffer].element, count, f"{span.buffer}_pack")
            packs |= dict.fromkeys(span.picks, array)
        return packs

    def fetch(
        self,
        first: Value,
        packs: Packs | None = None,
        slot: Operand = 0,
        count: Value | None = None,
        only: Known = bool,
    ) -> Packs:
        """Loads the strip that starts at `first`, or only `count` elements of it."""
        k, code, packs = self.k, self.code, self.declare() if packs is None else packs
        origins = k.origins
        with code.scope({self.var: first, **self._divisions(first)}):
            for span in self.spans.found:
                if not only(load := next(iter(span.picks))):
                    continue
                k.origins = load.origins
                with ExitStack() as guards:
                    for var, name in zip(span.rounds, "pqrs" * len(span.rounds)):
                        at = guards.enter_context(k.loop(name, 0, var.extent.attr, unroll="full"))
                        guards.enter_context(code.scope({var: at}))
                    for cond, holds in span.guards:
                        guards.enter_context(code.when(code.value(cond) if holds else k.prim("not", code.value(cond))))
                    self._fetch(span, load, packs[load], self._start(span, slot), count)
        k.origins = origins
        return packs

    def prefetch(
        self, strips: Operand, each_strip: Callable[[], AbstractContextManager[tuple[Value, Value]]], only: Known = bool
    ) -> Packs:
        """Makes all the loads of several strips before any is used, so that they are in flight together.

        `each_strip` loops over the strips, and yields each one's first index and its slot.
        """
        k, packs, gathered = self.k, self.declare(strips), filter(only, self.spans.gathered())
        others = {}
        for load in gathered:
            buffer = self.host.where(subscripts(unguarded(load))[0]).buffer
            is_unrounded = self.host.buffers[buffer].element is load.dtype.working  # as a stored half is
            dtype = load.dtype.working if is_unrounded else load.dtype
            others[load] = k.local(dtype, k.mul(strips, self.lanes_count), f"{buffer}_pack")
        if any(map(only, packs)):
            with each_strip() as (first, slot):
                self.fetch(first, packs, slot, only=only)
        if others:  # their indices may be in the packs that are filled by now
            spans = (span for span in self.spans.found if only(next(iter(span.picks))))
            filled = {load: packs[load] for span in spans for load in span.picks}
            with each_strip() as (first, slot), self.lanes(first, filled, slot) as place:
                for load, array in others.items():
                    k.store(array, place, self.code.value(load))
        return {**packs, **others}

    def _fetch(self, span: Span, load: Node, pack: Value, slot: Operand, count: Value | None) -> None:
        k, code, (array, indices) = self.k, self.code, subscripts(load)
        source = code.view(array).pointer
        if not span.extents:
            k.do(
                "load_pack",
                pack,
                slot,
                source,
                code.offset(array, indices),
                self.lanes_count,
                *[count] if count else (),
            )
            return
        moving = Polynomial({atoms: n for atoms, n in span.start.terms.items() if atoms in span.picks[load].terms})
        at_first = self.spans.static(moving, {}, 0)
        start = code.index(span.start.build(self.host.b))
        start = k.add(start, self._by_width(*(each.origin - at_first for each in span.extents)))
        _, length, access = map(self._by_width, *span.extents)
        if all(each.length == each.access for each in span.extents):
            k.do("load_pack", pack, slot, source, start, access)
            return
        with k.loop("at", 0, length, access, unroll="full") as at:
            k.do("load_pack", pack, k.add(slot, at), source, k.add(start, at), access)

    def _start(self, span: Span, slot: Operand) -> Value:
        """Where the span of that strip, and of the present rounds, is in its array."""
        k, number = self.k, self.k.const(0)
        for var in span.rounds:
            number = k.add(k.mul(number, var.extent.attr), self.code.index(var))
        return k.mul(k.add(k.mul(slot, span.copies), k.mul(number, self.lanes_count)), self._vectors(span))

    def _vectors(self, span: Span) -> int:
        """How many times WIDTH a span's array has room for. The compiler drops what is not used."""
        return max(-(-span.extents[0].length // self.width), span.extents[1].length) if span.extents else 1

    def _by_width(self, wide: int, narrow: int) -> Value:
        """A number that differs between the entry points."""
        k, (slope, uneven) = self.k, divmod(wide - narrow, self.width - 1)
        if uneven:
            is_wide = k.prim("quotient", self.lanes_count, self.width)
            return k.prim("add" if wide > narrow else "sub", narrow, k.mul(abs(wide - narrow), is_wide))
        if slope < 0:
            return k.prim("sub", narrow - slope, k.mul(-slope, self.lanes_count))
        return k.add(k.mul(slope, self.lanes_count), narrow - slope)

    def divide_once(self, first: Value) -> None:
        """Does here the divisions that the loops to come would each do."""
        self._divided[first] = self._divisions(first)

    def _divisions(self, first: Value) -> dict[Node, Value]:
        """Those of the variable, at the start of the strip."""
        if first in self._divided:
            return self._divided[first]
        with self.code.scope({self.var: first}):
            return {node: self.code.index(node) for node in sorted(self.spans.divisions, key=hash)}

    @contextmanager
    def lanes(self, first: Value, packs: Packs, slot: Operand = 0, checked: bool = False) -> Iterator[Value]:
        """The block runs for each element, with the variable and the loads bound. Yields its place in the packs."""
        k, code, starts = self.k, self.code, self._divisions(first)
        with self.each_lane() as lane:
            self.lane, at, place = lane, k.add(first, lane), k.add(slot, lane)
            bindings = {
                node: k.add(start, lane) if self.spans.counts_lanes(node) else start for node, start in starts.items()
            }
            with (
                k.when(k.prim("lt", at, code.index(self.var.extent)) if checked else None),
                code.scope({self.var: at, **bindings}),
                code.reading(self.readers(packs, slot, lane)),
            ):
                yield place

    def readers(self, packs: Packs, slot: Operand, lane: Value) -> dict[Node, Callable[[], Value]]:
        def read(span: Span, load: Node) -> Value:
            k, place = self.k, self._start(span, slot)
            origins, k.origins = k.origins, load.origins
            place = k.add(place, self._pick(span, load, lane) if span.extents else lane)
            field = self.host.where(subscripts(load)[0]).field
            value, k.origins = k.cast(k.load(packs[load], place, field, load.label), load.dtype.working), origins
            return value

        picked = {load: partial(read, span, load) for span in self.spans.found for load in span.picks if load in packs}
        return {
            **{load: partial(self.k.load, array, self.k.add(slot, lane)) for load, array in packs.items()},
            **picked,
        }

    def _pick(self, span: Span, load: Node, lane: Value) -> Value:
        assert span.extents
        k, pick = self.k, span.picks[load]
        place = self._by_width(*(pick.offset - each.origin for each in span.extents))
        for (atom,), times in sorted((pick - pick.offset).terms.items(), key=lambda term: -term[1]):
            if self.spans.counts_lanes(atom) or atom.op == "var":
                value = lane if self.var in atom.free else self.code.index(atom)
            else:
                value = k.prim(atom.op, lane, atom.args[1].attr)
            place = k.add(k.mul(times, value), place) if times > 0 else k.prim("sub", place, k.mul(-times, value))
        return place

    def byte_factors(self, folds: Folds) -> list[Node]:
        """If `folds` is one sum of products of two vectors' bytes, the two loads."""
        fold, element = folds.nodes[0], folds.elements[0]
        if len(folds.nodes) > 1 or (fold.op, fold.attr, element.op, element.dtype) != ("reduce", "add", "mul", U32):
            return []
        loads = [factor.args[0] for factor in element.args if factor.op == "cast" and factor.args[0] in self.vectors]
        stored = [self.host.buffers[self.host.where(subscripts(load)[0]).buffer].element for load in loads]
        return loads if stored == [U8, U8] else []

    @contextmanager
    def each_lane(self) -> Iterator[Value]:
        if self.width == 1:
            yield self.k.const(0)
            return
        with self.k.loop("v", 0, self.lanes_count, unroll="full") as lane:
            yield lane


class Sink:
    """Collects the results of a strip, and stores them in wide accesses."""

    def __init__(self, strip: Strip, writes: Sequence[Write], scattered: Collection[Write] = ()) -> None:
        """The elements of `scattered` are not adjacent, and are stored one by one."""
        self._strip, self._k, self._writes = strip, strip.k, writes
        self._packs: dict[str, Value] = {}
        for write in writes:
            strip.k.narrowing.addresses(write.node.shape)
        for buffer in strip.k.note_filled(writes):
            if strip.width > 1 and all(write.target.buffer != buffer for write in scattered):
                element = strip.host.buffers[buffer].element
                self._packs[buffer] = strip.k.local(element, strip.lanes_count, f"{buffer}_result")
                strip.k.needs_alignment(buffer)

    @property
    def is_packed(self) -> bool:
        return all(write.target.buffer in self._packs for write in self._writes)

    def put(self, start: Value, lane: Value, values: Sequence[Value], offset: Value | None = None) -> None:
        """The results for the element at `offset`, by default `start + lane`."""
        k, origins = self._k, self._k.origins
        for write, value in zip(self._writes, values):
            buffer, field = write.target
            k.origins = write.node.origins
            if buffer in self._packs:
                k.store(self._packs[buffer], lane, value, field)
            else:
                k.store(k.pointer(buffer, write=True), offset or k.add(start, lane), value, field)
        k.origins = origins

    def flush(self, start: Value, count: Value | None = None) -> None:
        for buffer, pack in self._packs.items():
            target = self._k.pointer(buffer, write=True)
            self._k.do("store_pack", pack, 0, target, start, self._strip.lanes_count, *([count] if count else []))
