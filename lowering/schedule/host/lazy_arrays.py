"""Computes an array that may fail only if it is needed, and then only once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Protocol

from ikun.lowering.analysis.forms import is_loop
from ikun.lowering.analysis.placement import Need, round_variables
from ikun.lowering.array.demand import demand
from ikun.lowering.array.distribute import distributed
from ikun.lowering.plan import Allocate, Branch, Zero, flatten, paths
from ikun.lowering.plan.paths import ALWAYS, Path
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder, Stored
from ikun.lowering.schedule.host.size_demand import SizeDemand, has_rounds
from ikun.lowering.trace import Log
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, nest, walk, whole_of

Needs = Mapping[Node, h.Expr | None]
"""For each loop that uses an array: when it needs it, or None if that takes the data."""


class Computes(Protocol):
    def compute(self, nodes: Sequence[Node]) -> None: ...
    def materialise(self, node: Node) -> Stored: ...
    def number(self, node: Node) -> h.Expr: ...
    def size(self, node: Node) -> h.Expr: ...
    def pending(self, nodes: Sequence[Node]) -> list[Node]: ...


class LazyArrays:
    def __init__(self, host: PlanBuilder, planner: Computes) -> None:
        self._host, self._planner = host, planner

    @contextmanager
    def shared_first(self, roots: Sequence[Node]) -> Iterator[None]:
        """Computes the arrays that several kernels under `roots` need, if one of those is in a branch.

        Otherwise each branch would compute them for itself, and the code would double at each layer.
        """
        host, provisional = self._host, dict[Node, Stored]()
        stored, safe = host.scopes[-1].stored, host.placement.safe
        if any(root.depth > 1 and not safe(root) for root in roots):
            sizes = SizeDemand(host, roots)

            def condition(node: Node) -> h.Expr | None:
                return 1 if safe(node) else sizes.condition(node)

            def is_in_branch(node: Node) -> bool:
                return not _is_sure(host, node, condition(node))

            upstream = set(walk(filter(is_in_branch, sizes.work), lambda node: not host.is_settled(node)))
            shared = [node for node in sizes.work if node in upstream and sizes.is_shared(node)]
            for cond, group in groupby(shared, condition):
                nodes = list(group)
                if cond == 1:
                    self._planner.compute(nodes)
                elif cond:
                    provisional |= (found := self._compute_if(cond, _read_from_outside(nodes, roots)))
                    stored |= found
        yield
        for node, where in provisional.items():  # it is right only where `roots` need it
            if stored.get(node) == where:
                del stored[node]

    @contextmanager
    def captured_by(self, loops: Sequence[Node], but: Sequence[Node]) -> Iterator[None]:
        """Within the block the host has what `loops` read, other than `but`. It is right only where they need it."""
        host, pending = self._host, self._planner.pending
        late: dict[Node, dict[Node, h.Expr | None]] = defaultdict(dict)
        for loop in filter(is_loop, loops):
            for node, need in host.placement.body(loop).captured.items():
                if node not in but and any(work not in but for work in pending([node])):
                    late[node][loop] = 1 if host.placement.safe(node) else self._by_sizes(loop, node, need)
        self._planner.compute([node for node, needs in late.items() if 1 in needs.values()])
        with host.scope() as scope:
            conditions = {node: self._is_needed(node, needs) for node, needs in late.items() if pending([node])}
            left_to_threads = set(walk(node for node, cond in conditions.items() if cond is None))
            wanted = [(node, cond) for node, cond in conditions.items() if node not in left_to_threads]
            found = [self._compute_if(cond, [node]) for node, cond in wanted if cond is not None]
            scope.stored |= {node: where for each in found for node, where in each.items()}
            yield

    def _by_sizes(self, loop: Node, node: Node, need: Need) -> h.Expr | None:
        host, own = self._host, _ends_with(node)
        extents = [var.extent for var in round_variables(loop) if var.extent not in own]
        if need is Need.MAYBE or not all(extent.free <= loop.free for extent in extents):
            return SizeDemand(host, [loop]).condition(node)
        for extent in extents:
            self._planner.size(extent)
        path = ALWAYS.union(*(has_rounds(host, extent) for extent in extents)) - _unless_empty(host, node)
        return host.unless_given(paths.condition([path])) if paths.is_known([path]) else None

    def _is_needed(self, node: Node, needs: Needs) -> h.Expr | None:
        """Whether any of those loops needs `node`; None if that shows only as they run, and so is left to them."""
        host, conditions = self._host, [cond for cond in needs.values() if cond is not None]
        asked = [demand(host.b, host.placement, loop, node) for loop, cond in needs.items() if cond is None]
        known = distributed(host.b, [needed for needed in asked if needed], Log(host.target), host.has)
        return h.joined("or", 0, *conditions, *map(self._planner.number, known)) if len(known) == len(asked) else None

    def _compute_if(self, cond: h.Expr, nodes: Sequence[Node]) -> dict[Node, Stored]:
        """Where `nodes` are not needed they are zeros, since a thread may load one before it knows that."""
        host, stored = self._host, dict[Node, Stored]()
        counts = {node: h.product(*(host.size(n) if host.knows(n) else 0 for n in node.shape)) for node in nodes}

        def compute() -> None:
            self._planner.compute(nodes if len(nodes) > 1 else [])
            for node in nodes:
                where = self._planner.materialise(node)
                stored[node] = where._replace(buffer=host.resident(where.buffer))

        with host.aside() as steps:
            host.either(cond, compute, lambda: None)
        made = {step.buffer for step in flatten(steps) if isinstance(step, Allocate)} if cond != 1 else ()
        if buffers := {where.buffer: counts[node] for node, where in stored.items() if where.buffer in made}:
            zeros = (step for buffer, count in buffers.items() for step in (Allocate(buffer, count), Zero(buffer)))
            host.steps += [*(Allocate(buffer, 0) for buffer in buffers), Branch(h.call("not", cond), tuple(zeros))]
        host.steps += steps
        return stored


def _read_from_outside(group: Sequence[Node], roots: Sequence[Node]) -> list[Node]:
    """The results of `group` that `roots` use other than through `group` itself."""
    inside, oldest = set(group), min(node.serial for node in group)
    users = walk(roots, lambda node: whole_of(node) not in inside and node.serial > oldest)
    return sorted({arg for user in users for arg in user.args if whole_of(arg) in inside}, key=hash)


def _ends_with(array: Node) -> list[Node]:
    """Sizes that, at 0, leave `array` nothing to evaluate, so that it cannot fail."""
    while array.op == "mark":
        array = array.args[0]
    if array.op == "prefix" and not array.args[1].fallible:
        return [array.args[0].extent]
    return [var.extent for var in nest(array)[0]]


def _unless_empty(host: PlanBuilder, array: Node) -> Path:
    """The conditions without which `array` evaluates nothing, and so cannot fail."""
    return ALWAYS.union(*(has_rounds(host, size) for size in _ends_with(array))) - paths.UNKNOWN


def _is_sure(host: PlanBuilder, array: Node, cond: h.Expr | None) -> bool:
    """Whether `array`, which is needed where `cond` holds, is needed whenever it has an element."""
    return cond is not None and _unless_empty(host, array).issuperset({*h.conjuncts(cond)} - {1})


def surely_read(host: PlanBuilder, maps: Iterable[Node]) -> list[Node]:
    """The sorts and stored maps that may fail, but that `maps` need whenever those have an element."""
    sizes = SizeDemand(host, [node for node in maps if node.op == "tabulate" and node.depth])

    def is_stored(node: Node) -> bool:
        return node.op == "sort" or (node.op == "mark" and node.attr.kind == "stored" and node.args[0].op == "tabulate")

    return [node for node in sizes.work[::-1] if is_stored(node) and _is_sure(host, node, sizes.condition(node))]
