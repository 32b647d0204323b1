"""Maps whose results are too large to stay in the cache. A plain store would first read the line that it replaces."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import gcd

from ikun.lowering.analysis.cost import MATHS_CALL, operations
from ikun.lowering.analysis.forms import evaluated, is_loop
from ikun.lowering.analysis.offsets import step_of, stride
from ikun.lowering.analysis.placement import Need
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.nest import is_load
from ikun.lowering.schedule.cpu.grid import Grid
from ikun.lowering.schedule.cpu.task import Task
from ikun.lowering.schedule.cpu.vector_loops import Run, Sweep
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, subscripts, walk
from ikun.model.ir.scalars import BOOL

_STREAM = Rule("stream stores", "Results that would not stay in the cache go straight to memory, a tile at a time.")
_CACHE_BYTES = 32 << 20
_LINE, _TILE_BYTES = 64, 256  # a small tile stays in registers
_FEWEST_TILES = 16  # in a row, whose ends are scalar and wait for their lines
_WIDEST_ELEMENT, _MOST_OPERATIONS = 128, 512


class Stores:
    """Those of a loop over `var`, whose rounds give the neighbouring elements at `indices`."""

    def __init__(self, grid: Grid, code: Task, var: Node, indices: Sequence[Node]) -> None:
        self._grid, self._code, self._var, self._indices = grid, code, var, indices
        self._elements = {target.buffer: grid.host.buffers[target.buffer].element for _, target in grid.job.writes}
        sizes = [element.bytes for element in self._elements.values()]
        self._bytes, self._width = sum(sizes), max(_TILE_BYTES // min(sizes) // _LINE, 1) * _LINE
        self._period = _LINE // gcd(_LINE, *sizes)  # so many elements are whole lines in every result
        self._staged: tuple[dict[str, Value], Value] | None = None  # each buffer's tile, and where the tiles start

    def by_size(self, write: Callable[[Sweep | None], None]) -> None:
        """Calls `write` for the sizes that stream and for the others: one loop for both would spill registers."""
        code, k, grid = self._code, self._code.k, self._grid
        fewest, shortest = _CACHE_BYTES // self._bytes, _FEWEST_TILES * self._width
        is_large = h.every(h.call("le", fewest, grid.host.count(grid.shape)), grid.has_sides({self._var: shortest}))
        if is_large == 0 or not self._can_stream():
            return write(None)

        def streaming() -> None:
            k.comment("The results exceed the cache, so whole lines go straight to memory. Tiles may overlap.")
            write(self._sweep)
            k.do("fence")

        grid.host.log.fired(_STREAM, k.origins)
        tests = [k.prim("le", fewest, k.mul(*map(code.index, grid.shape)))]
        if self._indices[:-1] and self._var is grid.column:
            tests.append(k.prim("le", shortest, code.length(self._var)))
        tests += (k.make("starts_line", BOOL, k.pointer(buffer, write=True)) for buffer in self._elements)
        return code.either(reduce(partial(k.prim, "and"), tests), streaming, partial(write, None))

    def store(self, counter: Value, elements: Sequence[Node]) -> None:
        code, k = self._code, self._code.k
        if not self._staged:
            self._grid.store(code, elements, self._indices)
            return
        tiles, left = self._staged
        code.evaluate(elements)
        for (node, target), element in zip(self._grid.job.writes, elements):
            k.origins = node.origins
            k.store(tiles[target.buffer], k.prim("sub", counter, left), code.raw(element), target.field)

    def _can_stream(self) -> bool:
        """Whether memory sets the pace, and the loop replaces whole results that it does not read."""
        grid, host, writes = self._grid, self._grid.host, self._grid.job.writes
        varying = [node for node in grid.nodes if grid.column in node.free]
        read = {stored.buffer for node in grid.nodes for arg in node.args if (stored := host.stored(arg))}
        return (
            not grid.job.hints.keys() & {"tiled", "unrolled", "vectorized"}
            and len(grid.elements) == len(writes)
            and self._bytes <= _WIDEST_ELEMENT
            and sum(map(operations, varying)) <= _MOST_OPERATIONS
            and not any(is_loop(node) or operations(node) >= MATHS_CALL for node in varying)
            and all(_is_direct(node) for node in varying if is_load(host, node))
            and read.isdisjoint(self._elements)
            and len(self._code.k.whole_buffers(writes)) == len(self._elements)
        )

    def _sweep(self, run: Run, first: Operand, last: Operand, roots: Sequence[Node]) -> tuple[Value, Value]:
        code, k, width, period = self._code, self._code.k, self._width, self._period
        head = k.prim("sub", period - 1, k.prim("remainder", k.add(self._offset(first), period - 1), period))
        low = k.prim("min", k.add(first, head), last, name="lines_start")
        end = k.prim("sub", last, k.prim("remainder", self._offset(last), period), name="lines_end")
        high = k.prim("select", k.prim("le", k.add(low, width), end), end, low, name="tiles_end")
        with k.loop("tile", low, high, width) as tile, code.scope():
            left = k.prim("min", tile, k.prim("sub", high, width), name="left")
            self._prefetch_next_row(roots, left)
            tiles = {buffer: k.local(element, width, f"{buffer}_tile") for buffer, element in self._elements.items()}
            self._staged = tiles, left
            run(left, k.add(left, width), roots)
            self._staged = None
            for buffer, array in tiles.items():
                k.do("store_streaming", array, 0, k.pointer(buffer, write=True), self._offset(left), width)
        return low, high

    def _offset(self, counter: Operand) -> Value:
        """Where that round stores."""
        row = self._indices[:-1] if self._var is self._grid.column else ()
        return self._code.k.add(self._code.offset(self._grid.job.writes[0].node, row) if row else 0, counter)

    def _prefetch_next_row(self, roots: Sequence[Node], left: Value) -> None:
        """A row that a fold has read, or that a stencil comes back to, is in the cache: memory would be idle."""
        code, k, host = self._code, self._code.k, self._grid.host
        needs = evaluated(host.placement, roots, code.has)
        loads = sorted((node for node in needs if needs[node] is Need.ALWAYS and is_load(host, node)), key=hash)
        of_each_row = {load.args[0]: load for load in loads if stride(host.b, load, self._var) == 1}
        with code.scope({self._var: left}):
            for load, row in ((load, row) for load in of_each_row.values() for row in self._grid.variables[-2:-1]):
                if (step := step_of(host.b, load, row)) and step.terms:
                    array, indices = subscripts(load)
                    ahead = k.add(code.offset(array, indices), code.index(step.build(host.b)))
                    k.do("prefetch", code.view(array).pointer, ahead, self._width)


def _is_direct(load: Node) -> bool:
    """Whether where it reads follows from the loops' variables alone."""
    return not any(node.op == "index" or node.fallible for node in walk(subscripts(load)[1]))
