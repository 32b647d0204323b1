"""The value of any node on the sample inputs, by the interpreter."""

from itertools import islice

from ikun.lowering.explain.units import joined
from ikun.model.elaborate.preview import preview as program_for
from ikun.model.errors import Severity
from ikun.model.evaluate import OutOfBudget, UncheckedAccess, evaluate
from ikun.model.ir.primitives import Array
from ikun.model.language.kinds import Sort
from ikun.model.samples.data import Samples
from ikun.runtime.calling.compare import parts
from ikun.runtime.devices.reference import call_foreign
from ikun.runtime.worker import present
from ikun.runtime.worker.jobs import Selection, Shown
from ikun.runtime.worker.session import Session
from ikun.runtime.worker.wire import Failure

_GLANCE_BUDGET, _MOST_FIELDS = 30_000_000, 6  # elements computed; fields described


def preview(session: Session, node: str, selection: Selection) -> Shown | Failure | str:
    """Text in place of a value says why the node has none."""
    key = node, selection.element
    if key not in session.last_preview:
        found = program_for(session.elaboration, node, selection.element)
        if found is None:
            return _why_not(session, node)
        inputs = Samples(session.graph).arguments(each.name for each in found.program.inputs)
        session.last_preview = {key: (*found.run(inputs, call_foreign), found.first_round)}
    value, elements, is_first_round = session.last_preview[key]

    fields = {name.removeprefix("."): array for name, array in parts("", value)}
    field = selection.field if selection.field in fields else next(iter(fields))
    whole = fields[field]
    views = present.views_for(whole.shape)
    view = selection.view if selection.view in views else views[0]
    axes = whole.shape[: whole.ndim - present.axes_shown(view, whole.shape)]
    if 0 in axes:
        return f"{present.type_text(whole)} is empty."
    indices = tuple(min(index, length - 1) for index, length in zip([*selection.indices, *[0] * len(axes)], axes))
    spread = present.describe(whole) if whole.ndim else ""
    facts = joined(" · ", present.type_text(whole), spread)
    data = present.present(view, whole[(*indices, ...)])
    return Shown(
        node, view, views, field, list(fields), elements, axes, facts, present.flaws(whole), is_first_round, data
    )


def describe(session: Session, node: str) -> str:
    found = program_for(session.elaboration, node)
    if found is None:
        return ""
    inputs = Samples(session.graph).arguments(each.name for each in found.program.inputs)
    try:
        value = evaluate(found.program, inputs, call_foreign, _GLANCE_BUDGET)["value"]
    except (OutOfBudget, UncheckedAccess):
        return ""
    where = joined(", ", "first element" if found.axes else "", "first round" if found.first_round else "")
    return f"{_brief(value)} ({where})" if where else _brief(value)


def _brief(value: Array) -> str:
    lines = []
    for name, array in islice(parts("", value), _MOST_FIELDS):
        words = joined("; ", present.describe(array), present.flaws(array) if array.ndim else "")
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
