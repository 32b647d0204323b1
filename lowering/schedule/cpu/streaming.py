"""Maps whose results are too large to stay in the cache. A plain store would first read the line that it replaces."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from math import gcd

from ikun.lowering.analysis.cost import MATHS_CALL, operations
from ikun.lowering.analysis.forms import evaluated, is_long_fold, is_loop, within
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
_FEWEST_TILES = 4  # in a row, whose ends are scalar and wait for their lines
_WIDEST_ELEMENT, _MOST_OPERATIONS = 128, 512


class Stores:
    """Those of a grid's elements, by one flat loop or by a loop in each row."""

    def __init__(self, grid: Grid, code: Task, is_flat: bool) -> None:
        self._grid, self._code, self._is_flat, self._is_streaming = grid, code, is_flat, False
        self._elements = {target.buffer: grid.host.buffers[target.buffer].element for _, target in grid.job.writes}
        sizes = [element.bytes for element in self._elements.values()]
        self._bytes, self._width = sum(sizes), max(_TILE_BYTES // min(sizes) // _LINE, 1) * _LINE
        self._period = _LINE // gcd(_LINE, *sizes)  # so many elements are whole lines in every result
        self._staged: tuple[dict[str, Value], Value] | None = None  # each buffer's tile, and where the tiles start

    def by_size(self, write: Callable[[], None]) -> None:
        """Calls `write` for the sizes that stream and for the others: one loop for both would spill registers."""
        code, k, grid = self._code, self._code.k, self._grid
        fewest, shortest = _CACHE_BYTES // self._bytes, _FEWEST_TILES * self._width
        sides = {} if self._is_flat else {grid.column: shortest}
        is_large = h.every(h.call("le", fewest, grid.host.count(grid.shape)), grid.has_sides(sides))
        if is_large == 0 or not self._can_stream():
            return write()

        def streaming() -> None:
            k.comment("The results exceed the cache, so whole lines go straight to memory. Tiles may overlap.")
            self._is_streaming = True
            write()
            self._is_streaming = False
            k.do("fence")

        grid.host.log.fired(_STREAM, k.origins)
        tests = [k.prim("le", fewest, k.mul(*map(code.index, grid.shape)))]
        tests += (k.prim("le", shortest, code.length(var)) for var in sides)
        tests += (k.make("starts_line", BOOL, k.pointer(buffer, write=True)) for buffer in self._elements)
        return code.either(reduce(partial(k.prim, "and"), tests), streaming, write)

    def sweep(self, var: Node, row: Operand = 0, down: Node | None = None) -> Sweep | None:
        """For the loop over `var` in that row of the results. `down` is the variable that goes to the next row."""
        return partial(self._sweep, var, row, down) if self._is_streaming else None

    def stage(self, counter: Value, elements: Sequence[Node]) -> bool:
        """Puts a round's elements in the tiles, if it is one of a sweep. If not, the caller must store them."""
        code, k = self._code, self._code.k
        if not self._staged:
            return False
        tiles, left = self._staged
        code.evaluate(elements)
        for (node, target), element in zip(self._grid.job.writes, elements):
            k.origins = node.origins
            k.store(tiles[target.buffer], k.prim("sub", counter, left), code.raw(element), target.field)
        return True

    def _can_stream(self) -> bool:
        """Whether memory sets the pace, and the loop replaces whole results that it does not read."""
        grid, host, writes = self._grid, self._grid.host, self._grid.job.writes
        varying = [node for node in grid.nodes if grid.column in node.free]
        in_folds = within(host.placement, filter(is_long_fold, grid.nodes))
        read = {stored.buffer for node in grid.nodes for arg in node.args if (stored := host.stored(arg))}
        return (
            not grid.job.hints.keys() & {"tiled", "unrolled", "vectorized"}
            and len(grid.elements) == len(writes)
            and self._bytes <= _WIDEST_ELEMENT
            and sum(map(operations, varying)) <= _MOST_OPERATIONS
            and not any(map(is_loop, varying))
            and _calls(varying) <= _calls(in_folds)  # a row's folds keep their results for the last pass
            and all(_is_direct(node, grid.column) for node in varying if is_load(host, node))
            and read.isdisjoint(self._elements)
            and len(self._code.k.whole_buffers(writes)) == len(self._elements)
        )

    def _sweep(
        self, var: Node, row: Operand, down: Node | None, run: Run, first: Operand, last: Operand, roots: Sequence[Node]
    ) -> tuple[Value, Value]:
        code, k, width, period = self._code, self._code.k, self._width, self._period
        offset = partial(k.add, k.mul(row, code.index(var.extent)))
        head = k.prim("sub", period - 1, k.prim("remainder", k.add(offset(first), period - 1), period))
        low = k.prim("min", k.add(first, head), last, name="lines_start")
        end = k.prim("sub", last, k.prim("remainder", offset(last), period), name="lines_end")
        high = k.prim("select", k.prim("le", k.add(low, width), end), end, low, name="tiles_end")
        with k.loop("tile", low, high, width) as tile, code.scope():
            left = k.prim("min", tile, k.prim("sub", high, width), name="left")
            if down:
                self._prefetch_next_row(roots, var, down, left)
            tiles = {buffer: k.local(element, width, f"{buffer}_tile") for buffer, element in self._elements.items()}
            self._staged = tiles, left
            run(left, k.add(left, width), roots)
            self._staged = None
            for buffer, array in tiles.items():
                k.do("store_streaming", array, 0, k.pointer(buffer, write=True), offset(left), width)
        return low, high

    def _prefetch_next_row(self, roots: Sequence[Node], var: Node, down: Node, left: Value) -> None:
        """A row that a fold has read, or that a stencil comes back to, is in the cache: memory would be idle."""
        code, k, host = self._code, self._code.k, self._grid.host
        needs = evaluated(host.placement, roots, code.has)
        loads = sorted((node for node in needs if needs[node] is Need.ALWAYS and is_load(host, node)), key=hash)
        of_each_row = {load.args[0]: load for load in loads if stride(host.b, load, var) == 1}
        with code.scope({var: left}):
            for load in of_each_row.values():
                if (step := step_of(host.b, load, down)) and step.terms:
                    array, indices = subscripts(load)
                    ahead = k.add(code.offset(array, indices), code.index(step.build(host.b)))
                    k.do("prefetch", code.view(array).pointer, ahead, self._width)


def _calls(nodes: Iterable[Node]) -> int:
    return sum(operations(node) >= MATHS_CALL for node in nodes)


def _is_direct(load: Node, column: Node) -> bool:
    """Whether where it reads in a row follows from the column alone."""
    return not any(column in node.free and (node.op == "index" or node.fallible) for node in walk(subscripts(load)[1]))
