"""Where each node is evaluated: once if it can be, out of loops, and never where it might fail for no reason."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from heapq import heappop, heappush
from typing import Generic, NamedTuple, TypeVar

from ikun.lowering.analysis.ranges import Ranges
from ikun.model.ir.node import CONTEXTS, Loop, Node, bottom_up, nest, subscripts, walk

Tag = TypeVar("Tag")
_DEEPEST_ARM = 6  # past this many nested arms, what is safe to evaluate is evaluated outside them


class Need(IntEnum):
    """How surely a node is evaluated when its user is (in a loop: when there is a round)."""

    MAYBE = 0
    UNLESS_STOPPED = 1  # behind a check: if it is not evaluated, the run fails anyway
    ALWAYS = 2


class Body(NamedTuple):
    """What a loop evaluates in a round."""

    inside: dict[Node, Need]  # what depends on its variables, but not on those of a loop within it
    captured: dict[Node, Need]  # the largest parts that do not


def outside(node: Node) -> Sequence[Node]:
    """The arguments that `node` evaluates once, before anything else."""
    match node.op:
        case "var" | "state" | "input":
            return ()
        case "index":
            array, indices = subscripts(node)
            return (array, *indices)
        case "mark" if node.attr.kind in CONTEXTS:
            return ()  # what is inside is evaluated there, and so not here
        case "if" if _checks_divisor(node):
            return (node.args[0], node.args[1].args[0])
        case "if" | "guard":
            return node.args[:1]
        case "tabulate" | "positions":
            return (node.args[0].extent,)
        case "reduce" | "prefix" | "sort":
            return (node.args[0].extent, node.args[1])
        case "fold" | "scan" | "while":
            loop = Loop.of(node)
            return (loop.var.extent, *loop.inits) if loop.var else loop.inits
        case "scatter":
            return (
                node.args[node.bound],
                *(var.extent for var in node.args[: node.bound] if var.extent.free <= node.free),
            )
    return node.args


def repeated(loop: Node) -> dict[Node, Need]:
    """The arguments that `loop` evaluates in each round."""
    if loop.op in ("fold", "scan", "while"):
        parts = Loop.of(loop)
        if parts.condition:
            return dict.fromkeys(parts.steps, Need.MAYBE) | {parts.condition: Need.ALWAYS}
        return dict.fromkeys(parts.steps + parts.elements, Need.ALWAYS)
    if loop.op == "scatter":
        valid, *update = loop.args[loop.bound + 1 :]
        return dict.fromkeys(update, _behind(valid)) | {valid: Need.ALWAYS}
    return {loop.args[2 if loop.op in ("reduce", "prefix", "sort") else 1]: Need.ALWAYS}


def round_variables(loop: Node) -> list[Node]:
    """The indices of a loop's rounds; for a map, with those of the maps directly inside it."""
    return nest(loop)[0] or [var for var in loop.args[: loop.bound] if var.op == "var"]


def checks(ok: Node) -> Iterator[Node]:
    """The single checks that `ok` joins, in order."""
    pending, seen = [ok], set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if node.op == "guard":
                pending += reversed(node.args)
            else:
                yield node


def _behind(ok: Node) -> Need:
    if ok.op == "const":
        return Need.ALWAYS if ok.attr else Need.MAYBE
    # A check with no variables may be all that makes an array outside the loop safe to compute.
    only_checks = all(check.free and (check.op == "force" or _traps(check)) for check in checks(ok))
    return Need.UNLESS_STOPPED if only_checks else Need.MAYBE


def _checks_divisor(choice: Node) -> bool:
    """Whether this is a checked division. Its dividend does not wait for the check, so chains of them do not nest."""
    cond, then, otherwise = choice.args
    return otherwise.op == "trap" and then.op in ("div", "floordiv", "mod") and cond.args[:1] == then.args[1:]


def _traps(choice: Node) -> bool:
    return choice.op == "if" and "trap" in (choice.args[1].op, choice.args[2].op)


