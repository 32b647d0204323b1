"""Finds the loads that read an element's neighbours, and groups those of one array."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from math import prod
from typing import NamedTuple

from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.model.ir.node import PRIMITIVES, Node, subscripts, walk
from ikun.model.ir.polynomial import Polynomial

ROWS, COLUMNS = 0, 1
FARTHEST = 64
LONGEST_UNROLLED = FARTHEST + 1
_DEEPEST = 8  # shifts of shifts along one axis
_WIDEST_STRIDE = 4


class Border(Enum):
    """What a neighbour beyond the end of an axis is."""

    CLAMPED = "the last element"
    WRAPPED = "an element from the other end"


class Tap(NamedTuple):
    """An index that is `stride` times an axis's variable, plus `shift`.

    With no `border` it is in range wherever it is evaluated.
    """

    shift: Polynomial  # in the variables of loops that can be unrolled
    low: int
    high: int  # beyond the `stride` cells that are an element's own
    border: Border | None
    stride: int = 1
    overruns: bool = False  # the array may lack an element's own cells

    @property
    def shifts(self) -> int:
        """At most how many shifts it stands for."""
        return prod(int(var.extent.attr) for var in frozenset[Node]().union(*(atom.free for atom in self.shift.atoms)))


class Read(NamedTuple):
    """A load as a tap along each axis of a tile. One that is the same in every row has no `row`."""

    load: Node
    row: Tap | None
    column: Tap

    @property
    def taps(self) -> list[Tap]:
        return [self.row, self.column] if self.row else [self.column]

    def tap(self, axis: int) -> Tap | None:
        return self.row if axis == ROWS else self.column


class Reach(NamedTuple):
    """How far taps go along one axis."""

    before: int = 0
    after: int = 0
    border: Border | None = None

    @property
    def halo(self) -> int:
        return self.before + self.after

    def agrees(self, other: "Tap | Reach") -> bool:
        return None in (self.border, other.border) or self.border is other.border

    def join(self, other: "Reach") -> "Reach":
        return Reach(max(self.before, other.before), max(self.after, other.after), self.border or other.border)

    def then(self, other: "Reach") -> "Reach":
        """How far the taps `other` go from the ends of this."""
        return Reach(self.before + other.before, self.after + other.after)

    def including(self, tap: Tap) -> "Reach":
        return self.join(Reach(-tap.low, tap.high, tap.border))


@dataclass(eq=False)
class Neighbourhood:
    """The reads of one plane of an array, or of all the fields of an array of records."""

    array: Node
    indices: tuple[Node | None, ...]  # all but the last; None stands for the row
    strides: tuple[int, int] = (1, 1)  # down, and across
    rounds: tuple[Node, ...] = ()  # the variables of unrolled loops that pick the plane
    rows: Reach = field(default_factory=Reach)
    columns: Reach = field(default_factory=Reach)
    reads: list[Read] = field(default_factory=list)

    @property
    def has_rows(self) -> bool:
        return None in self.indices

    @property
    def has_halo(self) -> bool:
        return bool(self.rows.halo or self.columns.halo)

    @property
    def overruns(self) -> bool:
        return any(read.column.overruns for read in self.reads)

    @property
    def is_plain(self) -> bool:
        """Whether it is one plane, with a cell for each element of the tile."""
        overruns = any(tap.overruns for read in self.reads for tap in read.taps)
        return self.strides == (1, 1) and not self.rounds and not overruns

    @property
    def copies(self) -> int:
        return prod(int(var.extent.attr) for var in self.rounds)

    def reach(self, axis: int) -> Reach:
        return self.rows if axis == ROWS else self.columns

    def length(self, axis: int) -> Node:
        """The array's, along an axis of the tile that it has."""
        return self.array.shape[self.indices.index(None) if axis == ROWS else -1]

    def widen(self, axis: int, reach: Reach) -> None:
        if axis == ROWS:
            self.rows = self.rows.join(reach)
        else:
            self.columns = self.columns.join(reach)

    def takes(self, read: Read) -> bool:
        return self.columns.agrees(read.column) and (not read.row or self.rows.agrees(read.row))

    def add(self, read: Read) -> None:
        self.reads.append(read)
        self.columns = self.columns.including(read.column)
        self.rows = self.rows.including(read.row) if read.row else self.rows


def widest(reaches: Iterable[Reach]) -> Reach | None:
    """What covers them all, if their borders agree."""
    joined = Reach()
    for reach in reaches:
        if not joined.agrees(reach):
            return None
        joined = joined.join(reach)
    return joined


def is_unrollable(var: Node) -> bool:
    return var.op == "var" and var.extent.op == "const" and var.extent.attr <= LONGEST_UNROLLED


def unrolled_work(nodes: Iterable[Node], variables: Sequence[Node]) -> int:
    """The loads for one element and the operations on them, once its loops are unrolled. `nodes` are in order."""
    data: set[Node] = set()
    for node in nodes:
        if node.op == "index" or not data.isdisjoint(node.args):
            data.add(node)
    return sum(prod(var.extent.attr for var in node.free.difference(variables) if is_unrollable(var)) for node in data)


