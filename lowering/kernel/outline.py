"""Makes a region the body of a function."""

from collections.abc import Mapping

from ikun.lowering.kernel.ir import Op, Region, Value
from ikun.lowering.kernel.rewrite import substituted
from ikun.model.ir.node import PRIMITIVES
from ikun.model.ir.scalars import SCALARS, Number

_FEWEST_OPS = 8  # a shorter function says more where it is used than its name would


def is_worth_a_function(body: Region) -> bool:
    """Offsets are left out, since their type depends on the entry point."""
    ops = list(body.walk())
    values = [*body.arguments, *body.yields, *(value for op in ops for value in (*op.operands, *op.results))]
    is_plain = all(op.name in PRIMITIVES or op.name == "if" for op in ops)
    return len(ops) >= _FEWEST_OPS and is_plain and all(value.type in SCALARS.values() for value in values)


def closed(body: Region, numbers: Mapping[Value, Number]) -> tuple[Region, list[Value]]:
    """The region with constants of its own, and the other values from outside that it now takes as last arguments."""
    ops = list(body.walk())
    own = {*body.arguments, *(result for op in ops for result in op.results)}
    used = [value for op in ops for value in (*op.operands, *(each for arm in op.regions for each in arm.yields))]
    inner = {value: Value(value.type, value.name) for value in (*used, *body.yields) if value not in own}

    def rebuilt(region: Region) -> Region:
        made = [substituted(op, inner, list(map(rebuilt, op.regions))) for op in region.ops]
        return Region(region.arguments, made, [inner.get(value, value) for value in region.yields])

    captured, result = [value for value in inner if value not in numbers], rebuilt(body)
    result.arguments = [*body.arguments, *map(inner.__getitem__, captured)]
    result.ops[:0] = [Op("const", (), (inner[value],), numbers[value]) for value in inner if value in numbers]
    return result, captured
