"""Tries a claim of `associative` on sample values, and shows a counter-example if it finds one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ikun.model.elaborate import Elaboration
from ikun.model.errors import Diagnostic, Fix, RunError, Severity
from ikun.model.evaluate import Evaluator, OutOfBudget, UncheckedAccess
from ikun.model.evaluate.batch import either
from ikun.model.ir.node import Node, walk
from ikun.model.ir.primitives import Array, working_dtype
from ikun.model.ir.trampoline import run
from ikun.model.language.build_context import Trace
from ikun.model.language.types import fields_text
from ikun.model.language.values import Struct, Value
from ikun.model.operators.folds import Claim

_TRIALS, _SAMPLE_SIZE, _BUDGET = 64, 12, 20_000_000


def counter_examples(elaboration: Elaboration) -> list[Diagnostic]:
    """A warning for each fold whose function is seen not to be associative. It runs no foreign code."""
    found = {}
    for trace in elaboration.traces:
        for claim in trace.notes:
            if isinstance(claim, Claim) and trace.node not in found and (example := _try(claim)):
                found[trace.node] = Diagnostic(
                    trace.node,
                    Severity.WARNING,
                    f"f is said to be associative, but is not: {example}",
                    mend="Without the claim it runs in order, and gives the left fold.",
                    fixes=_unclaim(trace),
                    title=elaboration.linker.root.nodes[trace.node].title,
                )
    return list(found.values())


def _unclaim(trace: Trace) -> tuple[Fix, ...]:
    term, changed = trace.term, None
    if term.part is not None:
        text = term.node.data["text"]
        start, stop = term.part.operand_spans.get(("associative", 0), (0, 0))
        changed = term.node.with_data(text=text[:start] + "False" + text[stop:]) if stop else None
    elif term.node.data.get("associative"):
        changed = term.node.with_data(associative=None)
    return (Fix("Run it in order", {changed.id: changed}),) if changed and not term.unit.module else ()


def _small_numbers(random: np.random.Generator, node: Node, shape: tuple[int, ...]) -> Array:
    """Whole numbers, so that float arithmetic on them is mostly exact."""
    low, high = (-3, 5) if node.dtype.is_float else (0, 5 if node.dtype.is_integer else 2)
    return np.asarray(random.integers(low, high, shape)).astype(working_dtype(node.dtype))


def _try(claim: Claim) -> str | None:
    loop = claim.loop
    roots = [*loop.steps, *loop.elements]
    nodes = list(walk(roots))
    if any(node.op == "foreign" for node in nodes):
        return None
    try:
        with np.errstate(all="ignore"):
            return _search(claim, nodes, Evaluator(roots, {}, budget=_BUDGET))
    except (RunError, OutOfBudget, UncheckedAccess, MemoryError):
        return None


def _search(claim: Claim, nodes: list[Node], evaluator: Evaluator) -> str | None:
    """The operands are elements as the graph makes them, since `f` need be associative on those alone."""
    loop, random, frame = claim.loop, np.random.default_rng(0), evaluator.root
    assert loop.var is not None
    for node in nodes:
        if node.op == "size" or (node.op == "input" and not node.shape and node.dtype.is_integer):
            evaluator.assume(node, np.array(_SAMPLE_SIZE, working_dtype(node.dtype)))
        elif node.op == "input":
            shape = evaluator.lengths(node, frame)
            evaluator.spend(int(np.prod(shape, dtype=float)))
            evaluator.assume(node, _small_numbers(random, node, shape))
    own = {loop.var, *loop.states, *loop.operands}
    outer = {variable for node in (*loop.steps, *loop.elements, loop.var) for variable in node.free} - own
    for variable in sorted(outer, key=lambda variable: variable.level):
        frame = frame.inner([(variable, np.ones(evaluator.lengths(variable, frame), working_dtype(variable.dtype)))])
    count = int(run(evaluator.values([loop.var.extent], frame, None))[0][0])
    if count < 1:
        return None
    missing = None

    def evaluated(results: Sequence[Node], variables: Sequence[Node], arrays: Sequence[Array]) -> list[Array]:
        nonlocal missing
        inner = frame.inner(list(zip(variables, arrays)), range(1))
        values, missed = run(evaluator.values(results, inner, np.zeros(1, bool)))
        missing = either(missing, missed)
        return [np.broadcast_to(value, (_TRIALS, *value.shape[1:])) for value in values]

    def f(left: list[Array], right: list[Array]) -> list[Array]:
        return evaluated(loop.steps, (*loop.states, *loop.operands), left + right)

    a, b, c = (evaluated(loop.elements, [loop.var], [random.integers(0, count, _TRIALS)]) for _ in range(3))
    left, right = f(f(a, b), c), f(a, f(b, c))
    wrong = np.any([_differ(*pair).reshape(_TRIALS, -1).any(1) for pair in zip(left, right)], 0)
    lanes = np.flatnonzero(wrong if missing is None else wrong & ~missing)
    if not lanes.size:
        return None
    texts = [_shown(claim.form, [array[lanes[0]] for array in value][::-1]) for value in (a, b, c, left, right)]
    return "for a = {}, b = {} and c = {}, f(f(a, b), c) is {} but f(a, f(b, c)) is {}".format(*texts)


def _differ(left: Array, right: Array) -> Array:
    if left.dtype.kind != "f":
        return np.asarray(left != right)
    return np.asarray(~np.isclose(left, right, 1e-2, 1e-2) & np.isfinite(left) & np.isfinite(right))


def _shown(form: Value, remaining: list[Any]) -> str:
    if isinstance(form, Struct):
        return fields_text(form.names, [_shown(item, remaining) for item in form.items], form.is_tuple)
    formats: Any = {"all": lambda number: f"{number:.6g}" if isinstance(number, np.floating) else str(number)}
    return " ".join(
        np.array2string(np.asarray(remaining.pop()), separator=", ", threshold=6, formatter=formats).split()
    )
