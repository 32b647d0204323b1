"""Range analysis: which comparisons of integers always hold."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from ikun.model.ir.node import COMPARISONS, Node, bottom_up
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import BOOL, I64

Facts = Sequence[Polynomial]
"""Polynomials known to be at least 0."""

# What is assumed of any array that memory can hold.
_LONGEST_AXIS, _LARGEST_AREA = 1 << 40, 1 << 58
_LONGEST_FIXED = 1 << 32
_PROOF_STEPS = 60
OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}
_TRACKED = frozenset(
    {"add", "sub", "mul", "neg", "abs", "min", "max", "cast", "select", "if", "guard", "var", "mark", "shr", "bit_and"}
    | {"floordiv", "quotient", "div", "mod", "remainder"}
)


class Interval(NamedTuple):
    low: int
    high: int
    exact: bool = True  # the node's own operation cannot wrap
    length: bool = False  # it is about as large as an axis, so a product of two is about as large as an array


def _is_fixed_length(extent: Node) -> bool:
    return extent.op == "const" and extent.attr <= _LONGEST_FIXED


def counted(node: Node) -> Node | None:
    """The variable whose rounds `node` counts or picks among: a Filter's size or position, an argsort or argmax."""
    array = node.args[0] if node.op == "index" else node
    if array is not node and (array.op == "positions" or (array.op == "sort" and array.attr.positions)):
        return array.args[0]
    if node.op == "reduce" and (node.attr in ("argmax", "argmin") or is_count(node)):
        return node.args[0]
    return None


def is_count(node: Node) -> bool:
    """Whether `node` sums zeros and ones from 0."""
    if node.op not in ("reduce", "prefix") or node.attr != "add" or node.dtype is not I64:
        return False
    _, init, element = node.args
    while element.op == "if" and element.args[2] is init:
        element = element.args[1]
    return init.op == "const" and init.attr == 0 and element.op == "cast" and element.args[0].dtype is BOOL


