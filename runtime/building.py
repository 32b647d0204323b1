"""From a graph to a kernel that can be called. NumPy and the passes are imported only when one is built."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ikun.lowering.options import DEFAULTS, Options, options_for
from ikun.model.errors import Diagnostic, GraphError, Severity
from ikun.model.fork_gate import delaying_forks
from ikun.runtime.devices import Device, device_named
from ikun.runtime.devices.choosing import first_that_builds

if TYPE_CHECKING:
    from ikun.emit import Compiled
    from ikun.model.document.graph import Graph
    from ikun.model.ir.program import Program
    from ikun.runtime.calling.kernel import Kernel, PlanKernel

_warned: set[str] = set()


class Built(NamedTuple):
    kernel: Kernel
    compiled: Compiled | None  # None for the interpreter
    notice: str = ""  # why the device is not a better one that is here


def build(
    graph: Graph,
    on: str | None = None,
    trusted: bool = False,
    *,
    sizes: Mapping[str, int] | None = None,
    arch: str | None = None,
    checks: str = "wait",
    types: Mapping[str, str] | None = None,
) -> Kernel:
    """The graph, ready to run on the device `on`: by default the best here that can run it.

    A graph with a CrossLangCall brings code of its own, and is refused unless it is `trusted`. `sizes`, `arch` and
    `checks` are as for `compile`. Each call's arrays choose the type variables that `types` does not fix.
    """
    from ikun.model.document.file import require_graph
    from ikun.model.document.type_variables import narrowed

    require_graph(graph, "build")
    graph = narrowed(graph, types)
    kernel, notice = build_for_any_call(graph, on, trusted, options_for(graph, sizes, arch, checks))
    if notice and notice not in _warned:
        _warned.add(notice)
        warnings.warn(notice, stacklevel=2)
    return kernel


@delaying_forks()
def build_for_any_call(graph: Graph, on: str | None, trusted: bool, options: Options = DEFAULTS) -> tuple[Kernel, str]:
    """As `build`, for a caller that shows the notice itself."""
    from ikun.model.elaborate.generic import Convention, elaborate_variants, naming_types
    from ikun.runtime.calling.generic import GenericKernel

    variants, unused = elaborate_variants(graph), unused_inputs(graph)
    convention = Convention.of([variant.program for variant in variants])

    def build_variant(number: int, device: str | None) -> Built:
        with naming_types(variants[number].types):
            built = build_with(variants[number].program, device, trusted, options=options)
        built.kernel.unused_inputs = unused
        return built

    first, _, notice = build_variant(0, on)
    if not convention.is_generic:
        return first, notice
    return GenericKernel(
        convention, {0: first}, lambda number: build_variant(number, on or first.device).kernel
    ), notice


@delaying_forks()
def build_graph(graph: Graph, on: str | None, trusted: bool, options: Options = DEFAULTS) -> Built:
    """For the first choice of each type variable, and with one axis for `...`."""
    from ikun.model.elaborate import elaborate

    built = build_with(elaborate(graph).checked(), on, trusted, options=options)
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
    program: Program,
    on: str | None,
    trusted: bool,
    compile_for: Callable[[str], Compiled] | None = None,
    options: Options = DEFAULTS,
) -> Built:
    """`compile_for` gives the source for a target with no options, if the caller has a way of its own."""
    named = None if on is None else device_named(on)
    if not trusted:
        refuse_foreign_code(program)

    def build_on(device: Device) -> Built:
        if device.target is None:
            from ikun.lowering.array.fixed_sizes import with_fixed_sizes
            from ikun.runtime.devices.reference import ReferenceKernel

            interpreted = ReferenceKernel(with_fixed_sizes(program, options.sizes))
            interpreted.device = device.name
            return Built(interpreted, None)
        from ikun.emit import compile_program

        own = replace(options, arch=options.arch or device.old_architecture())
        if compile_for and own == DEFAULTS:
            compiled = compile_for(device.target)
        else:
            compiled = compile_program(program, device.target, options=own)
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
    from ikun.runtime.calling.kernel import run_errors

    launch = next((each for each in kernel.plan.launches if each.place == "device"), None)
    if launch:
        kernel.new_host().require_architecture(kernel.plan.arch)
        with run_errors():
            kernel.new_host().run(lambda host: host.compile(launch.variants[-1].entry))


@delaying_forks()
def load(compiled: Compiled, on: str) -> PlanKernel:
    """As `build`, from a source and its plan, which are trusted."""
    from ikun.runtime.devices.loading import load_here

    device = device_named(on)
    if device.target != compiled.target:
        raise ValueError(f"{on} runs the {device.target} target, not {compiled.target}")
    if device.address:
        from ikun.runtime.devices import remote

        kernel: PlanKernel = remote.load(compiled, device.usable())
    else:
        kernel = load_here(compiled, on)
    kernel.build_again = partial(load, replace(compiled, lowering=None), device.name)
    return kernel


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
