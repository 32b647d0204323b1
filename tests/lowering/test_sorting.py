"""Sorts and top-k, against NumPy, at sizes that take each schedule."""

import ml_dtypes
import numpy as np
import pytest

import ikun
from ikun.model.ir.scalars import SCALARS
from tests.lowering.kit import agrees, graph, launches, rules, trace
from tests.model.graphs import loop, put, reg, sym, text

DEVICES = ["reference", "cpu", "cuda-sim", "metal-sim"]


def awkward(scalar, shape):
    """Many ties, and both ends of the type."""
    rng, dtype = np.random.default_rng(1), np.dtype(SCALARS[scalar].numpy_name)
    if SCALARS[scalar].is_float:
        x, tiny = rng.standard_normal(shape).astype(dtype), ml_dtypes.finfo(dtype).smallest_subnormal
        special = [np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, 1.5, tiny, -tiny]
    else:
        x, special = rng.integers(0, 256, (*shape, dtype.itemsize), "u1").view(dtype)[..., 0], [0, 1]
        special += [] if scalar == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
        x = x.view("u1") > 127 if scalar == "bool" else x
    return np.where(rng.random(shape) < 0.3, rng.choice(np.array(special, dtype), shape), x)


def order_of(x, axis=-1, descending=False):
    x = x.astype("f4") if x.dtype == ml_dtypes.bfloat16 else x
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]


def assert_same(got, want):
    assert got.dtype == want.dtype
    if got.dtype.kind in "fV":
        got, want = got.astype("f8"), want.astype("f8")
        assert np.array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("on", DEVICES)
def test_rows_of_every_length_are_sorted_stably(on):
    kernel = ikun.build(graph({"values": "sort(x)", "order": "argsort(x)"}, x="f32[r, c]"), on=on)
    for shape in (2, 0), (0, 5), (70, 1), (45, 7), (3, 96), (2, 192), (2, 193), (1, 2048), (1, 4096), (2, 4097):
        found = kernel(x=(x := awkward("f32", shape)))
        assert_same(found["order"], order_of(x))
        assert_same(found["values"], np.take_along_axis(x, order_of(x), -1))


@pytest.mark.parametrize("on", DEVICES[1:])
@pytest.mark.parametrize("scalar", ["bool", "i8", "u16", "f16", "bf16", "i64", "f64"])
@pytest.mark.sweep
def test_every_width_of_key(on, scalar):
    if (scalar, on) == ("f64", "metal-sim"):
        pytest.skip("Metal has no f64")
    kernel = ikun.build(graph({"values": "sort(x)", "best": "top_k(x, 3)[1]"}, x=f"{scalar}[n]"), on=on)
    for length in 20, 300, 4200:
        found = kernel(x=(x := awkward(scalar, (length,))))
        assert_same(found["values"], x[order_of(x)])
        assert_same(found["best"], order_of(x, descending=True)[:3])


@pytest.mark.parametrize("on", DEVICES)
def test_top_k_for_any_k(on):
    kernel = ikun.build(graph({"values": "top_k(x, k)[0]", "at": "top_k(x, k)[1]"}, x="f32[r, c]", k="i32"), on=on)
    short = (3, 9, 0), (9, 32, 32), (5, 33, 1), (9, 512, 40)
    for rows, length, k in *short, (2, 700, 64), (2, 100, 65), (1, 300, 70), (1, 8200, 33):
        found = kernel(x=(x := awkward("f32", (rows, length))), k=k)
        assert_same(found["at"], at := order_of(x, descending=True)[:, :k])
        assert_same(found["values"], np.take_along_axis(x, at, -1))
    with pytest.raises(ikun.RunError, match="k is more than"):
        kernel(x=x, k=length + 1)


@pytest.mark.parametrize("on", ["cpu", "cuda-sim"])
def test_top_k_when_all_are_equal_or_each_beats_the_last(on):
    kernel = ikun.build(graph("top_k(x, 5)[1]", x="u32[n]"), on=on)
    assert kernel(x=np.zeros(4099, "u4"))["out"].tolist() == [0, 1, 2, 3, 4]
    assert kernel(x=np.arange(4099, dtype="u4"))["out"].tolist() == [4098, 4097, 4096, 4095, 4094]


NESTED = {
    "columns": "sort(x, 0) - f32(argsort(x, 0))",
    "flat": "np.sort(x, axis=None)",
    "ranks": "argsort(argsort(x))",
    "after folds": "top_k(x - amax(x, 1)[:, None], 2)[0]",
    "of folds": "argsort(x @ x[0])",
    "before folds": "best, at = top_k(x, 3)\nbest / (sum(abs(best), 1)[:, None] + 1) + f32(at)",
    "by key": "take_along_axis(x * 2, argsort(x), 1)",
    "median": "sort(x)[:, c // 2]",
    "of a filter": "sort(filter(lambda v: v > 0, x[0]))",
    "ragged": "map(lambda row: sum(cumsum(sort(filter(lambda v: v > 0, row)))), x)",
    "window": "sort(np.stack([x, shift(x, 1, 0), shift(x, 1, 1), -x, x * x], -1))[..., 2]",
    "in an arm": "map(lambda row: top_k(row, 2)[0][1] if row[0] > 0 else 0, x)",
    "repeated": loop(2, put(state := reg(sym("x")), text("sort(s, 0)[:, ::-1] + f32(argsort(s))", s=state))),
}


@pytest.mark.parametrize("name", NESTED)
@pytest.mark.sweep
def test_sorts_among_other_work(name):
    agrees(graph(NESTED[name], x="f32[r, c]"), {"r": 5, "c": 7}, {"r": 2, "c": 210}, devices=["cpu", "cuda-sim"])


def test_a_half_is_sorted_as_it_was_computed():
    x = np.float16([1, 1 + 2**-10, 1])
    for on in DEVICES:
        assert ikun.build(graph("argsort(x + 1024)", x="f16[n]"), on=on)(x=x)["out"].tolist() == [0, 2, 1]


@pytest.mark.parametrize("declared", ["f32[r, c]", "f32[c]"])
@pytest.mark.parametrize("formula", ["sqrt(sort(exp(x)))", "best, at = top_k(x * 2, 8)\nbest + f32(at)"])
def test_producers_and_consumers_are_in_the_one_kernel(formula, declared):
    for length in 20, 1000:
        (only,) = launches(graph(formula, x=declared), r=10_000, c=length)
        assert {"x", "out"} <= set(only.buffers)


def test_top_k_reads_long_rows_once_and_splits_few_among_blocks():
    subject = graph("top_k(x, 64)[1]", x="f32[r, c]")
    assert "radix sort" not in rules(subject)
    first, *later = launches(subject, r=2, c=1 << 24)
    assert first.threads >= 1 << 17 and first.entry.endswith("x4")
    assert len(later) == 2 and len(trace(subject, r=10_000, c=50_000)) == 1


def test_a_short_row_takes_only_a_few_lanes():
    (only,) = launches(graph("top_k(x, 2)[1]", x="f32[r, c]"), r=1 << 20, c=60)
    assert only.threads == 4 << 20


def test_indices_from_a_sort_need_no_check():
    assert not ikun.compile(
        graph("take_along_axis(y, argsort(x), 1)", x="f32[r, c]", y="f32[r, c]"), "cuda"
    ).plan.faults
