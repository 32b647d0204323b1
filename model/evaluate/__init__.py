"""The evaluator of array IR: the `reference` device, Meta, previews and the checking of passes all use it.

It works on whole NumPy arrays. `batch` says how enclosing loops become axes and guards become masks.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ikun.model.evaluate import parallel, sequential
from ikun.model.evaluate.core import Evaluator, ForeignCall, OutOfBudget, UncheckedAccess, field_of
from ikun.model.ir import host
from ikun.model.ir.node import walk
from ikun.model.ir.program import Argument, Program
from ikun.model.ir.signature import signature, variable
from ikun.model.primitives import Array, store

__all__ = ["Evaluator", "ForeignCall", "OutOfBudget", "UncheckedAccess", "evaluate", "parallel", "sequential", "sizes"]


def evaluate(
    program: Program, inputs: Mapping[str, Any], foreign: ForeignCall | None = None, budget: int | None = None
) -> dict[str, Array]:
    """The outputs by name, as fresh arrays; tuples and records are structured. Raises RunError.

    `inputs` has an array or a number of the right type and shape for each input; that is not checked here.
    With a `budget`, in elements computed, raises OutOfBudget rather than go past it.
    """
    evaluator = Evaluator(program.roots, {**inputs, **sizes(program, inputs)}, foreign, budget)
    return {output.name: _assembled(evaluator, output) for output in program.outputs}


def sizes(program: Program, inputs: Mapping[str, Any]) -> dict[str, int]:
    """What those inputs bind each size name to."""
    known: dict[host.Variable | host.Aligned, Any] = {}
    shapes = {}
    for argument in program.inputs:
        for number, (path, node) in enumerate(argument.fields.items()):
            array = field_of(np.asarray(inputs[argument.name]), path)
            shapes[argument.name, number] = array.shape
            if not node.shape and node.dtype.is_integer:
                known[variable(argument.name, path)] = int(array)
    for size, name, field, axis, offset, scale in signature(program).bindings:
        known[size] = (shapes[name, field][axis] - host.evaluate(offset, known)) // host.evaluate(scale, known)
    fields = (node for argument in program.inputs for node in argument.fields.values())
    return {node.attr: known[variable(node.attr)] for node in walk(fields) if node.op == "size"}


def _assembled(evaluator: Evaluator, output: Argument) -> Array:
    with np.errstate(all="ignore"):
        fields = {path: store(evaluator.array(node), node.dtype) for path, node in output.fields.items()}
    if () in fields:
        return np.array(fields[()], order="C")
    result = np.zeros(next(iter(fields.values())).shape[: output.rank], _structured(fields, output.rank))
    for path, array in fields.items():
        field_of(result, path)[...] = array
    return result


def _structured(fields: Mapping[tuple[str, ...], Array], rank: int) -> np.dtype[Any]:
    if () in fields:
        return np.dtype((fields[()].dtype, fields[()].shape[rank:]))
    names = dict.fromkeys(path[0] for path in fields)
    inner = ({path[1:]: array for path, array in fields.items() if path[0] == name} for name in names)
    return np.dtype([(name, _structured(part, rank)) for name, part in zip(names, inner)])
