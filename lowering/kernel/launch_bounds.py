"""For a kernel whose grid and block are numbers: drops the bounds tests and clamps that no thread needs."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from ikun.lowering.kernel.ir import Kernel, Op, Region, Value
from ikun.lowering.target import WARP
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.scalars import BOOL, Scalar

_KNOWN = Rule("known launch", "With the grid and the block fixed, a test that all threads pass or fail is dropped.")


class _Range(NamedTuple):
    low: int
    high: int


def _corners(meaning: Callable[[int, int], int]) -> Callable[[_Range, _Range], _Range]:
    """For a function that is monotonic in each operand."""

    def bounds(a: _Range, b: _Range) -> _Range:
        values = [meaning(left, right) for left in a for right in b]
        return _Range(min(values), max(values))

    return bounds


_ANY_OPERANDS = {name: _corners(getattr(operator, name)) for name in ("add", "sub", "mul", "lt", "le", "gt", "ge")}
_ANY_OPERANDS |= dict.fromkeys(["min", "and"], _corners(min)) | dict.fromkeys(["max", "or"], _corners(max))
# For a dividend that is not negative, and a divisor that is positive.
_DIVISIONS = dict.fromkeys(["quotient", "floordiv"], _corners(operator.floordiv))
_DIVISIONS |= dict.fromkeys(["remainder", "mod"], lambda a, b: _Range(0, min(a.high, b.high - 1)))


def with_launch(kernel: Kernel, grid: Sequence[int], block: Sequence[int], log: Log) -> Kernel:
    """`kernel` has one entry point, which is launched only so."""
    (entry,) = kernel.entries
    body = _Ranges(kernel, grid, block, log).region(kernel.body)
    # `blocks` rations registers for blocks of `threads`, so the two stay together.
    return replace(kernel, body=body, entries=[entry if entry.blocks else replace(entry, threads=prod(block))])


class _Ranges:
    def __init__(self, kernel: Kernel, grid: Sequence[int], block: Sequence[int], log: Log) -> None:
        self._constants, self._log = kernel.entries[0].constants, log
        self._geometry = {"block_size": block, "grid_size": grid, "thread_index": block, "block_index": grid}
        self._ranges: dict[Value, _Range] = {}

    def region(self, region: Region) -> Region:
        ops: list[Op] = []
        for op in region.ops:
            operands = [self._ranges.get(operand) for operand in op.operands]
            if op.regions:
                self._note_counter(op, operands)
                ops.append(replace(op, regions=tuple(map(self.region, op.regions))))
            elif (simpler := self._simpler(op, operands)) is op:
                ops.append(op)
            else:
                self._log.fired(_KNOWN, op.origins, op, simpler)
                if simpler.name == "const" and simpler.results[0].type is BOOL:
                    _drop_comment(ops)
                ops.append(simpler)
        return replace(region, ops=ops)

    def _note_counter(self, loop: Op, operands: Sequence[_Range | None]) -> None:
        if loop.name == "for" and (start := operands[0]) and (stop := operands[1]) and start.low < stop.high:
            step, last = operands[2], stop.high - 1
            if step and step.low == step.high > 0 and start.low == start.high:
                last -= (last - start.low) % step.low
            self._ranges[loop.regions[0].arguments[0]] = _Range(start.low, last)

    def _simpler(self, op: Op, operands: Sequence[_Range | None]) -> Op:
        if op.name == "fold_block" and (lanes := operands[1]) and lanes.high <= WARP:  # no warps need to meet
            return replace(op, name="fold_lanes", operands=op.operands[:2])
        dtype = op.results[0].type if len(op.results) == 1 else None
        if not isinstance(dtype, Scalar) or dtype.is_float or (found := self._range(op, operands)) is None:
            return op
        if not dtype.lowest <= found.low <= found.high <= dtype.highest:  # it may wrap
            return op
        self._ranges[op.results[0]] = found
        if found.low == found.high and (dtype is BOOL or op.name in self._geometry) and op.name != "const":
            return Op("const", (), op.results, bool(found.low) if dtype is BOOL else found.low)
        if (
            op.name in ("min", "max")
            and (a := operands[0])
            and (b := operands[1])
            and (a.high <= b.low or b.high <= a.low)
        ):
            kept = op.operands[(a.high <= b.low) != (op.name == "min")]
            return Op("cast", (kept,), op.results, origins=op.origins)
        return op

    def _range(self, op: Op, operands: Sequence[_Range | None]) -> _Range | None:
        match op.name, operands:
            case "const" | "constant", _:
                number = int(op.attr) if op.name == "const" else self._constants[op.attr]
                return _Range(number, number)
            case name, _ if name in self._geometry:
                size = self._geometry[name][op.attr]
                return _Range(size, size) if name.endswith("size") else _Range(0, size - 1)
            case "cast" | "copy", [source]:
                return source
            case name, [_Range() as a, _Range() as b] if name in _ANY_OPERANDS:
                return _ANY_OPERANDS[name](a, b)
            case name, [_Range() as a, _Range() as b] if name in _DIVISIONS and a.low >= 0 and b.low > 0:
                return _DIVISIONS[name](a, b)
        return None


def _drop_comment(ops: list[Op]) -> None:
    """The one that stands straight before a test that is gone."""
    last = next((op for op in reversed(ops) if op.name != "const"), None)
    if last and last.name == "comment":
        ops.remove(last)
