"""NumPy's spellings, sorting, windows and products, on the devices."""

import numpy as np
import pytest

import ikun
from ikun.runtime import DEVICES
from tests.conformance.spellings import PRODUCTS, SPELLINGS
from tests.model.graphs import f32, program_graph


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def built(graph, device):
    if reason := DEVICES[device].lacks():
        pytest.skip(reason)
    return ikun.build(graph, on=device)


@each(SPELLINGS)
@pytest.mark.sweep
def test_gives_the_right_answers(case, device):
    case.verify(built(case.graph(), device))


@each(PRODUCTS)
@pytest.mark.parametrize("on", ["reference", "cpu"])
@pytest.mark.sweep
def test_products_give_the_right_answers(case, on):
    """Their GPU schedules are those of the nested Maps, which other cases run on the simulators."""
    case.verify(built(case.graph(), on))


@pytest.mark.parametrize(
    ("spelt", "drawn"),
    [
        ("a @ b", "map(lambda r: map(lambda c: dot(r, c), transpose(b)), a)"),
        ("einsum('ik,jk->ij', a, a)", "map(lambda r: map(lambda c: dot(r, c), a), a)"),
        ("t @ b", "map(lambda m: map(lambda r: map(lambda c: dot(r, c), transpose(b)), m), t)"),
    ],
)
def test_a_product_is_scheduled_as_its_nested_maps_are(spelt, drawn):
    types = {"a": "f32[m, k]", "b": "f32[k, n]", "t": "f32[y, m, k]"}
    first, second = (ikun.compile(program_graph(text, **types), "cuda") for text in (spelt, drawn))
    assert list(first.entries) == list(second.entries)
    assert any("tiled" in entry for entry in first.entries)


@pytest.mark.parametrize(
    "formula",
    ["conv(x, f, 2, 1)", "conv_transpose(x, f)", "max_pool(x, 3, 2, 1)", "pad(x, 1, 'reflect')[..., -1, 1:-1:2]"],
)
def test_windows_and_slices_leave_no_check_in_a_kernel(formula):
    source = ikun.compile(program_graph(formula, x="f32[b, c, h, w]", f="f32[c, c, 3, 3]"), "cuda").source
    assert "status" not in source


def test_a_fold_of_all_axes_is_one_launch():
    source = ikun.compile(program_graph("x.sum()", x="f32[b, c, h, w]"), "cuda").source
    assert source.count("//     launch ") == 1


@pytest.mark.parametrize(
    "formula",
    [
        "x[:, :k]",
        "x[:0, k + 9]",
        "map(lambda r: r[:k], x)",
        "map(lambda r: map(lambda e: iota(k), r), x)",
        "sum(map(lambda r: r[:k], x), 1)",
        "tabulate(lambda i: x[0, i : i + i64(k)], 2)",
        "scan(lambda s, r: s + r[:k], 0, x)",
    ],
)
@pytest.mark.parametrize("on", ["reference", "cpu"])
def test_a_check_is_made_even_if_the_result_is_empty(formula, on):
    kernel = built(program_graph(formula, x="f32[n, d]", k="i32"), on)
    with pytest.raises(ikun.RunError, match=r"range|negative"):
        kernel(x=np.ones((3, 4), f32), k=-1)
