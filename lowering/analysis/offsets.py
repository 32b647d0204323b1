"""Where an element is in its array, as a polynomial: what tells which accesses are contiguous."""

from collections import Counter
from collections.abc import Sequence

from ikun.lowering.target import WARP
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node, nest, subscripts, walk
from ikun.model.ir.polynomial import Polynomial


def _expanded(b: Builder, array: Node, indices: Sequence[Node]) -> Polynomial:
    offset = Polynomial.constant(0)
    for axis, length in enumerate(array.shape):
        index = _with_one_division(b, indices[axis]) if axis < len(indices) else b.zero
        offset = offset * Polynomial.of(length) + Polynomial.of(index)
    return offset


def _with_one_division(b: Builder, index: Node) -> Node:
    if index.op not in ("quotient", "remainder") or index.args[0].op != "quotient":
        return index
    dividend = _with_one_division(b, index.args[0])
    return divided(b, dividend, index.args[1]) if index.op == "quotient" else b.prim(index.op, dividend, index.args[1])


def _collapse(b: Builder, offset: Polynomial) -> Polynomial:
    """`offset` with each `(a // c) * c + a % c` as `a`, also where `a // c` is itself taken apart."""

    def without(remainder: Node, polynomial: Polynomial) -> Polynomial:
        factor, rest = polynomial.split(remainder)
        dividend, divisor = map(Polynomial.of, remainder.args)
        return rest + factor * (dividend - divisor * Polynomial.atom(divided(b, *remainder.args)))

    for _ in range(len(offset.atoms)):
        remainders = sorted((atom for atom in offset.atoms if atom.op == "remainder"), key=hash, reverse=True)
        for atom in remainders:
            quotient, joined = divided(b, *atom.args), without(atom, offset)
            for outer in (each for each in remainders if each.args[0] is quotient and quotient in joined.atoms):
                joined = without(outer, joined)
            if quotient not in joined.atoms:
                offset = joined
                break
        else:
            break
    return offset


def divided(b: Builder, dividend: Node, divisor: Node) -> Node:
    """The quotient. That of a quotient is one division, so axes that stay together in memory are never taken apart."""
    if dividend.op == "quotient" and not dividend.args[1].free and not divisor.free:
        return b.prim("quotient", dividend.args[0], volume(b, [dividend.args[1], divisor]))
    return b.prim("quotient", dividend, divisor)


def flat_offset(b: Builder, array: Node, indices: Sequence[Node]) -> Polynomial:
    return _collapse(b, _expanded(b, array, indices))


def step_of(b: Builder, load: Node, var: Node) -> Polynomial | None:
    """About how many elements further `load` reads for the next value of `var`; None if there is no telling."""
    array, indices = subscripts(load)
    if var not in load.free:
        return Polynomial.constant(0)
    for at in (indices, [_unclamped(index, var) for index in indices]):
        offset = flat_offset(b, array, at)
        wrapping = sorted((atom for atom in offset.atoms if atom.op == "remainder" and atom.args[0] is var), key=hash)
        for atom in (var, *wrapping):
            if (factor := offset.split(atom)[0]).terms:
                return factor
    direct = walk([load], lambda node: var in node.free and node.op != "quotient")
    return None if var in direct else Polynomial.constant(0)  # a quotient changes only now and then


def stride(b: Builder, load: Node, var: Node) -> int | None:
    """The same, if it is a number."""
    step = step_of(b, load, var)
    return step.value if step else None


def is_resampled(load: Node, var: Node) -> bool:
    """Whether `var` reaches the last index by float arithmetic alone. Neighbours are then taken to read neighbours."""
    parts = list(walk([subscripts(load)[1][-1]], lambda node: var in node.free))
    moving = [node for node in parts if var in node.free]
    return any(node.dtype.is_float for node in moving) and not any(node.op == "index" for node in moving)


def _unclamped(index: Node, var: Node) -> Node:
    while index.op in ("min", "max", "mod", "remainder", "quotient", "shr", "bit_xor") and var in index.free:
        if index.op == "quotient" and not (index.args[1].op == "const" and index.args[1].attr <= WARP):
            break
        index = index.args[var not in index.args[0].free]
    return index


def is_reshape(b: Builder, array: Node, load: Node) -> bool:
    """Whether, for each element of the map `array`, `load` is at that element's own offset."""
    return flat_offset(b, *subscripts(load)) == flat_offset(b, array, nest(array)[0])


def collapsed_offset(b: Builder, array: Node, indices: Sequence[Node]) -> Node | None:
    """The offset as one node, if that saves dividing a flat index into its axes."""
    if not any(index.op == "remainder" for index in indices):
        return None
    expanded = _expanded(b, array, indices)
    collapsed = _collapse(b, expanded)
    return None if collapsed == expanded else collapsed.build(b)


def unflatten(b: Builder, flat: Node, extents: Sequence[Node]) -> list[Node]:
    """The index along each axis of the element that is number `flat` in row-major order."""
    indices = []
    for extent in extents[:0:-1]:
        indices.append(b.prim("remainder", flat, extent))
        flat = divided(b, flat, extent)
    return [flat, *reversed(indices)] if extents else []


def digits_of(b: Builder, node: Node, var: Node) -> dict[Node, Node]:
    """If `var` runs over several axes as one: a variable for each, outermost first, and its index by `var`."""
    if var.extent.op not in ("mul", "const"):
        return {}
    remainders = {
        n.args[0]: n for n in walk([node], lambda n: var in n.free) if n.op == "remainder" and not n.args[1].free
    }
    indices, rest, size = list[tuple[Node, Node]](), var, Polynomial.of(var.extent)
    while (digit := remainders.get(rest)) and (smaller := exactly_over(size, Polynomial.of(digit.args[1]))):
        indices.append((digit.args[1], digit))
        rest, size = divided(b, *digit.args), smaller
    return {b.var(extent): index for extent, index in [(size.build(b), rest), *indices[::-1]]} if indices else {}


def volume(b: Builder, extents: Sequence[Node]) -> Node:
    count = Polynomial.constant(1)
    for extent in extents:
        count *= Polynomial.of(extent)
    return extents[0] if len(extents) == 1 else count.build(b)


def exactly_over(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """The quotient of two products, if the one has all the other's factors."""
    if len(dividend.terms) != 1 or len(divisor.terms) != 1:
        return None
    ((atoms, times),), ((factors, by),) = dividend.terms.items(), divisor.terms.items()
    rest = Counter(atoms) - Counter(factors)
    is_exact = not times % by and rest.total() == len(atoms) - len(factors)
    return Polynomial({tuple(sorted(rest.elements(), key=hash)): times // by}) if is_exact else None
