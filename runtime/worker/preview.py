"""The value of any node on the sample inputs, by the interpreter."""

import io
from itertools import islice
from typing import NamedTuple, cast

import numpy as np

from ikun.lowering.explain.units import joined
from ikun.model.elaborate.preview import Preview
from ikun.model.elaborate.preview import preview as program_for
from ikun.model.errors import GraphError, RunError, Severity
from ikun.model.evaluate import OutOfBudget, UncheckedAccess, evaluate
from ikun.model.ir.primitives import Array
from ikun.model.ir.program import Program
from ikun.model.language.kinds import Sort
from ikun.model.samples.data import Samples
from ikun.runtime.calling import describing
from ikun.runtime.calling.compare import parts
from ikun.runtime.devices.reference import call_foreign
from ikun.runtime.worker import present
from ikun.runtime.worker.jobs import Selection, Shown, Thumbnail
from ikun.runtime.worker.session import Session
from ikun.runtime.worker.wire import Failure

_UNKNOWN_ROUNDS = 1000
_GLANCE_BUDGET, _MOST_FIELDS = 200_000_000, 6  # elements computed; fields described


class _Value(NamedTuple):
    whole: Array  # with all its fields
    elements: tuple[int, ...]
    is_first_round: bool
    rounds: tuple[int, int] | None


def _inputs(session: Session, program: Program) -> dict[str, Array]:
    return Samples(session.graph).arguments(each.name for each in program.inputs)


def _computed(session: Session, node: str, selection: Selection) -> _Value | None:
    key, kept = (node, selection.element, selection.round), session.last_preview
    if key not in kept:
        if (found := program_for(session.elaboration, *key)) is None:
            return None
        last, rounds = kept.get(key[:2]), None
        if found.last_round:
            last = _last_round(session, found.last_round) if last is None else last
            usual = last if session.graph[node].kind == "Repeat" else 0
            rounds = min(usual if selection.round is None else selection.round, last), last
            if selection.round is not None or not usual:
                found = program_for(session.elaboration, node, selection.element, rounds[0]) or found
        value = _Value(*found.run(_inputs(session, found.program), call_foreign), found.first_round, rounds)
        session.last_preview = kept = {key: value, key[:2]: last}
    return cast(_Value, kept[key])


def _last_round(session: Session, program: Program) -> int:
    """A while loop that fails or takes long can still be followed through its first rounds."""
    try:
        return int(evaluate(program, _inputs(session, program), call_foreign, _GLANCE_BUDGET)["value"])
    except (OutOfBudget, UncheckedAccess, RunError):
        return _UNKNOWN_ROUNDS


def _fields(value: Array) -> dict[str, Array]:
    return {name.removeprefix("."): array for name, array in parts("", value)}


def _part(whole: Array, selection: Selection) -> tuple[str, tuple[int, ...], Array]:
    """The view, the lengths of the axes that it does not draw, and the part that it does."""
    views = present.views_for(whole.shape)
    view = selection.view if selection.view in views else views[0]
    axes = whole.shape[: whole.ndim - present.axes_shown(view, whole.shape)]
    indices = tuple(min(index, length - 1) for index, length in zip([*selection.indices, *[0] * len(axes)], axes))
    return view, axes, whole if 0 in axes else whole[(*indices, ...)]


def preview(session: Session, node: str, selection: Selection) -> Shown | Failure | str:
    """Text in place of a value says why the node has none."""
    if (value := _computed(session, node, selection)) is None:
        return _why_not(session, node)
    fields = _fields(value.whole)
    field = selection.field if selection.field in fields else next(iter(fields))
    view, axes, part = _part(whole := fields[field], selection)
    if 0 in axes:
        return f"{describing.type_text(whole)} is empty."
    facts = joined(" · ", describing.type_text(whole), describing.describe(whole) if whole.ndim else "")
    return Shown(
        node, view, present.views_for(whole.shape), field, list(fields), value.elements, axes, facts,
        describing.flaws(whole), value.is_first_round, value.rounds, present.present(view, part, selection.colours),
    )  # fmt: skip


def value_file(session: Session, node: str, selection: Selection, suffix: str) -> bytes:
    if (value := _computed(session, node, selection)) is None:
        raise GraphError("This node has no value now.")
    content, fields = io.BytesIO(), _fields(value.whole)
    whole = fields.get(selection.field, next(iter(fields.values())))
    part = _part(whole, selection)[2]
    if suffix == ".png":
        from PIL import Image

        Image.fromarray(present.picture(part, selection.colours, max(part.shape))["rgb"]).save(content, "PNG")
    elif suffix == ".csv":
        rows = part.reshape(-1, part.shape[-1] if part.ndim > 1 else 1) if part.size else part.reshape(0, 1)
        np.savetxt(content, describing.widened(rows) if "float" in rows.dtype.name else rows, "%s", ",")
    else:
        np.save(content, whole if whole.dtype.isbuiltin == 1 else describing.widened(whole))
    return content.getvalue()


def _glance(session: Session, node: str) -> tuple[Array, Preview] | None:
    """Nobody waits for this, so it gives up early. Raises OutOfBudget."""
    if (found := program_for(session.elaboration, node)) is None:
        return None
    return evaluate(found.program, _inputs(session, found.program), call_foreign, _GLANCE_BUDGET)["value"], found


def thumbnail(session: Session, node: str, selection: Selection) -> Thumbnail:
    try:
        glanced = _glance(session, node)
    except OutOfBudget:
        return Thumbnail("too much work: see Preview")
    except (UncheckedAccess, RunError, GraphError):
        return Thumbnail("fails: see Preview")
    if glanced is None:
        return Thumbnail("no value")
    fields = _fields(glanced[0])
    if len(fields) > 1 and not any(field.ndim for field in fields.values()):
        return Thumbnail(", ".join(map(describing.describe, islice(fields.values(), _MOST_FIELDS))))
    return present.thumbnail(next(iter(fields.values())), selection.colours)


def describe(session: Session, node: str) -> str:
    try:
        glanced = _glance(session, node)
    except (OutOfBudget, UncheckedAccess):
        return ""
    if glanced is None:
        return ""
    value, found = glanced
    where = joined(", ", "first element" if found.axes else "", "first round" if found.first_round else "")
    return f"{_brief(value)} ({where})" if where else _brief(value)


def _brief(value: Array) -> str:
    lines = []
    for name, array in islice(parts("", value), _MOST_FIELDS):
        words = joined("; ", describing.describe(array), describing.flaws(array) if array.ndim else "")
        lines.append(f"{name.removeprefix('.')}: {words}" if name else words)
    return "\n".join(lines)


def _why_not(session: Session, node: str) -> Failure | str:
    elaboration = session.elaboration
    if elaboration.sorts.get(node) is Sort.FUNCTION:
        return "A function has no value of its own. Select the node that uses it, or one in its body."
    faults = [found for found in elaboration.diagnostics if found.severity is not Severity.NOTE]
    faults.sort(key=lambda found: (found.node != node, found.severity is not Severity.ERROR))
    if node not in elaboration.types and faults:
        return Failure(str(faults[0]), faults[0].node)
    return "This node carries no data."
