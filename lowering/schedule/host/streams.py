"""Puts work on a stream of its own, and joins the stream where its results are first used."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from ikun.lowering.plan import (
    Allocate,
    Branch,
    Copy,
    Fork,
    Join,
    Launch,
    Let,
    Read,
    Report,
    Require,
    Step,
    Zero,
    flatten,
)
from ikun.lowering.plan.buffer_use import touched, with_bodies, written

_QUEUED = (Launch, Copy, Zero)


def can_fork(steps: Sequence[Step]) -> bool:
    return all(isinstance(step, (*_QUEUED, Allocate, Let, Require, Branch)) for step in flatten(steps))


def forked(steps: Sequence[Step], stream: str) -> Iterator[Step]:
    for queued, run in groupby(steps, lambda step: isinstance(step, _QUEUED)):
        if queued:
            yield Fork(stream, tuple(run))
        else:
            yield from (with_bodies(step, lambda body: forked(body, stream)) for step in run)


def joined(steps: Sequence[Step]) -> Iterator[Step]:
    busy: dict[str, tuple[set[str], set[str]]] = {}  # what each stream reads, and what it writes
    for step in steps:
        for stream, (reads, writes) in list(busy.items()):
            waits = any(isinstance(inner, (Read, Report)) for inner in flatten([step]))
            follows = isinstance(step, Fork) and step.stream == stream
            if not follows and (waits or writes & touched(step) or reads & written(step)):
                del busy[stream]
                yield Join(stream)
        if isinstance(step, Fork):
            reads, writes = busy.setdefault(step.stream, (set(), set()))
            reads |= touched(step)
            writes |= written(step)
        yield step if isinstance(step, Fork) else with_bodies(step, joined)
    yield from map(Join, busy)
