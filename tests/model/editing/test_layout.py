"""Automatic layout, zones and routing."""

import random
from itertools import combinations

import pytest

from ikun.model.document.graph import Graph, Node
from ikun.model.editing.arrange import free_shift, laid_out
from ikun.model.editing.edit import Rect, around, nodes_at, position
from ikun.model.editing.layout import Cluster, layout
from ikun.model.editing.loops import find_loops
from ikun.model.editing.routing import Router, curve_points
from ikun.model.editing.zones import find_zones


@pytest.mark.parametrize("seed", range(20))
def test_boxes_do_not_overlap_arrows_run_rightwards_and_clusters_hold_no_stranger(seed):
    rng, names = random.Random(seed), [str(number) for number in range(40)]
    sizes = {name: (rng.randint(60, 200), rng.randint(24, 150)) for name in names}
    edges = [(rng.choice(names[:n]), names[n]) for n in range(1, 40) for _ in range(rng.randint(0, 2))]
    clusters = [Cluster(names[5:20]), Cluster(names[8:12]), Cluster(names[30:33])]
    places = layout(sizes, edges, clusters).positions
    rects = {name: Rect(x, y, x + sizes[name][0], y + sizes[name][1]) for name, (x, y) in places.items()}
    assert not any(a.meets(b) for a, b in combinations(rects.values(), 2))
    assert all(rects[source].right < rects[target].left for source, target in edges)
    for cluster in clusters:
        area = around(rects[name] for name in cluster.members)
        assert {name for name in names if rects[name].meets(area)} == set(cluster.members)


def test_a_cluster_that_closes_a_cycle_is_still_laid_out():
    places = layout(dict.fromkeys("abc", (50, 50)), [("a", "b"), ("b", "c")], [Cluster("ac")]).positions
    assert len(set(places.values())) == 3


def test_a_long_chain_is_wrapped_with_no_recursion():
    nodes = [Node(str(n), "Extension", {"name": "abs"}, {"args": (str(n - 1),)} if n else {}) for n in range(3000)]
    graph = laid_out(Graph([*nodes, Node("f", "Lambda", {"params": ["v"]}, {"body": "2999"})]))
    places = {position(node) for node in nodes_at(graph, None)}
    assert len(places) == 3000 and max(map(max, places)) < 20_000


def test_zones_nest_and_leave_out_what_does_not_vary():
    graph = Graph(
        [
            Node("x", "Symbol", {"name": "x", "type": "f32[n]"}),
            Node("fixed", "Extension", {"name": "sum"}, {"args": ("x",)}),
            Node("v", "Symbol", {"name": "v"}),
            Node("reg", "Reg", {}, {"value": "fixed"}),
            Node("next", "Formula", {"text": "r * v"}, {"r": "reg", "v": "v"}),
            Node("update", "StateUpdate", {}, {"target": "reg", "value": "next"}),
            Node("loop", "Repeat", {}, {"body": "update"}),
            Node("f", "Lambda", {"params": ["v"]}, {"body": "loop"}),
        ]
    )
    zones = find_zones({node.id: node for node in nodes_at(graph, None)}, graph, find_loops(graph))
    expected = {"loop": {"reg", "next", "loop"}, "f": {"reg", "next", "loop", "v", "f"}}
    assert {zone.owner: zone.members for zone in zones} == expected


def test_a_wire_is_routed_round_a_box_only_if_it_would_cross_it():
    box, start, end = Rect(100, -40, 200, 40), (0, 0), (300, 10)
    way = Router([box]).route(start, end)
    assert not any(box.holds(Rect(x, y, x, y)) for x, y in curve_points([start, *way, end]))
    assert Router([box]).route((0, 100), (300, 110)) == []


def test_the_first_gap_that_fits_is_taken():
    taken = [Rect(0, 0, 100, 100), Rect(0, 120, 100, 200), Rect(0, 500, 100, 600)]
    assert 200 < free_shift([Rect(0, 0, 50, 50)], taken) < 250
    assert -100 < free_shift([Rect(0, 0, 50, 50)], taken, step=-1) < -50
