"""A Formula's syntax and spellings, against NumPy."""

import numpy as np
import pytest

from ikun.model.formula import parse, port_names
from tests.model.formulas import CASES, LITERALS, VALUES, K, M, V
from tests.model.graphs import (
    f32,
    fn,
    gives,
    i32,
    i64,
    node,
    op,
    program_graph,
    refused,
    run_graph,
    stops,
    sym,
    text,
)


@pytest.mark.parametrize("formula", [each for each in CASES if each not in LITERALS])
def test_formula(formula):
    gives(formula, CASES[formula], **VALUES)


@pytest.mark.parametrize(
    ("formula", "pattern"),
    [
        ("v[3]", "range"),
        ("v[-4]", "range"),
        ("v[-two]", "range"),
        ("v[[0, -4]]", "range"),
        ("v[-4:]", "range"),
        ("a[:, :-two]", "range"),
        ("a[:0, :9]", "range"),
        ("a[:0, two + 2]", "range"),
        ("a[:, 1:3:-1]", "range"),
        ("take_along_axis(v, j)", "range"),
        ("squeeze(a, 0)", "not 1"),
        ("pad(v, -two)", "negative"),
        ("pad(v[:two - 2], 1, 'edge')", "empty"),
        ("a[:, :0].max()", "empty"),
        ("max_pool(v, 4)", "larger"),
        ("conv(a[:2][None], a[:, None], groups=2)", "multiple of groups"),
        ("a[j]", "range"),
        ("a[0, two + 2]", "range"),
        ("len(a[7])", "range"),
        ("pts[two + 1]", "range"),
        ("v[u64(-1)]", "range"),
        ("v[2:1]", "range"),
        ("len(v[:9])", "range"),
        ("v[u8(255):u8(255) + 2]", "range"),
        ("iota(-two)", "negative"),
        ("len(full(-1, 0))", "negative"),
        ("two % j", "zero"),
        ("div(two, 0)", "zero"),
        ("1 // 0", "zero"),
        ("(500 if v > 0 else 1) * (500 if filter(lambda e: e > 0, v) > 1 else 1)", "size"),
        ("argmin(v[:0])", "empty"),
        ("amin(a[:0], 0)", "empty"),
        ("reshape(a, 5, two)", "size"),
        ("reshape(a, -1, 5)", "size"),
        ("filter(lambda e: e > 0, v) + v", "size"),
        ("map(add, v[:two + 0 * two], v)", "size"),
        ("filter(lambda e: e < 0, v) + v", "size"),
        ("p, q = v\np", "size"),
        ("v[5] if v > -9 else v[0] if v > -9 else v[7]", "range"),
        ("map(lambda e: amax(iota(e)), j)", "empty"),
    ],
)
def test_the_run_stops_and_names_the_node(formula, pattern):
    assert stops(formula, f"'formula'.*{pattern}", **VALUES).node == "formula"


@pytest.mark.parametrize(
    ("formula", "want"),
    [
        ("map(lambda e: v[9], v[:0])", V[:0]),
        ("8 // (0 if j > 9 else 2)", i32([4, 4, 4])),
        ("v[:9] if two > 5 else full(9, 1.0)", np.ones(9, f32)),
        ("map(lambda e: 8 // e if e != 0 else 0, j)", i32([2, 0, 1])),
        ("map(lambda e: e < 3 and v[e] > 0, j)", np.array([False, True, False])),
        ("map(lambda e: e >= 3 or v[e] < 0, j)", np.array([True, False, True])),
        ("map(lambda e: 0 < e < 8 // e, j)", np.zeros(3, bool)),
        ("q = map(lambda e: 8 // e, j)\nsum(q) if all(j != 0) else 0", i32(0)),
        ("map(lambda e: sum(iota(e)) if e < 9 else 0, [3, 2000000000])", i64([3, 0])),
        ("map(lambda e: sum(iota(e)) if e > 0 else 0, [3, -4])", i64([3, 0])),
        (
            "map(lambda e: (lambda q: (q if e == 4 else 0) + (q if e == 7 else 0))(28 // e) if e > 0 else 0, j)",
            i32([7, 0, 4]),
        ),
    ],
)
def test_no_error_comes_from_code_that_would_not_run(formula, want):
    gives(formula, want, **VALUES)


@pytest.mark.parametrize(
    ("formula", "ports"),
    [
        ("b * exp(a) + b", ("b", "a")),
        ("map(sum, x) - mean + inf", ("x", "mean")),
        ("t = t + u\nmap(lambda v: f(v) + t, v)", ("t", "u", "f", "v")),
        ("größe * µ", ("größe", "µ")),
        ("x +", ()),
        ("np.sum(softmax(x).T, axis=None).astype(f16) * np.pi", ("x",)),
        ("sort + np + np.where", ("sort", "np")),
    ],
)
def test_ports_follow_the_text(formula, ports):
    assert port_names(formula) == ports


@pytest.mark.parametrize("name", ["sort", "where", "stack", "pad", "relu", "softmax", "T", "std", "np", "conv"])
def test_a_name_of_the_graphs_own_wins_over_a_new_one(name):
    doubled = text("lambda r: r * 2")
    gives(text(f"{name}([j[0], 1])", **{name: doubled}), i32([8, 2]), j=K)
    gives(node("Apply", fn(name, text(f"{name}([j[0], 1])")), doubled), i32([8, 2]), j=K)
    gives(f"{name} + 1", K + 1, **{name: K})
    assert run_graph(program_graph(f"{name} + 1", x=f"i32[{name}]"), x=K)["out"] == 4


def test_a_record_named_np_wins_and_a_size_of_that_name_does_not():
    record = np.array((2, 3), [("pi", i32), ("sum", i32)])
    gives("np.pi + np.sum", i32(5), np=record)
    gives(text("np.exp(np.e)", np=text("{'exp': neg, 'e': 1}")), i32(-1))
    assert run_graph(program_graph("np.sum(i64(x)) + np", x="i32[np]"), x=K)["out"] == 14


def test_keywords_never_reach_the_wrong_parameter_of_a_users_function():
    own = text("lambda x, epsilon, weight: x")
    refused(text("rms_norm(v, weight=1, epsilon=2)", rms_norm=own), "in order", v="f32[n]")
    refused(text("clip(v, max=2)", clip=own), "in order", v="f32[n]")


def test_an_optional_port_may_be_left_empty():
    gives(op("clip", sym("j"), None, 5), np.minimum(K, 5), j=K)
    gives(op("sum", sym("a"), sym("None"), True), i32([[66]]), a=M)


def test_a_long_sum_needs_no_deep_stack():
    formula = " + ".join(["v"] * 1500)
    assert len(parse(formula).parts) > 1500
    gives(formula, V * 1500, v=V)
