"""Products on matrix units, and chains of products. `variants.py` has many more to run by hand."""

import re
from dataclasses import replace

import numpy as np
import pytest

import ikun
from ikun.lowering import plan
from ikun.runtime import nvrtc
from ikun.runtime.devices import simulated
from tests.accuracy import ErrorBound, assert_accurate, random_inputs
from tests.lowering.kit import DEVICES, graph, rules, trace, warnings
from tests.lowering.products.variants import SCORES, TYPES, VARIANTS, attention, masked
from tests.model.graphs import node, text

FULL_SIZE = {"b": 64, "s": 4096, "t": 4096}
needs_nvrtc = pytest.mark.skipif(not nvrtc.available(), reason="needs the cuda extra")


@pytest.mark.parametrize("name", ["gated", "conv", "sinks and a window", "quantised cache"])
def test_a_variant_is_right_on_both_simulators(name):
    VARIANTS[name].check()


@pytest.mark.parametrize(
    "name",
    [
        "floats",
        "gradient of keys",
        "three wide",
        "odd sizes",
        "part of each row",
        "grouped conv",
        "tf32",
        "short folds",
        "rows past the end",
    ],
)
def test_a_variant_is_right_on_cuda(name):
    VARIANTS[name].check(DEVICES[:1])


def test_every_unit_is_right_by_its_path_for_each_architecture():
    outputs = {"halves": "a @ b", "bytes": "i32(u) @ i32(w).T", "fp8": "e @ g.T", "bf16": "c.T @ d"}
    subject = graph(outputs | {"tf32": "tf32(x) @ f32(b)"}, **TYPES)
    sizes = {"m": 17, "k": 48, "n": 16}
    compiled, bound = ikun.compile(subject, "cuda", sizes=sizes), ErrorBound(subject, random_inputs(subject, **sizes))
    assert len(set(re.findall(r"void mma_\w+", compiled.source))) == 5
    for arch in 750, 890:
        source = f"#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {arch}\n{compiled.source}"
        assert not bound.violation(simulated.load(replace(compiled, source=source))(**bound.inputs))
    if nvrtc.available():
        assert "m8n8k16" in nvrtc.assemble(compiled.source, "sm_75").ptx


def test_operands_of_any_width_are_copied_as_they_lie_by_columns():
    types = {"e": "f8e4m3[k, m]", "g": "f8e5m2[k, n]", "x": "f32[k, m]", "y": "f32[k, n]"}
    subject, sizes = graph({"fp8": "e.T @ g", "tf32": "tf32(x).T @ tf32(y)"}, **types), {"m": 80, "k": 75, "n": 48}
    compiled, bound = ikun.compile(subject, "cuda", sizes=sizes), ErrorBound(subject, random_inputs(subject, **sizes))
    assert "load_left_bytes(" in compiled.source and "load_right_bytes(" in compiled.source
    assert not bound.violation(simulated.load(compiled)(**bound.inputs))


@pytest.mark.parametrize(("width", "is_granted"), [(8, True), (2, False)])
def test_a_width_that_only_the_plain_kernel_could_follow_is_a_warning(width, is_granted):
    subject = graph(node("Vectorized", text("a @ b"), width=width), **TYPES)
    assert "mma" in trace(subject, m=512, k=512, n=512)[0]
    assert (warnings(subject) == []) == is_granted


def test_the_large_tiles_are_right():
    subject = graph(node("Tiled", text("a @ b"), size=128), **TYPES)
    assert "large" in trace(subject, m=130, k=72, n=136)[0]
    assert_accurate(subject, {"m": 130, "k": 72, "n": 136}, devices=DEVICES[:1])


@pytest.mark.parametrize(
    ("formula", "uses_units"),
    [
        ("x @ f32(b)", False),
        ("sum((a * a)[:, :, None] * b, 1)", False),
        ("(a * a) @ b", True),
        ("f32(u) @ f32(b)", True),
    ],
)
def test_only_what_is_narrow_or_may_be_rounded_goes_to_matrix_units(formula, uses_units):
    assert ("use matrix units" in rules(graph(formula, **TYPES))) == uses_units


def test_a_gpu_with_no_instruction_for_the_type_gets_a_plain_kernel():
    sources = {arch: ikun.compile(graph("c.T @ d", **TYPES), "cuda", arch=arch).source for arch in ("sm_75", "sm_80")}
    assert "mma.sync" in sources["sm_80"] and "mma.sync" not in sources["sm_75"]


