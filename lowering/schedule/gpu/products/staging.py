"""Brings tiles of an operand to shared memory, the way that suits how it is read and computed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from ikun.lowering.analysis.narrow_values import Factor
from ikun.lowering.analysis.offsets import flat_offset, stride
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import SMALL, Pointer, Value
from ikun.lowering.schedule.analysis.nest import all_nodes, is_load, name_of
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.schedule.codegen.vector_access import Strip
from ikun.lowering.target import VECTOR_BYTES
from ikun.model.ir.node import Node, subscripts
from ikun.model.ir.scalars import U8

THREADS = 128


class Side(NamedTuple):
    """An axis of a tile."""

    var: Node
    length: Value


class Corner(NamedTuple):
    """Where a tile starts along its outer axis and along the one that is summed over, and where that sum stops."""

    outer: Value
    inner: Value
    stop: Value | None  # None if no tile passes it


def shared_pool(k: KernelWriter, most_bytes: int) -> Value:
    """The bytes that a kernel's tiles are cut from. On CUDA each launch asks for its own number."""
    if k.host.target.name == "cuda":
        return k.make("dynamic_shared", Pointer(U8, "shared"), name="shared_memory")
    return k.shared(U8, most_bytes, "shared_memory")


def is_copied(host: PlanBuilder, factor: Factor, outer: Node, inner: Node) -> bool:
    """Whether tiles of `factor` go from memory to shared memory as they are, with no stop in registers."""
    value, dtype = factor
    if host.target.name != "cuda" or not is_load(host, value) or not _dense_axis(host, factor, outer, inner):
        return False
    return host.buffers[host.where(subscripts(value)[0]).buffer].element is dtype


def stager(code: ScalarCodegen, factor: Factor, outer: Side, inner: Side) -> "Stager":
    if along := _dense_axis(code.host, factor, outer.var, inner.var):
        kind = _Copier if is_copied(code.host, factor, outer.var, inner.var) else _Converter
        return kind(code, factor, outer, inner, along is outer.var, along is outer.var)
    across = any(stride(code.host.b, load, outer.var) in (1, -1) for load in _loads(code.host, factor, inner.var))
    return _Gatherer(code, factor, outer, inner, False, across)


def _loads(host: PlanBuilder, factor: Factor, *variables: Node) -> list[Node]:
    return [node for node in all_nodes(host, [factor.value]) if is_load(host, node) and node.free >= {*variables}]


def _dense_axis(host: PlanBuilder, factor: Factor, outer: Node, inner: Node) -> Node | None:
    """The axis along which `factor` can be read 16 bytes at a time, and be kept so for the matrix unit."""
    width, loads = VECTOR_BYTES // factor.dtype.bytes, _loads(host, factor, outer, inner)

    def is_dense(load: Node, var: Node) -> bool:
        offset = flat_offset(host.b, *subscripts(load))
        steps = (atom for atom in offset.atoms if atom is var or (atom.op == "remainder" and atom.args[0] is var))
        if not (step := next((atom for atom in steps if offset.split(atom)[0].value == 1), None)):
            return False
        if step is not var and step.args[1].op == "const" and step.args[1].attr % width:
            return False
        rest = offset.split(step)[1]
        is_whole = var.extent.op != "const" or var.extent.attr % width == 0
        return is_whole and all(n % width == 0 or any(not a.free for a in atoms) for atoms, n in rest.terms.items())

    can_transpose = host.target.name != "cuda" or factor.dtype.bytes == 2  # as `ldmatrix` can
    sure = [load for load in loads if load is factor.value or host.placement.safe(load) or not _is_in_arm(factor, load)]
    return next((var for var in (inner, outer)[: 1 + can_transpose] if any(is_dense(x, var) for x in sure)), None)


def _is_in_arm(factor: Factor, load: Node) -> bool:
    node = factor.value
    while node.op in ("cast", "tf32"):
        node = node.args[0]
    return node is not load


