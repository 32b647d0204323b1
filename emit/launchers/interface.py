"""What every launcher needs to know of a plan: its arguments, its buffers' types, and identifiers for them."""

import keyword
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

from ikun.emit.host import checks
from ikun.lowering import plan as steps
from ikun.lowering.kernel.names import stem
from ikun.lowering.plan import Plan, Record
from ikun.model.ir import size_expr
from ikun.model.ir.scalars import Scalar
from ikun.model.ir.signature import Field, Parameter, Signature, as_declared, variable

_RESERVED = {*keyword.kwlist, *vars(checks), "host", "entry", "grid", "block", "shared", "min", "max", "all", "len"}
_RESERVED |= {"zip", "pair", "torch", "device", "FAULTS"}
DEFINED = ("bind_sizes", "run_plan", "call")


class Names:
    """Gives each thing an identifier of its own that reads like its name, whatever text that is."""

    def __init__(self, reserved: Iterable[str] = (), spell: Callable[[str], str] = stem) -> None:
        self._spell = spell
        self.taken = {*_RESERVED, *DEFINED, *reserved}
        self._uses = Counter[str]()
        self._given: dict[Hashable, str] = {}

    def __call__(self, thing: Hashable, text: str) -> str:
        if thing not in self._given:
            name = plain = self._spell(text)
            while name in self.taken:
                self._uses[plain] += 1
                name = f"{plain.rstrip('_')}_{self._uses[plain] + 1}"
                name += "_" * self._spell(name).endswith("_")  # M_PI_2 is a macro too
            self.taken.add(name)
            self._given[thing] = name
        return self._given[thing]


def storage(element: Scalar | Record) -> tuple[str, int]:
    """The dtype that a buffer is allocated with, and how many of it make an element."""
    if isinstance(element, Scalar):
        return element.numpy_name, 1
    dtypes = {dtype for _, dtype in element.fields}
    return (dtypes.pop().numpy_name, len(element.fields)) if len(dtypes) == 1 else ("uint8", element.bytes)


def swapped_buffers(plan: Plan) -> set[str]:
    swaps = (step for step in steps.flatten(plan.steps) if isinstance(step, steps.Swap))
    return {name for swap in swaps for name in (swap.first, swap.second)}


def field_name(parameter: Parameter, field: Field) -> str:
    return ".".join((parameter.name, *field.path))


def keys_at(parameter: Parameter, path: tuple[str, ...]) -> tuple[str, ...]:
    """The names of the fields of the record at `path`."""
    inside = (field.path for field in parameter.fields if field.path[: len(path)] == path)
    return tuple(dict.fromkeys(other[len(path)] for other in inside))


def variables(signature: Signature) -> list[size_expr.Variable]:
    """What `bind_sizes` gives, in order: the scalar fields, then the sizes."""
    scalars = [variable(p.name, field.path) for p in signature.inputs for field in p.fields if not field.shape]
    return scalars + [binding.size for binding in signature.bindings]


def fixed_scalars(signature: Signature) -> list[tuple[size_expr.Variable, int]]:
    """The scalar inputs that the code is compiled for, each with the value that a call must give."""
    scalars = {one.name for one in signature.inputs if not one.fields[0].shape}
    return [(variable(name), size) for name, size in signature.fixed if name in scalars]


def type_text(shape: Sequence[size_expr.Expr]) -> str:
    leading = size_expr.Variable(size_expr.LEADING)
    return f"[{', '.join(leading.name if size == leading else describe_size(size) for size in shape)}]"


def describe_size(size: size_expr.Expr) -> str:
    return size_expr.describe(as_declared(size))


def unfit_for_device_arrays(plan: Plan) -> str | None:
    """Why the plan's arguments cannot be the arrays of a library that has no records, if they cannot."""
    arrays = [parameter for parameter in plan.signature.inputs if any(field.shape for field in parameter.fields)]
    for parameter in [*arrays, *(result.parameter for result in plan.outputs)]:
        if len({(field.dtype, field.shape) for field in parameter.fields}) > 1:
            return (
                f"the fields of {parameter.name!r} differ in type or shape, and only NumPy has such arrays. "
                "Make each field an input or output of its own"
            )
    return None
