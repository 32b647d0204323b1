"""A sort's keys as unsigned integers, in the order that it wants. Every sorting schedule compares these."""

from ikun.lowering.analysis.forms import is_rounded
from ikun.lowering.kernel.builder import KernelBuilder, Operand
from ikun.lowering.kernel.ir import SMALL, Value
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import SCALARS, U32, U64

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
MOST_SELECTED = 64
"""Up to so many of the first are kept in a list as the row goes by, and the row is not sorted."""


class SortKeys:
    def __init__(self, k: KernelBuilder, sort: Node) -> None:
        key = sort.args[2]
        self._k, self._descending = k, sort.attr.descending
        self.stored = key.dtype if is_rounded(key) else key.dtype.working
        """The narrowest type that holds the values. Its bits are those that a radix sort goes through."""
        self.word = U64 if self.stored.bits == 64 else U32
        self.last = k.const(self.word.highest, self.word)

    def of(self, value: Value) -> Value:
        key = self._k.call("sort_key", [value], ["value"], lambda own: [self._ordered(own[0])])[0]
        key.name = "key"
        return key

    def digit(self, value: Value, shift: Operand) -> Value:
        k = self._k
        shifted = k.prim("shr", self.of(value), k.cast(k.add(shift), self.word))
        digit = k.cast(k.prim("bit_and", shifted, k.const(DIGITS - 1, self.word)), SMALL)
        digit.name = "digit"
        return digit

    def _ordered(self, value: Value) -> Value:
        k, word, stored = self._k, self.word, self.stored
        unsigned, top = SCALARS[f"u{stored.bits}"], 1 << stored.bits - 1
        sign, ones = k.const(top, word), k.const(unsigned.highest, word)
        bits = k.make("bitcast", unsigned, k.cast(value, stored)) if stored.is_float else k.cast(value, unsigned)
        bits = k.cast(bits, word)
        if not stored.is_float:
            flips = (top if stored.family == "signed" else 0) ^ (unsigned.highest if self._descending else 0)
            return k.prim("bit_xor", bits, k.const(flips, word)) if flips else bits
        # On the bits, since Metal takes subnormals for 0. The two zeros come out equal, and so do all NaN.
        bits.name, magnitude = "bits", k.prim("bit_and", bits, k.const(top - 1, word), name="magnitude")
        away = [k.prim(op, sign, magnitude) for op in ("sub", "add")]
        key = k.prim("select", k.prim("ge", bits, sign), *(away[::-1] if self._descending else away))
        return k.prim("select", k.prim("isnan", value), k.const(0, word) if self._descending else ones, key)


def comes_before(k: KernelBuilder, first: tuple[Value, Value], second: tuple[Value, Value]) -> Value:
    """Compares two pairs of a key and a position."""
    is_earlier = k.prim("lt", first[1], second[1])
    return k.prim("select", is_earlier, k.prim("le", first[0], second[0]), k.prim("lt", first[0], second[0]))
