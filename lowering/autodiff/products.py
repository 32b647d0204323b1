"""A gradient on its way back, kept as a product so that common factors leave sums and meet what they cancel with."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ikun.lowering.autodiff.indices import axes_of, conjuncts, has_axes
from ikun.lowering.autodiff.terms import Terms, array_of, body_of, is_number
from ikun.model.ir.node import Node, nest
from ikun.model.ir.scalars import Scalar


class Factor(NamedTuple):
    term: Node
    divides: bool = False


@dataclass(frozen=True)
class Product:
    """`scale` times the factors where every condition in `mask` holds, and elsewhere 0, whatever the factors are."""

    dtype: Scalar
    factors: tuple[Factor, ...] = ()
    scale: float = 1.0
    mask: tuple[Node, ...] = ()

    @classmethod
    def of(cls, term: Node, mask: Iterable[Node] = ()) -> "Product":
        return cls(term.dtype, mask=tuple(mask)).times(term)

    def times(self, *factors: Node | float) -> "Product":
        scale, own = self.scale, list(self.factors)
        for factor in factors:
            if not isinstance(factor, Node):
                scale *= factor
            elif factor.op == "const" and _stays_in_range(scale * factor.attr):
                scale *= factor.attr
            else:
                own.append(Factor(factor))
        return replace(self, factors=tuple(own), scale=scale)

    def over(self, term: Node) -> "Product":
        return replace(self, factors=(*self.factors, Factor(term, True)))

    def where(self, cond: Node) -> "Product":
        parts = (part for part in conjuncts(cond) if not is_number(part, True))
        return replace(self, mask=tuple(dict.fromkeys([*self.mask, *parts])))

    @property
    def is_zero(self) -> bool:
        return not self.scale or any(is_number(cond, False) for cond in self.mask)


def _stays_in_range(scale: float) -> bool:
    return not scale or 1e-30 < abs(scale) < 1e30


class Products:
    """Arithmetic on products. `forward` has the arrays of the forward graph, which are used where they fit."""

    def __init__(self, terms: Terms, forward: Iterable[Node]) -> None:
        self.terms, self.last_forward = terms, len(terms.b) - 1
        self._quotients = set[tuple[Node, Node]]()
        self._dots: dict[tuple[Node, Node], Node] = {}
        for array in forward:
            body = nest(array)[1]
            if body.op == "truediv" and not has_axes(array):
                self._quotients.add((array_of(body.args[0])[0], array_of(body.args[1])[0]))
            elif body.op == "dot" and not has_axes(array):
                first, second = body.args[body.bound :]
                self._dots[array_of(self._unrounded(first))[0], array_of(second)[0]] = array

    def _unrounded(self, term: Node) -> Node:
        while body_of(term).op in ("cast", "tf32") and body_of(term).args[0].dtype.is_float:
            term = self.terms.opened(term)[1][0]
        return term

    def at(self, product: Product, places: Mapping[Node, Node]) -> Product:
        at = self.terms.at
        factors = tuple(Factor(at(term, places), divides) for term, divides in product.factors)
        return replace(product, factors=factors, mask=tuple(at(cond, places) for cond in product.mask))

    def unmasked(self, product: Product) -> Node:
        """Its value where its mask holds."""
        terms, value, scale = self.terms, None, product.scale
        for term, divides in self._with_known_quotients(product.factors):
            if value is None and divides:
                value, scale = terms.number(scale, product.dtype), 1
            value = term if value is None else terms.apply("truediv" if divides else "mul", value, term)
        if value is None or scale == 1:
            return value or terms.number(scale, product.dtype)
        return terms.apply("neg", value) if scale == -1 else terms.apply("mul", terms.number(scale, value.dtype), value)

    def _with_known_quotients(self, factors: Sequence[Factor]) -> list[Factor]:
        """`e` and `1 / s` become the forward graph's `e / s`, so that a softmax's gradient needs only its result."""
        kept = list(factors)
        for below in (factor for factor in factors if factor.divides):
            for place, above in enumerate(kept):
                if not above.divides and (array_of(above.term)[0], array_of(below.term)[0]) in self._quotients:
                    kept[place] = Factor(self.terms.apply("truediv", above.term, below.term))
                    kept.remove(below)
                    break
        return kept

    def value(self, product: Product) -> Node:
        mask = product.mask
        if len(varying := [factor for factor in product.factors if factor.term.op != "const"]) == 1:
            mask = tuple(cond for cond in mask if varying[0].divides or not self._tests_for_zero(cond, varying[0].term))
        return self.terms.masked(mask, self.unmasked(product))

    def _tests_for_zero(self, cond: Node, term: Node) -> bool:
        return body_of(cond).op == "ne" and self.terms.opened(cond)[1] == [term, self.terms.number(0, term.dtype)]

    def where_nonzero(self, term: Node) -> Product:
        """For a sum of masked terms: where it is 0 none may have been chosen, and a NaN factor must not count."""
        return Product.of(term).where(self.terms.apply("ne", term, self.terms.number(0, term.dtype)))

    def collapsed(self, product: Product) -> Product:
        """The same with at most one factor that has axes, for a gradient that has several uses."""
        varying = tuple(factor for factor in product.factors if has_axes(factor.term))
        if not varying:
            return product
        constant = tuple(factor for factor in product.factors if factor not in varying)
        return replace(product, factors=(Factor(self.unmasked(Product(product.dtype, varying))), *constant))

    def added(self, products: Sequence[Product]) -> Product:
        if len(products) == 1:
            return products[0]
        terms, dtype = self.terms, products[0].dtype
        mask = tuple(cond for cond in products[0].mask if all(cond in other.mask for other in products))
        common = Counter(products[0].factors)
        for product in products:
            common &= Counter(product.factors)
        cases: dict[Node, dict[tuple[Factor, ...], float]] = {}
        for product in products:
            case = cases.setdefault(terms.all(cond for cond in product.mask if cond not in mask), {})
            own = tuple((Counter(product.factors) - common).elements())
            case[own] = case.get(own, 0) + product.scale
        scales = [scale for case in cases.values() for scale in case.values()]
        scale = scales[0] if scales[0] and all(abs(other) == abs(scales[0]) for other in scales) else 1
        scale = abs(scale) if max(scales) > 0 else scale
        parts = {
            cond: self._sum([Product(dtype, factors, times / scale) for factors, times in case.items()])
            for cond, case in cases.items()
        }
        total, chosen = self._joined(parts)
        return Product(dtype, tuple(common.elements()), scale, mask).times(total).where(chosen)

    def _sum(self, products: Sequence[Product]) -> Product:
        first, *others = sorted(products, key=lambda product: product.scale < 0)
        total = first
        for product in others:
            operands = self.value(total), self.value(replace(product, scale=abs(product.scale)))
            total = Product.of(self.terms.apply("sub" if product.scale < 0 else "add", *operands))
        return total

    def _joined(self, parts: dict[Node, Product]) -> tuple[Node, Node]:
        """The sum of products that each have a condition, and where any of those holds."""
        terms, values, chosen = self.terms, [], self.terms.b.false
        while parts:
            cond = next(iter(parts))
            product, other = parts.pop(cond), parts.pop(terms.apply("not", cond), None)
            if other is None:
                values.append(Product.of(self.value(product.where(cond))))
            else:
                values.append(Product.of(terms.select(cond, self.value(product), self.value(other))))
            chosen = terms.apply("or", chosen, cond if other is None else terms.b.true)
        return self.value(self._sum(values)), chosen

    def summed(self, product: Product, axes: Sequence[Node]) -> Product:
        """The sum over those axes. What does not depend on them stays outside."""
        terms = self.terms
        if not axes or any(axis.extent is terms.b.zero for axis in axes):
            return Product(product.dtype, scale=0) if axes else product
        factors = self._with_known_quotients(product.factors)
        inner = tuple(factor for factor in factors if not factor.term.free.isdisjoint(axes))
        mask = tuple(cond for cond in product.mask if not cond.free.isdisjoint(axes))
        outer = tuple(factor for factor in factors if factor not in inner)
        result = Product(product.dtype, (), product.scale, tuple(cond for cond in product.mask if cond not in mask))
        element = self.value(Product(product.dtype, inner, mask=mask))
        if present := [axis for axis in axes if axis in element.free]:
            total = (None if mask else self._reassociated(inner, present)) or terms.total("add", present, element)
            result = result.times(total).where(terms.all(self.where_nonzero(total).mask if mask else ()))
        if (copies := terms.count(axis for axis in axes if axis not in present)) is not terms.b.one:
            result = result.times(terms.cast(copies, product.dtype))
        return replace(result, factors=result.factors + outer)

    def _reassociated(self, factors: Sequence[Factor], axes: Sequence[Node]) -> Node | None:
        """`sum((g @ v.mT) * p)` as `sum(g * (p @ v))`, if the forward graph has `p @ v`, as attention does."""
        terms = self.terms
        if len(factors) != 2 or any(factor.divides for factor in factors) or body_of(factors[0].term).op != "dot":
            return None
        inner, sides = terms.opened(factors[0].term)
        weights, (gradient, values) = factors[1].term, sorted(sides, key=lambda side: axes[0] in side.free)
        known = self._dots.get((array_of(weights)[0], array_of(values)[0]))
        if known is None or not gradient.free.isdisjoint(axes):
            return None
        formals, body = nest(known)
        first, second = body.args[body.bound :]
        pairs = {*zip(axes_of(self._unrounded(first)), axes_of(weights)), *zip(axes_of(second), axes_of(values))}
        names = dict(pairs)
        if not len(pairs) == len(names) == len(set(names.values())):
            return None
        if {names[axis] for axis in body.args[: body.bound]} != set(axes):
            return None
        result = terms.b.index(known, *(names[axis] for axis in formals))
        return terms.total("add", inner, terms.apply("mul", gradient, result))
