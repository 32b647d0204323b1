"""Brings tiles of an operand to shared memory, the way that suits how it is read and computed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from math import gcd
from typing import NamedTuple

from ikun.lowering.analysis.forms import evaluated
from ikun.lowering.analysis.narrow_values import Factor, unwidened
from ikun.lowering.analysis.offsets import flat_offset
from ikun.lowering.analysis.placement import Need
from ikun.lowering.array.matrix_operands import unguarded
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import INDEX, SMALL, Pointer, Value
from ikun.lowering.kernel.matrix_units import PLAIN, MatrixUnit
from ikun.lowering.schedule.analysis.nest import all_nodes, is_load, name_of
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.schedule.codegen.spans import period
from ikun.lowering.schedule.codegen.tile_masks import Side
from ikun.lowering.schedule.codegen.vector_access import Strip
from ikun.lowering.schedule.gpu.products.tilings import Tilings
from ikun.lowering.target import VECTOR_BYTES
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, subscripts, walk
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import BOOL, I64, U8, Scalar

_NEAR = 8  # elements, between the reads of lanes that still share sectors


class Corner(NamedTuple):
    """Where a tile starts along its outer axis and along the one that is summed over, and where that sum stops."""

    outer: Value
    inner: Value
    stop: Value | None  # None if no tile passes it


class _Run(NamedTuple):
    slot: Value  # where the thread keeps it
    outer: Value
    inner: Value
    place: Value  # in shared memory


def route_of(
    host: PlanBuilder, factor: Factor, unit: MatrixUnit, outer: Node, inner: Node
) -> tuple[type["Stager"], Node]:
    """How tiles of `factor` get to shared memory, and the axis along which their rows run there."""
    (value, dtype), width = factor, VECTOR_BYTES // factor.dtype.bytes
    axes, (conditions, load) = (inner, outer), _as_copied(host, value, unit)
    for var in axes if host.target.name == "cuda" and is_stored(host, Factor(load, dtype)) else ():
        if when_dense(host, load, var, width, conditions) != 0:
            return _Copier, var
    needs = evaluated(host.placement, [value], host.has)
    loads = [x for x in _loads(host, value, outer, inner) if needs.get(x) is Need.ALWAYS or host.placement.safe(x)]
    for var in axes:
        if any(when_dense(host, each, var, width) != 0 or _is_packed(each, var, width) for each in loads):
            return _Converter, var
    return _Gatherer, inner


def is_stored(host: PlanBuilder, factor: Factor) -> bool:
    """Whether `factor` is an element of memory, in the type that it is staged in."""
    return is_load(host, factor.value) and _buffer_type(host, factor.value) is factor.dtype


def is_copied(host: PlanBuilder, factor: Factor, unit: MatrixUnit, outer: Node, inner: Node) -> bool:
    """Whether tiles of `factor` go from memory to shared memory as they are, with no stop in registers."""
    return route_of(host, factor, unit, outer, inner)[0].is_copied


class Staging:
    """The tiles of one kernel, which lie one after another in its shared memory."""

    def __init__(self, code: ScalarCodegen, tilings: Tilings) -> None:
        self.code, self.k, self._pool = code, code.k, tilings.pool(code.k)
        self._threads, self._width = tilings.value(code.k, "THREADS"), tilings.reachable[0].constants["WIDTH"]
        self.clear()

    def clear(self) -> None:
        """Later tiles take the place of those so far."""
        self._end: Operand = 0
        self.has_copies = False

    def add(self, factor: Factor, unit: MatrixUnit, outer: Side, inner: Side, stages: Operand = 1) -> "Stager":
        k, host = self.k, self.code.host
        has_width = VECTOR_BYTES // factor.dtype.bytes == self._width  # which all of a kernel's wide accesses share
        kind, along = route_of(host, factor, unit, outer.var, inner.var) if has_width else (_Gatherer, inner.var)
        name = f"{name_of(host, factor.value)}_tile"
        tiles = k.make("view", Pointer(factor.dtype, "shared"), self._pool, self._end, name=name)
        stager = kind(self.code, factor, unit, outer, inner, self._threads, along is outer.var, tiles)
        self._end = k.add(self._end, k.mul(stages, stager.area, factor.dtype.bytes))
        self.has_copies |= kind.is_copied
        return stager

    def await_all(self) -> None:
        """Waits for the copies that this thread has started."""
        if self.has_copies:
            self.k.do("commit_copies")
            self.k.do("await_copies", 0)


def _buffer_type(host: PlanBuilder, load: Node) -> object:
    return host.buffers[host.where(subscripts(load)[0]).buffer].element


def _held_type(host: PlanBuilder, value: Node) -> Scalar:
    """A load waits in registers as it is in memory, since converting it would wait for it."""
    stored = _buffer_type(host, value) if is_load(host, value) else None
    return stored if isinstance(stored, Scalar) else value.dtype.working


def _loads(host: PlanBuilder, value: Node, *variables: Node) -> list[Node]:
    return [node for node in all_nodes(host, [value]) if is_load(host, node) and node.free >= {*variables}]


def unconverted(node: Node) -> Node:
    while node.op in ("cast", "tf32"):
        node = node.args[0]
    return node


def _is_packed(load: Node, var: Node, width: int) -> bool:
    """Whether each element that `load` reads along a row holds several values of `var`."""
    at = load.args[1]
    return load.dtype.is_integer and at.op in ("quotient", "shr") and at.args[0] is var and 0 < period(at) <= width


def _is_uniform(load: Node, var: Node, width: int) -> bool:
    uses = (node for node in walk([load], lambda node: var in node.free) if var in node.args)
    return all(use.op in ("quotient", "shr") and period(use) >= width for use in uses)


def _reach(host: PlanBuilder, load: Node, var: Node) -> Node:
    """How far along `var` copies may go."""
    array = subscripts(load)[0]
    return array.shape[-1] if array in host.zero_filled and load.args[1] is var else var.extent


def _as_copied(host: PlanBuilder, value: Node, unit: MatrixUnit) -> tuple[list[Node], Node]:
    """The conditions outside which a tile has zeros, and what it has inside. Lanes round fragments to tf32 later."""
    conditions, inner = unguarded(host.b, value)
    inner = unwidened(inner.args[0] if inner.op == "tf32" and unit is not PLAIN else inner)
    while inner.op == "guard":
        conditions, inner = [*conditions, inner.args[0]], inner.args[1]
    return conditions, inner


def _step(host: PlanBuilder, load: Node, var: Node) -> tuple[Node, int]:
    """`var` or its last digit, and how much further `load` reads for its next value: 0 unless that is near."""
    offset = flat_offset(host.b, *subscripts(load))
    steps = (atom for atom in offset.atoms if atom is var or (atom.op == "remainder" and atom.args[0] is var))
    found = ((atom, offset.split(atom)[0].value or 0) for atom in sorted(steps, key=hash))
    return next((each for each in found if 0 < abs(each[1]) <= _NEAR), (var, 0))


def when_dense(host: PlanBuilder, load: Node, var: Node, width: int, uniform: Sequence[Node] = ()) -> h.Expr:
    """The sizes at which each run of `width` values of `var` reads one aligned run, and has one value of `uniform`."""
    step, stride = _step(host, load, var)
    if stride != 1:
        return 0
    rest = flat_offset(host.b, *subscripts(load)).split(step)[1]
    uses = [node for node in walk([*rest.atoms, *uniform], lambda node: var in node.free) if var in node.args]
    if var in rest.atoms or any(use.op != "quotient" or use.args[1].free for use in uses):
        return 0
    lengths = [_reach(host, load, var), *(each.args[1] for each in (step, *uses) if each is not var)]
    conditions = []
    for multiple in (rest, *map(Polynomial.of, lengths)):
        for atoms, times in multiple.terms.items():
            sizes = (host.size(atom) for atom in atoms if not atom.free and host.knows(atom))
            conditions.append(h.divides(width // gcd(times, width), h.product(*sizes)))
    return h.every(*conditions)


class Stager(ABC):
    """`fetch` starts the loads of a tile, and `commit` finishes it; other work goes between them.

    Past the end of the outer axis a tile repeats the last elements, and past the end of the sum it has zeros.
    """

    is_copied = False  # whether it makes no stop in registers
    is_unrounded = False  # whether the tile has floats that are yet to become tf32

    def __init__(
        self,
        code: ScalarCodegen,
        factor: Factor,
        unit: MatrixUnit,
        outer: Side,
        inner: Side,
        threads: Value,
        transposed: bool,
        tiles: Value,
    ) -> None:
        """The rows of a tile run along `inner`, unless it is `transposed`."""
        self.code, self.k, self.tiles, self._unit = code, code.k, tiles, unit
        self.value, self.dtype = factor.before_rounding(factor.dtype), factor.dtype
        self.outer, self.inner, self.transposed, self._threads = outer, inner, transposed, threads
        self.name, self.chunk = name_of(code.host, factor.value), VECTOR_BYTES // factor.dtype.bytes
        self.area = self.k.mul(outer.length, inner.length)
        self._along = outer if transposed else inner
        self._reach = self._along.var.extent
        self.pitch = self._along.length
        self._each = self.k.prim("quotient", self.area, threads)
        # The swizzle permutes runs of `_grain` within a `span`. Lanes read words 8 at a time from 4 transposed rows.
        self._grain = self.chunk * (2 if transposed and unit.has_ldmatrix and factor.dtype.bytes == 4 else 1)
        self.span = gcd(int(self.k.number(self.pitch) or 0), 8 * self._grain)
        if transposed and unit is PLAIN:  # all lanes read one row, so no two rows meet in a bank
            self.span = 1
        self._prepare()

    def offset(self, outer: Operand, inner: Operand) -> Value:
        return self._swizzled(inner, outer) if self.transposed else self._swizzled(outer, inner)

    def _swizzled(self, row: Operand, column: Operand) -> Value:
        if self.span == 1:
            return self.k.add(self.k.mul(row, self.pitch), column)
        return self.k.make("swizzle", SMALL, row, column, self.pitch, attr=self._grain)

    @abstractmethod
    def fetch(self, corner: Corner, stage: Operand = 0) -> None: ...

    @abstractmethod
    def commit(self, corner: Corner, stage: Operand = 0) -> None: ...

    @abstractmethod
    def _prepare(self) -> None: ...

    @contextmanager
    def _runs(self, width: Operand, stage: Operand) -> Iterator[_Run]:
        """A loop over this thread's runs of `width` elements."""
        k = self.k
        with k.loop("slot", 0, self._each, width, "full") as slot, k.also_for(self.value.origins):
            band, row, column = self._place(slot, width)
            row.name, column.name = "row", "column"
            place = k.add(k.mul(stage, self.area), k.mul(band, self.pitch), self._swizzled(row, column), name="to")
            row = k.add(band, row)
            yield _Run(slot, column, row, place) if self.transposed else _Run(slot, row, column, place)

    def _place(self, slot: Value, width: Operand) -> tuple[Operand, Value, Value]:
        """A run's row, as a multiple of 8 and the rest, and its column.

        The swizzle repeats every 8 rows, so with the row taken apart a thread needs one address for all its runs.
        """
        k = self.k
        unit = gcd(*(int(k.number(each) or 1) for each in (self._threads, self.pitch)))  # so that little is left to do
        threads, pitch = (k.prim("quotient", each, unit) for each in (self._threads, self.pitch))
        rest = k.prim("remainder", first := k.mul(slot, threads), k.mul(pitch, 8))
        band = k.prim("quotient", k.prim("sub", first, rest), pitch, name="rows_down")
        at = k.add(k.mul(rest, unit), k.mul(k.place("thread_index"), width))
        return band, k.prim("quotient", at, self.pitch), k.prim("remainder", at, self.pitch)

    def _indices(self, corner: Corner, outer: Value, inner: Value, width: Operand = 1) -> Mapping[Node, Value]:
        """Those of the run of `width` elements that stands in for the one at that place."""
        k = self.k

        def index(side: Side, start: Value, at: Value, may_pass: bool, name: str) -> Value:
            if not may_pass:
                return k.add(start, at, name=name)
            end, run = (self._reach, width) if side is self._along else (side.var.extent, 1)
            last = k.prim("sub", self.code.index(end), run)
            return k.prim("min", k.add(start, at), last, name=name)

        return {
            self.outer.var: index(self.outer, corner.outer, outer, not self.outer.is_whole, "line"),
            self.inner.var: index(self.inner, corner.inner, inner, bool(corner.stop), "term"),
        }

    def _is_inside(self, corner: Corner, inner: Value) -> Value | None:
        return corner.stop and self.k.prim("lt", self.k.add(corner.inner, inner), corner.stop)

    def _zero(self) -> Value:
        k = self.k
        return k.make("bitcast", self.dtype, k.const(0, U8)) if self.dtype.is_fp8 else k.const(0, self.dtype.working)


