"""Tries schedules on a device or by estimates, and offers the fastest as ordinary schedule nodes."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

import networkx as nx

from ikun.emit import Compiled, compile, compile_program
from ikun.emit.host.base import DeviceLost
from ikun.model.document.graph import Graph, Node
from ikun.model.elaborate import Elaboration, elaborate
from ikun.model.errors import GraphError, RunError
from ikun.model.evaluate import OutOfBudget, evaluate
from ikun.model.language.kinds import KINDS, Sort
from ikun.model.samples.data import Samples
from ikun.model.samples.recipes import with_size
from ikun.runtime import measuring
from ikun.runtime.building import build_graph, load, unused_inputs
from ikun.runtime.calling.kernel import Kernel
from ikun.runtime.devices import device_named
from ikun.runtime.devices.reference import call_foreign
from ikun.runtime.measuring import Values, difference, time_kernel
from ikun.runtime.profile.profiling import profile_compiled

SETTINGS = {
    "Vectorized": (8, 4, 16, 2, 1),
    "Unrolled": (2, 4, 8, 1),
    "Tiled": (128, 512, 64, 256, 1024, 32, 2048, 4096),
}
WORTHWHILE = 0.97  # a schedule must take less than this share of the time: a smaller gain may be noise
WORTHWHILE_ESTIMATE = 0.9  # estimates put two kernels in the right order only when they differ by more
_TIMING_SECONDS, _REMATCHES = 0.05, 3
_INTERPRETED_A_SECOND = 2e7  # elements, for each second of the budget
_SMALL_SIZE = 131
_SCHEDULE_KINDS = frozenset({*SETTINGS, "Scheduled"})
_NO_SITE = _SCHEDULE_KINDS | {"Reg", "StateUpdate", "Seq", "Return", "WithConstraint"}


class Choice(NamedTuple):
    node: str  # the graph node whose loop it is for
    kind: str
    setting: int | str

    def __str__(self) -> str:
        return f"{self.kind} {self.setting} on {self.node}"


class Trial(NamedTuple):
    choices: tuple[Choice, ...]
    seconds: float | None  # of a call
    fault: str = ""  # why it has no time


@dataclass
class Tuning:
    """The state of a search, during it and after it."""

    device: str
    untuned: float  # the seconds of a call, as the graph is
    best: Trial
    checked: str  # what each result is compared with; nothing for estimates
    notice: str  # why the device is not a better one, or nothing
    caveat: str  # why the times tell little, or nothing
    trials: list[Trial] = field(default_factory=list)
    done: float = 0.0  # the share of the search that is over, by its budget or by its trials

    @property
    def speedup(self) -> float:
        return self.untuned / (self.best.seconds or self.untuned)


def changes(graph: Graph, choices: Sequence[Choice]) -> dict[str, Node | None]:
    """What `Graph.apply` takes to make those choices. A schedule node that is already there gets the new setting."""
    edited, changed = graph.copy(), dict[str, Node | None]()
    for site, kind, setting in choices:
        name, chain = KINDS[kind].settings[0].name, _with_schedules(edited, site)
        if present := next((edited[id] for id in chain if edited[id].kind in (kind, f"{kind}Map")), None):
            step = {present.id: present.with_data(**{name: setting})}
        else:
            new = Node(edited.fresh_id(kind.lower()), kind, {name: setting}, {"x": chain[-1]})
            users = (edited[wire.target] for wire in edited.uses(chain[-1]))
            step = {new.id: new, **{user.id: user.with_sources({chain[-1]: new.id}) for user in users}}
        edited.apply(step)
        changed |= step
    return changed


def site_of(graph: Graph, elaboration: Elaboration, origins: Iterable[str]) -> str | None:
    """Where a schedule node goes for the kernel of those nodes: after the last one that it computes."""
    values = {id for id in origins if id in graph and elaboration.sorts.get(id, Sort.NOTHING) & Sort.DATA}
    computed = {id for id in values if graph[id].ports and graph[id].kind not in _NO_SITE}
    return next((id for id in reversed(list(nx.topological_sort(graph.dag))) if id in computed), None)


def _with_schedules(graph: Graph, site: str) -> list[str]:
    """`site`, and the run of schedule nodes that its value passes through."""
    chain = [site]
    while len(uses := graph.uses(chain[-1])) == 1 and graph[uses[0].target].kind in _SCHEDULE_KINDS:
        chain.append(uses[0].target)
    return chain


def tune(
    graph: Graph,
    on: str | None = None,
    inputs: Values | None = None,
    budget: float = 20.0,
    trusted: bool = False,
    progress: Callable[[Tuning], object] | None = None,
) -> Tuning:
    """Changes one setting at a time, the slowest kernel's first, and keeps each that is faster. `graph` is not changed.

    `inputs` are NumPy arrays and numbers, by default the graph's samples. No trial starts after `budget` seconds.
    `progress` is called after each trial, and may raise to stop the search.
    """
    started = perf_counter()
    return _TimedSearch(graph, on, inputs, trusted, budget).run(started, budget, progress)


def tune_by_estimate(
    graph: Graph,
    sizes: Mapping[str, float] | None = None,
    inputs: Values | None = None,
    budget: float = 20.0,
    progress: Callable[[Tuning], object] | None = None,
) -> Tuning:
    """As `tune`, with no GPU: it ranks by `ikun.profile`, which takes `sizes` and `inputs`. Nothing is run."""
    started = perf_counter()
    return _EstimatedSearch(graph, sizes, inputs).run(started, budget, progress)


class _Search(ABC):
    tuning: Tuning
    launch_seconds: Mapping[str, float]  # by name, for those that run

    def __init__(self, graph: Graph, compiled: Compiled) -> None:
        self.graph, self.elaboration, self.target = graph, elaborate(graph), compiled.target
        self.plan, self.sources, self.warnings = compiled.plan, {compiled.source}, set(compiled.diagnostics)
        stages = compiled.lowering.stages if compiled.lowering else ()
        self.decisions = [decision for stage in stages for decision in stage.log.decisions]

    def run(self, started: float, budget: float, progress: Callable[[Tuning], object] | None) -> Tuning:
        tuning, candidates = self.tuning, list(self._candidates())
        for number, choice in enumerate(candidates, 1):
            if perf_counter() - started > budget:
                break
            choices = (*(other for other in tuning.best.choices if other[:2] != choice[:2]), choice)
            if compiled := self._compiled(choices):
                self._attempt(choices, compiled)
            tuning.done = min(max(number / len(candidates), (perf_counter() - started) / budget), 1)
            if progress:
                progress(tuning)
        tuning.done = 1
        return tuning

    def _candidates(self) -> Iterator[Choice]:
        """For each kernel, the scheduler's other candidates and then the numbers. Failing any kernel, the outputs."""
        graph, seconds = self.graph, self.launch_seconds
        launches = sorted((each for each in self.plan.launches if each.name in seconds), key=lambda e: -seconds[e.name])
        sites: dict[str, list[str]] = {}
        for launch in launches:
            if site := site_of(graph, self.elaboration, launch.origins):
                own = (each for each in self.decisions if any(launch.name in one.launches for one in each.planned))
                sites.setdefault(site, []).extend(one.name for each in own for one in each.candidates)
        outputs = (graph[each.node] for each in self.elaboration.checked().outputs)
        sites = sites or {body: [] for export in outputs for body in export.sources("body") if body}
        for site, names in sites.items():
            yield from (Choice(site, "Scheduled", name) for name in dict.fromkeys(names))
            yield from (Choice(site, kind, setting) for kind in SETTINGS for setting in SETTINGS[kind])

    def _compiled(self, choices: tuple[Choice, ...]) -> Compiled | None:
        """Nothing if the compiler cannot grant the choices, or gives the same code as for others."""
        edited = self.graph.copy()
        edited.apply(changes(edited, choices))
        try:
            compiled = compile_program(elaborate(edited).checked(), self.target)
        except GraphError:
            return None
        if compiled.source in self.sources or not self.warnings.issuperset(compiled.diagnostics):
            return None
        self.sources.add(compiled.source)
        return compiled

    @abstractmethod
    def _attempt(self, choices: tuple[Choice, ...], compiled: Compiled) -> None:
        """Records a trial, and keeps it if it is the best."""


