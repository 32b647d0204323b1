"""Rewrites that only make the code read better."""

from collections import Counter
from dataclasses import replace

from ikun.lowering.kernel.ir import Kernel, Op, Pointer, Region, Value
from ikun.lowering.kernel.ops import PURE
from ikun.lowering.kernel.rewrite import substituted, with_ops
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.scalars import Scalar

SINGLE = Rule("array of one", "A local array of one scalar is a variable.")
JOINED = Rule("same condition", "Neighbouring `if`s on one value are one.")
APART = Rule("effect apart", "An `if` that either acts or computes is an `if` that acts, and a conditional value.")
NESTED = Rule("nested condition", "An `if` on what only one arm of the last `if` can make true moves into that arm.")


def _effect_apart(op: Op, log: Log) -> list[Op]:
    """The usual case is a check: report the error, or else load."""
    if op.name != "if" or not op.results:
        return [op]
    acts = [
        any(inner.name not in PURE and inner.name not in ("load", "if") for inner in arm.walk()) for arm in op.regions
    ]
    if sum(acts) != 1:
        return [op]
    acting = op.regions[acts.index(True)]
    if any(result in acting.yields for inner in acting.ops for result in inner.results):
        return [op]
    effect = tuple(Region(ops=arm.ops) if arm is acting else Region() for arm in op.regions)
    value = tuple(Region(yields=arm.yields) if arm is acting else arm for arm in op.regions)
    log.fired(APART, op.origins, op)
    return [replace(op, results=(), regions=effect), replace(op, regions=value)]


def tidy(kernel: Kernel, log: Log) -> Region:
    everything = list(kernel.body.walk())
    ones = {op.results[0] for op in everything if op.name == "const" and op.attr == 1}
    singles = {op.results[0] for op in everything if op.name == "local" and op.operands[0] in ones}
    singles -= {operand for op in everything if op.name not in ("load", "store") for operand in op.operands}
    singles = {array for array in singles if isinstance(array.type, Pointer) and isinstance(array.type.element, Scalar)}
    variables: set[Value] = set()
    falses = {op.results[0] for op in everything if op.name == "const" and not op.attr}
    uses = Counter(operand for op in everything for operand in op.operands)
    uses.update(value for op in everything for region in op.regions for value in region.yields)

    def rewritten(region: Region) -> Region:
        ops: list[Op] = []
        undeclared: dict[Value, Op] = {}  # until their first use, which must be a store in this region
        for op in region.ops:
            array = op.operands[0] if op.name in ("load", "store") else None
            if op.name == "local" and op.results[0] in singles:
                undeclared[op.results[0]] = op
            elif op.name == "store" and array in undeclared:
                variables.add(array)
                ops.append(Op("variable", op.operands[-1:], (array,), origins=op.origins))
                log.fired(SINGLE, op.origins, undeclared.pop(array), ops[-1])
            elif array in variables:
                ops.append(replace(op, operands=op.operands[:1] + op.operands[-1:] * (op.name == "store")))
            else:
                if undeclared:
                    used = (operand for inner in Region(ops=[op]).walk() for operand in inner.operands)
                    ops += [undeclared.pop(operand) for operand in used if operand in undeclared]
                made = substituted(op, {}, list(map(rewritten, op.regions))) if op.regions else op
                first, *rest = _effect_apart(made, log)
                uses.update(operand for part in rest for operand in part.operands)
                for part in (first, *rest):
                    add(ops, part)
        return with_ops(region, ops, {})

    def add(ops: list[Op], op: Op) -> None:
        last = ops[-1] if ops else op
        if last is op or not last.name == op.name == "if" or op.results:
            ops.append(op)
        elif last.operands == op.operands and not last.results:
            arms = tuple(Region(ops=first.ops + second.ops) for first, second in zip(last.regions, op.regions))
            ops[-1] = replace(last, regions=arms, origins=last.origins | op.origins)
            log.fired(JOINED, op.origins, op, ops[-1])
        elif last.results == op.operands and uses[op.operands[0]] == 1 and is_one_sided(last, op):
            inner = list(last.regions[0].ops)
            add(inner, replace(op, operands=tuple(last.regions[0].yields)))
            ops[-1] = replace(last, results=(), regions=(Region(ops=inner), Region(ops=last.regions[1].ops)))
            log.fired(NESTED, op.origins, op, ops[-1])
        else:
            ops.append(op)

    def is_one_sided(first: Op, second: Op) -> bool:
        return first.regions[1].yields[0] in falses and not second.regions[1].ops

    return rewritten(kernel.body)
