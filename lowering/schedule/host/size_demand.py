"""At which sizes each array is needed.

An array that may fail, or whose indices rest on a check, must not be computed unless it is needed. With named sizes
that is seldom certain, since any loop may be empty. One pass from the outputs back finds the condition for every array,
so that an array with several users is computed once, ahead of them all.
"""

from collections.abc import Iterable, Iterator
from functools import partial

from ikun.lowering.analysis.forms import is_loop, is_work
from ikun.lowering.analysis.placement import Need, Sweep, outside, repeated
from ikun.lowering.plan import paths
from ikun.lowering.plan.paths import ALWAYS, UNKNOWN, Path
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import CONTEXTS, Node


class SizeDemand:
    def __init__(self, host: PlanBuilder, roots: Iterable[Node]) -> None:
        self._host = host
        self._paths: dict[Node, list[Path]] = {}
        self._users: dict[Node, frozenset[Node]] = {}  # the nearest work above each piece of work, or two of those
        sweep = Sweep[tuple[Path, frozenset[Node]]]()
        for root in roots:
            sweep.add(root, (ALWAYS, frozenset([root])))
        for node, uses in sweep:
            if node.op == "const" or host.is_settled(node):
                continue
            found = paths.simplest((path for path, _ in uses), host.let)
            users = frozenset(sorted(frozenset[Node]().union(*(users for _, users in uses)), key=hash)[:2])
            if all(map(host.has, node.free)):
                self._paths[node] = found
                if is_work(node):
                    self._users[node], users = users, frozenset([node])
            for path in found:
                for arg, further in self._arguments(node, path):
                    sweep.add(arg, (further, users))

    @property
    def work(self) -> list[Node]:
        """What takes a kernel or more, each after what it needs."""
        return list(reversed(self._users))

    def is_shared(self, work: Node) -> bool:
        return len(self._users[work]) > 1

    def condition(self, node: Node) -> h.Expr | None:
        """When `node` is needed, if the sizes alone tell."""
        found = self._paths.get(node, [UNKNOWN])
        return self._host.unless_given(paths.condition(found)) if paths.is_known(found) else None

    def _arguments(self, node: Node, path: Path) -> Iterator[tuple[Node, Path]]:
        """What `node` may evaluate when it is reached by `path`, and the ways to those."""
        host = self._host
        yield from ((arg, path) for arg in outside(node))
        yield from ((size, path | UNKNOWN) for size in node.shape if size.depth)
        if is_loop(node):
            variables = node.args[: node.bound]
            extents = [var.extent for var in variables if var.op == "var"]
            hides_a_variable = any(map(host.has, variables))
            inside = path.union(*map(partial(has_rounds, host), extents), UNKNOWN if hides_a_variable else ALWAYS)
            yield from ((extent, path | UNKNOWN) for extent in extents)
            yield from ((part, inside if need else inside | UNKNOWN) for part, need in repeated(node).items())
        elif node.op == "mark" and node.attr.kind in CONTEXTS:
            yield node.args[0], path | UNKNOWN
        elif node.op in ("if", "guard"):
            cond = host.expr(node.args[0]) if all(map(host.has, node.args[0].free)) else None
            needs = dict(host.placement.uses(node))
            for arm, holds in zip(node.args[1:], (True, False)):
                if needs[arm] > Need.MAYBE or cond is None:
                    yield arm, path if needs[arm] else path | UNKNOWN
                else:
                    yield from ((arm, further) for further in paths.taken(path, cond, holds))


def has_rounds(host: PlanBuilder, extent: Node) -> Path:
    """When a loop of that extent is not empty."""
    ranges = host.placement.ranges
    if ranges.at_least(extent, 1):
        return ALWAYS
    if not host.knows(extent):
        return UNKNOWN
    (atoms, times), *others = ranges.form(extent).terms.items() or [((), 0)]
    is_product = not others and times > 0 and all(ranges.interval(atom).low >= 0 and host.knows(atom) for atom in atoms)
    return Path(h.call("lt", 0, host.size(size)) for size in (atoms if is_product else [extent]))
