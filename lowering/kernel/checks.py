"""The type rules of kernel ops. Each takes an op with the right number of operands, results and regions."""

import re
from collections.abc import Callable

from ikun.lowering.kernel.ir import INDEX, SMALL, Op, Pointer, Value
from ikun.lowering.kernel.matrix_units import UNITS
from ikun.lowering.plan import Record
from ikun.model.ir.node import MATHS, MONOIDS, Foreign
from ikun.model.ir.scalars import BOOL, F8E4M3, F8E5M2, F32, I64, SCALARS, U8, U32, Scalar

Type = Scalar | Pointer | Record | None
ATOMICS = ("add", "min", "max", "bit_and", "bit_or", "bit_xor", "set")


def _offsets(*values: Value) -> bool:
    return all(value.type in (INDEX, SMALL, I64) for value in values)


def _common(*values: Value) -> Scalar | None:
    """The one scalar type of `values`, where `small` widens to `index`."""
    types = {value.type for value in values}
    found = INDEX if types == {INDEX, SMALL} else types.pop() if len(types) == 1 else None
    return found if isinstance(found, Scalar) else None


def _fits(given: Type, wanted: Type) -> bool:
    return given is not None and (given == wanted or (given is SMALL and wanted is INDEX))


def _element(value: Value, *spaces: str, field: str | None = None) -> Type:
    pointer = value.type
    if not isinstance(pointer, Pointer) or (spaces and pointer.space not in spaces):
        return None
    if field is None:
        return pointer.element
    return dict(pointer.element.fields).get(field) if isinstance(pointer.element, Record) else None


def _on(*families: str) -> Callable[[Op], bool]:
    def check(op: Op) -> bool:
        common = _common(*op.operands)
        if not common or common.is_half or common.is_fp8:
            return False
        return common.family in families and _gives(op, common)

    return check


def _gives(op: Op, dtype: Type) -> bool:
    return _fits(dtype, op.results[0].type)


def _conversion(op: Op) -> bool:
    source, target = op.operands[0].type, op.results[0].type
    scalars = isinstance(source, Scalar) and isinstance(target, Scalar)
    return scalars and (op.name == "cast" or source.bytes == target.bytes)  # type: ignore[union-attr]


def comparison(op: Op) -> bool:
    common = _common(*op.operands)
    return common is not None and not common.is_fp8 and _gives(op, BOOL)


arithmetic = _on("bool", "signed", "unsigned", "float")
PRIMITIVES: dict[str, Callable[[Op], bool]] = {
    **dict.fromkeys(MATHS | {"truediv", "mul_add"}, _on("float")),
    "tf32": lambda op: op.operands[0].type is F32 and _gives(op, F32),
    **dict.fromkeys(["and", "or", "not"], _on("bool")),
    **dict.fromkeys(["bit_and", "bit_or", "bit_xor", "bit_not", "shl", "shr"], _on("signed", "unsigned")),
    **dict.fromkeys(["popcount", "mulhi", "quotient", "remainder"], _on("signed", "unsigned")),
    "isnan": comparison,
    "cast": _conversion,
    "bitcast": _conversion,
    "select": lambda op: op.operands[0].type is BOOL and _gives(op, _common(*op.operands[1:])),
}


def const(op: Op) -> bool:
    dtype = op.results[0].type
    if not isinstance(dtype, Scalar) or not isinstance(op.attr, int | float):
        return False
    return dtype.is_float or (isinstance(op.attr, int) and dtype.lowest <= op.attr <= dtype.highest)


def named(op: Op) -> bool:
    return isinstance(op.attr, str)


def bare(op: Op) -> bool:
    return op.attr is None


def constant(op: Op) -> bool:
    return named(op) and _gives(op, SMALL)


def geometry(op: Op) -> bool:
    return op.attr in (0, 1, 2) and _gives(op, SMALL)


def copy(op: Op) -> bool:
    return _gives(op, op.operands[0].type)


def foreign(op: Op) -> bool:
    return isinstance(op.attr, Foreign) and all(isinstance(v.type, Scalar) for v in (*op.operands, *op.results))


def variable(op: Op) -> bool:
    return _fits(op.operands[0].type, _element(op.results[0], "local"))


def local(op: Op) -> bool:
    return op.operands[0].type is SMALL and _element(op.results[0], "local") is not None


def shared(op: Op) -> bool:
    return isinstance(op.attr, int) and op.attr > 0 and _element(op.results[0], "shared") is not None


def dynamic_shared(op: Op) -> bool:
    return _element(op.results[0], "shared") is U8


def view(op: Op) -> bool:
    base, result = op.operands[0].type, op.results[0].type
    pointers = isinstance(base, Pointer) and isinstance(result, Pointer) and base.space == result.space
    return pointers and _offsets(op.operands[1])


def load(op: Op) -> bool:
    return _offsets(*op.operands[1:]) and _gives(op, _element(op.operands[0], field=op.attr))


def store(op: Op) -> bool:
    return _offsets(*op.operands[1:-1]) and _fits(op.operands[-1].type, _element(op.operands[0], field=op.attr))


