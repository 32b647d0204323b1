"""Random graphs: no pass and no device may differ from the interpreter. docs/testing.md says how to run many."""

from dataclasses import replace
from functools import partial
from random import Random

import pytest
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

from ikun.lowering import pipeline
from ikun.lowering.array.rewrite import Rules, rewriting
from ikun.runtime import DEVICES
from tests.conformance.generator import check as checking
from tests.conformance.generator.check import COMPILED, Difference, check
from tests.conformance.generator.example import Example, reached
from tests.model.graphs import export, graph_of, sym, text

PRESENT = [device for device in COMPILED if not DEVICES[device].lacks()]
GPUS = [device for device in ("cuda", "metal") if not DEVICES[device].lacks()]
# Hypothesis starts from the simplest choices, and a seeded generator gives the larger graphs.
randoms = st.one_of(st.randoms(use_true_random=False), st.integers().map(Random))
examples, real_examples = randoms.map(Example), randoms.map(partial(Example, is_real=True))


def sampled(count):
    """`Example.shrink` knows a graph's types, and needs far fewer builds than Hypothesis to make one small."""
    quiet = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    return settings(max_examples=count, derandomize=True, phases=[Phase.generate], **quiet)


def check_or_shrink(example, **options):
    def fault():
        try:
            example.check(**options)
        except Difference as found:
            return found

    if first := fault():
        example.shrink(lambda: getattr(fault(), "kind", None) == first.kind)
        note(str(example))
        raise fault()


@sampled(100)
@given(examples)
def test_every_pass_keeps_the_answer(example):
    check_or_shrink(example, devices=[d for d in COMPILED if DEVICES[d].target == example.target], run=False)


@pytest.mark.skipif(not PRESENT + GPUS, reason="it needs the cpu extra")
@sampled(36)
@given(examples)
def test_every_device_gives_the_answer(example):
    check_or_shrink(example, devices=PRESENT + GPUS, passes=False)


@pytest.mark.skipif(not PRESENT + GPUS, reason="it needs the cpu extra")
@sampled(9)
@given(real_examples)
def test_every_device_is_within_the_error_bound(example):
    check_or_shrink(example, devices=PRESENT + GPUS, passes=False)


def test_a_wrong_rule_is_found_in_its_pass_and_shrunk(monkeypatch):
    wrong = Rules()

    @wrong.on("add", "add is sub")
    def _(rewriter, node):
        """A planted fault."""
        return rewriter.b.prim("sub", *node.args) if node.dtype.is_float else None

    passes = [replace(step, run=rewriting(wrong)) if step.name == "simplify" else step for step in pipeline.PASSES]
    monkeypatch.setattr(pipeline, "PASSES", passes)

    def place(example):
        try:
            example.check(devices=[d for d in COMPILED if DEVICES[d].target == example.target], run=False)
        except Difference as found:
            return found.place

    large = (example for example in map(Example, map(Random, range(200))) if len(reached(example.outputs)) > 50)
    example = next(filter(place, large))
    size = len(reached(example.outputs))
    example.shrink(lambda: place(example))
    assert place(example) == "simplify"
    assert len(reached(example.outputs)) < size


@pytest.mark.parametrize(("formula", "must_stop"), [("{} + 1", True), ("{} * 0", False)])
def test_a_device_may_hide_a_failure_only_if_nothing_needs_the_value(formula, must_stop, monkeypatch):
    k, stand_in = sym("k", "i32[n]"), sym("stand_in", "i32")
    failing = graph_of(export("y", text(formula.format("k[n]"), k=k)))
    twin = graph_of(export("y", text(formula.format("s"), s=stand_in)), k)
    monkeypatch.setattr(checking, "load", lambda *_: lambda **_: {})
    if must_stop:
        with pytest.raises(Difference, match="does not stop"):
            check(failing, [({"n": 3}, 1)], twin=twin, passes=False)
    else:
        assert check(failing, [({"n": 3}, 1)], twin=twin, passes=False)["trials that stop"] == 1
