"""8-bit floats and tf32: every code and every rounding boundary, on every device."""

import math

import ml_dtypes
import numpy as np
import pytest

import ikun
from ikun.runtime import nvrtc
from tests.lowering.kit import graph
from tests.model.graphs import inside, put, sym, text, under

DEVICES = ("reference", "cpu", "cuda-sim", "metal-sim")
FORMATS = {"f8e4m3": ml_dtypes.float8_e4m3fn, "f8e5m2": ml_dtypes.float8_e5m2}
CODES = np.arange(256, dtype=np.uint8)


def finite_sizes(name):
    values = CODES[:128].view(FORMATS[name]).astype(np.float64)
    return values[np.isfinite(values)]


def nearest_codes(numbers, name):
    """By search, so with no code in common with the casts. Of two that are equally near, the even one."""
    sizes, numbers = finite_sizes(name), numbers.astype(np.float64)
    distances = abs(np.minimum(abs(numbers), sizes[-1])[:, None] - sizes)
    nearest = distances == distances.min(1, keepdims=True)
    codes = np.argmax(nearest * (2 - np.arange(len(sizes)) % 2), 1) | np.signbit(numbers) << 7
    return np.where(np.isnan(numbers), 0x7F, codes).astype(np.uint8)


def boundaries(dtype):
    sizes = [np.append(each, 2 * each[-1] - each[-2]) for each in map(finite_sizes, FORMATS)]
    points = np.concatenate([*sizes, *((each[1:] + each[:-1]) / 2 for each in sizes), [1e30, math.inf]]).astype(dtype)
    near = np.concatenate([points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(math.inf))])
    return np.concatenate([near, -near, [math.nan]], dtype=dtype)


def assert_same(got, wanted):
    with np.errstate(invalid="ignore"):  # signalling NaNs
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))


@pytest.mark.parametrize("device", DEVICES)
def test_casts_round_once_saturate_and_keep_nan(device):
    with np.errstate(over="ignore"):
        given = {
            "f32": boundaries(np.float32),
            "f16": boundaries(np.float16),
            "i64": np.array([*range(-470, 470), 53247, 53248, 53249, 61440, 2**40, -(2**63)]),
            **{name: CODES.view(dtype) for name, dtype in FORMATS.items()},
            **({} if device == "metal-sim" else {"f64": boundaries(np.float64)}),
        }
    pairs = [(source, name) for source in given for name in FORMATS if source != name]
    outputs = {f"{source}_{name}": f"{name}(x_{source})" for source, name in pairs}
    outputs |= {f"wide_{name}": f"f32(x_{name})" for name in FORMATS} | {"again": "f8e5m2(f32(x_f8e5m2))"}
    subject = graph(outputs, **{f"x_{source}": f"{source}[n_{source}]" for source in given})
    got = ikun.build(subject, on=device)(**{f"x_{source}": values for source, values in given.items()})
    for source, name in pairs:
        assert got[f"{source}_{name}"].dtype == FORMATS[name]
        assert_same(got[f"{source}_{name}"], nearest_codes(given[source], name).view(FORMATS[name]))
    for name in FORMATS:
        assert_same(got[f"wide_{name}"], given[name])
    assert_same(got["again"], nearest_codes(given["f8e5m2"], "f8e5m2").view(FORMATS["f8e5m2"]))


@pytest.mark.parametrize("device", DEVICES)
def test_moving_them_keeps_every_bit(device):
    x, at = CODES.view(FORMATS["f8e5m2"]), np.random.default_rng(0).permutation(256).astype(np.int32)
    outputs = {
        "gathered": "get_index(x, at)",
        "joined": "concat(x, x)",
        "turned": "transpose(reshape(x, 16, 16))",
        "chosen": "x if at > 99 else -1.5",
        "bits": 'bitcast(x, "i8")',
        "retyped": 'bitcast(bitcast(x, "i8"), "f8e4m3")',
        "scattered": under("Atomic", put(text("x[at]"), sym("x"))),
        "records": "zip(x, at)",
    }
    got = ikun.build(graph(outputs, x="f8e5m2[256]", at="i32[256]"), on=device)(x=x, at=at)
    assert got.pop("records")["f0"].tobytes() == CODES.tobytes()
    wanted = [CODES[at], np.tile(CODES, 2), CODES.reshape(16, 16).T, np.where(at > 99, CODES, 0xBE), CODES, CODES]
    for name, codes in zip(outputs, [*wanted, CODES[np.argsort(at)]]):
        np.testing.assert_array_equal(got[name].view(np.uint8), codes, name)


