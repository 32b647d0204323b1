"""`ssh://host/device`: a call's inputs are checked and laid out here, and its plan runs there."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ikun.emit.launchers.interface import storage, variables
from ikun.lowering.plan import Plan
from ikun.model.ir import size_expr
from ikun.runtime.calling.arguments import Array
from ikun.runtime.calling.host import DeviceHost, MemoryHost
from ikun.runtime.calling.kernel import PlanKernel, run_errors
from ikun.runtime.calling.recorder import Recorder
from ikun.runtime.devices import Device
from ikun.runtime.devices.loading import load_here
from ikun.runtime.remote import link
from ikun.runtime.remote.address import Address
from ikun.runtime.remote.wire import Malformed, Reply, typed

if TYPE_CHECKING:
    from ikun.emit import Compiled

Shapes = list[list[list[int]]]  # of each field of each output


class RemoteHost(MemoryHost):
    """Holds a call's buffers on this side, and hears which entry points the far side launched."""

    def __init__(self, entries: set[str]) -> None:
        self.entries = entries

    def launch(self, *arguments: Any) -> None:
        raise NotImplementedError("the whole plan runs on the far side")


class RemoteKernel(PlanKernel):
    """`there` stands for the kernel on the far side."""

    def __init__(self, plan: Plan, address: Address, there: link.Kept, new_host: Callable[[], RemoteHost]) -> None:
        super().__init__(plan, new_host)
        self.there, self.address, self._variables = there, address, variables(plan.signature)
        self.functions["run_plan"] = self._run_plan

    def _run_plan(self, host: RemoteHost, *arguments: Any) -> Any:
        values, buffers = arguments[: len(self._variables)], arguments[len(self._variables) :]

        def read(value: Any, arrays: list[Array]) -> Any:
            shapes, entries = typed(value, tuple[Shapes, list[str]])
            host.entries.update(entries)
            return _results(self.plan, dict(zip(self._variables, values)), shapes, arrays)

        given = [(buffer.view(np.uint8), buffer.dtype.name, buffer.ctypes.data % 16) for buffer in buffers]
        return link.request(self.address, read, _run_plan_there, self.there, values, given)


def load(compiled: "Compiled", device: Device) -> RemoteKernel:
    assert device.address
    there = link.Kept(load_here, replace(compiled, lowering=None, diagnostics=()), device.kind)
    device.ask(bool, bool, there)  # builds it now, as a device here would
    kernel = RemoteKernel(compiled.plan, device.address, there, lambda: RemoteHost(set()))
    kernel.device = device.name
    return kernel


def _run_plan_there(kernel: PlanKernel, values: Sequence[Any], given: Sequence[tuple[Array, str, int]]) -> Reply:
    def run(host: DeviceHost) -> Reply:
        recorder = Recorder(host, set())
        buffers = [host.upload(_shifted(data, offset).view(dtype)) for data, dtype, offset in given]
        results = kernel.functions["run_plan"](recorder, *values, *buffers)
        host.finish()
        arrays = [
            host.download(buffer).view(np.uint8)[: math.prod(shape) * kernel.plan.buffers[name].element.bytes]
            for output, (buffers, shapes) in zip(kernel.plan.outputs, results)
            for name, buffer, shape in zip(output.buffers, buffers, shapes)
        ]
        shapes = [[list(map(int, shape)) for shape in shapes] for _, shapes in results]
        return Reply((shapes, sorted(recorder.entries)), arrays)

    with run_errors():
        reply: Reply = kernel.new_host().run(run)
    return reply


def _shifted(data: Array, offset: int) -> Array:
    """As far off its alignment as it was on the caller's side, so that it gets the variant that it would get there."""
    if data.ctypes.data % 16 == offset:
        return data
    room = np.empty(data.size + 16, np.uint8)
    moved = room[(offset - room.ctypes.data) % 16 :][: data.size]
    moved[:] = data
    return moved


def _results(plan: Plan, known: dict[Any, Any], all_shapes: Shapes, arrays: list[Array]) -> list[Any]:
    """What `run_plan` gives, once the shapes and the bytes are seen to be those that the plan can give."""
    if len(all_shapes) != len(plan.outputs) or len(arrays) != sum(len(output.buffers) for output in plan.outputs):
        raise Malformed("it does not hold the graph's outputs")
    results, rest = [], iter(arrays)
    for (output, names), shapes in zip(plan.outputs, all_shapes):
        sizes = [field.shape for field in output.fields]
        if len(shapes) != len(sizes) or not all(_fits(*pair, known) for pair in zip(shapes, sizes)):
            raise Malformed(f"output {output.name!r} cannot have the shapes {shapes!r:.80}")
        buffers = []
        for name, shape, data in zip(names, shapes, rest):
            element = plan.buffers[name].element
            if data.size != math.prod(shape) * element.bytes:
                raise Malformed(f"output {output.name!r} has {data.size:,} bytes for the shape {tuple(shape)}")
            buffers.append(data.view(storage(element)[0]))
        results.append((buffers, list(map(tuple, shapes))))
    return results


def _fits(shape: list[int], sizes: Sequence[size_expr.Expr], known: dict[Any, Any]) -> bool:
    """A size that the run computes, such as a Filter's, may be any."""
    return len(shape) == len(sizes) and all(
        length == size_expr.evaluate(size, known) if known.keys() >= set(size_expr.leaves(size)) else length >= 0
        for length, size in zip(shape, sizes)
    )
