"""One value has the same bits at all its uses, however often it is computed and whatever may contract it."""

import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import ikun
from ikun.emit.c import dialect
from ikun.emit.host.cuda.nvrtc import nvrtc_for
from ikun.emit.kernels import body
from ikun.runtime import nvrtc
from tests.lowering.kit import graph
from tests.model.graphs import inside, node, text

DEVICES = ("cpu", "cuda-sim", "metal-sim")
MASKED = graph("v = x * 0.0883883\nw = exp(v - amax(v, 1)[:, None])\nw / sum(w, 1)[:, None]", x="f32[r, c]")
TABLE = node("Meta", text("f32(iota(37)) * 0.37 + 0.11"))
TYPES = {"x": "f32[37]", "y": "f32[37]", "z": "f32[37]", "at": "i32[6]"}
ZEROS = {
    "product": "v = x * y\namax(v - amax(v))",
    "negated": "v = x * y\namax(-v + amin(v))",
    "two_products": "v = x * y + z * x\namax(v - amax(v))",
    "shared": "v = x * y\nv - v",
    "chosen": "v = x * y if z > -9 else z\namax(v - amax(v))",
    "called_twice": "f = lambda v: v * 0.3\ntop = amax(map(f, x))\namax(map(lambda v: f(v) - top, x))",
    "antisymmetric": "d = x[:, None] * y - x * y[:, None]\nd + transpose(d)",
    "joined": "v = concat(x * y, z) + 0.7\nv[at[1]] - v[1]",
    "short_sums": "v = sum((x[:, None] + [0.1, 0.2, 0.3]) * y[:, None], 1)\namax(v - amax(v))",
    "fold_of_products": "v = prod(x[:, None] + [0.1, 0.2, 0.3], 1)\namax(v - amax(v))",
    "folded_sum": text("v = t * 0.3 + y\nv[at[5]] - v[5]", t=TABLE),
    "folded_maths": text(
        "v = exp(t) + sin(t) + log(t) + tanh(t)\narray(v[0], v[1], v[2], v[3], v[4], v[5]) - v[at]", t=TABLE
    ),
}


def masked_rows(length):
    return np.full((2, length), np.finfo(np.float32).min)


@pytest.mark.parametrize("device", DEVICES)
def test_a_scaled_softmax_of_a_masked_row_is_even(device):
    kernel = ikun.build(MASKED, on=device)
    for length in (8, 20001, 40001):
        np.testing.assert_allclose(kernel(x=masked_rows(length))["out"], 1 / length, rtol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_value_less_itself_is_zero(device):
    kernel = ikun.build(graph(ZEROS, **TYPES), on=device)
    for seed in range(6):
        given = dict(zip("xyz", np.random.default_rng(seed).standard_normal((3, 37), np.float32)))
        assert [name for name, got in kernel(**given, at=np.arange(6, dtype=np.int32)).items() if np.any(got)] == []


@pytest.mark.parametrize("device", ["cuda-sim", "metal-sim"])
def test_the_simulators_show_a_breach(device, monkeypatch):
    monkeypatch.setattr(body, "reaching_sums", lambda *_: set())
    unguarded = tuple(line for line in dialect.METAL.preamble if "contract" not in line)
    monkeypatch.setitem(dialect.DIALECTS, "metal", replace(dialect.METAL, preamble=unguarded))
    assert np.isnan(ikun.build(MASKED, on=device)(x=masked_rows(40001))["out"]).all()


@pytest.mark.parametrize("formula", ["exp(s)", "tanh(x) + x"])
def test_the_host_and_the_gpu_see_one_value(formula):
    value = text(formula)
    outputs = {"host": inside("Cpu", text("v + (x - x)", v=value)), "gpu": text("v + 0 * (x + s)", v=value)}
    subject = graph(outputs, x="f32[n]", s="f32")
    kernel, x = ikun.build(subject, on="cuda-sim"), np.random.default_rng(0).standard_normal(99, np.float32)
    for s in x[:60]:
        got = kernel(x=x, s=s)
        np.testing.assert_array_equal(got["host"], got["gpu"])


def test_maths_has_the_same_bits_in_a_vector_and_in_its_tail():
    names = "exp exp2 expm1 log log2 log1p rsqrt sin cos tan tanh sigmoid erf"
    outputs = {name: f"{name}(x)" for name in names.split()} | {"pow": "x ** (x + 0.3)", "atan2": "atan2(x, 0.7)"}
    outputs |= {f"{name}_f64": f"{name}(f64(x))" for name in ("exp", "log")}
    kernel = ikun.build(graph(outputs, x="f32[n]"), on="cpu")
    x = np.random.default_rng(0).uniform(0.01, 9, 512).astype(np.float32)
    whole, singly = kernel(x=x), [kernel(x=x[at : at + 1]) for at in range(len(x))]
    for name in outputs:
        np.testing.assert_array_equal(whole[name], [each[name][0] for each in singly], name)


@pytest.mark.parametrize(
    ("formula", "fused", "guarded"),
    [
        ("2 * x + y", 1, 0),
        ("y - x / 4", 1, 0),
        ("x * y + y * y - x * x", 2, 0),
        ("p = x * y\n(p + 1) / (p - y)", 2, 0),
        ("p = x * y\n(p + 1) / p", 0, 1),
        ("x * y * x / 3", 0, 0),
    ],
)
def test_only_a_product_that_could_differ_is_guarded(formula, fused, guarded):
    source = ikun.compile(graph(formula, x="f32", y="f32"), "cuda").source
    assert (source.count("fmaf("), source.count("__fmul_rn(")) == (fused, guarded)


@pytest.mark.skipif(not nvrtc.available(), reason="needs the cuda extra")
def test_nvrtc_finds_nothing_more_to_contract():
    outputs = {name: each for name, each in ZEROS.items() if "maths" not in name} | {"dot": "dot(x, y)"}
    source = ikun.compile(graph(outputs, **TYPES), "cuda").source
    sums = [
        len(
            re.findall(
                r"\b(?:add|sub)\.(?:rn\.)?f32", nvrtc_for("sm_90").compile(source, "sm_90", f"--fmad={allowed}").ptx
            )
        )
        for allowed in ("true", "false")
    ]
    assert sums[0] == sums[1] > 0


@pytest.mark.skipif(not shutil.which("g++"), reason="needs GCC")
def test_gcc_does_not_contract_by_default():
    source = ikun.compile(graph("p = x * y\np[1:] - p[:-1]", x="f32[n]", y="f32[n]"), "cpu").source

    def fuses(code):
        command = ["g++", "-O3", "-march=native", "-S", "-o", "-", "-x", "c++", "-"]
        return bool(
            re.search(
                "fn?m(add|sub|l[as])",
                subprocess.run(command, input=code, capture_output=True, text=True, check=True).stdout,
            )
        )

    if not fuses(source.replace("#pragma GCC", "// ")):
        pytest.skip("this processor has no fused multiply-add")
    assert not fuses(source)
