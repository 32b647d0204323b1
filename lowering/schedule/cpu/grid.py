"""The elements of maps of one shape, and how tasks share out their rows and tiles."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from math import prod

from ikun.lowering.analysis.cost import ACCESS
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.domain import opened
from ikun.lowering.schedule.analysis.nest import Nest, all_nodes
from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.cpu.task import Span, Task
from ikun.lowering.schedule.cpu.work import tasks_for, times, work
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_WRITTEN_OUT = 4


def looped_rank(shape: Sequence[Node]) -> int:
    """How many axes get a loop. The last few are written out if they are tiny, as a pixel's channels are."""
    for rank in range(1, len(shape)):
        if 0 < prod(size.attr if size.op == "const" else 0 for size in shape[rank:]) <= _WRITTEN_OUT:
            return rank
    return len(shape)


class Grid(Nest):
    def __init__(self, job: Job, rank: int) -> None:
        """The axes from `rank` on are written out."""
        super().__init__(job)
        b = self.host.b
        self.cells = [list(map(b.const, cell)) for cell in product(*(range(size.attr) for size in self.shape[rank:]))]
        if rank < len(self.shape):
            self.shape, self.variables, self.column = self.shape[:rank], self.variables[:rank], self.variables[rank - 1]
            self.elements = self.at(self.variables)
            self.nodes = all_nodes(self.host, self.elements)

    def at(self, indices: Sequence[Node]) -> list[Node]:
        """The scalars to store at those indices."""
        return [opened(self.host, write.node, [*indices, *cell]) for write in self.job.writes for cell in self.cells]

    def store(self, code: Task, elements: Sequence[Node], indices: Sequence[Node] | None = None) -> None:
        """Computes all of `elements` before it stores any, since an output may overwrite its input."""
        k = code.k
        code.evaluate(elements)
        values = list(map(code.raw, elements))
        for (write, cell), value in zip(product(self.job.writes, self.cells), values):
            k.origins = write.node.origins
            target = code.stored(write.target, write.node.shape, write=True)
            k.store(target.pointer, code.offset(write.node, [*(indices or self.variables), *cell]), value, target.field)

    @property
    def tasks(self) -> h.Expr:
        each = work(self.host, self.elements) + ACCESS * len(self.elements)
        return tasks_for(self.host, times(self.host, self.shape) * each)

    def has_sides(self, shortest: Mapping[Node, int]) -> h.Expr:
        return h.every(*(h.call("le", length, self.size(var)) for var, length in shortest.items()))

    def tile_count(self, sides: Mapping[Node, h.Expr], but: Node | None = None) -> h.Expr:
        return h.product(*(h.ceil_div(self.size(var), sides.get(var, 1)) for var in self.variables if var is not but))

    @contextmanager
    def each_tile(
        self, code: Task, sides: Mapping[Node, h.Expr], but: Node | None = None
    ) -> Iterator[dict[Node, Span]]:
        """Loops over the task's share of the tiles that have those sides."""
        with (
            code.k.loop("tile", *code.run(code.k.info(self.tile_count(sides, but), hint="tiles"))) as number,
            self.tile_at(code, number, sides, but) as spans,
        ):
            yield spans

    @contextmanager
    def tile_at(
        self, code: Task, number: Value, sides: Mapping[Node, h.Expr], but: Node | None = None
    ) -> Iterator[dict[Node, Span]]:
        """Gives the span along each of `sides`, and binds the other axes `but` one."""
        k, spans, bound, variables = code.k, {}, {}, [var for var in self.variables if var is not but]
        for var in reversed(variables):
            length, side, index = code.length(var), k.info(sides[var], hint="side") if var in sides else None, number
            if var is not variables[0]:
                steps = k.ceil_div(length, side, name="tiles_along") if side else length
                index, number = k.prim("remainder", number, steps), k.prim("quotient", number, steps)
            if side:
                first = k.mul(index, side, name="left" if var is self.column else "top")
                count = k.prim(
                    "min", k.prim("sub", length, first), side, name="width" if var is self.column else "height"
                )
                spans[var] = Span(var, first, count, int(k.number(side) or 0))
            else:
                bound[var], index.name = index, index.name or f"index_{self.variables.index(var)}"
        with code.scope(bound):
            yield spans