class Ranges:
    """Proves by putting bounds in place of atoms, the latest first, until intervals settle the matter."""

    def __init__(self) -> None:
        self._intervals: dict[Node, Interval] = {}
        self._forms: dict[Node, Polynomial] = {}
        self._at_least: dict[tuple[Node, int], bool] = {}
        self._steps = 0

    def interval(self, node: Node) -> Interval:
        return self._intervals.get(node) or bottom_up(node, self._intervals, _integer_operands, self._interval)

    def form(self, node: Node) -> Polynomial:
        """A polynomial equal to the integer `node`."""
        if node not in self._forms:
            self._forms[node] = Polynomial.of(node) if self.interval(node).exact else Polynomial.atom(node)
        return self._forms[node]

    def decide(self, cond: Node, facts: Facts = ()) -> bool | None:
        """The value of a comparison of integers, wherever `facts` hold, if it has only one."""
        if cond.op not in COMPARISONS or not cond.args[0].dtype.is_integer:
            return None
        gap = self.form(cond.args[1]) - self.form(cond.args[0])
        facts = [*facts, *self.running(cond)]
        for op, verdict in ((cond.op, True), (OPPOSITE[cond.op], False)):
            if op == "ne":
                holds = self.nonnegative(gap - 1, facts) or self.nonnegative(gap * -1 - 1, facts)
            else:
                holds = all(self.nonnegative(claim, facts) for claim in _claims(op, gap))
            if holds:
                return verdict
        return None

    def at_least(self, node: Node, least: int, facts: Facts = ()) -> bool:
        if facts:
            return self.nonnegative(self.form(node) - least, [*facts, *self.running(node)])
        if (node, least) not in self._at_least:
            self._at_least[node, least] = self.nonnegative(self.form(node) - least, self.running(node))
        return self._at_least[node, least]

    def is_length(self, extent: Node) -> bool:
        """Whether a loop of that extent is no longer than an array could be. A fixed size may be any such number."""
        if extent.op == "mul":  # several axes as one
            return all(map(self.is_length, extent.args))
        return self.interval(extent).length or _is_fixed_length(extent)

    def in_range(self, index: Node, length: Node) -> bool:
        if index.op == "var" and index.extent is length:
            return True
        room = self.form(length) - self.form(index) - 1
        return self.at_least(index, 0) and self.nonnegative(room, self.running(index))

    def running(self, node: Node) -> list[Polynomial]:
        """What follows from `node` being evaluated at all: the loops of its variables have a round."""
        facts = []
        for extent in (self._most_rounds(var.extent) for var in node.free if var.op == "var"):
            facts += [extent - 1, *self._undivided(extent - 1)]
            if len(extent.terms) == 1 and (len(extent.atoms) > 1 or 1 not in extent.terms.values()):
                facts += [Polynomial.atom(atom) - 1 for atom in extent.atoms if self.interval(atom).low >= 0]
            for atom in extent.atoms if len(extent.terms) == 1 else ():
                if atom.op == "quotient" and atom.args[1].op == "const" and self.interval(atom.args[0]).low >= 0:
                    facts.append(self.form(atom.args[0]) - atom.args[1].attr)
        return facts

    def _most_rounds(self, extent: Node) -> Polynomial:
        """At least `extent`. Several axes as one may overflow for all that intervals can tell, but only downwards."""
        if extent.op != "mul" or self.interval(extent).exact:
            return self.form(extent)
        left, right = map(self._most_rounds, extent.args)
        is_product = all(len(each.terms) == 1 and self._least(each) >= 0 for each in (left, right))
        return left * right if is_product and self.is_length(extent) else self.form(extent)

    def _undivided(self, fact: Polynomial) -> Iterator[Polynomial]:
        """From `a // c + k >= 0` follows `a + k * c >= 0`."""
        for atom in fact.atoms:
            if atom.op in ("quotient", "floordiv", "shr") and atom.args[1].op == "const" and 0 < atom.args[1].attr < 32:
                factor, rest = fact.split(atom)
                if factor.value == 1:
                    yield self.form(atom.args[0]) + rest * (
                        1 << atom.args[1].attr if atom.op == "shr" else atom.args[1].attr
                    )

    def implied(self, cond: Node, holds: bool, facts: Facts, depth: int = 6) -> Iterator[Polynomial]:
        """The facts that follow from `cond` being `holds`."""
        parts: Sequence[Node] = ()
        if cond.op == "not":
            parts, holds = cond.args, not holds
        elif cond.op == ("and" if holds else "or"):
            parts = cond.args
        elif cond.op == "if" and holds and cond.args[2].op in ("trap", "const") and cond.args[2].attr is not True:
            parts = cond.args[:2]
        elif cond.op == "if" and not holds and cond.args[1].attr is True:
            parts = cond.args[::2]
        elif cond.op in COMPARISONS and cond.args[0].dtype.is_integer:
            op, gap = cond.op if holds else OPPOSITE[cond.op], self.form(cond.args[1]) - self.form(cond.args[0])
            if op == "ne":
                yield from (side - 1 for side in (gap, gap * -1) if self.nonnegative(side, facts))
            else:
                yield from _claims(op, gap)
        for part in parts if depth else ():
            yield from self.implied(part, holds, facts, depth - 1)

    def nonnegative(self, claim: Polynomial, facts: Facts = ()) -> bool:
        self._steps = _PROOF_STEPS
        return self._prove(claim, facts)

    def _prove(self, claim: Polynomial, facts: Facts) -> bool:
        if self._least(claim) >= 0:
            return True
        atoms = claim.atoms
        self._steps -= 1
        if not atoms or self._steps < 0:
            return False
        relevant = [fact for fact in facts if not atoms.isdisjoint(fact.atoms)]
        if any(self._least(claim - fact) >= 0 for fact in relevant):
            return True
        atom = max(atoms, key=_order)
        factor, rest = claim.split(atom)
        rising = self._least(factor) >= 0
        if atom in factor.atoms or not (rising or self._least(factor * -1) >= 0):
            return False
        if atom.op in ("floordiv", "quotient") and (atom.op == "quotient" or self.interval(atom.args[1]).low > 0):
            dividend, divisor = map(self.form, atom.args)
            multiple = dividend - divisor + 1 if rising else dividend
            # A whole number is at least 0 as soon as it is above -1.
            if self._prove(factor * multiple + rest * divisor + divisor - 1, facts):
                return True
        return any(
            all(self._prove(factor * bound + rest, facts) for bound in cases)
            for cases in self._bounds(atom, rising, relevant)
        )

    def _bounds(self, atom: Node, lower: bool, facts: Facts) -> Iterator[list[Polynomial]]:
        """Lists of polynomials; `atom` is at least (or at most) one of each list."""
        var = atom if atom.op == "var" else counted(atom)
        if atom.op in ("min", "max"):
            forms = [self.form(arg) for arg in atom.args]
            yield from [forms] if (atom.op == "min") == lower else ([form] for form in forms)
        elif atom.op in ("select", "if"):
            yield [Polynomial.constant(0) if arm.op == "trap" else self.form(arm) for arm in atom.args[1:]]
        elif atom.op == "cast" and self.interval(atom).exact and atom.args[0].dtype.is_integer:
            yield [self.form(atom.args[0])]
        elif var and not lower:
            # A count may reach the extent, and an argmax of nothing is 0.
            last = self._most_rounds(var.extent) - (not is_count(atom))
            yield [last, Polynomial.constant(0)] if atom.op == "reduce" else [last]
        elif atom.op in ("mod", "remainder"):
            divisor = self.form(atom.args[1])
            if atom.op == "remainder" or self._prove(divisor - 1, facts):
                yield [Polynomial.constant(0) if lower else divisor - 1]
        for fact in facts:
            factor, rest = fact.split(atom)
            if factor.value == (1 if lower else -1) and all(_order(other) < _order(atom) for other in rest.atoms):
                yield [rest * -1 if lower else rest]
        yield [Polynomial.constant(self.interval(atom)[0 if lower else 1])]

    def _least(self, polynomial: Polynomial) -> int:
        least = 0
        for atoms, times in polynomial.terms.items():
            ends = [times]
            for atom in atoms:
                products = [end * limit for end in ends for limit in self.interval(atom)[:2]]
                ends = [min(products), max(products)]
            least += ends[0]
        return least

    def _interval(self, node: Node) -> Interval:
        dtype = node.dtype
        anything = Interval(dtype.lowest, dtype.highest)
        args = [self._intervals[arg] for arg in _integer_operands(node)]
        if node.op == "const":
            return Interval(node.attr, node.attr, length=abs(node.attr) <= 1 << 16)
        if node.op == "size":
            return Interval(0, _LONGEST_AXIS, length=True)
        if node.op == "trap":
            return Interval(0, 0, length=True)
        if node.op == "var" or counted(node):
            return Interval(
                0, max(args[0].high - (node.op == "var"), 0), length=args[0].length or _is_fixed_length(node.args[0])
            )
        if not args:
            return anything
        low, high = _ends(node.op, args) or anything[:2]
        length = all(arg.length for arg in args) and node.op != "mul"
        if node.op == "mul" and all(arg.length for arg in args):
            low, high = max(low, -_LARGEST_AREA), min(high, _LARGEST_AREA)
        if low < dtype.lowest or high > dtype.highest:
            return anything._replace(exact=False)
        return Interval(low, high, length=length and max(-low, high) <= 16 * _LONGEST_AXIS)


