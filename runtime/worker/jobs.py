"""What the editor can ask of a worker, and the answers. The editor imports this, so it does not import the compiler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ikun.lowering.explain.cost import Cost
from ikun.lowering.explain.diagram import Diagram
from ikun.lowering.explain.listing import Listing
from ikun.lowering.explain.schedules import Schedule
from ikun.lowering.explain.stages import Example, Summary
from ikun.lowering.trace import Rule
from ikun.model.document.graph import Changes, Graph
from ikun.model.errors import Diagnostic
from ikun.model.importing.source import Source
from ikun.model.ir.node import Foreign
from ikun.model.language.kinds import Sort
from ikun.runtime.checking.results import Check, Outcome
from ikun.runtime.profile.results import Profile
from ikun.runtime.worker.wire import Failure, Job

if TYPE_CHECKING:
    from ikun.emit.bundles import Bundle  # noqa: F401

COLOUR_MAPS = ("grey", "viridis", "inferno", "signed")  # `present` has their colours
Runs = Sequence[tuple[range, range, bool]]  # as `listing.runs` gives them


class Code(NamedTuple):
    source: Listing
    runs: Runs  # from the source that the editor had to this one
    steps: Sequence[Summary]
    first_kernel: int  # the line after the opening comment and the helpers
    fixed: str = ""  # the sizes that it is only for, such as "n = 1,000"


class Analysis(NamedTuple):
    types: Mapping[str, str]
    sorts: Mapping[str, Sort]
    diagnostics: Sequence[Diagnostic]
    codes: Mapping[str, Code | Failure]


@dataclass(frozen=True)
class Compile(Job[Analysis]):
    """Checks the graph, and lowers it for each target of `shown`, which has the source now on screen."""

    shown: Mapping[str, Sequence[str]]
    skip: frozenset[str]
    fixes_sizes: bool = False  # as in `Build`


@dataclass(frozen=True)
class Build:
    """The last good lowering for a target. A worker that has none lowers the graph with `skip`."""

    target: str
    skip: frozenset[str]
    fixes_sizes: bool = False  # only for the sizes of the samples


@dataclass(frozen=True)
class StepText(Job[Listing]):
    build: Build
    position: int


@dataclass(frozen=True)
class StepGraph(Job[Diagram]):
    build: Build
    position: int


@dataclass(frozen=True)
class StepRules(Job[dict[Rule, list[Example]]]):
    """A few firings of each rule, and many of those that are `opened`."""

    build: Build
    position: int
    opened: frozenset[str]


@dataclass(frozen=True)
class StepCosts(Job[tuple[list[Cost], dict[str, int]]]):
    """The cost after each step, and the sizes that it is for."""

    build: Build


class SchedulesAt(NamedTuple):
    schedules: Sequence[Schedule]
    sizes: Mapping[str, float]


@dataclass(frozen=True)
class Schedules(Job[SchedulesAt]):
    """Sizes that are not given are the samples'."""

    build: Build
    sizes: Mapping[str, float]


class Tried(NamedTuple):
    changes: Changes  # that keep it
    source: Listing
    first_kernel: int
    estimates: tuple[float, float] | None = None  # the profiler's seconds for a call, without the changes and with


@dataclass(frozen=True)
class TrySchedule(Job[Tried]):
    """Gives the kernel of those nodes the candidate of that name, in a copy of the graph. Its progress is a `Tried`."""

    build: Build
    sizes: Mapping[str, float]
    origins: frozenset[str]
    name: str


@dataclass(frozen=True)
class PlanGraph(Job[Diagram]):
    build: Build


@dataclass(frozen=True)
class ExportSource(Job[str]):
    """With every pass, whichever the panes have switched off."""

    target: str
    fixes_sizes: bool = False


@dataclass(frozen=True)
class ExportBundle(Job["Bundle"]):
    kind: str
    backward: str | None  # the path of the gradient's graph
    trusted: frozenset[Foreign]
    fixes_sizes: bool = False


class Assembled(NamedTuple):
    listing: Listing
    source_lines: Sequence[int | None]  # for each line of the listing
    resources: Mapping[str, tuple[int, int, int, int]]  # by entry: registers; bytes shared, local and spilled
    architectures: Sequence[str]


@dataclass(frozen=True)
class Assemble(Job[Assembled]):
    source: Listing
    architecture: str
    language: str  # "ptx" or "sass"


@dataclass(frozen=True)
class Estimate(Job[Profile]):
    """Sizes that are not given are grown from the samples' until they fill the GPU."""

    skip: frozenset[str]
    sizes: Mapping[str, float]
    fixes_sizes: bool  # the source is for those sizes alone


class SampleFacts(NamedTuple):
    sizes: Mapping[str, int]
    fixed_by: Mapping[str, str]


@dataclass(frozen=True)
class CheckSamples(Job[SampleFacts]):
    """Fails if a sample cannot be made."""


@dataclass(frozen=True)
class Selection:
    """Which part of a value to show, and how."""

    view: str = "auto"
    field: str = ""
    element: tuple[int, ...] = ()  # in each Map round the node
    indices: tuple[int, ...] = ()  # on the value's leading axes
    round: int | None = None  # of a Repeat. None: the last for the Repeat itself, and the first for a node in it
    colours: str = "auto"  # of a picture


