from dataclasses import replace

import numpy as np
import pytest

import ikun
from ikun.lowering import pipeline
from ikun.lowering.trace import Pass, Rule
from ikun.model.elaborate import elaborate
from ikun.model.samples.data import Samples
from ikun.runtime import DEVICES
from ikun.runtime.calling.compare import compare
from ikun.runtime.stepcheck import check_steps, conclusion
from tests.examples import example
from tests.model.graphs import f32, program_graph

X = np.linspace(-1, 1, 37, dtype=f32)


def lowered(formula, target="cuda"):
    return pipeline.lower(elaborate(program_graph(formula, x="f32[n]")).checked(), target)


def plant(monkeypatch, after, run):
    place = [step.name for step in pipeline.PASSES].index(after) + 1
    monkeypatch.setattr(
        pipeline, "PASSES", [*pipeline.PASSES[:place], Pass("planted", "", run), *pipeline.PASSES[place:]]
    )


@pytest.mark.parametrize("target", ["cuda", "metal", "cpu"])
def test_every_step_of_a_right_compiler_agrees(target):
    lowering = lowered("exp(x) / sum(exp(x))", target)
    verdicts = list(check_steps(lowering, target, {"x": X}))
    assert [(each.stage, each.ok) for each in verdicts] == [(stage.name, True) for stage in lowering.stages]


def test_a_wrong_array_pass_is_named(monkeypatch):
    plant(monkeypatch, "fuse", lambda program, _: program.with_roots({program.roots[0]: program.inputs[0].fields[()]}))
    *right, wrong = check_steps(lowered("x * x"), "cuda", {"x": X})
    assert all(each.ok for each in right) and right[-1].stage == "fuse"
    assert (wrong.stage, wrong.ok, wrong.node) == ("planted", False, "out")
    assert "largest error 2 at [0]: -1.0, not 1.0" in wrong.message


def test_a_wrong_kernel_pass_is_named(monkeypatch):
    def sine_for_cosine(state, log):
        log.fired(Rule("planted", ""), ())
        return sine

    sine = lowered("sin(x)").result
    plant(monkeypatch, "schedule", sine_for_cosine)
    *right, wrong = check_steps(lowered("cos(x)"), "cuda", {"x": X})
    assert (right[-1].stage, wrong.stage, wrong.ok) == ("schedule", "planted", False)


def test_with_no_simulator_and_no_gpu_the_kernels_steps_are_said_not_to_have_run(monkeypatch):
    for name in ("cuda-sim", "cuda"):
        monkeypatch.setitem(DEVICES, name, replace(DEVICES[name], lacks=lambda: "it needs WSL"))
    lowering = lowered("exp(x)")
    verdicts = list(check_steps(lowering, "cuda", {"x": X}))
    assert len(verdicts) == len(lowering.stages) and all(each.ok for each in verdicts)
    assert "every step before schedule agrees" in conclusion(verdicts) and "not run: it needs WSL" in conclusion(
        verdicts
    )


def test_inputs_that_stop_the_graph_are_no_verdict_on_a_pass():
    with pytest.raises(ikun.RunError, match="out of range"):
        list(check_steps(lowered("x[100]"), "cuda", {"x": X}))


def test_foreign_code_needs_trust():
    graph = example("foreign_call")
    with pytest.raises(ikun.GraphError, match="trust"):
        next(check_steps(pipeline.lower(elaborate(graph).checked(), "cuda"), "cuda", Samples(graph).arguments("x")))


@pytest.mark.parametrize(
    ("got", "want", "agrees", "words"),
    [
        (f32([1, np.nan, np.inf]), f32([1, np.nan, np.inf]), True, "exactly"),
        (f32([1, 2.00001]), f32([1, 2]), True, "at [1]"),
        (f32([1, 2.01]), f32([1, 2]), False, "1 of 2 differ"),
        (f32([1, np.nan]), f32([1, 2]), False, "nan, not 2.0"),
        (f32([1, 2]), f32([1, np.inf]), False, "2.0, not inf"),
        (np.int64([2**60 + 1]), np.int64([2**60]), False, "not 1152921504606846976"),
        (f32([1]), f32([1, 2]), False, "is float32[1], not float32[2]"),
        (np.zeros(0, f32), np.zeros(0, f32), True, "exactly"),
    ],
)
def test_comparing(got, want, agrees, words):
    found = compare(got, want)
    assert found.agrees == agrees and words in found.message
