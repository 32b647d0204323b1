"""How a grid of blocks covers a nest with tiles, and stores their elements."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.choice.prediction import Work
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.nest import Nest, all_nodes, tolerates
from ikun.lowering.schedule.analysis.traffic import Traffic
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.schedule.codegen.vector_access import Sink, Strip
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node


@contextmanager
def block_tile(
    axes: Nest,
    code: ScalarCodegen,
    row: Node | None,
    height: Operand,
    width: Operand,
    stacked: bool = False,
    narrowed: Operand = 0,
) -> Iterator[tuple[Value, Value]]:
    """The first row and column of this block's tile, with the other axes bound.

    The grid has one axis, since the others are short. If `stacked`, each row of threads has a tile of its own.
    Tiles that are `narrowed` to another width are still as many.
    """
    k = code.k
    measure(code, axes.variables)
    number = k.cast(k.place("block_index"), INDEX)
    if len(axes.variables) == 1:
        if stacked:
            number = k.add(k.mul(number, k.place("block_size", 1)), k.place("thread_index", 1))
        yield k.const(0), k.mul(number, width, name="left")
        return
    across = _tiles(code, axes.column, width, "tiles_across")
    left = k.mul(k.prim("remainder", number, across), narrowed or width, name="left")
    number = k.prim("quotient", number, across)
    if stacked:
        number = k.add(k.mul(number, k.place("block_size", 1)), k.place("thread_index", 1))
    *inner, outermost = [*([row] if row else []), *axes.planes(row)[::-1]]
    found = {}
    for var in inner:
        count = _tiles(code, var, height, "bands") if var is row else code.index(var.extent)
        found[var], number = k.prim("remainder", number, count), k.prim("quotient", number, count)
    found[outermost] = number
    for value in (found[var] for var in axes.planes(row)):
        value.name = "plane"
    if row:
        found[row] = k.mul(found[row], height, name="top")
    if stacked:
        k.leave_if(k.prim("ge", found[outermost], code.index(outermost.extent)))
    top = found.pop(row) if row else k.const(0)
    with code.scope(found):
        yield top, left


def measure(code: ScalarCodegen, variables: Iterable[Node]) -> None:
    """Evaluates their extents now, so that every later loop of the schedule can see them."""
    for var in variables:
        code.k.narrowing.extent_fits(var.extent)
        code.index(var.extent)


def _tiles(code: ScalarCodegen, var: Node, length: Operand, name: str) -> Value:
    k, known = code.k, code.k.number(length)
    if known is None:
        return k.ceil_div(code.index(var.extent), length, name=name)
    return k.prim("quotient", k.add(code.index(var.extent), int(known) - 1), length, name=name)


class Output:
    """Computes and stores the job's elements, a strip of a row at a time."""

    def __init__(
        self,
        code: ScalarCodegen,
        axes: Nest,
        elements: Sequence[Node],
        width: int,
        given: Sequence[Node] = (),
        windows: Collection[Node] = (),
    ) -> None:
        """The schedule defines the `given` nodes for each element. Past the end of an axis, `windows` hold junk."""
        self._code, self._axes, self._elements = code, axes, elements
        self.strip = Strip(code, axes.column, elements, given)
        self.strip.widen(width)
        if len(axes.variables) > 1:
            self.strip.require_whole()
        self._row: dict[Node, Value] = {}
        # Computing what is not stored beats a branch, before which the compiler would put off each element's loads.
        packed = width > 1 and not any(write.target.field for write in axes.job.writes)
        self._may_overrun = packed and bool(windows) and tolerates(all_nodes(code.host, elements), windows)

    @contextmanager
    def row(self, var: Node, row: Value) -> Iterator[Value | None]:
        """Binds the next of a thread's rows, which may be past the end, and yields what `write` must be given."""
        code, k = self._code, self._code.k
        row.name, length, self._row = "row", code.index(var.extent), {var: row}
        if not self._may_overrun:
            k.leave_if(k.prim("ge", row, length))
        with code.scope({var: k.prim("min", row, k.prim("sub", length, 1)) if self._may_overrun else row}):
            yield k.prim("lt", row, length) if self._may_overrun else None

    def write(self, first: Value, bind: Callable[[Value], None], inside: Value | None = None) -> None:
        """The strip from the column `first`. `bind(lane)` defines what the schedule has for each element."""
        code, k, strip, writes = self._code, self._code.k, self.strip, self._axes.job.writes
        whole = len(self._axes.variables) > 1 or strip.is_whole
        count = None if whole else k.prim("sub", code.index(strip.var.extent), first, name="remaining")
        unchecked = whole or (self._may_overrun and not any(strip.var in each.free for each in self._elements))
        sink = Sink(strip, writes)
        with code.scope({strip.var: first, **self._row}):
            start = code.offset(writes[0].node, self._axes.indices)
        with strip.lanes(first, strip.fetch(first, count=count), checked=not unchecked) as lane, code.scope():
            bind(lane)
            code.evaluate(self._elements)
            sink.put(start, lane, [code.raw(element) for element in self._elements])
        with k.when(inside):
            sink.flush(start, count)


def tiled(
    nest: Nest,
    row: Node | None,
    down: Sequence[tuple[Level, h.Expr]],
    across: Sequence[tuple[Level, h.Expr]],
    *more: Axis,
    stacked: h.Expr = 1,
) -> Layout:
    """The layout of a grid of tiles, each of which is split in those ways. A block takes `stacked` planes."""
    axes = [
        Axis.of("plane", h.product(*map(nest.size, nest.planes(row))), (Level.THREAD_Y, stacked), rest=Level.BLOCK_X),
        Axis.of("row", nest.size(row) if row else 1, *down, rest=Level.BLOCK_X),
        Axis.of("column", nest.size(nest.column), *across, rest=Level.BLOCK_X),
    ]
    return Layout((*axes, *more))


def tile_work(nest: Nest, row: Node | None, reuse: Mapping[Node, float], launches: h.Expr = 1) -> Work:
    """For that layout. The threads make the loads in `reuse` together, and use each element that often."""
    traffic = Traffic(nest.host, nest.planes(row), [row] if row else [], [nest.column])
    stores = [(write, nest.indices) for write in nest.job.writes if len(write.node.shape) == len(nest.indices)]
    work = traffic.add(nest.variables, nest.elements, stores, reuse=lambda load: reuse.get(load, 0)).work(launches)
    return work._replace(serial=1) if reuse else work
