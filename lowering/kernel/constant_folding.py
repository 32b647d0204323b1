"""Folds what is known when compiling."""

from ikun.lowering.kernel.ir import INDEX, SMALL, Kernel, Op, Pointer, Region, Value
from ikun.lowering.kernel.ops import OPS
from ikun.lowering.kernel.rewrite import substituted, with_ops
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.scalars import BOOL, F64, I64, Number, Scalar

CONSTANT = Rule("constant result", "An op whose result is known becomes that number.")
OPERAND = Rule("gives an operand back", "A copy, `x + 0`, `x * 1` and the like are replaced by `x`.")
DIRECT = Rule("convert directly", "A value need not be widened before it is converted again.")
JOINED = Rule("join constants", "`i + 64 - 1` is `i + 63`, on offsets.")
ALWAYS_ONE = Rule("always one", "A template constant that is 1 in every entry point becomes that number.")
KNOWN_BRANCH = Rule("known branch", "An `if` on a constant is replaced by the arm that it takes.")
SHORT_LOOP = Rule("short loop", "A loop of no rounds is dropped, and one of a single round becomes its body.")
SINGLE = Rule("pack of one", "A wide access of one element is a plain load and store.")
NEVER_ASSIGNED = Rule("never assigned", "A variable that keeps its first value is that value.")


def fold(kernel: Kernel, log: Log) -> Region:
    body = _Folder(kernel, log).region(kernel.body)
    end = next((at for at, op in enumerate(body.ops) if op.name == "return"), None)  # from a branch that was known
    return body if end is None else with_ops(body, body.ops[:end], {})


