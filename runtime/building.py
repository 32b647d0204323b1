"""From a graph to a kernel that can be called. NumPy and the compiler are imported only when one is built."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ikun.model.errors import Diagnostic, GraphError, RunError, Severity
from ikun.runtime.devices import Device, best_device, device_named

if TYPE_CHECKING:
    from ikun.emit import Compiled
    from ikun.model.document.graph import Graph
    from ikun.model.ir.program import Program
    from ikun.runtime.kernel import Kernel, PlanKernel


def build(graph: Graph, on: str | None = None, trusted: bool = False) -> Kernel:
    """The graph, ready to run on the device `on`: by default the fastest here.

    A graph with a CrossLangCall brings code of its own, and is refused unless it is `trusted`.
    """
    from ikun.model.elaborate import elaborate

    kernel = build_program(elaborate(graph).checked(), on, trusted)
    kernel.unused_inputs = unused_inputs(graph)
    return kernel


def unused_inputs(graph: Graph) -> set[str]:
    """The names that a call may give even if no Export reaches them."""
    names = (node.data.get("name") for node in graph.nodes() if node.kind == "Symbol" and node.data.get("type"))
    return {name for name in names if isinstance(name, str)}


def build_program(program: Program, on: str | None = None, trusted: bool = False) -> Kernel:
    """As `build`, from array IR."""
    device = best_device() if on is None else device_named(on)
    if not trusted:
        refuse_foreign_code(program)
    if device.target is None:
        from ikun.runtime.devices.reference import ReferenceKernel

        kernel = ReferenceKernel(program)
        kernel.device = device.name
        return kernel
    from ikun.emit import compile_program

    return load(compile_program(program, device.target), device.name)


def load(compiled: Compiled, on: str) -> PlanKernel:
    """As `build`, from a source and its plan, which are trusted."""
    from ikun.runtime.toolchain import CompileError

    device = _usable(device_named(on))
    if device.target != compiled.target:
        raise ValueError(f"{on} runs the {device.target} target, not {compiled.target}")
    try:
        module = importlib.import_module(f"ikun.runtime.devices.{device.module}")
        kernel: PlanKernel = module.load(compiled, device) if device.address else module.load(compiled)
    except CompileError as error:
        raise GraphError(f"The {compiled.target} source does not compile:\n{error}") from None
    except OSError as error:
        raise RunError(f"cannot build for {on}: {error}") from None
    kernel.device = device.name
    return kernel


def _usable(device: Device) -> Device:
    if reason := device.lacks():
        raise RunError(f"the device {device.name!r} is not available: {reason}")
    return device


def refuse_foreign_code(program: Program) -> None:
    from ikun.model.ir.node import walk

    calls = dict.fromkeys(node.attr for node in walk(program.roots) if node.op == "foreign")
    mend = "If you trust the graph's author, pass trusted=True, or --trust on the command line."
    problems = [
        Diagnostic(call.node, Severity.ERROR, f"{call.function} is code that the graph brings with it", mend=mend)
        for call in calls
    ]
    if problems:
        raise GraphError(problems)
