"""Measures a kernel wherever its device is. On another machine only the figures cross the link."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ikun.emit.launchers.interface import variables as plan_variables
from ikun.lowering.explain.units import in_seconds
from ikun.model.errors import RunError
from ikun.model.ir.scalars import Number
from ikun.model.ir.size_expr import Variable
from ikun.model.samples.data import Samples
from ikun.runtime.building import build
from ikun.runtime.calling.compare import first_difference
from ikun.runtime.calling.kernel import Kernel, PlanKernel
from ikun.runtime.calling.recorder import Recorder
from ikun.runtime.devices import device_named
from ikun.runtime.devices.remote import RemoteHost, RemoteKernel
from ikun.runtime.measuring import timing
from ikun.runtime.measuring.timing import Timing

if TYPE_CHECKING:  # this also runs on another machine, which need not have networkx
    from ikun.model.document.graph import Graph

Values = Mapping[str, Any]  # by name. Those that this module gives may be on another machine: only hand them back to it

_LAUNCH_BOUND = 2.5  # a launch with more arguments and checks costs up to about so many of the plainest


def require_fast(device: str, command: str, notice: str = "") -> None:
    if not device_named(device).is_fast:
        why = f"times on {device!r} say nothing of a kernel's speed: {command} on cpu, cuda or metal"
        raise RunError(f"{why}. {notice}" if notice else why)


def _there(kernel: Kernel) -> Any:
    return kernel.there if isinstance(kernel, RemoteKernel) else kernel


def sample_inputs(kernel: Kernel, samples: Samples) -> Values:
    """Made on the kernel's machine."""
    names = [each.name for each in kernel.signature.inputs]
    inputs: Values = device_named(kernel.device).keep(Samples.arguments, samples, names)
    return inputs


def sent(kernel: Kernel, values: Values) -> Values:
    """A copy on the kernel's machine, so that it crosses the link only once."""
    copy: Values = device_named(kernel.device).keep(dict, values)
    return copy


def placed_inputs(kernel: Kernel, graph: "Graph", given: Values | None) -> Values:
    """On the kernel's machine: those that are given, which are checked here first, or else the graph's samples."""
    if given is None:
        return sample_inputs(kernel, Samples(graph))
    kernel.variables(given)
    return sent(kernel, {each.name: given[each.name] for each in kernel.signature.inputs})


def variables(kernel: Kernel, inputs: Values) -> dict[Variable, Any]:
    """The sizes and scalars of a call with these inputs, as the plan names them."""
    return dict(
        zip(
            plan_variables(kernel.signature),
            device_named(kernel.device).ask(list[Number], _variables, _there(kernel), inputs),
        )
    )


def _variables(kernel: Kernel, inputs: Values) -> list[Any]:
    return list(kernel.variables(inputs).values())


def outputs_of(kernel: Kernel, inputs: Values) -> Values:
    """They stay on the kernel's machine. The inputs are left as they are."""
    outputs: Values = device_named(kernel.device).keep(_spared_call, _there(kernel), inputs)
    return outputs


def difference(kernel: Kernel, inputs: Values, wanted: Values) -> str:
    """Why the kernel's outputs are not those wanted, or nothing."""
    return device_named(kernel.device).ask(str, _difference, _there(kernel), inputs, wanted)


def _spared_call(kernel: Kernel, inputs: Values) -> Values:
    return kernel(**kernel.spared(inputs))


def _difference(kernel: Kernel, inputs: Values, wanted: Values) -> str:
    found = first_difference(_spared_call(kernel, inputs), wanted)
    return found.message if found else ""


def time_kernel(kernel: Kernel, inputs: Values, budget: float = 0.25) -> Timing:
    """Spends about `budget` seconds. The link is no part of the time."""
    return device_named(kernel.device).ask(Timing, timing.time_kernel, _there(kernel), inputs, budget)


def copy_rate(kernel: Kernel) -> float:
    """The bytes a second, read and written together, of a plain copy on the kernel's device."""
    return device_named(kernel.device).ask(float, timing.copy_rate, _there(kernel))


def traced_call(kernel: Kernel, inputs: Values) -> tuple[dict[str, Any], set[str]]:
    """The outputs of a call with NumPy inputs, and the entry points that it launched."""
    assert isinstance(kernel, PlanKernel), "the interpreter launches nothing"
    entries: set[str] = set()
    if isinstance(kernel, RemoteKernel):
        traced: PlanKernel = RemoteKernel(kernel.plan, kernel.address, kernel.there, lambda: RemoteHost(entries))
    else:
        traced = PlanKernel(kernel.plan, lambda: Recorder(kernel.new_host(), entries))  # type: ignore[arg-type,return-value]
    traced.unused_inputs = kernel.unused_inputs
    return traced(**inputs), entries


def launch_note(kernel: Kernel, measured: Timing) -> str:
    """Says so if a call's time is mostly that of launching from Python, and else nothing."""
    if measured.call_seconds is not None:
        whole = in_seconds(measured.call_seconds)
        note = f"The times are the GPU's own. From Python a call takes {whole}, and most of that is launching."
        return note if measured.call_seconds > 2 * measured.seconds else ""
    each, count = _launch_seconds(kernel.device), sum(count for count, _ in measured.launches.values())
    if measured.seconds > _LAUNCH_BOUND * each * max(count, 1):
        return ""
    return (
        f"At these sizes the time is mostly Python's: an empty launch takes {in_seconds(each)} here. "
        "Use larger sizes to time the kernel itself."
    )


@functools.cache
def _launch_seconds(device: str) -> float:
    empty = time_kernel(_plainest_kernel(device), device_named(device).keep(_one_element), 0.05)
    return empty.call_seconds or empty.seconds


@functools.cache
def device_copy_rate(device: str) -> float:
    return copy_rate(_plainest_kernel(device))


def _plainest_kernel(device: str) -> Kernel:
    from ikun.model.document.graph import Graph, Node

    nodes = [
        Node("x", "Symbol", {"name": "x", "type": "f32[n]"}),
        Node("f", "Formula", {"text": "x + 1"}, {"x": "x"}),
        Node("y", "Export", {"name": "y"}, {"body": "f"}),
    ]
    return build(Graph(nodes), device)


def _one_element() -> Values:
    return {"x": np.full(1, 0.5, np.float32)}
