"""Every CPU schedule gives the interpreter's answers."""

import numpy as np
import pytest

from ikun import RunError, build
from tests.lowering.cpu.forms import FORMS, follow_links, over
from tests.lowering.kit import agrees, graph, rules
from tests.model.graphs import fn, loop, node, op, put, reg, sym, when

pytestmark = pytest.mark.usefixtures("many_tasks")


def both(subject, **inputs):
    return (build(subject, on=device)(**inputs)["out"] for device in ("cpu", "reference"))


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.sweep
def test_a_form_at_awkward_sizes(name):
    subject, sizes, rule, _ = FORMS[name]
    assert not rule or rule in rules(subject, "cpu")
    agrees(subject, *sizes, devices=["cpu"])


@pytest.mark.parametrize("type", ["f32", "f64"])
def test_keys_order_floats_as_the_folds_do(type):
    subject = graph("zip(amax(x, 1), amin(x, 1), argmax(x, 1), argmin(x, 1))", x=f"{type}[h, w]")
    pool = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-40, -1e-40, 3, -3], f"float{type[1:]}")
    pairs = pool[np.indices((len(pool), len(pool))).reshape(2, -1).T]
    for repeats in (1, 5000):  # the second reaches into another chunk
        got, want = both(subject, x=pairs.repeat(repeats, 1))
        for field in want.dtype.names:
            np.testing.assert_array_equal(got[field], want[field])


@pytest.mark.parametrize("type", ["i8", "u8", "i32", "u32"])
def test_division_through_doubles_is_exact(type):
    dtype = np.dtype(f"{type[0]}{int(type[1:]) // 8}")
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    pool = np.array([value for value in (low, low + 1, -7, -1, 0, 1, 2, 7, high - 1, high) if value >= low], dtype)
    x, y = (each.ravel() for each in np.meshgrid(pool, pool[pool != 0]))
    got, want = both(graph("zip(x // y, x % y, div(x, y))", x=f"{type}[n]", y=f"{type}[n]"), x=x, y=y)
    assert got.tolist() == want.tolist()


def test_a_long_sum_loses_no_addend():
    x = np.full((2, 1 << 22), 0.1, np.float32)
    for body in ("sum(x, 1)", "sum(x[0])"):
        got = build(graph(body, x="f32[h, w]"), on="cpu")(x=x)["out"]
        np.testing.assert_allclose(got, 0.1 * x.shape[1], rtol=2e-5)


@pytest.mark.parametrize("body", ["sum(x)", "sum(x, 1)", "sum(reshape(x, h * w))"])
def test_a_fold_has_the_same_bits_on_every_run(body):
    kernel = build(graph(body, x="f32[h, w]"), on="cpu")
    x = np.random.default_rng(0).standard_normal((3001, 77), np.float32)
    assert len({kernel(x=x)["out"].tobytes() for _ in range(30)}) == 1


@pytest.mark.parametrize("place", [0, 2500, 4999])
def test_a_fault_in_any_lane_stops_the_run(place):
    kernel, y = build(graph("sum(x[y]) + sum(100 // y)", x="i32[n]", y="i32[n]"), on="cpu"), np.ones(5000, np.int32)
    for value, message in ((5000, "range"), (0, "zero")):
        y[place] = value
        with pytest.raises(RunError, match=message):
            kernel(x=y, y=y)
    y[place] = 1
    assert kernel(x=y, y=y)["out"] == 5000 * 101


def test_lanes_leave_a_loop_after_a_fault():
    with pytest.raises(RunError, match="range"):
        build(graph(follow_links(), x="i32[n]"), on="cpu")(x=np.int32([0, 1, 9]))


def test_lanes_leave_a_counted_loop_after_a_fault():
    total = reg(0)
    grown = when(op("gt", total, sym("v")), node("Trap", "too large"), op("add", total, 1))
    subject = graph(node("Map", fn("v", loop(sym("count"), put(total, grown))), sym("x")), x="i32[n]", count="i64")
    assert "interchange" in rules(subject, "cpu")
    with pytest.raises(RunError, match="too large"):
        build(subject, on="cpu")(x=np.int32([5, 1 << 30]), count=1 << 60)


def test_an_empty_loop_makes_no_check():
    body = "map(lambda v: sum(map(lambda u: u * x[v], y)), x)"
    kernel = build(graph(body, x="i32[n]", y="i32[m]"), on="cpu")
    assert kernel(x=np.int32([7, 8]), y=np.int32([]))["out"].tolist() == [0, 0]
    agrees(
        graph("map(lambda row: row + y[9], x)", x="i32[h, w]", y="i32[m]"), *over("h w m", (3, 0, 1)), devices=["cpu"]
    )
