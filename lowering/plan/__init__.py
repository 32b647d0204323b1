"""The launch plan: all that the host does for one call. Every device runs it, and every bundle renders it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ikun.lowering.target import STATIC_SHARED_BYTES
from ikun.model.ir.node import Fault
from ikun.model.ir.scalars import Scalar
from ikun.model.ir.signature import Parameter, Signature
from ikun.model.ir.size_expr import Expr, Variable

Role = Literal["input", "output", "scratch", "table"]
Place = Literal["device", "host"]
"""Where memory is, or code runs. On the `cpu` target everything is "device"."""


class Record(NamedTuple):
    """A C struct of scalars with natural alignment: an interleaved element, or a kernel's info."""

    name: str
    fields: tuple[tuple[str, Scalar], ...]

    @property
    def offsets(self) -> list[int]:
        offsets, end = [], 0
        for _, dtype in self.fields:
            offsets.append(end + -end % dtype.bytes)
            end = offsets[-1] + dtype.bytes
        return offsets

    @property
    def bytes(self) -> int:
        end = self.offsets[-1] + self.fields[-1][1].bytes
        return end + -end % max(dtype.bytes for _, dtype in self.fields)


@dataclass(frozen=True)
class Buffer:
    """A flat, row-major run of elements. Names are any text, and unique among a plan's buffers.

    An "input" comes from the caller and a "table" from `data`; the others come to be in an `Allocate`. A buffer may
    have no elements, and may then still be passed to a kernel.
    """

    name: str
    element: Scalar | Record
    role: Role
    place: Place = "device"
    data: bytes = b""


class Result(NamedTuple):
    """An output. Its shapes are evaluated when the plan has ended; it may fill only the start of its buffers."""

    parameter: Parameter
    buffers: tuple[str, ...]


@dataclass(frozen=True)
class Let:
    """Sets a variable, perhaps again."""

    variable: Variable
    value: Expr


@dataclass(frozen=True)
class Require:
    """Stops the run unless `condition` holds."""

    condition: Expr
    fault: Fault


@dataclass(frozen=True)
class Allocate:
    """Gives `buffer` room for `count` elements, aligned to 16 bytes, in place of any that it had.

    A `counter` must start as zeros, and the kernels leave it so: a host may keep one for each stream.
    """

    buffer: str
    count: Expr
    counter: bool = False


@dataclass(frozen=True)
class Release:
    """No later step uses `buffer` before it is allocated again. All scratch is released when the plan ends."""

    buffer: str


@dataclass(frozen=True)
class Zero:
    """Sets every byte of `buffer` to 0."""

    buffer: str


@dataclass(frozen=True)
class Copy:
    """Copies bytes between buffers of any places."""

    target: str
    source: str
    bytes: Expr
    target_offset: Expr = 0
    source_offset: Expr = 0


@dataclass(frozen=True)
class Swap:
    """Exchanges the memory behind two allocated buffers of one element type and size. One may be an output."""

    first: str
    second: str


@dataclass(frozen=True)
class Read:
    """Waits for the device, and sets `variable` to the first element of `buffer`: an integer or a bool."""

    variable: Variable
    buffer: str


@dataclass(frozen=True)
class Report:
    """Waits for the device. If the `u32` in `buffer` is not 0, the run stops with `plan.faults[that - 1]`."""

    buffer: str


@dataclass(frozen=True)
class Variant:
    """One entry point. `grid` counts blocks; if any of it is 0, nothing is launched.

    On the CPU a block is one thread's task, the grid has one axis, and blocks may run in any order.
    """

    entry: str
    when: Expr
    grid: tuple[Expr, Expr, Expr]
    block: tuple[Expr, Expr, Expr]
    shared: int = 0  # bytes of dynamic shared memory. A kernel that has any has no static shared memory
    arch: int = 0  # the least NVIDIA architecture that can run it: 80 for sm_80


@dataclass(frozen=True)
class Launch:
    """Runs the first variant whose condition holds and whose `arch` and `shared` the GPU has, or else the last.

    Every variant takes `buffers` in order and then, if there is one, the `info` struct with `values` in its fields.
    """

    name: str
    variants: tuple[Variant, ...]
    buffers: tuple[str, ...]
    written: frozenset[str]
    info: Record | None
    values: tuple[Expr, ...]
    place: Place = "device"
    origins: frozenset[str] = frozenset()
    whole: frozenset[str] = frozenset()  # of `written`, buffers whose earlier contents do not matter


@dataclass(frozen=True)
class Branch:
    """Runs `then` if `condition` holds and the GPU has `arch` and `shared`, as for a variant."""

    condition: Expr
    then: tuple["Step", ...]
    otherwise: tuple["Step", ...] = ()
    shared: int = 0
    arch: int = 0


@dataclass(frozen=True)
class While:
    """Runs `test`, and while `condition` then holds, `body` and `test` again."""

    test: tuple["Step", ...]
    condition: Expr
    body: tuple["Step", ...]


@dataclass(frozen=True)
class Fork:
    """Queues `steps` (only launches, copies and zeroing) on a stream of their own, after all that is queued so far."""

    stream: str
    steps: tuple["Step", ...]


@dataclass(frozen=True)
class Join:
    """Later steps come after all that is queued on `stream`."""

    stream: str


Step = Let | Require | Allocate | Release | Zero | Copy | Swap | Read | Report | Launch | Branch | While | Fork | Join


@dataclass(frozen=True)
class Plan:
    """An argument has one buffer for each field, or one of `Record`s for them all; a scalar input has none.

    A field of an input that has no axes is a variable, named by `signature.variable`; `inputs` lists the buffers of
    the other fields. An output that is a scalar is a buffer of one element. An Owned output names its input's buffers.
    """

    name: str
    signature: Signature
    inputs: Mapping[str, tuple[str, ...]]
    outputs: tuple[Result, ...]
    buffers: Mapping[str, Buffer]
    steps: tuple[Step, ...]
    faults: tuple[Fault, ...]
    arch: int = 0  # if the source is for one NVIDIA architecture: an earlier GPU is refused

    @property
    def launches(self) -> list[Launch]:
        return [step for step in flatten(self.steps) if isinstance(step, Launch)]


def depends_on_gpu(choice: Variant | Branch) -> bool:
    """Whether some GPUs cannot take it, so that the host must ask."""
    return bool(choice.arch) or choice.shared > STATIC_SHARED_BYTES


def bodies(step: Step) -> dict[str, tuple[Step, ...]]:
    """The lists of steps inside `step`, by the name of their field."""
    match step:
        case Branch():
            return {"then": step.then, "otherwise": step.otherwise}
        case While():
            return {"test": step.test, "body": step.body}
        case Fork():
            return {"steps": step.steps}
    return {}


def flatten(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in bodies(step).values():
            yield from flatten(body)
