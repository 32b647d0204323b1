"""Folds a run of elements with an accumulator for each lane."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from ikun.lowering.kernel.builder import Operand, scalar_of
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.folding import Folds, Values
from ikun.model.ir.node import MONOIDS, Node
from ikun.model.ir.scalars import F32, F64, I32, I64

if TYPE_CHECKING:
    from ikun.lowering.schedule.cpu.task import Task

Element = Callable[[Sequence[Node]], Values]

_CHUNK = 4096  # a float sum starts again after so many elements, so that no addend is lost in a large total
_LANES = 32
_TILES = range(1, 1 << 20)


def fold_run(
    code: Task,
    folds: Folds,
    start: Operand,
    stop: Operand,
    element: Element | None = None,
    also: Sequence[Node] = (),
    known: Collection[Node] = (),
) -> Values:
    """The fold of the elements from `start` to `stop`.

    `element` gives an element from what stands for the folds' own and for `also`. It may do more in that round, and
    define the nodes in `known`.
    """
    element = element or (lambda roots: code.element(folds, roots))
    roots, total = [*folds.elements, *also], folds.variables()
    each = partial(code.each, folds.var, roots=roots, known=known)
    with code.hoisted(folds.var, roots):
        if not folds.commutative:
            with code.k.loop("j", start, stop, unroll=code.unrolling(folds.nodes)) as at, code.scope({folds.var: at}):
                folds.accumulate(total, element(roots))
        elif all(node.attr in MONOIDS for node in folds.nodes):
            _in_vectors(code, folds, total, start, stop, each, element)
        else:
            _in_arrays(code, folds, total, start, stop, each, element)
    return folds.load(total)


def _in_vectors(
    code: Task, folds: Folds, total: Values, start: Operand, stop: Operand, each: Callable[..., None], element: Element
) -> None:
    """For the built-in monoids, whose lanes the compiler can keep in registers."""
    k, monoids = code.k, [str(node.attr) for node in folds.nodes]
    floats = [part.dtype.is_float for part in folds.parts]
    keyed = [is_float and monoid in ("min", "max") for is_float, monoid in zip(floats, monoids)]
    is_long = (k.number(stop) or _CHUNK + 1) > _CHUNK
    chunk = code.job.wish("tiled", _TILES) or (_CHUNK if is_long and (True, "add") in zip(floats, monoids) else None)

    def encoded(values: Values) -> Values:
        return [_key(code, value, monoid) if key else value for value, monoid, key in zip(values, monoids, keyed)]

    def accumulate(_: Value, nodes: Sequence[Node]) -> None:
        for variable, monoid, value in zip(own, monoids, encoded(element(nodes))):
            k.store(variable, None, k.prim(monoid, k.load(variable), value))

    with code.tiles(start, stop, chunk) as (first, last):
        if any(keyed):
            k.comment("Floats are compared as integer keys in the same order, with NaN beyond all: that vectorises.")
        names = [f"{part.name}_key" if key else f"{part.name}_part" for part, key in zip(folds.parts, keyed)]
        own = list(map(k.variable, encoded(folds.neutral()), names)) if chunk or any(keyed) else total
        reorders = any(is_float and not key for is_float, key in zip(floats, keyed))
        each(first, last, body=accumulate, hint=code.hint("simd" if reorders else None))
        if own is not total:
            found = [_unkeyed(code, value) if key else value for value, key in zip(map(k.load, own), keyed)]
            folds.accumulate(total, found) if chunk else folds.store(total, None, found)


def _flipped(code: Task, bits: Value) -> Value:
    """With the digits of negative numbers inverted. This is its own inverse."""
    k, dtype = code.k, scalar_of(bits)
    sign = k.prim("shr", bits, k.const(dtype.bits - 1, dtype))
    return k.prim("bit_xor", bits, k.prim("bit_and", sign, k.const(dtype.highest, dtype)))


def _key(code: Task, value: Value, monoid: str) -> Value:
    k, dtype = code.k, I64 if value.type is F64 else I32
    if k.number(value) in (inf, -inf):
        infinity = 0x7FF << 52 if dtype is I64 else 0xFF << 23
        return k.const(infinity if k.number(value) == inf else ~infinity, dtype)
    beyond = k.const(dtype.highest if monoid == "max" else dtype.lowest, dtype)
    return k.prim("select", k.prim("isnan", value), beyond, _flipped(code, k.make("bitcast", dtype, value)))


def _unkeyed(code: Task, key: Value) -> Value:
    return code.k.make("bitcast", F64 if key.type is I64 else F32, _flipped(code, key))


def _in_arrays(
    code: Task, folds: Folds, total: Values, start: Operand, stop: Operand, each: Callable[..., None], element: Element
) -> None:
    """For folds that carry a position, which compilers do not vectorise by themselves."""
    k, width = code.k, code.job.wish("tiled", range(1, 1025)) or _LANES
    lanes = folds.locals(width, "{}_of_lane")
    with k.loop("v", 0, width) as lane:
        folds.store(lanes, lane, folds.neutral())

    def accumulate(lane: Value, nodes: Sequence[Node]) -> None:
        folds.accumulate(lanes, element(nodes), lane)

    with k.loop("j", start, stop, width) as first, code.scope():
        count = k.prim("min", k.prim("sub", stop, first), width, name="count")
        each(0, count, body=accumulate, name="v", base=first, hint=code.hint())
    with k.loop("v", 0, k.prim("min", k.prim("sub", stop, start), width), unroll="scalar") as lane:
        folds.accumulate(total, folds.load(lanes, lane), in_order=False)
