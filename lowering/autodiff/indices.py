"""Arithmetic on the indices and sizes in terms: one form for each value, and what is known of their ranges."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ikun.lowering.analysis.ranges import Ranges
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import COMPARISONS, Node, subscripts
from ikun.model.ir.polynomial import Monomial, Polynomial
from ikun.model.ir.scalars import BOOL, I64

ARITHMETIC = frozenset({"add", "sub", "mul", "neg"})
QUOTIENT_OF = {"mod": "floordiv", "remainder": "quotient"}
DIVISIONS = frozenset({*QUOTIENT_OF, *QUOTIENT_OF.values()})
_MOST_TERMS, _HIGHEST_DEGREE, _LARGEST_COEFFICIENT = 48, 8, 1 << 62


def has_axes(term: Node) -> bool:
    return any(var.op == "var" for var in term.free)


def axes_of(*terms: Node, by_level: bool = False) -> list[Node]:
    """In the array's own order for a single reference, and otherwise outermost first."""
    if len(terms) == 1 and terms[0].op == "index" and not by_level:
        return subscripts(terms[0])[1]
    return sorted({var for term in terms for var in term.free if var.op == "var"}, key=lambda v: (v.level, v.serial))


def conjuncts(cond: Node) -> list[Node]:
    found = []
    while cond.op == "and":
        cond, last = cond.args
        found.append(last)
    return [cond, *reversed(found)]


def by_axes(polynomial: Polynomial) -> dict[Monomial, Polynomial]:
    """The coefficient, which has no axes, of each product of atoms that have some."""
    found = defaultdict[Monomial, list[tuple[Monomial, int]]](list)
    for atoms, times in polynomial.terms.items():
        found[tuple(filter(has_axes, atoms))].append((tuple(atom for atom in atoms if not has_axes(atom)), times))
    return {atoms: Polynomial.total(terms) for atoms, terms in found.items()}


def exact_quotient(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """By long division; None if there is a remainder."""

    def leading(polynomial: Polynomial) -> tuple[Monomial, int]:
        return max(polynomial.terms.items(), key=lambda term: (len(term[0]), [*map(hash, reversed(term[0]))]))

    quotient = Polynomial.constant(0)
    while dividend.terms:
        if not divisor.terms:
            return None
        (atoms, times), (below, by) = leading(dividend), leading(divisor)
        left = list(atoms)
        for atom in below:
            if atom not in left:
                return None
            left.remove(atom)
        if times % by:
            return None
        step = Polynomial({tuple(left): times // by})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


class Indices:
    def __init__(self, b: Builder) -> None:
        self.b, self._ranges = b, Ranges()
        self._facts: list[Polynomial] = []
        self._facts_within: dict[Node, Polynomial] = {}  # by a loop's counter
        self._polynomials: dict[Node, Polynomial] = {}

    def assume(self, cond: Node) -> None:
        """Notes a condition on sizes that the forward graph has checked."""
        self._facts += list(self._ranges.implied(cond, True, self._facts))

    def counter(self, count: Node) -> tuple[Node, Node]:
        """The variable for a loop to bind, and the number of the round, which is below `count`."""
        variable = self.b.state(I64)
        number = self.b.make("size", (variable,), None, I64)
        self._facts_within[variable] = self.polynomial(count) - Polynomial.atom(number) - 1
        return variable, number

    def polynomial(self, term: Node) -> Polynomial:
        return self._polynomials.get(term) or Polynomial.of(term)

    def build(self, polynomial: Polynomial) -> Node:
        node = polynomial.build(self.b)
        self._polynomials[node] = polynomial
        return node

    def _known(self, nodes: Iterable[Node], given: Iterable[Node]) -> Iterator[Polynomial]:
        yield from self._facts
        for node in nodes:
            yield from self._ranges.running(node)
            yield from (self._facts_within[var] for var in node.free if var in self._facts_within)
        for cond in given:
            yield from self._ranges.implied(cond, True, self._facts)

    def nonnegative(self, claim: Polynomial, given: Sequence[Node] = (), within: Sequence[Node] = ()) -> bool:
        """Whether that is certain where `given` hold, and no axis in the claim or `within` is empty."""
        if (value := claim.value) is not None:
            return value >= 0
        return self._ranges.nonnegative(claim, list(self._known([*claim.atoms, *within], given)))

    def decide(self, cond: Node, given: Sequence[Node] = (), within: Sequence[Node] = ()) -> bool | None:
        if cond.op == "const":
            return bool(cond.attr)
        if cond.op not in COMPARISONS or cond.args[0].dtype is not I64:
            return None
        return self._ranges.decide(cond, list(self._known([cond, *within], given)))

    def apply(self, op: str, *args: Node) -> Node:
        b = self.b
        if op in DIVISIONS:
            return self._divided(op, *args)
        if op in ("min", "max") and (less := self.decide(b.prim("le", *args))) is not None:
            return args[less != (op == "min")]
        if op not in ARITHMETIC:
            result = b.prim(op, *args)
            return result if (verdict := self.decide(result)) is None else b.const(verdict, BOOL)
        first, last = self.polynomial(args[0]), self.polynomial(args[-1])
        value = first * last if op == "mul" else first + last if op == "add" else first * -1
        value = first - last if op == "sub" else value
        small = all(len(a) <= _HIGHEST_DEGREE and abs(times) < _LARGEST_COEFFICIENT for a, times in value.terms.items())
        return self.build(value) if small and len(value.terms) <= _MOST_TERMS else b.prim(op, *args)

    def _divided(self, op: str, dividend: Node, divisor: Node) -> Node:
        """Whole multiples of the divisor come out, which is what undoes a flattening."""
        b, by, is_known = self.b, self.polynomial(divisor), op in ("quotient", "remainder")
        within = [dividend]
        if has_axes(divisor) or not (is_known or self.nonnegative(by - 1, within=within)):
            result = b.prim(op, dividend, divisor)
            if not result.free and self.nonnegative(by) and self.nonnegative(self.polynomial(dividend)):
                self._facts.append(Polynomial.atom(result))  # the product of many sizes is past the range analysis
            return result
        whole = rest = Polynomial.constant(0)
        for atoms, coefficient in by_axes(self.polynomial(dividend)).items():
            is_multiple = exact_quotient(coefficient, by)
            for piece in (
                [coefficient] if is_multiple else [Polynomial(dict([term])) for term in coefficient.terms.items()]
            ):
                if part := exact_quotient(piece, by):
                    whole += part * Polynomial({atoms: 1})
                else:
                    rest += piece * Polynomial({atoms: 1})
        is_positive = (is_known and not whole.terms) or self.nonnegative(rest, within=within)
        if is_positive and (not rest.terms or self.nonnegative(by - rest - 1, within=within)):
            return self.build(rest if op in QUOTIENT_OF else whole)
        remainder = "remainder" if is_positive else "mod"
        if op in QUOTIENT_OF:
            return b.prim(remainder, self.build(rest), divisor)
        return self.build(whole + Polynomial.atom(b.prim(QUOTIENT_OF[remainder], self.build(rest), divisor)))
