"""The cells of an array that a tile reads, its halo included, and the code that reads them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from ikun.lowering.kernel.builder import Operand, Unroll
from ikun.lowering.kernel.ir import INDEX, Pointer, Region, Value
from ikun.lowering.schedule.analysis.taps import FARTHEST, Border, Neighbourhood, is_unrollable
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.schedule.codegen.scalar_codegen import View
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.model.ir.node import Node, subscripts
from ikun.model.ir.polynomial import Polynomial


def moved(k: KernelWriter, position: Operand, by: int, name: str = "") -> Value:
    return k.add(position, by, name=name) if by >= 0 else k.prim("sub", position, -by, name=name)


def bounded(
    k: KernelWriter, position: Value, length: Value, border: Border | None, low: bool = True, name: str = ""
) -> Value:
    """The element that stands at `position`, which may be past the end, or if `low` before the start."""
    if border is Border.WRAPPED:
        position = k.cast(position, INDEX)
        inside = k.prim("lt", position, length)
        with k.inside(Region()) as beyond:  # the division is left to the few threads at a border
            beyond.yields = [k.prim("mod" if low else "remainder", position, length)]
        test = k.prim("and", k.prim("ge", position, 0), inside) if low else inside
        return k.branch(test, Region(yields=[position]), beyond, [name])[0]
    position = k.prim("max", position, 0) if low else position
    return k.prim("min", position, k.prim("sub", length, 1), name=name)


class Window:
    """Rows of `span` cells. Cell 0 is as far before the tile's first element as the taps reach."""

    def __init__(self, reads: Neighbourhood, pointer: Value, span: Value) -> None:
        self.reads, self.pointer, self.span = reads, pointer, span

    @property
    def is_in_registers(self) -> bool:
        return isinstance(self.pointer.type, Pointer) and self.pointer.type.space == "local"

    def first_line(self, rounds: Iterable[Value]) -> Operand:
        """Of the plane that those rounds pick."""
        return 0


class Tapping(ThreadCodegen):
    """Reads taps from windows. Bind `row` and `column` to the element's place in its tile."""

    def __init__(self, frame: KernelWriter, roots: Sequence[Node]) -> None:
        super().__init__(frame, roots)
        b = self.host.b
        self._side = b.const(2 * FARTHEST + 1)
        self.row, self.column = b.var(self._side), b.var(self._side)
        self.windows: dict[Node, Window] = {}

    def taps(self, window: Window) -> dict[Node, Node]:
        """For each load, the read of `window` that stands for it: at an element's place, and then a shift."""
        b, cells, found = self.host.b, dict[Node, Node](), {}
        for load, row, column in window.reads.reads:
            array, b.origins = subscripts(load)[0], load.origins
            if array not in cells:
                shape = (*(self._side,) * 4, *(var.extent for var in window.reads.rounds))
                cells[array], stored = b.state(array.dtype, shape), self.host.stored(array)
                self.windows[cells[array]] = window
                self.define(cells[array], View(window.pointer, self.k.const(0), stored.field if stored else None))
            down = row.shift if row else Polynomial.constant(0)
            shifts = ((shift + FARTHEST).build(b) for shift in (down, column.shift))
            found[load] = b.index(cells[array], self.row if row else b.zero, self.column, *shifts, *window.reads.rounds)
        return found

    def offset(self, array: Node, indices: Sequence[Node]) -> Value:
        if not (window := self.windows.get(array)):
            return super().offset(array, indices)
        k, reads = self.k, window.reads
        down, across = (Polynomial.of(shift) - FARTHEST for shift in indices[2:4])
        row, column = (k.mul(stride, self.index(at)) for stride, at in zip(reads.strides, indices))
        line = k.add(window.first_line(map(self.index, indices[4:])), row, reads.rows.before)
        cell = k.add(k.mul(line, window.span), column, reads.columns.before, name="here" if reads.has_halo else "")
        if down.value is None:
            cell = k.add(cell, k.mul(self.index(down.build(self.host.b)), window.span))
        elif down.value:
            name = ("above" if down.value < 0 else "below") + (f"_{abs(down.value)}" if abs(down.value) > 1 else "")
            cell = k.prim("sub" if down.value < 0 else "add", cell, k.mul(abs(down.value), window.span), name=name)
        if across.value is None:
            return k.add(cell, self.index(across.build(self.host.b)))
        return moved(k, cell, across.value)

    @contextmanager
    def rounds(self, var: Node, start: Operand = 0, step: Operand = 1, unroll: Unroll = None) -> Iterator[Value]:
        """Unrolls every loop that may run over taps: a register cannot be picked at run time."""
        in_registers = any(window.is_in_registers for window in self.windows.values())
        with super().rounds(var, start, step, "full" if in_registers and is_unrollable(var) else unroll) as counter:
            yield counter
