"""Finds the products that a C compiler could contract with a sum, which in kernel IR it must not."""

from ikun.lowering.kernel.effects import Memory
from ikun.lowering.kernel.ir import Region, Value
from ikun.lowering.kernel.ops import OPS

# Once inlined, each of these may add something to an operand.
_ADDING = frozenset(
    {"add", "sub", "floordiv", "mod", "log1p", "expm1", "pow", "atan2", "foreign", "call", "fold_lanes", "fold_block"}
)
# An optimiser may find that one of these gives an operand back, but for its sign.
_PASSING = frozenset({"neg", "abs", "copy", "select", "min", "max", "variable"})


def reaching_sums(body: Region, memory: Memory) -> set[Value]:
    """The values that may be a sum's operand, once branches, variables and small arrays are optimised away."""
    ones = {op.results[0] for op in body.walk() if op.name == "const" and abs(op.attr) == 1}
    pending = list(body.yields)  # a function's caller may add them
    sources: dict[Value, list[Value]] = {}
    for op in body.walk():
        definition, by_one = OPS[op.name], not ones.isdisjoint(op.operands[:2])
        if op.name in _ADDING or (by_one and op.name in ("fma", "mul_add")):
            pending += op.operands
        elif op.name in _PASSING or (by_one and op.name in ("mul", "truediv")):
            sources[op.results[0]] = list(op.operands)
        elif op.name == "if":
            sources.update(zip(op.results, map(list, zip(*(region.yields for region in op.regions)))))
        elif definition.reads or definition.writes:
            read = [memory.root(op.operands[at]) for at in definition.reads]
            for target in (*op.results, *(memory.root(op.operands[at]) for at in definition.writes)):
                sources.setdefault(target, []).extend(read or op.operands[-1:])
    found: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += sources.get(value, ())
    return found
