"""Uses what the branches round an op, and the checks before it, have already decided."""

from collections.abc import Mapping
from dataclasses import replace

from ikun.lowering.kernel.ir import Kernel, Op, Region, Value
from ikun.lowering.kernel.rewrite import substituted, with_ops
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.scalars import BOOL

DECIDED = Rule("already decided", "Inside an arm of a branch, its condition is not tested again.")
IMPLIED = Rule("implied", "`a and b` is `a`, where `a` can hold only if `b` does.")
ITSELF = Rule("the condition itself", "An `if` that gives true or else false gives its condition.")
_MOST_IMPLIED = 32  # a long chain of checks would otherwise take quadratic time

Known = Mapping[Value, bool]


def settle_conditions(kernel: Kernel, log: Log) -> Region:
    return _Settler(log).region(kernel.body, {})


class _Settler:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.replaced: dict[Value, Value] = {}
        self.constants: dict[Value, bool] = {}
        self.implied: dict[Value, frozenset[Value]] = {}

    def implies(self, value: Value) -> frozenset[Value]:
        """What holds if `value` does."""
        return self.implied.get(value, frozenset()) | {value}

    def note_both(self, result: Value, first: Value, second: Value) -> None:
        every = self.implies(first) | self.implies(second)
        self.implied[result] = every if len(every) <= _MOST_IMPLIED else frozenset({first, second})

    def region(self, region: Region, known: Known) -> Region:
        return with_ops(region, self.ops(region, known), self.replaced)

    def ops(self, region: Region, known: Known) -> list[Op]:
        ops: list[Op] = []
        for original in region.ops:
            op = substituted(original, self.replaced)
            if op.name == "if":
                ops += self.branch(op, known)
            elif op.regions:
                ops.append(substituted(op, {}, [self.region(inner, known) for inner in op.regions]))
            elif not self.is_replaced(op, known):
                ops.append(op)
        return ops

    def is_replaced(self, op: Op, known: Known) -> bool:
        if op.name == "const" and op.results[0].type is BOOL:
            self.constants[op.results[0]] = bool(op.attr)
        elif op.name == "select" and op.operands[0] in known:
            return self.give(DECIDED, op, op.operands[1 if known[op.operands[0]] else 2])
        elif op.name == "and":
            for kept, other in (op.operands, op.operands[::-1]):
                if known.get(other) or other in self.implies(kept):
                    return self.give(DECIDED if other in known else IMPLIED, op, kept)
            self.note_both(op.results[0], *op.operands)
        return False

    def give(self, rule: Rule, op: Op, value: Value) -> bool:
        """False where a `small` would stand for an `index`, whose arithmetic is wider."""
        if value.type is op.results[0].type:
            self.log.fired(rule, op.origins, op)
            self.replaced[op.results[0]] = value
        return op.results[0] in self.replaced

    def branch(self, op: Op, known: Known) -> list[Op]:
        cond = op.operands[0]
        if cond in known:
            taken = op.regions[0 if known[cond] else 1]
            if all(value.type is result.type for value, result in zip(taken.yields, op.results)):
                self.log.fired(DECIDED, op.origins, op)
                arm = self.region(taken, known)
                self.replaced.update(zip(op.results, arm.yields))
                return arm.ops
        then = self.region(op.regions[0], {**known, **dict.fromkeys(self.implies(cond), True)})
        otherwise = self.region(op.regions[1], {**known, cond: False})
        kept = []
        for at, (result, first, second) in enumerate(zip(op.results, then.yields, otherwise.yields)):
            if second is cond or self.constants.get(second) is False:
                if first in self.implies(cond) or self.constants.get(first):
                    self.log.fired(ITSELF, op.origins, op)
                    self.replaced[result] = cond
                    continue
                self.note_both(result, cond, first)
            kept.append(at)
        arms = tuple(replace(arm, yields=[arm.yields[at] for at in kept]) for arm in (then, otherwise))
        return [replace(op, results=tuple(op.results[at] for at in kept), regions=arms)]