class Taps:
    """Reads the indices of loads, for tiles over the last two of `variables`."""

    def __init__(self, host: PlanBuilder, variables: Sequence[Node], positive: Iterable[Node] = ()) -> None:
        """The caller sees to it that the lengths in `positive` are."""
        self._host, self._ranges, self._variables = host, host.placement.ranges, variables
        self.row, self.column = variables[-2] if len(variables) > 1 else None, variables[-1]
        self._running = [fact for var in variables for fact in self._ranges.running(var)]
        self._running += [self._ranges.form(length) - 1 for length in positive]
        self._taps: dict[tuple[Node, Node, Node], Tap | None] = {}

    def neighbourhoods(self, loads: Iterable[Node]) -> list[Neighbourhood]:
        """Those of the loads that are taps."""
        found: dict[object, list[Neighbourhood]] = {}
        for load in loads:
            array = subscripts(load)[0]
            if located := self._read(load):
                indices, read = located
                stored, strides = self._host.stored(array), (read.row.stride if read.row else 1, read.column.stride)
                alike = found.setdefault((stored.buffer if stored else array, indices, strides), [])
                if not any(each.takes(read) for each in alike):
                    rounds = {var for index in indices if index for var in index.free if self._is_round(var)}
                    alike.append(Neighbourhood(array, indices, strides, tuple(sorted(rounds, key=hash))))
                next(each for each in alike if each.takes(read)).add(read)
        return [each for alike in found.values() for each in alike]

    def _read(self, load: Node) -> tuple[tuple[Node | None, ...], Read] | None:
        array, indices = subscripts(load)
        column = self._tap(indices[-1], self.column, array.shape[-1])
        if not column or (column.border and not self._has_cells(array.shape[-1], self.column, column.stride, 1)):
            return None
        row, others = None, list[Node | None]()
        for index, length in zip(indices[:-1], array.shape):
            if self.row and not row and (row := self._tap(index, self.row, length)):
                others.append(None)
            elif plane := self._plane(index, length):
                others.append(plane)
            else:
                return None
        return tuple(others), Read(load, row, column)

    def _plane(self, index: Node, length: Node) -> Node | None:
        """An index that is the same for a whole tile, made safe to read at before any check or choice."""
        host, b = self._host, self._host.b
        if not all(var in self._variables[:-2] or host.has(var) or self._is_round(var) for var in index.free):
            return None
        if not host.placement.safe(index):
            return None
        if self._ranges.in_range(index, length):
            return index
        if not self._ranges.at_least(length, 1, self._running):
            return None
        return b.prim("min", b.prim("max", index, b.zero), (Polynomial.of(length) - 1).build(b))

    def _tap(self, index: Node, var: Node, length: Node, depth: int = 0) -> Tap | None:
        key = index, var, length
        if key not in self._taps:
            # A window is loaded ahead of any test, so the array must not be empty.
            is_there = var in index.free and depth < _DEEPEST and self._ranges.at_least(length, 1, self._running)
            # The check of a divisor, as in `(i + 1) % n`, passes wherever there is an element.
            while index.op == "if" and self._ranges.decide(index.args[0], self._ranges.running(var)):
                index = index.args[1]
            self._taps[key] = self._shifted(*self._unbordered(index, length), var, length, depth) if is_there else None
        return self._taps[key]

    def _unbordered(self, index: Node, length: Node) -> tuple[Node, Border | None]:
        form, size = self._ranges.form, self._ranges.form(length)
        if index.op in ("mod", "remainder") and form(index.args[1]) == size:
            return index.args[0], Border.WRAPPED
        if index.op == "bit_and" and form(index.args[1]) == size - 1 and size.value and size.value.bit_count() == 1:
            return index.args[0], Border.WRAPPED
        # Half a clamp is as good as a whole one: the index is in range wherever it is evaluated.
        ends, border = {"max": Polynomial.constant(0), "min": size - 1}, None
        while index.op in ends:
            end = ends.pop(index.op)
            inner = [arg for arg, other in (index.args, index.args[::-1]) if form(other) == end]
            if not inner:
                break
            index, border = inner[0], Border.CLAMPED
        return index, border

    def _shifted(self, index: Node, border: Border | None, var: Node, length: Node, depth: int) -> Tap | None:
        form = self._ranges.form(index)
        moving = max((atom for atom in form.atoms if var in atom.free), key=hash, default=var)
        factor, rest = form.split(moving)
        if (stride := factor.value or 0) not in range(1, _WIDEST_STRIDE + 1):
            return None
        if moving is not var:
            # Two wraps are one, and so are two clamps that go the same way.
            inner = self._tap(moving, var, length, depth + 1) if border else None
            if not inner or inner.border is not border or rest.value is None or stride * inner.stride > 1:
                return None
            if border is Border.CLAMPED and min(inner.low * rest.value, inner.high * rest.value) < 0:
                return None
            rest += inner.shift
        shifts = [rest, rest - self._ranges.form(length)] if border is Border.WRAPPED else [rest]
        overruns, taps = not self._has_cells(length, var, stride, stride), []
        for shift in shifts:
            if all(map(self._is_static, shift.atoms)):
                low, high = self._ranges.interval(shift.build(self._host.b))[:2]
                if max(-low, high) <= FARTHEST:
                    taps.append(Tap(shift, low, high - stride + 1, border, stride, overruns))
        return min(taps, key=lambda tap: max(-tap.low, tap.high), default=None)

    def _has_cells(self, length: Node, var: Node, stride: int, count: int) -> bool:
        """Whether an axis of that length has the first `count` of the own cells of every element."""
        last = (self._ranges.form(var.extent) - 1) * stride
        return self._ranges.nonnegative(self._ranges.form(length) - last - count, self._running)

    def _is_round(self, var: Node) -> bool:
        return is_unrollable(var) and var not in self._variables and not self._host.has(var)

    def _is_static(self, atom: Node) -> bool:
        """Whether `atom` is a number, once loops are unrolled."""
        parts = walk([atom], lambda node: node.op != "var")
        is_plain = all(node.op in PRIMITIVES or node.op in ("const", "var", "if") for node in parts)
        return is_plain and all(map(self._is_round, atom.free))
