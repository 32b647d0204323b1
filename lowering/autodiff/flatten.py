"""From array IR to terms. A backward graph runs after its forward graph has, so the checks are dropped."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce

from ikun.lowering.analysis.ranges import is_count
from ikun.lowering.array.folds import accumulation
from ikun.lowering.array.rewrite import Substitution
from ikun.lowering.autodiff.convolution import Windows, convolved, described
from ikun.lowering.autodiff.forward import Forward
from ikun.lowering.autodiff.indices import axes_of, has_axes
from ikun.lowering.autodiff.reads import scattered
from ikun.lowering.autodiff.recurrence import Recurrence, after, final, traced
from ikun.lowering.autodiff.terms import Array, Axes, Terms, array_of, is_number, wide
from ikun.model.ir.builder import Builder
from ikun.model.ir.monoids import neutral_value
from ikun.model.ir.node import UNROUNDED, Loop, Node, Scatter, subscripts, walk
from ikun.model.ir.scalars import BOOL
from ikun.model.ir.trampoline import Deep, run


class Flattener:
    """`bindings` gives the variables of one loop their terms, and `outer` has what does not use those."""

    def __init__(
        self, terms: Terms, forward: Forward, bindings: Mapping[Node, Array], outer: "Flattener | None" = None
    ) -> None:
        self.terms, self.b, self.forward, self.outer = terms, terms.b, forward, outer
        self._bound, self._done = frozenset(bindings), dict(bindings)
        self._loops: dict[Node, tuple[Node, list[Axes]]] = {}

    def __call__(self, node: Node) -> Array:
        origins = self.b.origins
        result = run(self._visit(node))
        self.b.origins = origins
        return result

    def _visit(self, node: Node) -> Deep[Array]:
        scope = self
        while scope.outer and node.free.isdisjoint(scope._bound):
            scope = scope.outer
        if node not in scope._done:
            origins = self.b.origins
            self.b.origins = node.origins or origins
            scope._done[node] = result = yield scope._convert(node)
            self.b.origins, array = origins, array_of(result.term)[0]
            if array.op not in ("const", "size", "var", "input"):
                array.label = array.label or node.label
                if name := self.forward.names.get(node):
                    self.terms.hints.setdefault(array, name)
        return scope._done[node]

    def _term(self, node: Node, axes: Axes = ()) -> Deep[Node]:
        """The node's term over those axes."""
        array: Array = yield self._visit(node)
        return self.terms.at(array.term, dict(zip(array.axes, axes)))

    def _terms(self, nodes: Iterable[Node], axes: Axes = ()) -> Deep[list[Node]]:
        found = []
        for node in nodes:
            found.append((yield self._term(node, axes)))
        return found

    def _extent(self, size: Node) -> Deep[Node]:
        """The length of an axis. One that varies is padded to its greatest."""
        terms, length = self.terms, (yield self._term(size))
        if has_axes(length) and is_count(size):
            bound: Node = yield self._extent(size.args[0].extent)
            return bound
        if has_axes(length):
            length = terms.apply("max", terms.total("max", axes_of(length), length), self.b.zero)
        return terms.size(length)

    def _axes(self, shape: Sequence[Node]) -> Deep[Axes]:
        axes = []
        for size in shape:
            axes.append(self.b.var((yield self._extent(size))))
        return tuple(axes)

    def _axis(self, var: Node) -> Deep[tuple[Node, list[Node]]]:
        """A loop's axis, and the conditions that tell its rounds from the padding."""
        axis, length = self.b.var((yield self._extent(var.extent)), var.level), (yield self._term(var.extent))
        return axis, [self.terms.apply("lt", axis, length)] if has_axes(length) else []

    def _nest(self, variables: Sequence[Node]) -> Deep[tuple[list[Node], list[Node]]]:
        found = []
        for var in variables:
            found.append((yield self._axis(var)))
        return [axis for axis, _ in found], [test for _, tests in found for test in tests]

    def _widened(self, term: Node) -> Node:
        return self.terms.cast(term, wide(term.dtype))

    def _convert(self, node: Node) -> Deep[Array]:
        terms, b, args = self.terms, self.b, node.args
        if (call := self.forward.convolutions.get(node)) and (conv := described(terms, call)):
            return (yield from self._conv(node, *conv))
        match node.op:
            case "const":
                return Array((), b.const(node.attr, wide(node.dtype)))
            case "size":
                return Array((), node)
            case "var":
                axis = (yield self._axis(node))[0]
                return Array((), b.zero if axis.extent is b.one else axis)
            case "input" | "table":
                axes = yield self._axes(node.shape)
                array = b.remake(node, [axis.extent for axis in axes]) if node.op == "input" else node
                return Array(axes, self._widened(b.index(array, *axes)))
            case "tabulate":
                (axis, _), (axes, term) = (yield self._axis(args[0])), (yield self._visit(args[1]))
                own = b.var(axis.extent)
                return Array((own, *axes), terms.at(term, {axis: own}))
            case "index":
                return (yield from self._index(node))
            case "stack":
                axes = yield self._axes(node.shape)
                items = yield self._terms(args, axes[1:])
                order = [axes[0], *axes_of(*items)]
                return Array(axes, terms.define("join", (axes[0], *items), items[0].dtype, order=order))
            case "guard" | "mark":
                axes, term = yield self._visit(args[-1])
                stops = node.op == "mark" and node.attr.kind == "copy" and node.attr.setting == "stop_gradient"
                return Array(axes, terms.define("hold", (term,), term.dtype) if stops else term)
            case "trap" | "force":
                return Array((yield self._axes(node.shape)), b.const(node.op == "force", wide(node.dtype)))
            case "if" if args[1].op == "trap" or args[2].op == "trap":
                kept: Array = yield self._visit(args[1 + (args[1].op == "trap")])
                return kept
            case "if" | "select":
                axes = yield self._axes(node.shape)
                return Array(axes, terms.select(*(yield self._terms(args, axes))))
            case "reduce":
                return Array((), (yield self._reduce(node)))
            case "prefix":
                return (yield from self._prefix(node.attr, *args))
            case "positions":
                (axis, within), keep = (yield self._axis(args[0])), (yield self._term(args[1]))
                term, own = terms.along("kept", axis, terms.all([*within, keep]), None, (yield self._extent(args[2])))
                return Array((own,), term)
            case "sort":
                return (yield from self._sort(node))
            case "scatter":
                return (yield from self._scatter(node))
            case "part":
                return (yield from self._part(args[0], node.attr))
            case "foreign":
                given = [terms.cast(term, arg.dtype) for term, arg in zip((yield self._terms(args)), args)]
                return Array((), self._widened(terms.define("foreign", given, node.dtype, self.forward.opaque(node))))
        return Array((), self._primitive(node, (yield self._terms(args))))

    def _primitive(self, node: Node, args: Sequence[Node]) -> Node:
        terms = self.terms
        if node.op == "bitcast":
            return self._widened(terms.define("bitcast", (terms.cast(args[0], node.args[0].dtype),), node.dtype))
        if node.op == "cast":
            return args[0] if node.attr == UNROUNDED else self._widened(terms.cast(args[0], node.dtype))
        return terms.apply(node.op, *args, attr=self.forward.ties.get(node))

    def _index(self, node: Node) -> Deep[Array]:
        array, indices = subscripts(node)
        axes, term = yield self._visit(array)
        at = self.terms.checked_at if node in self.forward.certain else self.terms.at
        return Array(axes[len(indices) :], at(term, dict(zip(axes, (yield self._terms(indices))))))

    def _conv(self, node: Node, windows: Windows, *operands: Node) -> Deep[Array]:
        b, terms, axes, sides = self.b, self.terms, (yield self._axes(node.shape)), []
        batch = (b.var(b.one),) * (len(operands[1].shape) - len(axes))
        for operand, leading in zip(operands, (batch, ())):
            own, term = yield self._visit(operand)
            sides.append(Array((*leading, *own), terms.rounded(term, node.dtype if node.dtype.is_half else None)))
        result = convolved(terms, windows, sides[0], sides[1], (*batch, *axes))
        return Array(axes, terms.at(result, dict.fromkeys(batch, b.zero)))

    def _reduce(self, node: Node) -> Deep[Node]:
        terms, monoid, (var, init, element) = self.terms, node.attr, node.args
        is_position = monoid.startswith("arg")
        variables, element = ([var], element) if is_position else _unflattened(self.terms, node)
        axes, within = yield self._nest(variables)
        start, term = yield self._terms([init, element])
        neutral, half = neutral_value(monoid, term.dtype), element.dtype if element.dtype.is_half else None
        total = terms.total(monoid, axes, terms.masked(within, term, neutral), lambda side: terms.rounded(side, half))
        if self.forward.ties.get(node) == "first":
            terms.first_wins.add(array_of(total)[0])
        return total if is_position or is_number(start, neutral) else terms.apply(monoid, start, total)

    def _prefix(self, monoid: str, var: Node, init: Node, element: Node) -> Deep[Array]:
        terms, axis = self.terms, (yield self._axis(var))[0]
        (start, term), own = (yield self._terms([init, element])), self.b.var(axis.extent)
        if monoid == "add":
            sums = terms.at(terms.define("running", (axis, term), term.dtype, False), {axis: own})
            return Array((own,), sums if is_number(start, 0) else terms.apply("add", start, sums))

        def combine(old: Sequence[Node], new: Sequence[Node]) -> list[Node]:
            # Of equal extremes the latest takes the gradient, as in cummax. A clamp favours its first operand.
            is_extreme = monoid in ("min", "max") and term.dtype.is_float
            return [terms.apply(monoid, *new, *old, attr="clamp") if is_extreme else terms.apply(monoid, *old, *new)]

        def elements(round: Node) -> list[Node]:
            return [terms.at(term, {axis: round})]

        inits = [Array(tuple(other for other in axes_of(start, term) if other is not axis), start)]
        loop = Recurrence(axis.extent, inits, lambda at, old: combine(old, elements(at)), combine, elements, True)
        return Array((own,), after(terms, traced(terms, loop), 0, own))

    def _sort(self, node: Node) -> Deep[Array]:
        terms, (var, count, key) = self.terms, node.args
        (axis, within), term = (yield self._axis(var)), (yield self._term(key))
        # The sort is stable, so padding that ties with the last key stays behind it.
        last = neutral_value("max" if node.attr.descending else "min", term.dtype)
        padded = terms.masked(within, term, float("nan") if last == float("inf") else last)
        order, own = terms.along("order", axis, padded, node.attr.descending, (yield self._extent(count)))
        return Array((own,), order if node.attr.positions else terms.checked_at(term, {axis: order}))

    def _scatter(self, node: Node) -> Deep[Array]:
        terms, b, update = self.terms, self.b, Scatter.of(node)
        targets, base = yield self._visit(update.base)
        axes, within = yield self._nest(update.vars)
        valid, value, *indices = yield self._terms([update.valid, update.value, *update.indices])
        inside = node in self.forward.certain and not within and valid is b.true
        own = terms.fresh(targets)
        base, targets = terms.at(base, own), tuple(own.values())

        def folded(monoid: str, start: Node, term: Node) -> Node:
            term = terms.masked([*within, valid], term, neutral_value(monoid, term.dtype))
            parts = scattered(terms, monoid, term, tuple(axes), indices, targets, inside)
            is_neutral = parts and is_number(start, neutral_value(monoid, term.dtype))
            return reduce(
                lambda left, right: terms.apply(monoid, left, right), parts if is_neutral else [start, *parts]
            )

        if update.combine != "set":
            return Array(targets, folded(update.combine, base, value))
        if not update.atomic:
            written = folded("or" if base.dtype is BOOL else "add", terms.number(0, base.dtype), value)
            return Array(targets, terms.select(folded("or", b.false, b.true), written, base))
        # Of updates that collide, the last is the one that is kept.
        number = b.zero
        for axis in axes:
            number = terms.apply("add", terms.apply("mul", number, axis.extent), axis)
        writer, places = folded("max", b.const(-1), number), {}
        rest = writer
        for axis in reversed(axes):
            places[axis] = rest if axis is axes[0] else terms.apply("mod", rest, axis.extent)
            rest = terms.apply("floordiv", rest, axis.extent)
        return Array(targets, terms.select(terms.apply("le", b.zero, writer), terms.at(value, places), base))

    def _part(self, whole: Node, which: int) -> Deep[Array]:
        terms, b, loop = self.terms, self.b, Loop.of(whole)
        state, init, var = loop.states[which], loop.inits[which], whole.args[0]
        step = Substitution(b)(loop.steps[which], dict(zip(loop.operands, loop.elements)))
        found = None if state.shape or not loop.var else accumulation(b, state, step, init)
        if found and found[1].free.isdisjoint(loop.states):
            plain: Array = yield self._visit(
                (b.reduce if whole.op == "fold" else b.prefix)(found[0], var, init, found[1])
            )
            return plain
        if whole not in self._loops:
            b.origins = whole.origins
            self._loops[whole] = yield self._loop(whole)
        recurrence, axes = self._loops[whole]
        if whole.op != "scan":
            return Array(axes[which], final(terms, recurrence, which))
        rounds = b.var(recurrence.attr.loop.count)
        return Array((rounds, *axes[which]), after(terms, recurrence, which, rounds))

    def _loop(self, whole: Node) -> Deep[tuple[Node, list[Axes]]]:
        """The recurrence, and each state's own axes."""
        terms, loop, var, batch = self.terms, Loop.of(whole), whole.args[0], set[Node]()
        for free in whole.free:
            axes, term = yield self._visit(free)
            batch |= set(axes_of(term)).difference(axes)
        own, inits = [], []
        for init in loop.inits:
            own.append(axes := (yield self._axes(init.shape)))
            inits.append(Array((*axes_of(*batch), *axes), (yield self._term(init, axes))))

        def evaluated(nodes: Sequence[Node], bindings: Mapping[Node, Array]) -> list[Node]:
            inner, origins = Flattener(terms, self.forward, bindings, self), self.b.origins
            found = [run(inner._term(node, axes)) for node, axes in zip(nodes, own)]
            self.b.origins = origins
            return found

        def bound(variables: Sequence[Node], values: Sequence[Node]) -> dict[Node, Array]:
            return dict(zip(variables, map(Array, own, values)))

        def combine(old: Sequence[Node], new: Sequence[Node]) -> list[Node]:
            return evaluated(loop.steps, bound(loop.states, old) | bound(loop.operands, new))

        def elements(round: Node) -> list[Node]:
            return evaluated(loop.elements, {var: Array((), round)})

        def holds(old: Sequence[Node]) -> Node:
            return evaluated([whole.args[-1]], bound(loop.states, old))[0]

        def step_while(_: Node, old: Sequence[Node]) -> list[Node]:
            new, runs = evaluated(loop.steps, bound(loop.states, old)), holds(old)
            return [terms.select(runs, *pair) for pair in zip(new, old)] if has_axes(runs) else new

        if loop.condition:
            return traced(terms, Recurrence(self.b.zero, inits, step_while), (holds, self.forward.opaque(whole))), own
        count, length = (yield self._extent(var.extent)), (yield self._term(var.extent))

        def step(round: Node, old: Sequence[Node]) -> list[Node]:
            if loop.operands:
                new = combine(old, elements(round))
            else:
                new = evaluated(loop.steps, bound(loop.states, old) | {var: Array((), round)})
            runs = terms.apply("lt", round, length) if has_axes(length) else self.b.true
            return [terms.select(runs, *pair) for pair in zip(new, old)]

        if not loop.operands or has_axes(length):
            return traced(terms, Recurrence(count, inits, step)), own
        is_pointwise = not any(own) and len({init.term.dtype for init in inits if init.term.dtype.is_float}) == 1
        return traced(terms, Recurrence(count, inits, step, combine, elements, is_pointwise)), own