class _Copier(Stager):
    """The tile is copied in the background."""

    is_copied = True

    def _prepare(self) -> None:
        host, var = self.code.host, self._along.var
        self._conditions, load = _as_copied(host, self.value, self._unit)
        self._array, self._at = subscripts(load)
        self._reach, self.is_unrounded = _reach(host, load, var), unguarded(host.b, self.value)[1].op == "tf32"
        self.k.aligned += h.conjuncts(when_dense(host, load, var, self.chunk, self._conditions))
        self.k.needs_alignment(host.where(self._array).buffer)
        self.code.index(self._reach)
        later = all_nodes(host, [*self._conditions[1:], *self._at]) if self._conditions else ()
        self._is_wary = any(node.fallible or is_load(host, node) for node in later)

    def fetch(self, corner: Corner, stage: Operand = 0) -> None:
        code, k, width = self.code, self.k, self.k.constant("WIDTH")
        with (
            self._runs(width, stage) as (_, outer, inner, place),
            code.scope(self._indices(corner, outer, inner, width)),
        ):
            source, inside = code.view(self._array).pointer, self._is_inside(corner, inner)
            tests, offset = self._in_turn() if self._is_wary else self._at_once()
            valid = [reduce(partial(k.prim, "and"), tests)] if (tests := [*tests, *filter(None, [inside])]) else []
            k.do("copy_async", self.tiles, place, source, offset, width, *valid)

    def _at_once(self) -> tuple[list[Value], Value]:
        """The conditions for a run, and its offset."""
        return list(map(self.code.value, self._conditions)), self.code.offset(self._array, self._at)

    def _in_turn(self) -> tuple[list[Value], Value]:
        """The same, with each computed only if the conditions before it hold."""
        code, k = self.code, self.k
        is_valid, offset = k.variable(k.const(False, BOOL), "is_valid"), k.variable(k.const(0, INDEX), "offset")
        with ExitStack() as arms:
            for condition in self._conditions:
                arms.enter_context(code.when(code.value(condition)))
            k.store(offset, None, k.cast(code.offset(self._array, self._at), INDEX))
            k.store(is_valid, None, k.const(True, BOOL))
        return [k.load(is_valid)], k.load(offset)

    def commit(self, corner: Corner, stage: Operand = 0) -> None:
        pass


