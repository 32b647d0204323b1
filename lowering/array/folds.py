"""Finds the parallel work in folds and scans, and drops the states that nothing reads."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import inf, prod

from ikun.lowering.analysis.forms import carries_much, is_short
from ikun.lowering.array.fuse import FUSION, varying
from ikun.lowering.array.rewrite import Renamer, Rewrite, Rewriter, Rules
from ikun.lowering.array.simplify import CONSTANTS
from ikun.lowering.target import fits_locally
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.builder import Builder
from ikun.model.ir.monoids import neutral
from ikun.model.ir.node import MONOIDS, SUMMED, Loop, Node, walk
from ikun.model.ir.program import Program

PARALLEL = Rules()
_DEAD_STATE = Rule("dead state", "A loop no longer carries a value that nothing reads.")
_DEEPEST_STEP, _MOST_UNPACKED = 16, 16


class _Local(Rewriter):
    """Rewrites what a rule has just built, and not the whole program upstream of it."""

    def __init__(self, outer: Rewriter, rules: Sequence[Rewrite]) -> None:
        super().__init__(outer.b, rules, Log(outer.log.target))
        self._first_new = len(outer.b)

    def keeps(self, node: Node) -> bool:
        return node.serial < self._first_new and not node.free and node.op != "index"


def _as_operator(b: Builder, step: Node) -> tuple[str, Node, Node] | None:
    """`step` as a monoid and its two operands, however it is spelt."""
    match step.op, step.args:
        case op, (left, right) if op in MONOIDS:
            return op, left, right
        case "sub", (left, right):
            return "add", left, b.prim("neg", right)
        case "fma" | "mul_add", (x, y, addend):
            return "add", addend, b.make("mul", (x, y), SUMMED, step.dtype)
        # An element that may fail is evaluated only as long as the outcome is open, which takes order.
        case "if", (cond, then, b.false) if not then.fallible:
            return "and", cond, then
        case "if", (cond, b.true, otherwise) if not otherwise.fallible:
            return "or", cond, otherwise
        case "if" | "select", (cond, then, otherwise) if step.dtype.is_integer and cond.op in ("lt", "le", "gt", "ge"):
            if cond.args in ((then, otherwise), (otherwise, then)):
                return "min" if (cond.op in ("lt", "le")) == (cond.args[0] is then) else "max", then, otherwise
    return None


def accumulation(
    b: Builder, state: Node, step: Node, init: Node, depth: int = _DEEPEST_STEP
) -> tuple[str, Node] | None:
    """`(monoid, element)` if `step` is `monoid(state, element)`."""
    if not depth or state not in step.free:
        return None
    if step.op == "guard" and state not in step.args[0].free:
        found = accumulation(b, state, step.args[1], init, depth - 1)
        return found and (found[0], b.guard(step.args[0], found[1]))
    if step.op in ("if", "select") and state not in step.args[0].free:
        arms = [None if arm is state else accumulation(b, state, arm, init, depth - 1) for arm in step.args[1:]]
        monoids = {arm[0] for arm in arms if arm}
        if len(monoids) == 1 and all(found or arm is state for found, arm in zip(arms, step.args[1:])):
            monoid = monoids.pop()
            return monoid, b.choose(step.args[0], *(arm[1] if arm else neutral(b, monoid, init) for arm in arms))
    if not (operator := _as_operator(b, step)):
        return None
    monoid, *operands = operator
    carried, element = operands if state in operands[0].free else operands[::-1]
    if state in element.free:
        return None
    if carried is state:
        return monoid, element
    inner = accumulation(b, state, carried, init, depth - 1)
    return (monoid, b.prim(monoid, inner[1], element)) if inner and inner[0] == monoid else None


@PARALLEL.on("part", "associative fold")
def _associative_fold(rw: Rewriter, node: Node) -> Node | None:
    """This state is `op(state, g(element))` for an associative `op`, so it can be folded in parallel."""
    whole = node.args[0]
    loop = Loop.of(whole)
    state, init = loop.states[node.attr], loop.inits[node.attr]
    if not loop.var or state.shape:
        return None
    # A loop that reads no element is a Repeat, whose float sums must keep their order.
    if state.dtype.is_float and not any(loop.var in part.free for part in loop.steps + loop.elements):
        return None
    step = rw.substitute(loop.steps[node.attr], dict(zip(loop.operands, loop.elements)))
    found = accumulation(rw.b, state, step, init)
    if not found or not found[1].free.isdisjoint(loop.states):
        return None
    rw.b.origins |= whole.origins
    return (rw.b.reduce if whole.op == "fold" else rw.b.prefix)(found[0], loop.var, init, found[1])


@PARALLEL.on("part", "keep the best")
def _keep_the_best(rw: Rewriter, node: Node) -> Node | None:
    """These states are all replaced when an element's key beats theirs, which is associative."""
    b, whole = rw.b, node.args[0]
    loop = Loop.of(whole)
    if not loop.var or loop.operands or is_short(whole) or loop.steps[0].op not in ("if", "select"):
        return None
    cond, states = loop.steps[0].args[0], loop.states
    for step, state in zip(loop.steps, states):
        if step.op not in ("if", "select") or step.args[::2] != (cond, state) or state.shape:
            return None
    elements = [step.args[1] for step in loop.steps]
    best = next((at for at, pair in enumerate(zip(elements, states)) if cond.args in (pair, pair[::-1])), None)
    if best is None or cond.op not in ("lt", "gt") or any(not each.free.isdisjoint(states) for each in elements):
        return None
    key, b.origins = elements[best], whole.origins
    if not all(each is key or rw.placement.safe(each) for each in elements):
        return None
    if key.dtype.is_float:  # a NaN never wins, and so must never lead a part
        worst = b.const(-inf if (cond.op == "gt") == (cond.args[0] is key) else inf, key.dtype)
        elements[best] = b.prim("select", b.prim("isnan", key), worst, key)
    operands = tuple(b.state(state.dtype) for state in states)
    wins = b.prim(cond.op, *(operands[best] if arg is key else arg for arg in cond.args))
    steps = tuple(b.prim("select", wins, *pair) for pair in zip(operands, states))
    results = b.loop(whole.op, loop._replace(steps=steps, operands=operands, elements=tuple(elements)))
    return results[int(node.attr)]


