"""Copies an operand into a panel on the stack, where the values that the lanes of a vector need lie side by side."""

from collections.abc import Sequence

from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.nest import all_nodes, is_load, name_of, runs_along
from ikun.lowering.schedule.cpu.task import Span, Task
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import Scalar


def is_turned(code: Task, part: Node, down: Node, across: Node) -> bool:
    """Whether `part` reads memory along `down`, and not along `across`."""
    loads = [node for node in all_nodes(code.host, [part]) if is_load(code.host, node) and {down, across} <= node.free]
    along, beside = (any(runs_along(code.host, load, var) for load in loads) for var in (down, across))
    return along and not beside


def packed(code: Task, part: Node, down: Span, across: Span, pads: bool = False, dtype: Scalar | None = None) -> Value:
    """`part` in lines of `across.room`. If it `pads`, a line that is not full repeats its last value.

    Memory is read in order. If that is down the panel, the lines are then interleaved: that takes only shuffles.
    """
    k, width, name = code.k, across.room, name_of(code.host, part)
    ways = _factors(width) if is_turned(code, part, down.var, across.var) else []
    arrays = [k.local(dtype := dtype or part.dtype.working, down.room * width, f"{name}_panel")]
    outer, inner, stride = (across, down, down.length) if ways else (down, across, k.const(width))

    def copy(at: Value, parts: Sequence[Node]) -> None:
        k.store(arrays[len(ways) % 2], k.add(k.mul(line, stride), at), code.value(parts[0]))

    with code.when(k.prim("gt", across.length, 0) if ways else None):  # in a block, spares can share their stack
        arrays += [k.local(dtype, down.room * width, "spare")] if ways else []
        with code.over(outer, "line") as line:
            code.each(inner.var, 0, inner.length, [part], copy, name="at", base=inner.first)
        for left, count in zip(range(len(ways), 0, -1), ways):
            run = k.mul(down.length, width // count, name="run")
            with k.loop("at", 0, run) as at, k.loop("way", 0, count, unroll="full") as way:
                value = k.load(arrays[left % 2], k.add(k.mul(way, run), at))
                k.store(arrays[1 - left % 2], k.add(k.mul(at, count), way), value)
    if pads:
        with k.when(k.prim("lt", across.length, width)), k.loop("line", 0, down.length) as line:
            last = k.load(arrays[0], k.add(start := k.mul(line, width), k.prim("sub", across.length, 1)))
            with k.loop("at", across.length, width) as at:
                k.store(arrays[0], k.add(start, at), last)
    return arrays[0]


def _factors(number: int) -> list[int]:
    """Compilers interleave four runs at a time best."""
    first = next((factor for factor in (4, 2, 3, 5, 7) if not number % factor), number)
    return [first, *_factors(number // first)] if number > 1 else []
