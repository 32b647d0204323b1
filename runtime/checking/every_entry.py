"""Check All: calls a graph at the sizes that reach each of its entry points, and at the edges of those."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from ikun.emit import Compiled
from ikun.emit.coverage import PLAIN, AsIf, Trial, choosing, entry_points, find_trials
from ikun.model.document.graph import Graph
from ikun.model.errors import GraphError, RunError
from ikun.model.importing.source import Source
from ikun.model.ir.program import Program
from ikun.model.samples.data import Samples
from ikun.model.samples.variants import accepted, free_sizes, generated_samples
from ikun.runtime.building import build_program, load
from ikun.runtime.calling.arguments import Array
from ikun.runtime.calling.kernel import Kernel
from ikun.runtime.checking.outcomes import compared, uncompared
from ikun.runtime.checking.results import Call, Check, Outcome
from ikun.runtime.devices import DEVICES, Device
from ikun.runtime.measuring import traced_call

Arrays = Mapping[str, Array]
MOST_WORK = 1e9  # bytes and operations of one call: a few seconds of the interpreter or of a simulator


class Reference(NamedTuple):
    """What a kernel is compared with. `run` leaves its inputs alone, and raises RunError for those that it refuses."""

    name: str
    run: Callable[[Arrays], Arrays]
    is_exact: bool  # whether it refuses just the inputs that the kernel must


def interpreter(program: Program) -> Reference:
    @cache
    def built() -> Kernel:
        return build_program(program, "reference", trusted=True)

    return Reference("the interpreter", lambda inputs: built()(**built().spared(inputs)), True)


def python_function(source: Source, graph: Graph) -> Reference:
    """Runs the user's code: the caller must have their consent."""
    from ikun.model.importing.programs import function_of

    return Reference(source.name, function_of(source, graph), False)


def device_for(target: str) -> Device:
    """The one that runs that target's own text here: the real one, or else its simulator."""
    real = DEVICES[target]
    return real if target == "cpu" or not real.lacks() else DEVICES[f"{target}-sim"]


def check_all(
    graph: Graph,
    program: Program,
    compiled: Compiled,
    device: Device,
    reference: Reference,
    specialised: Compiled | None = None,
) -> Iterator[Check]:
    """The findings so far, before each call and after the last. The first call is on the graph's own samples.

    `specialised` is a source for just the samples' sizes, which is then checked too.
    """
    own, samples, names = Samples(graph), generated_samples(graph), [each.name for each in program.inputs]
    coverage = find_trials(compiled.plan, program, samples.variables, free_sizes(samples), MOST_WORK)
    check = Check(
        device.name, reference.name, entry_points(compiled.plan), 1 + len(coverage.trials), [], coverage.missed
    )

    @cache
    def kernel(as_if: AsIf) -> Kernel:
        return load(replace(compiled, plan=choosing(compiled.plan, as_if)), device.name)

    call = partial(_call, program, reference, {})
    yield check
    title = f"the samples, {Trial(own.sizes)}" if own.sizes else "the samples"
    check = check._replace(calls=[call(title, kernel(PLAIN), own.arguments(names))])
    if specialised:
        fixed = call(
            "the samples, in the source for just their sizes", load(specialised, device.name), own.arguments(names)
        )
        check = check._replace(planned=check.planned + 1, calls=[*check.calls, fixed._replace(entries=[])])
    for trial in coverage.trials:
        yield check
        samples.sizes |= trial.sizes
        try:
            inputs = samples.arguments(names)
        except GraphError:  # such as a size of 0, of which an input's type subtracts 1
            check = check._replace(planned=check.planned - 1)
        else:
            check = check._replace(calls=[*check.calls, call(str(trial), kernel(trial.as_if), inputs)])
    yield check


def _call(
    program: Program, reference: Reference, scales: dict[str, float], title: str, kernel: Kernel, inputs: Arrays
) -> Call:
    wanted, refusal, must_stop = None, "", False
    try:
        inputs, wanted = accepted(reference.run, inputs)
    except (RunError, GraphError) as error:
        refusal, must_stop = str(error), reference.is_exact and isinstance(error, RunError)

    def whole(agrees: bool | None, message: str, entries: set[str], node: str | None = None) -> Call:
        return Call(title, sorted(entries), [Outcome("", node or "", "", agrees, message)])

    try:
        got, entries = traced_call(kernel, kernel.spared(inputs))
    except RunError as error:
        if refusal:
            return whole(None, f"both stop: {error.message}", set())
        return whole(False, f"it stops, though {reference.name} does not: {error.message}", set(), error.node)
    if must_stop:
        return whole(False, f"it should have stopped: {refusal}", entries)
    if wanted is None:
        return Call(title, sorted(entries), uncompared(program, got, f"not compared: {refusal}"))
    return Call(title, sorted(entries), compared(program, got, wanted, scales))
