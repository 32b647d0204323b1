"""Brings tiles of an operand to shared memory, the way that suits how it is read and computed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from math import gcd
from typing import NamedTuple

from ikun.lowering.analysis.narrow_values import Factor
from ikun.lowering.analysis.offsets import flat_offset
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import INDEX, SMALL, Pointer, Value
from ikun.lowering.kernel.matrix_units import PLAIN, SIMDGROUP, MatrixUnit
from ikun.lowering.schedule.analysis.nest import all_nodes, is_load, name_of
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.schedule.codegen.tile_masks import Side
from ikun.lowering.schedule.codegen.vector_access import Strip
from ikun.lowering.schedule.gpu.products.tilings import Tilings
from ikun.lowering.target import VECTOR_BYTES
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, subscripts, walk
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import I64, U8, Scalar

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


def is_copied(host: PlanBuilder, factor: Factor, unit: MatrixUnit, outer: Node, inner: Node) -> bool:
    """Whether tiles of `factor` go from memory to shared memory as they are, with no stop in registers."""
    value, dtype = factor
    if host.target.name != "cuda" or not is_load(host, value) or not _dense_axis(host, factor, unit, outer, inner):
        return False
    return _buffer_type(host, value) is dtype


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
        kind: type[Stager] = _Gatherer
        has_width = VECTOR_BYTES // factor.dtype.bytes == self._width  # which all of a kernel's wide accesses share
        if along := _dense_axis(host, factor, unit, outer.var, inner.var) if has_width else None:
            kind = _Copier if is_copied(host, factor, unit, outer.var, inner.var) else _Converter
        name = f"{name_of(host, factor.value)}_tile"
        tiles = k.make("view", Pointer(factor.dtype, "shared"), self._pool, self._end, name=name)
        stager = kind(self.code, factor, unit, outer, inner, self._threads, along is outer.var, tiles)
        self._end = k.add(self._end, k.mul(stages, stager.area, factor.dtype.bytes))
        self.has_copies |= kind is _Copier
        return stager

    def await_all(self) -> None:
        """Waits for the copies that this thread has started."""
        if self.has_copies:
            self.k.do("commit_copies")
            self.k.do("await_copies", 0)


def _buffer_type(host: PlanBuilder, load: Node) -> object:
    return host.buffers[host.where(subscripts(load)[0]).buffer].element


def _loads(host: PlanBuilder, value: Node, *variables: Node) -> list[Node]:
    return [node for node in all_nodes(host, [value]) if is_load(host, node) and node.free >= {*variables}]


def unconverted(node: Node) -> Node:
    while node.op in ("cast", "tf32"):
        node = node.args[0]
    return node


def _dense_axis(host: PlanBuilder, factor: Factor, unit: MatrixUnit, outer: Node, inner: Node) -> Node | None:
    """The axis along which `factor` can be read 16 bytes at a time, and be kept so for the matrix unit."""
    value, width = factor.value, VECTOR_BYTES // factor.dtype.bytes
    loads = [
        load for load in _loads(host, value, outer, inner) if load is unconverted(value) or host.placement.safe(load)
    ]
    can_transpose = unit in (PLAIN, SIMDGROUP) or factor.dtype.bytes == 2  # as `ldmatrix` can
    axes = (inner, outer)[: 1 + can_transpose]
    return next((var for var in axes if any(_when_dense(host, load, var, width) != 0 for load in loads)), None)


def _step(host: PlanBuilder, load: Node, var: Node) -> tuple[Node, int]:
    """`var` or its last digit, and how much further `load` reads for its next value: 0 unless that is near."""
    offset = flat_offset(host.b, *subscripts(load))
    steps = (atom for atom in offset.atoms if atom is var or (atom.op == "remainder" and atom.args[0] is var))
    found = ((atom, offset.split(atom)[0].value or 0) for atom in sorted(steps, key=hash))
    return next((each for each in found if 0 < abs(each[1]) <= _NEAR), (var, 0))


def _when_dense(host: PlanBuilder, load: Node, var: Node, width: int) -> h.Expr:
    """The sizes at which each run of `width` values of `var` reads one aligned run of elements."""
    step, stride = _step(host, load, var)
    if stride != 1:
        return 0
    rest = flat_offset(host.b, *subscripts(load)).split(step)[1]
    uses = [node for node in walk(rest.atoms, lambda node: var in node.free) if var in node.args]
    if var in rest.atoms or any(use.op != "quotient" or use.args[1].free for use in uses):
        return 0
    lengths = [var.extent, *(each.args[1] for each in (step, *uses) if each is not var)]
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
        self.code, self.k, self.tiles = code, code.k, tiles
        self.value, self.dtype = factor.before_rounding(factor.dtype), factor.dtype
        self.outer, self.inner, self.transposed, self._threads = outer, inner, transposed, threads
        self.name, self.chunk = name_of(code.host, factor.value), VECTOR_BYTES // factor.dtype.bytes
        self.area = self.k.mul(outer.length, inner.length)
        self._along = outer if transposed else inner
        self.pitch = self._along.length
        self._each = self.k.prim("quotient", self.area, threads)
        self.span = gcd(int(self.k.number(self.pitch) or 0), 8 * self.chunk)  # within which the swizzle permutes
        if transposed and unit is PLAIN:  # all lanes read one row, so no two rows meet in a bank
            self.span = 1
        self._prepare()

    def offset(self, outer: Operand, inner: Operand) -> Value:
        return self._swizzled(inner, outer) if self.transposed else self._swizzled(outer, inner)

    def _swizzled(self, row: Operand, column: Operand) -> Value:
        if self.span == 1:
            return self.k.add(self.k.mul(row, self.pitch), column)
        return self.k.make("swizzle", SMALL, row, column, self.pitch, attr=self.chunk)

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
            place = k.add(k.mul(stage, self.area), k.mul(band, self.pitch), self._swizzled(row, column), name="place")
            row = k.add(band, row)
            yield _Run(slot, column, row, place) if self.transposed else _Run(slot, row, column, place)

    def _place(self, slot: Value, width: Operand) -> tuple[Operand, Value, Value]:
        """A run's row, as a multiple of 8 and the rest, and its column.

        The swizzle repeats every 8 rows, so with the row taken apart a thread needs one address for all its runs.
        """
        k = self.k
        period, first = k.mul(self.pitch, 8), k.mul(slot, self._threads)
        at = k.add(k.prim("remainder", first, period), k.mul(k.place("thread_index"), width), name="at")
        band = k.mul(k.prim("quotient", first, period), 8, name="band")
        return band, k.prim("quotient", at, self.pitch), k.prim("remainder", at, self.pitch)

    def _indices(self, corner: Corner, outer: Value, inner: Value, width: Operand = 1) -> Mapping[Node, Value]:
        """Those of the run of `width` elements that stands in for the one at that place."""
        k = self.k

        def index(side: Side, start: Value, at: Value, may_pass: bool, name: str) -> Value:
            if not may_pass:
                return k.add(start, at, name=name)
            last = k.prim("sub", self.code.index(side.var.extent), width if side is self._along else 1)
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

    def _prepare(self) -> None:
        host = self.code.host
        self.k.aligned += h.conjuncts(_when_dense(host, self.value, self._along.var, self.chunk))
        self.k.needs_alignment(host.where(subscripts(self.value)[0]).buffer)

    def fetch(self, corner: Corner, stage: Operand = 0) -> None:
        code, width, (array, indices) = self.code, self.k.constant("WIDTH"), subscripts(self.value)
        with (
            self._runs(width, stage) as (_, outer, inner, place),
            code.scope(self._indices(corner, outer, inner, width)),
        ):
            source = code.view(array).pointer, code.offset(array, indices)
            inside = filter(None, [self._is_inside(corner, inner)])
            self.k.do("copy_async", self.tiles, place, *source, width, *inside)

    def commit(self, corner: Corner, stage: Operand = 0) -> None:
        pass


class _Converter(Stager):
    """Wide loads wait in registers, and the operand is computed from them on their way to the tile."""

    def _prepare(self) -> None:
        self._strip = strip = Strip(self.code, self._along.var, [self.value])
        strip.widen(self.chunk)
        strip.require_whole()
        self._packs = strip.declare(self.k.prim("quotient", self._each, strip.lanes_count))

    def fetch(self, corner: Corner, stage: Operand = 0) -> None:
        width = self._strip.lanes_count
        with (
            self._runs(width, stage) as (slot, outer, inner, _),
            self.code.scope(at := self._indices(corner, outer, inner, width)),
        ):
            self._strip.fetch(at[self._along.var], self._packs, slot)

    def commit(self, corner: Corner, stage: Operand = 0) -> None:
        code, k, strip, width = self.code, self.k, self._strip, self._strip.lanes_count
        with (
            self._runs(width, stage) as (slot, outer, inner, place),
            code.scope(at := self._indices(corner, outer, inner, width)),
        ):
            results = k.local(self.dtype, width, f"{self.name}_run")
            with strip.lanes(at[strip.var], self._packs, slot):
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
        for load in filter(partial(_is_affine, host), loads):
            (array, indices), offset = subscripts(load), host.b.state(I64)
            self._offsets[offset] = flat_offset(host.b, array, indices)
            flat[load] = host.b.index(array, *[host.b.zero] * (len(indices) - 1), offset)
        (self._read,) = replaced(host.b, [self._loaded], flat)
        stored = _buffer_type(host, self._loaded) if is_load(host, self._loaded) else None
        dtype = stored if isinstance(stored, Scalar) else self._loaded.dtype.working
        self._items = self.k.local(dtype, self._each, f"{self.name}_items")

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
