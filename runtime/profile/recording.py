"""Runs a launch plan at full size on a host that only writes down what it is asked to do."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ikun.emit.host.base import Host
from ikun.emit.launchers.interface import storage, variables
from ikun.emit.launchers.python import PlanPrinter, define
from ikun.lowering import plan as plans
from ikun.lowering.plan import Plan
from ikun.model.errors import RunError
from ikun.model.ir import size_expr
from ikun.model.ir.primitives import stored_dtype
from ikun.model.ir.scalars import Scalar
from ikun.runtime.calling.kernel import run_errors
from ikun.runtime.profile.errors import NotModelled
from ikun.runtime.profile.steps import ADDRESS_SHIFT, Buffer, Fill, Launch, Step, Values, Wait
from ikun.runtime.profile.timing import h100

MOST_STEPS = 200_000


def read_back(plan: Plan) -> dict[str, str]:
    """By buffer, the name of each value that the host reads from the device."""
    return {step.buffer: step.variable.name for step in plans.flatten(plan.steps) if isinstance(step, plans.Read)}


def _ordinary_floats(count: int) -> Any:
    """What an earlier launch would have left. These take no slow path."""
    return np.random.default_rng(count).uniform(0.5, 1.5, count)


class Recording(Host):
    """`given` has the plan's variables, and any values that the host reads back. `inputs` are by buffer."""

    architecture, most_shared = h100.CAPABILITY, h100.MOST_SHARED

    def __init__(self, plan: Plan, given: Mapping[size_expr.Variable, Any], inputs: Mapping[str, Values]) -> None:
        self.steps: list[Step] = []
        self.assumed: dict[str, Any] = {}  # what the host was told when it read from the device
        self.cpu = _Unestimated(self)
        self._plan, self._given, self._read_back = plan, given, read_back(plan)
        self._launches = {variant.entry: launch for launch in plan.launches for variant in launch.variants}
        self._names: dict[Buffer, str] = {}
        self._counters: set[Buffer] = set()
        for buffer in plan.buffers.values():
            if isinstance(buffer.element, Scalar):
                stored_dtype(buffer.element)  # teaches NumPy its name
        buffers = self._input_buffers(inputs)
        with run_errors():
            run = define(PlanPrinter(plan).module())["run_plan"]
            results = run(self, *(given[each] for each in variables(plan.signature)), *buffers)
        outputs = (zip(result.parameter.fields, shapes) for result, (_, shapes) in zip(plan.outputs, results))
        written = sum(field.dtype.bytes * math.prod(shape) for output in outputs for field, shape in output)
        self.least_bytes: int = sum(buffer.size for buffer in buffers) + written
        self._find_index_flow()

    def _input_buffers(self, inputs: Mapping[str, Values]) -> list[Buffer]:
        sizes: Mapping[Any, Any] = self._given
        buffers = []
        for parameter in self._plan.signature.inputs:
            arrays, names = [each for each in parameter.fields if each.shape], self._plan.inputs.get(parameter.name, ())
            for name, field in zip(names, arrays):
                axes = field.shape if len(names) == len(arrays) else field.shape[: parameter.rank]
                shape = [size_expr.evaluate(axis, sizes) for axis in axes]
                if min(shape, default=0) < 0:
                    raise RunError(f"these sizes give {parameter.name!r} the shape {tuple(shape)}")
                dtype, each = storage(self._plan.buffers[name].element)
                buffers.append(self.scratch(name, math.prod(shape) * each, dtype))
                buffers[-1].values = inputs[name]
        return buffers

    def _find_index_flow(self) -> None:
        used_later: set[Buffer] = set()
        for step in reversed(self.steps):
            if isinstance(step, Launch):
                launch = self._launches[step.entry]
                named = dict(zip(launch.buffers, step.arguments))
                step.feeds_indices = any(named[name] in used_later for name in launch.written)
                integers = (each for each in step.buffers.values() if each.dtype.kind in "iub")
                used_later.update(each for each in integers if each not in self._counters)

    def _add(self, step: Step) -> None:
        if len(self.steps) == MOST_STEPS:
            raise NotModelled(f"a call of more than {MOST_STEPS:,} launches and waits")
        self.steps.append(step)

    def _name(self, buffer: Buffer) -> str:
        return self._names.get(buffer, "an output")

    def allocate(self, count: int, dtype: str) -> Buffer:
        """Integers may be indices, so they start as zeros."""
        buffer = Buffer(max(count, 0), dtype, np.zeros if np.dtype(dtype).kind in "iub" else _ordinary_floats)
        if buffer.size >> ADDRESS_SHIFT:
            raise NotModelled(f"an array of {buffer.size:,} bytes")
        return buffer

    def scratch(self, key: str, count: int, dtype: str) -> Buffer:
        self._names[buffer := self.allocate(count, dtype)] = key
        return buffer

    def counter(self, key: str, count: int, dtype: str) -> Buffer:
        self._counters.add(buffer := self.scratch(key, count, dtype))
        buffer.zero()
        return buffer

    def table(self, key: str, data: bytes, dtype: str) -> Buffer:
        return Buffer(len(data), np.uint8, lambda _: np.frombuffer(data, np.uint8))

    def aligned(self, buffer: Buffer) -> bool:
        return True

    def zero(self, buffer: Buffer) -> None:
        self._add(Fill(f"zero {self._name(buffer)}", buffer.size, buffer))

    def copy(self, target: Buffer, source: Buffer, size: int, target_offset: int, source_offset: int) -> None:
        self._add(Fill(f"copy {self._name(source)} to {self._name(target)}", 2 * size))

    def copy_in(self, target: Buffer, source: Buffer, size: int, target_offset: int, source_offset: int) -> None:
        self.cpu.left_out[f"the copy of {self._name(source)} between the host and the device"] = None

    copy_out = copy_in

    def read(self, buffer: Buffer, code: str) -> Any:
        name = self._read_back.get(self._name(buffer))
        self._add(Wait(f"read {name}" if name else "check for faults"))
        return self.assumed.setdefault(name, self._given.get(size_expr.Variable(name), 0)) if name else 0

    def launch(
        self,
        entry: str,
        grid: Sequence[int],
        block: Sequence[int],
        buffers: Sequence[Any],
        info: bytes,
        shared: int = 0,
    ) -> None:
        launch = self._launches[entry]
        self._names.update(zip(buffers, launch.buffers))
        scalars = [(info, max(dtype.bytes for _, dtype in launch.info.fields))] if launch.info else []
        self._add(Launch(entry, grid, block, [*buffers, *scalars], shared))

    def nodes(self, entry: str) -> frozenset[str]:
        return self._launches[entry].origins


class _Unestimated:
    """The CPU beside the GPU. Its work is named, and takes no time."""

    def __init__(self, device: Recording) -> None:
        self.allocate, self.scratch, self.counter = device.allocate, device.scratch, device.counter
        self.table, self.aligned = device.table, device.aligned
        self.left_out: dict[str, None] = {}

    def zero(self, *_: object) -> None:
        return

    copy = zero

    def read(self, *_: object) -> int:
        return 0

    report = read

    def launch(self, entry: str, *_: object) -> None:
        self.left_out[f"{entry}, which runs on the CPU"] = None
