"""Has a block's threads compute a tile of values together, reading memory along the axis where it is contiguous."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from ikun.lowering.choice.prediction import Access
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.nest import all_nodes, is_load, name_of, runs_along
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.schedule.codegen.vector_access import Strip
from ikun.model.ir.node import Node


class Tiles(NamedTuple):
    """An array in shared memory for each operand: from `start`, lines along `right` that are `stride` apart."""

    pointers: Sequence[Value]
    down: Node
    right: Node
    stride: Operand
    start: Operand = 0


class Side(NamedTuple):
    """An axis of a tile."""

    var: Node
    length: Operand


def contiguous_loads(host: PlanBuilder, roots: Sequence[Node], var: Node) -> int:
    return sum(is_load(host, node) and runs_along(host, node, var) for node in all_nodes(host, roots))


class Stager:
    """Where a tile passes the end of an axis, it repeats the last elements, so every value is a valid one."""

    def __init__(
        self,
        code: ScalarCodegen,
        operands: Sequence[Node],
        along: Side,
        across: Side,
        width: int,
        threads: int,
        each: int,
    ) -> None:
        """`each` is how many of the tile's elements there are for each of the `threads`."""
        self._code, self._k, self._operands = code, code.k, operands
        self._along, self._across, self._threads, self._each = along, across, threads, each
        self._name = f"{name_of(code.host, operands[0])}_"
        self._strip = strip = Strip(code, along.var, operands)
        strip.widen(width)
        strip.require_whole()
        self._packs = strip.declare(self._k.prim("quotient", each, strip.lanes_count, name="strips"))

    def slots(self) -> AbstractContextManager[Value]:
        """A loop over this thread's strips. Its counter says where each one's loads are kept."""
        return self._k.loop("slot", 0, self._each, self._strip.lanes_count, unroll="full")

    def fetch(self, corner: Mapping[Node, Value], slot: Value) -> None:
        """Starts the loads for the tile at `corner`, which gives the first index along each axis."""
        with self._placed(corner, slot) as (first, _):
            self._strip.fetch(first, self._packs, slot)

    def commit(self, corner: Mapping[Node, Value], slot: Value, tiles: Tiles) -> None:
        """Stores the operands of a strip whose loads were fetched."""
        code, k, strip = self._code, self._k, self._strip
        with self._placed(corner, slot) as (first, place):
            line = k.add(tiles.start, k.mul(place[tiles.down], tiles.stride))
            start = k.add(line, place[tiles.right], name=f"{self._name}at")
            with strip.lanes(first, self._packs, slot):
                code.evaluate(self._operands)
                at = k.add(start, k.mul(strip.lane, tiles.stride if strip.var is tiles.down else 1))
                for pointer, operand in zip(tiles.pointers, self._operands):
                    k.store(pointer, at, code.value(operand))

    @contextmanager
    def _placed(self, corner: Mapping[Node, Value], slot: Value) -> Iterator[tuple[Value, dict[Node, Value]]]:
        """A strip's first index, and its place in the tile."""
        code, k, lanes = self._code, self._k, self._strip.lanes_count
        along, across = self._along.var, self._across.var
        at = k.add(k.mul(slot, self._threads), k.mul(k.place("thread_index"), lanes), name="at")
        place = {
            along: k.prim("remainder", at, self._along.length, name=f"{self._name}along"),
            across: k.prim("quotient", at, self._along.length, name=f"{self._name}across"),
        }
        first, line = (
            k.prim("min", k.add(corner[var], place[var]), k.prim("sub", code.index(var.extent), last), name=name)
            for var, last, name in ((along, lanes, f"{self._name}first"), (across, 1, f"{self._name}line"))
        )
        with code.scope({across: line}):
            yield first, place


def tile_read(host: PlanBuilder, part: Node, strides: tuple[int, ...], run: int = 1) -> Access:
    """How threads read a staged value from shared memory, with its strides along the axes of their layout."""
    return Access(name_of(host, part), part.dtype.working.bytes, 0, 0, strides, run)
