"""Removes the checks that range analysis can prove, and moves those on sizes out to the host."""

from functools import reduce

from ikun.lowering.analysis.offsets import exactly_over
from ikun.lowering.analysis.placement import checks
from ikun.lowering.array.extremes import at_extremes, sure_checks
from ikun.lowering.array.fuse import pick
from ikun.lowering.array.rewrite import Rewriter, Rules, replaced
from ikun.lowering.array.simplify import CONSTANTS, is_const
from ikun.lowering.trace import Log
from ikun.model.ir.node import COMPARISONS, CONTEXTS, PRIMITIVES, Loop, Node, walk
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.program import Program
from ikun.model.ir.scalars import I64, U64

RANGES, HOISTING = Rules(), Rules()


@RANGES.on(COMPARISONS, "proved comparison")
def _proved_comparison(rw: Rewriter, node: Node) -> Node | None:
    """The ranges of the operands settle this comparison, so a check that rests on it goes."""
    # A remainder may be known to be 0, and yet divide by zero.
    verdict = None if node.fallible and node.op in ("eq", "ne") else rw.ranges.decide(node)
    return None if verdict is None else rw.b.true if verdict else rw.b.false


@RANGES.on("if", "proved choice")
def _proved_choice(rw: Rewriter, node: Node) -> Node | None:
    """Inside a loop its size is at least 1, which settles this choice or check."""
    cond = node.args[0]
    verdict = rw.ranges.decide(cond, rw.ranges.running(node)) if node.free != cond.free else None
    return None if verdict is None else node.args[1 if verdict else 2]


@RANGES.on("if", "in range unless empty")
def _in_range_unless_empty(rw: Rewriter, node: Node) -> Node | None:
    """This index is in range whenever the array has an element, so that is all there is to check."""
    b, ranges, (cond, then, otherwise) = rw.b, rw.ranges, node.args
    *lower, upper = cond.args if cond.op == "and" else [cond]
    if otherwise.op != "trap" or upper.op != "lt" or not upper.args[0].free or upper.args[1].free:
        return None
    index, length = upper.args
    if index.dtype is not I64 or lower not in ([], [b.prim("le", b.zero, index)]):
        return None
    not_empty = [ranges.form(length) - 1]
    inside = ranges.decide(upper, not_empty) and ranges.at_least(index, 0, not_empty if lower else ())
    return b.choose(b.prim("lt", b.zero, length), then, otherwise) if inside else None


@RANGES.on("min max", "needless clamp")
def _needless_clamp(rw: Rewriter, node: Node) -> Node | None:
    """One operand of this `min` or `max` always wins."""
    if not node.dtype.is_integer or all(map(_is_nested_extreme, node.args)):  # a sorting network has no limit to prove
        return None
    if rw.log.target.gpu and node.dtype is I64 and _shifts_outwards(node):
        return None
    for low, high in (node.args, node.args[::-1]):
        if rw.ranges.nonnegative(rw.ranges.form(high) - rw.ranges.form(low), rw.ranges.running(node)):
            return low if node.op == "min" else high
    return None


@RANGES.on("quotient remainder", "known digits")
def _known_digits(rw: Rewriter, node: Node) -> Node | None:
    """`(n * i + j) // n` is `i` if `j` is below `n`, so a reshape and its undoing need no division."""
    b, (dividend, divisor), facts = rw.b, node.args, rw.ranges.running(node)
    if divisor.free or node.dtype is not I64 or dividend.fallible or divisor.fallible:
        return None
    whole, unit = rw.ranges.form(dividend), rw.ranges.form(divisor)
    terms = (Polynomial({atoms: n}) for atoms, n in whole.terms.items() if atoms)
    high = sum(filter(None, (exactly_over(term, unit) for term in terms)), Polynomial({}))
    low = whole - high * unit
    if not high.terms or not all(rw.ranges.nonnegative(each, facts) for each in (low, unit - low - 1)):
        return None
    return (high if node.op == "quotient" else low).build(b)


