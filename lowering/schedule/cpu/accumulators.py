"""Folds a run of elements in a loop that vectorises, so that each lane has an accumulator of its own."""

from collections.abc import Callable, Collection, Sequence
from math import inf

from ikun.lowering.kernel.builder import KernelBuilder, Operand, scalar_of
from ikun.lowering.kernel.ir import SMALL, Value
from ikun.lowering.schedule.analysis.flat_rows import in_rows
from ikun.lowering.schedule.codegen.monoids import Folds, Part, Values
from ikun.lowering.schedule.cpu.vector_loops import VectorLoops
from ikun.model.ir.node import MONOIDS, Node
from ikun.model.ir.scalars import BOOL, F32, F64, I32, I64, U8

Element = Callable[[Sequence[Node]], Values]

# A float sum starts again after a chunk, so that no addend is lost in a large total. An argmax keeps a chunk's keys.
_CHUNK = 4096
_ON_BITS = {"and": "bit_and", "or": "bit_or"}  # `||` and `&&` are branches


def fold_run(
    code: VectorLoops,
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
    k, roots, total = code.k, [*folds.elements, *also], folds.variables()
    element = element or (lambda nodes: code.element(folds, nodes))
    if not folds.commutative:
        with code.hoisted(folds.var, roots):
            code.scan_run(folds, total, start, stop, element=lambda: element(roots))
        return folds.load(total)
    # Where each node's value is among the parts: an argmax is followed by its position.
    monoids = [str(node.attr) for node in folds.nodes]
    places = [at + sum(monoid not in MONOIDS for monoid in monoids[:at]) for at in range(len(monoids))]
    sums = [
        monoid for monoid, at in zip(monoids, places) if folds.parts[at].dtype.is_float and monoid in ("add", "mul")
    ]
    finds_places = sum(monoid not in MONOIDS for monoid in monoids)
    longest = max(_CHUNK >> (finds_places // 2).bit_length(), 1)  # the keys of many must still fit the stack
    is_long = (k.number(stop) or inf) > longest
    chunked = is_long and ("add" in sums or finds_places)
    chunk = code.job.hint("tiled", range(1, longest + 1)) or (longest if chunked else None)
    with code.hoisted(folds.var, roots), code.tiles(start, stop, chunk) as (first, last):
        neutral, room = folds.neutral(), chunk or int(k.number(stop) or 0)
        running = [
            _Running(k, monoid, folds.parts[at], neutral[at], room, None if chunk or finds_places else total[at])
            for monoid, at in zip(monoids, places)
        ]
        if any(each.is_keyed for each in running):
            k.comment("Floats are compared as integer keys in the same order, with NaN beyond all: that vectorises.")

        def accumulate(counter: Value, nodes: Sequence[Node]) -> None:
            flat = k.add(k.mul(row, code.length(column)), counter) if rows else counter
            with code.scope({folds.var: flat} if rows else {}):
                values = element(nodes)
            for each, at in zip(running, places):
                each.add(values[at], k.prim("sub", flat, first))

        pragma = code.pragma("simd" if sums else None)
        if rows := not known and in_rows(code.host, folds.var, roots):
            row_var, column, in_row = rows
            with code.by_rows(first, last, column) as (row, left, right), code.scope({row_var: row}):
                code.each(column, left, right, in_row, accumulate, varying=[folds.var], pragma=pragma)
        else:
            code.each(folds.var, first, last, roots, accumulate, known=known, pragma=pragma)
        found = [value for each in running for value in each.result(first, last)]
        if chunk or finds_places:
            folds.accumulate(total, [k.cast(value, part.dtype) for value, part in zip(found, folds.parts)])
        else:
            for each, variable, value in zip(running, total, found):
                if each.is_apart:
                    k.store(variable, None, value)
    return folds.load(total)


class _Running:
    """One fold over a chunk, as a built-in monoid on a variable: compilers vectorise no other kind."""

    def __init__(
        self, k: KernelBuilder, monoid: str, part: Part, neutral: Value, room: int, total: Value | None
    ) -> None:
        """`total` is a variable to use, if it will do."""
        self._k, self._dtype, self._monoid = k, part.dtype, _ON_BITS.get(monoid, monoid.removeprefix("arg"))
        self._finds_place = monoid not in MONOIDS
        self.is_keyed = part.dtype.is_float and self._monoid in ("min", "max")
        start, name = self._encoded(neutral), f"{part.name}_{'key' if self.is_keyed else 'part'}"
        self._variable = total if total and scalar_of(start) is part.dtype else k.variable(start, name)
        self.is_apart = self._variable is not total
        self._keys = k.local(scalar_of(start), max(room, 1), f"{name}s") if self._finds_place else None

    def add(self, value: Value, slot: Value) -> None:
        k, key = self._k, self._encoded(value)
        k.store(self._variable, None, k.prim(self._monoid, k.load(self._variable), key))
        if self._keys:
            k.store(self._keys, slot, key)

    def result(self, first: Operand, last: Operand) -> Values:
        k = self._k
        key = k.load(self._variable)
        value = k.make("bitcast", self._dtype, self._flipped(key)) if self.is_keyed else key
        if not self._keys:
            return [value]
        place, none = k.variable(k.const(_CHUNK), "first_best"), k.const(_CHUNK)
        with k.loop("at", 0, k.cast(k.prim("sub", last, first), SMALL)) as at:
            found = k.prim("select", k.prim("eq", k.load(self._keys, at), key), at, none)
            k.store(place, None, k.prim("min", k.load(place), found))
        return [value, k.add(first, k.load(place))]

    def _encoded(self, value: Value) -> Value:
        k, dtype = self._k, I64 if value.type is F64 else I32
        if not self.is_keyed:
            return k.cast(value, U8) if value.type is BOOL else value
        if k.number(value) in (inf, -inf):
            infinity = 0x7FF << 52 if dtype is I64 else 0xFF << 23
            return k.const(infinity if k.number(value) == inf else ~infinity, dtype)
        # To an argmax the two zeros are equal, and this makes them one.
        same = k.prim("add", value, k.const(0, F64 if dtype is I64 else F32)) if self._finds_place else value
        beyond = k.const(dtype.highest if self._monoid == "max" else dtype.lowest, dtype)
        key = self._flipped(k.make("bitcast", dtype, same))
        return k.prim("select", k.prim("isnan", value), beyond, key, name="key")

    def _flipped(self, bits: Value) -> Value:
        """With the digits of negative numbers inverted. This is its own inverse."""
        k, dtype = self._k, scalar_of(bits)
        sign = k.prim("shr", bits, k.const(dtype.bits - 1, dtype))
        return k.prim("bit_xor", bits, k.prim("bit_and", sign, k.const(dtype.highest, dtype)))
