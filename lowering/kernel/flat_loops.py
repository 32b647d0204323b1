"""Makes `for i < m: for j < n: f(i * n + j)` into `for at < m * n: f(at)`, where both loops are unrolled."""

from collections import Counter
from dataclasses import replace

from ikun.lowering.kernel.ir import Kernel, Op, Region
from ikun.lowering.kernel.rewrite import substituted, with_ops
from ikun.lowering.trace import Log, Rule

FLAT = Rule("one loop", "Two unrolled loops whose counters only make one running index are one.")


def flatten_loops(kernel: Kernel, log: Log) -> Region:
    everything = list(kernel.body.walk())
    numbers = {op.results[0]: op.attr for op in everything if op.name == "const"}
    uses = Counter(operand for op in everything for operand in op.operands)
    uses.update(value for op in everything for region in op.regions for value in region.yields)

    def is_plain(loop: Op) -> bool:
        return loop.name == "for" and loop.attr == "full" and list(map(numbers.get, loop.operands[::2])) == [0, 1]

    def flattened(outer: Op) -> list[Op]:
        if not is_plain(outer) or not outer.regions[0].ops or not is_plain(inner := outer.regions[0].ops[-1]):
            return [substituted(outer, {}, list(map(rewritten, outer.regions))) if outer.regions else outer]
        (i,), (j,), before = outer.regions[0].arguments, inner.regions[0].arguments, outer.regions[0].ops[:-1]
        body = [*before, *inner.regions[0].ops]
        start = next((op for op in body if op.name == "mul" and op.operands == (i, inner.operands[1])), None)
        place = next((op for op in body if start and op.name == "add" and op.operands == (*start.results, j)), None)
        if not (start and place and before in ([], [start]) and uses[i] == uses[j] == uses[start.results[0]] == 1):
            return [substituted(outer, {}, [rewritten(outer.regions[0])])]
        count, at = replace(start, operands=(outer.operands[1], inner.operands[1])), place.results[0]
        region, at.name = Region([at], [op for op in body if op not in (start, place)]), "at"
        loop = replace(inner, operands=(inner.operands[0], *count.results, inner.operands[2]), regions=(region,))
        log.fired(FLAT, outer.origins, outer, loop)
        return [count, loop]

    def rewritten(region: Region) -> Region:
        return with_ops(region, [each for op in region.ops for each in flattened(op)], {})

    return rewritten(kernel.body)
