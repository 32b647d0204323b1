import math

import numpy as np
import pytest

from ikun.model.document.file import dumps, load
from ikun.model.elaborate import elaborate
from ikun.model.elaborate.imports import LIBRARIES
from ikun.model.errors import Severity
from tests.model.graphs import bf16, f16, f32, f64, i32, node, run, same, text, u8, u32

X = np.random.default_rng(0).standard_normal((5, 7)).astype(f32) * 3
W = np.linspace(1, 2, 7, dtype=f32)


def call(name, arguments, **values):
    return run(text(f"f({arguments})", f=node("Import", module="std", symbol=name)), **values)


def blurred(x):
    taps = np.array([1, 4, 6, 4, 1]) / 16
    return np.lib.stride_tricks.sliding_window_view(np.pad(x, 2, "edge"), (5, 5)) @ taps @ taps


def centred(x):
    return x - x.mean(-1, keepdims=True)


MEANINGS = {
    ("softmax", "x"): lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    ("logsumexp", "x"): lambda x: np.log(np.exp(x).sum(-1)),
    ("variance", "x"): lambda x: x.var(-1),
    ("layer_norm", "x, w, 1, 1e-3"): lambda x: centred(x) / np.sqrt(x.var(-1, keepdims=True) + 1e-3) * W + 1,
    ("rms_norm", "x, w, 1e-3"): lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * W,
    ("gelu", "x"): lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    ("gelu_tanh", "x"): lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    ("silu", "x"): lambda x: x / (1 + np.exp(-x)),
}


@pytest.mark.parametrize(("x", "tolerance"), [(X, 1e-5), (X[0], 1e-5), (f16(X), 5e-3)], ids=["rows", "vector", "f16"])
@pytest.mark.parametrize(("name", "arguments"), MEANINGS)
def test_along_the_last_axis(name, arguments, x, tolerance):
    want = MEANINGS[name, arguments](f64(x)).astype(x.dtype)
    same(call(name, arguments, x=x, w=W.astype(x.dtype)), want, tolerance)


def test_logsumexp_at_the_extremes():
    x = f32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]])
    same(call("logsumexp", "x", x=x), f32([1000 + math.log(2), -np.inf, np.inf]), 1e-6)


def test_blur():
    same(call("blur", "x", x=X), f32(blurred(X)), 1e-5)


def test_histogram():
    bins = call("bin_index", "x, -4, 4, 8", x=X)
    want, _ = np.histogram(X.clip(-4, 4), 8, (-4, 4))
    same(call("histogram", "x, 8", x=u8(bins)), i32(want))


def test_hash():
    same(call("hash", "x", x=i32([0, 1, -1])), u32([0, 0x514E28B7, 0x81F16F39]))


@pytest.mark.parametrize(("name", "mean", "variance"), [("random", 0.5, 1 / 12), ("random_normal", 0, 1)])
def test_random_numbers_are_spread_and_seeds_unrelated(name, mean, variance):
    first, second = (call(name, "seed, iota(20000)", seed=i32(seed)) for seed in (0, 1))
    assert (first.mean(), first.var()) == pytest.approx((mean, variance), abs=0.03 * variance**0.5)
    assert max(abs(np.corrcoef(first[1:], other)[0, 1]) for other in (first[:-1], second[1:], second[:-1])) < 0.03


def test_the_library_is_a_clean_saved_graph():
    path = LIBRARIES / "std.ikun.json"
    assert dumps(load(path)) == path.read_text("utf-8")
    assert {found.severity for found in elaborate(load(path)).diagnostics} == {Severity.NOTE}


@pytest.mark.parametrize(
    ("formula", "x", "want"),
    [
        ("rms_norm(x, 1, 1e-5)", [-256, 256], [-1, 1]),
        ("rms_norm(x, 1, 1e-8)", [0, 0], [0, 0]),
        ("rms_norm(x, 1e5, 1e10)", [-2, 2], [-2, 2]),
        ("layer_norm(x, 1, 0, 1e-5)", [-400, 400], [-1, 1]),
        ("layer_norm(x, 1, 0, 1e-12)", [3, 3], [0, 0]),
        ("layer_norm(x, 2048.5, -2048, 0)", [-1, 1], [-4096.5, 0.5]),
        ("sqrt(variance(x))", [-400, 400], 400),
        ("sqrt(mean(x * x))", [-400, 400], 400),
        ("x.std()", [-400, 400], 400),
        ("sqrt(avg_pool(x * x, 2))", [-400, 400], [400]),
        ("sqrt(x @ x / 2)", [-400, 400], 400),
        ("hypot(x, x) / 2", [60000], [30000 * 2**0.5]),
        ("x - mean(x)", [2048, 2050], [-1, 1]),
    ],
)
def test_half_floats_are_rounded_only_at_the_output(formula, x, want):
    same(run(formula, x=f16(x)), f16(want))


