"""The launch plan as it is being written: its steps, its buffers, and which nodes the host already has."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from ikun.lowering.analysis.placement import Placement
from ikun.lowering.array.rewrite import Substitution
from ikun.lowering.kernel.ir import Kernel
from ikun.lowering.plan import Allocate, Branch, Buffer, Copy, Let, Place, Read, Record, Report, Role, Step
from ikun.lowering.target import TARGETS, Target
from ikun.lowering.trace import Log
from ikun.model.errors import Diagnostic, GraphError, Severity
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Fault, Foreign, Mark, Node, bottom_up
from ikun.model.ir.program import Program
from ikun.model.ir.scalars import BOOL, I64, U32, U64, Scalar
from ikun.model.ir.signature import variable

_SAME_ON_HOST = frozenset({"min", "max", "eq", "ne", "lt", "le", "not", "and", "or", "select"})
_DIVISIONS = {"floordiv": "floordiv", "quotient": "floordiv", "mod": "mod", "remainder": "mod"}
_ON_HOST = _SAME_ON_HOST | _DIVISIONS.keys() | {"add", "sub", "mul", "neg", "gt", "ge", "cast", "if", "guard", "shr"}
_ON_HOST |= {"bit_and"}
_LARGEST_EXPRESSION = 64


class UnfitError(Exception):
    """A schedule cannot take its job: a thread needs a large array of its own, or a block too much shared memory."""


class Stored(NamedTuple):
    """Where a node's elements are, in row-major order."""

    buffer: str
    field: str | None = None


@dataclass
class PathState:
    """What the host has on one path through the plan, or in one round of a loop."""

    binds: frozenset[Node] = frozenset()
    stored: dict[Node, Stored] = field(default_factory=dict)
    numbers: dict[Node, h.Expr] = field(default_factory=dict)
    settled: set[Node] = field(default_factory=set)  # scalars that a kernel can compute from what the host has
    assumed: h.Expr = 1  # what holds on this path
    copies: dict[str, str] = field(default_factory=dict)  # a buffer, and its copy in the other place


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(taken, 1)

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._counts:
            self._counts[hint] += 1
            name = f"{hint}_{self._counts[hint]}"
        self._counts[name] = 1
        return name