class _Converter(Stager):
    """Wide loads wait in registers, and the operand is computed from them on their way to the tile."""

    def _prepare(self) -> None:
        self._strip = strip = Strip(self.code, self._along.var, [self.value])
        strip.widen(self.chunk, dense=True)
        strip.require_whole()
        host, runs = self.code.host, self.k.prim("quotient", self._each, strip.lanes_count)
        self._packs, needs = strip.declare(runs), evaluated(host.placement, [self.value], host.has)
        loads = (node for node in needs if needs[node] is Need.ALWAYS and is_load(host, node))
        self._shared = {  # by the elements of a run: packed fields, the scale of a group
            load: self.k.local(_held_type(host, load), runs, f"{name_of(host, load)}_words")
            for load in loads
            if load.free & {strip.var, self.inner.var} and _is_uniform(load, strip.var, self.chunk)
        }

    def fetch(self, corner: Corner, stage: Operand = 0) -> None:
        width = self._strip.lanes_count
        with (
            self._runs(width, stage) as (slot, outer, inner, _),
            self.code.scope(at := self._indices(corner, outer, inner, width)),
        ):
            self._strip.fetch(at[self._along.var], self._packs, slot)
            for load, words in self._shared.items():
                self.k.store(words, self.k.prim("quotient", slot, width), self.code.value(load))

    def commit(self, corner: Corner, stage: Operand = 0) -> None:
        code, k, strip, width = self.code, self.k, self._strip, self._strip.lanes_count
        with (
            self._runs(width, stage) as (slot, outer, inner, place),
            code.scope(at := self._indices(corner, outer, inner, width)),
        ):
            results = k.local(self.dtype, width, f"{self.name}_run")
            shared = {load: k.load(words, k.prim("quotient", slot, width)) for load, words in self._shared.items()}
            # This changes nothing, but tells the compiler where in a packed word each field is.
            first = k.prim("bit_and", at[strip.var], k.prim("neg", width)) if shared else at[strip.var]
            with strip.lanes(first, self._packs, slot), code.scope(shared):
                k.store(results, strip.lane, k.cast(code.value(self.value), self.dtype.working))
            k.do("store_pack", results, 0, self.tiles, place, width)
            if inside := self._is_inside(corner, inner):  # a store that is seldom made beats a choice for each element
                with k.when(k.prim("not", inside)):
                    zeros = k.local(self.dtype, width, "zeros")
                    with strip.each_lane() as lane:
                        k.store(zeros, lane, self._zero())
                    k.do("store_pack", zeros, 0, self.tiles, place, width)


