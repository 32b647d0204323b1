"""From a graph to its profile, through the cache on disk."""

import functools
import importlib.util
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ikun.emit import Compiled, compile
from ikun.emit.host.cuda.nvrtc import nvrtc_for
from ikun.emit.launchers.python import PlanPrinter
from ikun.model.document.graph import Graph
from ikun.model.errors import RunError
from ikun.runtime import nvrtc
from ikun.runtime.calling.kernel import run_errors
from ikun.runtime.profile.inputs import Inputs
from ikun.runtime.profile.recording import Recording
from ikun.runtime.profile.results import Profile, StepProfile
from ikun.runtime.profile.sass import INSTALL, nvdisasm
from ikun.runtime.profile.steps import Launch
from ikun.runtime.profile.timing import h100
from ikun.runtime.toolchain.cache import cached, content_of


def lacks() -> str | None:
    """What must be installed before anything can be estimated."""
    needs = {"NVRTC": nvrtc.available(), "nvdisasm": nvdisasm(), "Numba": importlib.util.find_spec("numba")}
    missing = " and ".join(name for name, found in needs.items() if not found)
    return f"the profiler needs {missing} (on Linux or Windows): {INSTALL}" if missing else None


def profile(
    graph: Graph, sizes: Mapping[str, float] | None = None, inputs: Mapping[str, Any] | None = None, fixed: bool = False
) -> Profile:
    """Estimates one call of the graph's CUDA on an H100. Nothing is measured, and no GPU is needed.

    `sizes` has sizes, scalar inputs and values that the host reads back, by name. `inputs` has arrays for inputs whose
    values steer the kernels; one that `sizes` makes too short is repeated. All else comes from the graph's samples.
    With `fixed`, the source is that for these sizes alone, as `ikun.compile` gives it with `sizes`.
    """
    return profile_compiled(graph, compile(graph, "cuda"), sizes, inputs, fixed)


def profile_compiled(
    graph: Graph,
    compiled: Compiled,
    sizes: Mapping[str, float] | None = None,
    inputs: Mapping[str, Any] | None = None,
    fixed: bool = False,
) -> Profile:
    """As `profile`, for CUDA that was compiled from `graph`, which gives the samples."""
    if missing := lacks():
        raise RunError(missing)
    given = Inputs(graph, compiled.plan, sizes or {}, inputs or {})
    if fixed:
        compiled = compile(graph, "cuda", sizes=given.sizes)
        given = Inputs(graph, compiled.plan, sizes or {}, inputs or {})
    call = Recording(compiled.plan, given.variables, given.values)

    def make(path: Path) -> None:
        from ikun.runtime.profile.estimating import estimate  # Numba takes half a second to import

        path.write_bytes(pickle.dumps(estimate(compiled, call)))

    version, plan = nvrtc_for(h100.ARCHITECTURE).version, PlanPrinter(compiled.plan).module()
    key = "\0".join([_own_text(), version, compiled.source, plan, given.key, str(list(map(bool, compiled.origins)))])
    with run_errors():
        steps: list[StepProfile] = pickle.loads(content_of(lambda: cached(key, ".profile", make)))
    entries = {step.entry for step in call.steps if isinstance(step, Launch)}
    for step in steps:
        step.nodes = call.nodes(step.name) if step.name in entries else frozenset()
    notes = [
        f"The host reads {name} from the device. It is taken to be {value:,}." for name, value in call.assumed.items()
    ]
    notes += [f"This leaves out {what}." for what in call.cpu.left_out]
    floor = call.least_bytes / h100.FITTED.dram_bytes_per_us + h100.LAUNCH_US
    variables = {name: value for name, value in given.named.items() if name not in call.assumed}
    return Profile(h100.NAME, variables, steps, floor, compiled.source, compiled.origins, notes)


@functools.cache
def _own_text() -> str:
    return "".join(path.read_text("utf-8") for path in sorted(Path(__file__).parent.rglob("*.py")))