@dataclass(frozen=True)
class Shown:
    """A value, ready to draw as `view`. `data` is what that view needs: see `present`."""

    node: str
    view: str
    views: Sequence[str]  # those that suit it
    field: str
    fields: Sequence[str]
    elements: Sequence[int]  # how many each Map round the node has
    axes: Sequence[int]  # the lengths of the leading axes that the view does not draw
    facts: str
    flaws: str  # how many NaNs and infinities it has
    is_first_round: bool  # it changes from step to step of a fold or of an outer Repeat
    rounds: tuple[int, int] | None  # of its Repeat: the one that is shown, and the last that can be
    data: dict[str, Any]


@dataclass(frozen=True)
class Preview(Job[Shown | str]):
    """The answer is text if the node has no value to show."""

    node: str
    selection: Selection
    trusted: frozenset[Foreign]


@dataclass(frozen=True)
class Describe(Job[str]):
    """A node's value in a few words. Nobody waits for this, so it gives up early, with no words."""

    node: str
    trusted: frozenset[Foreign]


@dataclass(frozen=True)
class ValueFile(Job[bytes]):
    """The whole value as a ".npy" file, or the part in view at its full size as a ".png" or a ".csv"."""

    preview: Preview
    suffix: str


class Thumbnail(NamedTuple):
    """A picture, a curve, or else just its `text`."""

    text: str
    size: tuple[int, int] = (0, 0)  # the width and height of `pixels`
    pixels: bytes = b""  # red, green and blue
    curve: tuple[float, ...] = ()  # from 0 to 1


@dataclass(frozen=True)
class Thumbnails(Job[None]):
    """Its progress is a node's id and its `Thumbnail`, for each."""

    nodes: Mapping[str, Selection]
    trusted: frozenset[Foreign]


@dataclass(frozen=True)
class LayOut(Job[tuple[Changes, dict[str, Any]]]):
    """The nodes that move, and the file's own keys afterwards."""

    level: str | None
    ids: frozenset[str]


class DeviceInfo(NamedTuple):
    name: str
    summary: str
    lacks: str | None
    is_fast: bool  # whether its times say anything about a kernel


class Devices(NamedTuple):
    all: list[DeviceInfo]
    best: str
    notice: str  # why that is not a GPU that this machine has, or nothing


@dataclass(frozen=True)
class ListDevices(Job[Devices]):
    """Those of this machine."""


class KernelTime(NamedTuple):
    name: str
    origins: frozenset[str]
    seconds: float
    cost: Cost


class Speed(NamedTuple):
    seconds: float
    kernels: Sequence[KernelTime]
    bytes_per_second: float  # of a plain copy
    caveat: str  # why the times tell little, or nothing


class Report(NamedTuple):
    outcomes: Sequence[Outcome]
    speed: Speed | None  # None on a device whose times say nothing
    device: str
    notice: str  # why the device is not a better one, or nothing
    against: str  # what the outputs were compared with
    entries: Mapping[str, bool]  # whether each entry point was launched


@dataclass(frozen=True)
class Import(Job[Graph]):
    """Runs the user's code. `types` has those of its inputs."""

    source: Source
    types: Mapping[str, str]


@dataclass(frozen=True)
class Run(Job[Report]):
    """Its progress is a few words on what it is doing."""

    device: str | None  # None: the best that can run the graph
    skip: frozenset[str]
    trusted: frozenset[Foreign]
    against: Source | None = None  # the user's function, which they have agreed to run. None: the interpreter


@dataclass(frozen=True)
class CheckAll(Job[Check]):
    """Its progress is a `Check` after each call."""

    device: str | None  # None: the one that runs the source of `build`
    build: Build
    trusted: frozenset[Foreign]
    against: Source | None = None  # as in `Run`


@dataclass(frozen=True)
class MakeBackward(Job[Graph]):
    """Derives the backward graph."""


@dataclass(frozen=True)
class CheckGradients(Job[list[Outcome]]):
    """By finite differences. `other` is the forward graph if this one `is_backward`; None is the derived one."""

    other: Graph | None
    is_backward: bool
    trusted: frozenset[Foreign]


class Tuned(NamedTuple):
    """The best schedule so far. It has no `choices` if none has beaten the compiler's own."""

    done: float  # from 0 to 1
    trials: int
    untuned: float  # the seconds of a call
    best: float
    choices: Sequence[tuple[str, str, int | str]]  # the node, the kind of schedule node, and its setting
    changes: Changes
    checked: str
    device: str
    notice: str  # as in `Report`
    caveat: str  # as in `Speed`


@dataclass(frozen=True)
class Tune(Job[Tuned]):
    """Its progress is a `Tuned` after each trial."""

    device: str | None  # as in `Run`
    seconds: float
    trusted: frozenset[Foreign]


@dataclass(frozen=True)
class TuneByEstimate(Job[Tuned]):
    """Its progress is as that of `Tune`."""

    sizes: Mapping[str, float]
    seconds: float


@dataclass(frozen=True)
class CheckSteps(Job[None]):
    """Its progress is the `Verdict` on each step."""

    build: Build
    trusted: frozenset[Foreign]
