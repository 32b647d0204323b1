"""Work grows in step with the graph and the data. It is counted, not timed."""

import numpy as np
import pytest

from ikun.model.elaborate import elaborate, terms
from ikun.model.errors import GraphError, RunError
from ikun.model.evaluate import core, evaluate, sequential
from tests.model.formulas import CASES, VALUES
from tests.model.graphs import (
    f32,
    fn,
    i32,
    i64,
    loop,
    node,
    op,
    program_graph,
    put,
    refused,
    reg,
    run,
    same,
    seq,
    sym,
    text,
    when,
)

J = i32([4, 0, 7])
LINKS = {
    "operator": lambda x: op("add", x, 1),
    "formula": lambda x: text("a + 1", a=x),
    "map": lambda x: node("Map", text("lambda e: e + 1"), x),
    "choice": lambda x: when(text("n > 0"), op("add", x, 1), x),
    "checked": lambda x: text("a[0:n] + 1", a=x),
    "seq": lambda x: seq(x, op("add", x, 1)),
    "loop": lambda x: loop(1, put(r := reg(x), op("add", r, 1))),
}


def chain(link, length, start):
    for _ in range(length):
        start = link(start)
    return start


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.sweep
def test_a_deep_chain_needs_no_deep_stack(link):
    same(run(chain(LINKS[link], 1200, sym("j")), j=J), J + 1200)


def test_deep_chains_of_literals_and_functions():
    same(run(chain(LINKS["operator"], 1200, text("full(n, 0)")), j=J), J * 0 + 1200)
    step = text("lambda e: e + 1")
    same(run(node("Map", chain(lambda f: node("Compose", f, step), 1200, step), sym("j")), j=J), J + 1201)


def test_diamonds_are_visited_once():
    graph = program_graph(
        node("Map", fn("e", chain(lambda x: op("max", x, op("neg", x)), 60, sym("e"))), sym("j")), j=J
    )
    assert len(elaborate(graph).traces) <= len(graph) + 1


def test_diamonds_of_calls_are_shared():
    twice = chain(lambda f: text("lambda a: max(f(a + 0), f(a + 0))", f=f), 60, op("neg"))
    same(run(node("Apply", twice, sym("j")), j=J), -J)


def halvings():
    x, count = reg(sym("e")), reg(0)
    return op("get_index", loop(op("gt", x, 0), put(x, op("shr", x, 1)), put(count, 1, combine="add")), 1)


@pytest.mark.parametrize("bottom", [text("100 // (e + 1)"), text("i32(sum(iota(e % 50)))"), halvings()])
def test_diamonds_of_guards_are_evaluated_about_once(bottom):
    j = np.arange(5000, dtype=i32)
    body = bottom
    for bit in range(60):
        body = when(text(f"e * {2 * bit + 1} >> {bit % 9} & 1 == 0"), op("add", body, 1), op("sub", body, -1))
    program = elaborate(program_graph(node("Map", fn("e", body), sym("j")), j=j)).checked()
    same(evaluate(program, {"j": j}, budget=60_000_000)["out"], run(node("Map", fn("e", bottom), sym("j")), j=j) + 60)


@pytest.mark.parametrize("lanes", [1, 3])
def test_results_do_not_depend_on_how_many_lanes_go_at_once(lanes, monkeypatch):
    monkeypatch.setattr(core, "_MOST_LANES", lanes)
    for formula, want in CASES.items():
        same(run(formula, **VALUES), want)


@pytest.mark.parametrize("fewest", [1, 10**9])
def test_lanes_that_go_on_alone_give_the_same(fewest, monkeypatch):
    monkeypatch.setattr(sequential, "_FEWEST_TO_PACK", fewest)
    x, count = reg(text("e + row[0]")), reg(0)
    step = text("x // 2 if x % 2 == 0 else table[0] * x + 1 + 0 * e", x=x)
    collatz = op("get_index", loop(op("ne", x, 1), put(x, step), put(count, 1, combine="add")), 1)
    body = node("Map", fn("row", node("Map", fn("e", when(text("e >= 0"), collatz, -1)), sym("row"))), sym("a"))
    a = i32([[1, 26, -9, 5, 0], [3, 94, 4, -3, 6]])
    same(run(body, a=a, table=i32([3])), i32([[1, 111, -1, 8, 0], [8, 118, 16, -1, 19]]))


def test_one_long_row_does_not_pad_all_the_others():
    counts = np.ones(20_000, i64)
    counts[5] = 1_000_000
    program = elaborate(program_graph("map(lambda e: sum(iota(e)), j)", j=counts)).checked()
    same(evaluate(program, {"j": counts}, budget=40_000_000)["out"], counts * (counts - 1) // 2)


def test_plain_folds_are_not_run_round_by_round():
    x = np.ones(200_000, f32)
    formula = "reduce(lambda s, e: s + e * e, 0, x) + scan(lambda l, r: r, 0, x, associative=True)"
    same(evaluate(elaborate(program_graph(formula, x=x)).checked(), {"x": x}, budget=10_000_000)["out"], x + 200_000)


@pytest.mark.parametrize("formula", ["iota(10 ** 18)", "full(200_000, full(200_000, full(200_000, 0)))"])
def test_an_array_too_large_for_memory_is_a_run_error(formula):
    with pytest.raises(RunError, match="not enough memory"):
        evaluate(elaborate(program_graph(formula)).checked(), {})


def test_seven_nested_loops_infer_their_literal_starts_within_the_budget():
    def level(depth, outer):
        i, total = reg(0), reg(0)
        index = text("outer * n + i", outer=outer, i=i)
        term = level(depth - 1, index) if depth > 1 else text("x[index % n]", index=index)
        rounds = loop(text("i < n", i=i), put(i, op("add", i, 1)), put(total, op("add", total, term)))
        return op("get_index", rounds, 1)

    same(run(level(7, 0), x=f32([1, 2])), f32(3 * 2**6))
    refused(level(12, 0), "nested Repeats with typed values", x="f32[n]")


def test_too_many_formulas_are_refused_unparsed(monkeypatch):
    monkeypatch.setattr(terms, "MAX_WORDS", 8)
    monkeypatch.setattr(terms, "parse", None)
    with pytest.raises(GraphError, match="limit of 8 words and signs"):
        elaborate(program_graph(chain(LINKS["formula"], 3, sym("j")), j=J)).checked()