class _EstimatedSearch(_Search):
    def __init__(self, graph: Graph, sizes: Mapping[str, float] | None, inputs: Values | None) -> None:
        super().__init__(graph, compiled := compile(graph, "cuda"))
        self.given = sizes, inputs
        found = profile_compiled(graph, compiled, *self.given)
        names = {variant.entry: launch.name for launch in self.plan.launches for variant in launch.variants}
        times: dict[str, float] = defaultdict(float)
        for step in (step for step in found.steps if step.kernel):
            times[names[step.name]] += step.microseconds * step.count / 1e6
        self.launch_seconds, seconds = times, found.microseconds / 1e6
        caveat = f"The times are estimates for an {found.gpu}. Nothing was measured, and no schedule was run."
        self.tuning = Tuning(f"{found.gpu}, estimated", seconds, Trial((), seconds), "", "", caveat)

    def _attempt(self, choices: tuple[Choice, ...], compiled: Compiled) -> None:
        try:
            trial = Trial(choices, profile_compiled(self.graph, compiled, *self.given).microseconds / 1e6)
        except RunError as error:
            trial = Trial(choices, None, str(error))
        self.tuning.trials.append(trial)
        if trial.seconds and trial.seconds < WORTHWHILE_ESTIMATE * (self.tuning.best.seconds or 0):
            self.tuning.best = trial


