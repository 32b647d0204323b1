"""Previews of single nodes, and trying a claim of associativity."""

import numpy as np
import pytest

from ikun.model.elaborate import elaborate
from ikun.model.elaborate.claims import counter_examples
from ikun.model.elaborate.preview import preview
from ikun.model.errors import RunError
from tests.model.graphs import f32, fn, i32, i64, loop, node, op, program_graph, put, reg, same, sym, text

A, J = np.arange(6, dtype=f32).reshape(2, 3), i32([4, 0, 7])
VALUES = {"a": A, "j": J, "scale": f32(10)}


def shown(body, id, element=(), *others, round=None):
    found = preview(elaborate(program_graph(body, *others, **VALUES)), id, element, round)
    return found, *found.run({argument.name: VALUES[argument.name] for argument in found.program.inputs})


def cells():
    inner = node("Map", fn("e", text("e * scale + sum(row)", id="cell")), text("row + 1", id="row"))
    return node("Map", fn("row", inner), sym("a"), id="whole")


@pytest.mark.parametrize(
    ("id", "element", "want", "counts"),
    [
        ("whole", (), (A + 1) * 10 + A.sum(1, keepdims=True), ()),
        ("row", (1,), A[1] + 1, (2,)),
        ("cell", (), f32(13), (2, 3)),
        ("cell", (1, 99), f32(72), (2, 3)),
        ("j", (), J, ()),
    ],
)
def test_a_node_inside_maps_shows_the_chosen_element(id, element, want, counts):
    found, value, got = shown(cells(), id, element)
    same(value, want)
    assert (got, found.axes, found.first_round) == (counts, len(counts), False)


def test_a_node_that_no_output_needs_shows_beside_an_error():
    same(shown(text("a + j"), "loose", (), text("iota(m) * 2", id="loose"))[1], i64([0, 2, 4]))


def test_a_node_inside_a_loop_shows_the_first_round():
    r = reg(sym("e"))
    found, value, counts = shown(
        node("Map", fn("e", loop(5, put(r, op("add", r, 1, id="next")))), sym("j")), "next", (2,)
    )
    assert (value, counts, found.first_round) == (8, (3,), True)
    step = fn("l r", text("l * 10 + r", id="step"))
    assert shown(node("Reduce", step, 1, sym("j"), associative=True), "step")[1] == 14


@pytest.mark.parametrize("count", [3, "while"])
def test_a_repeat_in_a_map_is_stopped_after_any_round(count):
    r = reg(sym("e"))
    count = 3 if count == 3 else text("r < e + 3", r=r)
    mapped = node("Map", fn("e", loop(count, put(r, op("add", r, 1, id="next")), id="loop")), sym("j"))
    for id, round, want in (("next", 2, 10), ("loop", 0, 7), ("loop", 2, 9), ("loop", 50, 10)):
        assert shown(mapped, id, (2,), round=round)[1] == want


@pytest.mark.parametrize(("array", "pattern"), [("j[:0]", "no element"), ("j[5:9]", "fails a check")])
def test_an_element_that_is_not_there_is_a_run_error(array, pattern):
    with pytest.raises(RunError, match=pattern):
        shown(node("Map", fn("e", text("-e", id="inner")), text(array)), "inner")


def test_a_node_with_no_data_has_no_preview():
    elaboration = elaborate(program_graph(node("Map", op("neg", id="f"), None, id="map")))
    assert [preview(elaboration, id) for id in ("f", "map")] == [None, None]


def claimed(formula):
    return program_graph(formula, x="f32[n]", j="i32[n]", a="f32[n, m]", s="f32", pairs="f32[n, 2, 2]")


@pytest.mark.parametrize(
    "formula",
    [
        "reduce(sub, 0, x, associative=True)",
        "scan(lambda l, r: l * 2 + r, 0, j, associative=True)",
        "map(lambda row: reduce(lambda l, r: (l + r) / 2 + row[0], 0, row, associative=True), a)",
        "reduce(lambda l, r: abs(l - r), 0, a, associative=True)",
        "reduce(lambda l, r: (l[0] + r[1], r[0]), (0, 0), zip(x, x), associative=True)",
    ],
)
def test_a_false_claim_gets_a_counter_example_and_a_fix(formula):
    graph = claimed(formula)
    (found,) = counter_examples(elaborate(graph))
    assert found.node == "formula"
    assert "f(f(a, b), c) is" in found.message
    graph.apply(found.fixes[0].changes)
    assert graph["formula"].data["text"] == formula.replace("True", "False")


@pytest.mark.parametrize(
    "formula",
    [
        "reduce(lambda l, r: r, 0, x, associative=True)",
        "reduce(lambda l, r: l + r + s, 0, x, associative=True)",
        "scan(lambda l, r: (l[0] * r[0], l[1] * r[0] + r[1]), (1, 0), zip(x, x), associative=True)",
        "reduce(lambda l, r: log(exp(l) + exp(r)), -inf, x, associative=True)",
        "merge = lambda l, r: (l[0] + r[0], l[1] + (r[1] - l[1]) * r[0] / (l[0] + r[0]))\n"
        "reduce(merge, 0, zip(full(n, 1.0), x), associative=True)",
        "reduce(lambda l, r: sum(l[:, :, None] * r, 1), 1, pairs, associative=True)",
        "reduce(lambda l, r: l // r, 1, j * 0, associative=True)",
    ],
)
def test_a_true_claim_gets_none(formula):
    elaboration = elaborate(claimed(formula))
    assert elaboration.program is not None
    assert counter_examples(elaboration) == []
