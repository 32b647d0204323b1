"""Folds that read folds become independent, and give what the plain form gives."""

import re

import numpy as np
import pytest

from ikun.lowering.analysis.forms import is_long_fold
from ikun.lowering.analysis.placement import Placement
from ikun.lowering.array.one_pass import in_one_pass
from ikun.lowering.pipeline import lower
from ikun.model.elaborate import elaborate
from ikun.model.evaluate import evaluate
from ikun.model.ir.node import walk
from ikun.runtime import build
from tests.accuracy import assert_accurate
from tests.lowering.kit import DEVICES, graph, schedules

MERGED = {
    "softmax": "softmax(30 * x)",
    "logsumexp": "logsumexp(x)",
    "weighted": "dot(softmax(x), y)",
    "rounded weights": "dot(f32(f16(softmax(x))), y)",
    "scaled after": "sum(exp(x * 0.3 - amax(x) * 0.3) * y)",
    "base 2": "sum(exp2((x - max(amax(x), 0.0)) / 3))",
    "about a minimum": "sum(exp(amin(x) - x))",
    "by logsumexp": "sum(y * exp(x - logsumexp(x)))",
    "halves": "f32(logsumexp(h))",
    "variance": "x.var()",
    "layer norm": "layer_norm(x, y, y, 1e-5)",
    "covariance": "sum((x - mean(x)) * (mean(y) - y))",
    "squares": "sum((x - sum(x) / 128) ** 2)",
    "factor": "sum(x / sum(y) * y)",
}
REFUSED = {
    "kept in range": "sum((x / amax(abs(x))) ** 2)",
    "absolute deviation": "sum(abs(x - mean(x)))",
    "another maximum": "sum(exp(x - amax(y)))",
    "growing": "sum(exp(amax(x) - x))",
    "may overflow a half": "sum(f32(f16(x / sum(x))))",
    "cubes": "sum((x - mean(x)) ** 3)",
}


def programs(text):
    subject = graph(text, x="f32[n]", y="f32[n]", h="f16[n]")
    plain = next(stage.state for stage in lower(elaborate(subject).checked(), "cpu").stages if stage.name == "batch")
    roots = in_one_pass(plain.builder, Placement(), plain.roots, list(filter(is_long_fold, walk(plain.roots))))
    return plain, roots and plain.with_roots(dict(zip(plain.roots, roots)))


def rows(text):
    rng, inf = np.random.default_rng(0), np.inf
    x, y = rng.standard_normal((2, 150), np.float32)
    yield x, y
    yield x + 10000, y
    yield np.linspace(-200, 200, 150), y
    yield x, np.resize([1, -1], 150)
    if "softmax" in text or "logsumexp" in text:
        yield np.full(150, np.finfo(np.float32).min), y
    for places, value in ((slice(None), -inf), (slice(-1), -inf), (5, inf), (-2, np.nan)):
        changed = x.copy()
        changed[places] = value
        yield changed, y


@pytest.mark.parametrize("text", MERGED.values(), ids=MERGED)
def test_one_pass_agrees_with_the_plain_form(text):
    plain, merged = programs(text)
    assert max(root.depth for root in plain.roots) > 1 == max(root.depth for root in merged.roots)
    with np.errstate(all="ignore"):
        for x, y in rows(text):
            given = {"x": np.float32(x), "y": np.float32(y), "h": np.float16(x)}
            given = {each.name: given[each.name] for each in plain.inputs}
            got, want = (evaluate(program, given)["out"] for program in (merged, plain))
            np.testing.assert_allclose(got, want, 2e-3, 2e-3 if "f16" in text else 1e-4)


@pytest.mark.parametrize("text", ["softmax", "by logsumexp", "layer norm", "covariance", "factor"])
@pytest.mark.sweep
def test_a_whole_vector_is_folded_in_one_launch_and_keeps_its_infinities(text):
    subject = graph(MERGED[text], x="f32[n]", y="f32[n]")
    assert schedules(subject, n=1 << 24)[0] == "whole array, one pass"
    kernel, reference = (build(subject, on=device) for device in ("cuda-sim", "reference"))
    with np.errstate(all="ignore"):
        for x, y in rows(MERGED[text]):
            given = {"x": np.float32(x), "y": np.float32(y)}
            given = {name: given[name] for name in given if re.search(rf"\b{name}\b", MERGED[text])}
            np.testing.assert_allclose(kernel(**given)["out"], reference(**given)["out"], 2e-3, 1e-4)


@pytest.mark.parametrize("text", ["(x - x.mean(0)) / x.std(0)", "softmax(x, 0)"])
def test_long_columns_are_read_once_for_their_folds(text):
    subject = graph(text, x="f32[r, c]")
    assert schedules(subject, r=1 << 20, c=64) == ["streamed columns, one pass", "map"]
    x = np.random.default_rng(0).standard_normal((4099, 12), np.float32) + np.float32(1000)
    assert_accurate(subject, {"r": 4099, "c": 12, "x": x}, {"r": 2051, "c": 3}, devices=DEVICES)


def test_a_sum_of_nothing_is_zero_whatever_its_factor():
    _, merged = programs(MERGED["factor"])
    assert evaluate(merged, dict.fromkeys("xy", np.zeros(0, np.float32)))["out"] == 0


def test_moments_lose_no_digits_far_from_zero():
    x = np.random.default_rng(0).standard_normal(3000, np.float32) + 10000
    assert evaluate(programs("x.var()")[1], {"x": x})["out"] == pytest.approx(np.float64(x).var(), 2e-5)


@pytest.mark.parametrize("text", REFUSED.values(), ids=REFUSED)
def test_what_has_no_safe_repair_term_is_left_alone(text):
    assert programs(text)[1] is None
