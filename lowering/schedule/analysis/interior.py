"""Finds the part of a loop in which its clamps, wraps and range checks do nothing, so that it reads memory in order."""

from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

from ikun.lowering.analysis.forms import Known
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.model.ir.node import COMPARISONS, Node, bottom_up
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import BOOL, I64

_TYPICAL_SIZE, _LARGEST = 1 << 12, 1 << 60
_MOST_BOUNDS, _THIN = 12, 32


class Interior(NamedTuple):
    """`roots` stand for the loop's own wherever its variable is at least all `starts`, and below all `stops`."""

    roots: list[Node]
    starts: list[Node]
    stops: list[Node]
    is_most: bool  # what it leaves at each end is only a few rounds


def interior_of(
    host: PlanBuilder, has: Known, var: Node, roots: Sequence[Node], varying: Collection[Node], known: Collection[Node]
) -> Interior | None:
    """`varying` are the other variables that change with `var`, and `known` the nodes to leave as they are."""
    finder = _Finder(host, has, var, roots, {var, *varying})
    finder.done |= {node: node for node in known}
    simpler = [bottom_up(root, finder.done, finder.operands, finder.rebuild) for root in roots]
    if not finder.starts and not finder.stops:
        return None
    starts, stops = ([bound.build(host.b) for bound in bounds] for bounds in (finder.starts, finder.stops))
    margins = [*finder.starts, *(stop - Polynomial.of(var.extent) for stop in finder.stops)]
    is_most = all(atom.op == "var" for margin in margins for atom in margin.atoms)
    return Interior(simpler, starts, stops, is_most and all(abs(margin.offset) <= _THIN for margin in margins))


class _Finder:
    def __init__(self, host: PlanBuilder, has: Known, var: Node, roots: Sequence[Node], varying: set[Node]) -> None:
        self.placement, self.has, self.b, self.var, self.varying = host.placement, has, host.b, var, varying
        self._takes_strides = not host.target.gpu
        self.outer = frozenset[Node]().union(*(root.free for root in roots))
        self.done: dict[Node, Node] = {}
        self.starts: list[Polynomial] = []
        self.stops: list[Polynomial] = []

    def operands(self, node: Node) -> Sequence[Node]:
        # A loop whose extent varies has the variable among its own, and those cannot be replaced.
        ragged = any(self.var in own.free for own in node.args[: node.bound])
        closed = self.var not in node.free or node.op in ("var", "state") or ragged or self.has(node)
        return () if closed else node.args[node.bound :]

    def rebuild(self, node: Node) -> Node:
        if not self.operands(node):
            return node
        self.b.origins = node.origins
        new = self.b.remake(node, [*node.args[: node.bound], *(self.done[arg] for arg in self.operands(node))])
        new.label = new.label or node.label
        return self._settled(new) or new

    def _settled(self, node: Node) -> Node | None:
        op, args, b = node.op, node.args, self.b
        if op in ("if", "select") and args[0].op == "const":
            return args[1] if args[0].attr else args[2]
        if op == "guard" and args[0] is b.true:
            return args[1]
        if op in ("and", "or") and (known := [arg for arg in args if arg.op == "const"]):
            other = args[args[0] is known[0]]
            return other if known[0].attr == (op == "and") else None if other.fallible else known[0]
        if (
            op not in (*COMPARISONS, "min", "max", "mod", "remainder")
            or args[0].dtype is not I64
            or self.var not in node.free
        ):
            return None
        ranges = self.placement.ranges
        if any(max(-interval.low, interval.high) > _LARGEST for interval in map(ranges.interval, args)):
            return None
        left, right = map(ranges.form, args)
        if op in ("mod", "remainder"):
            wraps_once = right == Polynomial.of(self.var.extent)
            return args[0] if wraps_once and self._require(left, right - left - 1) else None
        gap = right - left
        rising = self._typical(gap) >= 0
        if op in ("min", "max"):
            return args[rising == (op == "max")] if self._require(gap if rising else gap * -1) else None
        # Where `left` is below `right` the comparison has one value, and above it another.
        below, equal, above = (op in ops for ops in (("lt", "le", "ne"), ("le", "ge", "eq"), ("gt", "ge", "ne")))
        verdict = below if rising else above
        return b.const(verdict, BOOL) if self._require((gap if rising else gap * -1) - (verdict != equal)) else None

    def _typical(self, gap: Polynomial) -> int:
        """Its value half way along the loop, if all else that the loop's extent adds is large, and the rest small."""
        extent = Polynomial.of(self.var.extent)
        values = {atom: _TYPICAL_SIZE for atoms, times in extent.terms.items() if times > 0 for atom in atoms}

        def value(polynomial: Polynomial) -> int:
            terms = polynomial.terms.items()
            return sum(times * prod(values.get(atom, 1) for atom in atoms) for atoms, times in terms)

        values[self.var] = value(extent) // 2
        # Another size that the variable is compared with is the length of an array that it indexes.
        sign = gap.terms.get((self.var,), 0)
        against = [
            atoms[0] for atoms, times in gap.terms.items() if len(atoms) == 1 and times * sign == -abs(sign) != 0
        ]
        values |= {atom: 2 * abs(sign) * values[self.var] + 2 for atom in against if atom.op == "size"}
        return value(gap)

    def _require(self, *claims: Polynomial) -> bool:
        """Narrows the interior to where all `claims` are at least 0, if that is a bound on the variable."""
        found = [self._bound(claim) for claim in claims]
        if not all(found) or len(self.starts) + len(self.stops) > _MOST_BOUNDS:
            return False
        for bounds, bound in filter(None, found):
            tighter = 1 if bounds is self.starts else -1
            alike = next((other for other in bounds if (bound - other).value is not None), None)
            if alike is None:
                bounds.append(bound)
            elif (bound - alike).offset * tighter > 0:
                bounds[bounds.index(alike)] = bound
        return True

    def _bound(self, claim: Polynomial) -> tuple[list[Polynomial], Polynomial] | None:
        factor, rest = claim.split(self.var)
        for inner in [atom for atom in rest.atoms if atom.op == "var" and atom not in self.outer]:
            step, rest = rest.split(inner)  # it must hold in the worst round of an inner loop
            if step.value is None:
                return None
            if step.value < 0:
                rest += step * (self.placement.ranges.form(inner.extent) - 1)
        stride = abs(factor.value or 0)
        if not stride or (stride > 1 and not self._takes_strides) or not all(map(self._is_invariant, rest.atoms)):
            return None
        if rest.value is not None:
            rest = Polynomial.constant(rest.value // stride)
        elif stride > 1:
            rest = Polynomial.atom(self.b.prim("floordiv", rest.build(self.b), self.b.const(stride)))
        return (self.starts, rest * -1) if factor.offset > 0 else (self.stops, rest + 1)

    def _is_invariant(self, atom: Node) -> bool:
        fixed = atom.free <= self.outer and atom.free.isdisjoint(self.varying)
        return fixed and (self.has(atom) or self.placement.safe(atom))
