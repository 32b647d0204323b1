"""A job's elements with a variable for each axis, and how a grid of tiles covers them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import evaluated, within
from ikun.lowering.analysis.placement import Need
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.codegen.domain import opened
from ikun.lowering.schedule.codegen.frame import Job
from ikun.lowering.schedule.codegen.plan_builder import Host
from ikun.lowering.schedule.codegen.scalar_codegen import Coder
from ikun.lowering.schedule.codegen.vector_access import Sink, Strip
from ikun.model.ir import size_expr as h
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import MarkKind, Node, bottom_up, subscripts

WIDTHS = (1, 2, 4, 8, 16)


def all_nodes(host: Host, roots: Sequence[Node]) -> list[Node]:
    """What a kernel evaluates for `roots`, inside loops too, in order."""
    return sorted(within(host.placement, evaluated(host.placement, roots, host.has)), key=hash)


def is_load(host: Host, node: Node) -> bool:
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


def can_grant(job: Job, allowed: Mapping[MarkKind, Sequence[int]]) -> bool:
    """Whether all the user's wishes for this kernel are among those."""
    return all(mark.setting in allowed.get(kind, ()) for kind, mark in job.wishes.items())


class Axes:
    """The arrays of a job that have one shape. A tile has rows along one axis, and columns along the last."""

    def __init__(self, job: Job) -> None:
        self.job, self.host = job, job.host
        self.host.b.origins = job.origins
        self.shape = job.writes[0].node.shape
        self.variables = [self.host.b.var(extent) for extent in self.shape]
        self.column = self.variables[-1]
        self.elements = [opened(self.host, write.node, self.variables) for write in job.writes]
        self.nodes = all_nodes(self.host, self.elements)

    def of(self, elements: list[Node], *more: Node) -> "Axes":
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

    @contextmanager
    def tile(
        self, code: Coder, row: Node | None, height: Operand, width: Operand, stacked: bool = False
    ) -> Iterator[tuple[Value, Value]]:
        """The first row and column of this block's tile, with the other axes bound.

        The grid has one axis, since the others are short. If `stacked`, each row of threads has a tile of its own.
        """
        k = code.k
        measure(code, self.variables)
        number = k.cast(k.place("block_index"), INDEX)
        if len(self.variables) == 1:
            if stacked:
                number = k.add(k.mul(number, k.place("block_size", 1)), k.place("thread_index", 1))
            yield k.const(0), k.mul(number, width, name="left")
            return
        across = _tiles(code, self.column, width, "tiles_across")
        left = k.mul(k.prim("remainder", number, across), width, name="left")
        number = k.prim("quotient", number, across)
        if stacked:
            number = k.add(k.mul(number, k.place("block_size", 1)), k.place("thread_index", 1))
        *inner, outermost = [*([row] if row else []), *self.planes(row)[::-1]]
        found = {}
        for var in inner:
            count = _tiles(code, var, height, "bands") if var is row else code.index(var.extent)
            found[var], number = k.prim("remainder", number, count), k.prim("quotient", number, count)
        found[outermost] = number
        for value in (found[var] for var in self.planes(row)):
            value.name = "plane"
        if row:
            found[row] = k.mul(found[row], height, name="top")
        if stacked:
            k.leave_if(k.prim("ge", found[outermost], code.index(outermost.extent)))
        top = found.pop(row) if row else k.const(0)
        with code.scope(found):
            yield top, left


def measure(code: Coder, variables: Iterable[Node]) -> None:
    """Evaluates their extents now, so that every later loop of the schedule can see them."""
    for var in variables:
        code.k.narrowing.extent_fits(var.extent)
        code.index(var.extent)


def _tiles(code: Coder, var: Node, length: Operand, name: str) -> Value:
    k, known = code.k, code.k.number(length)
    if known is None:
        return k.ceil_div(code.index(var.extent), length, name=name)
    return k.prim("quotient", k.add(code.index(var.extent), int(known) - 1), length, name=name)


class Output:
    """Computes and stores the job's elements, a strip of a row at a time."""

    def __init__(
        self,
        code: Coder,
        axes: Axes,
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
            start = code.offset(writes[0].node, self._axes.variables)
        with strip.lanes(first, strip.fetch(first, count=count), checked=not unchecked) as lane, code.scope():
            bind(lane)
            code.evaluate(self._elements)
            sink.put(start, lane, [code.raw(element) for element in self._elements])
        with k.when(inside):
            sink.flush(start, count)
