"""The gradient of a recurrence: another one, which runs backwards over the states that the first went through.

That loop carries only the states' gradients. Those of all else that a round reads are then found for all rounds at
once, so the weights of a recurrent layer get one matrix product.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

from ikun.lowering.autodiff.activity import Activity
from ikun.lowering.autodiff.indices import axes_of
from ikun.lowering.autodiff.products import Product, Products
from ikun.lowering.autodiff.recurrence import Recurrence, after, before, final, traced
from ikun.lowering.autodiff.terms import Array, Axes, array_of, is_number
from ikun.model.ir.node import Node

Seed = tuple[Array, Product]  # a value, and its gradient over the same axes
Differentiate = Callable[[Sequence[Seed], Sequence[Node]], list[Node]]  # gives the gradient of each of those terms
_MOST_PARALLEL_STATES = 4  # a parallel scan carries a matrix of this side


class LoopGradient:
    """`finals` and `afters` have the gradients of the loop's results, by state. `rounds` is the latter's first axis."""

    def __init__(
        self, products: Products, whole: Node, rounds: Node, finals: Mapping[int, Product],
        afters: Mapping[int, Product], differentiate: Differentiate,
    ) -> None:  # fmt: skip
        self.products, self.terms, self.whole, self.rounds = products, products.terms, whole, rounds
        self.differentiate = differentiate
        self.loop: Recurrence = whole.attr.loop
        self.is_masked = any(product.mask for product in (*finals.values(), *afters.values()))
        self.finals = {which: products.value(product) for which, product in finals.items()}
        self.afters = {which: products.value(product) for which, product in afters.items()}
        self.states, self.steps = self._round(rounds)
        self.live = sorted({*finals, *afters})
        feeds = {which: Activity([array_of(state)[0]]) for which, state in enumerate(self.states)}
        for which in self.live:  # it grows on the way
            self.live += [other for other in feeds if other not in self.live and feeds[other](self.steps[which])]

    def seeds(self) -> list[Seed]:
        """The gradients of the steps of all rounds, and of the starts."""
        is_parallel = self.loop.combine and self.loop.is_pointwise and len(self.live) <= _MOST_PARALLEL_STATES
        each, starts = self._in_parallel() if is_parallel else self._in_order()
        steps = [Array((self.rounds, *self._axes(which)), self.steps[which]) for which in self.live]
        values = [*steps, *(self.loop.inits[which] for which in self.live)]
        return list(zip(values, map(self._product, [*each, *starts])))

    def _axes(self, which: int) -> Axes:
        return self.loop.inits[which].axes

    def _product(self, gradient: Node) -> Product:
        return self.products.where_nonzero(gradient) if self.is_masked else Product.of(gradient)

    def _round(self, round: Node) -> tuple[list[Node], Sequence[Node]]:
        """The states before a round, each an array of its own, and the steps from them."""
        terms, states = self.terms, []
        for which, (axes, init) in enumerate(self.loop.inits):
            order = [*axes_of(round), *axes]
            value = before(terms, self.whole, which, round)
            states.append(terms.define("hold", (value, *order), init.dtype, (self.whole, which), order=order))
        steps = self.loop.step(round, states)
        for which, (array, own) in enumerate(map(array_of, steps)):
            # The states are kept anyway, so a derivative that needs the step's result reads the next one.
            is_whole = set(own) == set(axes_of(states[which])) and round.free <= steps[which].free
            if array.op == "tabulate" and is_whole and not self.loop.combine:
                kept = after(terms, self.whole, which, round)
                terms.results.setdefault(array, terms.at(kept, dict(zip(own, terms.formals(array)))))
        return states, steps

    def _reversed(self, round: Node) -> Node:
        return self.terms.apply("sub", self.terms.apply("sub", self.loop.count, self.terms.b.one), round)

    def _given(self, gradients: Mapping[int, Node], which: int, round: Node | None = None) -> Node:
        value = gradients.get(which) or self.terms.number(0, self.states[which].dtype)
        return value if round is None else self.terms.at(value, {self.rounds: round})

    def _plus(self, first: Node, second: Node) -> Node:
        if is_number(first, 0) or is_number(second, 0):
            return second if is_number(first, 0) else first
        return self.terms.apply("add", first, second)

    def _in_order(self) -> tuple[list[Node], list[Node]]:
        terms, live = self.terms, self.live

        def step(number: Node, carried: Sequence[Node]) -> list[Node]:
            round = self._reversed(number)
            states, steps = self._round(round)
            totals = [self._plus(own, self._given(self.afters, which, round)) for which, own in zip(live, carried)]
            seeds = [(Array(self._axes(k), steps[k]), self._product(total)) for k, total in zip(live, totals)]
            return self.differentiate(seeds, [states[which] for which in live])

        starts = [Array(self._axes(which), self._given(self.finals, which)) for which in live]
        backwards = traced(terms, Recurrence(self.loop.count, starts, step))
        carried = (before(terms, backwards, place, self._reversed(self.rounds)) for place in range(len(live)))
        each = [self._plus(own, self._given(self.afters, which)) for which, own in zip(live, carried)]
        return each, [final(terms, backwards, place) for place in range(len(live))]

    def _in_parallel(self) -> tuple[list[Node], list[Node]]:
        """A round backwards is an affine map of the gradients, and composing those is associative."""
        terms, b, live, size = self.terms, self.terms.b, self.live, len(self.live)
        axes, dtype, states = self._axes(live[0]), self.states[live[0]].dtype, [self.states[which] for which in live]
        rows = [
            self.differentiate([(Array((self.rounds, *axes), self.steps[k]), Product(dtype))], states) for k in live
        ]
        slopes = [rows[column][row] for row in range(size) for column in range(size)]
        identity = [terms.number(row == column, dtype) for row in range(size) for column in range(size)]

        def applied(matrix: Sequence[Node], vector: Sequence[Node]) -> list[Node]:
            lines = (zip(matrix[row * size : (row + 1) * size], vector) for row in range(size))
            return [reduce(self._plus, (terms.apply("mul", *pair) for pair in line)) for line in lines]

        def combine(first: Sequence[Node], second: Sequence[Node]) -> list[Node]:
            columns = [applied(second, first[column : size * size : size]) for column in range(size)]
            offsets = map(self._plus, applied(second, first[-size:]), second[-size:])
            return [*(columns[column][row] for row in range(size) for column in range(size)), *offsets]

        def elements(number: Node) -> list[Node]:
            round, follows = self._reversed(number), terms.apply("le", b.one, number)
            later = (terms.at(slope, {self.rounds: terms.apply("add", round, b.one)}) for slope in slopes)
            matrix = [terms.select(follows, slope, unit) for slope, unit in zip(later, identity)]
            return [*matrix, *(self._given(self.afters, which, round) for which in live)]

        given = [self._given(self.finals, which) for which in live]
        starts = [Array(axes, start) for start in (*identity, *given)]
        loop = Recurrence(self.loop.count, starts, lambda at, old: combine(old, elements(at)), combine, elements)
        backwards, places = traced(terms, loop), range(size * size, size * size + size)
        each = [after(terms, backwards, place, self._reversed(self.rounds)) for place in places]
        first = applied(*([terms.at(term, {self.rounds: b.zero}) for term in side] for side in (slopes, each)))
        has_rounds = terms.apply("le", b.one, self.loop.count)
        return each, [terms.select(has_rounds, *pair) for pair in zip(first, given)]
