"""Makes array IR nodes: infers their types, shares equal ones and records where they came from."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from ikun.model.ir.node import (
    BARRIERS,
    COMPARISONS,
    LOOPS,
    UNROUNDED,
    Fault,
    Foreign,
    Loop,
    Mark,
    Node,
    Order,
    Scatter,
    Table,
)
from ikun.model.ir.scalars import BOOL, I64, Number, Scalar

Shape = tuple[Node, ...]
_NOTHING: frozenset[Any] = frozenset()
_SHARED_BY_ALL = ("const", "var", "state", "size")
_MOST_ORIGINS = 64
_PHASES = LOOPS - {"tabulate"}


class Builder:
    """The nodes of one program, through all its passes. It simplifies nothing but a `guard` that always holds."""

    def __init__(self) -> None:
        self.origins: frozenset[str] = _NOTHING
        """The graph nodes on whose behalf nodes are now being made."""
        self._nodes: dict[tuple[Any, ...], Node] = {}
        # Passes number a loop one above those around it, so they never reach these, nor one from another.
        self._fresh_levels = count(1 << 20, 1 << 10)
        self.true, self.false = self.const(True, BOOL), self.const(False, BOOL)
        self.zero, self.one = self.const(0), self.const(1)

    def __len__(self) -> int:
        return len(self._nodes)

    def make(self, op: str, args: tuple[Node, ...], attr: Any, dtype: Scalar, bound: int = 0) -> Node:
        """The node of that form; the methods below say the same more safely."""
        # `repr` tells 0.0 from -0.0, and makes one NaN equal to another.
        key = (op, args, repr(attr) if op == "const" else attr, dtype)
        node = self._nodes.get(key)
        if node is not None:
            if op not in _SHARED_BY_ALL:
                credit(node, self.origins)
            return node
        free, depth, fallible = _NOTHING, 0, op in ("trap", "while", "foreign")
        for arg in args:
            if arg.free is not free and arg.free:
                free = free | arg.free if free else arg.free
            fallible = fallible or arg.fallible
            if arg.depth > depth:
                depth = arg.depth
        if bound:
            free = free.difference(args[:bound])
        if op in _PHASES or (op == "mark" and attr.kind in BARRIERS):
            depth += 1
        origins = _NOTHING if op in _SHARED_BY_ALL else self.origins
        shape = self._shape(op, args, attr, bound)
        node = Node(op, args, attr, dtype, shape, bound, free, fallible, depth, len(self._nodes), origins, "")
        if op in ("var", "state"):
            node.free, node.fallible = free | {node}, False
        self._nodes[key] = node
        return node

    def _shape(self, op: str, args: tuple[Node, ...], attr: Any, bound: int) -> Shape:
        match op:
            case "index":
                return args[0].shape[1:]
            case "tabulate":
                return (args[0].extent, *args[1].shape)
            case "input" | "state" | "trap":
                return args
            case "if" | "guard":
                return args[1].shape
            case "mark":
                return args[0].shape
            case "part":
                state = Loop.of(args[0]).states[attr]
                return (args[0].args[0].extent, *state.shape) if args[0].op == "scan" else state.shape
            case "prefix":
                return (args[0].extent,)
            case "positions":
                return (args[2],)
            case "sort":
                return (args[1],)
            case "scatter":
                return args[bound].shape
            case "stack":
                return (self.const(len(args)), *args[0].shape)
            case "table":
                return tuple(map(self.const, attr.shape))
        return ()

    def remake(self, node: Node, args: Sequence[Node]) -> Node:
        """`node` on other arguments of the same types."""
        return self.make(node.op, tuple(args), node.attr, node.dtype, node.bound)

    def const(self, value: Number, dtype: Scalar = I64) -> Node:
        """`value` must already be one that `dtype` can hold."""
        kind = float if dtype.is_float else bool if dtype is BOOL else int
        return self.make("const", (), kind(value), dtype)

    def table(self, table: Table, dtype: Scalar) -> Node:
        return self.make("table", (), table, dtype)

    def size(self, name: str) -> Node:
        return self.make("size", (), name, I64)

    def input(self, name: str, dtype: Scalar, shape: Shape = (), path: tuple[str, ...] = ()) -> Node:
        return self.make("input", shape, (name, path), dtype)

    def var(self, extent: Node, level: int | None = None) -> Node:
        """A loop index; without `level`, one unlike any other. Make an outer loop's before an inner loop's."""
        return self.make("var", (extent,), next(self._fresh_levels) if level is None else level, I64)

    def state(self, dtype: Scalar, shape: Shape = ()) -> Node:
        """A loop-carried variable unlike any other."""
        return self.make("state", shape, (next(self._fresh_levels), 0), dtype)

    def prim(self, name: str, *args: Node) -> Node:
        """Any primitive but `cast` and `bitcast`."""
        return self.make(name, args, None, BOOL if name in COMPARISONS or name == "isnan" else args[-1].dtype)

    def cast(self, value: Node, dtype: Scalar) -> Node:
        # A cast to a half type rounds, even from that type.
        return value if value.dtype is dtype is dtype.working else self.make("cast", (value,), None, dtype)

    def unrounded(self, value: Node, dtype: Scalar) -> Node:
        """`value`, of the working type of `dtype`, as a `dtype` that is rounded only when it is cast or stored."""
        return value if value.dtype is dtype else self.make("cast", (value,), UNROUNDED, dtype)

    def bitcast(self, value: Node, dtype: Scalar) -> Node:
        return self.make("bitcast", (value,), None, dtype)

    def foreign(self, call: Foreign, args: Sequence[Node], dtype: Scalar) -> Node:
        return self.make("foreign", tuple(args), call, dtype)

    def index(self, array: Node, *indices: Node) -> Node:
        for index in indices:
            array = self.make("index", (array, index), None, array.dtype)
        return array

    def stack(self, items: Sequence[Node]) -> Node:
        return self.make("stack", tuple(items), None, items[0].dtype)

    def tabulate(self, variables: Sequence[Node], body: Node) -> Node:
        """One loop for each variable, the first outermost."""
        for var in reversed(variables):
            body = self.make("tabulate", (var, body), None, body.dtype, 1)
        return body

    def reduce(self, monoid: str, var: Node, init: Node, element: Node) -> Node:
        return self.make("reduce", (var, init, element), monoid, init.dtype, 1)

    def prefix(self, monoid: str, var: Node, init: Node, element: Node) -> Node:
        return self.make("prefix", (var, init, element), monoid, init.dtype, 1)

    def loop(self, op: str, loop: Loop) -> list[Node]:
        """The results of a `fold`, a `scan` or a `while`."""
        variables = (*([loop.var] if loop.var else []), *loop.states, *loop.operands)
        rest = (*loop.inits, *loop.steps, *loop.elements, *([loop.condition] if loop.condition else []))
        whole = self.make(op, variables + rest, len(loop.states), loop.states[0].dtype, len(variables))
        return [self.part(whole, which) for which in range(len(loop.states))]

    def part(self, loop: Node, which: int) -> Node:
        return self.make("part", (loop,), which, Loop.of(loop).states[which].dtype)

    def positions(self, var: Node, keep: Node) -> Node:
        """Where `keep` holds. A Filter is a gather at these."""
        kept = self.reduce("add", var, self.zero, self.cast(keep, I64))
        return self.make("positions", (var, keep, kept), None, I64, 1)

    def sort(self, order: Order, var: Node, count: Node, key: Node) -> Node:
        """`count` is at most the extent of `var`."""
        return self.make("sort", (var, count, key), order, I64 if order.positions else key.dtype, 1)

    def scatter(self, update: Scatter) -> Node:
        args = (*update.vars, update.base, update.valid, update.value, *update.indices)
        return self.make("scatter", args, (update.combine, update.atomic), update.base.dtype, len(update.vars))

    def choose(self, cond: Node, then: Node, otherwise: Node) -> Node:
        return self.make("if", (cond, then, otherwise), None, then.dtype)

    def trap(self, fault: Fault, dtype: Scalar = BOOL, shape: Shape = ()) -> Node:
        return self.make("trap", shape, fault, dtype)

    def check(self, cond: Node, fault: Fault) -> Node:
        """True if `cond` holds; else the run stops. This is the usual `ok` of a guard."""
        return self.choose(cond, self.true, self.trap(fault))

    def guard(self, ok: Node, value: Node) -> Node:
        """`value`, evaluated only once `ok` has passed. `guard(first, second)` joins two checks, in order."""
        return value if ok is self.true else self.make("guard", (ok, value), None, value.dtype)

    def force(self, value: Node) -> Node:
        return self.make("force", (value,), None, BOOL) if value.fallible else self.true

    def mark(self, mark: Mark, value: Node) -> Node:
        return self.make("mark", (value,), mark, value.dtype)


def credit(node: Node, origins: frozenset[str]) -> None:
    """Records that `node` also stands for those graph nodes."""
    # A whole graph may share a load or its index, and each kernel would then carry the id of every node.
    if len(node.origins) >= _MOST_ORIGINS and not node.bound and (node.op == "index" or node.dtype in (I64, BOOL)):
        return
    if not origins <= node.origins:
        node.origins = node.origins | origins
