"""Picks cheaper instructions."""

from ikun.lowering.kernel.ir import Kernel, Op, Region, Value
from ikun.lowering.kernel.ops import PURE
from ikun.lowering.kernel.rewrite import substituted, with_ops
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.scalars import Number

SHIFT = Rule("divide by shifting", "Dividing by a power of two, rounding down, is a shift.")
MASK = Rule("remainder by masking", "The remainder by a power of two is the low bits.")


def select_instructions(kernel: Kernel, log: Log) -> Region:
    known: dict[Value, Number] = {}
    static: set[Value] = set()  # the C compiler folds these, and a division reads better
    for op in kernel.body.walk():
        if op.name == "const":
            known[op.results[0]] = op.attr
        if op.name in ("const", "constant") or (op.operands and op.name in PURE and static.issuperset(op.operands)):
            static.update(op.results)
        elif op.name == "for" and op.attr == "full":
            static.update(op.regions[0].arguments)

    def cheaper(op: Op) -> list[Op]:
        if op.regions:
            return [substituted(op, {}, list(map(rewritten, op.regions)))]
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
