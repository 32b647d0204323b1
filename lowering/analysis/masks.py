"""Finds the masks in a term, and bounds them over a tile: whether they hold anywhere in it, and whether everywhere."""

from collections.abc import Mapping
from functools import partial, reduce
from math import inf
from typing import NamedTuple

from ikun.lowering.analysis.placement import Placement
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import BOOL

_DEEPEST = 12


class Mask(NamedTuple):
    """A term counts only where `condition` is `keeps`."""

    condition: Node
    keeps: bool


class Bounds(NamedTuple):
    """Of a bool: `low` if it surely holds, and `high` if it may."""

    low: Node
    high: Node


def masks_of(term: Node, nothing: float) -> list[Mask]:
    """Those outside which `term` is exactly `nothing`, which is 0 or an infinity."""
    masks = []
    for _ in range(_DEEPEST):
        is_nothing = [arg.op == "const" and arg.attr == nothing for arg in term.args]
        scales = [arg.op == "const" and 0 < arg.attr < inf for arg in term.args]
        if term.op in ("select", "if") and any(is_nothing[1:]):
            masks.append(Mask(term.args[0], is_nothing[2]))
            term = term.args[1 if is_nothing[2] else 2]
        elif term.op == "cast" and term.dtype.is_float and not term.dtype.is_fp8:
            term = term.args[0]
        elif term.op in ("mul", "truediv") and (scales[1] or (scales[0] and term.op == "mul")):
            term = term.args[0 if scales[1] else 1]
        else:
            break
    return masks


class TileBounds:
    """Interval arithmetic, as nodes, for variables that run between the given ends."""

    def __init__(self, b: Builder, placement: Placement, ends: Mapping[Node, Bounds]) -> None:
        self.b, self._placement, self._ends = b, placement, ends
        self._ordered: list[Node] = []  # these fail only where a sum wraps round within the tile

    def kept(self, masks: list[Mask]) -> Bounds:
        """Of all of `masks` together."""
        b, each = (
            self.b,
            (self.of(mask.condition) if mask.keeps else self._not(self.of(mask.condition)) for mask in masks),
        )
        low, high = reduce(self._and, each, Bounds(b.true, b.true))
        is_sound = reduce(partial(self._join, "and"), self._ordered, b.true)
        return Bounds(self._join("and", low, is_sound), self._join("or", high, self._negated(is_sound)))

    def of(self, condition: Node, depth: int = _DEEPEST) -> Bounds:
        b, op = self.b, condition.op
        unknown = Bounds(b.false, b.true)
        if not depth or not self._placement.safe(condition):
            return unknown
        if condition.free.isdisjoint(self._ends):
            return Bounds(condition, condition)
        if op in ("and", "or", "not", "if", "select") and all(arg.dtype is BOOL for arg in condition.args):
            first, *rest = (self.of(arg, depth - 1) for arg in condition.args)
            if op in ("if", "select"):
                return self._or(self._and(first, rest[0]), self._and(self._not(first), rest[1]))
            return self._not(first) if op == "not" else (self._and if op == "and" else self._or)(first, rest[0])
        if op not in ("lt", "le", "gt", "ge", "eq", "ne"):
            return unknown
        x, y = (self._integer(arg, depth - 1) for arg in condition.args[:: -1 if op in ("gt", "ge") else 1])
        if not (x and y):
            return unknown

        def below(op: str, x: Bounds, y: Bounds) -> Bounds:
            return Bounds(b.prim(op, x.high, y.low), b.prim(op, x.low, y.high))

        if op in ("eq", "ne"):
            equal = self._and(below("le", x, y), below("le", y, x))
            return equal if op == "eq" else self._not(equal)
        return below("lt" if op in ("lt", "gt") else "le", x, y)

    def _integer(self, node: Node, depth: int) -> Bounds | None:
        b, ranges = self.b, self._placement.ranges
        if not depth or not node.dtype.is_integer:
            return None
        if node in self._ends or node.free.isdisjoint(self._ends):
            return self._ends.get(node, Bounds(node, node))
        args = [bounds for arg in node.args if not arg.shape and (bounds := self._integer(arg, depth - 1))]
        if node.bound or len(args) < len(node.args):
            return None
        (x, y), is_exact = (args[0], args[-1]), ranges.interval(node).exact
        is_by_size = y.low is y.high and ranges.interval(y.low).low >= 0

        def each(first: Bounds, *others: Bounds) -> Bounds:
            return Bounds(*(b.remake(node, ends) for ends in zip(first, *others)))

        if node.op in ("add", "sub") and (is_exact or node.dtype.bytes == 8):
            found = each(x, y if node.op == "add" else Bounds(y.high, y.low))
            self._ordered += [b.prim("le", *found)] * (not is_exact)
            return found
        if not is_exact:
            return None
        if node.op in ("min", "max", "cast") or (node.op in ("mul", "quotient", "floordiv", "shr") and is_by_size):
            return each(*args)
        if node.op == "neg":
            return each(Bounds(x.high, x.low))
        if node.op == "abs":
            low, high = (b.prim("max", p, b.prim("neg", q)) for p, q in (x, x[::-1]))
            return Bounds(b.prim("max", low, b.const(0, node.dtype)), high)
        if node.op == "remainder" and is_by_size:
            is_one_run = b.prim("eq", *(b.prim("quotient", end, y.low) for end in x))
            whole = b.const(0, node.dtype), b.prim("sub", y.low, b.const(1, node.dtype))
            return Bounds(*(b.prim("select", is_one_run, *ends) for ends in zip(each(x, y), whole)))
        return None

    def _join(self, op: str, x: Node, y: Node) -> Node:
        for known, other in ((x, y), (y, x)):
            if known.op == "const":
                return other if known.attr == (op == "and") else known
        return self.b.prim(op, x, y)

    def _negated(self, x: Node) -> Node:
        return self.b.const(not x.attr, BOOL) if x.op == "const" else self.b.prim("not", x)

    def _and(self, x: Bounds, y: Bounds) -> Bounds:
        return Bounds(*map(partial(self._join, "and"), x, y))

    def _or(self, x: Bounds, y: Bounds) -> Bounds:
        return Bounds(*map(partial(self._join, "or"), x, y))

    def _not(self, x: Bounds) -> Bounds:
        return Bounds(self._negated(x.high), self._negated(x.low))
