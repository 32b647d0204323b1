"""How the editor and a worker talk: pickles, each after its length. Both ends are this program."""

import pickle
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from ikun.model.document.graph import Graph, Node
from ikun.model.ir.node import Foreign

Result = TypeVar("Result")
HEADER = struct.Struct("<Q")


@dataclass(frozen=True)
class Job(Generic[Result]):
    """A question for a worker, which answers with any number of `Progress`, then a `Result` or a `Failure`."""


@dataclass
class Update:
    """What brings the worker's copy of the graph up to date."""

    graph: Graph | None = None  # another document, or the first
    nodes: dict[str, Node | None] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    path: Path | None = None
    alters_code: bool = False
    alters_values: bool = False


class Progress(NamedTuple):
    value: Any


class Failure(NamedTuple):
    message: str
    node: str | None = None
    detail: str = ""  # a traceback, if the fault is ours
    untrusted: frozenset[Foreign] = frozenset()  # the calls that the user has yet to agree to
    needs_restart: bool = False  # only a new process can use the device again


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data
