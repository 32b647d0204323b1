"""Makes folds that read earlier folds over the same axis independent of them, so that all run in one pass.

| A term of the sum | becomes |
| --- | --- |
| `t(j) * f`, `t(j) / f`, where only `f` reads the earlier folds | `f` moves out of the sum |
| `t(j) * exp(c * (z(j) - s))`, beside a maximum of `z` | a sum that is rescaled whenever the running maximum rises |
| `t(j) if keep(j) else 0`, where `t` has such an exponential | the same, with the choice left inside |
| `(x(j) - s) * (y(j) - r)`, where `s` and `r` come from the sums of `x` and `y` | moments, merged by Chan's formula |

The shifts `s` and `r` may be any expressions: each sum is taken about a reference of its own, and moved to the shift
at the end. That last step also gives the infinities and NaNs that the plain form would.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from math import inf, prod
from typing import NamedTuple

from ikun.lowering.analysis.placement import Placement
from ikun.lowering.array.rewrite import Substitution, replaced
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.builder import Builder
from ikun.model.ir.monoids import neutral
from ikun.model.ir.node import SUMMED, UNROUNDED, Loop, Node, walk
from ikun.model.ir.scalars import BOOL, F32

RESCALED = Rule(
    "rescale in one pass",
    "A sum of exponentials is taken about the running maximum, and multiplied by this repair term when that rises.",
)
MERGED = Rule("merge moments", "Products of deviations are summed about running means, and merged by this repair term.")
FACTORED = Rule("common factor", "A factor that all terms share, and that another fold gives, moves out of the sum.")
_DEEPEST_TERM, _MOST_GROWTH = 12, 256

Linear = dict[Node, float]
"""A sum of multiples of nodes."""


@dataclass
class RunningMaximum:
    """A `reduce` by max (or min, if `rate` is negative), and the sums whose terms are proportional to `weight`."""

    b: Builder
    fold: Node
    exponential: str
    rate: float
    sums: list[Node] = field(default_factory=list)

    @property
    def score(self) -> Node:
        return self.fold.args[2]

    @property
    def weight(self) -> Node:
        return self.repair(self.score, self.fold)

    def repair(self, old: Node, new: Node) -> Node:
        """What turns a sum about the maximum `old` into one about `new`."""
        return self.decay(self.b.prim("sub", old, self.reference(new)))

    def reference(self, maximum: Node) -> Node:
        """It is finite, so that a score of -inf has the weight 0 even before any other is seen."""
        b, dtype = self.b, maximum.dtype
        assert dtype.format
        above = b.prim("max", maximum, b.const(-dtype.format.largest, dtype))
        return _named(b.prim("min", above, b.const(dtype.format.largest, dtype)), "reference")

    def decay(self, gap: Node) -> Node:
        return self.b.prim(self.exponential, _times(self.b, gap, self.rate))

    def merged(self) -> tuple[dict[Node, Node], "Merge"]:
        """The maximum and the sums, as the results of one associative fold."""
        b, folds, var = self.b, [self.fold, *self.sums], self.fold.args[0]
        b.origins = frozenset[str]().union(*(fold.origins for fold in folds))
        left, right, own = ([_named(b.state(fold.dtype), fold.label) for fold in folds] for _ in range(3))
        highest = _named(b.prim(self.fold.attr, left[0], right[0]), f"new_{self.fold.label}")
        earlier, later = (
            _named(self.repair(side[0], highest), name) for side, name in ((left, "repair"), (right, "later_repair"))
        )
        sums = (b.prim("mul_add", x, earlier, b.prim("mul", y, later)) for x, y in zip(left[1:], right[1:]))
        terms = replaced(b, [fold.args[2] for fold in self.sums], {self.weight: b.const(1, self.fold.dtype)})
        inits = tuple(fold.args[1] for fold in folds)
        loop = Loop(var, tuple(left), inits, (highest, *sums), tuple(right), (self.score, *terms))
        new = _named(b.prim(self.fold.attr, own[0], self.fold), f"new_{self.fold.label}")
        added = replaced(b, self.sums, {self.fold: new})
        rescaled = (b.prim("mul_add", old, self.repair(own[0], new), more) for old, more in zip(own[1:], added))
        top = _named(b.reduce(self.fold.attr, var, inits[0], own[0]), f"row_{self.fold.label}")
        totals = [
            _named(b.reduce("add", var, init, b.prim("mul", each, self.repair(own[0], top))), f"row_{each.label}")
            for init, each in zip(inits[1:], own[1:])
        ]
        merge = Merge(own, Batch([[self.fold], added], [new, *rescaled]), Batch([[top], totals], [top, *totals]))
        return dict(zip(folds, b.loop("fold", loop))), merge


class Batch(NamedTuple):
    """Makes the values of a merged fold by plain folds, so that they are repaired once for all that those take."""

    levels: Sequence[Sequence[Node]]  # each may read the folds before it
    values: Sequence[Node]


class Merge(NamedTuple):
    """What is known of a merged fold. It also commutes, and its initial values are neutral."""

    states: Sequence[Node]  # what one thread has, in whose terms both batches are
    with_elements: Batch  # the states after a few more elements
    of_threads: Batch


@dataclass
class _Term:
    """What was found on the way down a term."""

    factors: list[tuple[str, Node]] = field(default_factory=list)
    maximum: RunningMaximum | None = None
    deviations: list[tuple[Node, Node]] = field(default_factory=list)
    mask: Node | None = None  # outside it the term is 0, and lacks the factors whose places are in `masked`
    masked: range = range(0)


class OnePass:
    """`results` has each of the given folds in terms of new ones over `var`.

    No new fold reads another, except that the sums of a `RunningMaximum` read it through its `weight`. A schedule
    that works a tile at a time rescales those itself; any other takes `merged`.
    """

    def __init__(self, b: Builder, placement: Placement, var: Node) -> None:
        self.b, self.var, self._placement, self._substitute = b, var, placement, Substitution(b)
        self.results: dict[Node, Node] = {}
        self.maxima: list[RunningMaximum] = []
        self.merges: dict[Node, Merge] = {}  # for each fold that repairs as it goes
        self._terms: dict[Node, Node] = {}  # of the given folds that read no other
        self._firings: list[tuple[Rule, frozenset[str], Node, Node]] = []

    @classmethod
    def of(cls, b: Builder, placement: Placement, folds: Sequence[Node]) -> "OnePass | None":
        """`folds` have one extent, and each is needed or is safe. None if one reads another in an unknown way."""
        found = cls(b, placement, b.var(folds[0].args[0].extent))
        return found if all(map(found._add, sorted(folds, key=hash))) else None

    def merged(self) -> dict[Node, Node]:
        """`results`, with each running maximum and its sums as one fold."""
        parts: dict[Node, Node] = {}
        for maximum in self.maxima:
            own, merge = maximum.merged()
            self.merges[own[maximum.fold].args[0]] = merge
            parts |= own
        return dict(zip(self.results, replaced(self.b, list(self.results.values()), parts)))

    def report(self, log: Log) -> None:
        for firing in self._firings:
            log.fired(*firing)

    def _add(self, fold: Node) -> bool:
        b = self.b
        if fold.op != "reduce":
            return not self._reads(fold)
        var, init, element = fold.args
        element, b.origins = self._substitute(element, {var: self.var}), fold.origins
        if not self._reads(element):
            self._terms[fold] = _plain(element)
            total = self._fold(fold.attr, element, fold.label) if fold.dtype.is_float else None
            if total is None:
                self.results[fold] = _named(b.reduce(fold.attr, self.var, init, element), fold.label)
                return not self._reads(init)
        elif fold.attr != "add" or not fold.dtype.is_float or (total := self._sum(fold, element)) is None:
            return False
        total = b.unrounded(total, fold.dtype)
        total = total if init is neutral(b, fold.attr, init) else b.prim(fold.attr, init, total)
        self.results[fold] = _named(replaced(b, [total], self.results)[0] if self.results else total, fold.label)
        return True

    def _fold(self, monoid: str, element: Node, name: str) -> Node:
        element = _widened(self.b, element)
        return _named(self.b.reduce(monoid, self.var, neutral(self.b, monoid, element), element), name)

    def _reads(self, node: Node) -> list[Node]:
        """The earlier folds under `node`."""
        oldest = min(map(hash, self.results), default=inf)
        return [each for each in walk([node], lambda each: each.serial >= oldest) if each in self.results]

    def _is_shared(self, node: Node) -> bool:
        """Whether `node` is the same for all terms, and harmless when there are none."""
        if self.var in node.free or node in self.results:
            return node in self.results
        own = walk([node], lambda each: each not in self.results)
        return all(self._placement.safe(each) for each in own if not self._reads(each))

    def _sum(self, fold: Node, element: Node) -> Node | None:
        b, term = self.b, _Term()
        if (rest := self._rest(element, term, _DEEPEST_TERM)) is None:
            return None

        def scaled(total: Node, but: range = range(0)) -> Node:
            factors = (factor for at, factor in enumerate(term.factors) if at not in but)
            return reduce(lambda value, factor: b.prim(factor[0], value, _widened(b, factor[1])), factors, total)

        if term.deviations:
            if term.maximum or len(term.deviations) != 2 or not _is_product_of_ones(rest):
                return None
            total = scaled(self._moments(fold, term.deviations))
        elif maximum := term.maximum:
            total = self._fold("add", rest, fold.label or "total")
            maximum.sums += [total] * (total not in maximum.sums)
            old, new = (_named(b.state(total.dtype), name) for name in ("old_maximum", "new_maximum"))
            self._firings.append((RESCALED, fold.origins, fold, maximum.repair(old, new)))
            total = _named(scaled(total), fold.label or "row_sum")
            if term.mask:  # a row that keeps no term gets no NaN from the factors that it lacks
                zero = b.const(0, total.dtype)
                kept = self._fold("max", b.prim("select", term.mask, b.const(1, zero.dtype), zero), "keeps_any")
                total = b.prim("select", b.prim("lt", zero, kept), total, scaled(zero, term.masked))
        elif any(each.attr != "add" for _, factor in term.factors for each in self._reads(factor)):
            return None  # a division by a maximum is there to keep the terms in range
        else:
            total = self._scaled_sum(fold, rest, scaled)
        if self._placement.ranges.at_least(self.var.extent, 1):
            return total
        return b.prim("select", b.prim("lt", b.zero, self.var.extent), total, b.const(0, total.dtype))

    def _scaled_sum(self, fold: Node, rest: Node, scaled: Callable[[Node], Node]) -> Node:
        """Terms of both signs, or a zero, times an infinite factor sum to NaN: so their extremes are kept too."""
        b, names = self.b, {"add": fold.label, "min": "least_term", "max": "greatest_term"}
        total, least, greatest = (scaled(self._fold(monoid, rest, name)) for monoid, name in names.items())
        self._firings.append((FACTORED, fold.origins, fold, total))
        is_finite = b.prim("lt", b.prim("abs", scaled(b.const(1, total.dtype))), b.const(inf, total.dtype))
        return b.prim("select", is_finite, total, b.prim("add", least, greatest))

    def _rest(self, node: Node, term: _Term, depth: int) -> Node | None:
        """`node` without what it reads of the earlier folds, which is noted in `term`. A deviation becomes 1."""
        b, args = self.b, node.args
        if not self._reads(node):
            return node
        if not depth or self.var not in node.free:
            return None
        rest = partial(self._rest, term=term, depth=depth - 1)
        if node.op in ("mul", "truediv"):
            for kept, factor in (args, args[::-1])[: 1 + (node.op == "mul")]:
                is_mild = node.op == "truediv" and factor.op == "const" and 1 / _MOST_GROWTH < factor.attr < inf
                if is_mild or (self._reads(factor) and self._is_shared(factor)):
                    term.factors.append((node.op, factor))
                    return rest(kept)
            if node.op == "truediv" and self._reads(args[1]):
                return None
            left, right = map(rest, args)
            return b.remake(node, [left, right]) if left and right else None
        if node.op in ("cast", "tf32", "neg") and args[0].dtype.working is node.dtype.working:
            if (inner := rest(args[0])) is None:
                return None
            # What is rounded must not grow without its factors. A weight is at most 1.
            is_weight = term.maximum and _bound(inner, term.maximum.weight) <= _MOST_GROWTH
            return b.remake(node, [inner]) if node.op == "neg" or _plain(node) is not node or is_weight else None
        if node.op == "select" and not self._reads(args[0]) and not term.maximum and any(map(_is_zero, args[1:])):
            keeps, first = _is_zero(args[2]), len(term.factors)
            if (arm := rest(args[2 - keeps])) is None or term.mask or not term.maximum:
                return None
            term.mask, term.masked = args[0] if keeps else b.prim("not", args[0]), range(first, len(term.factors))
            return b.remake(node, [args[0], *((arm, args[2]) if keeps else (args[1], arm))])
        if node.op in ("exp", "exp2"):
            return None if term.maximum else self._weight(node, term)
        if deviation := self._deviation(node):
            term.deviations.append(deviation)
            return b.const(1, node.dtype)
        return None

    def _weight(self, node: Node, term: _Term) -> Node | None:
        b = self.b
        for fold, score in self._terms.items():
            exponent = _linear(node.args[0], self.var, score) if fold.attr in ("max", "min") else {}
            rate = exponent.pop(score, 0.0)
            if not (rate > 0 if fold.attr == "max" else rate < 0) or not all(map(self._is_shared, exponent)):
                continue
            if fold.dtype.working is not node.dtype.working:
                continue
            extreme = self._fold(fold.attr, score, fold.label or "maximum")
            known = next((each for each in self.maxima if each.fold is extreme), None)
            if known and (known.exponential, known.rate) != (node.op, rate):
                return None
            term.maximum = known or RunningMaximum(b, extreme, node.op, rate)
            self.maxima += [term.maximum] * (not known)
            gap = term.maximum.reference(extreme)
            for shift, times in exponent.items():
                gap = b.prim("add" if times / rate > 0 else "sub", gap, _times(b, shift, abs(times / rate)))
            term.factors.append(("mul", _named(term.maximum.decay(gap), "to_shift")))
            return b.unrounded(term.maximum.weight, node.dtype)
        return None

    def _deviation(self, node: Node) -> tuple[Node, Node] | None:
        """`(x, s)` if `node` is `x - s`, and `s` reads the sum of `x`: an infinite `x` then gives NaN either way."""
        b, parts = self.b, _linear(node, self.var)
        varying = [part for part in parts if not self._is_shared(part)]
        if len(varying) != 1 or len(parts) < 2 or self._reads(varying[0]):
            return None
        value = _times(b, varying[0], parts.pop(varying[0]))
        shift = reduce(partial(b.prim, "add"), (_times(b, part, -times) for part, times in parts.items()))
        sums = (self._terms.get(fold) for fold in self._reads(shift) if fold.attr == "add")
        return (value, shift) if any(each and list(_linear(each, self.var)) == varying for each in sums) else None

    def _moments(self, fold: Node, deviations: list[tuple[Node, Node]]) -> Node:
        """A mean is kept as a first value and an offset from it, so that values far from 0 lose no digits."""
        b, prim, values = self.b, self.b.prim, list(dict.fromkeys(value for value, _ in deviations))
        zero, one = (b.const(number, values[0].dtype) for number in (0, 1))
        names = ["count", "squares", *["origin", "mean"] * len(values)]
        left, right = ([_named(b.state(zero.dtype), name) for name in names] for _ in range(2))
        count = _named(prim("add", left[0], right[0]), "new_count")
        share = _named(prim("truediv", right[0], prim("max", count, one)), "share")
        gaps, means = [], list[Node]()
        for at in range(2, len(names), 2):
            origin = _named(prim("select", prim("eq", left[0], zero), right[at], left[at]), "new_origin")
            gap = prim("add", prim("sub", right[at], origin), prim("sub", right[at + 1], left[at + 1]))
            gaps.append(_named(gap, "gap"))
            means += [origin, prim("mul_add", gap, share, left[at + 1])]
        repair = prim("mul", prim("mul", gaps[0], prim("mul", left[0], share)), gaps[-1])
        self._firings.append((MERGED, fold.origins, fold, repair))
        steps = (count, prim("add", prim("add", left[1], right[1]), repair), *means)
        elements = (one, zero, *(part for value in values for part in (value, zero)))
        parts = b.loop("fold", Loop(self.var, tuple(left), (zero,) * len(names), steps, tuple(right), elements))
        own = [_named(b.state(zero.dtype), name) for name in names]
        levels, batch = self._moments_of(one, None, [(value, None) for value in values])
        of_threads = self._moments_of(own[0], own[1], list(zip(own[2::2], own[3::2])), "row_")
        after = replaced(b, steps, dict(zip((*left, *right), (*own, *batch))))
        self.merges[parts[0].args[0]] = Merge(own, Batch(levels, after), of_threads)
        places = [2 + 2 * values.index(value) for value, _ in deviations]
        x, y = (
            _named(prim("add", prim("sub", parts[at], shift), parts[at + 1]), "to_shift")
            for at, (_, shift) in zip(places, deviations)
        )
        return prim("mul_add", prim("mul", parts[0], x), y, parts[1])

    def _moments_of(
        self, weight: Node, squares: Node | None, means: Sequence[tuple[Node, Node | None]], prefix: str = ""
    ) -> Batch:
        """Of groups of `weight` elements, each with its own sum of `squares` about its `means`."""
        b, prim = self.b, self.b.prim

        def weighted(value: Node) -> Node:
            return value if weight.op == "const" else _named(prim("mul", weight, value), "weighted" * bool(value.label))

        def total(element: Node, name: str) -> Node:
            return self._fold("add", element, prefix + name)

        count = total(weight, "count")
        sums = [
            total(weighted(prim("add", own, rest) if rest else own), "total" if rest else "sum") for own, rest in means
        ]
        # With no elements, all that is finite will do.
        divisor = count if weight.op == "const" else _named(prim("max", count, b.const(1, count.dtype)), "divisor")
        origins = [_named(prim("truediv", each, divisor), f"{prefix or 'batch_'}mean") for each in sums]
        gaps = [prim("sub", own, origin) for (own, _), origin in zip(means, origins)]
        gaps = [_named(prim("add", gap, rest) if rest else gap, "gap") for gap, (_, rest) in zip(gaps, means)]
        if squares:
            squares = total(prim("mul_add", weighted(gaps[0]), gaps[-1], squares), "squares")
        else:
            squares = total(b.make("mul", (gaps[0], gaps[-1]), SUMMED, count.dtype), "squares")
        rests = [total(weighted(gap), "rest") for gap in gaps]
        parts = (part for origin, rest in zip(origins, rests) for part in (origin, prim("truediv", rest, divisor)))
        return Batch([[count, *sums], [squares, *rests]], [count, squares, *parts])


def in_one_pass(
    b: Builder, placement: Placement, roots: Sequence[Node], folds: Sequence[Node], log: Log | None = None
) -> list[Node] | None:
    """`roots` with none of `folds` reading another, if that can be done. `log` is told the repair terms."""
    if not (found := OnePass.of(b, placement, folds)):
        return None
    if log:
        found.report(log)
    return replaced(b, roots, found.merged())


def _named(node: Node, name: str) -> Node:
    node.label = node.label or name
    return node


def _plain(node: Node) -> Node:
    """`node` without the casts that change only its type."""
    while node.op == "cast" and (node.attr == UNROUNDED or (node.args[0].dtype.working is node.dtype)):
        node = node.args[0]
    return node


def _widened(b: Builder, node: Node) -> Node:
    """`node` in its working type. A product stays a product, since schedules look for sums of those."""
    if (node := _plain(node)).op == "mul" and node.dtype.is_half:
        return b.make("mul", tuple(b.unrounded(arg, F32) for arg in node.args), node.attr, F32)
    return b.cast(node, node.dtype.working)


def _times(b: Builder, node: Node, factor: float) -> Node:
    node = _widened(b, node)
    return node if factor == 1 else b.prim("mul", node, b.const(factor, node.dtype))


def _is_zero(node: Node) -> bool:
    return node.op == "const" and node.attr == 0


def _bound(node: Node, weight: Node, depth: int = _DEEPEST_TERM // 2) -> float:
    """On the size of `node`, if it is made of `weight`, bools and constants."""
    if (node := _plain(node)) is weight or node.dtype is BOOL:
        return 1
    if node.op == "const":
        return float(abs(node.attr))
    if not depth or node.op not in ("cast", "select", "mul"):
        return inf
    bounds = [_bound(arg, weight, depth - 1) for arg in node.args[node.op == "select" :]]
    return prod(bounds) if node.op == "mul" else max(bounds)


def _is_product_of_ones(node: Node) -> bool:
    node = _plain(node)
    return all(map(_is_product_of_ones, node.args)) if node.op == "mul" else node.op == "const" and node.attr == 1


def _linear(node: Node, var: Node, atom: Node | None = None, depth: int = _DEEPEST_TERM // 2) -> Linear:
    """`node` as a sum of multiples, by finite constants. Neither `atom` nor what lacks `var` is taken apart."""
    node = _plain(node)
    scales = [each.attr if each.op == "const" and 0 < abs(each.attr) < inf else None for each in node.args]
    parts: list[tuple[Node, float]]
    match node.op if depth and var in node.free and node is not atom else None, node.args, scales:
        case "add" | "sub", (x, y), _:
            parts = [(x, 1), (y, 1 if node.op == "add" else -1)]
        case "neg", (x,), _:
            parts = [(x, -1)]
        case "truediv", (x, _), (_, float(scale)):
            parts = [(x, 1 / scale)]
        case ("mul" | "mul_add", (x, _, *more), (_, float(scale), *_)) | (
            "mul" | "mul_add",
            (_, x, *more),
            (float(scale), *_),
        ):
            parts = [(x, scale), *((each, 1) for each in more)]
        case _:
            return {node: 1.0}
    total: Linear = {}
    for part, factor in parts:
        for each, times in _linear(part, var, atom, depth - 1).items():
            total[each] = total.get(each, 0) + factor * times
    return total
