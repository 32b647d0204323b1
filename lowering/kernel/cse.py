"""Computes each value once: equal ops are merged, and what a loop does not change is moved before it."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from ikun.lowering.kernel.effects import Memory
from ikun.lowering.kernel.ir import INDEX, SMALL, Kernel, Op, Pointer, Region, Value
from ikun.lowering.kernel.ops import LOOPS, OPS, PURE
from ikun.lowering.kernel.rewrite import substituted, with_ops
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.node import MATHS
from ikun.model.ir.scalars import BOOL

SAME_VALUE = Rule("same value", "An op that repeats an earlier one uses its result.")
SAME_LOAD = Rule("same load", "A load of memory that nothing has written since an equal load uses its result.")
INVARIANT = Rule("loop invariant", "Arithmetic that is the same in every round, and cannot fail, runs before the loop.")
_DIVISIONS = ("quotient", "remainder")
_SLOW = MATHS | {"truediv", "div", "floordiv", "mod", "pow"}  # worth moving even out of a loop that is unrolled


def share(kernel: Kernel, log: Log) -> Region:
    return _Sharer(kernel, log).region(kernel.body)


class _Sharer:
    def __init__(self, kernel: Kernel, log: Log) -> None:
        self.log, self.memory = log, Memory(kernel.body)
        self.replaced: dict[Value, Value] = {}
        self.seen: dict[Hashable, tuple[list[Op], int]] = {}
        self.writes: Counter[Value | None] = Counter()  # so far, to each root; None counts barriers

    def key(self, op: Op) -> Hashable:
        if op.name in PURE:
            operands = frozenset(op.operands) if OPS[op.name].commutative else op.operands
            return op.name, operands, repr(op.attr), op.results[0].type
        pointer = op.operands[0].type if op.name == "load" else None
        if not isinstance(pointer, Pointer):
            return None
        others = self.writes[None] if pointer.writable and pointer.space != "local" else 0
        return op.operands, op.attr, self.writes[self.memory.root(op.operands[0])], others

    def note_writes(self, op: Op) -> None:
        effects = self.memory.effects(op)
        self.writes.update(effects.writes)
        self.writes[None] += effects.synchronises

    def region(self, region: Region) -> Region:
        ops: list[Op] = []
        own = []
        for original in region.ops:
            op = substituted(original, self.replaced)
            key = self.key(op)
            if OPS[op.name].isolated:
                outer, self.seen = self.seen, {}
                ops.append(substituted(op, {}, list(map(self.region, op.regions))))
                self.seen = outer
            elif key is None:
                if op.name in LOOPS or not op.regions:  # a later round sees the writes of all of the loop
                    self.note_writes(original)
                ops.append(substituted(op, {}, list(map(self.region, op.regions))) if op.regions else op)
            elif key in self.seen:
                self.merge(op, *self.seen[key])
            else:
                self.seen[key] = ops, len(ops)
                own.append(key)
                ops.append(op)
        for key in own:
            del self.seen[key]
        return with_ops(region, ops, self.replaced)

    def merge(self, op: Op, ops: list[Op], place: int) -> None:
        first = ops[place]
        if not op.origins <= first.origins:
            ops[place] = replace(first, origins=first.origins | op.origins)
        self.replaced[op.results[0]] = first.results[0]
        self.log.fired(SAME_LOAD if op.name == "load" else SAME_VALUE, op.origins, op, first)


def hoist(kernel: Kernel, log: Log) -> Region:
    memory = Memory(kernel.body)

    def rewritten(region: Region, divisors: frozenset[Value]) -> Region:
        """`divisors` have been divided by on the way here, so they are not 0."""
        ops: list[Op] = []
        for op in region.ops:
            if not op.regions:
                divisors |= set(op.operands[1:] if op.name in _DIVISIONS else ())
                ops.append(op)
                continue
            regions = [rewritten(inner, frozenset() if OPS[op.name].isolated else divisors) for inner in op.regions]
            if op.name in LOOPS:
                for at, body in enumerate(regions):
                    moved = _invariant(body, memory, op, divisors)
                    for each in moved:
                        log.fired(INVARIANT, each.origins, each)
                    ops += moved
                    regions[at] = with_ops(body, [each for each in body.ops if each not in moved], {})
            ops.append(substituted(op, {}, regions))
        return with_ops(region, ops, {})

    return rewritten(kernel.body, frozenset())


def _invariant(body: Region, memory: Memory, loop: Op, divisors: frozenset[Value]) -> dict[Op, None]:
    """The ops to move, in order. Offsets, tests and conversions move only with what needs them: alone they cost next
    to nothing, and read better where they are used."""
    varying, movable = set(body.arguments), []
    changed = memory.effects(loop).writes
    for op in body.ops:
        reads_variable = op.name == "load" and len(op.operands) == 1 and _is_local(op.operands[0])
        safe = OPS[op.name].speculatable or (reads_variable and memory.root(op.operands[0]) not in changed)
        safe = safe or (op.name in _DIVISIONS and op.operands[1] in divisors)
        if safe and varying.isdisjoint(op.operands):
            movable.append(op)
        else:
            varying.update(op.results)
    needed: set[Value] = set()
    moved = []
    for op in reversed(movable):
        cheap = op.name not in _SLOW if loop.attr == "full" else op.name in ("load", "cast", "copy") or not op.operands
        costs = op.name in _DIVISIONS or (not cheap and op.results[0].type not in (INDEX, SMALL, BOOL))
        if costs or op.results[0] in needed:
            needed.update(op.operands)
            moved.append(op)
    return dict.fromkeys(reversed(moved))


def _is_local(pointer: Value) -> bool:
    return isinstance(pointer.type, Pointer) and pointer.type.space == "local"
