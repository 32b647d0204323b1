"""Checks the gradients of random graphs by finite differences: `python -m tests.autodiff.random_graphs -h`."""

import argparse
import traceback
from collections import Counter
from random import Random

from ikun import grad
from ikun.lowering.autodiff.checking import check_gradients
from ikun.lowering.autodiff.ties import has_floats
from ikun.model.document.file import dumps, loads
from ikun.model.elaborate import elaborate
from ikun.model.errors import GraphError, RunError, Severity
from ikun.model.evaluate import OutOfBudget, evaluate
from tests.autodiff.smooth_graphs import smooth_graph
from tests.conformance.generator.check import inputs_for
from tests.conformance.generator.example import Example

BUDGET = 20_000_000


def outcomes(graph, seed):
    """Counts of the verdicts. Raises AssertionError for a wrong gradient."""
    forward, counts = elaborate(graph).program, Counter()
    if not (forward and any(map(has_floats, forward.inputs)) and any(map(has_floats, forward.outputs))):
        return Counter(["no floats"])
    try:
        derived = elaborate(loads(dumps(grad(graph))))
    except GraphError as error:
        assert "Repeat" in str(error), error
        return Counter(["refused"])
    errors = [found for found in derived.diagnostics if found.severity is Severity.ERROR]
    assert not errors, str(errors[0])
    random = Random(seed)
    for lengths in ([3, 4, 5, 7], [0, 1, 2, 3]):
        sizes = {name: random.choice(lengths) for name in "nmk"}
        if (inputs := inputs_for(graph, sizes, 1, is_real=True)) is None:
            continue
        try:
            evaluate(forward, inputs, budget=BUDGET)
            verdicts = check_gradients(forward, derived.checked(), inputs, budget=BUDGET)
        except OutOfBudget:
            continue
        except RunError as error:
            assert error.node in graph, f"{sizes}: the backward graph stops: {error}"
            continue
        assert all(verdict.outcome != "wrong" for verdict in verdicts), f"{sizes}: {verdicts}"
        counts.update(verdict.outcome for verdict in verdicts)
    return counts


def example(seed, favoured=()):
    return Example(Random(seed), favoured, is_real=seed % 2 == 0)


def fault(made, seed):
    try:
        outcomes(made.graph(), seed)
    except Exception as error:
        return f"{type(error).__name__} {traceback.extract_tb(error.__traceback__)[-1].lineno}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--favour", nargs="+", default=(), metavar="RULE", help="rules of the generator to use more")
    parser.add_argument("--smooth", action="store_true", help="Formulas of smooth functions, and not any graph")
    given, counts = parser.parse_args(), Counter()
    for seed in range(given.first, given.first + given.count):
        if given.smooth:
            graph, inputs = smooth_graph(seed)
            verdicts = check_gradients(elaborate(graph).checked(), elaborate(grad(graph)).checked(), inputs)
            counts.update(verdict.outcome for verdict in verdicts)
            if any(verdict.outcome == "wrong" for verdict in verdicts):
                print(f"seed {seed}: {verdicts}\n{dumps(graph)}", flush=True)
            continue
        made = example(seed, given.favour)
        try:
            counts += outcomes(made.graph(), seed)
        except Exception:
            counts["faults"] += 1
            kind = fault(made, seed)
            made.shrink(lambda made=made, seed=seed, kind=kind: fault(made, seed) == kind)
            try:
                outcomes(made.graph(), seed)
            except Exception:
                print(f"seed {seed}: {traceback.format_exc(-2, chain=False)}{made}\n", flush=True)
    print(dict(counts))
    return int(bool(counts["faults"] or counts["wrong"]))


if __name__ == "__main__":
    raise SystemExit(main())