def _shifts_outwards(clamp: Node) -> bool:
    """A shift of a clamped index keeps its own clamp, so that a stencil's stages look alike wherever they are read."""
    shifted = Polynomial.of(clamp.args[0])
    is_nested = any(atom.op in ("min", "max") and atom.free for atom in shifted.atoms)
    return is_nested and (shifted.offset > 0 if clamp.op == "min" else shifted.offset < 0)


def _is_nested_extreme(node: Node) -> bool:
    return node.op in ("min", "max") and all(arg.op in ("min", "max") for arg in node.args)


@RANGES.on("floordiv div mod", "plain division")
def _plain_division(rw: Rewriter, node: Node) -> Node | None:
    """With no negative operand, the machine's division already rounds down."""
    dividend, divisor = node.args
    if node.dtype.is_float or not rw.ranges.at_least(dividend, 0):
        return None
    if not rw.ranges.at_least(divisor, 1, rw.ranges.running(dividend)):
        return None
    return rw.b.prim("remainder" if node.op == "mod" else "quotient", dividend, divisor)


@RANGES.on("tabulate", "all items")
def _all_items(rw: Rewriter, node: Node) -> Node | None:
    """A map that lists a few folds needs them all, so they are computed together and one is selected."""
    b, (var, chain), items = rw.b, node.args, list[Node]()
    while chain.op == "if" and chain.args[0] is b.prim("eq", var, b.const(len(items))):
        items.append(chain.args[1])
        chain = chain.args[2]
    items.append(chain)
    is_listed = len(items) > 1 and is_const(var.extent, len(items)) and not any(var in item.free for item in items)
    if not is_listed or chain.shape or not any(item.depth and item.fallible for item in items):
        return None
    return b.tabulate([var], pick(b, var, items, eager=True))


def _joined(rw: Rewriter, oks: list[Node]) -> Node:
    return reduce(rw.b.guard, dict.fromkeys(oks), rw.b.true)


def _peel(rw: Rewriter, node: Node) -> tuple[list[Node], Node]:
    """The checks in front of `node` that use no variable, and `node` without them."""
    if node.op != "guard":
        return [], node
    ok, value = node.args
    if not ok.free:
        return [ok], value
    closed, others = list[Node](), list[Node]()
    for check in checks(ok):
        # A later check may be safe to evaluate only once an earlier one has passed.
        movable = not check.free and (not others or not check.depth)
        (closed if movable else others).append(check)
    return (closed, rw.b.guard(_joined(rw, others), value)) if closed else ([], node)


@HOISTING.on("if", "check on sizes")
def _check_on_sizes(rw: Rewriter, node: Node) -> Node | None:
    """This check is on sizes and integer inputs alone, so the host can make it."""
    cond, then, otherwise = node.args
    if otherwise.op != "trap" or cond.free or not then.free or cond.depth or cond.fallible:
        return None
    if not isinstance(rw, _Hoister) or otherwise.attr in rw.in_filters:
        return None
    on_host = not any(part.shape or part.dtype.is_float or part.dtype is U64 for part in walk([cond]))
    return rw.b.guard(rw.b.check(cond, otherwise.attr), then) if on_host else None


@HOISTING.on("guard", "join checks")
def _join_checks(rw: Rewriter, node: Node) -> Node | None:
    """Checks in a row become one."""
    first, inner = node.args
    if inner.op != "guard":
        return None
    second, value = inner.args
    repeats = second is first or (second.op == "guard" and first in second.args)
    return rw.b.guard(second if repeats else rw.b.guard(first, second), value)


