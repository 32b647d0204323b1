"""A loop nest: the elements of a job's maps with a variable for each axis, their loads, and their folds."""

from collections.abc import Collection, Sequence
from copy import copy
from functools import cached_property
from itertools import takewhile

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import evaluated, is_short, within
from ikun.lowering.analysis.offsets import flat_offset
from ikun.lowering.analysis.placement import Need
from ikun.lowering.plan import Record
from ikun.lowering.schedule.analysis.domain import opened
from ikun.lowering.schedule.analysis.rows import Loops, Rows
from ikun.lowering.schedule.codegen.kernel_writer import Job, Write
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder, Stored
from ikun.lowering.target import VECTOR_BYTES
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, nest, subscripts


def all_nodes(host: PlanBuilder, roots: Sequence[Node]) -> list[Node]:
    """What a kernel evaluates for `roots`, inside loops too, in order."""
    return sorted(within(host.placement, evaluated(host.placement, roots, host.has)), key=hash)


def is_load(host: PlanBuilder, node: Node) -> bool:
    """Whether `node` reads one scalar from device memory."""
    return is_element(node) and host.has(subscripts(node)[0])


def is_surely_stored(job: Job, load: Node) -> bool:
    """Whether the array of `load` may be read ahead of any choice. One that can fail is computed only if needed."""
    array, placement = subscripts(load)[0], job.host.placement
    needs = (placement.body(write.node).captured.get(array, Need.MAYBE) for write in job.writes)
    return placement.safe(array) or any(need > Need.MAYBE for need in needs)


def tolerates(nodes: Sequence[Node], junk: Collection[Node]) -> bool:
    """Whether `nodes` stop the run in the same cases whatever the arrays `junk` hold."""
    deciding = (node.args[0] for node in nodes if node.fallible and node.op in ("if", "guard"))
    return all(cond.free.isdisjoint(junk) for cond in deciding) and not any(node.op == "foreign" for node in nodes)


class Nest:
    """The loops of a job's maps: all that a recipe sees. A tile has rows along one axis, and columns along the last."""

    def __init__(self, job: Job) -> None:
        self.job, self.host = job, job.host
        self.host.b.origins = job.origins
        self.shape = job.writes[0].node.shape
        self.variables = [self.host.b.var(extent) for extent in self.shape]
        self.column = self.variables[-1]
        self.indices = self.variables  # of the element in the job's arrays

    @classmethod
    def unplanned(cls, host: PlanBuilder, maps: Collection[Node]) -> "Nest":
        """That of maps which have no job yet, to see what one would be like."""
        return cls(Job(host, "", [Write(each, Stored("")) for each in maps], {}, next(iter(maps)).origins))

    @cached_property
    def loops(self) -> list[Loops]:
        """Those of each write."""
        return [Loops(self.host, write.node) for write in self.job.writes]

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.job, self.loops)

    @property
    def rank(self) -> int:
        """How many leading axes all the maps have, and need to fix their loops."""
        shapes = [each.array.shape[: len(each.variables)] for each in self.loops]
        shared = sum(1 for _ in takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes)))
        return min(shared, max(each.rank for each in self.loops))

    @cached_property
    def reads_in_order(self) -> bool:
        """Whether every access is at the maps' own variables, in order. Most maps are so, and it is quickly seen."""
        host, buffers = self.host, {target.buffer for _, target in self.job.writes}
        for array, _ in self.job.writes:
            variables = nest(array)[0]
            for node in all_nodes(host, [array]):
                if is_short(node):  # it may run over a short row, with the very variable of the map's last axis
                    return False
                if is_load(host, node):
                    source, indices = subscripts(node)
                    if indices != [var for var in variables if var in indices]:
                        return False
                    buffers.add(host.where(source).buffer)
        return not any(is_interleaved(host, buffer) for buffer in buffers)

    @property
    def has_one_shape(self) -> bool:
        """What follows is only for maps that have."""
        return all(node.shape == self.shape and len(nest(node)[0]) == len(self.shape) for node, _ in self.job.writes)

    @cached_property
    def elements(self) -> list[Node]:
        return [opened(self.host, write.node, self.variables) for write in self.job.writes]

    @cached_property
    def nodes(self) -> list[Node]:
        return all_nodes(self.host, self.elements)

    def of(self, elements: list[Node], *more: Node) -> "Nest":
        """Other elements over these axes, and over those of the variables `more`."""
        other = copy(self)
        other.variables = other.indices = [*self.variables, *more]
        other.shape, other.column = tuple(var.extent for var in other.variables), other.variables[-1]
        other.elements, other.nodes = elements, all_nodes(self.host, elements)
        return other

    @property
    def loads(self) -> list[Node]:
        return [node for node in self.nodes if is_load(self.host, node)]

    def size(self, var: Node) -> h.Expr:
        return self.host.size(var.extent)

    def planes(self, row: Node | None) -> list[Node]:
        """The axes that a tile does not extend along."""
        return [var for var in self.variables[:-1] if var is not row]

    def bands(self, row: Node | None, height: h.Expr) -> h.Expr:
        """How many runs of `height` rows there are, in all planes."""
        return h.product(*map(self.size, self.planes(row)), h.ceil_div(self.size(row), height) if row else 1)


def runs_along(host: PlanBuilder, load: Node, var: Node) -> bool:
    """Whether neighbouring values of `var` read neighbouring elements."""
    return flat_offset(host.b, *subscripts(load)).split(var)[0].value in (1, -1)


def name_of(host: PlanBuilder, operand: Node) -> str:
    """That of the one array that `operand` reads, if there is one."""
    read = {host.where(subscripts(node)[0]) for node in all_nodes(host, [operand]) if is_load(host, node)}
    if len(read) != 1:
        return operand.label or "operand"
    return "_".join(filter(None, read.pop()))


def is_interleaved(host: PlanBuilder, buffer: str) -> bool:
    """Whether whole records of `buffer` make strips that leave gaps between neighbouring threads' accesses."""
    element = host.buffers[buffer].element
    return isinstance(element, Record) and VECTOR_BYTES % element.bytes != 0
