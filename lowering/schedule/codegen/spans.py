"""Finds the loads that a thread can make in wide accesses, if it takes WIDTH consecutive values of a variable.

A load's offset is split into a part that is the same for all those values, and one that is a number once loops are
unrolled. The span that the second part covers is read densely, and each load is picked from it in registers. So
`x[j]`, `x[n - 1 - j]`, `x[2 * j + 1]`, `x[j ^ 1]`, `x[j // 2]` and a short row `x[j, u]` are all one case.
"""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import Known, evaluated, is_short, is_straight, unguarded, within
from ikun.lowering.analysis.offsets import flat_offset, volume
from ikun.lowering.analysis.placement import Need, Sweep
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.target import VECTOR_BYTES
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, subscripts
from ikun.model.ir.polynomial import Polynomial

WIDTHS = (1, 2, 4, 8, 16)
PERIODIC = {
    "quotient": operator.floordiv,
    "remainder": operator.mod,
    "shr": operator.rshift,
    "bit_and": operator.and_,
    "bit_xor": operator.xor,
}
_ZERO = Polynomial.constant(0)
_MOST_PACKS = 20  # beyond this many, the registers cost more than the wide loads gain
_LONGEST_SPAN, _MOST_SPAN_BYTES, _DEEPEST_GUARD = 64, 128, 4

Guards = tuple[tuple[Node, bool], ...]
"""The conditions under which a load is made, outermost first."""


class Extent(NamedTuple):
    """Of a span in one entry point: where it starts among the picks, its length, and the elements in an access."""

    origin: int
    length: int
    access: int


class Span(NamedTuple):
    buffer: str
    start: Polynomial  # the offset, less the unrolled variables and the constant
    picks: dict[Node, Polynomial]  # for each load, the part of its offset that is known once unrolled
    guards: Guards
    rounds: tuple[Node, ...] = ()  # unrolled variables for each of whose values there is such a span
    extents: tuple[Extent, Extent] | None = None  # for the wide and the narrow entry point, unless it is just a vector

    @property
    def copies(self) -> int:
        return prod(int(var.extent.attr) for var in self.rounds)


class _Way(NamedTuple):
    """How a node is reached."""

    guards: Guards | None  # None if its conditions differ within a vector
    unrolled: frozenset[Node]  # the variables of the short loops round it


def _terms(polynomial: Polynomial, is_wanted: Known) -> Polynomial:
    """Those that are a multiple of one wanted atom."""
    return Polynomial({atoms: n for atoms, n in polynomial.terms.items() if len(atoms) == 1 and is_wanted(atoms[0])})