@PARALLEL.on("part", "fold each column")
def _fold_each_column(rw: Rewriter, node: Node) -> Node | None:
    """No element of this array state reads another, so each has a loop of its own and they run side by side."""
    b, whole = rw.b, node.args[0]
    loop = Loop.of(whole)
    shape = loop.states[node.attr].shape
    if not loop.var or not shape:
        return None
    column, fused = b.var(shape[0]), _Local(rw, FUSION)

    def narrowed(value: Node) -> Node:
        return fused(b.index(value, column)) if value.shape else value

    arrays = [var for var in loop.states + loop.operands if var.shape]
    if any(var.shape[0] is not shape[0] for var in arrays):
        return None
    shared = (each for step in loop.steps if not step.shape for each in varying(step))
    if any(each.bound and not is_short(each) for each in shared):
        return None  # every column would run that loop for itself
    steps = list(map(narrowed, loop.steps))
    for user in walk(steps, lambda each: bool(each.free)):
        used = [arg for arg in user.args[user.bound :] if arg in arrays]
        # Within a loop that binds the same variable the name means another array, but refusing is always safe.
        if used and (user.op != "index" or user.args[1] is not column):
            return None
    if any(column in step.free for step, state in zip(steps, loop.states) if not state.shape):
        return None
    singles = {var: b.state(var.dtype, var.shape[1:]) for var in arrays}
    spread = {var: b.tabulate([b.var(shape[0])], single) for var, single in singles.items()}
    b.origins = whole.origins
    narrow = Loop(
        loop.var,
        tuple(singles.get(var, var) for var in loop.states),
        tuple(map(narrowed, loop.inits)),
        tuple(rw.substitute(step, spread) for step in steps),
        tuple(singles.get(var, var) for var in loop.operands),
        tuple(map(narrowed, loop.elements)),
    )
    result = b.loop(whole.op, narrow)[node.attr]
    row = [b.var(loop.var.extent)] if whole.op == "scan" else []
    fired, apart = len(rw.log.firings), rw(fused(b.tabulate([*row, column], b.index(result, *row))))
    # If a thread would still carry a large array, whole rounds as launches are more parallel.
    if whole.free or not any(carries_much(each) for each in varying(apart) if each.op == whole.op):
        return apart
    del rw.log.firings[fired:]
    return None


