"""The sizes and the values that a call is estimated with: the graph's samples, unless others are given."""

import hashlib
from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from ikun.emit.launchers.interface import storage, variables
from ikun.lowering.plan import Plan, Record
from ikun.model.document.graph import Graph
from ikun.model.errors import RunError, did_you_mean
from ikun.model.ir import size_expr
from ikun.model.ir.fitting import fitted
from ikun.model.ir.primitives import Array, stored_dtype
from ikun.model.ir.scalars import I64
from ikun.model.ir.signature import Parameter, variable
from ikun.model.ir.structured import field_of
from ikun.model.samples.data import Samples
from ikun.runtime.profile.recording import read_back
from ikun.runtime.profile.steps import Values


class Inputs:
    """`variables` is as the plan names them, and `values` is by buffer. `key` changes whenever either does."""

    def __init__(self, graph: Graph, plan: Plan, sizes: Mapping[str, float], arrays: Mapping[str, Any]) -> None:
        self._plan, self._samples = plan, Samples(graph)
        self._arrays = {name: value for name, value in arrays.items() if np.ndim(value)}
        for name, value in self._arrays.items():
            if name in self._samples.inputs:
                self._samples.bind(name, np.shape(value))
        sizes = {**{name: np.asarray(value).item() for name, value in arrays.items() if not np.ndim(value)}, **sizes}
        sizes = {**dict(plan.signature.fixed), **sizes}
        parameters = {each.name: each for each in plan.signature.inputs if plan.inputs.get(each.name)}
        _require_among("input", arrays, list(self._samples.inputs))
        scalars = {variable(p.name, f.path): f.dtype for p in plan.signature.inputs for f in p.fields if not f.shape}
        known = [*self._samples.variables, *variables(plan.signature)]
        names = [*dict.fromkeys(each.name for each in known), *read_back(plan).values()]
        _require_among("size or scalar input", sizes, names)
        given: dict[str, Any] = {}
        for name, value in sizes.items():
            if not isinstance(value, Real | np.bool_):
                raise RunError(f"{name} must be a number, not {value!r:.40}")
            dtype = scalars.get(size_expr.Variable(name), I64 if name in self._samples.sizes else None)
            try:
                given[name] = fitted(np.array([value], object), dtype).item() if dtype else value
            except ValueError as error:
                raise RunError(f"{name}: {error}") from None
            if name in self._samples.sizes:
                if value < 0:
                    raise RunError(f"the size {name} cannot be negative")
                self._samples.sizes[name] = given[name]
        self.sizes = self._samples.sizes
        self.variables = self._samples.variables | {size_expr.Variable(name): value for name, value in given.items()}
        self.named = {each.name: value for each, value in self.variables.items()}
        self.values: dict[str, Values] = {
            buffer: partial(self._buffer, each, number)
            for name, each in parameters.items()
            for number, buffer in enumerate(plan.inputs[name])
        }
        described = [(name, self._described(each)) for name, each in parameters.items()]
        self.key = repr((self.variables, described))

    def _described(self, parameter: Parameter) -> object:
        each = self._samples.inputs[parameter.name]
        if parameter.name not in self._arrays and not any(each.recipe(field).is_given for field in each.fields):
            return each.sample
        fields = (self._field(parameter, field.path, 0) for field in parameter.fields)
        return [hashlib.sha256(values.tobytes()).hexdigest() for values in fields]

    def _field(self, parameter: Parameter, path: tuple[str, ...], count: int) -> Array:
        if parameter.name not in self._arrays:
            return self._samples.field(parameter.name, path, most=count).reshape(-1)
        dtype = next(field.dtype for field in parameter.fields if field.path == path)
        array = np.asarray(self._arrays[parameter.name])
        if path and not array.dtype.names:
            raise RunError(f"{parameter.name!r} is of records, so its values must be a structured array")
        try:
            return field_of(array, path).astype(stored_dtype(dtype)).reshape(-1)
        except (ValueError, TypeError, IndexError, KeyError) as error:
            raise RunError(f"the values of {parameter.name!r} do not fit its type: {error}") from None

    def _buffer(self, parameter: Parameter, number: int, count: int) -> Array:
        element = self._plan.buffers[self._plan.inputs[parameter.name][number]].element
        fields = [field for field in parameter.fields if field.shape]
        if not isinstance(element, Record):
            return self._field(parameter, fields[number].path, count)
        dtype, each = storage(element)
        columns = [self._field(parameter, field.path, count // each) for field in fields]
        records = np.zeros((min(map(len, columns)), element.bytes), np.uint8)
        for column, offset in zip(columns, element.offsets):
            bytes_ = np.ascontiguousarray(column[: len(records), None]).view(np.uint8)
            records[:, offset : offset + column.itemsize] = bytes_
        return records.reshape(-1).view(dtype)


def _require_among(kind: str, names: Mapping[str, Any], known: list[str]) -> None:
    for name in names:
        if name not in known:
            likely = did_you_mean(name, known)
            hint = f"Did you mean {likely}?" if likely else f"It has {', '.join(known) or 'none'}."
            raise RunError(f"the graph has no {kind} named {name!r}. {hint}")