class Stager:
    """`fetch` starts the loads of a tile, and `commit` finishes it; other work goes between them.

    Past the end of the outer axis a tile repeats the last elements, and past the end of the sum it has zeros.
    """

    is_asynchronous = False

    def __init__(
        self, code: ScalarCodegen, factor: Factor, outer: Side, inner: Side, transposed: bool, lanes_across: bool
    ) -> None:
        """The rows of a tile run along `inner`, unless it is `transposed`; so do lanes, unless `lanes_across`."""
        self.code, self.k, self.value, self.dtype = code, code.k, factor.value, factor.dtype
        self.outer, self.inner, self.transposed, self._lanes_across = outer, inner, transposed, lanes_across
        self.name, self.chunk = name_of(code.host, factor.value), VECTOR_BYTES // factor.dtype.bytes
        self.area = self.k.mul(outer.length, inner.length)
        self.pitch = (outer if transposed else inner).length
        self._each = self.k.prim("quotient", self.area, THREADS)
        self._prepare()

    def place(self, pool: Value, start: Operand, stages: Operand = 1) -> Value:
        """Puts that many tiles at byte `start` of `pool`, and gives the byte after them."""
        k = self.k
        self.tiles = k.make("view", Pointer(self.dtype, "shared"), pool, start, name=f"{self.name}_tile")
        return k.add(start, k.mul(stages, self.area, self.dtype.bytes))

    def offset(self, outer: Operand, inner: Operand) -> Value:
        row, column = (inner, outer) if self.transposed else (outer, inner)
        return self.k.make("swizzle", SMALL, row, column, self.pitch, attr=self.chunk)

    def fetch(self, corner: Corner, stage: Operand = 0) -> None:
        raise NotImplementedError

    def commit(self, corner: Corner, stage: Operand = 0) -> None:
        raise NotImplementedError

    def _prepare(self) -> None:
        raise NotImplementedError

    @contextmanager
    def _runs(self, width: Operand) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over this thread's runs of `width` elements: where it keeps each, and its place along both axes."""
        k = self.k
        with k.loop("slot", 0, self._each, width, "full") as slot, k.also_for(self.value.origins):
            at = k.add(k.mul(slot, THREADS), k.mul(k.place("thread_index"), width), name="at")
            if self._lanes_across and not self.transposed:
                run = k.add(k.mul(k.prim("quotient", slot, width), THREADS), k.place("thread_index"), name="run")
                row = k.prim("remainder", run, self.outer.length, name="row")
                yield slot, row, k.mul(k.prim("quotient", run, self.outer.length), width, name="column")
            else:
                row, column = (
                    k.prim("quotient", at, self.pitch, name="row"),
                    k.prim("remainder", at, self.pitch, name="column"),
                )
                yield (slot, column, row) if self.transposed else (slot, row, column)

    def _indices(self, corner: Corner, outer: Value, inner: Value, width: Operand = 1) -> Mapping[Node, Value]:
        """Those of the run of `width` elements that stands in for the one at that place."""
        k, found = self.k, {}
        for side, start, at, name in (
            (self.outer, corner.outer, outer, "line"),
            (self.inner, corner.inner, inner, "k"),
        ):
            found[side.var] = k.add(start, at, name=f"{self.name}_{name}")
            if corner.stop if side is self.inner else not is_whole(self.code, side):
                length = width if side.length is self.pitch and (side is self.outer) == self.transposed else 1
                last = k.prim("sub", self.code.index(side.var.extent), length)
                found[side.var].name = ""
                found[side.var] = k.prim("min", found[side.var], last, name=f"{self.name}_{name}")
        return found

    def _is_inside(self, corner: Corner, inner: Value) -> Value | None:
        return corner.stop and self.k.prim("lt", self.k.add(corner.inner, inner), corner.stop)

    def _keep(self, results: Value, at: Value, inside: Value | None) -> None:
        k, value = self.k, self.k.cast(self.code.value(self.value), self.dtype.working)
        if not inside:
            k.store(results, at, value)
        elif self.dtype.is_fp8:  # it has no constants
            bits = k.prim("select", inside, k.make("bitcast", U8, value), k.const(0, U8))
            k.store(results, at, k.make("bitcast", self.dtype, bits))
        else:
            k.store(results, at, k.prim("select", inside, value, k.const(0, self.dtype.working)))

    def _start(self, stage: Operand, outer: Value, inner: Value) -> Value:
        return self.k.add(self.k.mul(stage, self.area), self.offset(outer, inner), name="place")