@PARALLEL.on("part", "unpack small state")
def _unpack_small_state(rw: Rewriter, node: Node) -> Node | None:
    """An associative function of small arrays is one of their elements, which threads can exchange."""
    b, whole = rw.b, node.args[0]
    loop = Loop.of(whole)
    shapes = [state.shape for state in loop.states]
    if not loop.var or not loop.operands or not any(shapes) or not all(map(fits_locally, shapes)):
        return None
    if not 0 < sum(prod(size.attr for size in shape) for shape in shapes) <= _MOST_UNPACKED or any(
        b.zero in s for s in shapes
    ):
        return None
    fused = _Local(rw, [*FUSION, *CONSTANTS])

    def rows(value: Node, like: Node) -> list[Node]:
        return [fused(b.index(value, b.const(at))) for at in range(like.shape[0].attr)] if like.shape else [value]

    def unpacked(values: Iterable[Node]) -> tuple[Node, ...]:
        return tuple(row for value, state in zip(values, loop.states) for row in rows(value, state))

    variables = {
        var: [b.state(var.dtype, var.shape[1:]) for _ in rows(var, var)] for var in loop.states + loop.operands
    }
    packed = {var: b.stack(parts) if var.shape else parts[0] for var, parts in variables.items()}
    states, operands = (tuple(part for var in side for part in variables[var]) for side in (loop.states, loop.operands))
    steps = unpacked(fused(rw.substitute(step, packed)) for step in loop.steps)
    b.origins = whole.origins
    results = b.loop(whole.op, Loop(loop.var, states, unpacked(loop.inits), steps, operands, unpacked(loop.elements)))
    state, row = loop.states[node.attr], [b.var(loop.var.extent)] if whole.op == "scan" else []
    parts = [b.index(results[states.index(part)], *row) for part in variables[state]]
    return fused(b.tabulate(row, b.stack(parts) if state.shape else parts[0]))


def parallelise(program: Program, log: Log) -> Program:
    if not any(root.depth for root in program.roots):
        return program
    return Rewriter(program.builder, [*PARALLEL, *(FUSION if program.fused else ())], log).program(program)


class _Pruner(Renamer):
    def __init__(self, program: Program, log: Log) -> None:
        super().__init__(program.builder)
        self._log = log
        self._read: dict[Node, set[int]] = defaultdict(set)
        for node in walk(program.roots):
            if node.op == "part":
                self._read[node.args[0]].add(node.attr)

    def leaves(self, node: Node) -> bool:
        return node.op != "part"

    def finish(self, old: Node, new: Node) -> Node:
        if old.op != "part" or old.args[0] not in self._read or new.args[0].attr != old.args[0].attr:
            return new
        whole = new.args[0]
        loop = Loop.of(whole)
        live = _live_states(loop, self._read[old.args[0]])
        if len(live) == len(loop.states):
            return new
        columns = (loop.states, loop.inits, loop.steps, loop.operands, loop.elements)
        states, inits, steps, operands, elements = (tuple(c[k] for k in live if c) for c in columns)
        self.b.origins = whole.origins
        smaller = Loop(loop.var, states, inits, steps, operands, elements, loop.condition)
        result = self.b.loop(whole.op, smaller)[live.index(old.attr)]
        result.label = new.label
        self._log.fired(_DEAD_STATE, whole.origins, new, result)
        return result


def _live_states(loop: Loop, read: set[int]) -> list[int]:
    live = set(read)
    while True:
        used = frozenset[Node]().union(
            *(loop.steps[k].free for k in live), loop.condition.free if loop.condition else ()
        )
        needed = {k for variables in (loop.states, loop.operands) for k, var in enumerate(variables) if var in used}
        if needed <= live:
            return sorted(live)
        live |= needed


def prune(program: Program, log: Log) -> Program:
    return _Pruner(program, log).program(program) if any(root.depth for root in program.roots) else program
