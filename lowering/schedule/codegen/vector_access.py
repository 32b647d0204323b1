"""Gives each thread a few consecutive elements, so that it reads and writes memory 16 bytes at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import gcd

from ikun.lowering.analysis.forms import evaluated, is_loop, within
from ikun.lowering.analysis.offsets import flat_offset
from ikun.lowering.analysis.placement import Need
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.codegen.kernel_writer import Job, Write
from ikun.lowering.schedule.codegen.monoids import Folds, Values
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.target import VECTOR_BYTES
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, subscripts
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import U8, U32

Packs = Mapping[Node, Value]
"""For each contiguous load, the local array that holds its elements."""

_MOST_PACKS = 12  # beyond this many, the registers cost more than the wide loads gain
_WIDTHS = (1, 2, 4, 8, 16)


def choose_width(job: Job, strips: Iterable["Strip"], writes: Iterable[Write] = ()) -> int:
    """Enough elements for the narrowest array to fill a 16-byte access, but no more than two of the widest."""
    buffers = [*(buffer for strip in strips for buffer in strip.buffers), *(write.target.buffer for write in writes)]
    sizes = [job.host.buffers[buffer].element.bytes for buffer in buffers]
    width = max((VECTOR_BYTES // gcd(size, VECTOR_BYTES) for size in sizes), default=1)
    while width > 2 and width * max(sizes) > 2 * VECTOR_BYTES and max(sizes) <= 8:
        width //= 2
    while width > 1 and width * max(sizes) > 8 * VECTOR_BYTES:
        width //= 2
    return job.hint("vectorized", _WIDTHS) or width


class Strip:
    """The values of `roots` for WIDTH consecutive values of `var`, from a multiple of WIDTH."""

    def __init__(self, code: ScalarCodegen, var: Node, roots: Sequence[Node], given: Iterable[Node] = ()) -> None:
        """`given` nodes will be bound by the schedule, so what is under them does not count."""
        self.code, self.k, self.host, self.var, self.roots = code, code.k, code.host, var, roots
        self._given = set(given)
        self.nodes = self._evaluated(())
        self._rests = {node: rest for node, need in self.nodes.items() if (rest := self._rest(node, need)) is not None}
        self.width, self.lanes_count = 1, self.k.const(1)
        self.lane = self.k.const(0)  # within `lanes`: which element of the strip it is
        self._divisors: list[Node] = []
        self._divided: dict[Value, dict[Node, Value]] = {}

    @property
    def buffers(self) -> list[str]:
        return [self._buffer(load) for load in self._rests]

    def widen(self, width: int) -> None:
        """Settles on `width`, and gives the kernel the conditions under which that is right."""
        if width == 1:
            self._rests = {}
            return
        self.width, self.lanes_count = width, self.k.constant("WIDTH")
        flat = [load for load, rest in self._rests.items() if self._is_flat(load, rest)]
        divisors = {node.args[1] for node in within(self.host.placement, self._evaluated(flat)) if self._divides(node)}
        self._divisors = [
            divisor for divisor in sorted(divisors, key=hash) if self._is_multiple(Polynomial.of(divisor))
        ]
        for divisor in self._divisors:
            self.k.aligned.append(self._is_multiple(Polynomial.of(divisor)))
        packed: dict[Node, Polynomial] = {}
        keys: set[object] = set()
        for load, rest in self._rests.items():
            aligned = self._is_multiple(rest)
            room = len(keys | {self._key(load)}) <= _MOST_PACKS
            if aligned != 0 and room and (load in flat or len(self._divisors) == len(divisors)):
                packed[load] = rest
                keys.add(self._key(load))
                self.k.aligned.append(aligned)
                self.k.needs_alignment(self._buffer(load))
        self._rests = packed

    def require_whole(self) -> None:
        """Leaves extents that are not a multiple of the width to the variant that has a width of 1."""
        if self.width > 1:
            self.k.aligned.append(self._is_multiple(Polynomial.of(self.var.extent)))

    @property
    def is_whole(self) -> bool:
        """Whether the extent is known to be a multiple of the width."""
        extent = Polynomial.of(self.var.extent)
        by_divisor = any(not extent.split(divisor)[1].terms for divisor in self._divisors)
        return by_divisor or self._is_multiple(extent) == 1

    @property
    def reads_only_packs(self) -> bool:
        """Whether elements past the end may be computed: they then see zeros, and do no harm."""
        rest = self._evaluated(self._rests)
        return not any(node.fallible or is_loop(node) or node.op in ("index", "quotient", "remainder") for node in rest)

    def is_uniform(self, node: Node) -> bool:
        """Whether `node` depends on the variable only through quotients, which are the same across a strip."""

        def stop(node: Node) -> bool:
            return self.var not in node.free or (node.op == "quotient" and self._divides(node))

        return self.var not in evaluated(self.host.placement, [node], stop)

    def is_same_across(self, node: Node, width: int) -> bool:
        """Whether `node` has one value for a strip of that width, under conditions that the host can test."""
        nodes = within(self.host.placement, evaluated(self.host.placement, [node], lambda n: self.var not in n.free))
        divisors = (Polynomial.of(each.args[1]) for each in nodes if self._divides(each))
        return self.is_uniform(node) and all(self._is_multiple(divisor, width) != 0 for divisor in divisors)

    def declare(self, strips: Operand = 1) -> Packs:
        """Room for the loads of that many strips."""
        arrays: dict[object, Value] = {}
        for load in reversed(self._rests):
            if self._key(load) not in arrays:
                buffer = self._buffer(load)
                count = self.k.mul(strips, self.lanes_count)
                arrays[self._key(load)] = self.k.local(self.host.buffers[buffer].element, count, f"{buffer}_pack")
        return {load: arrays[self._key(load)] for load in reversed(self._rests)}

    def fetch(self, first: Value, packs: Packs | None = None, slot: Operand = 0, count: Value | None = None) -> Packs:
        """Loads the strip that starts at `first`, or only `count` elements of it."""
        k, packs = self.k, self.declare() if packs is None else packs
        origins = k.origins
        with self.code.scope({self.var: first, **self.shared_quotients(first)}):
            for pack, load in {pack: load for load, pack in packs.items()}.items():
                array, indices = subscripts(load)
                k.origins = load.origins
                source, offset = self.code.view(array).pointer, self.code.offset(array, indices)
                k.do("load_pack", pack, slot, source, offset, self.lanes_count, *([count] if count else []))
        k.origins = origins
        return packs

    def divide_once(self, first: Value) -> None:
        """Does here the divisions that the loops to come would each do."""
        self._divided[first] = self.shared_quotients(first)

    def shared_quotients(self, first: Value) -> dict[Node, Value]:
        """The divisions of the variable at the start of the strip."""
        if first in self._divided:
            return self._divided[first]
        nodes = [
            self.host.b.prim(op, self.var, divisor) for divisor in self._divisors for op in ("quotient", "remainder")
        ]
        return {node: self.k.prim(node.op, first, self.code.index(node.args[1]), name=node.label) for node in nodes}

    @contextmanager
    def lanes(self, first: Value, packs: Packs, slot: Operand = 0, checked: bool = False) -> Iterator[Value]:
        """The block runs for each element, with the variable and the loads bound. Yields its place in the packs."""
        k, code, starts = self.k, self.code, self.shared_quotients(first)
        with self.each_lane() as lane:
            self.lane, at, place = lane, k.add(first, lane), k.add(slot, lane)
            bindings = {node: k.add(start, lane) if node.op == "remainder" else start for node, start in starts.items()}
            with k.when(k.prim("lt", at, code.index(self.var.extent)) if checked else None):
                origins = k.origins
                for load, pack in packs.items():
                    k.origins = load.origins
                    field = self.host.where(subscripts(load)[0]).field
                    bindings[load] = k.cast(k.load(pack, place, field, load.label), load.dtype.working)
                k.origins = origins
                with code.scope({self.var: at, **bindings}):
                    yield place

    def fold(self, folds: Folds, total: Values, first: Value, packs: Packs, slot: Operand = 0) -> None:
        """Adds the strip's elements to the variables `total`."""
        k = self.k
        if len(folds.nodes) == 1 and (factors := _byte_product(folds.nodes[0], folds.elements[0], packs)):
            left, right = factors
            k.store(total[0], None, k.make("udot", U32, left, slot, right, slot, self.lanes_count, k.load(total[0])))
            return
        with self.lanes(first, packs, slot):
            folds.accumulate(total, folds.element())

    @contextmanager
    def each_lane(self) -> Iterator[Value]:
        if self.width == 1:
            yield self.k.const(0)
            return
        with self.k.loop("v", 0, self.lanes_count, unroll="full") as lane:
            yield lane

    def _evaluated(self, bound: Iterable[Node]) -> dict[Node, Need]:
        stops = self._given.union(bound)
        return evaluated(self.host.placement, self.roots, lambda node: self.var not in node.free or node in stops)

    def _buffer(self, load: Node) -> str:
        return self.host.where(subscripts(load)[0]).buffer

    def _key(self, load: Node) -> object:
        """The same for all fields of one record."""
        return self._buffer(load), *subscripts(load)[1]

    def _divides(self, node: Node) -> bool:
        return node.op in ("quotient", "remainder") and node.args[0] is self.var and not node.args[1].free

    def _is_flat(self, load: Node, rest: Polynomial) -> bool:
        offset = flat_offset(self.host.b, *subscripts(load))
        return self.var in offset.atoms and all(self.var not in atom.free for atom in rest.atoms)

    def _rest(self, node: Node, need: Need) -> Polynomial | None:
        """For a load of consecutive elements: the rest of its offset."""
        if node.op != "index" or node.shape or not self.host.target.gpu:
            return None
        array, indices = subscripts(node)
        if not self.code.from_host(array) or not (need is Need.ALWAYS or self.host.placement.safe(node)):
            return None
        offset = flat_offset(self.host.b, array, indices)
        for atom in offset.atoms:
            factor, rest = offset.split(atom)
            steps = atom is self.var or (atom.op == "remainder" and self._divides(atom))
            if steps and factor.value == 1 and all(map(self.is_uniform, rest.atoms)):
                return rest
        return None

    def _is_multiple(self, polynomial: Polynomial, width: int = 0) -> h.Expr:
        """When the host can be sure that `polynomial` is a multiple of the width."""
        conditions, width = [], width or self.width
        for atoms, times in polynomial.terms.items():
            sizes = [self.host.size(atom) for atom in atoms if not atom.free and self.host.expr(atom) is not None]
            needed = width // gcd(times, width)
            conditions.append(h.divides(needed, sizes[-1] if sizes else 1))
        return h.every(*conditions)


