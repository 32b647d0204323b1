"""Parallel folds and scans as monoids on kernel values, and the ways that threads combine them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import NamedTuple

from ikun.lowering.analysis.ranges import is_count
from ikun.lowering.array.one_pass import Merge
from ikun.lowering.kernel.builder import Operand, element_of, scalar_of
from ikun.lowering.kernel.ir import INDEX, Region, Value
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h
from ikun.model.ir.monoids import neutral, neutral_value
from ikun.model.ir.node import Loop, Node
from ikun.model.ir.scalars import BOOL, I32, I64, Scalar

Values = list[Value]
Exchange = Callable[[str, Value, str], Value]
"""Folds a value over the threads that share a fold, given a built-in monoid and a name. All get the same bits."""
_NAMES = {"add": "sum", "mul": "product", "min": "lowest", "max": "highest", "and": "all", "or": "any"}


class Part(NamedTuple):
    """One of the scalars that a fold carries."""

    dtype: Scalar
    name: str


class _Named:
    """A `reduce` or `prefix` by a built-in monoid."""

    commutative, has_neutral = True, True

    def __init__(self, code: ScalarCodegen, node: Node) -> None:
        self.code, self.k, self.node = code, code.k, node
        self.elements, self.inits = [node.args[2]], [node.args[1]]
        self.parts = [Part(node.dtype.working, _label(code, node) or _NAMES.get(node.attr, "bits"))]
        if is_count(node) and code.k.narrowing.extent_fits(node.args[0].extent):
            self.parts = [Part(INDEX, _label(code, node) or "count")]

    def neutral(self) -> Values:
        return [self.k.const(neutral(self.code.host.b, self.node.attr, self.inits[0]).attr, self.parts[0].dtype)]

    def element(self) -> Values:
        return [self.k.cast(self.code.raw(self.elements[0]), self.parts[0].dtype)]

    def combine(self, left: Values, right: Values, in_order: bool) -> Values:
        return [self.k.prim(self.node.attr, left[0], right[0])]

    def across(self, own: Values, exchange: Exchange) -> Values:
        return [exchange(self.node.attr, own[0], self.parts[0].name)]

    def start(self) -> Values:
        return [self.k.cast(self.code.raw(self.inits[0]), self.parts[0].dtype)]

    def finish(self, total: Values) -> Values:
        if self.inits[0] is neutral(self.code.host.b, self.node.attr, self.inits[0]):
            return total
        return self.combine([self.code.value(self.inits[0])], total, True)


class _Extreme(_Named):
    """`argmax` or `argmin`: a value and where it is."""

    def __init__(self, code: ScalarCodegen, node: Node) -> None:
        super().__init__(code, node)
        position = INDEX if code.k.narrowing.extent_fits(node.args[0].extent) else I64
        self.parts = [Part(node.args[2].dtype.working, "best"), Part(position, _label(code, node) or "best_at")]

    def neutral(self) -> Values:
        # If nothing beats the worst value there is, the answer is indeed 0.
        worst = neutral_value(self.node.attr, self.parts[0].dtype)
        return [self.k.const(worst, self.parts[0].dtype), self.k.const(0, self.parts[1].dtype)]

    def element(self) -> Values:
        return [*super().element(), self.k.cast(self.code.raw(self.node.args[0]), self.parts[1].dtype)]

    def combine(self, left: Values, right: Values, in_order: bool) -> Values:
        k = self.k
        wins = self._beats(right[0], left[0])
        if not in_order:
            earlier = k.prim("and", k.prim("not", self._beats(left[0], right[0])), k.prim("lt", right[1], left[1]))
            wins = k.prim("or", wins, earlier)
        wins.name = "better"
        return [k.prim("select", wins, new, old) for old, new in zip(left, right)]

    def across(self, own: Values, exchange: Exchange) -> Values:
        """The best value, and then the first place among the threads that have it."""
        k, (value, place), most = self.k, self.parts, self.node.attr == "argmax"
        best = exchange((("and", "or") if value.dtype is BOOL else ("min", "max"))[most], own[0], value.name)
        best.name, never = f"row_{value.name}", k.const((I32 if place.dtype is INDEX else I64).highest, place.dtype)
        candidate = k.prim("select", self._beats(best, own[0]), never, own[1], name="candidate")
        (first := exchange("min", candidate, place.name)).name = f"row_{place.name}"
        return [best, first]

    def _beats(self, value: Value, other: Value) -> Value:
        k, dtype, most = self.k, self.parts[0].dtype, self.node.attr == "argmax"
        if dtype is BOOL:
            return k.prim("and", *((value, k.prim("not", other)) if most else (k.prim("not", value), other)))
        if not dtype.is_float:
            return k.prim("gt" if most else "lt", value, other)
        beyond_or_nan = k.prim("not", k.prim("le" if most else "ge", value, other))
        # In the other order NVRTC branches round `isnan`.
        return k.prim("and", k.prim("not", k.prim("isnan", other)), beyond_or_nan)

    def finish(self, total: Values) -> Values:
        return total[1:]


class _Claimed:
    """The user's associative function, for schedules that never need a neutral element: none is known."""

    commutative, has_neutral = False, False

    def __init__(self, code: ScalarCodegen, node: Node) -> None:
        self.code, self.k, self.node, self.loop = code, code.k, node, Loop.of(node)
        self.elements, self.inits = list(self.loop.elements), list(self.loop.inits)
        self.parts = [Part(state.dtype.working, state.label or "state") for state in self.loop.states]

    def neutral(self) -> Values:
        return [self.k.const(0, part.dtype) for part in self.parts]

    def element(self) -> Values:
        return list(map(self.code.value, self.elements))

    def start(self) -> Values:
        return list(map(self.code.value, self.inits))

    def combine(self, left: Values, right: Values, in_order: bool) -> Values:
        with self.code.scope(dict(zip(self.loop.states, left)) | dict(zip(self.loop.operands, right))):
            self.code.evaluate(self.loop.steps)
            return list(map(self.code.value, self.loop.steps))

    def finish(self, total: Values) -> Values:
        return _combined(self, self.start(), total, True)[: len(self.inits)]


