"""Values that stay in registers between passes over the same elements."""

from collections.abc import Iterable, Sequence

from ikun.lowering.kernel.ir import Value
from ikun.lowering.placement import Need
from ikun.lowering.schedule.coder import Coder
from ikun.lowering.schedule.forms import evaluated, is_loop
from ikun.model.ir.node import Node, subscripts


class Held:
    """Keeps in registers what one pass over a thread's strips computes and a later one needs."""

    def __init__(self, code: Coder, var: Node, count: Value) -> None:
        self._code, self._var, self._count = code, var, count
        self.arrays: dict[Node, Value] = {}
        self._new: list[Node] = []

    def plan(self, now: Sequence[Node], later: Sequence[Node]) -> None:
        """Makes room for what the pass that evaluates `now` will keep."""
        self._new = worth_keeping(self._code, self._var, now, later, self.arrays)
        for node in self._new:
            name = node.label or (
                self._code.host.where(subscripts(node)[0]).buffer if _is_load(self._code, node) else "value"
            )
            self.arrays[node] = self._code.k.local(node.dtype.working, self._count, f"{name}_held")

    @property
    def ready(self) -> list[Node]:
        return [node for node in self.arrays if node not in self._new]

    def recall(self, place: Value) -> None:
        for node in self.ready:
            self._code.define(node, self._code.k.load(self.arrays[node], place))

    def keep(self, place: Value) -> None:
        for node in self._new:
            self._code.k.store(self.arrays[node], place, self._code.value(node))


def _is_load(code: Coder, node: Node) -> bool:
    return node.op == "index" and code.from_host(subscripts(node)[0])


def worth_keeping(
    code: Coder, var: Node, now: Sequence[Node], later: Sequence[Node], held: Iterable[Node]
) -> list[Node]:
    """The last values that both `now` and `later` need, and that take a load to compute."""
    placement, old = code.placement, set(held)
    computed = evaluated(placement, now, lambda node: var not in node.free or node in old)
    from_memory = set(old)
    for node in reversed(computed):
        if node.op == "index" or is_loop(node) or not from_memory.isdisjoint(node.args):
            from_memory.add(node)
    available = {n for n, need in computed.items() if need is Need.ALWAYS and n in from_memory and _is_scalar(n)}
    wanted: dict[Node, None] = {}

    def stop(node: Node) -> bool:
        if node in available:
            wanted[node] = None
        return var not in node.free or node in old or node in wanted

    evaluated(placement, later, stop)
    return list(wanted)


def _is_scalar(node: Node) -> bool:
    return not node.shape and node.op not in ("fold", "scan", "while")