def test_a_picked_row_is_copied_in_the_background_and_still_checked():
    subject, sizes = VARIANTS["gathered rows"].graph, {"m": 9, "k": 32, "n": 24, "r": 40}
    assert "a_pack" not in ikun.compile(subject, "cuda", sizes=sizes).source
    kernel, given = ikun.build(subject, on="cuda-sim", sizes=sizes), random_inputs(subject, **sizes)
    assert not ErrorBound(subject, given).violation(kernel(**given))
    given["rows"][39] = 1 << 30
    with pytest.raises(ikun.RunError, match="out of range"):
        kernel(**given)


@pytest.mark.parametrize("weights", ["where(keep, softmax(z) / 0.9, 0)", "where(keep, e, 0) / sum(e, -1)[..., None]"])
def test_a_row_with_every_weight_dropped_has_the_nans_of_the_plain_form(weights):
    body = f"{SCORES}e = exp(z - amax(z, -1, keepdims=True))\nf16({weights}) @ v"
    subject, sizes = attention(body, keep="bool[b, s, t]").graph, {"b": 1, "s": 20, "t": 40}
    given = random_inputs(subject, **sizes)
    given["q"][0, :2], given["keep"][0, 1:3] = np.nan, False
    assert len(trace(subject, **sizes)) == 1
    got, expected = (ikun.build(subject, on=on, sizes=sizes)(**given)["out"] for on in ("cuda-sim", "reference"))
    np.testing.assert_allclose(got, expected, atol=4e-3)


def test_a_fixed_handful_of_queries_share_one_pass():
    subject = attention(SCORES + "f16(softmax(z)) @ f16(v)", "f8e4m3", 128, q="f16[b, s, 128]").graph
    assert len(ikun.compile(subject, "cuda", sizes={"b": 512, "s": 4, "t": 200}).plan.launches) == 1


def test_a_transposed_operand_may_have_its_sizes_fixed_at_zero():
    kernel = ikun.build(graph("x.T", x="f32[m, k]"), on="cuda-sim", sizes={"m": 0, "k": 0})
    assert kernel(x=np.zeros((0, 0), np.float32))["out"].shape == (0, 0)


def test_both_kinds_of_fp8_and_bytes_move_in_one_source():
    subject = graph({"p": "e[::-1]", "q": "g[::-1]", "r": "u + u"}, **TYPES)
    given = random_inputs(subject, **(sizes := {"m": 16, "k": 64, "n": 32}))
    assert not ErrorBound(subject, given).violation(ikun.build(subject, on="cuda-sim", sizes=sizes)(**given))


def test_skipped_tiles_are_not_read():
    subject = VARIANTS["causal"].graph
    given = random_inputs(subject, b=1, s=40, t=200)
    given["v"][:, 64:] = np.nan
    assert np.isfinite(ikun.build(subject, on="cuda-sim", sizes={"b": 1, "s": 40, "t": 200})(**given)["out"]).all()


def test_causal_attention_of_fixed_sizes_is_one_short_kernel_with_no_scratch():
    compiled = ikun.compile(masked("j <= i", d=128).graph, "cuda", sizes=FULL_SIZE)
    made = [step.buffer for step in plan.flatten(compiled.plan.steps) if isinstance(step, plan.Allocate)]
    assert "out" in made and all(name == "out" or name.endswith("_copy") for name in made)
    assert len(compiled.entries) == 1 and compiled.source.count("\n") < 400 and "template" not in compiled.source
    fired = {firing.rule.name: firing for stage in compiled.lowering.stages for firing in stage.log.firings}
    assert fired["rescale in one pass"].after.op == "exp" and "skip masked tiles" in fired


@needs_nvrtc
@pytest.mark.parametrize(
    ("subject", "sizes"),
    [
        (graph("a @ b", **TYPES), {"m": 4096, "k": 4096, "n": 4096}),
        (attention(SCORES + "f16(softmax(z)) @ v", d=128).graph, FULL_SIZE),
        (masked("j <= i", d=128).graph, FULL_SIZE),
        (VARIANTS["channels last"].graph, {"b": 64, "c": 128, "h": 56, "w": 56, "o": 128}),
    ],
    ids=["product", "attention", "causal", "convolution"],
)
def test_the_main_loops_spill_nothing_and_copy_16_bytes_in_the_background(subject, sizes):
    compiled, entry = ikun.compile(subject, "cuda"), trace(subject, **sizes)[0]
    assembly = nvrtc.assemble(compiled.only(entry))
    assert assembly.resources[entry].stack == 0
    assert "cp.async.cg" in assembly.ptx and not re.search(r"ld\.global\S*\.[bu]16", assembly.ptx)