class _TimedSearch(_Search):
    def __init__(self, graph: Graph, on: str | None, inputs: Values | None, trusted: bool, budget: float) -> None:
        if on is not None:
            measuring.require_fast(on, "tune")
        self.untuned, compiled, notice = build_graph(graph, on, trusted)
        measuring.require_fast(self.untuned.device, "tune", notice)
        assert compiled
        super().__init__(graph, compiled)
        self.device = device_named(self.untuned.device)
        self.fastest = untuned = self.untuned
        self.inputs = measuring.placed_inputs(untuned, graph, inputs)
        self.answers = [(self.inputs, measuring.outputs_of(untuned, self.inputs))]
        checked = self._ask_interpreter(inputs, int(budget * _INTERPRETED_A_SECOND))
        timing = time_kernel(untuned, self.inputs, _TIMING_SECONDS)
        self.launch_seconds = {name: seconds for name, (_, seconds) in timing.launches.items()}
        seconds, caveat = timing.seconds, measuring.launch_note(untuned, timing)
        self.tuning = Tuning(self.device.name, seconds, Trial((), seconds), checked, notice, caveat)

    def _loaded(self, compiled: Compiled) -> Kernel:
        kernel = load(compiled, self.device.name)
        kernel.unused_inputs = unused_inputs(self.graph)
        return kernel

    def _ask_interpreter(self, given: Values | None, elements: int) -> str:
        """Adds its answer to those that a trial must give, and says in words what those then are."""
        program, placed = self.elaboration.checked(), self.inputs
        names = [each.name for each in program.inputs]
        try:
            inputs = Samples(self.graph).arguments(names) if given is None else given
            answer, checked = evaluate(program, inputs, call_foreign, elements), "the interpreter"
        except OutOfBudget:
            checked = "the interpreter at small sizes, and the untuned kernel at these"
            try:
                inputs = _small_samples(self.graph).arguments(names)
                answer = evaluate(program, inputs, call_foreign, elements)
            except (OutOfBudget, GraphError, RunError):
                return "the untuned kernel, as the interpreter could not answer within the budget"
            placed = measuring.sent(self.untuned, inputs)
        wanted = measuring.sent(self.untuned, answer)
        if fault := difference(self.untuned, placed, wanted):
            return f"the untuned kernel, which itself differs from the interpreter: {fault}"
        self.answers = [*(self.answers if placed is not self.inputs else []), (placed, wanted)]
        return checked

    def _attempt(self, choices: tuple[Choice, ...], compiled: Compiled) -> None:
        try:
            kernel = self._loaded(compiled)
            fault = next(filter(None, (difference(kernel, given, want) for given, want in self.answers)), "")
        except DeviceLost:
            raise
        except (GraphError, RunError) as error:
            fault = str(error)
        trial = Trial(choices, None if fault else self._seconds(kernel), fault)
        self.tuning.trials.append(trial)
        if trial.seconds and trial.seconds < WORTHWHILE * (self.tuning.best.seconds or 0):
            self._rematch(choices, kernel)

    def _seconds(self, kernel: Kernel) -> float:
        return time_kernel(kernel, self.inputs, _TIMING_SECONDS).seconds

    def _rematch(self, choices: tuple[Choice, ...], kernel: Kernel) -> None:
        """The machine's load drifts, so a challenger is timed again by turns with the leader and the untuned kernel."""
        rivals = dict.fromkeys([self.untuned, self.fastest, kernel])
        rounds = [list(map(self._seconds, rivals)) for _ in range(_REMATCHES)]
        least = dict(zip(rivals, map(min, zip(*rounds))))
        if least[kernel] < WORTHWHILE * min(least[self.fastest], least[self.untuned]):
            self.fastest, self.tuning.best = kernel, Trial(choices, least[kernel])
        else:
            self.tuning.best = self.tuning.best._replace(seconds=least[self.fastest])
        self.tuning.untuned = least[self.untuned]


def _small_samples(graph: Graph) -> Samples:
    small = graph.copy()
    for name, size in Samples(graph).sizes.items():
        small.data["samples"] = with_size(small, name, min(size, _SMALL_SIZE))
    return Samples(small)
