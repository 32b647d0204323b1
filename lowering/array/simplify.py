"""Constant folding and algebra. Floats are IEEE, so few of these rules apply to them."""

import math

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import SHORT_LOOP, is_rounded, is_window
from ikun.lowering.analysis.offsets import digits_of, divided, exactly_over
from ikun.lowering.analysis.placement import checks
from ikun.lowering.analysis.ranges import OPPOSITE
from ikun.lowering.array.rewrite import Rewriter, Rules, replaced
from ikun.model.ir.monoids import neutral
from ikun.model.ir.node import MATHS, MONOIDS, PRIMITIVES, Loop, Node, Table, cast_target, walk
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import BOOL, I64

CONSTANTS, ALGEBRA, STRENGTH = Rules(), Rules(), Rules()
APPROXIMATIONS = Rules()
"""Only for before fusion: after it, one copy of a value could be folded to other bits than a device gives the rest."""

_APPROXIMATE = (MATHS - {"floor", "ceil", "round", "sqrt"}) | {"pow", "mul_add"}
_ARITHMETIC = ("add", "sub", "mul", "neg")


def is_const(node: Node, value: float) -> bool:
    return node.op == "const" and node.attr == value


@APPROXIMATIONS.on(_APPROXIMATE, "evaluate")
@CONSTANTS.on(PRIMITIVES - _APPROXIMATE, "evaluate")
def _evaluate(rw: Rewriter, node: Node) -> Node | None:
    """An operator whose operands are constants is a constant."""
    if any(arg.op != "const" for arg in node.args):
        return None
    from ikun.model.ir.primitives import fold

    return rw.b.const(fold(node.op, [(arg.attr, arg.dtype) for arg in node.args], cast_target(node)), node.dtype)


@CONSTANTS.on("if select", "known choice")
def _known_choice(rw: Rewriter, node: Node) -> Node | None:
    """A choice on a constant is the chosen arm."""
    cond, then, otherwise = node.args
    return (then if cond.attr else otherwise) if cond.op == "const" else None


@CONSTANTS.on("index", "known element")
def _known_element(rw: Rewriter, node: Node) -> Node | None:
    """A constant index into a constant or listed array is that element."""
    array, at = node.args
    if at.op != "const" or array.op not in ("table", "stack") or not 0 <= at.attr < array.shape[0].attr:
        return None
    if array.op == "stack":
        return array.args[int(at.attr)]
    shape, data = array.attr
    stride = len(data) // shape[0]
    row = data[at.attr * stride : (at.attr + 1) * stride]
    if shape[1:]:
        return rw.b.table(Table(shape[1:], row), array.dtype)
    from numpy import frombuffer

    from ikun.model.ir.primitives import stored_dtype

    return rw.b.const(frombuffer(row, stored_dtype(array.dtype))[0].item(), array.dtype)


@CONSTANTS.on("guard force", "passed check")
def _passed_check(rw: Rewriter, node: Node) -> Node | None:
    """A check that cannot fail is dropped."""
    if node.op == "force":
        return None if node.args[0].fallible else rw.b.true
    ok, value = node.args
    return value if not ok.fallible else ok if value is rw.b.true or value is ok else None


@CONSTANTS.on("force", "check without the array")
def _check_without_array(rw: Rewriter, node: Node) -> Node | None:
    """To see whether a checked, chosen or picked array fails, it need not be copied."""
    b, (array,) = rw.b, node.args
    match array.op if array.shape else None:
        case "guard":
            return b.guard(array.args[0], b.force(array.args[1]))
        case "if":
            return b.choose(array.args[0], *map(b.force, array.args[1:]))
        case "index":
            return b.guard(b.force(array.args[0]), b.force(array.args[1]))
        case "trap":
            return b.trap(array.attr)
    return None


@CONSTANTS.on("reduce part", "empty fold")
def _empty_fold(rw: Rewriter, node: Node) -> Node | None:
    """A fold of nothing is its start."""
    if node.op == "reduce":
        return node.args[1] if is_const(node.args[0].extent, 0) else None
    is_empty = (loop := node.args[0]).op == "fold" and is_const(loop.args[0].extent, 0)
    return Loop.of(loop).inits[node.attr] if is_empty else None