@pytest.mark.parametrize("device", DEVICES)
def test_one_may_be_a_scalar_input_and_a_scalar_output(device):
    kernel = ikun.build(graph({"wide": "f32(a) + f32(b)", "same": "b"}, a="f8e4m3", b="f8e5m2"), on=device)
    assert float(kernel(a=-1.75, b=FORMATS["f8e5m2"](0.5))["wide"]) == -1.25
    assert float(kernel(a=0.0, b=-math.inf)["same"]) == -math.inf


@pytest.mark.parametrize(("name", "last", "first"), [("f8e4m3", 464, 464.1), ("f8e5m2", 61439, 61440)])
def test_a_safe_context_stops_where_a_cast_saturates(name, last, first):
    kernel = ikun.build(graph(inside("Safe", text(f"{name}(x)")), x="f32[n]"), on="cpu")
    assert kernel(x=np.float32([last, math.nan]))["out"][0] == finite_sizes(name)[-1]
    with pytest.raises(ikun.RunError, match=f"does not fit {name}"):
        kernel(x=np.float32([-first]))


@pytest.mark.parametrize("device", DEVICES)
def test_tf32_rounds_ties_away_and_keeps_nan(device):
    step = 2.0**-10
    pairs = {1 + step / 2: 1 + step, 1 + step / 2 - 2**-23: 1, 1 + 1.5 * step: 1 + 2 * step, 2 - step / 2: 2, 0: 0.0}
    pairs |= {float(np.finfo(np.float32).max): math.inf, math.inf: math.inf}
    x, wanted = np.float32(list(pairs.items())).T
    nans = np.uint32([0x7FFFFFFF, 0x7F800001, 0xFFFFF000]).view(np.float32)
    got = ikun.build(graph("tf32(x)", x="f32[n]"), on=device)(x=np.concatenate([x, -x, nans]))["out"]
    assert_same(got, np.float32([*wanted, *-wanted, *[math.nan] * 3]))


@pytest.mark.parametrize("formula", ["x + x", "y * x", "-x", "exp(x)", "x < 1", "sum(x)", "amax(x)", "tf32(x)"])
def test_arithmetic_on_them_is_told_to_cast(formula):
    with pytest.raises(ikun.GraphError, match=r"Cast it with f32\(\)"):
        ikun.compile(graph(formula, x="f8e4m3[n]", y="f32[n]"), "cpu")


def test_literals_saturate_in_a_cast_and_must_otherwise_fit():
    formula = "array(f8e4m3(1e9), f8e4m3(-inf), f8e4m3(464), f8e4m3(17), f8e4m3(2 ** -10))"
    assert ikun.build(graph(formula), on="cpu")()["out"].tolist() == [448, -448, 448, 16, 0]
    for literal in ("465", "inf"):
        with pytest.raises(ikun.GraphError, match="does not fit f8e4m3"):
            ikun.compile(graph(f"x if c else {literal}", x="f8e4m3[n]", c="bool[n]"), "cpu")


@pytest.mark.skipif(not nvrtc.available(), reason="needs the cuda extra")
def test_cuda_converts_in_hardware_where_there_is_any():
    compiled = ikun.compile(graph("f8e5m2(f32(x) * 3)", x="f8e4m3[4096]"), "cuda")
    old, new = (nvrtc.assemble(compiled.source, architecture) for architecture in ("sm_75", "sm_90"))
    assert not old.warnings and not new.warnings
    assert "e5m2x2" not in old.ptx and ".f64" not in old.ptx
    assert "cvt.rn.satfinite.e5m2x2.f32" in new.ptx and "cvt.rn.f16x2.e4m3x2" in new.ptx
    widest = new.entry_ptx(next(iter(compiled.entries)))
    assert widest.count("e5m2x2.f32") == widest.count("f16x2.e4m3x2") == 8  # for 16 elements
    assert "ld.global.nc.v4" in new.ptx and "st.global.v4" in new.ptx