@HOISTING.on(PRIMITIVES | {"index", "mark", "if", "reduce", "prefix", "sort"}, "check first")
def _check_first(rw: Rewriter, node: Node) -> Node | None:
    """A check that is the same for every element moves out of the expression."""
    movable = node.fallible and not (node.op == "mark" and node.attr.kind in CONTEXTS)
    strict = [0] if node.op == "if" else [1] if node.bound else range(len(node.args))
    peeled = [_peel(rw, arg) if at in strict else ([], arg) for at, arg in enumerate(node.args)] if movable else []
    oks = [ok for found, _ in peeled for ok in found]
    return rw.b.guard(_joined(rw, oks), rw.b.remake(node, [bare for _, bare in peeled])) if oks else None


@HOISTING.on("tabulate reduce prefix scatter", "check the extremes")
def _check_extremes(rw: Rewriter, node: Node) -> Node | None:
    """An index that only rises or falls is in range in every round if it is in the first and the last."""
    assert isinstance(rw, _Hoister)
    for var in node.args[: node.bound] if node.fallible else ():
        if any(var in other.extent.free for other in node.args[: node.bound]) or var.extent.fallible:
            continue
        for check in sure_checks(node, var):
            if check.args[2].attr not in rw.in_filters and (cond := at_extremes(rw, check.args[0], var)):
                rw.b.origins, parts = check.origins, node.args[node.bound :]
                parts = tuple(replaced(rw.b, parts, {check: rw.b.choose(cond, *check.args[1:])}))
                rw.b.origins = node.origins
                return rw.b.remake(node, [*node.args[: node.bound], *parts])
    return None


@HOISTING.on("tabulate reduce prefix sort scatter", "check once")
def _check_once(rw: Rewriter, node: Node) -> Node | None:
    """A check that is the same in every round is made once, before the loop, if there is a round."""
    b, args, extents = rw.b, list(node.args), [var.extent for var in node.args[: node.bound]]
    at = node.bound + 1 if node.op == "scatter" else -1
    oks, args[at] = _peel(rw, args[at])
    if not oks or any(not extent.free <= node.free for extent in extents):
        return None
    ok = _joined(rw, oks)
    for var in node.args[: node.bound]:
        ok = _if_any_round(rw, var, ok)
    return b.guard(ok, b.remake(node, args))


@HOISTING.on("part", "check before the loop")
def _check_before_loop(rw: Rewriter, node: Node) -> Node | None:
    """A check on a loop's start is made before it, and so is one that every round repeats, if there is a round."""
    b, whole = rw.b, node.args[0]
    if not whole.fallible or not whole.free:
        return None
    loop, args, oks = Loop.of(whole), list(whole.args), list[Node]()
    for at in range(whole.bound, len(args)):
        is_start = at < whole.bound + len(loop.inits)
        if is_start or loop.var:
            found, args[at] = _peel(rw, args[at])
            oks += found if is_start or not loop.var else [_if_any_round(rw, loop.var, ok) for ok in found]
    return b.guard(_joined(rw, oks), b.part(b.remake(whole, args), node.attr)) if oks else None


def _if_any_round(rw: Rewriter, var: Node, ok: Node) -> Node:
    return rw.b.choose(rw.b.prim("gt", var.extent, rw.b.zero), ok, rw.b.true)


class _Hoister(Rewriter):
    def __init__(self, program: Program, log: Log) -> None:
        super().__init__(program.builder, [*HOISTING, *CONSTANTS], log)
        # A Filter counts as it goes only if it and its count have one condition. The host waits for that in any case.
        conditions = [node.args[1] for node in walk(program.roots) if node.op == "positions"]
        choices = (node for node in walk(conditions, lambda node: bool(node.free)) if node.op == "if")
        self.in_filters = {choice.args[2].attr for choice in choices if choice.args[2].op == "trap"}


def hoist_checks(program: Program, log: Log) -> Program:
    if not any(root.fallible for root in program.roots):
        return program
    hoisted = _Hoister(program, log).program(program)
    for user in walk(hoisted.roots):
        for trap in (arg for arg in user.args if arg.op == "trap"):
            where = "for each element" if user.free else "once"
            log.remark([trap.attr.node], f"A check is kept, and made {where}: {trap.attr.message}")
    return hoisted
