"""`ikun.trace` and `ikun.formula`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ikun.model.document.graph import Graph
from ikun.model.elaborate import elaborate
from ikun.model.errors import GraphError, did_you_mean
from ikun.model.evaluate import evaluate
from ikun.model.importing.numpy_code import functions
from ikun.model.importing.numpy_code.array import (
    POSITION,
    Array,
    Position,
    as_operand,
    as_value,
    note_position,
    scalar_for,
)
from ikun.model.importing.numpy_code.redirects import redirected
from ikun.model.importing.origin import described, name_of
from ikun.model.importing.places import located
from ikun.model.importing.recording import Recording, is_recording, op, output_names, written
from ikun.model.importing.source import annotated_type
from ikun.model.language.types import parse_type
from ikun.model.language.values import Struct

__all__ = ["formula", "functions", "trace"]  # importing `functions` fills the table of NumPy's functions


def input_types(function: str, signature: inspect.Signature, given: Mapping[str, Any]) -> dict[str, Any]:
    """For each parameter in order, its type or its constant. One that has a default may be left out."""
    parameters = signature.parameters
    plain = {
        name: each for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    types = {name: annotated_type(each.annotation) for name, each in plain.items()}
    types = {name: type for name, type in (types | dict(given)).items() if name in given or type}
    for name in given.keys() - plain.keys():
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            mend = (
                f"Did you mean '{near}'?"
                if (near := did_you_mean(name, plain))
                else f"It has {', '.join(plain) or 'none'}."
            )
            raise GraphError(f"{function} has no parameter '{name}'. {mend}")
    for name, each in plain.items():
        if (name not in types and each.default is each.empty) or isinstance(types.get(name), np.ndarray):
            raise GraphError(f"the parameter '{name}' of {function} needs a type, such as {name}=\"f32[n, d]\"")
    return types


def called(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """`function(**arguments)`, also where its parameters are positional only."""
    parameters = inspect.signature(function).parameters.values()
    leading = {
        each.name: arguments.get(each.name, each.default) for each in parameters if each.kind is each.POSITIONAL_ONLY
    }
    return function(*leading.values(), **{name: value for name, value in arguments.items() if name not in leading})


def trace(function: Callable[..., Any], /, **types: Any) -> Graph:
    """The graph of a NumPy function. Each keyword gives a parameter a type, such as `x="f32[n, d]"`.

    A keyword that is not text is passed as it is, as a constant. Raises GraphError.
    """
    if not callable(function):
        raise GraphError(f"ikun.trace takes a function, not a {type(function).__name__}")
    types = input_types(name_of(function), inspect.signature(function), types)
    current = Recording(name_of(function), **described(function))
    if constants := {name: value for name, value in types.items() if not isinstance(value, str)}:
        current.writer.data.pop("source", None)  # it would not say how to call the function
    with current.active():
        inputs = {name: type for name, type in types.items() if name not in constants}
        # An integer input may be another input's size, so scalars come first.
        for name in sorted(inputs, key=lambda name: bool(parse_type(inputs[name]).sizes)):
            current.input(name, inputs[name], keep=True, frame=(), order=list(inputs).index(name))
        arguments = {name: Array(value) for name, value in current.inputs.items()}
        token = POSITION.set(Position())
        try:
            with redirected(function):
                result = called(function, arguments | constants)
            current.place, current.frame = (), ()
            results = {name: as_value(value) for name, value in output_names(result).items()}
            changed = {name: x.value for name, x in arguments.items() if x.value is not current.inputs[name]}
        except Exception as error:  # the user's code may raise anything
            raise located(error) from (None if isinstance(error, GraphError) else error)
        finally:
            POSITION.reset(token)
        return current.graph(results, changed)


def formula(text: str, /, **ports: Any) -> Any:
    """The value of a Formula, for use in a traced function. Outside a trace, the interpreter computes it."""
    if is_recording():
        note_position()
        value = written(text, {name: as_operand(operand) for name, operand in ports.items()})
        is_tuple = isinstance(value.typed, Struct) and value.typed.is_tuple and not value.typed.rank
        return (
            tuple(Array(op("{}[{}]", value, at)) for at in range(len(value.typed.items))) if is_tuple else Array(value)
        )
    given = {name: value for name, value in ports.items() if isinstance(value, np.ndarray | np.generic)}
    types = {name: f"{scalar_for(x.dtype)}{list(x.shape) or ''}" for name, x in given.items()}
    graph = trace(lambda **inputs: formula(text, **ports | inputs), **types)
    results = [each[()] for each in evaluate(elaborate(graph).checked(), given).values()]
    return tuple(results) if "out_0" in graph else results[0]
