"""Turns a read round: for each element of the array, which elements of the read took it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from math import inf

from ikun.lowering.autodiff.indices import DIVISIONS, QUOTIENT_OF, axes_of, by_axes, exact_quotient, has_axes
from ikun.lowering.autodiff.terms import Axes, Terms
from ikun.model.ir.node import Node, walk
from ikun.model.ir.polynomial import Polynomial

_PIECEWISE = frozenset({"min", "max", "abs", "select"})
_MOST_CASES = 27
_WIDEST_BORDER = 1 << 10


class _Stuck(Exception):
    pass


@dataclass
class Solution:
    """Where `conditions` hold, the read at `places` takes the target element, for every value of the `summed` axes.

    `scattered` has the axes of the target that could not be solved for, each with its index.
    """

    places: dict[Node, Node]
    summed: list[Node]
    conditions: list[Node] = field(default_factory=list)
    scattered: dict[Node, Node] = field(default_factory=dict)
    equations: list[Polynomial] = field(default_factory=list)  # each is 0; none is left at the end
    unbounded: frozenset[Node] = frozenset()  # quotients, whose range follows from their dividend's


def solve(terms: Terms, unknown: Axes, indices: Sequence[Node], targets: Axes) -> list[Solution]:
    """Solves `indices == targets` for the `unknown` axes. The solutions do not overlap."""
    b, solver = terms.b, _Solver(terms, targets)
    plain = {index for index in indices if index.op == "var"}

    def is_affine(index: Node) -> bool:
        references = (node for node in walk([index], has_axes) if node.op == "index")
        return all(plain.issuperset(axes_of(reference)) for reference in references)

    def attempt(chosen: list[int]) -> list[Solution]:
        known = [b.zero if target.extent is b.one else target for target in targets]
        equations = [terms.indices.polynomial(terms.apply("sub", indices[k], known[k])) for k in chosen]
        start = Solution(dict(zip(unknown, unknown)), list(unknown), equations=equations)
        solutions = list(islice(solver.cases(start), _MOST_CASES + 1))
        if len(solutions) > _MOST_CASES:
            raise _Stuck
        for solution in solutions:
            for k in sorted(set(range(len(targets))).difference(chosen)):
                index = terms.at(indices[k], solution.places)
                if index.free.isdisjoint(solution.summed):
                    solution.conditions.append(terms.apply("eq", known[k], index))
                else:
                    solution.scattered[targets[k]] = index
        return solutions

    simple = [k for k, index in enumerate(indices) if index.op == "var"]
    try:
        return attempt(simple + [k for k, index in enumerate(indices) if index.op != "var" and is_affine(index)])
    except _Stuck:
        return attempt(simple)


class _Solver:
    def __init__(self, terms: Terms, targets: Axes) -> None:
        self.terms, self.indices, self.b, self.targets = terms, terms.indices, terms.b, targets

    def cases(self, system: Solution) -> Iterator[Solution]:
        while system.equations:
            equation = self.indices.build(system.equations[0])
            varying = walk([equation], lambda node: not node.free.isdisjoint(system.summed))
            atom = next((node for node in varying if self._is_nonlinear(node, system)), None)
            if atom is None:
                self._solve_linear(system)
            elif atom.op in DIVISIONS:
                self._name_quotient(system, atom)
            else:
                for case in self._pieces(system, atom):
                    yield from self.cases(case)
                return
        verdicts = {cond: self.indices.decide(cond, within=self.targets) for cond in system.conditions}
        if False not in verdicts.values():
            yield replace(system, conditions=[cond for cond, verdict in verdicts.items() if verdict is None])

    @staticmethod
    def _is_nonlinear(node: Node, system: Solution) -> bool:
        return (node.op in DIVISIONS or node.op in _PIECEWISE) and not node.free.isdisjoint(system.summed)

    def _holds(self, claim: Polynomial) -> bool:
        return self.indices.nonnegative(claim, within=self.targets)

    def _swapped(self, term: Node, old: Node, new: Node) -> Node:
        if term is old or term.op in ("var", "index") or not term.free >= old.free:
            return new if term is old else term
        return self.terms.apply(term.op, *(self._swapped(arg, old, new) for arg in term.args))

    def _swap(self, system: Solution, old: Node, new: Node) -> None:
        indices = self.indices
        system.equations = [indices.polynomial(self._swapped(indices.build(e), old, new)) for e in system.equations]

    def _assign(self, system: Solution, axis: Node, value: Node) -> None:
        indices, at, places = self.indices, self.terms.at, {axis: value}
        system.summed = [other for other in system.summed if other is not axis]
        system.places = {unknown: at(place, places) for unknown, place in system.places.items()}
        system.equations = [indices.polynomial(at(indices.build(e), places)) for e in system.equations]
        tests = [] if axis in system.unbounded else self.terms.in_range([value], [axis.extent])
        system.conditions = [*(at(cond, places) for cond in system.conditions), *tests]

    def _new_axis(self, system: Solution, extent: Node) -> Node:
        if extent is self.b.one:
            return self.b.zero
        is_length = self.indices.nonnegative(self.indices.polynomial(extent))
        system.summed = [
            *system.summed,
            self.b.var(extent if is_length else self.terms.apply("max", extent, self.b.zero)),
        ]
        return system.summed[-1]

    def _linear(self, system: Solution, polynomial: Polynomial) -> tuple[dict[Node, Polynomial], Polynomial]:
        """The coefficient of each unknown axis, and the rest."""
        coefficients, rest = {}, Polynomial.constant(0)
        for atoms, coefficient in by_axes(polynomial).items():
            if all(atom.free.isdisjoint(system.summed) for atom in atoms):
                rest += coefficient * Polynomial({atoms: 1})
            elif len(atoms) == 1 and atoms[0].op == "var":
                coefficients[atoms[0]] = coefficient
            else:
                raise _Stuck
        return coefficients, rest

    def _ends(self, coefficients: dict[Node, Polynomial]) -> tuple[Polynomial, Polynomial]:
        """The least and the greatest of a sum of multiples of axes."""
        low = high = Polynomial.constant(0)
        for axis, coefficient in coefficients.items():
            reach = coefficient * (self.indices.polynomial(axis.extent) - 1)
            if self._holds(coefficient):
                high += reach
            elif self._holds(coefficient * -1):
                low += reach
            else:
                raise _Stuck
        return low, high

    def _pieces(self, system: Solution, atom: Node) -> Iterator[Solution]:
        apply, first, last = self.terms.apply, atom.args[0], atom.args[-1]
        if atom.op == "select":
            cond, *arms = atom.args
        elif atom.op == "abs":
            cond, arms = apply("le", self.b.zero, first), [first, apply("neg", first)]
        else:
            arms = [last, first] if first.free.isdisjoint(system.summed) else [first, last]
            cond = apply("le", *(arms if atom.op == "min" else arms[::-1]))
        for test, arm in zip((cond, apply("not", cond)), arms):
            if self.indices.decide(test, system.conditions, self.targets) is not False:
                case = replace(system, conditions=[*system.conditions, test])
                self._swap(case, atom, arm)
                if arm.free.isdisjoint(system.summed):
                    self._narrow_border(case, test)
                yield case

    def _narrow_border(self, system: Solution, test: Node) -> None:
        """Only a few elements are clamped to an edge, so those are summed and not the whole axis."""
        polynomial = self.indices.polynomial
        if test.op != "gt" or not self.indices.build(system.equations[0]).free.isdisjoint(system.summed):
            return
        gap = polynomial(test.args[0]) - polynomial(test.args[1]) - 1
        coefficients, rest = self._linear(system, gap)
        widest = (self._ends(coefficients)[1] + rest).value
        if widest is not None and 0 <= widest < _WIDEST_BORDER and len(coefficients) == 1:
            system.conditions = system.conditions[:-1]
            beyond = polynomial(self._new_axis(system, self.b.const(widest + 1)))
            # Adding the edge's own equation makes the gradient a stencil, which reads near the element that it gives.
            system.equations = [
                *system.equations,
                gap - beyond + system.equations[0] * next(iter(coefficients.values())),
            ]

    def _name_quotient(self, system: Solution, atom: Node) -> None:
        """Replaces a division with two more unknowns, the quotient and the remainder, and their equation."""
        terms, indices, (dividend, divisor) = self.terms, self.indices, atom.args
        by, remainder = indices.polynomial(divisor), "remainder" if atom.op in ("quotient", "remainder") else "mod"
        if has_axes(divisor) or not (remainder == "remainder" or self._holds(by - 1)):
            raise _Stuck
        coefficients, rest = self._linear(system, indices.polynomial(dividend))
        low, high = self._ends(coefficients)
        least = terms.apply(QUOTIENT_OF[remainder], indices.build(low + rest), divisor)
        steps = terms.apply("floordiv", indices.build(high - low), divisor)
        above = self._new_axis(system, terms.apply("add", steps, self.b.const(2 if (low + rest).terms else 1)))
        whole, part = terms.apply("add", least, above), self._new_axis(system, divisor)
        system.unbounded |= {above}
        self._swap(system, self.b.prim(QUOTIENT_OF[remainder], dividend, divisor), whole)
        self._swap(system, self.b.prim(remainder, dividend, divisor), part)
        equation = indices.polynomial(dividend) - indices.polynomial(whole) * by - indices.polynomial(part)
        system.equations = [*system.equations, equation]

    def _solve_linear(self, system: Solution) -> None:
        terms, build = self.terms, self.indices.build
        equation, system.equations = system.equations[0], system.equations[1:]
        coefficients = self._linear(system, equation)[0]
        if not coefficients:
            right = Polynomial({atoms: -times for atoms, times in equation.terms.items() if times < 0})
            system.conditions = [*system.conditions, terms.apply("eq", build(right), build(equation + right))]
            return None
        units = [axis for axis, coefficient in coefficients.items() if coefficient.value in (1, -1)]
        if any(self._split_digits(system, equation, c) for axis, c in coefficients.items() if axis not in units):
            return None
        # What is solved for is not summed, so the longest axis is the one to solve for.
        for axis in sorted(coefficients, key=lambda v: (-(v.extent.attr if v.extent.op == "const" else inf), v.level)):
            sign = 1 if self._holds(coefficients[axis]) else -1
            step, others = coefficients[axis] * sign, equation.split(axis)[1] * -sign
            window = next((unit for unit in units if unit.extent.op == "const"), None)
            if axis in units:
                return self._assign(system, axis, build(others))
            if window and step.value and window.extent.attr > step.value and len(coefficients) == 2:
                # Of the taps of a strided window, only every so many can land on one element.
                far = self._new_axis(system, self.b.const(-(-window.extent.attr // step.value)))
                near = self._new_axis(system, build(step))
                system.equations = [equation, *system.equations]
                return self._assign(system, window, terms.apply("add", terms.apply("mul", far, near.extent), near))
            if self._holds(step - 1):
                left = terms.apply("mod", build(others), build(step))
                system.conditions = [*system.conditions, terms.apply("eq", left, self.b.zero)]
                return self._assign(system, axis, terms.apply("floordiv", build(others), build(step)))
        raise _Stuck

    def _split_digits(self, system: Solution, equation: Polynomial, base: Polynomial) -> bool:
        """If the axes that are not multiples of `base` stay below it together, they are a remainder."""
        terms, indices = self.terms, self.indices
        base = base if self._holds(base) else base * -1
        coefficients, rest = self._linear(system, equation)
        multiples = {axis: part for axis, c in coefficients.items() if (part := exact_quotient(c, base))}
        small = {axis: coefficient for axis, coefficient in coefficients.items() if axis not in multiples}
        if not small or not self._holds(base):
            return False
        low, high = self._ends(small)
        if not self._holds(base - 1 - high + low):
            return False
        if not high.terms:
            return self._split_digits(system, equation * -1, base) if low.terms else False
        divisor, dividend = indices.build(base), indices.build(rest * -1 - low)
        kind = "remainder" if self._holds(indices.polynomial(dividend)) else "mod"
        whole, part = (indices.polynomial(terms.apply(op, dividend, divisor)) for op in (QUOTIENT_OF[kind], kind))
        upper = sum((c * Polynomial.atom(axis) for axis, c in multiples.items()), whole * -1)
        lower = sum((c * Polynomial.atom(axis) for axis, c in small.items()), (part + low) * -1)
        system.equations = [upper, lower, *system.equations]
        system.conditions = [*system.conditions, terms.apply("le", self.b.one, divisor)]
        return True
