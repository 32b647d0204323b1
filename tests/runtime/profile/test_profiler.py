import numpy as np
import pytest

pytest.importorskip("numba")

import ikun
from ikun.cli import main
from ikun.model.samples.data import Samples
from ikun.runtime import nvrtc
from ikun.runtime.calling.compare import first_difference
from ikun.runtime.profile.errors import NotModelled
from ikun.runtime.profile.interpreter import block
from ikun.runtime.profile.profiling import lacks
from ikun.runtime.profile.sass import disassemble
from ikun.runtime.profile.steps import Buffer, Launch
from ikun.runtime.profile.timing.bounds import time_of
from ikun.runtime.profile.timing.counts import Counts
from ikun.runtime.tune import changes, tune_by_estimate
from tests.lowering.kit import graph
from tests.model.graphs import loop, node, put, reg, sym, text
from tests.runtime.profile.machine import interpreted

pytestmark = pytest.mark.skipif(bool(lacks()), reason="needs the profile extra")

KERNELS = """
#define KERNEL(name) extern "C" __global__ void name(const float* __restrict__ x, float* out)
#define I (blockIdx.x * 256 + threadIdx.x)
KERNEL(copy) { ((float4*)out)[I] = ((const float4*)x)[I]; }
KERNEL(strided) { out[I] = x[4 * I]; }
template <int STEP> __device__ void through_banks(const float* x, float* out) {
    __shared__ float tile[256 * STEP];
    tile[threadIdx.x * STEP] = x[I];
    __syncthreads();
    out[I] = tile[(threadIdx.x ^ 32) * STEP];
}
KERNEL(conflicting) { through_banks<32>(x, out); }
KERNEL(padded) { through_banks<33>(x, out); }
KERNEL(steered) {
    __shared__ float tile[256];
    tile[threadIdx.x] = x[I] * 3;
    __syncthreads();
    float v = tile[255 - threadIdx.x], total = 0;
    while (v < 100) v = v * v + 1.5f, total += expf(-v);
    out[I] = total;
}
KERNEL(unknown) { out[I] = tex1Dfetch<float>((cudaTextureObject_t)x, I); }
"""
BLOCKS = 1 << 16
NO_VALUES = {*block.CONTROL, "NOP"}


def counts_of(name, blocks=BLOCKS):
    x = Buffer(1024 * blocks, "f4", lambda count: np.random.default_rng(0).standard_normal(count))
    launch = Launch(name, (blocks, 1, 1), (256, 1, 1), [x, Buffer(1024 * blocks, "f4")])
    return Counts(disassemble(nvrtc.cubin(KERNELS, "sm_90"))[name], launch)


def test_a_copy_is_estimated_near_its_measured_time():
    time = time_of(counts_of("copy"))
    assert time.limit == "DRAM" and time.microseconds == pytest.approx(179.8, rel=0.03)  # benchmarks/measured


def test_sectors_and_bank_conflicts_are_counted():
    warps, strided = 8 * BLOCKS, counts_of("strided")
    assert (strided.total("sectors used"), strided.total("sectors fetched")) == (8 * warps, 20 * warps)
    conflicting, padded = counts_of("conflicting"), counts_of("padded")
    assert (conflicting.total("bank conflicts"), padded.total("bank conflicts")) == (2 * 31 * warps, 0)
    assert (time_of(conflicting).limit, conflicting.fit_limit) == ("L1", "shared memory")


def test_skipping_what_steers_nothing_changes_no_count(monkeypatch):
    sliced = counts_of("steered", 4)
    code, computed = sliced.function.code, block.computed(tuple(sliced.function.code), False)
    assert {(each.op, is_computed) for each, is_computed in zip(code, computed)} >= {("MUFU", False), ("STS", True)}
    monkeypatch.setattr(block, "computed", lambda code, _: [each.op not in NO_VALUES for each in code])
    assert np.array_equal(counts_of("steered", 4).of["instructions"], sliced.of["instructions"])


def test_an_unknown_instruction_is_refused_by_name():
    with pytest.raises(NotModelled, match="the instruction TLD"):
        counts_of("unknown")