class _Flagged(_Claimed):
    """The same with a last part that says whether there is a value, so that having none is the neutral element."""

    has_neutral = True

    def __init__(self, code: ScalarCodegen, node: Node) -> None:
        super().__init__(code, node)
        self.parts.append(Part(BOOL, "started"))

    def element(self) -> Values:
        return [*super().element(), self.k.const(True, BOOL)]

    def start(self) -> Values:
        return [*super().start(), self.k.const(True, BOOL)]

    def combine(self, left: Values, right: Values, in_order: bool) -> Values:
        k = self.k
        flags = [flag for flag in (left[-1], right[-1]) if not k.number(flag)]
        if not flags:
            return [*super().combine(left, right, in_order), left[-1]]
        with k.inside(Region()) as both:
            both.yields = super().combine(left, right, in_order)
        with k.inside(Region()) as one:
            sure = right if left[-1] in flags else left
            one.yields = (
                [k.prim("select", left[-1], a, b) for a, b in zip(left[:-1], right)] if flags[1:] else sure[:-1]
            )
        names = [f"next_{part.name}" for part in self.parts[:-1]]
        results = k.branch(k.prim("and", *flags) if flags[1:] else flags[0], both, one, names)
        return [*results, k.prim("or", *flags) if flags[1:] else k.const(True, BOOL)]


class _Merged(_Claimed):
    """Folds that were made one so as to run in one pass."""

    commutative, has_neutral = True, True

    def __init__(self, code: ScalarCodegen, node: Node, merge: Merge) -> None:
        super().__init__(code, node)
        self._merge = merge

    def neutral(self) -> Values:
        return self.start()

    def across(self, own: Values, exchange: Exchange) -> Values:
        code, (levels, values) = self.code, self._merge.of_threads
        with code.scope(dict(zip(self._merge.states, own))):
            for fold in chain(*levels):
                code.define(fold, exchange(fold.attr, code.value(fold.args[2]), fold.label))
            return list(map(code.value, values))

    def finish(self, total: Values) -> Values:
        return total


