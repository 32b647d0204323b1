"""How a backward graph is tied to its forward graph: by the names of inputs and outputs."""

from ikun.model.errors import GraphError
from ikun.model.ir.program import Argument, Program

PREFIX = "grad_"
LINKS = "forward"
"""The key under which a derived node keeps the ids of the forward nodes that it comes from."""


def has_floats(argument: Argument) -> bool:
    return any(node.dtype.is_float for node in argument.fields.values())


def require_tied(forward: Program, backward: Program) -> None:
    """Raises a GraphError unless the backward graph's inputs and outputs have the names and types that it may have."""
    known = {one.name: one for one in (*forward.outputs, *forward.inputs)}
    known |= {PREFIX + one.name: one for one in forward.outputs if has_floats(one)}
    gives = {PREFIX + one.name: one for one in forward.inputs if has_floats(one)}

    def form(argument: Argument) -> list[object]:
        return [(path, node.dtype, len(node.shape)) for path, node in argument.fields.items()]

    for side, arguments, allowed in (("input", backward.inputs, known), ("output", backward.outputs, gives)):
        for one in arguments:
            if one.name not in allowed:
                names = ", ".join(map(repr, allowed))
                raise GraphError(f"the backward graph's {side} {one.name!r} must be one of {names}")
            if form(one) != form(allowed[one.name]):
                raise GraphError(f"the backward graph's {one.name!r} must have the type of {allowed[one.name].name!r}")
