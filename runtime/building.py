"""From a graph to a kernel that can be called. NumPy and the compiler are imported only when one is built."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ikun.model.errors import Diagnostic, GraphError, RunError, Severity
from ikun.model.fork_gate import delaying_forks
from ikun.runtime.choosing import SourceRefused, first_that_builds
from ikun.runtime.devices import Device, device_named

if TYPE_CHECKING:
    from ikun.emit import Compiled
    from ikun.model.document.graph import Graph
    from ikun.model.ir.program import Program
    from ikun.runtime.kernel import Kernel, PlanKernel

_warned: set[str] = set()


class Built(NamedTuple):
    kernel: Kernel
    compiled: Compiled | None  # None for the interpreter
    notice: str = ""  # why the device is not a better one that is here


def build(graph: Graph, on: str | None = None, trusted: bool = False) -> Kernel:
    """The graph, ready to run on the device `on`: by default the best here that can run it.

    A graph with a CrossLangCall brings code of its own, and is refused unless it is `trusted`.
    """
    built = build_graph(graph, on, trusted)
    if built.notice and built.notice not in _warned:
        _warned.add(built.notice)
        warnings.warn(built.notice, stacklevel=2)
    return built.kernel


@delaying_forks()
def build_graph(graph: Graph, on: str | None, trusted: bool) -> Built:
    """As `build`, for a caller that shows the notice itself."""
    from ikun.model.document.file import require_graph
    from ikun.model.elaborate import elaborate

    require_graph(graph, "build")
    built = build_with(elaborate(graph).checked(), on, trusted)
    built.kernel.unused_inputs = unused_inputs(graph)
    return built


def unused_inputs(graph: Graph) -> set[str]:
    """The names that a call may give even if no Export reaches them."""
    names = (node.data.get("name") for node in graph.nodes() if node.kind == "Symbol" and node.data.get("type"))
    return {name for name in names if isinstance(name, str)}


def build_program(program: Program, on: str | None = None, trusted: bool = False) -> Kernel:
    """As `build`, from array IR."""
    return build_with(program, on, trusted).kernel


@delaying_forks()
def build_with(
    program: Program, on: str | None, trusted: bool, compile_for: Callable[[str], Compiled] | None = None
) -> Built:
    """`compile_for` gives the source for a target, if the caller has a way of its own."""
    named = None if on is None else device_named(on)
    if not trusted:
        refuse_foreign_code(program)

    def build_on(device: Device) -> Built:
        if device.target is None:
            from ikun.runtime.devices.reference import ReferenceKernel

            interpreted = ReferenceKernel(program)
            interpreted.device = device.name
            return Built(interpreted, None)
        from ikun.emit import compile_program

        compiled = compile_for(device.target) if compile_for else compile_program(program, device.target)
        kernel = load(compiled, device.name)
        if named is None and device.name in ("cuda", "metal"):
            _try_compiler(kernel)
        return Built(kernel, compiled)

    if named:
        return build_on(named)
    built, notice = first_that_builds(build_on)
    return built._replace(notice=notice)


def _try_compiler(kernel: PlanKernel) -> None:
    """A GPU compiles each entry point at its first launch, which is too late to choose another device."""
    from ikun.runtime.kernel import run_errors

    launch = next((each for each in kernel.plan.launches if each.place == "device"), None)
    if launch:
        with run_errors():
            kernel.new_host().run(lambda host: host.compile(launch.variants[0].entry))


@delaying_forks()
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
        raise SourceRefused(f"The {compiled.target} source does not compile:\n{error}") from None
    except OSError as error:
        raise RunError(f"cannot build for {on}: {error}") from None
    kernel.device = device.name
    kernel.build_again = partial(load, replace(compiled, lowering=None), device.name)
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
