"""Values that stay in registers between passes over the same elements."""

from collections.abc import Iterable, Mapping, Sequence

from ikun.lowering.analysis.forms import evaluated, is_loop
from ikun.lowering.analysis.placement import Need, Placement
from ikun.lowering.kernel.ir import Pointer, Value
from ikun.lowering.plan import Record
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.model.ir.node import COMPARISONS, Node, subscripts

_NAMES = {"exp": "exp", "sub": "difference", "add": "sum", "mul": "product", "index": "element"}
_NAMES |= dict.fromkeys(COMPARISONS, "keep")


class RegisterCache:
    """Keeps in registers what one pass over a thread's strips computes and a later one needs."""

    def __init__(self, code: ScalarCodegen, var: Node, count: Value) -> None:
        self._code, self._var, self._count = code, var, count
        self.arrays: dict[Node, Value] = {}
        self._earlier: list[Node] = []
        self._new: list[Node] = []

    def plan(self, now: Sequence[Node], later: Sequence[Node], packs: Mapping[Node, Value]) -> None:
        """Starts the pass that evaluates `now` from `packs`, and makes room for what it will keep."""
        self._earlier, self._new = list(self.arrays), []
        for node in worth_keeping(self._code.placement, self._var, now, later, self._earlier):
            if node in packs:
                self.arrays[node] = packs[node]
            else:
                self._new.append(node)
                name = f"{node.label or _NAMES.get(node.op, 'value')}_held"
                self.arrays[node] = self._code.k.local(node.dtype.working, self._count, name)

    def recall(self, place: Value) -> None:
        code = self._code
        for node in self._earlier:
            is_pack = isinstance(pointer := self.arrays[node].type, Pointer) and isinstance(pointer.element, Record)
            field = code.host.where(subscripts(node)[0]).field if is_pack else None
            code.define(node, code.k.cast(code.k.load(self.arrays[node], place, field), node.dtype.working))

    def keep(self, place: Value) -> None:
        for node in self._new:
            self._code.k.store(self.arrays[node], place, self._code.value(node))


def worth_keeping(
    placement: Placement, var: Node, now: Sequence[Node], later: Sequence[Node], held: Iterable[Node]
) -> list[Node]:
    """The last values that both `now` and `later` need, and that take a load to compute."""
    old = set(held)
    computed = evaluated(placement, now, lambda node: var not in node.free or node in old)
    from_memory = set(old)
    for node in reversed(computed):
        if node.op == "index" or is_loop(node) or not from_memory.isdisjoint(node.args):
            from_memory.add(node)
    available = {n for n, need in computed.items() if need is Need.ALWAYS and n in from_memory and _is_value(n)}
    wanted: dict[Node, None] = {}

    def stop(node: Node) -> bool:
        if node in available:
            wanted[node] = None
        return var not in node.free or node in old or node in wanted

    evaluated(placement, later, stop)
    return list(wanted)


def _is_value(node: Node) -> bool:
    """Whether `node` is a value of its own: a half that is widened is not, since it is already held as a float."""
    widened = node.op == "cast" and node.dtype is node.args[0].dtype.working
    return not node.shape and node.op not in ("fold", "scan", "while") and not widened
