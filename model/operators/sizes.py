"""Sizes: their normal form, when two agree, and broadcasting."""

from collections.abc import Callable, Iterable, Sequence

from ikun.model.ir.builder import Builder, Shape
from ikun.model.ir.node import Node, walk
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import I64, U64
from ikun.model.language.build_context import BuildContext, Refusal, unfit
from ikun.model.language.values import Value, describe, shape_of, size_text
from ikun.model.operators.elements import loop_vars, resized, stretched
from ikun.model.operators.literals import integers, whole_number


def widened(b: Builder, integer: Node) -> Node:
    """An integer scalar as `i64`. A `u64` beyond it is then too large for any array, rather than negative."""
    while integer.op == "mark" and integer.attr.kind == "register":
        integer = integer.args[0]
    if integer.op == "const":
        return b.const(min(integer.attr, I64.highest))
    return b.cast(b.prim("min", integer, b.const(I64.highest, U64)) if integer.dtype is U64 else integer, I64)


def integer(ctx: BuildContext, value: Value, what: str) -> Node:
    node = integers(ctx, value, what)
    if node.shape:
        raise unfit(node, f"{what} must be a single integer")
    return widened(ctx.b, node)


def normal(b: Builder, size: Node) -> Node:
    return size if size.op in ("const", "size") else Polynomial.of(size).build(b)


def divided(b: Builder, total: Polynomial, divisor: int) -> Node:
    """`total // divisor`, with no division left if every term is a multiple."""
    if all(times % divisor == 0 for atoms, times in total.terms.items() if atoms):
        return Polynomial.total((atoms, times // divisor) for atoms, times in total.terms.items()).build(b)
    return b.prim("floordiv", total.build(b), b.const(divisor))


def size(ctx: BuildContext, value: Value, what: str = "the size") -> Node:
    """An integer as the length of an axis."""
    length = normal(ctx.b, integer(ctx, value, what))
    ctx.require(at_most(ctx.b, ctx.b.zero, length), "a size is negative")
    return ctx.b.zero if length.op == "const" and length.attr < 0 else length


def _never_negative(polynomial: Polynomial) -> bool:
    return all(times > 0 for times in polynomial.terms.values()) and all(map(_is_count, polynomial.atoms))


def _is_count(node: Node) -> bool:
    if node.op == "floordiv" and node.args[1].op == "const" and node.args[1].attr > 0:
        return node.args[0].op == "size"
    return node.op in ("size", "var")


def at_most(b: Builder, low: Node, high: Node) -> Node:
    """`low <= high`, decided now if constants and sizes show it."""
    first, second = Polynomial.of(low), Polynomial.of(high)
    if all(map(_is_count, first.atoms | second.atoms)):  # other values may wrap
        gap = second - first
        if _never_negative(gap):
            return b.true
        if _never_negative(gap * -1 - 1):
            return b.false
    return b.prim("le", low, high)


def check_before_loop(
    ctx: BuildContext, inner: BuildContext, indices: Sequence[Node], states: Sequence[Node] = ()
) -> None:
    """Moves the checks on sizes that all rounds share out of a loop. An empty result would never make them."""
    b, pending, seen, shared, own = ctx.b, [inner.ok], set[Node](), ctx.branch(), ctx.branch()
    while pending:
        if (check := pending.pop()) in seen:
            continue
        seen.add(check)
        if check.op == "guard":
            pending += reversed(check.args)
        else:
            reads_nothing = not check.depth and not any(part.shape for part in walk([check]))
            (shared if reads_nothing and check.free.isdisjoint([*indices, *states]) else own).after(check)
    if shared.ok is not b.true:
        has_rounds = ctx.all(*(at_most(b, b.one, index.extent) for index in indices))
        ctx.after(shared.ok if has_rounds is b.true else b.choose(has_rounds, shared.ok, b.true))
        inner.ok = own.ok


def in_range(ctx: BuildContext, index: Node, length: Node) -> Node:
    b = ctx.b
    if index.op == "const" and (index.attr < 0 or length.op == "const"):
        return b.true if index.attr >= 0 and index.attr < length.attr else b.false
    return ctx.all(b.true if index.op == "const" else b.prim("le", b.zero, index), b.prim("lt", index, length))


def _is_plain(size: Node) -> bool:
    """Whether it is a number or a name."""
    inner = size.args[0] if size.op == "cast" else size
    return inner.op in ("const", "size", "input")


def differ(first: Node, second: Node) -> bool:
    """Whether two sizes are known to differ, or are different names. Either is an error while editing."""
    if first is second:
        return False
    return (_is_plain(first) and _is_plain(second)) or bool((Polynomial.of(first) - Polynomial.of(second)).value)


def grows(old: Node, new: Node) -> bool:
    """Whether one of two different sizes is known to be at least the other, as n + m is at least n."""
    gap = Polynomial.of(new) - Polynomial.of(old)
    return bool(gap.terms) and (_never_negative(gap) or _never_negative(gap * -1))


def agree(ctx: BuildContext, sizes: Iterable[Node], what: str, values: Sequence[Value] = ()) -> Node:
    """The size that all must be: the plainest of them. What cannot be decided now is compared at run time."""
    distinct = list(dict.fromkeys(sizes))
    if len(distinct) == 1:
        return distinct[0]
    kept, *others = sorted(distinct, key=lambda size: (len(size.free), not _is_plain(size)))
    for other in others:
        texts = " and ".join(size_text(size) for size in distinct if size in (kept, other))
        if differ(kept, other):
            shown = f" ({', '.join(map(describe, values))})" if values else ""
            mend = "Give axes that are meant to be equal one name in the inputs' types, or slice one."
            raise Refusal(
                f"the sizes of {what} differ: {texts}{shown}", None if kept.op == other.op == "const" else mend
            )
        if (Polynomial.of(kept) - Polynomial.of(other)).terms:
            ctx.require(ctx.b.prim("eq", kept, other), f"the sizes of {what} differ, so their shapes do not match")
    return kept


def same_shape(ctx: BuildContext, nodes: Sequence[Node], what: str, skip: int = 0) -> Shape:
    """The shape, after the first `skip` axes, that those arrays must share."""
    if len({len(node.shape) for node in nodes}) > 1:
        raise Refusal(f"{what} have different shapes: {' and '.join(dict.fromkeys(map(describe, nodes)))}")
    return tuple(agree(ctx, sizes, what, nodes) for sizes in zip(*(node.shape[skip:] for node in nodes)))


def broadcast(ctx: BuildContext, values: Sequence[Value], what: str) -> Shape:
    shapes = [shape for shape in map(shape_of, values) if shape]
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0] if shapes else ()
    one, axes = ctx.b.one, range(-max(map(len, shapes)), 0)
    stretched = ([shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] is not one] for axis in axes)
    return tuple(agree(ctx, sizes or [one], what, values) for sizes in stretched)


