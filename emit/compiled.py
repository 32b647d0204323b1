"""From a graph, a program or kernel IR to source text."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ikun.emit.kernels.source import source
from ikun.lowering.kernel.ir import Module
from ikun.lowering.options import DEFAULTS, Options, options_for, sample_sizes
from ikun.lowering.plan import Plan
from ikun.lowering.target import target_named
from ikun.model.errors import Diagnostic
from ikun.model.fork_gate import delaying_forks
from ikun.model.ir.program import Program

if TYPE_CHECKING:
    from ikun.lowering.pipeline import Lowering
    from ikun.model.document.graph import Graph


@dataclass(frozen=True)
class Compiled:
    """Source for one target, and how to launch it. Lines end at `\\n` and count from 0."""

    target: str
    source: str
    plan: Plan
    origins: tuple[frozenset[str], ...]  # for each line, the ids of the graph nodes that it came from
    entries: Mapping[str, range]
    kernels: Mapping[str, range]
    host_source: str  # the kernels that run on the host beside a GPU's, as C++ that stands alone
    diagnostics: tuple[Diagnostic, ...] = ()
    lowering: Lowering | None = field(default=None, compare=False)  # every pass's result, for the panes

    def __getstate__(self) -> dict[str, Any]:
        """A copy has all that it takes to run, without the record of how that came about."""
        return {**vars(self), "lowering": None}

    def only(self, entry: str) -> str:
        """The source with just that entry point and its kernel, which is quicker to compile. No line moves."""
        lines = self.source.split("\n")
        kept = self.entries[entry]
        others = [span for span in self.kernels.values() if kept.start not in span]
        for span in others + [span for span in self.entries.values() if span != kept]:
            lines[span.start : span.stop] = [""] * len(span)
        return "\n".join(lines)


@delaying_forks()
def compile(
    graph: Graph,
    target: str,
    *,
    sizes: Mapping[str, int] | None = None,
    arch: str | None = None,
    checks: str = "wait",
    types: Mapping[str, str] | None = None,
) -> Compiled:
    """The graph as source for `target`: "cuda", "metal" or "cpu". Raises a GraphError for a fault of the graph.

    The source is only for the `sizes` that are given. CUDA is for `arch`, such as "sm_80", and later; by default for
    sm_75 and later. With `checks="assert"` a failed check is a device-side assertion, and no call waits for one.
    A type variable is its first choice, unless `types` gives another, as in `{"T": "f32"}`.
    """
    from ikun.lowering.explain.scratch_growth import scratch_warnings
    from ikun.model.document.file import require_graph
    from ikun.model.document.type_variables import narrowed
    from ikun.model.elaborate import elaborate

    require_graph(graph, "compile")
    target_named(target)
    graph = narrowed(graph, types)
    elaboration = elaborate(graph)
    compiled = compile_program(elaboration.checked(), target, options=options_for(graph, sizes, arch, checks))
    own = [found for found in elaboration.diagnostics if found.target in (None, target)]
    growth = scratch_warnings(compiled.plan, sample_sizes(graph, read_data=False), target)
    return replace(compiled, diagnostics=(*own, *compiled.diagnostics, *growth))


def compile_program(
    program: Program, target: str, skip: Collection[str] = (), verify: bool = False, options: Options = DEFAULTS
) -> Compiled:
    """Lowers array IR without the optional passes in `skip`, and emits it."""
    from ikun.lowering.pipeline import lower

    lowering = lower(program, target, skip, verify, options)
    return replace(render(*lowering.result, target), diagnostics=tuple(lowering.diagnostics), lowering=lowering)


def render(module: Module, plan: Plan, target: str) -> Compiled:
    """Emits kernel IR as it is, after any pass."""
    text = source(module, plan, target_named(target).name)
    lines = [f"{line.text}\n" for line in text.lines]
    origins = tuple(line.origins for line in text.lines)
    host = "".join(lines[text.host.start : text.host.stop])
    return Compiled(target, "".join(lines), plan, origins, text.entries, text.kernels, host)
