"""Whole graphs as source: users' names and code, Metal's buffer slots, and what a Compiled says about its lines."""

import json
import re
import shutil
import subprocess
import sys
from importlib.resources import files

import numpy as np
import pytest

import ikun
from ikun.emit import render
from ikun.emit.c.printer import COLUMNS
from ikun.lowering.trace import Lowered
from ikun.runtime import load, nvrtc

DEVICES = ["cuda-sim", "metal-sim", "cpu"]
EXAMPLES = sorted((files("ikun.assets") / "examples").glob("*.ikun.json"))


def graph(folder, inputs, outputs, *nodes, name="test"):
    """`outputs` gives each output a Formula over ports p0, p1..., which are the inputs, or the id of one of `nodes`."""
    made = [
        {"id": f"p{at}", "kind": "Symbol", "name": key, "type": type} for at, (key, type) in enumerate(inputs.items())
    ]
    for at, (key, text) in enumerate(outputs.items()):
        ports = {port: port for port in re.findall(r"\b(?:p\d+|call\d*)\b", text)}
        made.append({"id": f"f{at}", "kind": "Formula", "text": text, "inputs": ports})
        made.append({"id": f"o{at}", "kind": "Export", "name": key, "inputs": {"body": f"f{at}"}})
    path = folder / "test.ikun.json"
    path.write_text(json.dumps({"format": "ikun-graph", "version": 1, "name": name, "nodes": [*made, *nodes]}))
    return ikun.load(path)