def pack(op: Op) -> bool:
    array, at, pointer, offset, width, *count = op.operands
    element = _element(array, "local")
    alike = element is not None and element == _element(pointer, "device", "shared")
    return alike and width.type is SMALL and _offsets(at, offset, *count)


def kept_pack(op: Op) -> bool:
    array, flags, pointer, offset, width = op.operands
    alike = (element := _element(array, "local")) is not None and element == _element(pointer, "device")
    return alike and _element(flags, "local") is BOOL and width.type is SMALL and _offsets(offset)


def starts_line(op: Op) -> bool:
    return _element(op.operands[0], "device") is not None and _gives(op, BOOL)


def prefetch(op: Op) -> bool:
    pointer, offset, width = op.operands
    return _element(pointer, "device") is not None and _offsets(offset) and width.type is SMALL


def conversion_of_pack(op: Op) -> bool:
    elements = {_element(array, "local") for array in op.operands[:2]}
    return elements in ({F32, F8E4M3}, {F32, F8E5M2}) and op.operands[2].type is SMALL


def bit_field(op: Op) -> bool:
    return [operand.type for operand in op.operands] == [U32, U32, U32, F32] and _gives(op, F32)


def division(op: Op) -> bool:
    return _offsets(*op.operands[:2]) and op.operands[2].type is I64 and _gives(op, INDEX)


def udot(op: Op) -> bool:
    a, at_a, b, at_b, width, total = op.operands
    arrays = _element(a, "local") is U8 and _element(b, "local") is U8
    return arrays and _offsets(at_a, at_b) and width.type is SMALL and total.type is U32 and _gives(op, U32)


def mma(op: Op) -> bool:
    unit, elements = UNITS.get(op.attr), tuple(_element(array, "local") for array in op.operands[::2])
    return unit is not None and elements == (unit.total, *unit.operands) and _offsets(*op.operands[1::2])


def _moves(op: Op, to: str, source: str) -> bool:
    element = _element(op.operands[0], to)
    return element is not None and element == _element(op.operands[2], source) and _offsets(*op.operands[1:4:2])


def load_matrices(op: Op) -> bool:
    return op.attr in (None, "transposed", "left_bytes", "right_bytes") and _moves(op, "local", "shared")


def trade_pairs(op: Op) -> bool:
    element = _element(op.operands[0], "local")
    return isinstance(element, Scalar) and element.bytes == 2 and _offsets(op.operands[1])


def copy_async(op: Op) -> bool:
    return _moves(op, "shared", "device") and all(valid.type is BOOL for valid in op.operands[5:])


def swizzle(op: Op) -> bool:
    return isinstance(op.attr, int) and _common(*op.operands) is SMALL and _gives(op, SMALL)


def branch(op: Op) -> bool:
    return op.operands[0].type is BOOL and all(
        not region.arguments
        and len(region.yields) == len(op.results)
        and all(_fits(given.type, result.type) for given, result in zip(region.yields, op.results))
        for region in op.regions
    )


def call(op: Op) -> bool:
    body = op.regions[0]
    given, taken = [*op.operands, *body.yields], [*body.arguments, *op.results]
    counted = 0 < len(op.results) <= len(op.operands) == len(body.arguments)
    types = [value.type for value in given]
    return named(op) and counted and types == [value.type for value in taken] and set(types) <= {*SCALARS.values()}


def _unroll(op: Op) -> bool:
    """A loop's attribute: how to unroll it, or on the CPU how to vectorise it."""
    return op.attr is None or bool(re.fullmatch(r"full|scalar|[1-9]\d*|simd( [1-9]\d*)?( x[1-9]\d*)?", str(op.attr)))


def counted(op: Op) -> bool:
    body = op.regions[0]
    return _unroll(op) and len(body.arguments) == 1 and not body.yields and _offsets(*op.operands, *body.arguments)


def repeated(op: Op) -> bool:
    test, body = op.regions
    plain = not (test.arguments or body.arguments or body.yields)
    return _unroll(op) and plain and [value.type for value in test.yields] == [BOOL]


def barrier(op: Op) -> bool:
    return op.attr in (None, "device")


def shuffle(op: Op) -> bool:
    return _gives(op, _common(op.operands[0])) and op.operands[1].type is SMALL


def fold(op: Op) -> bool:
    partials = all(_element(pointer, "shared") is op.results[0].type for pointer in op.operands[2:])
    return op.attr in MONOIDS and shuffle(op) and partials


def vote(op: Op) -> bool:
    return op.attr in ("any", "all") and op.operands[0].type is BOOL and _gives(op, BOOL)


def ballot(op: Op) -> bool:
    return all(value.type is BOOL for value in op.operands) and _gives(op, U32)


def atomic(op: Op) -> bool:
    pointer, offset, value = op.operands
    element = _element(pointer, "device", "shared")
    wide = isinstance(element, Scalar) and element.bytes >= 4
    return wide and op.attr in ATOMICS and _offsets(offset) and _fits(value.type, element) and _gives(op, element)
