"""Terms: array IR in the form that is differentiated, where each operation is an array of its own.

A term is a scalar node. Its free `var` nodes are its axes, so broadcasting and transposing take no operation. It is

- a node with no axes;
- a reference: `index` of an array at distinct axes. The array is an input, a table, a state, or a definition, which is
  one operation on terms under a `tabulate` for each of its axes; or
- index arithmetic and logic on terms, which stays written out so that it can be solved.

Nothing here can fail, all axes are regular, and floats narrower than `f32` are held as `f32`. Beside the primitives:

| op | args | attr | value |
| --- | --- | --- | --- |
| read | array, *indices | a number, or None for 0 | the element there, or that number outside the array |
| total | *summed axes, term | a monoid, `argmax`, `argmin` | the fold over those axes |
| dot | *summed axes, a, b | | a matrix product: the sum of `a * b`, where each has axes that the other lacks |
| running | axis, term | is it backwards | the running sum |
| order | key's axis, axis, key | is it descending | where each key was before a stable sort |
| kept | keep's axis, axis, keep | | where each element that is kept was |
| join | axis, *terms | | the term of that number |
| spread | *summed axes, term, *axes, *indices | `Spread` | the fold of the terms whose indices are at those axes |
| hold | term, *axes | | the term, through which no gradient flows |
| size | term | | the term, which is the length of an axis |
| foreign | *terms | `Opaque` | the result of the user's C function |

`convolution` and `recurrence` add theirs.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from ikun.lowering.analysis.ranges import OPPOSITE
from ikun.lowering.autodiff.indices import ARITHMETIC, DIVISIONS, Indices, axes_of, conjuncts, has_axes
from ikun.model.errors import Diagnostic
from ikun.model.ir.builder import Builder
from ikun.model.ir.monoids import neutral_value
from ikun.model.ir.node import COMPARISONS, Node, nest, subscripts
from ikun.model.ir.primitives import fold
from ikun.model.ir.scalars import BOOL, F32, I64, Number, Scalar

Axes = tuple[Node, ...]
TF32 = "tf32"
_ON_INDICES = ARITHMETIC | DIVISIONS | COMPARISONS | {"min", "max", "abs", "select"}
_LARGEST_WRITTEN_OUT = 160  # nodes
_HINTS = {
    "add": "total", "sub": "difference", "mul": "product", "truediv": "ratio", "select": "chosen", "dot": "product",
    "read": "view", "cast": "rounded", "conv": "convolved", "running": "running_sum", "order": "order", "kept": "kept",
    "join": "stacked", "final": "last", "after": "states", "exp": "exps", "pow": "power", "eq": "equal", "neg": "minus",
    "ne": "differs", "lt": "below", "le": "at_most", "gt": "above", "ge": "at_least", "max": "greater", "min": "lesser",
    "sqrt": "root", "rsqrt": "inverse_root", "log": "logs", "abs": "magnitude", "isnan": "missing", "sign": "signs",
}  # fmt: skip
_FOLD_HINTS = {"add": "sums", "max": "greatest", "min": "least", "mul": "products"}


class Spread(NamedTuple):
    monoid: str
    rank: int
    inside: bool  # every index is in range. If not, those out of range are dropped


class Opaque(NamedTuple):
    """Of a foreign call or a while loop: a gradient can go round it, but not through."""

    refusal: Diagnostic
    can_repeat: bool  # no Choice guards it, so it is safe to compute for whole arrays


class Array(NamedTuple):
    """A term, with the axes that make it an array. It may have those of enclosing loops too, and lack any of these."""

    axes: Axes
    term: Node


def wide(scalar: Scalar) -> Scalar:
    return F32 if scalar.is_float and scalar.bytes < 4 else scalar


def array_of(term: Node) -> tuple[Node, list[Node]]:
    """The array that a reference reads, and its axes. Any other term is its own array."""
    return subscripts(term) if term.op == "index" else (term, [])


def body_of(term: Node) -> Node:
    """The operation that defines a term, in the definition's own axes."""
    return nest(array_of(term)[0])[1]


def is_number(term: Node, number: Number) -> bool:
    return term.op == "const" and term.attr == number