def vector_width(sizes: Sequence[int], least: int = 1) -> int:
    """Enough elements for the narrowest of those types to fill a 16-byte access, but no more than two of the widest."""
    width = max(least, *(VECTOR_BYTES // gcd(size, VECTOR_BYTES) for size in sizes or [VECTOR_BYTES]))
    while width > 2 and width * max(sizes or [1]) > 2 * VECTOR_BYTES and max(sizes) <= 8:
        width //= 2
    while width > 1 and width * max(sizes or [1]) > 8 * VECTOR_BYTES:
        width //= 2
    return width


def period(node: Node) -> int:
    """For a division, shift or mask by a constant: the power of two after which it repeats, or steps. Else 0."""
    if node.op not in PERIODIC or node.args[1].op != "const" or not 0 < (number := int(node.args[1].attr)) < 1 << 30:
        return 0
    if node.op in ("bit_and", "bit_xor"):
        return 1 << number.bit_length()
    return 1 << min(number, 30) if node.op == "shr" else number * (number.bit_count() == 1)


class Spans:
    """Of the loads under `roots`. Unless `dense`, only those of consecutive elements that are always made."""

    def __init__(
        self,
        host: PlanBuilder,
        var: Node,
        roots: Sequence[Node],
        is_given: Known,
        width: int,
        dense: bool,
        phase: Polynomial = _ZERO,
        around: frozenset[Node] = frozenset(),
    ) -> None:
        """A vector starts where `phase + var` is a multiple of the width. Unrolled loops `around` it share spans."""
        self.host, self.var, self.width, self.phase = host, var, width, phase
        self._roots, self._is_given, self._dense = roots, is_given, dense
        self._multiples: dict[frozenset[Node], int] = {}  # products of sizes, and what must divide each
        self.divisions: dict[Node, None] = {}  # of the variable, by multiples of the width: one serves a whole vector
        self.found: list[Span] = []
        alike: dict[object, Span] = {}
        for load, (guards, unrolled) in reversed(list(self._loads())):
            offset, buffer = flat_offset(host.b, *subscripts(load)), host.where(subscripts(load)[0]).buffer
            near = {
                var
                for var in unrolled | (around & load.free)
                if abs(offset.split(var)[0].value or _LONGEST_SPAN) * var.extent.attr <= _LONGEST_SPAN
            }
            others = (offset - _terms(offset, near.__contains__)).atoms
            near = {
                var
                for var in near
                if all(var not in each.free for each in (*others, *(cond for cond, _ in guards or ())))
            }
            static = _terms(offset, near.__contains__) + _terms(offset, self._moves)
            if static.terms and all(map(self._is_uniform, (offset - static).atoms)):
                start, rounds = (
                    offset - _terms(offset, near.__contains__) - offset.offset,
                    tuple(sorted(unrolled - near, key=hash)),
                )
                key = (
                    buffer,
                    frozenset(start.terms.items()),
                    offset.offset // (_LONGEST_SPAN if dense else 1),
                    guards,
                    rounds,
                )
                span = alike.setdefault(key, Span(buffer, start, {}, guards or (), rounds))
                span.picks[load] = static + offset.offset
        for span in alike.values():
            if sum(each.copies for each in (*self.found, span)) <= _MOST_PACKS:
                self._adopt(span)
        rest = self.evaluated(load for span in self.found for load in span.picks) if width > 1 else {}
        self.rely([], filter(self.is_division, within(host.placement, rest)))

    def gathered(self) -> list[Node]:
        """The other loads that are always made, with their checks, and that a thread can make ahead of their use."""
        rest = self.evaluated(load for span in self.found for load in span.picks)
        always = [node for node, need in reversed(rest.items()) if need is Need.ALWAYS]
        loads = (node for node in always if is_element(load := unguarded(node)) and not load.fallible)
        return [node for node in loads if self.host.has(subscripts(unguarded(node))[0])][:_MOST_PACKS]

    def evaluated(self, bound: Iterable[Node] = ()) -> dict[Node, Need]:
        stops = set(bound)
        return evaluated(
            self.host.placement, self._roots, lambda n: self.var not in n.free or n in stops or self._is_given(n)
        )

    @property
    def conditions(self) -> list[h.Expr]:
        """What the wide accesses rely on, other than aligned buffers."""
        wanted = self._multiples
        return [
            h.divides(number, h.product(*(self._on_host(size) or 0 for size in sorted(sizes, key=hash))))
            for sizes, number in wanted.items()
            if not any(other < sizes and wanted[other] >= number for other in wanted)
        ]

    def is_multiple(self, polynomial: Polynomial) -> bool:
        """Whether `polynomial` is a multiple of the width, given what is relied on."""
        needs = self._needs(polynomial, self.width)
        return needs is not None and all(
            any(known <= sizes and n >= number for known, n in self._multiples.items()) for sizes, number in needs
        )

    def rely(self, multiples: Iterable[tuple[Polynomial, int]], uniform: Iterable[Node] = ()) -> bool:
        """Notes that each polynomial must be a multiple of its number, and that the divisions under `uniform` are
        shared. False, with nothing noted, if the host cannot test that.
        """
        divisions = [node for root in uniform for node in self._under(root) if self.is_division(node)]
        wanted = [*multiples, *((self._divisor(node), self.width) for node in divisions)]
        needs = [self._needs(*each) for each in wanted]
        if None in needs:
            return False
        for sizes, number in (each for found in needs for each in found or ()):
            self._multiples[sizes] = max(number, self._multiples.get(sizes, 1))
        self.divisions |= dict.fromkeys(divisions)
        return True

    def contiguous(self, array: Node, indices: Sequence[Node]) -> bool:
        """Whether those elements make aligned vectors. If so, that is now relied on."""
        offset = flat_offset(self.host.b, array, indices)
        for atom in filter(self.counts_lanes, offset.atoms):
            factor, rest = offset.split(atom)
            if factor.value == 1 and all(map(self._is_uniform, rest.atoms)):
                return self.rely([(rest - self.phase, self.width)], offset.atoms)
        return False

    def counts_lanes(self, node: Node) -> bool:
        """Whether `node` is a multiple of the width at a vector's first element, and goes up by one from there."""
        return node is self.var or (node.op in ("remainder", "bit_and") and self.is_division(node))

    def is_division(self, node: Node) -> bool:
        if node.op not in PERIODIC or node.op == "bit_xor" or node.args[1].free or not self.counts_lanes(node.args[0]):
            return False
        if self.phase.terms or self.width == 1:
            return False
        is_mask = node.op != "bit_and" or period(node) == node.args[1].attr + 1
        by_size = node.op in ("quotient", "remainder")
        return (by_size or (period(node) > 0 and is_mask)) and self._needs(self._divisor(node), self.width) is not None

    def static(self, pick: Polynomial, values: Mapping[Node, int], lane: int) -> int:
        def value(atom: Node) -> int:
            if atom in values or self.counts_lanes(atom):
                return values.get(atom, lane)
            return int(PERIODIC[atom.op](lane, atom.args[1].attr))

        return sum(n * prod(map(value, atoms)) for atoms, n in pick.terms.items())

    def _divisor(self, division: Node) -> Polynomial:
        return Polynomial.constant(period(division)) if period(division) else Polynomial.of(division.args[1])

    def _moves(self, atom: Node) -> bool:
        """Whether `atom` goes through the same pattern in every vector."""
        periodic = self._dense and 0 < period(atom) <= self.width and self.counts_lanes(atom.args[0])
        return self.counts_lanes(atom) or (periodic and not self.is_division(atom))

    def _under(self, node: Node) -> Iterator[Node]:
        placement = self.host.placement
        return within(placement, evaluated(placement, [node], lambda each: self.var not in each.free))

    def _is_uniform(self, node: Node) -> bool:
        """Whether `node` is the same across a vector."""

        def stop(each: Node) -> bool:
            return self.var not in each.free or (each.op in ("quotient", "shr") and self.is_division(each))

        return self.var not in node.free or self.var not in evaluated(self.host.placement, [node], stop)

    def _boundaries(self, cond: Node) -> list[Polynomial] | None:
        """What must be multiples of the width for `cond` to be the same across a vector."""
        if self._is_uniform(cond):
            return []
        if cond.op in ("and", "or", "not"):
            parts = list(map(self._boundaries, cond.args))
            return None if None in parts else [each for part in parts for each in part or ()]
        if cond.op not in ("lt", "le", "gt", "ge") or not cond.args[0].dtype.is_integer:
            return None
        low, high = map(self.host.placement.ranges.form, cond.args if cond.op in ("lt", "le") else cond.args[::-1])
        gap = high - low - (cond.op in ("lt", "gt"))
        for atom in filter(self.counts_lanes, gap.atoms):
            factor, rest = gap.split(atom)
            if factor.value in (1, -1) and all(map(self._is_uniform, rest.atoms)):
                boundary = rest + (factor.value < 0)
                return [boundary] if self._needs(boundary, self.width) is not None else None
        return None

    def _loads(self) -> Iterator[tuple[Node, _Way]]:
        """Each load that is safe, or is made under just one run of uniform conditions."""
        placement, sweep = self.host.placement, Sweep[_Way]()
        for root in self._roots:
            sweep.add(root, _Way((), frozenset()))
        for node, ways in sweep:
            guards = {way.guards for way in ways}
            only = () if () in guards else guards.pop() if len(guards) == 1 else None
            used = node.free.union(*(cond.free for cond, _ in only or ()))
            way = _Way(only, unrolled := used & frozenset[Node]().union(*(way.unrolled for way in ways)))
            if self._is_given(node) or (self.var not in node.free and unrolled.isdisjoint(node.free)):
                continue
            if is_element(node) and self.host.has(subscripts(node)[0]):
                if placement.safe(node):
                    yield node, _Way((), unrolled & node.free)
                elif way.guards is not None and unrolled <= node.free:
                    yield node, way
            elif self._dense and node.op == "reduce" and is_short(node) and is_straight(placement, node):
                if node.args[0].extent.attr:
                    sweep.add(node.args[2], way._replace(unrolled=unrolled | {node.args[0]}))
                continue
            for arg, need in placement.uses(node):
                is_sure = need is Need.ALWAYS and not (node.bound and placement.may_skip(node, arg))
                sweep.add(arg, way if is_sure else way._replace(guards=self._behind(node, arg, way)))

    def _behind(self, choice: Node, arm: Node, way: _Way) -> Guards | None:
        if not self._dense or choice.op not in ("if", "guard") or way.guards is None:
            return None
        cond = choice.args[0]
        if choice.args[1:] == (arm, arm):
            return way.guards
        is_plain = len(way.guards) < _DEEPEST_GUARD and not cond.depth
        return (*way.guards, (cond, arm is choice.args[1])) if is_plain and self._boundaries(cond) is not None else None

    def _adopt(self, span: Span) -> None:
        (load, first), width = next(iter(span.picks.items())), self.width
        moving = _terms(span.start, self._moves)
        is_vector = all(pick == first for pick in span.picks.values()) and not first.offset % width
        is_vector &= first - first.offset == moving and list(moving.terms.values()) == [1]
        multiples = [(span.start - moving - self.phase, width)]
        if not is_vector or not all(map(self.counts_lanes, moving.atoms)):
            if not self._dense or not (extents := self._extents(span, moving)):
                return
            # A vector that holds one element of the array is all inside it, if the array is whole vectors.
            whole, access = Polynomial.of(volume(self.host.b, subscripts(load)[0].shape)), extents[0].access
            span, multiples = span._replace(extents=extents), [(span.start - moving, access), (whole, access)]
        multiples += [(each, width) for cond, _ in span.guards for each in self._boundaries(cond) or ()]
        if self.rely(multiples, [*span.start.atoms, *(cond for cond, _ in span.guards)]):
            self.found.append(span)

    def _extents(self, span: Span, moving: Polynomial) -> tuple[Extent, Extent] | None:
        picks = span.picks.values()
        unrolled = list({atom for pick in picks for atom in pick.atoms} - moving.atoms)
        rounds = [dict(zip(unrolled, each)) for each in product(*(range(var.extent.attr) for var in unrolled))]
        if not rounds:  # an axis whose length is fixed at 0
            return None
        narrow, wide = (
            {self.static(pick, values, lane) for pick in picks for values in rounds for lane in range(width)}
            for width in (1, self.width)
        )
        size = self.host.buffers[span.buffer].element.bytes
        advance = self.static(moving, {}, self.width) - self.static(moving, {}, 0)
        access = gcd(advance, VECTOR_BYTES // gcd(size, VECTOR_BYTES))
        origin = min(wide) // access * access
        length = (max(wide) // access + 1) * access - origin
        if length > _LONGEST_SPAN or length * size > _MOST_SPAN_BYTES or 2 * length > len(wide) * access:
            return None
        return Extent(origin, length, access), Extent(min(narrow), max(narrow) - min(narrow) + 1, 1)

    def _on_host(self, atom: Node) -> h.Expr | None:
        """Wrapping round does not change whether a power of two divides it."""
        return None if atom.free else self.host.expr(atom, is_size=True)

    def _needs(self, polynomial: Polynomial, number: int) -> list[tuple[frozenset[Node], int]] | None:
        """The products of sizes that must be multiples, and of what, for `polynomial` to be one of `number`."""
        needs = []
        for atoms, times in polynomial.terms.items():
            if (left := number // gcd(times, number)) > 1:
                sizes = frozenset(atom for atom in atoms if self._on_host(atom) is not None)
                if not sizes:
                    return None
                needs.append((sizes, left))
        return needs