@pytest.mark.parametrize("half", [f16, bf16])
@pytest.mark.parametrize(("name", "arguments"), MEANINGS)
def test_a_half_gets_the_f32_result_rounded_once(name, arguments, half):
    x, w = X.astype(half), W.astype(half)
    same(call(name, arguments, x=x, w=w), call(name, arguments, x=f32(x), w=f32(w)).astype(half))


@pytest.mark.parametrize(("name", "arguments"), MEANINGS)
def test_f64_stays_f64(name, arguments):
    same(call(name, arguments, x=f64(X), w=f64(W)), MEANINGS[name, arguments](f64(X)), 1e-12)


def test_a_meta_does_not_round_a_half():
    squares = node("Meta", text("f16([300, 301]) ** 2"))
    same(run(text("sqrt(squares)", squares=squares)), f16([300, 301]))


@pytest.mark.parametrize(
    ("dtype", "low", "high", "bins"),
    [
        (i32, 0, 100, 100),
        (i32, -(2**31), 2**31 - 1, 1000),
        (i32, 90, -10, 7),
        (u8, 0, 256, 10),
        (np.int64, 17 * 10**17, 17 * 10**17 + 60, 4),
        (np.int64, -(2**63), 2**63 - 1, 2**31 - 1),
        (np.int64, 5, 3 * 10**16 + 1, 99991),
        (np.uint64, 3, 2**64 - 1, 12345),
        (f32, 0, 100, 100),
        (f32, 0, 100000, 1000),
        (f32, 49, 0, 49),
        (f16, 0, 2000, 1000),
        (f64, 17 * 10**8, 17 * 10**8 + 60, 4),
    ],
)
def test_whole_numbers_beside_an_edge_fall_in_the_right_bin(dtype, low, high, bins):
    edges = [low + (high - low) * k // bins for k in {*range(0, bins, 1 + bins // 200), bins - 1, bins}]
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if np.dtype(dtype).kind in "iu" else (-np.inf, np.inf)
    x = [edge + step for edge in edges for step in (-1, 0, 1) if least <= edge + step <= most]
    want = i32([min(max((v - low) * bins // (high - low), 0), bins - 1) for v in x])
    same(call("bin_index", f"x, {low}, {high}, {bins}", x=np.array(x, dtype)), want)
    if high <= most:
        same(call("bin_index", f"x, low, high, {bins}", x=np.array(x, dtype), low=dtype(low), high=dtype(high)), want)


def test_bins_of_awkward_floats():
    same(run("bin_index(x, -1e38, 1e38, 100)", x=f32([np.nan, -np.inf, np.inf, 1e36, 5.1e37])), i32([0, 0, 99, 50, 75]))


def murmur(x):
    x = (x ^ x >> 16) * u32(0x85EBCA6B)
    x = (x ^ x >> 13) * u32(0xC2B2AE35)
    return x ^ x >> 16


@pytest.mark.parametrize("seed", [0, 7, -1, -(2**31), 2**32 - 1])
def test_random_numbers_for_32_bits_are_those_of_earlier_releases(seed):
    index = np.int64([0, 1, -1, -(2**31), 2**31, 2**32 - 1])

    def uniform(seed):
        key = murmur(np.int64([seed + 0x9E3779B9]).astype(u32))
        return f32(murmur(murmur(index.astype(u32) + key) ^ key) >> 8) / 2**24

    given = {"seed": np.int64(seed), "index": index}
    same(call("random", "seed, index", **given), uniform(seed))
    normal = np.sqrt(-2 * np.log(1 - uniform(seed))) * np.cos(2 * np.pi * uniform(~seed))
    same(call("random_normal", "seed, index", **given), normal, 1e-5)


@pytest.mark.parametrize("name", ["random", "random_normal"])
@pytest.mark.parametrize("arguments", ["k, iota(20000)", "7, iota(20000) + k"])
def test_the_upper_bits_of_a_seed_or_an_index_count(name, arguments):
    streams = [call(name, arguments, k=np.int64(5 + upper * 2**32)) for upper in (0, 1, 2, -1, 2**30)]
    assert abs(np.corrcoef(streams) - np.eye(5)).max() < 0.03


@pytest.mark.parametrize(
    ("counter", "key", "want"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, want):
    assert list(run("philox4x32(key, counter)", key=u32(key), counter=u32(counter)).item()) == want


def test_philox_takes_the_low_words_first():
    words = run("stack(philox4x32((0xA4093822, 0x299F31D0), (iota(3), 5, 0, 0)))")
    same(run("stack(philox(0x299F31D0A4093822, iota(3) + 5 * 2 ** 32))"), words)
