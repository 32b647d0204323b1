"""Turns a check that every round of a loop makes into one on the extremes of its index."""

from collections.abc import Iterator
from functools import partial, reduce

from ikun.lowering.analysis.placement import Sweep, outside
from ikun.lowering.array.rewrite import Rewriter, replaced
from ikun.model.ir.node import Node
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import I64

_LARGEST_STEP = 1 << 20  # times any array's length, this cannot wrap all the way round


def sure_checks(loop: Node, var: Node) -> Iterator[Node]:
    """The checks on `var` that `loop` makes for all its values, or for none."""
    sweep = Sweep[None]()
    sweep.add(loop.args[loop.bound + 1] if loop.op == "scatter" else loop.args[-1], None)
    for node, _ in sweep:
        if not node.fallible or var not in node.free or node.op == "mark":
            continue
        is_check = node.op == "if" and node.args[2].op == "trap"
        if is_check and var in node.args[0].free:
            yield node
        if node.op in ("if", "guard"):
            is_alike = is_check or var not in node.args[0].free
        else:
            is_alike = node.op in ("tabulate", "reduce", "prefix") and var not in node.args[0].extent.free
        for arg in node.args[node.bound :] if is_alike else outside(node):
            sweep.add(arg, None)


def at_extremes(rw: Rewriter, cond: Node, var: Node) -> Node | None:
    """A condition without `var` that holds just if `cond` does for all its values, of which there is at least one."""
    b = rw.b
    if var not in cond.free:
        return cond
    if cond.op == "and":
        first, second = (at_extremes(rw, arg, var) for arg in cond.args)
        return first and second and b.prim("and", first, second)
    if cond.op not in ("lt", "le") or cond.args[0].dtype is not I64 or cond.fallible:
        return None
    gap = Polynomial.of(cond.args[1]) - Polynomial.of(cond.args[0])
    last, moving = (Polynomial.of(var.extent) - 1).build(b), [atom for atom in gap.atoms if var in atom.free]
    if direction := _direction(rw, gap, var):
        return rw.substitute(cond, {var: b.zero if direction > 0 else last})
    if len(moving) != 1 or abs(gap.split(moving[0])[0].value or 0) not in range(1, _LARGEST_STEP):
        return None
    ends = [replaced(b, [cond], {moving[0]: end})[0] for end in _ends(rw, moving[0], var, last)]
    return reduce(partial(b.prim, "and"), ends) if ends and all(var not in end.free for end in ends) else None


def _direction(rw: Rewriter, polynomial: Polynomial, var: Node, depth: int = 4) -> int | None:
    """1 if it never falls as `var` rises, -1 if it never rises, 0 if it does neither."""
    directions = set()
    for atoms, times in polynomial.terms.items():
        moving = [atom for atom in atoms if var in atom.free]
        factors = [rw.ranges.interval(atom) for atom in atoms if atom not in moving]
        if not moving:
            continue
        if len(moving) > 1 or abs(times) >= _LARGEST_STEP or not all(each.low >= 0 and each.length for each in factors):
            return None
        own = _direction_of(rw, moving[0], var, depth)
        directions.add(own and own * (1 if times > 0 else -1))
    directions.discard(0)
    return None if len(directions) > 1 else next(iter(directions), 0)


def _direction_of(rw: Rewriter, atom: Node, var: Node, depth: int) -> int | None:
    if atom is var:
        return 1
    if not depth or atom.dtype is not I64:
        return None
    if atom.op in ("quotient", "floordiv", "shr") and var not in atom.args[1].free:
        is_positive = atom.op == "quotient" or rw.ranges.at_least(atom.args[1], 1)
        return _direction(rw, Polynomial.of(atom.args[0]), var, depth - 1) if is_positive else None
    if atom.op in ("min", "max"):
        directions = {_direction(rw, Polynomial.of(arg), var, depth - 1) for arg in atom.args} - {0}
        return directions.pop() if len(directions) == 1 else None
    return None


def _ends(rw: Rewriter, atom: Node, var: Node, last: Node) -> list[Node]:
    """The least and the greatest of `var % n`, or of `var` with one bit flipped."""
    b, prim = rw.b, rw.b.prim
    if atom.op not in ("remainder", "bit_xor") or atom.args[0] is not var or var in (other := atom.args[1]).free:
        return []
    if atom.op == "remainder":
        return [b.zero, prim("min", last, prim("sub", other, b.one))]
    if other.op != "const" or other.attr < 1 or other.attr.bit_count() != 1:
        return []
    within = prim("mod", last, b.const(2 * other.attr))
    top = prim("add", prim("sub", last, within), prim("min", prim("add", within, other), b.const(2 * other.attr - 1)))
    return [prim("select", prim("lt", last, other), other, b.zero), top]