class _Gatherer(Stager):
    """Each element is loaded by itself, as those of a convolution's windows are. A thread stores 16 bytes at once."""

    def _prepare(self) -> None:
        host, self._loaded = self.code.host, unconverted(self.value)
        loads = _loads(host, self._loaded, self.outer.var, self.inner.var)
        pitch = int(self.k.number(self.pitch) or 1)  # a template constant is a power of two
        self._lanes_across = pitch.bit_count() == 1 and any(_step(host, load, self.outer.var)[1] for load in loads)
        # An offset is a sum of one part for each axis, which the elements of a row or a column then share.
        self._offsets, flat = dict[Node, Polynomial](), dict[Node, Node]()
        for load in (each for each in loads if each.free <= self._loaded.free and _is_affine(host, each)):
            (array, indices), offset = subscripts(load), host.b.state(I64)
            self._offsets[offset] = flat_offset(host.b, array, indices)
            flat[load] = host.b.index(array, *[host.b.zero] * (len(indices) - 1), offset)
        (self._read,) = replaced(host.b, [self._loaded], flat)
        self._items = self.k.local(_held_type(host, self._loaded), self._each, f"{self.name}_items")

    def _place(self, slot: Value, width: Operand) -> tuple[Operand, Value, Value]:
        if not self._lanes_across:
            return super()._place(slot, width)
        k, thread = self.k, self.k.place("thread_index")
        lanes = k.prim("quotient", k.mul(self._threads, width), self.pitch, name="lanes_across")
        row = k.add(k.mul(k.prim("quotient", slot, width), lanes), k.prim("remainder", thread, lanes))
        return 0, row, k.mul(k.prim("quotient", thread, lanes), width)

    def _digit(self, node: Node) -> Value:
        k = self.k
        if node.op not in ("quotient", "remainder"):
            return k.cast(self.code.index(node), INDEX)
        divisor = self.code.index(node.args[1])  # it may be known to be positive only in the load's own arm
        return k.prim(node.op, self._digit(node.args[0]), divisor if k.number(divisor) else k.prim("max", divisor, 1))

    def _offset(self, offset: Polynomial) -> Value:
        k, parts = self.k, (list[Value](), list[Value]())
        for atoms, times in offset.terms.items():
            factors = map(self._digit, sorted(atoms, key=lambda atom: bool(atom.free)))
            parts[any(self.inner.var in atom.free for atom in atoms)].append(k.mul(k.const(times, INDEX), *factors))
        return k.add(k.add(*parts[0], name="line_start"), k.add(*parts[1], name="term_offset"))

    def fetch(self, corner: Corner, stage: Operand = 0) -> None:
        code, k = self.code, self.k
        with (
            self._runs(self.chunk, stage) as (slot, outer, inner, _),
            k.loop("e", 0, self.chunk, unroll="full") as v,
            code.scope(self._indices(corner, outer, k.add(inner, v))),
            code.scope({node: self._offset(offset) for node, offset in self._offsets.items()}),
        ):
            k.store(self._items, k.add(slot, v), code.value(self._read))

    def commit(self, corner: Corner, stage: Operand = 0) -> None:
        code, k = self.code, self.k
        with self._runs(self.chunk, stage) as (slot, _, inner, place):
            results = k.local(self.dtype, self.chunk, f"{self.name}_run")
            with k.loop("e", 0, self.chunk, unroll="full") as v, code.scope():
                code.define(self._loaded, k.cast(k.load(self._items, k.add(slot, v)), self._loaded.dtype.working))
                k.store(results, v, k.cast(code.value(self.value), self.dtype.working))
                if inside := self._is_inside(corner, k.add(inner, v)):
                    with k.when(k.prim("not", inside)):
                        k.store(results, v, self._zero())
            k.do("store_pack", results, 0, self.tiles, place, self.chunk)


def _is_affine(host: PlanBuilder, load: Node) -> bool:
    """Whether the offset of `load` is made of sizes, loop indices and their digits, and so may be computed anywhere."""

    def is_digit(node: Node) -> bool:
        if node.op in ("quotient", "remainder"):
            return is_digit(node.args[0]) and host.knows(node.args[1])
        return node.op in ("var", "size")

    return all(map(is_digit, flat_offset(host.b, *subscripts(load)).atoms))
