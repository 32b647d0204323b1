"""What a schedule or a loop may ask of the planner: buffers, sizes, checks, and the work that must come first."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ikun.lowering.analysis.forms import (
    evaluated,
    is_rounded,
    is_work,
    unguarded,
    within,
)
from ikun.lowering.analysis.placement import checks
from ikun.lowering.plan import Copy, paths
from ikun.lowering.plan.paths import ALWAYS
from ikun.lowering.schedule.codegen.kernel_writer import Job, Write
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder, Stored
from ikun.lowering.schedule.codegen.unstage import as_map
from ikun.lowering.schedule.host.checks import require_on_host
from ikun.lowering.schedule.host.lazy_arrays import LazyArrays
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, nest, whole_of
from ikun.model.ir.scalars import Scalar

_HINTS = {
    "reduce": "total",
    "prefix": "scanned",
    "positions": "positions",
    "sort": "sorted",
    "scatter": "updated",
    "part": "state",
}
_WHY = {
    "state": "the rounds of a loop pass it on",
    "reduce": "it is a fold of a whole array, which later kernels need",
    "scatter": "its updates land anywhere, so it is whole only when they have all been made",
}
_FOLDED = {"add": "sums", "mul": "products", "min": "minima", "max": "maxima", "argmin": "places", "argmax": "places"}


def _hint(node: Node) -> str:
    """A name for the buffer of a value that the user has not named."""
    element = unguarded(nest(node)[1])
    if node.op == "tabulate" and element.op == "reduce":
        return _FOLDED.get(element.attr, "folded")
    if node.op == "tabulate" and element.op == "index" and whole_of(element.args[0]).op in ("prefix", "scan"):
        return "scanned"
    if node.op == "tabulate" and element.op == "index" and element.args[0].op == "sort":
        return "order" if element.args[0].attr.positions else "sorted"
    return element.label or _HINTS.get(node.op, "stored" if node.shape else "value")


class Planner(ABC):
    def __init__(self, host: PlanBuilder) -> None:
        self.host = host
        self.stage_names: dict[Node, str] = {}
        self.why_stored: dict[Node, str] = {}
        self.lazy = LazyArrays(host, self)

    @abstractmethod
    def store(self, writes: Sequence[Write]) -> None:
        """Computes each node into its target, which is allocated here if it has not been."""

    @abstractmethod
    def compute(self, nodes: Sequence[Node]) -> None:
        """Does all the work under `nodes` that must come before a kernel can use them."""

    @abstractmethod
    def maps(self, writes: Sequence[Write]) -> None:
        """Launches the fewest kernels that compute those maps."""

    @abstractmethod
    def in_one_thread(self, writes: Sequence[Write], nodes: Sequence[Node]) -> None:
        """Has one thread run the loops `nodes`, and make `writes`."""

    def materialise(self, node: Node) -> Stored:
        if (stored := self.host.stored(node)) is None:
            stored = self.new_buffer(node)
            self.store([Write(node, stored)])
            self.host.scopes[-1].stored[node] = stored
        return stored

    def new_buffer(self, node: Node, dtype: Scalar | None = None) -> Stored:
        """Scratch memory holds halves as floats, unless they are rounded already or are a Pipe's."""
        hint = self.stage_names.get(node) or node.label or _hint(node)
        usual = node.dtype if node in self.stage_names or is_rounded(node) else node.dtype.working
        buffer = self.host.declare(hint, dtype or usual)
        self.host.log.why_stored[buffer] = self.why_stored.get(node) or _WHY.get(
            node.op, "a later kernel or the host needs all of it"
        )
        return Stored(buffer)

    def allocated(self, write: Write) -> Write:
        if write.target.buffer not in self.host.counts:
            self.host.allocate(write.target.buffer, h.product(*map(self.size, write.node.shape)))
        return write

    def number(self, node: Node, is_size: bool = False) -> h.Expr:
        """Brings an integer or a bool to the host, waiting for the device only if it must."""
        host = self.host
        if host.expr(node, is_size) is None:
            self.compute([node])
        if (value := host.expr(node, is_size)) is None:
            value = host.read(self.materialise(node).buffer, node.label or ("size" if is_size else "holds"))
            host.scopes[-1].numbers[node] = value
        return value

    def size(self, node: Node) -> h.Expr:
        self.number(node, is_size=True)
        return self.host.size(node)

    def checked(self, node: Node) -> Node:
        """Makes the checks in front of `node`, and gives what is behind them."""
        while node.op == "guard":
            self.assure(node.args[0])
            node = node.args[1]
        return node

    def assure(self, ok: Node) -> None:
        """Stops the run unless `ok`. A check on sizes costs no kernel."""
        for check, path in require_on_host(self.host, ok):
            self.host.either(paths.condition([path]), partial(self._run_check, check), lambda: None)
            if path == ALWAYS:
                self.host.scopes[-1].numbers[check] = 1
        self.host.scopes[-1].numbers |= dict.fromkeys([ok, *checks(ok)], 1)

    def _run_check(self, check: Node) -> None:
        if check.op == "force":
            self.materialise(check.args[0])
            return
        self.compute([check.args[0]] if check.op == "if" else [])
        if check.op == "if" and self.host.expr(check.args[0], is_size=True) is not None:
            self.assure(check)
        else:
            self.materialise(check)
            self.host.report()

    def pending(self, nodes: Sequence[Node], given: Sequence[Node] = ()) -> list[Node]:
        """The work under `nodes` that is not yet done, other than `given` and what is under those."""
        host = self.host
        return list(filter(is_work, evaluated(host.placement, nodes, lambda n: n in given or host.is_settled(n))))

    @contextmanager
    def job(self, writes: Sequence[Write], nodes: Sequence[Node], but: Sequence[Node] = ()) -> Iterator[Job]:
        """Readies what a kernel for the loops `nodes` will read, other than `but`."""
        host = self.host
        with self.lazy.captured_by(nodes, but):
            origins = frozenset[str]().union(*(node.origins for node in nodes))
            reached = origins
            if host.program.hints:
                inner = within(host.placement, evaluated(host.placement, [*nodes, *(w.node for w in writes)], host.has))
                reached = origins.union(*(node.origins for node in inner))
            hints = {mark.kind: mark for mark in host.program.hints if mark.node in reached}
            yield Job(host, self.kernel_name(writes), writes, hints, origins)

    def kernel_name(self, writes: Sequence[Write]) -> str:
        host = self.host
        if stage := next((self.stage_names[write.node] for write in writes if write.node in self.stage_names), None):
            return stage
        final = any(host.buffers[write.target.buffer].role != "scratch" for write in writes)
        return host.program.name if final else f"{host.program.name}_{writes[0].target.buffer}"

    def copy(self, write: Write) -> None:
        """Copies an array that the host has, or that is cheap to compute, to its target."""
        host, source, target = self.host, self.host.stored(write.node), self.allocated(write).target
        if source == target:
            return
        if source and not source.field and host.buffers[source.buffer].element is host.buffers[target.buffer].element:
            size = h.product(host.count(write.node.shape), host.buffers[target.buffer].element.bytes)
            host.steps.append(Copy(target.buffer, source.buffer, size))
        elif write.node.shape:
            self.maps([Write(as_map(host, write.node), target)])
        else:
            self.in_one_thread([write], [write.node])
