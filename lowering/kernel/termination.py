"""Tells the while loops that surely end from those that a C compiler would only assume to."""

from collections.abc import Iterator, Mapping

from ikun.lowering.kernel.ir import INDEX, Op, Region, Value


def may_spin(loop: Op, makers: Mapping[Value, Op]) -> bool:
    """Whether the `while` may run for ever and show nothing for it. `makers` has the op that gives each value."""
    test, body = loop.regions
    inside = list(Region(ops=[loop]).walk())
    if any(op.name == "atomic_load" for op in inside):  # compilers keep a loop that waits for another thread
        return False
    varying = {value for op in inside if op.name != "const" for value in op.results}

    def number(value: Value) -> object:
        return makers[value].attr if value in makers and makers[value].name == "const" else None

    def variable(value: Value) -> Value | None:
        load = makers.get(value)
        return load.operands[0] if load and load.name == "load" and len(load.operands) == 1 else None

    def step(value: Value) -> object:
        """What every round adds to the integer variable that `value` reads."""
        counter = variable(value)
        stores = [op for op in inside if op.name != "load" and counter in op.operands]
        if len(stores) != 1 or stores[0] not in body.ops or getattr(value.type, "is_float", True):
            return None
        moved = makers.get(stores[0].operands[-1])
        if not moved or moved.name not in ("add", "sub") or moved.operands[0] not in varying:
            return None
        amount = number(moved.operands[1]) if variable(moved.operands[0]) is counter else None
        return -amount if moved.name == "sub" and isinstance(amount, int) else amount

    def requirements(holds: Value) -> Iterator[Op]:
        pending = [holds]
        while pending:
            if op := makers.get(pending.pop()):
                yield op
                if op.name == "and":
                    pending += op.operands
                elif op.name == "if" and len(op.results) == 1 and number(op.regions[1].yields[0]) is False:
                    pending += [op.operands[0], op.regions[0].yields[0]]

    for op in requirements(test.yields[0]):
        if op.name in ("lt", "gt"):
            low, high = op.operands if op.name == "lt" else op.operands[::-1]
            if (
                low.type is INDEX and variable(low) and high not in varying
            ):  # only a schedule's own counter has this type
                return False
            # By steps of one, a counter cannot wrap past its bound.
            if (high not in varying and step(low) == 1) or (low not in varying and step(high) == -1):
                return False
    return True