def _unflattened(terms: Terms, fold: Node) -> tuple[list[Node], Node]:
    """The variables of a fold over several axes, which the elaborator nests or joins into one, and its element."""
    b, (var, init, element) = terms.b, fold.args
    variables, is_neutral = [var], is_number(init, neutral_value(fold.attr, fold.dtype))
    while is_neutral and (element.op, element.attr, element.origins) == ("reduce", fold.attr, fold.origins):
        if element.args[1] is not init:
            break
        variables, element = [*variables, element.args[0]], element.args[2]
    found = []
    for var in variables:
        axes = list(map(b.var, _spread_over(var, element)))
        if axes and terms.indices.polynomial(var.extent) == terms.indices.polynomial(terms.count(axes)):
            element = Substitution(b)(element, {var: reduce(partial(_row_major, b), axes)})
            found += axes
        else:
            found.append(var)
    return found, element


def _row_major(b: Builder, flat: Node, axis: Node) -> Node:
    return b.prim("add", b.prim("mul", flat, axis.extent), axis)


def _spread_over(flat: Node, element: Node) -> list[Node]:
    """The lengths of the axes that a variable goes through in row-major order, in some read under `element`."""
    varying = list(walk([element], lambda node: flat in node.free))
    if flat.extent.free or sorted(node.op for node in varying if flat in node.args) != ["quotient", "remainder"]:
        return []
    for array, indices in (subscripts(node) for node in varying if node.op == "index" and not node.shape):
        if len(sizes := [size for size, index in zip(array.shape, indices) if flat in index.free]) > 1:
            return [] if any(size.free or size.depth for size in sizes) else sizes
    return []
