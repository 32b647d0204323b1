"""A job's elements with a variable for each axis, and how a grid of tiles covers them."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import evaluated, within
from ikun.lowering.analysis.offsets import flat_offset
from ikun.lowering.analysis.placement import Need
from ikun.lowering.schedule.analysis.domain import opened
from ikun.lowering.schedule.codegen.kernel_writer import Job
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.model.ir import size_expr as h
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node, bottom_up, subscripts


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


def replaced(b: Builder, roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """`roots` with those nodes replaced. What was built before all of them is not entered."""
    done, oldest = dict(replacements), min((node.serial for node in replacements), default=len(b))

    def needs(node: Node) -> Sequence[Node]:
        return node.args[node.bound :] if node.serial > oldest and node.op not in ("var", "state") else ()

    def rebuild(node: Node) -> Node:
        if all(done[arg] is arg for arg in needs(node)):
            return node
        b.origins = node.origins
        new = b.remake(node, [*node.args[: node.bound], *(done[arg] for arg in needs(node))])
        new.label = new.label or node.label
        return new

    return [bottom_up(root, done, needs, rebuild) for root in roots]


def tolerates(nodes: Sequence[Node], junk: Collection[Node]) -> bool:
    """Whether `nodes` stop the run in the same cases whatever the arrays `junk` hold."""
    deciding = (node.args[0] for node in nodes if node.fallible and node.op in ("if", "guard"))
    return all(cond.free.isdisjoint(junk) for cond in deciding) and not any(node.op == "foreign" for node in nodes)


class Nest:
    """The arrays of a job that have one shape. A tile has rows along one axis, and columns along the last."""

    def __init__(self, job: Job) -> None:
        self.job, self.host = job, job.host
        self.host.b.origins = job.origins
        self.shape = job.writes[0].node.shape
        self.variables = [self.host.b.var(extent) for extent in self.shape]
        self.column = self.variables[-1]
        self.elements = [opened(self.host, write.node, self.variables) for write in job.writes]
        self.nodes = all_nodes(self.host, self.elements)

    def of(self, elements: list[Node], *more: Node) -> "Nest":
        """Other elements over these axes, and over those of the variables `more`."""
        other = copy(self)
        other.variables = [*self.variables, *more]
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
