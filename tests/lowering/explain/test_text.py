import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ikun
from ikun.lowering import explain
from ikun.lowering.explain import listing
from ikun.lowering.explain.array_text import excerpts
from ikun.lowering.pipeline import lower
from ikun.model.elaborate import elaborate
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Loop
from ikun.model.ir.program import Argument, Program
from ikun.model.ir.scalars import F32
from tests.examples import NAMES, example
from tests.model.graphs import export, graph_of, op, program_graph, sym


def printed(b, x, y):
    inputs, outputs = (Argument("x", "x", 1, {(): x}),), (Argument("y", "y", 1, {(): y}),)
    return explain.text(Program("p", b, inputs, outputs)).splitlines()[2:-2]


def stages_of(graph):
    return lower(elaborate(graph).checked(), "cuda").stages


def test_loops_nest_by_indentation_and_values_have_the_users_names():
    b = Builder()
    rows, columns = b.size("rows"), b.size("cols")
    x, i, j = b.input("x", F32, (rows, columns)), b.var(rows), b.var(columns)
    total = b.reduce("add", j, b.const(0, F32), b.index(x, i, j))
    total.label = "total"
    assert printed(b, x, b.tabulate([i, j], b.prim("truediv", b.index(x, i, j), total))) == [
        "y: f32[rows, cols] = for i < rows:",
        "    total: f32 = reduce add from 0.0 for j < cols: x[i, j]",
        "    for j < cols: x[i, j] / total",
    ]


def test_a_value_stands_outside_the_loops_that_it_does_not_depend_on():
    b = Builder()
    x = b.input("x", F32, (b.size("n"),))
    i, state, first = b.var(b.size("n")), b.state(F32), b.prim("exp", b.index(x, b.zero))
    step = b.prim("mul", b.prim("sub", state, b.prim("sub", first, b.index(x, i))), b.const(0.10000000149011612, F32))
    assert printed(b, x, b.loop("scan", Loop(i, (state,), (b.const(1, F32),), (step,)))[0]) == [
        "%exp: f32 = exp(x[0])",
        "%scan = scan (%state = 1.0) for i < n:",
        "    next %state = (%state - (%exp - x[i])) * 0.1",
    ]


def test_an_inner_name_never_hides_an_outer_one():
    b = Builder()
    x, i = b.input("x", F32, (b.size("n"),)), b.var(b.size("n"))
    inner, outer = b.prim("sin", b.index(x, i)), b.prim("cos", b.index(x, b.zero))
    inner.label = outer.label = "x"
    assert printed(b, x, b.tabulate([i], b.prim("add", inner, outer)))[-1] == "    x#3 + x#2"


@pytest.mark.parametrize(("name", "depth"), [("neg", 5000), ("mul", 60)])
def test_chains_and_diamonds_are_neither_recursed_on_nor_unfolded(name, depth):
    b = Builder()
    value = x = b.input("x", F32)
    for _ in range(depth):
        value = b.prim(name, *[value] * (1 + (name == "mul")))
    lines = printed(b, x, value)
    assert depth / 20 < len(lines) <= depth and max(map(len, lines)) < 100
    assert len(excerpts([value])[0]) < 1500


def test_a_name_with_a_line_break_stays_on_its_line():
    stages = stages_of(graph_of(export("a\nb", op("neg", sym("x\ny", "f32[n]"), label="c\nd"))))
    for position in range(len(stages)):
        assert not any("\n" in line for line in explain.changes(stages, position).lines)


def test_a_firing_shows_what_differs_and_names_the_rest():
    b = Builder()
    x, i = b.input("x", F32, (b.size("n"),)), b.var(b.size("n"))
    total = b.reduce("add", i, b.const(0, F32), b.index(x, i))
    assert excerpts([b.prim("mul", total, b.const(1, F32)), total]) == ["%add * 1.0", "%add"]


def test_the_diff_of_fusion_loses_the_array_between_two_maps():
    stages = stages_of(graph_of(export("y", op("sin", op("exp", sym("x", "f32[n]"), id="exp"), id="sin"))))
    changes = explain.changes(stages, [stage.name for stage in stages].index("fuse"))
    added = [
        (text, origins) for mark, text, origins in zip(changes.marks, changes.lines, changes.origins) if mark == "+"
    ]
    assert changes.marks.count("-") == 2
    assert [text for text, _ in added] == ["y: f32[n] = for i < n: sin(exp(x[i]))"]
    assert {"exp", "sin"} <= added[0][1]


@pytest.mark.parametrize("budget", [0, 10**6])
@settings(max_examples=60, derandomize=True, deadline=None)
@given(*[st.lists(st.sampled_from("abcdefg"), max_size=12)] * 2)
def test_a_diff_holds_both_texts(budget, before, after):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(listing, "_MATCHING_BUDGET", budget)
        found = explain.diff(*(explain.Listing.of(map(listing.Line, text)) for text in (before, after)))
    for text, other in ((before, "+"), (after, "-")):
        assert [line for line, mark in zip(found.lines, found.marks, strict=True) if mark != other] == text


def test_a_long_diff_marks_only_what_changed():
    before = [line for number in range(2000) for line in (f"f{number} {{", "}")]
    after = ["first", *before[1:2000], "middle", *before[2000:-1], "last"]
    changed = [(len(old), len(new)) for old, new, same in listing.runs(before, after) if not same]
    assert changed == [(1, 1), (0, 1), (1, 1)]


def test_rules_come_with_a_few_examples_and_more_on_request():
    stages = stages_of(program_graph("exp(sin(cos(tanh(x))))", x="f32[n]"))
    position = [stage.name for stage in stages].index("fuse")
    ((rule, count),) = explain.summaries(stages)[position].rules.items()
    assert (count, len(explain.examples(stages[position])[rule])) == (3, 2)
    assert [each.after for each in explain.examples(stages[position], [rule.name])[rule]][-1] == "sin(cos(tanh(x[i])))"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep
def test_each_statement_of_a_kernel_leads_back_to_a_node(name):
    graph = example(name)
    for target in ("cuda", "metal", "cpu"):
        compiled = ikun.compile(graph, target)
        lines = compiled.source.split("\n")
        statements = [
            n for span in compiled.kernels.values() for n in span if lines[n][:1] == " " and lines[n][-1] == ";"
        ]
        assert statements
        assert [lines[n] for n in statements if not compiled.origins[n]] == []
        assert set().union(*compiled.origins) <= set(graph)