def _byte_product(fold: Node, element: Node, packs: Packs) -> list[Value] | None:
    """The two packs, if `fold` sums products of their bytes."""
    if fold.op != "reduce" or fold.attr != "add" or element.op != "mul" or element.dtype is not U32:
        return None
    loads = [factor.args[0] for factor in element.args if factor.op == "cast"]
    plain = [packs[load] for load in loads if load in packs and getattr(packs[load].type, "element", None) is U8]
    return plain if len(plain) == 2 else None


class Sink:
    """Collects the results of a strip, and stores them in wide accesses."""

    def __init__(self, strip: Strip, writes: Sequence[Write]) -> None:
        self._strip, self._k, self._writes = strip, strip.k, writes
        self._packs: dict[str, Value] = {}
        for write in writes:
            strip.k.narrowing.addresses(write.node.shape)
        for buffer in strip.k.note_filled(writes):
            if strip.width > 1:
                element = strip.host.buffers[buffer].element
                self._packs[buffer] = strip.k.local(element, strip.lanes_count, f"{buffer}_result")
                strip.k.needs_alignment(buffer)

    @property
    def is_packed(self) -> bool:
        return all(write.target.buffer in self._packs for write in self._writes)

    def put(self, start: Value, lane: Value, values: Sequence[Value]) -> None:
        """The results for the element at offset `start + lane`."""
        k, origins = self._k, self._k.origins
        for write, value in zip(self._writes, values):
            buffer, field = write.target
            k.origins = write.node.origins
            if buffer in self._packs:
                k.store(self._packs[buffer], lane, value, field)
            else:
                k.store(k.pointer(buffer, write=True), k.add(start, lane), value, field)
        k.origins = origins

    def flush(self, start: Value, count: Value | None = None) -> None:
        for buffer, pack in self._packs.items():
            target = self._k.pointer(buffer, write=True)
            self._k.do("store_pack", pack, 0, target, start, self._strip.lanes_count, *([count] if count else []))
