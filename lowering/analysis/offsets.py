"""Where an element is in its array, as a polynomial: what tells which accesses are contiguous."""

from collections.abc import Sequence

from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node, subscripts
from ikun.model.ir.polynomial import Polynomial


def _expanded(array: Node, indices: Sequence[Node]) -> Polynomial:
    offset = Polynomial.constant(0)
    for axis, length in enumerate(array.shape):
        offset = offset * Polynomial.of(length) + (Polynomial.of(indices[axis]) if axis < len(indices) else 0)
    return offset


def _collapse(b: Builder, offset: Polynomial) -> Polynomial:
    """`offset` with each `(a // c) * c + a % c` as `a`."""
    for _ in range(len(offset.atoms)):
        for atom in sorted(offset.atoms, key=hash, reverse=True):
            if atom.op != "remainder":
                continue
            factor, rest = offset.split(atom)
            quotient = b.prim("quotient", *atom.args)
            dividend, divisor = map(Polynomial.of, atom.args)
            joined = rest + factor * (dividend - divisor * Polynomial.atom(quotient))
            if quotient not in joined.atoms:
                offset = joined
                break
    return offset


def flat_offset(b: Builder, array: Node, indices: Sequence[Node]) -> Polynomial:
    return _collapse(b, _expanded(array, indices))


def stride(b: Builder, load: Node, var: Node) -> int | None:
    """About how many elements further `load` reads for the next value of `var`; None if that is not a number."""
    array, indices = subscripts(load)
    offsets = (flat_offset(b, array, at) for at in (indices, [_unclamped(index, var) for index in indices]))
    return next(filter(None, (offset.split(var)[0].value for offset in offsets)), None if var in load.free else 0)


def _unclamped(index: Node, var: Node) -> Node:
    while index.op in ("min", "max", "mod", "remainder", "quotient", "shr") and var in index.free:
        index = index.args[var not in index.args[0].free]
    return index


def collapsed_offset(b: Builder, array: Node, indices: Sequence[Node]) -> Node | None:
    """The offset as one node, if that saves dividing a flat index into its axes."""
    if not any(index.op == "remainder" for index in indices):
        return None
    expanded = _expanded(array, indices)
    collapsed = _collapse(b, expanded)
    return None if collapsed == expanded else collapsed.build(b)


def unflatten(b: Builder, flat: Node, extents: Sequence[Node]) -> list[Node]:
    """The index along each axis of the element that is number `flat` in row-major order."""
    indices = []
    for extent in extents[:0:-1]:
        indices.append(b.prim("remainder", flat, extent))
        flat = b.prim("quotient", flat, extent)
    return [flat, *reversed(indices)] if extents else []


def volume(b: Builder, extents: Sequence[Node]) -> Node:
    count = Polynomial.constant(1)
    for extent in extents:
        count *= Polynomial.of(extent)
    return extents[0] if len(extents) == 1 else count.build(b)
