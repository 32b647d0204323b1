"""Writes a read as a slice, a pad, a reshape or a gather where it is one, and else as a `tabulate`."""

from collections.abc import Sequence
from itertools import islice, permutations
from typing import NamedTuple

from ikun.lowering.autodiff.indices import QUOTIENT_OF, axes_of, by_axes, has_axes
from ikun.lowering.autodiff.spelling.arrays import Speller, Written, holes, literal, template
from ikun.lowering.autodiff.terms import Axes
from ikun.model.authoring import Operand
from ikun.model.ir.node import Node
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import BOOL

_MOST_ORDERS = 24


class _Along(NamedTuple):
    """How one axis is read: first it is padded, then subscripted, then given to a function."""

    item: str = ":"
    operands: tuple[Operand, ...] = ()
    widths: tuple[Operand, Operand] = (0, 0)
    move: tuple[str, Operand] | None = None  # `shift` or `roll`, and by how much


def read(speller: Speller, body: Node, formals: Axes, inside: bool) -> Written:
    array, *indices = body.args
    value, axes = speller.array(array)
    own = speller.terms.formals(array)
    if len(axes) < len(own):
        value, axes = speller.filled(Written(value, axes), own, array.dtype), own
    source, places = Written(value, axes), dict(zip(own, indices))
    fill = (False if array.dtype is BOOL else 0) if body.attr is None else literal(body.attr, array.dtype)
    return (
        _sliced(speller, source, places, fill)
        or _reshaped(speller, source, places, formals)
        or (_gathered(speller, source, places, formals) if inside else None)
        or _tabulated(speller, source, places, formals, fill)
    )


def _sliced(speller: Speller, source: Written, places: dict[Node, Node], fill: float) -> Written | None:
    uses = [axis for index in places.values() for axis in axes_of(index)]
    if len(set(uses)) < len(uses) or any(len(axes_of(index)) > 1 for index in places.values()):
        return None
    found = [_along(speller, places[axis], axis.extent) for axis in source.axes]
    if len(ways := [way for way in found if way]) < len(found):
        return None
    value, axes = source.value, tuple(axis for own in source.axes for axis in axes_of(places[own]))
    for place, way in enumerate(ways):
        if way.move:
            value = speller.formula(f"{way.move[0]}({{}}, {{}}, {{}})", value, way.move[1], place)
    if any(way.widths != (0, 0) for way in ways):
        text = "pad({}, {}, constant_values={})" if fill else "pad({}, {})"
        value = speller.formula(text, value, tuple(way.widths for way in ways) if ways[1:] else ways[0].widths, fill)
    operands = (operand for way in ways for operand in way.operands)
    return Written(speller.subscripted(value, [way.item for way in ways], *operands), axes)


def _along(speller: Speller, index: Node, extent: Node) -> _Along | None:
    indices = speller.terms.indices
    holds, length = indices.nonnegative, indices.polynomial(extent)

    def size(polynomial: Polynomial) -> Operand:
        return speller.array(indices.build(polynomial)).value

    parts = by_axes(indices.polynomial(index))
    start = parts.pop((), Polynomial.constant(0))
    if not parts:
        return _Along("{}", (size(start),)) if holds(start) and holds(length - start - 1) else None
    (atoms, coefficient), *others = parts.items()
    if others or len(atoms) > 1 or not (step := coefficient.value):
        return None
    if (axis := atoms[0]).op != "var":
        return _moved(speller, index, extent)
    count = indices.polynomial(axis.extent)
    if step < 0:
        is_flip = step == -1 and count == length and start == length - 1
        return _Along("::-1") if is_flip else None
    stop = start + count * step
    if step > 1:
        to_end = speller.terms.apply("floordiv", indices.build(length - start + step - 1), speller.terms.b.const(step))
        if to_end is axis.extent and holds(start) and holds(length - start):
            return _Along("{}::{}" if start.terms else "::{}", (*[size(start)] * bool(start.terms), step))
    zero = Polynomial.constant(0)
    before = zero if holds(start) else start * -1
    beyond = zero if holds(length - stop) else stop - length
    if not (holds(before) and holds(beyond)) or (step > 1 and (before.terms or beyond.terms)):
        return None
    bounds = [start + before, zero if stop + before == length + before + beyond else stop + before]
    if not bounds[1].terms and stop != length + beyond:
        return None
    item = ":".join(["{}" * bool(bound.terms) for bound in bounds]) + f":{step}" * (step > 1)
    return _Along(item, tuple(size(bound) for bound in bounds if bound.terms), (size(before), size(beyond)))


def _moved(speller: Speller, index: Node, extent: Node) -> _Along | None:
    """The indices of `shift` and `roll`."""
    terms, (axis,), inner = speller.terms, axes_of(index), index
    while inner.op in ("min", "max", "mod", "remainder"):
        inner = inner.args[0]
    offset = terms.apply("sub", inner, axis)
    if axis.extent is not extent or has_axes(offset):
        return None
    clamped = terms.apply("min", terms.apply("max", inner, terms.b.zero), terms.apply("sub", extent, terms.b.one))
    if index is clamped:
        return _Along(move=("shift", speller.array(offset).value))
    is_roll = index.op in QUOTIENT_OF and index.args == (inner, extent)
    return _Along(move=("roll", speller.array(terms.apply("neg", offset)).value)) if is_roll else None