class PlanBuilder:
    def __init__(self, program: Program, log: Log) -> None:
        self.program, self.b, self.log = program, program.builder, log
        self.placement, self.substitute = Placement(), Substitution(self.b)
        self.place: Place = "device"
        self.one_launch = False  # inside a SpatialContext: a schedule must not leave work to a second launch
        self.is_apart = False  # the loops of a nest are being stored apart, and must not be joined again
        self.steps: list[Step] = []
        self.scopes = [PathState()]
        self.inputs: dict[tuple[str, tuple[str, ...]], Stored] = {}
        self.buffers: dict[str, Buffer] = {}
        self.exports: dict[str, str] = {}  # the Export node of each output buffer
        self.counts: dict[str, h.Expr] = {}
        self.kernels: list[Kernel] = []
        self.faults: list[Fault] = []
        self.foreign: list[Foreign] = []
        self.statuses: dict[Place, str] = {}
        self.unreported: set[str] = set()  # status buffers that a kernel may have set since the host last looked
        self.granted: set[Mark] = set()
        self.zero_filled: set[Node] = set()  # arrays whose rows have zeros past their own elements, up to their pitch
        self.unchained: dict[Mark, Node] = {}  # for each "chained" mark, the same map as it reads stored ones
        self.buffer_names, self.kernel_names, self.variable_names = Names(), Names(), Names()
        self.stream_names = Names()

    @property
    def target(self) -> Target:
        return self.log.target if self.place == "device" else TARGETS["cpu"]

    def stored(self, node: Node) -> Stored | None:
        if node.op == "input" and node.shape:
            return self.inputs[node.attr]
        if node.op == "table":
            return self._table(node)
        return next((scope.stored[node] for scope in self._visible(node) if node in scope.stored), None)

    def where(self, node: Node) -> Stored:
        stored = self.stored(node)
        assert stored, f"the host lacks {node}"
        return stored

    def _table(self, node: Node) -> Stored:
        if node not in self.scopes[0].stored:
            buffer = self.declare(node.label or "table", node.dtype, "table", node.attr.data)
            self.counts[buffer] = self.count(node.shape)
            self.scopes[0].stored[node] = Stored(buffer)
        return self.scopes[0].stored[node]

    def number(self, node: Node) -> h.Expr | None:
        """The host's own value of a scalar, if it was given one or has read one."""
        if node.op == "size":
            return variable(node.attr)
        if node.op == "input" and not node.shape:
            return variable(*node.attr)
        return next((scope.numbers[node] for scope in self._visible(node) if node in scope.numbers), None)

    def has(self, node: Node) -> bool:
        return self.stored(node) is not None or self.number(node) is not None

    def is_settled(self, node: Node) -> bool:
        return self.has(node) or any(node in scope.settled for scope in self._visible(node))

    def _visible(self, node: Node) -> Iterator[PathState]:
        for scope in reversed(self.scopes):
            yield scope
            if not scope.binds.isdisjoint(node.free):
                return

    @contextmanager
    def scope(self, binds: Iterable[Node] = ()) -> Iterator[PathState]:
        self.scopes.append(PathState(frozenset(binds)))
        yield self.scopes[-1]
        self.scopes.pop()

    @contextmanager
    def aside(self) -> Iterator[list[Step]]:
        """Collects the block's steps, for a branch or a loop."""
        outer, self.steps = self.steps, []
        unreported = set(self.unreported)
        yield self.steps
        self.steps = outer
        self.unreported |= unreported

    def rebound(self, loop: Node, var: Node) -> Node:
        """`loop` over `var` in place of its own variable. Only its parts are of use: as a whole it may capture."""
        own = loop.args[0]
        self.b.origins = loop.origins
        renamed = loop if own is var else self.b.remake(loop, [self.substitute(arg, {own: var}) for arg in loop.args])
        renamed.label = loop.label
        return renamed

    def attempt(self, schedule: Callable[[], object]) -> bool:
        """Runs `schedule`. If it turns out not to fit the job, undoes it and says so."""
        steps, scopes, kernels = self.steps, list(self.scopes), list(self.kernels)
        done, fired, decided = len(steps), len(self.log.firings), len(self.log.decisions)
        inner = {name: copy(part) for name, part in vars(scopes[-1]).items()}
        counts, unreported, granted = dict(self.counts), set(self.unreported), set(self.granted)
        try:
            schedule()
        except UnfitError:
            del steps[done:], self.log.firings[fired:], self.log.decisions[decided:]
            vars(scopes[-1]).update(inner)
            self.steps, self.scopes, self.kernels = steps, scopes, kernels
            self.counts, self.unreported, self.granted = counts, unreported, granted
            return False
        return True

    def unless_given(self, *conditions: h.Expr) -> h.Expr:
        """All of `conditions`, less what is known to hold on this path through the plan."""
        given = {part for scope in self.scopes for part in h.conjuncts(scope.assumed)}
        return h.every(*(part for condition in conditions for part in h.conjuncts(condition) if part not in given))

    def either(self, condition: h.Expr, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        """Plans one of two things, as the host finds `condition` at each call."""
        if isinstance(condition, int):
            (then if condition else otherwise)()
            return
        with self.aside() as first, self.scope() as scope:
            scope.assumed = condition
            then()
        with self.aside() as second, self.scope() as scope:
            scope.assumed = h.call("not", condition)
            otherwise()
        self.steps.append(Branch(condition, tuple(first), tuple(second)))

    def refusal(self, node: str | None, message: str, mend: str | None = None) -> GraphError:
        return GraphError(Diagnostic(node, Severity.ERROR, message, self.log.target.name, mend))

    def variable(self, hint: str) -> h.Variable:
        return h.Variable(self.variable_names.fresh(hint))

    def let(self, hint: str, value: h.Expr) -> h.Expr:
        """`value` under a name, so that it is computed once and reads well."""
        if not isinstance(value, h.Call):
            return value
        self.steps.append(Let(named := self.variable(hint), value))
        return named

    def declare(self, hint: str, element: Scalar | Record, role: Role = "scratch", data: bytes = b"") -> str:
        name = self.buffer_names.fresh(hint)
        self.buffers[name] = Buffer(name, element, role, self.place if role == "scratch" else "device", data)
        return name

    def allocate(self, buffer: str, count: h.Expr, counter: bool = False) -> str:
        self.counts[buffer] = count
        self.steps.append(Allocate(buffer, count, counter))
        return buffer

    def scratch(self, hint: str, element: Scalar, count: h.Expr, counter: bool = False) -> str:
        return self.allocate(self.declare(hint, element), count, counter)

    def bytes(self, buffer: str) -> h.Expr:
        return h.product(self.counts[buffer], self.buffers[buffer].element.bytes)

    def resident(self, buffer: str) -> str:
        """`buffer`, or its copy where code now runs."""
        if self.buffers[buffer].place == self.place:
            return buffer
        if known := next((scope.copies[buffer] for scope in self.scopes if buffer in scope.copies), None):
            return known
        twin = self.declare(f"{buffer}_on_{self.place}", self.buffers[buffer].element)
        self.scopes[-1].copies[buffer] = self.allocate(twin, self.counts[buffer])
        self.steps.append(Copy(twin, buffer, self.bytes(buffer)))
        return twin

    def status(self) -> str:
        """The buffer in which a kernel records the fault that stops the run."""
        if self.place not in self.statuses:
            self.statuses[self.place] = self.declare("status", U32)
        return self.statuses[self.place]

    def fault_code(self, fault: Fault) -> int:
        if fault not in self.faults:
            self.faults.append(fault)
        return self.faults.index(fault) + 1

    def report(self) -> None:
        """Stops the run here if a kernel has failed, so that nothing acts on what it left."""
        self.steps += map(Report, sorted(self.unreported))
        self.unreported.clear()

    def read(self, buffer: str, hint: str) -> h.Variable:
        self.report()
        self.steps.append(Read(found := self.variable(hint), buffer))
        return found

    def expr(self, node: Node, is_size: bool = False) -> h.Expr | None:
        """An integer or a bool as the host computes it, if it can. The arithmetic of a size is taken not to wrap."""
        results: dict[Node, h.Expr | None] = {}

        def operands(node: Node) -> Sequence[Node]:
            settled = len(results) > _LARGEST_EXPRESSION or self.number(node) is not None
            return node.args if node.op in _ON_HOST and not settled else ()

        def compute(node: Node) -> h.Expr | None:
            if node.dtype.is_float or node.dtype is U64 or node.shape:
                return None
            if (known := self.number(node)) is not None:
                return known
            args = [arg for arg in map(results.get, node.args) if arg is not None]
            if node.op == "const":
                return int(node.attr)
            if node.op not in _ON_HOST or len(args) < len(node.args) or len(results) > _LARGEST_EXPRESSION:
                return None
            return self._operation(node, args, is_size)

        return bottom_up(node, results, operands, compute)

    def knows(self, size: Node) -> bool:
        """Whether the host can compute `size`: it needs no thread's variable, and nothing still on the device."""
        return all(map(self.has, size.free)) and self.expr(size, is_size=True) is not None

    def size(self, node: Node) -> h.Expr:
        """A size that the planner has already brought to the host."""
        size = self.expr(node, is_size=True)
        assert size is not None, f"the host lacks the size {node}"
        return size if self.placement.ranges.interval(node).low >= 0 else h.call("max", size, 0)

    def count(self, shape: Iterable[Node]) -> h.Expr:
        return h.product(*map(self.size, shape))

    def _operation(self, node: Node, args: list[h.Expr], is_size: bool) -> h.Expr | None:
        ranges = self.placement.ranges
        may_wrap = is_size and node.op in ("mod", "bit_and") and not ranges.is_length(node.args[0])
        if may_wrap and self.expr(node.args[0]) is None:
            return None  # a size that wraps is too large to allocate, but its remainder is not
        match node.op:
            case "gt" | "ge":
                return h.call("lt" if node.op == "gt" else "le", args[1], args[0])
            case "if":
                return h.call("select", *args)
            case "guard":
                return args[1] if args[0] == 1 else None
            case "cast" if node.dtype is BOOL:
                return h.call("ne", args[0], 0)
            case "bit_and":
                is_mask = isinstance(args[1], int) and 0 <= args[1] < 1 << 62 and not args[1] & args[1] + 1
                return h.call("mod", args[0], h.call("add", args[1], 1)) if is_mask else None
            case "shr":
                return (
                    h.call("floordiv", args[0], 1 << args[1])
                    if isinstance(args[1], int) and 0 <= args[1] < 62
                    else None
                )
            case op if op in _SAME_ON_HOST:
                return h.call(op, *args)
            case op if op in _DIVISIONS:
                if ranges.interval(node.args[1]).low < 0:
                    if op != "floordiv" or not is_size or not ranges.is_length(node.args[0]):
                        return None
                    sign = h.call("select", h.call("lt", args[1], 0), -1, 1)
                    args = [h.product(sign, each) for each in args]
                divided = h.call(_DIVISIONS[op], args[0], h.call("max", args[1], 1))
                return h.call("select", h.call("eq", args[1], 0), 0, divided)
        exact = (
            args[0] if node.op == "cast" else h.call("sub", 0, *args) if node.op == "neg" else h.call(node.op, *args)
        )
        if ranges.interval(node).exact or (is_size and node.dtype is I64):
            return exact
        if node.dtype.bytes == 8 or (node.op == "mul" and node.dtype is U32):
            return None
        return h.call(
            "add", h.call("mod", h.call("sub", exact, node.dtype.lowest), 1 << node.dtype.bits), node.dtype.lowest
        )