def compiles_for_nvidia(source, folder):
    if nvrtc.available():
        assert not nvrtc.assemble(source).warnings
    if shutil.which("nvcc"):
        (folder / "test.cu").write_text(source, encoding="utf-8")
        done = subprocess.run(["nvcc", "-c", "test.cu"], cwd=folder, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")


RESERVED = """stdin errno linux NAN M_PI M_PI_2 I T thread half4 uint u8 size_t expf exp max_nan load_pack info
    threadIdx Index WIDTH tid i constant block_index user"""
AWKWARD = [*RESERVED.split(), "__x", "_", "2d", "α", "数据", "a.b", "a_b", "*/ x\\", "a\nb", "??/"]


def awkward(folder):
    total = " + ".join(f"p{at}" for at in range(len(AWKWARD)))
    inputs = {name: "f32[n]" if at % 2 else "f32" for at, name in enumerate(AWKWARD)}
    fields = ", ".join(f"{name!r}: p1" for name in ("int", "NAN", "kernel", "größe"))
    outputs = {"main": f"max(exp(0 * p1), {total})", "struct": f"map(lambda p1: {{{fields}}}, p1)"}
    return graph(folder, inputs, outputs, name="exp")


@pytest.mark.parametrize("device", DEVICES)
def test_names_are_only_names(device, tmp_path):
    given = {name: np.float32([at, 1] if at % 2 else at) for at, name in enumerate(AWKWARD)}
    outputs = ikun.build(awkward(tmp_path), on=device)(**given)
    assert outputs["main"].tolist() == sum(given.values()).tolist()
    assert outputs["struct"]["größe"].tolist() == [1, 1]


def test_names_stay_recognisable(tmp_path):
    source = ikun.compile(awkward(tmp_path), "cuda").source
    assert {"stdin_", "NAN_", "alpha", "a_b", "a_b_2", "grosse", "u6570_u636e"} <= set(re.findall(r"\w+", source))
    compiles_for_nvidia(source, tmp_path)


LIBRARY = r"""#pragma once
#include <math.h>
#include <stdint.h>
#define TWICE(x) (2 * (x))  /* { is no brace here */
typedef struct { float low, high; } Range;
enum { STEPS = 3 };
static const float WEIGHTS[STEPS] = {1.0f, 2.0f, 4.0f};
static void widen(Range* range, const float *by) { range->low -= *by; range->high += *by; }
static inline uint32_t mix(uint32_t bits);
// Shares its name with a helper of ours.
float sigmoid(float v) {
    Range range = {v, v};
    const float by = cbrtf(8.0f) * hypotf(3.0f, 4.0f) * cosf((float)M_PI);
    widen(&range, &by);
    return TWICE(range.high - range.low) + WEIGHTS[mix((uint32_t)v) % STEPS] + (v == INFINITY);
}
static inline uint32_t mix(uint32_t bits) {
    static const uint32_t step[1] = {1u};
    return bits + step[0];
}
"""


def calling(folder, *nodes, function="sigmoid", text=LIBRARY, language="c", body="call + sigmoid(0 * p0) + call2"):
    (folder / "library.h").write_text(text, encoding="utf-8")
    call = {"kind": "CrossLangCall", "language": language, "type": "f32", "inputs": {"args": ["p0"]}}
    own = call | {"id": "call", "module_path": "library.h" if text else "", "function_name": function}
    built_in = call | {"id": "call2", "module_path": "", "function_name": "expm1f", "language": "c"}
    return graph(folder, {"x": "f32[n]"}, {"out": body}, own, built_in, *nodes)


@pytest.mark.parametrize("device", DEVICES)
def test_plain_c_runs_on_every_target(device, tmp_path):
    x = np.float32([0, 1, 2])
    out = ikun.build(calling(tmp_path), on=device, trusted=True)(x=x)["out"]
    np.testing.assert_allclose(out, -40 + np.float32([2, 4, 1]) + 0.5 + np.expm1(x), rtol=1e-5)


def test_plain_c_and_host_kernels_compile_for_nvidia(tmp_path):
    context = {"id": "cpu", "kind": "CpuContext"}
    inner = {
        "id": "inner",
        "kind": "Formula",
        "text": "f32(f16(tanh(p0))) * call",
        "inputs": {"p0": "p0", "call": "call"},
    }
    placed = {"id": "call3", "kind": "WithContext", "inputs": {"context": "cpu", "body": "inner"}}
    compiled = ikun.compile(calling(tmp_path, context, inner, placed, body="call + call3"), "cuda")
    assert "tanh_f32" in compiled.host_source and "__global__" not in compiled.host_source
    compiles_for_nvidia(compiled.source, tmp_path)


@pytest.mark.parametrize(
    ("target", "keys", "message"),
    [
        ("cuda", {"function": "sigmod"}, "no such function.*Did you mean sigmoid"),
        ("cpu", {"function": "system", "text": ""}, "not among C's maths"),
        ("metal", {"function": "f", "text": "double f(double v) { return v; }"}, "double"),
        ("metal", {"function": "tgammaf", "text": ""}, "no tgamma"),
        ("metal", {"function": "__expf", "text": "", "language": "cuda"}, "cuda"),
    ],
)
def test_a_call_that_a_target_cannot_make_is_refused(target, keys, message, tmp_path):
    with pytest.raises(ikun.GraphError, match=f"'call'.*{message}"):
        ikun.compile(calling(tmp_path, **keys), target)


@pytest.mark.parametrize(("inputs", "outputs"), [(29, 1), (30, 1), (45, 2), (2, 40), (40, 40)])
def test_buffers_past_metal_s_slots_are_packed(inputs, outputs, tmp_path):
    types = {f"x{at}": ("f32[n]", "u8[n]", "f16[n]")[at % 3] for at in range(inputs)}
    total = " + ".join(f"f32(p{at})" for at in range(inputs))
    made = graph(tmp_path, types, {f"y{at}": f"f32(p0) * {at} + ({total})" for at in range(outputs)})
    compiled = ikun.compile(made, "metal")
    assert all(len(launch.buffers) + bool(launch.info) <= 31 for launch in compiled.plan.launches)
    kernel = load(compiled, "metal-sim")
    for n in (0, 7):
        given = {name: (np.arange(n) + at).astype(("f4", "u1", "f2")[at % 3]) for at, name in enumerate(types)}
        want = sum(array.astype(np.float32) for array in given.values())
        got = kernel(**given)
        assert all(got[f"y{at}"].tolist() == (given["x0"] * at + want).tolist() for at in range(outputs))


@pytest.mark.parametrize("target", ["cuda", "metal", "cpu"])
def test_the_examples_read_well_and_lead_back_to_their_nodes(target):
    for path in EXAMPLES:
        example = ikun.load(path)
        compiled = ikun.compile(example, target)
        lines = compiled.source.split("\n")[:-1]
        assert len(lines) == len(compiled.origins)
        assert set().union(*compiled.origins) <= {node.id for node in example.nodes()}
        for span in compiled.kernels.values():
            assert all(compiled.origins[at] for at in span if lines[at]), path.name
        assert max(map(len, lines)) <= COLUMNS + 20, path.name
        assert not re.search(r"\b[a-z]\d\d\d\b", re.sub("//.*", "", compiled.source)), path.name


def test_every_step_can_be_emitted_and_one_entry_compiles_alone(tmp_path):
    softmax = graph(
        tmp_path, {"x": "f32[r, c]"}, {"out": "map(lambda v: exp(v - amax(v)) / sum(exp(v - amax(v))), p0)"}
    )
    compiled, x = ikun.compile(softmax, "cuda"), np.float32([[1, 1, 1, 1]])
    first = next(stage.state for stage in compiled.lowering.stages if isinstance(stage.state, Lowered))
    assert "__global__" in render(*first, "cuda").source
    assert load(compiled, "cuda-sim")(x=x)["out"].tolist() == [[0.25] * 4]
    entry = list(compiled.entries)[-2]
    alone = compiled.only(entry)
    assert alone.count("\n") == compiled.source.count("\n") and alone.count("__global__") == 1
    if nvrtc.available():
        assert list(nvrtc.assemble(alone).resources) == [entry]


def test_the_same_graph_gives_the_same_bytes(monkeypatch):
    script = "import ikun, sys; print([ascii(ikun.compile(ikun.load(p), 'metal').source) for p in sys.argv[1:]])"
    printed = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        printed.add(subprocess.check_output([sys.executable, "-c", script, *map(str, EXAMPLES)]))
    assert len(printed) == 1


def test_a_check_says_what_it_reports(tmp_path):
    source = ikun.compile(graph(tmp_path, {"a": "i32[n]", "b": "i32[n]"}, {"out": "p0 // p1"}), "cuda").source
    assert re.search(r"relaxed_store\(status, 1u\);  // .*zero", source)


@pytest.mark.parametrize("device", [*DEVICES, "reference"])
def test_half_floats_go_to_and_from_c_by_value(device, tmp_path):
    call = {"id": "call", "kind": "CrossLangCall", "language": "c", "module_path": "", "function_name": "sqrtf"}
    made = graph(tmp_path, {"x": "f16[n]"}, {"out": "call"}, call | {"type": "bf16", "inputs": {"args": ["p0"]}})
    out = ikun.build(made, on=device, trusted=True)(x=np.float16([4, 2]))["out"]
    assert out.astype(float).tolist() == [2, 1.4140625]
