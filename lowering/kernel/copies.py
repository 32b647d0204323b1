"""Stores a local array itself where a copy of it would be stored."""

from collections import Counter

from ikun.lowering.kernel.effects import Memory
from ikun.lowering.kernel.ir import Kernel, Op, Pointer, Region, Value
from ikun.lowering.kernel.ops import PURE
from ikun.lowering.kernel.rewrite import substituted, with_ops
from ikun.lowering.trace import Log, Rule

STORED_DIRECTLY = Rule("store directly", "A local array that is copied only to be stored is stored itself.")


def forward_copies(kernel: Kernel, log: Log) -> Region:
    """The copy is then never read, which is for pruning to see."""
    everything, memory = list(kernel.body.walk()), Memory(kernel.body)
    uses = Counter(operand for op in everything for operand in op.operands)
    numbers = {op.results[0]: op.attr for op in everything if op.name == "const"}
    counts = {op.results[0]: op.operands[0] for op in everything if op.name == "local"}
    originals: dict[Value, Value] = {}

    def whole_copy(loop: Op) -> tuple[Value, Value] | None:
        """The source and the target, if the loop only copies one local array over all of another."""
        accesses = [op for op in loop.regions[0].ops if op.name not in PURE] if loop.name == "for" else []
        if [op.name for op in accesses] != ["load", "store"]:
            return None
        (start, stop, step), (counter,), (load, store) = loop.operands, loop.regions[0].arguments, accesses
        source, target = load.operands[0], store.operands[0]
        is_plain = load.operands[1:] == (counter,) and store.operands[1:] == (counter, *load.results)
        is_whole = (numbers.get(start), numbers.get(step)) == (0, 1) and counts.get(target) is stop
        is_alike = source in counts and isinstance(source.type, Pointer) and source.type == target.type
        return (source, target) if is_plain and is_whole and is_alike and not (load.attr or store.attr) else None

    def is_only_stored(source: Value, target: Value, later: list[Op]) -> bool:
        left = uses[target] - 1
        for op in later:
            if not left or source in memory.effects(op).writes:
                break
            left -= sum(each.name == "store_pack" and each.operands[0] is target for each in Region(ops=[op]).walk())
        return not left

    def rewritten(region: Region) -> Region:
        ops = []
        for at, op in enumerate(region.ops):
            if (pair := whole_copy(op)) and is_only_stored(*pair, region.ops[at + 1 :]):
                log.fired(STORED_DIRECTLY, op.origins, op)
                originals[pair[1]] = pair[0]
            if op.regions:
                op = substituted(op, {}, list(map(rewritten, op.regions)))
            ops.append(substituted(op, originals) if op.name == "store_pack" else op)
        return with_ops(region, ops, {})

    return rewritten(kernel.body)