def elementwise(
    ctx: BuildContext, nodes: Sequence[Node], body: Callable[..., Node], what: str = "the operands"
) -> Node:
    """`body` on the broadcast elements of `nodes`."""
    shape = broadcast(ctx, nodes, what)
    if not shape:
        return body(*nodes)
    indices = loop_vars(ctx.b, shape, nodes)
    return ctx.b.tabulate(indices, body(*(stretched(ctx.b, node, indices) for node in nodes)))


def broadcast_to(ctx: BuildContext, array: Node, shape: Shape, what: str) -> Node:
    if len(array.shape) > len(shape):
        raise Refusal(f"{what} have different shapes: {describe(array)} has too many axes")
    for own, wanted in zip(array.shape[::-1], shape[::-1]):
        if own is not ctx.b.one:
            agree(ctx, [wanted, own], what)
    return resized(ctx.b, array, shape)


def array_shape(value: Value, what: str, least: int = 1, port: str | None = None) -> Shape:
    shape = shape_of(value)
    if len(shape) < least:
        raise unfit(value, f"{what} must be an array" + (f" of at least {least} axes" if least > 1 else ""), port=port)
    return shape


def axis_number(value: Value, rank: int) -> int:
    axis = whole_number(value, "the axis")
    if not -rank <= axis < rank:
        raise Refusal(f"axis {axis} is out of range: it must be from {-rank} to {rank - 1}")
    return axis % rank
