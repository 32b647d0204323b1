from collections import Counter
from itertools import combinations

import pytest

from ikun.lowering import explain
from ikun.lowering.explain.plan_graph import plan_graph
from ikun.lowering.explain.stage_graph import stage_graph
from ikun.lowering.explain.units import in_bytes, in_seconds
from ikun.lowering.pipeline import lower
from ikun.model.elaborate import elaborate
from ikun.model.ir.signature import variable
from ikun.model.samples.data import Samples
from tests.examples import NAMES, example
from tests.model.graphs import fn, loop, node, op, program_graph, put, reg, sym, text

N = 1 << 20
SIZES = {variable("n"): N, variable("steps"): 7}


def stages_of(body, skip=(), **types):
    return lower(elaborate(program_graph(body, **types or {"x": "f32[n]"})).checked(), "cuda", skip).stages


def place(stages, name):
    return [stage.name for stage in stages].index(name)


def piped():
    return op("sin", node("Pipe", op("exp", sym("x"), id="exp"), "first"), id="sin")


def test_fusion_shows_its_gain():
    stages = stages_of("sin(exp(x)) + x")
    costs, fuse = explain.costs(stages, SIZES), place(stages, "fuse")
    assert costs[fuse - 1] == explain.Cost(launches=3, bytes=28 * N, operations=3 * N, scratch=8 * N)
    assert costs[fuse] == explain.Cost(launches=1, bytes=8 * N, operations=3 * N)
    final = costs[-1]
    assert final == explain.Cost(launches=1, bytes=8 * N)


def test_a_pipe_costs_a_launch_and_its_scratch():
    final = explain.costs(stages_of(piped()), SIZES)[-1]
    assert (final.launches, final.bytes, final.scratch) == (2, 16 * N, 4 * N)


def test_the_hosts_loop_counts_each_round():
    state = reg(sym("x"))
    stages = stages_of(loop(sym("steps"), put(state, text("s / sum(s)", s=state))), x="f32[n]", steps="i32")
    for costs in zip(*(explain.costs(stages, SIZES | {variable("steps"): steps}) for steps in (7, 14))):
        assert costs[1].launches - costs[0].launches == 14


def test_a_count_that_depends_on_the_data_is_said_to_be_a_guess():
    assert all(cost.guessed for cost in explain.costs(stages_of("filter(lambda v: v > 0, x)"), SIZES)[:2])


def test_the_graph_marks_what_fusion_removed_and_keeps_the_rest():
    stages = stages_of("sin(exp(x))")
    before, after = (stage_graph(stages, place(stages, "fuse") + by) for by in (-1, 0))
    assert (len(before.groups), len(after.groups)) == (2, 1)
    assert [box.title for box in after.boxes if box.mark] == ["array"]
    assert next(box.mark for box in after.boxes if box.mark) == "removed"
    assert {box.key for box in after.boxes} == {box.key for box in before.boxes}


def test_the_graph_marks_what_was_merged():
    twins = [node("Map", fn(name, op("exp", sym(name))), sym("x")) for name in "uv"]
    stages = stages_of(op("add", *twins))
    marks = [box.mark for box in stage_graph(stages, place(stages, "share")).boxes if box.title == "exp"]
    assert marks == ["merged"]


def test_a_step_that_changes_nothing_moves_nothing():
    stages = stages_of("sin(exp(x)) + sum(x)")
    idle = [at for at in range(2, len(stages)) if not stages[at].changed and not stages[at - 1].changed]
    for at in idle:
        first, second = ([(box.key, box.x, box.y) for box in stage_graph(stages, n).boxes] for n in (at - 1, at))
        assert first == second
    assert idle


def test_kernels_are_boxes_round_what_they_fused():
    stages = stages_of(piped())
    diagram = stage_graph(stages, len(stages) - 1)
    kernels = {box.title: diagram.groups.get(box.group) for box in diagram.boxes}
    assert kernels["exp"] == "kernel first" and kernels["sin"].startswith("kernel ")
    assert kernels["sin"] != kernels["exp"] and kernels["x"] is None


def test_the_plan_is_a_chain_of_buffers_and_kernels():
    boxes = plan_graph(stages_of(piped())[-1].state, SIZES).boxes
    assert [box.kind for box in sorted(boxes, key=lambda box: box.x)] == [
        "input",
        "kernel",
        "array",
        "kernel",
        "output",
    ]
    assert Counter(box.detail for box in boxes)["4.19 MB"] == 3


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep
def test_every_step_of_every_example_can_be_shown(name):
    graph = example(name)
    stages, sizes = lower(elaborate(graph).checked(), "cuda").stages, Samples(graph).variables
    assert all(cost.launches and cost.bytes for cost in explain.costs(stages, sizes))
    diagrams = [plan_graph(stages[-1].state, sizes)]
    for position, stage in enumerate(stages):
        if stage.changed:
            assert set().union(*explain.changes(stages, position).origins) <= set(graph)
            assert len(explain.examples(stage)) == len({firing.rule for firing in stage.log.firings})
            diagrams.append(stage_graph(stages, position))
    for diagram in diagrams:
        for a, b in combinations(diagram.boxes, 2):
            assert max(a.x - b.x - b.size[0], b.x - a.x - a.size[0], a.y - b.y - b.size[1], b.y - a.y - a.size[1]) > 0


def test_quantities_have_three_figures():
    assert [in_bytes(0), in_bytes(999), in_bytes(999_600), in_seconds(0.01234)] == ["0 B", "999 B", "1 MB", "12.3 ms"]
