"""What ops do to memory, with their regions taken into account."""

from dataclasses import dataclass, field

from ikun.lowering.kernel.ir import Op, Pointer, Region, Value
from ikun.lowering.kernel.ops import OPS, PURE


@dataclass(slots=True)
class Effects:
    """`reads` and `writes` hold roots: a kernel's buffers, and the results of ops that allocate."""

    reads: set[Value] = field(default_factory=set)
    writes: set[Value] = field(default_factory=set)
    side_effects: bool = False
    synchronises: bool = False
    convergent: bool = False

    def may_change(self, root: Value) -> bool:
        """Whether a load of `root` may give another value afterwards."""
        pointer = root.type
        assert isinstance(pointer, Pointer)
        return root in self.writes or (self.synchronises and pointer.writable and pointer.space != "local")


_NONE = Effects()


class Memory:
    """Answers for the ops of one kernel body."""

    def __init__(self, body: Region) -> None:
        self._roots: dict[Value, Value] = {}
        self._effects: dict[Op, Effects] = {}
        for op in body.walk():
            position = OPS[op.name].aliases
            if position is not None:
                self._roots[op.results[0]] = self.root(op.operands[position])

    def root(self, pointer: Value) -> Value:
        return self._roots.get(pointer, pointer)

    def effects(self, op: Op) -> Effects:
        if op.name in PURE:
            return _NONE
        if op not in self._effects:
            definition = OPS[op.name]
            found = self._effects[op] = Effects(
                {self.root(op.operands[position]) for position in definition.reads},
                {self.root(op.operands[position]) for position in definition.writes},
                definition.side_effects,
                definition.synchronises,
                definition.convergent,
            )
            for inner in (self.effects(inner) for region in op.regions for inner in region.ops):
                if inner is not _NONE:
                    found.reads |= inner.reads
                    found.writes |= inner.writes
                    found.side_effects |= inner.side_effects
                    found.synchronises |= inner.synchronises
                    found.convergent |= inner.convergent
        return self._effects[op]