def is_whole(code: ScalarCodegen, side: Side) -> bool:
    """Whether tiles are known to cover the axis exactly."""
    extent, length = side.var.extent, code.k.number(side.length)
    return bool(length and extent.op == "const" and extent.attr % length == 0)


class _Converter(Stager):
    """Wide loads wait in registers, and the operand is computed from them on their way to the tile."""

    def _prepare(self) -> None:
        self._strip = strip = Strip(self.code, (self.outer if self.transposed else self.inner).var, [self.value])
        strip.widen(self.chunk)
        strip.require_whole()
        self._packs = strip.declare(self.k.prim("quotient", self._each, strip.lanes_count))

    def fetch(self, corner: Corner, stage: Operand = 0) -> None:
        width = self._strip.lanes_count
        with (
            self._runs(width) as (slot, outer, inner),
            self.code.scope(at := self._indices(corner, outer, inner, width)),
        ):
            self._strip.fetch(at[self._strip.var], self._packs, slot)

    def commit(self, corner: Corner, stage: Operand = 0) -> None:
        k, strip, width = self.k, self._strip, self._strip.lanes_count
        with (
            self._runs(width) as (slot, outer, inner),
            self.code.scope(at := self._indices(corner, outer, inner, width)),
        ):
            results, inside = k.local(self.dtype, width, f"{self.name}_run"), self._is_inside(corner, inner)
            with strip.lanes(at[strip.var], self._packs, slot):
                self._keep(results, strip.lane, inside)
            k.do("store_pack", results, 0, self.tiles, self._start(stage, outer, inner), width)


class _Copier(_Converter):
    """The tile is copied in the background."""

    is_asynchronous = True

    def fetch(self, corner: Corner, stage: Operand = 0) -> None:
        code, width, (array, indices) = self.code, self._strip.lanes_count, subscripts(self.value)
        with self._runs(width) as (_, outer, inner), code.scope(self._indices(corner, outer, inner, width)):
            source = code.view(array).pointer, code.offset(array, indices)
            inside = filter(None, [self._is_inside(corner, inner)])
            self.k.do("copy_async", self.tiles, self._start(stage, outer, inner), *source, width, *inside)

    def commit(self, corner: Corner, stage: Operand = 0) -> None:
        pass


class _Gatherer(Stager):
    """Each element is loaded by itself, as those of a convolution's windows are. A thread stores 16 bytes at once."""

    def _prepare(self) -> None:
        self._loaded = self.value
        while self._loaded.op in ("cast", "tf32"):
            self._loaded = self._loaded.args[0]
        dtype = self._loaded.dtype if self._loaded.op == "index" else self._loaded.dtype.working
        is_stored_wider = dtype.is_half and self.code.host.buffers[self._buffer].element is not dtype
        self._items = self.k.local(dtype.working if is_stored_wider else dtype, self._each, f"{self.name}_items")

    @property
    def _buffer(self) -> str:
        return self.code.host.where(subscripts(self._loaded)[0]).buffer

    def fetch(self, corner: Corner, stage: Operand = 0) -> None:
        code, k = self.code, self.k
        with (
            self._runs(self.chunk) as (slot, outer, inner),
            k.loop("v", 0, self.chunk, unroll="full") as v,
            code.scope(self._indices(corner, outer, k.add(inner, v))),
        ):
            k.store(self._items, k.add(slot, v), code.value(self._loaded))

    def commit(self, corner: Corner, stage: Operand = 0) -> None:
        code, k = self.code, self.k
        with self._runs(self.chunk) as (slot, outer, inner):
            results = k.local(self.dtype, self.chunk, f"{self.name}_run")
            with k.loop("v", 0, self.chunk, unroll="full") as v, code.scope():
                code.define(self._loaded, k.load(self._items, k.add(slot, v)))
                self._keep(results, v, self._is_inside(corner, k.add(inner, v)))
            k.do("store_pack", results, 0, self.tiles, self._start(stage, outer, inner), self.chunk)