class Placement:
    def __init__(self) -> None:
        self.ranges = Ranges()
        self._bodies: dict[Node, Body] = {}
        self._safe: dict[Node, bool] = {}

    def safe(self, node: Node) -> bool:
        """Whether `node` may be evaluated where it is not needed."""
        return not node.fallible and bottom_up(node, self._safe, _operands, self._is_safe)

    def checks_itself(self, node: Node) -> bool:
        """Whether `node` may fail, but relies on no check round it to keep within its arrays."""
        found = walk([node], lambda part: bool(part.free) and not _traps(part) and part.op != "guard")
        return all(map(self._is_safe_alone, found))

    def _is_safe(self, node: Node) -> bool:
        # A loop is not `fallible` for the sake of its extent, which is among its operands.
        return not node.fallible and all(self._safe[arg] for arg in _operands(node)) and self._is_safe_alone(node)

    def _is_safe_alone(self, node: Node) -> bool:
        # A count that comes from data may be as good as endless.
        if not all(self.ranges.is_length(var.extent) for var in node.args[: node.bound] if var.op == "var"):
            return False
        if node.op == "index":
            return self.ranges.in_range(node.args[1], node.args[0].shape[0])
        if node.op == "sort":
            return self.ranges.nonnegative(self.ranges.form(node.args[0].extent) - self.ranges.form(node.args[1]))
        if node.op == "scatter":
            indices = node.args[node.bound + 3 :]
            return all(map(self.ranges.in_range, indices, node.shape))
        if node.op in ("quotient", "remainder"):
            # Outside its arm the dividend may be negative, and the result then is not what the ranges take it for.
            facts = self.ranges.running(node)
            return self.ranges.at_least(node.args[0], 0, facts) and self.ranges.at_least(node.args[1], 1, facts)
        return True

    def uses(self, node: Node) -> Iterator[tuple[Node, Need]]:
        """What `node` evaluates from its own scope."""
        for arg in outside(node):
            yield arg, Need.ALWAYS
        if node.op == "if":
            need = Need.UNLESS_STOPPED if _traps(node) and node.args[0].free else Need.MAYBE
            yield from ((arm, need) for arm in node.args[1:])
        elif node.op == "guard":
            yield node.args[1], _behind(node.args[0])
        elif node.bound or node.op == "scatter":
            yield from self.body(node).captured.items()

    def body(self, loop: Node) -> Body:
        if loop not in self._bodies:
            variables = loop.args[: loop.bound]
            body, sweep = Body({}, {}), Sweep[Need]()
            for root, need in repeated(loop).items():
                sweep.add(root, need)
            for node, needs in sweep:
                need = max(needs)
                # Maps directly inside one another fill one array, even if the inner is the same in every round.
                nested = node.op == loop.op == "tabulate" and node is loop.args[1]
                if node.free.isdisjoint(variables) and not nested:
                    body.captured[node] = need
                    continue
                body.inside[node] = need
                for arg, arg_need in self.uses(node):
                    skipped = not nested and self.may_skip(node, arg)
                    sweep.add(arg, Need.MAYBE if skipped else min(need, arg_need))
            self._bodies[loop] = body
        return self._bodies[loop]

    def may_skip(self, loop: Node, arg: Node) -> bool:
        """Whether `arg` is only for the rounds of `loop`, and there may be none."""
        extents = (var.extent for var in round_variables(loop))
        return bool(loop.bound) and arg not in outside(loop) and not all(self.ranges.at_least(n, 1) for n in extents)

    def here(self, roots: Iterable[Node], known: Callable[[Node], bool]) -> list[Node]:
        """The nodes to evaluate in the present scope to get `roots`, in order. Arms and loop bodies do the rest.

        Loops that do not depend on one another come out side by side, so that they can share their rounds.
        """
        placed, sweep = [], Sweep[_Use]()
        for root in roots:
            sweep.add(root, _HERE)
        for node, uses in sweep:
            if known(node):
                continue
            if _HERE in uses or self._lifts(node, uses):
                placed.append(node)
                self._open(node, sweep)
                continue
            for arg, need in self.uses(node):
                sure = need is Need.ALWAYS and (not node.bound or arg in outside(node))
                for use in uses:
                    nested = min(use.nested + (not sure), _DEEPEST_ARM)
                    sweep.add(arg, _Use(use.user, use.arm, use.sure and sure, nested, use.looped))
        return sorted(placed, key=lambda node: (node.depth, node.op not in _SIDE_BY_SIDE, node.serial))

    def _open(self, node: Node, sweep: "Sweep[_Use]") -> None:
        for arg in outside(node):
            sweep.add(arg, _HERE)
        if node.op in ("if", "guard"):
            for arm, arg in enumerate(node.args[1:]):
                sweep.add(arg, _Use(node, arm, node.op == "if", 1, False))
        elif node.bound or node.op == "scatter":
            for arg in self.body(node).captured:
                sweep.add(arg, _Use(node, 0, False, 1, True))

    def _lifts(self, node: Node, uses: set["_Use"]) -> bool:
        if any(use.sure and _Use(use.user, 1 - use.arm, True, 1, False) in uses for use in uses):
            return True
        arms = {use[:2] for use in uses}
        worthwhile = len(arms) > 1 or any(use.looped or use.nested == _DEEPEST_ARM for use in uses)
        return worthwhile and self.safe(node)


class Sweep(Generic[Tag]):
    """Yields each node once, after all its users, with the tags that they gave it."""

    def __init__(self) -> None:
        self._tags: dict[Node, set[Tag]] = {}
        self._heap: list[tuple[int, Node]] = []

    def add(self, node: Node, tag: Tag) -> None:
        if node not in self._tags:
            self._tags[node] = set()
            heappush(self._heap, (-node.serial, node))
        self._tags[node].add(tag)

    def __iter__(self) -> Iterator[tuple[Node, set[Tag]]]:
        while self._heap:
            _, node = heappop(self._heap)
            yield node, self._tags.pop(node)


_SIDE_BY_SIDE = ("reduce", "prefix", "scan", "fold")


class _Use(NamedTuple):
    """A use from within an arm or the body of `user`, a node that is placed here."""

    user: Node | None
    arm: int
    sure: bool  # evaluated whenever that arm is
    nested: int
    looped: bool


_HERE = _Use(None, 0, True, 0, False)


def _operands(node: Node) -> Sequence[Node]:
    if node.bound:
        return (*outside(node), *node.args[node.bound :])
    return () if node.op in ("var", "state", "input") else node.args
