"""A normal form for `i64` arithmetic, so that sizes and indices can be compared."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import I64

Monomial = tuple[Node, ...]
# An expression past these limits stays an atom: repeated squaring would otherwise explode.
_DEPTH, _TERMS, _DEGREE, _COEFFICIENT = 12, 16, 6, 1 << 62


@dataclass(frozen=True, slots=True)
class Polynomial:
    """A sum of integer multiples of products of atoms. An atom is any node that is not such arithmetic."""

    terms: Mapping[Monomial, int]

    @classmethod
    def constant(cls, value: int) -> "Polynomial":
        return cls({(): value} if value else {})

    @classmethod
    def atom(cls, node: Node) -> "Polynomial":
        return cls({(node,): 1})

    @classmethod
    def of(cls, node: Node, depth: int = _DEPTH) -> "Polynomial":
        """Equal to `node`, as long as its arithmetic does not wrap."""
        if node.op == "const":
            return cls.constant(int(node.attr))
        if node.dtype is not I64 or node.op not in ("add", "sub", "mul", "neg") or not depth:
            return cls.atom(node)
        first = cls.of(node.args[0], depth - 1)
        last = first if node.args[-1] is node.args[0] else cls.of(node.args[-1], depth - 1)
        match node.op:
            case "add":
                result = first + last
            case "sub":
                result = first - last
            case "mul":
                result = first * last
            case _:
                result = first * -1
        small = all(len(atoms) <= _DEGREE and abs(times) < _COEFFICIENT for atoms, times in result.terms.items())
        return result if small and len(result.terms) <= _TERMS else cls.atom(node)

    @classmethod
    def total(cls, terms: Iterable[tuple[Monomial, int]]) -> "Polynomial":
        sums: dict[Monomial, int] = {}
        for atoms, times in terms:
            sums[atoms] = sums.get(atoms, 0) + times
        return cls({atoms: times for atoms, times in sums.items() if times})

    def __add__(self, other: "Polynomial | int") -> "Polynomial":
        terms = [((), other)] if isinstance(other, int) else other.terms.items()
        return self.total([*self.terms.items(), *terms])

    def __sub__(self, other: "Polynomial | int") -> "Polynomial":
        return self + other * -1

    def __mul__(self, other: "Polynomial | int") -> "Polynomial":
        if isinstance(other, int):
            return Polynomial({atoms: times * other for atoms, times in self.terms.items() if other})
        return self.total(
            (tuple(sorted(left + right, key=hash)), a * b)
            for left, a in self.terms.items()
            for right, b in other.terms.items()
        )

    @property
    def atoms(self) -> set[Node]:
        return {atom for atoms in self.terms for atom in atoms}

    @property
    def offset(self) -> int:
        return self.terms.get((), 0)

    @property
    def value(self) -> int | None:
        """The number that it is, if it has no atoms."""
        return None if any(self.terms) else self.offset

    def split(self, atom: Node) -> tuple["Polynomial", "Polynomial"]:
        """`(factor, rest)` such that this is `factor * atom + rest`, and `rest` lacks `atom`."""
        factor, rest = {}, {}
        for atoms, times in self.terms.items():
            if atom in atoms:
                at = atoms.index(atom)
                factor[atoms[:at] + atoms[at + 1 :]] = times
            else:
                rest[atoms] = times
        return Polynomial(factor), Polynomial(rest)

    def build(self, b: Builder) -> Node:
        """Its one node: equal polynomials give the same."""
        # What is added comes before what is taken away, and the constant after its like.
        order = sorted(
            self.terms.items(), key=lambda term: (term[1] < 0, not term[0], -len(term[0]), *map(hash, term[0]))
        )
        result = None
        for atoms, times in order:
            scale = times if result is None else abs(times)
            term, *factors = [b.const(scale), *atoms] if scale != 1 or not atoms else atoms
            for factor in factors:
                term = b.prim("mul", term, factor)
            result = term if result is None else b.prim("add" if times > 0 else "sub", result, term)
        return result or b.zero
