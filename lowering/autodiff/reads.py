"""The gradient of a read, and scatters, which are the same thing. Only indices from data take a real scatter."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ikun.lowering.autodiff.indices import axes_of, has_axes
from ikun.lowering.autodiff.products import Product, Products
from ikun.lowering.autodiff.solving import Solution, solve
from ikun.lowering.autodiff.terms import Axes, Spread, Terms, body_of
from ikun.model.ir.monoids import neutral_value
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import I64


def scattered(
    terms: Terms, monoid: str, value: Node, axes: Axes, indices: Sequence[Node], targets: Axes, inside: bool
) -> list[Node]:
    """Terms over `targets`, which together are the fold of `value` over all `axes` at which `indices` are those."""
    own = terms.fresh(axes)
    solutions = solve(terms, tuple(own.values()), [terms.at(index, own) for index in indices], targets)
    return [_gathered(terms, monoid, terms.at(value, own), solution, inside) for solution in solutions]


def _gathered(terms: Terms, monoid: str, value: Node, solution: Solution, inside: bool) -> Node:
    value = terms.masked(solution.conditions, terms.at(value, solution.places), neutral_value(monoid, value.dtype))
    indices = list(solution.scattered.values())
    colliding = [axis for axis in solution.summed if any(axis in index.free for index in indices)]
    value = terms.total(monoid, [axis for axis in solution.summed if axis not in colliding], value)
    if not indices:
        return value
    how = Spread(monoid, len(indices), inside and not solution.conditions)
    order = [axis for axis in axes_of(value, *indices, *solution.scattered) if axis not in colliding]
    return terms.define("spread", (value, *solution.scattered, *indices), value.dtype, how, colliding, order)


def read_gradients(products: Products, read: Node, axes: Axes, gradient: Product, inside: bool) -> Iterator[Product]:
    """What the gradient of a `read` over those axes adds to that of its array."""
    terms, array = products.terms, read.args[0]
    own = terms.fresh(axes)
    indices = [terms.at(index, own) for index in read.args[1:]]
    gradient, unknown = products.at(gradient, own), tuple(own.values())
    gradient = replace(gradient, mask=tuple(terms.beyond_range(gradient.mask, array, indices)))
    for place, index in enumerate(indices):
        if body_of(index).op == "kept" and index.op == "index":
            (source,), (kept, keep) = terms.opened(index)
            if sum(kept in other.free for other in indices) == 1:
                gradient, indices[place] = _unfiltered(products, gradient, source, kept, keep), source
                unknown = tuple(source if axis is kept else axis for axis in unknown)
    for solution in solve(terms, unknown, indices, terms.formals(array)):
        places = solution.places
        moved = {axis for axis, at in places.items() if at.op != "var" or at.extent is not axis.extent}
        if not (moved or solution.conditions or solution.scattered):
            yield products.summed(products.at(gradient, places), solution.summed)
            continue
        moved |= {axis for axis, at in places.items() if at in solution.summed}
        mask = tuple(cond for cond in gradient.mask if not cond.free.isdisjoint(moved))
        varying = tuple(factor for factor in gradient.factors if has_axes(factor.term))
        value = _gathered(terms, "add", products.value(Product(gradient.dtype, varying, mask=mask)), solution, inside)
        result = products.where_nonzero(value) if mask else Product.of(value)
        result = result.where(terms.all(terms.at(cond, places) for cond in gradient.mask if cond not in mask))
        constant = tuple(factor for factor in gradient.factors if factor not in varying)
        yield replace(result.times(gradient.scale), factors=result.factors + constant)


def _unfiltered(products: Products, gradient: Product, source: Node, result: Node, keep: Node) -> Product:
    """The gradient of a Filter's result, over its source: each kept element finds its place by counting."""
    terms = products.terms
    place = terms.apply("sub", terms.define("running", (source, terms.cast(keep, I64)), I64, False), terms.b.one)
    value = terms.at(products.value(gradient), {result: place})
    return Product.of(value).where(keep)
