"""Picks cheaper instructions."""

from ikun.lowering.kernel.ir import Kernel, Op, Region, Value
from ikun.lowering.kernel.ops import PURE
from ikun.lowering.kernel.rewrite import substituted, with_ops
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.node import SUMMED
from ikun.model.ir.scalars import Number

SHIFT = Rule("divide by shifting", "Dividing by a power of two, rounding down, is a shift.")
MASK = Rule("remainder by masking", "The remainder by a power of two is the low bits.")
ACCUMULATE = Rule("multiply and accumulate", "A product that is only summed is added to its total unrounded.")


def select_instructions(kernel: Kernel, log: Log) -> Region:
    known: dict[Value, Number] = {}
    static: set[Value] = set()  # the C compiler folds these, and a division reads better
    terms: dict[Value, Op] = {}
    for op in kernel.body.walk():
        if op.name == "mul" and op.attr == SUMMED:
            terms[op.results[0]] = op
        if op.name == "const":
            known[op.results[0]] = op.attr
        if op.name in ("const", "constant") or (op.operands and op.name in PURE and static.issuperset(op.operands)):
            static.update(op.results)
        elif op.name == "for" and op.attr == "full":
            static.update(op.regions[0].arguments)

    def cheaper(op: Op) -> list[Op]:
        if op.regions:
            return [substituted(op, {}, list(map(rewritten, op.regions)))]
        if op.name == "add" and not terms.keys().isdisjoint(op.operands):
            total, term = op.operands if op.operands[1] in terms else op.operands[::-1]
            made = Op(
                "mul_add", (*terms[term].operands, total), op.results, SUMMED, (), op.origins | terms[term].origins
            )
            log.fired(ACCUMULATE, made.origins, op, made)
            return [made]
        divisor = known.get(op.operands[1]) if op.name in ("quotient", "floordiv", "remainder", "mod") else None
        if type(divisor) is not int or divisor < 2 or divisor & divisor - 1 or op.results[0] in static:
            return [op]
        shifts = op.name in ("quotient", "floordiv")
        operand = Value(op.operands[1].type)
        made = Op("shr" if shifts else "bit_and", (op.operands[0], operand), op.results, origins=op.origins)
        log.fired(SHIFT if shifts else MASK, op.origins, op, made)
        return [Op("const", (), (operand,), divisor.bit_length() - 1 if shifts else divisor - 1), made]

    def rewritten(region: Region) -> Region:
        return with_ops(region, [each for op in region.ops for each in cheaper(op)], {})

    return rewritten(kernel.body)
