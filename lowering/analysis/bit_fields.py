"""Finds quantised weights: small fields of a word that become floats. A GPU unpacks one in two instructions."""

from collections.abc import Iterable
from typing import NamedTuple

from ikun.lowering.analysis.ranges import Ranges
from ikun.model.ir.node import Node, cast_target, walk
from ikun.model.ir.scalars import F32

_WIDEST_MASK, _LARGEST_BIAS = 0xFF, 256


class BitField(NamedTuple):
    """`f32(word >> shift & mask) + bias`."""

    word: Node
    shift: Node
    mask: int
    bias: int


def bit_field(ranges: Ranges, node: Node) -> BitField | None:
    if node.dtype is not F32:
        return None
    node, bias = _less_a_whole_number(node)
    if node.op != "cast" or not node.args[0].dtype.is_integer or cast_target(node) is not F32:
        return None
    bits, inner_bias = _less_a_whole_number(node.args[0]) if node.args[0].dtype.lowest else (node.args[0], 0)
    if bits.op == "cast" and bits.dtype.is_integer and bits.dtype.bytes > 1:
        bits = bits.args[0]
    if bits.op != "bit_and" or bits.args[0].op != "shr" or bits.args[1].op != "const" or bits.dtype.bytes > 4:
        return None
    (word, shift), mask = bits.args[0].args, int(bits.args[1].attr)
    shifts = ranges.interval(shift)
    # A field past the word's end would get the copies of its sign.
    is_inside = shifts.low >= 0 and shifts.high + mask.bit_length() <= 8 * word.dtype.bytes
    is_small = 0 < mask <= _WIDEST_MASK and abs(bias + inner_bias) <= _LARGEST_BIAS
    return BitField(word, shift, mask, bias + inner_bias) if is_inside and is_small else None


def parts_of_field(ranges: Ranges, node: Node) -> Iterable[Node]:
    """If `node` is a field: the operations that unpacking it saves."""
    found = bit_field(ranges, node)
    return walk(node.args[:1], lambda part: part is not found.word and part.op != "index") if found else ()


def _less_a_whole_number(node: Node) -> tuple[Node, int]:
    """Bytes are left as they are, since their sums may wrap."""
    if node.op not in ("add", "sub") or (term := node.args[1]).op != "const" or node.dtype.bytes == 1:
        return node, 0
    is_whole = abs(term.attr) <= _LARGEST_BIAS and term.attr == int(term.attr)
    return (node.args[0], int(term.attr) * (1 if node.op == "add" else -1)) if is_whole else (node, 0)
