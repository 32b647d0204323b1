"""The evaluator of array IR: the `reference` device, Meta, previews and the checking of passes all use it.

It works on whole NumPy arrays. `batch` says how enclosing loops become axes and guards become masks.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ikun.model.evaluate import parallel, sequential
from ikun.model.evaluate.core import Evaluator, ForeignCall, OutOfBudget, UncheckedAccess
from ikun.model.ir import size_expr
from ikun.model.ir.node import walk
from ikun.model.ir.primitives import Array, store
from ikun.model.ir.program import Program
from ikun.model.ir.signature import signature, variable
from ikun.model.ir.structured import assemble, field_of

__all__ = ["Evaluator", "ForeignCall", "OutOfBudget", "UncheckedAccess", "evaluate", "parallel", "sequential", "sizes"]


def evaluate(
    program: Program, inputs: Mapping[str, Any], foreign: ForeignCall | None = None, budget: int | None = None
) -> dict[str, Array]:
    """The outputs by name, as fresh arrays; tuples and records are structured. Raises RunError.

    `inputs` has an array or a number of the right type and shape for each input; that is not checked here.
    With a `budget`, in elements computed, raises OutOfBudget rather than go past it.
    """
    evaluator = Evaluator(program.roots, {**inputs, **sizes(program, inputs)}, foreign, budget)
    outputs = {}
    with np.errstate(all="ignore"):
        for output in program.outputs:
            fields = {path: store(evaluator.array(node), node.dtype) for path, node in output.fields.items()}
            outputs[output.name] = assemble(fields, output.rank)
    return outputs


def sizes(program: Program, inputs: Mapping[str, Any]) -> dict[str, int]:
    """What those inputs bind each size name to."""
    known: dict[size_expr.Variable | size_expr.Aligned, Any] = {}
    shapes = {}
    for argument in program.inputs:
        for number, (path, node) in enumerate(argument.fields.items()):
            array = field_of(np.asarray(inputs[argument.name]), path)
            shapes[argument.name, number] = array.shape
            if not node.shape and node.dtype.is_integer:
                known[variable(argument.name, path)] = int(array)
    for size, name, field, axis, offset, scale in signature(program).bindings:
        known[size] = (shapes[name, field][axis] - size_expr.evaluate(offset, known)) // size_expr.evaluate(
            scale, known
        )
    fields = (node for argument in program.inputs for node in argument.fields.values())
    return {node.attr: known[variable(node.attr)] for node in walk(fields) if node.op == "size"}
