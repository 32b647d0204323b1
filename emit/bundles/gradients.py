"""The backward graph that a `torch` or `mlx` bundle carries, and the known answers for its self-test."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ikun.emit.bundles.answers import BUDGET, Case, described_arrays, tolerance_of
from ikun.emit.bundles.subject import Subject
from ikun.lowering.autodiff import grad
from ikun.lowering.autodiff.checking import check_gradients
from ikun.lowering.autodiff.ties import PREFIX, has_floats, require_tied
from ikun.model.document.graph import Graph
from ikun.model.document.type_variables import choices, narrowed
from ikun.model.elaborate import elaborate
from ikun.model.elaborate.generic import elaborate_variants
from ikun.model.errors import GraphError, RunError
from ikun.model.evaluate import OutOfBudget, evaluate
from ikun.model.ir.node import walk
from ikun.model.ir.primitives import Array, stored_dtype
from ikun.model.ir.program import Program
from ikun.model.ir.structured import assemble, field_of

Made = TypeVar("Made")


def with_backward(subject: Subject, given: Graph | None, make: Callable[[Sequence[Subject]], Made]) -> Made:
    """What `make` gives for the backward graphs: the one that is `given`, or derived ones, or else none.

    A `torch` bundle gets a second derived graph with the gradients of scalars, which other calls do not pay for.
    """
    if given is not None:
        shared = {name: scalar for name, scalar in subject.types.items() if name in choices(given)}
        backward = _subject_of(subject, narrowed(given, shared))
        require_tied(subject.program, backward.program)
        made = make([backward])
        _check(subject, backward.program)
        return made
    floats = [one for one in subject.program.inputs if has_floats(one) and (one.rank or () in one.fields)]
    arrays, notes = [one.name for one in floats if one.rank], list(subject.notes)
    groups = [arrays] * (subject.kind == "torch" and 0 < len(arrays) < len(floats)) + [[one.name for one in floats]]
    if floats and any(map(has_floats, subject.program.outputs)):
        try:
            derived = [_subject_of(subject, grad(subject.graph, names)) for names in groups]
            made = make(derived)
        except GraphError as error:
            subject.notes[:] = [*notes, f"It has no gradient. {error}"]
        else:
            _add_answers(subject, derived[-1].program, derived[-1].program)
            return made
    return make([])


def _subject_of(forward: Subject, backward: Graph) -> Subject:
    return Subject(elaborate_variants(backward)[0], forward.kind, forward.options)


def _can_run(subject: Subject, program: Program) -> bool:
    calls = [node.attr for node in walk(program.roots) if node.op == "foreign"]
    return all(subject.foreign and call.language == "c" for call in calls)


def _check(subject: Subject, backward: Program) -> None:
    """Notes a gradient that finite differences contradict. The self-test then expects the derived one, and fails."""
    if not (subject.case and _can_run(subject, backward)):
        return
    truth = backward
    with contextlib.suppress(GraphError, RunError, OutOfBudget):
        verdicts = check_gradients(subject.program, backward, subject.case.arguments, subject.foreign, budget=BUDGET)
        if wrong := [verdict for verdict in verdicts if verdict.outcome == "wrong"]:
            subject.notes += [f"The backward graph's {name} is WRONG: {detail}." for name, _, detail in wrong]
            truth = elaborate(grad(subject.graph)).checked()
    _add_answers(subject, backward, truth)


def _add_answers(subject: Subject, backward: Program, truth: Program) -> None:
    """Gradients for the outputs whose gradients `backward` reads, and what `truth` makes of them."""
    case: Case | None = subject.case
    if case is None or not _can_run(subject, truth):
        return
    forward, rng = subject.program, np.random.default_rng(0)
    names = {one.name for one in (*backward.inputs, *backward.outputs)}
    seeded = [one for one in forward.outputs if has_floats(one) and PREFIX + one.name in names]
    learnt = [one for one in forward.inputs if any(PREFIX + one.name == other.name for other in backward.outputs)]
    weights: dict[str, Array] = {}
    for one in filter(has_floats, forward.outputs):
        shapes = {path: field_of(case.results[one.name], path).shape for path in one.fields}
        fields = {path: rng.standard_normal(shapes[path]) * (one in seeded) for path in one.fields}
        stored = {path: np.asarray(fields[path]).astype(stored_dtype(node.dtype)) for path, node in one.fields.items()}
        weights[one.name] = assemble(stored, one.rank)
    offered = case.results | case.arguments | {PREFIX + name: values for name, values in weights.items()}
    try:
        found = evaluate(truth, offered, subject.foreign, BUDGET)
    except (RunError, OutOfBudget) as error:
        subject.notes.append(f"The self-test has no known gradients: {str(error) or 'they take too long'}")
        return
    gradients, tolerance = (
        {one.name: found[PREFIX + one.name] for one in learnt},
        4 * max(map(tolerance_of, (forward, truth))),
    )
    if seeded:
        weighted, answers = described_arrays(seeded, weights, 0.0), described_arrays(learnt, gradients, tolerance)
        subject.case = replace(case, weights=weighted, gradients=answers)