def _reshaped(speller: Speller, source: Written, places: dict[Node, Node], formals: Axes) -> Written | None:
    groups: list[tuple[set[Node], list[Node]]] = []  # axes of the result, and those of the source that they make up
    for own in source.axes:
        axes = set(axes_of(places[own]))
        joined = [group for group in groups if group[0] & axes]
        groups = [group for group in groups if group not in joined]
        groups.append((axes.union(*(group[0] for group in joined)), [*(a for group in joined for a in group[1]), own]))
    order, result = list[Node](), list[Node]()
    if any(owns[1:] for _, owns in groups):  # the source may need transposing anyway, so the result need not
        groups.sort(key=lambda group: min(map(formals.index, group[0]), default=0))
    for axes, owns in groups:
        for arranged in islice(permutations(owns), _MOST_ORDERS):
            if (found := _row_major(speller, axes, arranged, places)) is not None:
                order, result = [*order, *arranged], result + found
                break
        else:
            return None
    if not result:
        return None
    text = f"reshape({{}}, {holes(len(result))})"
    return Written(speller.formula(text, speller.permuted(source, order), *speller.sizes(result)), tuple(result))


def _row_major(speller: Speller, axes: set[Node], owns: Sequence[Node], places: dict[Node, Node]) -> list[Node] | None:
    """The order of `axes` in which they go through the source's axes `owns` from the first element to the last."""
    b, polynomial = speller.terms.b, speller.terms.indices.polynomial
    flat, total = Polynomial.constant(0), Polynomial.constant(1)
    for own in owns:
        flat, total = flat * polynomial(own.extent) + polynomial(places[own]), total * polynomial(own.extent)
    while atom := max((a for a in flat.atoms if a.op in QUOTIENT_OF and has_axes(a)), key=hash, default=None):
        factor, rest = flat.split(atom)
        quotient = Polynomial.atom(b.prim(QUOTIENT_OF[atom.op], *atom.args))
        flat = rest + factor * (polynomial(atom.args[0]) - quotient * polynomial(atom.args[1]))
    strides, stride, order = by_axes(flat), Polynomial.constant(1), list[Node]()
    while axis := next((a for a in sorted(axes, key=hash) if strides.get((a,)) == stride), None):
        del strides[axis,]
        order, stride = [axis, *order], stride * polynomial(axis.extent)
    return order if not strides and stride == total and len(order) == len(axes) else None


def _gathered(speller: Speller, source: Written, places: dict[Node, Node], formals: Axes) -> Written | None:
    computed = [own for own in source.axes if places[own].op != "var" or places[own].extent is not own.extent]
    kept = [places[own] for own in source.axes if own not in computed]
    if len(computed) != 1 or len(set(kept)) < len(kept) or (index := places[computed[0]]).op != "index":
        return None
    place, (value, axes) = source.axes.index(computed[0]), speller.term(index)
    if not set(kept) & set(axes):
        items = ["{}" if own in computed else ":" for own in source.axes]
        return Written(speller.subscripted(source.value, items, value), (*kept[:place], *axes, *kept[place:]))
    new = [axis for axis in axes if axis not in kept]
    if len(new) > 1:
        return None
    order = (*kept[:place], *(new or [speller.terms.b.var(speller.terms.b.one)]), *kept[place:])
    chosen = speller.stretched(Written(value, axes), order, is_whole=True)
    taken = speller.formula("take_along_axis({}, {}, {})", source.value, chosen, place)
    return Written(taken, order) if new else Written(speller.formula("squeeze({}, {})", taken, place), tuple(kept))


def _tabulated(speller: Speller, source: Written, places: dict[Node, Node], formals: Axes, fill: float) -> Written:
    letters, operands = dict(zip(formals, speller.letters(len(formals)))), [source.value]

    def hole(operand: Operand) -> str:
        operands.append(operand)
        return f"{{{len(operands) - 1}}}"

    def text(term: Node) -> str:
        if term.op == "var":
            return letters[term]
        if term.op == "index" or not has_axes(term):
            value, axes = speller.term(term)
            return hole(value) + f"[{', '.join(letters[axis] for axis in axes)}]" * bool(axes)
        parts = [f"({text(arg)})" for arg in term.args]
        if speller.may_divide_by_zero(term):
            parts[1] = f"where({parts[1]} == 0, 1, {parts[1]})"
        if term.op == "select":
            parts[1] = f"i64{parts[1]}"
        return template(term).format(*parts)

    element = f"get_or({{0}}, {fill}, {', '.join(text(places[own]) for own in source.axes)})"
    if not formals:
        return Written(speller.formula(element, *operands))
    sizes = ", ".join(map(hole, speller.sizes(formals)))
    return Written(
        speller.formula(f"tabulate(lambda {', '.join(letters.values())}: {element}, {sizes})", *operands), formals
    )