def _order(atom: Node) -> tuple[bool, int]:
    """An atom's bounds use only atoms that come before it."""
    return bool(atom.free), atom.serial


def _claims(op: str, gap: Polynomial) -> list[Polynomial]:
    """What must be at least 0 for `a op b`, where `gap` is `b - a`."""
    return {"lt": [gap - 1], "le": [gap], "gt": [gap * -1 - 1], "ge": [gap * -1], "eq": [gap, gap * -1]}[op]


def _integer_operands(node: Node) -> Sequence[Node]:
    if var := counted(node):
        return var.args
    if node.op not in _TRACKED or node.args[-1].dtype.is_float:
        return ()
    return node.args[1:] if node.op in ("if", "select", "guard") else node.args


def _ends(op: str, args: Sequence[Interval]) -> tuple[int, int] | None:
    """The least and greatest results of `op`, before any wrapping."""
    a, b = args[0], args[-1]
    match op:
        case "cast" | "mark":
            return a.low, a.high
        case "add":
            return a.low + b.low, a.high + b.high
        case "sub":
            return a.low - b.high, a.high - b.low
        case "neg":
            return -a.high, -a.low
        case "abs":
            return 0, max(-a.low, a.high)
        case "mul":
            products = [x * y for x, y in product(a[:2], b[:2])]
            return min(products), max(products)
        case "min":
            return min(a.low, b.low), min(a.high, b.high)
        case "max":
            return max(a.low, b.low), max(a.high, b.high)
        case "if" | "select":
            return min(a.low, b.low), max(a.high, b.high)
        case "guard":
            return min(a.low, 0), max(a.high, 0)
        case "floordiv" | "div" | "quotient" if b.low >= 0 or op == "quotient":
            least = max(b.low, 1)
            return 0 if op == "quotient" else min(a.low // least, 0), max(a.high // least, 0)
        case "mod" | "remainder" if b.low >= 0 or op == "remainder":
            return 0, max(b.high - 1, 0)
        case "shr" if b.low >= 0:
            return min(a.low >> min(b.low, 64), 0), max(a.high >> min(b.low, 64), 0)
        case "bit_and" if a.low >= 0 or b.low >= 0:
            return 0, min(arg.high for arg in args if arg.low >= 0)
    return None
