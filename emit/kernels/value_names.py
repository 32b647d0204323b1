"""Names for the values that have none."""

from collections import Counter

from ikun.emit.c.scope import Scope
from ikun.lowering.kernel.ir import INDEX, SMALL, Op, Value
from ikun.lowering.kernel.ops import GEOMETRY, SHUFFLES
from ikun.model.ir.node import COMPARISONS
from ikun.model.ir.scalars import BF16, F8E4M3, F8E5M2, F16

_NOUNS = {
    **dict.fromkeys(["add", "fma", "mul_add", "udot"], "sum"),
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
    "divide_by": "quotient",
    "unpack_field": "field",
    "atomic": "previous",
    "variable": "state",
    "local": "items",
    "shared": "tile",
    "view": "part",
    "swizzle": "swizzled",
    "thread_index": "tid",
    "block_index": "block",
    "block_size": "threads",
    "grid_size": "blocks",
}
_FROM_LANES = {"shuffle": "other", "shuffle_xor": "other", "shuffle_up": "earlier", "shuffle_down": "later"}
_AS_INDEX = {"add": "offset", "sub": "rest", "mul": "start", "min": "clamped", "max": "clamped", "cast": "index"}


class Hints:
    """For the values of one kernel. `users` has the last op that uses each."""

    def __init__(self, ops: list[Op], buffers: list[Value], users: dict[Value, Op], uses: Counter[Value]) -> None:
        self._users, self._uses = users, uses
        self._definitions = {result: op for op in ops for result in op.results}
        self._given = {value.name for value in self._definitions}
        self._buffers = {buffer.name for buffer in buffers}
        self._not_only_bounds = {operand for op in ops if op.name != "for" for operand in op.operands}
        self._checks = {
            op.operands[0]: name
            for op in ops
            if op.name == "if"
            for name, arm in zip(("failed", "valid"), op.regions)
            if [inner.name for inner in arm.ops] == ["atomic_store"]
        }

    def of(self, op: Op, value: Value | None = None) -> str:
        value = value or op.results[0]
        found = value.name or self._by_use(op, value) or self._by_origin(op, value)
        return f"{found}_value" if found in self._buffers else found

    def of_counter(self, counter: Value, scope: Scope) -> str:
        """A letter gives way to a value of that name, which may be the user's."""
        if len(counter.name) > 1:
            return counter.name
        letters = (each for each in counter.name + "jkltuwpq" if each not in self._given and scope.is_free(each))
        return next(letters, counter.name or "j")

    def _by_use(self, op: Op, value: Value) -> str | None:
        user = self._users.get(value)
        if user is None or not op.operands or op.name == "load" or op.name in SHUFFLES:
            return None
        if user.name == "store" and len(user.operands) == 2 and user.operands[0].name and user.operands[1] is value:
            return f"next_{user.operands[0].name}"
        if user.name == "for" and value not in self._not_only_bounds:
            return ("first", "stop", "stride")[user.operands.index(value)]
        is_only_stored = self._uses[value] == 1 and user.operands[-1] is value and _stores(user)
        if is_only_stored and value.type not in (INDEX, SMALL):
            return "result"
        if op.name == "and" and _is_range_test([self._definitions.get(operand) for operand in op.operands]):
            return "in_range"
        return self._checks.get(value)

    def _by_origin(self, op: Op, value: Value) -> str:
        name = op.name
        first = op.operands[0] if op.operands else value
        source = self._definitions.get(first)
        if name in ("load", "atomic_load"):
            return op.attr or (f"old_{first.name or 'state'}" if len(op.operands) == 1 else f"{first.name}_item")
        if name in ("fold_lanes", "fold_block", *SHUFFLES):
            moved = first.name or (source.operands[0].name if source and source.name == "load" else "")
            return f"{_FROM_LANES.get(name, 'row')}_{moved.removeprefix('own_')}"
        if name in ("load_info", "foreign"):
            return str(op.attr if name == "load_info" else f"{op.attr.function}_result")
        if name == "if":
            arm = op.regions[0]
            given = arm.yields[op.results.index(value)]
            if (inner := self._definitions.get(given)) and inner.name != "if" and inner in arm.ops:
                return given.name or self._by_origin(inner, given)
        is_offset = value.type is INDEX or value.type is SMALL
        if name == "cast" and source and not first.name and (source.name in GEOMETRY or source.name == "load"):
            is_variable = source.name == "load" and len(source.operands) == 1
            found = source.operands[0].name if is_variable else self._by_origin(source, first)
            return f"{found}_{value.type}" if is_variable or self._uses[first] > 1 else found
        if is_offset and name in _AS_INDEX:
            return _AS_INDEX[name]
        if name in ("cast", "copy"):
            return f"{first.name or (self._by_origin(source, first) if source else 'as')}_{value.type}"
        if name == "mul" and op.operands[1] is first:
            return f"{first.name}_squared" if first.name else "square"
        noun = _NOUNS.get(name, f"{name}_value")
        return f"{noun}_{'xyz'[op.attr]}" if name in GEOMETRY and op.attr else noun


def _stores(op: Op) -> bool:
    return op.name == "store" or (op.name == "cast" and op.results[0].type in (F8E4M3, F8E5M2, F16, BF16))


def _is_range_test(parts: list[Op | None]) -> bool:
    first, second = parts
    if not (first and second):
        return False
    return {first.name, second.name} <= {"lt", "le", "gt", "ge"} and not set(first.operands).isdisjoint(second.operands)
