"""A short way through a call on `cpu`. A large kernel evicts Python from the caches, so each step of a call is slow."""

from typing import Any

import numpy as np

from ikun.emit.host import checks
from ikun.lowering.plan import Plan
from ikun.model.ir.primitives import stored_dtype
from ikun.model.ir.scalars import BOOL
from ikun.runtime.calling.arguments import shaped
from ikun.runtime.calling.host import MemoryHost
from ikun.runtime.calling.kernel import RUN_FAILURES, PlanKernel, compact, run_error


def is_plain(plan: Plan) -> bool:
    """Whether there is no record, no Owned input, and no array of bools, whose bytes need a check."""
    inputs, outputs = plan.signature.inputs, [output for output, _ in plan.outputs]
    return (
        not any(field.path for each in (*inputs, *outputs) for field in each.fields)
        and not any(each.owned or (each.rank and each.fields[0].dtype is BOOL) for each in inputs)
        and all(bool(each.rank) == bool(plan.inputs.get(each.name)) for each in inputs)
    )


class DirectKernel(PlanKernel):
    """For a plain plan. What needs a conversion, and most that is refused, takes the general way."""

    def __init__(self, plan: Plan, host: MemoryHost) -> None:
        super().__init__(plan, lambda: host)
        self._host, self._run_plan = host, self.functions["run_plan"]
        fields = {each.name: each.fields[0] for each in plan.signature.inputs}
        self._inputs = [
            (name, stored_dtype(field.dtype) if field.shape else None, field.dtype.numpy_name)
            for name, field in fields.items()
        ]
        self._outputs = [output.name for output, _ in plan.outputs]

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        facts, buffers, outputs = [], [], {}
        if len(inputs) != len(self._inputs):
            return super().__call__(**inputs)
        try:
            for name, dtype, dtype_name in self._inputs:
                value = inputs.get(name)
                if type(value) is np.ndarray and value.dtype is dtype and value.flags.aligned:
                    facts.append(value.shape)
                    buffers.append(value)
                elif dtype is None and value is not None:
                    facts.append(checks.number(name, value, dtype_name))
                else:
                    return super().__call__(**inputs)
            results = self._run_plan(self._host, *self._bind_sizes(*facts), *map(np.ndarray.ravel, buffers))
            for name, ((buffer,), (shape,)) in zip(self._outputs, results):
                outputs[name] = buffer if buffer.shape == shape else compact(shaped(buffer, shape))
        except RUN_FAILURES as error:
            raise run_error(error) from None
        return outputs
