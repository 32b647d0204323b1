"""The structure of kernel IR."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ikun.lowering.plan import Place, Record
from ikun.model.ir.node import Foreign
from ikun.model.ir.scalars import Scalar

INDEX = Scalar("index", "signed", 8)
"""The type of offsets and sizes: 32 or 64 bits, as each entry point chooses. Its arithmetic never overflows."""

SMALL = Scalar("small", "signed", 4)
"""A C `int` whose arithmetic never overflows: lanes, template constants, counters of unrolled loops."""


class Pointer(NamedTuple):
    element: Scalar | Record
    space: Literal["device", "shared", "local"]
    writable: bool = True


@dataclass(eq=False, slots=True)
class Value:
    """Defined once: by an op, or as an argument of a region. `name` is a hint, and may be any text or none."""

    type: Scalar | Pointer
    name: str = ""


@dataclass(eq=False, slots=True)
class Region:
    """Ops in order. They see the values defined before them here and in the enclosing regions."""

    arguments: list[Value] = field(default_factory=list)
    ops: list["Op"] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator["Op"]:
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


@dataclass(eq=False, slots=True)
class Op:
    name: str
    operands: tuple[Value, ...] = ()
    results: tuple[Value, ...] = ()
    attr: Any = None
    regions: tuple[Region, ...] = ()
    origins: frozenset[str] = frozenset()  # ids of graph nodes


@dataclass(frozen=True)
class Entry:
    """An entry point: its kernel with those template constants, for blocks of at most `threads` threads."""

    name: str
    index: Scalar  # i32 or i64: what INDEX is
    constants: Mapping[str, int]
    threads: int
    comment: str  # when to launch it, and with what grid
    blocks: int = 0  # if set, registers are rationed so that this many blocks fit a multiprocessor


@dataclass(eq=False)
class Kernel:
    """One body and its entry points. The arguments of `body` are the buffers, which never overlap if one is written.

    Kernel and entry names are C identifiers, unique in their module and safe on every target.
    """

    name: str
    comment: str
    body: Region
    info: Record | None
    entries: list[Entry]
    place: Place = "device"
    origins: frozenset[str] = frozenset()


@dataclass(eq=False)
class Module:
    name: str
    kernels: list[Kernel]
    foreign: tuple[Foreign, ...] = ()
