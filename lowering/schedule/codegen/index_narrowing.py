"""Finds the `i64` arithmetic that stays within the sizes, so that it can be done in 32 bits when they are small."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ikun.lowering.analysis.ranges import counted
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, bottom_up
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import I64

# Schedules step past the end of an axis by up to a grid's worth of elements.
_LIMIT = (1 << 31) - (1 << 26)
_LARGEST_NUMBER, _LARGEST_FACTOR = 1 << 24, 1 << 12
_ARITHMETIC = frozenset(
    {"add", "sub", "mul", "neg", "min", "max", "quotient", "remainder", "mod", "shr", "select", "if"}
)


class Narrowing:
    """Bounds each value's magnitude by a polynomial in what the host knows, and collects the bounds relied on."""

    def __init__(self, host: PlanBuilder) -> None:
        self._host = host
        self._bounds: dict[Node, Polynomial | None] = {}
        self._relied: list[Polynomial] = []
        self._counts: list[h.Expr] = []
        self._sizes: dict[Node, h.Expr] = {}

    def fits(self, node: Node) -> bool:
        """Whether `node` can be an INDEX. If so, `condition` now makes sure of it."""
        bound = self._bound(node) if node.dtype is I64 else None
        return bound is not None and self._rely(bound)

    def extent_fits(self, extent: Node) -> bool:
        bound = self._extent(extent)
        return bound is not None and self._rely(bound)

    def addresses(self, shape: Iterable[Node]) -> None:
        """Notes that offsets run over an array of that shape."""
        count = Polynomial.constant(1)
        for extent in shape:
            count *= self._extent(extent) or Polynomial.constant(1)
        self._rely(count)

    def counts_to(self, count: h.Expr) -> None:
        self._counts.append(count)

    @property
    def condition(self) -> h.Expr:
        """When 32 bits are enough."""
        bounds = []
        for bound in self._relied:
            terms = (h.product(*map(self._sizes.__getitem__, atoms), n) for atoms, n in bound.terms.items() if atoms)
            bounds.append(h.joined("add", 0, *terms, bound.offset if bound.offset > _LARGEST_NUMBER else 0))
        return h.call("lt", h.largest(*([each for each in [*bounds, *self._counts] if each != 0] or [0])), _LIMIT)

    def _rely(self, bound: Polynomial) -> bool:
        """The lower terms of one product of sizes are added to it, which is shorter to write and adds little."""
        above = [other for other in self._relied if _is_lower(bound, other)]
        near = above[:1] or [other for other in self._relied if _is_lower(other, bound)]
        terms = {
            atoms: max(each.terms.get(atoms, 0) for each in (*near, bound))
            for one in (*near, bound)
            for atoms in one.terms
        }
        self._relied = [other for other in self._relied if other not in near] + [Polynomial(terms)]
        return True

    def _bound(self, node: Node) -> Polynomial | None:
        return bottom_up(node, self._bounds, _needs, self._compute)

    def _extent(self, extent: Node) -> Polynomial | None:
        if extent.op == "const":
            return Polynomial.constant(max(extent.attr, 1))
        is_capped = extent.op == "min" and self._host.placement.ranges.at_least(extent, 0)
        return self._bound(extent) or self._atom(extent) or (self._bound(extent.args[1]) if is_capped else None)

    def _atom(self, node: Node) -> Polynomial | None:
        if any(var.op == "var" for var in node.free) or self._host.expr(node, is_size=True) is None:
            return None
        self._sizes[node] = self._host.size(node)
        return Polynomial.atom(node)

    def _compute(self, node: Node) -> Polynomial | None:
        if node.dtype is not I64:
            return None
        if node.op == "const":
            return Polynomial.constant(abs(node.attr)) if abs(node.attr) < _LIMIT else None
        if node.op == "size":
            return self._atom(node)
        is_size = node.op == "quotient" or (node.op == "shr" and self._host.placement.ranges.at_least(node, 0))
        if is_size and (size := self._atom(node)):  # its dividend would be far too much
            return size
        if node.op == "cast" and node.args[0].dtype.is_integer:  # such as a shift that is picked from a list
            low, high = self._host.placement.ranges.interval(node.args[0])[:2]
            return Polynomial.constant(most) if (most := max(-low, high)) < _LARGEST_NUMBER else None
        if var := node if node.op == "var" else counted(node):
            return self._extent(var.extent)
        args = [bound for arg in _operands(node) if (bound := self._bounds[arg]) is not None]
        if not args or len(args) < len(_operands(node)):
            return None
        match node.op:
            case "add" | "sub":
                bound = args[0] + args[1]
            case "mul":
                bound = args[0] * args[1]
            case "shr" if node.args[1].op != "const" or not 0 <= node.args[1].attr < 31:
                return None
            case "neg" | "shr":
                bound = args[0]
            case "quotient":
                divisor = Polynomial.of(node.args[1])
                bound = _over(args[0], divisor) if divisor == args[1] else args[0]
            case "mod" if self._host.placement.ranges.interval(node.args[1]).low < 0:
                return None
            case "remainder" | "mod":
                bound = args[1]
            case _:
                monomials = [*args[0].terms, *args[1].terms]
                bound = Polynomial({atoms: max(arg.terms.get(atoms, 0) for arg in args) for atoms in monomials})
        # Squares and large multiples outgrow 32 bits at everyday sizes, and would take all offsets with them.
        modest = all(
            times < (_LARGEST_FACTOR if atoms else _LIMIT) and len(set(atoms)) == len(atoms)
            for atoms, times in bound.terms.items()
        )
        return bound if modest else None


def _is_lower(bound: Polynomial, other: Polynomial) -> bool:
    return all(not atoms or any(set(atoms) <= set(theirs) for theirs in other.terms) for atoms in bound.terms)


def _over(dividend: Polynomial, divisor: Polynomial) -> Polynomial:
    """A bound of the quotient, from one of the dividend and the divisor itself."""
    if len(divisor.terms) != 1:
        return dividend
    ((factors, times),) = divisor.terms.items()
    terms = []
    for atoms, n in dividend.terms.items():
        rest = Counter(atoms) - Counter(factors)
        terms.append((tuple(sorted(rest.elements(), key=hash)), -(-n // max(times, 1))))
    return Polynomial.total(terms)


def _needs(node: Node) -> Sequence[Node]:
    """With the extent that bounds a count, since Filters in a row make a long chain of those."""
    var = node if node.op == "var" else counted(node)
    return var.args if var else _operands(node)


def _operands(node: Node) -> Sequence[Node]:
    if node.dtype is not I64 or node.op not in _ARITHMETIC:
        return ()
    return node.args[1:] if node.op in ("select", "if") else node.args
