"""Names for the values that have none."""

from ikun.lowering.kernel.ir import INDEX, SMALL, Op, Pointer, Value
from ikun.lowering.kernel.ops import SHUFFLES
from ikun.model.ir.node import COMPARISONS

_NOUNS = {
    **dict.fromkeys(["add", "fma", "udot"], "sum"),
    **dict.fromkeys(["truediv", "div", "floordiv", "quotient"], "quotient"),
    **dict.fromkeys(["mod", "remainder"], "remainder"),
    **dict.fromkeys(["bit_and", "bit_or", "bit_xor", "bit_not", "bitcast"], "bits"),
    **dict.fromkeys(["shl", "shr"], "shifted"),
    **dict.fromkeys(["floor", "ceil", "round"], "whole"),
    **dict.fromkeys(["exp", "exp2", "expm1"], "exponential"),
    **dict.fromkeys(["log", "log2", "log1p"], "logarithm"),
    **dict.fromkeys(["select", "if"], "chosen"),
    **dict.fromkeys([*COMPARISONS, "and", "or", "not", "vote"], "holds"),
    **dict.fromkeys(["ballot", "active_mask"], "lanes"),
    "sub": "difference",
    "mul": "product",
    "neg": "negated",
    "abs": "magnitude",
    "pow": "power",
    "min": "least",
    "max": "greatest",
    "sqrt": "root",
    "rsqrt": "inverse_root",
    "isnan": "is_nan",
    "sin": "sine",
    "cos": "cosine",
    "tan": "tangent",
    "atan2": "angle",
    "popcount": "ones",
    "mulhi": "high",
    "atomic": "previous",
    "variable": "state",
    "local": "items",
    "shared": "tile",
    "view": "part",
    "thread_index": "tid",
    "block_index": "block",
    "block_size": "threads",
    "grid_size": "blocks",
}
_AS_INDEX = {"add": "offset", "sub": "rest", "mul": "start", "min": "clamped", "max": "clamped", "cast": "index"}


def hint(op: Op, value: Value, definitions: dict[Value, Op], user: Op | None) -> str:
    """A name for a result of `op`. `user` is the last op that uses it."""
    if value.name:
        return value.name
    name = op.name
    if name in ("load", "atomic_load"):
        pointer = op.operands[0]
        if len(op.operands) == 1 and not op.attr:
            return f"old_{pointer.name or 'state'}"
        return op.attr or f"{pointer.name}_item"
    if name in ("fold_lanes", "fold_block"):
        return _NOUNS.get(op.attr, "total")
    if name in SHUFFLES and (source := definitions.get(op.operands[0])):
        return f"other_{op.operands[0].name or (source.operands[0].name if source.name == 'load' else '')}"
    if user and user.name == "store" and len(user.operands) == 2 and user.operands[0].name:
        pointer_type = user.operands[0].type
        if isinstance(pointer_type, Pointer) and pointer_type.space == "local":
            return f"next_{user.operands[0].name}"
    if user and user.name in ("store", "cast") and user.operands[-1] is value and value.type not in (INDEX, SMALL):
        return "result"
    if name in ("load_info", "foreign"):
        return str(op.attr if name == "load_info" else f"{op.attr.function}_result")
    if name in _AS_INDEX and (value.type is INDEX or value.type is SMALL):
        source = definitions.get(op.operands[0])
        if name == "cast" and source and not source.operands:
            return hint(source, op.operands[0], definitions, None)
        return _AS_INDEX[name]
    if name in ("cast", "copy"):
        source, operand = definitions.get(op.operands[0]), op.operands[0]
        if source and source.name == "load" and not operand.name:
            return hint(source, operand, definitions, None)
        return f"{operand.name or 'as'}_{value.type}"
    noun = _NOUNS.get(name, f"{name}_value")
    return f"{noun}_{'xyz'[op.attr]}" if not op.operands and op.attr in (1, 2) and name != "shared" else noun
