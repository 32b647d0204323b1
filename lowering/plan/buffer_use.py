"""Which buffers a step of the plan uses, and steps rebuilt with others."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ikun.lowering.plan import Allocate, Copy, Launch, Read, Release, Report, Step, Swap, Zero, bodies, flatten

_BUFFER_FIELDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((Allocate, Release, Zero, Read, Report), ("buffer",)),
    Copy: ("target", "source"),
    Swap: ("first", "second"),
}


def touched(step: Step) -> set[str]:
    found: set[str] = set()
    for inner in flatten([step]):
        found.update(inner.buffers if isinstance(inner, Launch) else ())
        found.update(getattr(inner, field) for field in _BUFFER_FIELDS.get(type(inner), ()))
    return found


def written(step: Step) -> set[str]:
    found: set[str] = set()
    for inner in flatten([step]):
        if isinstance(inner, Launch):
            found |= inner.written
        elif not bodies(inner):
            found |= {inner.target} if isinstance(inner, Copy) else touched(inner)
    return found


def with_bodies(step: Step, change: Callable[[Sequence[Step]], Iterable[Step]]) -> Step:
    changes: dict[str, Any] = {field: tuple(change(body)) for field, body in bodies(step).items()}
    return replace(step, **changes) if changes else step


def renamed(step: Step, names: Mapping[str, str]) -> Step:
    def new(name: str) -> str:
        return names.get(name, name)

    if isinstance(step, Launch):
        changed, whole = (frozenset(map(new, each)) for each in (step.written, step.whole))
        return replace(step, buffers=tuple(map(new, step.buffers)), written=changed, whole=whole)
    changes: dict[str, Any] = {field: new(getattr(step, field)) for field in _BUFFER_FIELDS.get(type(step), ())}
    return with_bodies(replace(step, **changes), lambda body: (renamed(inner, names) for inner in body))