def _is_masked(body: Node) -> bool:
    return body.op == "select" and is_number(body.args[2], 0)


class Terms:
    """Builds terms. An operation on the same arrays is one definition, whatever its axes are called."""

    def __init__(self, b: Builder) -> None:
        self.b, self.indices = b, Indices(b)
        self.inside = set[Node]()
        """The reads that the forward graph has checked to be in range."""
        self.first_wins = set[Node]()
        """The extremes whose gradient goes to the first of equal elements, and is not shared among them."""
        self.results: dict[Node, Node] = {}
        """For an array that a loop keeps, the term that reads it from there, over the array's formals."""
        self.hints: dict[Node, str] = {}
        self._weights: dict[Node, int] = {}

    def number(self, value: Number, dtype: Scalar) -> Node:
        if dtype is F32:
            value = fold("cast", [(value, F32)], F32)
        return self.b.const(value, dtype)

    def hint(self, array: Node) -> str:
        """What to call an array."""
        body = nest(array)[1]
        usual = _FOLD_HINTS.get(body.attr, "folded") if body.op == "total" else _HINTS.get(body.op, f"{body.op}_value")
        return array.label or self.hints.get(array) or usual

    def outermost(self, extent: Node) -> Node:
        """A new axis, which arrays that have no other order put first."""
        return self.b.var(extent, -self.b.var(extent).level)

    def fresh(self, axes: Iterable[Node]) -> dict[Node, Node]:
        return {axis: self.b.var(axis.extent) for axis in axes}

    def formals(self, array: Node) -> Axes:
        """The axes in which an array's definition and its gradient are written."""
        if array.op == "tabulate":
            return tuple(nest(array)[0])
        return tuple(self.b.var(extent, level) for level, extent in enumerate(array.shape, 1))

    def define(
        self, op: str, args: Sequence[Node], dtype: Scalar, attr: Any = None, summed: Sequence[Node] = (),
        order: Sequence[Node] | None = None,
    ) -> Node:  # fmt: skip
        """A reference to that operation. Its axes are in the order of an operand that has them all, or by level."""
        b = self.b
        if order is None:
            free = {var for arg in args for var in arg.free if var.op == "var"}.difference(summed)
            whole = next((arg for arg in args if arg.op == "index" and arg.free >= free), None)
            order = [axis for axis in axes_of(whole) if axis in free] if whole else axes_of(*args)
            order = [axis for axis in order if axis not in summed]
        names = {axis: b.var(axis.extent, level) for level, axis in enumerate([*order, *summed], 1)}
        moved = {axis: name for axis, name in names.items() if axis is not name}
        own = (*(names[axis] for axis in summed), *(self._renamed(arg, moved) for arg in args))
        body = b.make(op, own, attr, dtype, len(summed))
        return b.index(b.tabulate([names[axis] for axis in order], body), *order)

    def _renamed(self, term: Node, names: Mapping[Node, Node]) -> Node:
        if term.free.isdisjoint(names):
            return term
        return names[term] if term.op == "var" else self.b.remake(term, [self._renamed(a, names) for a in term.args])

    def opened(self, term: Node) -> tuple[list[Node], list[Node]]:
        """The summed axes and the arguments of a term's definition, in the term's own axes."""
        array, axes = array_of(term)
        formals, body = nest(array)
        summed = self.fresh(body.args[: body.bound])
        names = dict(zip(formals, axes)) | summed
        return list(summed.values()), [self._renamed(arg, names) for arg in body.args[body.bound :]]

    def at(self, term: Node, places: Mapping[Node, Node]) -> Node:
        """`term` with those axes replaced, all at once, by other axes or by indices."""
        if term.free.isdisjoint(places):
            return term
        if term.op == "var":
            return places[term]
        if term.op != "index":
            return self.apply(term.op, *(self.at(arg, places) for arg in term.args))
        array, axes = subscripts(term)
        return self.read(array, [places.get(axis, axis) for axis in axes])

    def checked_at(self, term: Node, places: Mapping[Node, Node]) -> Node:
        """As `at`, for places that are known to be in range."""
        result = self.at(term, places)
        if body_of(result).op == "read" and body_of(result).args[0] is array_of(term)[0]:
            self.inside.add(array_of(result)[0])
        return result

    def read(self, array: Node, indices: Sequence[Node]) -> Node:
        is_plain = all(index.op == "var" and index.extent is extent for index, extent in zip(indices, array.shape))
        if is_plain and len(set(indices)) == len(indices):
            return self.b.index(array, *indices)
        formals, body = nest(array)
        if body.op == "join":
            places = dict(zip(formals, indices))
            if (which := places[body.args[0]]).op == "const" and 0 <= which.attr < len(body.args) - 1:
                return self.at(body.args[1 + which.attr], places)
        each = [axes_of(index) for index in indices]
        is_slice = all(len(axes) <= 1 for axes in each) and len(set().union(*each)) == sum(map(len, each))
        order = [axes[0] for axes in each if axes] if is_slice else axes_of(*indices, by_level=True)
        return self.define("read", (array, *indices), array.dtype, order=order)

    def apply(self, op: str, *args: Node, attr: Any = None) -> Node:
        """Any primitive but a cast."""
        dtype = BOOL if op in COMPARISONS or op == "isnan" else args[-1].dtype
        if all(arg.op == "const" for arg in args):
            return self.b.const(fold(op, [(arg.attr, arg.dtype) for arg in args], dtype), dtype)
        if op == "select" and args[0].op == "const":
            return args[1] if args[0].attr else args[2]
        if op in ("and", "or", "not"):
            result = self._logic(op, *args)
        elif args[-1].dtype is I64 and op in _ON_INDICES and (op != "select" or args[0].free):
            result = self.indices.apply(op, *args)
        else:
            return self.define(op, args, dtype, attr)
        return self.define(op, args, dtype) if self._weight(result) > _LARGEST_WRITTEN_OUT else result

    def _weight(self, term: Node) -> int:
        if term.op in ("var", "index") or not has_axes(term):
            return 1
        if term not in self._weights:
            self._weights[term] = 1 + sum(map(self._weight, term.args))
        return self._weights[term]

    def _logic(self, op: str, first: Node, second: Node | None = None) -> Node:
        b = self.b
        if second is None:
            if first.op in OPPOSITE and first.args[0].dtype is I64:
                return b.prim(OPPOSITE[first.op], *first.args)
            return first.args[0] if first.op == "not" else b.prim("not", first)
        decisive = b.const(op == "or", BOOL)
        parts = dict.fromkeys([*conjuncts(first), *conjuncts(second)] if op == "and" else [first, second])
        if decisive in parts:
            return decisive
        kept = [part for part in parts if part.op != "const"]
        return reduce(lambda left, right: b.prim(op, left, right), kept) if kept else b.const(op == "and", BOOL)

    def all(self, conditions: Iterable[Node]) -> Node:
        return reduce(lambda left, right: self.apply("and", left, right), conditions, self.b.true)

    def in_range(self, indices: Sequence[Node], shape: Sequence[Node]) -> list[Node]:
        """The tests for that, less those which always hold."""
        tests = [(self.apply("le", self.b.zero, at), self.apply("lt", at, n)) for at, n in zip(indices, shape)]
        return [test for pair in tests for test in pair if test is not self.b.true]

    def beyond_range(self, conditions: Iterable[Node], array: Node, indices: Sequence[Node]) -> list[Node]:
        """Those that do not follow from a read being in range. One on sizes stays, as it may guard a slice."""
        tests = self.in_range(indices, array.shape)
        return [cond for cond in conditions if not (cond.free and (cond in tests or self.indices.decide(cond, tests)))]

    def select(self, cond: Node, then: Node, otherwise: Node) -> Node:
        if then is otherwise:
            return then
        if then.dtype is BOOL and (otherwise is self.b.false or then is self.b.true):
            return self.apply("and", cond, then) if otherwise is self.b.false else self.apply("or", cond, otherwise)
        if otherwise.op == "const" and body_of(then).op == "read" and body_of(then).attr is None:
            array, *indices = args = self.opened(then)[1]
            others = self.beyond_range(conjuncts(cond), array, indices)
            if repr(otherwise.attr) in ("0", "0.0"):
                cond = self.all(others)
            elif not others and set(self.in_range(indices, array.shape)) <= set(conjuncts(cond)):
                return self.define("read", args, then.dtype, otherwise.attr, order=axes_of(then))
        return self.apply("select", cond, then, otherwise)

    def masked(self, conditions: Sequence[Node], term: Node, fill: Number = 0) -> Node:
        """`term` where all hold. A condition with no axes is tested first, as it spares the work of the whole term."""
        for varies in (True, False):
            cond = self.all(each for each in conditions if has_axes(each) is varies)
            term = term if cond is self.b.true else self.select(cond, term, self.number(fill, term.dtype))
        return term

    def cast(self, term: Node, dtype: Scalar) -> Node:
        if term.op == "const":
            return self.b.const(fold("cast", [(term.attr, term.dtype)], dtype), dtype)
        if term.dtype is dtype:
            return term
        if wide(dtype) is not dtype and body_of(term).op == "cast" and body_of(term).args[0].dtype is dtype:
            return self.opened(term)[1][0]
        return self.define("cast", (term,), dtype)

    def precision(self, term: Node) -> Scalar | str | None:
        """The type of matrix units' operands that holds the term exactly, if one is known to."""
        body = body_of(term)
        while body.op == "hold" or (body.op == "read" and not body.attr) or _is_masked(body):
            body = body_of(body.args[body.op == "select"])
        if body.op == "cast" and body.dtype is F32 and body.args[0].dtype.is_half:
            return body.args[0].dtype
        return TF32 if body.op == "tf32" else None

    def rounded(self, term: Node, precision: Scalar | str | None) -> Node:
        if precision is None or self.precision(term) is precision:
            return term
        return self.cast(self.cast(term, precision), F32) if isinstance(precision, Scalar) else self.apply(TF32, term)

    def count(self, axes: Iterable[Node]) -> Node:
        return reduce(lambda total, axis: self.apply("mul", total, axis.extent), axes, self.b.one)

    def total(
        self, monoid: str, axes: Sequence[Node], term: Node, operand: Callable[[Node], Node] | None = None
    ) -> Node:
        """`operand` is applied to both sides, if this turns out to be a matrix product."""
        present = [axis for axis in axes if axis in term.free]
        axes = [axis for axis in axes if axis in present or axis.extent is not self.b.one]
        if not axes:
            return self.b.zero if monoid.startswith("arg") else term
        if is_number(term, neutral_value(monoid, term.dtype)) and not monoid.startswith("arg"):
            return term
        if monoid != "add":
            return self.define("total", (term,), I64 if monoid.startswith("arg") else term.dtype, monoid, axes)
        if len(present) < len(axes) and not term.dtype.is_float:
            copies = self.cast(self.count(axis for axis in axes if axis not in present), term.dtype)
            return self.apply("mul", self.total(monoid, present, term), copies)
        if body_of(term).op == "mul" and term.op == "index":
            first, second = self.opened(term)[1]
            own = [set(axes_of(one)).difference(other.free, axes) for one, other in ((first, second), (second, first))]
            if all(own) and first.free >= set(axes) <= second.free:
                order = [axis for axis in axes_of(term, by_level=True) if axis not in axes]
                sides = [operand(first), operand(second)] if operand else [first, second]
                return self.define("dot", sides, term.dtype, None, axes, order)
        return self.define("total", (term,), term.dtype, monoid, axes)

    def along(self, op: str, axis: Node, term: Node, attr: Any = None, length: Node | None = None) -> tuple[Node, Node]:
        """An `order` or a `kept`, and the new axis that takes the place of `axis`."""
        new = self.b.var(length or axis.extent)
        order = [*(other for other in axes_of(term) if other is not axis), new]
        return self.define(op, (new, term), I64, attr, [axis], order), new

    def size(self, term: Node) -> Node:
        """A term with no axes, as the length of one."""

        def is_known(node: Node) -> bool:
            is_arithmetic = node.op in ARITHMETIC | DIVISIONS | {"min", "max"}
            return node.op in ("size", "const") or (is_arithmetic and all(map(is_known, node.args)))

        return term if is_known(term) else self.b.make("size", (term,), None, I64)

    def view(self, axes: Sequence[Node], term: Node) -> Node:
        """The array that has just those axes, for an operation that takes it whole."""
        return self.b.tabulate(axes, term)