class _Folder:
    def __init__(self, kernel: Kernel, log: Log) -> None:
        self.entries, self.log = kernel.entries, log
        self.known: dict[Value, Number] = {}
        self.replaced: dict[Value, Value] = {}
        self.widened: dict[Value, Value] = {}
        self.offsets: dict[Value, tuple[Value, int]] = {}
        self.steps: dict[Value, int] = {}  # what each of these is a multiple of
        self.initial: dict[Value, Value] = {}
        self.assignable = {operand for op in kernel.body.walk() if op.name != "load" for operand in op.operands}

    def region(self, region: Region) -> Region:
        ops: list[Op] = []
        self.add_all(region, ops)
        return with_ops(region, ops, self.replaced)

    def add_all(self, region: Region, ops: list[Op]) -> None:
        for original in region.ops:
            op = substituted(original, self.replaced)
            if op.regions:
                self.add_structured(op, ops)
                continue
            if op.name == "cast" and (source := self.widened.get(op.operands[0])):
                before, op = op, substituted(op, {op.operands[0]: source})
                self.log.fired(DIRECT, op.origins, before, op)
            if op.name in ("add", "sub") and op.results[0].type in (INDEX, SMALL):
                op = self.offset(op, ops)
            if op.name in ("load_pack", "store_pack") and (single := self.single(op)):
                self.log.fired(SINGLE, op.origins, op, single[-1])
                ops += single
                continue
            rule, outcome = self.outcome(op)
            if isinstance(outcome, Value):
                self.log.fired(rule, op.origins, op)
                self.replaced[op.results[0]] = outcome
                continue
            if outcome is not None:
                before, op = op, Op("const", (), op.results, bool(outcome) if op.results[0].type is BOOL else outcome)
                self.log.fired(rule, before.origins, before, op)
            if op.name == "const":
                self.known[op.results[0]] = op.attr
            elif op.name == "constant" and len(self.entries) == 1:  # it keeps its name, and what follows from it folds
                self.known[op.results[0]] = self.entries[0].constants[op.attr]
            ops.append(op)

    def offset(self, op: Op, ops: list[Op]) -> Op:
        """`op`, if it adds or subtracts a constant, joined with a nameless one before it."""
        moved, constant = op.operands[::-1] if op.name == "add" and op.operands[1] not in self.known else op.operands
        if constant not in self.known:
            return op
        base, amount = self.offsets.get(moved, (moved, 0))
        amount += int(self.known[constant]) * (1 if op.name == "add" else -1)
        if abs(amount) > SMALL.highest:
            return op
        if not op.results[0].name:
            self.offsets[op.results[0]] = base, amount
        if base is moved:
            return op
        size = Value(SMALL)
        self.known[size] = abs(amount)
        ops.append(Op("const", (), (size,), abs(amount)))
        joined = Op("add" if amount > 0 else "sub", (base, size), op.results, origins=op.origins)
        self.log.fired(JOINED, op.origins, op, joined)
        return joined

    def single(self, pack: Op) -> list[Op]:
        """The load and the store that a whole pack of one scalar is, or nothing."""
        array, at, pointer, offset, width, *count = pack.operands
        assert isinstance(array.type, Pointer)
        if count or self.known.get(width) != 1 or not isinstance(array.type.element, Scalar):
            return []
        source, target = ((pointer, offset), (array, at))[:: 1 if pack.name == "load_pack" else -1]
        item = Value(array.type.element)
        return [Op("load", source, (item,), origins=pack.origins), Op("store", (*target, item), origins=pack.origins)]

    def outcome(self, op: Op) -> tuple[Rule, Value | Number | None]:
        if op.name == "constant" and all(entry.constants[op.attr] == 1 for entry in self.entries):
            return ALWAYS_ONE, 1
        if op.name == "variable" and op.results[0] not in self.assignable:
            self.initial[op.results[0]] = op.operands[0]
        if op.name == "load":
            return NEVER_ASSIGNED, self.initial.get(op.operands[0])
        if op.name == "cast" and _loses_nothing(op.operands[0], op.results[0]):
            self.widened[op.results[0]] = op.operands[0]
        if op.name in ("mul", "remainder") and op.operands[0] in self.steps and op.operands[1] in self.known:
            step, number = self.steps[op.operands[0]], int(self.known[op.operands[1]])
            if op.name == "mul":
                self.steps[op.results[0]] = step * number
            elif number and step % number == 0:
                return CONSTANT, 0
        folder = OPS[op.name].fold
        outcome = folder(op, self.known) if folder else None
        return OPERAND if isinstance(outcome, Value) else CONSTANT, outcome

    def add_structured(self, op: Op, ops: list[Op]) -> None:
        numbers = [self.known.get(operand) for operand in op.operands]
        if op.name == "if" and numbers[0] is not None:
            self.log.fired(KNOWN_BRANCH, op.origins, op)
            arm = op.regions[0 if numbers[0] else 1]
            self.add_all(arm, ops)
            self.replaced.update(zip(op.results, (self.replaced.get(value, value) for value in arm.yields)))
            return
        if op.name in ("for", "doubling"):
            start, stop = numbers[:2]
            step = numbers[2] if op.name == "for" else start
            if start is not None and stop is not None and (start >= stop or (step and start + step >= stop)):
                self.log.fired(SHORT_LOOP, op.origins, op)
                if start < stop:
                    counter = op.regions[0].arguments[0]
                    ops.append(Op("const", (), (counter,), start))
                    self.known[counter] = start
                    self.add_all(op.regions[0], ops)
                return
            first, counter = op.operands[0], op.regions[0].arguments[0]
            if op.name == "for" and start == 0 and step and counter.type in (INDEX, SMALL):
                self.steps[counter] = int(step)
            if op.name == "for" and self.offsets.get(op.operands[1]) == (first, step) and first.type is counter.type:
                self.log.fired(SHORT_LOOP, op.origins, op)
                self.replaced[counter] = first
                self.add_all(op.regions[0], ops)
                return
        ops.append(substituted(op, {}, [self.region(region) for region in op.regions]))


def _loses_nothing(source: Value, result: Value) -> bool:
    narrow, wide = source.type, result.type
    assert isinstance(narrow, Scalar) and isinstance(wide, Scalar)
    if narrow is INDEX or wide is INDEX:
        return wide is I64 or narrow is SMALL or narrow is BOOL
    if narrow.is_float:
        return not narrow.is_fp8 and wide in (F64, narrow.working)  # an 8-bit infinity saturates on the way back
    return wide.is_integer and wide.lowest <= narrow.lowest and narrow.highest <= wide.highest
