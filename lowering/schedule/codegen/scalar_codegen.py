"""Array IR to kernel IR, for one thread: scalars, choices and checks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from ikun.lowering.analysis.bit_fields import bit_field
from ikun.lowering.analysis.forms import is_parallel_fold, is_rounded, is_short
from ikun.lowering.analysis.offsets import collapsed_offset
from ikun.lowering.kernel.ir import INDEX, SMALL, Region, Value
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.schedule.codegen.plan_builder import Stored
from ikun.model.ir.node import COMPARISONS, PRIMITIVES, Fault, Node, cast_target, subscripts
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import BOOL, F32, I32, I64, U32

_LONGEST_NESTED_CHAIN = 12
_DEEPEST_NESTING = 60  # C compilers stop at a few times this many brackets


class View(NamedTuple):
    """An array in memory, row-major from `offset`."""

    pointer: Value
    offset: Value
    field: str | None = None


Result = Value | View | tuple["Value | View", ...]


@dataclass
class _Bindings:
    binds: frozenset[Node]
    facts: list[Polynomial]
    region: Region  # where it began
    results: dict[Node, Result] = field(default_factory=dict)
    inner: dict[Node, Region] = field(default_factory=dict)  # results made in a region within this scope's own


class ScalarCodegen(ABC):
    """Evaluates each node once for each binding of its variables. Loops and arrays are for a subclass."""

    def __init__(self, frame: KernelWriter) -> None:
        self.k, self.host = frame, frame.host
        self.placement, self.ranges = frame.host.placement, frame.host.placement.ranges
        self.failed: Value | None = None  # set where a trap must also end this thread's while loops
        self.readers: dict[Node, Callable[[], Result]] = {}  # for nodes that a schedule keeps in registers
        self._scopes = [_Bindings(frozenset(), [], frame.body)]

    def value(self, node: Node) -> Value:
        """A scalar in its working type."""
        return self.k.cast(self.raw(node), node.dtype.working)

    def index(self, node: Node) -> Value:
        """An integer that is known to be a valid subscript or size."""
        if node.op == "cast" and node.args[0].dtype.is_integer and self.find(node) is None and node.dtype is I64:
            node = node.args[0]
        if node.op == "mul" and self.find(node) is None and all(map(self.k.narrowing.fits, node.args)):
            return self.k.mul(*map(self._wide_index, node.args))
        value = self.raw(node)
        return value if value.type is SMALL else self.k.cast(value, INDEX)

    def raw(self, node: Node) -> Value:
        result = self.result(node)
        assert isinstance(result, Value)
        return result

    def view(self, node: Node) -> View:
        result = self.result(node)
        assert isinstance(result, View)
        return result

    def result(self, node: Node) -> Result:
        self.evaluate([node])
        result = self.find(node)
        if result is None:
            self._remember(node, result := self.readers[node]() if node in self.readers else self._given(node))
        return result

    def evaluate(self, roots: Iterable[Node]) -> None:
        """Evaluates `roots` together, so that they share what they can."""
        pending = [root for root in roots if not self.has(root)]
        if not pending:
            return
        origins = self.k.origins
        order = self.placement.here(pending, self.has)
        homes = {node: home for node in order if (home := self.home_of(node)) is not None}
        for folds, nodes in groupby(order, lambda node: is_parallel_fold(node) and node not in homes and node.depth):
            if folds:
                self._fold_siblings([node for node in nodes if not self.has(node)])
                continue
            for node in nodes:
                if not self.has(node):
                    self.k.origins = node.origins or origins
                    self.define(node, self.on_first_need(node, homes[node]) if node in homes else self._compute(node))
        self.k.origins = origins

    def home_of(self, node: Node) -> int | None:
        """For a long loop that a loop round it repeats unchanged, but that may fail: the scope that it belongs to."""
        if not node.bound or is_short(node) or len(self._scopes) == 1:
            return None
        binding = (at for at, scope in enumerate(self._scopes) if not scope.binds.isdisjoint(node.free))
        home = max(binding, default=0)
        repeated = any(scope.binds for scope in self._scopes[home + 1 :])
        return home if repeated and not self.placement.safe(node) else None

    @contextmanager
    def back_in(self, home: int) -> Iterator[None]:
        """The block's code goes into an enclosing scope, ahead of the loop or choice that is open there."""
        scopes = self._scopes
        self._scopes = scopes[: home + 1]
        with self.k.inside(scopes[home].region), self.scope():
            yield
        self._scopes = scopes

    def find(self, node: Node) -> Result | None:
        for scope in reversed(self._scopes):
            if node in scope.results and (node not in scope.inner or scope.inner[node] in self.k.open_regions):
                return scope.results[node]
            if not scope.binds.isdisjoint(node.free):
                break
        return None

    def has(self, node: Node) -> bool:
        return node.op == "const" or node in self.readers or self.find(node) is not None or self.from_host(node)

    def from_host(self, node: Node) -> bool:
        rebound = node.free and any(not scope.binds.isdisjoint(node.free) for scope in self._scopes)
        return not rebound and self.host.has(node)

    def define(self, node: Node, result: Result) -> None:
        if isinstance(result, Value) and not result.name and self.k.number(result) is None:
            result.name = node.label
        if node.op in ("var", "state"):  # what uses it belongs to this scope, as if the scope had bound it
            self._scopes[-1].binds |= {node}
        self._remember(node, result)

    def _remember(self, node: Node, result: Result) -> None:
        scope = self._scopes[-1]
        scope.results[node] = result
        if self.k.region is not scope.region:
            scope.inner[node] = self.k.region
        elif scope.inner:
            scope.inner.pop(node, None)

    @contextmanager
    def scope(self, bindings: Mapping[Node, Result] | None = None, facts: Iterable[Polynomial] = ()) -> Iterator[None]:
        """Forgets at its end what was evaluated inside. `bindings` may give variables, or any other nodes."""
        bindings = bindings or {}
        binds = frozenset(node for node in bindings if node.op in ("var", "state"))
        if len(self._scopes) > _DEEPEST_NESTING:
            node = min(self.k.origins, default=None)
            raise self.host.refusal(node, "Choices and loops are nested too deeply here", "Put a Pipe between them.")
        kept = [fact for fact in self._scopes[-1].facts if all(binds.isdisjoint(atom.free) for atom in fact.atoms)]
        running = [fact for var in binds if var.op == "var" for fact in self.ranges.running(var)]
        self._scopes.append(_Bindings(binds, [*kept, *facts, *running][-16:], self.k.region, dict(bindings)))
        yield
        self._scopes.pop()

    @contextmanager
    def reading(self, readers: Mapping[Node, Callable[[], Result]]) -> Iterator[None]:
        """Within the block, each of those nodes is what its reader gives where it is used."""
        outer, self.readers = self.readers, self.readers | dict(readers)
        yield
        self.readers = outer

    @contextmanager
    def arm(self, region: Region, cond: Node, holds: bool) -> Iterator[None]:
        with self.k.inside(region), self.scope(facts=list(self.ranges.implied(cond, holds, self._scopes[-1].facts))):
            yield

    @contextmanager
    def when(self, cond: Value | None) -> Iterator[None]:
        with self.k.when(cond), self.scope():
            yield

    def either(self, cond: Value | None, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        """Writes both arms of a branch, neither of which sees what the other evaluates. With no `cond`, the first."""
        with self.k.when(cond, self.scope()(otherwise)), self.scope():
            then()

    def stored(self, where: Stored, shape: Sequence[Node], write: bool = False) -> View:
        self.k.narrowing.addresses(shape)
        return View(self.k.pointer(where.buffer, write), self.k.const(0), where.field)

    def offset(self, array: Node, indices: Sequence[Node]) -> Value:
        """How many elements of `array` come before those indices."""
        k = self.k
        if (collapsed := collapsed_offset(self.host.b, array, indices)) is not None:
            return self.index(collapsed)
        offset = self.index(indices[0])
        for axis, length in enumerate(array.shape[1:], 1):
            offset = k.add(k.mul(offset, self.index(length)), self.index(indices[axis]) if axis < len(indices) else 0)
        return offset

    def combine_into(self, target: View, offset: Value, value: Value, combine: str) -> None:
        k, at = self.k, self.k.add(target.offset, offset)
        new = value if combine == "set" else k.prim(combine, k.load(target.pointer, at, target.field), value)
        k.store(target.pointer, at, new, target.field)

    def trap(self, fault: Fault) -> None:
        k = self.k
        k.do("atomic_store", k.pointer(self.host.status(), write=True), 0, k.const(self.host.fault_code(fault), U32))
        if self.failed:
            k.store(self.failed, None, k.const(True, BOOL))

    @abstractmethod
    def fold_together(self, folds: Sequence[Node]) -> None:
        """Defines parallel folds of one extent, none of which needs another."""

    @abstractmethod
    def on_first_need(self, node: Node, home: int) -> Result:
        """The result of a loop, which is run only the first time that the scope `home` asks for it."""

    @abstractmethod
    def compute_in_memory(self, node: Node) -> Result:
        """The result of an array, or of a loop."""

    def _fold_siblings(self, folds: Sequence[Node]) -> None:
        by_extent: dict[Node, list[Node]] = {}
        for node in folds:
            by_extent.setdefault(node.args[0].extent, []).append(node)
        for siblings in by_extent.values():
            self.k.origins = self.k.origins.union(*(node.origins for node in siblings))
            self.fold_together(siblings)

    def _given(self, node: Node) -> Result:
        """A constant, or what the host passes."""
        k = self.k
        narrow = not node.shape and k.narrowing.fits(node)
        if node.op == "const":
            return k.const(node.attr, INDEX if narrow else node.dtype.working)
        if (number := self.host.number(node)) is not None:
            return k.cast(k.info(number, INDEX if narrow else node.dtype), INDEX if narrow else node.dtype.working)
        view = self.stored(self.host.where(node), node.shape)
        return view if node.shape else self._load(node, view, view.offset)

    def _compute(self, node: Node) -> Result:
        k = self.k
        if node.op in PRIMITIVES:
            return self._primitive(node)
        if node.op == "index":
            array, indices = subscripts(node)
            view = self.view(array)
            offset = k.add(view.offset, self.offset(array, indices))
            return view._replace(offset=offset) if node.shape else self._load(node, view, offset)
        if node.op == "part":
            results = self.result(node.args[0])
            assert isinstance(results, tuple) and not isinstance(results, View)
            part: Result = results[node.attr]
            return part
        if node.shape or node.bound:
            return self.compute_in_memory(node)
        match node.op:
            case "if" | "guard":
                return self._choice(node)
            case "trap":
                self.trap(node.attr)
                return k.const(0, node.dtype.working)
            case "foreign":
                if node.attr not in self.host.foreign:
                    self.host.foreign.append(node.attr)
                args = [k.cast(self.value(arg), arg.dtype) for arg in node.args]
                return k.cast(k.make("foreign", node.dtype, *args, attr=node.attr), node.dtype.working)
            case "force":
                return k.const(True, BOOL)
            case "mark":
                return self.result(node.args[0])
        raise AssertionError(f"no code for {node}")

    def _load(self, node: Node, view: View, offset: Value) -> Value:
        # A scatter's buffer may be wider than its type, for the sake of atomics.
        return self.k.cast(self.k.load(view.pointer, offset, view.field, node.label), node.dtype.working)

    def _choice(self, node: Node) -> Value:
        k, cond = self.k, node.args[0]
        arms = node.args[1:] if node.op == "if" else (node.args[1], self.host.b.const(0, node.dtype))
        test = self.value(cond)
        if (known := k.number(test)) is not None:
            return self.raw(arms[not known])
        if len(chain := _else_ifs(node)) > _LONGEST_NESTED_CHAIN:
            return self._first_that_holds(chain)
        evaluate = self._wide_index if k.narrowing.fits(node) else self.value
        # A CPU converts narrow floats in software, so those that are only moved stay narrow.
        is_moved = not self.host.target.gpu and node.dtype is not node.dtype.working and is_rounded(node)
        regions = Region(), Region()
        for region, arm, holds in zip(regions, arms, (True, False)):
            with self.arm(region, cond, holds):
                region.yields = [k.cast(evaluate(arm), node.dtype) if is_moved else evaluate(arm)]
        chosen = k.branch(test, *regions)[0]
        return k.cast(chosen, node.dtype.working) if is_moved else chosen

    def _first_that_holds(self, chain: Sequence[Node]) -> Value:
        """A long run of choices, each in the other arm of the last, as statements that follow one another."""
        k = self.k
        result = k.variable(k.const(0, chain[0].dtype.working), chain[0].label or "chosen")
        undecided = k.variable(k.const(True, BOOL), "undecided")
        for choice in chain:
            with self.when(k.load(undecided)), self.when(self.value(choice.args[0])):
                k.store(result, None, self.value(choice.args[1]))
                k.store(undecided, None, k.const(False, BOOL))
        with self.when(k.load(undecided)):
            k.store(result, None, self.value(chain[-1].args[2]))
        return k.load(result)

    def _wide_index(self, node: Node) -> Value:
        return self.k.cast(self.index(node), INDEX)

    def _primitive(self, node: Node) -> Value:
        k, op, args = self.k, node.op, node.args
        if self.host.target.gpu and (packed := bit_field(self.ranges, node)):
            word, shift = (k.cast(self.value(each), U32) for each in packed[:2])
            return k.make("unpack_field", F32, word, shift, k.const(packed.mask, U32), k.const(packed.bias, F32))
        if op == "cast" and k.narrowing.fits(node):
            return k.cast(self.raw(args[0]), INDEX)
        if op == "cast":
            return k.credit(k.cast(k.cast(self.raw(args[0]), cast_target(node)), node.dtype.working))
        if op == "bitcast":
            bits = k.make("bitcast", node.dtype, k.cast(self.value(args[0]), args[0].dtype))
            return k.cast(bits, node.dtype.working)
        if op in COMPARISONS:
            # The facts of the enclosing arms and loops can settle what the node alone could not.
            if (verdict := self.ranges.decide(node, self._scopes[-1].facts)) is not None:
                return k.const(verdict, BOOL)
            if all(map(self._compares_as_index, args)):
                return k.prim(op, *map(self.index, args))
        elif k.narrowing.fits(node):
            operands = [self.value(arg) if arg.dtype is BOOL else self._wide_index(arg) for arg in args]
            return k.prim(op, *operands)
        operands = list(map(self.value, args))
        if op in ("and", "or"):
            for known, other in (operands, operands[::-1]):
                if (number := k.number(known)) is not None:
                    return other if number == (op == "and") else known
        return k.prim(op, *operands, attr=node.attr)

    def _compares_as_index(self, node: Node) -> bool:
        if node.op == "cast" and node.dtype is I64 and node.args[0].dtype.is_integer:
            return I32.lowest <= node.args[0].dtype.lowest and node.args[0].dtype.highest <= I32.highest
        return self.k.narrowing.fits(node)


def _else_ifs(node: Node) -> list[Node]:
    chain = []
    while node.op == "if":
        chain.append(node)
        node = node.args[2]
    return chain
