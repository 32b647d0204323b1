"""Checks ownership and references, which are facts of the whole graph and not of one node."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Any

from ikun.model.elaborate.hints import InputModifier, input_behind
from ikun.model.elaborate.visitor import upstream
from ikun.model.language.build_context import FAILED, Refusal, Trace
from ikun.model.language.kinds import OWNERSHIPS
from ikun.model.language.values import POISON

# The kinds that hand on the very array that they are given, with the place of that visit among their children.
_SAME_ARRAY = {
    "ResourceClone": 0,
    "LifeCycle": 0,
    "Wire": 0,
    "Reg": 0,
    "WithConstraint": -1,
    "WithContext": -1,
    "Seq": -1,
}


def refuse(trace: Trace, message: str, mend: str | None = None) -> None:
    trace.notes += (Refusal(message, mend),)
    trace.effects |= FAILED


def ownerships(traces: Sequence[Trace]) -> dict[str, str]:
    """How each constrained input is owned. Refuses constraints that disagree, and a Linear input on two wires."""
    found: dict[str, str] = {}
    for trace in traces:
        for note in trace.notes:
            if isinstance(note, InputModifier) and note.modifier in OWNERSHIPS:
                known = found.get(note.name, note.modifier)
                if (known in OWNERSHIPS[2:]) != (note.modifier in OWNERSHIPS[2:]):
                    refuse(
                        trace, f"the input '{note.name}' is both {known} and {note.modifier}", "Keep one constraint."
                    )
                elif note.modifier == "Linear" and found.get(note.name) != "Linear":
                    _check_linear(trace, note.name, traces)
                found[note.name] = max(known, note.modifier, key=OWNERSHIPS.index)
    return found


def _check_linear(constraint: Trace, name: str, traces: Sequence[Trace]) -> None:
    aliases = {trace.term for trace in traces if trace.term and input_behind(trace) == name}
    wires = set()
    for term in {trace.term for trace in traces if trace.term} - aliases:
        for port, wired in term.inputs.items():
            for place, source in enumerate(wired):
                if source in aliases:  # a Formula has one wire, however often its text reads the port
                    wires.add((term.node.id, *((port, place) if term.part is None else (source.node.id,))))
    if len(wires) > 1:
        users = ", ".join(sorted({f"'{wire[0]}'" for wire in wires})[:6])
        message = f"the Linear input '{name}' must be on exactly one wire, but is on {len(wires)}, into {users}"
        refuse(constraint, message, "Make it Owned, or use it once.")


def check_references(traces: Sequence[Trace], owned: dict[str, str]) -> None:
    """Refuses dropping a Borrowed input, and dropping an array more often than it has references."""
    steps = [t for t in traces if t.term and t.term.kind in ("ResourceClone", "ResourceDrop") and t.value is not POISON]
    if not any(step.term.kind == "ResourceDrop" for step in steps):
        return
    makers: dict[Any, Trace] = {}
    for trace in traces:
        makers.setdefault(trace.value, trace)
    references: dict[Trace | str, int] = {}
    drops: dict[Trace | str, list[Trace]] = {}
    behind: dict[Trace, tuple[Trace | str, bool]] = {}
    for step in steps:
        array, cloned = behind[step] = _array_behind(step.children[0], makers, behind)
        is_borrowed = isinstance(array, str) and owned.get(array, "Borrowed") == "Borrowed"
        references[array] = references.get(array, int(not is_borrowed)) + (step.term.kind == "ResourceClone")
        if step.term.kind == "ResourceDrop" and is_borrowed and not cloned:
            message = f"the input '{array}' is Borrowed, so it cannot be dropped"
            refuse(step, message, "Put it under an OwnershipConstraint that makes it Owned.")
        elif step.term.kind == "ResourceDrop":
            drops.setdefault(array, []).append(step)
    for array, dropping in drops.items():
        if len(dropping) > references[array] and (count := _most_on_one_path(traces, dropping)) > references[array]:
            held = f"{references[array]} reference{'s' * (references[array] != 1)}"
            refuse(dropping[-1], f"the array is dropped {count} times, but has only {held}", "Add a ResourceClone.")


def _array_behind(
    trace: Trace, makers: dict[Any, Trace], behind: dict[Trace, tuple[Trace | str, bool]]
) -> tuple[Trace | str, bool]:
    """The visit that made an array, or its input's name; and whether it was reached through a clone."""
    cloned = False
    while (name := input_behind(trace)) is None:
        kind = trace.term.kind
        if kind == "ResourceClone" and trace in behind:
            return behind[trace][0], True
        if kind in _SAME_ARRAY and trace.children:
            cloned |= kind == "ResourceClone"
            trace = trace.children[_SAME_ARRAY[kind]]
        elif kind == "Symbol" and makers[trace.value] is not trace:
            trace = makers[trace.value]
        else:
            return trace, cloned
    return name, cloned


def _most_on_one_path(traces: Iterable[Trace], drops: Sequence[Trace]) -> int:
    """Only one arm of a Choice runs. A set of drops is an integer, with a bit for each."""
    reached, places = dict[Trace, int](), {drop: place for place, drop in enumerate(drops)}
    for trace in upstream(traces):
        sets = [reached[child] for child in trace.children]
        if trace.term and trace.term.kind == "Choice" and len(sets) == 3:
            sets = [sets[0], max(sets[1:], key=int.bit_count)]
        reached[trace] = reduce(or_, sets, 1 << places[trace] if trace in places else 0)
    return reduce(or_, (found for trace, found in reached.items() if trace.term is None), 0).bit_count()