@ALGEBRA.on("add sub mul truediv div floordiv quotient bit_or bit_xor shl shr and or", "neutral operand")
def _neutral_operand(rw: Rewriter, node: Node) -> Node | None:
    """`x * 1` is `x`; so is `x + 0` for integers, but not for floats, where it turns -0 into 0."""
    unit = int(node.op in ("mul", "truediv", "div", "floordiv", "quotient", "and"))
    if node.dtype.is_float and node.op not in ("mul", "truediv"):
        return None
    left, right = node.args
    if is_const(right, unit):
        return left
    return right if is_const(left, unit) and node.op in ("add", "mul", "bit_or", "bit_xor", "and", "or") else None


@ALGEBRA.on("mul bit_and and or", "absorbing operand")
def _absorbing_operand(rw: Rewriter, node: Node) -> Node | None:
    """`x * 0` is 0 for integers, `x and False` is False, and `x or True` is True."""
    return None if node.dtype.is_float else next((arg for arg in node.args if is_const(arg, node.op == "or")), None)


@ALGEBRA.on("min max and or bit_and bit_or sub bit_xor", "same operands")
def _same_operands(rw: Rewriter, node: Node) -> Node | None:
    """`max(x, x)` is `x`, and `x - x` is 0 for integers."""
    if node.args[0] is not node.args[1]:
        return None
    if node.op in ("sub", "bit_xor"):
        return None if node.dtype.is_float else rw.b.const(0, node.dtype)
    return node.args[0]


@ALGEBRA.on("neg not bit_not", "double negation")
def _double_negation(rw: Rewriter, node: Node) -> Node | None:
    """Two negations cancel, and `not (a < b)` is `a >= b` where there is no NaN."""
    inner = node.args[0]
    if inner.op == node.op:
        return inner.args[0]
    if inner.op in OPPOSITE and not inner.args[0].dtype.is_float:
        return rw.b.prim(OPPOSITE[inner.op], *inner.args)
    return None


@ALGEBRA.on("if select", "needless choice")
def _needless_choice(rw: Rewriter, node: Node) -> Node | None:
    """A choice between equal arms is either; one between True and False is its condition."""
    cond, then, otherwise = node.args
    if then is otherwise and not cond.fallible:
        return then
    return cond if then is rw.b.true and otherwise is rw.b.false else None


@ALGEBRA.on("cast", "rounded already")
def _rounded_already(rw: Rewriter, node: Node) -> Node | None:
    """A half that was read or rounded, and has only been moved since, needs no rounding."""
    return (
        node.args[0] if node.dtype.is_half and node.args[0].dtype is node.dtype and is_rounded(node.args[0]) else None
    )


@ALGEBRA.on("cast", "cast of a widening")
def _cast_of_widening(rw: Rewriter, node: Node) -> Node | None:
    """A cast of an integer that was only widened is a cast of the integer itself."""
    middle = node.args[0]
    if middle.op != "cast" or middle.dtype.is_float or middle.dtype is BOOL:
        return None
    source = middle.args[0]
    fits = middle.dtype.lowest <= source.dtype.lowest and source.dtype.highest <= middle.dtype.highest
    return rw.b.cast(source, node.dtype) if fits and not source.dtype.is_float else None


@ALGEBRA.on("guard", "checked already")
def _checked_already(rw: Rewriter, node: Node) -> Node | None:
    """A check that has just been made need not be made again in one arm of a choice."""
    ok, choice = node.args
    if choice.op != "if" or choice.dtype is not BOOL or choice.args[0].fallible:
        return None
    return ok if {rw.b.true, *checks(ok)}.issuperset(choice.args[1:]) else None


@ALGEBRA.on("index", "exclusive scan")
def _exclusive_scan(rw: Rewriter, node: Node) -> Node | None:
    """A scan that is read one place back is the scan of its elements moved one place on, and so need not be stored."""
    b, (scan, at) = rw.b, node.args
    if scan.op != "prefix" or scan.args[2].depth or not rw.placement.safe(scan):
        return None
    (own, init, element), place = scan.args, rw.ranges.form(at) + 1
    var = next(iter(place.atoms), own)
    if place != Polynomial.atom(var) or var.op != "var" or var.extent is not own.extent or var in scan.free:
        return None
    later = b.var(own.extent)
    moved = rw.substitute(element, {own: b.prim("max", b.prim("sub", later, b.const(1)), b.zero)})
    taken = b.prim("select", b.prim("lt", b.zero, later), moved, neutral(b, scan.attr, init))
    return b.index(b.prefix(scan.attr, later, init, taken), var)


