"""The interpreter computes a product, however it is written, without holding m * n * k values."""

import tracemalloc

import numpy as np
import pytest

import ikun
from ikun.model.elaborate import elaborate
from ikun.model.evaluate import evaluate
from tests.lowering.kit import graph

SPELLINGS = [
    "a @ b",
    "einsum('ik,kj->ij', a, b)",
    "sum(a[:, :, None] * b[None], 1)",
    "sum(a[:, None, :] * transpose(b)[None, :, :], axis=2)",
    "map(lambda r: map(lambda c: dot(r, c), transpose(b)), a)",
    "map(lambda r: map(lambda c: reduce(add, 0, map(mul, r, c)), b.T), a)",
    "map(lambda r: sum(r[:, None] * b), a)",
    "tabulate(lambda i, j: sum(a[i] * b[:, j]), m, n)",
]


def operands(dtype, m, k, n, most=3):
    rng = np.random.default_rng(0)
    return {"a": rng.integers(-most, most, (m, k)).astype(dtype), "b": rng.integers(-most, most, (k, n)).astype(dtype)}


def product(formula, scalar):
    return graph(formula, a=f"{scalar}[m, k]", b=f"{scalar}[k, n]")


@pytest.mark.parametrize("formula", SPELLINGS)
def test_a_product_takes_less_work_than_its_terms_would(formula):
    given = operands("f4", 300, 400, 200)
    found = evaluate(elaborate(product(formula, "f32")).checked(), given, budget=300 * 400 * 200 // 2)
    assert np.array_equal(found["out"], given["a"] @ given["b"])


def test_distances_are_not_held_for_all_terms():
    kernel = ikun.build(product("sum(abs(a[:, :, None] - b[None]) * 2, 1)", "f32"), on="reference")
    given = operands("f4", 250, 250, 250)
    tracemalloc.start()
    found = kernel(**given)["out"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 250**3
    assert np.array_equal(found[7], 2 * abs(given["a"][7, :, None] - given["b"]).sum(0))


@pytest.mark.parametrize(
    ("scalar", "dtype", "most"), [("i32", "i4", 1 << 20), ("i32", "i4", 1 << 30), ("i64", "i8", 1 << 62)]
)
def test_integer_products_wrap(scalar, dtype, most):
    given = operands(dtype, 5, 9, 7, most)
    assert np.array_equal(ikun.build(product("a @ b", scalar), on="reference")(**given)["out"], given["a"] @ given["b"])


def test_a_zero_that_meets_an_infinity_is_nan():
    found = ikun.build(product("a @ b", "f32"), on="reference")(
        a=np.float32([[0, 1], [1, 1]]), b=np.float32([[np.inf, 1], [1, 1]])
    )
    assert np.array_equal(found["out"], [[np.nan, 1], [np.inf, 2]], equal_nan=True)


def test_an_infinite_factor_stays_inside_the_sum():
    kernel = ikun.build(graph("einsum('jlp,ji->ijl', a, b)", a="f32[n, n, m]", b="f32[n, n]"), on="reference")
    a = np.ones((4, 4, 1023), np.float32)
    a[..., 0] = -1
    assert np.isnan(kernel(a=a, b=np.full((4, 4), np.inf, np.float32))["out"]).all()
