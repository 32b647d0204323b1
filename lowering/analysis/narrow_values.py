"""Which narrow types hold a value exactly, and so which matrix unit may multiply it."""

from collections.abc import Sequence
from typing import NamedTuple

from ikun.lowering.analysis.forms import is_rounded
from ikun.lowering.analysis.ranges import Ranges
from ikun.lowering.kernel.matrix_units import PLAIN, SIMDGROUP, MatrixUnit, unit_for
from ikun.lowering.target import Target
from ikun.model.ir.node import OPERAND, UNROUNDED, Node, bottom_up, nest, subscripts
from ikun.model.ir.scalars import BF16, F16, F32, I8, U8, Scalar

TF32 = F32
"""Among the types here, `f32` stands for the values that `tf32` gives."""

_SHORTEST_SUM = 8

_FLOATS = (F16, BF16, TF32)
_WHOLE_NUMBERS = {I8: (-128, 127), U8: (0, 255), F16: (-2048, 2048), BF16: (-256, 256), TF32: (-2048, 2048)}


class Factor(NamedTuple):
    """An operand of a matrix unit, and the type that it is staged in."""

    value: Node
    dtype: Scalar

    def before_rounding(self, stored_as: Scalar) -> Node:
        """`value` without a last rounding that storing it in that type does anyway."""
        value = self.value
        is_last = value.op == "cast" and value.dtype is stored_as and value.args[0].dtype.working is stored_as.working
        return value.args[0] if is_last else value


class Narrowed(NamedTuple):
    unit: MatrixUnit
    left: Factor
    right: Factor


def narrowed(target: Target, ranges: Ranges, products: Sequence[Node]) -> list[Narrowed] | None:
    """Those terms of sums as work for matrix units of one shape, if that loses nothing."""
    if any(term.op != "mul" or term.dtype.working.bytes != 4 for term in products):
        return None
    if len({term.dtype.is_float for term in products}) > 1:
        return None
    values = [unwidened(arg) for term in products for arg in term.args]
    holding = [_holding(ranges, value) for value in values]
    for at, arg in enumerate(arg for term in products for arg in term.args):
        if arg.op == "cast" and arg.attr is None and values[at].dtype.is_half:  # a half may be rounded at any cast
            holding[at] = holding[at] or frozenset([values[at].dtype])
    types: list[Scalar | None]
    if not products[0].dtype.is_float:
        types = [next((dtype for dtype in (I8, U8) if dtype in each), None) for each in holding]
    elif all(value.dtype.is_fp8 for value in values) and target.name == "cuda":
        types = [value.dtype for value in values]
    else:
        types = [next((dtype for dtype in _FLOATS if all(dtype in each for each in holding)), None)] * len(values)
    factors = [Factor(value, dtype) for value, dtype in zip(values, types) if dtype]
    pairs = list(zip(factors[::2], factors[1::2])) if len(factors) == len(values) else []
    found = [Narrowed(unit, a, b) for a, b in pairs if (unit := unit_for(target, a.dtype, b.dtype))]
    return found if len(found) == len(products) else None


def in_floats(target: Target, products: Sequence[Node]) -> list[Narrowed] | None:
    """Terms that no narrow type holds, for a unit that has all of `f32`'s precision."""
    if any(term.op != "mul" or term.dtype.working is not F32 for term in products):
        return None
    unit = SIMDGROUP if target.name == "metal" else PLAIN
    return [Narrowed(unit, *(Factor(unwidened(arg), F32) for arg in term.args)) for term in products]


def unwidened(node: Node) -> Node:
    """`node` without the casts that only widen it."""
    while node.op == "cast" and _only_widens(node):
        node = node.args[0]
    return node


def _only_widens(cast: Node) -> bool:
    source, result = cast.args[0].dtype, cast.dtype
    if source.is_float:
        return result is F32 and source.bytes < 4
    return source.bytes == 1 and result.is_integer and result.bytes == 4 and result.lowest <= source.lowest


def _holding(ranges: Ranges, value: Node) -> frozenset[Scalar]:
    results: dict[Node, frozenset[Scalar]] = {}

    def passed_on(node: Node) -> Sequence[Node]:
        """The nodes that `node` takes its value from, but for the sign."""
        if not node.dtype.is_float or node.attr == OPERAND:
            return ()
        if node.op in ("select", "if", "guard"):
            return node.args[1:]
        if node.op == "index" and (array := subscripts(node)[0]).op == "mark" and node.dtype is F32:
            return [nest(array.args[0])[1]]
        keeps = node.op == "cast" and (node.attr == UNROUNDED or node.dtype.bytes >= 4)
        return node.args if keeps or node.op in ("min", "max", "neg", "abs") else ()

    def compute(node: Node) -> frozenset[Scalar]:
        if sources := passed_on(node):
            return frozenset.intersection(*(results[source] for source in sources))
        if not node.dtype.is_float:
            low, high = ranges.interval(node)[:2]
            return frozenset(dtype for dtype, ends in _WHOLE_NUMBERS.items() if ends[0] <= low and high <= ends[1])
        if node.dtype.is_fp8 or node.op == "trap" or (node.op == "const" and node.attr in (0, 1)):
            return frozenset(_FLOATS)
        if node.dtype.is_half and (node.attr == OPERAND or is_rounded(node)):
            return frozenset([node.dtype, TF32])
        return frozenset([TF32] if node.op == "tf32" else [])

    return bottom_up(value, results, passed_on, compute)


def is_sum_of_products(fold: Node) -> bool:
    if fold.op != "reduce" or fold.attr != "add" or fold.args[2].op != "mul":
        return False
    extent = fold.args[0].extent
    return extent.op != "const" or extent.attr >= _SHORTEST_SUM


def is_matrix_product(fold: Node) -> bool:
    """Whether `fold` is a sum of products, each of whose factors has an axis of its own."""
    left, right = (factor.free for factor in fold.args[2].args) if is_sum_of_products(fold) else (fold.free,) * 2
    return not (left <= right or right <= left)
