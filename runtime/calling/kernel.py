"""A built graph: what `ikun.build` gives."""

import contextlib
import copy
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ikun.emit.launchers.interface import field_name, variables
from ikun.emit.launchers.python import PlanPrinter, define
from ikun.lowering.plan import Plan, Result
from ikun.model.errors import RunError
from ikun.model.ir.primitives import stored_dtype
from ikun.model.ir.scalars import Scalar
from ikun.model.ir.signature import Signature
from ikun.model.ir.size_expr import Variable
from ikun.runtime.calling import arguments
from ikun.runtime.calling.arguments import Array
from ikun.runtime.calling.host import DeviceHost
from ikun.runtime.toolchain import CompileError

Fields = dict[str, list[Any]]
RUN_FAILURES = (MemoryError, CompileError, struct.error, OverflowError)


class Kernel(ABC):
    """Call it with the inputs by name, for a dict of the outputs by name."""

    def __init__(self, signature: Signature, bind_sizes: Callable[..., tuple[Any, ...]]) -> None:
        _teach_numpy(field.dtype for parameter in signature.inputs for field in parameter.fields)
        self.signature = signature
        self.device = ""  # its name, as `on` takes it; set by whoever builds the kernel
        self.unused_inputs: Collection[str] = ()
        # How a copy is made. It can be pickled, and reads no file of the graph: those may have changed since.
        self.build_again: Callable[[], Kernel] | None = None
        self._names = [parameter.name for parameter in signature.inputs]
        self._bind_sizes = bind_sizes
        self._owned_fields = [
            (field_name(one, field), one.name, number)
            for one in signature.inputs
            for number, field in enumerate(one.fields)
            if one.owned
        ]

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        with run_errors():
            return self._run(inputs, *self._checked(inputs))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.build_again is None:
            raise RunError("only a kernel from ikun.build can be copied: send its graph, and build that")
        return self.build_again, (), {"device": self.device, "unused_inputs": self.unused_inputs}

    def variables(self, inputs: Mapping[str, Any]) -> dict[Variable, Any]:
        """The sizes and scalars of a call with these inputs, as the plan names them."""
        return dict(zip(variables(self.signature), self._checked(inputs)[1]))

    def spared(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs with a copy of each that a call would write to."""
        owned = {one.name for one in self.signature.inputs if one.owned}
        return {name: copy.deepcopy(value) if name in owned else value for name, value in inputs.items()}

    def _checked(self, inputs: Mapping[str, Any]) -> tuple[Fields, tuple[Any, ...]]:
        """Each input's fields, and the values of the variables."""
        values = arguments.in_order(inputs, self._names, self.unused_inputs)
        fields = {one.name: arguments.fields_of(one, value) for one, value in zip(self.signature.inputs, values)}
        if len(self._owned_fields) > 1:
            arguments.check_apart([(title, fields[name][number]) for title, name, number in self._owned_fields])
        facts = (field.shape if type(field) is np.ndarray else field for some in fields.values() for field in some)
        return fields, self._bind_sizes(*facts)

    @abstractmethod
    def _run(self, inputs: Mapping[str, Any], fields: Fields, values: tuple[Any, ...]) -> dict[str, Any]: ...


def _teach_numpy(elements: Iterable[object]) -> None:
    """Names such as "bfloat16", if they are needed: importing ml_dtypes takes longer than most builds."""
    for element in elements:
        if isinstance(element, Scalar):
            stored_dtype(element)


def run_error(failure: Exception) -> RunError:
    """For one of `RUN_FAILURES`."""
    if isinstance(failure, MemoryError):
        return RunError(f"out of memory: {failure}".rstrip(": "))
    if isinstance(failure, CompileError):  # of an entry point that is compiled when first launched
        return RunError(f"the compiler refused the kernel:\n{failure}")
    return RunError("a size is too large for 64 bits")


@contextlib.contextmanager
def run_errors() -> Iterator[None]:
    try:
        yield
    except RUN_FAILURES as failure:
        raise run_error(failure) from None


class PlanKernel(Kernel):
    """Runs a launch plan on the host that `new_host` gives for each call."""

    def __init__(self, plan: Plan, new_host: Callable[[], DeviceHost]) -> None:
        self.plan, self.new_host = plan, new_host
        _teach_numpy(field.dtype for output, _ in plan.outputs for field in output.fields)
        _teach_numpy(buffer.element for buffer in plan.buffers.values())
        self.functions = define(PlanPrinter(plan).module())
        super().__init__(plan.signature, self.functions["bind_sizes"])
        self._elements = {
            name: [plan.buffers[buffer].element for buffer in buffers] for name, buffers in plan.inputs.items()
        }
        self._packed = {
            output.name: arguments.packed_dtype(output, plan.buffers[buffers[0]].element)
            for output, buffers in plan.outputs
        }
        self._owned = [parameter.name for parameter in plan.signature.inputs if parameter.owned]

    def _run(self, inputs: Mapping[str, Any], fields: Fields, values: tuple[Any, ...]) -> dict[str, Any]:
        def run(host: DeviceHost) -> dict[str, Any]:
            results = self.functions["run_plan"](host, *values, *self._upload(host, inputs, fields))
            host.finish()
            return {
                result.parameter.name: self._output(result, list(map(host.download, buffers)), shapes, inputs, fields)
                for result, (buffers, shapes) in zip(self.plan.outputs, results)
            }

        return self.new_host().run(run)  # type: ignore[no-any-return]

    def _output(
        self,
        result: Result,
        buffers: list[Array],
        shapes: Sequence[Sequence[int]],
        inputs: Mapping[str, Any],
        fields: Fields,
    ) -> Any:
        output, first = result.parameter, self.plan.buffers[result.buffers[0]]
        if first.role != "input" and (packed := self._packed[output.name]) is not None:
            return compact(arguments.shaped(buffers[0].view(packed), shapes[0]))
        parts = arguments.from_buffers(buffers, shapes, first.element)
        if first.role != "input":
            return compact(arguments.assemble(output, parts))
        arguments.store([field for field in fields[output.name] if type(field) is np.ndarray], parts)
        return inputs[output.name]

    def _upload(self, host: DeviceHost, inputs: Mapping[str, Any], fields: Fields) -> list[Any]:
        flat = {
            name: arguments.to_buffers(inputs[name], [f for f in some if type(f) is np.ndarray], self._elements[name])
            for name, some in fields.items()
            if name in self._elements
        }
        for owned in self._owned:  # another input that shares its memory must keep its values during the run
            for name, buffers in flat.items():
                if name != owned and any(np.may_share_memory(a, b) for a in buffers for b in flat.get(owned, ())):
                    flat[name] = [buffer.copy() for buffer in buffers]
        return [host.upload(buffer) for buffers in flat.values() for buffer in buffers]

    def prepare(self, host: DeviceHost, inputs: Mapping[str, Any]) -> Callable[[Any], object]:
        """Puts the inputs on the device. The result queues one run on the host that it is given."""
        fields, values = self._checked(inputs)
        buffers = self._upload(host, inputs, fields)
        return lambda runner: self.functions["run_plan"](runner, *values, *buffers)


def compact(array: Array) -> Array:
    """A Filter that kept little must not hold on to the room for everything."""
    return array.copy() if isinstance(array.base, np.ndarray) and array.base.nbytes > 4 * array.nbytes else array
