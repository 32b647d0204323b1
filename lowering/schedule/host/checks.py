"""Makes the checks that need only the sizes. Many loops may hoist the same one, and it is still made once."""

from collections import defaultdict
from collections.abc import Iterator

from ikun.lowering.plan import Require, paths
from ikun.lowering.plan.paths import ALWAYS, Path
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Fault, Node


def require_on_host(host: PlanBuilder, ok: Node) -> Iterator[tuple[Node, Path]]:
    """Adds the steps for those in `ok`. Then yields in order the checks that need the device, and when each is made."""
    tree = _CheckTree(host, ok)
    ways: dict[Node, list[Path]] = defaultdict(list, {ok: [ALWAYS]})
    for check in sorted(tree.parts, key=hash, reverse=True):
        ways[check] = paths.simplest(ways[check], host.let)
        for path in ways[check]:
            for part, further in tree.below(check, path):
                ways[part].append(further)
    required: dict[h.Expr, Fault] = {}
    for trap in (check for check in tree.parts if check.op == "trap"):
        for path in ways[trap]:
            required.setdefault(h.call("not", paths.condition([path])), trap.attr)
    host.steps += map(Require, required, required.values())
    made = (check for check in tree.parts if ways[check] == [ALWAYS] and check not in tree.on_device)
    host.scopes[-1].numbers |= dict.fromkeys(made, 1)
    # A check on the device may be safe to make only after those before it, so each way keeps its own order.
    seen, pending = defaultdict[Node, list[Path]](list), [(ok, ALWAYS)]
    while pending:
        check, path = pending.pop()
        if check in tree.on_device and not any(earlier <= path for earlier in seen[check]):
            seen[check].append(path)
            pending += reversed(list(tree.below(check, path)))
            if not tree.parts[check]:
                yield check, path


class _CheckTree:
    """The checks that `ok` joins, and the branches on sizes between them."""

    def __init__(self, host: PlanBuilder, ok: Node) -> None:
        self.parts: dict[Node, tuple[Node, ...]] = {}  # in the order of evaluation
        self._conditions: dict[Node, h.Expr] = {}
        pending = [ok]
        while pending:
            if (check := pending.pop()) in self.parts or check.op == "const" or host.number(check) == 1:
                continue
            if check.op == "if" and (cond := host.expr(check.args[0], is_size=True)) is not None:
                self._conditions[check] = cond
            self.parts[check] = check.args if check.op == "guard" else check.args[1:] * (check in self._conditions)
            pending += reversed(self.parts[check])
        self.on_device: set[Node] = set()  # those that need it, or have a part that does
        for check, parts in sorted(self.parts.items(), key=lambda item: item[0].serial):
            if not self.on_device.isdisjoint(parts) or not (parts or check.op == "trap"):
                self.on_device.add(check)

    def below(self, check: Node, path: Path) -> Iterator[tuple[Node, Path]]:
        for part, holds in zip(self.parts[check], (True, False)):
            ways = paths.taken(path, self._conditions[check], holds) if check in self._conditions else [path]
            yield from ((part, further) for further in ways)
