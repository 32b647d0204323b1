"""Reverse-mode differentiation of terms: each array hands its gradient on once it has all of it."""

import heapq
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ikun.lowering.autodiff import convolution, pointwise
from ikun.lowering.autodiff.activity import Activity
from ikun.lowering.autodiff.indices import axes_of, has_axes
from ikun.lowering.autodiff.loops import LoopGradient, Seed
from ikun.lowering.autodiff.products import Factor, Product, Products
from ikun.lowering.autodiff.reads import read_gradients
from ikun.lowering.autodiff.terms import Array, Axes, array_of, body_of
from ikun.model.errors import GraphError
from ikun.model.ir.node import Node, nest, walk

_MOST_FACTORS = 3
_PARTIAL = frozenset({"log", "log2", "log1p", "sqrt", "rsqrt", "pow", "truediv"})  # these make NaN from finite values


def differentiate(
    products: Products, seeds: Sequence[Seed], sources: Sequence[Node], constants: Iterable[Node] = ()
) -> list[Node]:
    """The gradient of each source, which is a reference, over its own axes. `constants` are known to have none."""
    sweep = _Sweep(products, [array_of(source)[0] for source in sources], set(constants))
    for value, gradient in seeds:
        sweep.add(value, gradient)
    sweep.run()
    return [products.value(sweep.gradient(source)) for source in sources]


