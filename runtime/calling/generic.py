"""A built graph that has type variables or `...`."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ikun.emit.host import generic
from ikun.model.elaborate.generic import Convention
from ikun.model.errors import GraphError, RunError
from ikun.model.ir.size_expr import Variable
from ikun.runtime.calling import arguments
from ikun.runtime.calling.conversion import LISTS
from ikun.runtime.calling.kernel import Fields, Kernel


class GenericKernel(Kernel):
    """Call it as any kernel. The variant for a choice of types is compiled by the first call that needs it."""

    def __init__(
        self, convention: Convention, built: dict[int, Kernel | GraphError], build: Callable[[int], Kernel] | None
    ) -> None:
        self._convention, self._built, self._build, self._lock = convention, built, build, threading.Lock()
        self._by_dtypes: dict[tuple[Any, ...], Kernel] = {}  # asking NumPy for a type's name takes microseconds
        first = self._variant(0)
        super().__init__(first.signature, first._bind_sizes)
        self.device, self.unused_inputs = first.device, first.unused_inputs

    def variables(self, inputs: Mapping[str, Any]) -> dict[Variable, Any]:
        return self._variant(variant_number(self._convention, inputs)).variables(flattened(self._convention, inputs)[0])

    def _checked(self, inputs: Mapping[str, Any]) -> tuple[Fields, tuple[Any, ...]]:
        """Only the names. The variant checks the rest."""
        if inputs.keys() != set(self._names):
            arguments.in_order(inputs, self._names, self.unused_inputs)
        return {}, ()

    def _run(self, inputs: Mapping[str, Any], fields: Fields, values: tuple[Any, ...]) -> dict[str, Any]:
        convention = self._convention
        dtypes = tuple([getattr(inputs[name], "dtype", None) for name, _ in convention.deciding])
        if any(dtype is None for dtype in dtypes) or (kernel := self._by_dtypes.get(dtypes)) is None:
            kernel = self._by_dtypes[dtypes] = self._variant(variant_number(convention, inputs))
        ranks = (getattr(inputs[name], "ndim", None) == count + 1 for name, count in convention.leading.items())
        if not convention.records and all(ranks):  # one leading axis is what the variant takes
            return kernel(**inputs)
        flat, leading = flattened(convention, inputs)
        outputs = kernel(**flat)
        for name, axes in convention.restored.items():
            if name in convention.owned and outputs[name] is flat[name] and flat[name] is not inputs[name]:
                outputs[name] = generic.write_back(inputs[name], flat[name])
            else:
                outputs[name] = generic.restore_leading(outputs[name], leading, axes)
        return outputs

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no graph to compile from, so every variant is compiled now."""
        for number in dict.fromkeys(map(self._convention.dtypes.index, self._convention.dtypes)):
            self._attempt(number)
        return GenericKernel, (self._convention, self._built, None)

    def _variant(self, number: int) -> Kernel:
        found = self._built.get(number) or self._attempt(number)
        if isinstance(found, GraphError):
            raise GraphError(found.diagnostics)
        return found

    def _attempt(self, number: int) -> Kernel | GraphError:
        with self._lock:
            if number not in self._built and self._build:
                try:
                    self._built[number] = self._build(number)
                except GraphError as error:  # such as f64 on Metal
                    self._built[number] = error
        return self._built[number]


def variant_number(convention: Convention, inputs: Mapping[str, Any]) -> int:
    """The first variant that takes the types of those inputs."""
    arrays = []
    for name, path in convention.deciding:
        array = inputs.get(name)
        for key in path:  # on a device, records are a further axis, and the array has their fields' type
            has_field = key in (array if isinstance(array, Mapping) else _field_names(array))
            array = array[key] if array is not None and has_field else array
        arrays.append(None if _field_names(array) else array)
    numbers = {dtypes: convention.dtypes.index(dtypes) for dtypes in convention.dtypes}
    number: int = generic.variant_for([".".join([n, *path]) for n, path in convention.deciding], arrays, numbers)
    return number


def flattened(convention: Convention, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], tuple[int, ...]]:
    """The inputs with one axis for `...`, and the shape that it stands for."""
    if not convention.leading:
        return dict(inputs), ()
    names, arrays, trailing = list(convention.leading), [], []
    for name, count in convention.leading.items():
        given, is_record = inputs.get(name), name in convention.records
        is_python = isinstance(given, (*LISTS, int, float)) and not is_record and name not in convention.owned
        arrays.append(np.array(given, object) if is_python else given)
        trailing.append(count + (is_record and not _field_names(given)))
        if name in convention.owned and isinstance(given, np.ndarray) and not given.flags.writeable:
            raise RunError(f"input {name!r} is Owned, so it must be writable")
    leading, flat = generic.leading_axes(names, arrays, trailing), dict(inputs)
    for name, array in zip(names, arrays):
        flat[name] = generic.flatten_leading(array, leading)
        flat[name] = flat[name] if array is inputs[name] else flat[name].tolist()
    return flat, leading


def _field_names(array: Any) -> tuple[str, ...]:
    return getattr(getattr(array, "dtype", None), "names", None) or ()