@ALGEBRA.on(_ARITHMETIC, "collect terms")
def _collect_terms(rw: Rewriter, node: Node) -> Node | None:
    """Index arithmetic is added up: `(i + 1) - 1` is `i`."""
    if node.dtype is not I64 or not any(arg.op in _ARITHMETIC for arg in node.args):
        return None
    terms = Polynomial.of(node, 2)
    simple = len(terms.terms) <= 2 and all(len(atoms) < 2 and abs(n) == 1 for atoms, n in terms.terms.items() if atoms)
    return terms.build(rw.b) if simple and abs(terms.offset) < 1 << 62 else None


def _power_of_two(node: Node) -> int | None:
    if node.op != "const" or not 0 < node.attr < math.inf:
        return None
    exponent = math.frexp(node.attr)[1] - 1
    return exponent if node.attr == 2**exponent else None


@STRENGTH.on("truediv", "exact reciprocal")
def _exact_reciprocal(rw: Rewriter, node: Node) -> Node | None:
    """Dividing by a power of two is multiplying by its reciprocal, which is exact."""
    exponent = _power_of_two(node.args[1])
    if exponent is None or abs(exponent) > 14:
        return None
    return rw.b.prim("mul", node.args[0], rw.b.const(2.0**-exponent, node.dtype))


@STRENGTH.on("truediv", "reciprocal of weights")
def _reciprocal_of_weights(rw: Rewriter, node: Node) -> Node | None:
    """A sum of `exp(z - max(z))` is inexact, and from 1 to its length: its reciprocal is as good a factor."""
    b, (value, total) = rw.b, node.args
    if total.op != "reduce" or total.attr != "add" or not is_const(total.args[1], 0) or is_const(value, 1):
        return None
    var, _, weight = total.args
    if weight.op not in ("exp", "exp2") or weight.args[0].op != "sub":
        return None
    score, top = weight.args[0].args
    if top.op != "reduce" or top.attr != "max" or top.args[0].extent is not var.extent or var in top.free:
        return None
    if not is_const(top.args[1], -math.inf) or rw.substitute(top.args[2], {top.args[0]: var}) is not score:
        return None
    scale = b.prim("truediv", b.const(1, node.dtype), total)
    scale.label = scale.label or "normaliser"
    return b.prim("mul", value, scale)


@STRENGTH.on("floordiv mod", "shift and mask")
def _shift_and_mask(rw: Rewriter, node: Node) -> Node | None:
    """An integer's `// 8` is `>> 3` and its `% 8` is `& 7`, for negative values too."""
    exponent = _power_of_two(node.args[1])
    if exponent is None or node.dtype.is_float:
        return None
    op, operand = ("shr", exponent) if node.op == "floordiv" else ("bit_and", (1 << exponent) - 1)
    return rw.b.prim(op, node.args[0], rw.b.const(operand, node.dtype))


@STRENGTH.on("quotient remainder", "divide once")
def _divide_once(rw: Rewriter, node: Node) -> Node | None:
    """However an index is taken apart into axes, each part has one spelling, with the fewest divisions."""
    b, (dividend, divisor) = rw.b, node.args
    if dividend.op not in ("quotient", "remainder") or divisor.free or node.dtype is not I64 or dividend.args[1].free:
        return None
    whole, first = dividend.args
    if dividend.op == "quotient":
        fits = node.op == "quotient" and rw.ranges.interval(b.prim("mul", first, divisor)).exact
        return divided(b, dividend, divisor) if fits else None
    if not (rest := exactly_over(Polynomial.of(first), Polynomial.of(divisor))):
        return None
    inner = b.prim(node.op, whole, divisor)
    return inner if node.op == "remainder" else b.prim("remainder", inner, rest.build(b))


@STRENGTH.on("reduce", "unflatten window")
def _unflatten_window(rw: Rewriter, node: Node) -> Node | None:
    """A fold of a small flattened window is a fold along each of its axes, as if it had been spelt so."""
    b, (var, init, element) = rw.b, node.args
    if not node.free or var.extent.op != "const" or node.attr not in MONOIDS:
        return None
    digits = digits_of(b, element, var)
    if not digits or any(own.extent.attr > SHORT_LOOP for own in digits):
        return None
    total = replaced(b, [element], {index: own for own, index in digits.items()})[0]
    loads = (each for each in walk([total], lambda each: not each.free.isdisjoint(digits)) if is_element(each))
    if var in total.free or not any(map(is_window, loads)):
        return None
    for at, own in reversed(list(enumerate(digits))):
        total = b.reduce(node.attr, own, neutral(b, node.attr, init) if at else init, total)
    return total
