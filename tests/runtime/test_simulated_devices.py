"""Faults planted in what the compiler gives: the simulated devices must notice each."""

import re
from dataclasses import replace

import pytest

from ikun.emit import compile
from ikun.lowering.plan import Join
from ikun.runtime import load
from ikun.runtime.simulator import SimulatorFault
from tests.runtime.graphs import GRAPHS


@pytest.mark.parametrize(
    ("name", "target", "pattern", "message"),
    [
        ("fold", "cuda", r"__threadfence\(\);", "race between blocks"),
        ("fold", "cuda", r"__syncthreads\(\);", "race in a block"),
        ("filter", "metal", r"threadgroup_barrier\(.*\);", "race in a block|overflow"),
        ("elementwise", "metal", r"if \(i >= [^)]*\) break;", "out of bounds"),
    ],
)
def test_a_line_that_is_taken_out_is_missed(name, target, pattern, message):
    graph, inputs = GRAPHS[name]
    compiled = compile(graph, target)
    kernel = load(replace(compiled, source=re.sub(pattern, ";", compiled.source)), f"{target}-sim")
    with pytest.raises(SimulatorFault, match=message) as caught:
        kernel(**inputs(3001))
    assert caught.value.node in graph


def test_a_stream_that_is_never_joined_is_reported():
    graph, inputs = GRAPHS["async"]
    compiled = compile(graph, "cuda")
    plan = replace(compiled.plan, steps=tuple(step for step in compiled.plan.steps if not isinstance(step, Join)))
    with pytest.raises(SimulatorFault, match="never joins"):
        load(replace(compiled, plan=plan), "cuda-sim")(**inputs(4))


def test_a_counter_that_is_not_left_at_zero_is_reported():
    graph, inputs = GRAPHS["fold"]
    compiled = compile(graph, "cuda")
    source, count = re.subn(r"(tickets.*)\b0u\)", r"\g<1>1u)", compiled.source)
    assert count
    with pytest.raises(SimulatorFault, match="at zero"):
        load(replace(compiled, source=source), "cuda-sim")(**inputs(3001))
