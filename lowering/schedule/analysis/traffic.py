"""Counts a nest's accesses and operations, for the cost model."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from ikun.lowering.analysis.bit_fields import parts_of_field
from ikun.lowering.analysis.cost import is_element, operations
from ikun.lowering.analysis.forms import SHORT_LOOP, evaluated, within
from ikun.lowering.analysis.offsets import is_resampled, step_of, stride
from ikun.lowering.choice.prediction import Access, Work
from ikun.lowering.schedule.analysis.taps import is_unrollable
from ikun.lowering.schedule.codegen.kernel_writer import Job, Write
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.spans import period
from ikun.lowering.schedule.codegen.vector_access import WIDEST_STRIDE
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import COMPARISONS, Node, subscripts
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import I64

_UNKNOWN_ROUNDS = 32
_AT_HALF_RATE = {*COMPARISONS, "and", "or", "if", "select", "min", "max"}


class Traffic:
    """`axes` has, for each axis of a layout, the variables that run along it."""

    def __init__(self, host: PlanBuilder, *axes: Collection[Node]) -> None:
        self._host, self._axes = host, axes
        self._own = {var for variables in axes for var in variables}
        self._accesses: list[Access] = []
        self._operations = Counter[tuple[h.Expr, bool, bool]]()  # by how often, and if they lack the first or last axis
        self._serial: list[h.Expr] = [1]
        self.sharing: h.Expr = 1  # threads along the last axis, each of which computes what lacks that axis
        self.own: h.Expr = 1  # a thread's places along the first axis, which share what lacks that axis
        self.narrow: Collection[Node] = ()  # loads that are known not to make aligned vectors
        self.dense: Node | None = None  # along this variable, short strides are read in wide accesses
        self.lengths: dict[Node, h.Expr] = {}  # guesses for the extents that come from data

    def add(
        self,
        variables: Sequence[Node],
        roots: Sequence[Node],
        stores: Iterable[tuple[Write, Sequence[Node]]] = (),
        given: Collection[Node] = (),
        sweep: int = 0,
        reuse: Callable[[Node], float] = lambda load: 0,
    ) -> "Traffic":
        """Evaluates `roots` for all values of `variables`, of which the first is outermost, and makes those stores."""
        host, rounds = self._host, dict[frozenset[Node], h.Expr]()
        nodes = evaluated(host.placement, roots, lambda node: node in given or host.has(node))
        every = list(within(host.placement, nodes))
        unpacked = {part for node in every for part in parts_of_field(host.placement.ranges, node)}
        for load in filter(is_element, every):
            self._guess_length(load)
        for node in (node for node in every if node not in unpacked):
            if node.free not in rounds:
                rounds[node.free] = self._times(variables, node.free)
            times = rounds[node.free]
            if is_element(node) and (stored := host.stored(subscripts(node)[0])):
                self._accesses.append(self._access(stored.buffer, node, times)._replace(sweep=sweep, reuse=reuse(node)))
                if reuse(node) > 1:
                    continue
            count = 1 if is_element(node) and node not in self.narrow else operations(node)
            count += node.op in _AT_HALF_RATE or (node.op == "reduce" and node.attr in _AT_HALF_RATE)
            count *= node.dtype is not I64 or (bool(self.narrow) and count > 1)
            self._operations[times, node.free.isdisjoint(self._axes[0]), node.free.isdisjoint(self._axes[-1])] += count
        for (array, target), indices in stores:
            element = host.b.index(array, *indices)
            store = self._access(target.buffer, element, host.count(array.shape))
            self._accesses.append(store._replace(sweep=sweep, is_store=True, reuse=reuse(element)))
        return self

    def _times(self, variables: Sequence[Node], free: frozenset[Node]) -> h.Expr:
        """What lacks the innermost variables is computed outside their loops, unless a long loop of its own has it."""
        inner = sorted((var for var in free - self._own if var.op == "var" and not self._host.has(var)), key=hash)
        long = [var for var in inner if var.extent.op != "const" or var.extent.attr > SHORT_LOOP]
        self._serial.append(h.product(*map(self._length, long)))
        depth = len(variables) if long else 1 + max((at for at, var in enumerate(variables) if var in free), default=0)
        states = (var for var in free if var.op == "state" and all(var is not each.extent for each in self._own))
        is_carried = not all(map(self._host.has, states)) and not inner
        return h.product(*map(self._length, [*variables[:depth], *inner]), _UNKNOWN_ROUNDS if is_carried else 1)

    def work(self, launches: h.Expr = 1, more_operations: h.Expr = 0) -> Work:
        counts = (
            h.ceil_div(h.product(times, self.sharing if is_outer else 1, n), self.own if is_shared else 1)
            for (times, is_shared, is_outer), n in self._operations.items()
        )
        return Work(self._accesses, h.joined("add", more_operations, *counts), h.largest(*self._serial), launches)

    def _guess_length(self, load: Node) -> None:
        """Ragged loops that read an array in order are taken to go through it once between them."""
        host, shape = self._host, subscripts(load)[0].shape
        loops = [var for var in sorted(load.free, key=hash) if var.op == "var"]
        ragged = [var for var in loops if not host.knows(var.extent)]
        if len(ragged) == 1 and all(map(host.knows, shape)) and stride(host.b, load, ragged[0]) == 1:
            rows = host.count(var.extent for var in loops if var not in ragged)
            mean = h.ceil_div(host.count(shape), h.largest(rows, 1))  # too low if several rows share a range
            self.lengths.setdefault(ragged[0], h.largest(mean, _UNKNOWN_ROUNDS))

    def _length(self, var: Node) -> h.Expr:
        if var not in self.lengths:
            self.lengths[var] = self._host.size(var.extent) if self._host.knows(var.extent) else _UNKNOWN_ROUNDS
        return self.lengths[var]

    def _access(self, buffer: str, element: Node, times: h.Expr) -> Access:
        host, shape = self._host, subscripts(element)[0].shape
        moving = (next((var for var in variables if var in element.free), None) for variables in self._axes)
        fields = max(host.buffers[buffer].element.bytes // element.dtype.bytes, 1) if buffer in host.buffers else 1
        steps = (self._step(element, var) if var else Polynomial.constant(0) for var in moving)
        strides = tuple(self._size(step and step * fields) for step in steps)
        at = element.args[1] if element.op == "index" else element
        sharing = max(period(at), 1) if at.op in ("quotient", "shr") else 1
        run = at.extent.attr if at.op == "var" and at not in self._own and is_unrollable(at) else 1
        length = h.product(host.count(shape), fields, sharing) if all(map(host.knows, shape)) else times
        return Access(
            buffer, element.dtype.bytes / sharing, length, times, strides, max(run, 1), element not in self.narrow
        )

    def _step(self, element: Node, var: Node) -> Polynomial | None:
        step = step_of(self._host.b, element, var)
        if var is self.dense and step and step.value in range(2, WIDEST_STRIDE + 1):
            return Polynomial.constant(1)
        return Polynomial.constant(1) if step is None and is_resampled(element, var) else step

    def _size(self, step: Polynomial | None) -> h.Expr | None:
        host = self._host
        if step is None or not all(map(host.knows, step.atoms)):
            return None
        return h.joined("add", 0, *(h.product(*map(host.size, atoms), n) for atoms, n in step.terms.items()))


def once_through(job: Job, roots: Sequence[Node], launches: h.Expr = 1, passes: int = 1) -> Work:
    """For a schedule that moves all that `roots` read, and the job's arrays, coalesced and once in each pass."""
    host, traffic = job.host, Traffic(job.host, [])
    known = [write for write in job.writes if all(map(host.knows, write.node.shape))]
    stores = [(write, [host.b.var(size) for size in write.node.shape]) for write in known]
    for sweep in range(passes):
        traffic.add([], roots, stores if sweep == passes - 1 else (), sweep=sweep, reuse=lambda _: 1)
    return traffic.work(launches)._replace(serial=1)