class _Sweep:
    def __init__(self, products: Products, sources: Collection[Node], constants: set[Node]) -> None:
        self.products, self.terms, self.sources, self.constants = products, products.terms, set(sources), constants
        self.is_active = Activity(sources)
        self.parts: dict[Node, list[Product]] = {}  # by array, over its formals
        self.results: dict[Node, list[tuple[Node, Product]]] = {}  # by recurrence: its results and their gradients
        self.queue: list[tuple[int, Node]] = []

    def add(self, value: Array, gradient: Product) -> None:
        """Adds to the gradient of a term, from one over the axes of `value`."""
        terms, (array, axes) = self.terms, array_of(value.term)
        if not gradient.is_zero and self.is_active(array):
            summed = terms.fresh(axis for axis in value.axes if axis not in axes)
            moved = self.products.at(gradient, dict(zip(axes, terms.formals(array))) | summed)
            self._receive(array, self.products.summed(moved, list(summed.values())))

    def _receive(self, array: Node, gradient: Product) -> None:
        if array not in self.parts and array not in self.sources:
            heapq.heappush(self.queue, (-array.serial, array))
        self.parts.setdefault(array, []).append(gradient)

    def gradient(self, source: Node) -> Product:
        array, axes = array_of(source)
        total = self.products.added(self.parts.get(array) or [Product(array.dtype, scale=0)])
        return self.products.at(total, dict(zip(self.terms.formals(array), axes)))

    def run(self) -> None:
        while self.queue:
            array = heapq.heappop(self.queue)[1]
            self.terms.b.origins = array.origins
            if array.op == "recurrence":
                self._loop(array)
                continue
            parts = self.parts.pop(array)
            if array in self.constants or (gradient := self.products.added(parts)).is_zero:
                continue
            if sum(has_axes(factor.term) for factor in gradient.factors) > _MOST_FACTORS:
                gradient = self.products.collapsed(gradient)
            self._name(array, gradient)
            if not self._centred(array, gradient, parts):
                self._hand_on(array, gradient)

    def _name(self, array: Node, gradient: Product) -> None:
        terms, named = self.terms, array_of(self.products.unmasked(gradient))[0]
        if named.serial > self.products.last_forward and named.op != "const" and not named.label:
            if array.label:
                named.label = f"grad_{array.label}"
            terms.hints.setdefault(named, f"grad_{terms.hint(array)}")

    def _centred(self, array: Node, gradient: Product, parts: Sequence[Product]) -> bool:
        """Hands on the gradient of `x - mean(x)`. That sums to 0, so the mean's gradient need not wait for it."""
        terms, (formals, body) = self.terms, nest(array)
        if body.op != "sub" or body_of(body.args[1]).op != "truediv":
            return False
        (x, mean), own = body.args, Factor(terms.b.index(array, *formals))
        axes = [axis for axis in axes_of(x) if axis not in mean.free]
        if not axes or mean is not terms.apply(
            "truediv", terms.total("add", axes, x), terms.cast(terms.count(axes), x.dtype)
        ):
            return False
        self.add(Array(tuple(formals), x), gradient)
        for part in parts:
            varying = [factor for factor in part.factors if not factor.term.free.isdisjoint(axes)]
            if varying != [own] or part.mask:
                self.add(Array(tuple(formals), mean), part.times(-1))
        return True

    def _hand_on(self, array: Node, gradient: Product) -> None:
        terms, products = self.terms, self.products
        formals, body = nest(array)
        axes, result, args = (
            (*formals, *body.args[: body.bound]),
            terms.b.index(array, *formals),
            body.args[body.bound :],
        )
        match body.op:
            case "foreign":
                raise GraphError(body.attr.refusal)
            case "read":
                for part in read_gradients(products, body, axes, gradient, array in terms.inside):
                    self._receive(args[0], part)
            case "total":
                first_wins = array in terms.first_wins
                self.add(Array(axes, args[0]), pointwise.fold_gradient(products, body, result, gradient, first_wins))
            case "dot":
                self._dot(axes, args, gradient)
            case "conv":
                self._conv(body, gradient)
            case "running":
                mask = tuple(cond for cond in gradient.mask if args[0] in cond.free)
                value = products.value(replace(gradient, mask=mask))
                sums = terms.define("running", (args[0], value), value.dtype, not body.attr)
                own = products.where_nonzero(sums) if mask else Product.of(sums)
                self.add(Array(axes, args[1]), own.where(terms.all(c for c in gradient.mask if c not in mask)))
            case "join":
                for number, item in enumerate(args[1:]):
                    self.add(
                        Array(_without(axes, args[0]), item), products.at(gradient, {args[0]: terms.b.const(number)})
                    )
            case "spread":
                self._spread(axes, body, result, gradient)
            case "final" | "after":
                if args[0] not in self.results:
                    heapq.heappush(self.queue, (-args[0].serial, args[0]))
                self.results.setdefault(args[0], []).append((array, gradient))
            case op:
                for which, arg in enumerate(args):
                    if self.is_active(arg):
                        known = terms.results.get(array, result)
                        own = pointwise.operand_gradient(products, op, body.attr, args, known, gradient, which)
                        self.add(Array(axes, arg), own)

    def _shared(self, gradient: Product, operands: Sequence[Node]) -> tuple[Node, Product]:
        """The gradient of a matrix product as the one operand of two more, and what stays outside those."""
        terms = self.terms
        varying = tuple(factor for factor in gradient.factors if has_axes(factor.term))
        value = self.products.value(Product(gradient.dtype, varying, mask=tuple(filter(has_axes, gradient.mask))))
        precisions = set(map(terms.precision, operands))
        # Rounded as the operands are, so that the products of the gradient can use matrix units too.
        value = terms.rounded(value, precisions.pop() if len(precisions) == 1 else None)
        constant = tuple(factor for factor in gradient.factors if factor not in varying)
        return value, replace(gradient, factors=constant, mask=tuple(c for c in gradient.mask if not has_axes(c)))

    def _dot(self, axes: Axes, sides: Sequence[Node], gradient: Product) -> None:
        terms = self.terms
        value, outside = self._shared(gradient, sides)
        mixing = [cond for cond in gradient.mask if has_axes(cond) and not any(cond.free <= s.free for s in sides)]

        def chosen(side: Node) -> list[Node]:
            """Where an operand has a part in a result that was chosen."""
            own = [cond for cond in gradient.mask if has_axes(cond) and set(axes_of(cond)) <= side.free]
            if mixing and _may_make_nan(side):
                cond = terms.all(mixing)
                own.append(terms.total("or", [axis for axis in axes_of(cond) if axis not in side.free], cond))
            return own

        for which, side in enumerate(sides):
            if self.is_active(side):
                other = terms.masked(chosen(sides[1 - which]), sides[1 - which])
                own = Product.of(value).times(other) if which == 0 else Product.of(other).times(value)
                own = replace(outside, factors=own.factors + outside.factors).times(own.scale)
                self.add(Array(axes, side), own.where(terms.all(chosen(side))))

    def _conv(self, conv: Node, gradient: Product) -> None:
        terms, (x, weight) = self.terms, (convolution.operand(conv, which) for which in range(2))
        value, outside = self._shared(gradient, [x.term, weight.term])
        batch = conv.args[2]
        chosen = [terms.at(cond, {batch: x.axes[0]}) for cond in gradient.mask if axes_of(cond) == [batch]]
        sides = x._replace(term=terms.masked(chosen, x.term)), weight
        for which, side in enumerate((x, weight)):
            if self.is_active(side.term):
                own = outside.times(convolution.operand_gradient(terms, conv, sides, value, which))
                self.add(side, own if which else own.where(terms.all(chosen)))

    def _spread(self, axes: Axes, body: Node, result: Node, gradient: Product) -> None:
        terms, products, rank = self.terms, self.products, body.attr.rank
        value, *rest = body.args[body.bound :]
        targets, indices = rest[:rank], rest[rank:]
        places, tests = dict(zip(targets, indices)), []
        if not body.attr.inside:
            tests = terms.in_range(indices, [target.extent for target in targets])
        if body.attr.monoid != "add":
            tests.append(wins := terms.apply("eq", value, terms.at(result, places)))
            args, how = (terms.cast(wins, value.dtype), *rest), body.attr._replace(monoid="add")
            gradient = gradient.over(terms.define("spread", args, value.dtype, how, body.args[: body.bound]))
        taken = (terms.checked_at if body.attr.inside else terms.at)(products.value(gradient), places)
        own = products.where_nonzero(taken) if gradient.mask else Product.of(taken)
        self.add(Array(_without(axes, *targets), value), own.where(terms.all(tests)))

    def _loop(self, whole: Node) -> None:
        if whole.attr.opaque:
            raise GraphError(whole.attr.opaque.refusal)
        products, rounds = self.products, self.terms.outermost(whole.attr.loop.count)
        given: dict[str, dict[int, list[Product]]] = {"final": {}, "after": {}}
        for array, gradient in self.results.pop(whole):
            formals, body = nest(array)
            axes = (*[rounds] * (body.op == "after"), *whole.attr.loop.inits[body.attr].axes)
            given[body.op].setdefault(body.attr, []).append(products.at(gradient, dict(zip(formals, axes))))
        finals, afters = ({which: products.added(parts) for which, parts in kind.items()} for kind in given.values())
        loop = LoopGradient(products, whole, rounds, finals, afters, lambda *job: differentiate(products, *job))
        seeds = loop.seeds()
        if self.constants:  # the steps may share one with the rest of the graph, and use it otherwise
            self.constants -= set(walk(value.term for value, _ in seeds))
        self.terms.b.origins = whole.origins
        for value, gradient in seeds:
            self.add(value, gradient)


def _without(axes: Axes, *dropped: Node) -> Axes:
    return tuple(axis for axis in axes if axis not in dropped)


def _may_make_nan(term: Node) -> bool:
    """Whether its elements come straight from a function that is not defined everywhere."""
    rank, pending, seen = len(axes_of(term)), [term], set[Node]()
    while pending:
        body = body_of(pending.pop())
        full = [arg for arg in body.args if arg.op == "index" and len(axes_of(arg)) == rank and arg not in seen]
        if body.op in _PARTIAL and body.args[body.op == "truediv"] in full:
            return True
        seen.update(full)
        pending += [] if body.bound else full
    return False