def test_the_interpreter_computes_what_the_graph_means():
    texts = [
        "sin(x) / tanh(x)",
        "f8e4m3(x)",
        "f16(e)",
        "max(h, f16(x)) * h",
        "f32(f64(x) / 3)",
        "i64(k) * 77 // i64(k + 3)",
    ]
    texts += ["argsort(x)", "filter(lambda v: v > 0, x)", "sum(x)", "x[k]"]
    subject = graph(
        {f"out{at}": each for at, each in enumerate(texts)}, x="f32[n]", h="f16[n]", e="f8e5m2[n]", k="i32[n]"
    )
    inputs = Samples(subject).arguments("xhek")
    assert first_difference(interpreted(subject)(**inputs), ikun.build(subject, "reference")(**inputs)) is None


def test_inputs_steer_the_estimate():
    gather, rows = graph("x[k]", x="f32[m]", k="i32[n]"), 1 << 26
    scattered, ordered = np.random.default_rng(0).integers(0, rows, 1 << 18), np.arange(1 << 18)
    slow, fast = (ikun.profile(gather, {"m": rows, "n": rows}, {"k": k}) for k in (scattered, ordered))
    assert slow.microseconds > 1.25 * fast.microseconds and slow.limits["host wait"] == 15
    notes = [[note for step in each.steps if step.kernel for note in step.kernel.notes] for each in (slow, fast)]
    assert "8 times over" in notes[0][0] and not notes[1]


def test_the_rounds_of_a_loop_are_one_step_with_a_count(monkeypatch):
    state = reg(sym("x"))
    subject = graph(loop(sym("steps"), put(state, text("s[::-1] + 1", s=state))), x="f32[n]", steps="i32")
    few, many = (ikun.profile(subject, {"n": 1 << 20, "steps": steps}) for steps in (10, 1010))
    assert sum(step.count for step in many.steps) - sum(step.count for step in few.steps) == 1000
    assert len(many.steps) == len(few.steps) and many.microseconds > 3000 + few.microseconds
    monkeypatch.setattr("ikun.runtime.profile.recording.MOST_STEPS", 2000)
    with pytest.raises(ikun.RunError, match="more than 2,000 launches"):
        ikun.profile(subject, {"steps": 1 << 30})


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"nn": 4}, "no size or scalar input named 'nn'"),
        ({"n": -1}, "negative"),
        ({"n": "4"}, "a number"),
        ({"n": 1.5}, "n: 1.5"),
        ({"n": 1 << 50}, "bytes"),
    ],
)
def test_bad_sizes_are_named(sizes, message):
    with pytest.raises(ikun.RunError, match=message):
        ikun.profile(graph("x + 1", x="f32[n]"), sizes)


def test_the_command_says_that_it_estimates_and_counts_each_line(tmp_path, capsys):
    ikun.save(graph("x + 1", x="f32[n]"), path := tmp_path / "add.ikun.json")
    with pytest.raises(SystemExit, match="0"):
        main(["profile", str(path), "--size", "n=1048576", "--fixed", "--lines"])
    printed = capsys.readouterr().out
    assert printed.startswith("Estimated, not measured") and "n = 1,048,576" in printed
    assert sum("131 k of 131 k" in line for line in printed.splitlines()) == 2  # the load and the store


def test_tuning_by_estimate_mends_a_bad_hint():
    subject, sizes = graph(node("Vectorized", text("x + 1"), width=1), x="u8[n]"), {"n": 1 << 28}

    def stop_at_a_gain(tuning):
        found.append(tuning)
        if tuning.best.choices:
            raise StopIteration

    found = []
    with pytest.raises(StopIteration):
        tune_by_estimate(subject, sizes, progress=stop_at_a_gain)
    subject.apply(changes(subject, found[-1].best.choices))
    assert found[-1].speedup > 1.5 and "estimates" in found[-1].caveat
    assert ikun.profile(subject, sizes).microseconds == pytest.approx(found[-1].best.seconds * 1e6)