class Folds:
    """Folds or scans of one extent, carried side by side as one list of values."""

    def __init__(
        self,
        code: ScalarCodegen,
        nodes: Sequence[Node],
        var: Node | None = None,
        by_position: bool = False,
        merges: Mapping[Node, Merge] = {},
    ) -> None:
        """`by_position`: the schedule knows which values exist, and throws away what it makes of the others."""
        self.code, self.k, self.nodes, self.merges = code, code.k, nodes, merges
        self.var = var or max((node.args[0] for node in nodes), key=lambda var: var.level)
        self.extent, self.origins = self.var.extent, frozenset[str]().union(*(node.origins for node in nodes))
        self._monoids = [
            _monoid(code, code.host.rebound(node, self.var), by_position, merges.get(node)) for node in nodes
        ]
        self.parts = [part for monoid in self._monoids for part in monoid.parts]
        self.elements = [element for monoid in self._monoids for element in monoid.elements]
        self.has_neutral = all(monoid.has_neutral for monoid in self._monoids)
        self.commutative = all(monoid.commutative for monoid in self._monoids)

    def neutral(self) -> Values:
        return [value for monoid in self._monoids for value in monoid.neutral()]

    def start(self) -> Values:
        return [value for monoid in self._monoids for value in monoid.start()]

    def element(self) -> Values:
        """The element at the present binding of `var`."""
        self.code.evaluate(self.elements)
        return [value for monoid in self._monoids for value in monoid.element()]

    def combine(self, left: Values, right: Values, in_order: bool = False) -> Values:
        """`in_order` says that `right` comes from later elements than `left`, even if the folds commute."""
        pairs = zip(self._monoids, self.split(left), self.split(right))
        return [value for monoid, a, b in pairs for value in _combined(monoid, a, b, in_order)]

    def after_batch(self, before: Mapping[Node, Values], batch: Mapping[Node, Values]) -> Values:
        """The next totals, once the plain folds of a batch are known, and those of its merges are defined."""
        after: Values = []
        for node, monoid in zip(self.nodes, self._monoids):
            if merge := self.merges.get(node):
                after += map(self.code.value, merge.with_elements.values)
            else:
                after += _combined(monoid, before[node], batch[node], True)
        return after

    def finish(self, total: Values) -> list[Values]:
        """The results of each node, from the fold of its elements."""
        return [monoid.finish(values) for monoid, values in zip(self._monoids, self.split(total))]

    def define(self, total: Values) -> None:
        for node, results in zip(self.nodes, self.finish(total)):
            self.code.define(node, results[0] if node.op == "reduce" else tuple(results))

    def split(self, values: Values) -> list[Values]:
        rest = iter(values)
        return [[next(rest) for _ in monoid.parts] for monoid in self._monoids]

    # A fold's values in memory are one pointer for each part.

    def variables(self, initial: Values | None = None, name: str = "{}") -> Values:
        return [
            self.k.variable(value, name.format(part.name)) for value, part in zip(initial or self.neutral(), self.parts)
        ]

    def locals(self, count: Operand, name: str = "{}") -> Values:
        return [self.k.local(part.dtype, count, name.format(part.name)) for part in self.parts]

    def shared(self, count: int, name: str = "{}") -> Values:
        return [self.k.shared(part.dtype, count, name.format(part.name)) for part in self.parts]

    def load(self, pointers: Values, offset: Operand | None = None) -> Values:
        return [self.k.cast(self.k.load(pointer, offset), part.dtype) for pointer, part in zip(pointers, self.parts)]

    def store(self, pointers: Values, offset: Operand | None, values: Values) -> None:
        for pointer, value in zip(pointers, values):
            self.k.store(pointer, offset, value)

    def accumulate(
        self,
        pointers: Values,
        values: Values,
        offset: Operand | None = None,
        in_order: bool = True,
        is_first: Value | None = None,
    ) -> None:
        with self.k.also_for(self.origins):
            merged = self.combine(self.load(pointers, offset), values, in_order)
            self.store(pointers, offset, self.select(is_first, values, merged) if is_first else merged)

    def extend(self, variables: Values, values: Values, is_first: Value) -> None:
        """Accumulates into variables that hold nothing yet if `is_first`."""
        self.code.either(
            None if self.has_neutral else self.k.prim("not", is_first),
            lambda: self.accumulate(variables, values),
            lambda: self.store(variables, None, values),
        )

    def select(self, cond: Value, then: Values, otherwise: Values) -> Values:
        return [self.k.prim("select", cond, a, b) for a, b in zip(then, otherwise)]

    def shuffle(self, op: str, values: Values, lane: Operand) -> Values:
        return [self.k.make(op, part.dtype, value, lane) for value, part in zip(values, self.parts)]

    def scratch(self, count: h.Expr, name: str) -> list[str]:
        host = self.code.host
        return [
            host.scratch(name.format(part.name), I64 if part.dtype is INDEX else part.dtype, count)
            for part in self.parts
        ]

    def pointers(self, buffers: Sequence[str], write: bool = False) -> Values:
        return [self.k.pointer(buffer, write) for buffer in buffers]

    def load_fresh(self, pointers: Values, offset: Operand) -> Values:
        """What another block has written during this launch."""
        loads = (self.k.make("atomic_load", element_of(pointer), pointer, offset) for pointer in pointers)
        return [self.k.cast(value, part.dtype) for value, part in zip(loads, self.parts)]

    # Every thread of the block must reach these together. `lanes` threads in a row share a fold.

    def across_lanes(self, total: Values, lane: Value, lanes: Operand) -> Values:
        """The fold of the variables `total` of `lanes` threads, a power of two up to a warp. It may change them."""
        k = self.k

        def fold_lanes(monoid: str, value: Value, _: str) -> Value:
            return k.make("fold_lanes", scalar_of(value), value, lanes, attr=monoid)

        if found := self._exchanged(total, fold_lanes):
            return found
        with (
            k.doubling("step", WARP) as step,
            self.code.when(None if _fills_warp(k.number(lanes)) else k.prim("lt", step, lanes)),
        ):
            mine = self.load(total)
            other = self.shuffle("shuffle_xor", mine, step)
            first = k.prim("eq", k.prim("bit_and", lane, step), 0, name="first")
            mine, other = self.select(first, mine, other), self.select(first, other, mine)
            for part, earlier, later in zip(self.parts, mine, other):
                earlier.name, later.name = f"earlier_{part.name}", f"later_{part.name}"
            self.store(total, None, self.combine(mine, other))
        return self.load(total)

    def across_block(self, total: Values, lane: Value, lanes: Operand) -> Values:
        """The same for any number of lanes; more than a warp must be the whole block."""
        k, known = self.k, self.k.number(lanes)
        if known is not None and known <= WARP:
            return self.across_lanes(total, lane, lanes)

        def fold_block(monoid: str, value: Value, name: str) -> Value:
            partials = k.shared(scalar_of(value), WARP, f"{name}_by_warp")
            return k.make("fold_block", scalar_of(value), value, lanes, partials, attr=monoid)

        if found := self._exchanged(total, fold_block):
            return found
        self.across_lanes(total, lane, lanes)
        with self.code.when(None if known else k.prim("gt", lanes, WARP, name="several_warps")):
            partials = self.shared(WARP, "{}_by_warp")
            with k.when(k.prim("eq", k.prim("remainder", lane, WARP), 0, name="first_in_warp")):
                self.store(partials, k.prim("quotient", lane, WARP), self.load(total))
            k.do("barrier")
            self.store(total, None, self.load(partials, 0))
            with k.loop("warp", 1, k.prim("quotient", lanes, WARP)) as warp:
                self.accumulate(total, self.load(partials, warp), in_order=False)
        return self.load(total)

    def _exchanged(self, total: Values, exchange: Exchange) -> Values:
        """The fold over the threads by built-in monoids. Nothing, if a function of the user's is among the folds."""
        known = [monoid for monoid in self._monoids if isinstance(monoid, _Named | _Merged)]
        pairs = zip(known, self.split(self.load(total))) if known == self._monoids else ()
        return [value for monoid, own in pairs for value in monoid.across(own, exchange)]

    def down_block(
        self, totals: Values, each: Callable[[], AbstractContextManager[Value | None]], room: int, for_all: bool
    ) -> None:
        """Folds `totals` over the threads along y, in order. The first of them gets the result, or all do.

        `each` loops over a thread's places in `totals`. `room` is how many the threads of a block have together.
        """
        k, y, across = self.k, self.k.place("thread_index", 1), self.k.place("block_size")
        x, height = k.place("thread_index"), k.place("block_size", 1)
        shared, threads = self.shared(room, "{}_by_thread"), k.mul(across, height, name="threads")

        def slot(at: Value | None, line: Operand) -> Value:
            return k.add(k.mul(at or 0, threads), k.mul(line, across), x)

        with k.doubling("step", height, unroll=None) as step:
            k.comment("Fold down the block, in order.")
            turn = k.prim("bit_and", y, k.prim("sub", k.mul(step, 2), 1), name="turn")
            with self.code.when(k.prim("eq", turn, step)), each() as at:
                self.store(shared, slot(at, y), self.load(totals, at))
            k.do("barrier")
            with self.code.when(k.prim("eq", turn, 0)), each() as at:
                self.accumulate(totals, self.load(shared, slot(at, k.add(y, step))), at, in_order=False)
        if for_all:
            with self.code.when(k.prim("gt", height, 1)):
                with self.code.when(k.prim("eq", y, 0)), each() as at:
                    self.store(shared, slot(at, 0), self.load(totals, at))
                k.do("barrier")
                with each() as at:
                    self.store(totals, at, self.load(shared, slot(at, 0)))

    def scan_warp(self, running: Values, lane: Value) -> None:
        """Turns each lane's variables into the fold of those of the lanes up to it."""
        k = self.k
        with k.doubling("step", WARP) as step:
            earlier = self.shuffle("shuffle_up", self.load(running), step)
            with self.code.when(k.prim("ge", lane, step)):
                self.store(running, None, self.combine(earlier, self.load(running), in_order=True))


def _combined(monoid: _Named | _Claimed, left: Values, right: Values, in_order: bool) -> Values:
    """A long function of the user's is written once, and called."""
    if isinstance(monoid, _Named | _Merged):
        return monoid.combine(left, right, in_order)
    count, names = len(left), [part.name for part in monoid.parts]
    names += [f"later_{name}" for name in names]
    return monoid.k.call("combine", left + right, names, lambda own: monoid.combine(own[:count], own[count:], in_order))


def _label(code: ScalarCodegen, node: Node) -> str:
    """The user's name for a fold, unless a buffer has that."""
    return "" if node.label in code.host.buffers else node.label


def _fills_warp(lanes: float | None) -> bool:
    return lanes is not None and lanes >= WARP


def _monoid(code: ScalarCodegen, node: Node, by_position: bool, merge: Merge | None) -> _Named | _Claimed:
    if merge:
        return _Merged(code, node, merge)
    if node.op in ("fold", "scan"):
        harmless = by_position and all(map(code.placement.safe, Loop.of(node).steps))
        return _Claimed(code, node) if harmless else _Flagged(code, node)
    return _Extreme(code, node) if node.attr in ("argmax", "argmin") else _Named(code, node)
